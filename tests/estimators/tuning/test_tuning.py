"""The CV estimators' search, the splitter and the metric."""

import sys

import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import config_context
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

import mrmtl_cvx as mr
from mrmtl_cvx.datasets import make_curves
from mrmtl_cvx.estimators.tuning import folds
from mrmtl_cvx.estimators.tuning.smoothing import SoftplusLoss
from mrmtl_cvx.metrics import nmse, nmse_scorer
from mrmtl_cvx.model_selection import TaskKFold, split_within_tasks
from mrmtl_cvx.modeling.terms.conformance import find_loss_faults


def draw_tasks(weights, rows, seed=0):
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(weights)), rows)
    X = rng.normal(size=(len(task), weights.shape[1]))
    return np.column_stack([task, X]), (X * weights[task]).sum(axis=1) + rng.normal(size=len(task))


def fit_per_task_ridge(X, y):
    return np.array([RidgeCV().fit(X[X[:, 0] == k, 1:], y[X[:, 0] == k]).coef_ for k in np.unique(X[:, 0])])


@pytest.fixture(scope="module")
def curves():
    weights = make_curves(40, 12, 1, n_test_rows=0).weights
    return weights, *draw_tasks(weights, 10)


@pytest.mark.slow
def test_learns_graph_on_curves(curves):
    weights, X, y = curves
    model = mr.MRMTLRegressorCV(0).fit(X, y)
    assert model.best_params_["model"] == "MRMTL"
    assert set(model.cv_results_["model"]) == {"no sharing", "pooled", "RegMTL", "MRMTL"}
    assert np.sum((model.coef_ - weights) ** 2) < np.sum((fit_per_task_ridge(X, y) - weights) ** 2) / 3
    linked = [np.sum((weights[int(a)] - weights[int(b)]) ** 2) for a, b, _ in model.edges_.strongest(40)]
    assert np.mean(linked) < 2 * weights.var(axis=0).sum() / 4  # a quarter of the mean over all pairs


def test_identical_tasks_match_pooled():
    weights = np.tile([1.0, -2, 0.5, 0], (30, 1))
    X, y = draw_tasks(weights, 8)
    pooled = RidgeCV().fit(X[:, 1:], y).coef_
    errors = [np.mean((w - weights) ** 2) for w in (mr.MRMTLRegressorCV(0).fit(X, y).coef_, pooled)]
    assert errors[0] < errors[1] + 0.005


def test_unrelated_tasks_match_per_task():
    weights = 3 * np.random.default_rng(1).normal(size=(12, 5))
    X, y = draw_tasks(weights, 30)
    errors = [
        np.mean((w - weights) ** 2)
        for w in (mr.MRMTLRegressorCV(0).fit(X, y).coef_, fit_per_task_ridge(X, y))
    ]
    assert errors[0] < 1.1 * errors[1]


def test_task_specific_units():
    weights = np.tile([1.0, -2, 0.5, 1, 0, 2], (6, 1))
    X, y = draw_tasks(weights, 60)
    y = y * 10.0 ** X[:, 0]
    train = split_within_tasks(X[:, 0], 0.25)
    model = mr.MRMTLRegressorCV(0).fit(X[train], y[train])
    assert nmse(y[~train], model.predict(X[~train]), X[~train, 0]) < 0.2


@pytest.mark.slow
def test_wide_table_stays_sparse():
    rng = np.random.default_rng(0)
    words, task = sp.random_array((900, 600), density=0.03, rng=rng, format="csr"), np.arange(900) % 3
    y = words @ (rng.normal(size=600) * (rng.random(600) < 0.1)) + 0.1 * rng.normal(size=900) > 0
    X = sp.hstack([sp.csr_array(task[:, None]), words], format="csr")
    model = mr.MRMTLClassifierCV(0).fit(X[:600], y[:600])
    assert sp.issparse(model.problem_.X)
    pooled = LogisticRegression().fit(words[:600], y[:600])
    assert model.score(X[600:], y[600:]) >= pooled.score(words[600:], y[600:]) - 0.01


