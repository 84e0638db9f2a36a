"""The W-step for smooth losses: damped Newton steps, (XᵀDX + 2(I + γL)) ΔW = −gradient, with D = C ω ℓ″.

The linear solves are inexact (Dembo, Eisenstat and Steihaug 1982). The squared loss needs only one.
"""

from collections.abc import Iterator

import numpy as np

from ..._utils.norms import compute_norm
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.losses import SmoothLoss
from ..interface import PrimalDualPoint
from .linalg.iterations import search_line
from .w_step import MAX_CURVATURE_DRIFT, WeightSolver

MAX_NEWTON_STEPS = 400  # Separable classes and huge counts can take hundreds of damped steps.
FORCING_TERM = 0.03  # The residual reduction of an intermediate linear solve.
FINAL_FORCING_TERM = 1e-8  # The residual reduction of the last linear solves.
LOCAL_STEP_THRESHOLD = 1e-4  # A smaller step, relative to W, is in the region of quadratic convergence.
NOISE_THRESHOLD = 1e-8  # Smaller relative steps that have stopped shrinking are rounding error.
MAX_OUTER_CURVATURE_DRIFT = 0.1  # L-BFGS corrects its initial Hessian, so it tolerates more drift.
REFINEMENT_COUNT = 5  # Steps of iterative refinement that reduce the gradient to rounding error.


class SmoothSolver(WeightSolver):
    """Newton's method, for a smooth loss and no terms on W."""

    smooth_loss: SmoothLoss

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        return (
            isinstance(problem.loss, SmoothLoss)
            and not problem.composed_terms
            and super().supports_problem(problem)
        )

    def minimize_objective(self, start: Array | None, accuracy: float) -> Array:
        W = np.zeros(self.rows.shape) if start is None else self.hessian.average_duplicates(start)
        damping = np.zeros(len(self.row_weights))
        previous_length = np.inf
        for _ in range(MAX_NEWTON_STEPS):
            scores, regularizer_gradient, gradient = self._compute_gradients(W)
            weight_norm = compute_norm(W)
            gradient_norm = compute_norm(gradient)
            if gradient_norm <= 2 * accuracy * weight_norm:
                break
            self.update_curvature(scores, damping, MAX_CURVATURE_DRIFT)
            is_local = previous_length < LOCAL_STEP_THRESHOLD * weight_norm
            if self.loss.least_squares:
                reduction = accuracy * weight_norm / gradient_norm if weight_norm else accuracy
                direction = self.hessian.solve(-gradient, min(max(reduction, 1e-10), 0.1))
                step = 1.0
                scores_changed = False
            else:
                is_final = accuracy < 1e-11 and is_local
                direction = self.hessian.solve(-gradient, FINAL_FORCING_TERM if is_final else FORCING_TERM)
                score_change = self.rows.matvec(direction)
                step = self._search_step(scores, score_change, direction, regularizer_gradient, gradient)
                damping = self.update_damping(damping, scores, score_change, step)
                # The weight of a huge feature can change the scores without a visible change in ‖W‖.
                scores_changed = (
                    accuracy < LOCAL_STEP_THRESHOLD
                    and np.abs(score_change).max() > LOCAL_STEP_THRESHOLD * np.abs(scores).max()
                )
            W = W + step * direction
            length = compute_norm(direction)
            is_short_full_step = step == 1 and length <= accuracy * weight_norm
            converged = is_short_full_step and (accuracy > LOCAL_STEP_THRESHOLD or is_local)
            stalled = previous_length / 2 < length < NOISE_THRESHOLD * weight_norm
            if step == 0 or ((converged or stalled) and not scores_changed):
                break
            previous_length = length
        return W

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        yield PrimalDualPoint(self.solve_subproblem(graph, start, self.options.tol / 10))
        yield from super().iterate_points(graph, start)

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = 1e-10
    ) -> PrimalDualPoint[Array]:
        if self.rows.source is None:
            return self.build_uncompressed_solver().refine_point(graph, point, accuracy)
        W = self.solve_subproblem(graph, point.primal, accuracy)
        scores, _, gradient = self._compute_gradients(W)
        slopes = self.compute_smooth_slopes(scores)
        curvature = self.update_curvature(scores)
        rounding = self.estimate_gradient_rounding(slopes, self.problem.data.with_absolute_values())
        for refinement in range(REFINEMENT_COUNT):
            rhs = -gradient * (abs(gradient) > rounding)
            direction = self.hessian.solve(rhs, FINAL_FORCING_TERM, fresh=refinement == 0)
            W = W + direction
            # Slopes are updated linearly: recomputing them from new scores would add new rounding error.
            slopes = slopes + self.predict_slope_change(curvature, direction)
            gradient = self.rows.rmatvec(slopes) + self.hessian.apply_regulariser(W)
        return PrimalDualPoint(W, self.restore_row_order(slopes))

    def compute_cost_and_gradient(self, W: Array) -> tuple[float, Array]:
        """Return C Σ ω ℓ + ‖W‖² and its gradient."""
        scores = self.compute_scores(W)
        self._last_scores = scores
        gradient = self.rows.rmatvec(self.compute_smooth_slopes(scores)) + (W + W)
        return self.compute_ridge_cost(W, scores), gradient

    def update_hessian(self) -> None:
        """Update the Hessian and its preconditioner at the last W passed to `compute_cost_and_gradient`."""
        self.update_curvature(self._last_scores, max_drift=MAX_OUTER_CURVATURE_DRIFT)
        self.hessian.refresh_preconditioner()

    def _compute_gradients(self, W: Array) -> tuple[Array, Array, Array]:
        """Return the scores, the regularizer's gradient and the objective's gradient."""
        scores = self.compute_scores(W)
        regularizer_gradient = self.hessian.apply_regulariser(W)
        loss_gradient = self.rows.rmatvec(self.compute_smooth_slopes(scores))
        return scores, regularizer_gradient, loss_gradient + regularizer_gradient

    def _search_step(
        self,
        scores: Array,
        score_change: Array,
        direction: Array,
        regularizer_gradient: Array,
        gradient: Array,
    ) -> float:
        """Return a step length along `direction`; 1 if rounding error would dominate a line search."""
        initial_derivative = float(np.vdot(gradient, direction))
        if np.abs(score_change).max() <= 1e-12 * np.abs(scores).max() or initial_derivative >= 0:
            return 1.0
        linear = np.vdot(direction, regularizer_gradient)
        quadratic = np.vdot(direction, self.hessian.apply_regulariser(direction))
        weighted_change = self.row_weights * score_change

        def compute_derivative(step: float) -> float:
            slopes = self.smooth_loss.slope(self.rows.y, scores + step * score_change)
            return float(weighted_change @ slopes + linear + step * quadratic)

        return search_line(compute_derivative, initial_derivative, 0.05)
