"""The rows of a problem, grouped by task for fast products. Rows of weight zero are omitted."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy
import scipy.sparse as sp

from ...._utils.validation import Array, is_sparse, to_dense
from ....modeling.data import Data, build_design_matrix
from ....modeling.outputs import OutputData
from ....modeling.shared_data import SharedData

MAX_STACK_ENTRIES = 2_000_000  # Bounds the temporary arrays of a product.
MAX_PADDING_RATIO = 1.2  # Up to this ratio of padded to actual size, a second stack is slower.
STACK_OVERHEAD = 10_000  # The fixed cost of a stack, in entries.
SPARSE_THRESHOLD = 200_000  # Entries of X. Up to this size, dense products are always faster.
SPARSE_ENTRY_COST = 8  # The cost of a nonzero, in dense entries.
MAX_MAPPED_COLUMNS = 150  # Up to this width, a dense block per task and output is faster than sparse rows.
MAX_FLOAT32_ENTRY = 1e9  # Products of three such numbers do not overflow float32.
COMPRESSION_THRESHOLD = 20_000  # With fewer entries, QR costs more time than it saves.
MIN_PIVOT_FRACTION = 1e-4  # Of a diagonal entry of XᵀX. Its factor then loses about four digits.


class Rows(ABC):
    """The block-diagonal design: z = matvec(W) + offset, with a target y and a weight for each z."""

    shape: tuple[int, int]  # that of W
    y: Array
    weight: Array
    offset: Array
    source: Array | None  # the index of each row in the problem, or None if the rows are compressed

    def restore_row_order(self, values: Array, total: int) -> Array:
        """Scatter one value per row to the problem's `total` rows. The rows must not be compressed."""
        assert self.source is not None
        return np.bincount(self.source, np.where(self.weight > 0, values, 0), total)

    @abstractmethod
    def matvec(self, W: Array) -> Array:
        """w_task · x for each row."""

    @abstractmethod
    def rmatvec(self, values: Array) -> Array:
        """Σ value · x over the rows of each task."""

    @abstractmethod
    def compute_squared_norms(self) -> Array:
        """‖x‖² for each row."""


class Stack(NamedTuple):
    """Tasks of similar size, padded to one size with zero rows of weight zero."""

    tasks: Array
    X: Array  # (tasks, rows, features)
    y: Array
    weight: Array
    offset: Array
    source: Array | None = None


