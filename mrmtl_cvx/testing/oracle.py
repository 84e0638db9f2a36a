"""Verify one answer to a W-step, an L-step or a full fit."""

from contextlib import suppress
from copy import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._utils.validation import Array, MatrixLike, align_by_label, to_dense, to_float_array, validate_matrix
from ..errors import SolverError, TooLargeError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from ..optimization.acceleration import iterate_accelerated
from ..optimization.alternation import OuterIterate, iterate_alternating, run_until_certified
from ..optimization.certificates.distance import compute_intercept_errors
from ..optimization.dispatch import BlockSolvers
from ..optimization.interface import Options
from ..optimization.preparation import PreparedProblem
from .diagnosis import StepResult, diagnose_intercepts, diagnose_results, find_worst_entry
from .fault_models import describe_transposition
from .steps import MAX_TOL, LStep, WStep, clip_to_graph
from .verdict import Diagnosis, OracleError, Verdict, WrongAnswer, select_explained

GROSS_ERROR_THRESHOLD = 0.1  # Rounding in the other block cannot cause this relative error.
REFINEMENT_TOL = 1e-8  # Of the stationary point that a nearly correct fit is compared with.
MAX_REFINEMENT_ROUNDS = 50  # From a nearly correct start, a few rounds converge.


def assert_w_step(
    problem: Problem,
    L: MatrixLike | Graph,
    W: ArrayLike,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
) -> None:
    """Assert that W is optimal for the Laplacian L.

    Args:
        problem: the data and the settings.
        L: the solver's input, (tasks, tasks): a dense or sparse matrix, or a fit's `graph`.
        W: the solver's output, (tasks, features), with rows in the order of `problem.tasks`.
        intercepts: the solver's free intercepts, (tasks,). By default, the optimal ones for W are assumed.
        tol: the largest relative error that passes, as in `certify`. The default depends on the problem,
            so that an error of 1e-6 passes and a setting that is 1% off fails.

    Raises:
        WrongAnswer: an AssertionError with the size, location and likely cause of the error.
        OracleError: if the answer can be shown to be neither right nor wrong.
        ValueError, TypeError: if `problem`, the solver's input or `tol` is invalid.
    """
    __tracebackhide__ = True
    judge_w_step(problem, L, W, intercepts, tol=tol).require()


def assert_l_step(problem: Problem, W: ArrayLike, L: MatrixLike | Graph, *, tol: float | None = None) -> None:
    """Assert that the Laplacian L is optimal for the weights W.

    Args:
        problem, tol: as in `assert_w_step`.
        W: the solver's input, (tasks, features).
        L: the solver's output, (tasks, tasks): a dense or sparse matrix, or a fit's `graph`.

    Raises:
        WrongAnswer, OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    __tracebackhide__ = True
    judge_l_step(problem, W, L, tol=tol).require()


def assert_stationary(
    problem: Problem,
    W: ArrayLike,
    L: MatrixLike | Graph,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
) -> None:
    """Assert that (W, L) is a stationary point. There can be several, and each passes.

    Args:
        problem, intercepts, tol: as in `assert_w_step`.
        W: the solver's weights, (tasks, features).
        L: the solver's Laplacian, (tasks, tasks): a dense or sparse matrix, or a fit's `graph`.

    Raises:
        WrongAnswer, OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    __tracebackhide__ = True
    judge_stationary(problem, W, L, intercepts, tol=tol).require()


def judge_w_step(
    problem: Problem,
    L: MatrixLike | Graph,
    W: ArrayLike,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
    solver: str | None = None,
) -> Verdict:
    """Verify that W is optimal for the Laplacian L.

    Args:
        problem, L, W, intercepts, tol: as in `assert_w_step`.
        solver: the name of a CVXPY solver to compare with, in place of a proof.

    Returns:
        The verdict, also for a wrong or malformed answer.

    Raises:
        OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    return verify_weights(WStep(problem, L, tol, solver), W, intercepts)


def judge_l_step(
    problem: Problem,
    W: ArrayLike,
    L: MatrixLike | Graph,
    *,
    tol: float | None = None,
    solver: str | None = None,
) -> Verdict:
    """Verify that the Laplacian L is optimal for the weights W.

    Args:
        problem, W, L, tol: as in `assert_l_step`.
        solver: as in `judge_w_step`.

    Returns:
        The verdict, also for a wrong or malformed answer.

    Raises:
        OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    step = LStep(problem, W, tol, solver)
    try:
        L = _validate_answer("L", L, problem)
    except WrongAnswer as failure:
        return failure.verdict
    return _build_verdict(StepResult(step.select_optimum(L), L))


