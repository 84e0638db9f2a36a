"""The built-in losses with one score per row, and the names of all built-in losses."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from inspect import signature

import numpy as np

from ..._utils.expressions import cp, describe_function, validate_expression
from ..._utils.validation import Array, validate_float
from .loss_types import MAX_SCORE as MAX_SCORE
from .loss_types import Kink as Kink
from .loss_types import KinkedLoss as KinkedLoss
from .loss_types import Loss as Loss
from .loss_types import SmoothLoss as SmoothLoss
from .multinomial import Multinomial
from .ordinal import Ordinal

MAX_LOG_MEAN = 120  # A line search may evaluate scores that would overflow.


@dataclass(frozen=True)
class Squared(SmoothLoss):
    """Least squares: `(y − z)²`, with no half."""

    least_squares = True

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.square(y - z)

    def value(self, y: Array, z: Array) -> Array:
        return (y - z) ** 2

    def slope(self, y: Array, z: Array) -> Array:
        return 2 * (z - y)

    def curvature(self, y: Array, z: Array) -> Array:
        return np.full_like(z, 2)


@dataclass(frozen=True)
class Huber(SmoothLoss):
    """Robust least squares: with r = y − z, `r²` where `|r| ≤ delta`, and else `2 delta |r| − delta²`."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        validate_float("delta", self.delta)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.huber(y - z, self.delta)

    def value(self, y: Array, z: Array) -> Array:
        absolute_error = np.abs(y - z)
        clipped = np.minimum(absolute_error, self.delta)
        return clipped * (2 * absolute_error - clipped)

    def slope(self, y: Array, z: Array) -> Array:
        return 2 * np.clip(z - y, -self.delta, self.delta)

    def curvature(self, y: Array, z: Array) -> Array:
        return 2.0 * (np.abs(y - z) <= self.delta)

    def scale_to_targets(self, deviation: float) -> Loss:
        return Huber(deviation)


@dataclass(frozen=True)
class SquaredHinge(SmoothLoss):
    """The smooth variant of `Hinge`: `max(0, 1 − yz)²`, for y = ±1."""

    binary = True

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.square(cp.pos(1 - cp.multiply(y, z)))

    def value(self, y: Array, z: Array) -> Array:
        return np.maximum(0, 1 - y * z) ** 2

    def slope(self, y: Array, z: Array) -> Array:
        return -2 * y * np.maximum(0, 1 - y * z)

    def curvature(self, y: Array, z: Array) -> Array:
        # With huge features, rounding can move an active row's margin slightly above 1.
        return 2.0 * (y * z <= 1 + 1e-13)


@dataclass(frozen=True)
class Logistic(SmoothLoss):
    """Logistic regression: `log(1 + exp(−yz))`, for y = ±1. z is the log odds of +1."""

    binary = True

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.logistic(-cp.multiply(y, z))

    def value(self, y: Array, z: Array) -> Array:
        return np.log1p(np.exp(-np.abs(z))) + np.maximum(0, -y * z)

    def slope(self, y: Array, z: Array) -> Array:
        return -y / (1 + np.exp(np.minimum(y * z, 700)))

    def curvature(self, y: Array, z: Array) -> Array:
        odds = np.exp(-np.abs(z))
        return odds / (1 + odds) ** 2

    def inverse_link(self, z: Array) -> Array:
        return np.exp(-np.logaddexp(0, -z))

    def get_descent_direction(self, y: Array) -> Array:
        return y


