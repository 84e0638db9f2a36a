"""Adapters for a user's terms: any class that is not exactly a built-in one, so subclasses too.

A `Declared` adapter exposes only the CVXPY expression, which defines the term. A `Prox` adapter adds the
user's NumPy methods, which only accelerate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._utils.expressions import cp, validate_constraints, validate_expression
from ..._utils.validation import Array
from ...errors import NotConvexError, TermMismatchError
from ..indicators import remove_indicators
from .constraints import Constraint
from .losses import Loss
from .penalties import Penalty
from .registry import TERM_CODECS, find_codec_name
from .term import Term
from .zero_loss import ZeroLoss

if TYPE_CHECKING:
    from ..formulation import Formulation


@dataclass(frozen=True, repr=False, eq=False)
class DeclaredLoss(Loss):
    """A loss without its NumPy derivatives."""

    source: Loss

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return validate_expression(self.source.cvxpy(y, z), z, y.shape, repr(self))

    def __repr__(self) -> str:
        return repr(self.source)


class _Declared[Source: Term](Term):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.on = source.on

    @contextmanager
    def name_term_in_errors(self, argument: cp.Expression) -> Iterator[None]:
        """Add the term and its argument to CVXPY's errors, whose usual cause is a wrong `on`."""
        try:
            yield
        except NotConvexError:
            raise
        except Exception as error:  # CVXPY raises the base class for some shapes.
            if repr(self) in str(error):
                raise
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(
                f"{self!r} failed on shape {argument.shape}, which on={self.on!r} selects: {error}\n"
                'Its one argument is W, (tasks, features), by default; L, (tasks, tasks), with on="L"; '
                'or the scores, (rows,), with on="scores".'
            ) from error

    def __repr__(self) -> str:
        return repr(self.source)


class DeclaredPenalty(_Declared[Penalty], Penalty):
    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        with self.name_term_in_errors(variable):
            return validate_expression(self.source.cvxpy(variable), variable, (), repr(self))


class DeclaredConstraint(_Declared[Constraint], Constraint):
    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        with self.name_term_in_errors(variable):
            return validate_constraints(self.source.cvxpy(variable, tasks), repr(self))


class _Prox(Term):
    source: Any

    def prox(self, W: Array, step: float) -> Array:
        result = np.asarray(self.source.prox(W.copy(), step))
        if result.shape != W.shape:
            raise TermMismatchError(
                f"{self!r}: its prox returns shape {result.shape} for a W of shape {W.shape}"
            )
        return result


class ProxPenalty(DeclaredPenalty, _Prox):
    def value(self, point: Array) -> float:
        return self.source.value(point)


class ProxConstraint(DeclaredConstraint, _Prox):
    pass


def is_builtin(term: object) -> bool:
    """Return whether `term` is exactly of a built-in class."""
    return type(term) is ZeroLoss or find_codec_name(type(term), TERM_CODECS) is not None


def declare_term(term: Term, use_prox: bool = False) -> Term:
    """Return a user's term in its adapter. A built-in or an adapted term is returned as it is."""
    if is_builtin(term) or isinstance(term, _Declared):
        return term
    use_prox = use_prox and term.on == "W" and term.supports_fast_backend
    if isinstance(term, Penalty):
        return ProxPenalty(term) if use_prox else DeclaredPenalty(term)
    assert isinstance(term, Constraint)
    return ProxConstraint(term) if use_prox else DeclaredConstraint(term)


def build_terms(
    problem: Formulation, arguments: dict[str, cp.Expression]
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Return the sum of the penalties, and the constraints, that act on the named `arguments`."""
    constraints = [
        constraint
        for term in problem.constraints
        if term.on in arguments
        for constraint in term.cvxpy(arguments[term.on], problem.tasks)
    ]
    block_ids = {variable.id for argument in arguments.values() for variable in argument.variables()}
    used_ids = {variable.id for constraint in constraints for variable in constraint.variables()}
    total = cp.Constant(0)
    for term in problem.penalties:
        if term.on in arguments:
            expression = term.cvxpy(arguments[term.on])
            auxiliary_ids = {variable.id for variable in expression.variables()} - block_ids
            if auxiliary_ids & used_ids:
                raise ValueError(
                    f"{term!r} shares a CVXPY variable with another term; state both in one penalty, "
                    "whose function returns (expression, constraints)"
                )
            used_ids |= auxiliary_ids
            total += cp.sum(expression)
    inner: list[cp.Constraint] = []
    total, *constraints = (remove_indicators(item, inner) for item in (total, *constraints))
    return total, [*inner, *constraints]


def check_separate_blocks(problem: Formulation) -> None:
    """Raise ValueError if a variable of the user's links the two steps, which solve for their own copies."""
    graph_terms = problem.get_conic_terms("L")
    if not graph_terms or not (problem.get_terms("W") or problem.get_terms("scores")):
        return
    blocks = (
        {"W": cp.Variable((problem.n_tasks, problem.n_features)), "scores": cp.Variable(problem.n_rows)},
        {"L": cp.Variable((problem.n_tasks, problem.n_tasks), symmetric=True)},
    )
    variable_ids = []
    for arguments in blocks:
        penalty, constraints = build_terms(problem, arguments)
        variable_ids.append(
            {variable.id for item in (penalty, *constraints) for variable in item.variables()}
        )
    if set.intersection(*variable_ids):
        names = " or ".join(map(repr, graph_terms))
        raise ValueError(
            f"{names} shares a CVXPY variable with a term on W or the scores, which is not supported"
        )
