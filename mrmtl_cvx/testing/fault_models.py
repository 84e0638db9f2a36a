"""Known implementation faults, each with the answer that a solver with that fault returns."""

from collections.abc import Iterator

import numpy as np

from .._utils.expressions import cp
from .._utils.validation import Array, to_dense
from ..modeling import Problem
from ..modeling.terms.constraints import WeightBounds
from ..modeling.terms.penalties import CustomPenalty, Penalty
from .projections import iterate_projection_runs
from .steps import Candidates, LStep, Step, WStep, clip_to_graph

MAX_DENSE_WEIGHTS = 2000  # A dense system of this size takes about a second.

_WRONG_TASK_ORDER = "the tasks are in another order: they must follow problem.tasks, the sorted labels"
_WRONG_RESHAPE = "W is transposed and then reshaped: rows and columns are mixed up"
_WRONG_KRONECKER_ORDER = (
    "the Kronecker product is in the wrong order: W (tasks x features) needs kron(L, I) if it is "
    "flattened by rows, and kron(I, L) if by columns"
)
_ONE_SIDED_PROX = "the proximal step shrinks only positive values, and {} negative ones"
_NO_CORRECTION = "the projection lacks Dykstra's correction, so L is a Laplacian but not the nearest"


def describe_transposition(is_feature_major: bool) -> str:
    return f"W is transposed: it must have one row for each {'feature' if is_feature_major else 'task'}"


def iterate_form_faults(step: Step, answer: Array) -> Candidates:
    """Yield the optimum in other layouts. `answer` only suggests a permutation of the tasks."""
    optimum = step.optimum
    n, width = optimum.shape
    yield "form", f"{step.block} has the wrong sign", -optimum
    if isinstance(step, LStep):
        yield "form", "an adjacency matrix was given for L: return diag(S 1) − S", _to_adjacency(optimum)
        order = _match_ranks(answer.diagonal(), optimum.diagonal())
        yield "form", _WRONG_TASK_ORDER, optimum[np.ix_(order, order)]
        if step.weights.shape == (n, n):
            yield "form", describe_transposition(False), LStep(step.problem, step.weights.T).solve_trial({})
        return
    if n == width:
        yield "form", describe_transposition(step.transposed), optimum.T
    else:
        yield "form", _WRONG_RESHAPE, optimum.T.reshape(n, width)
        yield "form", _WRONG_RESHAPE, optimum.reshape(width, n).T
    direction = np.cos(np.arange(width))  # Any direction along which no two rows tie.
    yield "form", _WRONG_TASK_ORDER, optimum[_match_ranks(answer @ direction, optimum @ direction)]
    if isinstance(step, WStep) and step.is_mrmtl:
        for order in _iterate_task_orders(step.problem):
            inverse = np.argsort(order)  # The solver may also have indexed L in its own order.
            result = WStep(step.problem, step.graph.laplacian()[np.ix_(inverse, inverse)]).solve_trial({})
            if result is not None:
                yield "form", _WRONG_TASK_ORDER, result[order]


def iterate_problem_faults(step: Step) -> Candidates:
    """Yield the faults that omit or misread a part of the problem."""
    yield from step.iterate_specific_faults()
    if step.problem.constraints:
        yield "omission", "the constraints are ignored", step.solve_trial({}, constraints=())
    if isinstance(step, LStep):
        yield from _iterate_graph_faults(step)
    elif isinstance(step, WStep):
        yield from _iterate_weight_faults(step)


