"""`solve(time_limit=...)`, on a clock that advances by one second at each reading."""

import warnings
from itertools import count

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx._utils import deadline
from mrmtl_cvx._utils.solvers import TIME_LIMIT_OPTIONS, add_time_limit, run_solver
from tests.helpers.reference_solutions import make_problem

DATA = mr.datasets.make_curves(40, 12, 8, random_state=3)
MULTIMODAL_PROBLEM = mr.Problem(DATA.X, DATA.y, DATA.task, gamma=5, gamma0=0.1)
SMALL_PROBLEM = make_problem(n=6, rows=6, seed=1, gamma=5.0, gamma0=0.03)
FUSED_PENALTY = mr.CustomPenalty(lambda W: cp.sum(cp.abs(W[1:] - W[:-1])))
SCORE_PENALTY = mr.CustomPenalty(cp.max, on="scores")
VARIANTS = {
    "squared": ({}, {}),
    "kinked": ({"loss": "absolute"}, {}),
    "L1": ({"penalties": [mr.L1(0.5)], "intercept": True}, {}),
    "declared": ({"penalties": [FUSED_PENALTY]}, {}),
    "scores": ({"penalties": [SCORE_PENALTY], "intercept": True}, {}),
    "dykstra": ({}, {"projection": "dykstra"}),
    "reference": ({}, {"backend": "cvxpy"}),
}


@pytest.fixture
def clock(monkeypatch):
    ticks = count()
    monkeypatch.setattr(deadline, "monotonic", lambda: next(ticks))
    return ticks


def solve_quietly(problem, **options):
    with warnings.catch_warnings(action="ignore", category=mr.ConvergenceWarning):
        return mr.solve(problem, **options)


@pytest.mark.parametrize("time_limit", [0.5, 12])
@pytest.mark.parametrize("variant", VARIANTS)
def test_interrupted_fit_is_not_certified(clock, variant, time_limit):
    settings, options = VARIANTS[variant]
    problem = SMALL_PROBLEM.replace(**settings)
    with pytest.warns(mr.ConvergenceWarning, match="time_limit"):
        fit = mr.solve(problem, time_limit=time_limit, **options)
    assert next(clock) <= 1.2 * time_limit + 12
    assert not fit.certificate.ok
    assert "the time limit was reached" in fit.certificate.reason
    assert fit.objective == pytest.approx(problem.objective(fit.weights, fit.graph), rel=1e-2)
    assert fit.starts == ()


@pytest.mark.slow
def test_each_limit_returns_best_fit_so_far(clock):
    first_objective = mr.solve(MULTIMODAL_PROBLEM, n_starts=1).objective
    first_ticks = next(clock)
    best_objective = mr.solve(MULTIMODAL_PROBLEM).objective
    total_ticks = next(clock) - first_ticks
    outcomes = set()
    for time_limit in np.linspace(first_ticks + 5, total_ticks + 5, 60):
        fit = solve_quietly(MULTIMODAL_PROBLEM, time_limit=time_limit)
        outcomes.add(fit.certificate.ok)
        if fit.certificate.ok:
            assert mr.certify(MULTIMODAL_PROBLEM, fit.weights, fit.laplacian).ok
            assert fit.objective <= first_objective
        else:
            assert fit.objective < 0.99 * first_objective
    assert outcomes == {True, False}
    assert fit.objective == best_objective


def test_unreached_limit_changes_nothing():
    fit = mr.solve(SMALL_PROBLEM, time_limit=1e6)
    np.testing.assert_array_equal(fit.weights, mr.solve(SMALL_PROBLEM).weights)


@pytest.mark.parametrize("solver", TIME_LIMIT_OPTIONS)
def test_native_solver_gets_remaining_time(clock, solver):
    name = TIME_LIMIT_OPTIONS[solver]
    with deadline.limit_time(10):
        assert add_time_limit(solver, {}) == {name: 9}
        assert add_time_limit(solver, {name: 2}) == {name: 2}
    x = cp.Variable(3)
    model = cp.Problem(cp.Minimize(cp.sum_squares(x)), [x >= 1])
    with deadline.limit_time(1.5), pytest.raises(deadline.DeadlineError):
        run_solver(model, solver)


@pytest.mark.parametrize("time_limit", [0, -1, np.nan, "1"])
def test_invalid_limit_raises(time_limit):
    with pytest.raises((TypeError, ValueError), match="time_limit"):
        mr.solve(SMALL_PROBLEM, time_limit=time_limit)
