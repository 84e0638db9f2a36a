"""The multinomial loss, which couples the scores of all classes of an observation."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array, check_rows
from .loss_types import Coupling, Loss, SmoothLoss


@dataclass(frozen=True)
class Multinomial(SmoothLoss):
    """`log Σ exp(z_k) − z_y`, for an observation of class y with a score z_k for each class.

    A problem has one block of rows for each class, with y = +1 at the observed class and −1 at the others.
    `Problem.from_classes` builds them. The rows of an observation share its loss equally.

    Attributes:
        n_classes: the number of blocks, which a problem sets from its y.
    """

    n_classes: int | None = None

    binary = True

    @property
    def is_elementwise(self) -> bool:
        return False

    def bind_rows(self, y: Array, weight: Array) -> Loss:
        observation_count = int(np.count_nonzero(y > 0))
        is_stacked = 0 < observation_count < len(y) and len(y) % observation_count == 0
        if not is_stacked or ((split_classes(y, y) > 0).sum(axis=0) != 1).any():
            raise ValueError(
                "the Multinomial loss needs one block of rows for each class, with y = +1 in exactly one "
                "block for each observation; use Problem.from_classes"
            )
        is_equal = (split_classes(y, weight) == weight[:observation_count]).ravel()
        check_rows("sample_weight", weight, is_equal, "equal for all classes of an observation")
        return replace(self, n_classes=len(y) // observation_count)

    def check_targets(self, y: Array) -> None:
        check_rows("y", y, self.accepts(y), "-1 or +1 for the Multinomial loss (see Problem.from_classes)")

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        is_observed = split_classes(y, y) > 0
        scores = cp.reshape(z, is_observed.shape, order="C")
        losses = cp.log_sum_exp(scores, axis=0) - cp.sum(cp.multiply(1.0 * is_observed, scores), axis=0)
        return cp.hstack([losses / len(is_observed)] * len(is_observed))

    def value(self, y: Array, z: Array) -> Array:
        scores = split_classes(y, z)
        scores = scores - scores.max(axis=0)
        losses = np.log(np.exp(scores).sum(axis=0)) - (scores * (split_classes(y, y) > 0)).sum(axis=0)
        return np.tile(losses / len(scores), len(scores))

    def slope(self, y: Array, z: Array) -> Array:
        is_observed = split_classes(y, y) > 0
        others = self.inverse_link(split_classes(y, z)) * ~is_observed
        return (others - is_observed * others.sum(axis=0)).ravel()  # Avoids the cancellation in p − 1.

    def curvature(self, y: Array, z: Array) -> Array:
        probabilities = self.inverse_link(split_classes(y, z)).ravel()
        return probabilities * (1 - probabilities)

    def build_coupling(self, y: Array, z: Array, row_weights: Array) -> Coupling:
        probabilities = self.inverse_link(split_classes(y, z))
        roots = np.sqrt(row_weights).reshape(probabilities.shape) * probabilities

        def apply_coupling(direction: Array) -> Array:
            products = roots * direction.reshape(roots.shape)
            return (roots * (products - products.sum(axis=0))).ravel()

        return Coupling(
            roots.ravel() ** 2, lambda: sp.vstack(list(map(sp.diags_array, roots))), apply_coupling
        )

    def inverse_link(self, z: Array) -> Array:
        """Return the probabilities for scores whose first axis is over the classes."""
        odds = np.exp(z - z.max(axis=0))
        return odds / odds.sum(axis=0)

    def compute_responses(self, scores: Array) -> Array:
        return self.inverse_link(scores)

    def apply_link(self, mean: Array | float) -> Array:
        return np.log(np.maximum(mean, np.finfo(float).tiny))


def split_classes(y: Array, values: Array) -> Array:
    """Reshape one value per row of a multinomial problem to (classes, observations)."""
    return values.reshape(-1, np.count_nonzero(y > 0))
