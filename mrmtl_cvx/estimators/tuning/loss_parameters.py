"""Estimate a negative binomial's dispersion or ordinal thresholds, by alternating with the mixed model."""

from collections.abc import Callable

import numpy as np
import scipy

from ..._utils.validation import Array
from ...modeling.terms.losses import Loss, NegativeBinomial
from ...modeling.terms.ordinal import Ordinal
from ..preprocessing.transform import Terms, compute_scores
from .fitter import CandidateFitter
from .folds import split_observations
from .hyperparameters import Hyperparameters, MetricConfig
from .transforms import TransformFactory

ITERATION_COUNT = 3  # In simulation, further iterations did not lower the test loss.
FOLD_COUNT = 5
EXCESS_VARIANCE_RANGE = (1e-3, 1e12)  # Of dispersion × mean count. At the lower end the counts are Poisson.


def estimate_loss_parameters(loss: Loss, create_factory: Callable[[Loss], TransformFactory]) -> Loss:
    """Return a `NegativeBinomial` or `Ordinal` loss whose parameters are estimated, starting at `loss`."""
    for _ in range(ITERATION_COUNT):
        factory = create_factory(loss)
        strength = factory.compute_initial_strength()
        fitter = CandidateFitter(
            factory, Terms(loss=loss, prior=None, constraints=(), penalties=()), strength
        )
        y = fitter.data.Y[0]
        weight = fitter.data.weight
        z = _fit_scores(fitter)
        if isinstance(loss, Ordinal):
            loss = Ordinal().bind_rows(y, weight).fix_parameters(y, z)
            continue
        splits = split_observations(fitter.data, FOLD_COUNT, 0)
        if splits:
            # Fitted residuals are too small and held-out ones too large, by the same factor.
            held_out = sum(test * _fit_scores(fitter.create_fold(weight * train)) for train, test in splits)
            test_weight = weight * sum(test for _, test in splits)
            loss = NegativeBinomial(_estimate_dispersion(y, test_weight, (z + held_out) / 2))
    return loss


def _fit_scores(fitter: CandidateFitter) -> Array:
    """Return each row's score under the default candidate."""
    data = fitter.data
    candidate = Hyperparameters(MetricConfig("diagonal"), fitter.strength, fitter.strength)
    return (compute_scores(data.Z, fitter.estimate_coefficients(candidate), data.index) + data.offset)[0]


def _estimate_dispersion(y: Array, weight: Array, z: Array) -> float:
    """Maximise the likelihood of the counts y at the scores z."""
    mean_count = np.average(y, weights=weight) or 1.0
    counts, index = np.unique(y[y > 0], return_inverse=True)
    count_weights = np.bincount(index, weight[y > 0])

    def compute_cost(log_excess: float) -> float:
        loss = NegativeBinomial(np.exp(log_excess) / mean_count)
        constants = scipy.special.betaln(counts, 1 / loss.dispersion) - counts * np.log(loss.dispersion)
        return weight @ loss.value(y, z) + count_weights @ constants

    bounds = np.log(EXCESS_VARIANCE_RANGE)
    return float(np.exp(scipy.optimize.minimize_scalar(compute_cost, bounds=bounds).x) / mean_count)
