"""Time operations on sparse graphs at two sizes, to show that they scale with the number of edges."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import mrmtl_cvx as mr

from .common import format_duration, measure_time, print_table, require_certified


def make_chain_problem(n):
    return mr.Problem(np.ones((n, 1)), np.arange(n) % 7, np.arange(n), prior=mr.Chain(), gamma0=np.inf)


def make_line_problem(n):
    """Tasks along a line, spaced to have about five neighbours each."""
    y = np.arange(n) + np.random.default_rng(0).random(n) / 2
    return mr.Problem(np.ones((n, 1)), y, np.arange(n), gamma=0.1 / n, gamma0=0.5 / n)


def time_operations(problem, path):
    fit = require_certified(mr.solve(problem, n_starts=1))
    operations = (
        lambda: sum(1 for _ in fit.edges),
        lambda: fit.edges.neighbours(7),
        fit.edges.components,
        partial(mr.save, fit, path),
        lambda: len(mr.load(path).edges),
    )
    return f"{len(fit.edges):,}", *(format_duration(measure_time(operation)[0]) for operation in operations)


if __name__ == "__main__":
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        rows = [
            (name, f"{n:,}", *time_operations(make_problem(n), Path(directory, "fit.npz")))
            for name, make_problem in (("chain", make_chain_problem), ("learned", make_line_problem))
            for n in (10_000, 100_000)
        ]
    print_table(
        "Sparse graphs",
        ["Graph", "Tasks", "Edges", "List them", "Neighbours", "Components", "Save", "Load and count"],
        rows,
    )
