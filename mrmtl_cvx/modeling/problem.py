"""The MRMTL problem: its data, its settings and its objective."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from .._utils.display import format_printable
from .._utils.validation import (
    Array,
    Label,
    Matrix,
    MatrixLike,
    align_by_label,
    encode_labels,
    is_sparse,
    to_float_array,
    validate_array,
    validate_matrix,
)
from .data import Data
from .formula import convert_to_latex, list_formula_lines
from .formulation import Formulation
from .graphs.graph import Graph
from .graphs.priors import Prior
from .intercepts import compute_best_intercepts, require_bounded
from .outputs import OutputData, OutputFeatures
from .score_intercepts import solve_score_intercepts
from .shared_data import SharedData
from .terms.constraints import Constraint
from .terms.losses import Loss
from .terms.penalties import Penalty
from .terms.recorded import record_terms

DATA_ARGUMENTS = ("X", "y", "task", "sample_weight", "offset", "tasks")
MODEL_ARGUMENTS = ("loss", "C", "gamma", "gamma0", "prior", "constraints", "penalties", "intercept")


class Problem(Formulation):
    """The data and settings of one fit. With W as (tasks, features) and L a graph Laplacian:

        minimise C Σ ω ℓ(y, w_task · x) + ‖W‖² + γ (tr(Wᵀ L W) + γ0/2 ‖L − L0‖²)

    There is no hidden intercept, scaling or averaging. A problem is immutable; see `replace`.

    Args:
        X: (rows, features), dense or SciPy-sparse.
        y: one target a row.
        task: one label a row, in any order. The sorted labels, `tasks`, order the rows of W and L.
        loss: a name or a `Loss`. None means no row loss, for an objective given by terms on the scores.
        C: the weight of the loss.
        gamma: the weight of the graph; 0 is single-task learning.
        gamma0: the pull of the graph towards the prior; infinity fixes it there.
        sample_weight: ω, one non-negative weight a row.
        prior: L0, as a `Prior` or a Laplacian matrix. The default is the complete graph.
        constraints: a list of `Constraint` objects, on W, L or the scores.
        penalties: a list of `Penalty` objects, which are added to the objective.
        offset: a known part of each row's prediction, such as a log exposure, added to w_task · x.
        intercept: whether each task has a free intercept, outside the ridge, the graph and all terms.
        tasks: all the labels, if some tasks have no rows. The graph alone determines their weights.

    Each argument is also an attribute, as are `n_tasks`, `n_features` and `n_rows`.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: an argument has the wrong shape, or a value that is not finite or out of range.
    """

    data: Data

    def __init__(
        self,
        X: MatrixLike | OutputFeatures | Data,
        y: ArrayLike,
        task: Iterable[Label],
        loss: str | Loss | None = "squared",
        C: float = 1.0,
        gamma: float = 1.0,
        gamma0: float = 1.0,
        sample_weight: ArrayLike | None = None,
        prior: Prior | MatrixLike | None = None,
        constraints: Iterable[Constraint] = (),
        penalties: Iterable[Penalty] = (),
        offset: ArrayLike | None = None,
        intercept: bool = False,
        tasks: Iterable[Label] | None = None,
    ) -> None:
        data: Data
        if isinstance(X, Data):
            data = X
        elif isinstance(X, OutputFeatures):
            data = OutputData(X, y, task, sample_weight, offset, tasks)
        else:
            data = Data(X, y, task, sample_weight, offset, tasks)
        self._initialize(
            data, loss, C, gamma, gamma0, copy.deepcopy(prior), constraints, penalties, intercept
        )

    def _initialize(self, data: Data, *settings: Any) -> None:
        vars(self)["data"] = data
        super().__init__(data.tasks, data.shape, *settings)
        self.loss.check_targets(data.y)
        vars(self)["loss"] = self.loss.bind_rows(data.y, data.weight)
        if self.intercept and not self.get_terms("scores"):
            require_bounded(self.loss, data)

    @classmethod
    def from_tasks(
        cls,
        Xs: Sequence[MatrixLike],
        ys: Sequence[ArrayLike],
        tasks: Iterable[Label] | None = None,
        **settings: Any,
    ) -> Self:
        """Create a problem from separate arrays for each task.

        Args:
            Xs: for each task, a dense or sparse matrix of shape (rows, features).
            ys: for each task, its targets, of shape (rows,) or (rows, 1).
            tasks: one distinct label for each task. The default is 0, 1, 2, ...
            **settings: other arguments of `Problem`. `sample_weight` and `offset` are given like `ys`.

        Returns:
            The problem, with the tasks' rows concatenated in the given order.

        Raises:
            ValueError: a task has no rows, or the lengths, columns or labels are inconsistent.
        """
        labels = _validate_labels(tasks, len(Xs))
        if len({tuple(X.columns) for X in Xs if hasattr(X, "columns")}) > 1:
            raise ValueError("the X of each task must have the same columns in the same order")
        blocks = [validate_matrix(f"X of task {label!r}", X) for label, X in zip(labels, Xs)]
        row_counts = [X.shape[0] for X in blocks]
        feature_count = blocks[0].shape[1]
        for label, X in zip(labels, blocks):
            if X.shape[0] == 0 or X.shape[1] != feature_count:
                raise ValueError(
                    f"X of task {label!r} must have at least one row and {feature_count} columns, "
                    f"not shape {X.shape}"
                )
        for name in ("sample_weight", "offset"):
            if settings.get(name) is not None:
                settings[name] = _concatenate_tasks(name, settings[name], labels, row_counts)
        if any(map(is_sparse, blocks)):
            X = sp.vstack(list(map(sp.csr_array, blocks)))
        else:
            X = np.concatenate(blocks)
        y = _concatenate_tasks("y", ys, labels, row_counts)
        return cls(X, y, np.repeat(np.fromiter(labels, object), row_counts), **settings)

    @classmethod
    def from_shared(
        cls, X: MatrixLike, Y: ArrayLike, tasks: Iterable[Label] | None = None, **settings: Any
    ) -> Self:
        """Create a problem whose tasks share one feature matrix, which is stored once.

        Args:
            X: (rows, features), dense or SciPy-sparse.
            Y: (rows, tasks). NaN marks an unobserved target.
            tasks: one distinct label for each column of Y. The default is its column names, or 0, 1, 2, ...
            **settings: other arguments of `Problem`. `sample_weight` and `offset` have shape (rows,) or
                (rows, tasks).

        Returns:
            The problem, with one row for each observed target.

        Raises:
            ValueError: the shapes or labels are inconsistent, or a column of Y is entirely NaN.
        """
        if tasks is None:
            tasks = getattr(Y, "columns", None)
        X = validate_matrix("X", X)
        Y = to_float_array("Y", Y)
        is_missing = np.isnan(Y)
        Y[is_missing] = 0
        Y = validate_array("Y", Y, (X.shape[0], None))
        labels = _validate_labels(tasks, Y.shape[1])
        is_observed = np.ascontiguousarray(~is_missing.T)
        is_empty = ~is_observed.any(axis=1) | (X.shape[1] == 0)
        if is_empty.any():
            raise ValueError(f"task {labels[is_empty.argmax()]!r} must have an observed row and a feature")

        def flatten_columns(name: str) -> Array | None:
            values = settings.pop(name, None)
            if values is None:
                return None
            values = validate_array(name, values, Y.shape[: max(1, np.ndim(values))])
            return np.broadcast_to(values.T, is_observed.shape)[is_observed]

        y = Y.T[is_observed] if is_missing.any() else Y.T.ravel()
        data = SharedData(
            X, labels, is_observed, y, flatten_columns("sample_weight"), flatten_columns("offset")
        )
        return cls(data, data.y, data.tasks, **settings)

    @classmethod
    def from_classes(cls, X: MatrixLike, y: Iterable[Label], task: Iterable[Label], **settings: Any) -> Self:
        """Create a multinomial problem, in which all classes share one graph.

        Args:
            X: (rows, features), dense or SciPy-sparse.
            y: one class label a row.
            task: one task label a row.
            **settings: other arguments of `Problem`. `offset` has shape (rows, classes).

        Returns:
            The problem, with a block of rows and a block of W's columns for each class, in sorted order. So
            `weights.reshape(tasks, classes, features)` separates the classes.

        Raises:
            ValueError: the shapes are inconsistent, or y has only one class.
        """
        X = validate_matrix("X", X)
        classes, index = encode_labels("y", y)
        if len(index) != X.shape[0]:
            raise ValueError(f"y must have a label for each of the {X.shape[0]} rows, not {len(index)}")
        if len(classes) < 2:
            raise ValueError(f"y must have two or more classes, not {classes.tolist()}")
        if settings.get("offset") is not None:
            offset = validate_array("offset", settings["offset"], (len(index), len(classes)))
            settings["offset"] = offset.T.ravel()
        signs = np.where(index == np.arange(len(classes))[:, None], 1.0, -1.0)
        features = OutputFeatures(X, np.ones((len(classes), X.shape[1])))
        settings.setdefault("loss", "multinomial")
        return cls(features, signs.ravel(), task, **settings)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some constructor arguments changed. Unchanged rows are shared, not copied.

        Args:
            **changes: new values for any arguments of `Problem`.

        Raises:
            TypeError: a name is not an argument of `Problem`.
            ValueError: the constructor would reject the new arguments.
        """
        unknown = changes.keys() - {*DATA_ARGUMENTS, *MODEL_ARGUMENTS}
        if unknown:
            raise TypeError(f"Problem has no argument {min(unknown)!r}")
        row_changes = {name: changes.pop(name) for name in DATA_ARGUMENTS if name in changes}
        return self.replace_data(
            self.data.replace_rows(**row_changes) if row_changes else self.data, **changes
        )

    def replace_data(self, data: Data, **changes: Any) -> Self:
        """Return `replace(**changes)` on other, already validated rows."""
        if "prior" in changes:
            changes["prior"] = copy.deepcopy(changes["prior"])
        same_tasks = data is self.data or np.array_equal(data.tasks, self.tasks)
        prior_graph = self.prior_graph if same_tasks and "prior" not in changes else None
        problem = object.__new__(type(self))
        settings = [changes.get(name, getattr(self, name)) for name in MODEL_ARGUMENTS]
        problem._initialize(data, *settings, prior_graph)
        return problem

    @property
    def X(self) -> Matrix:
        return self.data.X

    @property
    def y(self) -> Array:
        return self.data.y

    @property
    def task(self) -> Array:
        """The task label of each row, of shape (rows,)."""
        return self.data.tasks[self.data.index]

    @property
    def sample_weight(self) -> Array:
        return self.data.weight

    @property
    def offset(self) -> Array:
        return self.data.offset

    @property
    def loss_weight(self) -> float:
        """C Σ ω for an average task: the weight of its loss relative to its ridge term."""
        return self.C * self.sample_weight.sum() / self.n_tasks

    def format_formula(self) -> str:
        """Return the objective and the constraints as text. A declared term prints as its expression."""
        lines = list_formula_lines(self.replace(**record_terms(self)))
        return "\n".join(f"{heading:12}{format_printable(line)}" for heading, line in lines)

    def _repr_latex_(self) -> str:
        return convert_to_latex(list_formula_lines(self.replace(**record_terms(self))))

    def objective(self, W: ArrayLike, L: MatrixLike | Graph, intercepts: ArrayLike | None = None) -> float:
        """Evaluate the objective. With `gamma0=inf`, the distance from the prior contributes nothing.

        Args:
            W: the weights, of shape (tasks, features).
            L: a Laplacian of shape (tasks, tasks), dense or sparse, or the `graph` of a solution.
            intercepts: (tasks,). The default is the optimal intercepts for W.

        Returns:
            The objective value, including penalties. Constraints are not checked.

        Raises:
            ValueError: an argument has the wrong shape or is not finite, or L is not a Laplacian.
        """
        W = self.as_weights(W)
        graph = self.as_graph(L)
        cost = self.compute_weight_cost(W, None if intercepts is None else self.as_intercepts(intercepts))
        return cost + self.gamma * float(np.vdot(W, graph.apply(W))) + self.compute_graph_cost(graph)

    def compute_weight_cost(self, W: Array, intercepts: Array | None = None) -> float:
        """Return the terms that depend only on W, (tasks, features): C Σ ω ℓ + ‖W‖² + penalties."""
        scores = self.scores(W, intercepts)
        losses = self.loss.value(self.y, scores)
        penalties = sum(penalty.value(W) for penalty in self.get_penalties("W"))
        penalties += sum(penalty.value(scores) for penalty in self.get_penalties("scores"))
        return float(self.C * (self.sample_weight @ losses) + np.vdot(W, W) + penalties)

    def scores(self, W: Array, intercepts: Array | None = None) -> Array:
        """Compute the linear predictions, including the offset.

        Args:
            W: the weights, of shape (tasks, features). They are not validated.
            intercepts: (tasks,). The default is the optimal intercepts for W.

        Returns:
            One prediction for each row, of shape (rows,).
        """
        z = self.data.matvec(W) + self.offset
        if intercepts is None and self.intercept:
            intercepts = self._solve_intercepts(z)
        return z if intercepts is None else z + intercepts[self.data.index]

    def best_intercepts(self, W: ArrayLike) -> Array:
        """Compute the intercepts that minimise the objective for fixed weights.

        Args:
            W: the weights, of shape (tasks, features).

        Returns:
            An array of shape (tasks,). It is zero without `intercept=True`, and for a task without rows.

        Raises:
            ValueError: W has the wrong shape or is not finite.
        """
        if not self.intercept:
            return np.zeros(self.n_tasks)
        return self._solve_intercepts(self.data.matvec(self.as_weights(W)) + self.offset)

    def _solve_intercepts(self, z: Array) -> Array:
        """Return the optimal intercepts for the scores z, which exclude intercepts."""
        if self.get_terms("scores"):
            return solve_score_intercepts(self, z)
        return compute_best_intercepts(self.loss, self.data, z)

    def as_intercepts(self, intercepts: ArrayLike) -> Array:
        """Return `intercepts` as a finite array of shape (tasks,) in task order, or raise `ValueError`."""
        aligned = align_by_label("intercepts", intercepts, self.tasks)
        values = validate_array("intercepts", aligned, (self.n_tasks,))
        if values.any() and not self.intercept:
            raise ValueError("intercepts must be zero, since the problem was created without intercept=True")
        return values


def _validate_labels(tasks: Iterable[Label] | None, task_count: int) -> list[Label]:
    labels = np.fromiter(range(task_count) if tasks is None else tasks, object).tolist()
    if not 0 < task_count == len(labels) == len(set(labels)):
        raise ValueError(
            f"there must be at least one task and a distinct label for each, not {labels} for {task_count}"
        )
    return labels


def _concatenate_tasks(
    name: str, parts: Sequence[ArrayLike], labels: list[Label], row_counts: list[int]
) -> Array:
    """Validate and concatenate one vector, or one single-column matrix, for each task."""
    if len(parts) != len(labels):
        raise ValueError(f"{name} must have an entry for each of {len(labels)} tasks, not {len(parts)}")
    vectors = []
    for label, part, row_count in zip(labels, parts, row_counts):
        description = f"{name} of task {label!r}"
        values = to_float_array(description, part)
        shape = (row_count, 1) if values.ndim == 2 else (row_count,)
        vectors.append(validate_array(description, values, shape).ravel())
    return np.concatenate(vectors)
