"""From the user's loss to the mixed model's likelihood, and back."""

import numpy as np

from ..._utils.validation import Array, Matrix
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.outputs import OutputFeatures, apply_basis
from ...optimization.starts import solve_approximately
from ..mixed_model.likelihood import Likelihood
from ..preprocessing.scaler import scale_matrix
from ..preprocessing.training_data import TrainingData
from .smoothing import smooth_problem
from .targets import TargetScaler

MAX_REFIT_VARIANCE = 100.0  # Of a standardized effect. A wider prior only worsens the conditioning.


def build_likelihoods(
    targets: TargetScaler, data: TrainingData, Z: Matrix, counts: Array, pooled: bool = False
) -> list[Likelihood]:
    """Return one for each output of `data`, with the features Z and each task's observation count."""
    index = data.index
    if pooled:
        index = np.zeros_like(index)
        counts = counts.sum(keepdims=True)
    Y, offset = targets.standardize_targets(data)
    offsets = np.broadcast_to(0.0 if offset is None else offset, Y.shape)
    start = targets.standardize_targets(targets.data)[0][0] if targets.is_robust else None
    rows = Data(Z, Y[0], index, data.weight / targets.dispersion)
    return [
        Likelihood(rows, y, offset, counts, targets.family, data.scaler.intercept, start)
        for y, offset in zip(Y, offsets)
    ]


def refit_effects(
    targets: TargetScaler, data: TrainingData, X: Matrix, scores: Array, variances: Array, noise: Array
) -> Array:
    """Return common coefficients of X under the user's loss: at a quantile, for example, not the mean.

    Args:
        scores: (outputs, rows), to which the coefficients' scores are added, in the mixed model's units.
        variances: (outputs, columns), the prior variances of the coefficients.
        noise: each task's variance in the mixed model.
    """
    deviations = np.sqrt(np.minimum(variances, MAX_REFIT_VARIANCE))
    scale = targets.scale[data.index]
    precision = targets.compute_precision(noise)
    features = scale_matrix(X, scale[:, None])
    problem = Problem(
        apply_basis(features, deviations[0]) if len(scores) == 1 else OutputFeatures(features, deviations),
        data.Y.ravel(),
        np.zeros_like(data.index),
        targets.loss,
        sample_weight=data.weight * precision[data.index],
        offset=(targets.shift[data.index] + data.offset + scale * scores).ravel(),
    )
    return deviations * solve_approximately(smooth_problem(problem, precision)).reshape(deviations.shape)
