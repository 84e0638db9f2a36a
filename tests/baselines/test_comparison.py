import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error

import mrmtl_cvx as mr
from mrmtl_cvx.baselines.tuning import prepare_folds, tune_method

METHODS = ["per-task", "pooled", "RegMTL", "cCMTL", "MRMTL"]


def make_table(task_deviation=1.0, n=4, rows=30, d=2):
    rng = np.random.default_rng(0)
    task = rng.permutation(np.arange(n * rows) % n)
    X = rng.normal(size=(n * rows, d))
    W = 1 + task_deviation * rng.normal(size=(n, d))
    return np.c_[task, X], np.sum(X * W[task], axis=1) + rng.normal(size=len(X)) / 2


@pytest.fixture(scope="module")
def regression():
    X, y = make_table(task_deviation=2)
    return X, y, mr.compare(X, y, 0, cv=3)


def test_errors_match_default_estimator(regression):
    X, y, report = regression
    train = report.train
    z = mr.MRMTLRegressorCV(0, cv=3).fit(X[train], y[train]).predict(X[~train])
    by_task = pd.Series((y[~train] - z) ** 2).groupby(X[~train, 0]).mean()
    assert list(report.errors) == METHODS and train.sum() == 84
    assert report.errors["MRMTL"] == pytest.approx(mean_squared_error(y[~train], z))
    np.testing.assert_allclose(report.task_errors["MRMTL"], by_task)
    assert [row[:2] for row in report.per_task().rows] == [(str(t), "9") for t in by_task.index]


def test_pooling_loses_on_dissimilar_tasks(regression):
    report = regression[2]
    assert all(report.errors["pooled"] > 3 * report.errors[m] for m in METHODS if m != "pooled")
    assert "better than pooled" in repr(report)


@pytest.mark.slow
def test_sharing_wins_on_identical_tasks():
    report = mr.compare(*make_table(task_deviation=0, n=60, rows=8, d=4), 0, cv=3)
    errors = report.errors
    assert all(errors[method] < errors["per-task"] / 2 for method in ("pooled", "RegMTL", "MRMTL"))
    assert errors["cCMTL"] < errors["per-task"]  # It shares the direction of w, but not its norm.
    assert len(report.per_task().rows) == 60 and len(report.table().rows) == 12
    assert "better than per-task" in repr(report)


@pytest.mark.slow
def test_held_out_targets_do_not_leak(regression):
    X, y, report = regression
    # Three errors of one prediction z against y − 1, y and y + 1 obey this only if z did not move.
    low, high = (mr.compare(X, y + shift * ~report.train, 0, cv=3).errors for shift in (-1, 1))
    for method in METHODS:
        assert low[method] + high[method] == pytest.approx(2 * report.errors[method] + 2)


@pytest.mark.slow
@pytest.mark.parametrize("thresholds", [[0], [-1, 1]])
def test_text_classes(thresholds):
    X, z = make_table(rows=40)
    y = np.array(["low", "mid", "top"])[np.digitize(z, thresholds)]
    frame = pd.DataFrame({"a": X[:, 1], "site": [f"<s{t:.0f}>" for t in X[:, 0]], "b": X[:, 2]})
    report = mr.compare(frame, y, "site", cv=2)
    train = report.train
    model = mr.MRMTLClassifierCV("site", cv=2).fit(frame[train], y[train])
    assert report.errors["MRMTL"] == pytest.approx(log_loss(y[~train], model.predict_proba(frame[~train])))
    assert 1 - report.row_errors["error rate"]["MRMTL"].mean() == pytest.approx(
        model.score(frame[~train], y[~train])
    )
    assert max(report.errors.values()) < log_loss(
        y[~train], DummyClassifier().fit(X, y).predict_proba(X[~train])
    )
    assert "task &lt;s0&gt;" in report._repr_html_()


def test_sparse_counts_with_one_row_task():
    X, z = make_table(task_deviation=0.3)
    X[0, 0] = 9
    y = np.random.default_rng(0).poisson(5 * np.exp(z / 3))
    report = mr.compare(sp.csr_array(X), y, 0, loss="poisson", cv=2)
    train = report.train
    model = mr.MRMTLRegressorCV(0, loss="poisson", cv=2).fit(sp.csr_array(X[train]), y[train])
    assert report.errors["MRMTL"] == pytest.approx(mean_poisson_deviance(y[~train], model.predict(X[~train])))
    assert max(report.errors.values()) < mean_poisson_deviance(y[~train], np.full((~train).sum(), y.mean()))
    assert report.tasks.tolist() == [0, 1, 2, 3]


