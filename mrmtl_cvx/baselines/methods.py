"""The methods that the paper compares with, each on the rows and loss of a `Problem`."""

import time
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._utils.display import Table, Tabular
from .._utils.expressions import cp
from .._utils.memory import check_memory
from .._utils.validation import Array, validate_float, validate_integer
from ..errors import ConvergenceWarning, TermMismatchError
from ..modeling import Problem
from ..modeling.graphs.priors import Complete
from ..modeling.step_models import build_weight_model
from ..modeling.terms.conformance import find_loss_faults
from ..modeling.terms.declared import is_builtin
from ..modeling.terms.losses import KinkedLoss, SmoothLoss
from ..optimization.reference.solver import Model
from ..optimization.solution import Solution
from ..optimization.solve import solve
from .cluster_penalty import ClusterPenalty
from .clustered import ClusteredSolver


def single_task(problem: Problem, **options: Any) -> Solution:
    """Fit each task independently: γ = 0, with no graph.

    Args:
        problem: the rows, loss, C and other terms. Its γ, γ0, prior and terms on L are ignored.
        **options: passed to `solve`, which may raise its errors.

    Returns:
        The `Solution`.
    """
    return solve(_fix_graph(problem, gamma=0.0, prior=Complete(0.0)), **options)


def regmtl(problem: Problem, **options: Any) -> Solution:
    """Fit RegMTL (Evgeniou and Pontil 2004): L is the complete graph, so the penalty is γn Σ ‖w − w̄‖².

    Args:
        problem: the rows, loss, C, γ and other terms. Its γ0, prior and terms on L are ignored.
        **options: passed to `solve`, which may raise its errors.

    Returns:
        The `Solution`.
    """
    return solve(_fix_graph(problem, prior=None), **options)


def _fix_graph(problem: Problem, **changes: Any) -> Problem:
    return problem.replace(
        gamma0=np.inf,
        constraints=[term for term in problem.constraints if term.on != "L"],
        penalties=[term for term in problem.penalties if term.on != "L"],
        **changes,
    )


@dataclass(frozen=True, repr=False, eq=False)
class ClusteredFit(Tabular):
    """A fit of convex clustered MTL.

    Attributes:
        problem: the source of the rows, the loss and C.
        k, rho, eta: the settings of `clustered_mtl`.
        weights: W, with one row for each of `problem.tasks`.
        objective: the objective at W and the optimal M.
        gap: a bound on the objective's excess over its global minimum, relative to the objective.
        ok: whether the gap is within the tolerance.
        seconds: the elapsed time.
    """

    problem: Problem
    k: int
    rho: float
    eta: float
    weights: Array
    objective: float
    gap: float
    ok: bool
    seconds: float

    @cached_property
    def M(self) -> Array:
        """The relaxed cluster matrix, (tasks, tasks), computed on first access."""
        n = len(self.weights)
        check_memory(24.0 * n**2, f"the cluster matrix of {n:,} tasks", "use the weights instead")
        return ClusterPenalty(self.weights, self.k, self.rho, self.eta).build_matrix()

    def table(self) -> Table:
        rows = [
            ("objective", f"{self.objective:.10g}"),
            ("gap bound", f"{self.gap:.1e}{'' if self.ok else ' (NOT converged)'}"),
            ("time", f"{self.seconds:.3g} s"),
        ]
        title = f"cCMTL of {self.problem.n_tasks:,} tasks, k={self.k}, rho={self.rho:g}, eta={self.eta:g}"
        return Table(title, (), rows)


