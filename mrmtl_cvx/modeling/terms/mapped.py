"""A term that acts on affine maps of W, such as the coefficients that an estimator's weights represent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import scipy.sparse as sp

from ..._utils.expressions import cp
from ..._utils.validation import Array, is_sparse
from .affine import RowMap
from .constraints import Constraint
from .penalties import Penalty
from .term import ComposedTerm, Term


@dataclass(frozen=True, repr=False, eq=False)
class MappedTerm[Inner: Term](Term):
    """The sum of `term` over the images of W."""

    term: Inner
    maps: tuple[RowMap, ...]

    @property
    def supports_fast_backend(self) -> bool:
        return self.term.supports_fast_backend

    def split_composed_terms(self) -> list[ComposedTerm]:
        return [
            ComposedTerm(term, inner.compose_after(outer))
            for outer in self.maps
            for term, inner in self.term.split_composed_terms()
        ]

    def transform_term(self, transform: Callable[[Term], Term]) -> Term:
        term = cast(Inner, self.term.transform_term(transform))
        return self if term is self.term else type(self)(term, self.maps)

    def __repr__(self) -> str:
        return f"{self.term!r} on the coefficients"


class MappedConstraint(MappedTerm[Constraint], Constraint):
    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        return [item for image in self.maps for item in self.term.cvxpy(image.cvxpy(variable), tasks)]


class MappedPenalty(MappedTerm[Penalty], Penalty):
    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return sum(self.term.cvxpy(image.cvxpy(variable)) for image in self.maps)

    def value(self, point: Array) -> float:
        return sum(self.term.value(image(point)) for image in self.maps)


def remove_maps(term: Term) -> Term:
    """Return the user's term that `term` applies to images of W, or `term` itself."""
    return term.term if isinstance(term, MappedTerm) else term


def restrict_to_features(composed: ComposedTerm, features: Array) -> tuple[Term, Array] | None:
    """Return a term on the given features only, and the columns of its image that they determine.

    The result is None unless the other features, at zero, drop out of the term.
    """
    term, image = composed
    if not isinstance(image, RowMap):
        restricted = term.restrict_to_features(features)
        return (restricted, features) if restricted else None
    if not is_sparse(image.matrix) or image.offset.any():
        return None
    matrix = sp.csr_array(image.matrix)[features]
    columns = np.unique(matrix.nonzero()[1])
    maps = (RowMap(matrix[:, columns], image.scale, image.offset[:, columns]),)
    restricted = term.restrict_to_features(columns)
    if isinstance(restricted, Penalty):
        return MappedPenalty(restricted, maps), columns
    if isinstance(restricted, Constraint):
        return MappedConstraint(restricted, maps), columns
    return None
