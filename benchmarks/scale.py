"""Time and peak memory of the default call on large problems, each in a separate process."""

import multiprocessing
import resource
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from . import public_data, yardstick
from .common import build_problem, create_parser, format_duration, print_table, require_certified


def prepare_interleaved(rows, features, tasks, loss="squared"):
    rng = np.random.default_rng(0)
    W = mr.datasets.make_curves(tasks, features, 1, n_test_rows=0).weights
    X = rng.standard_normal((rows, features))
    task = rng.integers(tasks, size=rows)
    y = rng.normal(size=rows)
    for column, weights in zip(X.T, W.T):
        y += column * weights[task]
    y = y if loss == "squared" else np.sign(y)
    return X.nbytes + y.nbytes + task.nbytes, lambda: mr.solve(
        mr.Problem(X, y, task, loss, 1, 10 / tasks, 0.08)
    )


def prepare_curves(*shape, **changes):
    case = yardstick.make_helix_case(*shape)
    return case.X.nbytes + 2 * case.y.nbytes, lambda: mr.solve(build_problem(case).replace(**changes))


def prepare_multiclass(n_classes, rows=25_000, features=10, tasks=50):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    task = np.arange(rows) % tasks
    W = rng.normal(size=(features, n_classes))
    y = np.empty(rows, dtype=int)
    for k in range(tasks):
        scores = X[task == k] @ (W + rng.normal(size=W.shape) / 2)
        y[task == k] = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    table = np.column_stack([task, X])
    return table.nbytes, lambda: mr.MRMTLClassifierCV(0, progress=False).fit(table, y).solution_


def prepare_amazon(args, loss):
    rows = public_data.load_dataset(args.data, "amazon")
    problem = rows.X, 2 * rows.y - 1, rows.task, loss, 0.1, 1, 10
    return 12 * rows.X.nnz, lambda: mr.solve(mr.Problem(*problem))


def prepare_tuned(args, name):
    rows = public_data.load_dataset(args.data, name)
    estimator_class = mr.MRMTLClassifierCV if rows.loss == "logistic" else mr.MRMTLRegressorCV
    size = 12 * rows.X.nnz if name == "amazon" else rows.table.nbytes
    return size, lambda: estimator_class(0, loss=rows.loss, progress=False).fit(rows.table, rows.y).solution_


WORKLOADS = {
    "200 tasks x 10 features x 12 rows": lambda args: prepare_curves(200, 10, 12),
    "200 x 10 x 120": lambda args: prepare_curves(200, 10, 120),
    "200 x 100 x 12": lambda args: prepare_curves(200, 100, 12),
    "2,000 x 10 x 12": lambda args: prepare_curves(2000, 10, 12),
    "20,000 x 10 x 12": lambda args: prepare_curves(20_000, 10, 12),
    "20,000 x 10 x 12, γ0 = 2.4e-4": lambda args: prepare_curves(20_000, 10, 12, gamma0=2.4e-4),
    "100,000 x 10 x 12, γ0 = 1.6e-5": lambda args: prepare_curves(100_000, 10, 12, gamma0=1.6e-5),
    "10 classes, tuned: 25,000 rows x 10 features, 50 tasks": lambda args: prepare_multiclass(10),
    "100 classes, the same": lambda args: prepare_multiclass(100),
    "500,000 rows x 20 features, 1,000 interleaved tasks": lambda args: prepare_interleaved(
        500_000, 20, 1000
    ),
    "5,000,000 rows, the same": lambda args: prepare_interleaved(5_000_000, 20, 1000),
    "5,000,000 rows, logistic": lambda args: prepare_interleaved(5_000_000, 20, 1000, "logistic"),
    "Amazon, logistic": lambda args: prepare_amazon(args, "logistic"),
    "Amazon, hinge": lambda args: prepare_amazon(args, "hinge"),
    "Tuned fit, Amazon": lambda args: prepare_tuned(args, "amazon"),
    "Tuned fit, chem97": lambda args: prepare_tuned(args, "chem97"),
    "Tuned fit, detailing": lambda args: prepare_tuned(args, "detailing"),
}
SLOW_WORKLOADS = (
    "20,000 x 10 x 12, γ0 = 2.4e-4",
    "100,000 x 10 x 12, γ0 = 1.6e-5",
    "100 classes, the same",
    "5,000,000 rows, logistic",
)


def parse_arguments():
    result = create_parser(__doc__)
    result.add_argument("--threads", type=int, default=1)
    result.add_argument("--slow", action="store_true", help="include the workloads that take minutes")
    return result.parse_args()


def measure_workload(name):
    prepare_curves(20, 10, 12)[1]()  # Loads the solvers before anything is timed.
    size, run_fit = WORKLOADS[name](parse_arguments())
    with threadpool_limits(parse_arguments().threads):
        start_time = time.perf_counter()
        fit = require_certified(run_fit())
    seconds = time.perf_counter() - start_time
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        name,
        format_duration(seconds),
        len(fit.history),
        f"{len(fit.edges):,}",
        f"{size / 1e6:,.1f}",
        f"{peak / 1e6:,.0f}",
    )


if __name__ == "__main__":
    args = parse_arguments()
    names = [name for name in WORKLOADS if args.only in name and (args.data or name[0].isdigit())]
    if not args.slow:
        names = [name for name in names if name not in SLOW_WORKLOADS]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure_workload, names, chunksize=1)
    print_table(
        "Scale", ["Workload", "Time", "Rounds of the best run", "Edges", "Data, MB", "Process peak, MB"], rows
    )
