"""The base class of the fast W-step solvers: rows grouped by task, their loss and a Hessian."""

from abc import abstractmethod
from collections.abc import Iterator
from copy import copy
from typing import Self

import numpy as np

from ..._utils.memory import check_memory
from ..._utils.validation import Array, is_sparse
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.graphs.graph import Graph
from ...modeling.loss_compiler import CompiledLoss
from ...modeling.outputs import OutputData
from ..interface import MIN_TOLERANCE, Options, PrimalDualPoint, SubproblemSolver
from .coupled import add_class_projection, group_loss
from .domain import check_domain_feasibility
from .duplicates import build_duplicate_projection
from .hessian import Hessian
from .linalg.damping import update_secant_damping
from .linalg.rows import group_rows

RELATIVE_ROUNDING = 4 * np.finfo(float).eps  # The relative rounding error of a short sum.
MAX_STEP_SIZE = 1e40  # A larger step consists of amplified rounding error.
MAX_CURVATURE_DRIFT = 0.02  # Newton's method reuses its Hessian up to this relative change in curvature.
BARRIER_MARGINS = 0.1 / 30.0 ** np.arange(
    8
)  # Newton's method converges in a few steps from each to the next.
FEASIBILITY_CHECK_MARGIN = BARRIER_MARGINS[3]  # Few feasible problems get this far, so few pay for the check.
MAX_SECANT_FRACTION = 0.9  # Of the distance to a bound of the domain, where the slope may diverge.
RELAXATION_ACCURACY = 1e-3  # A relaxed problem only supplies a starting point.