def clustered_mtl(
    problem: Problem,
    k: int,
    rho: float = 1.0,
    eta: float = 1.0,
    *,
    tol: float = 1e-10,
    max_iter: int = 2000,
    start: ClusteredFit | Solution | ArrayLike | None = None,
) -> ClusteredFit:
    """Fit convex clustered MTL (Zhou, Chen and Ye 2011), for a `SmoothLoss` or `KinkedLoss`:

        minimise C Σ ω ℓ + ρη(1 + η) tr(Wᵀ(ηI + M)⁻¹W)  subject to  tr M = k,  0 ⪯ M ⪯ I

    Args:
        problem: the rows, loss and C. Its γ, γ0, prior and terms on L are ignored.
        k: the number of clusters, at most the number of tasks.
        rho: the weight of the within-cluster variance.
        eta: the weight of ‖W‖², relative to `rho`.
        tol: the tolerance on the duality gap, relative to the objective.
        max_iter: the maximum number of Newton steps. Reaching it gives a `ConvergenceWarning` and `ok=False`.
        start: an earlier fit, or a W of shape (tasks, features). The default is zero.

    Returns:
        The `ClusteredFit`.

    Raises:
        ValueError: if a setting is out of range, or the problem has a custom loss, intercepts, or terms on W
            or the scores. `clustered_model` supports those. Also if the NumPy methods of a `Loss` subclass
            disagree with its CVXPY expression.
    """
    start_time = time.perf_counter()
    settings = validate_cluster_settings(problem, k, rho, eta)
    tol = validate_float("tol", tol)
    max_iter = validate_integer("max_iter", max_iter)
    if not isinstance(problem.loss, SmoothLoss | KinkedLoss):
        raise ValueError(f"clustered_mtl does not support {problem.loss!r}; use clustered_model instead")
    reject_intercepts_and_terms(problem, "clustered_mtl", "clustered_model")
    if start is None:
        start = np.zeros((problem.n_tasks, problem.n_features))
    elif isinstance(start, ClusteredFit | Solution):
        start = start.weights
    W = problem.as_weights(start, "start")
    best = ClusteredSolver(problem, *settings).solve(W, tol, max_iter)
    if not is_builtin(problem.loss):
        for fault in find_loss_faults(problem.loss, problem.y, problem.scores(best.W)):
            raise TermMismatchError(f"{problem.loss!r}: {fault}")
    converged = best.gap <= tol
    if not converged:
        warnings.warn(f"cCMTL's relative gap is {best.gap:.1e} at max_iter={max_iter}", ConvergenceWarning, 2)
    return ClusteredFit(problem, *settings, *best, converged, time.perf_counter() - start_time)


def clustered_model(problem: Problem, k: int, rho: float = 1.0, eta: float = 1.0) -> Model:
    """Build the problem of `clustered_mtl` as a CVXPY semidefinite program, to be solved by SCS.

    Args:
        problem: the rows, C, and any loss, intercepts, constraints and penalties on W or the scores.
        k, rho, eta: as in `clustered_mtl`.

    Returns:
        The CVXPY `problem` and its `variable` W, (tasks, features).

    Raises:
        ValueError: if `k`, `rho` or `eta` is out of range.
        TooLargeError: if the program would not fit in memory.
    """
    k, rho, eta = validate_cluster_settings(problem, k, rho, eta)
    n = problem.n_tasks
    d = problem.n_features
    check_memory(2000.0 * (n + d) ** 2, f"an SDP for {n:,} tasks and {d:,} features", "use clustered_mtl")
    model = build_weight_model(problem, None)
    M = cp.Variable((n, n), PSD=True, name="M")
    penalty = rho * eta * (1 + eta) * cp.matrix_frac(model.block, eta * np.eye(n) + M)
    constraints = [cp.trace(M) == k, M << np.eye(n), *model.constraints]
    return Model(cp.Problem(cp.Minimize(model.objective + penalty), constraints), model.block)


def validate_cluster_settings(problem: Problem, k: int, rho: float, eta: float) -> tuple[int, float, float]:
    """Validate and return k, ρ and η."""
    if validate_integer("k", k) > problem.n_tasks:
        raise ValueError(f"k must be at most the number of tasks, {problem.n_tasks}, not {k}")
    return int(k), validate_float("rho", rho), validate_float("eta", eta)


def reject_intercepts_and_terms(problem: Problem, caller: str, alternative: str) -> None:
    """Raise ValueError if `problem` has free intercepts, or a constraint or penalty that is not on L."""
    if problem.intercept:
        raise ValueError(f"{caller} does not support intercept=True; use {alternative} instead")
    for term in (*problem.constraints, *problem.penalties):
        if term.on != "L":
            raise ValueError(f"{caller} does not support {term!r}; use {alternative} instead")
