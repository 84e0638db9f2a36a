"""What the four estimators share: scikit-learn's interface around a `FittedModel`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from copy import copy, replace
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._utils.memory import check_memory
from .._utils.validation import Array, Label, MatrixLike, encode_labels, find_task_order, validate_boolean
from ..modeling import Problem
from ..modeling.data import Data
from ..modeling.formulation import as_terms
from ..modeling.graphs.edges import Edges
from ..modeling.graphs.graph import UniformGraph
from ..modeling.graphs.priors import Prior, build_prior_graph
from ..modeling.terms.constraints import Constraint
from ..modeling.terms.losses import Loss
from ..modeling.terms.penalties import Penalty
from ..optimization.certificates import Certificate
from ..optimization.solution import Solution
from .fitted_model import FittedModel
from .members import Member
from .predictor import Predictor
from .preprocessing.columns import (
    Table,
    TableLike,
    as_table,
    get_column_names,
    resolve_column_index,
)
from .preprocessing.labels import cast_labels, find_labels
from .preprocessing.offsets import absorb_offset
from .preprocessing.rows import EncodedRows, find_constant_columns
from .preprocessing.scaler import FeatureScaler, fit_scaler
from .preprocessing.schema import TableSchema, infer_schema
from .preprocessing.target_table import (
    Targets,
    check_target_matrix,
    get_task_names,
    read_target_matrix,
    read_target_vector,
)
from .preprocessing.task_features import index_by_task
from .preprocessing.training_data import SharedColumns, TrainingData
from .preprocessing.transform import CoefficientTransform, Terms, drop_graph_terms, get_weight_terms
from .similarity import EmptyEdges, has_graph
from .uncertainty.population import PopulationEstimator

MIN_FEATURE_COPIES = 3  # Those of the problem and of its rows by task, and a temporary one.


class FitInputs(NamedTuple):
    """The user's arguments of `fit`, which a splitter needs, and their encoded form."""

    X: TableLike
    y: ArrayLike
    groups: ArrayLike | None
    schema: TableSchema
    rows: EncodedRows
    task_features: pd.DataFrame | None


