"""The candidates that the CV estimators evaluate.

The default is the mixed model, which is RegMTL in an estimated metric. The alternatives are richer metrics,
learned graphs, and pooled and per-task fits on whitened features. Those that win a race enter stacking.
"""

from copy import replace
from operator import methodcaller

import numpy as np

from .evaluator import CandidateEvaluator, Move, select_best
from .hyperparameters import Hyperparameters, MetricConfig
from .stacking import Blend
from .transforms import MixedModelFactory


def build_moves(*factors: tuple[float, ...]) -> list[Move]:
    """Return moves that multiply the ridge, the pull and the sharpness."""
    return [methodcaller("scale_strengths", *triple) for triple in factors]


RIDGE_MOVES = build_moves((1 / 8, 1 / 8), (8, 8))
WIDE_MOVES = build_moves((4, 4), (1 / 4, 1 / 4), (1, 4), (1, 1 / 4), (2, 1), (1 / 2, 1))
GRAPH_MOVES = build_moves((1, 4, 2), (1, 1 / 4, 1 / 2), (1, 2, 1), (1, 1, 2), (1, 1, 1 / 2), (1 / 4, 1, 1))
# Each graph is a metric, and factors on the ridge, the pull, and a sharpness of n.
FIRST_GRAPH = ("shrunk", 1, 8, 1 / 4)
FURTHER_GRAPHS = [("shrunk", 1 / 4, 4, 1 / 8), ("full", 1 / 4, 8, 1 / 2), ("shrunk", 1 / 4, 32, 1)]
NEIGHBOUR_GRAPH = ("shrunk", 1 / 4, 4, 1 / 8)
# The default blend includes a more regularized fit, in case Σ is overestimated.
REGULARIZED_FACTOR = 4
REGULARIZED_WEIGHT = 0.3
# These fractions of the held-out loss only save time.
MIN_DESCENT_GAIN = 0.02
DESCENT_THRESHOLD = 0.1  # The lead of a graph, or half the lag of per-task fits, that starts a descent.
EXCESS_LOSS_THRESHOLD = 0.05  # The part that is due to the tasks' errors, of which a blend saves little.
GRAPH_GAIN_THRESHOLD = 0.03  # What a graph would save at best.
FURTHER_GRAPH_THRESHOLD = 0.005  # What the first graphs must add to the blend.


def search_candidates(evaluator: CandidateEvaluator) -> Blend:
    """Evaluate the candidates, and return the default blend."""
    fitter = evaluator.fitter
    starts = [Hyperparameters(MetricConfig("diagonal"), fitter.strength, fitter.strength)]
    if fitter.data.tasks_share_rows:
        starts = [starts[0].with_config(scale_tasks=True)]
    elif fitter.factory.has_task_units:
        starts.append(starts[0].with_config(scale_tasks=True))
    if isinstance(fitter.factory, MixedModelFactory):
        default = _search_mixed_models(evaluator, fitter.factory, starts)
    else:
        default = _search_strengths(evaluator, starts)
    graph_gain = _estimate_graph_gain(evaluator, next(iter(default)))
    if len(fitter.data.tasks) > 2 and graph_gain > GRAPH_GAIN_THRESHOLD:
        _search_graphs(evaluator, default)
    return default


def should_search_starts(evaluator: CandidateEvaluator) -> bool:
    """Return whether a learned graph gains enough, and costs little enough, for a multi-start fit."""
    results = evaluator.results.values()
    if not results or evaluator.has_costly_graphs:
        return False
    best_fixed = select_best(result for result in results if not result.candidate.sharpness)
    return select_best(results).compute_gain(best_fixed) > DESCENT_THRESHOLD


def build_wide_pooled_candidate(ridge: float) -> Hyperparameters:
    """Return a candidate that pools the tasks by its pull, since a wide table has no pooled centre."""
    return Hyperparameters(MetricConfig("pooled"), ridge, 1e6 * ridge)


