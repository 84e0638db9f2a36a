"""The ordinal loss, whose free thresholds couple all rows."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

import numpy as np
import scipy
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array, validate_array
from .loss_types import MAX_SCORE, Coupling, SmoothLoss

MAX_ORDINAL_CLASSES = 1000  # Their thresholds have a dense Hessian.
MIN_THRESHOLD_GAP = 1e-100  # Keeps the loss of a class between equal thresholds finite.
MIN_INFORMATION = 1e-15  # The rounding error of one minus a probability.
MAX_NEWTON_STEPS = 200  # Between separable classes, a step moves a threshold by about 1.
LOCAL_STEP_THRESHOLD = 1e-4  # Of the smallest gap between thresholds. A shorter step needs no line search.
STEP_TOLERANCE = 1e-8  # Likewise. Convergence is quadratic, so only rounding error is left after such a step.


@dataclass(frozen=True)
class Ordinal(SmoothLoss):
    """The cumulative logit: `−log(σ(θ_y − z) − σ(θ_(y−1) − z))`, for ordered classes y = 0, 1, 2, ...

    Args:
        thresholds: θ, in increasing order, one fewer than the classes. By default they are unpenalised
            variables of the problem, which all tasks share.
    """

    thresholds: Sequence[float] | None = None
    _weight: Array | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.thresholds is not None:
            thresholds = validate_array("thresholds", self.thresholds, (None,))
            if not len(thresholds) or (np.diff(thresholds) < 0).any():
                raise ValueError(f"thresholds must be one or more increasing numbers, not {self.thresholds}")
            vars(self)["thresholds"] = tuple(thresholds.tolist())

    @property
    def categorical(self) -> bool:
        return True

    @property
    def is_elementwise(self) -> bool:
        return self.thresholds is not None

    @property
    def has_link(self) -> bool:
        return True

    @property
    def _max_class(self) -> int:
        return MAX_ORDINAL_CLASSES - 1 if self.thresholds is None else len(self.thresholds)

    @property
    def target_rule(self) -> str:  # type: ignore[override]
        return f"a class index from 0 to {self._max_class}"

    def accepts(self, y: Array) -> Array:
        return (y % 1 == 0) & (y >= 0) & (y <= self._max_class)

    def bind_rows(self, y: Array, weight: Array) -> Ordinal:
        if self.thresholds is not None:
            return self
        if not np.ptp(y[weight > 0]):
            raise ValueError("y must have two classes of positive weight for the Ordinal loss")
        bound = copy(self)
        vars(bound).update(_weight=weight, _last_thresholds=(None, None))
        return bound

    def fix_parameters(self, y: Array, z: Array) -> Ordinal:
        if self.thresholds is not None:
            return self
        # A class without weight lies between equal thresholds, or far beyond the others.
        thresholds = self._get_boundaries(y, z)[1][1:-1]
        padded = np.r_[thresholds[0] - 2 * MAX_SCORE, thresholds, thresholds[-1] + 2 * MAX_SCORE]
        return Ordinal(padded[np.cumsum(np.bincount(y.astype(int), self._weight) > 0)[:-1]])

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        classes = self._encode_classes(y)
        count = classes.max() if self.thresholds is None else len(self.thresholds)
        thresholds = cp.Variable(count) if self.thresholds is None else cp.Constant(np.array(self.thresholds))
        upper = sp.eye_array(count + 1, count, format="csr")[classes]
        lower = sp.eye_array(count + 1, count, k=-1, format="csr")[classes]
        losses = cp.multiply(upper.sum(axis=1), cp.logistic(z - upper @ thresholds))
        losses += cp.multiply(lower.sum(axis=1), cp.logistic(lower @ thresholds - z))
        if count == 1:
            return losses
        gaps = cp.diff(thresholds)
        costs = -cp.log(1 - cp.exp(-gaps)) if self.thresholds is None else _compute_gap_costs(gaps.value)
        return losses + sp.eye_array(count + 1, count - 1, k=-1, format="csr")[classes] @ costs

    def value(self, y: Array, z: Array) -> Array:
        return self._compute_losses(*self._get_boundaries(y, z), z)

    def slope(self, y: Array, z: Array) -> Array:
        above, below = _compute_tails(*self._get_boundaries(y, z), z)
        return above - below

    def curvature(self, y: Array, z: Array) -> Array:
        tails = _compute_tails(*self._get_boundaries(y, z), z)
        return (tails * (1 - tails)).sum(axis=0)

    def compute_information(self, z: Array) -> Array:
        return np.maximum(1 - (self.compute_responses(z[None]) ** 3).sum(axis=0), MIN_INFORMATION) / 3

    def build_coupling(self, y: Array, z: Array, row_weights: Array) -> Coupling | None:
        """Minimising over the thresholds subtracts their Schur complement."""
        if self.thresholds is not None:
            return None
        classes, boundaries = self._get_boundaries(y, z)
        tails = _compute_tails(classes, boundaries, z)
        cross = np.zeros((len(z), len(boundaries)))
        cross[np.arange(len(z)), [classes + 1, classes]] = row_weights * tails * (1 - tails)
        values, vectors = np.linalg.eigh(_differentiate_thresholds(classes, boundaries, z, row_weights)[1])
        roots = np.sqrt(np.maximum(values, 1e-14 * values[-1] + 1e-300))
        factor = cross[:, 1:-1] @ vectors / roots
        return Coupling(np.zeros_like(z), lambda: factor, lambda direction: factor @ -(direction @ factor))

    def deviance(self, y: Array, z: Array) -> Array:
        return 2 * self.value(y, z)

    def inverse_link(self, z: Array) -> Array:
        """Return the expected class index."""
        return scipy.special.expit(np.subtract.outer(z, self._get_thresholds())).sum(axis=-1)

    def compute_responses(self, scores: Array) -> Array:
        boundaries = np.r_[-np.inf, self._get_thresholds(), np.inf]
        classes = np.arange(len(boundaries) - 1).reshape(-1, *[1] * (scores.ndim - 1))
        return np.exp(-self._compute_losses(classes, boundaries, scores))

    def get_descent_direction(self, y: Array) -> Array:
        return 1.0 * (y == self._max_class) - (y == 0)

    def _get_thresholds(self) -> Sequence[float]:
        if self.thresholds is None:
            raise ValueError("this Ordinal loss has no thresholds yet; use the `loss` of its solution")
        return self.thresholds

    def _encode_classes(self, y: Array) -> Array:
        """Return each row's class. Under free thresholds, only classes of positive weight are numbered."""
        classes = y.astype(int)
        if self.thresholds is not None:
            return classes
        return np.maximum(np.cumsum(np.bincount(classes, self._weight) > 0) - 1, 0)[classes]

    def _get_boundaries(self, y: Array, z: Array) -> tuple[Array, Array]:
        """Return each row's class, and the given or optimal thresholds between −∞ and +∞."""
        classes = self._encode_classes(y)
        if self.thresholds is not None:
            return classes, np.r_[-np.inf, self.thresholds, np.inf]
        if self._weight is None:
            return classes, self._solve_thresholds(classes, z, np.ones(len(z)))
        # A Newton step requests the value and its derivatives at the same scores.
        scores, boundaries = vars(self)["_last_thresholds"]
        if not np.array_equal(z, scores):
            boundaries = self._solve_thresholds(classes, z, self._weight)
            vars(self)["_last_thresholds"] = z.copy(), boundaries
        return classes, boundaries

    def _solve_thresholds(self, classes: Array, z: Array, weight: Array) -> Array:
        """Return the optimal boundaries for the scores z, by a damped Newton method."""
        totals = np.bincount(classes, weight)
        logits = np.log(np.cumsum(totals)[:-1]) - np.log(np.cumsum(totals[::-1])[-2::-1])
        mean = weight @ z / totals.sum()
        # The marginal logits shrink by about this factor when the scores vary.
        scale = np.sqrt(1 + 0.35 * (weight @ (z - mean) ** 2) / totals.sum())
        boundaries = np.r_[-np.inf, mean + scale * logits, np.inf]
        for _ in range(MAX_NEWTON_STEPS):
            gradient, hessian = _differentiate_thresholds(classes, boundaries, z, weight)
            # It bounds a step where the loss is linear, and keeps the system nonsingular.
            damping = np.abs(gradient) / (10 * scale) + 1e-14 * hessian.diagonal() + 1e-300
            step = np.pad(np.linalg.solve(hessian + np.diag(damping), -gradient), 1)
            length = np.abs(step).max() / np.diff(boundaries).min(initial=1)
            if not length > STEP_TOLERANCE:
                return boundaries + step
            if length > LOCAL_STEP_THRESHOLD:
                cost = weight @ self._compute_losses(classes, boundaries, z)
                while (np.diff(boundaries + step) < 0).any():
                    step /= 2
                while weight @ self._compute_losses(classes, boundaries + step, z) > cost:
                    step /= 2
            boundaries = boundaries + step
        return boundaries

    def _compute_losses(self, classes: Array, boundaries: Array, z: Array) -> Array:
        tails = np.logaddexp(0, z - boundaries[classes + 1]) + np.logaddexp(0, boundaries[classes] - z)
        return tails + _compute_gap_costs(np.diff(boundaries))[classes]


