"""The reference's inexact W-steps."""

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.interface import Options
from mrmtl_cvx.optimization.reference import w_step
from tests.helpers.reference_solutions import (
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_cvxpy,
)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "huber"])
def test_warm_started_steps_meet_tolerance(loss):
    problem = make_problem(loss, weighted=True)
    reference = w_step.WeightReference(problem, Options())
    for seed, tolerance in enumerate([1e-2, 1e-3, 1e-4]):
        L = make_random_laplacian(5, seed)
        W = reference.solve_approximately(problem.as_graph(L), tolerance)
        assert compute_relative_error(W, solve_by_cvxpy(problem, loss, L)[0]) < tolerance


@pytest.mark.parametrize(
    ("settings", "solver"),
    [({"scale": 1e-6}, None), ({"scale": 1e6}, None), ({"penalties": [mr.L1(1)]}, None), ({}, "CLARABEL")],
)
def test_unsuitable_steps_are_not_approximated(settings, solver):
    problem = make_problem("hinge", **settings)
    reference = w_step.WeightReference(problem, Options(solver=solver))
    assert reference.solve_approximately(problem.prior_graph, 1e-2) is None


def test_fit_survives_unconverged_approximation(monkeypatch):
    problem = make_problem("hinge")
    monkeypatch.setitem(w_step.APPROXIMATE_SETTINGS, "max_iters", 2)
    fit = mr.solve(problem, "cvxpy", n_starts=1)
    assert fit.certificate.ok
    assert np.allclose(fit.weights, solve_by_cvxpy(problem, "hinge", fit.laplacian)[0], atol=1e-5)
