"""Calibrate the mixed model's expected errors to those of the blend on held-out rows."""

from copy import replace

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms.losses import Expectile, KinkedLoss, Loss
from ..mixed_model.posterior import (
    compute_covariance,
    compute_mean_variances,
    compute_row_variances,
    scale_stack,
)
from ..preprocessing.rows import EncodedRows
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import compute_scores
from ..tuning.evaluator import CandidateEvaluator
from ..tuning.hyperparameters import Hyperparameters
from ..tuning.stacking import Blend, compute_blend_scores
from ..tuning.targets import get_family
from .errors import ExpectedErrors, estimate_errors
from .imputation import (
    compute_imputation_variances,
    compute_shared_variances,
    estimate_feature_covariance,
    estimate_shared_variances,
)
from .model import Uncertainty
from .residuals import Residuals

MIXED_MODEL_METRICS = ("diagonal", "shrunk", "full")
TASK_FEATURE_OPTIMISM = 1.4  # Task features predict the tasks that they were fitted on this much better.


def calibrate_uncertainty(
    evaluator: CandidateEvaluator,
    blend: Blend,
    rows: EncodedRows,
    B: Array,
    described: Array | None,
    identified: Array,
    weight_unit: float,
) -> tuple[Uncertainty, float]:
    """Return the blend's uncertainty, and the quantile shift of the intercept of a task without rows.

    Args:
        rows: the user's training rows.
        B: the blend's standardized coefficients.
        described: those that the task features predict for the same tasks, if there are any.
        weight_unit: the sample weight that is 1 in the training data.
    """
    data = evaluator.fitter.data
    loss = evaluator.fitter.terms["loss"]
    reference = _select_reference(evaluator, blend)
    errors = estimate_errors(evaluator.fitter, reference)
    moments = data.row_fractions @ data.Z**2 if data.is_wide else data.Z.T * data.row_fractions @ data.Z
    is_imputed = rows.is_imputed[data.source_rows]
    feature_covariance = estimate_feature_covariance(data, moments, is_imputed)
    imputation = compute_imputation_variances(
        is_imputed, feature_covariance, B[0], errors.covariances[0], data.index
    )
    shared = evaluator.fitter.factory.shared
    shared_variances = None
    if shared:
        shared_variances = estimate_shared_variances(data, rows, shared)
        imputation += compute_shared_variances(rows, shared_variances)[data.source_rows]
    offset = rows.offset[data.source_rows]
    residuals = _collect_residuals(
        evaluator, blend, reference, B, errors.coefficients, moments, offset, imputation
    )

    graph_fraction = sum(weight for member, weight in blend.items() if member.sharpness)
    margin_scale = 1.0
    if loss.binary and not loss.has_link:
        residuals, margin_scale = residuals.convert_to_log_odds()
        graph_fraction = 1.0
    if data.is_wide:  # There is no mixed model for the blend to deviate from.
        residuals = replace(residuals, mixed_scores=residuals.z)
    residuals, typical_weight = residuals.apply_precision_weights()
    complete_row_factor = residuals.estimate_complete_row_factor()
    residuals = residuals.scale_variances(complete_row_factor)
    noise_factor, covariance_factor = residuals.estimate_variance_factors(graph_fraction)
    noise = noise_factor * complete_row_factor * errors.noise / (typical_weight or 1)
    # A graph cannot improve a task with few rows as much as a typical one.
    exponents = (
        np.minimum(data.row_counts / max(np.median(data.row_counts), 1), 1) if covariance_factor < 1 else 1
    )
    factors = covariance_factor**exponents * margin_scale**2
    covariances = np.array([scale_stack(stack, factors) for stack in errors.covariances])

    def estimate_between_covariance(deviations: Array) -> Array:
        observed = np.array([compute_covariance(output, data.is_wide) for output in deviations])
        return (1 + 1 / len(noise)) * observed + covariances.mean(axis=1)

    between = estimate_between_covariance(B)
    unexplained = (
        between if described is None else TASK_FEATURE_OPTIMISM * estimate_between_covariance(B - described)
    )
    q = _get_quantile_level(loss) if data.scaler.intercept else None
    residuals, shift = residuals.scale_variances(noise_factor, covariance_factor).shift_to_quantile(q)
    trends = residuals.fit_noise_trends()
    unknown, unknown_shift = _treat_tasks_as_unknown(
        residuals, data, between[0], noise.mean()
    ).shift_to_quantile(q)
    is_asymmetric = bool(q) or isinstance(loss, Expectile)
    centres, half_widths = zip(
        *(
            item.apply_noise_trends(trends).compute_bounds(is_asymmetric, data.weight.sum())
            for item in (residuals, unknown)
        )
    )
    uncertainty = Uncertainty(
        covariances=np.concatenate([covariances, unexplained[:, None], between[:, None]], axis=1),
        variance_factors=np.r_[errors.variance_factors, 1, 1],
        noise=np.r_[noise, noise.mean(), noise.mean()],
        rows=np.r_[data.row_counts, 0, 0],
        identified=np.pad(identified, ((0, 2), (0, 0))),
        population=errors.population * margin_scale**2,
        moments=moments,
        feature_covariance=feature_covariance,
        half_widths=np.array(half_widths),
        centres=np.array(centres),
        trends=trends,
        weight_unit=weight_unit,
        typical_weight=typical_weight * weight_unit,
        counts=bool(loss.has_link and np.all(data.Y % 1 == 0)),
        new_task_factor=max(covariance_factor, 1) * margin_scale**2,
        quantile_shift=1.0,
        shared_variances=shared_variances,
    )
    if shift:
        # Express the shift in the calibrated deviations, less what the exact loss already moves the scores.
        shifts = shift * _compute_deviations(errors, moments)[data.index] - _compute_smoothing_bias(
            evaluator, blend, B
        )
        deviations = uncertainty.quantile_shifts[data.index]
        shift = float(np.average(shifts / deviations, weights=data.weight))
    return replace(uncertainty, quantile_shift=shift), unknown_shift


