"""The roots of one function per row: sign changes on a grid, refined by safeguarded Newton steps."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._utils.validation import Array

MAX_ROOT_STEPS = 100  # Bisection alone narrows any grid cell to rounding error in fewer steps.
ROOT_TOLERANCE = 4 * np.finfo(float).eps  # Relative to the root's magnitude plus the row's scale.


def find_roots(evaluate: Callable[[Array], Sequence[Array]], grid: Array, scale: Array) -> Array:
    """Return one root for each sign change on `grid`, of shape (roots, rows) and padded with NaN.

    Args:
        evaluate: returns the function's value and slope at points of shape (points, rows).
        grid: the points, of shape (points, rows), in any order.
        scale: for each row, the magnitude of z that sets the rounding error of the function.
    """
    grid = np.sort(grid, axis=0)
    values = np.broadcast_to(evaluate(grid)[0], grid.shape)
    has_root = np.diff(values > 0, axis=0)
    cells = np.argsort(~has_root, axis=0, stable=True)[: has_root.sum(axis=0).max()]
    rows = np.arange(grid.shape[1])
    is_valid = has_root[cells, rows]
    lower = grid[cells, rows]
    upper = grid[cells + 1, rows]
    lower_value = values[cells, rows]
    upper_value = values[cells + 1, rows]
    # The secant from the nearer endpoint is exact for a linear piece.
    run = (upper - lower) / (upper_value - lower_value)
    is_lower_nearer = np.abs(lower_value) < np.abs(upper_value)
    root = np.where(is_lower_nearer, lower - lower_value * run, upper - upper_value * run)
    converged = ~is_valid
    for _ in range(MAX_ROOT_STEPS):
        value, slope, *_ = evaluate(root)
        is_below = (value > 0) == (lower_value > 0)
        lower = np.where(is_below, root, lower)
        upper = np.where(is_below, upper, root)
        newton = np.where(value == 0, root, root - value / slope)
        candidate = np.where((lower <= newton) & (newton <= upper), newton, (lower + upper) / 2)
        is_small_step = ~(np.abs(candidate - root) > ROOT_TOLERANCE * (np.abs(root) + scale))
        root = np.where(converged, root, candidate)
        converged |= is_small_step
        if converged.all():
            break
    return np.where(is_valid, root, np.nan)
