"""Estimate the effects of the shared columns, which every member then has as an offset."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ...modeling.terms.losses import Loss
from ..mixed_model.estimates import Estimate
from ..mixed_model.model import ITERATION_COUNTS, MixedModel
from ..mixed_model.shared import SharedEffects
from ..mixed_model.shared_means import SharedMeanModel
from ..preprocessing.scaler import standardize_shared_columns
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import compute_scores
from .hyperparameters import DEFAULT_NOISE_EXPONENT
from .likelihoods import build_likelihoods, refit_effects
from .smoothing import with_derivatives
from .targets import TargetScaler

TOLERANCE = 1e-3  # Loose, since the shared effects depend little on the variances.


class SharedFit(NamedTuple):
    """The effects, and what warm-starts those of a fold."""

    effects: SharedEffects
    standardization: tuple[sp.csr_array, Array, Array]
    estimates: list[Estimate]


def fit_shared_columns(data: TrainingData, loss: Loss, parent: SharedFit | None) -> SharedFit:
    """Fit them jointly with random slopes of diagonal covariance. `parent` is the fit of all rows."""
    assert data.shared is not None
    matrix, blocks = data.shared
    intercept = data.scaler.intercept
    standardization = (
        parent.standardization
        if parent
        else standardize_shared_columns(matrix, blocks, data.weight, intercept)
    )
    columns, _, unit = standardization
    Z = data.Z
    if data.is_wide:  # Tasks then differ only in their intercepts, and the slopes are one more block.
        columns = sp.hstack([columns, sp.csr_array(Z[:, : len(data.scaler.unit)])], format="csr")
        blocks = np.r_[blocks, np.full(len(data.scaler.unit), blocks.max() + 1)]
        Z = np.full((len(data.index), 1), float(intercept))
    targets = TargetScaler(data, loss, scale_tasks=False)
    models = [
        MixedModel(likelihood, SharedMeanModel(likelihood, columns, blocks), DEFAULT_NOISE_EXPONENT)
        for likelihood in build_likelihoods(targets, data, Z, data.sample_sizes)
    ]
    starts = (
        parent.estimates if parent else [model.initialize_estimate(targets.separation) for model in models]
    )
    iteration_count = 1 if parent else ITERATION_COUNTS["diagonal"]  # A fold keeps its parent's variances.
    estimates = [
        model.fit("diagonal", start, iteration_count, TOLERANCE) for model, start in zip(models, starts)
    ]

    values = np.array([estimate.effects.values for estimate in estimates])
    variances = np.array([estimate.effects.variances for estimate in estimates])
    prior_variances = np.array([estimate.effects.prior_variances for estimate in estimates])
    if targets.family != with_derivatives(loss):
        # Levels are shrunk to zero as before, and the other effects to their present values.
        values[:, Z.shape[1] :] *= blocks < 0
        scores = compute_scores(Z, np.array([estimate.coefficients for estimate in estimates]), data.index)
        scores += values[:, Z.shape[1] :] @ columns.T
        X = sp.hstack([sp.csr_array(Z), columns], format="csr")
        # A column may move a quantile although it has no effect on the mean.
        is_numeric = np.r_[np.zeros(Z.shape[1], dtype=bool), blocks < 0]
        widened = prior_variances + is_numeric / max(is_numeric.sum(), 1)
        values += refit_effects(targets, data, X, scores, widened, estimates[0].noise)

    shared = slice(Z.shape[1], Z.shape[1] + len(unit))
    factors = targets.scale[0] / unit
    values = values[:, shared] * factors
    effects = SharedEffects(
        values,
        constant=-values @ (data.row_fractions @ matrix) * intercept,
        variances=variances[:, shared] * factors**2,
        prior_variances=prior_variances[:, shared] * factors**2,
    )
    return SharedFit(effects, standardization, estimates)
