"""Affine maps of W that a term can be composed with. Estimators map W to the user's coefficients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array, Matrix, is_sparse, to_dense

EPSILON = np.finfo(float).eps
MAX_DENSE_FEATURES = 100  # Up to this many, a dense product is faster than a sparse one.


class Curvature(NamedTuple):
    """A Hessian's product, and its approximate block for each task: Σ_k weights[task, k] · v_k v_kᵀ."""

    apply: Callable[[Array], Array]
    weights: Array
    directions: Array | None = None  # The v_k as columns. The default is the coordinate axes.

    @classmethod
    def diagonal(cls, weights: Array) -> Curvature:
        return cls(lambda D: weights * D, weights)


class AffineMap:
    """The identity map, which also defines the interface."""

    def __call__(self, W: Array) -> Array:
        return W

    def cvxpy(self, W: cp.Expression) -> cp.Expression:
        return W

    def compose_after(self, first: RowMap) -> AffineMap:
        """Return the composition that applies `first`, then this map."""
        return first

    def is_equivalent(self, other: AffineMap) -> bool:
        return self is other

    def apply_linear(self, D: Array) -> Array:
        """Return the change in the image along D."""
        return D

    def apply_adjoint(self, S: Array, absolute: bool = False) -> Array:
        """Apply the transpose of the linear part, or with `absolute` of its entries' absolute values."""
        return S

    def compute_magnitude(self, W: Array) -> Array:
        """Return the sum of the absolute summands of each entry, which bounds its rounding error."""
        return np.abs(W)

    def move_to_image(self, W: Array, image: Array) -> Array:
        """Return the nearest point to W that has the given image."""
        return image

    def compute_preimage(self, change: Array) -> Array:
        """Return the shortest D that changes the image by `change`."""
        return change

    def estimate_multiplier(self, gradient: Array) -> Array:
        """Return the S whose `apply_adjoint` is nearest to `gradient`."""
        return gradient

    def push_curvature(self, diagonal: Array) -> Array:
        """Return the curvature that each entry of the image has, if W has this diagonal Hessian."""
        return diagonal

    def pull_curvature(self, curvature: Curvature) -> Curvature:
        """Return a Hessian in the image as a Hessian in W."""
        return curvature


IDENTITY = AffineMap()


@dataclass(frozen=True, eq=False)
class RowMap(AffineMap):
    """Each task's row w goes to scale · w M + offset. A sparse M only picks and rescales features."""

    matrix: Matrix  # M, with independent columns
    scale: Array  # (tasks, 1)
    offset: Array  # (tasks, columns of M)

    def __call__(self, W: Array) -> Array:
        return self.apply_linear(W) + self.offset

    def cvxpy(self, W: cp.Expression) -> cp.Expression:
        return sp.diags_array(self.scale[:, 0]) @ W @ self.matrix + self.offset

    def compose_after(self, first: RowMap) -> AffineMap:
        return RowMap(first.matrix @ self.matrix, first.scale * self.scale, self(first.offset))

    def is_equivalent(self, other: AffineMap) -> bool:
        return isinstance(other, RowMap) and all(
            first.shape == second.shape and not abs(first - second).sum()
            for first, second in (
                (self.matrix, other.matrix),
                (self.scale, other.scale),
                (self.offset, other.offset),
            )
        )

    def apply_linear(self, D: Array) -> Array:
        return self.scale * (D @ self._operand)

    def apply_adjoint(self, S: Array, absolute: bool = False) -> Array:
        return (self.scale * S) @ (abs(self._operand) if absolute else self._operand).T

    def compute_magnitude(self, W: Array) -> Array:
        return self.scale * (np.abs(W) @ abs(self._operand)) + np.abs(self.offset)

    def move_to_image(self, W: Array, image: Array) -> Array:
        change = image - self(W)
        W = W + self.compute_preimage(change)
        W = W + self.compute_preimage(image - self(W))  # Removes the first step's rounding error.
        # Steps only shrink a weight towards zero, so set those that have cancelled to zero.
        W[np.abs(W) < EPSILON * (np.abs(change) / self.scale @ abs(self._inverse))] = 0
        return W + self.compute_preimage(image - self(W))

    def compute_preimage(self, change: Array) -> Array:
        return change / self.scale @ self._inverse

    def estimate_multiplier(self, gradient: Array) -> Array:
        return gradient / self.scale @ self._inverse.T

    def push_curvature(self, diagonal: Array) -> Array:
        return 1 / (self.scale**2 * (1 / diagonal @ self._operand**2))

    def pull_curvature(self, curvature: Curvature) -> Curvature:
        def apply_hessian(D: Array) -> Array:
            return self.apply_adjoint(curvature.apply(self.apply_linear(D)))

        weights = self.scale**2 * curvature.weights
        if curvature.directions is not None:
            return Curvature(apply_hessian, weights, self._operand @ curvature.directions)
        if is_sparse(self.matrix):
            return Curvature(apply_hessian, weights @ (self._operand**2).T)
        return Curvature(apply_hessian, weights, self.matrix)

    @cached_property
    def _operand(self) -> Matrix:
        return to_dense(self.matrix) if self.matrix.shape[0] <= MAX_DENSE_FEATURES else self.matrix

    @cached_property
    def _inverse(self) -> Matrix:
        """M's pseudo-inverse, by way of columns of unit length, which may be in any units."""
        lengths = np.sqrt((self._operand**2).sum(axis=0))
        if is_sparse(self.matrix):
            return sp.diags_array(1 / lengths**2) @ self._operand.T
        return np.linalg.pinv(self.matrix / lengths) / lengths[:, None]
