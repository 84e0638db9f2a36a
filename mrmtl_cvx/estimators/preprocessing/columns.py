"""Column access for NumPy arrays, SciPy sparse matrices and data frames."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NoReturn

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.stable.v2.typing import IntoDataFrame

from ..._utils.validation import Array, Label, Matrix, MatrixLike, to_dense
from ...errors import CellError
from .labels import normalize_label

type TableLike = MatrixLike | IntoDataFrame
type Table = nw.DataFrame | Matrix

MAX_LISTED_NAMES = 30  # Keeps an error message readable.


def as_table(X: TableLike) -> Table:
    """Return X as a non-empty data frame, array or CSR matrix, with its values unchanged."""
    reject_masked("X", X)
    table = nw.from_native(X, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError("X is a lazy frame; collect it first")
    if isinstance(table, nw.DataFrame):
        if 0 in table.shape:
            raise ValueError(f"X must have at least one row and one column, not shape {table.shape}")
        return table
    from sklearn.utils import check_array  # Deferred: a frame does not need it.

    if isinstance(X, list | tuple):
        X = np.array(X, dtype=object)  # Otherwise NumPy casts labels to float, or features to text.
    return check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)


def reject_masked(name: str, values: object) -> None:
    """Raise ValueError for a masked value, which conversion to an array would silently unmask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        location = ", column ".join(map(str, np.argwhere(values.mask)[0]))
        raise ValueError(f"{name} has a masked value at row {location}; fill it in or drop the row")


def get_task_labels(X: TableLike, task_column: int | str) -> Array:
    """Return each row's task label, in its original type.

    Raises:
        ValueError: a label is missing, or its type cannot hold it exactly.
    """
    table = as_table(X)
    index = resolve_column_index(get_column_names(table), task_column)
    subject = f"the task column {task_column!r}"
    if isinstance(table, nw.DataFrame):
        labels = _get_frame_labels(table[:, index], subject)
    else:
        labels = to_dense(table[:, [index]])[:, 0]
    is_inexact = find_inexact_floats(labels)
    if is_inexact.any():
        row = is_inexact.argmax()
        cause = "too large to be exact as a float; pass integers or text"
        if not np.isfinite(labels[row]):
            cause = "not a label (NaN or inf)"
        raise ValueError(f"{subject} has {labels[row]} at row {row}, which is {cause}")
    return labels


def _get_frame_labels(column: nw.Series, subject: str) -> Array:
    is_missing = column.is_null().to_numpy()
    if is_missing.any():
        raise ValueError(f"{subject} has a missing label at row {is_missing.argmax()}")
    if column.dtype.is_numeric():
        return column.to_numpy()
    if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
        # Unlike Timestamps, datetimes in the repeated hour of a clock change compare equal.
        return column.to_pandas().to_numpy(object)
    labels = np.fromiter(column.to_list(), object)
    if column.dtype.is_temporal() and len(set(labels)) < column.n_unique():
        raise ValueError(f"{subject} has times under a microsecond apart; pass integers or text")
    return labels


def find_inexact_floats(values: Array) -> Array:
    """Return a mask of the floats that are not finite, or too large to distinguish consecutive integers."""
    if values.dtype.kind != "f":
        return np.zeros(len(values), dtype=bool)
    return ~(np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))


def get_column_names(table: Table) -> Sequence[Label]:
    """Return a frame's column names, or the range of an array's column indices."""
    return table.columns if isinstance(table, nw.DataFrame) else range(table.shape[1])


def get_column(table: Table, index: int) -> pd.Series:
    """Return one column as a pandas Series, with its values in their original types."""
    index = int(index)
    if not isinstance(table, nw.DataFrame):
        return pd.Series(to_dense(table[:, [index]])[:, 0], name=index)
    if table.implementation.is_pandas():
        return table.to_native().iloc[:, index]
    column = table[:, index]
    if column.dtype == nw.Categorical:  # Unlike an Enum, it shares its categories with other columns.
        return column.to_pandas().cat.remove_unused_categories()
    return column.to_pandas()


def select_columns(table: nw.DataFrame, names: Sequence[Any]) -> nw.DataFrame:
    """Return the columns that match `names`, in that order and with that spelling."""
    columns = table.columns
    if columns == names:
        return table
    indices = {name: index for index, name in enumerate(columns)}
    table = table[:, [indices[name] if name in indices else find_column(columns, name) for name in names]]
    return table.rename({actual: name for actual, name in zip(table.columns, names) if actual != name})


def find_column(columns: Sequence[Label], name: Label) -> int:
    """Return the index of the column `name`. Without an exact match, case and whitespace are ignored."""
    matches = [index for index, column in enumerate(columns) if column == name]
    if not matches:
        key = normalize_name(name)
        matches = [index for index, column in enumerate(columns) if normalize_name(column) == key]
    if not matches:
        raise ValueError(f"the table has no column {name!r}; its columns are {format_names(columns)}")
    if len(matches) > 1:
        raise ValueError(f"the table has {len(matches)} columns named {name!r}; rename all but one")
    return matches[0]


def resolve_column_index(columns: Sequence[Label], column: int | str, role: str = "task_column") -> int:
    """Return the index of the column that the parameter `role` gives by exact name or by position."""
    if isinstance(column, Integral) and not isinstance(column, bool):
        if column in columns and columns.index(column) != column:
            raise ValueError(
                f"{role}={column} is a position, but also the name of the column at position "
                f"{columns.index(column)}; give the columns text names"
            )
        if not -len(columns) <= int(column) < len(columns):
            raise ValueError(f"{role}={column} is out of range for X with {len(columns)} feature(s)")
        return int(column) % len(columns)
    if not isinstance(column, str):
        raise TypeError(f"{role} must be a column name or position, not {column!r}")
    if isinstance(columns, range):
        raise ValueError(f"{role}={column!r} is a name, but X has no column names; give a position")
    if column not in columns:
        raise ValueError(f"X has no column {column!r}; it has {format_names(columns)}")
    return columns.index(column)


def normalize_name(name: Label) -> str:
    """Return the key by which column names match regardless of case and whitespace."""
    return " ".join(normalize_label(str(name)).casefold().split())


def format_names(names: Sequence[Label] | Array) -> str:
    """Return the first `MAX_LISTED_NAMES` names, quoted, for an error message."""
    text = ", ".join(f"{name!r:.60}" for name in names[:MAX_LISTED_NAMES])
    return f"{text}, ..." if len(names) > MAX_LISTED_NAMES else text


def as_numbers(column: pd.Series) -> Array:
    """Return a column as floats, with NaN for a missing cell. Any other non-number raises ValueError."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind in "mMc":
        raise ValueError(f"the column {column.name!r} holds {column.dtype}; turn it into numbers, or drop it")
    try:
        return column.to_numpy(object, na_value=np.nan).astype(float)
    except TypeError, ValueError:
        is_invalid = pd.to_numeric(column.astype(str), errors="coerce").isna() & column.notna()
    raise_cell_error(column, is_invalid, "is not a number; correct it, or drop the column")


def raise_cell_error(column: pd.Series, mask: Array | pd.Series, reason: str) -> NoReturn:
    """Raise CellError for the first cell of `column` that `mask` selects."""
    row = int(np.argmax(mask))
    ((index, value),) = column.iloc[row : row + 1].items()
    text = {"inf": "infinity", "-inf": "-infinity"}.get(repr(value), f"{value!r:.60}")
    raise CellError("NaN" if pd.isna(value) is True else text, row, index, column.name, reason)
