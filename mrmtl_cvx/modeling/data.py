"""The rows of a problem, validated once and shared by all its variants."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from .._utils.validation import (
    Array,
    Label,
    Matrix,
    MatrixLike,
    check_rows,
    encode_labels,
    find_task_indices,
    is_sparse,
    to_dense,
    validate_array,
    validate_matrix,
)

MAX_SAMPLE_WEIGHT = 1e80  # Admits the inverse variance of a very small target.
CHUNK_SIZE = 50_000  # Matrix entries that fit in a typical L2 cache.


class Data:
    """Private, read-only copies of the rows, in the order given."""

    _REPLACEABLE_VALUES = frozenset({"y", "sample_weight", "offset"})  # These change without a copy of X.

    def __init__(
        self,
        X: MatrixLike,
        y: ArrayLike,
        task: Iterable[Label],
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        tasks: Iterable[Label] | None = None,
    ) -> None:
        self._X = validate_matrix("X", X)
        self.shape = self._X.shape
        row_count = self.shape[0]
        if 0 in self.shape:
            raise ValueError(f"X must have at least one row and one column, not shape {self.shape}")
        self.tasks, self.index = encode_labels("task", task)
        self.lists_tasks = tasks is not None
        if tasks is not None:
            listed, indices = encode_labels("tasks", list(tasks))
            if len(indices) > len(listed):
                duplicate = listed.tolist()[np.bincount(indices).argmax()]
                raise ValueError(f"tasks lists {duplicate!r} more than once")
            self.index = find_task_indices("task", self.tasks, listed)[self.index]
            self.tasks = listed
        self.tasks.flags.writeable = self.index.flags.writeable = False
        if len(self.index) != row_count:
            raise ValueError(
                f"task must have a label for each of the {row_count} rows, not {len(self.index)}"
            )
        self._set_row_values(y, sample_weight, offset)

    def _set_row_values(
        self, y: ArrayLike, sample_weight: ArrayLike | None, offset: ArrayLike | None
    ) -> None:
        row_count = self.shape[0]
        self.y = validate_array("y", y, (row_count,))
        self.weight = np.broadcast_to(1.0, row_count)
        self.offset = np.broadcast_to(0.0, row_count)
        if sample_weight is not None:
            self.weight = validate_array("sample_weight", sample_weight, (row_count,), MAX_SAMPLE_WEIGHT)
            check_rows("sample_weight", self.weight, self.weight >= 0, "non-negative")
            if not self.weight.any():
                raise ValueError("sample_weight must not be zero for all rows")
        if offset is not None:
            self.offset = validate_array("offset", offset, (row_count,))

    @property
    def X(self) -> Matrix:
        return self._X

    @property
    def features(self) -> Matrix:
        """The matrix that is stored. It is X, unless tasks share its rows."""
        return self.X

    def take_rows(self, rows: Array) -> Matrix:
        """Return X[rows]."""
        return self.X[rows] if is_sparse(self.X) else self.X.take(rows, axis=0)

    def replace_rows(self, **changes: Any) -> Data:
        """Return new data with some constructor arguments changed."""
        arguments = {"y": self.y, "sample_weight": self.weight, "offset": self.offset}
        if changes.keys() <= self._REPLACEABLE_VALUES:
            other = copy(self)
            for name in ("column_rms", "mean_absolute_targets", "common_weight"):
                vars(other).pop(name, None)
            other._set_row_values(**arguments | changes)
            return other
        if "X" not in changes:
            arguments["X"] = self.X
        if "task" not in changes:
            arguments["task"] = self.tasks[self.index]
        return Data(**{"tasks": self.tasks if self.lists_tasks else None, **arguments, **changes})

    def with_features(self, X: Matrix) -> Data:
        """Return the same rows with other `features`, which are neither validated nor copied."""
        other = copy(self)
        vars(other).pop("column_rms", None)
        other._X = X
        other.shape = (self.shape[0], X.shape[1])
        return other

    def with_absolute_values(self) -> Data:
        """Return the same rows with |X|, whose products bound rounding errors."""
        return self.with_features(abs(self.features))

    def matvec(self, W: Array) -> Array:
        """w_task · x for each row, without the offset."""
        return compute_row_products(self.X, W, self.index)

    def rmatvec(self, values: Array, X: Matrix | None = None) -> Array:
        """Σ value · x over each task's rows: the adjoint of `matvec`, or of that with other `features`."""
        indptr = np.arange(len(values) + 1)
        aggregation = sp.csc_array((values, self.index, indptr), shape=(len(self.tasks), len(values)))
        return to_dense(aggregation @ (self.X if X is None else X))

    def compute_squared_norms(self) -> Array:
        """‖x‖² for each row."""
        X = self.features
        return X.power(2).sum(axis=1) if is_sparse(X) else np.einsum("ij,ij->i", X, X)

    def build_design_matrix(self) -> sp.csr_array:
        """`matvec` as a sparse matrix, which acts on W flattened by rows."""
        return build_design_matrix(sp.csr_array(self.X), self.index, len(self.tasks))

    @cached_property
    def column_rms(self) -> Array:
        """The weighted root mean square of each feature."""
        X = self.features
        weights = self.sum_feature_weights()
        fractions = weights / weights.sum()
        if is_sparse(X):
            return np.sqrt(fractions @ X.power(2))
        mean_squares = np.zeros(X.shape[1])
        for chunk in _split_rows(X):
            mean_squares += fractions[chunk] @ np.square(X[chunk])
        return np.sqrt(mean_squares)

    def sum_feature_weights(self) -> Array:
        """The total weight of each row of `features`."""
        return self.weight

    @cached_property
    def mean_absolute_targets(self) -> Array:
        """The weighted mean of |y − offset| in each task."""
        return self.average_by_task(np.abs(self.y - self.offset))

    def average_by_task(self, values: Array) -> Array:
        """The weighted mean of `values` over the rows of each task."""
        return self.sum_by_task(self.weight * values) / np.maximum(self.sum_by_task(self.weight), 1e-300)

    def sum_by_task(self, values: Array | None = None) -> Array:
        """The sum of `values` over the rows of each task, or by default the number of rows."""
        return np.bincount(self.index, values, len(self.tasks))


def build_design_matrix(X: sp.csr_array, index: Array, task_count: int) -> sp.csr_array:
    """Move each row i of X to the block of columns of task `index[i]`."""
    row_count, feature_count = X.shape
    columns = X.indices + feature_count * np.repeat(index, np.diff(X.indptr))
    return sp.csr_array((X.data, columns, X.indptr), shape=(row_count, task_count * feature_count))


def compute_row_products(X: Matrix, W: Array, index: Array) -> Array:
    """x_i · W[index_i] for each row i, without forming W[index]."""
    if is_sparse(X):
        rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        return np.bincount(rows, X.data * W[index[rows], X.indices], X.shape[0])
    return np.concatenate(
        [np.einsum("ij,ij->i", X[chunk], W.take(index[chunk], axis=0)) for chunk in _split_rows(X)]
    )


def _split_rows(X: Array) -> list[slice]:
    """Split the rows into slices that fit in the CPU cache."""
    height = 1 + CHUNK_SIZE // (1 + X.shape[1])
    return [slice(start, start + height) for start in range(0, len(X), height)]
