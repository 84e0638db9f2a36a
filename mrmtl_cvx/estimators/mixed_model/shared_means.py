"""The centre and the effects of shared columns, by generalized least squares.

The tasks' deviations are eliminated exactly, and so are the dense columns: the centre, numbers and small
categories. The levels of large categories are found by conjugate gradients, in time linear in the rows.
"""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ...modeling.data import build_design_matrix
from ...optimization.fast.linalg.iterations import run_conjugate_gradient
from ..preprocessing.scaler import MAX_NARROW_FEATURES, scale_matrix
from ..preprocessing.training_data import compute_cross_products
from .estimates import Effects, Estimate, MeanUpdate
from .likelihood import Likelihood, NormalEquations
from .means import CENTRE_DOF, INITIAL_CENTRE_VARIANCE
from .variances import MIN_VARIANCE, shrink_variances

NUMERIC = -1  # The block of the slopes and the shared numbers.
INTERCEPT = -2
MAX_DENSE_LEVELS = 20  # More levels are nearly independent of the centre, so their diagonal suffices.
CG_REDUCTION = 1e-3  # A fold starts at the effects of all rows, and must retain nothing of its test rows.
MAX_CG_ITERATIONS = 200
DIAGONAL_INFLATION = 1e-12  # Keeps collinear columns invertible when the noise is almost zero.
LEVEL_DOF = 0.01  # The weight of a category's previous variance, which remains if its levels are unobserved.