def _differentiate_thresholds(
    classes: Array, boundaries: Array, z: Array, weight: Array
) -> tuple[Array, Array]:
    """Return the gradient and the Hessian of the summed loss in its thresholds."""

    def sum_by_class(values: Array | float) -> Array:
        return np.bincount(classes, weight * values)

    above, below = _compute_tails(classes, boundaries, z)
    gaps = np.maximum(np.diff(boundaries), MIN_THRESHOLD_GAP)
    odds = np.exp(-gaps) / -np.expm1(-gaps)
    gap_slopes = sum_by_class(1.0) * odds
    gradient = np.diff(gap_slopes) + sum_by_class(below)[1:] - sum_by_class(above)[:-1]
    diagonal = sum_by_class(below * (1 - below))[1:] + sum_by_class(above * (1 - above))[:-1]
    differences = np.diff(np.eye(len(gaps)), axis=0)
    return gradient, np.diag(diagonal) + differences * gap_slopes * (1 + odds) @ differences.T


def _compute_tails(classes: Array, boundaries: Array, z: Array) -> Array:
    """Return the probabilities of a higher and of a lower class than each row's, as (2, rows)."""
    return scipy.special.expit([z - boundaries[classes + 1], boundaries[classes] - z])


def _compute_gap_costs(gaps: Array) -> Array:
    return -np.log(-np.expm1(-np.maximum(gaps, MIN_THRESHOLD_GAP)))