def _iterate_weight_faults(step: WStep) -> Candidates:
    problem = step.problem
    is_small = step.optimum.size <= MAX_DENSE_WEIGHTS
    is_task_mean = np.allclose(problem.sample_weight * count_task_rows(problem), 1)
    if (problem.sample_weight != 1).any() and not is_task_mean:
        yield "omission", "sample_weight is ignored", step.solve_trial({}, sample_weight=None)
    if problem.offset.any():
        yield "omission", "the offset is ignored", step.solve_trial({}, offset=None)
    if problem.get_penalties("W"):
        if is_small:
            one_sided = map(_apply_to_positive_part, problem.penalties)
            yield "omission", _ONE_SIDED_PROX.format("keeps"), step.solve_trial({}, penalties=one_sided)
        non_negative = [*problem.constraints, WeightBounds(lower=0)]
        yield "omission", _ONE_SIDED_PROX.format("zeroes"), step.solve_trial({}, constraints=non_negative)
    elif problem.loss.least_squares:
        result = step.solve_trial({}, C=1.0) if step.uses_C else None
        if result is not None:
            text = "C is left out of the left-hand side: it multiplies Xᵀy but not XᵀX"
            yield "linear_system", text, problem.C * result
        if step.graph.degrees.any() and is_small and not problem.intercept:
            yield from _iterate_coupling_faults(problem, step.graph.laplacian())


def _iterate_coupling_faults(problem: Problem, L: Array) -> Candidates:
    """Yield solutions of the squared loss's normal equations with another matrix in place of kron(L, I)."""
    n = problem.n_tasks
    identity = np.eye(problem.n_features)
    A = problem.data.build_design_matrix()
    row_weights = problem.C * problem.sample_weight
    system = to_dense(A.T @ (A * row_weights[:, None])) + np.eye(A.shape[1])
    rhs = A.T @ (row_weights * (problem.y - problem.offset))
    column_major = np.arange(len(rhs)).reshape(-1, n).T.ravel()
    for text, coupling in (
        ("an adjacency matrix was used in place of L", np.kron(_to_adjacency(L), identity)),
        ("the diagonal of L was left out", np.kron(-_to_adjacency(L), identity)),
        (_WRONG_KRONECKER_ORDER, np.kron(identity, L)),
        (_WRONG_KRONECKER_ORDER, np.kron(L, identity)[np.ix_(column_major, column_major)]),
    ):
        yield "linear_system", text, np.linalg.lstsq(system + problem.gamma * coupling, rhs)[0].reshape(n, -1)


def _iterate_graph_faults(step: LStep) -> Candidates:
    yield "omission", "L is still the prior: the graph was not learned", step.problem.prior_graph.laplacian()
    if step.problem.prior is not None:
        yield "omission", "the prior is ignored", step.solve_trial({}, prior=None)
    yield "projection", "L0 − WWᵀ/γ0 is not projected onto the Laplacians", step.target
    clipped = clip_to_graph(step.target).laplacian()
    yield "projection", "L0 − WWᵀ/γ0 is clipped and its diagonal reset, which is not the projection", clipped
    for *_, limit in iterate_projection_runs(step.target, corrected=False):
        yield "projection", _NO_CORRECTION, limit


def count_task_rows(problem: Problem) -> Array:
    """Return, for each row, the row count of its task."""
    return np.bincount(problem.data.index)[problem.data.index]


def _apply_to_positive_part(penalty: Penalty) -> Penalty:
    return CustomPenalty(lambda W: penalty.cvxpy(cp.pos(W))) if penalty.on == "W" else penalty


def _iterate_task_orders(problem: Problem) -> Iterator[Array]:
    """Yield the orders by first appearance and by label as text, where they differ from the sorted order."""
    first_rows = np.unique(problem.data.index, return_index=True)[1]
    for keys in (first_rows.tolist(), list(map(str, problem.tasks))):
        if len(keys) == problem.n_tasks and keys != sorted(keys):
            yield np.argsort(keys)


def _match_ranks(actual: Array, expected: Array) -> Array:
    """Return the permutation of `expected` that gives it the ranks of `actual`."""
    return np.argsort(expected)[np.argsort(np.argsort(actual))]


def _to_adjacency(L: Array) -> Array:
    return np.diag(L.diagonal()) - L
