"""A problem without its rows, which is what a model file keeps by default."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._utils.validation import (
    Array,
    MatrixLike,
    align_by_label,
    validate_array,
    validate_boolean,
    validate_float,
)
from .graphs.bounds import GraphBounds
from .graphs.graph import Graph, StoredGraph, as_graph
from .graphs.priors import Prior, build_prior_graph
from .loss_compiler import CompiledLoss
from .terms.constraints import Constraint
from .terms.losses import Loss, as_loss
from .terms.penalties import Penalty
from .terms.term import ComposedTerm, GraphTerm, merge_terms
from .terms.zero_loss import ZeroLoss


class Formulation:
    """The tasks, settings and terms of a `Problem`. `shape` is X's, and `graph` the prior's, if built."""

    tasks: Array  # The sorted labels, which order the rows of W and L.
    n_tasks: int
    n_rows: int
    n_features: int
    loss: Loss
    C: float
    gamma: float
    gamma0: float
    prior: Prior | MatrixLike | None
    prior_graph: StoredGraph
    constraints: tuple[Constraint, ...]
    penalties: tuple[Penalty, ...]
    intercept: bool

    def __init__(
        self,
        tasks: Array,
        shape: tuple[int, ...],
        loss: str | Loss | None,
        C: float,
        gamma: float,
        gamma0: float,
        prior: Prior | MatrixLike | None,
        constraints: Iterable[Constraint],
        penalties: Iterable[Penalty],
        intercept: bool = False,
        graph: StoredGraph | None = None,
    ) -> None:
        vars(self).update(
            tasks=tasks,
            n_tasks=len(tasks),
            n_rows=int(shape[0]),
            n_features=int(shape[1]),
            loss=ZeroLoss() if loss is None else as_loss(loss),
            C=validate_float("C", C),
            gamma=validate_float("gamma", gamma, zero=True),
            gamma0=validate_float("gamma0", gamma0, infinite=True),
            prior=prior,
            prior_graph=graph or build_prior_graph(prior, tasks),
            constraints=as_terms("constraints", constraints, Constraint),
            penalties=as_terms("penalties", penalties, Penalty),
            intercept=validate_boolean("intercept", intercept),
        )
        for constraint in self.constraints:
            constraint.check(tasks, self.n_features)
        if self.gamma == 0 and self.get_penalties("L"):
            raise ValueError("a penalty on L needs gamma > 0, or nothing ties L to the prior")

    def get_constraints(self, on: str) -> list[Constraint]:
        """Return the constraints on "W", "L" or "scores"."""
        return [constraint for constraint in self.constraints if constraint.on == on]

    def get_penalties(self, on: str) -> list[Penalty]:
        """Return the penalties on "W", "L" or "scores"."""
        return [penalty for penalty in self.penalties if penalty.on == on]

    def get_terms(self, on: str) -> list[Constraint | Penalty]:
        """Return the penalties, then the constraints, on "W", "L" or "scores"."""
        return [*self.get_penalties(on), *self.get_constraints(on)]

    def get_argument_shape(self, on: str) -> tuple[int, ...]:
        """Return the shape of "W", "L" or "scores"."""
        n = self.n_tasks
        return {"W": (n, self.n_features), "L": (n, n), "scores": (self.n_rows,)}[on]

    def get_conic_terms(self, block: str) -> list[Loss | Constraint | Penalty]:
        """Return the terms of the step for "W" or "L" that have no NumPy methods, and so need cones."""
        terms: list[Loss | Constraint | Penalty] = []
        terms += [term for term in self.get_terms(block) if not term.supports_fast_backend]
        if block == "W":
            terms += self.get_terms("scores")
            if not self.loss.supports_fast_backend:
                terms.append(self.loss)
        return terms

    def has_declared_terms(self, block: str) -> bool:
        """Return whether the step for "W" or "L" has a term that is known only by its CVXPY expression."""
        return bool(self.get_conic_terms(block)) or (block == "W" and isinstance(self.loss, CompiledLoss))

    @cached_property
    def composed_terms(self) -> list[ComposedTerm]:
        """The terms on W that have NumPy methods, each with the affine map of W that it acts on."""
        terms = [term for term in self.get_terms("W") if term.supports_fast_backend]
        return merge_terms([composed for term in terms for composed in term.split_composed_terms()])

    @property
    def is_coupled(self) -> bool:
        """Whether each block depends on the other. If not, one round is the whole fit."""
        return self.gamma > 0 and self.gamma0 < np.inf and self.n_tasks > 1

    @property
    def has_fixed_graph(self) -> bool:
        """Whether the graph is the prior for every W."""
        return self.gamma0 == np.inf and not self.get_constraints("L")

    @cached_property
    def graph_bounds(self) -> GraphBounds:
        """The bounds that the built-in terms on L impose."""
        bounds = GraphBounds(self.n_tasks)
        terms = [term for term in self.get_terms("L") if isinstance(term, GraphTerm)]
        for term in terms:
            term.tighten(bounds, self.tasks)
        if bounds.barrier and self.has_fixed_graph:
            bounds.max_degree = self.prior_graph.degrees
        if terms:
            bounds.check(self.tasks)
        return bounds

    @property
    def barrier(self) -> float:
        """The weight of −Σ log L_ii in the L-step, relative to ‖L − L*‖²/2."""
        return self.graph_bounds.barrier and self.graph_bounds.barrier / (self.gamma * self.gamma0)

    def as_weights(self, W: ArrayLike, name: str = "W") -> Array:
        """Return W as a finite (tasks, features) array."""
        return validate_array(name, align_by_label(name, W, self.tasks), (self.n_tasks, self.n_features))

    def as_graph(self, L: MatrixLike | Graph, name: str = "L") -> Graph:
        """Return the graph of a Laplacian on the tasks."""
        return as_graph(name, align_by_label(name, L, self.tasks, square=True), self.n_tasks)

    def compute_graph_cost(self, graph: Graph) -> float:
        """Return the terms in L only: γ γ0/2 ‖L − L0‖² + penalties."""
        cost = sum(penalty.evaluate_graph(graph) for penalty in self.get_penalties("L"))
        if self.gamma0 == np.inf:
            return cost
        degree_errors = graph.degrees - self.prior_graph.degrees
        squared_distance = float(degree_errors @ degree_errors) + graph.compute_squared_distance(
            self.prior_graph
        )
        return cost + self.gamma * self.gamma0 / 2 * squared_distance

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a Problem is immutable; use problem.replace({name}=...)")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        terms = "".join(f", {term!r}" for term in (*self.constraints, *self.penalties))
        if self.intercept:
            terms += ", intercept=True"
        return (
            f"Problem({self.n_tasks:,} tasks, {self.n_features:,} features, {self.n_rows:,} rows, "
            f"loss={self.loss!r}, C={self.C:g}, gamma={self.gamma:g}, gamma0={self.gamma0:g}{terms})"
        )


def as_terms(name: str, terms: object, kind: type) -> tuple[Any, ...]:
    """Return one constraint or penalty, several or None, as a tuple."""
    if terms is None:
        return ()
    items = tuple(terms) if isinstance(terms, Iterable) else (terms,)
    for term in items:
        if not isinstance(term, kind):
            hint = f'wrap a function in Custom{kind.__name__}(function, on="W" or "L")'
            raise TypeError(f"{name} must hold {kind.__name__} objects, not {term!r}; {hint}")
    return items
