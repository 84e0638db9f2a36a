"""The L-step by a semismooth Newton method (Qi and Sun 1993) on its dual, with one unknown u_i per task.

The projection is the graph S(u) of `threshold` whose degrees equal `project_degrees` of diag(L0) − u. The
difference between the two is the gradient of the convex dual, and its norm bounds the error.
"""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import scipy

from ..._utils.norms import compute_norm
from ..._utils.validation import Array
from ...modeling import Formulation, Problem
from ...modeling.graphs.bounds import GraphBounds
from ...modeling.graphs.feasibility import check_feasibility
from ...modeling.graphs.graph import Graph, MatrixGraph
from ..interface import Options, PrimalDualPoint, SubproblemSolver
from .degrees import project_degrees, shift_to_total
from .first_guess import estimate_multipliers, solve_single_multipliers
from .linalg.iterations import run_conjugate_gradient, search_line
from .threshold import DenseGraph, Target, ThresholdGraph
from .tiled import Tiling

MAX_DENSE_TASKS = 320  # Up to this count, one dense matrix is faster than strips.
MAX_DIRECT_TASKS = 110  # Up to this count, a dense solve is faster than conjugate gradients.
MAX_NEWTON_STEPS = 500  # A safeguard on the number of Newton steps.
FEASIBILITY_CHECK_STEP = 40  # Feasible bounds seldom need this many Newton steps.
RESIDUAL_TOLERANCE = 1e-13  # Relative. A few hundred times the machine epsilon.
STAGNATION_THRESHOLD = 1e-9  # Rounding can prevent a step from halving a smaller relative residual.
MAX_REFINEMENTS = 5  # Each gains up to 16 digits in the degrees.
EXPANSION_FACTOR = 10  # Lengthens a step along which the dual is still nearly linear.
MAX_EXPANSIONS = 30  # Covers the range of valid inputs.
MAX_STEP_GAIN = 15  # One step seldom reduces the Newton decrement by a larger factor.
MAX_COARSE_RATIO = 0.5  # A coarse Hessian that leaves more of the residual than this is replaced.
SECANT_THRESHOLD = 0.2  # A relative error in a degree from which its linearisation is unreliable.
MAX_SECANT_COUNT = 64  # Their cost is a fraction of one pass over the edges.
MULTIPLIER_EXPONENT = 0.6  # The multipliers vary about as this power of 1/γ0.
FLOAT32_NOISE = 1e-6  # Of the terms of an edge weight: a generous bound on its error in float32.


class GraphSolver(SubproblemSolver[Array, Graph]):
    block = "L"
    multipliers: Array | None = None  # of the last solution, as the next warm start

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        self.dual = _DualSolver(problem.barrier)

    def solve_subproblem(self, W: Array, warm_start: Graph | None = None, tolerance: float = 0.0) -> Graph:
        problem = self.problem
        bounds = problem.graph_bounds
        if problem.gamma0 == np.inf and not (bounds.limits_edges or bounds.limits_degrees):
            return problem.prior_graph
        # Under degree bounds, only the exact solution is guaranteed to be feasible.
        exact = bounds.limits_degrees or bounds.barrier or not (tolerance and problem.gamma)
        coefficient = problem.gamma * problem.gamma0 / 2  # of ‖L − L*‖² in the objective
        target = _build_target(problem, W)
        max_decrement = 0.0 if exact else math.sqrt(tolerance / coefficient)
        graph = self.dual.find_minimum(target, self.multipliers, max_decrement)
        self.multipliers = graph.multipliers
        if not exact:
            residual = self.dual.residual
            graph.excess = coefficient * (residual.dot(residual) - self.dual.decrement**2)
        if self.dual.has_degree_terms and graph.n <= MAX_DENSE_TASKS:
            return _refine_degrees(graph, target, problem.barrier)
        return graph

    def with_settings(self, problem: Problem) -> Self:
        solver = super().with_settings(problem)
        if self.multipliers is not None and problem.is_coupled:
            solver.multipliers = (
                self.multipliers * (self.problem.gamma0 / problem.gamma0) ** MULTIPLIER_EXPONENT
            )
        return solver

    def iterate_points(self, W: Array, candidate: Graph) -> Iterator[PrimalDualPoint[Graph]]:
        if candidate.multipliers is not None:
            yield PrimalDualPoint(candidate, candidate.multipliers)
        yield PrimalDualPoint(candidate)
        graph = self.solve_subproblem(W)
        yield PrimalDualPoint(graph, graph.multipliers)

    def compute_cost(self, value: Graph) -> float:
        return self.problem.compute_graph_cost(value)


def rebuild_graph(formulation: Formulation, W: Array, multipliers: Array) -> Graph:
    """Reconstruct the solution of the L-step for W from its multipliers, without solving."""
    return Tiling().build_graph(_build_target(formulation, W), multipliers)


