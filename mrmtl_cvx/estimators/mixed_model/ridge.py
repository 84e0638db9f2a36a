"""Fit all tasks under a fixed complete graph, from the mixed model's normal equations."""

from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from .likelihood import Likelihood
from .multinomial import MultinomialLikelihood

MAX_NEWTON_STEPS = 10
NEWTON_THRESHOLD = 0.05  # A task's mean squared step over its noise. The remaining error is about its square.


class RidgePrior(NamedTuple):
    """Task t has the coefficients centres[t] + factors[t] root v_t."""

    centres: Array
    root: Array
    factors: Array


def solve_ridge(
    likelihood: Likelihood | MultinomialLikelihood,
    noise: Array,
    prior: RidgePrior,
    ridge: float,
    pull: float,
    start: Array | None,
) -> Array:
    """Return the V that minimizes −2 log likelihood + ridge ‖V‖² + pull Σ ‖v_t − mean v‖².

    Any reweighting starts at the coefficients `start`.
    """
    centres, root, _ = prior
    identity = np.eye(len(root))
    factors = prior.factors[:, None]
    precision = 1 / noise[:, None]
    coefficients = start
    for _ in range(MAX_NEWTON_STEPS):
        equations = likelihood.linearize_loss(coefficients, noise)
        hessians = equations.transform_grams(root, factors**2 * precision) + (ridge + pull) * identity
        rhs = factors * precision * (equations.moments - np.matvec(equations.grams, centres)) @ root
        if pull:
            inverses = np.linalg.inv(hessians)
            V = np.matvec(inverses, rhs)
            V += inverses @ np.linalg.solve(identity / pull - inverses.mean(axis=0), V.mean(axis=0))
        else:
            V = np.linalg.solve(hessians, rhs[:, :, None])[:, :, 0]
        if likelihood.is_quadratic:
            break
        previous = coefficients
        coefficients = centres + factors * V @ root.T
        if previous is not None:
            steps = equations.compute_squared_scores(coefficients - previous) / noise
            if (steps <= NEWTON_THRESHOLD * (likelihood.counts + 1)).all():
                break
            if likelihood.loss.categorical:
                step = coefficients - previous
                coefficients = previous + step * _compute_step_lengths(likelihood, step)[:, None]
    return V


def fit_common_change(likelihood: MultinomialLikelihood, coefficients: Array, variances: Array) -> Array:
    """Return the most probable change to all tasks' `coefficients`, under the prior `variances`."""
    change = np.zeros(len(variances))
    for _ in range(MAX_NEWTON_STEPS):
        equations = likelihood.linearize_loss(coefficients + change, np.ones(len(coefficients)))
        gram = equations.grams.sum(axis=0)
        rhs = (equations.moments - np.matvec(equations.grams, coefficients)).sum(axis=0)
        step = np.linalg.solve(gram + np.diag(1 / variances), rhs) - change
        change += step * _compute_step_lengths(likelihood, np.broadcast_to(step, coefficients.shape)).min()
        if step @ gram @ step <= NEWTON_THRESHOLD**2 * likelihood.counts.sum():
            break
    return change


def _compute_step_lengths(likelihood: Likelihood | MultinomialLikelihood, step: Array) -> Array:
    """Return each task's fraction of a Newton step: twice what must decrease a logistic loss (Bach 2010)."""
    distances = np.ones(len(step))
    np.maximum.at(distances, likelihood.index, likelihood.measure_step(step))
    return np.minimum(2 * np.log1p(distances) / distances, 1)
