"""The schema of a table: its column types are inferred once, and encoded alike at fit and predict time."""

from collections import Counter
from collections.abc import Collection
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype

from ..._utils.memory import check_memory
from ..._utils.validation import Array, Label, Matrix, encode_labels, is_sparse, to_dense
from .categories import infer_column_type, normalize_spelling
from .columns import (
    Table,
    TableLike,
    as_numbers,
    as_table,
    format_names,
    get_column,
    get_column_names,
    raise_cell_error,
    select_columns,
)
from .labels import find_labels
from .scaler import MAX_NARROW_FEATURES

MAX_MAGNITUDE = 1e150  # The square of a feature must not overflow.
_OVERFLOW_REASON = "is too large to square"
_MISSING_REASON = 'is missing; fill it in, drop the row, or set missing="impute"'


@dataclass(frozen=True, eq=False)
class CategoryLevels:
    """The levels of a categorical column. Each has an indicator, except the first of exactly two.

    Attributes:
        levels: the levels that had training rows, sorted unless the dtype orders them.
        unused: the other levels that the dtype declared. They get the mean effect, as a missing cell does.
        accepts_unseen: whether any other level does too, instead of being an error.
    """

    levels: Array
    unused: Array
    accepts_unseen: bool = False

    @property
    def indicator_levels(self) -> Array:
        """The levels that have an indicator column."""
        return self.levels[1:] if len(self.levels) == 2 else self.levels

    def encode_column(self, column: pd.Series) -> Array:
        """Return each cell's index in `levels`, or -1 if it is missing or unused.

        Raises:
            CellError: a cell is neither in `levels` nor in `unused`; if `accepts_unseen`, only if it is
                another spelling of one.
        """
        codes, values = pd.factorize(column)
        declared = np.fromiter([*self.levels.tolist(), *self.unused.tolist()], object)
        indices = np.r_[find_labels(np.fromiter(values.tolist(), object), declared), len(declared)][codes]
        if self.accepts_unseen and (indices < 0).any():
            spellings = {normalize_spelling(level): level for level in declared if isinstance(level, str)}
            for code in np.unique(codes[indices < 0]):
                level = spellings.get(normalize_spelling(str(values[code])))
                if level is not None:
                    raise_cell_error(
                        column, codes == code, f"looks like another spelling of {level!r}; correct it"
                    )
        elif (indices < 0).any():
            reason = f"is not a category that the model was fitted on: {format_names(declared)}"
            raise_cell_error(column, indices < 0, reason)
        return np.where(indices < len(self.levels), indices, -1)

    def build_indicators(self, column: pd.Series, fill: Array) -> sp.csr_array:
        """Return the (rows, indicators) matrix, with the row `fill` for a cell that has no level."""
        level_count = len(self.levels)
        width = len(self.indicator_levels)
        level_rows = sp.eye_array(level_count, width, k=width - level_count)
        lookup = sp.vstack([level_rows, sp.csr_array(fill[None])], format="csr")
        return sp.csr_array(lookup)[self.encode_column(column)]


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The map from the columns of X to encoded columns, which are those of `coef_`.

    Attributes:
        columns: the name of each column of X, with dtype object, or its index if X has no names.
        features: the indices of the feature columns.
        categories: the levels of each categorical feature, by column index.
        fill: the training mean of each encoded column, which replaces a missing cell.
        shared: the schema of the columns that have one coefficient for all tasks, which `features` omits.
    """

    columns: Array
    features: Array
    categories: dict[int, CategoryLevels]
    fill: Array
    shared: TableSchema | None = None

    @property
    def has_names(self) -> bool:
        """Whether the training table had column names."""
        return self.columns.dtype == object

    @cached_property
    def names(self) -> list[Label]:
        """The name of each encoded column: that of its source, or column=level for an indicator."""
        names: list[Label] = []
        for index, name in zip(self.features.tolist(), self.columns[self.features].tolist()):
            if index in self.categories:
                names += [f"{name}={level}" for level in self.categories[index].indicator_levels.tolist()]
            else:
                names.append(name)
        return names

    @property
    def labels(self) -> list[str]:
        """`names` as text. As in scikit-learn, x3 is the unnamed column at index 3."""
        return [str(name) if self.has_names else f"x{name}" for name in self.names]

    @cached_property
    def sources(self) -> Array:
        """The index in X of each encoded column's source."""
        widths = np.ones(len(self.columns), dtype=int)
        for index, category in self.categories.items():
            widths[index] = len(category.indicator_levels)
        return self.features.repeat(widths[self.features])

    @cached_property
    def blocks(self) -> Array:
        """For each encoded column, the number of its category if every level has an indicator, else -1."""
        blocks = np.full(len(self.sources), -1)
        indices = [index for index, category in self.categories.items() if len(category.levels) > 2]
        for number, index in enumerate(indices):
            blocks[self.sources == index] = number
        return blocks

    def merge_shared(self, values: ArrayLike, shared_values: ArrayLike) -> Array:
        """Join values of the encoded columns and of the shared ones, on the last axis, in the order of X."""
        if self.shared is None:
            return np.asarray(values)
        shared_values = np.broadcast_to(shared_values, (*np.shape(values)[:-1], len(self.shared.sources)))
        order = np.argsort(np.r_[self.sources, self.shared.sources], kind="stable")
        return np.concatenate([values, shared_values], axis=-1)[..., order]

    @property
    def all_labels(self) -> Array:
        """`labels` with those of the shared columns, in the order of X."""
        return self.merge_shared(
            np.array(self.labels, object), np.array((self.shared or self).labels, object)
        )

    def share_columns(self, declared: Collection[int], constant: Collection[int]) -> TableSchema:
        """Move columns to `shared`. Only the `declared` ones accept unseen levels.

        Args:
            declared, constant: the indices in X that the user shares, and those constant within each task.
        """
        is_shared = np.isin(self.features, [*declared, *constant])
        if not is_shared.any():
            return self
        shared = self._select_features(self.features[is_shared])
        categories = {
            index: replace(category, accepts_unseen=index in declared)
            for index, category in shared.categories.items()
        }
        shared = replace(shared, categories=categories, fill=np.where(shared.blocks < 0, shared.fill, 0))
        return replace(self._select_features(self.features[~is_shared]), shared=shared)

    def remove_unused_levels(self) -> TableSchema:
        """Return the schema without the levels that had no training rows."""
        categories = {
            index: replace(item, unused=np.empty(0, object)) for index, item in self.categories.items()
        }
        return replace(self, categories=categories, shared=self.shared and self.shared.remove_unused_levels())

    def _select_features(self, features: Array) -> TableSchema:
        categories = {index: item for index, item in self.categories.items() if index in features}
        return TableSchema(self.columns, features, categories, self.fill[np.isin(self.sources, features)])

    @cached_property
    def _is_numeric(self) -> Array:
        return ~np.isin(self.sources, list(self.categories))

    def align_table(self, X: TableLike) -> Table:
        """Return X with the training columns in their order: by name for a frame, by index for an array.

        Raises:
            ValueError: a column is absent, or an array has another number of columns.
        """
        table = as_table(X)
        names = self.columns.tolist()
        if isinstance(table, nw.DataFrame) and (self.has_names or set(table.columns) == set(names)):
            return select_columns(table, names)
        if table.shape[1] != len(names):
            raise ValueError(
                f"X has {table.shape[1]} features, but the model is expecting {len(names)} features as input"
            )
        return table

    def encode_table(self, table: Table, impute: bool, sparse: bool = False) -> Matrix:
        """Encode the feature columns.

        Args:
            table: the training table, or a result of `align_table`.
            impute: whether a missing cell takes its value from `fill`.
            sparse: whether even a few indicators stay sparse.

        Returns:
            A dense or CSR matrix of finite floats, of shape (rows, len(names)).

        Raises:
            CellError: a cell is missing, too large, not a number or an unknown level.
        """
        numbers = self._copy_numbers(table)
        values = numbers.data if is_sparse(numbers) else numbers
        if impute:
            missing = np.isnan(values)
            indices = numbers.indices[missing] if is_sparse(numbers) else missing.nonzero()[1]
            values[missing] = self.fill[self._is_numeric][indices]
        if values.size and not -MAX_MAGNITUDE < values.min() <= values.max() < MAX_MAGNITUDE:
            self._raise_number_error(table, numbers)
        if not self.categories:
            return numbers
        blocks = [self._encode_category(table, index, impute) for index in self.categories]
        order = np.argsort(np.r_[np.flatnonzero(self._is_numeric), np.flatnonzero(~self._is_numeric)])
        if sparse or len(order) > MAX_NARROW_FEATURES:
            return sp.csr_array(sp.hstack([sp.csr_array(numbers), *blocks], format="csc")[:, order])
        check_memory(16.0 * len(order) * len(numbers), f"a table of {len(order)} features", "use fewer")
        return np.hstack([numbers, *map(to_dense, blocks)]).take(order, axis=1)

    def _copy_numbers(self, table: Table) -> Matrix:
        """Return a copy of the numeric columns, with NaN for a missing cell."""
        indices = self.sources[self._is_numeric]
        if not isinstance(table, nw.DataFrame):
            from sklearn.utils import check_array  # Deferred: a frame does not need it.

            options = {"ensure_all_finite": False, "ensure_min_features": 0}
            matrix = check_array(table[:, indices], accept_sparse="csr", dtype=float, **options)
            return sp.csr_array(matrix) if is_sparse(matrix) else matrix
        matrix = np.empty((len(table), len(indices)))
        for output_index, index in enumerate(indices):
            matrix[:, output_index] = as_numbers(get_column(table, index))
        return matrix

    def _encode_category(self, table: Table, index: int, impute: bool) -> sp.csr_array:
        column = get_column(table, index)
        if not impute and column.hasnans:
            raise_cell_error(column, column.isna(), _MISSING_REASON)
        return self.categories[index].build_indicators(column, self.fill[self.sources == index])

    def _compute_means(self, table: Table, weight: Array) -> Array:
        means = np.zeros(len(self.sources))
        means[self._is_numeric] = self._compute_numeric_means(table, weight)
        for index, category in self.categories.items():
            # With more levels, a fill of zero keeps the rows sparse.
            if len(category.levels) <= MAX_NARROW_FEATURES:
                totals = np.bincount(category.encode_column(get_column(table, index)) + 1, weight)[1:]
                means[self.sources == index] = totals[-len(category.indicator_levels) :] / totals.sum()
        return means

    def _compute_numeric_means(self, table: Table, weight: Array) -> Array:
        """Return the weighted mean of each numeric column, over the cells below `MAX_MAGNITUDE`."""
        indices = self.sources[self._is_numeric]
        numbers = self._copy_numbers(table)
        values = numbers.data if is_sparse(numbers) else numbers
        is_valid = np.abs(values) < MAX_MAGNITUDE
        valid_weights = np.full(len(indices), weight.sum())
        if not is_valid.all():
            valid_values = np.where(is_valid, values, 0)
            values[...] = ~is_valid
            valid_weights -= weight @ numbers
            values[...] = valid_values
        magnitudes = to_dense(abs(numbers).max(axis=0)).ravel()
        is_empty = valid_weights <= 1e-12 * weight.sum()
        if is_empty.any():
            column = get_column(table, indices[is_empty][0])
            if np.isfinite(as_numbers(column)[weight > 0]).all():
                raise_cell_error(column, weight > 0, _OVERFLOW_REASON)
            raise_cell_error(column, weight > 0, "is in a column without a usable value; drop it")
        underflows = (magnitudes > 0) & (magnitudes < 1 / MAX_MAGNITUDE)
        if underflows.any():
            column = get_column(table, indices[underflows][0])
            raise_cell_error(column, weight > 0, "is in a column that is too small to square; rescale it")
        return weight @ numbers / valid_weights

    def _raise_number_error(self, table: Table, numbers: Matrix) -> NoReturn:
        entries = sp.coo_array(numbers)
        first = np.argmin(np.abs(entries.data) < MAX_MAGNITUDE)
        column = get_column(table, self.sources[self._is_numeric][entries.col[first]])
        reason = _MISSING_REASON if np.isnan(entries.data[first]) else _OVERFLOW_REASON
        raise_cell_error(column, np.arange(len(column)) == entries.row[first], reason)


