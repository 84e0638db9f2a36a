"""Estimators without a task column, for which each column of y is a task."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mrmtl_cvx as mr

NAMES = ["knee", "ankle", "wrist", "hip"]  # Not sorted.
SLOPES = np.array([[1.0, 2.0], [1.2, 2.0], [-3.0, 0.5], [0.0, -2.0]])


def make_outputs(row_count=40, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["u", "v"])
    Y = pd.DataFrame(X.to_numpy() @ SLOPES.T + 0.3 * rng.normal(size=(row_count, 4)), columns=NAMES)
    return X, Y.mask(rng.random(Y.shape) < 0.2)


def test_fit_equals_long_form():
    X, Y = make_outputs()
    rows, columns = Y.notna().to_numpy().nonzero()
    weight = np.linspace(1, 2, len(X))
    settings = {"gamma": 0, "C": 1e7}
    model = mr.MRMTLRegressor(**settings).fit(X, Y, weight)
    long = mr.MRMTLRegressor("task", **settings)
    long.fit(X.iloc[rows].assign(task=columns), Y.to_numpy()[rows, columns], weight[rows])
    assert model.tasks_.tolist() == NAMES
    np.testing.assert_allclose(model.coef_, long.coef_, atol=1e-4)
    np.testing.assert_allclose(model.predict(X), X @ model.coef_.T + model.intercept_)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_outputs_of_different_scales(estimator):
    X, Y = make_outputs()
    units = np.array([1e-3, 1, 1e3, 10])
    predictions = estimator().fit(X, Y * units).predict(X) / units
    assert r2_score(X @ SLOPES.T, predictions, multioutput="raw_values").min() > 0.97


@pytest.mark.slow
def test_reports_use_column_names(tmp_path):
    X, Y = make_outputs()
    mr.save(mr.MRMTLRegressorCV().fit(X, Y), tmp_path / "model.npz")
    model = mr.load(tmp_path / "model.npz")
    assert model.summary().task.unique().tolist() == NAMES
    assert model.similar("knee", k=1).other.item() == "ankle"
    assert model.summarize_population().estimate[1] == pytest.approx(SLOPES[:, 0].mean(), abs=0.1)
    X_test, Y_test = make_outputs(500, seed=1)
    lower, upper = np.moveaxis(model.predict_interval(X_test), -1, 0)
    assert 0.82 < ((lower < Y_test) & (Y_test < upper)).sum().sum() / Y_test.count().sum() < 0.96


def test_score_skips_unobserved_cells():
    X, Y = make_outputs()
    model = mr.MRMTLRegressor().fit(X, Y)
    predictions = pd.DataFrame(model.predict(X), columns=NAMES)
    expected = np.mean([r2_score(Y[name].dropna(), predictions[name][Y[name].notna()]) for name in NAMES])
    assert model.score(X, Y[sorted(NAMES)]) == pytest.approx(expected)


def test_pipeline_cross_validation():
    X, Y = make_outputs()
    pipeline = make_pipeline(StandardScaler(), mr.MRMTLRegressor())
    assert cross_val_score(clone(pipeline), X, Y.to_numpy(), cv=3).min() > 0.9


@pytest.mark.slow
def test_shared_noise_does_not_leak_across_folds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 15))
    Y = rng.normal(size=(30, 1)) + 0.05 * rng.normal(size=(30, 8))
    lower, upper = mr.MRMTLRegressorCV().fit(X, Y).predict_interval(rng.normal(size=(300, 15)))[:, 0].T
    noise = rng.normal(size=300)
    assert np.mean((lower < noise) & (noise < upper)) > 0.75


def test_prior_and_attach_by_name():
    X, Y = make_outputs()
    model = mr.MRMTLRegressor(prior=mr.EdgeList([("wrist", "knee")]), gamma0=np.inf).fit(X, Y[NAMES[:3]])
    assert [edge[:2] for edge in model.edges_] == [("knee", "wrist")]
    model.attach(X, Y[["hip"]])
    assert model.tasks_.tolist() == NAMES
    np.testing.assert_allclose(model.coef_[-1], SLOPES[-1], atol=0.3)
    with pytest.raises(ValueError, match="'hip' is already"):
        model.attach(X, Y[["hip"]])


def test_multilabel_classifier():
    X, Y = make_outputs()
    labels = (Y > 0).astype(float).mask(Y.isna())
    model = mr.MRMTLClassifier().fit(X, labels)
    assert model.predict(X).shape == model.decision_function(X).shape == (40, 4)
    np.testing.assert_array_equal(model.predict_proba(X).argmax(axis=2), model.predict(X))
    assert model.score(X, labels) > 0.85


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda Y: Y.knee, "give it as task_column"),
        (lambda Y: Y[1:], "each of the 40 rows"),
        (lambda Y: Y.assign(hip=np.nan), "'hip' of y has no observed value"),
        (lambda Y: Y.assign(hip=np.r_[0, np.inf, np.zeros(38)]), "'hip' of y has inf at row 1"),
        (lambda Y: Y.assign(hip="high"), "'hip' of y has 'high' at row 0"),
        (lambda Y: Y[["hip", "hip"]], "different names"),
    ],
)
def test_invalid_targets(change, message):
    X, Y = make_outputs()
    with pytest.raises(ValueError, match=message):
        mr.MRMTLRegressor().fit(X, change(Y))
