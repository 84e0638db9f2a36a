"""The base classes of losses ℓ(y, z) of a target y and a prediction z.

A loss is defined by `cvxpy`, which the reference backend solves. The fast backend uses NumPy methods, which
are written separately so that each implementation can check the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..._utils.expressions import cp
from ..._utils.validation import Array, Matrix, check_rows

type Kink = tuple[Array | float, Array | float, Array | float]

MAX_SCORE = 64.0  # Represents an infinite link value, such as the logarithm of a count of zero.


class Loss(ABC):
    """A convex loss of a target y and a prediction z. With `cvxpy` alone, its derivatives are compiled.

    Attributes:
        binary: set it to True if the targets are −1 and +1.
        target_rule: the condition that `accepts` tests, as text for error messages.
    """

    binary: ClassVar[bool] = False
    least_squares: ClassVar[bool] = False  # A multiple of (y − z)², so that rows may be compressed by QR.
    target_rule: ClassVar[str] = "-1 or +1"

    @property
    def categorical(self) -> bool:
        """Whether the targets are classes, whose likelihood has no dispersion to estimate."""
        return self.binary

    @property
    def is_elementwise(self) -> bool:
        """Whether a row's loss depends only on that row. If not, each method needs all the rows."""
        return True

    @abstractmethod
    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        """Return the CVXPY expression of each row's loss. y, z and the result have shape (rows,)."""

    def value(self, y: Array, z: Array) -> Array:
        """Return each row's loss. y, z and the result have shape (rows,)."""
        with np.errstate(invalid="ignore"):  # A score outside the domain gives NaN.
            return np.asarray(self.cvxpy(y, cp.Constant(z)).value)

    def accepts(self, y: Array) -> Array:
        """Return a Boolean mask of the targets on which the loss is defined."""
        return np.abs(y) == 1 if self.binary else np.ones(len(y), dtype=bool)

    def check_targets(self, y: Array) -> None:
        """Raise ValueError for targets on which the loss is not defined."""
        check_rows("y", y, self.accepts(y), f"{self.target_rule} for the {type(self).__name__} loss")

    def inverse_link(self, z: Array) -> Array:
        """Return the prediction for the score z, increasing in z. For y = ±1, the probability of +1."""
        return z

    def compute_responses(self, scores: Array) -> Array:
        """Map (outputs, ...) scores to their means, or to the (classes, ...) probabilities."""
        return self.inverse_link(scores.ravel()).reshape(scores.shape)

    @property
    def has_link(self) -> bool:
        """Whether `inverse_link` is anything but the identity."""
        probe = np.array([-1.0, 2.0])
        return not np.array_equal(self.inverse_link(probe), probe)

    def apply_link(self, mean: Array | float) -> Array:
        """Return the z within ±`MAX_SCORE` that `inverse_link` maps to each mean, by bisection."""
        means, index = np.unique(mean, return_inverse=True)
        z = np.zeros(len(means))
        for step in MAX_SCORE / 2.0 ** np.arange(1, 56):
            z += np.where(self.inverse_link(z) <= means, step, -step)
        return z[index]

    def deviance(self, y: Array, z: Array) -> Array:
        """Return each row's loss or, with a link, twice its excess over the saturated model's loss."""
        if not self.has_link:
            return self.value(y, z)
        saturated = 0 if self.binary else self.value(y, self.apply_link(y))
        return 2 * (self.value(y, z) - saturated)

    def compute_errors(self, y: Array, z: Array) -> dict[str, Array]:
        """Return each row's error for the regression metrics of this loss, the primary metric first."""
        absolute_error = np.abs(y - self.inverse_link(z))
        errors = {"squared error": absolute_error**2, "absolute error": absolute_error}
        return {"deviance": self.deviance(y, z)} | errors if self.has_link else errors

    def get_descent_direction(self, y: Array) -> Array:
        """Return +1 or −1 for each row whose loss is strictly decreasing or increasing in z, else 0."""
        return np.zeros(len(y))

    def scale_to_targets(self, deviation: float) -> Loss:
        """Return this loss with its width parameter set for targets of mean absolute `deviation`."""
        return self

    def as_binary(self) -> Loss:
        """Return this loss for targets of ±1, if it supports them."""
        return self

    def bind_rows(self, y: Array, weight: Array) -> Loss:
        """Return the loss of a problem with these rows. It differs only if it is not elementwise."""
        return self

    def fix_parameters(self, y: Array, z: Array) -> Loss:
        """Return this loss with any parameters that it minimises out fixed at their optimum for z."""
        return self

    def select_rows(self, index: Array) -> Loss:
        """Return the loss of the rows `index`. It differs only if the loss holds per-row constants."""
        return self

    @property
    def smooth_part(self) -> SmoothLoss | None:
        """The differentiable summand of the NumPy implementation, if any."""
        return None

    @property
    def kinked_part(self) -> KinkedLoss | None:
        """The piecewise-linear summand of the NumPy implementation, if any."""
        return None

    @property
    def score_bounds(self) -> Array | None:
        """The lower and upper bound of each row's domain, (2, rows); None if every score is allowed."""
        return None

    @property
    def supports_fast_backend(self) -> bool:
        """Whether the loss has a NumPy implementation."""
        return self.smooth_part is not None or self.kinked_part is not None


class Coupling:
    """What a loss that is not elementwise adds to its diagonal Hessian: diag(diagonal) − factor factorᵀ.

    Attributes:
        apply: the product with a vector.
    """

    def __init__(
        self, diagonal: Array, build_factor: Callable[[], Matrix], apply: Callable[[Array], Array]
    ) -> None:
        self.diagonal = diagonal
        self._build_factor = build_factor
        self.apply = apply

    @cached_property
    def factor(self) -> Matrix:
        return self._build_factor()


class SmoothLoss(Loss):
    """A loss with a continuous derivative, which the fast path minimises by Newton's method."""

    @abstractmethod
    def value(self, y: Array, z: Array) -> Array:
        """Return each row's loss. y, z and the result have shape (rows,)."""

    @abstractmethod
    def slope(self, y: Array, z: Array) -> Array:
        """Return ∂ℓ/∂z for each row."""

    @abstractmethod
    def curvature(self, y: Array, z: Array) -> Array:
        """Return ∂²ℓ/∂z² for each row; either one-sided value where it is discontinuous."""

    def compute_information(self, z: Array) -> Array:
        """Return the expected curvature at the scores z, if the loss is a negative log likelihood."""
        return self.curvature(np.ones_like(z) if self.binary else self.inverse_link(z), z)

    def build_coupling(self, y: Array, z: Array, row_weights: Array) -> Coupling | None:
        """Return the Hessian of Σ row_weights · ℓ less diag(row_weights · curvature); None for zero."""
        return None

    @property
    def smooth_part(self) -> SmoothLoss:
        return self


class KinkedLoss(Loss):
    """A piecewise-linear loss: the sum over its kinks of max(left (z − at), right (z − at))."""

    @abstractmethod
    def kinks(self, y: Array) -> list[Kink]:
        """Return (at, left, right) for each kink, as scalars or one value per row, with left < right."""

    def stack_kinks(self, y: Array) -> Array:
        """Return `kinks` as an array that unpacks into at, left and right, each of shape (kinks, rows)."""
        return np.stack([np.broadcast_arrays(*kink, y)[:3] for kink in self.kinks(y)], axis=1)

    def value(self, y: Array, z: Array) -> Array:
        terms = (np.maximum(left * (z - at), right * (z - at)) for at, left, right in self.kinks(y))
        return sum(terms, np.zeros_like(z))

    @property
    def kinked_part(self) -> KinkedLoss:
        return self