def infer_schema(table: Table, excluded_indices: Collection[int], weight: Array) -> TableSchema:
    """Infer the type, the levels and the mean of each feature column.

    Args:
        table: the training table, from `as_table`.
        excluded_indices: the columns that are not features, such as the task column.
        weight: (rows,) sample weights. A level counts as seen only in rows of positive weight.

    Raises:
        CellError: a column has no usable value, or its type is ambiguous.
        ValueError: a column has the name of another column's indicator.
    """
    names = list(get_column_names(table))
    columns = np.arange(len(names))
    features = np.delete(columns, list(excluded_indices))
    if names != columns.tolist():
        columns = np.fromiter(names, object)
    categories = {}
    if isinstance(table, nw.DataFrame):
        for index in features.tolist():
            column = get_column(table, index)
            category = infer_levels(column, weight)
            if category is None:
                continue
            if not len(category.levels):
                raise_cell_error(column, weight > 0, "is in a column without any value; drop the column")
            categories[index] = category
    schema = TableSchema(columns, features, categories, np.empty(0))
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise ValueError(f"a column has the name of another's category, {name!r}; rename it")
    return replace(schema, fill=schema._compute_means(table, weight))


def infer_levels(column: pd.Series, weight: Array) -> CategoryLevels | None:
    """Return the levels of a text or categorical column, or None for any other column."""
    column = infer_column_type(column, 'drop the column, or take it as written with astype("category")')
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return None
    values = column.cat.categories.tolist()
    if column.cat.ordered or "mixed" in infer_dtype(values):
        labels = np.fromiter(values, object)
        ranks = np.arange(len(values))
    else:
        labels, ranks = encode_labels(f"the column {column.name!r}", values)
    codes = column.cat.codes.to_numpy()
    is_seen = np.bincount(ranks[codes[codes >= 0]], weight[codes >= 0], len(labels)) > 0
    return CategoryLevels(labels[is_seen], labels[~is_seen])


def should_impute(missing: str) -> bool:
    """Validate an estimator's `missing` parameter, and return whether it asks for imputation."""
    if missing not in ("error", "impute"):
        raise ValueError(f'missing must be "error" or "impute", not {missing!r}')
    return missing == "impute"
