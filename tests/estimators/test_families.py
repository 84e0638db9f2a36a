"""The gamma, Tweedie, negative binomial and expectile losses in the estimators."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn.linear_model import TweedieRegressor

import mrmtl_cvx as mr


def draw_tweedie(rng, mean):
    """A compound Poisson-gamma variable with power 1.5 and dispersion 1."""
    return rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2)


SAMPLERS = {
    "gamma": lambda rng, mean: rng.gamma(3, mean / 3),
    "tweedie": draw_tweedie,
    "negative_binomial": lambda rng, mean: rng.poisson(rng.gamma(2.5, mean / 2.5)),
    "expectile": lambda rng, mean: np.log(mean) + rng.normal(size=len(mean)),
}


def make_table(name, task_count=20, row_count=30, seed=0):
    """Tables with different seeds have the same tasks."""
    coefficients = [0.5, -0.3, 1] + np.random.default_rng(99).normal(size=(task_count, 3)) * [0.15, 0.15, 0.5]
    rng = np.random.default_rng(seed)
    task = np.arange(task_count).repeat(row_count)
    X = rng.normal(size=(len(task), 2))
    mean = np.exp(np.vecdot(np.c_[X, np.ones(len(X))], coefficients[task]))
    return pd.DataFrame(X, columns=["a", "b"]).assign(task=task), SAMPLERS[name](rng, mean)


def fit_single_task(X, y, loss, weight):
    model = mr.MRMTLRegressor("task", loss=loss, C=1e7, tol=1e-8).fit(X, y, weight)
    return np.r_[model.coef_[0], model.intercept_]


@pytest.mark.parametrize(
    ("name", "loss", "power"), [("gamma", "gamma", 2), ("tweedie", mr.Tweedie(1.3), 1.3)]
)
def test_single_task_matches_scikit_learn(name, loss, power):
    X, y = make_table(name, 1, 200)
    weight = np.arange(200) % 3
    expected = TweedieRegressor(power=power, alpha=0, tol=1e-12, solver="newton-cholesky").fit(
        X[["a", "b"]], y, weight
    )
    np.testing.assert_allclose(
        fit_single_task(X, y, loss, weight), [*expected.coef_, expected.intercept_], atol=1e-6
    )


def test_single_task_maximises_negative_binomial_likelihood():
    X, y = make_table("negative_binomial", 1, 200)
    design = np.c_[X[["a", "b"]], np.ones(200)]
    expected = scipy.optimize.minimize(
        lambda w: -scipy.stats.nbinom.logpmf(y, 2.5, 2.5 / (2.5 + np.exp(design @ w))).sum(),
        np.zeros(3),
        method="Nelder-Mead",
        tol=1e-10,
    ).x
    np.testing.assert_allclose(fit_single_task(X, y, mr.NegativeBinomial(0.4), None), expected, atol=1e-5)


def test_single_task_matches_cvxpy_expectile():
    X, y = make_table("expectile", 1, 200)
    w = cp.Variable(3)
    above, below = (cp.Variable(200, nonneg=True) for _ in range(2))
    objective = cp.Minimize(0.8 * cp.sum_squares(above) + 0.2 * cp.sum_squares(below))
    cp.Problem(objective, [y - np.c_[X[["a", "b"]], np.ones(200)] @ w == above - below]).solve("CLARABEL")
    np.testing.assert_allclose(fit_single_task(X, y, mr.Expectile(0.8), None), w.value, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_intervals_cover_after_reload(name, tmp_path):
    loss = mr.Expectile(0.9) if name == "expectile" else name
    model = mr.MRMTLRegressorCV("task", loss=loss).fit(*make_table(name))
    mr.save(model, tmp_path / "model.npz")
    loaded = mr.load(tmp_path / "model.npz")
    X, y = make_table(name, row_count=200, seed=1)
    low, high = loaded.predict_interval(X).T
    assert model.certificate_.ok
    assert loaded.model_.loss == model.model_.loss
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert 0.86 < np.mean((low <= y) & (y <= high)) < 0.94
    if name != "expectile":
        assert low.min() >= 0
    if name == "negative_binomial":
        assert not (np.r_[low, high] % 1).any()
        assert loaded.dispersion_ == pytest.approx(0.4, rel=0.2)


@pytest.mark.slow
def test_gamma_tasks_span_many_orders_of_magnitude():
    X, y = make_table("gamma")
    factors = 10.0 ** (X["task"].to_numpy() - 10)
    model = mr.MRMTLRegressorCV("task", loss="gamma").fit(X, factors * y)
    assert np.mean(factors * y / model.predict(X)) == pytest.approx(1, abs=0.02)
    assert np.log(factors * y / model.predict(X)).std() < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "tweedie", "negative_binomial"])
def test_small_tasks_predict_unbiased_total(name):
    model = mr.MRMTLRegressorCV("task", loss=name).fit(*make_table(name, 1000, 2))
    X, y = make_table(name, 1000, 50, seed=1)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.05)


@pytest.mark.slow
def test_given_dispersion_is_kept():
    X, y = make_table("negative_binomial", 5, 10)
    assert mr.MRMTLRegressorCV("task", loss=mr.NegativeBinomial(3.0)).fit(X, y).dispersion_ == 3
    assert not hasattr(mr.MRMTLRegressor("task", loss="poisson").fit(X, y), "dispersion_")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "tweedie"])
@pytest.mark.parametrize("estimator", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_unit_of_amounts_is_irrelevant(estimator, name):
    X, y = make_table(name, 8, 15)
    small, large = (estimator("task", loss=name).fit(X, unit * y).predict(X) / unit for unit in (1e-4, 1e6))
    np.testing.assert_allclose(small, large, rtol=1e-3)


@pytest.mark.parametrize(("name", "value"), [("gamma", 0), ("tweedie", -1), ("negative_binomial", -1)])
def test_invalid_target_names_row(name, value):
    X, y = make_table(name, 2, 5)
    y[7] = value
    with pytest.raises(ValueError, match=f"y must be .* row 7 is {value}"):
        mr.MRMTLRegressorCV("task", loss=name).fit(X, y)


@pytest.mark.parametrize(
    ("loss_type", "value"), [(mr.Tweedie, 1), (mr.Tweedie, 2), (mr.NegativeBinomial, 0), (mr.Expectile, 1)]
)
def test_invalid_parameter(loss_type, value):
    with pytest.raises(ValueError, match=r"(power|dispersion|q) must be"):
        loss_type(value)
