"""Fit the paper's synthetic problem on both backends, and compare with single-task learning."""

import argparse

import numpy as np

from .._utils.display import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="seed of the data (default: 0)")


def run(args: argparse.Namespace) -> int:
    from ..datasets import make_curves
    from ..modeling import Problem
    from ..modeling.data import compute_row_products
    from ..optimization.cross_check import cross_check
    from ..optimization.solve import solve

    data = make_curves(random_state=args.seed)
    problem = Problem(data.X, data.y, data.task, C=1.0, gamma=1.0, gamma0=0.3)
    print(f"Two clusters of tasks, each along a curve:\n{problem}", end="\n\n", flush=True)

    check = cross_check(problem, max_iter=5, n_starts=1)
    fast, reference = check.fits
    print(check, end="\n\n")
    rows = [
        (fit.backends["W"], f"{fit.objective:.10g}", len(fit.edges), len(fit.history), f"{fit.seconds:.3f}")
        for fit in (fast, reference)
    ]
    title = "One complete run on each backend"
    print(Table(title, ("backend", "objective", "edges", "rounds", "seconds"), rows), end="\n\n")
    print(fast.certificate, end="\n\n")

    def compute_test_error(W: np.ndarray) -> float:
        return float(np.mean((data.y_test - compute_row_products(data.X_test, W, data.task_test)) ** 2))

    single_task_error = min(
        compute_test_error(solve(problem.replace(gamma=0, C=C)).weights) for C in np.geomspace(0.01, 100, 17)
    )
    errors = [
        ("single-task, at its best C", f"{single_task_error:.3f}"),
        ("MRMTL", f"{compute_test_error(fast.weights):.3f}"),
        ("the true weights", f"{compute_test_error(data.weights):.3f}"),
    ]
    print(Table(f"Test error on {len(data.y_test):,} new rows", ("model", "mean squared error"), errors))
    return 0 if check.ok and fast.certificate.ok and reference.certificate.ok else 1
