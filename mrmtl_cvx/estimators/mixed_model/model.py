"""Estimate how tasks differ: a mixed model, w_t = m_t + d_t with d_t ~ N(0, Σ), by empirical Bayes.

The paper's penalty is isotropic, while real tasks differ in a few directions. Mapping the features by a root
of Σ makes the differences isotropic.
"""

import numpy as np

from ..._utils.validation import Array
from .estimates import Estimate
from .likelihood import Likelihood, NormalEquations
from .means import MeanModel
from .shared_means import SharedMeanModel
from .variances import MIN_VARIANCE, estimate_task_variances, shrink_variances

# The most iterations from a cold start. Stopping early regularizes the correlations.
ITERATION_COUNTS = {"pooled": 8, "diagonal": 20, "shrunk": 3, "full": 10}
CORRELATION_DOF = {"shrunk": 1.5, "full": 0.03}  # Prior dof per column that shrink Σ to its diagonal.
DIAGONAL_DOF = 0.05  # Prior dof that shrink each slope's variance towards the others.
OUTLIER_TASK_THRESHOLD = 6.0  # An outlying task's ‖v‖² exceeds four times its expectation by this.
UNPOOLED_BASIS_FACTOR = 30.0  # At this factor, each task is fitted almost independently.
MAX_NOISE_DISCOUNT = 4.0  # Keeps a task with an outlier from explaining it by its coefficients.
MIN_FREE_FRACTION = 0.2  # Of the residual dof. Effects that leave less interpolate, and hide the noise.
TOLERANCE = 1e-4  # On the mean squared change of the scores, as a fraction of the noise.
# The initial differences between tasks, in units of the target.
INITIAL_SLOPE_VARIANCE = 0.2
INITIAL_INTERCEPT_DEVIATION = 0.5


