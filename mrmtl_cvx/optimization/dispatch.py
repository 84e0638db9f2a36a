"""The solver for each block of a problem, and the certificate of both blocks."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from .._utils.validation import Array
from ..errors import SolverError, TermMismatchError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from ..modeling.terms.conformance import find_loss_faults
from ..modeling.terms.losses import KinkedLoss, SmoothLoss
from .certificates import Certificate
from .certificates.global_minimum import is_global_minimum
from .conflicts import name_conflicts
from .extended import ExtendedSolver
from .extended.solver import MAX_WEIGHTS
from .fallback import FallbackSolver
from .fast import SmoothSolver, create_fast_solver
from .interface import Options, SubproblemSolver
from .preparation import PreparedProblem
from .prior_solver import PriorSolver
from .subproblem import GraphSubproblem, Subproblem, WeightSubproblem
from .verification import verify_solution
from .verified_reference import VerifiedReference

MAX_VALUE_ERROR = 1e-9  # Relative difference between a user's `value` and CVXPY's that rounding can explain.


class BlockSolvers:
    """The solvers of the W-step and the L-step. Each is created when it is first used."""

    def __init__(self, problem: Problem | PreparedProblem, options: Options) -> None:
        self.prepared = problem if isinstance(problem, PreparedProblem) else PreparedProblem(problem)
        self.problem = self.prepared.original
        if options.is_reference_only:
            self.prepared = self.prepared.uncompiled
        self.options = options
        self._fast_solvers: dict[str, SubproblemSolver] = {}  # By block.

    def with_settings(self, gamma: float, gamma0: float) -> BlockSolvers:
        """Return the solvers for other values of γ and γ0, which start from the state of these."""
        problem = self.prepared.accelerated.replace(gamma=gamma, gamma0=gamma0)
        solvers = BlockSolvers(problem, self.options)
        solvers._fast_solvers = {
            block: solver.with_settings(problem) for block, solver in self._fast_solvers.items()
        }
        return solvers

    @cached_property
    def weights(self) -> SubproblemSolver[Graph, Array]:
        solver = self._create_solver(WeightSubproblem)
        if self.options.is_reference_only or self.prepared.accelerating_terms:
            return solver
        is_small = self.problem.n_tasks * self.problem.n_features <= MAX_WEIGHTS
        if not (is_small and ExtendedSolver.supports_problem(self.prepared.defined)):
            return solver
        create_extended = partial(ExtendedSolver, self.prepared.defined, self.options)
        return FallbackSolver(solver, create_extended, ExtendedSolver.estimate_products(solver.problem))

    @cached_property
    def graph(self) -> SubproblemSolver[Array, Graph]:
        if PriorSolver.supports_problem(self.problem):
            return PriorSolver(self.prepared.accelerated, self.options)
        return self._create_solver(GraphSubproblem)

    def certify_pair(self, W: Array, graph: Graph) -> Certificate:
        """Verify each block given the other, and test a stationary point for global optimality."""
        weights = verify_solution(WeightSubproblem(self.prepared, graph), W, self.options)
        edges = verify_solution(GraphSubproblem(self.prepared, W), graph, self.options)
        is_global = weights.ok and edges.ok and is_global_minimum(self.prepared.defined, W, self.options.tol)
        return Certificate(weights, edges, is_global)

    def check_numpy_methods(self, W: Array, graph: Graph, is_optimal: bool) -> None:
        """Raise `TermMismatchError` if the user's NumPy methods disagree at W with their CVXPY expressions.

        Unless W `is_optimal` by its certificate, the W-step is also solved with and without them.
        """
        prepared = self.prepared
        if not prepared.accelerating_terms or self.options.is_reference_only:
            return
        terms = " or ".join(map(repr, prepared.accelerating_terms))
        intercepts = prepared.defined.best_intercepts(W)
        loss = self.problem.loss
        if isinstance(loss, SmoothLoss | KinkedLoss) and loss in prepared.accelerating_terms:
            faults = find_loss_faults(loss, self.problem.y, prepared.defined.scores(W, intercepts))
            if faults:
                raise TermMismatchError(f"the loss {loss!r}: {faults[0]}")
        actual = prepared.accelerated.compute_weight_cost(W, intercepts)
        expected = prepared.defined.compute_weight_cost(W, intercepts)
        if not abs(actual - expected) <= MAX_VALUE_ERROR * (abs(expected) + np.vdot(W, W)):
            raise TermMismatchError(
                f"{terms}: its value gives the cost {actual:.9g}, and CVXPY gives {expected:.9g}"
            )
        if is_optimal:
            return
        actual_W, expected_W = (
            create_fast_solver("W", problem, self.options).solve_subproblem(graph, W, self.options.tol / 1000)
            for problem in (prepared.accelerated, prepared.declared)
        )
        if (
            not WeightSubproblem(prepared, graph)
            .certify_by_comparison(actual_W, expected_W, self.options.tol)
            .ok
        ):
            i, j = np.unravel_index(np.abs(actual_W - expected_W).argmax(), W.shape)
            raise TermMismatchError(
                f"{terms}: its prox or its derivatives give W[{i}, {j}] = {actual_W[i, j]:.9g}, "
                f"and its CVXPY expression gives {expected_W[i, j]:.9g}"
            )

    def _create_solver[Fixed, Value](
        self, subproblem_type: type[Subproblem[Fixed, Value]]
    ) -> SubproblemSolver[Fixed, Value]:
        create_reference = partial(VerifiedReference, subproblem_type, self.prepared, self.options)
        if self.options.is_reference_only:
            return create_reference()
        block = subproblem_type.block
        if block not in self._fast_solvers:
            self._fast_solvers[block] = create_fast_solver(block, self.prepared.accelerated, self.options)
        solver = self._fast_solvers[block]
        # Newton's method on a smooth loss needs no fallback, which would hide it from L-BFGS.
        needs_fallback = solver.problem.has_declared_terms(block) and not isinstance(solver, SmoothSolver)
        if self.options.backend == "auto" and needs_fallback:
            return FallbackSolver(solver, create_reference, np.inf)
        return solver


@name_conflicts
def run_with_solvers[Result](
    problem: Problem, options: Options, run: Callable[[BlockSolvers], Result]
) -> Result:
    """Return `run(solvers)`. If a user's NumPy methods fail, "auto" runs again without them."""
    prepared = PreparedProblem(problem)
    try:
        return run(BlockSolvers(prepared, options))
    except (TermMismatchError, SolverError) as error:
        if not prepared.accelerating_terms or options.is_reference_only:
            raise
        if options.backend == "fast":
            raise TermMismatchError(f"the fast backend cannot serve {error}") from error
    return run(BlockSolvers(PreparedProblem(problem, use_numpy_methods=False), options))
