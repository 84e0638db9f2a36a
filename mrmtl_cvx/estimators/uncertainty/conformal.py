"""Conformal bounds on a new residual from held-out ones (Lei et al. 2018), stored as a short table."""

import numpy as np
import scipy

from ..._utils.validation import Array

TABLE_LOG_ODDS = np.arange(-5, 12.1, 0.25)  # Of the tabulated levels.
MIN_TAIL_COUNT = 3.0  # A level with fewer observations beyond it is extrapolated by Student's t.
TAIL_DOF_RANGE = (3.0, 10.0)  # Real tails are heavier than the normal distribution's.


def compute_quantiles(values: Array, weight: Array, levels: Array | float) -> Array:
    """Return weighted quantiles, with each distinct value at the middle of its weight."""
    values, index = np.unique(values, return_inverse=True)
    fractions = np.bincount(index, weight) / weight.sum()
    return np.asarray(np.interp(levels, np.cumsum(fractions) - fractions / 2, values))


def compute_upper_bounds(values: Array, weight: Array, sample_size: float, levels: Array | float) -> Array:
    """Return the bound that a new value falls below with each probability in `levels`."""
    return compute_quantiles(values, weight, (levels * (sample_size + 1) - 0.5) / sample_size)


def tabulate_half_widths(residuals: Array, weight: Array, sample_size: float, dof: float) -> Array:
    """Return the bounds on a new absolute residual; those of Student's t if `sample_size` is too small."""

    def compute_t_bounds(levels: Array) -> Array:
        return scipy.special.stdtrit(np.clip(dof, *TAIL_DOF_RANGE), (1 + levels) / 2)

    levels = scipy.special.expit(TABLE_LOG_ODDS)
    if sample_size < MIN_TAIL_COUNT:
        return compute_t_bounds(levels)
    observable = np.minimum(levels, sample_size / (sample_size + MIN_TAIL_COUNT))
    bounds = compute_upper_bounds(np.abs(residuals), weight, sample_size, observable)
    return bounds * compute_t_bounds(levels) / compute_t_bounds(observable)


def interpolate_half_width(table: Array, level: float) -> float:
    return float(np.interp(scipy.special.logit(level), TABLE_LOG_ODDS, table))
