"""Time the oracle beside `certify` on one large fit: `python -m benchmarks.oracle --tasks 2000`."""

import argparse
import time
import tracemalloc
from collections.abc import Callable

from tabulate import tabulate

import mrmtl_cvx as mr
from mrmtl_cvx import testing


def measure_call(call: Callable[[], object], repeat_count: int) -> tuple[float, float]:
    """Return the minimum CPU time in seconds and the peak allocated memory in MB."""
    seconds = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        call()
        seconds.append(time.process_time() - start_time)
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    data = mr.datasets.make_curves(parser.parse_args().tasks, 10, 12)
    problem = mr.Problem(data.X, data.y, data.task, gamma=0.01, gamma0=0.003)
    fit = mr.solve(problem, n_starts=1)
    W = fit.weights
    L = fit.laplacian
    rows = [
        ("certify", *measure_call(lambda: mr.certify(problem, W, L), 5)),
        ("assert_stationary", *measure_call(lambda: testing.assert_stationary(problem, W, L), 5)),
        (
            "a wrong W, with its diagnosis",
            *measure_call(lambda: testing.judge_stationary(problem, 1.01 * W, L), 1),
        ),
    ]
    print(tabulate(rows, ["call", "seconds", "MB"], tablefmt="github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
