"""Combinations of loss, term, intercept, weights and offset, through fit, save, load, verify and coverage."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main

TASK_COUNT = 12
LOSSES = {
    "squared": ("squared", lambda rng, z: rng.normal(z)),
    "huber": ("huber", lambda rng, z: z + rng.standard_t(3, len(z))),
    "quantile": (mr.Quantile(0.8), lambda rng, z: rng.normal(z)),
    "poisson": ("poisson", lambda rng, z: rng.poisson(np.exp(z))),
    "logistic": ("logistic", lambda rng, z: rng.binomial(1, expit(z - 3))),
}
TERMS = {
    "none": {},
    "bound": {"constraints": [mr.WeightBounds(upper={"b": 0})]},
    "l1": {"penalties": [mr.L1(1.0)]},
    "graph": {"prior": mr.Chain(), "constraints": [mr.ForbidEdges([(0, 1)])]},
}
# With this rotation of the three Boolean factors, every pair of levels of any two factors occurs.
FLAGS = [(True, False, False), (False, True, False), (False, False, True), (True, True, True)]
CASES = [
    (loss, term, *FLAGS[(row + column) % len(FLAGS)])
    for row, loss in enumerate(LOSSES)
    for column, term in enumerate(TERMS)
]


def draw_rows(rng, W, row_counts, draw_targets, has_offset):
    task = np.repeat(range(TASK_COUNT), row_counts)
    X = pd.DataFrame(
        {"task": task, "a": rng.normal(size=len(task)), "b": rng.normal(size=len(task)), "one": 1.0}
    )
    z = np.vecdot(X[["a", "b", "one"]].to_numpy(), W[task])
    if has_offset:
        X["offset"] = rng.uniform(0, 2, len(task))
        z += X["offset"].to_numpy()
    return X, draw_targets(rng, z)


@pytest.mark.slow
@pytest.mark.parametrize(("loss_name", "term", "intercept", "is_weighted", "has_offset"), CASES)
def test_feature_combination(loss_name, term, intercept, is_weighted, has_offset, tmp_path):
    rng = np.random.default_rng(0)
    loss, draw_targets = LOSSES[loss_name]
    W = [0.4, 0.1, 2.5] + 0.15 * rng.normal(size=(TASK_COUNT, 3))
    X, y = draw_rows(rng, W, [1, 3] + [40] * (TASK_COUNT - 2), draw_targets, has_offset)
    X_test, y_test = draw_rows(rng, W, [5, 15] + [200] * (TASK_COUNT - 2), draw_targets, has_offset)
    weight = rng.integers(200, 600, len(y)) if is_weighted else None
    estimator_type = mr.MRMTLClassifierCV if loss_name == "logistic" else mr.MRMTLRegressorCV
    offset_column = "offset" if has_offset else None
    model = estimator_type(
        "task", loss=loss, fit_intercept=intercept, offset_column=offset_column, **TERMS[term]
    )
    model.fit(X.drop(columns=["one"] if intercept else []), y, weight)
    assert model.certificate_.ok
    if term == "bound":
        assert model.coef_[:, 1].max() <= 0

    mr.save(model, tmp_path / "with-data.npz", data=True)
    assert main(["verify", str(tmp_path / "with-data.npz")]) == 0
    mr.save(model, tmp_path / "default.npz")
    loaded = mr.load(tmp_path / "default.npz")
    np.testing.assert_array_equal(loaded.predict_scores(X_test), model.predict_scores(X_test))
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())

    means = loaded.predict_proba(X)[:, 1] if loss_name == "logistic" else loaded.predict(X)
    if intercept and loss_name in ("poisson", "logistic"):
        assert np.average(means, weights=weight) == pytest.approx(np.average(y, weights=weight))
    if loss_name != "logistic":
        bounds = loaded.predict_interval(X_test)
        np.testing.assert_array_equal(bounds, model.predict_interval(X_test))
        assert 0.85 < np.mean((bounds[:, 0] <= y_test) & (y_test <= bounds[:, 1])) < 0.95


@pytest.mark.slow
def test_folds_use_declared_terms():
    rng = np.random.default_rng(0)
    W = np.tile([-3.0, 1, 0], (TASK_COUNT, 1))
    X, y = draw_rows(rng, W, 20, lambda rng, z: rng.normal(z, 0.5), False)
    X_test, y_test = draw_rows(rng, W, 200, lambda rng, z: rng.normal(z, 0.5), False)
    constraint = mr.CustomConstraint(lambda W: cp.norm(W, axis=1) <= 1)
    model = mr.MRMTLRegressorCV("task", constraints=[constraint], cv=3).fit(X.drop(columns="one"), y)
    lower, upper = model.predict_interval(X_test).T
    assert 0.85 < np.mean((lower <= y_test) & (y_test <= upper)) < 0.95