@pytest.mark.slow
def test_n_jobs_invariance(curves):
    _, X, y = curves
    serial, parallel = (mr.MRMTLRegressorCV(0, random_state=3, n_jobs=jobs).fit(X, y) for jobs in (None, 2))
    np.testing.assert_array_equal(parallel.cv_results_["loss"], serial.cv_results_["loss"])
    np.testing.assert_array_equal(parallel.coef_, serial.coef_)


@pytest.mark.slow
def test_dask_backend(curves):
    distributed = pytest.importorskip("distributed")
    _, X, y = curves
    serial = mr.MRMTLRegressorCV(0).fit(X, y)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            spread = mr.MRMTLRegressorCV(0, n_jobs=-1).fit(X, y)
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(done) == 2 and min(done.values()) > 0
    # Arrays arrive with another memory layout, which can change the last bit of a sum.
    np.testing.assert_allclose(spread.cv_results_["loss"], serial.cv_results_["loss"], rtol=1e-12)
    np.testing.assert_array_equal(spread.coef_, serial.coef_)


@pytest.mark.slow
def test_custom_splitter(curves):
    _, X, y = curves
    model = mr.MRMTLRegressorCV(0, cv=TaskKFold(0, 3)).fit(X, y)
    assert model.cv_results_["folds"].max() == 3


def test_folds_are_stratified_by_task():
    task = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [1, 2, 10, 23]))
    splits = list(TaskKFold(0).split(task[:, None]))
    assert sorted(np.concatenate([test for _, test in splits])) == np.flatnonzero(task != 0).tolist()
    for train, test in splits:
        assert set(task[train]) == {0, 1, 2, 3}
        assert np.sum(task[test] == 2) == 2
        assert len(test) == 7


def test_nmse_definition():
    y, predicted = [0, 2, 10, 30, 5, 5], [1, 1, 15, 25, 0, 0]
    assert nmse(y, predicted, list("aabbcc")) == pytest.approx((1 + 0.25) / 2)
    assert nmse(y[:4], predicted[:4]) == pytest.approx(13 / 140.75)
    with pytest.raises(ValueError, match="undefined"):
        nmse([0.1] * 3, [0, 0, 0])


@pytest.mark.slow
def test_target_scale_invariance(curves):
    _, X, y = curves
    baseline, tiny = (mr.MRMTLRegressorCV(0).fit(X, unit * y).predict(X) / unit for unit in (1, 1e-6))
    np.testing.assert_allclose(tiny, baseline, atol=1e-4)


@pytest.mark.slow
def test_cv_argument_forms():
    X, y = draw_tasks(np.eye(3), 12)
    test = np.arange(len(y)) % 4 == 0

    def losses(cv):
        return mr.MRMTLRegressorCV(0, cv=cv).fit(X, y).cv_results_["loss"].tolist()

    assert losses([(~test, test)]) == losses([(np.flatnonzero(~test), np.flatnonzero(test))])
    assert losses(None) == losses(5)
    with pytest.raises(ValueError, match="cv holds out no rows"):
        losses([(test, [])])
    with pytest.raises(ValueError, match="split 0 of cv has no rows to train on"):
        losses([([], test)])


@pytest.mark.slow
def test_groups_and_metadata_routing():
    X, y = draw_tasks(np.eye(3), 12)
    groups = np.arange(len(y)) % 6

    def tuned(cv):
        return mr.MRMTLRegressorCV(0, cv=cv)

    expected = tuned(list(GroupKFold(3).split(X, y, groups))).fit(X, y).cv_results_["loss"]
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(tuned(GroupKFold(3))).fit(X, y, groups=groups)[-1]
    for model in (routed, tuned(GroupKFold(3)).fit(X, y, groups=groups), tuned(3).fit(X, y, groups=groups)):
        np.testing.assert_array_equal(model.cv_results_["loss"], expected)
    with pytest.raises(ValueError, match="groups must have a label for each of the 36 rows"):
        tuned(3).fit(X, y, groups=groups[1:])


