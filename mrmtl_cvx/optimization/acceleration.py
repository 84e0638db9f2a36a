"""Outer iterations that converge faster than plain alternation. The objective still never increases."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._utils.norms import compute_norm
from .._utils.validation import Array
from ..modeling.graphs.graph import Graph
from .alternation import OBJECTIVE_ROUNDING, OuterIterate, evaluate_iterate, is_lower
from .anderson import AndersonMixer
from .dispatch import BlockSolvers
from .fast import SmoothSolver
from .interface import MIN_TOLERANCE
from .lbfgs import InverseHessian

FORCING = 0.1  # A W-step's tolerance, as a fraction of the last round's change.
STEP_LENGTHS = (1.0, 0.3, 0.05)  # If all three fail, a plain W-step is cheaper than more trials.
ARMIJO_FRACTION = 1e-4  # Of the predicted decrease, which a step must achieve.
GRAPH_ERROR_FRACTION = 0.006  # Of the predicted decrease: the objective error of an inexact L-step.
INITIAL_GRAPH_ERROR = 1e-8  # Likewise of ‖W‖², before any decrease is predicted.
MAX_COARSE_COUPLING = 300  # γ · degree. Above it, a coarse graph's spurious edges stiffen the model.
MAX_WEIGHT_DRIFT = 3e-3  # A smaller relative move of W seldom changes the Hessian enough to rebuild it.
INEXACT_GRAPH_THRESHOLD = 300  # Tasks, from which exact L-steps take most of an Anderson round.
MIXING_ERROR_FRACTION = 1e-4  # An inexact L-step's objective error, over the last squared change in W.


class _Evaluation(NamedTuple):
    W: Array
    graph: Graph
    objective: float
    gradient: Array


def iterate_accelerated(solvers: BlockSolvers, W: Array, tol: float = 0.0) -> Iterator[OuterIterate]:
    """Yield the rounds of the fastest scheme for the W-step's solver. Changes below `tol` may be inexact."""
    if isinstance(solvers.weights, SmoothSolver):
        return _iterate_quasi_newton(solvers, solvers.weights, W, tol)
    return _iterate_anderson(solvers, W)


def _iterate_anderson(solvers: BlockSolvers, W: Array) -> Iterator[OuterIterate]:
    """Learn each graph from an extrapolated W. An extrapolation that increases the objective is discarded."""
    is_graph_expensive = len(W) >= INEXACT_GRAPH_THRESHOLD or solvers.graph.problem.get_conic_terms("L")
    mixer = AndersonMixer()
    mixed = W
    graph = solvers.graph.solve_subproblem(W)
    current = evaluate_iterate(solvers, W, graph, np.inf)
    yield current
    while True:
        W = solvers.weights.solve_subproblem(graph, current.W, FORCING * min(current.relative_change, 1))
        trial = evaluate_iterate(solvers, W, graph, float(np.linalg.norm(W - mixed)))
        if not mixer.is_extrapolating and is_lower(current.objective, trial.objective):
            W = solvers.weights.solve_subproblem(graph, W, MIN_TOLERANCE)  # The step was too inexact.
            trial = evaluate_iterate(solvers, W, graph, float(np.linalg.norm(W - mixed)))
        if mixer.is_extrapolating and is_lower(current.objective, trial.objective):
            mixer = AndersonMixer()
            mixed = current.W
        else:
            current = trial
            yield current
            mixed = mixer.mix_output(W, W - mixed)
        tolerance = 0.0  # A round without extrapolation must decrease the objective.
        if is_graph_expensive and mixer.is_extrapolating:
            tolerance = MIXING_ERROR_FRACTION * min(current.change, float(np.linalg.norm(W))) ** 2
        graph = solvers.graph.solve_subproblem(mixed, None, tolerance)


def _iterate_quasi_newton(
    solvers: BlockSolvers, weights: SmoothSolver, W: Array, tol: float
) -> Iterator[OuterIterate]:
    """L-BFGS (Liu and Nocedal 1989) on the objective with L minimised out, from the W-step's Hessian.

    By Danskin's theorem, the gradient is that of the objective at the best L.
    """
    gamma = solvers.problem.gamma

    def evaluate_weights(W: Array, graph_tolerance: float) -> _Evaluation:
        graph = solvers.graph.solve_subproblem(W, None, graph_tolerance)
        cost, gradient = weights.compute_cost_and_gradient(W)
        coupling = (2 * gamma) * graph.apply(W)
        cost += float(np.vdot(W - W[0], coupling)) / 2 + solvers.graph.compute_cost(graph) - graph.excess
        return _Evaluation(W, graph, cost, gradient + coupling)

    model = InverseHessian(W.size)
    current = evaluate_weights(W, max(INITIAL_GRAPH_ERROR, tol**2) * float(np.vdot(W, W)))
    hessian = weights.hessian
    change = np.inf
    drift = np.inf  # The length of the steps since the Hessian was last checked.
    while True:
        W, graph, objective, gradient = current
        is_weakly_coupled = gamma * graph.degrees.max() <= MAX_COARSE_COUPLING
        hessian.graph = graph.coarse if is_weakly_coupled else graph
        if drift >= MAX_WEIGHT_DRIFT * compute_norm(W):
            weights.update_hessian()
            drift = 0.0
        previous_change = change
        correction = hessian.precondition(gradient)
        change = compute_norm(correction)
        yield OuterIterate(W, graph, objective, change, correction)
        scale = model.estimate_scale(hessian.precondition, W.shape)
        direction = model.apply(gradient, hessian.apply_inverse_model, scale)
        decrease = float(np.vdot(gradient, direction))
        # Where the decrease is below the objective's rounding error, only a smaller change shows progress.
        min_decrease = 0 if change < previous_change else OBJECTIVE_ROUNDING * abs(objective)
        for length in STEP_LENGTHS if decrease > min_decrease else ():
            current = evaluate_weights(W - length * direction, GRAPH_ERROR_FRACTION * length * decrease)
            if not is_lower(objective - ARMIJO_FRACTION * length * decrease, current.objective):
                break
        else:
            length = 0.0
            model = InverseHessian(W.size)
            current = evaluate_weights(weights.solve_subproblem(graph, W, 1e-12), 0.0)
        step = current.W - W
        drift += compute_norm(step) if length == 1 else np.inf
        model.add_step(step, gradient, current.gradient)
