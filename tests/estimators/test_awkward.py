"""The tuned estimators on tables that trip up a centre or a covariance that is estimated naively."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

import mrmtl_cvx as mr
from tests.helpers import awkward


def make_shops(rows=30, n=20, d=3):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(size=(n * rows, d)), columns=list("abcde")[:d])
    return X.assign(shop=np.repeat(range(n), rows)), rng


def make_estimator(**options):
    return mr.MRMTLRegressorCV("shop", **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1025))
def test_error_ratio_to_linear_baselines(seed):
    table = awkward.draw_table(seed)
    scores, model = awkward.fit_estimator(table)
    assert model.certificate_.ok
    assert awkward.compute_error(table, scores) <= awkward.MAX_ERROR_RATIO * awkward.compute_baseline_error(
        table
    )


@pytest.mark.parametrize("degree", [2, 3])
def test_polynomial_in_raw_years(degree):
    X, rng = make_shops()
    year = rng.integers(2000, 2025, len(X)).astype(float)
    X, true_values = X.assign(a=year, b=year**2, c=year**degree), ((year - 2012) / 7) ** degree
    model = make_estimator().fit(X, true_values + 0.3 * rng.normal(size=len(X)))
    assert np.mean((model.predict(X) - true_values) ** 2) < 0.005  # least squares gives 0.09 · 4/600


def test_task_specific_feature_means():
    X, rng = make_shops()
    true_values = (X[list("abc")] * (rng.normal(size=3) + 0.5 * rng.normal(size=(20, 3)))[X.shop]).sum(axis=1)
    X[list("abc")] += 1e4 * rng.normal(size=(20, 3))[X.shop]
    y, new = true_values + 0.5 * rng.normal(size=len(X)), X.shop > 16
    errors = (make_estimator().fit(X[~new], y[~new]).attach(X[new], y[new]).predict(X) - true_values) ** 2
    assert max(errors[~new].mean(), errors[new].mean()) < 0.05  # least squares gives 0.25 · 4/30


@pytest.mark.slow
@pytest.mark.parametrize("loss", [mr.Huber(1.0), "absolute"])
def test_robust_loss_keeps_rare_effects(loss):
    X, rng = make_shops(rows=200, n=8)
    X, lift = X.assign(b=1.0 * (rng.random(len(X)) < 0.1)), rng.uniform(100, 1000, 8)
    y = X.a + X.b * lift[X.shop] + rng.normal(size=len(X)) + 1e5 * (rng.random(len(X)) < 0.02)
    assert np.abs(make_estimator(loss=loss).fit(X, y).coef_[:, 1] - lift).max() < 1


def test_near_copies_count_as_copies():
    X, rng = make_shops(rows=6, d=5)
    y, rows = X.a + 1.5 * rng.normal(size=len(X)), np.arange(len(X)).repeat(8)
    jittered = X.iloc[rows] + np.c_[1e-5 * rng.normal(size=(len(rows), 5)), np.zeros(len(rows))]
    model = make_estimator().fit(jittered, y.iloc[rows] + 1e-5 * rng.normal(size=len(rows)))
    np.testing.assert_allclose(model.predict(X), make_estimator().fit(X, y).predict(X), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [mr.WeightBounds(lower=0), mr.CustomConstraint(lambda W: W >= 0)])
def test_free_slopes_adjust_to_bound(constraint):
    X, rng = make_shops(d=2)
    X = X.assign(b=0.9 * X.a + np.sqrt(0.19) * X.b)
    y = 2 * X.a - X.b + 0.3 * rng.normal(size=len(X))
    model = make_estimator(constraints=[constraint]).fit(X, y)
    expected = nnls(X[["a", "b"]] - X[["a", "b"]].mean(), y)[0]
    np.testing.assert_allclose(model.coef_.mean(axis=0), expected, atol=0.02)
    assert model.certificate_.ok and model.coef_.min() >= (0 if constraint.supports_fast_backend else -1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [mr.L1(100), mr.L21(400), mr.CustomPenalty(lambda W: 100 * cp.norm1(W))])
def test_penalty_gives_exact_zeros(penalty):
    X, rng = make_shops(n=8)
    model = make_estimator(penalties=[penalty]).fit(X, (2 + X.shop / 8) * X.a + rng.normal(size=len(X)) / 2)
    assert np.abs(model.coef_[:, 1:]).max() <= (0 if penalty.supports_fast_backend else 1e-6)
    np.testing.assert_allclose(model.coef_[:, 0], 2 + np.arange(8) / 8, atol=0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "upper",
    [
        {"c": 0.2},
        {"c": 0.2, "a": None},
        pd.Series({"c": 0.2, "b": None, "a": np.inf}),
        pd.Series([None, None, 0.2]),
    ],
)
def test_bounds_by_column_name(upper, tmp_path):
    X, rng = make_shops()
    X, y = X[["a", "shop", "b", "c"]], X.a + X.c + 0.1 * rng.normal(size=len(X))
    mr.save(make_estimator(constraints=[mr.WeightBounds(upper=upper)]).fit(X, y), tmp_path / "model")
    model = mr.load(tmp_path / "model").attach(X[:30].assign(shop=99), y[:30])
    np.testing.assert_allclose(model.coef_.mean(axis=0), [1, 0, 0.2], atol=0.1)
    assert model.coef_[:, 2].max() == 0.2


def test_unknown_bound_column():
    X, _ = make_shops()
    with pytest.raises(ValueError, match="names 'shop', which is not among the features: 'a', 'b', 'c'"):
        make_estimator(constraints=[mr.WeightBounds({"shop": 0})]).fit(X, X.a)
    with pytest.raises(ValueError, match="by column name"):
        mr.Problem(X[["a"]], X.a, X.shop, constraints=[mr.WeightBounds({"a": 0})])


def test_rejects_masked_values():
    X = make_shops()[0].to_numpy()
    with pytest.raises(ValueError, match="y has a masked value at row 2"):
        mr.MRMTLRegressor(3).fit(X, np.ma.masked_equal(X[:, 0], X[2, 0]))
    with pytest.raises(ValueError, match="X has a masked value at row 2, column 1"):
        mr.MRMTLRegressor(3).fit(np.ma.masked_equal(X, X[2, 1]), X[:, 0])


@pytest.mark.slow
def test_coefficients_average_certified_members(tmp_path):
    data = mr.datasets.make_curves(24, 8, 8)
    X = np.c_[data.task, data.X]
    model = mr.MRMTLRegressorCV(0).fit(X, data.y)
    weights = [member.weight for member in model.members_]
    assert len(weights) > 1 and weights == sorted(weights, reverse=True) and sum(weights) == pytest.approx(1)
    actual = [
        m.problem.data.matvec(m.weights) + m.problem.offset
        for m in (each.solution for each in model.members_)
    ]
    np.testing.assert_allclose(model.predict(X), np.dot(weights, actual), atol=1e-10)
    assert model.solution_ is model.members_[0].solution and model.best_params_ == model.members_[0].params

    mr.save(model, tmp_path / "model")
    new_task = np.c_[np.full(4, 99), data.X_test[:4]], data.y_test[:4]
    np.testing.assert_allclose(
        mr.load(tmp_path / "model").attach(*new_task).coef_, model.attach(*new_task).coef_
    )

    last = model.members_[-1]
    failed = mr.certify(last.solution.problem, 2 * last.solution.weights, last.solution.laplacian)
    last = replace(last, solution=replace(last.solution, certificate=failed))
    model.model_ = replace(model.model_, members=(*model.members_[:-1], last))
    assert model.solution_.certificate.ok and not model.certificate_.ok


@pytest.mark.parametrize(("n", "rows", "slope"), [(20, 8, 50), (8, 8, 1000), (8, 30, 50), (8, 30, 1000)])
def test_outlying_task_is_not_noise(n, rows, slope):
    X, rng = make_shops(rows, n)
    true_values = X.a * np.where(X.shop == 3, slope, 1)
    y, designs = true_values + rng.normal(size=len(X)), X.assign(shop=1.0).to_numpy().reshape(n, rows, -1)
    single_task = (designs @ np.linalg.pinv(designs) @ y.to_numpy().reshape(n, rows, 1)).ravel()
    assert np.mean((make_estimator().fit(X, y).predict(X) - true_values) ** 2) < 1.25 * np.mean(
        (single_task - true_values) ** 2
    )


def test_feature_outlier_affects_one_task():
    X, rng = make_shops()
    true_values = (X[list("abc")] * (1 + 0.5 * rng.normal(size=(20, 3)))[X.shop]).sum(axis=1)
    X["a"] += 1e3 * rng.normal(size=20)[X.shop]
    model = make_estimator().fit(
        X.assign(a=X.a + 1e7 * (X.index == 0)), true_values + 0.5 * rng.normal(size=len(X))
    )
    assert (
        np.mean((model.predict(X) - true_values)[X.shop > 0] ** 2) < 0.05
    )  # least squares gives 0.25 · 4/30


def test_zero_bound_is_exact():
    X, rng = make_shops()
    model = mr.MRMTLRegressor("shop", constraints=[mr.WeightBounds(upper={"c": 0})])
    assert not model.fit(X, X.a + X.c + 0.1 * rng.normal(size=len(X))).coef_[:, 2].any()
    assert model.certificate_.ok


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 50850])
def test_target_outlier_in_small_task(seed):
    table = awkward.draw_table(seed)
    assert awkward.compute_error(table, awkward.fit_estimator(table)[0]) <= awkward.compute_baseline_error(
        table
    )


@pytest.mark.filterwarnings("ignore::mrmtl_cvx.ConvergenceWarning")
def test_feature_outlier_under_log_link():
    """One row lies millions of deviations out, so a small error in a start overflows its mean count."""
    table = awkward.draw_table(60007)
    scores, _ = awkward.fit_estimator(table)
    assert awkward.compute_error(table, scores) < awkward.compute_baseline_error(table)
