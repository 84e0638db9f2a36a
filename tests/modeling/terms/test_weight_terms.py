"""Built-in terms on W in the fast backend, singly and combined, and custom terms with a proximal operator."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import MultiTaskElasticNet

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    BACKENDS,
    FORMULAS,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    solve_by_cvxpy,
)

L = make_random_laplacian(5)
TERMS = {
    "L1": ({"penalties": [mr.L1(1.5)]}, lambda W: (1.5 * cp.sum(cp.abs(W)), [])),
    "L21": ({"penalties": [mr.L21(3)]}, lambda W: (3 * cp.sum(cp.norm(W, axis=0)), [])),
    "TraceNorm": ({"penalties": [mr.TraceNorm(2)]}, lambda W: (2 * cp.normNuc(W), [])),
    "bounds": ({"constraints": [mr.WeightBounds(0, 0.4)]}, lambda W: (0, [W >= 0, W <= 0.4])),
    "all": (
        {"penalties": [mr.L1(0.3), mr.L21(0.5), mr.TraceNorm(0.5)], "constraints": [mr.WeightBounds(-0.1)]},
        lambda W: (0.3 * cp.sum(cp.abs(W)) + (cp.sum(cp.norm(W, axis=0)) + cp.normNuc(W)) / 2, [W >= -0.1]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("loss", [*FORMULAS, "binomial"])
def test_term_loss_combinations(loss, term):
    settings, terms = TERMS[term]
    problem = make_problem(loss, weighted=True, shifted=True, C=2.0, **settings)
    fit = mr.solve(problem, "fast", n_starts=1)
    assert fit.certificate.proven
    assert compute_relative_error(fit.weights, solve_by_cvxpy(problem, loss, fit.laplacian, terms)[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("loss", ["squared", "hinge"])
def test_sparse_matches_dense(loss, term, monkeypatch):
    monkeypatch.setattr("mrmtl_cvx.optimization.fast.linalg.rows.SPARSE_THRESHOLD", 0)
    problem = make_problem(loss, d=40, rows=20, density=0.08, C=5.0, **TERMS[term][0])
    dense_problem = problem.replace(X=problem.X.toarray())
    assert compute_relative_error(mr.w_step(problem, L, "fast"), mr.w_step(dense_problem, L)) < 2e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("term", ["L1", "L21", "bounds"])
def test_zeros_and_bounds_are_exact(term, backend):
    settings, terms = TERMS[term]
    problem = make_problem(d=6, C=0.12 if term == "L21" else 1.0, **settings)
    W = mr.w_step(problem, L, backend)
    expected = solve_by_cvxpy(problem, "squared", L, terms)[0]
    is_zero = np.abs(expected) < 1e-7
    assert is_zero.any()
    assert not is_zero.all()
    assert np.array_equal(W == 0, is_zero)
    if term == "bounds":
        assert np.array_equal(W == 0.4, expected > 0.4 - 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("strength", [0.5, 3, 100])
def test_wide_problem_matches_reference(strength, loss, intercept):
    lower = np.r_[np.full(60, -np.inf), np.zeros(59), 0.01]
    settings = {"penalties": [mr.L21(strength), mr.L1(strength / 2)], "constraints": [mr.WeightBounds(lower)]}
    problem = make_problem(loss, d=120, rows=12, intercept=intercept, gamma0=5.0, **settings)

    def build_terms(W):
        norms = cp.sum(cp.norm(W, axis=0)) + cp.sum(cp.abs(W)) / 2
        return strength * norms, [W[:, 60:] >= np.tile(lower[60:], (5, 1))]

    fit = mr.solve(problem, "fast", n_starts=1)
    assert fit.certificate.proven
    assert fit.objective == pytest.approx(problem.objective(fit.weights, fit.graph))
    assert (
        compute_relative_error(fit.weights, solve_by_cvxpy(problem, loss, fit.laplacian, build_terms)[0])
        < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [2, 3])
def test_wide_estimator_support_matches_reference(class_count):
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(90) % 3, rng.normal(size=(90, 60)) * rng.uniform(0.5, 2, 60)]
    y = np.digitize(X[:, 1] - X[:, 2], [0.5, -0.5][: class_count - 1])
    fast, reference = (
        mr.MRMTLClassifier(0, penalties=[mr.L21(6)], gamma0=np.inf, backend=backend).fit(X, y)
        for backend in BACKENDS
    )
    assert fast.certificate_.proven
    assert compute_relative_error(fast.coef_, reference.coef_) < 1e-5
    assert np.array_equal(fast.coef_ == 0, np.abs(reference.coef_) < 1e-8)
    assert (fast.coef_ == 0).any()


def test_trace_norm_rank_is_exact():
    problem = make_problem(d=4, penalties=[mr.TraceNorm(12)])
    expected = solve_by_cvxpy(problem, "squared", L, lambda W: (12 * cp.normNuc(W), []))[0]
    rank = np.linalg.matrix_rank(mr.w_step(problem, L), 1e-13)
    assert rank == np.linalg.matrix_rank(expected, 1e-5)
    assert 0 < rank < 4


def test_l21_matches_multi_task_elastic_net():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 80))
    Y = X[:, :4] @ rng.normal(size=(4, 6)) + 0.1 * rng.normal(size=(30, 6))
    fit = mr.solve(mr.Problem.from_shared(X, Y, gamma=0.0, penalties=[mr.L21(20)]))
    elastic_net = MultiTaskElasticNet(22 / 60, l1_ratio=20 / 22, fit_intercept=False, tol=1e-12).fit(X, Y)
    assert fit.certificate.is_global
    assert compute_relative_error(fit.weights, elastic_net.coef_) < 1e-6
    assert np.array_equal(fit.weights == 0, elastic_net.coef_ == 0)


@pytest.mark.parametrize("feature_scale", [1e-8, 1, 1e6, 1e9, 1e12])
def test_estimator_bound_is_scale_invariant(feature_scale):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(180, 2)), columns=["a", "b"]).assign(shop=np.arange(180) % 6)
    model = mr.MRMTLRegressor("shop", C=100, constraints=[mr.WeightBounds(lower=0)])
    model.fit(X.assign(b=X.b * feature_scale), X.a - X.b + 0.1 * rng.normal(size=180))
    assert model.certificate_.proven
    assert model.solution_.backends["W"] == "fast"
    assert (model.coef_[:, 1] == 0).all()
    assert model.coef_[:, 0].mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_penalized_fit_is_scale_equivariant(scale):
    problem = make_problem(penalties=[mr.L21(3)])
    scaled = problem.replace(y=scale * problem.y, penalties=[mr.L21(3 * scale)])
    expected = solve_by_cvxpy(problem, "squared", L, TERMS["L21"][1])[0]
    assert compute_relative_error(mr.w_step(scaled, L) / scale, expected) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_estimator_with_active_bounds_is_proven(seed):
    data = mr.datasets.make_curves(12, 5, 20, n_test_rows=0, random_state=seed)
    model = mr.MRMTLRegressor(0, constraints=[mr.WeightBounds(0)], metric=["standard", "full"][seed % 2])
    model.fit(np.c_[data.task, data.X], data.y)
    assert model.certificate_.proven
    assert model.coef_.min() == 0
    assert model.coef_[model.coef_ > 0].min() > 1e-9


def make_custom_penalty(factor):
    """Return a positive-part penalty whose `prox` is correct only for `factor=1`."""
    return mr.CustomPenalty(
        lambda W: 2 * cp.sum(cp.pos(W)), prox=lambda W, step: W - W.clip(0, 2 * factor * step)
    )


def test_custom_prox_uses_fast_backend():
    problem = make_problem(penalties=[make_custom_penalty(1)])
    fit = mr.solve(problem, "fast")
    expected = solve_by_cvxpy(problem, "squared", fit.laplacian, lambda W: (2 * cp.sum(cp.pos(W)), []))[0]
    assert fit.certificate.proven
    assert compute_relative_error(fit.weights, expected) < 1e-6


def test_custom_projection_uses_fast_backend():
    zero_sum_constraint = mr.CustomConstraint(
        lambda W: cp.sum(W, axis=1) == 0, prox=lambda W, _: W - W.mean(axis=1)[:, None]
    )
    problem = make_problem("logistic", constraints=[zero_sum_constraint])
    fit = mr.solve(problem, "fast")
    expected = solve_by_cvxpy(problem, "logistic", fit.laplacian, lambda W: (0, [cp.sum(W, axis=1) == 0]))[0]
    assert fit.certificate.proven
    assert compute_relative_error(fit.weights, expected) < 1e-5


@pytest.mark.parametrize("factor", [0.5, 1.01, 2])
def test_incorrect_prox_is_rejected(factor):
    problem = make_problem(penalties=[make_custom_penalty(factor)])
    with pytest.raises(ValueError, match="prox"):
        mr.w_step(problem, L, "fast")
    expected = solve_by_cvxpy(problem, "squared", L, lambda W: (2 * cp.sum(cp.pos(W)), []))[0]
    assert compute_relative_error(mr.w_step(problem, L), expected) < 1e-6