class SharedMeanModel:
    """The effects are one vector: the centre, and then the standardized shared `columns`.

    Args:
        blocks: for each shared column, the number of its category, or NUMERIC.
    """

    def __init__(self, likelihood: Likelihood, columns: sp.csr_array, blocks: Array) -> None:
        self.likelihood = likelihood
        rows = likelihood.rows
        self.width = rows.shape[1]
        centre_blocks = np.full(self.width, INTERCEPT)
        centre_blocks[likelihood.slopes] = NUMERIC
        self.blocks = np.r_[centre_blocks, blocks]
        self.columns = columns[rows.source]
        is_dense = _mask_dense_columns(blocks)
        self.is_dense = np.r_[np.ones(self.width, dtype=bool), is_dense]
        features = np.concatenate([X.reshape(-1, self.width) for _, X, _ in rows.stacks])
        self.dense = np.hstack([features, self.columns[:, is_dense].toarray()])
        self.sparse = self.columns[:, ~is_dense]

    def initialize_effects(self, task_variances: Array) -> Effects:
        """Start each category at the variance of the tasks' intercepts."""
        numeric_variance = max(INITIAL_CENTRE_VARIANCE, task_variances[-1])
        variances = np.where(self.blocks < 0, numeric_variance, task_variances[-1])
        return Effects(np.zeros(len(variances)), variances)

    def compute_scores(self, coefficients: Array, effects: Effects) -> Array:
        return self.likelihood.rows.matvec(coefficients) + self.columns @ effects.values[self.width :]

    def update_effects(self, current: Estimate, equations: NormalEquations, posterior: Array) -> MeanUpdate:
        """Fit the effects, given the posterior of each task's v_t. Σ must be diagonal."""
        likelihood = self.likelihood
        rows = likelihood.rows
        is_dense = self.is_dense
        prior_variances = current.effects.prior_variances
        weight = equations.weight / current.noise[likelihood.index]
        units = current.root.diagonal()
        task_priors = np.outer(current.basis_factors, units) ** 2
        covariances = posterior * np.outer(units, units) * current.basis_factors[:, None, None] ** 2

        def fit_deviations(target: Array) -> Array:
            return np.matvec(covariances, rows.rmatvec(weight * target))

        # Each dense column is regressed on the deviations. Its residuals give a positive definite system.
        column_fits = covariances @ compute_cross_products(rows, weight, self.dense)
        residuals = self.dense.copy()
        for tasks, X, span in rows.stacks:
            residuals[span] -= (X @ column_fits[tasks]).reshape(-1, residuals.shape[1])
        column_fits = (column_fits / np.sqrt(task_priors)[:, :, None]).reshape(task_priors.size, -1)
        root_weight = np.sqrt(weight)
        residuals *= root_weight[:, None]
        information = residuals.T @ residuals + column_fits.T @ column_fits
        information += np.diag(1 / prior_variances[is_dense] + DIAGONAL_INFLATION * information.diagonal())
        covariance = np.linalg.inv(information)

        def apply_precision(target: Array) -> Array:
            """Multiply by the inverse covariance of the rows under the deviations and the dense effects."""
            dense_fit = residuals @ (covariance @ (root_weight * target @ residuals))
            return weight * (target - rows.matvec(fit_deviations(target))) - root_weight * dense_fit

        values = current.effects.values.copy()
        variances = np.empty(len(values))
        variances[is_dense] = covariance.diagonal()
        consumed = np.vecdot(column_fits @ covariance, column_fits)
        target = equations.target
        if not is_dense.all():
            S = self.sparse
            precisions = 1 / prior_variances[~is_dense]
            level_variances, level_consumed = self._compute_level_variances(weight, covariances, precisions)
            variances[~is_dense] = level_variances
            consumed += level_consumed / task_priors.ravel()
            levels = values[~is_dense]
            levels += run_conjugate_gradient(
                lambda x: apply_precision(S @ x) @ S + precisions * x,
                lambda r: level_variances * r,
                apply_precision(target - S @ levels) @ S - precisions * levels,
                CG_REDUCTION,
                MAX_CG_ITERATIONS,
            )[0]
            values[~is_dense] = levels
            target = target - S @ levels
        values[is_dense] = np.linalg.solve(information, root_weight * target @ residuals)

        deviations = fit_deviations(target - self.dense @ values[is_dense])
        dof = 1 - variances / prior_variances
        changes = self.columns @ (values - current.effects.values)[self.width :]
        return MeanUpdate(
            Effects(values, self._update_variances(values**2, dof, prior_variances), dof.sum(), variances),
            likelihood.replace_target(equations, equations.target - self.columns @ values[self.width :]),
            values[: self.width] / units,
            deviations / units,
            np.diag(consumed.reshape(task_priors.shape).sum(axis=0)),
            weight @ changes**2,
        )

    @cached_property
    def _transposed_design(self) -> sp.csr_array:
        """The map from one value per row to its products with each task's features."""
        features = sp.csr_array(self.dense[:, : self.width])
        return build_design_matrix(features, self.likelihood.index, len(self.likelihood.counts)).T.tocsr()

    def _compute_level_variances(
        self, weight: Array, covariances: Array, precisions: Array
    ) -> tuple[Array, Array]:
        """Return the sparse effects' variances, as if independent, and what they add to the deviations'."""
        weighted = scale_matrix(self.sparse, weight[:, None])
        cross = self._transposed_design @ weighted
        indices = np.arange(len(covariances) + 1)
        fits = sp.bsr_array((covariances, indices[:-1], indices)).tocsr() @ cross
        information = weight @ self.sparse**2 - (cross * fits).sum(axis=0)
        variances = 1 / (np.maximum(information, 0) + precisions)
        return variances, fits**2 @ variances

    def _update_variances(self, squares: Array, dof: Array, previous: Array) -> Array:
        """Apply MacKay's update, with one variance for each category."""
        variances = previous.copy()
        is_numeric = self.blocks == NUMERIC
        variances[is_numeric] = shrink_variances(squares[is_numeric], dof[is_numeric], CENTRE_DOF)
        is_level = self.blocks >= 0
        blocks = self.blocks[is_level]
        sums = np.bincount(blocks, squares[is_level])[blocks] + LEVEL_DOF * previous[is_level]
        counts = np.bincount(blocks, np.maximum(dof[is_level], 0))[blocks] + LEVEL_DOF
        variances[is_level] = np.maximum(sums / counts, MIN_VARIANCE)
        return variances


def _mask_dense_columns(blocks: Array) -> Array:
    """Select the numbers and the small categories, the smallest first, up to the width of a narrow table."""
    numbers, inverse, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    is_dense = (numbers == NUMERIC) | (sizes <= MAX_DENSE_LEVELS)
    order = np.argsort(sizes, kind="stable")
    is_dense[order] &= np.cumsum((sizes * is_dense)[order]) <= MAX_NARROW_FEATURES
    return is_dense[inverse]
