"""A smooth approximation of a piecewise-linear loss, with which approximate fits cost far less."""

from dataclasses import dataclass

import numpy as np

from .._utils.expressions import cp
from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.terms.losses import KinkedLoss, SmoothLoss

WIDTH_FRACTION = 0.06  # Of a typical distance from a kink. At 0.2, more fits ended higher than lower.
MIN_DISTANCE_FRACTION = 0.2  # Of the variation in the scores, for a fit that interpolates its rows.


@dataclass(frozen=True, eq=False)
class SmoothedLoss(SmoothLoss):
    """Σ mean · r + radius · huber(r, width) / (2 width) over the kinks, with r = z − at.

    The arrays have shape (kinks, rows), and the slopes beyond `width` are mean ± radius.
    """

    at: Array
    mean: Array
    radius: Array
    width: float

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return sum(
            cp.multiply(mean, z - at) + cp.multiply(radius / (2 * self.width), cp.huber(z - at, self.width))
            for at, mean, radius in zip(self.at, self.mean, self.radius)
        )

    def value(self, y: Array, z: Array) -> Array:
        residuals = z - self.at
        ratios = self._clip_ratios(residuals)
        return (self.mean * residuals + self.radius * ratios * (residuals - self.width / 2 * ratios)).sum(
            axis=0
        )

    def slope(self, y: Array, z: Array) -> Array:
        return (self.mean + self.radius * self._clip_ratios(z - self.at)).sum(axis=0)

    def curvature(self, y: Array, z: Array) -> Array:
        return (self.radius * (np.abs(z - self.at) <= self.width)).sum(axis=0) / self.width

    def select_rows(self, index: Array) -> SmoothedLoss:
        return SmoothedLoss(self.at[:, index], self.mean[:, index], self.radius[:, index], self.width)

    def _clip_ratios(self, residuals: Array) -> Array:
        return np.minimum(np.maximum(residuals / self.width, -1.0), 1.0)


def smooth_kinks(problem: Problem, loss: KinkedLoss, W: Array) -> Problem:
    """Return `problem` with its `loss` smoothed on the scale of the residuals of W, if they have one."""
    at, left, right = loss.stack_kinks(problem.y)
    scores = problem.scores(W)
    distance = np.average(np.abs(scores - at).min(axis=0), weights=problem.sample_weight)
    width = WIDTH_FRACTION * max(distance, MIN_DISTANCE_FRACTION * np.std(problem.data.matvec(W)))
    if not width or loss.score_bounds is not None:
        return problem
    return problem.replace(loss=SmoothedLoss(at, (left + right) / 2, (right - left) / 2, float(width)))
