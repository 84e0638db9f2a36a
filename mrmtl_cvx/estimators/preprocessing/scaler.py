"""Standardization of the features, and the matching conversion of coefficients."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, is_sparse, to_dense
from .robust import compute_medians

MAX_NARROW_FEATURES = 120  # With more, sparse rows stay sparse and covariances are diagonal.
MAJORITY_THRESHOLD = 0.5 - 1e-9  # Below one half, so that rounding does not decide an even split.


@dataclass(frozen=True)
class FeatureScaler:
    """z = (x − mean) / unit for each feature, followed by a column of ones if `intercept` is true.

    Coefficients in the user's units have one entry per feature and then the intercept, along the last axis.
    """

    mean: Array
    unit: Array
    intercept: bool

    def standardize_features(self, X: Matrix) -> Matrix:
        centred = _centre_columns(X, self.mean)
        ones = np.ones((X.shape[0], int(self.intercept)))
        if is_sparse(centred):
            return sp.hstack([scale_matrix(centred, 1 / self.unit), sp.csr_array(ones)], format="csr")
        return np.hstack([centred / self.unit, ones])

    def standardize_coefficients(self, coefficients: Array) -> Array:
        standardized = coefficients * np.r_[self.unit, 1]
        standardized[..., -1] += coefficients[..., :-1] @ self.mean
        return standardized[..., : len(self.unit) + self.intercept]

    def restore_coefficients(self, standardized: Array) -> Array:
        """Invert `standardize_coefficients`."""
        slopes = standardized[..., : len(self.unit)] * (1 / self.unit)
        intercepts = self.intercept * standardized[..., -1] - slopes @ self.mean
        return np.concatenate([slopes, intercepts[..., None]], axis=-1)


def fit_scaler(X: Matrix, weight: Array, intercept: bool) -> FeatureScaler:
    """Estimate weighted means and standard deviations.

    In a wide table, a column whose majority is one value is centred on that value, which keeps it sparse,
    and scaled by its other rows alone, which avoids inflating rare features.
    """
    fractions = weight / weight.sum()
    is_wide = X.shape[1] > MAX_NARROW_FEATURES
    mean = np.zeros(X.shape[1])
    if intercept:
        columns = np.flatnonzero(fractions @ (X != 0) >= MAJORITY_THRESHOLD) if is_wide else slice(None)
        mean[columns] = _compute_centres(to_dense(X[:, columns]), fractions, is_wide)
    centred = _centre_columns(X, mean)
    density = fractions @ (centred != 0) if is_wide else 1.0
    density = np.where(density < MAJORITY_THRESHOLD, np.maximum(density, 1e-300), 1)
    unit = np.sqrt(fractions @ centred**2 / density)
    is_constant = unit <= 1e-14 * np.abs(mean)
    return FeatureScaler(mean, np.where(is_constant, np.maximum(np.abs(mean), 1), unit), intercept)


def standardize_shared_columns(
    X: sp.csr_array, blocks: Array, weight: Array, intercept: bool
) -> tuple[sp.csr_array, Array, Array]:
    """Return (X − mean) / unit, the means and the units.

    A column that is mostly zero is not centred, and the indicators of a category (block ≥ 0) are unchanged.
    """
    fractions = weight / weight.sum()
    mean = np.zeros(X.shape[1])
    columns = np.flatnonzero((fractions @ (X != 0) >= MAJORITY_THRESHOLD) & (blocks < 0) & intercept)
    mean[columns] = _compute_centres(X[:, columns].toarray(), fractions, is_wide=False)
    centred = X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(mean[None])
    unit = np.sqrt(fractions @ centred**2)
    unit = np.where((unit <= 1e-14 * np.abs(mean)) | (blocks >= 0), np.maximum(np.abs(mean), 1), unit)
    return sp.csr_array(scale_matrix(centred, 1 / unit)), mean, unit


def scale_matrix(matrix: Matrix, factors: Array) -> Matrix:
    """Multiply a dense or sparse matrix by `factors`, which broadcast against it."""
    return sp.csr_array(matrix.multiply(factors)) if is_sparse(matrix) else matrix * factors


def _compute_centres(X: Array, fractions: Array, is_wide: bool) -> Array:
    first_row = X[np.argmax(fractions > 0)]
    centres = first_row + fractions @ (X - first_row)  # Exact for a constant column.
    if not is_wide:
        return centres
    run_length = min(int(MAJORITY_THRESHOLD / fractions.max()), len(X) - 1)
    ordered = np.sort(X, axis=0)
    for column in np.flatnonzero((ordered[run_length:] == ordered[: len(X) - run_length]).any(axis=0)):
        median = compute_medians(X[:, column], fractions)[0]
        if fractions @ (X[:, column] != median) < MAJORITY_THRESHOLD:
            centres[column] = median
    return centres


def _centre_columns(X: Matrix, centres: Array) -> Matrix:
    if is_sparse(X) and X.shape[1] > MAX_NARROW_FEATURES:
        return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(centres[None])
    return to_dense(X) - centres
