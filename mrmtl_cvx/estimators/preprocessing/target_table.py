"""Read y. With a task column y is a vector; without one, each of its columns is a task."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import column_or_1d

from ..._utils.validation import Array
from ...modeling.terms.losses import Loss
from .columns import format_names, reject_masked


class Targets(NamedTuple):
    """The observed targets, in long form.

    Attributes:
        Y: (outputs, cells), the targets of the loss.
        row_weight: the weight of each row of X, which is zero if none of its targets is observed.
        task_names: the names of y's columns, or None if X has a task column.
        cells: with `task_names`, the row and the column of each observed cell.
    """

    Y: Array
    row_weight: Array
    task_names: Array | None = None
    cells: tuple[Array, ...] = ()


def read_target_vector(y: ArrayLike) -> Array:
    """Return y as a vector without missing values."""
    targets = column_or_1d(_to_array(y), warn=True)
    is_missing = pd.isna(targets)
    if is_missing.any():
        raise ValueError(
            f"y has a missing value (NaN) at row {is_missing.argmax()}; drop the rows that have no "
            "target, since only features can be filled in"
        )
    return targets


def read_target_matrix(y: ArrayLike, row_count: int) -> Array:
    """Return y as a (rows, tasks) array, with NaN or None for an unobserved cell."""
    targets = _to_array(y)
    if targets.ndim != 2 or not targets.shape[1]:
        raise ValueError(
            f"with task_column=None, y must have a column for each task, not shape {targets.shape}; "
            "if a column of X holds the tasks, give it as task_column"
        )
    if len(targets) != row_count:
        raise ValueError(f"y must have a row for each of the {row_count} rows of X, not {len(targets)}")
    return targets


def get_task_names(y: ArrayLike, task_count: int, first_task: int = 0) -> Array:
    """Return the names of a frame's columns, or else positions that count from `first_task`."""
    names = list(getattr(y, "columns", range(first_task, first_task + task_count)))
    if len(set(names)) < len(names):
        raise ValueError(f"the columns of y must have different names, not {format_names(names)}")
    return np.fromiter(names, int if all(type(name) is int for name in names) else object)


def check_target_matrix(targets: Array, names: Array, loss: Loss) -> None:
    """Raise ValueError, with the column's name, unless each column has observed cells that suit `loss`."""
    for name, column in zip(names.tolist(), targets.T):
        rows = np.flatnonzero(~pd.isna(column))
        if not len(rows):
            raise ValueError(f"the column {name!r} of y has no observed value; drop it")
        if loss.categorical:
            continue
        numbers = np.asarray(pd.to_numeric(column[rows], errors="coerce"), dtype=float)
        is_finite = np.isfinite(numbers)
        is_valid = is_finite & loss.accepts(np.where(is_finite, numbers, 1))
        if not is_valid.all():
            row = rows[is_valid.argmin()]
            raise ValueError(
                f"the column {name!r} of y has {column.tolist()[row]!r} at row {row}, which is not a valid "
                f"target for the {type(loss).__name__} loss"
            )


def _to_array(y: ArrayLike) -> Array:
    reject_masked("y", y)
    # scikit-learn alone would read nullable integers as floats, and NaN among strings as "nan".
    return np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
