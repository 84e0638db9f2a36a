import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import block_diag
from sklearn.linear_model import Ridge

import mrmtl_cvx as mr
from mrmtl_cvx.baselines.cluster_penalty import ClusterPenalty
from mrmtl_cvx.modeling.terms.losses import LOSSES


def make_problem(loss="squared", n=6, d=4, rows=8, **settings):
    data = mr.datasets.make_curves(n, d, rows, n_test_rows=0)
    y = data.y
    if LOSSES[loss].binary:
        y = np.sign(y)
    elif loss == "gamma":
        y = np.exp(y)
    elif loss in ("poisson", "tweedie", "negative_binomial"):
        y = np.abs(y).round()
    elif loss == "binomial":
        y = 1 / (1 + np.exp(-y))
    return mr.Problem(data.X, y, data.task, loss, **{"C": 0.7, "gamma": 0.4} | settings)


def solve_sdp(problem, *settings):
    model = mr.clustered_model(problem, *settings)
    model.problem.solve(solver="SCS", eps_abs=1e-9, eps_rel=1e-9)
    return model.variable.value, model.problem.value


def test_single_task_matches_ridge():
    problem = make_problem(constraints=[mr.EdgeBounds(lower=1)])
    ridge = Ridge(alpha=1 / 0.7, fit_intercept=False)
    fit = mr.single_task(problem)
    expected = [ridge.fit(problem.X[problem.task == t], problem.y[problem.task == t]).coef_ for t in range(6)]
    np.testing.assert_allclose(fit.weights, expected, atol=1e-8)
    assert len(fit.edges) == 0


def test_regmtl_is_a_special_case():
    """Section 2.3: a large γ0 gives Evgeniou and Pontil's model, a common part plus one for each task."""
    problem = make_problem()
    n = 6
    d = 4
    task_penalty = 1 + problem.gamma * n
    mean_penalty = n * task_penalty / (task_penalty - 1)  # From their Lemma 2.2.
    design = np.c_[
        problem.X / mean_penalty**0.5, block_diag(*problem.X.reshape(n, -1, d)) / task_penalty**0.5
    ]
    u = Ridge(alpha=1 / problem.C, fit_intercept=False).fit(design, problem.y).coef_
    expected = u[:d] / mean_penalty**0.5 + u[d:].reshape(n, d) / task_penalty**0.5
    np.testing.assert_allclose(mr.solve(problem.replace(gamma0=1e9)).weights, expected, atol=1e-6)
    np.testing.assert_allclose(mr.regmtl(problem.replace(prior=mr.Chain())).weights, expected, atol=1e-7)
    assert np.abs(mr.solve(problem).weights - expected).max() > 0.01


def test_cluster_structure_is_a_special_case():
    """Section 2.3: K is a Laplacian, and as the graph it gives the penalty of Jacob, Bach and Vert."""
    problem = make_problem()
    clusters = [[0, 2, 5], [1, 3], [4]]
    within = 3.0
    between = 0.5
    W = cp.Variable((6, 4))
    means = [cp.mean(W[members], axis=0) for members in clusters]
    cluster_penalty = sum(
        within * cp.sum_squares(W[t] - mean) + between * cp.sum_squares(mean - cp.mean(W, axis=0))
        for members, mean in zip(clusters, means)
        for t in members
    )
    loss = cp.sum_squares(problem.y - cp.sum(cp.multiply(problem.X, W[problem.task]), axis=1))
    cp.Problem(cp.Minimize(problem.C * loss + cp.sum_squares(W) + problem.gamma * cluster_penalty)).solve(
        "CLARABEL"
    )

    E = np.array([[t in members for members in clusters] for t in range(6)], dtype=float)
    M = E @ np.linalg.pinv(E)
    K = between * (M - 1 / 6) + within * (np.eye(6) - M)
    np.testing.assert_allclose(mr.project_laplacian(K), K, atol=1e-12)
    fit = mr.solve(
        problem.replace(prior=mr.Clusters(dict(enumerate(E.argmax(axis=1))), within, between), gamma0=np.inf)
    )
    np.testing.assert_allclose(fit.laplacian, K, atol=1e-12)
    np.testing.assert_allclose(fit.weights, W.value, atol=1e-6)


@pytest.mark.parametrize("shape", [(6, 4), (4, 7)])
@pytest.mark.parametrize("loss", LOSSES)
def test_clustered_mtl_matches_sdp(loss, shape):
    problem = make_problem(loss, *shape)
    rng = np.random.default_rng(0)
    rows = len(problem.y)
    problem = problem.replace(sample_weight=rng.integers(0, 4, rows), offset=rng.normal(size=rows) / 5)
    if shape == (4, 7):
        problem = problem.replace(X=sp.csr_array(problem.X * (rng.random(problem.X.shape) < 0.7)))
    fit = mr.clustered_mtl(problem, 2, 3.0, 0.2)
    W, objective = solve_sdp(problem, 2, 3.0, 0.2)
    assert fit.ok
    assert fit.objective == pytest.approx(objective, rel=1e-7)
    np.testing.assert_allclose(fit.weights, W, atol=1e-4)


