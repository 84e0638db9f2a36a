"""The tasks' means, m_t = Σ_j Φ_tj b_j, where Φ is a column of ones and any task features.

Each effect b_j has a normal prior with a diagonal covariance, which is estimated from the data.
"""

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ...optimization.fast.linalg.iterations import run_conjugate_gradient
from ..preprocessing.task_features import TaskFeatures
from .estimates import Effects, Estimate, MeanUpdate
from .likelihood import Likelihood, NormalEquations
from .variances import shrink_variances

# From a smaller start, the centre can converge to ignoring two columns of which only the difference matters.
INITIAL_CENTRE_VARIANCE = 1e4
INITIAL_EFFECT_FRACTION = 0.1  # Of the variance between tasks.
# Prior degrees of freedom that shrink a variance towards the others of its kind.
CENTRE_DOF = 20
BLOCK_DOF = 0.6
COLUMN_DOF = 3
# Loose, since each iteration of the mixed model is warm-started from the last.
CG_REDUCTION = 0.01
MAX_CG_ITERATIONS = 50


class MeanModel:
    """The regression of the tasks' coefficients on Φ. The effects have a row for each column of Φ."""

    def __init__(self, likelihood: Likelihood, features: TaskFeatures | None) -> None:
        self.rows = likelihood.rows
        self.slopes = likelihood.slopes
        shape = self.rows.shape
        self.blocks = features.blocks if features else np.empty(0, dtype=int)
        ones = np.ones((shape[0], 1))
        self.design = sp.hstack([ones, features.basis], format="csr") if features else ones
        self.transposed = self.design.T
        self.squares = (self.design**2).T
        self.shape = self.design.shape[1], shape[1]

    def initialize_effects(self, task_variances: Array) -> Effects:
        variances = np.tile(INITIAL_EFFECT_FRACTION * task_variances, (self.shape[0], 1))
        variances[0] = np.maximum(INITIAL_CENTRE_VARIANCE, task_variances)
        return Effects(np.zeros(self.shape), variances)

    def compute_scores(self, coefficients: Array, effects: Effects) -> Array:
        return self.rows.matvec(coefficients)

    def update_effects(self, current: Estimate, equations: NormalEquations, posterior: Array) -> MeanUpdate:
        """Fit the effects, given the posterior of each task's v_t. Their errors count as independent."""
        effects = current.effects
        A = current.root
        tau = current.basis_factors[:, None] ** 2
        scores = np.matvec(posterior, equations.moments @ A) / current.noise[:, None]
        task_count, width = scores.shape
        information = (np.eye(width) - posterior) / tau[:, :, None]
        priors = A.T / effects.prior_variances[:, None] @ A
        summed = (self.squares @ information.reshape(task_count, -1)).reshape(-1, width, width)
        covariances = np.linalg.inv(summed + priors)

        def apply_hessian(B: Array) -> Array:
            return self.transposed @ np.matvec(information, self.design @ B) + np.matvec(priors, B)

        rhs = self.transposed @ scores
        if len(priors) == 1:
            B = np.matvec(covariances, rhs)
        else:
            B = np.linalg.solve(A, effects.values.T).T
            residual = rhs - apply_hessian(B)
            B += run_conjugate_gradient(
                apply_hessian, lambda R: np.matvec(covariances, R), residual, CG_REDUCTION, MAX_CG_ITERATIONS
            )[0]
        dof = 1 - np.einsum("jab,ab->ja", A @ covariances, A) / effects.prior_variances
        sizes = np.maximum(self.squares.sum(axis=1), 1e-300)[:, None, None]
        consumed = (summed @ covariances @ summed / sizes).sum(axis=0)
        values = B @ A.T
        variances = self._update_variances(values**2, dof, effects.prior_variances)
        means = self.design @ B
        deviations = tau * (scores - np.matvec(information, means))
        return MeanUpdate(Effects(values, variances, dof.sum()), equations, means, deviations, consumed)

    def _update_variances(self, squares: Array, dof: Array, previous: Array) -> Array:
        """Apply MacKay's update. A block's variances are the outer product of row and column factors."""
        variances = np.full(self.shape, previous[0, -1])
        variances[0, self.slopes] = shrink_variances(squares[0, self.slopes], dof[0, self.slopes], CENTRE_DOF)
        for block in np.unique(self.blocks):
            rows = 1 + np.flatnonzero(self.blocks == block)
            row_sums = (squares[rows] / previous[rows].mean(axis=0)).sum(axis=1)
            row_factors = shrink_variances(row_sums, dof[rows].sum(axis=1), COLUMN_DOF)
            sums = (squares[rows] / row_factors[:, None]).sum(axis=0)
            counts = dof[rows].sum(axis=0)
            column_factors = shrink_variances(sums, counts, 0.01)
            column_factors[self.slopes] = shrink_variances(sums[self.slopes], counts[self.slopes], BLOCK_DOF)
            variances[rows] = np.outer(row_factors, column_factors)
        return variances