def _search_mixed_models(
    evaluator: CandidateEvaluator, factory: MixedModelFactory, starts: list[Hyperparameters]
) -> Blend:
    def choose_candidate(
        current: Hyperparameters, alternative: Hyperparameters, min_gain: float
    ) -> Hyperparameters:
        result = evaluator.race_candidates(alternative)
        is_better = result and result.compute_gain(evaluator.results[current]) > min_gain
        return alternative if is_better else current

    whiten = factory.needs_whitening
    pooled = Hyperparameters(MetricConfig("pooled", starts[0].config.scale_tasks, whiten), 1, 1)
    evaluator.evaluate_starts(starts, [starts[0].with_config(whiten=whiten), pooled])
    default = evaluator.evaluate_best(*starts).candidate
    whitened = default.with_config(whiten=whiten)
    whitening_helps = choose_candidate(default, whitened, 0) != default
    default = choose_candidate(default, whitened, evaluator.chance_gain)
    if factory.features:
        default = choose_candidate(default, default.with_config(task_features="mean"), evaluator.chance_gain)
    per_task = Hyperparameters(MetricConfig("standard", default.config.scale_tasks), 4, 0)
    unregularized = replace(per_task, ridge=1 / 8).with_config(whiten=whiten)
    is_accurate = evaluator.estimate_excess_loss(default) < EXCESS_LOSS_THRESHOLD
    # These two would win if the tasks' deviations were correlated or misjudged.
    if is_accurate and not evaluator.race_candidates(default.with_config(metric="shrunk"), unregularized):
        return {default: 1.0}
    if np.ptp(factory.get_estimates(default.config)[0].noise):
        default = choose_candidate(default, default.with_config(own_noise=0.0), 0)
    shrunk = default.with_config(metric="shrunk")
    regularized = shrunk.scale_strengths(REGULARIZED_FACTOR, REGULARIZED_FACTOR)
    evaluator.evaluate_candidates(regularized)
    if choose_candidate(default, shrunk, 0) == shrunk:
        evaluator.race_candidates(default.with_config(metric="full"))
    if whitening_helps:
        evaluator.race_candidates(default.with_config(metric="full", whiten=True))

    best_shared = select_best(evaluator.results.values())
    best_per_task = evaluator.race_candidates(per_task, unregularized)
    if best_per_task and best_per_task.compute_gain(best_shared) > -2 * DESCENT_THRESHOLD:
        evaluator.run_compass_search(best_per_task, RIDGE_MOVES, MIN_DESCENT_GAIN, race=True)
    evaluator.race_candidates(pooled)
    if factory.data.Z.shape[1] == 1:  # A single variance is as likely to be underestimated.
        return {default: 1.0}
    return {default: 1 - REGULARIZED_WEIGHT, regularized: REGULARIZED_WEIGHT}


def _search_strengths(evaluator: CandidateEvaluator, starts: list[Hyperparameters]) -> Blend:
    """Search the ridge and the pull of a wide table, for which no mixed model estimates them."""
    evaluator.evaluate_starts(starts, [])
    start = evaluator.evaluate_best(*starts).candidate
    best = evaluator.evaluate_best(start, start.with_config(metric="standard"))
    default = evaluator.run_compass_search(best, WIDE_MOVES).candidate
    per_task = replace(default, pull=0).with_config(metric="standard")
    evaluator.race_candidates(
        build_wide_pooled_candidate(default.ridge), per_task, per_task.scale_strengths(4)
    )
    return {default: 1.0}


def _estimate_graph_gain(evaluator: CandidateEvaluator, default: Hyperparameters) -> float:
    """Return the fraction of the loss that the best case for a graph, distinct clusters, would save.

    Below one degree of freedom per task, clusters overlap. The Bayes rule for two of them then saves about
    the cube of that number, as a fraction of the excess loss.
    """
    data = evaluator.fitter.data
    excess = evaluator.estimate_excess_loss(default)
    return excess * min(excess * data.weight.sum() / len(data.tasks), 1) ** 3


def _search_graphs(evaluator: CandidateEvaluator, default: Blend) -> None:
    fitter = evaluator.fitter

    def build_graph(base: Hyperparameters, metric: str, *factors: float) -> Hyperparameters:
        if not fitter.data.is_wide:
            base = base.with_config(metric=metric)
        return replace(base, sharpness=float(len(fitter.data.tasks))).scale_strengths(*factors)

    best_fixed = select_best(evaluator.results.values())
    fixed_loss = evaluator.incumbent_loss
    bases = [next(iter(default))]
    if fitter.data.is_wide:  # The best fixed pull may nearly pool the tasks, which no graph could separate.
        bases.append(replace(bases[0], pull=fitter.strength).with_config(metric="standard"))
    probes = {build_graph(base, *FIRST_GRAPH): base for base in bases}
    best = evaluator.race_candidates(*probes)
    base = probes[best.candidate] if best else bases[0]
    if fitter.factory.features and fitter.terms["prior"] is None:
        neighbour_graph = build_graph(base, *NEIGHBOUR_GRAPH).with_config(task_features="graph")
        evaluator.race_candidates(neighbour_graph)
    if fixed_loss - evaluator.incumbent_loss > FURTHER_GRAPH_THRESHOLD * abs(fixed_loss):
        evaluator.race_candidates(*(build_graph(base, *graph) for graph in FURTHER_GRAPHS))
    best = select_best(evaluator.results.values())
    if best.compute_gain(best_fixed) > DESCENT_THRESHOLD:
        evaluator.run_compass_search(best, GRAPH_MOVES, MIN_DESCENT_GAIN, race=True)