@pytest.mark.slow
@pytest.mark.parametrize("by_task", [False, True])
def test_time_series_splitter(curves, by_task):
    weights, X, y = curves
    order = np.arange(len(y)) if by_task else np.argsort(np.arange(len(y)) % 10, kind="stable")
    fits = (mr.MRMTLRegressorCV(0, cv=cv).fit(X[order], y[order]) for cv in (5, TimeSeriesSplit(4)))
    default, in_time = (
        1 + np.sum((fit.coef_ - weights) ** 2) / len(weights) for fit in fits
    )  # 1 is the noise
    assert in_time < 1.25 * default


@pytest.mark.slow
def test_search_without_stderr(monkeypatch):
    X, y = draw_tasks(np.eye(3), 12)
    expected = mr.compare(X, y, 0, cv=2).errors
    monkeypatch.setattr(sys, "stderr", None)
    assert mr.compare(X, y, 0, cv=2).errors == expected


class Constant:
    def predict(self, X):
        return np.zeros(len(X))


@pytest.mark.parametrize("rows", [1, 2, 3, 30])
def test_scorer_on_small_tasks(rows):
    X, y = draw_tasks(np.zeros((300, 1)), rows)
    assert nmse_scorer(0)(Constant(), X, y) == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize("routing", [False, True])
def test_scorer_sample_weight(routing):
    X, y = draw_tasks(np.eye(3), 60)
    weight, test = np.random.default_rng(0).integers(1, 4, len(y)), np.arange(len(y)) % 2 == 0
    splits, model = [(np.flatnonzero(~test), np.flatnonzero(test))], mr.MRMTLRegressor(0)
    predicted = model.fit(X[~test], y[~test], weight[~test]).predict(X[test])
    expected = nmse(*(values.repeat(weight[test]) for values in (y[test], predicted, X[test, 0])))
    with config_context(enable_metadata_routing=routing):
        if routing:
            model.set_fit_request(sample_weight=True)
        scoring = {"nmse": nmse_scorer(0), "other": nmse_scorer(0) if routing else "r2"}
        search = GridSearchCV(model, {"C": [1.0]}, cv=splits, scoring=scoring, refit="nmse")
        assert search.fit(X, y, sample_weight=weight).best_score_ == pytest.approx(-expected)


@pytest.mark.slow
def test_multistart_needs_graph_gain(monkeypatch):
    from mrmtl_cvx.estimators import tuned

    selected = []
    monkeypatch.setattr(tuned, "solve", lambda *a, **k: selected.append(k["n_starts"]) or mr.solve(*a, **k))
    data = mr.datasets.make_curves(40, 12, 8, n_test_rows=0, noise=0.3, n_curves=4)
    X = np.c_[data.task, data.X]
    mr.MRMTLRegressorCV(0).fit(X, data.X[:, 0] + np.random.default_rng(0).normal(size=len(X)))
    assert set(selected) == {1}
    assert mr.MRMTLRegressorCV(0).fit(X, data.y).certificate_.ok and "auto" in selected


@pytest.mark.slow
def test_pilot_tasks(monkeypatch):
    monkeypatch.setattr(folds, "MIN_PILOT_TASKS", 120)
    monkeypatch.setattr(folds, "TARGET_TEST_SIZE", 200)
    weights = make_curves(240, 8, 1, n_test_rows=0).weights
    X, y = draw_tasks(weights, 8)
    model = mr.MRMTLRegressorCV(0).fit(X, y)
    assert model.best_params_["model"] == "MRMTL" and model.certificate_.ok
    errors, single_task = (((W - weights) ** 2).sum(axis=1) for W in (model.coef_, fit_per_task_ridge(X, y)))
    assert (
        errors.mean() < single_task.mean() / 4
        and np.quantile(errors, 0.9) < np.quantile(single_task, 0.9) / 4
    )


@pytest.mark.parametrize("loss", [mr.Quantile(0.2), mr.Hinge(), mr.EpsilonInsensitive(0.3)], ids=repr)
def test_softplus_matches_cvxpy(loss):
    assert (
        find_loss_faults(SoftplusLoss(loss, 0.1), np.resize([-1.0, 1.0], 600), np.linspace(-5, 5, 600)) == []
    )
