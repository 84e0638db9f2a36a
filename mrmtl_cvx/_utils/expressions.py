"""CVXPY, imported on first use, and validation of the expressions that users write with it."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from ..errors import NotConvexError


class _LazyCvxpy:
    """A proxy for the module, which takes longer to import than most fits take to run."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module("cvxpy"), name)


if TYPE_CHECKING:
    import cvxpy as cp
else:
    cp = _LazyCvxpy()


def describe_function(function: Callable[..., object]) -> str:
    """Return a function's name, with its line number if it is a lambda."""
    name = getattr(function, "__name__", repr(function))
    return f"<lambda> on line {function.__code__.co_firstlineno}" if name == "<lambda>" else name


def infer_argument_name(function: Callable[..., object]) -> str:
    """Return "W", the default of `on`, or raise ValueError if the function's parameter names another block.

    Shapes do not reveal a missing `on` if the function accepts any shape, or if W is square.
    """
    parameter = next(iter(inspect.signature(function).parameters), "")
    if parameter in ("L", "scores"):
        raise ValueError(
            f"{describe_function(function)} names its parameter {parameter}, but terms act on W by "
            f'default; pass on="{parameter}", or on="W" if that is intended'
        )
    return "W"


def validate_expression(
    expression: object, argument: cp.Expression, shape: tuple[int, ...], term_name: str
) -> cp.Expression:
    """Return `expression` if it is convex and has `shape`. Only a scalar may create variables."""
    if not isinstance(expression, cp.Expression):
        raise TypeError(f"{term_name} must return a CVXPY expression, not {type(expression).__name__}")
    if shape and expression.shape != shape:
        raise ValueError(
            f"the loss {term_name} must be elementwise and return one value per row, "
            f"shape {shape}, not shape {expression.shape}"
        )
    if shape and len(expression.variables()) > len(argument.variables()):
        raise ValueError(f"the loss {term_name} creates a CVXPY variable, which only other terms may do")
    if not shape and expression.size != 1:
        raise ValueError(f"{term_name} must return a scalar, not shape {expression.shape}")
    if not expression.is_convex():
        raise NotConvexError(f"{term_name} is not convex by CVXPY's rules (DCP)")
    _check_leaves(expression, term_name)
    return expression


def validate_constraints(constraints: object, term_name: str) -> list[cp.Constraint]:
    """Return one constraint or several as a list, if each is convex."""
    items: list[cp.Constraint] = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
    for constraint in items:
        if not isinstance(constraint, cp.Constraint):
            raise TypeError(f"{term_name} must return a CVXPY constraint or a list of them")
        if not constraint.is_dcp():
            raise NotConvexError(f"{term_name} is not convex by CVXPY's rules (DCP)")
        _check_leaves(constraint, term_name)
    return items


def _check_leaves(expression: cp.Expression | cp.Constraint, term_name: str) -> None:
    for variable in expression.variables():
        if variable.attributes["boolean"] or variable.attributes["integer"]:
            kind = "Boolean" if variable.attributes["boolean"] else "integer"
            raise NotConvexError(f"{term_name} is not convex: it has the {kind} variable {variable.name()}")
    for parameter in expression.parameters():
        if parameter.value is None:
            raise ValueError(f"{term_name} has the parameter {parameter.name()}, whose value is not set")
