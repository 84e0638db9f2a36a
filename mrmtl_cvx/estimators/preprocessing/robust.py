"""Weighted statistics that resist outliers."""

import numpy as np

from ..._utils.validation import Array

TRIMMED_WEIGHT = 2.5  # Observations at each end of a column that may be outliers.
OUTLIER_THRESHOLD = 4.0  # In standard deviations; a column within it is not examined further.
MIN_RANGE = 1e-12  # In standardized units: the rounding error of a constant column.
SORT_BATCH_SIZE = 64  # This many values at a column's end nearly always carry TRIMMED_WEIGHT.


def compute_medians(values: Array, weight: Array, group: Array | None = None) -> Array:
    """Return the weighted median of each group, by default of one. It is arbitrary at zero weight."""
    if group is None:
        group = np.zeros(len(values), dtype=np.intp)
    order = np.lexsort((values, group))
    totals = np.bincount(group, weight)
    cumulative = np.cumsum((weight / np.maximum(totals, 1e-300)[group])[order])
    midpoints = np.cumsum(totals > 0) - 0.5
    neighbours = np.searchsorted(cumulative, [midpoints - 1e-9, midpoints + 1e-9])
    return values[order].take(neighbours, mode="clip").mean(axis=0)


def find_outlier_columns(Z: Array, weight: Array) -> Array:
    """Return the indices of the centred columns whose `compute_outlier_excess` may be nonzero."""
    columns = np.ascontiguousarray(Z.T)
    upper_weights = (columns >= columns.max(axis=1, keepdims=True) / 2) @ weight
    lower_weights = (columns <= columns.min(axis=1, keepdims=True) / 2) @ weight
    return np.flatnonzero(np.minimum(upper_weights, lower_weights) < TRIMMED_WEIGHT)


def compute_outlier_excess(values: Array, weight: Array) -> Array:
    """Return how far each centred value lies outside the trimmed range, tripled around its middle."""
    if np.max(values**2) * weight.sum() <= OUTLIER_THRESHOLD**2 * (weight @ values**2):
        return np.zeros_like(values)
    trimmed_weight = min(TRIMMED_WEIGHT, weight.sum() / 4)
    low = _find_trimmed_minimum(values, weight, trimmed_weight)
    high = -_find_trimmed_minimum(-values, weight, trimmed_weight)
    if high - low <= MIN_RANGE:
        return np.zeros_like(values)
    return values - values.clip(2 * low - high, 2 * high - low)


def _find_trimmed_minimum(values: Array, weight: Array, trimmed_weight: float) -> float:
    """Return the value at which the cumulative weight reaches `trimmed_weight`, by partial sorts."""
    count = SORT_BATCH_SIZE
    while True:
        rows = np.argpartition(values, min(count, len(values) - 1))[:count]
        rows = rows[np.argsort(values[rows])]
        cumulative = np.cumsum(weight[rows])
        if cumulative[-1] >= trimmed_weight:
            return float(values[rows[np.searchsorted(cumulative, trimmed_weight)]])
        count *= SORT_BATCH_SIZE
