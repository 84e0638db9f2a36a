"""Fits and certificates of losses that are declared only in CVXPY."""

from unittest.mock import patch

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.loss_compiler import analysis, atoms, compile_loss, compiler
from mrmtl_cvx.optimization.certificates.chords import evaluate_declaration
from mrmtl_cvx.optimization.starts import solve_approximately
from tests.helpers.random_losses import run_trial, solve_plain_model

RNG = np.random.default_rng(0)
TASK = RNG.permutation(np.repeat(np.arange(3), [8, 12, 16]))
X = np.column_stack([RNG.uniform(0.5, 1.5, len(TASK)), RNG.normal(size=(len(TASK), 2))])
Y = RNG.gamma(3, np.exp(X @ [0.2, 0.5, -0.3]) / 3)
COUNTS = RNG.poisson(Y / 2)
MASK = 1.0 * (RNG.random(len(TASK)) < 0.5)


def make_problem(function, y=Y, **settings):
    return mr.Problem(X, y, TASK, mr.CustomLoss(function), **settings)


def assert_matches_plain_model(problem, fit):
    expected = next(solve_plain_model(problem, fit.laplacian))
    assert fit.certificate.ok
    assert fit.weights == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"intercept": True, "penalties": [mr.L1(0.5)]}], ids=["ridge", "terms"]
)
@pytest.mark.parametrize(
    ("function", "y"),
    [
        pytest.param(lambda y, z: z + cp.multiply(y, cp.exp(-z)), Y, id="smooth"),
        pytest.param(lambda y, z: (y - z) ** 2.0, Y - 1, id="float exponent"),
        pytest.param(lambda y, z: cp.maximum(y - z, (z - y) / 2, 2 * (z - y) - 1) + 1, Y, id="kinks"),
        pytest.param(lambda y, z: cp.multiply(MASK, cp.abs(y - z)) + cp.square(y - z), Y, id="both"),
        pytest.param(lambda y, z: cp.multiply(y, z) - cp.log(z), Y, id="barrier"),
        pytest.param(lambda y, z: cp.power(z, 3) + cp.square(y - z), Y - 1, id="active bound"),
        pytest.param(lambda y, z: cp.power(z, 1.5) + cp.square(y - z), Y * (TASK - 1), id="zero task"),
        pytest.param(lambda y, z: z - cp.multiply(y, cp.log(z)), COUNTS, id="barrier or bound"),
    ],
)
def test_fast_fit_is_proven(function, y, settings):
    problem = make_problem(function, y, **settings)
    fit = mr.solve(problem, n_starts=1)
    assert fit.backends["W"] == "fast"
    assert fit.certificate.proven
    assert fit.certificate.weights.method == "duality gap"
    assert_matches_plain_model(problem, fit)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_composition_is_proven(seed):
    trial = run_trial(seed)
    assert trial.is_proven
    assert not trial.is_wrong
    assert trial.rejects_error


def test_parameter_change_is_used():
    quantile = cp.Parameter(nonneg=True)
    problem = make_problem(lambda y, z: cp.pos(z - y) + quantile * (y - z))
    for value in (0.2, 0.7):
        quantile.value = value
        expected = mr.solve(problem.replace(loss=mr.Quantile(value)), n_starts=1)
        assert mr.solve(problem, n_starts=1).weights == pytest.approx(expected.weights, abs=1e-5)


def test_loss_is_compiled_once_per_call():
    problem = make_problem(lambda y, z: cp.huber(y - z), gamma0=0.1)
    with patch.object(compiler, "find_kinks", wraps=compiler.find_kinks) as find_kinks:
        mr.solve(problem, n_starts=3)
    assert find_kinks.call_count == 1


def test_atom_without_rule_is_solved_in_cones():
    problem = make_problem(lambda y, z: cp.sum_largest(cp.vstack([y - z, z - y, z - 2 * y]), 2, axis=0))
    assert compile_loss(problem.loss, Y) is None
    assert_matches_plain_model(problem, mr.solve(problem, n_starts=1))


@pytest.mark.parametrize("backend", ["auto", "cvxpy"])
def test_inner_product_is_rejected(backend):
    with pytest.raises(ValueError, match=r"CustomLoss.* is not elementwise"):
        mr.solve(make_problem(lambda y, z: cp.exp(z) - y @ z), backend)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, z: cp.logistic(-z),
        lambda y, z: cp.logistic(z) - z,
        lambda y, z: cp.abs(y - z) + 2 * z,
        lambda y, z: -cp.log(z),
    ],
)
def test_unbounded_intercept_is_rejected(function):
    with pytest.raises(ValueError, match=r"intercept of task 0 is unbounded: CustomLoss"):
        mr.solve(make_problem(function, intercept=True))


@pytest.mark.parametrize("function", [lambda y, z: z - cp.log(z), lambda y, z: cp.power(z - 1, 3)])
def test_unreachable_domain_is_rejected(function):
    with pytest.raises(mr.InfeasibleError, match=r"domain of CustomLoss"):
        mr.solve(mr.Problem(X[:, 1:], Y, TASK, mr.CustomLoss(function)))


def test_declaration_is_infinite_outside_domain():
    expression = cp.inv_pos(cp.Variable(2))  # CVXPY's value at −1 is −1.
    assert evaluate_declaration(expression, np.array([[-1.0, 2.0]])).tolist() == [[np.inf, 0.5]]


def scale_slope(x, evaluate=atoms.evaluate_exp):
    value, slope, curvature = evaluate(x)
    return value, 1.002 * slope, curvature


def shift_roots(*arguments, find_roots=analysis.find_roots):
    return find_roots(*arguments) + 0.002


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda y, z: z + cp.multiply(y, cp.exp(-z)), (atoms, "evaluate_exp", scale_slope)),
        (lambda y, z: cp.power(z, 3) + cp.square(y - 1 - z), (analysis, "find_roots", shift_roots)),
    ],
)
def test_compiler_fault_is_not_certified(function, fault):
    problem = make_problem(function, gamma0=np.inf)
    laplacian = problem.prior_graph.laplacian()
    expected = next(solve_plain_model(problem, laplacian))
    with patch.object(*fault):
        faulty = solve_approximately(problem, tol=1e-10)
        assert not mr.certify(problem, faulty, laplacian).weights.ok
        assert mr.w_step(problem, laplacian, "cvxpy") == pytest.approx(expected, abs=1e-5)
    assert np.abs(faulty - expected).max() > 1e-4
