"""The rows of a user's table, encoded as numbers."""

from copy import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, is_sparse
from .columns import Table
from .scaler import MAX_NARROW_FEATURES
from .schema import TableSchema


class EncodedRows(NamedTuple):
    """Encoded rows, in the user's units.

    Attributes:
        features: (rows, features), dense or sparse, with the columns that have a slope per task.
        is_imputed: of the same shape, true where a cell was replaced by its training mean.
        offset: what the offset and exposure columns add to each row's score.
        tasks, task_index: the distinct task labels, sorted, and each row's index into them.
            Both are empty without a task column.
        shared: (rows, encoded shared columns). A missing or unseen level has no indicator.
        is_shared_missing: of the same shape, true in the first column of a source that was imputed or unseen.
    """

    features: Matrix
    is_imputed: sp.csr_array
    offset: Array
    tasks: Array
    task_index: Array
    shared: sp.csr_array
    is_shared_missing: sp.csr_array

    def select_rows(self, rows: Array, tasks: Array, task_index: Array) -> EncodedRows:
        """Return `rows`, assigned to the given tasks."""
        names = ("features", "is_imputed", "offset", "shared", "is_shared_missing")
        selected = {name: getattr(self, name)[rows] for name in names}
        return self._replace(tasks=tasks, task_index=task_index, **selected)

    def stack_features(self) -> Matrix:
        """Return the features and then the shared columns, for a model that treats them alike."""
        if is_sparse(self.features) or self.shared.shape[1] > MAX_NARROW_FEATURES:
            return sp.hstack([sp.csr_array(self.features), self.shared], format="csr")
        return np.hstack([self.features, self.shared.toarray()])


def encode_features(
    schema: TableSchema, table: Table, impute: bool, is_shared: bool = False
) -> tuple[Matrix, sp.csr_array]:
    """Return the encoded columns, and a mask of the imputed cells; if `is_shared`, one per source column."""
    features = schema.encode_table(table, impute, sparse=is_shared)
    if not impute and not any(len(item.unused) or item.accepts_unseen for item in schema.categories.values()):
        return features, sp.csr_array(features.shape, dtype=bool)
    # The imputed cells are those that change with the fill value.
    marked = np.unique(schema.sources, return_index=True)[1] if is_shared else slice(None)
    other_fill = schema.fill.copy()
    other_fill[marked] = schema.fill[marked] == 0
    other_features = replace(schema, fill=other_fill).encode_table(table, impute, sparse=is_shared)
    return features, sp.csr_array(other_features != features)


def encode_shared(
    schema: TableSchema | None, table: Table, impute: bool
) -> tuple[sp.csr_array, sp.csr_array]:
    """Return the `shared` and `is_shared_missing` of `EncodedRows`."""
    if schema is None:
        return sp.csr_array((table.shape[0], 0)), sp.csr_array((table.shape[0], 0), dtype=bool)
    matrix, is_missing = encode_features(schema, table, impute, is_shared=True)
    return sp.csr_array(matrix), is_missing


def find_constant_columns(schema: TableSchema, rows: EncodedRows, weight: Array) -> list[int]:
    """Return the indices in X of the features that differ between tasks, and never within one."""
    used = np.flatnonzero(weight)
    references = np.zeros(len(rows.tasks), dtype=int)
    references[rows.task_index[used]] = used
    features = rows.features[used]

    def find_differences(others: Array) -> Array:
        return schema.sources[(features != rows.features[others]).sum(axis=0) > 0]

    within = find_differences(references[rows.task_index[used]])
    if np.isin(schema.features, within).all():
        return []
    return np.setdiff1d(find_differences(np.roll(used, 1)), within).tolist()