def test_invalid_input():
    X, y = make_table()
    for arguments, settings, message in [
        ((X, y[1:], 0), {}, "each of the 120 rows"),
        ((X, y, 1), {}, "too few rows"),
        ((X, y, 0), {"train_share": 1}, "train_share"),
        ((X, np.r_[y[:-1], np.inf], 0), {}, "row 119"),
        ((X, np.full(120, "a"), 0), {}, "one class, 'a'"),
        ((X, y, 0), {"loss": mr.CustomLoss(lambda y, z: y - z)}, "fast path"),
    ]:
        with pytest.raises(ValueError, match=message):
            mr.compare(*arguments, **settings)


def test_per_task_baseline_matches_ridge_cv():
    X, y = make_table(task_deviation=0.3, n=10, rows=200, d=12)
    task = X[:, 0].astype(int)
    X = X[:, 1:]
    train = np.arange(len(y)) < 200
    (W,), (b,) = tune_method("per-task", *prepare_folds(X[train], y[None, train], task[train], mr.Squared()))
    predictions = (X * W[task]).sum(axis=1) + b[task]
    ridge_predictions = np.empty(len(y))
    for t in range(10):
        ridge_predictions[task == t] = (
            RidgeCV().fit(X[train & (task == t)], y[train & (task == t)]).predict(X[task == t])
        )
    assert mean_squared_error(y[~train], predictions[~train]) < 1.05 * mean_squared_error(
        y[~train], ridge_predictions[~train]
    )


@pytest.mark.slow
@pytest.mark.parametrize("levels", [0, 100])
def test_collinear_and_shifted_features(levels):
    X, y = make_table(task_deviation=0, n=6, rows=60)
    rng = np.random.default_rng(1)
    year = rng.integers(2010, 2025, len(y))
    X[:, 1:] += levels * rng.normal(size=(6, 2))[X[:, 0].astype(int)]
    errors = mr.compare(np.c_[X, year, year**2], y + ((year - 2017) / 3) ** 2, 0, cv=3).errors
    methods = [method for method in METHODS if method != "pooled" or not levels]
    assert max(errors[method] for method in methods) < 1.4 * 0.25  # The noise variance is 0.25.


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_coefficients_in_original_units(form):
    X, y = make_table(task_deviation=3, rows=300)
    task = X[:, 0]
    X = X[:, 1:] * [1e3, 1e-3] + [2e3, 0]
    y = 1e4 * (y + 5 * task + 100)
    (W,), (b,) = tune_method("per-task", *prepare_folds(form(X), y[None], task, mr.Squared()))
    for t in range(4):
        rows = X[task == t]
        expected = LinearRegression().fit(rows / [1e3, 1e-3], y[task == t]).predict(rows / [1e3, 1e-3])
        assert np.abs(rows @ W[t] + b[t] - expected).max() < 0.02 * y.std()


@pytest.mark.slow
def test_multiprocessing_backend(regression):
    X, y, report = regression
    with joblib.parallel_config(backend="multiprocessing"):
        assert mr.compare(X, y, 0, cv=3).errors == report.errors


@pytest.mark.slow
def test_ordinal_errors_match_estimator():
    X, z = make_table(rows=30)
    y = 10 * np.digitize(z, [-1, 1])
    report = mr.compare(X, y, 0, loss="ordinal", cv=2)
    train = report.train
    model = mr.MRMTLClassifierCV(0, loss="ordinal", cv=2).fit(X[train], y[train])
    assert report.errors["MRMTL"] == pytest.approx(log_loss(y[~train], model.predict_proba(X[~train])))
    assert report.row_errors["error rate"]["MRMTL"].mean() == pytest.approx(
        1 - model.score(X[~train], y[~train])
    )
    assert max(report.errors.values()) < log_loss(
        y[~train], DummyClassifier().fit(X, y).predict_proba(X[~train])
    )
