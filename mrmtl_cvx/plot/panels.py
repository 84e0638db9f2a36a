"""One figure with the plots that are informative for a fit."""

from collections.abc import Callable

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from ..estimators.base import Estimator
from ..estimators.similarity import has_graph
from .common import Fit, get_solution
from .diagnostics import convergence
from .similarity import similarity_map
from .terms import compute_figure_height, draw_term, tabulate_terms
from .weights import (
    MAX_RING_TASKS,
    add_distance_colorbar,
    distance_grid,
    draw_distances,
    principal_components,
    task_graph,
)

MAX_TERM_PANELS = 4  # More do not fit in one row.
MIN_CONVERGENCE_ROUNDS = 3  # Fewer show no trend.


def overview(fit: Fit) -> Figure:
    """Draw the plots that are informative for a fit in one figure, which needs no display.

    For an estimator these are the similarity map, the pairwise distances, a learned graph of up to 30 tasks,
    the four coefficients in which tasks differ most and, if it is not certified, its convergence. For a
    `Solution` they are its graph, distances, principal components and convergence.

    Args:
        fit: a `Solution` or a fitted estimator.

    Returns:
        The figure. Write it to a file with `savefig`.

    Raises:
        TypeError: if `fit` is neither.
    """
    solution = get_solution(fit)
    if isinstance(fit, Estimator):
        return _draw_estimator_overview(fit)
    plots: list[Callable] = [distance_grid, principal_components]
    if has_graph(solution):
        plots.insert(0, task_graph)
        if len(solution.weights) > MAX_RING_TASKS:
            plots.remove(principal_components)  # The graph is itself drawn on them.
    if len(solution.history) >= MIN_CONVERGENCE_ROUNDS or not solution.certificate.ok:
        plots.append(convergence)
    rows, columns = (2, 2) if len(plots) == 4 else (1, len(plots))
    figure = Figure((6 * columns, 5 * rows), layout="constrained")
    for draw, ax in zip(plots, figure.subplots(rows, columns).flat):
        draw(fit, ax=ax)
        if draw is distance_grid:
            add_distance_colorbar(ax)
    return figure


def _draw_estimator_overview(model: Estimator) -> Figure:
    extra_plots: list[Callable] = []
    if model.edges_ and len(model.edges_.tasks) <= MAX_RING_TASKS:
        extra_plots.append(task_graph)
    if not model.certificate_.ok:
        extra_plots.append(convergence)
    heights = [6.5, compute_figure_height(model)]
    figure = Figure((14 + 5 * len(extra_plots), sum(heights)), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)

    map_ax, distance_ax, *extra_axes = grid[0].subgridspec(1, 2 + len(extra_plots)).subplots(squeeze=False)[0]
    similarity_map(model, map_ax)
    draw_distances(distance_ax, model.model_.compute_task_points(), model.tasks_[model.has_rows_], sort=True)
    # Constrained layout clips the titles of centred axes with a fixed aspect ratio if labels are long.
    map_ax.set_anchor("N")
    distance_ax.set(title="How far each pair's predictions differ", aspect="auto")
    add_distance_colorbar(distance_ax, "mean squared difference")
    for draw, ax in zip(extra_plots, extra_axes):
        draw(model, ax)

    table, term_rows = tabulate_terms(model)
    handles: dict[str, Artist] = {}
    term_grid = grid[1].subgridspec(1, min(len(term_rows), MAX_TERM_PANELS))
    for term, ax in zip(term_rows, term_grid.subplots(squeeze=False)[0]):
        draw_term(ax, term, table.take(term_rows[term]))
        handles |= {str(handle.get_label()): handle for handle in ax.get_legend_handles_labels()[0]}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=2, frameon=False)
    return figure
