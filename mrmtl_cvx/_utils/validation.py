"""Validate and convert user input. Each `name` argument is the name used in error messages."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Matrix = Array | sp.csr_array
type MatrixLike = ArrayLike | sp.sparray | sp.spmatrix
type Label = Hashable  # of a task or a class

MAX_MAGNITUDE = 1e30  # The solvers form fourth and higher powers, which must not overflow.


def is_sparse(value: object) -> TypeGuard[sp.csr_array]:
    return bool(sp.issparse(value))


def to_dense(matrix: MatrixLike) -> Array:
    return matrix.toarray() if is_sparse(matrix) else cast(Array, matrix)


def validate_float(name: str, value: object, *, zero: bool = False, infinite: bool = False) -> float:
    """Return `value` as a positive finite float. `zero` and `infinite` also allow those values."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    result = float(value)
    if not (result > 0 or (zero and result == 0)) or (result == np.inf and not infinite):
        sign = "non-negative" if zero else "positive"
        requirement = sign if infinite else f"finite and {sign}"
        raise ValueError(f"{name} must be {requirement}, not {value}")
    return result


def validate_boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def to_float_array(name: str, value: object) -> Array:
    """Return a float copy of `value`, with NaN for masked entries."""
    try:
        array = np.asarray(value)
        if np.ma.is_masked(value):
            array = np.where(np.ma.getmask(cast(Array, value)), np.nan, array)
        if array.dtype.kind in "biufO":
            return np.array(array, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    kind = {"c": "complex values", "U": "text", "S": "text"}.get(array.dtype.kind, str(array.dtype))
    raise TypeError(f"{name} must hold real numbers, not {kind}")


def validate_array(
    name: str, value: object, shape: tuple[int | None, ...], max_magnitude: float = MAX_MAGNITUDE
) -> Array:
    """Return a finite, read-only float copy of `value`. None in `shape` matches any length."""
    array = to_float_array(name, value)
    _check_shape(name, array.shape, shape)
    if array.size and not -max_magnitude <= array.min() <= array.max() <= max_magnitude:
        index = np.argwhere(~(np.abs(array) <= max_magnitude))[0]
        raise _make_range_error(name, array[tuple(index)], index, max_magnitude)
    array.flags.writeable = False
    return array


def validate_matrix(name: str, value: object, shape: tuple[int | None, int | None] = (None, None)) -> Matrix:
    """Like `validate_array`, except that a sparse matrix stays sparse, as CSR."""
    if not is_sparse(value):
        return validate_array(name, value, shape)
    _check_shape(name, value.shape, shape)
    matrix = sp.csr_array(value, copy=True)
    matrix.data = to_float_array(name, matrix.data)
    matrix.sum_duplicates()
    in_range = np.abs(matrix.data) <= MAX_MAGNITUDE
    if not in_range.all():
        entries = matrix.tocoo()
        index = np.argmin(in_range)
        raise _make_range_error(name, entries.data[index], (entries.row[index], entries.col[index]))
    matrix.data.flags.writeable = False
    return matrix


def _check_shape(name: str, actual: tuple[int, ...], expected: tuple[int | None, ...]) -> None:
    if len(actual) != len(expected) or any(
        required not in (None, size) for size, required in zip(actual, expected)
    ):
        raise ValueError(f"{name} must have shape {str(expected).replace('None', 'any')}, not {actual}")


def _make_range_error(
    name: str, value: float, indices: Iterable[int], limit: float = MAX_MAGNITUDE
) -> ValueError:
    location = ", ".join(f"{axis} {index}" for axis, index in zip(("row", "column"), indices))
    if np.isfinite(value):
        return ValueError(f"{name} has {value:g} at {location}, which is beyond ±{limit:g}; rescale it")
    kind = "NaN" if np.isnan(value) else "infinity"
    return ValueError(f"{name} must be finite, but has {kind} at {location}")


def check_rows(name: str, values: Array, valid: Array, rule: str) -> None:
    """Raise `ValueError` for the first row of `values` that is not `valid`."""
    if not valid.all():
        row = int(np.argmin(valid))
        raise ValueError(f"{name} must be {rule}, but row {row} is {values[row]:g}")


def encode_labels(name: str, labels: object) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each row's index among them."""
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"{name} must hold one label for each row, not {labels!r}")
    # NumPy would read a list that mixes types as all text or all floats, and merge distinct labels.
    values = np.asarray(labels) if hasattr(labels, "__array__") else np.fromiter(labels, object)
    _check_shape(name, values.shape, (None,))
    if values.dtype != object:
        missing = (values != values) | np.ma.getmask(cast(Array, labels))
        if missing.any():
            raise ValueError(f"{name} has a missing label at row {np.argmax(missing)}")
        return np.unique(_to_microseconds(values), return_inverse=True)
    rows = values.tolist()
    try:
        distinct = set(rows)
        if any(map(_is_missing, distinct)):
            row = list(map(_is_missing, rows)).index(True)
            raise ValueError(f"{name} has a missing label at row {row}")
        ordered = sorted(distinct)
    except TypeError:
        kinds = ", ".join(sorted({type(label).__name__ for label in rows}))
        raise TypeError(f"{name} labels must be of one sortable kind, but they are: {kinds}") from None
    index_by_label = {label: index for index, label in enumerate(ordered)}
    return _to_label_array(ordered), np.fromiter(map(index_by_label.__getitem__, rows), np.intp, len(rows))


