"""Both implementations of each built-in term agree with its CVXPY expression."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.terms.conformance import find_loss_faults
from mrmtl_cvx.optimization.definitions import define_problem
from mrmtl_cvx.optimization.definitions.graph_terms import solve_degrees
from tests.helpers.reference_solutions import FORMULAS, make_problem

SETTINGS = {"eps_abs": 1e-11, "eps_rel": 1e-11}
WEIGHT_TERMS = {
    "l1": {"penalties": [mr.L1(0.7)]},
    "l21": {"penalties": [mr.L21(2.5)]},
    "sparse group": {"penalties": [mr.L1(0.3), mr.L21(1.5)]},
    "trace norm": {"penalties": [mr.TraceNorm(2.5)]},
    "bounds": {"constraints": [mr.WeightBounds([-0.5, None, 0], 0.4)]},
}


@pytest.mark.parametrize("loss", [*FORMULAS, "binomial"])
def test_loss_matches_expression(loss):
    problem = make_problem("logistic" if loss == "binomial" else loss, rows=100)
    if loss == "binomial":
        problem = problem.replace(loss=loss, y=np.linspace(0, 1, problem.n_rows))
    z = np.random.default_rng(0).normal(scale=3, size=problem.n_rows)
    assert type(define_problem(problem).loss) is not type(problem.loss)
    assert find_loss_faults(define_problem(problem).loss, problem.y, z) == []


@pytest.mark.parametrize("task_count", [2, 5])
@pytest.mark.parametrize("transform", [define_problem, mr.Problem.replace], ids=["definition", "fast"])
@pytest.mark.parametrize("name", WEIGHT_TERMS)
def test_envelope_matches_expression(name, transform, task_count):
    problem = transform(make_problem(n=task_count, **WEIGHT_TERMS[name]))
    [(term, _)] = problem.composed_terms
    W, s, direction = np.random.default_rng(1).normal(size=(3, task_count, 3))
    sigma = np.full((1, 1), 2.0)
    Z = cp.Variable(W.shape)
    objective = cp.sum_squares(W - Z) + cp.sum(cp.multiply(s, W - Z))
    if problem.penalties:
        model = cp.Problem(cp.Minimize(objective + term.cvxpy(Z)))
    else:
        model = cp.Problem(cp.Minimize(objective), term.cvxpy(Z, problem.tasks))
    model.solve("SCS", **SETTINGS)
    envelope = term.envelope(W, s, sigma)
    np.testing.assert_allclose(envelope.point, Z.value, atol=1e-7)
    np.testing.assert_allclose(envelope.subgradient, s + 2 * (W - Z.value), atol=1e-7)
    difference = (term.envelope(W + 1e-7 * direction, s, sigma).subgradient - envelope.subgradient) / 1e-7
    np.testing.assert_allclose(envelope.curvature(sigma).apply(direction), difference, atol=1e-5)
    if problem.penalties:
        assert term.value(W) == pytest.approx(term.cvxpy(cp.Constant(W)).value)


@pytest.mark.parametrize("barrier", [0.0, 0.5])
@pytest.mark.parametrize("total", [None, 7.0])
def test_degrees_match_cvxpy(total, barrier):
    constraints = [mr.DegreeBounds(0.2, 2.5), *([mr.TotalDegree(total)] if total else [])]
    bounds = define_problem(make_problem(constraints=constraints)).graph_bounds
    target = np.array([-3, 0.1, 1, 2, 9])
    degrees = cp.Variable(5)
    objective = cp.sum_squares(degrees - target) / 2 - barrier * cp.sum(cp.log(degrees))
    limits = [degrees >= 0.2, degrees <= 2.5, *([cp.sum(degrees) == total] if total else [])]
    cp.Problem(cp.Minimize(objective), limits).solve("SCS", **SETTINGS)
    np.testing.assert_allclose(solve_degrees(bounds, target, barrier)[0], degrees.value, atol=1e-7)