def project_newton(M: Array) -> Graph:
    """Return the graph whose Laplacian is nearest to the symmetric matrix M."""
    base = MatrixGraph(np.diag(M.diagonal()) - M)
    target = Target(base, np.zeros((len(M), 1)), 1.0, M.diagonal(), GraphBounds(len(M)))
    return _DualSolver().find_minimum(target)


def _build_target(formulation: Formulation, W: Array) -> Target:
    prior = formulation.prior_graph
    return Target(prior, W, math.sqrt(2 * formulation.gamma0), prior.degrees, formulation.graph_bounds)


def _refine_degrees(graph: ThresholdGraph, target: Target, barrier: float) -> Graph:
    """Solve for corrections to u with base + u as the base, since rounding that sum loses small degrees."""
    bounds = target.bounds
    n = graph.n
    u = graph.multipliers
    for _ in range(MAX_REFINEMENTS):
        unconstrained = shift_to_total(bounds, target.degrees - graph.multipliers, barrier)
        projected = project_degrees(bounds, unconstrained, barrier)[0]
        is_active = (projected != unconstrained) | (bounds.total is not None)
        if (np.abs(graph.degrees - projected) <= STAGNATION_THRESHOLD * np.abs(projected)).all(
            where=is_active
        ):
            break
        weights = target.compute_unclipped_weights(graph.multipliers)
        target = Target(MatrixGraph((weights + weights.T) / 2), np.zeros((n, 1)), 1.0, unconstrained, bounds)
        graph = _DualSolver(barrier).find_minimum(target, np.zeros(n))
        u = u + graph.multipliers
    graph.multipliers = u
    return graph


