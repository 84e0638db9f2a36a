"""The graphs that the L-step searches over: one for each vector u of degree multipliers,

    S_ij = clip(base_ij − ‖p_i − p_j‖² + (u_i + u_j)/2, lower_ij, upper_ij).

With few tasks such a graph is one dense matrix. `tiled` has the representations for many.
"""

from abc import abstractmethod
from functools import cached_property, lru_cache

import numpy as np

from ..._utils.validation import Array
from ...modeling.graphs.bounds import GraphBounds
from ...modeling.graphs.graph import Graph, MatrixGraph, StoredGraph, UniformGraph, clear_diagonal

type Limits = tuple[Array | float, Array | float] | None  # None means only non-negativity.

# Largest squared norm over largest degree. Above it, inner products lose the distance between close points.
CANCELLATION_THRESHOLD = 1e3


class Target:
    """The matrix to project: `degrees`, and edge weights base_ij − ‖p_i − p_j‖² with p = W / scale."""

    def __init__(
        self, base: StoredGraph, W: Array, scale: float, degrees: Array, bounds: GraphBounds
    ) -> None:
        self.base = base
        self.W = W
        self.scale = scale
        self.degrees = degrees
        self.bounds = bounds
        self.ones = _get_ones(len(W))
        self.points = (W - self.ones.dot(W) / len(W)) / scale
        self.norms = np.vecdot(self.points, self.points)
        self.needs_differences = self.norms.max() > CANCELLATION_THRESHOLD * np.abs(degrees).max()
        # Whether `compute_remainder` is zero.
        self.is_factored = isinstance(base, UniformGraph) and not self.needs_differences

    def build_factors(self, u: Array) -> tuple[Array, Array]:
        """Return (left, right), where left @ right.T holds the distances, multipliers and a uniform base.

        `right` is [1, ·, p], so that one product of a graph with it gives both the degrees and S p.
        """
        half = (u + self.base.weight if isinstance(self.base, UniformGraph) else u) / 2
        left, right = np.ones((2, len(u), self.points.shape[1] + 2))
        left[:, 2:] = 0 if self.needs_differences else 2 * self.points
        right[:, 2:] = self.points
        left[:, 0] = right[:, 1] = half if self.needs_differences else half - self.norms
        return left, right

    def compute_remainder(self, rows: Array, columns: Array) -> Array | float:
        """Return the unclipped weights of a block minus the product of the factors."""
        remainder = 0.0 if isinstance(self.base, UniformGraph) else self.base.get_block(rows, columns)
        if not self.needs_differences:
            return remainder
        from scipy.spatial.distance import cdist

        return remainder - cdist(self.points[rows], self.points[columns], "sqeuclidean")

    def get_limits(self, rows: Array, columns: Array) -> Limits:
        return self.bounds.get_block(rows, columns) if self.bounds.limits_edges else None

    def compute_unclipped_weights(self, u: Array) -> Array:
        """Return the dense (tasks, tasks) weights at u, before their bounds are applied."""
        pair_terms, task_terms = self._dense_terms
        half = 0.5 * u + task_terms
        return pair_terms + (half[:, None] + half)

    @cached_property
    def _dense_terms(self) -> tuple[Array, Array | float]:
        """P and t, such that the unclipped weights at u = 0 are P_ij + t_i + t_j."""
        if self.is_factored:
            return (self.points + self.points).dot(self.points.T), self.base.background / 2 - self.norms
        tasks = np.arange(len(self.degrees))
        left, right = self.build_factors(np.zeros(len(tasks)))
        return left @ right.T + self.compute_remainder(tasks, tasks), 0.0


@lru_cache(maxsize=1)
def _get_ones(size: int) -> Array:
    """Return a shared vector of ones, since a product with it is faster than a sum along an axis."""
    return np.ones(size)


class ThresholdGraph(Graph):
    """The graph of a target at u."""

    multipliers: Array
    is_approximate = False  # Whether `degrees` come from float32, and serve only to choose a Newton step.

    @abstractmethod
    def find_free_edges(self) -> Graph:
        """Return the graph with weight 1 on each edge that is strictly within its bounds."""


class DenseGraph(MatrixGraph, ThresholdGraph):
    """The representation for few tasks."""

    weights: Array
    _laplacian: Array | None = None

    def __init__(self, target: Target, u: Array) -> None:
        self.limits = None
        if target.bounds.limits_edges:
            tasks = np.arange(len(u))
            self.limits = target.bounds.get_block(tasks, tasks)
        self.multipliers = u
        self.weights = clip_weights(target.compute_unclipped_weights(u), self.limits)
        self.degrees = self.weights.dot(target.ones)

    def apply(self, V: Array) -> Array:
        if self._laplacian is None:
            self._laplacian = -self.weights
            self._laplacian.ravel()[:: len(V) + 1] = self.degrees
        return self._laplacian.dot(V - V[0])

    def find_free_edges(self) -> Graph:
        return MatrixGraph(mark_free_edges(self.weights, self.limits))

    def compute_squared_distance(self, prior: StoredGraph) -> float:
        if isinstance(prior, UniformGraph):
            difference = clear_diagonal(self.weights - prior.weight)
        else:
            tasks = np.arange(self.n)
            difference = self.weights - prior.get_block(tasks, tasks)
        return float(np.vdot(difference, difference))


def clip_weights(weights: Array, limits: Limits) -> Array:
    """Clip a strip of weights to `limits` and clear its diagonal, in place."""
    if limits is None:
        np.maximum(weights, 0.0, out=weights)
    else:
        weights.clip(*limits, out=weights)
    return clear_diagonal(weights)


def mark_free_edges(weights: Array, limits: Limits) -> Array:
    """Return 1.0 where a weight is strictly within `limits`, and 0.0 elsewhere."""
    is_free = weights > 0.0 if limits is None else (weights > limits[0]) & (weights < limits[1])
    return is_free.astype(float)
