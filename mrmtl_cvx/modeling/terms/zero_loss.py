"""The loss of a problem that has none, because its objective is stated on the scores."""

from dataclasses import dataclass

import numpy as np

from ..._utils.expressions import cp
from ..._utils.validation import Array
from .losses import SmoothLoss


@dataclass(frozen=True, repr=False)
class ZeroLoss(SmoothLoss):
    """What `Problem(loss=None)` stands for."""

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return 0 * z

    def value(self, y: Array, z: Array) -> Array:
        return np.zeros_like(z)

    slope = curvature = value

    def __repr__(self) -> str:
        return "None"
