"""Declared losses and terms on W against dbcp, the biconvex extension of CVXPY, at 20 tasks.

    python -m benchmarks.biconvex [--only losses|terms]

Both start from the prior graph. dbcp runs with each solver at the loosest tolerance that reaches our
objective, and its least CPU time is reported. Both times include building and compiling the model.
"""

import io
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import dbcp
import numpy as np
import scipy.sparse as sp
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from . import declared_losses, declared_terms
from .common import create_parser, format_duration, print_table, require_certified

LOSSES = ("expectile", "gamma", "negative binomial", "square + pos", "berhu")
TERMS = ("simplex", "row ball", "monotone rows", "fused chain", "L1/L∞")
MAX_EXCESS = 1e-6  # Relative excess over our objective that counts as equally good.
MAX_VIOLATION = 1e-6  # An infeasible W could otherwise pass with a lower objective.
REPEAT_COUNT = 3
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
SOLVER_TOLERANCES = {
    "CLARABEL": ("tol_gap_abs", "tol_gap_rel", "tol_feas"),
    "SCS": ("eps_abs", "eps_rel"),
    "OSQP": ("eps_abs", "eps_rel"),
}


class PeerResult(NamedTuple):
    seconds: float
    solver: str
    tolerance: float
    excess: float
    distance: float


def solve_with_dbcp(problem: mr.Problem, solver: str, tolerance: float) -> tuple[np.ndarray, float, float]:
    """Return dbcp's W, objective and largest constraint violation. The graph has one variable per edge."""
    n = problem.n_tasks
    heads, tails = np.triu_indices(n, 1)
    identity = sp.eye_array(n, format="csr")
    incidence = identity[heads] - identity[tails]
    # This W satisfies every constraint in TERMS, so dbcp skips its search for a feasible point.
    W = cp.Variable((n, problem.n_features), value=np.full((n, problem.n_features), 1 / problem.n_features))
    edges = cp.Variable(len(heads), nonneg=True, value=np.ones(len(heads)))
    scores = cp.sum(cp.multiply(problem.X, W[problem.task]), axis=1)
    smoothness = edges @ cp.sum(cp.square(incidence @ W), axis=1)
    prior_distance = 2 * cp.sum_squares(edges - 1) + cp.sum_squares(abs(incidence).T @ edges - (n - 1))
    objective = problem.C * cp.sum(problem.loss.cvxpy(problem.y, scores)) + cp.sum_squares(W)
    objective += problem.gamma * (smoothness + problem.gamma0 / 2 * prior_distance)
    objective += sum(term.function(W) for term in problem.penalties)
    constraints = [item for term in problem.constraints for item in term.cvxpy(W, np.arange(n))]
    model = dbcp.BiconvexProblem(cp.Minimize(objective), [W], [edges], constraints)
    options = dict.fromkeys(SOLVER_TOLERANCES[solver], tolerance)
    # The graph step is not DPP, and both the default proximal term and DPP compilation slow dbcp down.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        model.solve(solver, lbd=0, abs_tol=0, rel_tol=tolerance, ignore_dpp=True, **options)
    violation = max((np.max(constraint.violation()) for constraint in constraints), default=0)
    return W.value, model.value, violation


def measure_best_time(function: Callable[[], object]) -> float:
    """Return the least CPU time of `REPEAT_COUNT` calls of `function`."""
    return min(timeit.repeat(function, timer=time.process_time, repeat=REPEAT_COUNT, number=1))


def tune_solver(problem: mr.Problem, fit: mr.Solution, solver: str) -> PeerResult | None:
    """Time dbcp at the loosest tolerance that matches `fit`. Return None if `solver` fails or none does."""
    for tolerance in TOLERANCES:
        run_peer = partial(solve_with_dbcp, problem, solver, tolerance)
        try:
            W, objective, violation = run_peer()
        except dbcp.error.SolveError:
            return None
        excess = (objective - fit.objective) / abs(fit.objective)
        if excess <= MAX_EXCESS and violation <= MAX_VIOLATION:
            distance = np.linalg.norm(W - fit.weights) / np.linalg.norm(fit.weights)
            return PeerResult(measure_best_time(run_peer), solver, tolerance, excess, distance)
    return None


def make_loss_problem(name: str) -> mr.Problem:
    function, _, target_kind = (declared_losses.SMOOTH_LOSSES | declared_losses.OTHER_LOSSES)[name]
    return declared_losses.make_problem(mr.CustomLoss(function), target_kind, seed=0)


def compare_times(names: tuple[str, ...], make_problem: Callable[[str], mr.Problem]) -> Iterator[list[str]]:
    """Yield a table row for each name, and one for the geometric mean of the time ratios."""
    ratios = []
    for name in names:
        problem = make_problem(name)
        fit = require_certified(mr.solve(problem, n_starts=1))
        # A new Problem has nothing cached from an earlier fit.
        seconds = measure_best_time(lambda name=name: mr.solve(make_problem(name), n_starts=1))
        peer = min(filter(None, (tune_solver(problem, fit, solver) for solver in SOLVER_TOLERANCES)))
        ratios.append(peer.seconds / seconds)
        yield [
            name,
            format_duration(seconds),
            format_duration(peer.seconds),
            f"{ratios[-1]:.1f}",
            f"{peer.solver}, {peer.tolerance:.0e}",
            f"{peer.excess:.0e}",
            f"{peer.distance:.0e}",
        ]
    yield ["geometric mean", "", "", f"{gmean(ratios):.1f}"]


def main() -> None:
    args = create_parser(__doc__).parse_args()
    header = ["Declared", "Ours", "dbcp", "Ratio", "Solver, tolerance", "Objective excess", "Distance of W"]
    if args.only in "losses":
        print_table("Losses", header, list(compare_times(LOSSES, make_loss_problem)))
    if args.only in "terms":
        make_term_problem = partial(declared_terms.make_problem, task_count=20)
        print_table("Terms on W", header, list(compare_times(TERMS, make_term_problem)))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
