"""Finds which terms of an infeasible problem are in conflict."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from .._utils.display import format_term
from ..errors import InfeasibleError
from ..modeling import Problem
from ..modeling.diagnostics import check_barriers, check_bounds_intersect, check_step_feasibility
from ..modeling.graphs.feasibility import check_feasibility
from ..modeling.terms.term import Term
from .fast.domain import check_domain_feasibility
from .preparation import PreparedProblem

type TermKey = tuple[str, int]  # "constraints" or "penalties", and an index into that argument.


def name_conflicts[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function of a problem, so that its `InfeasibleError` names the terms in conflict."""

    @wraps(function)
    def run_function(problem: Problem, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(problem, *args, **kwargs)
        except InfeasibleError as error:
            original = error
        # The search runs outside the handler, or each solver failure would be chained to `original`.
        raise find_conflict(problem) or original

    return cast(Function, run_function)


def find_conflict(problem: Problem) -> InfeasibleError | None:
    """Return the error of an irreducible infeasible subset of the terms, or None if none is detected.

    This is the deletion filter of Chinneck and Dravnieks (1991), with one feasibility problem per term.
    """
    terms: dict[TermKey, Term] = {
        (argument, index): term
        for argument in ("penalties", "constraints")
        for index, term in enumerate(getattr(problem, argument))
    }
    for block in ("L", "W"):
        subset = {key: term for key, term in terms.items() if (term.on == "L") == (block == "L")}
        cause = _find_cause(problem, block, subset)
        if cause is None:
            continue
        for key in list(subset):
            others = {other: term for other, term in subset.items() if other != key}
            remaining_cause = _find_cause(problem, block, others)
            if remaining_cause is not None:
                subset = others
                cause = remaining_cause
        lines = [f"  {argument}[{index}] = {format_term(term)}" for (argument, index), term in subset.items()]
        return InfeasibleError("\n".join([f"{cause}. In conflict:", *lines]) if lines else cause)
    return None


def _find_cause(problem: Problem, block: str, terms: dict[TermKey, Term]) -> str | None:
    """Return why `block` has no feasible value under only `terms`, or None if it has one."""
    arguments: dict[str, list[Term]] = {"constraints": [], "penalties": []}
    for (argument, _), term in terms.items():
        arguments[argument].append(term)
    # Without constraints on L, an infinite gamma0 would fix the graph, so deleting one could add a conflict.
    gamma0 = problem.gamma0 if problem.has_fixed_graph else 1.0
    variant = PreparedProblem(problem.replace(gamma0=gamma0, **arguments)).declared
    try:
        if block == "L":
            check_feasibility(variant.graph_bounds)
        else:
            check_bounds_intersect(variant)
            check_domain_feasibility(variant)
        if block == "W" or variant.get_conic_terms("L"):
            check_step_feasibility(variant, block)
            check_barriers(variant, block)
    except InfeasibleError as error:
        return str(error)
    return None
