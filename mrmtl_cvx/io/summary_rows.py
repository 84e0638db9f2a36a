"""Reject a spreadsheet's rows of totals, which would otherwise be fitted as tasks."""

import numpy as np
import pandas as pd

from ..estimators.preprocessing.columns import raise_cell_error

MIN_SUMMED_ROWS = 5  # With fewer rows, the last could equal their sum by chance.
_SUMMARY_LABEL = r"(?i)(?:(?:.* |sub-?)?totals?|sum|average|mean)[:.]?"


def check_summary_rows(tasks: pd.Series, targets: pd.Series, advice: str) -> None:
    """Raise CellError for a row of totals, with `advice` for the case that it is a task.

    Such a row has a label such as Total, and is a task's only row or separates the blocks of the other tasks.
    The last task is also a total if its targets sum to those of the rest, and it has such a label or one row.
    """
    has_summary_label = tasks.str.fullmatch(_SUMMARY_LABEL, na=False)
    is_single = ~tasks.duplicated(keep=False)
    is_block_start = tasks != tasks.shift()
    is_summary = (has_summary_label & is_single) | tasks.str.fullmatch("(?i)sub-?total:?", na=False)
    if tasks[is_block_start & ~has_summary_label].is_unique and not is_block_start.all():
        is_summary |= has_summary_label & is_block_start & (tasks != tasks.shift(-1))
    if has_summary_label.iloc[-1] or is_single.iloc[-1]:
        is_last_task = tasks.isin(tasks.iloc[-1:])
        others = targets[~is_last_task]
        if (others > 0).sum() >= MIN_SUMMED_ROWS and others.sum() > others.max():
            is_summary |= is_last_task & np.isclose(
                targets[is_last_task].sum(), others.sum(), rtol=5e-5, atol=0
            )
    if is_summary.any():
        reason = f"looks like a row of totals; remove it, or if it is a task, {advice}"
        raise_cell_error(tasks, is_summary, reason)
