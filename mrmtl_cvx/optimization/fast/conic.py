"""Either step with declared terms, by a proximal quasi-Newton method on a kept SCS workspace.

Each iteration replaces f by its linearisation plus a fixed sparse metric. Only the linear term then changes
between iterations and rounds, so SCS keeps its factorisation and starts from its last iterate.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from ..._utils.validation import Array
from ...errors import SolverError
from ...modeling import Problem
from ...modeling.cones.projection import MAX_DENSE_DIMENSION
from ...modeling.diagnostics import check_step_terms
from ...modeling.graphs.graph import Graph
from ..anderson import AndersonMixer
from ..conic.refinement import MAX_STEPS, Refinement, refine_iterate
from ..conic.step import ZERO_THRESHOLD, ConicStep, create_conic_step, get_cone_program
from ..conic.workspace import INITIAL_SCS_SCALE, ConeIterate, Workspace, create_start
from ..interface import Options, PrimalDualPoint, SubproblemSolver
from .linalg.iterations import search_line

MAX_ITERATIONS = 100  # A poor metric takes a few dozen.
MAX_SCS_ITERATIONS = 1000  # Beyond this, Newton's method or an interior-point method is faster.
MAX_SEMIDEFINITE_ITERATIONS = 10_000  # Likewise with a large semidefinite cone, which slows those methods.
LARGE_CONE_THRESHOLD = 25  # The order of such a cone.
MIN_SCS_TOLERANCE = 3e-14
MAX_SCS_TOLERANCE = 1e-3
NEWTON_THRESHOLD = 1e-10  # A tighter tolerance on W is met by Newton's method.
MEAN_DRIFT_THRESHOLD = 0.2  # Of the logarithm of the Hessian's diagonal. Beyond it, refactorise.
MAX_DRIFT_THRESHOLD = 0.55  # Likewise for one entry. A metric that is too small by 2 diverges.
MAX_CURVATURE_RATIO = 1.9  # Of f to the metric, along a step that is sure to descend.


class _ConicSolver[Fixed: (Graph, Array), Value](SubproblemSolver[Fixed, Value]):
    name = "fast (SCS)"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        self.program = get_cone_program(problem, self.block)
        self.workspace: Workspace | None = None
        self.diagonal = np.ones(1)  # Of the Hessian, when the workspace was built.
        self.magnitude = 1.0
        self.iterate: ConeIterate | None = None
        self.value: Value | None = None
        self.cost = 0.0
        self.uses_clarabel = False
        has_large_cone = max(self.program.cones.semidefinite, default=0) >= LARGE_CONE_THRESHOLD
        self.max_scs_iterations = MAX_SEMIDEFINITE_ITERATIONS if has_large_cone else MAX_SCS_ITERATIONS

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        return True

    def iterate_points(self, fixed_block: Fixed, candidate: Value, /) -> Iterator[PrimalDualPoint[Value]]:
        step = create_conic_step(self.problem, self.program, fixed_block)
        warm_start: Value | None = candidate
        if self.program.cones.dimensions.max() <= MAX_DENSE_DIMENSION:  # Newton steps are then cheap.
            self._minimize_objective(step, candidate, self.options.tol)
            yield self._refine_iterate(step).point
            warm_start = None
        self._minimize_objective(step, warm_start, MIN_SCS_TOLERANCE)
        yield self._refine_iterate(step, max_steps=0).point
        yield self._refine_iterate(step).point

    def with_settings(self, problem: Problem) -> Self:
        solver = super().with_settings(problem)
        if solver.program is self.program:
            solver.iterate = self.iterate
            solver.workspace = self.workspace
            solver.diagonal = self.diagonal
        return solver

    def _solve_step(self, fixed_block: Fixed, warm_start: Value | None, tolerance: float) -> Value:
        program = self.program
        step = create_conic_step(self.problem, program, fixed_block)
        is_converged = self._minimize_objective(step, warm_start, max(tolerance, NEWTON_THRESHOLD))
        assert self.iterate
        # The outer loop measures changes relative to the block, so one that is almost zero must be exact.
        is_tiny = np.abs(self.iterate.x[: step.block_size]).max() < step.min_magnitude
        if not is_converged or tolerance < NEWTON_THRESHOLD or is_tiny:
            self._refine_iterate(step)
        x, s, y = self.iterate
        u = x[: program.size]
        is_zero = np.abs(u[: step.block_size]).max() <= ZERO_THRESHOLD * step.min_magnitude
        rounded = program.round_to_active_bounds(x, s)[: program.size]
        self.value = step.decode_value(0 * u if is_zero else rounded)
        # The Lagrangian's error is of second order in the iterate's, and the objective's of first order.
        terms = x @ (program.P @ x / 2 + program.c) + program.offset + y @ (program.A @ x + s - program.b)
        self.cost = step.compute_value(u) + float(terms) - step.compute_coupling(self.value)
        return self.value

    def _minimize_objective(self, step: ConicStep[Value], warm_start: Value | None, tolerance: float) -> bool:
        """Bring `iterate` near the optimum, and return whether it surely is within about `tolerance`."""
        if self.iterate and (warm_start is None or warm_start is self.value):
            u = self.iterate.x[: self.program.size]
        else:
            u = step.encode_value(warm_start)
        self.magnitude = step.estimate_magnitude(u)
        mixer = AndersonMixer()
        previous_change = np.inf
        for _ in range(MAX_ITERATIONS):
            previous_workspace = self.workspace
            workspace = self._update_workspace(step, u)
            gradient = step.compute_gradient(u)
            is_converged = self._solve_model(step, u, gradient, tolerance / 10)
            if not is_converged and not self.uses_clarabel:
                return False
            assert self.iterate
            output = self.iterate.x[: len(u)]
            move = output - u
            model_change = workspace.apply_metric(move)
            gradient_change = step.compute_gradient(output) - gradient
            norm = max(np.linalg.norm(output), self.magnitude)
            change = float(np.linalg.norm(move) / norm)
            model_error = np.linalg.norm((gradient_change - model_change) / self.diagonal) / norm
            if model_error <= max(tolerance, MIN_SCS_TOLERANCE) / 10:
                return is_converged
            if workspace is not previous_workspace or change > 2 * previous_change:
                mixer = AndersonMixer()
            previous_change = change
            if move @ gradient_change <= MAX_CURVATURE_RATIO * (move @ model_change):
                u = mixer.mix_output(output, move)
            else:
                u = u + _search_step(step, u, move, gradient, float(move @ model_change)) * move
                mixer = AndersonMixer()
        return False

    def _solve_model(self, step: ConicStep[Value], u: Array, gradient: Array, tolerance: float) -> bool:
        """Minimise the model at u, and return whether SCS met `tolerance`. If it is far off, use Clarabel."""
        assert self.workspace
        if not self.uses_clarabel:
            start = self.iterate or create_start(self.program, u)
            tolerance = float(np.clip(tolerance, MIN_SCS_TOLERANCE, MAX_SCS_TOLERANCE))
            iterate, is_converged = self.workspace.solve_with_scs(
                u, gradient, start, tolerance, self.magnitude, self.max_scs_iterations
            )
            if iterate and is_converged:
                self.iterate = iterate
                return True
            if iterate:
                refinement = refine_iterate(step, self.workspace, iterate)
                if refinement.residual <= tolerance:
                    self.iterate = refinement.iterate
                    return False
            check_step_terms(self.problem, self.block)
            self.uses_clarabel = True
        self.iterate = self.workspace.solve_with_clarabel(u, gradient)
        if self.iterate is None:
            raise SolverError(f"neither SCS nor Clarabel solved the {self.block}-step")
        return False

    def _update_workspace(self, step: ConicStep[Value], u: Array) -> Workspace:
        """Rebuild the workspace if the Hessian has drifted. Clarabel always gets the exact one."""
        diagonal = step.compute_metric_diagonal(u)
        drift = np.abs(np.log(diagonal / self.diagonal))
        if not np.isfinite(drift).all():
            raise SolverError(f"the {self.block}-step overflowed; rescale the data or the settings")
        is_stale = drift.mean() > MEAN_DRIFT_THRESHOLD or drift.max() > MAX_DRIFT_THRESHOLD
        if self.workspace is None or is_stale or self.uses_clarabel:
            metric = step.build_metric(u, exact=self.uses_clarabel)
            self.workspace = Workspace(
                self.program, metric, self.workspace.scs_scale if self.workspace else INITIAL_SCS_SCALE
            )
            self.diagonal = diagonal
        return self.workspace

    def _refine_iterate(self, step: ConicStep[Value], max_steps: int = MAX_STEPS) -> Refinement[Value]:
        assert self.workspace and self.iterate
        refinement = refine_iterate(step, self.workspace, self.iterate, max_steps)
        self.iterate = refinement.iterate
        return refinement


class ConicWeightSolver(_ConicSolver[Graph, Array]):
    block = "W"

    def solve_subproblem(
        self, fixed_block: Graph, warm_start: Array | None = None, tolerance: float = 1e-10, /
    ) -> Array:
        return self._solve_step(fixed_block, warm_start, tolerance)

    def compute_cost(self, value: Array, /) -> float:
        return self.cost if value is self.value else self.problem.compute_weight_cost(value)


class ConicGraphSolver(_ConicSolver[Array, Graph]):
    block = "L"

    def solve_subproblem(
        self, fixed_block: Array, warm_start: Graph | None = None, tolerance: float = 0.0, /
    ) -> Graph:
        problem = self.problem
        distance = self.options.tol / 1000
        if problem.is_coupled and self.iterate:
            norm = np.linalg.norm(self.iterate.x[: self.program.size]) or np.inf
            distance = max(distance, np.sqrt(tolerance / (problem.gamma * problem.gamma0)) / norm)
        return self._solve_step(fixed_block, warm_start, distance)

    def compute_cost(self, value: Graph, /) -> float:
        is_known = value is self.value and self.problem.is_coupled
        return self.cost if is_known else self.problem.compute_graph_cost(value)


def _search_step(step: ConicStep, u: Array, move: Array, gradient: Array, model_curvature: float) -> float:
    """Minimise an upper bound on the objective along `move`: f, plus the chord of the convex terms."""

    def compute_slope(length: float) -> float:
        return float(move @ (step.compute_gradient(u + length * move) - gradient)) - model_curvature

    return search_line(compute_slope, -model_curvature, 0.1)
