"""The Euclidean projection onto a product of cones, in SCS's order and scaling, and its derivative."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from .nonsymmetric import project_exponential, project_power

MAX_DENSE_DIMENSION = 60  # The derivative for a larger cone is only an operator.
DIFFERENCE_STEP = 1e-6  # Of a central difference: about the cube root of the rounding error.

type Operator = Callable[[Array], Array]


class _Group(NamedTuple):
    """Cones of one kind and size. Both functions take one point per cone, as a (cones, dimension) array."""

    rows: Array
    project: Operator
    differentiate: Callable[[Array], Operator]


@dataclass(frozen=True)
class Cones:
    """The zero cone, the non-negative orthant, and second-order, semidefinite, exponential and power cones.

    A semidefinite cone of order k holds a lower triangle by columns, with off-diagonal entries times √2.
    """

    zero: int
    nonnegative: int
    second_order: tuple[int, ...] = ()
    semidefinite: tuple[int, ...] = ()
    exponential: int = 0
    power: tuple[float, ...] = ()

    @cached_property
    def dimensions(self) -> Array:
        """The number of rows of each cone. Each linear row counts as a cone."""
        triangles = [order * (order + 1) // 2 for order in self.semidefinite]
        linear = [1] * (self.zero + self.nonnegative)
        return np.array(
            [*linear, *self.second_order, *triangles, *[3] * (self.exponential + len(self.power))]
        )

    @cached_property
    def starts(self) -> Array:
        """The first row of each cone."""
        return np.cumsum(self.dimensions) - self.dimensions

    def compute_cone_maxima(self, values: Array) -> Array:
        """Return for each row the maximum of `values` over the rows of its cone."""
        return np.maximum.reduceat(values, self.starts).repeat(self.dimensions)

    def project_point(self, point: Array) -> Array:
        """Return the nearest point of the cones."""
        result = np.maximum(point, 0)
        result[: self.zero] = 0
        for group in self._groups:
            result[group.rows] = group.project(point[group.rows])
        return result

    def differentiate_projection(self, point: Array) -> tuple[Operator, sp.csr_array]:
        """Return the derivative at `point`, and a sparse matrix that equals it except on large cones."""
        diagonal = np.where(point > 0, 1.0, 0.0)
        diagonal[: self.zero] = 0
        operators = []
        blocks = []
        for group in self._groups:
            operator = group.differentiate(point[group.rows])
            count, dimension = group.rows.shape
            if dimension > MAX_DENSE_DIMENSION:
                diagonal[group.rows] = 0.5
                operators.append((group.rows, operator))
                continue
            diagonal[group.rows] = 0
            values = np.stack([operator(np.tile(unit, (count, 1))) for unit in np.eye(dimension)], axis=2)
            indices = (group.rows.repeat(dimension), np.tile(group.rows, dimension).ravel())
            blocks.append(sp.coo_array((values.ravel(), indices), shape=(len(point), len(point))))
        matrix = sum(blocks, sp.diags_array(diagonal)).tocsr()

        def apply_derivative(direction: Array) -> Array:
            result = matrix @ direction
            for rows, operator in operators:
                result[rows] = operator(direction[rows])
            return result

        return apply_derivative, matrix

    @cached_property
    def _groups(self) -> list[_Group]:
        return [group for group in self._iterate_groups() if group.rows.size]

    def _iterate_groups(self) -> Iterator[_Group]:
        counts = [
            self.zero + self.nonnegative,
            len(self.second_order),
            len(self.semidefinite),
            self.exponential,
        ]
        _, second_order, semidefinite, exponential, power = np.split(self.starts[:, None], np.cumsum(counts))
        for dimension in sorted(set(self.second_order)):
            rows = second_order[np.equal(self.second_order, dimension)] + np.arange(dimension)
            yield _Group(rows, _project_second_order, _differentiate_second_order)
        for order in sorted(set(self.semidefinite)):
            rows = semidefinite[np.equal(self.semidefinite, order)] + np.arange(order * (order + 1) // 2)
            yield _Group(rows, _project_semidefinite, _differentiate_semidefinite)
        power_projection = partial(project_power, exponents=np.array(self.power))
        for starts, project in ((exponential, project_exponential), (power, power_projection)):
            yield _Group(starts + np.arange(3), project, partial(_differentiate_numerically, project))


def _project_second_order(points: Array) -> Array:
    heights = points[:, :1]
    norms = np.linalg.norm(points[:, 1:], axis=1, keepdims=True)
    directions = points[:, 1:] / np.where(norms > 0, norms, 1)
    boundary = np.maximum(heights + norms, 0) / 2 * np.hstack([np.ones_like(heights), directions])
    return np.where(norms <= heights, points, boundary)


def _differentiate_second_order(points: Array) -> Operator:
    heights = points[:, :1]
    norms = np.linalg.norm(points[:, 1:], axis=1, keepdims=True)
    safe_norms = np.where(norms > 0, norms, 1)
    directions = points[:, 1:] / safe_norms
    is_interior = norms < heights
    on_boundary = (norms >= heights) & (norms > -heights)

    def apply_derivative(D: Array) -> Array:
        radial = (directions * D[:, 1:]).sum(axis=1, keepdims=True)
        along_ray = (D[:, :1] + radial) / 2
        tangential = (1 + heights / safe_norms) / 2 * (D[:, 1:] - directions * radial)
        return is_interior * D + on_boundary * np.hstack([along_ray, along_ray * directions + tangential])

    return apply_derivative


def _unpack_triangles(points: Array) -> Array:
    order = int(np.sqrt(2 * points.shape[1]))
    i, j = np.triu_indices(order)
    matrices = np.empty((len(points), order, order))
    matrices[:, i, j] = matrices[:, j, i] = points / np.where(i == j, 1, np.sqrt(2))
    return matrices


def _pack_triangles(matrices: Array) -> Array:
    i, j = np.triu_indices(matrices.shape[1])
    return matrices[:, i, j] * np.where(i == j, 1, np.sqrt(2))


def _project_semidefinite(points: Array) -> Array:
    values, vectors = np.linalg.eigh(_unpack_triangles(points))
    return _pack_triangles(vectors * np.maximum(values, 0)[:, None] @ vectors.mT)


def _differentiate_semidefinite(points: Array) -> Operator:
    """The divided differences of max(λ, 0) scale each entry in the eigenbasis."""
    values, vectors = np.linalg.eigh(_unpack_triangles(points))
    positive = np.maximum(values, 0)
    absolute = np.abs(values) + 1e-300
    factors = (positive[:, None] + positive[:, :, None]) / (absolute[:, None] + absolute[:, :, None])
    return lambda D: _pack_triangles(
        vectors @ (factors * (vectors.mT @ _unpack_triangles(D) @ vectors)) @ vectors.mT
    )


def _differentiate_numerically(project: Operator, points: Array) -> Operator:
    """Central differences. A projection's derivative is symmetric, with eigenvalues from 0 to 1."""
    steps = DIFFERENCE_STEP * np.linalg.norm(points, axis=1, keepdims=True) + 1e-100
    moves = np.eye(3)[:, None] * steps
    forward, backward = project(np.stack([points + moves, points - moves]))
    jacobians = ((forward - backward) / (2 * steps)).swapaxes(0, 1)
    values, vectors = np.linalg.eigh((jacobians + jacobians.mT) / 2)
    jacobians = vectors * values.clip(0, 1)[:, None] @ vectors.mT
    return lambda D: np.matvec(jacobians, D)