class _DualSolver:
    """Newton's method in u. The screen and the Hessian approximations carry over to the next target."""

    def __init__(self, barrier: float = 0.0) -> None:
        self.barrier = barrier
        self.tiling = Tiling()
        self.coarse_edges: Graph | None = None
        self.diagonal: Array | float = 2.0  # Of twice the last Hessian.
        self.decrement = np.inf  # An estimate. Its square is twice the suboptimality of the dual.

    def find_minimum(self, target: Target, u: Array | None = None, tolerance: float = 0.0) -> ThresholdGraph:
        """Iterate from u until the Newton decrement is below `tolerance`, or else to full precision."""
        self.target = target
        self.bounds = bounds = target.bounds
        self.has_degree_terms = bounds.limits_degrees or bool(self.barrier)
        self.is_plain = target.is_factored and not (self.has_degree_terms or bounds.limits_edges)
        u = estimate_multipliers(target) if u is None else u
        self._set_multipliers(u, approximate=len(u) > MAX_DENSE_TASKS and self._allows_float32(u, tolerance))
        damping = 0.1
        previous_error = np.inf
        exact_hessian = self.has_degree_terms
        for iteration in range(MAX_NEWTON_STEPS):
            self.decrement = math.sqrt(2 * self.residual.dot(self.residual / self.diagonal))
            if self.decrement <= tolerance and self.graph.is_approximate:
                self._set_multipliers(self.graph.multipliers, precompute_product=True)
                continue
            if self.decrement <= tolerance:
                break
            error = compute_norm(self.residual)
            scale = compute_norm(self.graph.degrees) + compute_norm(target.degrees)
            active_scale = bounds.total or np.inf
            if self.has_degree_terms:  # Each constrained degree must be accurate relative to itself.
                active_scale = self.projected[(self.slopes < 1) & (self.projected > 0)].min(
                    initial=active_scale
                )
            if error <= min(RESIDUAL_TOLERANCE * scale, STAGNATION_THRESHOLD * active_scale):
                break
            if error > previous_error / 2 and (exact_hessian or self.coarse_edges is None):
                rounding = 1e-14 * compute_norm(self.graph.multipliers)
                if error < STAGNATION_THRESHOLD * min(scale, active_scale) + rounding:
                    break
            if iteration == FEASIBILITY_CHECK_STEP:
                check_feasibility(bounds)
            reduction = max(tolerance / self.decrement / 2, min(error / (scale + error), 0.1), 1e-6)
            is_slow = error > MAX_COARSE_RATIO * previous_error
            if is_slow and iteration > 1 and error < 0.1 * scale:
                exact_hessian = True
            free_edges = self._get_free_edges(exact_hessian, refresh=is_slow or iteration == 1)
            direction = self._compute_direction(free_edges, damping, reduction)
            step = self._search_step(direction, precompute_product=self.decrement < MAX_STEP_GAIN * tolerance)
            damping = max(damping / 10, 1e-12) if step == 1 else min(damping / max(step, 0.01), 1)
            previous_error = error
        if bounds.limits_degrees and not bounds.max_degree.all():  # Make isolated tasks' edges exactly zero.
            u = self.graph.multipliers
            self._set_multipliers(u - (bounds.max_degree == 0) * (1 + np.abs(u)))
        return self.graph

    def _allows_float32(self, u: Array, tolerance: float) -> bool:
        """Return whether degrees in float32 are accurate enough for the first Newton step."""
        target = self.target
        if not (self.is_plain and target.base.background == 1):
            return False
        noise = FLOAT32_NOISE * (1 + target.norms + np.abs(u)) * np.sqrt(self.diagonal)
        return compute_norm(noise) < tolerance < np.inf

    def _set_multipliers(self, u: Array, precompute_product: bool = False, approximate: bool = False) -> None:
        self.graph: ThresholdGraph
        if len(u) <= MAX_DENSE_TASKS:
            self.graph = DenseGraph(self.target, u)
        else:
            self.graph = self.tiling.build_graph(self.target, u, precompute_product, approximate)
        self.projected = self.target.degrees - u
        if self.has_degree_terms:
            self.projected, self.slopes = project_degrees(self.bounds, self.projected, self.barrier)
        self.residual = self.graph.degrees - self.projected

    def _get_free_edges(self, exact: bool, refresh: bool) -> Graph:
        """Return the free edges or, unless `exact`, a cheaper coarse graph that is reused until `refresh`."""
        if exact or refresh or self.coarse_edges is None:
            free_edges = self.graph.find_free_edges()
            coarse = free_edges if exact else free_edges.coarse
            self.coarse_edges = None if coarse is free_edges else coarse
        return self.coarse_edges or free_edges

    def _compute_direction(self, free_edges: Graph, damping: float, reduction: float) -> Array:
        """Solve with the Hessian J + (diag(A 1) + A)/2, where A is the adjacency matrix of `free_edges`.

        J is the Jacobian of `project_degrees`. `damping` replaces its zero diagonal entries.
        """
        n = free_edges.n
        jacobian = 2 * np.where(self.slopes > 0, self.slopes, damping) if self.has_degree_terms else 2.0
        # Without the perturbation, diag(A 1) + A is singular on a bipartite graph.
        self.diagonal = diagonal = jacobian + free_edges.degrees * (1 + RESIDUAL_TOLERANCE)
        if self.is_plain and self.tiling.screen and self.tiling.screen.is_dense:
            self._use_secants(diagonal)
        rhs = -2.0 * self.residual
        rank_one = np.zeros(n)  # A fixed total removes the direction in which all degrees grow.
        if self.bounds.total and self.slopes.any():
            rank_one = self.slopes * np.sqrt(2 * (1 - damping / 2) / self.slopes.sum())
        if n <= MAX_DIRECT_TASKS and isinstance(free_edges, MatrixGraph):
            hessian = np.array(free_edges.weights)
            hessian.ravel()[:: n + 1] = diagonal
            if self.bounds.total:
                hessian -= np.outer(rank_one, rank_one)
            _, direction, failed_pivot = scipy.linalg.lapack.dposv(
                hessian.T, rhs, lower=True, overwrite_a=True
            )
            if not failed_pivot:
                return direction

        def apply_hessian(v: Array) -> Array:
            return diagonal * v + free_edges.multiply_adjacency(v) - rank_one * (rank_one @ v)

        return run_conjugate_gradient(apply_hessian, lambda r: r / diagonal, rhs, min(reduction, 0.1), 200)[0]

    def _use_secants(self, diagonal: Array) -> None:
        """Replace the diagonal by exact secants for outlying tasks, whose errors would shorten every step."""
        tasks = np.flatnonzero(np.abs(self.residual) > SECANT_THRESHOLD * np.abs(self.projected))
        tasks = tasks[np.argsort(-np.abs(self.residual[tasks]) / diagonal[tasks])[:MAX_SECANT_COUNT]]
        if len(tasks):
            changes = solve_single_multipliers(self.target, self.graph.multipliers, tasks)
            diagonal[tasks] = 2 / np.clip(-changes / self.residual[tasks], 2 / len(diagonal), 1)

    def _search_step(self, direction: Array, precompute_product: bool) -> float:
        """Move along `direction` by a line search, and return the step length before any expansion."""
        start = self.graph.multipliers

        def compute_slope(step: float) -> float:
            self._set_multipliers(start + step * direction, precompute_product)
            return float(self.residual.dot(direction))

        overshoot = 0.01 if self.has_degree_terms or self.bounds.limits_edges else 0.5
        slope = float(self.residual.dot(direction))
        step = search_line(compute_slope, slope, overshoot)
        # Where no edge is free the dual is linear, and its minimum may be many steps away.
        if step == 1 and slope < 0 and self.residual.dot(direction) < 0.99 * slope:
            check_feasibility(self.bounds)
            for _ in range(MAX_EXPANSIONS):
                direction = EXPANSION_FACTOR * direction
                slope *= EXPANSION_FACTOR
                if compute_slope(1) >= 0.5 * slope:
                    break
            search_line(compute_slope, slope, overshoot)
        return step