class WeightSolver(SubproblemSolver[Graph, Array]):
    """Holds the grouped rows. With `compress`, least-squares rows may be replaced by their QR factor."""

    block = "W"

    def __init__(self, problem: Problem, options: Options, compress: bool = True) -> None:
        super().__init__(problem, options)
        compress = compress and problem.loss.least_squares
        _check_solver_memory(problem, compress)
        self.rows = group_rows(problem.data, compress)
        projection = add_class_projection(problem, build_duplicate_projection(problem))
        self.hessian = Hessian(self.rows, problem.gamma, projection)
        self.row_weights = problem.C * self.rows.weight
        self.loss = group_loss(problem, self.rows)
        self.smooth_loss = self.loss.smooth_part

    def solve_subproblem(self, graph: Graph, start: Array | None = None, accuracy: float = 1e-10) -> Array:
        self.hessian.graph = graph
        if self.loss.score_bounds is not None:
            start = self._find_interior_point(start)
        return self.minimize_objective(start, accuracy)

    def with_settings(self, problem: Problem) -> Self:
        solver = copy(self)
        solver.problem = problem
        solver.hessian = copy(self.hessian)
        solver.hessian.gamma = problem.gamma
        return solver

    @abstractmethod
    def minimize_objective(self, start: Array | None, accuracy: float) -> Array:
        """Return the optimum for `hessian.graph` and the current `smooth_loss`."""

    def _find_interior_point(self, start: Array | None) -> Array:
        """Return `start` if it is inside the loss's barriers, else the optimum under relaxed barriers."""
        loss = self.loss
        assert isinstance(loss, CompiledLoss)
        W = np.zeros(self.rows.shape) if start is None else start
        try:
            for margin in BARRIER_MARGINS:
                if not loss.is_extended(self.compute_scores(W))[self.rows.weight > 0].any():
                    break
                if margin == FEASIBILITY_CHECK_MARGIN:
                    check_domain_feasibility(self.problem)
                self.smooth_loss = loss.relax_barriers(margin).smooth_part
                W = self.minimize_objective(W, RELAXATION_ACCURACY)
        finally:
            self.smooth_loss = loss.smooth_part
        return W

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        for accuracy in (self.options.tol / 100, MIN_TOLERANCE):
            yield self.refine_point(graph, PrimalDualPoint(start), accuracy)

    def compute_cost(self, W: Array) -> float:
        penalty_cost = sum(penalty.value(W) for penalty in self.problem.get_penalties("W"))
        return self.compute_ridge_cost(W, self.compute_scores(W)) + penalty_cost

    def compute_ridge_cost(self, W: Array, scores: Array) -> float:
        """Return C Σ ω ℓ + ‖W‖², given the scores of W."""
        return float(self.row_weights.dot(self.loss.value(self.rows.y, scores)) + np.vdot(W, W))

    def compute_scores(self, W: Array) -> Array:
        return self.rows.matvec(W) + self.rows.offset

    def compute_smooth_slopes(self, scores: Array) -> Array:
        """Return C ω ℓ′ for the smooth part of the loss, or zeros if it has none."""
        if self.smooth_loss is None:
            return np.zeros_like(scores)
        return self.row_weights * self.smooth_loss.slope(self.rows.y, scores)

    def compute_smooth_curvature(self, scores: Array, damping: Array | float = 0.0) -> Array:
        """Return C ω max(ℓ″, damping) for the smooth part of the loss, or zeros if it has none."""
        if self.smooth_loss is None:
            return np.zeros_like(scores)
        return self.row_weights * np.maximum(self.smooth_loss.curvature(self.rows.y, scores), damping)

    def update_curvature(self, scores: Array, damping: Array | float = 0.0, max_drift: float = 0.0) -> Array:
        """Update the Hessian of a smooth loss if it has drifted by `max_drift`; return its row curvatures."""
        if self.loss.least_squares and self.hessian.curvature is not None:
            return self.hessian.curvature
        previous = self.hessian.curvature
        curvature = self.hessian.update_curvature(self.compute_smooth_curvature(scores, damping), max_drift)
        if self.smooth_loss and curvature is not previous:
            self.hessian.coupling = self.smooth_loss.build_coupling(self.rows.y, scores, self.row_weights)
        return curvature

    def predict_slope_change(self, curvature: Array, direction: Array) -> Array:
        """Return the first-order change in the row slopes along `direction`, at the current Hessian."""
        score_change = self.rows.matvec(direction)
        coupling = self.hessian.coupling
        return curvature * score_change + (coupling.apply(score_change) if coupling else 0)

    def update_damping(self, damping: Array, scores: Array, score_change: Array, step: float) -> Array:
        """Return `update_secant_damping` for the smooth loss, whose secants must end inside its domain."""
        loss = self.smooth_loss
        assert loss is not None
        if not loss.is_elementwise:  # A row's slope has no secant of its own.
            return damping

        def compute_slopes(endpoints: Array) -> Array:
            if loss.score_bounds is not None:
                lower, upper = scores + MAX_SECANT_FRACTION * (loss.score_bounds - scores)
                endpoints = endpoints.clip(np.minimum(lower, scores), np.maximum(upper, scores))
            return loss.slope(self.rows.y, endpoints)

        return update_secant_damping(damping, compute_slopes, scores, score_change, step)

    def build_uncompressed_solver(self) -> Self:
        """Return this solver on the problem's own rows. Compressed rows have no slopes to certify with."""
        solver = type(self)(self.problem, self.options, compress=False)
        solver.hessian.has_intercept_column = self.hessian.has_intercept_column
        return solver

    def restore_row_order(self, values: Array) -> Array:
        return self.rows.restore_row_order(values, self.problem.n_rows)

    def estimate_gradient_rounding(self, slopes: Array, absolute_data: Data) -> Array:
        """Return the rounding error of Xᵀ slopes. Solving for it would propagate it to other tasks."""
        return RELATIVE_ROUNDING * absolute_data.rmatvec(np.abs(self.restore_row_order(slopes)))


def has_diverged(direction: Array) -> bool:
    """Return whether a Newton direction is NaN or exceeds `MAX_STEP_SIZE`."""
    return not np.abs(direction).max() < MAX_STEP_SIZE


def _check_solver_memory(problem: Problem, compress: bool) -> None:
    """Count 40 arrays of W's size, 4 of y's, a grouped copy of X and three sets of per-task blocks."""
    data = problem.data
    row_count, feature_count = data.shape
    weight_count = problem.n_tasks * feature_count
    block_rows = min(row_count, weight_count)
    if isinstance(data, OutputData):
        design_size = 0 if is_sparse(data.shared.X) else 3 * block_rows * data.shared.shape[1]
    elif is_sparse(data.features):
        design_size = 5 * data.features.nnz * row_count // data.features.shape[0]
    else:
        stored_rows = block_rows if compress else row_count
        design_size = (stored_rows + 3 * block_rows) * feature_count
    byte_count = 8.0 * (40 * weight_count + 4 * row_count + design_size)
    description = f"a fit of {problem.n_tasks:,} tasks, {feature_count:,} features and {row_count:,} rows"
    check_memory(byte_count, description, "use fewer features, or fit groups of tasks")
