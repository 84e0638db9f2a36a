"""Workflows from a table to predictions, each compared with the same steps in Python."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.baselines import comparison
from tests.helpers import ROOT

SHOPS = pd.read_csv(ROOT / "tests/fixtures/shops.csv", na_filter=False)
X = SHOPS.drop(columns="sales")
y = SHOPS["sales"]
FIT = "fit shops.csv --task shop --target sales"
rng = np.random.default_rng(0)


def run_predict(mrmtl, options=""):
    return pd.read_csv(io.StringIO(mrmtl(f"predict m shops.csv {options}")))["prediction"]


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.csv.bz2", "out.csv.xz", "out.parquet"])
def test_keep_copies_columns(mrmtl, name):
    mrmtl(f"{FIT} --C 1 --holdout 0 -o m")
    table = SHOPS.assign(id=[f"{k:05}" for k in range(72)], note=['a, "b"\nc', "", " 1.50"] * 24)
    table.to_csv("shops.csv", index=False)
    mrmtl(f"predict m shops.csv --keep ID,note shop -o {name}")
    output = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, dtype=str, na_filter=False)
    assert output.iloc[:, :3].to_dict() == table[["id", "note", "shop"]].to_dict()
    np.testing.assert_array_equal(output["prediction"].astype(float), mr.load("m").predict(X))
    SHOPS.assign(prediction=1).to_csv("shops.csv")
    assert "cannot copy 'prediction'" in mrmtl("predict m shops.csv --keep prediction", 2)


@pytest.mark.slow
def test_attach_matches_python(mrmtl):
    is_new = X.shop.isin(["007", "NA"])
    SHOPS[~is_new].to_csv("old.csv")
    SHOPS[is_new].to_csv("new.csv")
    mrmtl("fit old.csv --task shop --target sales --holdout 0 -o first")
    mrmtl("predict first shops.csv --unknown-task population")
    assert "predicted 24 of 72 rows from the population" in mrmtl.notes
    assert "Attached 2 task(s) from 24 rows" in mrmtl("attach first new.csv --target sales -o m")
    expected = mr.MRMTLRegressorCV("shop").fit(X[~is_new], y[~is_new]).attach(X[is_new], y[is_new])
    np.testing.assert_allclose(run_predict(mrmtl), expected.predict(X), rtol=1e-6)
    assert not mrmtl.notes and mr.load("m").missing == "error"
    assert "row 2, column 'shop': '007' is already" in mrmtl("attach m new.csv --target sales -o again", 2)
    assert "also an input" in mrmtl("attach first new.csv --target sales -o first", 2)


def test_attach_to_python_classifier(mrmtl):
    table = X.assign(shop=np.arange(72) // 12, sales=X.price > 3)
    is_new = table.shop == 5
    model = mr.MRMTLClassifier("shop").fit(table[~is_new].iloc[:, :3], table.sales[~is_new])
    mr.save(model, "first")
    table[is_new].to_csv("new.csv")
    mrmtl("attach first new.csv --target sales -o m")
    assert mr.load("m").tasks_.tolist() == list(range(6))
    np.testing.assert_allclose(
        mr.load("m").coef_, model.attach(table[is_new], table.sales[is_new]).coef_, rtol=1e-6
    )


@pytest.mark.slow
def test_missing_drop_and_impute(mrmtl):
    incomplete = SHOPS.assign(price=X.price.where(X.index % 9 > 0), day=X.day.where(X.index != 1))
    incomplete.to_csv("shops.csv")
    mrmtl(f"{FIT} --missing drop -o m")
    assert "dropped 9 of 72 rows" in mrmtl.notes
    expected = mr.MRMTLRegressorCV("shop").fit(incomplete.dropna()[X.columns], incomplete.dropna().sales)
    assert "row 2, column 'price'" in mrmtl("predict m shops.csv", 2)
    np.testing.assert_allclose(
        run_predict(mrmtl, "--missing impute"), expected.set_params(missing="impute").predict(incomplete)
    )
    mrmtl(f"{FIT} --missing impute -o m")
    assert "8 in 'price', 1 in 'day'" in mrmtl.notes
    np.testing.assert_allclose(run_predict(mrmtl), expected.fit(incomplete[X.columns], y).predict(incomplete))
    assert "MRMTL" in mrmtl("compare shops.csv --task shop --target sales --missing impute")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "target", "settings"),
    [
        ("--weight n", y, {}),
        ("--weight n --loss binomial", rng.integers(0, 5, 72) / 4, {"loss": "binomial"}),
        ("--offset n", y, {"offset_column": "n"}),
        ("--exposure n", rng.integers(0, 2, 72), {"exposure_column": "n", "loss": "poisson"}),
        ("--ignore n --loss quantile=0.8", y, {"loss": mr.Quantile(0.8)}),
        (
            "--ignore n --nonpositive PRICE --nonnegative day=weekday",
            y,
            {"constraints": [mr.WeightBounds({"day=weekday": 0}, {"price": 0})]},
        ),
    ],
)
def test_options_match_python(mrmtl, options, target, settings):
    table = X.assign(n=4 * (1 + X.index % 3))
    table.assign(sales=target).to_csv("shops.csv")
    assert "Held-out error on 12 rows" in mrmtl(f"{FIT} {options} -o m")
    inputs = table if "n" in settings.values() else X
    weight = table.n if "--weight" in options else None
    expected = mr.MRMTLRegressorCV("shop", **settings).fit(inputs, target, weight)
    np.testing.assert_allclose(run_predict(mrmtl), expected.predict(table), rtol=1e-6)


def test_sign_bound_on_boolean_column(mrmtl):
    SHOPS.assign(high=y > y.median()).to_csv("shops.csv")
    mrmtl(f"{FIT} --features high --nonpositive high --holdout 0 --C 1 -o m")
    assert mr.load("m").coef_.tolist() == [[0]] * 6


@pytest.mark.slow
def test_baselines_use_offset_and_weights(mrmtl):
    is_outlier = X.index % 4 == 0
    offset = 100 * rng.normal(size=72)
    weight = np.where(is_outlier, 1e-9, 1)
    SHOPS.assign(o=offset, sales=y + offset + 50 * is_outlier, w=weight).to_csv("shops.csv")
    lines = mrmtl(f"{FIT} --offset o --weight w").splitlines()
    errors = {
        line.split()[0]: float(line.split()[1])
        for line in lines
        if line.startswith(("MRMTL", "per-", "pooled"))
    }
    assert max(errors["MRMTL"], errors["per-task"]) < 1.5 < errors["pooled"] < 6


@pytest.mark.slow
def test_task_features_predict_unseen_task(mrmtl):
    shops = [*X.shop.unique(), "Rome"]
    features = pd.DataFrame({"area": np.arange(7.0), "kind": list("aabbaab")}, pd.Index(shops, name="shop"))
    features.assign(opened="2020-01-31").to_csv("features.csv", sep=";")
    command = f"{FIT} --task-features features.csv"
    assert "in --task-features, row 2, column 'opened'" in mrmtl(command, 2)
    mrmtl(f"{command} --ignore opened -o m")
    expected = mr.MRMTLRegressorCV("shop", task_features=features).fit(X, y)
    X.assign(shop="Rome").to_csv("shops.csv")
    np.testing.assert_allclose(run_predict(mrmtl), expected.predict(X.assign(shop="Rome")), rtol=1e-6)


@pytest.fixture
def training_calls(monkeypatch):
    """Record the targets and folds of each search, for the estimator and then for the baselines."""
    calls = []
    fit = mr.MRMTLRegressorCV.fit
    prepare = comparison.prepare_folds

    def record_fit(model, X, y, weight):
        calls.append((y, model.cv))
        return fit(model, X, y, weight)

    def record_baselines(*args, **kwargs):
        calls.append((args[1][0], kwargs["cv"]))
        return prepare(*args, **kwargs)

    monkeypatch.setattr(mr.MRMTLRegressorCV, "fit", record_fit)
    monkeypatch.setattr(comparison, "prepare_folds", record_baselines)
    return calls


@pytest.mark.slow
def test_holdout_rows_do_not_leak(mrmtl, monkeypatch, training_calls):
    test_targets = []
    compute_errors = mr.Squared.compute_errors

    def record_errors(loss, y, scores):
        test_targets.append(y)
        return compute_errors(loss, y, scores)

    monkeypatch.setattr(mr.Squared, "compute_errors", record_errors)
    SHOPS.assign(sales=np.arange(72)).to_csv("shops.csv", index=False)  # A target identifies its row.
    mrmtl(FIT)
    assert [len(targets) for targets, _ in training_calls] == [72, 60, 60]
    assert len(test_targets[-1]) == 12
    for targets, _ in training_calls[1:]:
        assert not set(targets) & set(test_targets[-1])


def test_time_split_does_not_leak(mrmtl, training_calls):
    week = np.where(X.shop == "NA", 11, X.index % 12)  # One shop opens in the last week.
    dates = (pd.Timestamp("2023-11-20") + pd.to_timedelta(7 * week, "D")).strftime("%d/%m/%y")
    SHOPS.assign(sales=week, date=dates).sample(frac=1, random_state=0).to_csv("shops.csv")
    report = mrmtl(f"{FIT} --time date --time-format %d/%m/%y --holdout 0.3 -o m")
    for phrase in ("error on 10 rows", "latest rows", "Another 12 were left out"):
        assert phrase in report
    assert [weeks.max() for weeks, _ in training_calls] == [11, 9, 9]  # The target is the week.
    for weeks, splits in training_calls:
        assert all(weeks[train].max() < weeks[test].min() for train, test in splits)
    assert "date" not in mr.load("m").feature_names_in_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--exposure n", "row 4, column 'n': 0.0 is not a positive"),
        ("--loss poisson --offset days", "row 2, column 'days': 365.0 is too large for an offset"),
        ("--weight m", "row 2, column 'm': '-1' is negative"),
        ("--offset sales", "different columns"),
        ("--loss squared=2", "has no parameter"),
        ("--loss quantile=2", "q must be"),
        ("--nonnegative day", "not among the features"),
        ("--task-features shops.csv", "row 3, column 'shop': '007' has a row already"),
        ("--task-features shops.csv --C 1", "needs tuning"),
        ("--coefficients c.xlsx", "tables are written as"),
    ],
)
def test_option_errors(mrmtl, options, message):
    SHOPS.assign(n=1 * (X.index != 2), m=-1, days=365, sales=y.abs()).to_csv("shops.csv")
    assert message in mrmtl(f"{FIT} {options} -o m", 2)
    assert not Path("m").exists()
