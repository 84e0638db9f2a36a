"""Time the default call against its peers, side by side on one thread.

Sizes are tasks x features x rows per task. Each time is the least of up to nine calls, and the table has the
median over the seeds. A peer makes one run, and stops when W changes by a relative 1e-6.
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from . import public_data, yardstick
from .common import (
    build_problem,
    create_parser,
    format_duration,
    measure_time,
    print_table,
    require_certified,
)

MAX_PEER_SECONDS = 3  # A peer that takes longer gets no tighter tolerance.


class Comparison(NamedTuple):
    seconds: float
    peer_seconds: float
    discrepancy: tuple[str, float]
    single_run_seconds: float = np.nan


def time_full_fit(peer, shape, loss, seed, backend="auto"):
    case = yardstick.make_helix_case(*shape, loss=loss, seed=seed)

    def time_solve(**options):
        return measure_time(lambda: require_certified(mr.solve(build_problem(case), backend, **options)))

    seconds, fit = time_solve()
    peer_seconds, (W, S) = measure_time(lambda: getattr(yardstick, peer)(case))
    excess = fit.objective / fit.problem.objective(W, np.diag(S.sum(axis=1)) - S) - 1
    return Comparison(seconds, peer_seconds, ("objective", excess), time_solve(n_starts=1)[0])


def time_projection(peer, seed):
    case = yardstick.make_helix_case(200, 20, 30, seed=seed)
    W = mr.solve(build_problem(case), n_starts=1).weights
    M = 200 * np.eye(200) - 1 - (W - W.mean(axis=0)) @ (W - W.mean(axis=0)).T / case.gamma0
    mrmtl_time, L = measure_time(lambda: mr.project_laplacian(M))
    if peer == "dykstra":
        peer_time, other = measure_time(lambda: mr.project_laplacian(M, "dykstra"))
    else:
        peer_time, S = measure_time(lambda: yardstick.solve_cvxpy_l_step(W, case.gamma0))
        other = np.diag(S.sum(axis=1)) - S
    return Comparison(mrmtl_time, peer_time, ("distance", np.linalg.norm(L - other) / np.linalg.norm(L)))


def time_w_step(problem, seed):
    """Time the fastest scikit-learn solver and tolerance that reach 1e-6, excluding the feature map."""
    L = mr.solve(problem, n_starts=1).laplacian
    mrmtl_time, W = measure_time(lambda: mr.w_step(problem.replace(y=problem.y), L))
    features = mr.SingleTaskFeatures(problem, L)
    options = {"C": problem.C / 2, "fit_intercept": False, "max_iter": 200_000, "random_state": seed}
    solvers = [partial(LinearSVC, loss="hinge")]
    if problem.loss == mr.Logistic():
        solvers = [partial(LogisticRegression, solver=s) for s in ("lbfgs", "newton-cg", "newton-cholesky")]
    results = []
    for solver in solvers:
        for tol in 10.0 ** -np.arange(3, 12):
            model = solver(tol=tol, **options)
            with warnings.catch_warnings(action="ignore"):
                seconds, _ = measure_time(partial(model.fit, features.X, problem.y), 0.3)
            error = np.linalg.norm(features.weights(model.coef_[0]) - W) / np.linalg.norm(W)
            if error <= 1e-6 or seconds > MAX_PEER_SECONDS:
                break
        results.append((error > 1e-6, seconds, error))
    _, peer_time, error = min(results)
    return Comparison(mrmtl_time, peer_time, ("distance", error))


def time_landmine(directory, loss, seed):
    rows = public_data.load_dataset(directory, "landmine")
    X = np.column_stack([(rows.X - rows.X.mean(axis=0)) / rows.X.std(axis=0), np.ones(len(rows.y))])
    return time_w_step(mr.Problem(X, 2 * rows.y - 1, rows.task, loss, gamma=0.3, gamma0=0.1), seed)


def list_comparisons(directory):
    """Yield each workload, its peer, and a function from a seed to a `Comparison`."""

    def list_full_fits(peer, loss, *shapes, backend="auto"):
        for shape in shapes:
            workload = (
                f"{'Reference' if backend == 'cvxpy' else 'Whole'} fit, {loss}, {' x '.join(map(str, shape))}"
            )
            yield workload, peer, partial(time_full_fit, peer, shape, loss, backend=backend)

    yield from list_full_fits("fit_cvxpy", "squared", (20, 10, 30), (100, 20, 30))
    for loss in ("logistic", "hinge"):
        yield from list_full_fits("fit_cvxpy", loss, (20, 10, 30))
    yield from list_full_fits("fit_numpy", "squared", (20, 10, 30), (100, 20, 30), (500, 20, 15))
    yield "Projection, 200 tasks", "OSQP through CVXPY", partial(time_projection, "osqp")
    yield "Projection, 200 tasks", "Dykstra", partial(time_projection, "dykstra")
    for loss in ("logistic", "hinge"):
        case = partial(yardstick.make_helix_case, 100, 20, 30, loss)
        yield (
            f"W-step, {loss}, 100 x 20 x 30",
            "scikit-learn",
            lambda s, c=case: time_w_step(build_problem(c(s)), s),
        )
    if directory:
        yield "W-step, logistic, Landmine", "scikit-learn", partial(time_landmine, directory, "logistic")
    yield from list_full_fits("fit_cvxpy", "squared", (20, 10, 30), backend="cvxpy")


def format_ratios(ratios):
    median, low, high = (float(f"{ratio:.3g}") for ratio in np.quantile(ratios, [0.5, 0, 1]))
    return f"{median:g} ({low:g} to {high:g})"


def format_comparisons(comparisons):
    seconds, peer_seconds, discrepancies, single_run_seconds = zip(*comparisons)
    cells = [
        format_duration(np.median(seconds)),
        format_duration(np.median(peer_seconds)),
        format_ratios(np.divide(peer_seconds, seconds)),
        "{} {:.2g}".format(*max(discrepancies)),
    ]
    if np.isfinite(single_run_seconds).all():
        cells.append(format_duration(np.median(single_run_seconds)))
        cells.append(format_ratios(np.divide(peer_seconds, single_run_seconds)))
    return cells


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    time_full_fit("fit_cvxpy", (4, 3, 5), "squared", 0)  # Loads every module before anything is timed.
    with threadpool_limits(1):
        rows = [
            [workload, peer, *format_comparisons(map(compare, range(args.seeds)))]
            for workload, peer, compare in list_comparisons(args.data)
            if args.only in f"{workload} {peer}"
        ]
    header = ["Workload", "Peer", "Default call", "Peer's", "Ratio", "At most", "One run", "Its ratio"]
    print_table("Against peers", header, rows)


if __name__ == "__main__":
    main()
