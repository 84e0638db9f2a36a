"""Free intercepts. Given the weights, each minimizes a convex function of one variable."""

import numpy as np

from .._utils.expressions import cp
from .._utils.solvers import run_solver
from .._utils.validation import Array
from ..errors import SolverError
from .data import Data
from .loss_compiler import CompiledLoss
from .terms.losses import KinkedLoss, Loss, SmoothLoss, scale_kink_slopes

MAX_NEWTON_STEPS = 300  # Enough to double up to any relevant float, and to bisect back to rounding error.
EPSILON = float(np.finfo(float).eps)
MAX_SLOPE = 1e150  # Replaces the infinite slope outside a domain, so that sums stay finite.
TIE_THRESHOLD = 1e-12  # Slopes that cancel to within this fraction of their total count as a zero sum.


def require_bounded(loss: Loss, data: Data) -> None:
    """Raise ValueError for a task in which every row's loss decreases without a minimum in one direction."""
    if not loss.is_elementwise:
        raise ValueError(
            f"intercept=True is not identifiable under {loss!r}, which a common shift of the scores does not "
            "change; use a column of ones in X instead"
        )
    has_weight = data.weight > 0
    direction_sums = data.sum_by_task(loss.get_descent_direction(data.y) * has_weight)
    is_unbounded = (direction_sums != 0) & (np.abs(direction_sums) == data.sum_by_task(has_weight))
    if is_unbounded.any():
        task_index = is_unbounded.argmax()
        target = data.y[has_weight & (data.index == task_index)][0]
        raise ValueError(
            f"the intercept of task {data.tasks.tolist()[task_index]!r} is unbounded: all its targets are "
            f"{target:g}, so the {type(loss).__name__} loss has no minimum; use a column of ones in X instead"
        )
    if isinstance(loss, CompiledLoss):
        _check_asymptotes(loss, data)


def _check_asymptotes(loss: CompiledLoss, data: Data) -> None:
    """Raise ValueError for a task whose summed loss still decreases as its intercept tends to ±∞."""
    for limit, slopes, curvatures in zip(("-inf", "+inf"), *loss.compute_asymptotes()):
        slopes = data.weight * np.where(data.weight > 0, slopes, 0).clip(max=MAX_SLOPE)
        slope = data.sum_by_task(slopes)
        rounding = TIE_THRESHOLD * data.sum_by_task(np.abs(slopes))
        is_curved = data.sum_by_task((data.weight > 0) & (curvatures > 0)) > 0
        is_unbounded = np.where(is_curved, slope <= rounding, slope < -rounding)
        if is_unbounded.any():
            raise ValueError(
                f"the intercept of task {data.tasks.tolist()[is_unbounded.argmax()]!r} is unbounded: "
                f"{loss!r} decreases as it tends to {limit}; use a column of ones in X instead"
            )


def compute_best_intercepts(loss: Loss, data: Data, z: Array) -> Array:
    """Return, for each task, a b that minimizes Σ ω ℓ(y, z + b) over its rows; 0 if it has none."""
    if loss.least_squares:
        return data.average_by_task(data.y - z)
    if isinstance(loss, KinkedLoss):
        return _compute_weighted_quantiles(loss, data, z)
    if loss.smooth_part is not None:
        return _run_safeguarded_newton(loss, data, z)
    intercepts = cp.Variable(len(data.tasks))
    model = cp.Problem(cp.Minimize(data.weight @ loss.cvxpy(data.y, z + intercepts[data.index])))
    if not run_solver(model, "CLARABEL"):
        raise SolverError(
            f"the best intercepts for {loss!r} were not found: CVXPY's status is {model.status}"
        )
    return intercepts.value * (data.sum_by_task(data.weight) > 0)


def _compute_weighted_quantiles(loss: KinkedLoss, data: Data, z: Array) -> Array:
    """Return the kink where a task's summed slope changes sign, or the midpoint of a flat interval."""
    task_count = len(data.tasks)
    at, left, right = loss.stack_kinks(data.y)
    jumps = (right - left) * data.weight
    is_kink = jumps > 0
    if not is_kink.any():
        return np.zeros(task_count)
    tasks = np.broadcast_to(data.index, at.shape)[is_kink]
    locations = (at - z)[is_kink]
    order = np.lexsort((locations, tasks))
    total_jumps = np.bincount(tasks, jumps[is_kink], task_count)
    cumulative_fractions = np.cumsum((jumps[is_kink] / total_jumps[tasks])[order])
    kink_counts = np.bincount(tasks, minlength=task_count)
    ends = np.cumsum(kink_counts)
    starts = ends - kink_counts
    levels = data.sum_by_task(-left.sum(axis=0) * data.weight) / np.where(kink_counts, total_jumps, 1)
    levels += np.r_[0, cumulative_fractions][starts]
    indices = np.searchsorted(cumulative_fractions, [levels - TIE_THRESHOLD, levels + TIE_THRESHOLD])
    return locations[order][indices.clip(starts, ends - 1)].mean(axis=0) * (kink_counts > 0)


