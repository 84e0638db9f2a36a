"""What the search omits, and the fits by which it ranks candidates."""

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.baselines.tuning import prepare_folds
from mrmtl_cvx.estimators.preprocessing.transform import Terms
from mrmtl_cvx.estimators.tuning import folds
from mrmtl_cvx.estimators.tuning.fitter import CandidateFitter
from mrmtl_cvx.estimators.tuning.hyperparameters import Hyperparameters, MetricConfig
from mrmtl_cvx.testing.targets import sample_targets
from tests.helpers import awkward

from .test_tuning import draw_tasks


@pytest.mark.parametrize("loss", [mr.Squared(), mr.Logistic(), mr.Poisson()], ids=repr)
@pytest.mark.parametrize(
    "candidate",
    [
        Hyperparameters(MetricConfig("shrunk", whiten=True), 0.5, 4),
        Hyperparameters(MetricConfig("diagonal"), 2, 2),
        Hyperparameters(MetricConfig("standard"), 1 / 8, 0),
    ],
)
def test_ridge_fit_matches_certified_fit(loss, candidate):
    rng = np.random.default_rng(0)
    X, scores = draw_tasks(rng.normal(0, 0.5, (8, 3)), 30)
    Y = sample_targets(loss, scores, rng)[None]
    weight, offset = rng.uniform(0.2, 1, (2, len(X)))
    factory, _ = prepare_folds(X[:, 1:], Y, X[:, 0], loss, weight=weight, offset=offset)
    fitter = CandidateFitter(factory, Terms(loss=loss, prior=None, constraints=(), penalties=()), 1.0)
    fitter = fitter.create_fold(fitter.data.weight)
    transform, problem, _ = fitter.build_problem(candidate)
    expected = transform.compute_standardized_coefficients(mr.solve(problem).weights)
    error = np.linalg.norm(fitter.estimate_coefficients(candidate) - expected)
    assert error < (1e-5 if loss.least_squares else 0.05) * np.linalg.norm(expected)


def test_search_ends_near_noise_floor():
    X, y = draw_tasks(np.random.default_rng(0).normal(size=(10, 2)), 200)
    model = mr.MRMTLRegressorCV(0).fit(X, y)
    results = model.cv_results_
    assert len(model.members_) == 1
    assert results["folds"][0] == 5
    assert (results["folds"][1:] == 1).all()
    np.testing.assert_allclose(results["loss"], 1, atol=0.1)


@pytest.mark.slow
def test_probe_detects_clusters_among_many_tasks(monkeypatch):
    monkeypatch.setattr(folds, "MIN_PROBE_TASKS", 60)
    monkeypatch.setattr(folds, "TARGET_PROBE_SIZE", 100)
    rng = np.random.default_rng(0)
    weights = 2 * rng.normal(size=(6, 4))[np.arange(126) % 6]
    model = mr.MRMTLRegressorCV(0, cv=4).fit(*draw_tasks(weights, 10))
    assert model.best_params_["model"] == "MRMTL"
    assert np.mean((model.coef_ - weights) ** 2) < 0.05  # Least squares per task gives 0.25.


def test_outlier_does_not_decide_held_out_loss():
    X, y = draw_tasks(np.random.default_rng(0).normal(size=(15, 3)), 12)
    y[7] = 1e5
    results = mr.MRMTLRegressorCV(0).fit(X, y).cv_results_
    assert results["loss"][0] < 20  # The pooled fit spreads the outlier, which must not set its weight.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fit is not certified")
def test_graph_start_does_not_overflow_log_link():
    table = awkward.draw_table(60_007)  # Counts, with a feature that has one extreme value.
    scores, _ = awkward.fit_estimator(table)
    assert awkward.compute_error(table, scores) < awkward.compute_baseline_error(table)
