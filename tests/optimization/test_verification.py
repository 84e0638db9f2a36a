"""Verification is a pure function, and a user's NumPy methods only accelerate."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.dispatch import BlockSolvers
from mrmtl_cvx.optimization.interface import Options
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    project_by_nnls,
    solve_by_cvxpy,
)

FEATURE_WEIGHTS = np.array([0.0, 1.0, 8.0])


def shrink_entries(W, threshold):
    return W - W.clip(-threshold, threshold)


class ExpressionOnlyL1(mr.L1):
    """Its inherited NumPy methods are those of another penalty."""

    def cvxpy(self, W):
        return self.strength * cp.sum(cp.abs(W) @ FEATURE_WEIGHTS)


class WeightedL1(ExpressionOnlyL1):
    def value(self, W):
        return self.strength * (np.abs(W) @ FEATURE_WEIGHTS).sum()

    def prox(self, W, step):
        return shrink_entries(W, step * self.strength * FEATURE_WEIGHTS)


class WrongValueL1(WeightedL1):
    def value(self, W):
        return 1.001 * super().value(W)


class WrongProxL1(WeightedL1):
    def prox(self, W, step):
        return super().prox(W, 1.002 * step)


class WrongShapeL1(WeightedL1):
    def prox(self, W, step):
        return super().prox(W, step)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "hinge"},
        {"loss": "huber", "intercept": True, "penalties": [mr.L21(1)]},
        {"constraints": [mr.CustomConstraint(lambda W: cp.norm(W, axis=1) <= 1)]},
        {"penalties": [mr.CustomPenalty(lambda L: cp.max(cp.diag(L)), "L")]},
    ],
)
def test_certificate_does_not_depend_on_solver_history(settings):
    fit = mr.solve(problem := make_problem(gamma=2, gamma0=0.2, **settings))
    assert fit.certificate.proven
    assert mr.certify(problem, fit.weights, fit.graph) == fit.certificate


@pytest.mark.parametrize("settings", [{"loss": "hinge"}, {"penalties": [mr.L1(1)]}])
def test_verifying_does_not_change_solvers(settings):
    results = []
    for verifies in (False, True):
        solvers = BlockSolvers(make_problem(**settings), Options())
        W = solvers.weights.solve_subproblem(solvers.problem.prior_graph, None, 1e-2)
        graph = solvers.graph.solve_subproblem(W)
        if verifies:
            assert not solvers.certify_pair(2 * W, graph).ok
        results.append(solvers.weights.solve_subproblem(graph, W, 1e-2))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "penalty_type", [WeightedL1, ExpressionOnlyL1, WrongValueL1, WrongProxL1, WrongShapeL1]
)
def test_subclass_is_defined_by_its_expression(penalty_type):
    problem = make_problem(gamma0=5, penalties=[penalty_type(2.0)])
    fit = mr.solve(problem)
    expected = solve_by_cvxpy(
        problem, "squared", fit.laplacian, lambda W: (problem.penalties[0].cvxpy(W), [])
    )[0]
    assert fit.certificate.proven
    assert compute_relative_error(fit.weights, expected) < 2e-6
    assert fit.objective == pytest.approx(
        problem.replace(penalties=[WeightedL1(2.0)]).objective(fit.weights, fit.graph)
    )
    assert mr.testing.judge_w_step(problem, fit.laplacian, expected).ok
    if penalty_type is WeightedL1:
        assert mr.solve(problem, "fast").backends["W"] == "fast"
    else:
        with pytest.raises(ValueError, match=f"cannot serve {penalty_type.__name__}"):
            mr.solve(problem, "fast")


def test_subclass_of_graph_constraint_uses_its_expression():
    class HalvedTotal(mr.TotalDegree):
        def cvxpy(self, L, tasks):
            return [cp.trace(L) == self.total / 2]

    fit = mr.solve(make_problem(constraints=[HalvedTotal(8)]))
    assert fit.certificate.proven
    assert np.trace(fit.laplacian) == pytest.approx(4)


@pytest.mark.parametrize("backend", ["auto", "cvxpy"])
@pytest.mark.parametrize("prox", [None, shrink_entries])
def test_parameter_change_takes_effect(prox, backend):
    strength = cp.Parameter(nonneg=True)
    penalty = mr.CustomPenalty(lambda W: strength * cp.norm1(W), prox=prox)
    Y = np.array([[3.0, -9.0], [0.5, 6.0]])
    problem = mr.Problem.from_shared(np.eye(2), Y, gamma=0, penalties=[penalty])
    with pytest.raises(ValueError, match="value is not set"):
        mr.solve(problem, backend)
    for strength.value in (1.0, 8.0):
        expected = shrink_entries(Y.T / 2, strength.value / 4)
        np.testing.assert_allclose(mr.solve(problem, backend).weights, expected, atol=1e-6)


@pytest.mark.parametrize("accelerate", [False, True])
def test_dykstra_drives_a_fit(accelerate):
    problem = make_problem(gamma=0.5, gamma0=0.5)
    fit = mr.solve(problem, accelerate=accelerate, projection="dykstra")
    assert fit.certificate.proven
    assert fit.backends["L"] == "fast (dykstra)"
    assert (
        compute_relative_error(
            fit.laplacian, project_by_nnls(build_complete_laplacian(5) - 2 * fit.weights @ fit.weights.T)
        )
        < 1e-6
    )


def test_dykstra_is_cross_validated():
    report = mr.cross_check(make_problem(gamma0=0.5), max_iter=3, projection="dykstra", n_starts=1)
    assert report.ok
    assert "fits" not in vars(report) and repr(report) and "fits" not in vars(report)
    assert report.fits[0].backends["L"] == "fast (dykstra)"


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"projection": "admm"}, "projection must be"),
        ({}, {"projection": "dykstra", "backend": "cvxpy"}, "CVXPY does not use"),
        ({"constraints": [mr.DegreeBounds(upper=2)]}, {"projection": "dykstra"}, "DegreeBounds"),
    ],
)
def test_invalid_projection(settings, options, message):
    with pytest.raises(ValueError, match=message):
        mr.solve(make_problem(**settings), **options)
