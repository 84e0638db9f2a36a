"""The per-task blocks XᵀDX of the W-step's Hessian, and approximate inverses of them.

Each class provides the product, the inverse of block + diag(shift) for each task, and the inverse of the
blocks summed over groups of tasks. A shift has a row for each task, with one column or one for each feature.
"""

from abc import ABC, abstractmethod
from copy import copy
from functools import partial

import numpy as np
import scipy
import scipy.sparse as sp

from ...._utils.validation import Array
from .iterations import Operator
from .rows import OutputRows, Rows, SparseRows, StackedRows

MAX_GRAM_DIAGONAL = 1e11  # Above this, the rounding error of XᵀDX is comparable to the shift.
MAX_FACTOR_SIZE = 3000  # A larger dense factorisation costs more time than it saves.
MAX_FACTOR_ENTRIES = 5e7  # The same limit for the sum over all tasks.
NARROW_THRESHOLD = 24  # Up to this feature count, d × d blocks are fastest for any row count.
CHOLESKY_THRESHOLD = 15  # From this size, a loop over Cholesky factors is faster than a batched inverse.
UPDATE_THRESHOLD = 5000  # With fewer entries, rebuilding all blocks is faster than updating some.
MAX_SHIFT_DRIFT = 0.1  # An inverse is reused while its shift changes by less than this fraction.
MAX_WOODBURY_CONDITION = 1e7  # Woodbury's identity loses digits in proportion to the condition number.
MAX_QR_COLUMNS = 300  # QR costs d³.
FLOAT32_THRESHOLD = 200_000  # With more entries in X, memory bandwidth limits a product.
MAX_FLOAT32_TRACE = 1e7  # A block with a larger trace needs more digits than float32 has.


class Blocks(ABC):
    diagonal: Array
    max_cg_iterations = 25  # Costs about as much as building the more accurate preconditioner.

    def __init__(self, rows: Rows, curvature: Array) -> None:
        self.rows = rows
        self.curvature = curvature

    def apply(self, V: Array) -> Array:
        return self.rows.rmatvec(self.curvature * self.rows.matvec(V))

    def update_curvature(self, curvature: Array) -> Blocks:
        """Return the blocks for a curvature that may differ from the current one in only a few rows."""
        return build_hessian_blocks(self.rows, curvature)

    def apply_approximately(self, V: Array) -> Array:
        """Like `apply`, but accurate to about six digits where that is faster."""
        return self.apply(V)

    @abstractmethod
    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        """Approximate (block + diag(shift))⁻¹ per task; `strong_preconditioner` costs more for accuracy."""

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        """Approximate (Σ block + diag(ridge))⁻¹ for each group of tasks, which is a 0/1 row of `members`."""
        pooled = members @ (self.diagonal + ridge)
        return lambda R: R / pooled

    def with_rows(self, extra: Array) -> Blocks:
        """Return blocks whose inverses include the rows `extra`, (tasks, rows, features), at curvature 1."""
        blocks = copy(self)
        blocks.diagonal = self.diagonal + np.einsum("tmd,tmd->td", extra, extra)
        return blocks


class GramBlocks(Blocks):
    """Each block as a d × d matrix: the fastest form for tasks with few features."""

    rows: StackedRows
    _inverses: Array | None = None  # the most recent inverses
    _shifts: Array  # the shift of each inverse; infinite once its block has changed
    _reuses_inverses = False

    def __init__(self, rows: StackedRows, curvature: Array) -> None:
        super().__init__(rows, curvature)
        n, d = rows.shape
        self.grams = np.empty((n, d, d))
        for tasks, X, span in rows.stacks:
            self.grams[tasks] = _compute_grams(X, curvature[span].reshape(len(X), -1))
        self.diagonal = self.grams.diagonal(axis1=1, axis2=2)

    def apply(self, V: Array) -> Array:
        return np.matvec(self.grams, V)

    def update_curvature(self, curvature: Array) -> Blocks:
        if self._inverses is None or self.grams.size < UPDATE_THRESHOLD:
            return super().update_curvature(curvature)
        changed = curvature != self.curvature
        blocks = copy(self)
        blocks.curvature = curvature
        blocks.grams = self.grams.copy()
        blocks._shifts = self._shifts.copy()
        blocks._reuses_inverses = True
        for tasks, X, span in self.rows.stacks:
            stale = changed[span].reshape(len(X), -1).any(axis=1)
            blocks.grams[tasks[stale]] = _compute_grams(X[stale], curvature[span].reshape(len(X), -1)[stale])
            blocks._shifts[tasks[stale]] = np.inf
        blocks.diagonal = blocks.grams.diagonal(axis1=1, axis2=2)
        return blocks if blocks.diagonal.max() < MAX_GRAM_DIAGONAL else RootBlocks(self.rows, curvature)

    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        if self._reuses_inverses and self._inverses is not None:
            stale = (np.abs(self._shifts - shift) > MAX_SHIFT_DRIFT * shift).any(axis=1)
            shift = np.where(stale[:, None], shift, self._shifts)
            inverses = self._inverses.copy()
            inverses[stale] = _invert_shifted(self.grams[stale], shift[stale])
        else:
            inverses = _invert_shifted(self.grams, shift)
        self._inverses = inverses
        self._shifts = shift
        return partial(np.matvec, inverses)

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        n, d = self.diagonal.shape
        pooled = (members @ self.grams.reshape(n, -1)).reshape(-1, d, d)
        # Subtract what the per-task inverses already contribute to the group's mean.
        shifts = np.concatenate([members @ ridge, members @ shift])
        both = _invert_shifted(np.concatenate([pooled, pooled]), shifts)
        inverses = both[: len(pooled)] - both[len(pooled) :]
        return partial(np.matvec, inverses)

    def with_rows(self, extra: Array) -> Blocks:
        blocks = copy(self)
        blocks.grams = self.grams + extra.mT @ extra
        blocks._inverses = None
        blocks.diagonal = blocks.grams.diagonal(axis1=1, axis2=2)
        if blocks.diagonal.max() < MAX_GRAM_DIAGONAL:
            return blocks
        return RootBlocks(self.rows, self.curvature).with_rows(extra)


