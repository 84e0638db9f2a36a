"""Locates the domain and the kinks of a parsed loss, row by row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._utils.validation import Array
from .atoms import evaluate_abs
from .nodes import Affine, Composition, Extension, Maximum, Node, Sum, combine_linearly, select_rows
from .roots import find_roots

RESOLUTION = 1e-13  # Relative to a row's scale: about 500 times the rounding error of a root.
BARRIER_THRESHOLD = 3  # A barrier's slope grows by more than this between 1e4 and 1 resolutions from it.
MAX_MARGIN_FACTOR = 1e3  # Keeps the rounding error of a row on a bound out of an unbounded curvature.
MAX_BLOCK_ROWS = 2048  # Bounds the memory of the grids, which have about 100 points per row.
JUMP_THRESHOLD = 30  # A kink's jump in slope exceeds what curvature explains by this factor.
MAX_SLOPE_RATIO = 1e12  # Kinks whose slopes exceed a row's smallest by this factor are out of reach.
# Distances from the zero of an atom's affine argument, dense where atoms bend and then geometric.
GRID_DISTANCES = np.array(
    [1e-9, 1e-6, 1e-4, 3e-3, 0.03, 0.15, 0.4, 0.8, 1.3, 2.1, 3.5, 7, 15, 40, 1e3, 1e6, 1e15]
)
OUTWARD = np.array([[-1.0], [1.0]])  # The directions that leave the domain at its lower and upper bound.


def is_piecewise_linear(function: Node) -> bool:
    return all(isinstance(node, Affine | Sum | Maximum) or _is_abs(node) for node in function.iterate_nodes())


def compute_score_scale(function: Node, row_count: int) -> Array:
    """Return, for each row, the magnitude of z that sets the rounding error of the atoms' arguments."""
    scale = np.zeros(row_count)
    for center, unit in _list_affine_arguments(function, row_count):
        scale = np.fmax(scale, np.abs(center) + unit)
    return np.where(scale > 0, scale, 1.0)


def find_domain(domain_functions: list[Node], scale: Array) -> Array:
    """Return the interval, (2, rows), on which each concave function is nonnegative; lower > upper if none.

    A function must come after those that restrict its own domain.
    """
    return _map_row_blocks(_intersect_intervals, tuple(domain_functions), scale)


def _intersect_intervals(domain_functions: tuple[Node, ...], scale: Array) -> Array:
    bounds = OUTWARD * np.full(len(scale), np.inf)
    for function in domain_functions:
        grid = _build_grid(function, scale).clip(*bounds)
        if not isinstance(function, Affine):  # The maximizer lies in the interval, however narrow that is.
            maximizers = find_roots(partial(_evaluate_slope, function), grid, scale)
            grid = _append_points(grid, maximizers)
        roots = find_roots(function.evaluate, grid, scale)
        values = function.evaluate(grid)[0]
        maximizer = grid[values.argmax(axis=0), np.arange(len(scale))]
        bounds[0] = np.fmax.reduce([bounds[0], *np.where(roots < maximizer, roots, np.nan)])
        bounds[1] = np.fmin.reduce([bounds[1], *np.where(roots > maximizer, roots, np.nan)])
        is_empty = (values.max(axis=0) <= 0) & (values.min(axis=0) < 0)
        bounds[:, is_empty] = -OUTWARD
    return bounds


def extend_function(function: Node, bounds: Array, scale: Array, target_scale: float) -> Extension:
    """Return `function` extended from just inside `bounds`, noting the bounds where its slope diverges."""
    is_finite = np.isfinite(bounds)
    finite_bounds = np.where(is_finite, bounds, 0)
    margin = RESOLUTION * (np.abs(finite_bounds) + scale)
    near_slope = OUTWARD * function.evaluate(finite_bounds - OUTWARD * margin)[1]
    far_slope = OUTWARD * function.evaluate(finite_bounds - OUTWARD * 1e4 * margin)[1]
    is_barrier = is_finite & (near_slope > BARRIER_THRESHOLD * np.abs(far_slope))
    margin *= np.where(is_barrier, 1, np.clip(MAX_MARGIN_FACTOR * target_scale, 1, MAX_MARGIN_FACTOR))
    return Extension(function, bounds - OUTWARD * margin, is_barrier)


