"""Threshold graphs of many tasks, within the strips of a `Screen`.

If the strips are dense, a graph is recomputed one strip at a time and needs no storage for its edges. If they
are sparse, the screen lists individual pairs, and a graph is a sparse matrix.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp

from ..._utils.threads import map_in_order
from ..._utils.validation import Array
from ...modeling.graphs.graph import (
    Graph,
    SparseGraph,
    StoredGraph,
    Strip,
    UniformGraph,
    clear_diagonal,
    restore_order,
    sum_strip_products,
)
from .screening import TILE_SIZE, Screen
from .threshold import Target, ThresholdGraph, clip_weights, mark_free_edges

SMALL_GRAPH_THRESHOLD = 1_000_000  # So few entries stay in the CPU cache, so storing beats recomputing.
MAX_CACHED_ENTRIES = 16_000_000  # 128 MB. A larger graph is recomputed for each product.
CHUNK_SIZE = 80_000  # Coordinate differences that fit in the CPU cache.
PARALLEL_THRESHOLD = 30_000  # With fewer entries per strip, threads mostly wait for the GIL.
CANCELLATION_THRESHOLD = 1e-2  # A relatively smaller difference of sums of squares has lost too many digits.


class Tiling:
    """Builds a target's graph at any u, and reuses its screen for the next target."""

    screen: Screen | None = None
    target: Target | None = None

    def build_graph(
        self, target: Target, u: Array, precompute_product: bool = False, approximate: bool = False
    ) -> ThresholdGraph:
        """Build the graph at u. That pass may also compute L W, or else be `approximate`."""
        screen = self.screen.update_candidates(target, u) if self.screen else Screen(target, u)
        if screen.height == 1 and (screen is not self.screen or target is not self.target):
            self.distances = _compute_squared_distances(target.points.take(screen.order, axis=0), screen)
        self.screen = screen
        self.target = target
        if screen.height == 1:
            return ListedGraph(screen, self.distances, u, target.base.background)
        return StripGraph(target, screen, u, precompute_product, approximate)


def _compute_squared_distances(points: Array, screen: Screen) -> Array:
    rows = np.arange(len(points)).repeat(np.diff(screen.starts))
    distances = np.empty(len(rows))
    ones = np.ones(points.shape[1])
    step = 1 + CHUNK_SIZE // points.shape[1]

    def fill_chunk(start: int) -> None:
        span = slice(start, start + step)
        differences = points.take(rows[span], axis=0)
        differences -= points.take(screen.columns[span], axis=0)
        np.matmul(np.square(differences, out=differences), ones, out=distances[span])

    list(map_in_order(fill_chunk, range(0, len(rows), step)))
    return distances


class ListedGraph(SparseGraph, ThresholdGraph):
    """The representation for few edges per task."""

    def __init__(self, screen: Screen, distances: Array, u: Array, base: float) -> None:
        half = (u[screen.order] + base) / 2
        weights = half.take(screen.columns)
        weights += half.repeat(np.diff(screen.starts))
        weights -= distances
        edges = np.flatnonzero(weights > 0)
        upper = weights.take(edges), screen.columns.take(edges), edges.searchsorted(screen.starts)
        super().__init__(sp.csr_array(upper, shape=(len(u), len(u))), screen.order)
        self.multipliers = u

    def find_free_edges(self) -> Graph:
        pattern = np.ones(self.upper.nnz), self.upper.indices, self.upper.indptr
        return SparseGraph(sp.csr_array(pattern, shape=self.upper.shape), self.order)


