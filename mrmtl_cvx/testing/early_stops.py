"""Detect an early stop: the answer is an iterate of a common method on the correct problem."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import cast

import numpy as np

from .._utils.validation import Array, to_dense
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph, UniformGraph
from ..modeling.terms.losses import SmoothLoss
from ..optimization.dispatch import BlockSolvers
from ..optimization.interface import Options
from .factors import is_identifiable
from .projections import iterate_projection_runs
from .steps import MAX_TOL, MIN_TOL, Candidates, LStep, Step, WStep

MAX_ITERATIONS = 300  # Later stops are rare, and the most expensive to search for.
MAX_DESIGN_ENTRIES = 100_000  # Hundreds of runs are batched on a dense design matrix.
MAX_PAIR_VISITS = 4_000_000  # Over all rounds of an alternation, which limits it to seconds.
STEP_SIZE_GRID = np.geomspace(2e-3, 2, 60)  # Times 1/Lipschitz constant. Descent diverges beyond 2.
MAX_GRID_ERROR = 0.6  # Fraction of the answer's error within which the grid reaches a true early stop.
NEWTON_ITERATIONS = 6  # On the step size. Each keeps the best third of the runs.
DIFFERENCE_STEP = 1e-6  # The relative change in a step size for a finite difference.
MAX_NEWTON_STEP = 0.2  # The trust region of the relative change in a step size.


def iterate_early_stops(step: Step, answer: Array) -> Candidates:
    """Yield the iterate of each common method that is nearest to the answer."""
    problem = step.problem
    if problem.constraints or problem.get_conic_terms(step.block):
        return
    if isinstance(step, LStep):
        for sweeps in iterate_projection_runs(step.target, corrected=True):
            count, nearest = min(enumerate(sweeps, 1), key=lambda item: np.linalg.norm(item[1] - answer))
            yield "early_stop", _describe_stop("Dykstra's projection", count, "sweep"), nearest
    elif (
        isinstance(step, WStep)
        and step.is_mrmtl
        and isinstance(problem.loss, SmoothLoss)
        and problem.loss.is_elementwise
        and problem.n_rows * answer.size <= MAX_DESIGN_ENTRIES
        and all(1 not in penalty.coupled_axes for penalty in problem.penalties)
        and is_identifiable(2, step, answer)  # The step size and the iteration count are both fitted.
    ):
        for method, momentum in {"gradient descent": False, "accelerated gradient descent": True}.items():
            with np.errstate(all="ignore"):
                descent = _ProximalGradient(step, problem.loss, momentum)
                stop = descent.find_nearest_iterate(
                    answer.reshape(-1, 1), np.linalg.norm(answer - step.optimum)
                )
            if stop:
                count, nearest = stop
                yield (
                    "early_stop",
                    _describe_stop(f"{method} from W = 0", count, "step"),
                    nearest.reshape(answer.shape),
                )


def iterate_alternation_stops(problem: Problem, W: Array, L: Array) -> Candidates:
    """Yield the W of each round of the paper's alternation that has this L, from the prior or no graph."""
    if not problem.gamma:
        return
    solvers = BlockSolvers(problem, Options())
    threshold = MAX_TOL * (np.linalg.norm(L) or 1)
    max_rounds = np.clip(MAX_PAIR_VISITS // L.size, 2, MAX_ITERATIONS)
    graph: Graph
    for graph in (problem.prior_graph, UniformGraph(len(L), 0.0)):
        V = np.zeros_like(W)
        with suppress(SolverError):
            for count in range(1, max_rounds + 1):
                previous_V = V
                V = solvers.weights.solve_subproblem(graph, V)
                if np.linalg.norm(V - previous_V) <= MIN_TOL * np.linalg.norm(V):
                    break
                previous_graph = graph
                graph = solvers.graph.solve_subproblem(V, None, 0.0)
                if count == 1 and not previous_graph.degrees.any():  # A dropped graph term gives the same W.
                    continue
                if any(np.linalg.norm(item.laplacian() - L) <= threshold for item in (previous_graph, graph)):
                    yield "early_stop", _describe_stop("the alternation of both steps", count, "round"), V


def _describe_stop(method: str, count: int, unit: str) -> str:
    suffix = "s" if count > 1 else ""
    return f"the solver stopped early: the answer is where {method} is after {count} {unit}{suffix}"


class _ProximalGradient:
    """Proximal gradient descent with a fixed step size, or FISTA (Beck and Teboulle 2009).

    Runs are batched. Each is a column that holds the flattened W, followed by any intercepts.
    """

    def __init__(self, step: WStep, loss: SmoothLoss, momentum: bool) -> None:
        self.problem = problem = step.problem
        self.loss = loss
        self.momentum = momentum
        self.row_weights = problem.C * problem.sample_weight[:, None]
        identity = np.eye(problem.n_tasks)
        self.A = to_dense(problem.data.build_design_matrix())
        self.K = 2 * np.kron(identity + problem.gamma * step.graph.laplacian(), np.eye(problem.n_features))
        if problem.intercept:
            self.A = np.hstack([self.A, identity[problem.data.index]])
            self.K = np.pad(self.K, (0, problem.n_tasks))

    def iterate_weights(self, step_sizes: Array) -> Iterator[Array]:
        """Yield the weights after each iteration, (weights, runs), with one run per step size."""
        problem = self.problem
        weight_count = problem.n_tasks * problem.n_features
        rows = np.arange(problem.n_rows).repeat(len(step_sizes))
        loss = cast(SmoothLoss, self.loss.select_rows(rows))
        y = problem.y[rows]
        sigma = np.tile(1 / step_sizes, (1, problem.n_features))
        V = extrapolated = np.zeros((len(self.K), len(step_sizes)))
        t = 1.0
        while True:
            z = self.A @ extrapolated + problem.offset[:, None]
            slopes = self.row_weights * loss.slope(y, z.ravel()).reshape(z.shape)
            previous = V
            V = extrapolated - step_sizes * (self.A.T @ slopes + self.K @ extrapolated)
            W = V[:weight_count].reshape(problem.n_tasks, -1)  # A view, with each run as further features.
            for penalty in problem.penalties:
                W[:] = penalty.envelope(W, np.zeros_like(W), sigma).point
            next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
            extrapolated = V + (t - 1) / next_t * (V - previous) if self.momentum else V
            t = next_t
            yield V[:weight_count]

    def find_nearest_iterate(self, target: Array, error: float) -> tuple[int, Array] | None:
        """Return the iteration count and the iterate nearest to `target`, over all step sizes.

        Return None unless a step size of the grid comes within `MAX_GRID_ERROR` times `error`.
        """
        curvatures = self.row_weights.T * self.loss.curvature(self.problem.y, self.problem.offset)
        grid = STEP_SIZE_GRID / np.linalg.norm(self.A.T * curvatures @ self.A + self.K, 2)
        grid_iterates = islice(self.iterate_weights(grid), MAX_ITERATIONS)
        distances = np.nan_to_num([np.linalg.norm(V - target, axis=0) for V in grid_iterates], nan=np.inf)
        indices = np.flatnonzero(distances.min(axis=1) <= MAX_GRID_ERROR * error)
        if not len(indices):
            return None
        step_sizes = grid[distances[indices].argmin(axis=1)]
        for _ in range(NEWTON_ITERATIONS):
            final = np.zeros((len(target), 2 * len(indices)))
            iterates = self.iterate_weights(np.r_[step_sizes, step_sizes * (1 + DIFFERENCE_STEP)])
            for index, V in zip(range(indices.max() + 1), iterates):
                np.copyto(final, V, where=np.tile(indices == index, 2))
            current, perturbed = np.split(np.nan_to_num(final), 2, axis=1)
            derivative = (perturbed - current) / DIFFERENCE_STEP
            residual = target - current
            change = (derivative * residual).sum(axis=0) / (derivative**2).sum(axis=0)
            change = np.nan_to_num(change).clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
            best = np.argsort(np.linalg.norm(residual - change * derivative, axis=0))[: len(indices) // 3 + 2]
            indices = indices[best]
            step_sizes = (step_sizes * (1 + change))[best]
        return int(indices[0]) + 1, current[:, best[0]]
