"""Weighted graphs on the tasks, represented so that no n × n matrix is required."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..._utils.memory import check_memory
from ..._utils.validation import Array, Matrix, MatrixLike, is_sparse, to_dense, validate_matrix

STRIP_HEIGHT = 128  # Large enough for efficient matrix products, small enough for the CPU cache.
MAX_DEFECT = 1e-6  # Relative deviation from a Laplacian that a solver's output may have.

type Strip = tuple[Array, Array, Array]


class Graph(ABC):
    """Edge weights S ≥ 0 and their Laplacian L = diag(S 1) − S."""

    degrees: Array
    multipliers: Array | None = None  # of the degrees, if the graph is a function of them and of W
    excess = 0.0  # estimated suboptimality of the objective, if the graph is from an inexact L-step

    @property
    def n(self) -> int:
        return len(self.degrees)

    @abstractmethod
    def iterate_strips(self) -> Iterator[Strip]:
        """Yield (rows, columns, S[rows][:, columns]) for a few rows at a time.

        The columns are the rows themselves, then tasks of later strips. Omitted pairs have no edge.
        """

    @abstractmethod
    def multiply_adjacency(self, V: Array) -> Array:
        """Return S V."""

    def apply(self, V: Array) -> Array:
        """Return L V."""
        V = V - V[0]  # L 1 = 0, and a common offset would only add rounding error
        return self.degrees[:, None] * V - self.multiply_adjacency(V)

    @property
    def coarse(self) -> Graph:
        """A graph with the same degrees and approximately the same products, which may be much cheaper."""
        return self

    def iterate_covering_strips(self, find_columns: Callable[[Array, Array], Array]) -> Iterator[Strip]:
        """Yield the strips, extended by the columns `find_columns(rows, later)`.

        `later` is a mask of the tasks in later strips.
        """
        later = np.ones(self.n, dtype=bool)
        for rows, columns, weights in self.iterate_strips():
            later[rows] = False
            if len(columns) < self.n:
                requested = find_columns(rows, later)
                extra = np.setdiff1d(requested[later[requested]], columns)
                columns = np.concatenate([columns, extra])
                weights = np.concatenate([weights, np.zeros((len(rows), len(extra)))], axis=1)
            yield rows, columns, weights

    def iterate_full_strips(self) -> Iterator[Strip]:
        """Yield the strips, with no pair omitted."""
        return self.iterate_covering_strips(lambda rows, later: np.flatnonzero(later))

    def compute_squared_distance(self, prior: StoredGraph) -> float:
        """Return Σ (S_ij − prior_ij)² over all i ≠ j."""
        total = 0.0
        omitted_count = self.n**2
        strips = self.iterate_covering_strips(lambda rows, later: prior.find_listed_tasks(rows))
        for rows, columns, weights in strips:
            difference = weights - prior.get_block(rows, columns)
            total += sum_strip_products(difference, difference)
            omitted_count -= len(rows) * (2 * len(columns) - len(rows))
        return total + omitted_count * prior.background**2

    def iterate_edge_batches(self) -> Iterator[Strip]:
        """Yield batches of edges as (first, second, weight), each edge once, with first < second."""
        for rows, columns, weights in self.iterate_strips():
            i, j = np.nonzero(np.triu(weights, 1))
            yield np.minimum(rows[i], columns[j]), np.maximum(rows[i], columns[j]), weights[i, j]

    @cached_property
    def n_edges(self) -> int:
        return sum(int(np.count_nonzero(np.triu(weights, 1))) for _, _, weights in self.iterate_strips())

    def laplacian(self) -> Array:
        """Return L as a dense array, or raise `TooLargeError`."""
        check_memory(16.0 * self.n**2, f"a dense Laplacian of {self.n:,} tasks", "use the edges instead")
        L = np.zeros((self.n, self.n))
        for rows, columns, weights in self.iterate_strips():
            # Each pair once, as in `iterate_edge_batches`: rounding may leave a strip slightly asymmetric.
            L[np.ix_(rows, columns)] -= np.triu(weights, 1)
        L += L.T
        np.fill_diagonal(L, 0 - L.sum(axis=1))
        return L

    def label_components(self) -> Array:
        """Return the index of each task's connected component."""
        from scipy.sparse.csgraph import connected_components

        labels = np.arange(self.n)
        # Each pass costs O(n), so it processes at least n edges.
        for first, second, weight in _merge_batches(self.iterate_edge_batches(), self.n):
            adjacency = sp.coo_array((weight, (labels[first], labels[second])), shape=(self.n, self.n))
            labels = connected_components(adjacency.tocsr(), directed=False)[1][labels]
        return np.unique(labels, return_inverse=True)[1]