@dataclass(eq=False, repr=False)
class Estimator(Predictor, BaseEstimator, ABC):
    task_column: int | str | None = None
    _: KW_ONLY
    loss: str | Loss = "auto"
    shared_columns: Iterable[int | str] | None = None
    prior: Prior | MatrixLike | None = None
    constraints: Iterable[Constraint] = ()
    penalties: Iterable[Penalty] = ()
    fit_intercept: bool = True
    missing: str = "error"
    offset_column: int | str | None = None
    exposure_column: int | str | None = None
    unknown_task: str = "error"
    backend: str = "auto"
    tol: float = 1e-6
    max_iter: int = 5000

    _target_array_count = 25  # About how many arrays of the size of all targets a fit holds at once.
    _shares_constant_columns = False  # Whether a column that is constant within each task gets one slope.

    @abstractmethod
    def predict(self, X: TableLike) -> Array:
        """Return each row's prediction under its task."""

    @abstractmethod
    def _encode_targets(self, y: Array, reset: bool, original: ArrayLike) -> Array:
        """Return the (outputs, rows) targets of the loss. With `reset`, learn any classes."""

    @abstractmethod
    def _get_requested_loss(self) -> Loss:
        """Return the parameter `loss` as an instance that suits the estimator."""

    def _resolve_loss(self) -> Loss:
        """Return the requested loss for the classes that `_encode_targets` found."""
        return self._get_requested_loss()

    @abstractmethod
    def _has_free_parameters(self) -> bool:
        """Return whether the user left the loss's dispersion or thresholds to be estimated."""

    def _adapt_loss(self, loss: Loss, data: TrainingData) -> Loss:
        return loss

    @abstractmethod
    def _fit_model(self, data: TrainingData, terms: Terms, inputs: FitInputs) -> FittedModel:
        """Choose the hyperparameters, and fit the members."""

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a model for each task.

        Args:
            X: a frame, array or sparse matrix with the task column and the features.
            y: each row's target; without a task column, (rows, tasks) with NaN for an unobserved cell.
            sample_weight: each row's weight. A weight of k counts as k copies of the row.

        Returns:
            The estimator itself.
        """
        return self._fit_atomically(X, y, sample_weight, None)

    def _fit_atomically(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> Self:
        """Fit a copy, so that a failed refit leaves the estimator unchanged."""
        for name in ("constraints", "penalties", "shared_columns"):
            if isinstance(getattr(self, name), Iterator):  # A refit would find it exhausted.
                setattr(self, name, list(getattr(self, name)))
        estimator = copy(self)
        model = estimator._fit_table(X, y, sample_weight, groups)
        self.__dict__ = dict(vars(estimator))
        self.model_ = model
        return self

    def _fit_table(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> FittedModel:
        self._allows_unknown_tasks()
        intercept = validate_boolean("fit_intercept", self.fit_intercept)
        table = as_table(X)
        validate_data(self, X if hasattr(X, "columns") else table, skip_check_array=True)
        targets = self._read_targets(y, sample_weight, table.shape[0], reset=True)
        loss = self._resolve_loss()
        loss.check_targets(targets.Y[0])
        _check_row_independence(loss, targets.Y[0])
        schema, rows = self._fit_encoding(table, targets.row_weight, loss)
        if not len(schema.fill) and not intercept:
            raise ValueError("X has 1 feature(s), the task column, and there is no intercept to fit")
        scaler = fit_scaler(rows.features, targets.row_weight, intercept)
        data = _build_training_data(rows, targets, schema, scaler, loss)
        self._check_memory(len(data.Y), len(data.weight), data)
        terms = self._build_terms(self._adapt_loss(loss, data), schema, targets.task_names)
        inputs = FitInputs(X, y, groups, schema, rows, self._read_task_features(targets.task_names))
        # A task of zero weight is unknown, unless the user's graph may locate it.
        is_fitted = (data.task_weights > 0) | bool(self.prior is not None or terms["constraints"])
        fitted_data = data.select_tasks(is_fitted)
        model = self._fit_model(fitted_data, terms, inputs)
        if model.uncertainty:
            classes = getattr(self, "classes_", None)
            effects = PopulationEstimator(model, replace(fitted_data), inputs.task_features, classes)
            model = replace(model, effects=effects)
        unknown_tasks = data.tasks[~is_fitted]
        model = model.insert_tasks(unknown_tasks[find_labels(unknown_tasks, model.tasks) < 0])
        return replace(model, task_names=targets.task_names)

    def _fit_encoding(self, table: Table, weight: Array, loss: Loss) -> tuple[TableSchema, EncodedRows]:
        """Return the schema of the training table, and its encoded rows."""
        special_columns = [index for index in self._resolve_special_columns(table) if index is not None]
        declared = self._resolve_shared_columns(table, special_columns)
        full_schema = infer_schema(table, special_columns, weight)
        schema = full_schema.share_columns(declared, ())
        rows = self._encode_table(table, schema, loss)
        terms = drop_graph_terms(self._build_terms(loss, schema))
        # A term on W may name any column, and without an intercept such columns give a task its level.
        detects_constants = (
            self._shares_constant_columns and self.fit_intercept and not get_weight_terms(terms)
        )
        constant = (
            find_constant_columns(schema, rows, weight) if detects_constants and len(rows.tasks) > 1 else []
        )
        if not constant:
            return schema, rows
        schema = full_schema.share_columns(declared, constant)
        return schema, self._encode_table(table, schema, loss)

    def _resolve_shared_columns(self, table: Table, special_columns: list[int]) -> list[int]:
        columns = () if self.shared_columns is None else self.shared_columns
        if isinstance(columns, str) or not isinstance(columns, Iterable):
            raise TypeError(f"shared_columns must be a list of column names or positions, not {columns!r}")
        names = get_column_names(table)
        indices = [resolve_column_index(names, column, "shared_columns") for column in columns]
        for index in set(indices).intersection(special_columns):
            raise ValueError(
                f"shared_columns has {names[index]!r}, which is the task, offset or exposure column"
            )
        return indices

    def attach(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add the new tasks in X, each placed among the fitted tasks, which do not change.

        They join `tasks_`, `coef_` and `intercept_`. The problem, graph and certificate stay those of `fit`.
        Constraints and penalties on W see each new task alone, as a matrix of one row.

        Args:
            X: the rows of the new tasks, with the columns that `fit` had.
            y: each row's target; without a task column, a column for each new task.
            sample_weight: each row's weight. A weight of k counts as k copies of the row.

        Returns:
            The estimator itself.
        """
        rows = self.encode_rows(X)
        model = self.model_
        targets = self._read_targets(y, sample_weight, len(rows.offset), reset=False)
        data = _build_training_data(rows, targets, model.schema, model.scaler, model.loss)
        if targets.task_names is None:
            tasks, index = encode_labels("the task column", cast_labels(data.tasks, model.tasks))
            data = replace(data, tasks=tasks, index=index[data.index])
        else:
            data = replace(data, tasks=len(model.tasks) + data.tasks)
            model = model.append_task_names(targets.task_names)
        data = replace(data.add_offset(model.compute_shared_scores(rows)[:, data.source_rows]), shared=None)
        if model.uncertainty:
            data = data.normalize_weights(None if sample_weight is None else model.uncertainty.weight_unit)
        terms = drop_graph_terms(self._build_terms(model.loss, model.schema))
        self.model_ = model.attach_tasks(data, rows.offset[data.source_rows], terms)
        return self

    def similar(
        self, task: Label | None = None, k: int = 5, terms: Iterable[Label] | None = None
    ) -> pd.DataFrame:
        """Find each task's nearest tasks, whether or not a graph was learned.

        Args:
            task: the label of one task, or None for every task that has rows.
            k: how many to list for each, the nearest first.
            terms: the coefficients to compare, by default all: names in `coef_names_`, a category's column
                for all its levels, or "(intercept)" for the score of the mean row.

        Returns:
            A frame with the columns `task`, `other`, `distance` and `support`. The distance is the root mean
            square difference between the two tasks' scores, over the training rows of all tasks. The support
            is the probability that the two are truly neighbours: less than 0.6 times as far apart as a
            typical pair. Only a tuned model knows its errors, so any other has no support, and takes its
            features to be uncorrelated.

        Raises:
            ValueError: the model has no such task or term.
        """
        check_is_fitted(self)
        return self.model_.find_similar_tasks(task, k, terms)

    def encode_rows(self, X: TableLike) -> EncodedRows:
        check_is_fitted(self)
        if not hasattr(X, "columns"):
            validate_data(self, as_table(X), skip_check_array=True, reset=False)
        return super().encode_rows(X)

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² for a regressor, or the accuracy for a classifier.

        Without a task column, it is the mean over the columns of y, each on its observed cells.
        """
        measure = accuracy_score if is_classifier(self) else r2_score
        predictions = self.predict(X)
        if self.task_column is not None:
            return float(measure(y, predictions, sample_weight=sample_weight))
        matrix = read_target_matrix(y, len(predictions))
        names = get_task_names(y, matrix.shape[1])
        if set(names) == set(self.tasks_):
            matrix = matrix[:, find_task_order("y", names, self.tasks_)]
        elif matrix.shape != predictions.shape:
            raise ValueError(f"y must have {len(self.tasks_)} columns, one per task, not {matrix.shape[1]}")
        weight = _validate_weights(sample_weight, np.zeros(len(matrix)), len(matrix))
        scores = []
        for column, predicted in zip(matrix.T, predictions.T):
            rows = ~pd.isna(column) & (weight > 0)
            if rows.sum() > 1:
                scores.append(measure(column[rows].tolist(), predicted[rows], sample_weight=weight[rows]))
        return float(np.mean(scores))

    @property
    def tasks_(self) -> Array:
        """The sorted task labels; without a task column, the names or positions of y's columns."""
        return self.model_.task_labels

    @property
    def has_rows_(self) -> Array:
        """For each task, whether it was fitted or attached."""
        return self.model_.has_rows

    @property
    def coef_(self) -> Array:
        """The (tasks, features) slopes, with a first axis over the classes if there are three or more."""
        # These selectors index X by the columns of coef_ without a check, and have no tag to opt out.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("sklearn.feature_selection") and self.task_column is not None:
            raise ValueError(
                "coef_ has no column for task_column, so scikit-learn's feature selectors would drop the "
                "wrong features; select features by penalties=[L21(...)] instead"
            )
        return _squeeze_outputs(self.model_.merge_shared(self.model_.coefficients)[..., :-1])

    @property
    def intercept_(self) -> Array:
        """Each task's intercept."""
        return _squeeze_outputs(self.model_.add_shared_constants(self.model_.coefficients)[..., -1])

    @property
    def population_coef_(self) -> Array:
        """The mean of `coef_` over the fitted tasks."""
        return _squeeze_outputs(self.model_.merge_shared(self.model_.population)[:, 0, :-1])

    @property
    def population_intercept_(self) -> Array:
        """The mean of `intercept_` over the fitted tasks."""
        return _squeeze_outputs(self.model_.merge_shared(self.model_.population)[:, 0, -1])

    @property
    def coef_names_(self) -> Array:
        """The columns of `coef_`: a column's name, or column=level for a category's indicator."""
        return self.model_.schema.all_labels

    @property
    def members_(self) -> tuple[Member, ...]:
        """The certified fits whose coefficients are averaged, in descending order of weight."""
        return self.model_.members

    @property
    def solution_(self) -> Solution:
        """The fit of the leading member."""
        return self.members_[0].solution

    @property
    def scaling_(self) -> CoefficientTransform:
        """The map from the leading member's weights to its coefficients."""
        return self.members_[0].get_transform()

    @property
    def problem_(self) -> Problem:
        """The `Problem` that the leading member solved."""
        return self.solution_.problem

    @property
    def n_iter_(self) -> int:
        """The leading member's number of rounds."""
        return len(self.solution_.history)

    @property
    def certificate_(self) -> Certificate:
        """The leading member's certificate, unless another member's fails."""
        return min((member.solution.certificate for member in self.members_), key=lambda item: item.ok)

    @property
    def edges_(self) -> Edges:
        """The leading member's graph under the task labels, with `strongest`, `neighbours` and `components`.

        It has no edges if the member shares nothing, or links all tasks equally. `similar` serves any model.
        """
        tasks = self.tasks_[self.model_.fitted_indices]
        if has_graph(self.solution_):
            return Edges(self.solution_.graph, tasks)
        return EmptyEdges(UniformGraph(len(tasks), 0.0), tasks)

    def _read_targets(
        self, y: ArrayLike, sample_weight: ArrayLike | None, row_count: int, reset: bool
    ) -> Targets:
        """Return the validated targets and row weights. With `reset`, learn any classes."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if self.task_column is not None:
            Y = self._encode_targets(read_target_vector(y), reset, y)
            return Targets(Y, _validate_weights(sample_weight, Y[0], row_count))
        matrix = read_target_matrix(y, row_count)
        names = get_task_names(y, matrix.shape[1], 0 if reset else len(self.tasks_))
        check_target_matrix(matrix, names, self._get_requested_loss())
        is_observed = ~pd.isna(matrix)
        weight = _validate_weights(sample_weight, np.zeros(row_count), row_count) * is_observed.any(axis=1)
        Y = self._encode_targets(matrix[is_observed], reset, y)
        return Targets(Y, weight, names, is_observed.nonzero())

    def _read_task_features(self, task_names: Array | None) -> pd.DataFrame | None:
        """Return any task features, indexed by the labels of the problem's tasks."""
        table = getattr(self, "task_features", None)
        if table is None:
            return None
        table = index_by_task(table, self.task_column)
        if task_names is None:
            return table
        rows = find_task_order("task_features", table.index, task_names)
        return table.iloc[rows].set_axis(list(range(len(rows))))

    def _build_terms(self, loss: Loss, schema: TableSchema, task_names: Array | None = None) -> Terms:
        prior = self.prior
        if prior is not None and task_names is not None:  # The problem's tasks are the columns' positions.
            prior = build_prior_graph(prior, task_names).laplacian()
        constraints = as_terms("constraints", self.constraints, Constraint)
        penalties = as_terms("penalties", self.penalties, Penalty)
        for term in (*constraints, *penalties):
            if term.on == "scores":
                raise ValueError(
                    f'{term!r} has on="scores", but the estimators select and reorder rows; solve a Problem'
                )
        return Terms(
            loss=loss,
            prior=prior,
            constraints=[constraint.resolve_columns(schema.names) for constraint in constraints],
            penalties=penalties,
        )

    def _check_memory(self, output_count: int, row_count: int, data: TrainingData | None = None) -> None:
        """Count the arrays like the targets, the copies of the features, and the matrices of each task."""
        size: float = self._target_array_count * output_count * row_count
        if data is not None:
            block_size = data.Z.shape[1] ** (1 if data.is_wide else 2)
            size += self._target_array_count / 4 * output_count * len(data.tasks) * block_size
            size += MIN_FEATURE_COPIES * data.Z.size
        classes = f" and {output_count:,} classes" if output_count > 1 else ""
        check_memory(
            8.0 * size, f"a fit of {row_count:,} rows{classes}", "use fewer rows, features or classes"
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.categorical = tags.input_tags.string = True
        tags.input_tags.allow_nan = self.missing == "impute"
        tags.target_tags.multi_output = self.task_column is None
        tags.target_tags.single_output = self.task_column is not None
        return tags


def _validate_weights(sample_weight: ArrayLike | None, y: Array, row_count: int) -> Array:
    return Data(np.ones((row_count, 1)), y, np.zeros(row_count, dtype=int), sample_weight).weight


def _build_training_data(
    rows: EncodedRows, targets: Targets, schema: TableSchema, scaler: FeatureScaler, loss: Loss
) -> TrainingData:
    """Return a training row for each target. Columns of y are tasks that are labelled by position."""
    source_rows = np.arange(len(rows.offset))
    if targets.task_names is not None:
        source_rows, task_index = targets.cells
        rows = rows.select_rows(source_rows, np.arange(len(targets.task_names)), task_index)
    Y, offset = absorb_offset(targets.Y, rows.offset, loss)
    weight = targets.row_weight[source_rows]
    shared = SharedColumns(rows.shared, schema.shared.blocks) if schema.shared else None
    data = TrainingData.from_features(
        rows.features, Y, rows.tasks, rows.task_index, weight, offset, scaler, shared
    )
    return replace(data, source_rows=source_rows)


def _check_row_independence(loss: Loss, y: Array) -> None:
    """Raise ValueError if the loss of a row changes when rows are selected and reordered."""
    if not loss.is_elementwise:
        return
    z = np.linspace(0.5, 1.5, len(y))
    expected = loss.value(y, z)
    message = (
        f"loss={loss!r} depends on the position of a row, as a per-row array does, but the estimators select "
        "and reorder rows; use sample_weight or offset_column, or solve a Problem"
    )
    rows = np.arange(len(y) // 2, len(y))[::-1]
    try:
        actual = loss.value(y[rows], z[rows])
    except (ValueError, IndexError) as error:
        raise ValueError(message) from error
    if not np.allclose(actual, expected[rows], equal_nan=True):
        raise ValueError(message)


def _squeeze_outputs(values: Array) -> Array:
    return values[0] if len(values) == 1 else values
