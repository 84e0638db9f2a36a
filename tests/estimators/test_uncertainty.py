"""Intervals, standard errors and similar tasks, against the truth of simulated tasks."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import mrmtl_cvx as mr
from tests.helpers import ROOT

Z90 = 1.645


def draw_scattered_weights(n, d=2, spread=0.5, seed=0):
    """Each task's intercept and slopes."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=d + 1) + spread * rng.normal(size=(n, d + 1))


def draw_clustered_weights(n, d=5):
    rng = np.random.default_rng(1)
    return 1.5 * rng.normal(size=(3, d + 1))[np.arange(n) % 3] + 0.1 * rng.normal(size=(n, d + 1))


def draw(W, rows, seed=0, target=lambda rng, z, task: rng.normal(z)):
    rng, task = np.random.default_rng([seed, 7]), np.repeat(np.arange(len(W)), rows)
    X = rng.normal(size=(len(task), W.shape[1] - 1))
    return np.c_[task, X], target(rng, W[task, 0] + (X * W[task, 1:]).sum(axis=1), task)


def make_estimator(**options):
    return mr.MRMTLRegressorCV(0, unknown_task="population", **options)


def compute_coverage(bounds, y):
    return np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1]))


def compute_coefficient_coverage(model, W):
    table = model.summary()
    return np.mean(np.abs(table["estimate"] - W.ravel()) <= Z90 * table["standard_error"])


