"""The violation of the constraints on W or L, in a measure that no choice of units can shrink."""

import numpy as np

from ..._utils.expressions import cp
from ..._utils.solvers import run_solver
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.constraints import Constraint
from ...modeling.terms.declared import build_terms

ROUNDING_ERROR = 64 * np.finfo(float).eps  # Relative to the numbers that form a violation.
PROBE_LENGTH = 1e-4  # Of the random moves that estimate a constraint's slope, relative to typical entries.
SOLVER_ERROR = 1e-10  # Of the value of a linear objective.
PROBE_COUNT = 4


def measure_weight_infeasibility(problem: Problem, W: Array, scores: Array, norm: float) -> float:
    """Return the largest move that a constraint requires, relative to its bound or to a typical weight.

    A large feature's weights are tiny and still decide the predictions, so its typical weight is tiny too.
    """
    if not problem.constraints:
        return 0.0
    sizes = problem.data.column_rms
    effect = float(np.linalg.norm(W * sizes)) or norm * sizes.min(where=sizes > 0, initial=1)
    typical = np.broadcast_to(effect / np.maximum(sizes, effect / norm), W.shape)
    violations = [0.0]
    for constraint in problem.get_constraints("scores"):
        violations.append(_measure_by_probing(constraint, problem, scores, np.abs(scores).max() + effect))
    for constraint in problem.get_constraints("W"):
        if not constraint.supports_fast_backend:
            violations.append(_measure_by_probing(constraint, problem, W, typical))
            continue
        for term, image in constraint.split_composed_terms():
            U = image(W)
            nearest = term.prox(U, 1.0)
            move = np.maximum(np.abs(U - nearest) - ROUNDING_ERROR * image.compute_magnitude(W), 0)
            size = image.compute_magnitude(typical)
            violations.append((move / np.where(nearest != 0, np.minimum(size, np.abs(nearest)), size)).max())
    return float(max(violations))


def measure_graph_infeasibility(problem: Problem, graph: Graph, norm: float) -> float:
    """Return the largest violation, relative to its bound, or to `norm` where that is zero."""
    bounds = problem.graph_bounds
    violations = [0.0]

    def measure_violation(values: Array, lower: Array | float, upper: Array | float) -> Array:
        nearest = values.clip(lower, upper)
        return np.abs(values - nearest) / np.where(nearest > 0, nearest, norm)

    if bounds.limits_edges:
        for rows, columns, weights in graph.iterate_full_strips():
            violations.append(np.triu(measure_violation(weights, *bounds.get_block(rows, columns)), 1).max())
    if bounds.limits_degrees:
        violations.append(measure_violation(graph.degrees, bounds.min_degree, bounds.max_degree).max())
    if bounds.total:
        violations.append(abs(graph.degrees.sum() / bounds.total - 1))
    if bounds.barrier and graph.degrees.min() <= 0:
        violations.append(np.inf)
    for constraint in problem.get_constraints("L"):
        if not constraint.supports_fast_backend:
            violations.append(_measure_by_probing(constraint, problem, graph.laplacian(), norm))
    if problem.get_conic_terms("L") and (
        problem.gamma == 0 or problem.n_tasks == 1
    ):  # No distance is bounded.
        violations.append(_measure_by_projection(problem, graph.laplacian()) / norm)
    return float(max(violations))


def _measure_by_projection(problem: Problem, L: Array) -> float:
    """Return the largest change in an entry of L that constraints with variables of their own require."""
    variable = cp.Variable(L.shape, symmetric=True)
    model = cp.Problem(cp.Minimize(cp.max(cp.abs(variable - L))), build_terms(problem, {"L": variable})[1])
    if len(model.variables()) == 1:
        return 0.0
    return max(float(model.value) - SOLVER_ERROR, 0) if run_solver(model, "CLARABEL") else np.inf


@np.errstate(all="ignore")
def _measure_by_probing(
    constraint: Constraint, problem: Problem, point: Array, typical: Array | float
) -> float:
    """Return the largest violation of a declared constraint over its slope, in units of `typical`.

    A constraint with variables of its own has no value at a point. Only the distance bound covers it.
    """
    variable = cp.Variable(point.shape)
    items = constraint.cvxpy(variable, problem.tasks)
    items = [item for item in items if all(other is variable for other in item.variables())]

    def compute_residuals(value: Array) -> Array:
        variable.value = value
        return np.concatenate([np.zeros(1), *(np.ravel(_compute_residual(item)) for item in items)])

    residuals = compute_residuals(point)
    is_violated = residuals > 0
    if not is_violated.any():
        return 0.0
    moves = PROBE_LENGTH * typical * np.random.default_rng(0).normal(size=(PROBE_COUNT, *point.shape))
    changes = [np.abs(compute_residuals(point + move) - residuals) for move in (*moves, *-moves)]
    slopes = np.fmax.reduce(changes) / PROBE_LENGTH
    return float(np.nan_to_num(residuals / slopes, nan=np.inf, posinf=np.inf)[is_violated].max())


def _compute_residual(constraint: cp.Constraint) -> Array:
    """Return values that are positive where violated, entry by entry if the constraint has entries."""
    if isinstance(constraint, cp.constraints.Inequality):
        return constraint.expr.value
    if isinstance(constraint, cp.constraints.Equality):
        return np.abs(constraint.expr.value)
    return constraint.violation()
