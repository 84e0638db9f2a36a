"""The result of a fit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._utils.display import Table, Tabular
from .._utils.validation import (
    Array,
    Label,
    MatrixLike,
    encode_labels,
    find_task_indices,
    validate_array,
    validate_matrix,
)
from ..errors import NoRowsError
from ..modeling import Formulation, Problem
from ..modeling.data import compute_row_products
from ..modeling.graphs.edges import Edges
from ..modeling.graphs.graph import Graph
from ..modeling.terms.losses import Loss
from .certificates import Certificate

type Dual = Array | list[Dual]


class StationaryPoint(NamedTuple):
    """A stationary point found by the multistart search.

    Attributes:
        start: the name of the first start that converged to it.
        objective: its objective value.
        distance: the relative Frobenius distance from its W to the W of the returned fit.
    """

    start: str
    objective: float
    distance: float


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Tabular):
    """A fit of a problem.

    Attributes:
        formulation: the solved model. It is `problem`, unless the fit was saved without training rows.
        weights: W, with one row for each of `problem.tasks`.
        graph: the learned graph; see `edges` and `laplacian`.
        certificate: whether (W, L) is stationary, with the distance of each block to its optimum.
        history: the objective after each round of the best run.
        changes: the estimated change in W in each round, relative to its norm.
        backends: the name of the backend of each block, under the keys "W" and "L".
        seconds: the wall-clock time of the fit.
        intercepts: one for each task; zero unless the problem has `intercept=True`.
        starts: the distinct stationary points found, in order of increasing objective.
        recorded_terms: the user's terms as data, with the values that their parameters had in the fit.
    """

    formulation: Formulation
    weights: Array
    graph: Graph
    certificate: Certificate
    history: Array
    changes: Array
    backends: dict[str, str]
    seconds: float
    intercepts: Array
    starts: tuple[StationaryPoint, ...]
    recorded_terms: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def problem(self) -> Problem:
        """The problem with its training rows. Raises `NoRowsError` if it was saved without them."""
        if not isinstance(self.formulation, Problem):
            raise NoRowsError(
                "this model was saved without its training rows, so it has no problem; "
                "save one with mr.save(model, path, data=True) or `mrmtl fit --with-data`"
            )
        return self.formulation

    @property
    def recorded_problem(self) -> Problem:
        """`problem` with `recorded_terms`. Later changes to a parameter or a closure do not affect it."""
        problem = self.problem
        return problem.replace(**self.recorded_terms) if self.recorded_terms else problem

    @cached_property
    def loss(self) -> Loss:
        """The problem's loss, with any free parameters at their fitted values, as in `loss.thresholds`."""
        problem = self.formulation
        if problem.loss.is_elementwise or not isinstance(problem, Problem):
            return problem.loss
        return problem.loss.fix_parameters(problem.y, problem.scores(self.weights, self.intercepts))

    def predict(self, X: MatrixLike, task: Iterable[Label] | Label, offset: ArrayLike | None = None) -> Array:
        """Predict new rows, through the loss's inverse link and with the tasks' intercepts.

        Args:
            X: (rows, features), dense or SciPy-sparse.
            task: the label of each row, or one label for all of them.
            offset: a known part of each row's score, as in `Problem` or `Problem.from_classes`.

        Returns:
            An array of shape (rows,): the mean, such as the probability of +1, or without a link the score.
            Under the multinomial and ordinal losses, the probabilities, of shape (rows, classes).

        Raises:
            ValueError: a shape is wrong, a value is not finite, or a label is not one of `problem.tasks`.
        """
        problem = self.formulation
        output_count = getattr(self.loss, "n_classes", 1)
        X = validate_matrix("X", X, (None, problem.n_features // output_count))
        row_count = X.shape[0]
        if isinstance(task, str) or not isinstance(task, Iterable):
            task = [task] * row_count
        labels, index = encode_labels("task", task)
        if len(index) != row_count:
            raise ValueError(f"task must have a label for each of the {row_count} rows, not {len(index)}")
        index = find_task_indices("task", labels, problem.tasks)[index]
        scores = np.array([compute_row_products(X, W, index) for W in np.hsplit(self.weights, output_count)])
        scores += self.intercepts[index]
        if offset is not None:
            scores += validate_array("offset", offset, scores.T.shape if output_count > 1 else (row_count,)).T
        responses = self.loss.compute_responses(scores)
        return responses[0] if len(responses) == 1 else responses.T

    @cached_property
    def duals(self) -> list[Dual]:
        """The Lagrange multipliers of each of `problem.constraints`, computed by CVXPY on first access.

        An entry is the `dual_value` of the term's CVXPY constraint, or a list if it has several, such as a
        lower and an upper bound. Relaxing a constraint by ε lowers `objective` by about ε times its dual.
        """
        from .duals import compute_duals

        return compute_duals(self.recorded_problem, self.weights, self.graph)

    @property
    def objective(self) -> float:
        """The objective at the fit's W and L."""
        return float(self.history[-1])

    @cached_property
    def laplacian(self) -> Array:
        """L as a dense array, computed on first access."""
        return self.graph.laplacian()

    @cached_property
    def edges(self) -> Edges:
        """The edges as (label, label, weight), with `strongest`, `neighbours` and `components`."""
        return Edges(self.graph, self.formulation.tasks)

    def table(self) -> Table:
        n = self.formulation.n_tasks
        rows = [
            ("objective", f"{self.objective:.10g}"),
            ("edges", f"{len(self.edges):,} of {n * (n - 1) // 2:,} pairs"),
            ("rounds", f"{len(self.history):,} in {self.seconds:.3g} s"),
            ("backends", f"W-step {self.backends['W']}, L-step {self.backends['L']}"),
            ("certificate", self.certificate.reason or self.certificate.verdict),
        ]
        if len(self.starts) > 1:
            extremes = (self.starts[1], self.starts[-1])
            objective_range = " to ".join(dict.fromkeys(f"{point.objective:.6g}" for point in extremes))
            rows.append(("other points met", f"{len(self.starts) - 1}, with objective {objective_range}"))
        return Table(f"Solution of {self.formulation!r}", (), rows)
