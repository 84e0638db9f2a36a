"""Constraints inside an expression, from `indicator` and `partial_optimize`, as constraints of the model.

CVXPY 1.10 selects its cone reductions by the model's own constraints. Left inside an expression, a
semidefinite constraint is compiled with the wrong size, and a rotated second-order cone is dropped.
"""

from typing import Any

from .._utils.expressions import cp


def inline_partial_problem(expression: Any) -> cp.Expression:
    """A term's own variables are minimised out, so `partial_optimize` is its objective plus an indicator."""
    problem = expression.args[0]
    if not problem.constraints:
        return problem.objective.expr
    indicator = cp.transforms.indicator(problem.constraints)
    return problem.objective.expr + (indicator if isinstance(problem.objective, cp.Minimize) else -indicator)


def remove_indicators(item: Any, constraints: list[cp.Constraint]) -> Any:
    """Return an expression or a constraint without its indicators, and append theirs to `constraints`."""
    if type(item).__name__ == "PartialProblem":
        return remove_indicators(inline_partial_problem(item), constraints)
    arguments = [remove_indicators(argument, constraints) for argument in item.args]
    if isinstance(item, cp.transforms.indicator):
        constraints += arguments
        return cp.Constant(0)
    return item if all(new is old for new, old in zip(arguments, item.args)) else item.copy(arguments)