class StackedRows(Rows):
    """Dense rows, in a few stacks that each take one batched product."""

    def __init__(self, stacks: list[Stack], shape: tuple[int, int]) -> None:
        self.shape = shape

        def concatenate_field(name: str) -> Array:
            return np.concatenate([getattr(stack, name).ravel() for stack in stacks])

        self.y = concatenate_field("y")
        self.weight = concatenate_field("weight")
        self.offset = concatenate_field("offset")
        self.source = None if stacks[0].source is None else concatenate_field("source")
        ends = np.cumsum([stack.y.size for stack in stacks]).tolist()
        self.stacks = [
            (stack.tasks, stack.X, slice(end - stack.y.size, end)) for stack, end in zip(stacks, ends)
        ]
        self._single_stack = stacks[0].X if len(stacks) == 1 else None

    def matvec(self, W: Array) -> Array:
        if self._single_stack is not None:
            return np.matvec(self._single_stack, W).ravel()
        return np.concatenate([np.matvec(X, W[tasks]).ravel() for tasks, X, _ in self.stacks])

    def rmatvec(self, values: Array) -> Array:
        if self._single_stack is not None:
            return np.vecmat(values.reshape(len(self._single_stack), -1), self._single_stack)
        result = np.empty(self.shape)
        for tasks, X, span in self.stacks:
            result[tasks] = np.vecmat(values[span].reshape(len(X), -1), X)
        return result

    def compute_squared_norms(self) -> Array:
        return np.concatenate([np.einsum("tmd,tmd->tm", X, X).ravel() for _, X, _ in self.stacks])

    @cached_property
    def float32_stacks(self) -> list[tuple[Array, Array, Array, Array]]:
        """Each stack's tasks, X and X² in float32, and X Xᵀ. Empty if a stack is tall or out of range."""
        for _, X, _ in self.stacks:
            if X.shape[1] > 2 * X.shape[2] or max(X.max(), -X.min()) > MAX_FLOAT32_ENTRY:
                return []
        return [
            (tasks, X.astype(np.float32), np.square(X, dtype=np.float32), X @ X.mT)
            for tasks, X, _ in self.stacks
        ]

    def iterate_scaled_stacks(self, curvature: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each stack's tasks, and its rows multiplied by the square root of their curvature."""
        root = np.sqrt(curvature)
        for tasks, X, span in self.stacks:
            yield tasks, X * root[span].reshape(len(X), -1, 1)


class SparseRows(Rows):
    """Sparse rows, as one block-diagonal matrix."""

    def __init__(self, data: Data, rows: Array, counts: Array) -> None:
        self.shape = len(counts), data.shape[1]
        self.y = data.y[rows]
        self.weight = data.weight[rows]
        self.offset = data.offset[rows]
        self.source = rows
        self.starts = np.r_[0, np.cumsum(counts)]
        self.X = sp.csr_array(data.take_rows(rows))
        self.design = build_design_matrix(self.X, data.index[rows], len(counts))
        self.transposed = self.design.T
        self.squares = self.transposed.power(2)

    def matvec(self, W: Array) -> Array:
        return self.design @ W.ravel()

    def rmatvec(self, values: Array) -> Array:
        return (self.transposed @ values).reshape(self.shape)

    def compute_squared_norms(self) -> Array:
        return self.squares.sum(axis=0)

    @cached_property
    def tasks(self) -> list[tuple[slice, sp.csr_array, Array | None]]:
        """Each task's span and rows and, if it has fewer rows than features, their dense X Xᵀ."""
        parts = [(span, self.X[span]) for span in map(slice, self.starts, self.starts[1:])]
        return [(span, X, (X @ X.T).toarray() if X.shape[0] < X.shape[1] else None) for span, X in parts]


class MappedRows(StackedRows):
    """Dense rows times a basis. The product is formed only when `stacks` is read."""

    def __init__(self, rows: StackedRows, basis: Array) -> None:
        self.rows = rows
        self.basis = basis if basis.ndim == 2 else np.diag(basis)
        self.shape = rows.shape
        self.y = rows.y
        self.weight = rows.weight
        self.source = rows.source

    @property
    def stacks(self) -> list[tuple[Array, Array, slice]]:  # type: ignore[override]
        return [(tasks, X @ self.basis, span) for tasks, X, span in self.rows.stacks]

    def matvec(self, W: Array) -> Array:
        return self.rows.matvec(W @ self.basis.T)

    def rmatvec(self, values: Array) -> Array:
        return self.rows.rmatvec(values) @ self.basis


class OutputRows(Rows):
    """The rows of several outputs. Those of output k are `parts[k]`, with columns scaled by `scales[k]`."""

    parts: list[Rows]

    def __init__(self, data: OutputData) -> None:
        shared = data.shared
        output_count = len(data.bases)
        if data.bases.ndim == 3 or (not is_sparse(shared.X) and shared.shape[1] <= MAX_MAPPED_COLUMNS):
            rows = _build_rows(shared.with_features(to_dense(shared.X)), compress=False)
            assert isinstance(rows, StackedRows)
            self.parts = [MappedRows(rows, basis) for basis in data.bases]
            self.scales = np.ones(data.bases.shape[:2])
        else:  # The outputs share one copy of the sparse rows.
            rows = SparseRows(shared, *_sort_by_task(shared))
            self.parts = [rows] * output_count
            self.scales = data.bases
        assert rows.source is not None
        self.shape = rows.shape[0], data.shape[1]
        self.source = (shared.shape[0] * np.arange(output_count)[:, None] + rows.source).ravel()
        self.y = data.y[self.source]
        self.offset = data.offset[self.source]
        self.weight = np.tile(rows.weight, output_count)

    def matvec(self, W: Array) -> Array:
        blocks = np.hsplit(W * self.scales.ravel(), len(self.parts))
        return np.concatenate([part.matvec(block) for part, block in zip(self.parts, blocks)])

    def rmatvec(self, values: Array) -> Array:
        blocks = values.reshape(len(self.parts), -1)
        return (
            np.hstack([part.rmatvec(block) for part, block in zip(self.parts, blocks)]) * self.scales.ravel()
        )

    def compute_squared_norms(self) -> Array:
        if isinstance(self.parts[0], SparseRows):
            return (self.parts[0].X.power(2) @ self.scales.T**2).T.ravel()
        return np.concatenate([part.compute_squared_norms() for part in self.parts])


# Variants of a problem share their Data, so a path of fits groups its rows once.
_cache: WeakKeyDictionary[Data, dict[bool, Rows]] = WeakKeyDictionary()


def group_rows(data: Data, compress: bool) -> Rows:
    """Return the rows grouped by task. `compress` allows reducing a least-squares task to d + 1 rows."""
    grouped = _cache.setdefault(data, {})
    if compress not in grouped:
        grouped[compress] = _build_rows(data, compress)
    return grouped[compress]


def _sort_by_task(data: Data) -> tuple[Array, Array]:
    """Return the indices of the rows with positive weight, sorted by task, and each task's row count."""
    n = len(data.tasks)
    key = np.where(data.weight > 0, data.index, n).astype(np.min_scalar_type(n))  # Enables radix sort.
    counts = np.bincount(key, minlength=n + 1)[:n]
    return np.argsort(key, kind="stable")[: counts.sum()], counts


def _build_rows(data: Data, compress: bool) -> Rows:
    n = len(data.tasks)
    row_count, d = data.shape
    if isinstance(data, OutputData) and row_count * d > SPARSE_THRESHOLD:
        return OutputRows(data)
    X = data.features
    if is_sparse(X) and row_count * d > SPARSE_THRESHOLD and X.shape[0] * d > SPARSE_ENTRY_COST * X.nnz:
        return SparseRows(data, *_sort_by_task(data))
    data = data.with_features(to_dense(X))
    if isinstance(data, SharedData) and data.common_weight is not None:
        return StackedRows(_build_shared_stacks(data, data.common_weight, compress), (n, d))
    rows, counts = _sort_by_task(data)
    stacks = _iterate_stacks(data, rows, counts)
    if compress and len(rows) * d > COMPRESSION_THRESHOLD and counts.max() > 2 * d:
        return StackedRows(_compress_stacks(stacks, n, d), (n, d))
    return StackedRows(list(stacks), (n, d))


def _build_shared_stacks(data: SharedData, weight: Array, compress: bool) -> list[Stack]:
    """Every task sees one X, without a copy. With `compress`, that is the R factor of √ω X and a zero row."""
    X = data.features[weight > 0] if not weight.all() else data.features
    row_count, d = X.shape
    grid_rows = np.argsort(data.grid_tasks)
    if compress and row_count > 2 * d:
        targets = data.build_grid(data.y - data.offset)[grid_rows] * np.sqrt(weight)
        R, projections = _project_targets(data.features * np.sqrt(weight)[:, None], targets)
        squared_residuals = np.vecdot(targets, targets) - np.vecdot(projections, projections)
        y = np.column_stack([projections, np.sqrt(np.maximum(squared_residuals, 0))])
        X = np.broadcast_to(np.vstack([R, np.zeros(d)]), (*y.shape, d))
        return [Stack(np.arange(len(y)), X, y, np.ones(y.shape), np.zeros(y.shape))]
    stacks = []
    for tasks in _group_by_size(np.full(len(grid_rows), row_count), d):
        source = len(weight) * grid_rows[tasks, None] + np.flatnonzero(weight)
        values = (data.y[source], data.weight[source], data.offset[source])
        stacks.append(Stack(tasks, np.broadcast_to(X, (*source.shape, d)), *values, source))
    return stacks


def _project_targets(X: Array, targets: Array) -> tuple[Array, Array]:
    """Return R and `targets` Q, for X = QR. Cholesky's method is several times faster where it is exact."""
    gram = X.T @ X
    R, status = scipy.linalg.lapack.dpotrf(gram)
    if status == 0 and (R.diagonal() ** 2 > MIN_PIVOT_FRACTION * gram.diagonal()).all():
        return R, scipy.linalg.lapack.dtrtrs(R, (targets @ X).T, trans=1)[0].T
    Q, R = np.linalg.qr(X)
    return R, targets @ Q


def _iterate_stacks(data: Data, rows: Array, counts: Array) -> Iterator[Stack]:
    starts = np.cumsum(counts) - counts
    for tasks in _group_by_size(counts, data.shape[1]):
        offsets = np.arange(max(1, counts[tasks].max()))
        padding = offsets >= counts[tasks, None]
        source = rows.take(starts[tasks, None] + offsets, mode="clip")
        stack = Stack(
            tasks, data.take_rows(source), data.y[source], data.weight[source], data.offset[source], source
        )
        stack.X[padding] = stack.weight[padding] = 0
        yield stack


def _group_by_size(counts: Array, d: int) -> Iterator[Array]:
    """Yield sorted groups of tasks for which padding costs less than another stack."""
    order = np.argsort(-counts, kind="stable")
    while len(order):
        padded = counts[order[0]] * d * np.arange(1, len(order) + 1)
        actual = np.cumsum(counts[order]) * d
        fits = (padded <= MAX_PADDING_RATIO * actual + STACK_OVERHEAD) & (padded <= MAX_STACK_ENTRIES)
        size = len(order) if fits.all() else max(1, int(np.argmin(fits)))
        yield np.sort(order[:size])
        order = order[size:]


def _compress_stacks(stacks: Iterator[Stack], n: int, d: int) -> list[Stack]:
    """Replace each task by the R factor of √ω [X, y], which has the same sum of squares for every w."""
    factors: list[tuple[Array, Array]] = []
    for stack in stacks:
        augmented = np.concatenate([stack.X, (stack.y - stack.offset)[:, :, None]], axis=2)
        augmented *= np.sqrt(stack.weight)[:, :, None]
        factors.append((stack.tasks, np.asarray(np.linalg.qr(augmented, mode="r"))))
    if n * (d + 1) <= 2 * sum(R.shape[0] * R.shape[1] for _, R in factors):
        merged = np.zeros((n, d + 1, d + 1))
        for tasks, R in factors:
            merged[tasks, : R.shape[1]] = R
        factors = [(np.arange(n), merged)]
    return [
        Stack(tasks, R[:, :, :d].copy(), R[:, :, d], np.ones(R.shape[:2]), np.zeros(R.shape[:2]))
        for tasks, R in factors
    ]
