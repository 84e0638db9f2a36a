"""The outer loop (the paper's section 3.1), written once for both backends."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._utils.deadline import check_deadline
from .._utils.norms import compute_norm
from .._utils.validation import Array
from ..errors import SolverError
from ..modeling.graphs.graph import Graph
from .certificates import Certificate
from .certificates.sensitivity import is_ill_conditioned
from .dispatch import BlockSolvers
from .interface import MIN_TOLERANCE

OBJECTIVE_ROUNDING = 1e-14  # The relative change in the objective that rounding can explain.
INITIAL_THRESHOLD = 0.7  # In tolerances, since a round's change only approximates the certified distance.
STALL_THRESHOLD = 5  # Rounds without progress before a certificate is tried.
MAX_STALLED_ROUNDS = 50
THRESHOLD_MARGIN = 1.5  # Aim slightly below the tolerance.
MAX_TIGHTENING = 100  # A larger estimate of the miss is unreliable.
FALLBACK_THRESHOLD = 3  # Rejections. Few fits have any, and a third shows that more rounds do not help.
MAX_REJECTIONS = 6  # Each may tighten the threshold a hundredfold, so more would pass the rounding error.
INCONCLUSIVE_WEIGHT = 2  # Rejections that an inconclusive certificate counts as.

type History = list[tuple[float, float]]  # Each round's objective and relative change.


class OuterIterate(NamedTuple):
    W: Array
    graph: Graph
    objective: float
    change: float  # Approximately how far another W-step would move W.
    correction: Array | float = 0.0  # That move, negated, if it is known.

    @property
    def relative_change(self) -> float:
        return self.change / (compute_norm(self.W) or 1.0)


class Run(NamedTuple):
    """The last iterate from one start, with its certificate."""

    final: OuterIterate
    certificate: Certificate
    history: History


def evaluate_iterate(solvers: BlockSolvers, W: Array, graph: Graph, change: float) -> OuterIterate:
    """Return the pair with its objective."""
    gamma = solvers.problem.gamma
    coupling = gamma * float(np.vdot(W - W[0], graph.apply(W))) if gamma else 0.0
    objective = solvers.weights.compute_cost(W) + coupling + solvers.graph.compute_cost(graph)
    return OuterIterate(W, graph, objective, change)


def iterate_alternating(solvers: BlockSolvers, W: Array) -> Iterator[OuterIterate]:
    """Yield the rounds of the paper's scheme: an L-step, then a W-step."""
    change = np.inf
    while True:
        current = evaluate_iterate(solvers, W, solvers.graph.solve_subproblem(W), change)
        yield current
        tolerance = 1e-10 if current.relative_change > 1e-7 else MIN_TOLERANCE
        W = solvers.weights.solve_subproblem(current.graph, W, tolerance)
        change = float(np.linalg.norm(W - current.W))


def certify_iterate(solvers: BlockSolvers, current: OuterIterate, history: History) -> Run:
    """Return the run that ends at `current`, after an exact L-step."""
    final = evaluate_iterate(solvers, current.W, solvers.graph.solve_subproblem(current.W), current.change)
    certificate = solvers.certify_pair(final.W, final.graph)
    solvers.check_numpy_methods(final.W, final.graph, certificate.weights.ok)
    return Run(final, certificate, [*history[:-1], (final.objective, current.relative_change)])


def run_until_certified(solvers: BlockSolvers, iterates: Iterator[OuterIterate], max_iter: int) -> Run | None:
    """Take rounds until one is certified or a limit is reached. Return None if `iterates` ends first.

    A certificate costs more than a round, so it is tried only when W changes by less than a threshold, or has
    stalled. If it fails, the threshold is tightened by the factor by which it failed.
    """
    options = solvers.options
    history: History = []
    threshold = INITIAL_THRESHOLD * options.tol
    rejections = 0
    for current, stalled_rounds in _count_stalled_rounds(iterates):
        change = current.relative_change
        history.append((current.objective, change))
        options.on_round(change)
        check_deadline()
        if options.verbose:
            print(f"round {len(history)}: objective {current.objective:.12g}, change in W {change:.1e}")
        is_last = (
            len(history) == max_iter or stalled_rounds == MAX_STALLED_ROUNDS or rejections >= MAX_REJECTIONS
        )
        if not (change <= threshold or stalled_rounds == STALL_THRESHOLD or is_last):
            continue
        run = certify_iterate(solvers, current, history)
        certificate = run.certificate
        if certificate.ok or is_last:
            return run
        if certificate.conclusive:
            threshold = min(threshold, change) / min(THRESHOLD_MARGIN * certificate.excess, MAX_TIGHTENING)
        rejections += 1 if certificate.conclusive else INCONCLUSIVE_WEIGHT
        if rejections >= FALLBACK_THRESHOLD or is_ill_conditioned(solvers.prepared.defined, current.W):
            failed_solver = solvers.graph if certificate.weights.ok else solvers.weights
            if failed_solver.use_fallback():
                threshold = INITIAL_THRESHOLD * options.tol
                rejections = 0
    return None


def is_lower(objective: float, other: float) -> bool:
    """Return whether `objective` is below `other` by more than rounding."""
    return not other <= objective + OBJECTIVE_ROUNDING * abs(objective)


def _count_stalled_rounds(iterates: Iterator[OuterIterate]) -> Iterator[tuple[OuterIterate, int]]:
    """Pair each iterate with the number of consecutive rounds that lowered neither objective nor change."""
    stalled_rounds = 0
    min_change = np.inf
    min_objective = np.inf
    for current in iterates:
        if not math.isfinite(current.objective):
            raise SolverError("the objective overflowed; rescale the data or the settings")
        change = current.relative_change
        if change < min_change / 2 or is_lower(current.objective, min_objective):
            stalled_rounds = 0
            min_change = min(change, min_change)
        else:
            stalled_rounds += 1
        min_objective = min(min_objective, current.objective)
        yield current, stalled_rounds
