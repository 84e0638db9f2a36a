"""Where the runs of a fit start: the graph of the first W-step, and that step's warm start."""

from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._utils.deadline import check_deadline
from .._utils.validation import MAX_MAGNITUDE, Array, MatrixLike, to_dense
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from ..modeling.terms.losses import MAX_SCORE, KinkedLoss, SmoothLoss
from .acceleration import iterate_accelerated
from .alternation import OuterIterate
from .dispatch import BlockSolvers, run_with_solvers
from .interface import Options
from .smoothing import SmoothedLoss, smooth_kinks
from .solution import Solution

type StartLike = Solution | Graph | MatrixLike | None

GAMMA_FRACTIONS = (0.003, 0.01, 0.03, 0.1, 0.3)  # With fewer stages, tasks join the wrong groups too early.
MAX_STAGE_ROUNDS = 8  # With three, some fits ended several per cent higher.
MAX_SMOOTHED_ROUNDS = 16  # A round on a smoothed loss does less than an exact W-step.
STAGE_TOLERANCE = 3e-3  # A change in W that alters neither the edges nor the ranking of candidates.


class Start(NamedTuple):
    W: Array | None
    graph: Graph


def create_start(solvers: BlockSolvers, start: StartLike, tol: float = 0.0) -> Start:
    """Return the user's start, or else the prior. The graph for a given W is solved to `tol`."""
    problem = solvers.problem
    W, graph = _parse_start(problem, start)
    if W is not None:
        W = _limit_scores(problem, W)
    if problem.gamma0 == np.inf:
        graph = solvers.graph.solve_subproblem(np.zeros((problem.n_tasks, problem.n_features)))
    if graph is None and W is not None:
        graph = solvers.graph.solve_subproblem(W, None, tol**2 * float(np.vdot(W, W)))
    return Start(W, graph or problem.prior_graph)


def _limit_scores(problem: Problem, W: Array) -> Array:
    """Move W the least that takes each overflowing score to its target's, since Newton's method cannot.

    Such a score comes from an outlying row, which amplifies a small error in the start.
    """
    loss = problem.loss
    if loss.categorical or problem.intercept or not isinstance(loss, SmoothLoss) or not loss.has_link:
        return W
    data = problem.data
    scores = problem.scores(W)
    is_overflowing = (np.abs(scores) > 2 * MAX_SCORE) & (data.weight > 0)
    W = W.copy()
    for task in np.unique(data.index[is_overflowing]):
        rows = np.flatnonzero(is_overflowing & (data.index == task))
        changes = loss.apply_link(data.y[rows]) - scores[rows]
        W[task] += np.linalg.lstsq(to_dense(data.take_rows(rows)), changes)[0]
    return W


class Continuation:
    """Follows approximate fits at (sγ, γ0/s^exponent) as s rises to 1, so that tasks are coupled gradually.

    A small exponent keeps the graph sparse on the way, and a large one dense. On the fast backend, the kinks
    of a loss are smoothed on the scale of the residuals of `fitted_weights`.
    """

    def __init__(self, solvers: BlockSolvers, fitted_weights: Array) -> None:
        self.solvers = solvers
        self.fitted_weights = fitted_weights

    def create_start(self, exponent: float) -> Start:
        """Return the end of the path for `exponent`."""
        problem = self.solvers.problem
        stage, W = self._first_step
        max_rounds = MAX_SMOOTHED_ROUNDS if isinstance(stage.problem.loss, SmoothedLoss) else MAX_STAGE_ROUNDS
        for fraction in GAMMA_FRACTIONS:
            stage = stage.with_settings(fraction * problem.gamma, problem.gamma0 / fraction**exponent)
            last = _run_uncertified(stage, W, STAGE_TOLERANCE, max_rounds)
            W = last.W - last.correction if last.relative_change <= STAGE_TOLERANCE else last.W
        if not np.abs(W).max() < MAX_MAGNITUDE:
            raise SolverError("the continuation diverged")
        return create_start(self.solvers, W, STAGE_TOLERANCE)

    @cached_property
    def _first_step(self) -> tuple[BlockSolvers, Array]:
        """The solvers and the result of the first W-step, which all paths share."""
        solvers = self.solvers
        problem = solvers.prepared.accelerated
        if not solvers.options.is_reference_only and isinstance(problem.loss, KinkedLoss):
            solvers = BlockSolvers(smooth_kinks(problem, problem.loss, self.fitted_weights), solvers.options)
        stage = solvers.with_settings(GAMMA_FRACTIONS[0] * problem.gamma, problem.gamma0)
        return stage, stage.weights.solve_subproblem(
            problem.prior_graph, self.fitted_weights, STAGE_TOLERANCE
        )


def create_random_start(solvers: BlockSolvers, rng: np.random.Generator, single_task: Array) -> Start:
    """Return the graph of the `single_task` weights, shrunk and partly shuffled."""
    shuffle = rng.random() * (rng.permutation(single_task) - single_task)
    return Start(None, solvers.graph.solve_subproblem(rng.uniform(0.2, 1) * (single_task + shuffle)))


def solve_approximately(
    problem: Problem, start: Array | None = None, tol: float = STAGE_TOLERANCE, max_iter: int = 30
) -> Array:
    """Return W from a short run with no certificate, which is enough to rank the candidates of a search."""

    def run_briefly(solvers: BlockSolvers) -> Array:
        W, graph = create_start(solvers, start, tol)
        W = solvers.weights.solve_subproblem(graph, W, tol)
        return _run_uncertified(solvers, W, tol, max_iter).W if problem.is_coupled else W

    return run_with_solvers(problem, Options(tol=1e-4), run_briefly)


def _run_uncertified(solvers: BlockSolvers, W: Array, tol: float, max_iter: int) -> OuterIterate:
    for current in islice(iterate_accelerated(solvers, W, tol), max_iter):
        change = current.relative_change
        solvers.options.on_round(change)
        check_deadline()
        if change <= tol:
            break
    return current


def _parse_start(problem: Problem, start: StartLike) -> tuple[Array | None, Graph | None]:
    shape = problem.n_tasks, problem.n_features
    if start is None:
        return None, None
    if isinstance(start, Solution):
        if start.formulation.tasks.tolist() != problem.tasks.tolist():
            raise ValueError("start must be a fit of the same tasks")
        return (start.weights if start.weights.shape == shape else None), start.graph
    if isinstance(start, Graph):
        return None, problem.as_graph(start, "start")
    if np.shape(start) == (problem.n_tasks, problem.n_tasks):
        try:
            return None, problem.as_graph(start, "start")
        except ValueError:
            if np.shape(start) != shape:
                raise
    return problem.as_weights(start, "start"), None
