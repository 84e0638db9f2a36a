"""Shrinkage estimates of variances that have few observations each."""

import numpy as np
import scipy

from ..._utils.validation import Array

MIN_VARIANCE = 1e-8  # In standardized units.


def shrink_variances(squares: Array, counts: Array, prior_dof: float) -> Array:
    """Return squares / counts, shrunk to the overall ratio as if by `prior_dof` more observations."""
    counts = np.maximum(counts, 0)
    pooled = (squares.sum() + 1e-10) / (counts.sum() + 1e-4)
    return np.maximum((squares + prior_dof * pooled) / (counts + prior_dof), MIN_VARIANCE)


def estimate_task_variances(squares: Array, dof: Array) -> Array:
    """Return squares / dof, shrunk to the typical variance as far as sampling error explains their scatter.

    The prior is inverse-gamma, fitted by the moments of the log variances (Smyth 2004).
    """
    pooled = squares.sum() / dof.sum() if squares.any() and dof.any() else 1.0
    is_usable = (dof >= 1.5) & (squares > 1e-12 * pooled)
    if is_usable.sum() < 2:
        return np.full(len(squares), pooled)
    half_dof = dof[is_usable] / 2
    logs = np.log(squares[is_usable] / dof[is_usable]) - scipy.special.digamma(half_dof) + np.log(half_dof)
    sampling_variances = _compute_trigamma(half_dof)
    fractions = 1 / (sampling_variances + 0.1)
    fractions /= fractions.sum()
    mean = fractions @ logs
    excess = fractions @ (logs - mean) ** 2 * len(logs) / (len(logs) - 1) - fractions @ sampling_variances
    if excess < 0.01:
        return np.full(len(squares), pooled)
    prior_dof = (1 + np.sqrt(1 + 4 * excess)) / excess  # Approximately solves trigamma(dof / 2) = excess.
    typical = np.exp(mean + scipy.special.digamma(prior_dof / 2) - np.log(prior_dof / 2))
    return (squares + prior_dof * typical) / (dof + prior_dof)


def _compute_trigamma(x: Array) -> Array:
    """Return ψ′(x) to 0.1% for x ≥ 0.75, by its asymptotic series. SciPy's takes 20 times as long."""
    inverse = 1 / (x + 1)
    return 1 / x**2 + inverse * (1 + inverse * (1 / 2 + inverse / 6))
