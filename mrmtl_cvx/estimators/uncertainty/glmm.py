"""The unpenalized fixed effects of a generalized linear mixed model, with cluster-robust errors.

The scores are z = offset + X β + Z b_task + U u, with b ~ N(0, Σ) and a variance for each block of u.
Variances are estimated by REML, through MacKay's fixed point. Under a link, the slope and the curvature of
the loss are averaged over each score's posterior (Ormerod and Wand 2012), which removes most of the
attenuation that penalized quasi-likelihood has in small tasks.

The variance of an estimate is the sum of the tasks' squared influences, each corrected for its leverage, with
Satterthwaite degrees of freedom (Bell and McCaffrey 2002). So it needs neither the right Σ nor equal noise.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ...modeling.data import build_design_matrix
from ...optimization.fast.linalg.iterations import run_conjugate_gradient
from ..mixed_model.posterior import compute_row_variances
from ..preprocessing.training_data import TrainingData

type Derivatives = Callable[[Array], tuple[Array, Array]]  # From scores to slopes and Fisher information.

MAX_ITERATIONS = 25
TOLERANCE = 0.01  # On the typical change of an estimate and its standard error, in standard errors.
CG_REDUCTION = 1e-6  # Tight, since the information of a column that is constant within levels cancels.
MAX_CG_ITERATIONS = 500
MAX_SCORE_STEP = 2.0  # Keeps Fisher scoring from overshooting under an exponential link.
LINK_PRIOR_PRECISION = 0.01  # Of standardized effects. It matters only where classes are separable.
MIN_RELATIVE_VARIANCE = 1e-10  # Of the targets' variance; keeps the equations of an exact fit solvable.
MIN_NOISE_RATIO = (
    1e-8  # To the largest variance. Below it, eliminating the random effects cancels all digits.
)
MAX_LEVERAGE = 0.999  # Above it, a task's residuals show nothing of its influence.
MIN_TASKS_PER_COLUMN = (
    15  # With fewer, estimated correlations overfit the tasks, and the errors are too small.
)
MIN_TASKS_PER_SCORE = 10  # With fewer, an adjusted R² is mostly noise.
MIN_UNEXPLAINED_FRACTION = 0.5  # A lower one comes from a few outlying tasks.
QUADRATURE = np.polynomial.hermite_e.hermegauss(7)


class Design(NamedTuple):
    """The columns of the model, for the rows of a `TrainingData` whose Z has the random slopes.

    Attributes:
        X: (rows, effects), standardized and of full column rank.
        U: (rows, levels), the indicators of the grouping factors.
        blocks: the number of each level's factor, from 0.
    """

    X: Array
    U: sp.csr_array
    blocks: Array


class Contrasts(NamedTuple):
    """Estimates of linear functions of β, and then of each level of u.

    Attributes:
        influences: (tasks, functions of β), whose squares sum to the cluster-robust variance.
        variances: the remaining variance, which the model supplies.
    """

    estimates: Array
    influences: Array
    variances: Array
    dof: Array


def fit_contrasts(
    data: TrainingData,
    design: Design,
    matrix: Array,
    derivatives: Derivatives | None,
    scores: Array,
    has_dispersion: bool,
) -> Contrasts:
    """Fit the model, and return the estimates of `matrix` @ β and of the levels.

    Args:
        derivatives: those of the negative log likelihood, or None for least squares on `data.Y[0]`.
        scores: under a link, the scores at which the iteration starts.
        has_dispersion: whether the noise variance is estimated, and not 1.
    """
    regression = MixedRegression(data, design, derivatives, scores, has_dispersion)
    regression.fit()
    return regression.estimate_contrasts(matrix)


class MixedRegression:
    """Henderson's equations, from which the tasks' effects and then the levels' are eliminated."""

    def __init__(
        self,
        data: TrainingData,
        design: Design,
        derivatives: Derivatives | None,
        scores: Array,
        has_dispersion: bool,
    ) -> None:
        self.data = data
        self.design = design
        self.derivatives = derivatives
        self.scores = scores
        self.has_dispersion = has_dispersion
        self.task_design = build_design_matrix(sp.csr_array(data.Z), data.index, len(data.tasks))
        self.score_variances = np.zeros(len(scores))
        self._linearize_loss()
        unit = (
            1.0 if derivatives else data.row_fractions @ (self.target - data.row_fractions @ self.target) ** 2
        )
        self.min_variance = MIN_RELATIVE_VARIANCE * (unit or 1.0)
        self.noise = unit or 1.0
        # One task has no variance between tasks to estimate.
        variance = self.noise / data.Z.shape[1] if len(data.tasks) > 1 else self.min_variance
        self.root = np.sqrt(variance) * np.eye(data.Z.shape[1])
        self.level_precisions = np.full(len(design.blocks), 1 / self.noise)
        self.effect_precision = LINK_PRIOR_PRECISION if derivatives else 0.0
        self.level_regression = np.zeros((len(design.blocks), design.X.shape[1] + 1))

    def fit(self) -> None:
        """Estimate a diagonal Σ, and then, given enough tasks, a full one that is shrunk towards it."""
        self._solve_equations()
        self._iterate_updates(None)
        if 1 < len(self.root) <= len(self.data.tasks) / MIN_TASKS_PER_COLUMN:
            self._iterate_updates(self.root)

    def _iterate_updates(self, prior_root: Array | None) -> None:
        """Alternate between the variances and the effects until the estimates stop changing."""
        for _ in range(MAX_ITERATIONS):
            previous = self.effects, np.sqrt(self.covariance.diagonal())
            self._update_variances(prior_root)
            if self.derivatives:
                self._update_scores()
                self._linearize_loss()
            self._solve_equations()
            errors = np.sqrt(self.covariance.diagonal())
            changes = np.subtract((self.effects, errors), previous) / errors
            if np.sum(changes**2) <= len(errors) * TOLERANCE**2:
                break

    def _linearize_loss(self) -> None:
        """Form the sums of the weighted least-squares problem at the current scores."""
        data = self.data
        self.weight = data.weight
        self.target = data.Y[0] - data.offset
        if self.derivatives:
            nodes, weights = QUADRATURE
            values = [self.derivatives(self.scores + node * np.sqrt(self.score_variances)) for node in nodes]
            slope, information = np.average(values, axis=0, weights=weights)
            self.weight = data.weight * information
            self.target = self.scores - data.offset - slope / information
        columns = np.c_[self.design.X, self.target]
        weighted = columns * self.weight[:, None]
        weighted_levels = sp.diags_array(self.weight) @ self.design.U
        self.sums = (
            data.compute_grams(self.weight),
            (self.task_design.T @ weighted).reshape(len(data.tasks), data.Z.shape[1], -1),
            sp.csr_array(self.task_design.T @ weighted_levels).tobsr((data.Z.shape[1], 1)),
            columns.T @ weighted,
            self.design.U.T @ weighted,
            sp.csr_array(self.design.U.T @ weighted_levels),
        )

    def _solve_equations(self) -> None:
        # A pair of letters is a weighted product; X has the target as its last column.
        ZZ, ZX, ZU, XX, UX, UU = (item / self.noise for item in self.sums)
        rounding_error = 1e-14 * XX[:-1, :-1].trace()
        A = self.root
        self.whitened_posteriors = np.linalg.inv(np.eye(len(A)) + A.T @ ZZ @ A)
        gains = self.whitened_posteriors @ A.T
        self.posteriors = A @ gains
        task_regression = np.concatenate(self.posteriors @ ZX)
        UX = UX - ZU.T @ task_regression
        XX = XX - np.concatenate(ZX).T @ task_regression - self._solve_levels(ZU, UU, UX)
        values, vectors = np.linalg.eigh(XX[:-1, :-1])
        self.covariance = vectors / (np.maximum(values, rounding_error) + self.effect_precision) @ vectors.T
        self.effects = self.covariance @ XX[:-1, -1]
        combination = np.r_[-self.effects, 1]
        self.levels = self.level_regression @ combination
        self.whitened_regression = gains @ (ZX - (ZU @ self.level_regression).reshape(ZX.shape))
        self.level_loadings = _multiply_blocks(gains, ZU)
        task_effects = self.whitened_regression @ combination @ A.T
        self.residuals = self.target - self.design.X @ self.effects - self.design.U @ self.levels
        self.residuals -= self.task_design @ task_effects.ravel()

    def _solve_levels(self, ZU: sp.bsr_array, UU: sp.csr_array, UX: Array) -> Array:
        """Regress X on the levels, from the last solution, and return the products of X that they explain."""
        UZ = sp.csr_array(ZU.T)
        shifts = _multiply_blocks(self.posteriors, ZU)
        self.level_variances = 1 / (UU.diagonal() - (UZ.T * shifts).sum(axis=0) + self.level_precisions)
        variances = self.level_variances[:, None]

        def apply_hessian(V: Array) -> Array:
            return UU @ V - UZ @ (shifts @ V) + self.level_precisions[:, None] * V

        residual = UX - apply_hessian(self.level_regression)
        floor = CG_REDUCTION**2 * np.sum(variances * UX**2)
        if np.sum(variances * residual**2) > floor:
            precondition = partial(np.multiply, variances)
            step = run_conjugate_gradient(apply_hessian, precondition, residual, 0, MAX_CG_ITERATIONS, floor)[
                0
            ]
            self.level_regression = self.level_regression + step
            residual -= apply_hessian(step)
        return UX.T @ self.level_regression + self.level_regression.T @ residual  # Its error is second order.

    def _compute_evidence(self) -> tuple[Array, Array]:
        """Return the degrees of freedom of the whitened task effects, as a matrix, and of each level."""
        regression = self.whitened_regression[..., :-1]
        consumed = np.tensordot(regression @ self.covariance, regression, ((0, 2), (0, 2)))
        by_levels = (self.level_loadings**2 @ self.level_variances).reshape(len(regression), -1).sum(axis=0)
        resolution = (np.eye(len(self.root)) - self.whitened_posteriors).sum(axis=0)
        level_evidence = 1 - self.level_precisions * self._compute_level_variances()
        return resolution - consumed - np.diag(by_levels), np.maximum(level_evidence, 0)

    def _compute_level_variances(self) -> Array:
        regression = self.level_regression[:, :-1]
        return self.level_variances + np.vecdot(regression @ self.covariance, regression)

    def _update_variances(self, prior_root: Array | None) -> None:
        A = self.root
        evidence, level_evidence = self._compute_evidence()
        if self.has_dispersion:
            dof = self.data.weight.sum() - len(self.effects) - evidence.trace() - level_evidence.sum()
            noise = (self.weight @ self.residuals**2 + 1e-6 * self.noise) / (max(dof, 0) + 1e-6)
            largest = np.r_[np.sum(A**2), 1 / self.level_precisions].max() * self.weight.mean()
            self.noise = max(noise, self.min_variance, MIN_NOISE_RATIO * largest)
        blocks = self.design.blocks
        squares = np.bincount(blocks, self.levels**2 + 1e-6 / self.level_precisions)
        self.level_precisions = (np.bincount(blocks, level_evidence + 1e-6) / squares)[blocks]

        deviations = self.whitened_regression @ np.r_[-self.effects, 1]
        scatter = deviations.T @ deviations
        if prior_root is None:
            change = np.diag(np.sqrt((scatter.diagonal() + 0.01) / (evidence.diagonal().clip(0) + 0.01)))
        else:
            prior_root = np.linalg.solve(A, prior_root)
            values, vectors = np.linalg.eigh(evidence)
            shrinkage = vectors / np.sqrt(np.maximum(values, 0) + len(A)) @ vectors.T
            change = shrinkage @ np.linalg.cholesky(scatter + len(A) * prior_root @ prior_root.T)
        self.root = np.linalg.cholesky(A @ change @ change.T @ A.T + self.min_variance * np.eye(len(A)))

    def _update_scores(self) -> None:
        data = self.data
        step = self.target - self.residuals + data.offset - self.scores
        self.scores = self.scores + step.clip(-MAX_SCORE_STEP, MAX_SCORE_STEP)
        variances = compute_row_variances(data.Z, self.posteriors, data.index)
        variances += self.design.U**2 @ self.level_variances
        self.score_variances = (self.score_variances + variances) / 2  # Undamped, they may oscillate.

    def estimate_contrasts(self, matrix: Array) -> Contrasts:
        evidence, level_evidence = self._compute_evidence()
        level_regression = self.level_regression[:, :-1]
        X = self.design.X - self.design.U @ level_regression
        task_regression = np.concatenate(self.root @ self.whitened_regression[..., :-1])
        solved = (X - self.task_design @ task_regression) * (self.weight / self.noise)[:, None]
        blocks = self.design.blocks
        factor_dof = np.bincount(blocks, level_evidence) ** 2 / np.bincount(blocks) + 1e-300
        task_dof = evidence.trace() / len(evidence) if len(self.data.tasks) > 1 else len(X) - X.shape[1]
        influences = []
        variances = []
        dof = []
        for vector in matrix @ self.covariance:
            influence, unobserved, robust_dof = self._compute_influences(X, solved @ vector, vector)
            if self.derivatives:
                influence *= self._compute_inflation(influence)
            between_levels = np.bincount(blocks, self.level_precisions * (level_regression @ vector) ** 2)
            parts = np.r_[
                influence @ influence, unobserved, self.effect_precision * vector @ vector, between_levels
            ]
            influences.append(influence)
            variances.append(parts[1:].sum())
            fractions = parts / (parts.sum() or 1)
            parts_dof = np.r_[robust_dof, max(task_dof, 1e-6), np.inf, factor_dof]
            dof.append(1 / (fractions**2 @ (1 / parts_dof) + 1e-300))
        return Contrasts(
            np.r_[matrix @ self.effects, self.levels],
            np.transpose(influences),
            np.r_[variances, self._compute_level_variances()],
            np.r_[dof, np.full(len(blocks), np.inf)],
        )

    def _compute_inflation(self, influences: Array) -> float:
        """Return the factor on a standard error for the error of Σ, which moves the effects under a link.

        By the information equality it is 1/√(1 − R²), with R² that of the influences on the scores of Σ.
        """
        v = self.whitened_regression @ np.r_[-self.effects, 1]
        P = self.whitened_posteriors
        scores = np.c_[v[:, :-1] * v[:, -1:] + P[:, -1, :-1], v**2 + P.diagonal(axis1=1, axis2=2) - 1]
        task_count, score_count = scores.shape
        if task_count < MIN_TASKS_PER_SCORE * score_count or not influences.any():
            return 1.0
        residuals = influences - scores @ np.linalg.lstsq(scores, influences)[0]
        unexplained = residuals @ residuals / (influences @ influences) / (1 - score_count / task_count)
        return float(np.clip(unexplained, MIN_UNEXPLAINED_FRACTION, 1) ** -0.5)

    def _compute_influences(self, X: Array, row_weights: Array, vector: Array) -> tuple[Array, float, float]:
        """Return one estimate's influences, its variance in tasks of full leverage, and the former's dof.

        Args:
            X: the fixed columns, less their regression on the levels.
            row_weights: the estimate's weight on each target, V⁻¹ X `vector`.
        """
        index = self.data.index
        aggregation = sp.csc_array(
            (row_weights, index, np.arange(len(X) + 1)), (len(self.data.tasks), len(X))
        )
        loadings = aggregation @ X
        expected = loadings @ vector
        fitted = np.vecdot(loadings @ self.covariance, loadings)
        leverage = fitted + (aggregation @ self.design.U) ** 2 @ self.level_variances
        is_observed = leverage < MAX_LEVERAGE * expected
        inflation = np.divide(expected, expected - leverage, np.zeros(len(expected)), where=is_observed)
        influences = (
            np.sqrt(inflation)
            * np.bincount(index, X @ vector * self.weight * self.residuals, len(expected))
            / self.noise
        )
        overlap = (loadings.T * inflation) @ loadings @ self.covariance
        observed = expected[is_observed]
        squares = observed @ observed + np.sum(overlap * overlap.T) - np.sum((inflation * fitted) ** 2)
        return influences, expected[~is_observed].sum(), observed.sum() ** 2 / squares if squares > 0 else 1.0


def _multiply_blocks(blocks: Array, matrix: sp.bsr_array) -> sp.csr_array:
    """Multiply `matrix` by the block-diagonal matrix of the square `blocks`."""
    if not matrix.nnz:
        return sp.csr_array(matrix.shape)
    positions = np.arange(len(blocks) + 1)
    return sp.csr_array(sp.bsr_array((blocks, positions[:-1], positions)) @ matrix)
