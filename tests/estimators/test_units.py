"""Extreme units give the same fit as ordinary ones, or an error that names them."""

import numpy as np
import pytest

import mrmtl_cvx as mr

DATA = mr.datasets.make_curves(12, 3, 10)
TABLE = np.c_[DATA.task, DATA.X]
MODELS = [mr.MRMTLRegressor(0), mr.MRMTLRegressorCV(0), mr.MRMTLRegressor(0, loss="huber")]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=["fixed", "tuned", "huber"])
@pytest.mark.parametrize("feature, target", [(1, 1e-19), (1e-140, 1e-29), (1e140, 1e25)])
def test_extreme_unit_invariance(model, feature, target):
    baseline, scaled = model.fit(TABLE, DATA.y).predict(TABLE), TABLE * [1, feature, 1, 1]
    assert model.fit(scaled, DATA.y * target).predict(scaled) / target == pytest.approx(baseline, abs=1e-3)


@pytest.mark.parametrize(
    "feature, target, message",
    [
        (1e-170, 1, "too small to square"),
        (1e160, 1, "too large to square"),
        (1, 1e-200, "all of y is within"),
    ],
)
def test_rejects_extreme_units(feature, target, message):
    with pytest.raises(ValueError, match=message):
        mr.MRMTLRegressor(0).fit(TABLE * [1, feature, 1, 1], DATA.y * target)
