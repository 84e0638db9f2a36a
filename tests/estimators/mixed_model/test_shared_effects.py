"""The effects of shared columns, against dense REML and the simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import norm

import mrmtl_cvx as mr

SHARED = ["dose", "site"]


def draw_table(task_count, row_count, level_count, nested=False, seed=0):
    """Return a table, and its scores: random intercepts of the task and the site, plus half the dose."""
    rng = np.random.default_rng(seed)
    task = np.arange(task_count).repeat(row_count)
    site = task % level_count if nested else rng.permutation(len(task)) % level_count
    dose = rng.normal(size=len(task))
    scores = 0.5 * (rng.normal(size=task_count)[task] + rng.normal(size=level_count)[site] + dose)
    return pd.DataFrame({"task": task, "dose": dose, "site": pd.Categorical(site)}), scores


def fit_reml(X, y):
    """Return the best linear unbiased predictions, from the dense covariance of the rows."""
    fixed = np.c_[np.ones(len(y)), X["dose"]]
    kernels = [np.equal.outer(*[np.asarray(X[name])] * 2) for name in ("task", "site")] + [np.eye(len(y))]

    def compute_projection(log_variances):
        precision = np.linalg.inv(np.tensordot(np.exp(log_variances), kernels, 1))
        information = fixed.T @ precision @ fixed
        projection = precision - precision @ fixed @ np.linalg.solve(information, fixed.T @ precision)
        return projection, np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]

    def compute_deviance(log_variances):
        projection, log_determinant = compute_projection(log_variances)
        return y @ projection @ y + log_determinant

    log_variances = minimize(compute_deviance, np.full(3, -1.0), method="L-BFGS-B", tol=1e-6).x
    return y - np.exp(log_variances[-1]) * compute_projection(log_variances)[0] @ y


@pytest.mark.slow
@pytest.mark.parametrize(("level_count", "nested"), [(8, False), (25, False), (25, True)])
def test_predictions_match_reml(level_count, nested):
    X, scores = draw_table(50, 4, level_count, nested)
    y = scores + 0.5 * np.random.default_rng(1).normal(size=len(X))
    model = mr.MRMTLRegressor("task", shared_columns=SHARED, metric="diagonal", C=1, gamma=0).fit(X, y)
    assert model.certificate_.ok
    assert np.sqrt(np.mean((model.predict(X) - fit_reml(X, y)) ** 2)) < 0.1 * 0.5


@pytest.mark.slow
def test_folds_do_not_leak_level_effects():
    X, scores = draw_table(40, 50, 700)
    y = 2 * scores + np.random.default_rng(1).normal(size=len(X))
    results = mr.MRMTLRegressorCV("task", shared_columns=SHARED).fit(X, y).cv_results_
    # A level has about 1.5 training rows beside a held-out one, so its error has the variance 1 / 2.5.
    assert results["loss"][0] == pytest.approx(1 + 1 / 2.5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", ["squared", "huber", "absolute", "expectile", "poisson", "gamma", "negative_binomial"]
)
def test_regression_with_weights_offset_and_task_features(loss):
    rng = np.random.default_rng(1)
    X, scores = draw_table(20, 40, 25)
    X = X.assign(baseline=rng.uniform(0, 2, len(X)), noise=rng.normal(size=len(X)))
    X.loc[::50, "dose"] = np.nan
    scores += X["baseline"]
    y = scores + 0.3 * rng.normal(size=len(X))
    if loss in ("poisson", "negative_binomial"):
        y = rng.poisson(np.exp(scores + 1)) / 1.0
    elif loss == "gamma":
        y = np.exp(y)
    features = pd.DataFrame({"size": rng.normal(size=20)})
    options = {"offset_column": "baseline", "missing": "impute", "task_features": features, "cv": 2}
    model = mr.MRMTLRegressorCV("task", loss=loss, shared_columns=SHARED, **options)
    model.fit(X, y, sample_weight=rng.uniform(0.5, 2, len(X)))
    assert model.certificate_.ok
    assert np.std(model.predict_scores(X)[0] - scores) < 0.2  # The sites alone add 0.5.


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "class_count"), [("logistic", 2), ("hinge", 2), ("ordinal", 4)])
def test_classifier_scores(loss, class_count):
    X, scores = draw_table(20, 60, 25)
    latent = 3 * scores + np.random.default_rng(1).logistic(size=len(X))
    y = (expit(latent) * class_count).astype(int)
    model = mr.MRMTLClassifierCV("task", loss=loss, shared_columns=SHARED, cv=2).fit(X, y)
    assert model.certificate_.ok
    assert np.corrcoef(model.predict_scores(X)[0], scores)[0, 1] > 0.93  # Without the sites, 0.82.


@pytest.mark.slow
def test_multinomial_probabilities():
    X, scores = draw_table(20, 80, 25)
    logits = np.outer(scores, [-2, 0, 2])
    y = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(axis=1)
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    model = mr.MRMTLClassifierCV("task", shared_columns=SHARED, cv=2).fit(X, y)
    assert np.abs(model.predict_proba(X) - expected).mean() < 0.06


@pytest.mark.slow
def test_quantile_effect_differs_from_mean_effect():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"task": np.arange(2000) % 10, "dose": rng.uniform(0, 2, 2000)})
    y = (1 + X["dose"]) * rng.normal(size=2000)
    model = mr.MRMTLRegressor("task", loss=mr.Quantile(0.9), shared_columns=["dose"]).fit(X, y)
    np.testing.assert_allclose(model.coef_, norm.ppf(0.9), atol=0.3)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("feature_count", [2, 130])
def test_effect_is_adjusted_for_features(feature_count, intercept):
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(800) % 4, rng.normal(size=(800, 1 + feature_count))]
    X[:, 1] += X[:, 2] + 1
    y = 2 * X[:, 1] - 3 * X[:, 2] + 5 * intercept + 0.1 * rng.normal(size=800)
    model = mr.MRMTLRegressor(0, shared_columns=[1], fit_intercept=intercept).fit(X, y)
    np.testing.assert_allclose(model.coef_[:, 0], 2, atol=0.03)
    np.testing.assert_allclose(model.intercept_, 5 * intercept, atol=0.1)
