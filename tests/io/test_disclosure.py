"""A default model file does not disclose the training rows."""

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.errors import NoRowsError

ROW_COUNTS = [15] * 20 + [1] * 3 + [2] * 3 + [4] * 3


def draw_table():
    rng = np.random.default_rng(0)
    task = np.repeat(range(len(ROW_COUNTS)), ROW_COUNTS)
    X = pd.DataFrame(rng.normal(size=(len(task), 3)), columns=list("abc"))
    y = np.vecdot(X.to_numpy(), rng.normal(1, 1, (len(ROW_COUNTS), 3))[task]) + rng.normal(size=len(task))
    return X.assign(task=task), y


@pytest.mark.parametrize("estimator_type", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_members_are_redacted(estimator_type, tmp_path):
    model = estimator_type("task", constraints=[mr.WeightBounds(upper=2)]).fit(*draw_table())
    mr.save(model, tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as archive:
        names = [name for name in archive if ".members." in name]
    assert not [name for name in names if name.endswith(".weights") or ".scaling" in name or ".maps" in name]
    loaded = mr.load(tmp_path / "model.npz")
    assert list(loaded.edges_) == list(model.edges_)
    for read_private_state in (lambda: loaded.solution_.weights, lambda: loaded.scaling_):
        with pytest.raises(NoRowsError, match="data=True"):
            read_private_state()


@pytest.mark.parametrize("estimator_type", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_one_row_tasks_differ_only_in_intercept(estimator_type):
    X, y = draw_table()
    is_new = X["task"] == 22
    model = estimator_type("task").fit(X[~is_new], y[~is_new]).attach(X[is_new], y[is_new])
    np.testing.assert_allclose(model.coef_[20], model.coef_[21])
    np.testing.assert_allclose(model.coef_[22], model.population_coef_)
    assert len(set(model.intercept_[20:23])) == 3


def test_small_tasks_of_equal_size_have_equal_intervals():
    X, y = draw_table()
    model = mr.MRMTLRegressorCV("task").fit(X, y)
    errors = model.summary().groupby("task")["standard_error"].apply(np.array)
    for task in (20, 21, 23, 24):
        np.testing.assert_allclose(errors[task], errors[task + 1])


def test_unused_levels_need_data(tmp_path):
    X, y = draw_table()
    X["colour"] = pd.Categorical.from_codes(X.index % 2, ["red", "green", "private"])
    model = mr.MRMTLRegressor("task").fit(X, y)
    for data in (False, True):
        mr.save(model, tmp_path / "model.npz", data=data)
        assert (b"private" in (tmp_path / "model.npz").read_bytes().replace(b"\0", b"")) == data
        np.testing.assert_array_equal(mr.load(tmp_path / "model.npz").predict(X), model.predict(X))