def find_kinks(function: Node, bounds: Array, scale: Array) -> tuple[Array, Array]:
    """Return the kinks, (3, kinks, rows), and the radius within which each is resolved, (kinks, rows).

    The kinks unpack into at, left and right. Each has slope zero on the side of the minimum, so that the
    remainder has no cancellation there. Rows with fewer kinks are padded with left = right = 0.
    """
    at = np.sort(_map_row_blocks(_find_branch_points, function, bounds, scale), axis=0)
    radius = RESOLUTION * (np.abs(at) + scale)
    is_distinct = ~(np.diff(at, axis=0, prepend=-np.inf) <= radius / 2)
    _, left_slope, left_curvature = function.evaluate(at - radius)
    _, right_slope, right_curvature = function.evaluate(at + radius)
    magnitude = np.abs(left_slope) + np.abs(right_slope)
    explained = radius * (np.abs(left_curvature) + np.abs(right_curvature)) + RESOLUTION * magnitude
    is_kink = is_distinct & np.isfinite(at) & (right_slope - left_slope > JUMP_THRESHOLD * explained)
    is_kink &= magnitude <= MAX_SLOPE_RATIO * np.where(is_kink, magnitude, np.inf).min(axis=0, initial=np.inf)
    left = np.minimum(left_slope, 0) - np.minimum(right_slope, 0)
    right = np.maximum(right_slope, 0) - np.maximum(left_slope, 0)
    table = np.where(is_kink, np.broadcast_arrays(at, left, right, radius), 0.0)
    order = np.argsort(~is_kink, axis=0, stable=True)[: is_kink.sum(axis=0).max()]
    table = np.take_along_axis(table, order[None], axis=1)
    return table[:3], table[3]


def _map_row_blocks(compute: Callable[..., Array], *arguments: Any) -> Array:
    """Return `compute(*arguments)`, padded with NaN, by blocks of rows. The last argument is (rows,)."""
    starts = range(0, len(arguments[-1]), MAX_BLOCK_ROWS)
    blocks = [compute(*select_rows(arguments, slice(start, start + MAX_BLOCK_ROWS))) for start in starts]
    result = np.full((max(map(len, blocks)), len(arguments[-1])), np.nan)
    for start, block in zip(starts, blocks):
        result[: len(block), start : start + MAX_BLOCK_ROWS] = block
    return result


def _evaluate_slope(function: Node, z: Array) -> tuple[Array, Array]:
    return function.evaluate(z)[1:]


def _is_abs(node: Node) -> bool:
    return isinstance(node, Composition) and node.atom is evaluate_abs


def _find_branch_points(function: Node, bounds: Array, scale: Array) -> Array:
    """Return the roots of each abs argument and of each difference in a maximum, padded with NaN."""
    points = np.empty((0, len(scale)))
    for node in function.iterate_nodes():
        if isinstance(node, Maximum):
            switch = combine_linearly((1.0, node.first), (-1.0, node.second))
        elif _is_abs(node):
            switch = node.children[0]
        else:
            continue
        grid = _append_points(_build_grid(switch, scale), points).clip(*bounds)
        points = np.vstack([points, find_roots(switch.evaluate, grid, scale)])
    return points


def _build_grid(function: Node, scale: Array) -> Array:
    """Return points that separate the roots of `function`, if its own branch points are added."""
    grid = [OUTWARD * GRID_DISTANCES[-1] * scale, np.zeros((1, len(scale)))]
    if not is_piecewise_linear(function):
        distances = np.r_[-GRID_DISTANCES, 0, GRID_DISTANCES][:, None]
        for center, unit in _list_affine_arguments(function, len(scale)):
            grid.append(np.nan_to_num(center + unit * distances))
    return np.vstack(grid)


def _append_points(grid: Array, points: Array) -> Array:
    return np.vstack([grid, np.where(np.isnan(points), grid[0], points)])


def _list_affine_arguments(function: Node, row_count: int) -> list[Array]:
    """Return the distinct pairs of zero and inverse slope among the affine leaves; NaN where constant."""
    arguments: dict[bytes, Array] = {}
    for node in function.iterate_nodes():
        if isinstance(node, Affine) and np.any(node.slope):
            inverse_slope = np.broadcast_to(1 / np.where(node.slope == 0, np.nan, node.slope), row_count)
            argument = np.stack([0.0 - node.offset * inverse_slope, np.abs(inverse_slope)])
            arguments[argument.tobytes()] = argument
    return list(arguments.values())
