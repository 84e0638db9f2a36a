"""The state of the mixed model's iteration."""

from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from .likelihood import NormalEquations


class Effects(NamedTuple):
    """The parameters of the tasks' means, in the layout of their mean model."""

    values: Array
    prior_variances: Array
    dof: float = 0.0
    variances: Array = np.empty(0)  # The posterior ones, which only the model of shared columns computes.


class Estimate(NamedTuple):
    effects: Effects
    root: Array  # Σ = root rootᵀ.
    noise: Array  # Each task's residual variance, or dispersion.
    basis_factors: Array  # Each task's factor on the root.
    coefficients: Array = np.empty(0)  # (tasks, columns), or empty before the first iteration.
    evidence: float = 0.0  # The effective number of observed deviations.
    gram: Array = np.empty(0)  # XᵀHX / noise, summed over tasks.
    weights: Array = np.empty(0)  # The v_t with d_t = basis_factors[t] root v_t.
    residual_squares: Array = np.empty(0)  # Each task's sum; empty for classes.
    residual_dof: Array = np.empty(0)
    change: float = np.inf  # The last iteration's mean squared change of the scores, over the noise.


class MeanUpdate(NamedTuple):
    """The result of generalized least squares for the means, in coordinates where Σ = I.

    Attributes:
        effects: with their next prior.
        equations: those of the targets less any shared effects.
        means, deviations: each task's m_t and d_t.
        consumed: the part of the summed information about Σ that the effects consume.
        shared_change: the sum of the squared changes of the shared effects' scores, over the noise.
    """

    effects: Effects
    equations: NormalEquations
    means: Array
    deviations: Array
    consumed: Array
    shared_change: float = 0.0
