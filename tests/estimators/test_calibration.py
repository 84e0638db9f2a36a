"""Weights, repeated rows, offsets, imputation and links, against the simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.utils import estimator_checks

import mrmtl_cvx as mr
from mrmtl_cvx.estimators.preprocessing.scaler import fit_scaler
from mrmtl_cvx.estimators.preprocessing.training_data import TrainingData
from mrmtl_cvx.estimators.tuning.folds import convert_splits, split_observations


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def draw_features(rng, task_count, row_count):
    X = pd.DataFrame(rng.normal(size=(task_count * row_count, 2)), columns=["a", "b"])
    return X.assign(task=np.repeat(range(task_count), row_count))


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


def build_data(X, y, weight):
    index = np.arange(len(y)) * 4 // len(y)
    return TrainingData.from_features(
        X, y[None], np.arange(4), index, weight, 0 * weight, fit_scaler(X, weight, True)
    )


@pytest.mark.parametrize(
    ("discrete_features", "discrete_target", "expected_count"),
    [(True, True, 240), (True, False, 120), (False, True, 120), (False, False, 120)],
)
def test_only_chance_repeats_are_separate_observations(
    rng, discrete_features, discrete_target, expected_count
):
    X = rng.normal(size=(120, 4)).repeat(2, axis=0)
    y = rng.permutation(120).repeat(2) * 1.0
    data = build_data(np.sign(X) if discrete_features else X, y % 2 if discrete_target else y, np.ones(240))
    assert data.observation_counts.sum() == expected_count


def test_training_and_test_rows_are_disjoint(rng):
    data = build_data(
        rng.integers(2, size=(80, 1)) * 1.0, rng.integers(2, size=80) * 1.0, rng.integers(1, 50, 80) * 1.0
    )
    splits = split_observations(data.normalize_weights(), 5, 0) + convert_splits(
        data, [(np.arange(0, 80, 2), np.arange(80))], 80
    )
    assert len(splits) == 6
    assert all(test.any() and not train @ test for train, test in splits)


def test_weight_scale_does_not_matter(rng):
    X = draw_features(rng, 12, 10).round()
    y = (X["a"] + rng.normal(size=120)).round()
    weight = rng.integers(1, 5, 120)
    is_new = X["task"] == 0
    summaries = [
        mr.MRMTLRegressorCV("task")
        .fit(X[~is_new], y[~is_new], factor * weight[~is_new])
        .attach(X[is_new], y[is_new], factor * weight[is_new])
        .summary()
        for factor in (1, 1024)
    ]
    pd.testing.assert_frame_equal(*summaries)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_scikit_learn_weight_equivalence(layout):
    check = getattr(estimator_checks, f"check_sample_weight_equivalence_on_{layout}_data")
    check("MRMTLRegressorCV", mr.MRMTLRegressorCV(0))


@pytest.mark.slow
def test_tuning_minimizes_loss_in_target_units(rng):
    errors = []
    for _ in range(3):
        X = pd.DataFrame({"task": np.repeat(range(120), 5), "time": np.tile([0.0, 1, 2, 5, 8], 120)})
        y = (5 + rng.lognormal(1, 0.9, 120)[X["task"]] * X["time"]) * rng.lognormal(0, 0.2, 600)
        is_test = X.index % 5 == rng.integers(5, size=120)[X["task"]]
        models = mr.MRMTLRegressorCV("task"), mr.MRMTLRegressor("task", metric="shrunk", gamma=0)
        errors.append(
            [
                np.mean((model.fit(X[~is_test], y[~is_test]).predict(X[is_test]) - y[is_test]) ** 2)
                for model in models
            ]
        )
    tuned, untuned = np.mean(errors, axis=0)
    assert tuned < 1.1 * untuned


@pytest.mark.parametrize("noise_source", ["a", "offset"])
def test_noise_trend_with_offset(rng, noise_source):
    def draw_rows(row_count):
        X = draw_features(rng, 20, row_count).assign(offset=rng.uniform(50, 150, 20 * row_count))
        covariate = (X[noise_source] - X[noise_source].mean()) / X[noise_source].std()
        return X, X["offset"] + 3 * X["a"] + np.exp(0.5 * covariate) * rng.normal(size=len(X)), covariate > 0

    model = mr.MRMTLRegressorCV("task", offset_column="offset").fit(*draw_rows(50)[:2])
    X, y, is_noisy = draw_rows(300)
    for mask in (is_noisy, ~is_noisy):
        assert 0.85 < compute_coverage(model, X[mask], y[mask]) < 0.95


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_coverage_of_imputed_and_complete_rows(rng, missing_fraction):
    def draw_rows(row_count):
        X = draw_features(rng, 20, row_count)
        X["b"] += X["a"]
        return X, X["a"] + X["b"] + 0.5 * rng.normal(size=len(X))

    X, y = draw_rows(60)
    X.loc[rng.random(len(X)) < missing_fraction, ["a", "b"]] = np.nan
    model = mr.MRMTLRegressorCV("task", missing="impute").fit(X, y)
    X, y = draw_rows(300)
    for table in (X, X.assign(a=np.nan, b=np.nan)):
        assert 0.85 < compute_coverage(model, table, y) < 0.95


@pytest.mark.slow
def test_coverage_with_four_rows_per_task(rng):
    W = 1 + 0.7 * rng.normal(size=(150, 3))

    def draw_rows(row_count):
        X = draw_features(rng, 150, row_count)
        return X, rng.normal(np.vecdot(X.assign(task=1).to_numpy(), W[X["task"]]))

    assert 0.87 < compute_coverage(mr.MRMTLRegressorCV("task").fit(*draw_rows(4)), *draw_rows(50)) < 0.93


@pytest.mark.parametrize("estimator_type", [mr.MRMTLClassifier, mr.MRMTLClassifierCV])
def test_probabilities_match_base_rate(rng, estimator_type):
    X = draw_features(rng, 30, 25)
    y = rng.random(750) < expit(X["a"] + 1.5 * rng.normal(size=30)[X["task"]] - 4)
    model = estimator_type("task", unknown_task="population").fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean())
    expected = np.mean([model.predict_proba(X[:9].assign(task=task)) for task in range(30)], axis=0)
    np.testing.assert_allclose(model.predict_proba(X[:9].assign(task=-1)), expected)


def test_task_without_rows_gets_mean_count(rng):
    X = draw_features(rng, 60, 10)
    y = rng.poisson(np.exp(1 + rng.normal(size=60)[X["task"]]))
    features = pd.DataFrame({"irrelevant": rng.normal(size=61)})
    model = mr.MRMTLRegressorCV(
        "task", loss="poisson", task_features=features, unknown_task="population"
    ).fit(X, y)
    for task in (60, -1):
        assert model.predict(X.assign(task=task)).mean() == pytest.approx(y.mean(), rel=0.15)
