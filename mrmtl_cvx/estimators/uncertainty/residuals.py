"""Held-out residuals, and the corrections that they imply for the expected variances."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from ..._utils.validation import Array
from ...modeling.terms.losses import SmoothLoss
from ..tuning.targets import compute_information, compute_pearson_residuals
from .conformal import compute_quantiles, compute_upper_bounds, tabulate_half_widths

WINSOR_FACTOR = 2.5  # Values are clipped at this multiple of the 90% quantile of their magnitudes.
PRIOR_SAMPLE_SIZE = 5.0  # The weight, in observations, of the mixed model's uncorrected variances.
UNMEASURED_FRACTION = 0.03  # Of those variances: in directions where a graph keeps the tasks from moving.
TREND_THRESHOLD = 4.0  # The squared t statistic that a trend in the noise must exceed.
MAX_TREND = 6.0  # The change in log noise over the range of a covariate.
MARGIN_SCALE_RANGE = (0.2, 2.0)  # Of a margin relative to log odds.
MAX_SQUARED_RESIDUAL = 25.0  # Limits the influence of an outlier on a normal likelihood.


@dataclass(frozen=True)
class Residuals:
    """Held-out rows, with all outputs concatenated. Only `final_scores` has been fitted on a row's target.

    Attributes:
        sample_size: the effective number of independent observations.
        z: the blend's scores.
        counts: each row's weight in observations.
        rows, weight, offset: its index and weight in the training data, and the user's offset.
        noise, variance: the expected variances of its target and of z.
        imputation_variance: the variance that its imputed features add to z.
        deviation: the standard deviation of its task's residuals.
        final_scores, mixed_scores: those of the final fit and of the mixed model.
        population_scores: those of the mean of the other tasks.
        task_effects: the part of `mixed_scores` by which the row's task differs from the mean.
    """

    family: SmoothLoss
    sample_size: float
    y: Array
    z: Array
    counts: Array
    rows: Array
    weight: Array
    offset: Array
    noise: Array
    variance: Array
    imputation_variance: Array
    deviation: Array
    final_scores: Array
    mixed_scores: Array
    population_scores: Array
    task_effects: Array

    @cached_property
    def information(self) -> Array:
        return compute_information(self.family, self.z)

    @cached_property
    def total_variance(self) -> Array:
        """That of the Pearson residuals."""
        return self.noise + self.information * (self.variance + self.imputation_variance)

    @cached_property
    def standardized(self) -> Array:
        return compute_pearson_residuals(self.family, self.y, self.z) / np.sqrt(self.total_variance)

    @property
    def measures_noise(self) -> bool:
        return bool(self.sample_size) and not self.family.categorical

    def scale_variances(self, noise: Array | float, variance: float = 1.0) -> Self:
        return replace(self, noise=noise * self.noise, variance=variance * self.variance)

    def convert_to_log_odds(self) -> tuple[Self, float]:
        """Divide a margin's scores by the factor that makes them log odds (Platt 1999), and return it."""
        if not self.sample_size:
            return self, 1.0
        factor = scipy.optimize.minimize_scalar(
            lambda factor: self.counts @ self.family.value(self.y, self.z / factor), bounds=MARGIN_SCALE_RANGE
        ).x
        return replace(self, z=self.z / factor, final_scores=self.final_scores / factor), float(factor)

    def apply_precision_weights(self) -> tuple[Self, float]:
        """Divide each row's noise by its weight, if the residuals are at least as likely that way.

        Returns:
            The residuals, and the weight of a row of average noise, or 0 if noise does not depend on weight.
        """
        if not self.measures_noise:
            return self, 0.0
        if not np.ptp(self.weight):
            typical_weight = max(float(self.weight[0]), 1.0)
            return self.scale_variances(1 / typical_weight), typical_weight
        unweighted = self.counts / self.weight
        weighted = replace(
            self, noise=self.noise / self.weight, counts=unweighted * self.sample_size / unweighted.sum()
        )

        def compute_deviance(residuals: Residuals) -> float:
            variance = np.average(_winsorize(residuals.standardized, unweighted) ** 2, weights=unweighted)
            return float(
                np.log(variance + 1e-300) + np.average(np.log(residuals.total_variance), weights=unweighted)
            )

        if compute_deviance(weighted) > compute_deviance(self):
            return self, 0.0
        return weighted, float(1 / np.average(1 / self.weight, weights=unweighted))

    def estimate_complete_row_factor(self) -> float:
        """Return the fraction of the fitted noise that imputation does not explain, by maximum likelihood."""
        if not (self.measures_noise and self.imputation_variance.any()):
            return 1.0

        def compute_deviance(log_factor: float) -> float:
            scaled = self.scale_variances(np.exp(log_factor))
            squares = np.minimum(scaled.standardized**2, MAX_SQUARED_RESIDUAL)
            return float(self.counts @ (np.log(scaled.total_variance) + squares))

        return float(np.exp(min(np.linspace(-8, 0, 81), key=compute_deviance)))

    def estimate_variance_factors(self, graph_fraction: float) -> tuple[float, float]:
        """Return factors on the noise and on the covariances, for a blend with that weight on learned graphs.

        The size of a residual r cannot separate the two. But once it is trained on the row, a tuned fit moves
        by the part of r that is its own error. So r times that move estimates the fit's squared error, as in
        Efron's (2004) covariance penalty, which serves for a learned graph. Any other fit has at least the
        mixed model's error, plus its distance from that model.
        """
        if not self.sample_size:
            return 1.0, 1.0
        counts = self.counts
        unit = np.sqrt(self.information / self.total_variance)
        series = [self.standardized, unit * (self.final_scores - self.z), unit * (self.mixed_scores - self.z)]
        if self.family.least_squares:  # The residuals of a quantile are not centred.
            series = [values - compute_quantiles(values, counts, 0.5) for values in series]
        if not self.family.categorical:
            series = [_winsorize(values, counts) for values in series]
        residuals, moves, distances = series
        total = counts @ residuals**2
        fractions = unit**2 * self.variance
        fit_error = np.clip(counts @ (residuals * moves), 0, total)
        prior = PRIOR_SAMPLE_SIZE * (1 if self.family.categorical else max(total / self.sample_size, 1e-12))
        measured = (fit_error + prior) / (counts @ fractions + PRIOR_SAMPLE_SIZE)
        modelled = 1 + counts @ np.minimum(distances**2, fractions) / (counts @ fractions + 1e-300)
        noise = (total - fit_error + prior) / (counts @ (1 - fractions) + PRIOR_SAMPLE_SIZE)
        covariance = graph_fraction * (measured + UNMEASURED_FRACTION) + (1 - graph_fraction) * max(
            modelled, measured
        )
        return 1.0 if self.family.categorical else float(noise), float(covariance)

    def shift_to_quantile(self, q: float | None) -> tuple[Self, float]:
        """Shift the scores so that a fraction q of new targets is below them. Return it, in deviations."""
        if q is None or not self.sample_size:
            return self, 0.0
        shift = float(
            compute_upper_bounds((self.y - self.z) / self.deviation, self.counts, self.sample_size, q)
        )
        return replace(self, z=self.z + shift * self.deviation), shift

    def fit_noise_trends(self) -> Array:
        """Return the `trends` of `compute_noise_factors`. The second is fitted on what the first leaves."""
        trends = np.zeros((2, 4))
        if self.measures_noise:
            trends[0] = self._fit_trend(self.z)
            trends[1] = self.apply_noise_trends(trends)._fit_trend(self.offset)
        return trends

    def apply_noise_trends(self, trends: Array) -> Self:
        return self.scale_variances(compute_noise_factors(trends, self.z, self.offset))

    def _fit_trend(self, covariate: Array) -> Array:
        """Regress the residuals' magnitudes on `covariate`, and shrink the slope by its t statistic."""
        counts = self.counts
        low, high = compute_quantiles(covariate, counts, np.array([0.02, 0.98]))
        magnitudes = np.abs(
            _winsorize(self.standardized - compute_quantiles(self.standardized, counts, 0.5), counts)
        )
        middle = np.average(covariate.clip(low, high), weights=counts)
        x = (covariate.clip(low, high) - middle) * self.noise / self.total_variance
        x -= np.average(x, weights=counts)
        products = x * (magnitudes / (np.average(magnitudes, weights=counts) + 1e-300) - 1)
        t_squared = (counts @ products) ** 2 / (counts @ products**2 + 1e-300)
        if t_squared <= TREND_THRESHOLD or low == high:
            return np.zeros(4)
        slope = 2 * (counts @ products) / (counts @ x**2) * (1 - TREND_THRESHOLD / t_squared)
        limit = MAX_TREND / (high - low)
        return np.array([np.clip(slope, -limit, limit), low, middle, high])

    def compute_bounds(self, is_asymmetric: bool, row_count: float) -> tuple[float, Array]:
        """Return the median standardized residual, or 0 under a symmetric loss, and the half-widths."""
        sample_size = self.sample_size if self.measures_noise else 0.0
        centre = 0.0
        if is_asymmetric and sample_size:
            centre = float(compute_quantiles(self.standardized, self.counts, 0.5))
        return centre, tabulate_half_widths(
            self.standardized - centre, self.counts, sample_size, sample_size or row_count
        )


def compute_noise_factors(trends: Array, z: Array, offset: Array) -> Array:
    """Return each row's factor on its task's noise, which is log-linear in its score and in its offset.

    Each row of `trends` is a slope, and the lower limit, the mean and the upper limit of its covariate.
    """
    slopes, low, middle, high = trends.T
    return np.exp((np.c_[z, offset].clip(low, high) - middle) @ slopes)


def _winsorize(values: Array, counts: Array) -> Array:
    limit = WINSOR_FACTOR * compute_quantiles(np.abs(values), counts, 0.9)
    return values.clip(-limit, limit)
