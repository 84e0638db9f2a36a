"""The rows of one output, approximated by weighted least squares.

A link is handled by penalized quasi-likelihood (Breslow and Clayton 1993), and outliers by Huber's weights
with his Proposal 2 for the scale (Huber 1964).
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._utils.validation import Array
from ...modeling.data import Data
from ...modeling.terms.losses import MAX_SCORE, SmoothLoss
from ..preprocessing.training_data import compute_cross_products, stack_rows

SCORE_MARGIN = 10.0  # Beyond it, a probability or a count is practically zero.
MAX_CURVATURE_RATIO = 20.0  # Of observed to expected curvature. Beyond it, a scoring step overshoots.
HUBER_THRESHOLD = 2.0  # In standard deviations.
HUBER_VARIANCE = 0.92  # The variance of a standard normal that is clipped at HUBER_THRESHOLD.


class NormalEquations(NamedTuple):
    """Each row's working weight H and target t, and each task's XᵀHX, XᵀHt and tᵀHt."""

    grams: Array
    moments: Array
    squares: Array
    weight: Array
    target: Array

    def transform_grams(self, root: Array, factors: Array) -> Array:
        """Return rootᵀ XᵀHX root for each task, times its entry in the column `factors`."""
        right_products = (self.grams.reshape(-1, len(root)) @ root).reshape(self.grams.shape)
        return root.T @ right_products * factors[:, :, None]

    def compute_squared_scores(self, coefficients: Array) -> Array:
        return np.einsum("ti,ti->t", coefficients, np.matvec(self.grams, coefficients))

    def compute_residual_squares(self, coefficients: Array) -> Array:
        products = np.einsum("ti,ti->t", coefficients, self.moments)
        return np.maximum(self.squares + self.compute_squared_scores(coefficients) - 2 * products, 0)


class Likelihood:
    """Rows that are grouped by task. Their last column is the intercept if there is one.

    Args:
        y, offset: these replace those of `data`, so that outputs can share rows.
        counts: each task's number of observations, which compressed rows do not show.
        loss: the squared loss, or one with a link.
        initial_targets: winsorized targets for the first iteration, which make the fit robust.
    """

    def __init__(
        self,
        data: Data,
        y: Array,
        offset: Array,
        counts: Array,
        loss: SmoothLoss,
        intercept: bool,
        initial_targets: Array | None,
    ) -> None:
        self.rows = rows = copy(stack_rows(data))
        rows.y = y[rows.source]
        rows.offset = offset[rows.source]
        self.counts = counts
        self.loss = loss
        self.index = data.index[rows.source]
        self.slopes = slice(rows.shape[1] - intercept)
        self.is_robust = initial_targets is not None
        self.is_quadratic = loss.least_squares and not self.is_robust
        self._initial_targets = rows.y if initial_targets is None else initial_targets[rows.source]

    @cached_property
    def initial_equations(self) -> NormalEquations:
        """Those of the first iteration, which are final if `is_quadratic`."""
        if self.loss.least_squares:
            return self._sum_rows(self.rows.weight, self._initial_targets)
        return self._linearize_at_scores(self._initial_scores[0])

    def compute_normal_equations(self, scores: Array, noise: Array) -> NormalEquations:
        """Return those of the least-squares approximation at the rows' `scores`, which exclude the offset."""
        rows = self.rows
        if self.is_robust:
            limits = self._compute_outlier_thresholds(noise)
            return self._sum_rows(rows.weight * limits / np.maximum(np.abs(rows.y - scores), limits), rows.y)
        _, low, high = self._initial_scores
        return self._linearize_at_scores((scores + rows.offset).clip(low, high))

    def linearize_loss(self, coefficients: Array | None, noise: Array) -> NormalEquations:
        if coefficients is None or self.is_quadratic:
            return self.initial_equations
        return self.compute_normal_equations(self.rows.matvec(coefficients), noise)

    def measure_step(self, step: Array) -> Array:
        """Return how far a step in the coefficients moves each row's score."""
        return np.abs(self.rows.matvec(step))

    def replace_target(self, equations: NormalEquations, target: Array) -> NormalEquations:
        return self._sum_rows(equations.weight, target, equations.grams)

    def compute_clipped_squares(self, scores: Array, noise: Array) -> Array:
        """Return each task's robust sum of squared residuals."""
        clipped = np.minimum(np.abs(self.rows.y - scores), self._compute_outlier_thresholds(noise))
        return self._sum_by_task(self.rows.weight * clipped**2) / HUBER_VARIANCE

    def _linearize_at_scores(self, z: Array) -> NormalEquations:
        rows = self.rows
        # Fisher scoring: the curvature at the expected target is positive even if the observed one is not.
        curvature = self.loss.compute_information(z) + np.finfo(float).tiny
        if not self.loss.categorical:
            curvature = np.maximum(curvature, self.loss.curvature(rows.y, z) / MAX_CURVATURE_RATIO)
        return self._sum_rows(
            rows.weight * curvature, z - rows.offset - self.loss.slope(rows.y, z) / curvature
        )

    def _sum_rows(self, weight: Array, target: Array, grams: Array | None = None) -> NormalEquations:
        if grams is None:
            grams = compute_cross_products(self.rows, weight)
        weighted = weight * target
        squares = self._sum_by_task(weighted * target)
        return NormalEquations(grams, self.rows.rmatvec(weighted), squares, weight, target)

    @cached_property
    def _initial_scores(self) -> tuple[Array, float, float]:
        """The scores at which reweighting starts, and the bounds that keep it from diverging."""
        rows = self.rows
        if self.loss.binary:
            return np.zeros_like(rows.y), -SCORE_MARGIN, SCORE_MARGIN
        z = self.loss.apply_link(rows.y)
        level = np.average(rows.offset, weights=rows.weight)
        finite = np.r_[z[(np.abs(z) < MAX_SCORE - 1) & (rows.weight > 0)], level]
        start = z.clip(finite.min() - 1, finite.max() + 1)
        return start, finite.min() - SCORE_MARGIN, min(z.max() + 1, finite.max() + SCORE_MARGIN)

    def _compute_outlier_thresholds(self, noise: Array) -> Array:
        return HUBER_THRESHOLD * np.sqrt(noise)[self.index]

    def _sum_by_task(self, values: Array) -> Array:
        return np.bincount(self.index, values, len(self.counts))
