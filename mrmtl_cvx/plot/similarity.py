"""The map of an estimator's tasks by the similarity of their predictions."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.linalg import norm
from scipy.optimize import linear_sum_assignment

from .._utils.validation import Array
from ..estimators.base import Estimator
from ..modeling.graphs.edges import Edges
from ..modeling.graphs.graph import MatrixGraph
from .common import (
    COMPONENT_COLOURS,
    FONT_SIZE,
    ISOLATED_COLOUR,
    LEADER_LINE,
    assign_colours,
    check_fitted,
    compute_line_width,
    compute_marker_area,
    ensure_axes,
    project_on_components,
)
from .labels import LITERAL_TEXT, MAX_LABELLED_TASKS, SAMPLED_LABEL_COUNT, format_task_labels

SUPPORT_THRESHOLD = 0.8  # Pairs with at least this support are joined by a line.
CHARACTER_WIDTH = 0.62 * FONT_SIZE  # Points.
LINE_HEIGHT = 1.45 * FONT_SIZE  # Points.


def similarity_map(model: Estimator, ax: Axes | None = None) -> Axes:
    """Plot the tasks as points, which are close if their predictions are similar.

    The axes are the two directions in which the tasks' predictions differ most. Lines join the pairs of
    `model.similar()` with a support of 0.8 or more. Each connected component has one colour, and an isolated
    task is grey. Above 60 tasks, 20 from all parts of the map are labelled.

    Args:
        model: a fitted estimator.
        ax: the axes to draw on, or None for a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: if `model` is not a fitted estimator.
    """
    check_fitted(model)
    embedding = model.model_.compute_task_points()
    points, fractions = project_on_components(embedding, embedding, 2)
    tasks = model.tasks_[model.has_rows_]
    count = len(tasks)
    pairs = model.similar()
    supported = pairs[pairs["support"] >= SUPPORT_THRESHOLD]
    find_indices = pd.Index(tasks, tupleize_cols=False).get_indexer
    edges = np.unique(
        np.sort(np.c_[find_indices(supported["task"]), find_indices(supported["other"])]), axis=0
    )
    graph = MatrixGraph.from_edges(count, edges[:, 0], edges[:, 1], np.ones(len(edges)))
    components = [indices for indices in Edges(graph, np.arange(count)).components() if len(indices) > 1]
    colours = assign_colours(components, count)

    ax = ensure_axes(ax, size=(7.5, 7.5))
    line_width = compute_line_width(count)
    ax.add_collection(LineCollection(points[edges], colors=colours[edges[:, 0]], lw=line_width, alpha=0.4))
    marker_colours = colours if components else "C0"
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=0.7 * compute_marker_area(count),
        c=marker_colours,
        linewidths=0,
        zorder=3,
    )
    # Equal scales on both axes preserve distances.
    side = 1.32 * np.ptp(points, axis=0).max() or 2
    corner = (points.max(axis=0) + points.min(axis=0) - side) / 2
    x_limits, y_limits = np.c_[corner, corner + side]
    ax.set(xlim=x_limits, ylim=y_limits, aspect="equal")
    ax.set_xlabel(f"direction 1 ({fractions[0]:.0%} of the differences)")
    ax.set_ylabel(f"direction 2 ({fractions[1]:.0%})")

    title = "Tasks that predict alike lie close"
    if components:
        title += (
            f"\nLines join pairs with a support of {SUPPORT_THRESHOLD} or more; a grey task has no line"
            "\nTasks connected by lines share a colour, even across two clusters"
        )
    elif pairs["support"].notna().any():
        title += f"\nNo pair has a support of {SUPPORT_THRESHOLD} or more"
    if len(components) > len(COMPONENT_COLOURS):
        title += f"\nThe {len(COMPONENT_COLOURS)} colours repeat among {len(components):,} such groups"
    ax.set_title(title, fontsize=10)
    _label_points(ax, (points - corner) / side, tasks, np.where(colours == ISOLATED_COLOUR, "0.15", colours))
    return ax


def _label_points(ax: Axes, points: Array, tasks: Array, colours: Array) -> None:
    """Assign each label a separate cell of a grid, near its point. `points` are in axes coordinates."""
    selected = np.arange(len(tasks)) if len(tasks) <= MAX_LABELLED_TASKS else _sample_farthest_points(points)
    labels = np.take(format_task_labels(tasks), selected)
    side_in_points = 72 * min(ax.bbox.size) / ax.figure.dpi
    columns = side_in_points // (CHARACTER_WIDTH * (max(map(len, labels)) + 1)) or 1
    shape = np.array([columns, max(side_in_points // LINE_HEIGHT, np.ceil(len(labels) / columns))], int)
    cells = (np.argwhere(np.ones(shape)) + 0.5) / shape
    occupancy = np.histogramdd(points, shape, [(0, 1), (0, 1)])[0].ravel()
    gaps = np.maximum(abs(points[selected, None] - cells) - [0.4 / columns, 0], 0)
    _, assignment = linear_sum_assignment((gaps**2).sum(axis=2) + 0.05 * np.minimum(occupancy, 4))
    for label, index, cell in zip(labels, selected, cells[assignment]):
        ax.annotate(
            label,
            points[index],
            cell,
            "axes fraction",
            arrowprops=LEADER_LINE | {"shrinkA": 0, "shrinkB": 2},
            bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5},
            color=colours[index],
            ha="center",
            va="center",
            size=FONT_SIZE,
            zorder=4,
            **LITERAL_TEXT,
        )


def _sample_farthest_points(points: Array) -> Array:
    """Return the indices of `SAMPLED_LABEL_COUNT` points, each the farthest from those before it."""
    indices = []
    distances = norm(points - points.mean(axis=0), axis=1)
    for _ in range(SAMPLED_LABEL_COUNT):
        indices.append(distances.argmax())
        distances = np.minimum(distances, norm(points - points[indices[-1]], axis=1))
    return np.unique(indices)
