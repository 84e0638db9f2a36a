"""Penalties and constraints declared in CVXPY: whether their fits are proven and right, and their cost.

    python -m benchmarks.declared_terms [--data DATA] [--only proofs|times|scale|data]

`proofs` fits random compositions of atoms, compares the term's block with an independent CVXPY model, and
certifies that block with a planted relative error of 1e-4. The exit status is 1 if a proven block differs
from the model's, or an error is accepted. The other tables have CPU times on one thread.
"""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import cvxpy as cp
import numpy as np
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr
from tests.helpers.random_terms import accepts_planted_error, make_random_case, measure_error

from . import public_data
from .common import create_parser, evaluate_in_subprocess, format_duration, print_table, require_certified

MAX_ERROR = 2e-6  # The certificate's tolerance, plus as much for the independent solver.
PROOF_SEEDS = range(1000, 1300)  # Disjoint from the seeds of the tests.
WRONG = "proven, but further than 2e-6 from the independent model"
ACCEPTED = "planted error accepted"
OUTCOMES = ("proven", "passed by agreement", "uncertified", "raised", WRONG, ACCEPTED)


def compute_network_lasso(W: cp.Expression) -> cp.Expression:
    """Sum the distances over a ring lattice, in which each task has four neighbours."""
    indices = np.arange(W.shape[0])
    return sum(cp.sum(cp.norm(W - W[np.roll(indices, offset)], 2, axis=1)) for offset in (1, 2))


def equalize_group_means(W: cp.Expression) -> cp.Constraint:
    """Give the first and second halves of the tasks equal mean scores at the feature vector of ones."""
    half = W.shape[0] // 2
    return cp.mean(W[:half]) == cp.mean(W[half:])


def bound_fiedler_value(L: cp.Expression) -> cp.Constraint:
    """Bound the second smallest eigenvalue of L below by 1."""
    n = L.shape[0]
    return cp.lambda_min(L + np.ones((n, n))) >= 1


TERMS = {
    "simplex": mr.CustomConstraint(lambda W: [W >= 0, cp.sum(W, axis=1) == 1]),
    "sum to one": mr.CustomConstraint(lambda W: cp.sum(W, axis=1) == 1),
    "row ball": mr.CustomConstraint(lambda W: cp.norm(W, 2, axis=1) <= 1),
    "monotone rows": mr.CustomConstraint(lambda W: W[:, :-1] <= W[:, 1:]),
    "fairness": mr.CustomConstraint(equalize_group_means),
    "fused chain": mr.CustomPenalty(lambda W: 2 * cp.sum(cp.abs(W[1:] - W[:-1]))),
    "network lasso": mr.CustomPenalty(lambda W: 2 * compute_network_lasso(W)),
    "L1/L∞": mr.CustomPenalty(lambda W: W.shape[0] * cp.sum(cp.max(cp.abs(W), axis=0))),
    "nuclear norm": mr.CustomPenalty(lambda W: 20 * cp.normNuc(W)),
    "trace of L": mr.CustomConstraint(lambda L: cp.trace(L) == 2 * L.shape[0], on="L"),
    "degree entropy": mr.CustomPenalty(lambda L: -cp.sum(cp.entr(cp.diag(L))), on="L"),
    "log-det": mr.CustomPenalty(lambda L: -cp.log_det(L + 1 / L.shape[0]), on="L"),
    "Fiedler bound": mr.CustomConstraint(bound_fiedler_value, on="L"),
}
SEMIDEFINITE_GRAPH_TERMS = ("log-det", "Fiedler bound")


def classify_fit(seed: int) -> list[str]:
    """Return the entries of `OUTCOMES` that hold for the random composition of `seed`."""
    try:
        case = make_random_case(seed)
        fit = mr.solve(case.problem, n_starts=1)
    except Exception as error:
        print(f"seed {seed}: {error!r}", file=sys.stderr)
        return ["raised"]
    if not fit.certificate.ok:
        return ["uncertified"]
    outcomes = ["proven" if fit.certificate.proven else "passed by agreement"]
    if fit.certificate.proven and measure_error(case, fit) > MAX_ERROR:
        outcomes.append(WRONG)
    if accepts_planted_error(case, fit):
        outcomes.append(ACCEPTED)
    return outcomes