class _BlockGraph(Graph):
    """A graph whose strips are a function of their rows and columns, in the screen's order."""

    def __init__(self, compute_block: Callable[[slice, Array], Array], screen: Screen) -> None:
        self._compute_block = compute_block
        self.screen = screen
        self.order = screen.order
        self.entry_count = TILE_SIZE * len(screen.columns)
        self._tiles = range(len(screen.starts) - 1)
        self._cache: dict[int, Array] | None = {} if self.entry_count <= SMALL_GRAPH_THRESHOLD else None
        self._has_coarse_form = screen.is_dense and self._cache is None

    def _get_strip(self, tile: int) -> tuple[slice, Array, Array]:
        rows = slice(tile * TILE_SIZE, (tile + 1) * TILE_SIZE)
        columns = self.screen.columns[self.screen.starts[tile] : self.screen.starts[tile + 1]]
        if self._cache is None:
            return rows, columns, self._compute_block(rows, columns)
        if tile not in self._cache:
            self._cache[tile] = self._compute_block(rows, columns)
        return rows, columns, self._cache[tile]

    def _multiply_strips(self, V: Array, store_sums: bool = False) -> Array:
        """Return S V. With `store_sums`, V's first column must be ones, and the sums of S are stored."""
        V = V.take(self.order, axis=0)

        def multiply_strip(tile: int) -> tuple[slice, Array, Array, Array, float]:
            rows, columns, weights = self._get_strip(tile)
            squares = np.nan
            # Σ S² is needed only for the last graph, which is seldom an uncached one built for its degrees.
            if store_sums and (self._cache or V.shape[1] > 1):
                squares = sum_strip_products(weights, weights)
            return rows, columns, weights @ V.take(columns, axis=0), weights.T @ V[rows], squares

        product = np.zeros(V.shape)
        tile_weights = []
        sum_of_squares = 0.0
        map_tiles = map_in_order if self.entry_count > PARALLEL_THRESHOLD * len(self._tiles) else map
        for rows, columns, row_product, column_product, squares in map_tiles(multiply_strip, self._tiles):
            product[rows] += row_product
            later = columns[len(row_product) :]
            product[later] = product.take(later, axis=0) + column_product[len(row_product) :]
            sum_of_squares += squares
            if store_sums and self._has_coarse_form:
                tile_weights.append(np.bincount(columns // TILE_SIZE, column_product[:, 0], len(self._tiles)))
        product = restore_order(product, self.order)
        if store_sums:
            self.degrees = product[:, 0].copy()
            self.sum_of_squares = sum_of_squares
            self._tile_weights = np.array(tile_weights)
        return product

    def multiply_adjacency(self, V: Array) -> Array:
        if self._cache is None and self.entry_count <= MAX_CACHED_ENTRIES:
            self._cache = {}
        return self._multiply_strips(V)

    def iterate_strips(self) -> Iterator[Strip]:
        for rows, columns, weights in map(self._get_strip, self._tiles):
            yield self.order[rows], self.order[columns], weights

    @property
    def coarse(self) -> Graph:
        return _CoarseGraph(self, self._tile_weights) if self._has_coarse_form else self


class StripGraph(_BlockGraph, ThresholdGraph):
    """The representation for many edges per task. One pass gives the degrees, Σ S² and L W."""

    _point_product: Array | None = None  # L p

    def __init__(
        self, target: Target, screen: Screen, u: Array, precompute_product: bool, approximate: bool
    ) -> None:
        left, self._right_factor = target.build_factors(u)
        left, right = (factor.take(screen.order, axis=0) for factor in (left, self._right_factor))
        self.is_approximate = approximate and TILE_SIZE * len(screen.columns) > SMALL_GRAPH_THRESHOLD
        if self.is_approximate:
            left = left.astype(np.float32)
            right = right.astype(np.float32)
        super().__init__(partial(_compute_weights, target, screen.order, left, right), screen)
        self.target = target
        self.multipliers = u
        if precompute_product and self._cache is None:
            self._point_product = self._multiply_points()
        else:
            self._multiply_strips(np.ones((len(u), 1), left.dtype), store_sums=True)

    def apply(self, V: Array) -> Array:
        if V is not self.target.W or self.target.scale == np.inf:
            return super().apply(V)
        if self._point_product is None:
            self._point_product = self._multiply_points()
        return self.target.scale * self._point_product

    def compute_squared_distance(self, prior: StoredGraph) -> float:
        if isinstance(prior, UniformGraph):
            squared_norms = self.sum_of_squares + prior.weight * prior.degrees.sum()
            distance = squared_norms - 2 * prior.weight * self.degrees.sum()
            if distance > CANCELLATION_THRESHOLD * squared_norms:
                return float(distance)
        return super().compute_squared_distance(prior)

    def find_free_edges(self) -> Graph:
        def mark_block(rows: slice, columns: Array) -> Array:
            weights = self._get_strip(rows.start // TILE_SIZE)[2]
            return mark_free_edges(weights, self.target.get_limits(self.order[rows], self.order[columns]))

        graph = _BlockGraph(mark_block, self.screen)
        graph._multiply_strips(np.ones((self.n, 1)), store_sums=True)
        return graph

    def _multiply_points(self) -> Array:
        """Return L p, and store the sums of S in the same pass."""
        right = self._right_factor
        product = self._multiply_strips(right, store_sums=True)
        return self.degrees[:, None] * right[:, 2:] - product[:, 2:]


class _CoarseGraph(Graph):
    """The total weight between each two tiles, distributed over their tasks in proportion to the degrees."""

    def __init__(self, fine: _BlockGraph, tile_weights: Array) -> None:
        self.fine = fine
        self.degrees = fine.degrees
        self.tile_weights = tile_weights + np.triu(tile_weights, 1).T
        tile = restore_order(np.arange(fine.n) // TILE_SIZE, fine.order)
        totals = self.tile_weights.sum(axis=1)[tile]
        fractions = np.divide(fine.degrees, totals, out=np.zeros(fine.n), where=totals > 0)
        self.prolongation = sp.csr_array((fractions, tile, np.arange(fine.n + 1)))
        self.restriction = self.prolongation.T

    def multiply_adjacency(self, V: Array) -> Array:
        return self.prolongation @ (self.tile_weights @ (self.restriction @ V))

    def iterate_strips(self) -> Iterator[Strip]:
        return self.fine.iterate_strips()


def _compute_weights(
    target: Target, order: Array, left: Array, right: Array, rows: slice, columns: Array
) -> Array:
    weights = left[rows] @ right.take(columns, axis=0).T
    if target.is_factored and not target.bounds.limits_edges:
        zeros = np.zeros(len(columns), weights.dtype)  # NumPy vectorises the maximum with an array only.
        return clear_diagonal(np.maximum(weights, zeros, out=weights))
    weights += target.compute_remainder(order[rows], order[columns])
    return clip_weights(weights, target.get_limits(order[rows], order[columns]))
