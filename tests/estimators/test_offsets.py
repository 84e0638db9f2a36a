"""Offsets and exposures, against statsmodels and against the identities that define them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import mrmtl_cvx as mr

rng = np.random.default_rng(0)
X = pd.DataFrame({"shop": np.arange(600) % 6, "x": rng.normal(size=600), "o": 1.5 * rng.normal(size=600)})
X["x"] += 0.5 * X.o  # so that a fit without the offset has the wrong slope
score = 0.5 + 0.1 * X.shop - 0.6 * X.x + X.o
COUNTS, CLASSES = rng.poisson(np.exp(score)), rng.random(600) < 1 / (1 + np.exp(-score))
HOURS = X.assign(o=np.exp(X.o))


@pytest.mark.parametrize(
    ("kind", "loss", "y", "family"),
    [
        (mr.MRMTLRegressor, "squared", score + rng.normal(size=600), sm.families.Gaussian()),
        (mr.MRMTLRegressor, "poisson", COUNTS, sm.families.Poisson()),
        (mr.MRMTLRegressor, "binomial", 1.0 * CLASSES, sm.families.Binomial()),
        (mr.MRMTLClassifier, "logistic", CLASSES, sm.families.Binomial()),
    ],
)
def test_offset_matches_glm(kind, loss, y, family):
    model = kind("shop", loss=loss, offset_column="o", C=1e6, gamma=0).fit(X, y)
    actual = (X.shop == 2).to_numpy()
    true_values = sm.GLM(1.0 * y[actual], sm.add_constant(X.x[actual]), family, offset=X.o[actual]).fit()
    assert model.coef_names_.tolist() == ["x"]
    np.testing.assert_allclose([model.intercept_[2], *model.coef_[2]], true_values.params, atol=1e-4)
    means = model.predict_proba(X[actual])[:, 1] if loss == "logistic" else model.predict(X[actual])
    np.testing.assert_allclose(means, true_values.fittedvalues, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_offset_equals_target_shift(loss):
    y = score + rng.normal(size=600)
    model = mr.MRMTLRegressorCV(0, loss=loss, offset_column=-1).fit(X.to_numpy(), y)
    plain = mr.MRMTLRegressorCV("shop", loss=loss).fit(X[["shop", "x"]], y - X.o)
    np.testing.assert_allclose(model.predict(X.to_numpy()), plain.predict(X) + X.o, atol=1e-6)


@pytest.mark.slow
def test_exposure_unit_invariance(tmp_path):
    new = (X.shop == 5).to_numpy()
    model, other = (
        mr.MRMTLRegressorCV("shop", exposure_column="o")
        .fit(table[~new], COUNTS[~new])
        .attach(table[new], COUNTS[new])
        for table in (HOURS, HOURS.assign(o=3.6e6 * HOURS.o))
    )
    np.testing.assert_allclose(model.coef_, -0.6, atol=0.08)
    glm = sm.GLM(COUNTS, np.c_[np.eye(6)[X.shop], X.x], sm.families.Poisson(), offset=X.o.to_numpy()).fit()
    assert (np.abs(model.intercept_ - glm.params[:6]) < 2 * glm.bse[:6]).all()
    np.testing.assert_allclose(
        other.predict(HOURS.assign(o=3.6e6 * HOURS.o)), model.predict(HOURS), rtol=1e-4
    )
    # The held-out deviance of a right model of counts is about 1 a row.
    assert model.cv_results_["loss"].min() < 1.3
    mr.save(model, tmp_path / "m")
    np.testing.assert_allclose(
        mr.load(tmp_path / "m").predict(HOURS.assign(o=2 * HOURS.o)), 2 * model.predict(HOURS)
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_offset_shift_invariance(loss):
    one, other = (
        mr.MRMTLClassifierCV("shop", loss=loss, offset_column="o")
        .fit(table, CLASSES)
        .decision_function(table)
        for table in (X, X.assign(o=X.o + 20))
    )
    np.testing.assert_allclose(one, other, atol=1e-3)
    assert np.mean((one - score) ** 2) < 0.3


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (mr.MRMTLRegressor("shop", exposure_column="o"), X.assign(o=1.0 * (X.index != 4)), "0.0 at row 4"),
        (mr.MRMTLRegressor("shop", offset_column="o", missing="impute"), X.assign(o=np.nan), "NaN at row 0"),
        (mr.MRMTLRegressor("shop", exposure_column="o", loss="squared"), HOURS, "log link"),
        (mr.MRMTLRegressor("shop", offset_column=0), X, "different columns"),
        (mr.MRMTLClassifier("shop", offset_column="o"), X, "two classes"),
    ],
)
def test_invalid_offsets(model, table, message):
    with pytest.raises(ValueError, match=message):
        model.fit(table, COUNTS % 3)
