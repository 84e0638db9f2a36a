"""Verify a solver of convex clustered MTL (cCMTL).

The objective is strongly convex with modulus 2ρη, since (ηI + M)⁻¹ ⪰ I/(1 + η). So a point with duality gap g
is within √(g/(ρη)) of the optimum. Where that bound is inconclusive, the semidefinite program is solved.
"""

from collections.abc import Iterator
from copy import replace
from functools import cached_property, partial
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._utils.validation import Array, is_sparse
from ..baselines.clustered import ClusteredSolver, Iterate
from ..baselines.methods import clustered_model, validate_cluster_settings
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import UniformGraph
from ..modeling.terms.losses import KinkedLoss, SmoothLoss
from ..optimization.agreement import find_consensus
from ..optimization.certificates import BlockCertificate
from ..optimization.definitions import is_definition
from ..optimization.interface import Options, PrimalDualPoint
from ..optimization.preparation import PreparedProblem
from ..optimization.reference.solver import Attempt, CompiledModel, SolverResult, compile_model, run_attempts
from .oracle import verify_weights
from .steps import Candidates, Factors, WStep, scale_penalties
from .verdict import Verdict

MIN_GAP = 1e-16  # The rounding level of the relative duality gap.
MAX_NEWTON_STEPS = 300  # Ample to reach `MIN_GAP`.
STEPS_PER_INTERCEPT_UPDATE = 5  # Newton steps.


def assert_clustered(
    problem: Problem,
    W: ArrayLike,
    k: int,
    rho: float = 1.0,
    eta: float = 1.0,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
) -> None:
    """Assert that W minimizes the objective of `clustered_mtl`.

    Args:
        problem: the data, the loss, C and any terms on W. Its graph settings are ignored.
        W: the solver's output, (tasks, features).
        k, rho, eta: as in `clustered_mtl`.
        intercepts, tol: as in `assert_w_step`.

    Raises:
        WrongAnswer, OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    __tracebackhide__ = True
    judge_clustered(problem, W, k, rho, eta, intercepts, tol=tol).require()


def judge_clustered(
    problem: Problem,
    W: ArrayLike,
    k: int,
    rho: float = 1.0,
    eta: float = 1.0,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
) -> Verdict:
    """Verify that W minimizes the objective of `clustered_mtl`.

    Args:
        problem, W, k, rho, eta, intercepts, tol: as in `assert_clustered`.

    Returns:
        The verdict, also for a wrong or malformed answer.

    Raises:
        OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    return verify_weights(_ClusteredStep(problem, (k, rho, eta), tol), W, intercepts)


type Settings = tuple[int, float, float]  # k, rho and eta.


class _Proof(NamedTuple):
    W: Array
    distance: float  # An upper bound on the distance from W to the optimum.


