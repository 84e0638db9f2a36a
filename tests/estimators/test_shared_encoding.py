"""The parameter `shared_columns`: encoding, attributes, intervals and files."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mrmtl_cvx as mr


def make_table(level_count=12, row_count=240, seed=0):
    rng = np.random.default_rng(seed)
    rater = rng.integers(level_count, size=row_count)
    X = pd.DataFrame({"dose": rng.normal(5, 1, row_count), "task": np.arange(row_count) % 8})
    X = X.assign(x=rng.normal(size=row_count), rater=pd.Categorical([f"r{level:04}" for level in rater]))
    return X, 2 * X.dose + X.task * X.x / 4 + 3 * np.sin(2.0 * rater) + 0.5 * rng.normal(size=row_count)


@pytest.fixture(scope="module")
def model():
    return mr.MRMTLRegressorCV("task", shared_columns=["rater", 0], missing="impute").fit(*make_table())


def test_attributes_reproduce_predictions(model):
    X, _ = make_table()
    features = pd.get_dummies(X.drop(columns="task"), prefix_sep="=", dtype=float)
    assert model.coef_names_.tolist() == list(features)
    assert (np.ptp(model.coef_, axis=0) > 0).tolist() == [name == "x" for name in features]
    np.testing.assert_allclose(
        model.predict(X), np.vecdot(features.to_numpy(), model.coef_[X.task]) + model.intercept_[X.task]
    )
    np.testing.assert_allclose(model.population_coef_, model.coef_.mean(axis=0))
    assert model.population_intercept_ == pytest.approx(model.intercept_.mean())
    estimates = model.summary().estimate.to_numpy().reshape(8, -1)
    np.testing.assert_array_equal(estimates, np.c_[model.intercept_, model.coef_])


def test_unseen_level_gets_zero(model, tmp_path):
    X, _ = make_table()
    mr.save(model, tmp_path / "model.npz")
    expected = np.vecdot(X[["dose", "x"]].to_numpy(), model.coef_[X.task, :2]) + model.intercept_[X.task]
    unseen = X.assign(rater="new")
    np.testing.assert_allclose(mr.load(tmp_path / "model.npz").predict(pl.from_pandas(unseen)), expected)


@pytest.mark.parametrize("label", ["R0003", "r0003."])
def test_misspelled_level_is_rejected(model, label):
    with pytest.raises(ValueError, match="another spelling of 'r0003'"):
        model.predict(make_table()[0].assign(rater=label))


@pytest.mark.parametrize("cells", [{}, {"rater": "new"}, {"dose": np.nan}])
def test_intervals_include_unknown_cells(model, cells):
    X, y = make_table(row_count=4000, seed=1)
    lower, upper = model.predict_interval(X.assign(**cells)).T
    assert np.mean((lower < y) & (y < upper)) > 0.84


@pytest.mark.parametrize("estimator", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_attach_uses_shared_effects(estimator):
    X, y = make_table()
    is_new = X.task == 3
    model = estimator("task", shared_columns=["rater", "dose"]).fit(X[~is_new], y[~is_new])
    assert np.std(model.attach(X[is_new], y[is_new]).predict(X[is_new]) - y[is_new]) < 0.7


@pytest.mark.slow
def test_many_levels_stay_sparse():
    X, y = make_table(2000, 6000)
    model = mr.MRMTLRegressorCV("task", shared_columns=["rater"]).fit(X, y)
    assert model.problem_.n_features == 3
    assert model.summary().term.unique().tolist() == ["(intercept)", "dose", "x"]
    assert len(model.summarize_population()) == 3 + X.rater.nunique()


def test_constant_category_rejects_unseen_level():
    X, y = make_table()
    X = X[["task", "x"]].assign(region=np.array(["east", "north", "west"])[X.task % 3])
    model = mr.MRMTLRegressorCV("task").fit(X, y)
    assert not np.ptp(model.coef_[:, 1:], axis=0).any()
    with pytest.raises(ValueError, match=r"'wets'.* is not a category"):
        model.predict(X.assign(region="wets"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("dose", "must be a list"),
        (["task"], "is the task, offset"),
        (["cost"], "no column 'cost'"),
        ([9], "out of range"),
    ],
)
def test_invalid_shared_columns(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mr.MRMTLRegressor("task", shared_columns=columns).fit(*make_table())