def _select_reference(evaluator: CandidateEvaluator, blend: Blend) -> Hyperparameters:
    """Return the heaviest member that has a mixed model, or else the best such candidate."""
    ranked = [*blend, *sorted(evaluator.results, key=lambda candidate: evaluator.results[candidate].loss)]
    return next(
        item for item in ranked if evaluator.fitter.data.is_wide or item.config.metric in MIXED_MODEL_METRICS
    )


def _compute_deviations(errors: ExpectedErrors, moments: Array) -> Array:
    """Return the standard deviation of each task's residuals."""
    return np.sqrt(
        errors.noise + errors.variance_factors * compute_mean_variances(errors.covariances[0], moments)
    )


def _collect_residuals(
    evaluator: CandidateEvaluator,
    blend: Blend,
    reference: Hyperparameters,
    B: Array,
    mixed: Array,
    moments: Array,
    offset: Array,
    imputation: Array,
) -> Residuals:
    """Gather the held-out rows. B and `mixed` are the coefficients of the blend and the mixed model."""
    data = evaluator.fitter.data
    names = (
        "noise",
        "deviation",
        "variance",
        "final_scores",
        "mixed_scores",
        "population_scores",
        "task_effects",
    )
    blocks = [np.empty((len(names), len(B), 0))]
    for fold, rows in zip(evaluator.folds, evaluator.test_rows):
        errors = estimate_errors(fold, reference)
        Z = data.Z[rows]
        index = data.index[rows]
        effects = errors.coefficients - errors.coefficients.mean(axis=1, keepdims=True)
        # The population's coefficients, moved as the mixed model's move without the fold and the task.
        population = (B + errors.coefficients - mixed).mean(axis=1, keepdims=True)
        population = population - effects / max(len(data.tasks) - 1, 1)
        variances = [compute_row_variances(Z, stack, index) for stack in errors.covariances]
        columns = np.broadcast_arrays(
            errors.noise[index],
            _compute_deviations(errors, moments)[index],
            errors.variance_factors[index] * variances,
            compute_scores(Z, B, index) + data.offset[..., rows],
            compute_scores(Z, errors.coefficients, index) + fold.data.offset[..., rows],
            compute_scores(Z, population, index) + fold.data.offset[..., rows],
            compute_scores(Z, effects, index),
        )
        blocks.append(np.array(columns))
    rows = np.tile(evaluator.rows, len(B))
    return Residuals(
        family=get_family(evaluator.fitter.terms["loss"]),
        sample_size=evaluator.observation_count,
        y=evaluator.y,
        z=compute_blend_scores(evaluator, blend) if evaluator.folds else np.empty(0),
        counts=evaluator.counts,
        rows=rows,
        weight=data.weight[rows],
        offset=offset[rows],
        imputation_variance=imputation[rows],
        **dict(zip(names, np.concatenate(blocks, axis=2).reshape(len(names), -1))),
    )


def _compute_smoothing_bias(evaluator: CandidateEvaluator, blend: Blend, B: Array) -> Array:
    """Return each row's score minus that under the smoothed loss of the folds."""
    data = evaluator.fitter.data
    fitter = evaluator.fitter.create_fold(data.weight)
    smoothed = sum(weight * fitter.estimate_coefficients(member) for member, weight in blend.items())
    return compute_scores(data.Z, B - smoothed, data.index)[0]


def _treat_tasks_as_unknown(
    residuals: Residuals, data: TrainingData, between: Array, noise: float
) -> Residuals:
    """Return the residuals of predicting each row by the other tasks, with equal weight per task."""
    task_count = len(data.tasks)
    if task_count < 2 or not residuals.measures_noise:
        return replace(residuals, sample_size=0.0)
    index = data.index[residuals.rows]
    variance = compute_row_variances(data.Z[residuals.rows], between[None], np.zeros_like(index))
    variance = np.maximum(variance - residuals.task_effects**2 / (task_count - 1), variance / task_count)
    unknown = replace(
        residuals,
        z=residuals.population_scores,
        counts=residuals.counts / np.bincount(index, residuals.counts)[index],
        noise=np.full(len(index), noise),
        variance=variance * (task_count - 1) / max(task_count - 2, 1),
        deviation=np.ones(len(index)),
    )
    # The rows of a task are correlated through its effect, which lowers the effective sample size.
    correlation = 1 - np.average(unknown.noise / unknown.total_variance, weights=unknown.counts)
    return replace(unknown, sample_size=1 / (correlation**2 / task_count + 1 / residuals.sample_size))


def _get_quantile_level(loss: Loss) -> float | None:
    """Return the quantile that a piecewise-linear loss estimates, or None for the median and other losses."""
    if loss.binary or not isinstance(loss, KinkedLoss):
        return None
    _, left, right = loss.stack_kinks(np.ones(1)).sum(axis=(1, 2))
    return None if left == -right else float(left / (left - right))