class RootBlocks(Blocks):
    """Each block as its square root √D X: for wide tasks, and where XᵀDX is too ill-conditioned."""

    def __init__(self, rows: StackedRows, curvature: Array) -> None:
        super().__init__(rows, curvature)
        self.roots = list(rows.iterate_scaled_stacks(curvature))
        self.diagonal = np.empty(rows.shape)
        for tasks, A in self.roots:
            self.diagonal[tasks] = np.einsum("tmd,tmd->td", A, A)

    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        parts = [(tasks, _build_root_inverse(A, shift[tasks])) for tasks, A in self.roots]

        def apply_inverse(R: Array) -> Array:
            result = np.empty_like(R)
            for tasks, inverse in parts:
                result[tasks] = inverse(R[tasks])
            return result

        return apply_inverse

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        d = self.diagonal.shape[1]
        if min(d, len(self.curvature)) > MAX_FACTOR_SIZE / 3:
            return super().build_pooled_inverse(members, ridge, shift)
        inverses = []
        for member in members > 0:
            stacked = np.concatenate([A[member[tasks]].reshape(-1, d) for tasks, A in self.roots])
            inverses.append(_build_root_inverse(stacked[None], ridge[member].sum(axis=0, keepdims=True)))
        return lambda R: np.concatenate([inverse(r[None]) for inverse, r in zip(inverses, R)])

    def with_rows(self, extra: Array) -> Blocks:
        blocks = copy(self)
        blocks.roots = [(tasks, np.concatenate([A, extra[tasks]], axis=1)) for tasks, A in self.roots]
        blocks.diagonal = super().with_rows(extra).diagonal
        return blocks


class WideBlocks(Blocks):
    """Large, well-conditioned blocks with fewer rows than features.

    Reading X dominates their cost, so the inverses read a float32 copy of it and use cached kernels X Xᵀ.
    """

    rows: StackedRows
    strong_preconditioner = False

    def __init__(self, rows: StackedRows, curvature: Array) -> None:
        super().__init__(rows, curvature)
        self.curvatures = [curvature[span].reshape(len(X), -1, 1) for _, X, span in rows.stacks]
        self.diagonal = np.empty(rows.shape)
        for (tasks, _, squares, _), D in zip(rows.float32_stacks, self.curvatures):
            self.diagonal[tasks] = (D.astype(np.float32).mT @ squares)[:, 0]

    def apply_approximately(self, V: Array) -> Array:
        return self._apply_float32(V, np.multiply, self.curvatures)

    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        self.strong_preconditioner = strong_preconditioner
        if shift.shape[1] > 1:
            return RootBlocks(self.rows, self.curvature).build_inverse(shift, strong_preconditioner)
        cores = []  # the inner matrices of Woodbury's identity
        for (tasks, _, _, kernels), D in zip(self.rows.float32_stacks, self.curvatures):
            outer = np.sqrt(D) * np.sqrt(D).mT
            cores.append(outer * _invert_shifted(outer * kernels, shift[tasks]))
        return lambda R: (R - self._apply_float32(R, np.matmul, cores)) / shift

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        d = self.diagonal.shape[1]
        if self.strong_preconditioner and MAX_QR_COLUMNS < d <= MAX_FACTOR_SIZE / 3:
            return RootBlocks(self.rows, self.curvature).build_pooled_inverse(members, ridge, shift)
        if d > MAX_QR_COLUMNS:
            return super().build_pooled_inverse(members, ridge, shift)
        grams = np.zeros((len(members), d, d))
        for (tasks, X, _), D in zip(self.rows.stacks, self.curvatures):
            for gram, member in zip(grams, members[:, tasks] > 0):
                A = (X[member] * np.sqrt(D[member])).reshape(-1, d)
                gram += A.T @ A
        inverses = _invert_shifted(grams, members @ ridge)
        return partial(np.matvec, inverses)

    def with_rows(self, extra: Array) -> Blocks:
        return RootBlocks(self.rows, self.curvature).with_rows(extra)

    def _apply_float32(self, V: Array, multiply: np.ufunc, cores: list[Array]) -> Array:
        """Return Xᵀ multiply(core, X v) for each task, with each v scaled into the range of float32."""
        scales = np.abs(V).max(axis=1, keepdims=True) + 1e-300
        result = np.empty_like(V)
        V = (V / scales).astype(np.float32)
        for (tasks, X, _, _), core in zip(self.rows.float32_stacks, cores):
            row_values = multiply(core, X @ V[tasks, :, None]).astype(np.float32)
            result[tasks] = (row_values.mT @ X)[:, 0]
        return result * scales


