"""The values and derivatives of the multinomial and ordinal losses."""

import numpy as np
import scipy

from ..._utils.validation import Array
from ...errors import SolverError
from ...modeling.terms import multinomial, ordinal
from .losses import compute_sigmoid

MAX_THRESHOLD_RESIDUAL = 1e-11  # Of the summands of a threshold's gradient: a backward error in the weights.


class Multinomial(multinomial.Multinomial):
    def value(self, y: Array, z: Array) -> Array:
        log_probabilities = self._compute_log_probabilities(y, z)
        losses = -log_probabilities.sum(axis=0, where=y.reshape(log_probabilities.shape) > 0)
        return np.resize(losses / len(log_probabilities), len(y))

    def slope(self, y: Array, z: Array) -> Array:
        log_probabilities = self._compute_log_probabilities(y, z).ravel()
        return np.where(y > 0, np.expm1(log_probabilities), np.exp(log_probabilities))

    def curvature(self, y: Array, z: Array) -> Array:
        log_probabilities = self._compute_log_probabilities(y, z).ravel()
        return -np.exp(log_probabilities) * np.expm1(log_probabilities)

    def _compute_log_probabilities(self, y: Array, z: Array) -> Array:
        scores = z.reshape(-1, int((y == 1).sum()))
        scores = scores - scores.max(axis=0)
        return scores - np.logaddexp.reduce(scores, axis=0)


class Ordinal(ordinal.Ordinal):
    """Free thresholds are accepted only if this class's own gradient vanishes at them."""

    def slope(self, y: Array, z: Array) -> Array:
        classes, boundaries = self._get_boundaries(y, z)
        return compute_sigmoid(z - boundaries[1:][classes]) - compute_sigmoid(boundaries[classes] - z)

    def curvature(self, y: Array, z: Array) -> Array:
        classes, boundaries = self._get_boundaries(y, z)
        margins = boundaries[[classes, classes + 1]] - z
        return (compute_sigmoid(margins) * compute_sigmoid(-margins)).sum(axis=0)

    def _compute_losses(self, classes: Array, boundaries: Array, z: Array) -> Array:
        upper = boundaries[1:][classes]
        lower = boundaries[classes]
        widths = -np.expm1(np.minimum(lower - upper, -ordinal.MIN_THRESHOLD_GAP))
        return -(scipy.special.log_expit(upper - z) + scipy.special.log_expit(z - lower) + np.log(widths))

    def _solve_thresholds(self, classes: Array, z: Array, weight: Array) -> Array:
        boundaries = super()._solve_thresholds(classes, z, weight)
        # The derivative of a row's loss in one of its thresholds is the density there over its probability.
        margins = boundaries[[classes + 1, classes]] - z
        log_densities = scipy.special.log_expit(margins) + scipy.special.log_expit(-margins)
        upper, lower = weight * np.exp(log_densities + self._compute_losses(classes, boundaries, z))
        upward = np.bincount(classes, upper)[:-1]
        downward = np.bincount(classes, lower)[1:]
        tolerance = MAX_THRESHOLD_RESIDUAL * (1 + np.abs(z).max()) * (upward + downward)
        if not (np.abs(upward - downward) <= tolerance + np.finfo(float).eps * weight.mean()).all():
            raise SolverError("the optimal thresholds of the Ordinal loss were not found")
        return boundaries