@dataclass(frozen=True)
class Binomial(SmoothLoss):
    """`log(1 + exp(z)) − yz`, for a proportion y. Give each row's number of trials as its weight."""

    target_rule = "from 0 to 1"

    def accepts(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.logistic(z) - cp.multiply(y, z)

    def value(self, y: Array, z: Array) -> Array:
        return np.log1p(np.exp(-np.abs(z))) + ((z > 0) - y) * z

    def slope(self, y: Array, z: Array) -> Array:
        odds = np.exp(-np.abs(z))
        tail = odds / (1 + odds)  # Avoids the cancellation in 1 minus a probability near 1.
        return np.where(z > 0, 1 - y - tail, tail - y)

    def curvature(self, y: Array, z: Array) -> Array:
        return Logistic().curvature(y, z)

    def inverse_link(self, z: Array) -> Array:
        return Logistic().inverse_link(z)

    def get_descent_direction(self, y: Array) -> Array:
        return (y == 1) * 1.0 - (y == 0)


class LogLinkLoss(SmoothLoss):
    """A negative log likelihood of counts or amounts, in which z is the logarithm of the mean."""

    target_rule = "non-negative"

    def accepts(self, y: Array) -> Array:
        return y >= 0

    def inverse_link(self, z: Array) -> Array:
        return np.exp(np.minimum(z, MAX_LOG_MEAN))

    def apply_link(self, mean: Array | float) -> Array:
        if type(self).inverse_link is not LogLinkLoss.inverse_link:  # A user's subclass has another link.
            return super().apply_link(mean)
        return np.log(np.clip(mean, np.exp(-MAX_SCORE), np.exp(MAX_SCORE)))

    def get_descent_direction(self, y: Array) -> Array:
        return -1.0 * (y == 0)


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """Poisson regression: `exp(z) − yz`, for counts y ≥ 0. z is the logarithm of the mean."""

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        scale = np.maximum(y, 1)  # Factored out of exp(z), to keep the cone well scaled for large counts.
        return cp.multiply(scale, cp.exp(z - np.log(scale))) - cp.multiply(y, z)

    def value(self, y: Array, z: Array) -> Array:
        return self.inverse_link(z) - y * z

    def slope(self, y: Array, z: Array) -> Array:
        return self.inverse_link(z) - y

    def curvature(self, y: Array, z: Array) -> Array:
        return self.inverse_link(z)


@dataclass(frozen=True)
class NegativeBinomial(LogLinkLoss):
    """`(y + 1/α) log(1 + α exp(z)) − yz`, for counts y ≥ 0 with mean μ = exp(z) and variance `μ + αμ²`.

    Args:
        dispersion: α > 0. As it tends to 0, the loss tends to `Poisson`.
    """

    dispersion: float = 1.0

    def __post_init__(self) -> None:
        validate_float("dispersion", self.dispersion)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        log_odds = z + np.log(self.dispersion)
        return cp.multiply(y + 1 / self.dispersion, cp.logistic(log_odds)) - cp.multiply(y, z)

    def value(self, y: Array, z: Array) -> Array:
        return (y + 1 / self.dispersion) * np.logaddexp(0, z + np.log(self.dispersion)) - y * z

    def slope(self, y: Array, z: Array) -> Array:
        mean = self.inverse_link(z)
        return (mean - y) / (1 + self.dispersion * mean)

    def curvature(self, y: Array, z: Array) -> Array:
        mean = self.inverse_link(z)
        return (1 + self.dispersion * y) * mean / (1 + self.dispersion * mean) ** 2


@dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """`y exp(−z) + z`, for amounts y > 0 with mean μ = exp(z) and a variance proportional to μ²."""

    target_rule = "positive"

    def accepts(self, y: Array) -> Array:
        return y > 0

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.exp(np.log(y) - z) + z

    def value(self, y: Array, z: Array) -> Array:
        return y * self.inverse_link(-z) + z

    def slope(self, y: Array, z: Array) -> Array:
        return 1 - y * self.inverse_link(-z)

    def curvature(self, y: Array, z: Array) -> Array:
        return y * self.inverse_link(-z)


@dataclass(frozen=True)
class Tweedie(LogLinkLoss):
    """`μ^(2−p)/(2 − p) + y μ^(1−p)/(p − 1)`, for amounts y ≥ 0 with mean μ = exp(z), and exact zeros.

    Args:
        power: p, between 1 and 2. The variance is proportional to `μ^p`.
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        if not 1 < validate_float("power", self.power) < 2:
            raise ValueError(
                f"power must be between 1 and 2, not {self.power}; use Poisson for 1 and Gamma for 2"
            )

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        p = self.power
        scale = np.maximum(y, 1)  # Factored out of μ, to keep the cones well scaled for large amounts.
        log_ratio = z - np.log(scale)
        increasing = cp.exp((2 - p) * log_ratio) / (2 - p)
        decreasing = cp.exp(cp.multiply((1 - p) * (y > 0), log_ratio)) / (p - 1)
        return cp.multiply(scale ** (2 - p), increasing + cp.multiply(y / scale, decreasing))

    def value(self, y: Array, z: Array) -> Array:
        increasing, decreasing = self._compute_powers(y, z)
        return increasing / (2 - self.power) + decreasing / (self.power - 1)

    def slope(self, y: Array, z: Array) -> Array:
        increasing, decreasing = self._compute_powers(y, z)
        return increasing - decreasing

    def curvature(self, y: Array, z: Array) -> Array:
        increasing, decreasing = self._compute_powers(y, z)
        return (2 - self.power) * increasing + (self.power - 1) * decreasing

    def deviance(self, y: Array, z: Array) -> Array:
        p = self.power
        return 2 * (self.value(y, z) - y ** (2 - p) / ((2 - p) * (p - 1)))

    def _compute_powers(self, y: Array, z: Array) -> tuple[Array, Array]:
        return self.inverse_link((2 - self.power) * z), y * self.inverse_link((1 - self.power) * z)


@dataclass(frozen=True)
class Expectile(SmoothLoss):
    """Asymmetric least squares: with r = y − z, `q r²` where r ≥ 0, and else `(1 − q) r²`."""

    q: float = 0.5

    def __post_init__(self) -> None:
        _validate_level(self.q)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return self.q * cp.square(cp.pos(y - z)) + (1 - self.q) * cp.square(cp.neg(y - z))

    def value(self, y: Array, z: Array) -> Array:
        return self.curvature(y, z) / 2 * (y - z) ** 2

    def slope(self, y: Array, z: Array) -> Array:
        return self.curvature(y, z) * (z - y)

    def curvature(self, y: Array, z: Array) -> Array:
        return np.where(y >= z, 2 * self.q, 2 * (1 - self.q))

    def compute_errors(self, y: Array, z: Array) -> dict[str, Array]:
        return {"expectile loss": self.value(y, z)}


@dataclass(frozen=True)
class Absolute(KinkedLoss):
    """The absolute error, `|y − z|`, which estimates a median."""

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.abs(y - z)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, -1, 1)]

    def compute_errors(self, y: Array, z: Array) -> dict[str, Array]:
        return dict(reversed(super().compute_errors(y, z).items()))


@dataclass(frozen=True)
class Quantile(KinkedLoss):
    """The pinball loss, `max(qr, (q − 1)r)` with r = y − z, which estimates the quantile q."""

    q: float = 0.5

    def __post_init__(self) -> None:
        _validate_level(self.q)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.maximum(self.q * (y - z), (self.q - 1) * (y - z))

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, -self.q, 1 - self.q)]

    def compute_errors(self, y: Array, z: Array) -> dict[str, Array]:
        return {"quantile loss": self.value(y, z)}


@dataclass(frozen=True)
class EpsilonInsensitive(KinkedLoss):
    """The loss of support vector regression: `max(0, |y − z| − epsilon)`."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        validate_float("epsilon", self.epsilon, zero=True)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.pos(cp.abs(y - z) - self.epsilon)

    def kinks(self, y: Array) -> list[Kink]:
        return [(y - self.epsilon, -1, 0), (y + self.epsilon, 0, 1)]

    def scale_to_targets(self, deviation: float) -> Loss:
        return EpsilonInsensitive(deviation / 10)


@dataclass(frozen=True)
class Hinge(KinkedLoss):
    """The loss of a support vector machine: `max(0, 1 − yz)`, for y = ±1."""

    binary = True

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return cp.pos(1 - cp.multiply(y, z))

    def kinks(self, y: Array) -> list[Kink]:
        return [(y, np.minimum(-y, 0), np.maximum(-y, 0))]


class CustomLoss(Loss):
    """`function(y, z)`, which returns the CVXPY expression of each row's loss.

    `inverse_link(z)` and `deviance(y, z)`, if given, are NumPy functions that replace those of `Loss`.
    """

    def __init__(
        self,
        function: Callable[[Array, cp.Expression], cp.Expression],
        inverse_link: Callable[[Array], Array] | None = None,
        deviance: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        with suppress(ValueError):  # Some built-in functions have no signature.
            try:
                signature(function).bind("y", "z")
            except TypeError:
                raise TypeError(
                    f"CustomLoss takes a function of (y, z), not {describe_function(function)}"
                ) from None
        self.function = function
        overrides = {"inverse_link": inverse_link, "deviance": deviance}
        vars(self).update({name: method for name, method in overrides.items() if method is not None})

    def as_binary(self) -> Loss:
        binary_loss = copy(self)
        vars(binary_loss)["binary"] = True
        return binary_loss

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return validate_expression(self.function(y, z), z, y.shape, repr(self))

    def __repr__(self) -> str:
        return f"CustomLoss({describe_function(self.function)})"


LOSSES: dict[str, type[Loss]] = {
    "squared": Squared,
    "absolute": Absolute,
    "huber": Huber,
    "quantile": Quantile,
    "epsilon_insensitive": EpsilonInsensitive,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "logistic": Logistic,
    "poisson": Poisson,
    "binomial": Binomial,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "negative_binomial": NegativeBinomial,
    "expectile": Expectile,
}
NAMED_LOSSES = LOSSES | {"multinomial": Multinomial, "ordinal": Ordinal}


def as_loss(loss: str | Loss) -> Loss:
    """Return the loss for a name in `NAMED_LOSSES`, or the instance itself."""
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, str):
        raise TypeError(f"loss must be a name or a Loss, not {loss!r}; wrap a function in CustomLoss")
    if loss not in NAMED_LOSSES:
        raise ValueError(f"loss must be one of {', '.join(NAMED_LOSSES)}, not {loss!r}")
    return NAMED_LOSSES[loss]()


def split_slopes(at: Array, left: Array, right: Array, slopes: Array) -> Array:
    """Distribute each row's slope over its kinks, saturating them in increasing order of `at`."""
    order = np.argsort(np.where(left > -np.inf, at, -np.inf), axis=0, kind="stable")
    rows = np.arange(at.shape[1])
    left = left[order, rows]
    right = right[order, rows]
    kink_slopes = np.empty_like(at)
    for rank, kink_indices in enumerate(order):
        remainder = slopes - right[:rank].sum(axis=0) - left[rank + 1 :].sum(axis=0)
        kink_slopes[kink_indices, rows] = remainder.clip(left[rank], right[rank])
    return kink_slopes


def scale_kink_slopes(weights: Array, left: Array, right: Array) -> Array:
    """Return `left` and `right` times each row's weight. A weight of zero also cancels an infinite slope."""
    return weights * np.where(weights > 0, [left, right], 0)


def _validate_level(q: float) -> None:
    if validate_float("q", q) >= 1:
        raise ValueError(f"q must be below 1, not {q}")