class _ClusteredStep(WStep):
    failure_title = "W is not the optimum of cCMTL"
    setting_names: ClassVar = {"loss": "C", "rho": "rho", "eta": "eta", "penalty": "the penalty"}
    is_mrmtl = False

    def __init__(self, problem: Problem, settings: Settings, tol: float | None) -> None:
        super().__init__(problem, UniformGraph(PreparedProblem(problem).original.n_tasks, 0.0), tol)
        # The duality gap must not depend on the loss's fast methods.
        self.problem = self.problem.replace(loss=self.subproblem.problem.loss)
        self.settings = validate_cluster_settings(problem, *settings)

    @property
    def factors(self) -> dict[str, float]:
        factors = {"loss": 1.0, "rho": 1.0, "eta": 1.0}
        return factors | {"penalty": 1.0} if self.problem.penalties else factors

    @cached_property
    def proof(self) -> _Proof | None:
        return _solve_with_gap(self.problem, self.settings)

    def prove_answer(self, answer: Array, tol: float) -> BlockCertificate:
        if self.proof is None:
            return BlockCertificate.unknown("duality gap", tol)
        comparison = self.compare_answer(answer, self.proof.W, tol)
        return replace(
            comparison, distance=comparison.distance + self.proof.distance, uncertainty=self.proof.distance
        )

    def compare_answer(self, answer: Array, optimum: Array, tol: float) -> BlockCertificate:
        return replace(
            super().compare_answer(answer, optimum, tol), gap=0.0
        )  # That gap is of MRMTL's objective.

    def solve_certified(self, backend: str) -> Array:
        tol = self.optimum_tol
        if backend != "cvxpy" and self.proof and self.prove_answer(self.proof.W, tol).ok:
            return self.proof.W
        results = _iterate_sdp_results(self.problem, self.settings)
        consensus = find_consensus(results, partial(self.compare_answer, tol=tol), tol, accept_single=True)
        if consensus is None or consensus.uncertainty > tol:
            raise SolverError("no two CVXPY solvers agree on the semidefinite program")
        return consensus.result.point.primal

    def solve_scaled(self, problem: Problem, factors: Factors) -> Array:
        problem = problem.replace(
            C=problem.C * factors.get("loss", 1),
            penalties=scale_penalties(problem, factors.get("penalty", 1)),
        )
        k, rho, eta = self.settings
        settings = validate_cluster_settings(
            problem, int(factors.get("k", k)), rho * factors.get("rho", 1), eta * factors.get("eta", 1)
        )
        solution = _solve_with_gap(problem, settings)
        if solution:
            return solution.W
        result = next(_iterate_sdp_results(problem, settings), None)
        if result is None:
            raise SolverError("no CVXPY solver solved the semidefinite program")
        return result.point.primal

    def iterate_specific_faults(self) -> Candidates:
        for k in (self.settings[0] - 1, self.settings[0] + 1):
            yield "objective", f"k is off by one: the answer is exact for k = {k}", self.solve_trial({"k": k})


def _solve_with_gap(problem: Problem, settings: Settings) -> _Proof | None:
    """Solve by Newton's method, or return None if only the semidefinite program supports the problem."""
    supported_losses = SmoothLoss if problem.intercept else SmoothLoss | KinkedLoss
    if (
        problem.constraints
        or problem.penalties
        or not isinstance(problem.loss, supported_losses)
        or not is_definition(problem.loss)
    ):
        return None
    data = problem.data
    if problem.intercept and not is_sparse(data.X):  # Centering nearly decouples W from the intercepts.
        task_means = np.column_stack([*map(data.average_by_task, data.X.T)])
        problem = problem.replace(X=data.X - task_means[data.index])
    best = Iterate(np.zeros((problem.n_tasks, problem.n_features)), np.inf, np.inf)
    for iterate in islice(_iterate_newton(problem, settings, best.W), MAX_NEWTON_STEPS):
        if iterate.gap < best.gap:
            best = iterate
        if best.gap <= MIN_GAP:
            break
    losses = problem.C * problem.sample_weight * problem.loss.value(problem.y, problem.scores(best.W))
    gap_scale = best.objective + np.sum(np.abs(losses) - losses)
    _, rho, eta = settings
    return _Proof(best.W, float(np.sqrt(max(best.gap, MIN_GAP) * gap_scale / (rho * eta))))


def _iterate_newton(problem: Problem, settings: Settings, W: Array) -> Iterator[Iterate]:
    if not problem.intercept:
        yield from ClusteredSolver(problem, *settings).generate_iterates(W)
    while True:
        # At the best intercepts each task's slopes sum to zero, so the first gap also holds for free ones.
        offset = problem.offset + problem.best_intercepts(W)[problem.data.index]
        iterates = ClusteredSolver(
            problem.replace(intercept=False, offset=offset), *settings
        ).generate_iterates(W)
        yield next(iterates)
        W = next(islice(iterates, STEPS_PER_INTERCEPT_UPDATE - 1, None)).W


def _iterate_sdp_results(problem: Problem, settings: Settings) -> Iterator[SolverResult[Array]]:
    def compile_attempt(attempt: Attempt) -> CompiledModel[Array] | None:
        model = clustered_model(problem, *settings)
        return compile_model(
            model.problem, attempt.solver, Options(), lambda: PrimalDualPoint(model.variable.value)
        )

    return run_attempts(compile_attempt, [Attempt("SCS", ""), Attempt("CLARABEL", "")], Options())
