"""The errors that a tuned model stores, for intervals, standard errors and similar tasks."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._utils.validation import Array, Matrix
from ...modeling.terms.losses import SmoothLoss
from ..mixed_model.posterior import (
    compute_diagonal_posteriors,
    compute_mean_variances,
    compute_row_variances,
    scale_stack,
)
from ..preprocessing.rows import EncodedRows
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import compute_scores
from ..tuning.smoothing import DIFFERENCE_STEP
from ..tuning.targets import compute_information, compute_pearson_residuals
from .conformal import interpolate_half_width
from .imputation import compute_imputation_variances, compute_shared_variances
from .residuals import compute_noise_factors
from .small_tasks import pool_grams, pool_variances

DESCRIBED = -2  # The entry of the tasks that are known only by their task features.
UNKNOWN = -1  # The entry of unknown tasks.
MAX_NOISE_PRIOR_DOF = 5.0  # The weight, in rows, of the fitted tasks' noise in that of an attached task.


@dataclass(frozen=True, eq=False, repr=False)
class Uncertainty:
    """Covariances are those of standardized coefficients, with a first axis over the outputs.

    Per-task arrays have an entry for each task with rows, in order, and then `DESCRIBED` and `UNKNOWN`.
    Small tasks have pooled values; see `small_tasks`.

    Attributes:
        covariances: the covariance C of each task's coefficients; only its diagonal in a wide table.
        variance_factors: each task's factor on zᵀ C z, the variance of its scores.
        noise: each task's variance in a typical row, or under a link its dispersion.
        rows: each task's number of rows.
        identified: for each task and term, whether the task's rows determine it.
        population: the covariance of the mean coefficients.
        moments: the mean z zᵀ over the standardized rows.
        feature_covariance: the covariance of z over observed cells.
        half_widths: for tasks with and without rows, quantiles of |standardized residual − centre|.
        centres: the same two centres, which are 0 except under a quantile loss.
        trends: the argument of `compute_noise_factors`.
        weight_unit: the sample weight of one observation.
        typical_weight: that of a typical row, if a row's variance falls with its weight; otherwise 0.
        counts: whether the targets are integers under a link.
        new_task_factor: the factor on the covariance of an attached task.
        quantile_shift: under a quantile loss, the shift of each intercept in standard deviations.
        shared_variances: the result of `estimate_shared_variances`, if there are shared columns.
    """

    covariances: Array
    variance_factors: Array
    noise: Array
    rows: Array
    identified: Array
    population: Array
    moments: Array
    feature_covariance: Array
    half_widths: Array
    centres: Array
    trends: Array
    weight_unit: float
    typical_weight: float
    counts: bool
    new_task_factor: float
    quantile_shift: float
    shared_variances: Array | None = None

    @property
    def quantile_shifts(self) -> Array:
        """The shift of each task's intercept."""
        variances = self.variance_factors * compute_mean_variances(self.covariances[0], self.moments)
        return self.quantile_shift * np.sqrt(self.noise + variances)

    def compute_intervals(
        self,
        family: SmoothLoss,
        rows: EncodedRows,
        Z: Matrix,
        z: Array,
        B: Array,
        entries: Array,
        level: float,
        weight: Array | None,
    ) -> Array:
        """Return (rows, 2) bounds.

        Args:
            Z, z: the standardized features and the scores of `rows`.
            B, entries: the standardized coefficients of each task in `rows`, and its entry.
            weight: each row's sample weight, or None for a typical one.
        """
        index = entries[rows.task_index]
        fitted_scores = z - rows.offset if family.least_squares else z
        noise = self.noise[index] * compute_noise_factors(self.trends, fitted_scores, rows.offset)
        if weight is not None and self.typical_weight:
            noise = noise * self.typical_weight / weight
        variances = self.variance_factors[index] * compute_row_variances(Z, self.covariances[0], index)
        variances += compute_imputation_variances(
            rows.is_imputed, self.feature_covariance, B, self.covariances[0, entries], rows.task_index
        )
        if self.shared_variances is not None:
            variances += compute_shared_variances(rows, self.shared_variances)
        information = compute_information(family, z)
        deviations = np.sqrt(noise + information * variances)
        if not family.least_squares:  # A target's standard deviation is dμ/dz over √information.
            increase = family.inverse_link(z + DIFFERENCE_STEP) - family.inverse_link(z - DIFFERENCE_STEP)
            deviations *= increase / (2 * DIFFERENCE_STEP * np.sqrt(information))
        table_index = (index < 0).astype(int)
        half_widths = np.array([interpolate_half_width(table, level) for table in self.half_widths])
        limits = self.centres[:, None] + np.outer(half_widths, [-1, 1])
        mean = family.inverse_link(z)
        bounds = mean[:, None] + limits[table_index] * deviations[:, None]
        low, high = bounds.clip(*family.inverse_link(np.array([-np.inf, np.inf]))).T
        if self.counts:  # The same integers lie inside, or else the nearest one.
            return np.c_[np.minimum(np.ceil(low), mean.round()), np.maximum(np.floor(high), mean.round())]
        return np.c_[low, high]

    def append_tasks(
        self,
        family: SmoothLoss,
        data: TrainingData,
        offset: Array,
        B: Array,
        centre: Array,
        identified: Array,
    ) -> Self:
        """Append entries for the tasks of `data`, whose rows have the user's `offset`.

        B and `centre` are their standardized coefficients and those of the population.
        """
        log_noise = np.log(self.noise[:DESCRIBED])
        prior_dof = 2 / max(log_noise.var(), 2 / MAX_NOISE_PRIOR_DOF)
        typical_noise = np.exp(log_noise.mean())
        noise = np.full(len(data.tasks), typical_noise)
        scores = compute_scores(data.Z, B, data.index) + data.offset
        covariances = []
        for y, z, deviations, prior in zip(data.Y, scores, B - centre, self.covariances[:, UNKNOWN]):
            noise_factors = compute_noise_factors(self.trends, z, offset)
            information = compute_information(family, z) / noise_factors
            weight = data.weight * information
            grams = (
                data.sum_rows_by_task(data.Z**2, information) if data.is_wide else data.compute_grams(weight)
            )
            if not family.categorical:
                posteriors = _compute_posteriors(data, grams / typical_noise, prior, deviations)
                leverage = information / typical_noise * compute_row_variances(data.Z, posteriors, data.index)
                dof = data.sum_by_task(1 / (1 + leverage) if data.is_wide else np.maximum(1 - leverage, 0))
                squares = data.sum_by_task(compute_pearson_residuals(family, y, z) ** 2 / noise_factors)
                noise = pool_variances(
                    data, (squares + prior_dof * typical_noise) / (dof + prior_dof), typical_noise
                )
            grams = pool_grams(data, grams, self.moments, prior, data.average_by_task(information))
            covariances.append(_compute_posteriors(data, scale_stack(grams, 1 / noise), prior, deviations))
        return replace(
            self,
            covariances=np.concatenate(
                [self.covariances, self.new_task_factor * np.array(covariances)], axis=1
            ),
            variance_factors=np.r_[self.variance_factors, np.ones(len(noise))],
            noise=np.r_[self.noise, noise],
            rows=np.r_[self.rows, data.row_counts],
            identified=np.r_[self.identified, identified],
        )

    def reorder_tasks(self, order: Array) -> Self:
        names = ("variance_factors", "noise", "rows", "identified")
        reordered = {name: getattr(self, name)[order] for name in names}
        return replace(self, covariances=self.covariances[:, order], **reordered)


def _compute_posteriors(data: TrainingData, grams: Array, prior: Array, deviations: Array) -> Array:
    """Return each new task's covariance. Its deviation from the population widens its prior."""
    if data.is_wide:
        return compute_diagonal_posteriors(grams, data.task_weights, prior + deviations**2, 0 * prior)[0]
    priors = prior + deviations[:, :, None] * deviations[:, None]
    return np.linalg.solve(np.eye(len(prior)) + priors @ grams, priors)
