"""Cross-validation of candidates."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from ..._utils.threads import limit_blas_threads
from ..._utils.validation import Array
from ...modeling.terms.losses import SmoothLoss
from ..preprocessing.robust import compute_medians
from ..preprocessing.transform import compute_scores
from .fitter import CandidateFitter
from .folds import MIN_PILOT_TASKS, Splits, select_pilot_tasks, select_probe_tasks
from .hyperparameters import Hyperparameters
from .transforms import MixedModelFactory

MAX_OUTLIER_COUNT = 4.3  # Non-integer, so the weighted quantile never lies on a sample boundary.
CHANCE_GAIN = 10.0  # In units of one observation's loss: about the number of candidates.
MIN_RELATIVE_GAIN = 1e-3  # A smaller gain does not justify another fit.
MAX_DESCENT_STEPS = 30
MIN_TASKS_FOR_TOTAL_LOSS = 30  # Among fewer tasks of unequal units, one or two decide the total loss.
PREDICTABLE_TASK_THRESHOLD = 100.0  # A relative error this far below the median is not chance.
# Effective sample sizes of the held-out loss, which is a third of the rows under normal errors.
SCREENING_SIZES = (100, 300)  # A candidate that gains 2%, or 0.7%, is rarely rejected on this many.
SCREENING_SIZE_FACTOR = 2000  # On the excess loss, with which the differences between candidates grow.
ROBUST_WEIGHTS_THRESHOLD = 200  # Above it, no few rows decide the loss.
MIN_MEMBER_GAIN = 2e-3  # A smaller gain does not justify the other folds and a certified fit.
MIN_COSTLY_GAIN = 8e-3  # The same among hundreds of tasks, and for a further costly graph.
# The task counts from which learned graphs take most of a fit's time.
COSTLY_GRAPH_THRESHOLD = 120
COSTLY_KINKED_GRAPH_THRESHOLD = 50
COSTLY_UNDERDETERMINED_GRAPH_THRESHOLD = 500  # With fewer rows than features, the start matters far more.
MIXTURE_WEIGHTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # The best of these has 89% of the gain, or more.

type Move = Callable[[Hyperparameters], Hyperparameters]


class CandidateResult(NamedTuple):
    """A candidate's held-out loss, and its held-out scores with all outputs concatenated."""

    candidate: Hyperparameters
    loss: float
    scores: Array

    def compute_gain(self, baseline: CandidateResult) -> float:
        """Return the fraction of the loss of `baseline` that this candidate saves."""
        return (baseline.loss - self.loss) / (abs(baseline.loss) or 1)


class Rejection(NamedTuple):
    """A candidate's loss as extrapolated from its first `fold_count` folds."""

    loss: float
    fold_count: int


def select_best(results: Iterable[CandidateResult]) -> CandidateResult:
    return min(results, key=lambda result: result.loss)


