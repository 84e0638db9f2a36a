"""Both backends on the same inputs, round by round."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from .._utils.display import Table, Tabular
from .._utils.expressions import cp
from .._utils.validation import Array, validate_integer
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from .conflicts import name_conflicts
from .dispatch import BlockSolvers
from .interface import Options, SubproblemSolver
from .multistart import compute_relative_distance, is_same_point
from .solution import Solution
from .solve import solve

CONVERGENCE_THRESHOLD = 1e-6  # A smaller relative change in W ends the comparison.


class StepCheck(NamedTuple):
    """One step solved twice. The difference is relative, in Frobenius norm."""

    difference: float
    fast_seconds: float
    cvxpy_seconds: float


@dataclass(frozen=True, repr=False)
class CrossCheck(Tabular):
    """The W-step and the L-step of each round of plain alternation, on both backends, and their whole fits.

    `ok` is about the steps. Whole fits can end at different stationary points although every step agrees.
    They are computed by `fits`, `same_point` or `str`, but not by `repr`.
    """

    w_steps: list[StepCheck]
    l_steps: list[StepCheck]
    tol: float
    solve_fast: Callable[[], Solution]
    solve_reference: Callable[[], Solution]

    @cached_property
    def fits(self) -> tuple[Solution, Solution]:
        """The whole fit of the fast backend and of the reference, computed on first use."""
        return self.solve_fast(), self.solve_reference()

    @property
    def same_point(self) -> bool:
        """Whether the whole fits end at one stationary point."""
        fast, reference = self.fits
        return is_same_point(fast.weights, reference.weights, reference.certificate.weights.tol)

    @property
    def max_difference(self) -> float:
        """The largest relative difference between the backends in any step."""
        return max(step.difference for step in (*self.w_steps, *self.l_steps))

    @property
    def ok(self) -> bool:
        """Whether the two backends agree to `tol` in every step."""
        return self.max_difference <= self.tol

    def table(self) -> Table:
        def format_step(step: StepCheck) -> tuple[str, ...]:
            return (
                f"{step.difference:.1e}",
                f"{1e3 * step.fast_seconds:.2f}",
                f"{1e3 * step.cvxpy_seconds:.1f}",
            )

        steps = enumerate(zip(self.w_steps, self.l_steps), 1)
        rows = [(number, *format_step(w_step), *format_step(l_step)) for number, (w_step, l_step) in steps]
        header = ("round", "W differs", "fast ms", "cvxpy ms", "L differs", "fast ms", "cvxpy ms")
        verdict = "agree" if self.ok else "DISAGREE"
        title = (
            f"The backends {verdict}: they differ by at most {self.max_difference:.1e} in {len(rows)} rounds"
        )
        return Table(title, header, rows if len(rows) <= 10 else [*rows[:6], ["..."] * 7, *rows[-3:]])

    def __str__(self) -> str:
        return f"{self!r}\n{self._describe_fits()}"

    def _describe_fits(self) -> str:
        try:
            fast, reference = self.fits
        except SolverError as error:
            return f"The whole fits could not be compared: {error}"
        distance = f"W differs by {compute_relative_distance(fast.weights, reference.weights):.1e}"
        if self.same_point:
            return f"The whole fits end at the same point: {distance}."
        objectives = f"{fast.objective:.8g} (fast) and {reference.objective:.8g} (cvxpy)"
        return f"The whole fits end at DIFFERENT points: {distance}, and the objectives are {objectives}."


@name_conflicts
def cross_check(
    problem: Problem,
    max_iter: int = 20,
    tol: float = 1e-5,
    *,
    solver: str | None = None,
    solver_options: Mapping[str, object] | None = None,
    n_starts: int | Literal["auto"] = "auto",
    projection: str = "newton",
) -> CrossCheck:
    """Run plain alternation, give both backends the same input at each step, and compare their answers.

    Args:
        problem: what to solve.
        max_iter: the most rounds.
        tol: the largest relative difference that counts as agreement.
        solver: the reference's solver, as in `solve`.
        solver_options: its settings.
        n_starts: the starts of the whole fits that the printed report also compares.
        projection: the fast L-step, as in `solve`.

    Returns:
        The differences and times of each step.

    Raises:
        SolverError: the reference could not certify a step.
        ValueError: the NumPy methods of a user's term disagree with its CVXPY expression.
    """
    fast = BlockSolvers(problem, Options("fast", projection=projection))
    reference = BlockSolvers(problem, Options("cvxpy", solver, tol, solver_options))
    cp.Variable()  # So that the first round's time does not include the import.
    solve_problem = partial(solve, problem, n_starts=n_starts)
    solve_fast = partial(solve_problem, "fast", projection=projection)
    report = CrossCheck(
        [], [], tol, solve_fast, partial(solve_problem, "cvxpy", solver=solver, solver_options=solver_options)
    )
    graph: Graph = problem.prior_graph
    previous = np.full(1, np.inf)
    for _ in range(validate_integer("max_iter", max_iter)):
        W, check = _compare_solvers(fast.weights, reference.weights, graph, np.asarray)
        fast.check_numpy_methods(W, graph, is_optimal=check.difference <= tol)
        report.w_steps.append(check)
        graph, check = _compare_solvers(fast.graph, reference.graph, W, lambda graph: graph.laplacian())
        report.l_steps.append(check)
        if np.linalg.norm(W - previous) <= CONVERGENCE_THRESHOLD * np.linalg.norm(W):
            break
        previous = W
    return report


def _compare_solvers[Fixed, Value](
    fast: SubproblemSolver[Fixed, Value],
    reference: SubproblemSolver[Fixed, Value],
    fixed_block: Fixed,
    to_array: Callable[[Value], Array],
) -> tuple[Value, StepCheck]:
    start_time = time.perf_counter()
    fast_value = fast.solve_subproblem(fixed_block)
    middle_time = time.perf_counter()
    reference_value = reference.solve_subproblem(fixed_block)
    end_time = time.perf_counter()
    actual = to_array(fast_value)
    expected = to_array(reference_value)
    scale = min(np.linalg.norm(actual), np.linalg.norm(expected)) or 1.0
    difference = float(np.linalg.norm(actual - expected) / scale)
    return reference_value, StepCheck(difference, middle_time - start_time, end_time - middle_time)
