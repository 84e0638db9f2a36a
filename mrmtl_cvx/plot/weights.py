"""Plots of a problem's weights and graph, as in the paper."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import setp
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from mpl_toolkits.mplot3d import Axes3D
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import cdist, pdist

from .._utils.validation import Array, Label, validate_array, validate_integer
from ..estimators.base import Estimator
from ..estimators.members import RedactedSolution
from ..estimators.similarity import has_graph
from ..modeling.graphs.edges import Edges
from ..modeling.graphs.graph import UniformGraph
from ..optimization.solution import Solution
from .common import (
    FONT_SIZE,
    Fit,
    assign_colours,
    compute_marker_area,
    ensure_axes,
    format_count,
    get_solution,
    project_on_components,
    sample_indices,
)
from .labels import LITERAL_TEXT, MAX_LABELLED_TASKS, format_task_labels

type Coordinates = Mapping[Label, ArrayLike] | pd.DataFrame | ArrayLike

MAX_RING_TASKS = 30  # More labels would overlap.
MAX_GRID_LABELS = 50  # More would overlap even in a smaller font.
MAX_GRID_TASKS = 500  # About one per pixel.
MAX_DRAWN_EDGES = 20_000  # More are slow to draw and indistinguishable.


def task_graph(
    fit: Fit, ax: Axes | None = None, *, max_edges: int | None = None, coordinates: Coordinates | None = None
) -> Axes:
    """Plot the learned graph, with tasks coloured by connected component.

    By default up to 30 tasks are drawn on a ring, and more at the principal components of their weights.

    Args:
        fit: a `Solution` or a fitted estimator.
        ax: the axes to draw on, or None for a new figure.
        max_edges: the number of strongest edges to draw. The default is five per task.
        coordinates: the (x, y) of each task: a mapping or a two-column DataFrame by task label, which may
            have other labels too, or an array, (tasks, 2), in the order of the sorted labels.

    Returns:
        The axes.

    Raises:
        TypeError: if `fit` is neither a `Solution` nor a fitted estimator.
        ValueError: if `max_edges` is negative, or `coordinates` lacks two finite numbers for a task.
    """
    solution = get_solution(fit)
    W, tasks = _get_weights_and_tasks(fit)
    count = len(tasks)
    edges = Edges(solution.graph if has_graph(solution) else UniformGraph(count, 0.0), np.arange(count))
    if max_edges is None:
        max_edges = min(5 * count, MAX_DRAWN_EDGES)
    drawn = edges.strongest(validate_integer("max_edges", max_edges, 0) + 1)
    if len(drawn) > max_edges:
        # Edges tied with the first omitted one are omitted too, since any subset of them is arbitrary.
        drawn = [edge for edge in drawn if edge.weight > drawn[-1].weight * (1 + 1e-9)]

    points = None if coordinates is None else _validate_coordinates(coordinates, tasks)
    ax = ensure_axes(ax)
    if points is not None:
        ax.margins(0.1)
        ax.set_aspect("equal", adjustable="datalim")
        if count <= MAX_LABELLED_TASKS:
            for label, point in zip(format_task_labels(tasks), points):
                ax.annotate(label, point, (4, 4), textcoords="offset points", size=FONT_SIZE, **LITERAL_TEXT)
    elif count <= MAX_RING_TASKS:
        ax.set(xticks=[], yticks=[])
        points = _compute_ring_layout(W)
        for label, (x, y) in zip(format_task_labels(tasks), points):
            alignment = "left" if x >= 0 else "right"
            ax.text(x + np.copysign(0.09, x), y, label, ha=alignment, va="center", size=9, **LITERAL_TEXT)
        ax.set(aspect="equal", frame_on=False, xlim=(-1.5, 1.5), ylim=(-1.15, 1.15))
    else:
        points, _ = project_on_components(W, W, 2)
        ax.set(xlabel="component 1 of the weights", ylabel="component 2", xticks=[], yticks=[])
    if drawn:
        strengths = np.array([edge.weight for edge in drawn]) / drawn[0].weight
        widths = np.clip(8 / len(drawn) ** 0.5, 0.2, 1) * (0.6 + 2 * strengths)
        segments = [points[np.array(edge[:2])] for edge in drawn]
        ax.add_collection(LineCollection(segments, colors="0.3", lw=widths, alpha=0.15 + 0.55 * strengths))
    components = edges.components()
    colours = assign_colours(components, count)
    ax.scatter(points[:, 0], points[:, 1], s=compute_marker_area(count), c=colours, linewidths=0, zorder=2)

    title = f"{count:,} tasks in {format_count(len(components), 'component')}\n{len(edges):,} edges"
    if not has_graph(solution):
        title = f"{count:,} tasks; no graph was learned"
    elif len(drawn) < len(edges):
        title += f"; the strongest {len(drawn):,} are drawn" if drawn else "; none stands out"
    ax.set_title(title)
    return ax


def _validate_coordinates(coordinates: Coordinates, tasks: Array) -> Array:
    """Return the coordinates in task order, (tasks, 2)."""
    labels = tasks.tolist()
    if isinstance(coordinates, pd.DataFrame):
        duplicates = coordinates.index[coordinates.index.duplicated()].tolist()
        if duplicates:
            raise ValueError(f"coordinates has several rows for the task {duplicates[0]!r}")
        coordinates = dict(zip(coordinates.index, coordinates.to_numpy()))
    if not isinstance(coordinates, Mapping | pd.Series):
        return validate_array("coordinates", coordinates, (len(labels), 2))
    for label in labels:
        if label not in coordinates:
            raise ValueError(f"coordinates has no key or index label for the task {label!r}")
    return np.array(
        [validate_array(f"coordinates of task {label!r}", coordinates[label], (2,)) for label in labels]
    )


def distance_grid(fit: Fit | ArrayLike, ax: Axes | None = None, *, vmax: float | None = None) -> Axes:
    """Plot ‖w_i − w_j‖² for each pair of tasks, as in the paper's figure 2.

    Up to 30 tasks keep their order. More are sorted by similarity, and above 500 they are sampled.

    Args:
        fit: a `Solution`, a fitted estimator, or an array W of shape (tasks, features).
        ax: the axes to draw on, or None for a new figure with a colour bar.
        vmax: the upper limit of the colour scale, for panels that share one.

    Returns:
        The axes.

    Raises:
        TypeError: if `fit` is an estimator that is not fitted.
        ValueError: if W is not a finite matrix.
    """
    W, tasks = _get_weights_and_tasks(fit)
    grid_ax = ensure_axes(ax)
    draw_distances(grid_ax, W, tasks, vmax)
    if ax is None:
        add_distance_colorbar(grid_ax)
    return grid_ax


def draw_distances(ax: Axes, W: Array, tasks: Array, vmax: float | None = None, sort: bool = False) -> None:
    """Draw the squared distances between the rows of W. `sort` orders even a few tasks by similarity."""
    count = len(W)
    is_large = count > MAX_RING_TASKS
    order = sample_indices(count, MAX_GRID_TASKS)
    if sort or is_large:
        order = order[_order_by_similarity(W[order])]
    distances = cdist(W[order], W[order], "sqeuclidean")
    # The quantile keeps a few outlying tasks from compressing the colour scale.
    vmax = vmax or np.quantile(distances, 0.98 if is_large else 1) or 1
    ax.imshow(distances, vmin=0, vmax=vmax, interpolation="nearest")
    if count <= MAX_GRID_LABELS:
        labels = format_task_labels(tasks[order])
        style: dict = LITERAL_TEXT | {"size": 6.5 if is_large else FONT_SIZE}
        ax.set_xticks(range(count), labels, rotation=90 if count * max(map(len, labels)) > 60 else 0, **style)
        ax.set_yticks(range(count), labels, **style)
    else:
        prefix = f"{MAX_GRID_TASKS} of " if count > MAX_GRID_TASKS else ""
        ax.set(xticks=[], yticks=[], xlabel=f"{prefix}{count:,} tasks, sorted by similarity")


def add_distance_colorbar(ax: Axes, label: str = "squared distance between weights") -> None:
    image = ax.images[-1]
    is_clipped = np.asarray(image.get_array()).max() > image.norm.vmax
    ax.figure.colorbar(image, ax=ax, label=label, extend="max" if is_clipped else "neither")


def principal_components(
    fit: Fit | ArrayLike, truth: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the weights in their leading principal components, as in the paper's figure 1.

    Args:
        fit: a `Solution`, a fitted estimator, or an array W of shape (tasks, features).
        truth: the true weights, of the same shape, which define the components and are drawn as circles.
            They are compared with an estimator's `coef_`.
        ax: the axes to draw on, or None for a new figure, which is three-dimensional if W allows.

    Returns:
        The axes.

    Raises:
        TypeError: if `fit` is an estimator that is not fitted.
        ValueError: if W is not a finite matrix, or `truth` has another shape.
    """
    W, _ = _get_weights_and_tasks(fit if truth is None else getattr(fit, "coef_", fit))
    reference = W if truth is None else validate_array("truth", truth, W.shape)
    ax = ensure_axes(ax, "3d" if W.shape[1] > 2 else None)
    dimension = 2
    if isinstance(ax, Axes3D):
        dimension = 3
        ax.set_box_aspect(None, zoom=0.88)  # Keeps the z label inside the figure.
    size = compute_marker_area(len(W)) ** 0.5
    (points, true_points), fractions = project_on_components(np.array([W, reference]), reference, dimension)
    if truth is not None:
        ax.plot(*true_points.T, "o", color="0.3", fillstyle="none", markersize=size, label="true", zorder=3)
    ax.plot(*points.T, "*C3", markersize=1.3 * size, markeredgewidth=0, label="learned")
    for name, number, fraction in zip(("xlabel", "ylabel", "zlabel"), "123", fractions):
        setp(ax, name, f"component {number} ({fraction:.0%})")
    ax.locator_params(nbins=4, steps=None)
    if truth is not None:
        ax.legend()
    return ax


def _get_weights_and_tasks(fit: object) -> tuple[Array, Array]:
    """Return W and its task labels. Standardized coefficients replace weights that a file omitted."""
    if not isinstance(fit, Solution | Estimator):
        W = validate_array("W", fit, (None, None))
        return W, np.arange(len(W))
    solution = get_solution(fit)
    if isinstance(fit, Estimator) and isinstance(solution, RedactedSolution):
        W = np.hstack(list(fit.model_.standardized_coefficients))[fit.model_.fitted_indices]
    else:
        W = solution.weights
    return W, solution.formulation.tasks


def _order_by_similarity(W: Array) -> Array:
    return leaves_list(linkage(pdist(W), "ward", optimal_ordering=True)) if len(W) > 2 else np.arange(len(W))


def _compute_ring_layout(W: Array) -> Array:
    """Return a point on the unit circle for each task, with similar tasks adjacent."""
    fractions = (np.argsort(_order_by_similarity(W)) + 0.5) / len(W)
    y = abs(4 * fractions - 2) - 1  # Equal vertical spacing keeps the labels from overlapping.
    return np.c_[np.sign(0.5 - fractions) * np.sqrt(1 - y**2), y]
