"""The W-step for piecewise-linear losses.

With r = z − at, each kink costs max(left · r, right · r) = max of α r over left ≤ α ≤ right. The
optimum has 2(I + γL) W + Xᵀα = 0, with r = 0 wherever α is strictly inside its interval. Given that active
set, this is a linear system. A primal-dual active-set method (Hintermüller, Ito and Kunisch 2002) starts
from the active set of the last solution or of a candidate; if it fails, an interior-point method finds it.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from ..._utils.norms import compute_norm
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.losses import KinkedLoss, split_slopes
from ..interface import Options, PrimalDualPoint
from .kink_term import compute_residual_scale, estimate_kink_slopes
from .linalg.blocks import is_narrow
from .w_step import RELATIVE_ROUNDING, WeightSolver, has_diverged

EXACT_THRESHOLD = 1e-8  # A smaller error implies the correct active set; a wrong one leaves far more.
PENALTY_FACTOR = 1e6  # σ over the regularizer's curvature: the error reduction of one multiplier update.
MAX_ACTIVE_SET_STEPS = 20  # The method needs far fewer where it converges.
MAX_INTERIOR_STEPS = 100  # Likewise.
CROSSOVER_THRESHOLD = 1e-3  # The interior-point error at which the active set becomes identifiable.
MAX_INEXACT_CONDITION = 1e6  # The loss's scale over the ridge's, up to which error estimates are reliable.
MAX_INEXACT_COUPLING = 300  # Likewise for γ · degree.
MAX_INEXACT_ERROR = 3e-3  # Larger errors add rounds, and may lead to another stationary point.
LINEAR_SOLVE_FRACTION = 0.3  # Of the accuracy, for each inexact linear solve, because their errors add up.
BOUNDARY_FRACTION = 0.995  # Of the distance to the boundary that an interior-point step may cover.


class _Iterate(NamedTuple):
    W: Array
    slopes: Array  # α, of shape (kinks, rows)
    error: float = np.inf  # An estimate of ‖W − W*‖ / ‖W‖.


class KinkedSolver(WeightSolver):
    """Active-set and interior-point methods, for a piecewise-linear loss and no terms on W."""

    loss: KinkedLoss

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        rows = self.rows
        at, left, right = self.loss.stack_kinks(rows.y)
        self.at = at - rows.offset
        # Padding rows have x = 0, so any weight is valid, and the interior-point method needs a positive one.
        weights = problem.C * np.where(rows.weight > 0, rows.weight, rows.weight.mean())
        self.left = weights * left
        self.right = weights * right
        self.squared_norms = rows.compute_squared_norms()
        self.residual_scale = compute_residual_scale(self.at)
        self.residual_rounding = RELATIVE_ROUNDING * (np.abs(self.at) + np.median(np.abs(self.at)))
        self.is_well_conditioned = (
            problem.loss_weight * np.sum(problem.data.column_rms**2) <= MAX_INEXACT_CONDITION
        )
        self.last_iterate: _Iterate | None = None

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        return (
            isinstance(problem.loss, KinkedLoss)
            and not problem.composed_terms
            and super().supports_problem(problem)
        )

    def minimize_objective(self, start: Array | None, accuracy: float) -> Array:
        # `start` usually solves the step for another γ, whose active set costs more steps than it saves.
        return self._solve_primal_dual(self.hessian.graph, None, accuracy).W

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        W, slopes, _ = self._solve_primal_dual(graph, start, min(self.options.tol / 100, EXACT_THRESHOLD))
        yield self._build_point(W, slopes)
        yield from super().iterate_points(graph, start)

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = 1e-10
    ) -> PrimalDualPoint[Array]:
        if point.dual is not None:
            slopes = split_slopes(self.at, self.left, self.right, point.dual[self.rows.source])
            self.last_iterate = _Iterate(point.primal, slopes)
        W, slopes, error = self._solve_primal_dual(graph, point.primal, min(accuracy, EXACT_THRESHOLD))
        residuals = self.rows.matvec(W) - self.at  # Recomputed, to expose the error of incremental updates.
        sigma = self._choose_penalty(slopes) * (slopes > self.left) * (slopes < self.right)
        is_off_kink = (np.abs(residuals) > self.residual_rounding)[sigma > 0].any()
        is_stationary = compute_norm(self._compute_gradient(W, slopes)) <= accuracy * compute_norm(W)
        if error < 10 * EXACT_THRESHOLD and (is_off_kink or not is_stationary):
            self.hessian.set_curvature(sigma.sum(axis=0))
            for refinement in range(4):
                gradient = self._compute_gradient(W, slopes + sigma * residuals)
                direction = self.hessian.solve(-gradient, 1e-8, fresh=refinement == 0)
                residuals += self.rows.matvec(direction)
                W = W + direction
                slopes = slopes + sigma * residuals
                if refinement > 0:  # The last steps only reduce the gradient.
                    residuals[:] = 0
            self.last_iterate = _Iterate(W, slopes.clip(self.left, self.right), error)
        return self._build_point(W, slopes)

    def _build_point(self, W: Array, slopes: Array) -> PrimalDualPoint[Array]:
        return PrimalDualPoint(W, self.restore_row_order(slopes.sum(axis=0)))

    def _solve_primal_dual(self, graph: Graph, start: Array | None, accuracy: float) -> _Iterate:
        self.hessian.graph = graph
        max_error = max(accuracy, EXACT_THRESHOLD) if self._allows_inexact_steps() else EXACT_THRESHOLD
        accuracy = min(accuracy, max_error, MAX_INEXACT_ERROR)
        iterate = self.last_iterate
        if iterate is None and start is not None:
            slopes = estimate_kink_slopes(self.rows.matvec(start), self.at, self.left, self.right)
            iterate = _Iterate(self.hessian.average_duplicates(start), slopes)
        if iterate is not None:
            iterate = self._run_active_set(iterate.W, iterate.slopes, accuracy)
        if iterate is None or not iterate.error <= max_error:
            iterate = self._run_interior_point(accuracy)
        self.last_iterate = iterate
        return iterate

    def _allows_inexact_steps(self) -> bool:
        """Return whether the preconditioner can estimate the error of an inexact step."""
        return bool(
            self.is_well_conditioned
            and self.problem.gamma * self.hessian.graph.degrees.max() <= MAX_INEXACT_COUPLING
            and is_narrow(self.rows)
            and not self.hessian.strong_preconditioner
        )

    def _compute_gradient(self, W: Array, slopes: Array) -> Array:
        return self.hessian.apply_regulariser(W) + self._apply_adjoint(slopes)

    def _apply_adjoint(self, slopes: Array) -> Array:
        return self.rows.rmatvec(_sum_kinks(slopes))

    def _select_slopes(self, residuals: Array) -> Array:
        return np.where(residuals > 0, self.right, self.left)

    def _choose_penalty(self, slopes: Array) -> Array:
        """Return the augmented Lagrangian's σ: far above the regularizer and the slopes, or 0 where x = 0."""
        is_nonzero_row = self.squared_norms > 0
        shift = _round_to_power_of_two(2 + 2 * self.problem.gamma * self.hessian.graph.degrees.mean())
        regularizer_curvature = shift / np.where(is_nonzero_row, self.squared_norms, 1)
        width = self.right - self.left
        fraction = _round_to_power_of_two((np.abs(slopes) / width).max(initial=0, where=is_nonzero_row))
        curvature = np.maximum(regularizer_curvature, width * fraction / self.residual_scale)
        return PENALTY_FACTOR * curvature * is_nonzero_row

    def _run_active_set(self, W: Array, slopes: Array, accuracy: float) -> _Iterate:
        """Fix the active rows on their kinks by an augmented Lagrangian, solve, and update the active set.

        Above `EXACT_THRESHOLD`, linear solves are not verified, so most steps need no product with the graph.
        """
        is_inexact = accuracy > EXACT_THRESHOLD
        penalty = self._choose_penalty(slopes)
        residuals = self.rows.matvec(W) - self.at
        regularizer_gradient = self.hessian.apply_regulariser(W)
        is_nonzero_row = penalty > 0
        best = _Iterate(W, slopes)
        previous_set = None
        previous_change_count = np.inf
        stall_count = 0
        penalty_increases = 0
        for _ in range(MAX_ACTIVE_SET_STEPS):
            residuals[np.abs(residuals) <= self.residual_rounding] = 0
            is_above_left = (slopes > self.left) | (residuals > 0)
            is_below_right = (slopes < self.right) | (residuals < 0)
            active_set = is_above_left & is_below_right & is_nonzero_row
            change_count = np.inf if previous_set is None else np.count_nonzero(active_set != previous_set)
            if 0 < previous_change_count <= change_count < np.inf:
                stall_count += 1
            if stall_count > 2:
                break
            previous_set = active_set
            previous_change_count = change_count
            has_changed = change_count > 0
            sigma = penalty * active_set
            if has_changed:
                self.hessian.set_curvature(_sum_kinks(sigma), few_changes=True)
            rhs = -regularizer_gradient - self._apply_adjoint(slopes + sigma * residuals)
            tolerance = accuracy * compute_norm(W)
            if is_inexact:
                direction = self.hessian.solve_approximately(
                    rhs, LINEAR_SOLVE_FRACTION * tolerance, has_changed
                )
            else:
                reduction = 1e-7 if has_changed else 1e-9
                direction = self.hessian.solve(rhs, reduction, (1e-2 * tolerance) ** 2, fresh=has_changed)
            if has_diverged(direction):
                break
            # Updating r, rather than recomputing it, keeps σ from amplifying rounding error.
            residuals += self.rows.matvec(direction)
            W = W + direction
            unclipped = slopes + sigma * residuals
            one_sided = self._select_slopes(residuals)
            slopes = np.where(is_nonzero_row, unclipped.clip(self.left, self.right), one_sided)
            step_error = 0 if is_inexact else compute_norm(direction)
            clipping_error = compute_norm(self._apply_adjoint(unclipped - slopes))
            gaps = (one_sided - slopes) * residuals * (np.abs(residuals) > 4 * self.residual_rounding)
            error = _compute_relative_error(step_error + clipping_error + np.sqrt(gaps.sum()), W)
            if not has_changed and error > best.error / 10 and penalty_increases < 2:
                penalty = 1e3 * penalty  # Slow convergence indicates nearly parallel active rows.
                penalty_increases += 1
                previous_set = None
                previous_change_count = np.inf
            if error < best.error:
                best = _Iterate(W, slopes, error)
            if error <= accuracy:
                break
            if is_inexact:
                regularizer_gradient = -self._apply_adjoint(unclipped)
            else:
                regularizer_gradient = self.hessian.apply_regulariser(W)
        return best

    def _run_interior_point(self, accuracy: float) -> _Iterate:
        """Run Mehrotra's (1992) method, with a crossover to `_run_active_set`.

        `slacks` are α − left and right − α. `multipliers` are the negative and positive parts of r.
        """
        W = np.zeros(self.rows.shape)
        slopes = (self.left + self.right) / 2
        slacks = np.stack([slopes - self.left, self.right - slopes])
        multipliers = np.maximum([self.at, -self.at], 0) + self.residual_scale
        best = _Iterate(W, slopes)
        crossover_error = CROSSOVER_THRESHOLD
        for _ in range(MAX_INTERIOR_STEPS):
            gap = float(np.vdot(slacks, multipliers))
            newton_step = self._compute_interior_step(W, slopes, slacks, multipliers)
            if newton_step is None:
                break
            step, direction, slack_change, multiplier_change = newton_step
            # Of each complementary pair, the member that shrinks faster converges to zero.
            is_at_bound = np.logical_or(*(slack_change / slacks < multiplier_change / multipliers))
            W = W + step * direction
            slacks = slacks + step * slack_change
            multipliers = multipliers + step * multiplier_change
            slopes = (slopes + step * slack_change[0]).clip(self.left, self.right)
            # Near a bound, the slack represents α more accurately than α does.
            from_slacks = np.where(slacks[0] < slacks[1], self.left + slacks[0], self.right - slacks[1])
            slopes = np.where(np.minimum(*slacks) < 1e-3 * np.maximum(*slacks), from_slacks, slopes)
            distance = np.sqrt(np.vdot(slacks, multipliers)) + (1 - step) * compute_norm(direction)
            error = _compute_relative_error(distance, W)
            if error < best.error:
                best = _Iterate(W, slopes, error)
            if error <= crossover_error or gap < 1e-11 * self.compute_cost(W) * crossover_error:
                crossover_error = min(error, crossover_error) / 30
                rounded_slopes = np.where(is_at_bound, self._select_slopes(slacks[0] - slacks[1]), slopes)
                best = min(best, self._run_active_set(W, rounded_slopes, accuracy), key=attrgetter("error"))
                if best.error <= max(accuracy, EXACT_THRESHOLD) or crossover_error < 1e-12:
                    break
        return best

    def _compute_interior_step(
        self, W: Array, slopes: Array, slacks: Array, multipliers: Array
    ) -> tuple[float, Array, Array, Array] | None:
        """Return the step length and the changes in W, `slacks` and `multipliers`; None on divergence."""
        gap = float(np.vdot(slacks, multipliers))
        residuals = self.rows.matvec(W) - self.at
        gradient = self._compute_gradient(W, slopes)
        curvature = 1 / np.add(*(multipliers / slacks))
        self.hessian.set_curvature(_sum_kinks(curvature))
        target_products = np.zeros(slacks.shape)
        for is_predictor in (True, False):
            shifted = residuals + target_products[0] / slacks[0] - target_products[1] / slacks[1]
            rhs = -gradient - self._apply_adjoint(curvature * shifted)
            tolerance = (1e-2 if is_predictor else 1e-4) * min(gap, float(np.vdot(W, W)) or gap)
            direction = self.hessian.solve(rhs, 0, tolerance, fresh=is_predictor)
            if has_diverged(direction):
                return None
            slope_change = curvature * (self.rows.matvec(direction) + shifted)
            slack_change = np.array([slope_change, -slope_change])
            multiplier_change = (target_products - multipliers * slack_change) / slacks - multipliers
            max_decrease = max(1e-3, -(slack_change / slacks).min(), -(multiplier_change / multipliers).min())
            step = min(1, BOUNDARY_FRACTION / max_decrease)
            if is_predictor:
                predicted_gap = np.vdot(slacks + step * slack_change, multipliers + step * multiplier_change)
                centering = (predicted_gap / gap) ** 3
                target_products = centering * gap / slacks.size - step * slack_change * multiplier_change
        return step, direction, slack_change, multiplier_change


def _sum_kinks(values: Array) -> Array:
    """Return `values.sum(axis=0)`, without a copy if there is one kink."""
    return reduce(add, values)


def _round_to_power_of_two(value: float) -> float:
    """Quantize `value`, so that it seldom changes between rounds and most factorizations are reused."""
    return 2.0 ** round(np.log2(value)) if value > 0 else 0.0


def _compute_relative_error(error: float, W: Array) -> float:
    return float(error) / (compute_norm(W) + 1e-200)