class CandidateEvaluator:
    """Fits candidates on each fold, with all the terms of the final fit, and records their results.

    Args:
        fitter: the fitter of all rows.
        on_progress: called with the number of fits that have just finished.

    Attributes:
        results: those of the candidates that enter stacking.
        rejected: the candidates that lost their race.
        test_rows: each fold's held-out rows.
        y, counts: the held-out targets with all outputs concatenated, and their weights in observations.
        loss_weights: their weights in the loss.
    """

    def __init__(
        self,
        fitter: CandidateFitter,
        splits: Splits,
        n_jobs: int | None = None,
        on_progress: Callable[[int], object] = int,
    ) -> None:
        self.fitter = fitter
        self.n_jobs = n_jobs
        self.on_progress = on_progress
        self.results: dict[Hyperparameters, CandidateResult] = {}
        self.rejected: dict[Hyperparameters, Rejection] = {}
        self._fold_scores: dict[Hyperparameters, list[Array]] = {}
        self._incumbent = np.empty(0)  # The scores of a greedy blend of `results`.
        data = fitter.data
        # Terms may name tasks, or grow with their number.
        self._pilot_mask = pilot_mask = None if fitter.has_terms else select_pilot_tasks(data, splits)
        weight = data.weight if pilot_mask is None else data.weight * pilot_mask[data.index]
        if not data.is_wide:  # A row with an outlying feature would select the candidate that ignores it.
            weight = weight * (data.winsorized_features == data.Z).all(axis=1)
        splits = [(train, test) for train, test in splits if weight @ test]
        self.folds = [fitter.create_fold(data.weight * train) for train, _ in splits]
        self._screening_fold_count = len(self.folds)
        test_weights = np.reshape([weight * test for _, test in splits], (-1, len(weight)))
        self.test_rows = [np.flatnonzero(row_weights) for row_weights in test_weights]
        self.rows = test_weights.nonzero()[1]
        self.observation_count = float(test_weights.sum())
        self.y = data.Y[:, self.rows].ravel()
        self.counts = np.tile(test_weights[test_weights > 0], len(data.Y))
        self.loss_weights = self.counts / self.counts.sum()

    @property
    def chance_gain(self) -> float:
        """The fraction of the loss that selecting among the candidates may save by chance."""
        return CHANCE_GAIN / self.observation_count

    @property
    def has_costly_graphs(self) -> bool:
        """Whether more graphs and more starts would cost more time than their gain justifies."""
        data = self.fitter.data
        threshold = COSTLY_GRAPH_THRESHOLD
        if not isinstance(self.fitter.terms["loss"], SmoothLoss):
            threshold = COSTLY_KINKED_GRAPH_THRESHOLD
        elif np.median(data.task_weights) < data.Z.shape[1]:
            threshold = COSTLY_UNDERDETERMINED_GRAPH_THRESHOLD
        return data.is_wide or len(data.tasks) >= threshold

    @property
    def incumbent_loss(self) -> float:
        """The loss of a greedy blend of `results`."""
        return self.compute_loss(self._incumbent)

    def compute_loss(self, scores: Array, rows: Array | slice = slice(None)) -> float:
        """Return the mean deviance of held-out scores under the user's loss, or the part of some `rows`."""
        y, weights, z = (
            item.reshape(-1, len(self.rows))[:, rows].ravel() for item in (self.y, self.loss_weights, scores)
        )
        return float(weights @ self.fitter.terms["loss"].deviance(y, z))

    def evaluate_starts(self, starts: list[Hyperparameters], references: list[Hyperparameters]) -> None:
        """Evaluate the first candidates on all folds, which sets the loss weights and the screening folds.

        The `references` join them if a few rows or tasks may decide the loss, and so need lower weights.
        """
        losses = self.fitter.terms["loss"].deviance(self.y, self._score_candidates(starts)[0])
        sample_size = (self.counts @ losses) ** 2 / (self.counts @ losses**2 + 1e-300)  # Kish's.
        sample_size /= len(self.fitter.data.Y)
        if sample_size < ROBUST_WEIGHTS_THRESHOLD or self.fitter.factory.task_costs is not None:
            starts = list(dict.fromkeys([*starts, *references]))
        self.evaluate_candidates(*starts)
        required_size = np.clip(
            SCREENING_SIZE_FACTOR * self.estimate_excess_loss(starts[0]), *SCREENING_SIZES
        )
        fractions = np.cumsum(list(map(len, self.test_rows[:-1]))) / len(self.rows)
        self._screening_fold_count = 1 + int(np.sum(sample_size * fractions < required_size))

    def estimate_excess_loss(self, candidate: Hyperparameters) -> float:
        """Return the fraction of a result's loss that is due to the tasks' errors: about their dof per row.

        It is taken to be 1 where no mixed model describes the fit.
        """
        factory = self.fitter.factory
        if not isinstance(factory, MixedModelFactory) or self.fitter.has_terms:
            return 1.0
        dof = np.mean([estimate.evidence for estimate in factory.get_estimates(candidate.config)])
        deviance = np.clip(self.results[candidate].loss, 1e-12, 1) if factory.loss.categorical else 1
        return float(dof / factory.data.weight.sum() / deviance)

    def evaluate_candidates(self, *candidates: Hyperparameters) -> list[CandidateResult]:
        """Return each candidate's result on all folds."""
        if not self.results:
            first_scores = self._score_candidates(list(candidates))
            self._set_loss_weights(first_scores)
            self._incumbent = first_scores[0]
        for candidate in candidates:
            if candidate not in self.results:
                scores = self._score_candidates([candidate])[0]
                self.results[candidate] = CandidateResult(candidate, self.compute_loss(scores), scores)
                self.rejected.pop(candidate, None)
                self._incumbent = self._mix_with_incumbent(scores)[0]
        return [self.results[candidate] for candidate in candidates]

    def evaluate_best(self, *candidates: Hyperparameters) -> CandidateResult:
        """Evaluate `candidates`, and return the result with the least loss."""
        return select_best(self.evaluate_candidates(*candidates))

    def race_candidates(self, *candidates: Hyperparameters) -> CandidateResult | None:
        """Evaluate each candidate until it is rejected, and return the best result of any others."""
        for candidate in candidates:
            if candidate not in self.results and candidate not in self.rejected and self._run_race(candidate):
                self.evaluate_candidates(candidate)
        results = [self.results[candidate] for candidate in candidates if candidate in self.results]
        return select_best(results) if results else None

    def run_compass_search(
        self,
        current: CandidateResult,
        moves: Sequence[Move],
        min_gain: float = MIN_RELATIVE_GAIN,
        race: bool = False,
    ) -> CandidateResult:
        """Repeat each move while it gains more than `min_gain`, until no move does."""
        evaluate = self.race_candidates if race else self.evaluate_best
        failure_count = move_index = 0
        for _ in range(MAX_DESCENT_STEPS):
            if failure_count == len(moves):
                break
            trial = evaluate(moves[move_index % len(moves)](current.candidate))
            if trial and trial.compute_gain(current) > min_gain:
                current = trial
                failure_count = 0
            else:
                failure_count += 1
                move_index += 1
        return current

    def _run_race(self, candidate: Hyperparameters) -> bool:
        """Return whether a candidate passes on ever more rows: racing (Maron and Moore 1994)."""
        data = self.fitter.data
        fold_count = self._screening_fold_count
        row_count = sum(map(len, self.test_rows[:fold_count]))
        is_first_graph = candidate.sharpness and not any(item.sharpness for item in self.results)
        if is_first_graph and not (self.fitter.has_terms or candidate.config.task_features == "graph"):
            mask = select_probe_tasks(data, self._pilot_mask, self.counts[:row_count].sum())
            if mask is not None:
                scores = np.hstack(self._fit_folds(candidate, range(fold_count), mask))
                rows = np.flatnonzero(mask[data.index[self.rows[:row_count]]])
                if not self._screen_scores(candidate, scores, rows, fold_count):
                    return False
        for count in np.unique(np.minimum([fold_count, 2 * fold_count, np.inf], len(self.folds))).astype(int):
            scores = self._score_candidates([candidate], count).reshape(len(data.Y), -1)
            if not self._screen_scores(candidate, scores, np.arange(scores.shape[1]), count):
                return False
        return True

    def _screen_scores(self, candidate: Hyperparameters, scores: Array, rows: Array, fold_count: int) -> bool:
        """Return whether the (outputs, leading rows) `scores` beat the best result or improve the blend.

        Only `rows` count. A candidate that fails is recorded in `rejected`.
        """
        padded = np.pad(scores, ((0, 0), (0, len(self.rows) - scores.shape[1]))).ravel()
        best = select_best(self.results.values())
        ratio = self.compute_loss(padded, rows) / (self.compute_loss(best.scores, rows) or 1)
        is_further_graph = candidate.sharpness and best.candidate.sharpness
        is_costly = len(self.fitter.data.tasks) >= MIN_PILOT_TASKS or (
            is_further_graph and self.has_costly_graphs
        )
        min_gain = MIN_COSTLY_GAIN if is_costly else MIN_MEMBER_GAIN
        if ratio < 1 - min_gain or self._mix_with_incumbent(padded, rows)[1] > min_gain:
            return True
        self.rejected[candidate] = Rejection(ratio * best.loss, fold_count)
        return False

    def _mix_with_incumbent(self, scores: Array, rows: Array | slice = slice(None)) -> tuple[Array, float]:
        """Return the best mixture of `scores` and the incumbent on `rows`, and its relative gain."""
        best = self._incumbent
        initial = minimum = self.compute_loss(best, rows)
        for weight in MIXTURE_WEIGHTS:
            trial = self._incumbent + weight * (scores - self._incumbent)
            loss = self.compute_loss(trial, rows)
            if not loss < minimum:
                break
            best = trial
            minimum = loss
        return best, (initial - minimum) / (abs(initial) or 1)

    def _score_candidates(self, candidates: list[Hyperparameters], fold_count: int | None = None) -> Array:
        """Return (candidates, outputs × rows) scores on the first folds, by default all. They are cached."""
        fold_count = fold_count or len(self.folds)
        for candidate in candidates:
            cached = self._fold_scores.setdefault(candidate, [])
            indices = range(len(cached), fold_count)
            if indices:
                cached += self._fit_folds(candidate, indices, self._pilot_mask)
        return np.array([np.hstack(self._fold_scores[item][:fold_count]).ravel() for item in candidates])

    def _fit_folds(self, candidate: Hyperparameters, indices: range, mask: Array | None) -> list[Array]:
        """Return the (outputs, rows) scores on each fold, with any graph learned among the tasks `mask`."""
        self.fitter.factory.prepare_folds(candidate.config)
        jobs = (delayed(_score_on_fold)(self.folds[k], self.test_rows[k], candidate, mask) for k in indices)
        scores, folds = zip(*Parallel(self.n_jobs if len(indices) > 1 else 1)(jobs))
        for index, fold in zip(indices, folds):
            fold.factory.parent = self.fitter.factory  # A worker returns a copy of it.
            self.folds[index] = fold
        self.on_progress(len(folds))
        return list(scores)

    def _set_loss_weights(self, scores: Array) -> None:
        """Weight the held-out rows, given the scores of the first candidates.

        The loss is the user's, in the user's units, unless there are few tasks and their units differ.
        The few rows on which most candidates have an extreme loss get a capped influence.
        """
        deviances = np.array([self.fitter.terms["loss"].deviance(self.y, z) for z in scores])
        costs = self.fitter.factory.task_costs
        if costs is not None and self.fitter.data.tasks_share_rows:
            weight = self.counts / costs[self.fitter.data.index[self.rows]]
            self.loss_weights = weight / weight.sum()
        elif costs is not None and len(costs) < MIN_TASKS_FOR_TOTAL_LOSS:
            tasks, index = np.unique(self.fitter.data.index[self.rows], return_inverse=True)
            costs = costs[tasks]
            errors = np.min([compute_medians(row, self.counts, index) for row in deviances], axis=0) / costs
            # A task that is predicted far better than the typical one is measured by its error instead.
            ratios = max(np.median(errors), 1e-12) / np.maximum(errors, 1e-12)
            units = np.maximum(costs * (ratios + PREDICTABLE_TASK_THRESHOLD) / ratios**2, np.median(costs))
            weight = self.counts / np.minimum(costs, units)[index]
            self.loss_weights = weight / weight.sum()
        sizes = np.quantile(deviances, 0.5, axis=0, method="lower") * self.loss_weights / self.counts
        level = 1 - min(MAX_OUTLIER_COUNT / self.counts.sum(), 0.5)
        limit = 2 * np.quantile(sizes, level, weights=self.counts, method="inverted_cdf")
        if limit > 0:
            self.loss_weights = self.loss_weights * limit / np.maximum(sizes, limit)


def _score_on_fold(
    fold: CandidateFitter, rows: Array, candidate: Hyperparameters, mask: Array | None
) -> tuple[Array, CandidateFitter]:
    """Return the (outputs, rows) scores, and the fold with its updated caches."""
    # One thread keeps workers from oversubscribing the cores, and results independent of n_jobs.
    with limit_blas_threads():
        coefficients = fold.estimate_coefficients(candidate, mask)
    data = fold.data
    return compute_scores(data.Z[rows], coefficients, data.index[rows]) + data.offset[..., rows], fold
