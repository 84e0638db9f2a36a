"""Tests of whether the terms make a step infeasible or unbounded."""

from copy import replace

import numpy as np

from .._utils.display import format_term
from .._utils.expressions import cp
from .._utils.solvers import run_solver
from .graphs.bounds import make_infeasible_error
from .problem import Problem
from .step_models import StepModel, build_graph_model, build_weight_model
from .terms.term import Term

MIN_MARGIN = 1e-8  # A point no deeper than this inside a domain is on its boundary, to a solver's accuracy.
MAX_BOUND_VIOLATION = 1e-6  # Relative. Projecting through an ill-conditioned affine map can leave this much.


def check_step_terms(problem: Problem, block: str) -> None:
    """Raise `InfeasibleError` or ValueError if the terms of a step leave it without a solution."""
    check_step_feasibility(problem, block)
    for penalty in _select_terms(problem.penalties, block):
        model = _build_model(problem.replace(penalties=[penalty]), block)
        ridge = sum(cp.sum_squares(variable) for variable in model.variables)
        regularised = replace(model, objective=model.objective + ridge).build_problem()
        run_solver(regularised, "CLARABEL")
        if "unbounded" in str(regularised.status):
            raise ValueError(f"{penalty!r} is unbounded below in a variable that it creates")


def check_step_feasibility(problem: Problem, block: str) -> None:
    """Raise `InfeasibleError` if no point satisfies the constraints and lies in the penalties' domains.

    The model has no objective, since a badly scaled one can make a solver report infeasibility.
    """
    model = _build_model(problem, block)
    limits = [*model.constraints, *(limit for limit in _find_domain(model.objective) if limit.is_dcp())]
    if not limits:
        return
    feasibility = replace(model, objective=cp.Constant(0), constraints=limits).build_ordered_problem()
    if not run_solver(feasibility, "CLARABEL") and "infeasible" in str(feasibility.status):
        terms = _select_terms((*problem.constraints, *problem.penalties), block)
        raise make_infeasible_error(f"no {block} satisfies {' and '.join(map(format_term, terms))}")


def check_barriers(problem: Problem, block: str) -> None:
    """Raise `InfeasibleError` if the constraints allow only points where a penalty is infinite.

    Solvers do not report that as infeasible; they fail to converge.
    """
    if _select_terms(problem.constraints, block):
        for penalty in _select_terms(problem.penalties, block):
            model = _build_model(problem.replace(penalties=[penalty]), block)
            if _is_infinite_on_boundary(model.objective, [*model.structure, *model.constraints]):
                raise make_infeasible_error(f"{penalty!r} is infinite at every {block} that satisfies them")


def check_bounds_intersect(problem: Problem) -> None:
    """Raise `InfeasibleError` unless the entrywise bounds on W intersect, by projecting onto each."""
    bounds = [
        composed
        for constraint in problem.get_constraints("W")
        for composed in constraint.split_composed_terms()
        if not composed.term.coupled_axes
    ]
    if len(bounds) < 2:
        return
    W = np.zeros((problem.n_tasks, problem.n_features))
    for term, affine_map in bounds:
        W = affine_map.move_to_image(W, term.prox(affine_map(W), 1.0))
    for term, affine_map in bounds:
        violation = np.abs(term.prox(affine_map(W), 1.0) - affine_map(W))
        if (violation > MAX_BOUND_VIOLATION * affine_map.compute_magnitude(W)).any():
            raise make_infeasible_error("the bounds on W do not intersect")


def _find_domain(expression: cp.Expression) -> list[cp.Constraint]:
    """Return `expression.domain`, which CVXPY cannot evaluate if the expression contains an indicator."""
    if isinstance(expression, cp.transforms.indicator):
        return list(expression.args)
    try:
        return list(expression.domain)
    except TypeError:
        return [limit for argument in expression.args for limit in _find_domain(argument)]


def _select_terms[Kind: Term](terms: tuple[Kind, ...], block: str) -> list[Kind]:
    return [term for term in terms if (term.on == "L") == (block == "L")]


def _build_model(problem: Problem, block: str) -> StepModel:
    if block == "L":
        return build_graph_model(problem.prior_graph.degrees, None, problem, penalty_weight=1.0)
    return build_weight_model(problem, None, include_loss=False)


def _is_infinite_on_boundary(penalty: cp.Expression, constraints: list[cp.Constraint]) -> bool:
    """Return whether the constraints touch the penalty's domain only where a barrier is infinite."""
    limits = [limit for limit in _find_domain(penalty) if isinstance(limit, cp.constraints.Inequality)]
    if not limits:
        return False
    margin = cp.Variable()
    interior = [margin <= 1, *constraints, *(limit.expr + margin <= 0 for limit in limits)]
    model = cp.Problem(cp.Maximize(margin), interior)
    if not (model.is_dcp() and run_solver(model, "CLARABEL") and margin.value < MIN_MARGIN):
        return False
    for variable in model.variables():
        variable.value = np.round(variable.value / MIN_MARGIN, -1) * MIN_MARGIN
    with np.errstate(all="ignore"):
        return penalty.value is not None and not np.isfinite(penalty.value)