class SparseBlocks(Blocks):
    """Sparse rows: the diagonal or, if `strong_preconditioner`, a factor of each task's Gram matrix."""

    rows: SparseRows
    max_cg_iterations = 150
    is_exact = False

    def __init__(self, rows: SparseRows, curvature: Array) -> None:
        super().__init__(rows, curvature)
        self.diagonal = (rows.squares @ curvature).reshape(rows.shape)

    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        sizes = np.minimum(np.diff(self.rows.starts), self.rows.shape[1])
        if not strong_preconditioner or sizes.max() > MAX_FACTOR_SIZE or sizes @ sizes > MAX_FACTOR_ENTRIES:
            diagonal = self.diagonal + shift
            return lambda R: R / diagonal
        self.is_exact = True
        root = np.sqrt(self.curvature)
        inverses = [
            _build_sparse_inverse(X, XXt, root[span], s) for (span, X, XXt), s in zip(self.rows.tasks, shift)
        ]
        return lambda R: np.array([inverse(r) for inverse, r in zip(inverses, R)])

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        # Added to exact inverses, a diagonal correction would worsen the condition number.
        return np.zeros_like if self.is_exact else super().build_pooled_inverse(members, ridge, shift)


class OutputBlocks(Blocks):
    """Each task's block is itself block-diagonal, with a part for each output."""

    extra_diagonal: Array | float = 0.0  # the diagonal from `with_rows`

    def __init__(self, rows: OutputRows, curvature: Array) -> None:
        super().__init__(rows, curvature)
        self.parts = list(map(build_hessian_blocks, rows.parts, curvature.reshape(len(rows.parts), -1)))
        self.scales = rows.scales.ravel()
        self.max_cg_iterations = self.parts[0].max_cg_iterations
        self.diagonal = np.hstack([part.diagonal for part in self.parts]) * self.scales**2

    def apply(self, V: Array) -> Array:
        return _join_operators([part.apply for part in self.parts], self.scales)(V)

    def build_inverse(self, shift: Array, strong_preconditioner: bool) -> Operator:
        inverses = [
            part.build_inverse(part_shift, strong_preconditioner)
            for part, part_shift in zip(self.parts, self._split_shift(shift))
        ]
        return _join_operators(inverses, 1 / self.scales)

    def build_pooled_inverse(self, members: Array, ridge: Array, shift: Array) -> Operator:
        inverses = [
            part.build_pooled_inverse(members, part_ridge, part_shift)
            for part, part_ridge, part_shift in zip(
                self.parts, self._split_shift(ridge), self._split_shift(shift)
            )
        ]
        return _join_operators(inverses, 1 / self.scales)

    def with_rows(self, extra: Array) -> Blocks:
        blocks = copy(self)
        blocks.extra_diagonal = self.extra_diagonal + np.einsum("tmd,tmd->td", extra, extra)
        return blocks

    def _split_shift(self, shift: Array) -> list[Array]:
        return np.hsplit((shift + self.extra_diagonal) / self.scales**2, len(self.parts))


def _join_operators(operators: list[Operator], scales: Array) -> Operator:
    """Return the block-diagonal operator of `operators`, multiplied by diag(scales) on both sides."""

    def apply_blocks(V: Array) -> Array:
        blocks = np.hsplit(scales * V, len(operators))
        return scales * np.hstack([operator(block) for operator, block in zip(operators, blocks)])

    return apply_blocks