class StoredGraph(Graph):
    """A graph with random access to its weights, which a prior requires."""

    @property
    @abstractmethod
    def background(self) -> float:
        """The weight of every pair that `find_listed_tasks` omits."""

    @abstractmethod
    def find_listed_tasks(self, rows: Array) -> Array:
        """Return the tasks whose weight with one of `rows` may differ from `background`, with repeats."""

    @abstractmethod
    def get_block(self, rows: Array, columns: Array) -> Array:
        """Return S[rows][:, columns] as a new dense array, for columns that begin with the rows."""

    def iterate_strips(self) -> Iterator[Strip]:
        for start in range(0, self.n, STRIP_HEIGHT):
            columns = np.arange(start, self.n)
            yield columns[:STRIP_HEIGHT], columns, self.get_block(columns[:STRIP_HEIGHT], columns)


class UniformGraph(StoredGraph):
    """The same weight on every pair. Weight 1 gives the paper's L0, and weight 0 no edges."""

    def __init__(self, n: int, weight: float = 1.0) -> None:
        self.weight = weight
        self.degrees = np.full(n, weight * (n - 1.0))

    @property
    def background(self) -> float:
        return self.weight

    @cached_property
    def n_edges(self) -> int:
        return self.n * (self.n - 1) // 2 if self.weight else 0

    def find_listed_tasks(self, rows: Array) -> Array:
        return rows[:0]

    def iterate_strips(self) -> Iterator[Strip]:
        if self.weight:
            return super().iterate_strips()
        return SparseGraph(sp.csr_array((self.n, self.n))).iterate_strips()

    def get_block(self, rows: Array, columns: Array) -> Array:
        return clear_diagonal(np.full((len(rows), len(columns)), self.weight, dtype=float))

    def multiply_adjacency(self, V: Array) -> Array:
        return self.weight * (V.sum(axis=0) - V)

    def label_components(self) -> Array:
        return np.zeros(self.n, dtype=np.intp) if self.weight else np.arange(self.n)


class MatrixGraph(StoredGraph):
    """A symmetric matrix of weights with a zero diagonal, dense or sparse."""

    def __init__(self, weights: Matrix) -> None:
        self.weights = weights
        self.degrees = weights.sum(axis=1)

    @classmethod
    def from_edges(cls, n: int, first: Array, second: Array, weight: Array) -> MatrixGraph:
        """Create the graph on n tasks with the given edges, each listed once."""
        half = sp.csr_array((weight, (first, second)), shape=(n, n), dtype=float)
        weights = half + half.T
        return cls(weights.toarray() if n <= STRIP_HEIGHT else weights)

    @cached_property
    def background(self) -> float:
        if is_sparse(self.weights) or self.n == 1:
            return 0.0
        return float(self.weights.min(where=~np.eye(self.n, dtype=bool), initial=np.inf))

    def find_listed_tasks(self, rows: Array) -> Array:
        strip = self.weights[rows]
        if is_sparse(strip):
            return strip.tocsr().indices
        return np.flatnonzero((strip > self.background).any(axis=0))

    def get_block(self, rows: Array, columns: Array) -> Array:
        return np.ascontiguousarray(to_dense(self.weights[rows][:, columns]))

    def iterate_strips(self) -> Iterator[Strip]:
        return self._sparse.iterate_strips() if is_sparse(self.weights) else super().iterate_strips()

    def iterate_edge_batches(self) -> Iterator[Strip]:
        if is_sparse(self.weights):
            return self._sparse.iterate_edge_batches()
        return super().iterate_edge_batches()

    def multiply_adjacency(self, V: Array) -> Array:
        return self.weights @ V

    @property
    def _sparse(self) -> SparseGraph:
        return SparseGraph(sp.csr_array(sp.triu(self.weights, 1)))