TARGETS = {
    "squared": lambda rng, z, task: rng.normal(z),
    "huber": lambda rng, z, task: z + rng.standard_t(2, len(z)),
    "poisson": lambda rng, z, task: rng.poisson(np.exp(1 + z / 2) * rng.gamma(5, 0.2, len(z))),
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", TARGETS)
def test_interval_coverage_by_task_kind(loss, tmp_path):
    W = draw_scattered_weights(140)
    (X, y), (X_new, y_new) = draw(W, 10, 0, TARGETS[loss]), draw(W, 30, 1, TARGETS[loss])
    old, known = X[:, 0] % 7 > 1, X_new[:, 0] % 7 > 1  # the attached tasks go between the others
    mr.save(fitted := make_estimator(loss=loss).fit(X[old], y[old]), tmp_path / "m")
    before = (model := mr.load(tmp_path / "m")).predict_interval(X_new)
    np.testing.assert_array_equal(before, fitted.predict_interval(X_new))
    after = model.attach(X[~old], y[~old]).predict_interval(X_new)
    np.testing.assert_array_equal(after[known], before[known])
    assert 0.87 < compute_coverage(before[known], y_new[known]) < 0.93
    assert 0.85 < compute_coverage(before[~known], y_new[~known]) < 0.95
    assert 0.85 < compute_coverage(after[~known], y_new[~known]) < 0.95
    assert np.diff(after[~known]).mean() < np.diff(before[~known]).mean()
    if loss == "poisson":
        assert (after % 1 == 0).all() and after.min() == 0
    else:
        assert compute_coverage(model.predict_interval(X_new, 0.5), y_new) == pytest.approx(0.5, abs=0.04)
        assert compute_coverage(model.predict_interval(X_new, 0.99), y_new) == pytest.approx(0.99, abs=0.01)


def test_width_follows_rows_and_noise():
    W, sizes, noise = draw_scattered_weights(60, spread=1), np.tile([2, 30, 30], 20), np.tile([1, 1, 4], 20)

    def target(rng, z, task):
        return rng.normal(z, noise[task])

    X, y = draw(W, 60, 1, target)
    bounds = make_estimator().fit(*draw(W, sizes, 0, target)).predict_interval(X)
    few, many, noisy = (X[:, 0] % 3 == k for k in range(3))
    widths = [np.diff(bounds[rows]).mean() / (2 * Z90) for rows in (few, many, noisy)]
    assert widths[0] > 1.3 * widths[1] and widths[1:] == pytest.approx([1.05, 4.2], rel=0.15)
    assert all(compute_coverage(bounds[rows], y[rows]) > 0.85 for rows in (few, many, noisy))


def test_width_follows_trials():
    W, rng = draw_scattered_weights(60) / 2, np.random.default_rng(0)
    (X, z), (X_new, z_new) = (draw(W, 12, seed, lambda rng, z, task: z) for seed in (0, 1))
    trials = rng.choice([10, 200], len(z))
    model = make_estimator(loss="binomial").fit(X, rng.binomial(trials, expit(z)) / trials, trials)
    for k in (10, 200):
        bounds = model.predict_interval(X_new, sample_weight=np.full(len(z), k))
        assert 0.85 < compute_coverage(bounds, rng.binomial(k, expit(z_new)) / k) < 0.95
        assert 0 <= bounds.min() < bounds.max() <= 1


def test_weights_count_as_copies():
    X, y = draw(draw_scattered_weights(30), 8)
    weight = np.random.default_rng(0).integers(1, 4, len(y))
    weighted, copied = (
        make_estimator().fit(X, y, weight),
        make_estimator().fit(X.repeat(weight, axis=0), y.repeat(weight)),
    )
    np.testing.assert_allclose(weighted.predict_interval(X), copied.predict_interval(X), atol=1e-4)


def test_grouped_coverage():
    W = draw_scattered_weights(60)
    X, y = draw(W, 24, 0, lambda rng, z, task: rng.normal(z, 0.3) + rng.normal(size=len(z) // 4).repeat(4))
    model = make_estimator().fit(X, y, groups=np.arange(len(y)) // 4)
    X_new, y_new = draw(W, 40, 1, lambda rng, z, task: rng.normal(z, 1.09**0.5))
    assert 0.86 < compute_coverage(model.predict_interval(X_new), y_new) < 0.94
    assert 0.83 < compute_coefficient_coverage(model, W) < 0.95


@pytest.mark.slow
def test_wide_table_coverage():
    W = draw_scattered_weights(10, 125) / 5
    model, (X, y) = make_estimator().fit(*draw(W, 50)), draw(W, 100, 1)
    assert 0.86 < compute_coverage(model.predict_interval(X), y) < 0.94
    assert 0.8 < compute_coefficient_coverage(model, W) < 0.95
    assert not model.summary()["identified"].any()


def test_described_task_intervals():
    rng = np.random.default_rng(0)
    W = (features := rng.normal(size=(120, 2))) @ rng.normal(size=(2, 3)) + 0.3 * rng.normal(size=(120, 3))
    model = make_estimator(task_features=pd.DataFrame(features)).fit(*draw(W[:80], 6))
    X, y = (each[80 * 30 :] for each in draw(W, 30, 1))
    bounds = model.predict_interval(X)
    assert 0.85 < compute_coverage(bounds, y) < 0.95
    assert np.diff(bounds).mean() < 0.8 * np.diff(model.predict_interval(X + np.array([1000, 0, 0]))).mean()


@pytest.mark.slow
def test_quantile_calibration():
    W = draw_scattered_weights(110, spread=0.7)
    (X, y), (X_new, y_new) = draw(W, 8), draw(W, 40, 1)
    old, known = X[:, 0] < 90, X_new[:, 0] < 90
    model = make_estimator(loss=mr.Quantile(0.9)).fit(X[old], y[old])
    below = y_new <= model.predict(X_new)
    assert 0.87 < below[known].mean() < 0.93 and 0.85 < below[~known].mean() < 0.95
    assert 0.87 < compute_coverage(model.predict_interval(X_new[known]), y_new[known]) < 0.93
    assert 0.85 < np.mean(y_new[~known] <= model.attach(X[~old], y[~old]).predict(X_new[~known])) < 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("W", "model"), [(draw_scattered_weights(100, 3), "RegMTL"), (draw_clustered_weights(60), "MRMTL")]
)
def test_coefficient_coverage(W, model):
    fitted = make_estimator().fit(*draw(W, 10))
    assert fitted.best_params_["model"] == model
    assert 0.85 < compute_coefficient_coverage(fitted, W) < 0.95


def test_classifier_coefficient_coverage():
    W = draw_scattered_weights(80, 3)
    rows = draw(W, 60, 0, lambda rng, z, task: rng.binomial(1, expit(z)))
    assert 0.85 < compute_coefficient_coverage(mr.MRMTLClassifierCV(0).fit(*rows), W) < 0.95


@pytest.mark.slow
def test_population_matches_statsmodels():
    X, y = draw(draw_scattered_weights(60), np.random.default_rng(0).integers(4, 25, 60))
    actual = make_estimator().fit(X, y).summary().head(3)
    frame = pd.DataFrame(X, columns=["task", "a", "b"]).assign(y=y)
    with warnings.catch_warnings(action="ignore"):
        reference = smf.mixedlm("y ~ a + b", frame, groups="task", re_formula="~ a + b").fit()
    np.testing.assert_allclose(actual["population_standard_error"], reference.bse_fe, rtol=0.05)
    np.testing.assert_allclose(actual["population"], reference.fe_params, atol=0.2 * reference.bse_fe.min())


@pytest.mark.slow
def test_null_effect_standard_errors():
    for seed in range(4):
        table = make_estimator().fit(*draw(np.zeros((30, 3)), 10, seed)).summary()
        assert table["population_standard_error"].between(0.85 / np.sqrt(300), 1.5 / np.sqrt(300)).all()


def test_summary_marks_identified_terms():
    X, y = draw(draw_scattered_weights(12), 12)
    frame = pd.DataFrame(X, columns=["task", "a", "b"]).assign(size=X[:, 0] ** 2, day=list("xyz") * 48)
    frame.loc[frame["task"] == 3, "a"] = 2.0
    model = mr.MRMTLRegressorCV("task").fit(frame, y + 50 * (frame["day"] == "x"))
    table = model.summary().set_index(["term", "task"])
    np.testing.assert_array_equal(table["estimate"], np.c_[model.intercept_, model.coef_].ravel())
    marks = table["identified"].unstack()
    assert marks.loc[["b", "day=x"]].all(axis=None) and not marks.loc["size"].any()
    assert marks.columns[~marks.loc["a"]].tolist() == [3]
    assert marks.columns[marks.loc["(intercept)"]].tolist() == [0]  # whose size is 0
    assert table.loc["day=x", "standard_error"].max() < 0.5  # that of a mean of four rows
    assert (table["rows"] == 12).all()


def test_multiclass_summary():
    X, z = draw(draw_scattered_weights(6), 30)
    model = mr.MRMTLClassifierCV(0, cv=2).fit(X, np.digitize(z, np.quantile(z, [0.3, 0.6])))
    rows = model.summary().query("`class` == 2 and term == 'x1'")
    np.testing.assert_array_equal(rows["estimate"], model.coef_[2, :, 0])
    assert (rows["standard_error"] > 0).all() and model.similar()["support"].between(0, 1).all()


@pytest.mark.slow
def test_similar_finds_planted_clusters():
    X, y = draw(draw_clustered_weights(30), 15)
    pairs = (model := make_estimator().fit(X, y)).similar()
    assert len(pairs) == 150 and (pairs["task"] % 3 == pairs["other"] % 3).all()
    assert pairs["support"].min() > 0.9
    all_tasks = model.similar(4, k=99)
    assert len(all_tasks) == 29 and all_tasks["support"][all_tasks["other"] % 3 != 1].max() < 0.5
    predictions = [model.predict(np.c_[np.full(len(X), k), X[:, 1:]]) for k in (4, *all_tasks["other"])]
    np.testing.assert_allclose(
        all_tasks["distance"], np.sqrt(np.mean((np.array(predictions[1:]) - predictions[0]) ** 2, axis=1))
    )


@pytest.mark.parametrize("seed", range(3))
def test_identical_tasks_have_low_support(seed):
    model = make_estimator().fit(*draw(draw_scattered_weights(30, spread=0), 12, seed))
    assert model.similar()["support"].max() < 0.5
    assert not len(model.edges_) and "No graph was learned" in repr(model.edges_)


def test_noiseless_targets_have_zero_width():
    X, y = draw(draw_scattered_weights(20), 8, 0, lambda rng, z, task: z)
    for target in (y, 0 * y + 3):
        assert np.diff(make_estimator().fit(X, target).predict_interval(X)).max() < 0.01


def test_invalid_requests():
    X, y = draw(draw_scattered_weights(4), 6)
    model = make_estimator().fit(X, y)
    for level in (0, 1, 90):
        with pytest.raises(ValueError, match="level"):
            model.predict_interval(X, level)
    with pytest.raises(ValueError, match="no rows of the task 9"):
        model.similar(9)
    with pytest.raises(ValueError, match="one training row"):
        make_estimator().fit(X[:1], y[:1]).predict_interval(X)


def test_version1_has_no_uncertainty():
    model = mr.load(ROOT / "tests/fixtures/model_v1/regressor-cv.npz")
    assert model.similar()["support"].isna().all()
    with pytest.raises(ValueError, match="fit it again"):
        model.summary()
