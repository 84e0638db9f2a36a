"""Diagnose a wrong answer. A cause is reported only if injecting it reproduces the entire answer."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .._utils.validation import Array, MatrixLike, to_dense
from ..modeling.graphs.graph import Graph
from .early_stops import iterate_alternation_stops, iterate_early_stops
from .factors import iterate_common_objectives, iterate_fitted_objectives, iterate_multiples
from .fault_models import iterate_form_faults, iterate_problem_faults
from .steps import MAX_TOL, Candidates, LStep, Step, WStep, clip_to_graph
from .verdict import Diagnosis

MAX_UNEXPLAINED_FRACTION = 0.02  # Of the error, after a cause or a location has accounted for the rest.
TASK_ERROR_THRESHOLD = 0.1  # A task with this fraction of the largest task error counts as affected.


class StepResult:
    """A well-formed answer to a step, with its certificate."""

    def __init__(self, step: Step, answer: MatrixLike | Graph) -> None:
        self.step = step
        self.answer = answer
        self.certificate = step.verify_answer(answer)

    @cached_property
    def matrix(self) -> Array:
        return self.answer.laplacian() if isinstance(self.answer, Graph) else to_dense(self.answer)


def diagnose_results(result: StepResult, graph_result: StepResult | None = None) -> tuple[Diagnosis, ...]:
    """Diagnose one step, or the W-step and the L-step of a fit, where a cause must account for both."""
    if graph_result is None:
        return (_find_cause(result.step, result.matrix) or _describe_unexplained(result.step, result.matrix),)
    problem = result.step.subproblem.prepared.declared
    tol = result.step.tol
    W = result.matrix
    L = graph_result.matrix
    if result.certificate.ok or graph_result.certificate.ok:
        stop = next(_iterate_matches(result.step, W, iterate_alternation_stops(problem, W, L), np.inf), None)
        return (stop,) if stop else diagnose_results(graph_result if result.certificate.ok else result)
    # A block that was corrupted after the fit makes the other block fail too.
    if LStep(problem, result.step.optimum, tol).select_optimum(L).verify_answer(L).ok:
        return diagnose_results(result)
    if WStep(problem, clip_to_graph(graph_result.step.optimum), tol).verify_answer(W).ok:
        return diagnose_results(graph_result)
    # Both blocks are wrong, so only the problem that each step solved is identifiable.
    weight_cause = _find_cause(result.step, W, problem_faults_only=True)
    graph_cause = _find_cause(graph_result.step, L, problem_faults_only=True) if weight_cause else None
    if weight_cause and graph_cause:
        return weight_cause, graph_cause
    return _describe_unexplained(result.step, W), _describe_unexplained(graph_result.step, L)


def diagnose_intercepts(actual: Array, expected: Array) -> Diagnosis:
    """Diagnose intercepts that are not optimal for their W."""
    for cause, factor in {"are all zero": 0, "have the wrong sign": -1}.items():
        if np.linalg.norm(actual - factor * expected) <= MAX_TOL * np.linalg.norm(expected):
            return Diagnosis(f"the intercepts {cause}", "intercept")
    return Diagnosis("the error is unexplained in the intercepts")


def _find_cause(step: Step, answer: Array, problem_faults_only: bool = False) -> Diagnosis | None:
    """Return the causes that reproduce the answer, from the first group of candidates that has any."""
    if _is_zero(step, answer):  # Any sufficiently strong shrinkage reproduces it.
        return None
    error = step.compute_distance(answer, step.optimum)
    for candidates in _iterate_candidate_groups(step, answer, problem_faults_only):
        causes = list(dict.fromkeys(_iterate_matches(step, answer, candidates, error)))
        if len(causes) > 1:
            return Diagnosis(f"this problem cannot tell these apart: {'; or '.join(causes)}", "ambiguous")
        if causes:
            return causes[0]
    return None


def _iterate_candidate_groups(step: Step, answer: Array, problem_faults_only: bool) -> Iterator[Candidates]:
    """Yield groups in order of their number of fitted parameters, which is also their cost."""
    known = [*iterate_problem_faults(step), *iterate_common_objectives(step)]
    if not problem_faults_only:
        known += [*iterate_form_faults(step, answer), *iterate_multiples(step, answer)]
    yield known
    yield from iterate_fitted_objectives(step, answer)
    # A fault in one slowly converging part would mimic an early stop.
    if not problem_faults_only and not _locate_error(step, answer):
        for stop in iterate_early_stops(step, answer):
            yield [stop]


def _iterate_matches(step: Step, answer: Array, candidates: Candidates, error: float) -> Iterator[Diagnosis]:
    threshold = min(max(step.tol or 0, MAX_TOL), MAX_UNEXPLAINED_FRACTION * error)
    for kind, text, result in candidates:
        if result is not None and step.compute_distance(answer, result) <= threshold:
            yield Diagnosis(text, kind)


def _is_zero(step: Step, answer: Array) -> bool:
    return step.compute_distance(step.optimum + answer, step.optimum) <= MAX_TOL


def _describe_unexplained(step: Step, answer: Array) -> Diagnosis:
    if _is_zero(step, answer):
        return Diagnosis(f"the error is unexplained: {step.block} is all zeros")
    text = f"the error is unexplained: in {step.block} it "
    location = _locate_error(step, answer)
    if location:
        text += f"lies only in {location}"
    else:
        task_errors = np.linalg.norm(answer - step.optimum, axis=1)
        affected_count = np.sum(task_errors >= TASK_ERROR_THRESHOLD * task_errors.max())
        text += f"is spread over {affected_count} of the {len(answer)} tasks"
    threshold = step.max_tol * max(np.linalg.norm(answer), np.linalg.norm(step.optimum))
    defects = [defect for defect, size in step.parse_answer(answer)[1].items() if size > threshold]
    if defects:
        text += f"; L is not a Laplacian: {' and '.join(defects)}"
    elif step.compare_answer(answer, step.optimum, step.max_tol).infeasibility > step.max_tol:
        text += f"; {step.block} breaks the constraints"
    return Diagnosis(text)


def find_worst_entry(step: Step, answer: Array) -> tuple[int, int]:
    """Return the index of the entry whose error most exceeds the tolerance of its task, feature or edge."""
    optimum = step.optimum
    errors = np.abs(answer - optimum)

    def find_largest(scores: Array) -> tuple[int, int]:
        return divmod(int(scores.argmax()), scores.shape[1])

    def compute_excess(entry: tuple[int, int]) -> float:
        perturbed = optimum.copy()
        perturbed[entry] = answer[entry]
        return step.compare_answer(perturbed, optimum, MAX_TOL).excess

    if step.block == "L":  # A degree sums the errors of its edges, so prefer an edge.
        edge_errors = errors - np.diag(errors.diagonal())
        return find_largest(edge_errors if edge_errors.max() >= errors.max() / len(errors) / 2 else errors)
    scaled_errors = [errors, errors * step.problem.data.column_rms]
    for axis in (0, 1):
        norms = np.linalg.norm(optimum, axis=axis, keepdims=True)
        scaled_errors.append(errors / np.where(norms, norms, np.inf))
    return max(map(find_largest, scaled_errors), key=compute_excess)


def _locate_error(step: Step, answer: Array) -> str | None:
    """Name the single entry, edge, task or feature whose correction makes the answer pass, if any."""
    i, j = find_worst_entry(step, answer)
    tasks = step.problem.tasks.tolist()
    row, column = np.indices(answer.shape)
    if step.block == "W":
        masks = {
            f"feature {j} of the task {tasks[i]!r}": (row == i) & (column == j),
            f"the task {tasks[i]!r}": row == i,
            f"feature {j}": column == j,
        }
    else:
        entry = f"the edge between {tasks[i]!r} and {tasks[j]!r}" if i != j else f"the degree of {tasks[i]!r}"
        masks = {entry: np.isin(row, (i, j)) & np.isin(column, (i, j))}
        for k in (i, j):
            masks[f"the edges of {tasks[k]!r}"] = (row == k) | (column == k) | (row == column)
    threshold = MAX_UNEXPLAINED_FRACTION * step.compute_distance(answer, step.optimum)
    for location, mask in masks.items():
        corrected = step.compare_answer(np.where(mask, step.optimum, answer), step.optimum, step.max_tol)
        if not mask.all() and corrected.ok and corrected.relative_distance <= threshold:
            return location
    return None