def count_outcomes(seeds: range) -> Counter[str]:
    counts: Counter[str] = Counter()
    for seed in seeds:
        outcomes = classify_fit(seed)
        counts.update(outcomes)
        if outcomes != ["proven"]:
            print(f"seed {seed}: {'; '.join(outcomes)}", file=sys.stderr)
    return counts


def make_term_arguments(name: str) -> dict[str, list]:
    """Return the keyword argument of `Problem` that adds the term `name`."""
    term = TERMS[name]
    return {"penalties" if isinstance(term, mr.CustomPenalty) else "constraints": [term]}


def make_problem(name: str, task_count: int) -> mr.Problem:
    data = mr.datasets.make_curves(task_count, 10, 30, n_test_rows=0)
    return mr.Problem(data.X, data.y, data.task, gamma=0.5, gamma0=0.5, **make_term_arguments(name))


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the CPU seconds of one call of `function`, and its result."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def time_fit(name: str, task_count: int, n_starts: int | str = 1) -> tuple[float, mr.Solution]:
    """Time a certified fit with the term `name`, compilation included, after a warm-up on four tasks."""
    mr.solve(make_problem(name, 4), n_starts=1)
    return measure_cpu_time(
        lambda: require_certified(mr.solve(make_problem(name, task_count), n_starts=n_starts))
    )


def format_time(seconds: float, fit: mr.Solution) -> str:
    return (
        format_duration(seconds) if fit.certificate.proven else f"{format_duration(seconds)} (by agreement)"
    )


def time_terms() -> Iterator[list[str]]:
    for name, term in TERMS.items():
        row = [name, term.on]
        for task_count in (20,) if name in SEMIDEFINITE_GRAPH_TERMS else (20, 60):
            row += [format_time(*time_fit(name, task_count, n_starts)) for n_starts in (1, "auto")]
        yield row


def measure_large_fit(name: str) -> list[str]:
    """Return the table row of one run at 1,000 tasks. The peak resident memory is the whole process's."""
    seconds, fit = time_fit(name, 1000)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return [name, format_time(seconds, fit), f"{peak_bytes / 1e6:.0f} MB"]


def time_public_data(directory: Path) -> Iterator[list[str]]:
    survey = public_data.load_dataset(directory, "computer_survey")
    landmine = public_data.load_dataset(directory, "landmine")
    landmine.X = np.column_stack([scale(landmine.X), np.ones(len(landmine.y))])
    landmine.y = 2 * landmine.y - 1
    for title, rows, name in (("Computer survey", survey, "simplex"), ("Landmine", landmine, "log-det")):
        mr.solve(make_problem(name, 4), n_starts=1)
        problem = mr.Problem(rows.X, rows.y, rows.task, rows.loss, **make_term_arguments(name))
        seconds, fit = measure_cpu_time(lambda problem=problem: mr.solve(problem))
        yield [title, name, str(problem.n_tasks), format_duration(seconds), fit.certificate.verdict]


def main() -> int:
    args = create_parser(__doc__).parse_args()
    counts: Counter[str] = Counter()
    if args.only in "proofs":
        counts = count_outcomes(PROOF_SEEDS)
        print_table("Random compositions", ["Outcome", "Count"], [[name, counts[name]] for name in OUTCOMES])
    if args.only in "times":
        header = ["Term", "On", "20 tasks, one run", "Default", "60 tasks, one run", "Default"]
        print_table("Times", header, list(time_terms()))
    if args.only in "scale":
        calls = [f"measure_large_fit({name!r})" for name in ("simplex", "fused chain", "network lasso")]
        rows = [evaluate_in_subprocess(sys.executable, "declared_terms", call) for call in calls]
        print_table("1,000 tasks", ["Term", "One run", "Peak memory"], rows)
    if args.data and args.only in "data":
        print_table(
            "Public data", ["Data", "Term", "Tasks", "Default", "Verdict"], list(time_public_data(args.data))
        )
    return int(counts[WRONG] + counts[ACCEPTED] > 0)


if __name__ == "__main__":
    with threadpool_limits(1):
        raise SystemExit(main())
