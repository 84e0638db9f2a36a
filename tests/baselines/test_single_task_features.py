import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

import mrmtl_cvx as mr

C = 0.8
OPTIONS = {"fit_intercept": False, "tol": 1e-11, "max_iter": 1_000_000, "random_state": 0}
SOLVERS = {  # Each minimises Σ weight · ℓ + ‖u‖²/2.
    "squared": Ridge(alpha=0.5, fit_intercept=False, tol=1e-12),
    "hinge": LinearSVC(loss="hinge", **OPTIONS),
    "squared_hinge": LinearSVC(dual=True, **OPTIONS),
    "logistic": LogisticRegression(solver="newton-cholesky", **OPTIONS),
}


def make_problem(loss="squared", form=np.asarray):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4)) * (rng.random((60, 4)) < 0.7)
    y = np.sign(X[:, 0] + rng.normal(size=60))
    task = rng.choice(list("edcba"), 60)
    S = np.triu(rng.random((5, 5)) * (rng.random((5, 5)) < 0.6), 1)
    problem = mr.Problem(form(X), y, task, loss, C=C, gamma=1.7, sample_weight=rng.uniform(0.5, 2, 60))
    return problem, np.diag((S + S.T).sum(axis=1)) - S - S.T


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("loss", SOLVERS)
def test_scikit_learn_matches_w_step(loss, form):
    problem, L = make_problem(loss, form)
    features = mr.SingleTaskFeatures(problem, L)
    assert sp.issparse(features.X) == sp.issparse(problem.X)
    model = SOLVERS[loss].fit(features.X, problem.y, sample_weight=C / 2 * problem.sample_weight)
    np.testing.assert_allclose(features.weights(model.coef_), mr.w_step(problem, L), atol=1e-6)


def test_map_preserves_predictions_and_penalty():
    problem, L = make_problem()
    features = mr.SingleTaskFeatures(problem, L)
    rng = np.random.default_rng(1)
    u = rng.normal(size=20)
    X = rng.normal(size=(2, 4))
    W = features.weights(u)
    np.testing.assert_allclose(features.transform(X, ["d", "a"]) @ u, [X[0] @ W[3], X[1] @ W[0]])
    assert u @ u == pytest.approx(np.sum(W**2) + 1.7 * np.trace(W.T @ L @ W))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_offsets_and_zero_weights(form):
    problem, L = make_problem(form=form)
    rng = np.random.default_rng(1)
    problem = problem.replace(offset=rng.normal(size=60), sample_weight=rng.integers(0, 3, 60))
    features = mr.SingleTaskFeatures(problem, L)
    ridge = SOLVERS["squared"].fit(features.X, problem.y - problem.offset, C / 2 * problem.sample_weight)
    np.testing.assert_allclose(features.weights(ridge.coef_), mr.w_step(problem, L), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intercept": True}, "intercept=True"),
        ({"penalties": [mr.L1(1)]}, "L1"),
        ({"constraints": [mr.EdgeBounds(upper=9), mr.WeightBounds(lower=0)]}, "WeightBounds"),
    ],
)
def test_unsupported_problem(changes, cause):
    problem, L = make_problem()
    with pytest.raises(ValueError, match=f"does not support {cause}.*use w_step"):
        mr.SingleTaskFeatures(problem.replace(**changes), L)


def test_invalid_input():
    problem, L = make_problem()
    with pytest.raises(ValueError, match="L is not a Laplacian"):
        mr.SingleTaskFeatures(problem, -L)
    with pytest.raises(ValueError, match="unknown task 'z'"):
        mr.SingleTaskFeatures(problem, L).transform(np.ones((1, 4)), ["z"])
    with pytest.raises(ValueError, match="u must have shape"):
        mr.SingleTaskFeatures(problem, L).weights(np.ones(21))
