"""The two rules by which an estimator's coefficients differ from the average of its members.

Coefficients are (outputs, tasks, features + 1) arrays in the user's units, with the intercept last.
"""

import numpy as np
import scipy

from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from ..modeling.outputs import OutputFeatures
from ..modeling.terms.constraints import WeightBounds
from ..modeling.terms.losses import MAX_SCORE, LogLinkLoss, Loss, SmoothLoss
from ..optimization.starts import solve_approximately
from .preprocessing.training_data import TrainingData
from .preprocessing.transform import Terms, compute_scores

SHIFT_PRIOR_VARIANCE = 1e8  # Negligible shrinkage, but it keeps the shift of a class without weight finite.


def mask_pooled_tasks(data: TrainingData, terms: Terms) -> Array:
    """Return a mask of the tasks with one observation, whose own slopes would disclose its features.

    It is empty under a constraint on W that may name tasks, since other tasks' slopes could violate that.
    """
    is_feasible = all(term.on == "L" or isinstance(term, WeightBounds) for term in terms["constraints"])
    return (data.observation_counts == 1) & is_feasible


def average_tasks(coefficients: Array) -> Array:
    """Return the (outputs, 1, features + 1) mean over tasks."""
    return clip_to_range(coefficients.mean(axis=1, keepdims=True), coefficients)


def average_neighbours(coefficients: Array, is_pooled: Array, prior: Graph) -> Array:
    """Return each task's mean over its neighbours in `prior` that are not pooled, or else over all tasks."""
    if is_pooled.all():
        return np.broadcast_to(average_tasks(coefficients), coefficients.shape)
    mean = average_tasks(coefficients[:, ~is_pooled])
    indicator = 1.0 * ~is_pooled[:, None]
    degrees = np.maximum(prior.multiply_adjacency(indicator), 1e-300)
    deviations = [prior.multiply_adjacency(indicator * output) for output in coefficients - mean]
    return clip_to_range(mean + np.array(deviations) / degrees, coefficients)


def estimate_intraclass_correlations(data: TrainingData) -> Array:
    """Return the fraction of each standardized column's variance that lies between tasks."""
    squares = data.row_fractions @ data.Z**2
    total = squares - (data.row_fractions @ data.Z) ** 2
    within = squares - np.average(data.average_rows_by_task(data.Z) ** 2, axis=0, weights=data.task_weights)
    dof_fraction = 1 - np.count_nonzero(data.observation_counts) / data.observation_counts.sum()
    if not dof_fraction:
        return np.ones(len(total))
    return np.clip(1 - within / dof_fraction / np.maximum(total, 1e-12), 0, 1)


def replace_slopes(
    coefficients: Array,
    source: Array,
    mask: Array,
    data: TrainingData,
    correlations: Array,
    centre: Array | float = 0.0,
) -> Array:
    """Give the tasks in `mask` the slopes of `source`, and keep their score at their expected future row.

    That is the task's mean row, shrunk to the standardized row `centre` by the intraclass `correlations`.
    """
    if not mask.any():
        return coefficients
    result = coefficients.copy()
    result[:, mask, :-1] = source[:, mask, :-1]
    if data.scaler.intercept:
        expected_rows = centre + correlations * (data.average_rows_by_task(data.Z)[mask] - centre)
        expected_rows[:, -1] = 1
        changes = data.scaler.standardize_coefficients((coefficients - result)[:, mask])
        result[:, mask, -1] += np.vecdot(changes, expected_rows)
    return result


def compute_balancing_shifts(coefficients: Array, data: TrainingData, loss: Loss) -> Array:
    """Return the (outputs, 1) intercept shifts at which the fitted totals equal the training totals.

    A loss with derivatives balances its slopes instead, which is the same under a canonical link, and leaves
    unshrunk intercepts unchanged. The shifts are zero without a link or an intercept, and where no finite
    shift gives the total.
    """
    shifts = np.zeros((len(coefficients), 1))
    if not (loss.has_link and data.scaler.intercept):
        return shifts

    def compute_excess(shift: float, y: Array, z: Array) -> float:
        if isinstance(loss, SmoothLoss):
            return float(slope_weights @ loss.slope(y, z + shift))
        return float(data.weight @ (loss.inverse_link(z + shift) - (y.clip(0) if loss.binary else y)))

    scores = (
        compute_scores(data.Z, data.scaler.standardize_coefficients(coefficients), data.index) + data.offset
    )
    slope_weights = data.weight
    if isinstance(loss, LogLinkLoss):  # Convert each task's slopes to the units of its targets.
        levels = data.average_by_task(scores[0])
        slope_weights = (
            data.weight
            * (loss.inverse_link(levels) / (loss.compute_information(levels) + 1e-300))[data.index]
        )
    if not loss.is_elementwise:
        ones = OutputFeatures(np.ones((len(data.index), 1)), np.ones_like(shifts))
        weight = SHIFT_PRIOR_VARIANCE * data.row_fractions
        problem = Problem(
            ones, data.Y.ravel(), 0 * data.index, loss, sample_weight=weight, offset=scores.ravel()
        )
        return solve_approximately(problem, tol=1e-8).T
    for output, (y, z) in enumerate(zip(data.Y, scores)):
        if np.ptp(y[data.weight > 0]) and compute_excess(-MAX_SCORE, y, z) < 0 < compute_excess(
            MAX_SCORE, y, z
        ):
            shifts[output] = scipy.optimize.brentq(compute_excess, -MAX_SCORE, MAX_SCORE, (y, z))
    return shifts


def shift_intercepts(coefficients: Array, shifts: Array | float) -> Array:
    result = coefficients.copy()
    result[..., -1] += shifts
    return result


def clip_to_range(means: Array, coefficients: Array) -> Array:
    """Remove the rounding error by which a mean could violate a bound that all tasks satisfy."""
    return means.clip(coefficients.min(axis=1, keepdims=True), coefficients.max(axis=1, keepdims=True))
