"""The variance that imputed features and shared columns add to a score."""

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ..mixed_model.shared import SharedEffects
from ..preprocessing.rows import EncodedRows
from ..preprocessing.training_data import TrainingData


def estimate_feature_covariance(data: TrainingData, moments: Array, is_imputed: sp.csr_array) -> Array:
    """Return the covariance of the standardized columns over their observed cells; its diagonal if wide."""
    mean = data.row_fractions @ data.Z
    observed = np.ones(len(mean))
    observed[: is_imputed.shape[1]] -= data.row_fractions @ is_imputed
    factors = 1 / np.sqrt(np.maximum(observed, 1e-12))
    if data.is_wide:
        return np.maximum(moments - mean**2, 0) * factors**2
    return (moments - np.outer(mean, mean)) * np.outer(factors, factors)


def compute_imputation_variances(
    is_imputed: sp.csr_array, feature_covariance: Array, B: Array, covariances: Array, index: Array
) -> Array:
    """Return the variance of b · (x − mean) over each row's imputed features.

    Args:
        is_imputed: (rows, features), true for an imputed cell.
        B, covariances: standardized coefficients and their covariances, which `index` selects for each row.
    """
    rows, columns = is_imputed.nonzero()
    shape = len(index), B.shape[1]
    slopes = sp.csr_array((B[index[rows], columns], (rows, columns)), shape)
    if feature_covariance.ndim == 1:
        variances = slopes**2 @ feature_covariance
        errors = covariances[index[rows], columns] * feature_covariance[columns]
    else:
        variances = (slopes @ sp.csr_array(feature_covariance) * slopes).sum(axis=1)
        errors = covariances[index[rows], columns, columns] * feature_covariance[columns, columns]
    return np.maximum(variances + np.bincount(rows, errors, len(index)), 0)


def estimate_shared_variances(data: TrainingData, rows: EncodedRows, effects: SharedEffects) -> Array:
    """Return the variance that each shared column adds to a score where it is known, and where it is not.

    A known level adds its posterior variance, and an unseen one its prior variance. A known number adds
    nothing here, since all rows estimate its coefficient.
    """
    assert data.shared
    matrix, blocks = data.shared
    observed = np.maximum(1 - data.row_fractions @ rows.is_shared_missing[data.source_rows], 1e-12)
    variances = np.maximum(data.row_fractions @ matrix**2 - (data.row_fractions @ matrix) ** 2, 0) / observed
    unknown = np.where(blocks < 0, effects.values[0] ** 2 * variances, effects.prior_variances[0])
    return np.array([np.where(blocks < 0, 0, effects.variances[0]), unknown])


def compute_shared_variances(rows: EncodedRows, variances: Array) -> Array:
    """Return each row's total of `variances`, the result of `estimate_shared_variances`."""
    return rows.shared @ variances[0] + rows.is_shared_missing @ variances[1]
