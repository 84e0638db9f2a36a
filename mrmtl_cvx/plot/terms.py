"""The plot of one coefficient across an estimator's tasks."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri

from .._utils.display import format_printable
from .._utils.validation import Array, validate_float
from ..estimators.base import Estimator
from ..estimators.summary import INTERCEPT
from .common import FONT_SIZE, check_fitted, ensure_axes, sample_indices
from .labels import LITERAL_TEXT, MAX_LABELLED_TASKS, SAMPLED_LABEL_COUNT, format_task_labels

MAX_INTERVALS = 300  # More would overlap.


def coefficients(
    model: Estimator, term: str | None = None, ax: Axes | None = None, *, level: float = 0.9
) -> Axes:
    """Plot each task's value of one coefficient, sorted, with its interval and the population's.

    A hollow marker is a value that the task's rows do not identify. Above 60 tasks, 20 are labelled, and
    above 300 an evenly spaced sample is drawn. Only a tuned model has intervals.

    Args:
        model: a fitted estimator.
        term: a name in `coef_names_`, or "(intercept)". With three or more classes, as in "price: class".
            The default is the slope in which the tasks differ most.
        ax: the axes to draw on, or None for a new figure.
        level: the probability of the intervals.

    Returns:
        The axes.

    Raises:
        TypeError: if `model` is not a fitted estimator.
        ValueError: if `term` is unknown, or `level` is not between 0 and 1.
    """
    if validate_float("level", level) >= 1:
        raise ValueError(f"level must be below 1, such as 0.9, not {level}")
    check_fitted(model)
    table, term_rows = tabulate_terms(model)
    if term is None:
        term = min(term_rows, key=lambda name: INTERCEPT in name)
    if term not in term_rows:
        raise ValueError(f"term must be one of {list(term_rows)[:10]}, not {term!r}")
    ax = ensure_axes(ax, size=(7.5, compute_figure_height(model)))
    draw_term(ax, term, table.take(term_rows[term]), level)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=FONT_SIZE, frameon=False)
    return ax


def compute_figure_height(model: Estimator) -> float:
    """Return the height in inches at which the tasks' intervals and labels are legible."""
    task_count = model.has_rows_.sum()
    return max(1.4 + 0.14 * task_count, 3) if task_count <= MAX_LABELLED_TASKS else 5


def tabulate_terms(model: Estimator) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Return the coefficient table and each term's row indices in it, by decreasing variation over tasks."""
    table = model.model_.summarize_coefficients(getattr(model, "classes_", None))
    names = table["term"]
    if "class" in table:
        names = names + ": " + table["class"].astype(str)
    deviations = model.model_.compute_term_deviations()
    indices = np.arange(len(table)).reshape(len(deviations), len(model.tasks_), -1)
    term_rows = np.hstack(list(indices)).T[:, model.has_rows_]
    order = np.argsort(-deviations.ravel(), stable=True)
    return table, {names.iloc[rows[0]]: rows for rows in term_rows[order]}


def draw_term(ax: Axes, term: str, table: pd.DataFrame, level: float = 0.9) -> None:
    """Draw one term from its rows of the coefficient table, one per task."""
    count = len(table)
    is_small = count <= MAX_LABELLED_TASKS
    ranks = sample_indices(count, MAX_INTERVALS)
    table = table.assign(label=format_task_labels(table["task"].to_numpy()))
    table = table.sort_values("estimate", kind="stable").take(ranks)
    estimates = table["estimate"]
    mean = table["population"].iloc[0]
    ax.axvline(mean, color="C1", linewidth=1.2, label="population")
    if "standard_error" in table:
        quantile = ndtri((1 + level) / 2)
        margin = quantile * table["population_standard_error"].iloc[0]
        ax.axvspan(mean - margin, mean + margin, color="C1", alpha=0.15, linewidth=0)
        margins = quantile * table["standard_error"]
        line_width = 1.3 if is_small else 0.6
        ax.hlines(ranks, estimates - margins, estimates + margins, "C0", alpha=0.55, linewidth=line_width)
        ax.set_xlabel(f"estimate and {100 * level:g}% interval")
    identified = table.get("identified", np.full(len(table), True))
    size = np.clip(25 / count**0.5, 2, 5)
    for mask, fill, label in (
        (identified, "C0", None),
        (~identified, "white", "not identified by its own rows"),
    ):
        if mask.any():
            ax.plot(estimates[mask], ranks[mask], "oC0", mfc=fill, ms=size, mew=size / 5, label=label)
    ticks = sample_indices(len(ranks), count if is_small else SAMPLED_LABEL_COUNT)
    ax.set_yticks(ranks[ticks], table["label"].take(ticks), size=FONT_SIZE, **LITERAL_TEXT)
    ax.set_ylim(-0.7 - count / 100, 1.01 * count - 0.3)
    if not is_small:
        ax.set_ylabel(f"{count:,} tasks in order; some are named")
    ax.locator_params("x", nbins=4, steps=None)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(format_printable(term), **LITERAL_TEXT)
