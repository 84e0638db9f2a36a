"""Coordinates in which the features are uncorrelated and have unit variance.

Standardization leaves two kinds of ill-conditioning: nearly collinear columns, such as a year and its
square, and columns whose mean differs between tasks by far more than they vary within one.
"""

from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from .training_data import TrainingData

MIN_VARIANCE = 1e-24  # In standardized units: the rounding error of a constant column.
MIN_EIGENVALUE = 1e-14  # The rounding error of exact collinearity.
# The ratio of between-task to within-task variance above which tasks get separate origins. Below it they do
# harm: the mean of a lagged target, for example, leaks a task's held-out rows.
SEPARATE_ORIGIN_THRESHOLD = 30.0


class Whitening(NamedTuple):
    """u = (z − origins[task]) matrix, for a standardized row z. The intercept column is unchanged."""

    matrix: Array
    origins: Array | None


def fit_whitening(data: TrainingData, Z: Array, within_tasks: bool, matrix: Array | None = None) -> Whitening:
    """Whiten the winsorized features Z, within tasks or overall. Given `matrix`, fit only the origins."""
    if not data.scaler.intercept:
        return Whitening(_compute_zca_matrix(Z, data.row_fractions) if matrix is None else matrix, None)
    means = (
        data.average_rows_by_task(Z)
        if within_tasks
        else np.tile(data.row_fractions @ Z, (len(data.tasks), 1))
    )
    if matrix is None:
        matrix = np.eye(Z.shape[1])
        matrix[:-1, :-1] = _compute_zca_matrix((Z - means[data.index])[:, :-1], data.row_fractions)
    means[:, -1] = 0
    origins = _shrink_task_means(means @ matrix, data.task_weights / data.weight.sum())
    return Whitening(matrix, np.linalg.solve(matrix.T, origins.T).T)


def _compute_zca_matrix(Z: Array, fractions: Array) -> Array:
    """Return the symmetric whitening of the correlations (ZCA-cor; Kessy, Lewin and Strimmer 2018)."""
    covariance = Z.T * fractions @ Z
    unit = np.sqrt(np.where(covariance.diagonal() > MIN_VARIANCE, covariance.diagonal(), 1))
    values, vectors = np.linalg.eigh(covariance / np.outer(unit, unit))
    values[values < MIN_EIGENVALUE * len(values)] = 1
    return vectors / np.sqrt(values) @ vectors.T / unit[:, None]


def _shrink_task_means(means: Array, fractions: Array) -> Array:
    """Shrink whitened task means to their average, except in directions of large between-task variance."""
    average = fractions @ means
    deviations = means - average
    variances, vectors = np.linalg.eigh(deviations.T * fractions @ deviations)
    factors = variances**2 / (variances**2 + SEPARATE_ORIGIN_THRESHOLD**2)
    return average + (deviations @ vectors * factors) @ vectors.T