def is_narrow(rows: Rows) -> bool:
    """Whether the tasks have so few features that their blocks are best stored as d × d matrices."""
    n, d = rows.shape
    return isinstance(rows, StackedRows) and d <= max(NARROW_THRESHOLD, 2 * len(rows.y) / n)


def build_hessian_blocks(rows: Rows, curvature: Array) -> Blocks:
    """Build the blocks Σ curvature · x xᵀ in the fastest form for the rows."""
    if isinstance(rows, OutputRows):
        return OutputBlocks(rows, curvature)
    if isinstance(rows, SparseRows):
        return SparseBlocks(rows, curvature)
    assert isinstance(rows, StackedRows)
    if is_narrow(rows):
        blocks = GramBlocks(rows, curvature)
        if blocks.diagonal.max() < MAX_GRAM_DIAGONAL:
            return blocks
    elif (
        len(curvature) * rows.shape[1] > FLOAT32_THRESHOLD
        and curvature.max() < MAX_FLOAT32_TRACE
        and rows.float32_stacks
    ):
        wide = WideBlocks(rows, curvature)
        if wide.diagonal.sum(axis=1).max() < MAX_FLOAT32_TRACE:
            return wide
    return RootBlocks(rows, curvature)


def _compute_grams(X: Array, curvature: Array) -> Array:
    return X.mT @ (X * curvature[:, :, None])


def _invert_shifted(matrices: Array, shift: Array) -> Array:
    """Return the inverse of each positive semidefinite matrix of a stack plus diag(shift)."""
    count, d, _ = matrices.shape
    shifted = matrices.copy()
    shifted.reshape(count, d * d)[:, :: d + 1] += shift
    if d < CHOLESKY_THRESHOLD:
        return np.linalg.inv(shifted)
    lapack = scipy.linalg.lapack
    roots = shifted.copy()
    for root in roots.mT:  # In place, since a transposed matrix has LAPACK's layout.
        if lapack.dpotrf(root, lower=True, overwrite_a=True)[1]:
            return np.linalg.inv(shifted)
        lapack.dtrtri(root, lower=True, overwrite_c=True)
    return roots @ roots.mT


def _build_root_inverse(A: Array, shift: Array) -> Operator:
    """Return (AᵀA + diag(shift))⁻¹ for each matrix of a stack, without forming AᵀA."""
    _, m, d = A.shape
    if m < d:  # Woodbury's identity
        scaled = A / shift[:, None, :]
        condition = np.einsum("tmd,tmd->t", A, scaled)[:, None]
        if d > MAX_QR_COLUMNS or (condition < MAX_WOODBURY_CONDITION).all():
            shift_factor = np.maximum(1, condition * 1e-14)  # A smaller shift would be lost to rounding.
            kernels = _invert_shifted(A @ scaled.mT, shift_factor)
            shift = shift * shift_factor
            return lambda R: (R - np.matvec(A.mT, np.matvec(kernels, np.matvec(scaled, R)))) / shift
    ridge = np.sqrt(shift)[:, None, :] * np.eye(d)
    roots = np.linalg.inv(np.linalg.qr(np.concatenate([A, ridge], axis=1), mode="r"))
    return lambda R: np.matvec(roots, np.matvec(roots.mT, R))


def _build_sparse_inverse(X: sp.csr_array, XXt: Array | None, root: Array, shifts: Array) -> Operator:
    """Return (AᵀA + diag(shifts))⁻¹ for A = diag(root) X, using the smaller of its two Gram matrices."""
    from scipy.linalg import cho_factor, cho_solve

    if len(shifts) > 1:  # Rescale the columns so that all shifts are 1.
        scales = 1 / np.sqrt(shifts)
        X = X @ sp.diags_array(scales)
        inverse = _build_sparse_inverse(X, None if XXt is None else (X @ X.T).toarray(), root, np.ones(1))
        return lambda r: scales * inverse(scales * r)
    active = np.flatnonzero(root)
    root = root[active]
    shift = shifts.item()
    A = sp.diags_array(root) @ X[active]
    transposed = A.T
    gram = (transposed @ A).toarray() if XXt is None else XXt[active][:, active] * np.outer(root, root)
    if not gram.size:
        return lambda r: r / shift
    shift = max(shift, 1e-13 * gram.trace())
    gram.flat[:: len(gram) + 1] += shift
    factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
    solve = partial(cho_solve, factor, check_finite=False)
    return solve if XXt is None else lambda r: (r - transposed @ solve(A @ r)) / shift
