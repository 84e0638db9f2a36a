"""What is known about tasks shapes their fits, and predicts for tasks without rows."""

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr

LABELS = np.array([f"shop {k:02}" for k in range(60)])


def make_shops(rows=4, d=3):
    """Slopes that depend on a numbered brand and smoothly on a place; rows for all but the last ten shops."""
    rng = np.random.default_rng(0)
    brand, position = np.arange(60) % 4, rng.uniform(-2, 2, 60)
    slopes = np.zeros((60, d))
    slopes[:, :3] = np.c_[np.array([2, -2, 2, 0])[brand], 2 * np.cos(1.5 * position), np.ones(60)]
    known = pd.DataFrame({"brand": pd.Categorical(brand), "place": position, "name": LABELS}, index=LABELS)
    task = np.repeat(range(50), rows)
    X = pd.DataFrame(rng.normal(size=(len(task), d))).add_prefix("x")
    return (
        X.assign(shop=LABELS[task]),
        (X * slopes[task]).sum(axis=1) + rng.normal(size=len(X)),
        known,
        slopes,
    )


def compute_error(model, slopes, tasks=slice(50)):
    return np.mean(np.sum((model.coef_[tasks] - slopes[tasks]) ** 2, axis=1))


def make_estimator(known=None, kind=mr.MRMTLRegressorCV, **options):
    return kind("shop", task_features=known, **options)


@pytest.mark.slow
def test_informative_task_features():
    X, y, known, slopes = make_shops()
    model = make_estimator(known[::-1]).fit(X, y)
    assert compute_error(model, slopes) < compute_error(make_estimator().fit(X, y), slopes) / 3
    assert model.tasks_.tolist() == LABELS.tolist() and model.has_rows_.tolist() == [True] * 50 + [False] * 10
    assert compute_error(model, slopes, slice(50, 60)) < slopes.var(axis=0).sum() / 10
    row = X[:1].assign(shop="shop 55")
    assert model.predict(row) == pytest.approx(row.iloc[:, :3].to_numpy() @ slopes[55], abs=1)


@pytest.mark.slow
def test_uninformative_task_features():
    X, y, known, slopes = make_shops()
    shuffled = known.set_axis(np.random.default_rng(0).permutation(LABELS))
    assert 1 + compute_error(make_estimator(shuffled).fit(X, y), slopes) < 1.03 * (
        1 + compute_error(make_estimator().fit(X, y), slopes)
    )
    np.testing.assert_array_equal(
        make_estimator(known[["name"]]).fit(X, y).coef_[:50], make_estimator().fit(X, y).coef_
    )


@pytest.mark.slow
def test_task_feature_invariance():
    X, y, known, _ = make_shops()
    other = known.assign(place=5 - 1e6 * known.place, brand=known.brand.astype(str)).iloc[::-1, ::-1]
    np.testing.assert_allclose(
        make_estimator(other).fit(X, y).coef_, make_estimator(known).fit(X, y).coef_, atol=1e-4
    )


@pytest.mark.slow
def test_described_tasks_satisfy_bounds():
    X, y, known, slopes = make_shops(rows=10)
    model = make_estimator(known, constraints=[mr.WeightBounds(lower={"x0": 0})]).fit(X, y)
    assert model.coef_[:, 0].min() >= 0
    assert np.corrcoef(model.coef_[50:, 0], slopes[50:, 0].clip(0))[0, 1] > 0.8


@pytest.mark.slow
def test_wide_and_multiclass_task_features():
    X, y, known, slopes = make_shops(rows=40, d=125)
    assert np.corrcoef(make_estimator(known, cv=2).fit(X, y).coef_[50:, 0], slopes[50:, 0])[0, 1] > 0.8
    X, y, known, slopes = make_shops(rows=15)
    model = make_estimator(known, mr.MRMTLClassifierCV).fit(X, np.digitize(y, [-1, 1]))
    assert np.corrcoef(model.coef_[2, 50:, 0], slopes[50:, 0])[0, 1] > 0.8


@pytest.mark.slow
def test_task_features_round_trip(tmp_path):
    X, y, known, slopes = make_shops()
    new = X.shop >= "shop 40"
    model = make_estimator(known).fit(X[~new], y[~new])
    mr.save(model, tmp_path / "model")
    loaded = mr.load(tmp_path / "model")
    np.testing.assert_array_equal(mr.load(tmp_path / "model").fit(X[~new], y[~new]).coef_, model.coef_)
    before = compute_error(loaded, slopes, slice(40, 50))
    assert compute_error(loaded.attach(X[new], y[new]), slopes, slice(40, 50)) < 1.1 * before
    assert loaded.has_rows_.sum() == 50 and len(loaded.tasks_) == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda known: known[1:], "no row for the task 'shop 00'"),
        (lambda known: pd.concat([known, known[3:4]]), "more than one row for the task 'shop 03'"),
        (
            lambda known: known.assign(place=known.place.where(known.name != "shop 07")),
            "'place' for the task 'shop 07'",
        ),
        (lambda known: known.to_numpy(), "must be a DataFrame"),
    ],
)
def test_invalid_task_features(change, message):
    X, y, known, _ = make_shops()
    with pytest.raises((ValueError, TypeError), match=message):
        make_estimator(change(known)).fit(X, y)
