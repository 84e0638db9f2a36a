"""Smooth surrogates of losses, which rank candidates alike at a fraction of the cost."""

from dataclasses import dataclass

import numpy as np
import scipy

from ..._utils.expressions import cp
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.loss_compiler import compile_loss
from ...modeling.terms.losses import MAX_SCORE, KinkedLoss, Logistic, Loss, SmoothLoss

DIFFERENCE_STEP = 1e-3  # Balances rounding and truncation error on the scale of a link.
SMOOTHING_FRACTION = 0.15  # Of a typical error: wide enough for Newton's method, too narrow to move the fit.


@dataclass(frozen=True)
class SoftplusLoss(SmoothLoss):
    """Each kink max(left r, right r) of `loss` as left r + (right − left) τ log(1 + exp(r/τ))."""

    loss: KinkedLoss
    tau: float

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return sum(
            cp.multiply(left, z - at)
            + cp.multiply((right - left) * self.tau, cp.logistic((z - at) / self.tau))
            for at, left, right in self.loss.kinks(y)
        )

    def value(self, y: Array, z: Array) -> Array:
        excess = (jump * np.log1p(np.exp(-np.abs(t))) for t, _, jump in self._scale_kinks(y, z))
        return self.loss.value(y, z) + self.tau * sum(excess)

    def slope(self, y: Array, z: Array) -> Array:
        return np.sum(
            [left + jump * scipy.special.expit(t) for t, left, jump in self._scale_kinks(y, z)], axis=0
        )

    def curvature(self, y: Array, z: Array) -> Array:
        return np.sum(
            [jump / self.tau * Logistic().curvature(y, t) for t, _, jump in self._scale_kinks(y, z)], axis=0
        )

    def _scale_kinks(self, y: Array, z: Array) -> list[tuple[Array, Array | float, Array | float]]:
        return [((z - at) / self.tau, left, right - left) for at, left, right in self.loss.kinks(y)]


@dataclass(frozen=True)
class FiniteDifferenceLoss(SmoothLoss):
    """A loss that has a link but no NumPy derivatives, with derivatives by central differences."""

    loss: Loss

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return self.loss.cvxpy(y, z)

    def inverse_link(self, z: Array) -> Array:
        return self.loss.inverse_link(z)

    def value(self, y: Array, z: Array) -> Array:
        return self.loss.value(y, z)

    def slope(self, y: Array, z: Array) -> Array:
        z = z.clip(-MAX_SCORE, MAX_SCORE)
        return (self.value(y, z + DIFFERENCE_STEP) - self.value(y, z - DIFFERENCE_STEP)) / (
            2 * DIFFERENCE_STEP
        )

    def curvature(self, y: Array, z: Array) -> Array:
        increase = self.slope(y, z + DIFFERENCE_STEP) - self.slope(y, z - DIFFERENCE_STEP)
        return np.maximum(increase, 0) / (2 * DIFFERENCE_STEP)


def with_derivatives(loss: Loss) -> Loss:
    """Return `loss`, with finite differences if it has a link and no derivatives."""
    return FiniteDifferenceLoss(loss) if loss.has_link and not isinstance(loss, SmoothLoss) else loss


def smooth_loss(loss: Loss, precision: Array) -> Loss:
    """Smooth any kinks of `loss` over a fraction of the error that the row weights `precision` imply."""
    if not isinstance(loss, KinkedLoss):
        return with_derivatives(loss)
    _, left, right = loss.stack_kinks(np.ones(1))
    typical_error = 2 / float(np.sum(right - left) * np.median(precision))
    return SoftplusLoss(loss, SMOOTHING_FRACTION * typical_error)


def smooth_problem(problem: Problem, precision: Array) -> Problem:
    """Return `problem` with a smooth surrogate loss, which is compiled if it is declared only in CVXPY."""
    loss = problem.loss.loss if isinstance(problem.loss, FiniteDifferenceLoss) else problem.loss
    compiled = None if loss.supports_fast_backend else compile_loss(loss, problem.y)
    if compiled is None:
        return problem.replace(loss=smooth_loss(loss, precision))
    return problem.replace(loss=compiled.smooth_kinks(2 * SMOOTHING_FRACTION / float(np.median(precision))))
