"""The errors that the mixed model expects of a candidate, on all rows or on a fold."""

from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from ..mixed_model.posterior import (
    compute_covariance,
    compute_diagonal_posteriors,
    compute_mean_variances,
    compute_population_posterior,
    compute_row_variances,
    compute_task_posteriors,
    scale_stack,
)
from ..mixed_model.variances import MIN_VARIANCE, estimate_task_variances
from ..preprocessing.transform import compute_scores, subtract_origins
from ..tuning.fitter import CandidateFitter
from ..tuning.hyperparameters import Hyperparameters
from ..tuning.targets import compute_information, compute_pearson_residuals
from ..tuning.transforms import MixedModelFactory
from .small_tasks import mask_small_tasks, pool_grams, pool_variances

# The prior variance of all the centre's slopes together. If they are all near zero, their estimated prior
# vanishes, which would claim that they are known.
MIN_CENTRE_VARIANCE = 2.0
# These two were set on simulated tasks.
UNDETECTED_VARIANCE = 0.3  # In a wide table, tasks that differ by this fraction of the noise are best pooled.
BINARY_ROOT_FACTOR = 1.4  # Reweighting underestimates Σ for binary targets.


class ExpectedErrors(NamedTuple):
    """A fit and its errors. The last three fields have a first axis over the outputs.

    Attributes:
        noise: each task's variance in a row of weight 1, or under a link its dispersion.
        variance_factors: each task's factor on zᵀ C z, the variance of its scores.
        coefficients: the standardized coefficients.
        covariances, population: the covariance C of each task's coefficients, and that of their mean.
    """

    noise: Array
    variance_factors: Array
    coefficients: Array
    covariances: Array
    population: Array


def estimate_errors(fitter: CandidateFitter, candidate: Hyperparameters) -> ExpectedErrors:
    """Return those of the candidate's mixed model; in a wide table, those that its strengths imply."""
    if isinstance(fitter.factory, MixedModelFactory):
        return _estimate_full_errors(fitter.factory, candidate)
    return _estimate_diagonal_errors(fitter, candidate)


def _estimate_full_errors(factory: MixedModelFactory, candidate: Hyperparameters) -> ExpectedErrors:
    data = factory.data
    config = candidate.config
    transform = factory.build_transform(config)
    targets = factory.get_target_scaler(config.scale_tasks)
    matrix, origins = factory.get_whitening(config)
    is_small = mask_small_tasks(data)
    scale = pool_variances(data, transform.scale)
    maps = scale[:, None, None] * matrix  # From the mixed model's coefficients to standardized ones.
    if origins is not None:
        maps[:, -1] -= np.vecmat(np.where(is_small[:, None], origins.mean(axis=0), origins), maps)
    mean_map = maps.mean(axis=0)
    centres = transform.compute_standardized_coefficients(transform.zero_weights)
    covariances = []
    populations = []
    for model, estimate, centres_by_task in zip(
        factory.get_models(config), factory.get_estimates(config), centres
    ):
        noise = estimate.noise
        if estimate.residual_squares.any() and estimate.residual_dof.any():
            noise = estimate_task_variances(estimate.residual_squares, estimate.residual_dof)
        noise = pool_variances(data, np.maximum(noise, MIN_VARIANCE))
        raw_grams = model.compute_normal_equations(estimate)[0]
        grams = scale_stack(raw_grams, 1 / noise)
        root = estimate.root * (BINARY_ROOT_FACTOR if factory.loss.binary else 1)
        centre_prior = np.diag(
            np.maximum(estimate.effects.prior_variances[0], MIN_CENTRE_VARIANCE / len(matrix))
        )
        factors = pool_variances(data, estimate.basis_factors)
        centre, priors = compute_population_posterior(grams, root @ root.T, factors, centre_prior)

        levels = data.scaler.intercept * estimate.coefficients[:, -1] + targets.shift + data.offset.mean()
        information = compute_information(targets.family, levels)
        moments = raw_grams.sum(axis=0) / (information @ data.task_weights)
        grams = pool_grams(data, grams, moments, root @ root.T, information / noise)
        # Task features fit the centre like this many separate means, each from fewer tasks.
        mean_count = max(estimate.effects.dof / len(matrix), 1)
        covariances.append(maps @ compute_task_posteriors(grams, priors, mean_count * centre) @ maps.mT)
        populations.append(
            mean_map @ centre @ mean_map.T + compute_covariance(centres_by_task, False) / len(scale)
        )

    variance_factors = np.ones(len(scale))
    if origins is not None and is_small.any():
        # A small task's covariance is defined at the mean origin, which overstates its rows' leverage.
        local, total = (
            compute_mean_variances(covariances[0][is_small], Z.T * data.weight @ Z) + 1e-300
            for Z in (subtract_origins(data, origins - origins.mean(axis=0)), data.Z)
        )
        variance_factors[is_small] = local / total
    coefficients = transform.compute_standardized_coefficients(
        np.asarray(factory.get_initial_weights(config))
    )
    noise = noise * scale**2 * targets.dispersion
    return ExpectedErrors(noise, variance_factors, coefficients, np.array(covariances), np.array(populations))


def _estimate_diagonal_errors(fitter: CandidateFitter, candidate: Hyperparameters) -> ExpectedErrors:
    data = fitter.data
    targets = fitter.factory.get_target_scaler(candidate.config.scale_tasks)
    task_count = len(data.tasks)
    scale = pool_variances(data, targets.scale)
    # The ridge shrinks each task, and so shrinks their common part n times as strongly.
    task_variance = 1 / (candidate.ridge + candidate.pull)
    centre_variance = (1 / candidate.ridge - task_variance) / task_count
    coefficients = fitter.estimate_coefficients(candidate)
    covariances = []
    populations = []
    scores = compute_scores(data.Z, coefficients, data.index) + data.offset
    for y, z, B, basis in zip(
        targets.data.Y, scores, coefficients, fitter.get_transform(candidate.config).basis
    ):
        information = compute_information(targets.family, z) / targets.dispersion
        relevance = (basis**2 + 1) / 2  # It averages 1, and may be small by chance.
        prior = task_variance * relevance + UNDETECTED_VARIANCE / data.mean_squared_norm
        squares = data.sum_rows_by_task(data.Z**2, information)
        squares = pool_grams(
            data, squares, squares.sum(axis=0) / data.weight.sum(), prior, np.ones(task_count)
        )
        variances, centre = compute_diagonal_posteriors(
            squares, data.task_weights, prior, centre_variance * relevance
        )
        noise = np.ones(task_count)
        if not targets.family.categorical:
            residuals = data.sum_by_task(compute_pearson_residuals(targets.family, y, z) ** 2)
            dof = data.sum_by_task(
                1 / (1 + information * compute_row_variances(data.Z, variances, data.index))
            )
            noise = estimate_task_variances(residuals / (targets.scale**2 * targets.dispersion), dof)
        noise = pool_variances(data, np.maximum(noise, MIN_VARIANCE)) * scale**2
        covariances.append(scale_stack(variances, noise))
        populations.append(centre * noise.mean() + compute_covariance(B, True) / task_count)
    noise = noise * targets.dispersion
    return ExpectedErrors(
        noise, np.ones(task_count), coefficients, np.array(covariances), np.array(populations)
    )