def _bracket_by_domain(bounds: Array | None, data: Data, z: Array) -> tuple[Array, Array]:
    """Return each task's interval of intercepts that keep its scores in the domain, or the nearest point."""
    lower = np.full(len(data.tasks), -np.inf)
    upper = np.full(len(data.tasks), np.inf)
    if bounds is not None:
        rows = data.weight > 0
        np.maximum.at(lower, data.index[rows], (bounds[0] - z)[rows])
        np.minimum.at(upper, data.index[rows], (bounds[1] - z)[rows])
        is_empty = lower > upper
        lower[is_empty] = (lower[is_empty] + upper[is_empty]) / 2
        upper[is_empty] = lower[is_empty]
    return lower, upper


def _bracket_by_kinks(
    smooth: SmoothLoss, kinked: KinkedLoss, data: Data, z: Array, lower: Array, upper: Array
) -> tuple[Array, Array, Array]:
    """Narrow each interval, by binary search, to one kink or to a segment between adjacent kinks.

    Returns:
        The new `lower` and `upper`, and the summed slope of the kinks between them.
    """
    at, left, right = kinked.stack_kinks(data.y)
    left, right = scale_kink_slopes(data.weight, left, right).clip(-MAX_SLOPE, MAX_SLOPE)
    locations = at - z

    def sum_kink_slopes(intercepts: Array) -> Array:
        return data.sum_by_task(np.where(locations <= intercepts[data.index], right, left).sum(axis=0))

    def sum_smooth_slopes(intercepts: Array) -> Array:
        return data.sum_by_task(data.weight * smooth.slope(data.y, z + intercepts[data.index]))

    tasks = np.broadcast_to(data.index, at.shape)
    is_inside = (left < right) & (lower[tasks] < locations) & (locations < upper[tasks])
    tasks = tasks[is_inside]
    candidates = locations[is_inside]
    candidates = np.r_[candidates[np.lexsort((candidates, tasks))], 0]
    counts = np.bincount(tasks, minlength=len(data.tasks))
    ends = np.cumsum(counts)
    starts = ends - counts
    while (starts < ends).any():
        middle = (starts + ends) // 2
        trial = candidates[middle]
        is_decreasing = sum_smooth_slopes(trial) + sum_kink_slopes(trial) < 0
        moves_lower = (starts < ends) & is_decreasing
        moves_upper = (starts < ends) & ~is_decreasing
        lower = np.where(moves_lower, trial, lower)
        upper = np.where(moves_upper, trial, upper)
        starts = np.where(moves_lower, middle + 1, starts)
        ends = np.where(moves_upper, middle, ends)
    kink_slope = sum_kink_slopes(lower)
    is_at_upper = (upper < np.inf) & (sum_smooth_slopes(np.nan_to_num(upper, posinf=0)) + kink_slope <= 0)
    is_at_lower = (lower > -np.inf) & (sum_smooth_slopes(np.nan_to_num(lower, neginf=0)) + kink_slope >= 0)
    lower = np.where(is_at_upper, upper, lower)
    return lower, np.where(is_at_lower, lower, upper), kink_slope


def _run_safeguarded_newton(loss: Loss, data: Data, z: Array) -> Array:
    """Find each root of the summed slope; bisect or double where Newton's method converges too slowly."""
    smooth = loss.smooth_part
    assert smooth is not None
    lower, upper = _bracket_by_domain(loss.score_bounds, data, z)
    kink_slope = np.zeros(len(data.tasks))
    if loss.kinked_part is not None:
        lower, upper, kink_slope = _bracket_by_kinks(smooth, loss.kinked_part, data, z, lower, upper)
    step = np.full(len(data.tasks), np.inf)
    intercepts = data.average_by_task(-z if loss.binary or loss.has_link else data.y - z)
    margin = np.minimum((upper - lower) / 2, 1e-3 * (np.abs(intercepts.clip(lower, upper)) + 1))
    intercepts = intercepts.clip(lower + margin, upper - margin)
    score_scale = data.average_by_task(np.abs(z))
    for _ in range(MAX_NEWTON_STEPS):
        scores = z + intercepts[data.index]
        slope = data.sum_by_task(data.weight * smooth.slope(data.y, scores)) + kink_slope
        curvature = data.sum_by_task(data.weight * smooth.curvature(data.y, scores))
        lower = np.where(slope < 0, intercepts, lower)
        upper = np.where(slope > 0, intercepts, upper)
        magnitude = np.abs(intercepts) + score_scale
        with np.errstate(all="ignore"):
            safe_step = np.where(np.isfinite(upper - lower), (upper - lower) / 2, magnitude + 1)
            newton_step = np.abs(slope) / curvature
        converged = (slope == 0) | (np.minimum(newton_step, safe_step) <= EPSILON * magnitude)
        if converged.all():
            break
        step = np.where(newton_step < np.minimum(2 * safe_step, step / 2), newton_step, safe_step)
        step[converged] = 0
        intercepts = intercepts - np.sign(slope) * step
    return intercepts
