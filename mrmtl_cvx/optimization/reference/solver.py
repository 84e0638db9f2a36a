"""Solve a step with several solvers and scalings, since no single one is always right."""

from __future__ import annotations  # NamedTuple evaluates annotations, which would import CVXPY.

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from copy import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._utils.expressions import cp
from ..._utils.solvers import SOLVERS, solve_compiled
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.diagnostics import check_step_terms
from ...modeling.graphs.graph import Graph
from ...modeling.step_models import StepModel
from ..conic.refinement import refine_iterate
from ..conic.step import create_conic_step, get_cone_program
from ..conic.workspace import Workspace, create_start
from ..interface import Options, PrimalDualPoint, SubproblemSolver
from .scaling import rescale_constraint

SLOW_ITERATION_THRESHOLD = 500  # Beyond it, a first-order solver is slower than an interior-point one.
CONE_TOLERANCE = 1e-11
MAX_CONE_ITERATIONS = 5000


class Model(NamedTuple):
    """A `cp.Problem`, and the W or L whose `.value` is the answer once it is solved."""

    problem: cp.Problem
    variable: cp.Expression


class Attempt(NamedTuple):
    """A solver's name, and the name of a way to state the model."""

    solver: str
    form: str


class SolverResult[Value](NamedTuple):
    point: PrimalDualPoint[Value]
    solver: str
    form: str
    residual: float  # Of the KKT conditions, relative. Infinite if it is not known.
    is_slow: bool


class CompiledModel[Value](NamedTuple):
    """The result of `problem.get_problem_data`, and the function that reads the solution."""

    problem: cp.Problem
    data: dict[str, Any]
    chain: Any
    inverse_data: list[Any]
    read_point: Callable[[], PrimalDualPoint[Value]]


class ReferenceSolver[Fixed, Value](SubproblemSolver[Fixed, Value]):
    """The attempts at one block. Each is compiled once, and the one that last succeeded is tried first."""

    attempts: list[Attempt]

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        self.compiled: dict[Attempt, CompiledModel[Value] | None] = {}
        self.has_checked_terms = False

    @property
    def can_polish(self) -> bool:
        """Whether `polish_point` applies. Otherwise a point is refined as one of a cone program."""
        return not self.problem.get_conic_terms(self.block)

    @abstractmethod
    def build_model(self, fixed_block: Fixed | None, form: str) -> StepModel:
        """Return the model of the step. With None, it lacks the terms that depend on the fixed block."""

    @abstractmethod
    def add_fixed_block(self, data: dict[str, Any], fixed_block: Fixed, form: str) -> dict[str, Any]:
        """Return a copy of that model's compiled data, with those terms added."""

    @abstractmethod
    def read_point(self, model: StepModel, form: str) -> PrimalDualPoint[Value]:
        """Return the point of a solved model."""

    @abstractmethod
    def polish_point(self, fixed_block: Fixed, point: PrimalDualPoint[Value]) -> PrimalDualPoint[Value]:
        """Return a point that is exact to rounding, if `point` is near the optimum."""

    def iterate_results(
        self, fixed_block: Fixed, use_all_solvers: bool = False
    ) -> Iterator[SolverResult[Value]]:
        """Yield the result of each attempt that gives one. `use_all_solvers` overrides the user's choice."""
        options = Options(verbose=self.options.verbose) if use_all_solvers else self.options
        compile_attempt = partial(self.compile_attempt, fixed_block, options)
        return run_attempts(compile_attempt, self.attempts, options, self.check_terms)

    def compile_attempt(
        self, fixed_block: Fixed, options: Options, attempt: Attempt
    ) -> CompiledModel[Value] | None:
        """Return the attempt's data for `fixed_block`, or None if its solver does not support the model."""
        if attempt.solver not in SOLVERS or options.solver_options:  # The data may have another layout.
            return self._compile_model(fixed_block, attempt, options)
        if attempt not in self.compiled:
            self.compiled[attempt] = self._compile_model(None, attempt, options)
        compiled = self.compiled[attempt]
        return compiled and compiled._replace(
            data=self.add_fixed_block(compiled.data, fixed_block, attempt.form)
        )

    def solve_approximately(self, fixed_block: Fixed, tolerance: float) -> Value | None:
        """Return an unverified solution by SCS to about `tolerance`, or None if that would save no time."""
        return None

    def prefer_attempt(self, result: SolverResult[Value]) -> None:
        """Try the attempt that gave `result` first from now on."""

        def is_preferred(attempt: Attempt) -> bool:
            return attempt.form == result.form and bool(
                self.options.solver or attempt.solver == result.solver
            )

        self.attempts.sort(key=is_preferred, reverse=True)

    def check_terms(self) -> None:
        """Raise an error that names any terms which leave the step without a solution."""
        if not self.has_checked_terms:
            check_step_terms(self.problem, self.block)
            self.has_checked_terms = True

    def solve_subproblem(
        self, fixed_block: Fixed, warm_start: Value | None = None, tolerance: float = 0.0, /
    ) -> Value:
        return next(self.iterate_results(fixed_block)).point.primal

    def iterate_points(self, fixed_block: Fixed, candidate: Value, /) -> Iterator[PrimalDualPoint[Value]]:
        if not self.can_polish:
            yield from self._iterate_cone_points(fixed_block, candidate)
        yield PrimalDualPoint(candidate)  # This suffices where the dual point follows from the primal.
        if not self.problem.get_conic_terms(self.block):
            for result in self.iterate_results(fixed_block, use_all_solvers=True):
                yield result.point
                yield self.polish_point(fixed_block, result.point)

    def iterate_refinements(
        self, fixed_block: Fixed, point: PrimalDualPoint[Value]
    ) -> Iterator[PrimalDualPoint[Value]]:
        """Yield a result's point as it is, then refined."""
        yield point
        if self.can_polish:
            yield self.polish_point(fixed_block, point)
        else:
            yield from self._iterate_cone_points(fixed_block, point.primal)

    def refine_point(
        self, fixed_block: Fixed, point: PrimalDualPoint[Value], tolerance: float = 0.0, /
    ) -> PrimalDualPoint[Value]:
        if self.can_polish:
            return self.polish_point(fixed_block, point)
        return next(self._iterate_cone_points(fixed_block, point.primal), point)

    def _iterate_cone_points(self, fixed_block: Fixed, candidate: Value) -> Iterator[PrimalDualPoint[Value]]:
        """Solve the cone program with the second-order model of f at `candidate`, and refine the result."""
        assert isinstance(fixed_block, Graph | np.ndarray)
        step = create_conic_step(self.problem, get_cone_program(self.problem, self.block), fixed_block)
        u = step.encode_value(candidate)
        workspace = Workspace(step.program, step.build_metric(u, exact=True))
        gradient = step.compute_gradient(u)
        start = create_start(step.program, u)
        iterate, _ = workspace.solve_with_scs(
            u, gradient, start, CONE_TOLERANCE, step.estimate_magnitude(u), MAX_CONE_ITERATIONS
        )
        if iterate:
            yield refine_iterate(step, workspace, iterate).point
        iterate = workspace.solve_with_clarabel(u, gradient)
        if iterate:
            yield refine_iterate(step, workspace, iterate).point

    def _compile_model(
        self, fixed_block: Fixed | None, attempt: Attempt, options: Options
    ) -> CompiledModel[Value] | None:
        model = self.build_model(fixed_block, attempt.form)
        if self.block == "W" or self.problem.get_conic_terms("L"):
            model = replace(model, constraints=list(map(rescale_constraint, model.constraints)))
        return compile_model(
            model.build_ordered_problem(),
            attempt.solver,
            options,
            lambda: self.read_point(model, attempt.form),
        )