class MixedModel:
    """The iteration for one output. `noise_exponent` is how far each task's noise follows its residuals."""

    def __init__(
        self, likelihood: Likelihood, mean_model: MeanModel | SharedMeanModel, noise_exponent: float
    ) -> None:
        self.likelihood = likelihood
        self.mean_model = mean_model
        self.noise_exponent = noise_exponent

    def initialize_estimate(self, separation: float, root_factor: float = 1.0) -> Estimate:
        """Return a start for targets whose total deviation is `separation` times that within a task."""
        likelihood = self.likelihood
        task_count, width = likelihood.rows.shape
        deviations = np.full(width, INITIAL_INTERCEPT_DEVIATION * separation)
        deviations[likelihood.slopes] = np.sqrt(INITIAL_SLOPE_VARIANCE / width)
        effects = self.mean_model.initialize_effects(deviations**2)
        start = Estimate(effects, np.diag(root_factor * deviations), np.ones(task_count), np.ones(task_count))
        is_overdetermined = likelihood.counts > width
        if task_count == 1 or not likelihood.loss.least_squares or not is_overdetermined.any():
            return start
        # From a small Σ, a task with a far larger effect than the others would be classified as noisy.
        # Only residual degrees of freedom distinguish a large effect from an outlying target.
        factors = np.where(is_overdetermined, UNPOOLED_BASIS_FACTOR, 1.0)
        unpooled = self._update_estimate(start._replace(basis_factors=factors), "diagonal", start.root)
        return start._replace(basis_factors=unpooled.basis_factors, noise=unpooled.noise)

    def fit(self, metric: str, estimate: Estimate, max_iterations: int, tol: float = TOLERANCE) -> Estimate:
        """Improve `estimate`. Σ is fixed if "pooled", and shrunk to its start if "shrunk" or "full"."""
        if metric in CORRELATION_DOF:  # These have no outlying tasks, so Σ must cover every task.
            root = estimate.root * np.sqrt(np.mean(estimate.basis_factors**2))
            estimate = estimate._replace(root=root, basis_factors=np.ones_like(estimate.noise))
        prior_root = estimate.root
        for iteration in range(max_iterations):
            estimate = self._update_estimate(estimate, metric, prior_root)
            if iteration and estimate.change < tol:
                break
        return estimate

    def compute_normal_equations(self, current: Estimate) -> NormalEquations:
        """Return those of the least-squares approximation at `current`."""
        if self.likelihood.is_quadratic or not current.coefficients.size:
            return self.likelihood.initial_equations
        scores = self.mean_model.compute_scores(current.coefficients, current.effects)
        return self.likelihood.compute_normal_equations(scores, current.noise)

    def _update_estimate(self, current: Estimate, metric: str, prior_root: Array) -> Estimate:
        """Apply one update Σ ← scatter / evidence (MacKay 1992), in coordinates where Σ = I."""
        likelihood = self.likelihood
        A = current.root
        identity = np.eye(len(A))
        equations = self.compute_normal_equations(current)
        precision = 1 / current.noise
        tau = current.basis_factors[:, None] ** 2
        posterior = np.linalg.inv(equations.transform_grams(A, tau * precision[:, None]) + identity)
        effects, equations, means, deviations, consumed, shared_change = self.mean_model.update_effects(
            current, equations, posterior
        )
        coefficients = (means + deviations) @ A.T
        model_dof = len(A) - np.einsum("tii->t", posterior)
        evidence = len(tau) * identity - np.einsum("tij->ij", posterior) - consumed

        noise = current.noise
        residuals = dof = np.empty(0)
        if not likelihood.loss.categorical:
            if likelihood.is_robust and current.coefficients.size:
                scores = self.mean_model.compute_scores(coefficients, effects)
                residuals = likelihood.compute_clipped_squares(scores, noise)
            else:
                residuals = equations.compute_residual_squares(coefficients)
            dof = np.maximum(likelihood.counts - model_dof, 0)
            free_fraction = 1 - (effects.dof - consumed.trace()) / max(dof.sum(), 1)
            dof *= max(free_fraction, MIN_FREE_FRACTION)
            noise = _estimate_noise(residuals, dof, self.noise_exponent)
            if free_fraction < MIN_FREE_FRACTION:
                noise = np.maximum(noise, current.noise)

        root = self._update_root(A, deviations.T @ (deviations / tau), evidence, metric, prior_root)
        factors = current.basis_factors
        if metric == "diagonal":  # An outlying task must neither determine Σ nor be shrunk by it.
            limits = 4 * model_dof + OUTLIER_TASK_THRESHOLD
            factors = np.sqrt(np.maximum(np.einsum("ti,ti->t", deviations, deviations) / limits, 1))
        weights = deviations / factors[:, None] @ np.linalg.solve(root, A).T
        gram = (1 / noise @ equations.grams.reshape(len(noise), -1)).reshape(A.shape)
        change = np.inf
        if current.coefficients.size:
            squares = equations.compute_squared_scores(coefficients - current.coefficients)
            change = (precision @ squares + shared_change) / likelihood.counts.sum()
        return Estimate(
            effects,
            root,
            noise,
            factors,
            coefficients,
            evidence.trace(),
            gram,
            weights,
            residuals,
            dof,
            change,
        )

    def _update_root(
        self, A: Array, scatter: Array, evidence: Array, metric: str, prior_root: Array
    ) -> Array:
        if metric == "pooled":
            return A
        if metric == "diagonal":
            slopes = self.likelihood.slopes
            squares = A.diagonal() ** 2 * scatter.diagonal()
            counts = np.maximum(evidence.diagonal(), 0)
            variances = np.maximum((squares + 0.01 * A.diagonal() ** 2) / (counts + 0.01), MIN_VARIANCE)
            variances[slopes] = shrink_variances(squares[slopes], counts[slopes], DIAGONAL_DOF)
            return np.diag(np.sqrt(variances))
        prior_dof = CORRELATION_DOF[metric] * len(A)
        prior_root = np.linalg.solve(A, prior_root)
        values, vectors = np.linalg.eigh(evidence)
        shrinkage = vectors / np.sqrt(np.maximum(values, 0) + prior_dof) @ vectors.T
        values, vectors = np.linalg.eigh(scatter + prior_dof * prior_root @ prior_root.T)
        return A @ shrinkage @ (vectors * np.sqrt(np.maximum(values, 1e-12 * values[-1])))


def _estimate_noise(residuals: Array, dof: Array, exponent: float) -> Array:
    """Return a common variance, times each task's relative variance to the power `exponent`."""
    relative = estimate_task_variances(residuals, dof)
    relative /= np.median(relative)
    relative = np.maximum(relative**exponent, relative / MAX_NOISE_DISCOUNT)
    return np.maximum(relative * ((residuals / relative).sum() + 1e-12) / (dof.sum() + 1e-12), MIN_VARIANCE)
