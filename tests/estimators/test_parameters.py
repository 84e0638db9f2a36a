"""Parameters and callers that the estimators must serve or reject."""

import subprocess
import sys

import cvxpy as cp
import joblib
import numpy as np
import pytest
from sklearn.feature_selection import RFE, SelectFromModel

import mrmtl_cvx as mr

DATA = mr.datasets.make_curves(6, 3, 8)
X = np.c_[DATA.task, DATA.X]


def test_iterator_of_terms_survives_refit():
    model = mr.MRMTLRegressor(0, constraints=iter([mr.WeightBounds(upper=0)]))
    assert model.fit(X, X[:, 1]).fit(X, X[:, 1]).coef_.max() <= 0


@pytest.mark.parametrize("name", ["fit_intercept", "scale_tasks"])
def test_text_is_not_boolean(name):
    with pytest.raises((TypeError, ValueError), match=name):
        mr.MRMTLRegressor(0, **{name: "no"}).fit(X, DATA.y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            {"loss": mr.CustomLoss(lambda y, z: cp.multiply(np.arange(48), cp.square(y - z)))},
            "loss=.* position",
        ),
        (
            {"loss": mr.CustomLoss(lambda y, z: cp.multiply(np.arange(len(y)), cp.square(y - z)))},
            "loss=.* position",
        ),
        ({"constraints": [mr.CustomConstraint(lambda z: z >= 0, on="scores")]}, 'on="scores"'),
    ],
)
def test_per_row_terms_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        mr.MRMTLRegressorCV(0, **parameters).fit(X, DATA.y)


@pytest.mark.parametrize("selector_type", [RFE, SelectFromModel])
def test_feature_selectors_are_rejected(selector_type):
    with pytest.raises(ValueError, match="no column for task_column"):
        selector_type(mr.MRMTLRegressor(0)).fit(X, DATA.y).get_support()


def test_multiprocessing_backend():
    expected = mr.MRMTLRegressorCV(0).fit(X, DATA.y).coef_
    with joblib.parallel_config(backend="multiprocessing"):
        np.testing.assert_array_equal(mr.MRMTLRegressorCV(0).fit(X, DATA.y).coef_, expected)


def test_fitted_model_is_immutable():
    estimator = mr.MRMTLRegressor(0).fit(X[8:], DATA.y[8:])
    model = estimator.model_
    assert len(estimator.attach(X[:8], DATA.y[:8]).tasks_) == len(model.tasks) + 1
    with pytest.raises(ValueError, match="read-only"):
        estimator.coef_[0] = 0


def test_fixed_estimator_searches_over_starts():
    data = mr.datasets.make_curves(24, 10, 7, n_curves=4, random_state=2)
    model = mr.MRMTLRegressor(0, gamma=3.0, gamma0=0.01).fit(np.c_[data.task, data.X], data.y)
    assert model.solution_.objective == pytest.approx(mr.solve(model.problem_).objective)
    assert len(model.solution_.starts) > 1


@pytest.mark.slow
def test_model_selection_imports_before_estimators():
    subprocess.run([sys.executable, "-c", "import mrmtl_cvx.model_selection, mrmtl_cvx.metrics"], check=True)