def compile_model[Value](
    problem: cp.Problem, solver: str, options: Options, read_point: Callable[[], PrimalDualPoint[Value]]
) -> CompiledModel[Value] | None:
    """Compile `problem` for `solver`. If it cannot solve it, return None, or raise if the user chose it."""
    try:
        data, chain, inverse_data = problem.get_problem_data(
            solver, ignore_dpp=True, solver_opts=dict(options.solver_options or {})
        )
    except cp.SolverError as error:
        if not options.solver:
            return None
        cause = "this step is not a QP" if solver == "OSQP" else error
        raise ValueError(f"{solver} cannot solve this step ({cause}); use CLARABEL or SCS") from None
    return CompiledModel(problem, data, chain, inverse_data, read_point)


def run_attempts[Value](
    compile_attempt: Callable[[Attempt], CompiledModel[Value] | None],
    attempts: Iterable[Attempt],
    options: Options,
    on_no_solution: Callable[[], None] = lambda: None,
) -> Iterator[SolverResult[Value]]:
    """Yield the result of each attempt that gives one, with the user's solver if `options` names one."""
    chosen = options.solver and str(options.solver).upper()
    if chosen and chosen not in SOLVERS and chosen not in cp.installed_solvers():
        installed = ", ".join(cp.installed_solvers())
        raise ValueError(f"solver must be one of the installed {installed}, not {options.solver!r}")
    for attempt in list(dict.fromkeys(Attempt(chosen or solver, form) for solver, form in attempts)):
        compiled = compile_attempt(attempt)
        if compiled is None:
            continue
        problem, data, chain, inverse_data, read_point = compiled
        if not solve_compiled(
            problem, attempt.solver, data, chain, inverse_data, options.solver_options, options.verbose
        ):
            if "infeasible" in str(problem.status) or "unbounded" in str(problem.status):
                on_no_solution()
        elif all(np.isfinite(variable.value).all() for variable in problem.variables()):
            statistics = problem.solver_stats
            residual = (
                _compute_kkt_residual(data, statistics.extra_stats) if attempt.solver == "SCS" else np.inf
            )
            yield SolverResult(
                read_point(), *attempt, residual, (statistics.num_iters or 0) > SLOW_ITERATION_THRESHOLD
            )


def _compute_kkt_residual(data: dict[str, Any], solution: dict[str, Array]) -> float:
    """SCS keeps its points in the cones, so only the equations and complementarity remain."""
    x, y, s = (solution[name] for name in "xys")
    primal = [data["A"] @ x, s, -data["b"]]
    dual = [data["A"].T @ y, data["c"], data["P"] @ x if "P" in data else 0 * x]
    residuals = [
        np.abs(sum(terms)).max(initial=0) / (np.abs(terms).max(initial=0) or 1) for terms in (primal, dual)
    ]
    return float(max(*residuals, abs(s @ y) / (np.linalg.norm(s) * np.linalg.norm(y) or 1)))
