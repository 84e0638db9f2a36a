"""Several outputs, such as classes, on one set of rows.

Their problem has a block-diagonal X, whose block k is the features times a basis B_k. The features are stored
once, and each block is computed on demand.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from .._utils.validation import Array, Label, Matrix, is_sparse, validate_array
from .data import Data


class OutputFeatures(NamedTuple):
    """The X of such a problem. `task` and `sample_weight` are given once, `y` and `offset` per output."""

    features: Matrix
    bases: Array  # (outputs, columns, columns), or only their diagonals


class OutputData(Data):
    """The rows of all outputs, concatenated. `shared` holds the rows of one."""

    _REPLACEABLE_VALUES = frozenset({"y", "offset"})  # The outputs share their weights.
    _absolute = False

    def __init__(
        self,
        X: OutputFeatures,
        y: ArrayLike,
        task: Iterable[Label],
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        tasks: Iterable[Label] | None = None,
    ) -> None:
        row_count, column_count = X.features.shape
        output_count = len(X.bases)
        self.shared = Data(X.features, np.zeros(row_count), task, sample_weight, None, tasks)
        self.bases = X.bases
        self.shape = (output_count * row_count, output_count * column_count)
        self.tasks = self.shared.tasks
        self.lists_tasks = self.shared.lists_tasks
        self.index = np.tile(self.shared.index, output_count)
        self.weight = np.tile(self.shared.weight, output_count)
        self.index.flags.writeable = self.weight.flags.writeable = False
        self.y = validate_array("y", y, self.shape[:1])
        if offset is None:
            offset = np.zeros(len(self.y))
        self.offset = validate_array("offset", offset, self.shape[:1])

    @property
    def X(self) -> Matrix:
        return sp.csr_array(sp.block_diag([sp.csr_array(block.X) for block in self._iterate_blocks()]))

    def with_features(self, X: Matrix) -> Data:
        return self.replace_rows(X=X)

    def with_absolute_values(self) -> Data:
        other = copy(self)
        other._absolute = True
        return other

    def matvec(self, W: Array) -> Array:
        parts = np.hsplit(W, len(self.bases))
        return np.concatenate([block.matvec(part) for block, part in zip(self._iterate_blocks(), parts)])

    def rmatvec(self, values: Array, X: Matrix | None = None) -> Array:
        if X is not None:
            return super().rmatvec(values, X)
        parts = np.split(values, len(self.bases))
        return np.hstack([block.rmatvec(part) for block, part in zip(self._iterate_blocks(), parts)])

    def compute_squared_norms(self) -> Array:
        return np.concatenate([block.compute_squared_norms() for block in self._iterate_blocks()])

    @cached_property
    def column_rms(self) -> Array:
        return np.concatenate([block.column_rms for block in self._iterate_blocks()]) / np.sqrt(
            len(self.bases)
        )

    def _iterate_blocks(self) -> Iterator[Data]:
        for basis in self.bases:
            block = apply_basis(self.shared.X, basis)
            yield self.shared.with_features(abs(block) if self._absolute else block)


def apply_basis(matrix: Matrix, basis: Array) -> Matrix:
    """Return `matrix @ basis`. A one-dimensional `basis` represents a diagonal matrix."""
    if basis.ndim == 2:
        return matrix @ basis
    return sp.csr_array(matrix.multiply(basis)) if is_sparse(matrix) else matrix * basis
