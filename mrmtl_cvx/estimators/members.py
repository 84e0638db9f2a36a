"""The certified fits whose coefficients an estimator averages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from .._utils.display import Table
from .._utils.validation import Array
from ..errors import NoRowsError
from ..modeling import Formulation
from ..modeling.terms.mapped import MappedConstraint, MappedPenalty
from ..optimization.solution import Solution
from .preprocessing.transform import CoefficientTransform

FORMULATION_SETTINGS = ("loss", "C", "gamma", "gamma0", "prior", "constraints", "penalties", "intercept")
PUBLIC_SOLUTION_FIELDS = ("certificate", "history", "changes", "backends", "seconds", "starts")


def raise_redacted_error(name: str) -> NoReturn:
    raise NoRowsError(
        f"this model was saved without its training rows, so it has no {name}; "
        "save one with mr.save(model, path, data=True) or `mrmtl fit --with-data`"
    )


class RedactedSolution(Solution):
    """A `Solution` without its weights, from which stationarity would recover the training targets."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update({name: value for name, value in fields.items() if value is not None})

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("problem", "weights", "intercepts", "graph", "edges", "laplacian"):
            raise_redacted_error(f"member {name}")
        raise AttributeError(name)

    def table(self) -> Table:
        return super().table() if "graph" in vars(self) else self.certificate.table()


@dataclass(frozen=True, eq=False, repr=False)
class Member:
    """One fit of a blend.

    Attributes:
        weight: its fraction of the estimator's coefficients.
        params: its settings, as in `best_params_`.
        scaling: the map from its problem's weights to its coefficients; None if it was saved without rows.
        solution: its problem, weights, graph and certificate.
    """

    weight: float
    params: dict[str, str | bool | float]
    scaling: CoefficientTransform | None
    solution: Solution

    def get_transform(self) -> CoefficientTransform:
        return self.scaling or raise_redacted_error("member scaling")

    def compute_coefficients(self) -> Array:
        """Return (outputs, tasks, features + 1) coefficients in the user's units, the intercept last."""
        terms = self.solution.formulation.get_terms("W")
        user_terms = [term.term for term in terms if isinstance(term, MappedConstraint | MappedPenalty)]
        return self.get_transform().compute_coefficients(self.solution.weights, user_terms)

    def remove_private_state(self, keep_graph: bool) -> Self:
        """Return the member without its rows, weights and per-task transform."""
        problem = self.solution.formulation
        settings = {name: getattr(problem, name) for name in FORMULATION_SETTINGS}
        for name in ("constraints", "penalties"):
            settings[name] = [
                replace(term, maps=()) if isinstance(term, MappedConstraint | MappedPenalty) else term
                for term in settings[name]
            ]
        shape = problem.n_rows, problem.n_features
        solution = RedactedSolution(
            formulation=Formulation(problem.tasks, shape, **settings, graph=problem.prior_graph),
            graph=self.solution.graph if keep_graph else None,
            **{name: getattr(self.solution, name) for name in PUBLIC_SOLUTION_FIELDS},
        )
        return replace(self, scaling=None, solution=solution)

    def __repr__(self) -> str:
        return f"Member(weight={self.weight:.3g}, params={self.params})"


def average_coefficients(members: Sequence[Member], coefficients: Sequence[Array]) -> Array:
    """Return the weighted mean of one array per member. A common value, such as a bound, stays exact."""
    differences = np.subtract(coefficients, coefficients[0])
    return coefficients[0] + np.tensordot([member.weight for member in members], differences, 1)
