"""A second implementation of each built-in term, for the certificates and the reference.

The fast path computes with a term's own methods. A fault in one would pass unnoticed if the certificate
called it too, so `define_problem` swaps each term for a subclass that overrides all its numerics. The tests
check these subclasses against the CVXPY expressions.
"""

from dataclasses import fields
from typing import Any

from ...modeling import Problem
from .categorical import Multinomial, Ordinal
from .graph_terms import GRAPH_DEFINITIONS
from .losses import LOSS_DEFINITIONS
from .weight_terms import WEIGHT_DEFINITIONS

DEFINITIONS = {
    definition.__bases__[-1]: definition
    for definition in (*LOSS_DEFINITIONS, Multinomial, Ordinal, *WEIGHT_DEFINITIONS, *GRAPH_DEFINITIONS)
}


def define_problem(problem: Problem) -> Problem:
    """Return `problem` with each built-in term replaced by its second implementation."""
    return problem.replace(
        loss=_define_term(problem.loss),
        constraints=[term.transform_term(_define_term) for term in problem.constraints],
        penalties=[term.transform_term(_define_term) for term in problem.penalties],
    )


def is_definition(term: object) -> bool:
    """Return whether `term` is a second implementation that also runs on `Decimal`."""
    return type(term) in DEFINITIONS.values() and type(term) not in (Multinomial, Ordinal)


def _define_term(term: Any) -> Any:
    definition = DEFINITIONS.get(type(term))
    if definition is None:
        return term
    return definition(*(getattr(term, field.name) for field in fields(term) if field.init))
