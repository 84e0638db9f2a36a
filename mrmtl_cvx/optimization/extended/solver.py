"""The method of multipliers with dense semismooth Newton steps (Li, Sun and Toh 2018), in `Decimal`.

With digits to spare it needs no scaling: one penalty σ serves every term, and grows until the terms are met.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from ..._utils.deadline import check_deadline
from ..._utils.validation import Array
from ...errors import SolverError
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.decimals import DIGITS, to_decimals, use_extended_precision
from ...modeling.terms.losses import SmoothLoss
from ...modeling.terms.term import Envelope, snap_weights
from ..certificates.sensitivity import is_ill_conditioned
from ..definitions import is_definition
from ..interface import Options, PrimalDualPoint, SubproblemSolver
from .linalg import search_line, solve_definite
from .step import DecimalStep, find_distinct_rows

# Within these sizes of W, and of X without repeated rows, a solve usually takes seconds.
MAX_WEIGHTS = 120
MAX_ROWS = 1000
MAX_ENTRIES = 10_000
MAX_REPEAT_FACTOR = 10  # With this many times more entries, repeated rows are not searched for.
MAX_STEPS = 200
MAX_WARM_STEPS = 20  # From the last σ, which suits only a nearby start.
TOLERANCE = Decimal("1e-13")  # Relative to ‖W‖. A certificate holds small parts of W to 1e-11 of it.
MIN_NORM_FRACTION = 1e-8  # Of the norm that the data suggest. A smaller W is measured against this.
INNER_TOLERANCE = Decimal("1e-3")  # The fraction of an update's gain that the Newton steps may leave.
FAST_GROWTH_THRESHOLD = 2  # Newton steps. With more, σ grows slowly, since a large σ needs more steps.
FAST_GROWTH = 1000
SLOW_GROWTH = 100
MAX_SIGMA = Decimal(10) ** (DIGITS // 2)  # A larger one would leave too few digits.
DIFFERENCE_STEP = 1 / MAX_SIGMA  # Relative step for a curvature from two slopes.
BASE_PRODUCTS = 1000  # Hessian products in float64 that cost about as much as a solve here.
PRODUCTS_PER_UNKNOWN = 100  # Likewise for each weight and row.


class _State(NamedTuple):
    """The augmented Lagrangian at V. A kinked loss has slopes for each kink, and a smooth one has one set."""

    V: Array
    z: Array
    slopes: Array
    envelopes: list[Envelope]

    @property
    def point(self) -> PrimalDualPoint[Array]:
        return PrimalDualPoint(
            self.V, self.slopes, tuple(envelope.subgradient for envelope in self.envelopes)
        )


class ExtendedSolver(SubproblemSolver[Graph, Array]):
    """Raises `SolverError` for too many distinct rows, which `supports_problem` does not count."""

    block = "W"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        if len(find_distinct_rows(problem)[0]) > min(MAX_ROWS, MAX_ENTRIES / problem.n_features):
            raise SolverError("the W-step has too many rows for extended precision")
        with use_extended_precision():
            self.step = DecimalStep(problem)
            norms = (self.step.X[:, : self.step.d] ** 2).sum(axis=1)
            self.row_scales: Array = 1 / np.where(norms > 0, norms, norms.max() or to_decimals(1))
        x = np.linalg.norm(problem.data.column_rms) or 1
        y = min(problem.data.mean_absolute_targets.mean() or 1, 1)
        self.min_norm = Decimal(MIN_NORM_FRACTION * y * min(1 / x, problem.loss_weight * x))
        self.state: _State | None = None
        self.sigma = Decimal(1)  # The last at which many steps were needed. The next solve starts there.

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        terms = [term for term in (*problem.constraints, *problem.penalties) if term.on != "L"]
        if not all(map(is_definition, (problem.loss, *terms))):
            return False
        # A term that couples all of W takes a singular value decomposition at every trial step.
        max_weights = MAX_WEIGHTS // max([1, *(len(term.coupled_axes) for term, _ in problem.composed_terms)])
        entries = np.count_nonzero(problem.sample_weight) * problem.n_features
        if problem.n_tasks * problem.n_features > max_weights or entries > MAX_REPEAT_FACTOR * MAX_ENTRIES:
            return False
        # Newton's method in float64 fails on a smooth problem only if it is ill-conditioned.
        is_smooth = isinstance(problem.loss, SmoothLoss) and not terms and not problem.intercept
        return not is_smooth or is_ill_conditioned(problem)

    @staticmethod
    def estimate_products(problem: Problem) -> int:
        """Return the number of Hessian products in float64 that take about as long as one solve."""
        unknowns = problem.n_tasks * problem.n_features + np.count_nonzero(problem.sample_weight)
        return BASE_PRODUCTS + PRODUCTS_PER_UNKNOWN * int(unknowns)

    def solve_subproblem(
        self, fixed_block: Graph, warm_start: Array | None = None, tolerance: float = 1e-10, /
    ) -> Array:
        with use_extended_precision():
            self.regulariser = self.step.build_regulariser(fixed_block)
            state = self.state and self._run_multipliers(self.state, self.sigma, MAX_WARM_STEPS)
            state = state or self._run_multipliers(
                self.state or self._create_state(warm_start), Decimal(1), MAX_STEPS
            )
            if not state:
                raise SolverError("the W-step did not converge in extended precision")
            self.state = state
            W = self.step.project_onto_bounds(state.V)[:, : self.step.d]
            violations = [2 * abs(W - envelope.point).astype(float) for envelope in state.envelopes]
        return snap_weights(self.problem.composed_terms, W.astype(float), violations)

    def compute_cost(self, value: Array, /) -> float:
        return self.problem.compute_weight_cost(value)

    def iterate_points(self, fixed_block: Graph, candidate: Array, /) -> Iterator[PrimalDualPoint[Array]]:
        self.solve_subproblem(fixed_block, candidate)
        assert self.state
        yield self.state.point

    def _create_state(self, warm_start: Array | None) -> _State:
        problem = self.problem
        zero = np.zeros((problem.n_tasks, problem.n_features))
        with np.errstate(all="ignore"):
            W = (
                warm_start
                if warm_start is not None and self.compute_cost(warm_start) < self.compute_cost(zero)
                else zero
            )
        V = to_decimals(np.column_stack([W, problem.best_intercepts(W)]) if problem.intercept else W)
        envelope = Envelope(zero, to_decimals(zero), NotImplemented)
        return _State(V, self.step.offset, 0 * self.step.y, [envelope] * len(problem.composed_terms))

    def _run_multipliers(self, base: _State, sigma: Decimal, max_steps: int) -> _State | None:
        """Minimise the Lagrangian with the multipliers of `base`, update those, and repeat."""
        step = self.step
        state = self._evaluate_state(base.V, base, sigma)
        inner_steps = 0
        direction = 0 * base.V
        length = Decimal(0)
        for _ in range(max_steps):
            check_deadline()
            gradient = step.compute_gradient(
                self.regulariser, state.V, state.slopes, state.point.subgradients
            )
            max_gap = TOLERANCE**2 * ((state.V[:, : step.d] ** 2).sum() + self.min_norm**2)
            is_stationary = step.compute_residual_gap(gradient, state.z) <= INNER_TOLERANCE * max_gap
            if is_stationary and step.compute_gap(self.regulariser, state.point) <= max_gap:
                return state
            max_decrement = INNER_TOLERANCE * self._compute_gain(state, base, sigma)
            if is_stationary or (
                inner_steps and length == 1 and abs((gradient * direction).sum()) <= max_decrement
            ):
                is_fast = inner_steps <= FAST_GROWTH_THRESHOLD
                self.sigma = min(self.sigma, sigma) if is_fast else sigma
                sigma = min(sigma * (FAST_GROWTH if is_fast else SLOW_GROWTH), MAX_SIGMA)
                base = state
                state = self._evaluate_state(state.V, base, sigma)
                inner_steps = 0
                continue
            direction = solve_definite(self._build_hessian(state, gradient, sigma), -gradient)
            length = search_line(
                self._build_slope_function(state, direction, base, sigma), (gradient * direction).sum()
            )
            state = self._evaluate_state(state.V + length * direction, base, sigma)
            inner_steps += 1
        return None

    def _evaluate_state(self, V: Array, base: _State, sigma: Decimal, z: Array | None = None) -> _State:
        step = self.step
        z = step.matvec(V) + step.offset if z is None else z
        if step.kinks:
            at, left, right = step.kinks
            slopes = (base.slopes + self.row_scales * sigma * (z - at)).clip(left, right)
        else:
            slopes = step.compute_smooth_slopes(z)
        envelopes = [
            term.envelope(V[:, : step.d], envelope.subgradient, np.full((1, 1), sigma))
            for term, envelope in zip(step.terms, base.envelopes)
        ]
        return _State(V, z, slopes, envelopes)

    def _compute_gain(self, state: _State, base: _State, sigma: Decimal) -> Decimal:
        """Return how far an update of the multipliers would raise the Lagrangian."""
        changes = (new.subgradient - old.subgradient for new, old in zip(state.envelopes, base.envelopes))
        rows = ((state.slopes - base.slopes) ** 2 / self.row_scales).sum() if self.step.kinks else 0
        return (rows + sum((change**2).sum() for change in changes)) / sigma

    def _build_hessian(self, state: _State, gradient: Array, sigma: Decimal) -> Array:
        step = self.step
        d = step.d
        n, width = state.V.shape
        score_range = step.bound_intercept_error(state.z)
        if step.kinks:
            on_kink = (step.kinks[1] < state.slopes) & (state.slopes < step.kinks[2])
            curvature = self.row_scales * sigma * on_kink.sum(axis=0)
        else:
            h = DIFFERENCE_STEP * score_range
            curvature = (step.compute_smooth_slopes(state.z + h) - state.slopes)[0] / h
        hessian = to_decimals(np.zeros((n, width, n, width)))
        for j in range(d):
            hessian[:, j, :, j] = self.regulariser
        for task in range(n):
            rows = (step.index == task) & (curvature > 0)
            hessian[task, :, task] += step.X[rows].T * curvature[rows] @ step.X[rows]
            if width > d:  # An intercept may have no curvature, so it is damped (Levenberg 1944).
                hessian[task, d, task, d] += abs(gradient[task, d]) / score_range + DIFFERENCE_STEP**2
        for envelope in state.envelopes:
            apply_hessian = envelope.curvature(np.full((1, 1), sigma)).apply
            units = np.eye(n * d, dtype=int).astype(object).reshape(-1, n, d)
            hessian[:, :d, :, :d] += np.reshape([apply_hessian(unit) for unit in units], (n, d, n, d))
        return hessian.reshape(n * width, -1)

    def _build_slope_function(
        self, state: _State, direction: Array, base: _State, sigma: Decimal
    ) -> Callable[[Decimal], Decimal]:
        """Return the Lagrangian's derivative as a function of the step along `direction`."""
        score_change = self.step.matvec(direction)
        weight_change = direction[:, : self.step.d]
        gradient_change = self.regulariser @ weight_change

        def compute_slope(length: Decimal) -> Decimal:
            trial = self._evaluate_state(
                state.V + length * direction, base, sigma, state.z + length * score_change
            )
            terms = sum((envelope.subgradient * weight_change).sum() for envelope in trial.envelopes)
            return (
                (trial.slopes @ score_change).sum()
                + (gradient_change * trial.V[:, : self.step.d]).sum()
                + terms
            )

        return compute_slope
