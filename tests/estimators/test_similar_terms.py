"""`similar(terms=...)`."""

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    task = np.repeat(range(12), 30)
    X = pd.DataFrame({"task": task, "price": rng.normal(5, 2, 360), "day": rng.choice(["a", "b", "c"], 360)})
    y = 100 * task - (task % 3) * X.price + 6 * (task % 2) * (X.day == "b") + rng.normal(size=360)
    return X, y


@pytest.fixture(scope="module", params=[mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def model(request, table):
    return request.param("task").fit(*table)


def test_distance_is_scaled_slope_difference(model, table):
    pairs = model.similar(k=2, terms="price")
    slopes = model.coef_[:, 0]
    expected = abs(slopes[pairs.task] - slopes[pairs.other]) * table[0].price.std(ddof=0)
    np.testing.assert_allclose(pairs.distance, expected, atol=1e-7)
    assert (pairs.task % 3 == pairs.other % 3).all()
    assert not (pairs.support < 0.9).any()


def test_category_selects_all_levels(model):
    pairs = model.similar(k=2, terms=["day"])
    pd.testing.assert_frame_equal(pairs, model.similar(k=2, terms=["day=a", "day=b", "day=c"]))
    assert (pairs.task % 2 == pairs.other % 2).all()


def test_all_terms_equal_default(model):
    pd.testing.assert_frame_equal(model.similar(terms=["day", "(intercept)", "price"]), model.similar())


@pytest.mark.parametrize("terms", [["cost"], []])
def test_invalid_terms_list_the_choices(model, terms):
    with pytest.raises(ValueError, match=r"terms .*'price', 'day', 'day=a'"):
        model.similar(terms=terms)