def judge_stationary(
    problem: Problem,
    W: ArrayLike,
    L: MatrixLike | Graph,
    intercepts: ArrayLike | None = None,
    *,
    tol: float | None = None,
    solver: str | None = None,
) -> Verdict:
    """Verify that (W, L) is a stationary point.

    Args:
        problem, W, L, intercepts, tol: as in `assert_stationary`.
        solver: as in `judge_w_step`.

    Returns:
        The verdict, also for a wrong or malformed answer.

    Raises:
        OracleError, ValueError, TypeError: as in `assert_w_step`.
    """
    problem = PreparedProblem(problem).declared
    try:
        weights = _validate_answer("W", W, problem)
        L = _validate_answer("L", L, problem)
    except WrongAnswer as failure:
        return failure.verdict

    def verify_blocks(fixed_W: Array, fixed_graph: Graph) -> list[StepResult]:
        return [
            StepResult(WStep(problem, fixed_graph, tol, solver), weights),
            StepResult(LStep(problem, fixed_W, tol, solver).select_optimum(L), L),
        ]

    results = verify_blocks(weights, clip_to_graph(L))
    is_near = all(result.certificate.relative_distance < GROSS_ERROR_THRESHOLD for result in results)
    if is_near and not all(result.certificate.ok for result in results):
        # One step can amplify an acceptable error in the other block, so retry at a stationary point.
        point = _find_stationary_point(problem, weights, tol or MAX_TOL)
        if point:
            refined = verify_blocks(point.W, point.graph)
            if all(result.certificate.ok for result in refined):
                results = refined
    return _verify_intercepts(_build_verdict(*results), results[0], intercepts)


def verify_weights(step: WStep, W: ArrayLike, intercepts: ArrayLike | None = None) -> Verdict:
    """Return the verdict on an answer to any W-step."""
    try:
        weights = _validate_answer("W", W, step.problem, step.transposed)
    except WrongAnswer as failure:
        return failure.verdict
    result = StepResult(step, weights)
    return _verify_intercepts(_build_verdict(result), result, intercepts)


def split_intercepts(answer: ArrayLike) -> tuple[ArrayLike, ArrayLike | None]:
    """Return (W, intercepts) from a solver's W or pair."""
    if isinstance(answer, tuple) and len(answer) == 2 and np.ndim(answer[0]) == 2:
        return answer
    return answer, None


def _validate_answer(block: str, answer: Any, problem: Problem, transposed: bool = False) -> Any:
    """Return a finite matrix with one row per task, or a graph. Raise `WrongAnswer` for anything else."""
    n = problem.n_tasks
    if block == "L" and isinstance(answer, Graph) and answer.n == n:
        return answer
    shape = n, problem.n_features if block == "W" else n
    diagnoses = []
    try:
        if answer is None:
            raise TypeError(f"{block} is None")
        if transposed:
            shape = shape[::-1]
        else:
            answer = align_by_label(block, answer, problem.tasks, square=block == "L")
        if not hasattr(answer, "shape"):
            answer = to_float_array(block, answer)
        if answer.shape == shape[::-1] != shape:
            diagnoses.append(Diagnosis(describe_transposition(transposed), "form"))
        matrix = validate_matrix(block, answer, shape)
    except (TypeError, ValueError) as error:
        raise WrongAnswer(str(error), Verdict(np.inf, (f"{error}.",), tuple(diagnoses))) from None
    if block == "L":
        return matrix
    return to_dense(matrix).T if transposed else to_dense(matrix)


