"""`summarize_population`, against closed forms, statsmodels and simulated truth."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import mrmtl_cvx as mr
from mrmtl_cvx.estimators.preprocessing.scaler import fit_scaler
from mrmtl_cvx.estimators.preprocessing.training_data import TrainingData
from mrmtl_cvx.estimators.uncertainty.glmm import Design, fit_contrasts


def make_table(task_count, row_count, seed=0):
    rng = np.random.default_rng(seed)
    task = np.repeat(range(task_count), row_count)
    X = pd.DataFrame({"task": task, "x": rng.normal(size=len(task))})
    slopes = 1 + 0.5 * rng.normal(size=task_count)
    return X, rng.normal(size=task_count)[task] + slopes[task] * X.x + rng.normal(size=len(task))


def fit_effects(X, y, estimator=mr.MRMTLRegressorCV, **settings):
    return estimator("task", cv=2, **settings).fit(X, y).summarize_population().set_index("term")


@pytest.mark.parametrize("role", ["task feature", "column"])
def test_balanced_treatment_equals_t_test(role):
    X, y = make_table(8, 5)
    arms = pd.DataFrame({"arm": ["control", "drug"] * 4})
    if role == "column":
        table = fit_effects(X[["task"]].join(arms, on="task"), y, shared_columns=["arm"])
    else:
        table = fit_effects(X[["task"]], y, task_features=arms)
    means = y.groupby(X.task).mean()
    expected = stats.ttest_ind(means[1::2], means[::2]).confidence_interval(0.9)
    assert list(table) == ["estimate", "standard_error", "lower", "upper"]
    np.testing.assert_allclose(table.loc["arm=drug", ["lower", "upper"]], expected, rtol=1e-6)


def test_single_task_equals_least_squares():
    X, y = make_table(1, 30)
    expected = smf.ols("y ~ x", X.assign(y=y)).fit()
    np.testing.assert_allclose(fit_effects(X, y)[["lower", "upper"]], expected.conf_int(0.1), rtol=1e-5)


@pytest.mark.slow
def test_nested_factor_matches_mixed_model():
    X, y = make_table(90, 4)
    X = X.assign(school=pd.Categorical(X.task // 6))[["task", "school", "x"]]
    y = 2 * X.x + y.groupby(X.task).transform("mean") + np.sin(7.0 * X.index) + np.cos(X.task // 6)
    table = fit_effects(X, y, shared_columns=["school", "x"])
    expected = smf.mixedlm(
        "y ~ x", X.assign(y=y), groups="school", re_formula="1", vc_formula={"t": "0 + C(task)"}
    ).fit()
    np.testing.assert_allclose(table.estimate[:2], expected.fe_params, atol=2e-3)
    np.testing.assert_allclose(table.standard_error[:2], expected.bse_fe, rtol=0.15)
    assert list(table.index[2:]) == [f"school={level}" for level in range(15)]


@pytest.mark.slow
def test_reference_level_and_aliased_column():
    X, y = make_table(10, 12)
    X = X.assign(twice=2 * X.x, day=np.tile(["a", "b", "c"], 40))
    table = fit_effects(X, y + 5 * (X.day == "c"))
    assert list(table.index) == ["(intercept)", "x", "twice", "day=b", "day=c"]
    assert table.isna().all(axis=1).tolist() == [False, False, True, False, False]
    assert table.estimate["day=c"] == pytest.approx(5, abs=0.6)


def test_effect_of_two_tasks_has_no_interval():
    X, y = make_table(2, 10)
    table = fit_effects(X, y, task_features=pd.DataFrame({"treated": [0, 1]}))
    assert table.loc["treated"].isna().tolist() == [False, True, True, True]


@pytest.mark.slow
def test_separated_level_has_wide_interval():
    X, y = make_table(12, 20)
    X["rare"] = X.index % 10 == 0
    table = fit_effects(X, (y > 0) & ~X.rare, mr.MRMTLClassifierCV)
    assert table.upper["rare"] - table.lower["rare"] > 4
    assert table.estimate["rare"] < -2


@pytest.mark.slow
def test_logistic_slope_is_not_attenuated():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"task": np.repeat(range(1000), 4), "x": rng.normal(size=4000)})
    y = rng.random(4000) < expit(1.5 * rng.normal(size=1000)[X.task] + X.x)
    table = fit_effects(X, y, mr.MRMTLClassifierCV, shared_columns=["x"])
    assert table.estimate["x"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"loss": mr.Quantile(0.8)}, {"constraints": [mr.WeightBounds(upper={"x": 0.5})]}]
)
def test_slopes_follow_loss_and_bounds(settings):
    X, y = make_table(20, 10)
    features = pd.DataFrame({"size": np.arange(20) % 2})
    model = mr.MRMTLRegressorCV("task", cv=2, task_features=features, **settings).fit(X, y + 9 * (X.task % 2))
    table = model.summarize_population().set_index("term")
    assert table.estimate["x"] == model.population_coef_[0]
    assert table.estimate["size"] == pytest.approx(9, abs=1.5)


def test_effects_survive_files_and_attach(tmp_path):
    X, y = make_table(7, 6)
    is_old = X.task > 0
    model = mr.MRMTLRegressorCV("task", cv=2).fit(X[is_old], y[is_old])
    unpickled = pickle.loads(pickle.dumps(model))
    expected = model.summarize_population(0.8)
    mr.save(model, tmp_path / "model.npz")
    for other in (unpickled, mr.load(tmp_path / "model.npz")):
        pd.testing.assert_frame_equal(
            other.attach(X[~is_old], y[~is_old]).summarize_population(0.8), expected
        )
    with pytest.raises(ValueError, match="level must be below 1"):
        model.summarize_population(90)


@pytest.mark.slow
def test_interval_coverage():
    """Twelve tasks of unequal size and noise, of which four are treated."""
    rng = np.random.default_rng(0)
    tasks = np.arange(12)
    index = tasks.repeat(2 + tasks)
    ones = np.ones(len(index))
    effects = np.array([0.5, 1.0, 2.0])
    is_covered = []
    for _ in range(150):
        features = rng.normal(size=(len(index), 1))
        X = np.c_[features, index % 3 == 0, ones]
        y = X @ effects + rng.normal(size=12)[index] + 0.5 * rng.normal(size=12)[index] * features[:, 0]
        y += rng.normal(0, rng.lognormal(0, 0.6, 12)[index])
        scaler = fit_scaler(features, ones, intercept=True)
        data = TrainingData.from_features(features, y[None], tasks, index, ones, 0 * ones, scaler)
        design = Design(X, sp.csr_array((len(X), 0)), np.empty(0, int))
        result = fit_contrasts(data, design, np.eye(3), None, y, has_dispersion=True)
        errors = np.sqrt(np.sum(result.influences**2, axis=0) + result.variances)
        is_covered.append(abs(result.estimates - effects) < stats.t.ppf(0.95, result.dof) * errors)
    assert 0.86 <= np.mean(is_covered) <= 0.94
