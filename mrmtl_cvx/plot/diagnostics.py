"""Plots of the optimization: convergence, regularization paths and hyperparameter tuning."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from .._utils.validation import Array
from ..estimators.base import Estimator
from ..optimization.path import Path
from .common import (
    FONT_SIZE,
    LEADER_LINE,
    Fit,
    compute_line_width,
    ensure_axes,
    format_count,
    get_solution,
    project_on_components,
)
from .labels import LITERAL_TEXT, format_task_labels

MAX_EDGE_COUNT_LABELS = 10  # More would overlap above the axes.
LOG_SCALE_THRESHOLD = 10  # Ratio of the extreme values. A log axis over less than a decade has few ticks.
MAX_LINE_LABELS = 25  # More would overlap beside the axes.


def convergence(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot each round's relative change in W, and the objective's relative excess over its final value.

    Args:
        fit: a `Solution` or a fitted estimator.
        ax: the axes to draw on, or None for a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: if `fit` is neither.
    """
    solution = get_solution(fit)
    certificate = solution.certificate
    count = len(solution.history)
    excess = (solution.history - solution.objective) / (abs(solution.objective) or 1)
    ax = ensure_axes(ax)
    marker = "." if count < 80 else ""
    for values, label in ((solution.changes, "change in W"), (excess, "objective above its last value")):
        ax.plot(range(1, count + 1), np.where(values > 0, values, np.nan), marker=marker, label=label)
    ax.plot(count, max(certificate.weights.relative_distance, 1e-16), "k*", label="certificate")
    ax.axhline(certificate.weights.tol, color="0.5", linestyle=":", label="tolerance")
    status = "Certified" if certificate.ok else "Not certified"
    ax.set_title(f"{status} after {format_count(count, 'round')}")
    ax.set(yscale="log", xlabel="round", ylabel="relative size", xlim=(0.5, count + 0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend()
    return ax


def path(fits: Path, ax: Axes | None = None) -> Axes:
    """Plot the first principal component of each task's weights along a path, to show tasks merging.

    The component and the line colours come from the fit in which the tasks differ most. Up to 25 lines are
    labelled.

    Args:
        fits: the result of `mr.path`.
        ax: the axes to draw on, or None for a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: if `fits` is not a `Path`.
        ValueError: if the path has no finite value, or its fits differ in their tasks or features.
    """
    if not isinstance(fits, Path):
        raise TypeError(f"fits must come from mr.path, not be a {type(fits).__name__}")
    is_numeric = fits.values.dtype == float
    positions = fits.values if is_numeric else np.arange(len(fits))
    order = np.argsort(positions)[: np.isfinite(positions).sum()]  # Infinite values sort last.
    if not order.size:
        raise ValueError(f"fits must include a finite value of {fits.axis_name}")
    if len({(fit.weights.shape, *fit.formulation.tasks.tolist()) for fit in fits}) > 1:
        raise ValueError(f"fits must have the same tasks and features, but {fits.setting} changes them")
    values = positions[order]
    weights = [fits[index].weights for index in order]
    reference = max(weights, key=lambda W: W.var(axis=0).sum())
    scores = project_on_components(np.array([reference, *weights]), reference, 1)[0][:, :, 0]
    lines = [np.c_[values, task_scores] for task_scores in scores[1:].T]
    ax = ensure_axes(ax)
    ax.add_collection(LineCollection(lines, array=scores[0], linewidths=compute_line_width(len(lines))))
    if not is_numeric:
        labels = format_task_labels(fits.values)
        ax.set_xticks(values, labels, rotation=30, ha="right", size=FONT_SIZE, **LITERAL_TEXT)
    elif 0 < LOG_SCALE_THRESHOLD * values[0] <= values[-1]:
        ax.set_xscale("log")
    elif values[0] == 0 < values[-1]:
        ax.set_xscale("symlog", linthresh=values[values > 0][0])
    ax.autoscale_view()
    if len(lines) <= MAX_LINE_LABELS:
        _label_lines(ax, np.array(lines), format_task_labels(fits[0].formulation.tasks))
    for index in order[:: 1 + len(order) // MAX_EDGE_COUNT_LABELS]:
        text = f"{len(fits[index].edges):,}" if fits[index].formulation.gamma else "0"
        ax.text(positions[index], 1.01, text, transform=ax.get_xaxis_transform(), ha="center", size=FONT_SIZE)
    ax.set_title("Edges", fontsize=9, pad=16)
    ax.set(xlabel=fits.axis_name, ylabel="first principal component of each task's weights")
    return ax


def _label_lines(ax: Axes, lines: Array, labels: list[str]) -> None:
    """Label `lines`, (tasks, values, 2), at the end where they vary more, opposite the y-axis."""
    is_left = lines[:, 0, 1].std() > lines[:, -1, 1].std()
    if is_left:
        ax.yaxis.tick_right()
        ax.yaxis.set_label_position("right")
    ends = lines[:, 0 if is_left else -1]
    x = -0.06 if is_left else 1.06
    leader = LEADER_LINE | {"relpos": (float(is_left), 0.5), "shrinkB": 0}
    style: dict = LITERAL_TEXT | {"ha": "right" if is_left else "left", "va": "center", "size": FONT_SIZE}
    for rank, index in enumerate(np.argsort(ends[:, 1])):
        position = x, (rank + 0.5) / len(ends)
        ax.annotate(labels[index], ends[index], position, textcoords=ax.transAxes, arrowprops=leader, **style)
    ax.text(x, 1.03, "task", transform=ax.transAxes, weight="bold", **style)


def tuning_surface(model: Estimator, ax: Axes | None = None) -> Axes:
    """Plot the lowest held-out loss at each pull and sharpness that was evaluated, and circle the choice.

    Args:
        model: a fitted `MRMTLRegressorCV` or `MRMTLClassifierCV`.
        ax: the axes to draw on, or None for a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: if `model` is neither.
    """
    if not hasattr(model, "cv_results_"):
        raise TypeError("model must be a fitted MRMTLRegressorCV or MRMTLClassifierCV")
    results = model.cv_results_
    losses = results["loss"]
    ax = ensure_axes(ax)
    if not len(losses):
        ax.set(title="Nothing was tuned: no task has enough rows", xticks=[], yticks=[])
        return ax
    pulls, columns = _encode_levels(np.where(results["model"] == "pooled", np.inf, results["pull"]))
    sharpnesses, rows = _encode_levels(results["sharpness"])
    surface = np.full((len(sharpnesses), len(pulls)), np.nan)
    np.fmin.at(surface, (rows, columns), np.where(np.isfinite(losses), losses, np.nan))
    # The colour scale resolves losses near the minimum and saturates for much larger ones.
    lowest, typical, highest = np.nanquantile(surface, [0, 0.7, 1])
    norm = PowerNorm(0.6, lowest, min(highest, 2 * typical - lowest))
    image = ax.imshow(surface, origin="lower", aspect="auto", cmap="viridis_r", norm=norm)
    ax.figure.colorbar(image, ax=ax, label="held-out loss (lower is better)", extend="max")
    # The leading member of the ensemble need not have the lowest loss.
    matches = [results[name] == value for name, value in model.best_params_.items() if name in results]
    best = np.sum(matches, axis=0).argmax()
    ax.plot(columns[best], rows[best], "oC3", fillstyle="none", markersize=14, markeredgewidth=2)
    pull_names = {0: "no sharing", np.inf: "pooled"}
    ax.set_xticks(range(len(pulls)), [pull_names.get(pull, f"{pull:g}") for pull in pulls], rotation=90)
    ax.set_yticks(
        range(len(sharpnesses)), [f"{value:g}" if value else "fixed graph" for value in sharpnesses]
    )
    ax.set_title(f"Chosen: {results['model'][best]}, with loss {losses[best]:.4g}")
    ax.set(xlabel="pull between tasks", ylabel="sharpness of the graph")
    return ax


def _encode_levels(values: Array) -> tuple[Array, Array]:
    """Return the distinct values to three significant digits, and each value's index among them."""
    return np.unique([float(f"{value:.3g}") for value in values], return_inverse=True)
