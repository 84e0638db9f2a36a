"""A user's loss that names its inverse link is served as the built-in ones are."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit, kl_div
from sklearn.linear_model import GammaRegressor

import mrmtl_cvx as mr


class Counts(mr.SmoothLoss):
    def cvxpy(self, y, z):
        return cp.exp(z) - cp.multiply(y, z)

    def value(self, y, z):
        return np.exp(z) - y * z

    def slope(self, y, z):
        return np.exp(z) - y

    def curvature(self, y, z):
        return np.exp(z)

    def inverse_link(self, z):
        return np.exp(z)


COUNTS = mr.CustomLoss(Counts().cvxpy, inverse_link=np.exp)
PROPORTIONS = mr.CustomLoss(lambda y, z: cp.logistic(z) - cp.multiply(y, z), inverse_link=expit)


def make_table(n=5, rows=24):
    rng = np.random.default_rng(0)
    task, X = np.repeat(np.arange(n), rows), rng.normal(size=(n * rows, 2))
    return np.c_[task, X], 1 + 0.5 * X[:, 0] + 0.5 * rng.normal(size=n)[task], rng


def test_deviance_from_inverse_link():
    y, z = np.array([0, 1, 7, 1e6]), np.array([0.3, -2, 2, 13])
    for loss in (mr.Poisson(), Counts(), COUNTS):
        np.testing.assert_allclose(loss.deviance(y, z), 2 * kl_div(y, np.exp(z)), rtol=1e-9)
    y, p = np.array([0, 0.25, 1]), expit(z[:3])
    np.testing.assert_allclose(PROPORTIONS.deviance(y, z[:3]), 2 * (kl_div(y, p) + kl_div(1 - y, 1 - p)))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [Counts(), COUNTS])
@pytest.mark.parametrize("kind", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_custom_poisson_predictions(kind, loss):
    X, z, rng = make_table()
    y = rng.poisson(np.exp(z))
    predicted = kind(0, loss=loss).fit(X, y).predict(X)
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.02)
    np.testing.assert_allclose(predicted, kind(0, loss="poisson").fit(X, y).predict(X), rtol=1e-3)


@pytest.mark.slow
def test_custom_poisson_comparison():
    X, z, rng = make_table(n=3)
    y = rng.poisson(np.exp(z))
    actual, built_in = (mr.compare(X, y, 0, loss=loss, cv=2) for loss in (COUNTS, "poisson"))
    assert actual.measure == "deviance"
    assert actual.errors == pytest.approx(built_in.errors, rel=0.01)


@pytest.mark.slow
def test_custom_binomial_predictions():
    X, z, rng = make_table()
    predicted = mr.MRMTLRegressorCV(0, loss=PROPORTIONS).fit(X, rng.binomial(20, expit(z)) / 20).predict(X)
    assert np.mean((predicted - expit(z)) ** 2) < np.var(expit(z)) / 15


@pytest.mark.slow
def test_noncanonical_link():
    X, z, rng = make_table(n=1, rows=300)
    y, loss = (
        rng.gamma(3, 1e3 * np.exp(z)),
        mr.CustomLoss(lambda y, z: cp.multiply(y, cp.exp(-z)) + z, np.exp),
    )
    expected = GammaRegressor(alpha=0).fit(X[:, 1:], y).predict(X[:, 1:])
    np.testing.assert_allclose(
        mr.MRMTLRegressorCV(0, loss=loss, cv=2).fit(X, y).predict(X), expected, rtol=0.05
    )


@pytest.mark.slow
def test_custom_link_probabilities():
    X, z, rng = make_table()
    y, loss = z + rng.logistic(size=len(z)) > 1, mr.CustomLoss(mr.Logistic().cvxpy, inverse_link=expit)
    actual, built_in = (
        mr.MRMTLClassifier(0, loss=each).fit(X, y).predict_proba(X) for each in (loss, "logistic")
    )
    np.testing.assert_allclose(actual, built_in, atol=1e-4)
