"""From a solver's slopes to the nearest ones that the loss allows, and the Fenchel gap ε that they leave.

Errors that a few units in the last place of the data explain are not counted: no W in floating point lies
exactly on a kink, and none balances large slopes exactly.
"""

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.terms.losses import KinkedLoss, SmoothLoss, scale_kink_slopes, split_slopes

ULPS = 16 * np.finfo(float).eps  # The relative rounding error that is allowed in a sum of products.
MAX_SLOPE = 1e100  # Replaces the infinite slope outside a domain, so that sums stay finite.
MAX_BOUND_SHIFT = 1e-12  # Of the mean |z|: about what a solver leaves at an active bound.
MAX_SCORE_SHIFT = 1e-6  # A slope is matched at a score within this fraction of z.


def project_slopes(problem: Problem, z: Array, rounding: Array, slopes: Array) -> tuple[Array, float]:
    """Return the nearest slopes that the loss allows within `rounding` of z, and their ε."""
    loss = problem.loss
    if isinstance(loss, SmoothLoss) and not loss.is_elementwise:
        # Its Fenchel gap is zero at its gradient, from which only rounding error may separate the slopes.
        row_weights = problem.C * problem.sample_weight
        gradient = row_weights * loss.slope(problem.y, z)
        radius = 2 * rounding * row_weights * loss.curvature(problem.y, z)
        return slopes.clip(gradient - radius, gradient + radius), 0.0
    if loss.smooth_part is not None:
        return _project_curved_slopes(problem, loss.smooth_part, z, rounding, slopes)
    assert isinstance(loss, KinkedLoss)
    at, left, right = loss.stack_kinks(problem.y)
    left = problem.C * problem.sample_weight * left
    right = problem.C * problem.sample_weight * right
    kink_slopes = split_slopes(at, left, right, slopes)
    distances = z - at
    distances -= distances.clip(-rounding, rounding)
    lower, upper = (np.where(distances == 0, side, kink_slopes).sum(axis=0) for side in (left, right))
    slopes, gap = _balance_slopes(problem, kink_slopes.sum(axis=0), lower, upper)
    return slopes, gap + float(
        np.maximum((left - kink_slopes) * distances, (right - kink_slopes) * distances).sum()
    )


def add_bound_tolerance(problem: Problem, z: Array, rounding: Array) -> Array:
    """Return `rounding`, increased to reach each bound of the loss's domain within `MAX_BOUND_SHIFT` of z.

    This is a backward error in the bounds. Where they force a task's weights to zero, `rounding` is zero too.
    """
    if problem.loss.score_bounds is None:
        return rounding
    distances = np.abs(z - problem.loss.score_bounds).min(axis=0)
    return np.maximum(rounding, np.where(distances <= MAX_BOUND_SHIFT * np.abs(z).mean(), 2 * distances, 0))


def compute_kink_resolution(problem: Problem, V: Array, z: Array, rounding: Array) -> float:
    """Return the squared error in W that the rounding of offsets and intercepts can hide at a kink."""
    data = problem.data
    kinked = problem.loss.kinked_part
    if kinked is None or not (problem.intercept or data.offset.any()):
        return 0.0
    at, left, right = kinked.stack_kinks(data.y)
    on_kink = (np.abs(z - at) <= rounding) & (data.weight > 0) & (left < right)
    jumps = data.sum_by_task(problem.C * data.weight * np.where(on_kink, right - left, 0).sum(axis=0))
    lengths = np.sqrt(data.average_by_task(data.compute_squared_norms())) + 1e-150
    resolution = np.finfo(float).eps * data.average_by_task(np.abs(z - data.matvec(V))) / lengths
    # An intercept holds one row on its kink without constraining W.
    is_affected = data.sum_by_task(on_kink.any(axis=0)) > problem.intercept
    return float(np.sum(np.minimum(resolution, jumps * lengths) ** 2, where=is_affected))


def compute_summation_factors(problem: Problem) -> Array:
    """Return for each task, as a column, the factor by which summing its rows increases rounding errors."""
    return 1 + np.sqrt(problem.data.sum_by_task())[:, None] / 4


def _project_curved_slopes(
    problem: Problem, smooth: SmoothLoss, z: Array, rounding: Array, slopes: Array
) -> tuple[Array, float]:
    """A subgradient α at z + δ is allowed too, at ε ≤ dist(α, ∂ℓ(z)) · |δ|. The loss may also have kinks."""
    data = problem.data
    row_weights = problem.C * data.weight
    kinked = problem.loss.kinked_part
    at, left, right = kinked.stack_kinks(data.y) if kinked else np.empty((3, 0, len(z)))
    left, right = scale_kink_slopes(row_weights, left, right).clip(-MAX_SLOPE, MAX_SLOPE)

    def bound_slopes(radius: Array) -> tuple[Array, Array]:
        lower = row_weights * smooth.slope(data.y, z - radius)
        upper = row_weights * smooth.slope(data.y, z + radius)
        lower += np.where(z - radius > at, right, left).sum(axis=0)
        upper += np.where(z + radius < at, left, right).sum(axis=0)
        return lower, upper

    lower, upper = bound_slopes(rounding)
    excess = np.abs(slopes - slopes.clip(lower, upper))
    curvature = row_weights * smooth.curvature(data.y, z)
    max_delta = MAX_SCORE_SHIFT * (np.abs(z) + rounding / ULPS)
    delta = excess / np.where(curvature > 0, curvature, np.inf)
    kink_distance = np.abs(z - at).min(axis=0, where=left < right, initial=np.inf)
    is_kink_nearer = (kink_distance < max_delta) & (curvature * np.minimum(kink_distance, max_delta) < excess)
    delta = np.where(is_kink_nearer, kink_distance, delta)
    if problem.intercept:
        delta += (np.abs(data.sum_by_task(slopes)) / (data.sum_by_task(curvature) + 1e-200))[data.index]
    delta = np.minimum(2 * delta, max_delta)
    outer_lower, outer_upper = bound_slopes(rounding + delta)
    slopes, gap = _balance_slopes(problem, slopes.clip(outer_lower, outer_upper), outer_lower, outer_upper)
    return slopes, gap + float(np.abs(slopes - slopes.clip(lower, upper)) @ delta)


def _balance_slopes(problem: Problem, slopes: Array, lower: Array, upper: Array) -> tuple[Array, float]:
    """A free intercept makes ε infinite unless its task's slopes sum to zero, so move them within bounds."""
    if not problem.intercept:
        return slopes, 0.0
    data = problem.data
    rounding = ULPS * compute_summation_factors(problem)[:, 0] * data.sum_by_task(np.abs(slopes))
    for _ in range(2):  # The second pass removes the rounding error of the first.
        excess = data.sum_by_task(slopes)
        excess[np.abs(excess) <= rounding / 4] = 0  # Distributing it would unbalance rows with tiny slopes.
        slack = np.where(excess[data.index] > 0, slopes - lower, upper - slopes)
        fractions = excess / np.maximum(data.sum_by_task(slack), np.abs(excess) + 1e-300)
        slopes = slopes - slack * fractions[data.index]
    return slopes, 0.0 if (np.abs(data.sum_by_task(slopes)) <= rounding).all() else np.inf