def _verify_intercepts(verdict: Verdict, result: StepResult, intercepts: ArrayLike | None) -> Verdict:
    """Extend the verdict on W by whether `intercepts` are optimal for that W."""
    if intercepts is None:
        return verdict
    problem = result.step.subproblem.problem
    tol = result.step.tol or MAX_TOL
    try:
        actual = problem.as_intercepts(intercepts)
    except (TypeError, ValueError) as error:
        return replace(verdict, error=np.inf, findings=(*verdict.findings, f"{error}."))
    task_errors = compute_intercept_errors(problem, result.matrix, actual, tol)
    total_error = float(np.linalg.norm(task_errors))
    if total_error <= tol:
        return verdict
    expected = problem.best_intercepts(result.matrix)
    k = task_errors.argmax()
    finding = (
        f"The intercepts are not the best for this W: their relative error is {total_error:.1e}. That of the "
        f"task {problem.tasks.tolist()[k]!r} is {actual[k]:.9g}, where {expected[k]:.9g} is right."
    )
    diagnoses = verdict.diagnoses
    if not any(diagnosis.kind in ("intercept", "early_stop") for diagnosis in diagnoses):
        diagnoses += (diagnose_intercepts(actual, expected),)
    return Verdict(
        max(verdict.error, total_error),
        (*verdict.findings, finding),
        select_explained(diagnoses) or diagnoses,
        verdict.method,
    )


def _find_stationary_point(problem: Problem, start: Array, tol: float) -> OuterIterate | None:
    """Run the fit from `start`. Return its result if that is certified to a tenth of `tol`."""
    solvers = BlockSolvers(problem, Options(tol=min(REFINEMENT_TOL, tol / 100)))
    iterate = iterate_accelerated if problem.is_coupled else iterate_alternating
    with suppress(SolverError):
        W = solvers.weights.solve_subproblem(solvers.graph.solve_subproblem(start), start)
        run = run_until_certified(solvers, iterate(solvers, W), MAX_REFINEMENT_ROUNDS)
        if run and run.certificate.excess * solvers.options.tol <= tol / 10:
            return run.final
    return None


def _build_verdict(*results: StepResult) -> Verdict:
    method = ", ".join(dict.fromkeys(result.certificate.method for result in results))
    error_bound = max(result.certificate.relative_distance for result in results)
    failures = [result for result in results if not result.certificate.ok]
    if not failures:
        return Verdict(error_bound, method=method)
    try:
        errors = [_compute_error(failure) for failure in failures]
        findings = []
        for failure, error in zip(failures, errors):
            findings += [_describe_error(failure, error), _describe_worst_entry(failure)]
        return Verdict(max(errors), tuple(findings), diagnose_results(*results), method)
    except (OracleError, TooLargeError) as cause:  # The optimum is unavailable, but the failure is proven.
        findings = [_describe_error(failure, failure.certificate.relative_distance) for failure in failures]
        return Verdict(
            error_bound, tuple(findings), (Diagnosis(f"the error is unexplained, as {cause}"),), method
        )


def _compute_error(result: StepResult) -> float:
    """Return the relative error. A certificate divides by the answer's norm, which may be near zero."""
    optimum = result.step.optimum
    error = np.linalg.norm(result.matrix - optimum) / (np.linalg.norm(optimum) or result.certificate.scale)
    return min(result.certificate.relative_distance, max(float(error), GROSS_ERROR_THRESHOLD))


def _describe_error(result: StepResult, error: float) -> str:
    tol = result.certificate.tol
    reason = (
        f"its relative error is {error:.1e}"
        if error > tol
        else result.certificate.describe_failure(result.step.block)
    )
    return f"{result.step.failure_title}: {reason}, and the tolerance is {tol:.1e}."


def _describe_worst_entry(result: StepResult) -> str:
    step = result.step
    i, j = find_worst_entry(step, result.matrix)
    tasks = step.problem.tasks.tolist()
    index = [j, i] if step.transposed else [i, j]
    location = (
        f"task labelled {tasks[i]!r}"
        if step.block == "W"
        else f"tasks labelled {tasks[i]!r} and {tasks[j]!r}"
    )
    return (
        f"The worst entry is {step.block}{index}, of the {location}: "
        f"{result.matrix[i, j]:.9g}, where {step.optimum[i, j]:.9g} is right."
    )
