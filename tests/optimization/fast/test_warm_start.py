"""A solver without state starts from the active set of a primal point."""

from unittest.mock import patch

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.fast import KinkedSolver, ProximalSolver
from mrmtl_cvx.optimization.interface import Options


@pytest.mark.parametrize(
    ("loss", "terms"),
    [
        ("quantile", {}),
        ("hinge", {}),
        ("epsilon_insensitive", {}),
        ("squared", {"penalties": [mr.L1(3)], "constraints": [mr.WeightBounds(-0.5, 0.5)]}),
        ("logistic", {"penalties": [mr.L21(3)]}),
        ("squared", {"penalties": [mr.TraceNorm(20)]}),
        ("hinge", {"penalties": [mr.L1(1)]}),
        ("absolute", {"constraints": [mr.WeightBounds(0)]}),
    ],
)
def test_primal_warm_start_needs_no_fallback(loss, terms):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(6), 15)
    X = rng.normal(size=(90, 4))
    y = X @ [1, -1, 0.1, 0] + rng.normal(size=90)
    problem = mr.Problem(X, np.sign(y) if loss in ("hinge", "logistic") else y, task, loss, **terms)
    laplacian = problem.prior_graph.laplacian()
    start = mr.w_step(problem, (1 + 1e-5) * laplacian)
    expected = mr.w_step(problem, laplacian, "cvxpy")
    solver = ProximalSolver(problem, Options()) if terms else KinkedSolver(problem, Options())
    fallback = "_run_augmented_lagrangian" if terms else "_run_interior_point"
    with patch.object(solver, fallback, side_effect=AssertionError(fallback)):
        point = next(solver.iterate_points(problem.prior_graph, start))
    assert point.primal == pytest.approx(expected, abs=1e-6)
