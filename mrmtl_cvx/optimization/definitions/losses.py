"""The value and the subdifferential of each built-in loss. `slope` and `kinks` also run on `Decimal`."""

import numpy as np

from ..._utils.validation import Array
from ...modeling.terms import losses
from ...modeling.terms.decimals import compute_capped_exp
from ...modeling.terms.losses import Kink

MAX_EXPONENT = 600  # Far beyond any optimum, and below overflow.


def _compute_exp(z: Array) -> Array:
    return compute_capped_exp(z, MAX_EXPONENT // 4)  # Its square must not overflow either.


def compute_sigmoid(t: Array) -> Array:
    """Return 1/(1 + exp(−t)), with a small relative error also where it is tiny."""
    odds = compute_capped_exp(t, MAX_EXPONENT)
    return odds / (1 + odds)


class Squared(losses.Squared):
    def value(self, y: Array, z: Array) -> Array:
        return np.square(z - y)

    def slope(self, y: Array, z: Array) -> Array:
        return (z - y) * 2

    def curvature(self, y: Array, z: Array) -> Array:
        return np.full(len(z), 2.0)


class Huber(losses.Huber):
    def value(self, y: Array, z: Array) -> Array:
        error = np.abs(z - y)
        return np.where(error <= self.delta, error**2, self.delta * (2 * error - self.delta))

    def slope(self, y: Array, z: Array) -> Array:
        return 2 * np.maximum(np.minimum(z - y, self.delta), -self.delta)

    def curvature(self, y: Array, z: Array) -> Array:
        return np.where(np.abs(z - y) <= self.delta, 2.0, 0.0)


class SquaredHinge(losses.SquaredHinge):
    def value(self, y: Array, z: Array) -> Array:
        return np.square(np.minimum(y * z - 1, 0))

    def slope(self, y: Array, z: Array) -> Array:
        return 2 * y * np.minimum(y * z - 1, 0)

    def curvature(self, y: Array, z: Array) -> Array:
        return np.where(y * z <= 1 + 1e-13, 2.0, 0.0)  # An active row may round onto the flat side.


class Logistic(losses.Logistic):
    def value(self, y: Array, z: Array) -> Array:
        return np.logaddexp(0, -y * z)

    def slope(self, y: Array, z: Array) -> Array:
        return -y * compute_sigmoid(-y * z)

    def curvature(self, y: Array, z: Array) -> Array:
        return compute_sigmoid(z) * compute_sigmoid(-z)


class Binomial(losses.Binomial):
    def value(self, y: Array, z: Array) -> Array:
        return y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)

    def slope(self, y: Array, z: Array) -> Array:
        return (1 - y) * compute_sigmoid(z) - y * compute_sigmoid(-z)

    def curvature(self, y: Array, z: Array) -> Array:
        return compute_sigmoid(z) * compute_sigmoid(-z)


class Poisson(losses.Poisson):
    def value(self, y: Array, z: Array) -> Array:
        return self.curvature(y, z) - y * z

    def slope(self, y: Array, z: Array) -> Array:
        return self.curvature(y, z) - y

    def curvature(self, y: Array, z: Array) -> Array:
        return _compute_exp(z)


class NegativeBinomial(losses.NegativeBinomial):
    def value(self, y: Array, z: Array) -> Array:
        log_odds = z + np.log(self.dispersion)
        failures = np.logaddexp(0, log_odds) / self.dispersion
        return y * (np.logaddexp(0, -log_odds) + np.log(self.dispersion)) + failures

    def slope(self, y: Array, z: Array) -> Array:
        inverse_mean = _compute_exp(-z)
        return (1 - y * inverse_mean) / (inverse_mean + self.dispersion)

    def curvature(self, y: Array, z: Array) -> Array:
        inverse_mean = _compute_exp(-z)
        return (y * self.dispersion + 1) * inverse_mean / np.square(inverse_mean + self.dispersion)


class Gamma(losses.Gamma):
    def value(self, y: Array, z: Array) -> Array:
        return z + self.curvature(y, z)

    def slope(self, y: Array, z: Array) -> Array:
        return 1 - self.curvature(y, z)

    def curvature(self, y: Array, z: Array) -> Array:
        return _compute_exp(-z) * y


class Tweedie(losses.Tweedie):
    def value(self, y: Array, z: Array) -> Array:
        return self._differentiate_loss(y, z, 0)

    def slope(self, y: Array, z: Array) -> Array:
        return self._differentiate_loss(y, z, 1)

    def curvature(self, y: Array, z: Array) -> Array:
        return self._differentiate_loss(y, z, 2)

    def _differentiate_loss(self, y: Array, z: Array, order: int) -> Array:
        rates = 1 - self.power, 2 - self.power
        first, second = (rate ** (order - 1) * _compute_exp(rate * z) for rate in rates)
        return second - y * first


class Expectile(losses.Expectile):
    def value(self, y: Array, z: Array) -> Array:
        return np.abs((z > y) - self.q) * np.square(z - y)

    def slope(self, y: Array, z: Array) -> Array:
        return 2 * self.q * np.minimum(z - y, 0) + 2 * (1 - self.q) * np.maximum(z - y, 0)

    def curvature(self, y: Array, z: Array) -> Array:
        return 2 * np.abs((z > y) - self.q)


class Absolute(losses.Absolute):
    def value(self, y: Array, z: Array) -> Array:
        return np.abs(z - y)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, -1, 1)]


class Quantile(losses.Quantile):
    def value(self, y: Array, z: Array) -> Array:
        return (z - y) * ((z > y) - self.q)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, -self.q, 1 - self.q)]


class EpsilonInsensitive(losses.EpsilonInsensitive):
    def value(self, y: Array, z: Array) -> Array:
        return np.maximum(np.abs(z - y) - self.epsilon, 0)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y - self.epsilon, -1, 0), (y + self.epsilon, 0, 1)]


class Hinge(losses.Hinge):
    def value(self, y: Array, z: Array) -> Array:
        return np.maximum(1 - y * z, 0)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, (-y - 1) / 2, (1 - y) / 2)]


LOSS_DEFINITIONS = (
    Squared,
    Huber,
    SquaredHinge,
    Logistic,
    Binomial,
    Poisson,
    NegativeBinomial,
    Gamma,
    Tweedie,
    Expectile,
    Absolute,
    Quantile,
    EpsilonInsensitive,
    Hinge,
)
