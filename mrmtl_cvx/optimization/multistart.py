"""Runs from several starts, since the objective is not convex in W and L together."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from .._utils.deadline import DeadlineError, limit_time
from .._utils.norms import compute_norm
from .._utils.validation import Array
from ..errors import SolverError
from ..modeling.graphs.graph import UniformGraph
from .acceleration import iterate_accelerated
from .alternation import History, OuterIterate, Run, certify_iterate, iterate_alternating, run_until_certified
from .certificates import BlockCertificate, Certificate
from .dispatch import BlockSolvers
from .solution import StationaryPoint
from .starts import Continuation, Start, create_random_start, create_start

# Exponents of continuation. The first is usually best, and the second where a few tasks are outliers. If
# they end at different points, the best one may lie between them.
DENSE_EXPONENT = 0.85
SPARSE_EXPONENT = 0.4
MIDDLE_EXPONENT = 0.65
INITIAL_TOLERANCE = 1e-3  # The graph is about to change, so the first W-step need not be exact.
SAME_POINT_THRESHOLD = 1e-3  # Of the variation between tasks. Distinct points differ by about one task's.
BASIN_THRESHOLD = 0.15  # Of one task's part of that variation. At twice this, 1 fit in 100 ended higher.
MIN_BASIN_RADIUS = 1e-2  # Of the whole variation. Nearer points differ by about 1e-4 in the objective.
MIN_START_RADIUS = 2e-2  # Likewise for two starts, whose distance shrinks as their runs converge.
MAX_REMAINING_GAIN = 30  # Of the decrease in the last two rounds: the most that a run is expected to add.
MAX_LIMIT_DISTANCE = 10  # Tolerances between a certified W and the limit of slowly converging rounds.
MIN_UNFINISHED_GAIN = 1e-2  # The fraction by which an unfinished run must be lower than a certified one.


class _Basin(NamedTuple):
    """A stationary point, and the distance within which a run is at it, or else descending to it."""

    W: Array
    objective: float
    inner_radius: float
    outer_radius: float

    def contains_iterate(self, current: OuterIterate) -> bool:
        radius = self.outer_radius if current.objective >= self.objective else self.inner_radius
        return compute_norm(current.W - self.W) <= radius


class Multistart:
    """The runs of a fit so far, and the certified ones by the name of their start."""

    def __init__(self, solvers: BlockSolvers, accelerate: bool, max_iter: int) -> None:
        self.solvers = solvers
        self.accelerate = accelerate
        self.max_iter = max_iter
        self.best_run: Run | None = None
        self.points: dict[str, tuple[float, Array]] = {}
        self.history: History = []  # Of the current run.
        self.latest: OuterIterate | None = None
        self.basins: list[_Basin] = []
        self.first_weights: list[Array] = []  # Of each run. Another run from there would repeat it.
        self.is_exhaustive = False  # Whether to finish runs that cannot become the best.
        self.has_joined = False  # Whether the current run has joined an earlier one.

    def run_start(self, name: str, start: Start, exact: bool = False) -> None:
        """Take rounds until they are certified, or reach a point that is known already."""
        solvers = self.solvers
        if solvers.options.verbose:
            print(f"start: {name}")
        is_accelerated = self.accelerate and solvers.problem.is_coupled
        tolerance = INITIAL_TOLERANCE if is_accelerated and not exact else solvers.options.tol / 1000
        W = solvers.weights.solve_subproblem(start.graph, start.W, tolerance)
        self.has_joined = any(
            compute_norm(W - other) <= _compute_basin_radius(other, MIN_START_RADIUS)
            for other in self.first_weights
        )
        if self.has_joined:
            return
        self.first_weights.append(W)
        self.history = []
        self.latest = OuterIterate(W, start.graph, np.nan, np.inf)
        iterates = iterate_accelerated(solvers, W) if is_accelerated else iterate_alternating(solvers, W)
        if not solvers.problem.is_coupled:
            iterates = (current._replace(change=0.0) for current in iterates)
        run = run_until_certified(solvers, self._record_iterates(iterates), self.max_iter)
        self.latest = None
        if run is None:
            return
        if run.certificate.ok:
            self.points[name] = float(run.final.objective), run.final.W
            self.basins.append(_create_basin(run.final, solvers.options.tol))
        self.best_run = min(
            self.best_run or run, run, key=lambda item: (not item.certificate.ok, item.final.objective)
        )

    def finish_interrupted_run(self, time_limit: float) -> None:
        """Keep the run that the deadline ended if it is clearly the lowest, and verify it in `time_limit`."""
        solvers = self.solvers
        latest = self.latest
        if self.best_run:
            objective = self.best_run.final.objective
            if not (latest and latest.objective < objective - MIN_UNFINISHED_GAIN * abs(objective)):
                return
        if latest is None or np.isnan(latest.objective):
            problem = solvers.prepared.defined
            W = latest.W if latest else np.zeros((problem.n_tasks, problem.n_features))
            graph = latest.graph if latest else problem.prior_graph
            latest = OuterIterate(W, graph, problem.objective(W, graph), np.inf)
        graph = copy(latest.graph)
        graph.multipliers = None  # They may belong to another W.
        unknown = BlockCertificate.unknown("no verification", solvers.options.tol)
        history = self.history or [(latest.objective, np.inf)]
        run = Run(latest._replace(graph=graph), Certificate(unknown, unknown), history)
        with suppress(DeadlineError, SolverError), limit_time(time_limit):
            run = certify_iterate(solvers, latest, history)
        self.best_run = run._replace(certificate=replace(run.certificate, is_timed_out=True))

    def run_schedule(self, include_prior: bool, extra_count: int, seed: int | None) -> None:
        """Try the fixed starts and then `extra_count` more, until a point passes the global test."""
        solvers = self.solvers
        if not solvers.problem.is_coupled:
            return
        if include_prior:
            self._try_start("prior", partial(create_start, solvers, None))
        assert self.best_run
        continue_with = Continuation(solvers, self.best_run.final.W).create_start
        self._try_start("dense continuation", partial(continue_with, DENSE_EXPONENT))
        if self._try_start("sparse continuation", partial(continue_with, SPARSE_EXPONENT)) or extra_count:
            self._try_start("middle continuation", partial(continue_with, MIDDLE_EXPONENT))
        if not extra_count:
            return
        self.is_exhaustive = True
        empty = UniformGraph(solvers.problem.n_tasks, 0.0)
        rng = np.random.default_rng(seed)
        solve_single_task = cache(lambda: solvers.weights.solve_subproblem(empty))
        self._try_start("no graph", lambda: Start(solve_single_task(), empty))
        for number in range(1, extra_count):
            self._try_start(
                f"random {number}", lambda: create_random_start(solvers, rng, solve_single_task())
            )

    def list_stationary_points(self, W: Array) -> tuple[StationaryPoint, ...]:
        """Return the certified points with their distances from W, in order of objective."""
        points = (
            StationaryPoint(name, objective, compute_relative_distance(other, W))
            for name, (objective, other) in self.points.items()
        )
        return tuple(sorted(points, key=lambda point: point.objective))

    def _try_start(self, name: str, create: Callable[[], Start]) -> bool:
        """Run from one more start if a better point may exist, and return whether it found a new basin."""
        if self.best_run and self.best_run.certificate.passes_global_test:
            return False
        with suppress(SolverError):  # A start that fails must not discard the runs so far.
            self.run_start(name, create())
        self.latest = None
        return not self.has_joined

    def _record_iterates(self, iterates: Iterator[OuterIterate]) -> Iterator[OuterIterate]:
        """Yield each iterate, as `latest`, until the run joins a known basin or cannot become the best."""
        for current in iterates:
            self.has_joined = any(basin.contains_iterate(current) for basin in self.basins)
            if self.has_joined or self._is_dominated(current.objective):
                return
            self.latest = current
            self.history.append((current.objective, current.relative_change))
            yield current

    def _is_dominated(self, objective: float) -> bool:
        """Return whether the current run descends too slowly to get below a certified point."""
        if self.is_exhaustive or not self.basins or len(self.history) < 2:
            return False
        excess = objective - min(basin.objective for basin in self.basins)
        return excess > MAX_REMAINING_GAIN * abs(self.history[-2][0] - objective)


def _create_basin(final: OuterIterate, tol: float) -> _Basin:
    inner_radius = _compute_point_radius(final.W, tol)
    return _Basin(
        final.W,
        final.objective,
        inner_radius,
        max(inner_radius, _compute_basin_radius(final.W, MIN_BASIN_RADIUS)),
    )


def _compute_basin_radius(W: Array, min_fraction: float) -> float:
    return max(BASIN_THRESHOLD / len(W) ** 0.5, min_fraction) * compute_norm(W - W.mean(axis=0))


def _compute_point_radius(W: Array, tol: float) -> float:
    return SAME_POINT_THRESHOLD * compute_norm(W - W.mean(axis=0)) + MAX_LIMIT_DISTANCE * tol * compute_norm(
        W
    )


def is_same_point(W: Array, other: Array, tol: float) -> bool:
    """Return whether two runs, each accurate to `tol`, have found one stationary point."""
    return compute_norm(W - other) <= _compute_point_radius(other, tol)


def compute_relative_distance(W: Array, other: Array) -> float:
    return float(norm(W - other) / (norm(other) or 1.0))
