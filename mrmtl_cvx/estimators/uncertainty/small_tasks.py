"""Pooled statistics for small tasks, whose own statistics would disclose their rows."""

import numpy as np

from ..._utils.validation import Array
from ..mixed_model.posterior import compute_typical_grams
from ..preprocessing.training_data import TrainingData

MIN_OBSERVATIONS_FOR_GRAM = 5  # With fewer, the sums of products nearly determine each row.
MIN_OBSERVATIONS_FOR_VARIANCE = 3  # With fewer, a mean and a variance determine each target.


def mask_small_tasks(data: TrainingData) -> Array:
    return data.observation_counts < MIN_OBSERVATIONS_FOR_GRAM


def pool_variances(data: TrainingData, values: Array, pooled: float | None = None) -> Array:
    """Replace the values of the smallest tasks by `pooled`, by default the geometric mean."""
    is_pooled = data.observation_counts < MIN_OBSERVATIONS_FOR_VARIANCE
    return np.where(is_pooled, pooled or np.exp(np.log(values).mean()), values)


def pool_grams(data: TrainingData, grams: Array, moments: Array, prior: Array, precision: Array) -> Array:
    """Replace each small task's information by that of as many typical rows.

    Args:
        grams: each task's information matrix, or its diagonal.
        moments: the second moments of a typical row, of the same shape.
        prior: the covariance between tasks.
        precision: each task's factor on `moments`.
    """
    is_small = mask_small_tasks(data)
    counts = np.minimum(data.row_counts, data.observation_counts)[is_small]
    grams = grams.copy()
    if data.is_wide:
        grams[is_small] = np.outer(counts * precision[is_small], moments)
    elif is_small.any():
        grams[is_small] = compute_typical_grams(
            moments, prior, counts, precision[is_small], data.scaler.intercept
        )
    return grams