class SparseGraph(Graph):
    """Each edge once, above the diagonal of a sparse matrix whose rows are the tasks in `order`."""

    def __init__(self, upper: sp.csr_array, order: Array | None = None) -> None:
        self.upper = upper
        self._lower = upper.T
        self.order = np.arange(upper.shape[0]) if order is None else order
        self.degrees = self.multiply_adjacency(np.ones(len(self.order)))

    def multiply_adjacency(self, V: Array) -> Array:
        ordered = V.take(self.order, axis=0)
        return restore_order(self.upper @ ordered + self._lower @ ordered, self.order)

    def iterate_strips(self) -> Iterator[Strip]:
        indptr = self.upper.indptr
        for start in range(0, self.n, STRIP_HEIGHT):
            rows = np.arange(start, min(start + STRIP_HEIGHT, self.n))
            height = len(rows)
            span = slice(indptr[start], indptr[start + height])
            columns, column_indices = np.unique(np.r_[rows, self.upper.indices[span]], return_inverse=True)
            row_indices = np.repeat(rows - start, indptr[rows + 1] - indptr[rows])
            weights = np.zeros((height, len(columns)))
            weights[row_indices, column_indices[height:]] = self.upper.data[span]
            weights[:, :height] += weights[:, :height].T.copy()
            yield self.order[rows], self.order[columns], weights

    def iterate_edge_batches(self) -> Iterator[Strip]:
        edges = self.upper.tocoo()
        present = edges.data != 0
        first = self.order[edges.row[present]]
        second = self.order[edges.col[present]]
        yield np.minimum(first, second), np.maximum(first, second), edges.data[present]

    def compute_squared_distance(self, prior: StoredGraph) -> float:
        if not isinstance(prior, UniformGraph):
            return super().compute_squared_distance(prior)
        difference = self.upper.data - prior.weight
        omitted_count = self.n * (self.n - 1) - 2 * len(difference)
        return 2 * float(difference @ difference) + omitted_count * prior.weight**2


def _merge_batches(batches: Iterator[Strip], min_size: int) -> Iterator[Iterator[Array]]:
    """Concatenate consecutive batches until they have `min_size` edges."""
    pending = []
    edge_count = 0
    for batch in batches:
        pending.append(batch)
        edge_count += len(batch[0])
        if edge_count >= min_size:
            yield map(np.concatenate, zip(*pending))
            pending = []
            edge_count = 0
    if pending:
        yield map(np.concatenate, zip(*pending))


def restore_order(values: Array, order: Array) -> Array:
    """Return the array whose rows, taken in `order`, are `values`."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return values.take(inverse, axis=0)


def clear_diagonal(strip: Array) -> Array:
    """Set the diagonal of a C-contiguous strip to zero in place, faster than `np.fill_diagonal` does."""
    strip.ravel()[:: strip.shape[1] + 1][: len(strip)] = 0
    return strip


def extract_symmetric_off_diagonal(matrix: Matrix) -> Matrix:
    """Return the symmetric part of `matrix` with a zero diagonal, sparse if `matrix` is."""
    build_diagonal = sp.diags_array if is_sparse(matrix) else np.diag
    return (matrix + matrix.T) / 2 - build_diagonal(matrix.diagonal())


def sum_strip_products(first: Array, second: Array) -> float:
    """Return Σ first · second over the ordered pairs that one strip represents."""
    height = len(first)
    return float(2 * np.vdot(first, second) - np.vdot(first[:, :height], second[:, :height]))


def read_laplacian(name: str, L: MatrixLike | Graph, n: int) -> tuple[Graph, dict[str, float], float]:
    """Return the graph of L's negative entries, the violation of each Laplacian property, and ‖L‖."""
    if isinstance(L, Graph):
        if L.n != n:
            raise ValueError(f"{name} must be a graph on {n} tasks, not {L.n}")
        return L, {}, 0.0
    L = validate_matrix(name, L, (n, n))
    signed_weights = extract_symmetric_off_diagonal(-L)
    weights = signed_weights * (signed_weights > 0)
    defects = {
        "it is not symmetric": _compute_norm(L - L.T) / 2,
        "it has positive entries off the diagonal": _compute_norm(signed_weights - weights),
        "its rows do not sum to zero": _compute_norm(L.sum(axis=1)),
    }
    return MatrixGraph(weights), defects, _compute_norm(L)


def as_graph(name: str, L: MatrixLike | Graph, n: int) -> Graph:
    """Return the graph of L. Raise `ValueError` unless L is a Laplacian to within `MAX_DEFECT`."""
    graph, defects, norm = read_laplacian(name, L, n)
    causes = [cause for cause, defect in defects.items() if defect > MAX_DEFECT * norm + 1e-12]
    if causes:
        raise ValueError(f"{name} is not a Laplacian: {' and '.join(causes)}")
    return graph


def _compute_norm(matrix: Matrix) -> float:
    return float(np.linalg.norm(matrix.data if is_sparse(matrix) else matrix))