def _is_missing(label: Label) -> bool:
    # pandas' NA is neither equal nor unequal to itself.
    return label is None or (label == label) not in {True}


def _to_label_array(labels: list[Label]) -> Array:
    """Use a native dtype if it represents every label exactly, and `object` otherwise."""
    if all(isinstance(label, str | Real) for label in labels):
        array = np.array(labels)
        if array.tolist() == labels:
            return array
    return np.fromiter(labels, object)


def find_task_indices(name: str, labels: Iterable[Label], tasks: Array) -> Array:
    """Return the index in `tasks` of each label."""
    index_by_label = {label: index for index, label in enumerate(tasks.tolist())}
    try:
        return np.array([index_by_label[_to_python_scalar(label)] for label in labels], dtype=np.intp)
    except KeyError as error:
        raise ValueError(f"{name} names the unknown task {error.args[0]!r}") from None


def find_task_order(name: str, labels: Iterable[Label], tasks: Array) -> Array:
    """Return the index in `labels` of each task. `labels` must name every task once."""
    indices = find_task_indices(name, labels, tasks)
    invalid = tasks[np.bincount(indices, minlength=len(tasks)) != 1].tolist()
    if invalid:
        raise ValueError(f"{name} must name each task once, and does not for {invalid[0]!r}")
    return np.argsort(indices)


def align_by_label(name: str, table: Any, tasks: Array, square: bool = False) -> Any:
    """Sort a pandas table's rows, and its columns if `square`, in task order. Other types are unchanged."""
    if not hasattr(table, "iloc"):
        return table

    def find_order(labels: Any) -> slice | Array:
        unlabelled = type(labels).__name__ == "RangeIndex" and labels.start == 0 and labels.step == 1
        return slice(None) if unlabelled else find_task_order(name, labels, tasks)

    rows = table.iloc[find_order(table.index)]
    return rows.iloc[:, find_order(table.columns)] if square else rows


def find_pair_indices(name: str, pairs: Iterable[tuple[Label, ...]], tasks: Array) -> tuple[Array, Array]:
    """Return the smaller and the larger task index of each pair of labels."""
    endpoints = find_task_indices(name, (label for pair in pairs for label in pair[:2]), tasks).reshape(-1, 2)
    loops = endpoints[:, 0] == endpoints[:, 1]
    if loops.any():
        label = _to_python_scalar(tasks[endpoints[loops][0, 0]])
        raise ValueError(f"{name} links the task {label!r} to itself")
    return endpoints.min(axis=1), endpoints.max(axis=1)


def validate_tuples(
    name: str, items: Iterable[Sequence[Label]], lengths: tuple[int, ...] = (2,)
) -> tuple[tuple[Label, ...], ...]:
    """Return `items` as a tuple of tuples, each with one of the given lengths."""
    result = []
    for item in items:
        if isinstance(item, str) or not hasattr(item, "__len__") or len(item) not in lengths:
            raise ValueError(f"{name} takes a list of pairs of task labels, but one entry is {item!r}")
        result.append(tuple(map(_to_python_scalar, item)))
    return tuple(result)


def _to_python_scalar(label: Label) -> Label:
    return _to_microseconds(label).item() if isinstance(label, np.generic) else label


def _to_microseconds(values: Any) -> Any:
    """Convert times to microseconds if that is lossless, since `item` returns nanoseconds as integers."""
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "ns":
        converted = values.astype(f"{values.dtype.kind}8[us]")
        return converted if (converted == values).all() else values
    return values