@pytest.mark.parametrize("k", [1, 3, 5, 6])
def test_cluster_matrix_is_optimal(k):
    problem = make_problem()
    fit = mr.clustered_mtl(problem, k, rho=2.0, eta=0.3)
    W = fit.weights
    values = np.linalg.eigvalsh(fit.M)
    assert values.sum() == pytest.approx(k) and values.min() > -1e-12 and values.max() < 1 + 1e-12
    loss = np.sum((problem.y - np.sum(problem.X * W[problem.task], axis=1)) ** 2)
    penalty = 2 * 0.3 * 1.3 * np.trace(W.T @ np.linalg.solve(0.3 * np.eye(6) + fit.M, W))
    assert 0.7 * loss + penalty == pytest.approx(fit.objective)
    assert fit.objective == pytest.approx(solve_sdp(problem, k, 2.0, 0.3)[1], rel=1e-7)


@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge"])
def test_gap_bounds_suboptimality(loss):
    problem = make_problem(loss)
    optimum = solve_sdp(problem, 2, 10.0, 0.02)[1]
    for steps in (1, 2, 4):
        with pytest.warns(mr.ConvergenceWarning, match=f"max_iter={steps}"):
            fit = mr.clustered_mtl(problem, 2, 10.0, 0.02, max_iter=steps)
        assert not fit.ok and "NOT" in repr(fit)
        assert 0 < fit.objective - optimum <= fit.gap * fit.objective * (1 + 1e-9)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_penalty_derivatives(shape):
    W, D = np.random.default_rng(0).normal(size=(2, *shape))
    W *= np.geomspace(10, 0.03, shape[1])
    below, penalty, above = (ClusterPenalty(W + h * D, 2, 1.5, 0.1) for h in (-1e-6, 0, 1e-6))
    assert np.vdot(penalty.gradient, D) == pytest.approx((above.value - below.value) / 2e-6, rel=1e-6)
    np.testing.assert_allclose(penalty.apply_hessian(D), (above.gradient - below.gradient) / 2e-6, atol=1e-6)


def test_clustered_mtl_memory_is_linear():
    for n, d, rows in ((5000, 3, 2), (3, 3000, 6)):
        problem = make_problem(n=n, d=d, rows=rows)
        tracemalloc.start()
        fit = mr.clustered_mtl(problem, 2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert fit.ok and peak < max(n, d) ** 2


def test_weight_terms_require_sdp():
    problem = make_problem(constraints=[mr.WeightBounds(lower=0)], penalties=[mr.L1(4.0)])
    with pytest.raises(ValueError, match=r"WeightBounds.*clustered_model"):
        mr.clustered_mtl(problem, 2)
    with pytest.raises(ValueError, match=r"intercept=True.*clustered_model"):
        mr.clustered_mtl(make_problem(intercept=True), 2)
    # With k = n, M is the identity, and the penalty is ρη‖W‖².
    np.testing.assert_allclose(solve_sdp(problem, 6, 1.0, 1.0)[0], mr.single_task(problem).weights, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"k": 0}, {"k": 7}, {"k": 1.5}, {"rho": 0}, {"eta": -1}, {"start": [1]}]
)
def test_invalid_settings(settings):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(settings))} must"):
        mr.clustered_mtl(make_problem(), **{"k": 2} | settings)


def test_score_terms_are_kept_or_rejected():
    problem = make_problem()
    # This penalty is a second copy of the loss.
    penalty = mr.CustomPenalty(lambda z: problem.C * cp.sum_squares(problem.y - z), on="scores")
    penalized = problem.replace(penalties=[penalty])
    doubled = problem.replace(C=2 * problem.C)
    for fit in (mr.single_task, mr.regmtl):
        np.testing.assert_allclose(fit(penalized).weights, fit(doubled).weights, atol=1e-5)
    np.testing.assert_allclose(solve_sdp(penalized, 2)[0], mr.clustered_mtl(doubled, 2).weights, atol=1e-4)
    with pytest.raises(ValueError, match="does not support CustomPenalty"):
        mr.clustered_mtl(penalized, 2)


def test_clustered_mtl_checks_loss_subclasses():
    class Unchanged(mr.Squared):
        pass

    class Doubled(mr.Squared):
        def cvxpy(self, y, z):
            return 2 * cp.square(y - z)

    problem = make_problem()
    fit = mr.clustered_mtl(problem.replace(loss=Unchanged()), 2)
    np.testing.assert_allclose(fit.weights, mr.clustered_mtl(problem, 2).weights, atol=1e-5)
    with pytest.raises(ValueError, match=r"Doubled.*CVXPY expression"):
        mr.clustered_mtl(problem.replace(loss=Doubled()), 2)


@pytest.mark.parametrize("loss", ["multinomial", "ordinal"])
def test_clustered_coupled_loss_matches_sdp(loss):
    data = mr.datasets.make_curves(4, 3, 15, n_test_rows=0)
    rows = data.X[7:], np.digitize(data.y[7:], [-1, 1]), data.task[7:]  # Unequal tasks are padded.
    problem = mr.Problem.from_classes(*rows) if loss == "multinomial" else mr.Problem(*rows, loss=loss)
    model = mr.clustered_model(problem, 2)
    model.problem.solve(solver="SCS", eps_abs=1e-8, eps_rel=1e-8)
    np.testing.assert_allclose(mr.clustered_mtl(problem, 2).weights, model.variable.value, atol=1e-4)
