"""Scale-invariant feasibility checks, and the distinction between a proof and solver consensus."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.certificates import conic
from tests.helpers.reference_solutions import BACKENDS, make_problem

UNCONSTRAINED_FIT = mr.solve(make_problem())


@pytest.mark.parametrize("factor", [1e-12, 1, 1e12])
def test_custom_constraint_is_scale_invariant(factor):
    problem = make_problem(constraints=[mr.CustomConstraint(lambda W: factor * W >= 0)])
    fit = mr.solve(problem, n_starts=1)
    expected = mr.solve(make_problem(constraints=[mr.WeightBounds(0)]), n_starts=1)
    assert fit.certificate.ok
    assert np.allclose(fit.weights, expected.weights, atol=1e-5)
    certificate = mr.certify(problem, UNCONSTRAINED_FIT.weights, UNCONSTRAINED_FIT.laplacian)
    assert "W is infeasible" in certificate.reason


def test_small_weight_bound_violation():
    problem = make_problem()
    scaled_problem = problem.replace(X=problem.X * [1, 1, 1e12])
    fit = mr.solve(scaled_problem)
    assert -1e-9 < fit.weights[:, 2].min() < 0
    bounded_problem = scaled_problem.replace(constraints=[mr.WeightBounds([-np.inf, -np.inf, 0])])
    assert "W is infeasible" in mr.certify(bounded_problem, fit.weights, fit.laplacian).reason


@pytest.mark.parametrize("backend", BACKENDS)
def test_small_conflicting_degree_bounds_raise(backend):
    bounds = mr.DegreeBounds({0: 1e-12}, dict.fromkeys(range(1, 5), 1e-14))
    with pytest.raises(mr.InfeasibleError):
        mr.solve(make_problem(constraints=[bounds]), backend)


@pytest.mark.slow
def test_small_degree_lower_bound():
    problem = make_problem(gamma=0.01, gamma0=1e-6, constraints=[mr.DegreeBounds(lower=1e-12)])
    fit = mr.solve(problem)
    assert fit.certificate.proven
    assert fit.laplacian.diagonal().min() == pytest.approx(1e-12, rel=1e-6, abs=0)
    assert "L is infeasible" in mr.certify(problem, fit.weights, np.zeros((5, 5))).reason


def test_solver_consensus_is_not_proof(monkeypatch):
    monkeypatch.setattr(conic, "MAX_BACKWARD_ERROR", -1.0)
    problem = make_problem(penalties=[mr.CustomPenalty(cp.norm1)], gamma0=1e3)
    fit = mr.solve(problem)
    assert fit.certificate.ok
    assert not fit.certificate.proven
    assert not fit.certificate.is_global
    assert "by agreement between solvers" in repr(fit)
    assert "proven" in repr(UNCONSTRAINED_FIT)
