"""Tune the paper's four methods and a pooled fit, with the estimators' cross-validation.

Each method runs a compass search from the best of a few initial candidates. It keeps the single best
candidate, where an estimator would build an ensemble.
"""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from .._utils.validation import Array, Matrix, encode_labels
from ..estimators.preprocessing.offsets import absorb_offset
from ..estimators.preprocessing.scaler import fit_scaler
from ..estimators.preprocessing.training_data import TrainingData
from ..estimators.preprocessing.transform import Terms
from ..estimators.tuning.evaluator import CandidateEvaluator, Move
from ..estimators.tuning.fitter import CandidateFitter
from ..estimators.tuning.folds import Splits, convert_splits, split_observations
from ..estimators.tuning.hyperparameters import Hyperparameters, MetricConfig
from ..estimators.tuning.search import build_moves, build_wide_pooled_candidate
from ..estimators.tuning.smoothing import with_derivatives
from ..estimators.tuning.transforms import TransformFactory, create_transform_factory
from ..modeling import Problem
from ..modeling.terms.losses import Loss
from ..optimization.starts import solve_approximately
from .clustered import ClusteredSolver

MIN_ETA = 1e-4  # A smaller η barely changes the fit, and converges more slowly.
FINAL_TOLERANCE = 1e-8  # Far below the sampling error of any test loss.
MAX_FINAL_ROUNDS = 500  # Bounds the time spent on extreme hyperparameters.
CLUSTER_COUNTS = (1, 2, 3, 4, 6, 9, 14, 20)
STANDARD_METRIC = MetricConfig("standard")
# Each move multiplies the ridge, the pull and the sharpness by its factors.
RIDGE_MOVES = build_moves((0.25, 0.25), (4, 4))
PULL_MOVES = RIDGE_MOVES + build_moves((1, 4), (1, 0.25), (0.25, 1), (4, 1))
GRAPH_MOVES = PULL_MOVES + build_moves((1, 1, 2), (1, 1, 0.5))


@dataclass(frozen=True)
class ClusteredHyperparameters(Hyperparameters):
    """cCMTL with k clusters, at ρη = 1 and ρ = pull/ridge. The problem's C is 1/ridge."""

    k: int = 1

    def solve_approximately(self, problem: Problem, start: Array | None = None, tol: float = 1e-5) -> Array:
        eta = max(self.ridge / self.pull, MIN_ETA)
        W = np.zeros((problem.n_tasks, problem.n_features)) if start is None else start
        return ClusteredSolver(problem, self.k, 1 / eta, eta).solve(W, tol).W


def prepare_folds(
    X: Matrix,
    Y: Array,
    task: Array,
    loss: Loss,
    *,
    weight: Array | None = None,
    offset: Array | None = None,
    cv: int | Sequence[tuple[Array, Array]] = 5,
    random_state: int | None = 0,
    intercept: bool = True,
) -> tuple[TransformFactory, Splits]:
    """Standardize the training rows and split them into folds, once for all methods.

    Args:
        X: the features, (rows, features).
        Y: the targets as the loss expects them, (outputs, rows).
        task: each row's task label.
        loss: the loss of all methods.
        weight, offset: each row's weight and offset. The defaults are 1 and 0.
        cv: the number of folds, or the training and test row indices of each.
        random_state: the seed of the folds.
        intercept: whether each task has an intercept.

    Returns:
        The `factory` and `splits` arguments of `tune_method`.
    """
    weight = np.ones(len(task)) if weight is None else weight
    loss = with_derivatives(loss)
    Y, offset = absorb_offset(Y, np.zeros(len(task)) if offset is None else offset, loss)
    tasks, index = encode_labels("task", task)
    data = TrainingData.from_features(X, Y, tasks, index, weight, offset, fit_scaler(X, weight, intercept))
    factory = create_transform_factory(data.normalize_weights(), loss)
    if isinstance(cv, Sequence):
        return factory, convert_splits(factory.data, cv, len(task))
    return factory, split_observations(factory.data, cv, random_state)


def tune_method(
    method: str, factory: TransformFactory, splits: Splits, whiten: bool = True
) -> tuple[Array, Array]:
    """Fit a method with the hyperparameters that have the lowest held-out loss.

    Args:
        method: "per-task", "pooled", "RegMTL", "cCMTL", or "MRMTL" for the paper's model as written.
        factory, splits: the result of `prepare_folds`.
        whiten: whether to try whitened features as well as standardized ones.

    Returns:
        The slopes, (outputs, tasks, features), and the intercepts, (outputs, tasks), in the units of X.
    """
    fitter = CandidateFitter(factory, Terms(loss=factory.loss, prior=None, constraints=(), penalties=()), 1.0)
    candidates, moves = _define_search(method, factory.data)
    if whiten and not factory.data.is_wide:
        candidates += [candidate.with_config(whiten=True) for candidate in candidates]
    best = candidates[0]
    if splits:
        evaluator = CandidateEvaluator(fitter, splits)
        best = evaluator.run_compass_search(evaluator.evaluate_best(*candidates), moves).candidate
    transform, problem, start = fitter.build_problem(best)
    # A baseline needs no certificate, and `solve` would warn at extreme hyperparameters.
    if isinstance(best, ClusteredHyperparameters):
        weights = best.solve_approximately(problem, tol=FINAL_TOLERANCE)
    else:
        weights = solve_approximately(problem, start, FINAL_TOLERANCE, MAX_FINAL_ROUNDS)
    coefficients = transform.compute_coefficients(weights)
    return coefficients[..., :-1], coefficients[..., -1]


def _define_search(method: str, data: TrainingData) -> tuple[list[Hyperparameters], list[Move]]:
    """Return a method's initial candidates and its moves."""
    task_count = len(data.tasks)
    create = partial(Hyperparameters, STANDARD_METRIC)
    ridges = (1 / 16, 4)
    pulls = (1, 64)
    match method:
        case "per-task":
            return [create(ridge, 0) for ridge in (1, 1 / 64, 64)], RIDGE_MOVES
        case "pooled" if data.is_wide:
            return [build_wide_pooled_candidate(data.mean_squared_norm / 16)], RIDGE_MOVES
        case "pooled":  # The pooled metric sets its ridge by empirical Bayes.
            return [Hyperparameters(MetricConfig("pooled"), 1, 1)], []
        case "RegMTL":
            return [create(*values) for values in product(ridges, pulls)], PULL_MOVES
        case "MRMTL":
            return [create(*values) for values in product(ridges, pulls, (0.25, task_count / 4))], GRAPH_MOVES
    # With k at or above the rank of W, cCMTL is single-task learning.
    counts = [k for k in CLUSTER_COUNTS if k < min(task_count, data.Z.shape[1])] or [1]

    def shift_cluster_count(step: int, candidate: Hyperparameters) -> Hyperparameters:
        assert isinstance(candidate, ClusteredHyperparameters)
        return replace(candidate, k=counts[np.clip(counts.index(candidate.k) + step, 0, len(counts) - 1)])

    return [
        ClusteredHyperparameters(STANDARD_METRIC, ridge, 16 * pull, k=k)
        for ridge, pull in zip(ridges, pulls)
        for k in counts[:3:2]
    ], [partial(shift_cluster_count, 1), partial(shift_cluster_count, -1), *PULL_MOVES]
