"""The immutable result of fitting an estimator."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from .._utils.validation import Array, Label, encode_labels, find_task_indices, validate_integer
from ..modeling.terms.losses import Loss
from ..modeling.terms.ordinal import Ordinal
from .adjustments import (
    average_neighbours,
    average_tasks,
    compute_balancing_shifts,
    estimate_intraclass_correlations,
    mask_pooled_tasks,
    replace_slopes,
    shift_intercepts,
)
from .attach import TaskPrior, build_task_prior, fit_new_tasks
from .coefficient_table import build_coefficient_table, insert_shared_terms
from .members import Member, average_coefficients
from .mixed_model.shared import SharedEffects
from .preprocessing.labels import find_labels
from .preprocessing.rows import EncodedRows
from .preprocessing.scaler import FeatureScaler
from .preprocessing.schema import TableSchema
from .preprocessing.training_data import TrainingData
from .preprocessing.transform import Terms, compute_scores, get_weight_terms
from .responses import compute_class_probabilities, select_classes
from .similarity import compute_support, embed_tasks, find_nearest_pairs, mask_terms
from .summary import (
    PopulationEffects,
    mask_identified_terms,
)
from .tuning.targets import get_family
from .uncertainty.model import DESCRIBED, UNKNOWN, Uncertainty

MAX_BATCH_SCORES = 2_000_000  # Of rows of unknown tasks under every fitted task.


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """Everything that an estimator has learned. A method that changes it returns a new model.

    Attributes:
        schema, scaler: the encoding and the standardization of the features.
        tasks: the sorted labels.
        has_rows: for each task, whether it was fitted or attached.
        is_unknown: for each task, whether it has neither rows of positive weight nor task features.
        coefficients: (outputs, tasks, features + 1), in the user's units with the intercept last.
        population: (outputs, 1, features + 1), their mean over the fitted tasks.
        averages_responses: whether an unknown task gets the mean response over tasks, not the mean score.
        members: the certified fits, in descending order of weight.
        is_pooled: for each fitted task, whether its slopes are those of other tasks.
        intercept_shifts: (outputs, fitted tasks), what is added to the members' mean intercepts.
        correlations: the intraclass correlation of each standardized column.
        uncertainty: the errors of a tuned model, or None.
        task_priors: what `attach_tasks` needs of each member, or None if the members have their weights.
        task_names: without a task column, the names of y's columns, whose positions are `tasks`.
        shared: the effects of the columns of `schema.shared`, which `coefficients` omits.
        effects: a tuned model's population effects, or a function that estimates them from its rows.
    """

    schema: TableSchema
    scaler: FeatureScaler
    tasks: Array
    has_rows: Array
    is_unknown: Array
    coefficients: Array
    population: Array
    averages_responses: bool
    members: tuple[Member, ...]
    is_pooled: Array
    intercept_shifts: Array
    correlations: Array
    uncertainty: Uncertainty | None = None
    task_priors: tuple[TaskPrior, ...] | None = None
    task_names: Array | None = None
    shared: SharedEffects | None = None
    effects: PopulationEffects | Callable[[], PopulationEffects] | None = None

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def loss(self) -> Loss:
        return self.members[0].solution.formulation.loss

    @property
    def task_labels(self) -> Array:
        """The label by which the user knows each task."""
        return self.tasks if self.task_names is None else self.task_names

    @property
    def standardized_coefficients(self) -> Array:
        """(outputs, tasks, columns), the coefficients of the standardized features."""
        return self.scaler.standardize_coefficients(self.coefficients)

    @property
    def fitted_indices(self) -> Array:
        """The indices in `tasks` of the members' tasks."""
        return find_task_indices("the fit", self.members[0].solution.formulation.tasks, self.tasks)

    def add_shared_constants(self, coefficients: Array) -> Array:
        """Add the constant of the shared columns to the intercepts of an array like `coefficients`."""
        return shift_intercepts(coefficients, self.shared.constant[:, None]) if self.shared else coefficients

    def merge_shared(self, coefficients: Array) -> Array:
        """Insert the shared coefficients in an array like `coefficients`, in the order of X's columns."""
        if self.shared is None:
            return coefficients
        slopes = self.schema.merge_shared(coefficients[..., :-1], self.shared.values[:, None])
        return np.concatenate([slopes, self.add_shared_constants(coefficients)[..., -1:]], axis=-1)

    def compute_shared_scores(self, rows: EncodedRows) -> Array:
        """Return what the shared columns add to the (outputs, rows) scores."""
        if self.shared is None:
            return np.zeros((len(self.coefficients), len(rows.offset)))
        return self.shared.compute_scores(rows.shared)

    def get_effects(self) -> PopulationEffects | None:
        return self.effects() if callable(self.effects) else self.effects

    def summarize_population(self, level: float, classes: Array | None) -> pd.DataFrame:
        """Return the table of `MRMTLRegressorCV.summarize_population`."""
        effects = self.get_effects()
        if effects is None:
            raise ValueError(
                "this model came from a file without population effects; fit it again to get them"
            )
        return effects.tabulate_intervals(level, classes)

    def get_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise ValueError(
                "this model came from a file of version 1, which holds no errors; "
                "fit it again on its table to get intervals and standard errors"
            )
        return self.uncertainty

    def predict_scores(self, rows: EncodedRows) -> Array:
        """Return the (outputs, rows) scores. Unknown tasks get the population's."""
        offsets = rows.offset + self.compute_shared_scores(rows)
        if self.task_names is not None:
            scores = np.array([rows.features @ B[:, :-1].T + B[:, -1] for B in self.coefficients])
            return (scores + offsets[..., None]).reshape(len(scores), -1)
        indices = self._find_tasks(rows.tasks)
        scores = self._compute_linear_scores(rows, indices) + offsets
        unknown_rows = np.flatnonzero(indices[rows.task_index] < 0)
        if self.averages_responses and len(unknown_rows) and not isinstance(self.loss, Ordinal):
            means = self._average_responses(rows, unknown_rows)
            scores[:, unknown_rows] = self.loss.apply_link(means.ravel()).reshape(means.shape)
        return scores

    def predict_probabilities(self, rows: EncodedRows) -> Array:
        """Return the (rows, classes) probabilities of a classifier."""
        probabilities = compute_class_probabilities(self.loss, self.predict_scores(rows))
        if self.task_names is None and isinstance(self.loss, Ordinal):  # No single score gives the mean.
            unknown_rows = np.flatnonzero(self._find_tasks(rows.tasks)[rows.task_index] < 0)
            probabilities[unknown_rows] = self._average_responses(rows, unknown_rows).T
        return probabilities

    def predict_classes(self, rows: EncodedRows) -> Array:
        """Return the index of each row's most likely class."""
        if isinstance(self.loss, Ordinal):
            return self.predict_probabilities(rows).argmax(axis=1)
        return select_classes(self.loss, self.predict_scores(rows))

    def _average_responses(self, rows: EncodedRows, selection: Array) -> Array:
        """Return the mean response over the fitted tasks, for the rows in `selection`."""
        fitted = self.coefficients[:, self.fitted_indices]
        offsets = rows.offset + self.compute_shared_scores(rows)
        means = []
        for batch in np.array_split(selection, 1 + len(selection) * fitted[..., 0].size // MAX_BATCH_SCORES):
            z = np.array([rows.features[batch] @ B[:, :-1].T + B[:, -1] for B in fitted])
            means.append(self.loss.compute_responses(z + offsets[:, batch, None]).mean(axis=2))
        return np.hstack(means)

    def predict_intervals(self, rows: EncodedRows, level: float, weight: Array | None) -> Array:
        """Return (rows, 2) bounds on the targets of a regression; without a task column, (rows, tasks, 2)."""
        if self.task_names is not None and not len(rows.tasks):
            rows = rows._replace(task_index=np.zeros(len(rows.offset), dtype=int))
            bounds = [
                self.predict_intervals(rows._replace(tasks=task), level, weight)
                for task in self.tasks[:, None]
            ]
            return np.stack(bounds, axis=1)
        uncertainty = self.get_uncertainty()
        if uncertainty.rows.sum() < 2:
            raise ValueError("one training row shows nothing of the noise; an interval needs more")
        indices = self._find_tasks(rows.tasks)
        z = self._compute_linear_scores(rows, indices)[0] + rows.offset + self.compute_shared_scores(rows)[0]
        Z = self.scaler.standardize_features(rows.features)
        B = self.scaler.standardize_coefficients(self._select_coefficients(indices))[0]
        entries = np.r_[self.uncertainty_entries, UNKNOWN][indices]
        return uncertainty.compute_intervals(get_family(self.loss), rows, Z, z, B, entries, level, weight)

    def summarize_coefficients(self, classes: Array | None = None) -> pd.DataFrame:
        """Return the table of `MRMTLRegressorCV.summary`, without its errors if there is no uncertainty."""
        return build_coefficient_table(self, classes)

    def compute_term_deviations(self) -> Array:
        """Return how much each term of `summarize_coefficients` differs between tasks, per output."""
        deviations = self.standardized_coefficients.std(axis=1)
        return insert_shared_terms(self, np.roll(deviations, int(self.scaler.intercept), axis=1), 0.0)

    def compute_task_points(self) -> Array:
        """Return a point for each task with rows, with the distances of `find_similar_tasks`."""
        return embed_tasks(self.standardized_coefficients[:, self.has_rows], self._select_moments(None))

    def find_similar_tasks(self, task: Label | None, k: int, terms: Iterable[Label] | None) -> pd.DataFrame:
        """Return the table of `MRMTLRegressor.similar`."""
        tasks = self.task_labels[self.has_rows]
        queries = (
            np.arange(len(tasks)) if task is None else find_labels(encode_labels("task", [task])[0], tasks)
        )
        if queries[0] < 0:
            raise ValueError(f"the model has no rows of the task {task!r}")
        moments = self._select_moments(terms)
        points = embed_tasks(self.standardized_coefficients[:, self.has_rows], moments)
        first, second, distances = find_nearest_pairs(points, queries, validate_integer("k", k))
        table = pd.DataFrame(
            {"task": tasks[first], "other": tasks[second], "distance": distances, "support": np.nan}
        )
        if self.uncertainty:
            covariances = self.uncertainty.covariances[:, :DESCRIBED]
            table["support"] = compute_support(points, covariances, moments, first, second)
        return table

    def recompute_coefficients(self) -> tuple[Array, Array]:
        """Return the stored coefficients of the fitted, unpooled tasks, and those that the members give.

        Raises:
            NoRowsError: the model was saved without its rows.
        """
        recomputed = shift_intercepts(_average_members(self.members), self.intercept_shifts)
        return self.coefficients[:, self.fitted_indices[~self.is_pooled]], recomputed[:, ~self.is_pooled]

    def remove_private_state(self) -> Self:
        """Return the model with only its final coefficients, pooled quantities and leading graph."""
        members = tuple(member.remove_private_state(member is self.members[0]) for member in self.members)
        schema = self.schema.remove_unused_levels()
        return replace(self, schema=schema, members=members, task_priors=self._get_task_priors())

    def with_uncertainty(self, uncertainty: Uncertainty, unknown_shift: float) -> Self:
        """Add the uncertainty of the fitted tasks, and shift the intercepts to the calibrated quantile."""
        shifts = uncertainty.quantile_shifts[:DESCRIBED]
        all_shifts = np.full(len(self.tasks), unknown_shift)
        all_shifts[self.has_rows] = shifts
        return replace(
            self,
            coefficients=shift_intercepts(self.coefficients, all_shifts),
            population=shift_intercepts(self.population, unknown_shift),
            intercept_shifts=self.intercept_shifts + shifts,
            uncertainty=uncertainty,
        )

    def insert_tasks(self, tasks: Array, coefficients: Array | None = None, has_rows: bool = False) -> Self:
        """Insert tasks, replacing any with the same labels. Without `coefficients`, they are unknown."""
        labels, index = encode_labels("task", [*tasks.tolist(), *self.tasks.tolist()])
        sources = np.unique(index, return_index=True)[1]
        inserted = self.population.repeat(len(tasks), axis=1) if coefficients is None else coefficients
        return replace(
            self,
            tasks=labels,
            has_rows=np.r_[np.full(len(tasks), has_rows), self.has_rows][sources],
            is_unknown=np.r_[np.full(len(tasks), coefficients is None), self.is_unknown][sources],
            coefficients=np.concatenate([inserted, self.coefficients], axis=1)[:, sources],
        )

    def append_task_names(self, names: Array) -> Self:
        """Name further columns of y, whose tasks `attach_tasks` then adds."""
        for name in set(names).intersection(self.task_labels):
            raise ValueError(f"the task {name!r} is already in the model; refit to add rows to it")
        return replace(self, task_names=np.concatenate([self.task_labels, names]))

    def attach_tasks(self, data: TrainingData, offset: Array, terms: Terms) -> Self:
        """Fit and insert the tasks of `data`, whose rows have the user's `offset`, under the terms on W."""
        old_tasks = self.tasks[self.has_rows]
        for label in set(data.tasks.tolist()).intersection(old_tasks.tolist()):
            raise ValueError(f"the task {label!r} is already in the model; refit to add rows to it")
        expected = self._select_coefficients(self._find_tasks(data.tasks))
        deviations = self.scaler.standardize_coefficients(expected - self.population)
        fitted = self.standardized_coefficients[:, self.fitted_indices]
        fits = [
            fit_new_tasks(member, prior, fitted, data, terms, deviations)
            for member, prior in zip(self.members, self._get_task_priors())
        ]
        coefficients = average_coefficients(self.members, fits)
        coefficients = replace_slopes(
            coefficients, expected, mask_pooled_tasks(data, terms), data, self.correlations
        )
        if self.uncertainty is None:
            return self.insert_tasks(data.tasks, coefficients, has_rows=True)
        B, centre = map(self.scaler.standardize_coefficients, (coefficients, self.population))
        identified = mask_identified_terms(data, self.schema)
        uncertainty = self.uncertainty.append_tasks(
            get_family(self.loss), data, offset, B, centre, identified
        )
        coefficients = shift_intercepts(coefficients, uncertainty.quantile_shifts[-len(data.tasks) :])
        model = self.insert_tasks(data.tasks, coefficients, has_rows=True)
        old, new = (find_labels(labels, model.tasks) for labels in (old_tasks, data.tasks))
        order = np.argsort(np.r_[old, len(model.tasks) + np.arange(2), new])
        return replace(model, uncertainty=uncertainty.reorder_tasks(order))

    @cached_property
    def uncertainty_entries(self) -> Array:
        """Each task's index in the per-task arrays of `uncertainty`."""
        return np.select([self.has_rows, self.is_unknown], [np.cumsum(self.has_rows) - 1, UNKNOWN], DESCRIBED)

    def _select_moments(self, terms: Iterable[Label] | None) -> Array:
        """Return the second moments of the standardized columns, with zeros outside `terms`."""
        mask = mask_terms(self.schema, self.scaler.intercept, terms)
        if self.uncertainty is None:
            return 1.0 * mask
        moments = self.uncertainty.moments
        return moments * (mask if moments.ndim == 1 else np.outer(mask, mask))

    def _get_task_priors(self) -> tuple[TaskPrior, ...]:
        fitted = self.standardized_coefficients[:, self.fitted_indices]
        return self.task_priors or tuple(build_task_prior(member, fitted) for member in self.members)

    def _find_tasks(self, labels: Array) -> Array:
        """Return each label's index in `tasks`, or -1 for an unknown task."""
        indices = find_labels(labels, self.tasks)
        return np.where(self.is_unknown[indices], -1, indices)

    def _select_coefficients(self, indices: Array) -> Array:
        return np.where(indices[:, None] < 0, self.population, self.coefficients[:, indices])

    def _compute_linear_scores(self, rows: EncodedRows, indices: Array) -> Array:
        coefficients = self._select_coefficients(indices)
        scores = compute_scores(rows.features, coefficients[..., :-1], rows.task_index)
        return scores + coefficients[:, rows.task_index, -1]


def assemble_model(
    schema: TableSchema,
    data: TrainingData,
    terms: Terms,
    members: Sequence[Member],
    predict_from_task_features: Callable[[Array], Array] | None = None,
    shared: SharedEffects | None = None,
) -> FittedModel:
    """Average the members, pool the slopes of one-row tasks, and balance the totals under a link.

    Args:
        predict_from_task_features: maps the tasks' coefficients to those that their task features predict.
        shared: the effects of the shared columns, whose scores are in `data.offset`.
    """
    coefficients = _average_members(members)
    is_pooled = mask_pooled_tasks(data, terms)
    correlations = estimate_intraclass_correlations(data)
    if is_pooled.any():
        centre = 0.0 if data.is_wide else data.row_fractions @ data.winsorized_features
        if get_weight_terms(terms):  # Only a mean of coefficients is sure to satisfy them.
            source = average_neighbours(coefficients, is_pooled, members[0].solution.formulation.prior_graph)
        else:
            source = average_coefficients(members, [_pool_weights(member, is_pooled) for member in members])
        if predict_from_task_features:
            source = predict_from_task_features(
                replace_slopes(coefficients, source, is_pooled, data, correlations, centre)
            )
        coefficients = replace_slopes(coefficients, source, is_pooled, data, correlations, centre)
    shifts = compute_balancing_shifts(coefficients, data, terms["loss"])
    coefficients = shift_intercepts(coefficients, shifts)
    return FittedModel(
        schema=schema,
        scaler=data.scaler,
        tasks=data.tasks,
        has_rows=np.ones(len(data.tasks), dtype=bool),
        is_unknown=np.zeros(len(data.tasks), dtype=bool),
        coefficients=coefficients,
        population=average_tasks(coefficients),
        averages_responses=terms["loss"].has_link,
        members=tuple(members),
        is_pooled=is_pooled,
        intercept_shifts=shifts.repeat(len(data.tasks), axis=1),
        correlations=correlations,
        shared=shared,
    )


def _average_members(members: Sequence[Member]) -> Array:
    return average_coefficients(members, [member.compute_coefficients() for member in members])


def _pool_weights(member: Member, is_pooled: Array) -> Array:
    """Return the coefficients at the neighbours' mean weights, which outlying tasks do not dominate."""
    V = average_neighbours(member.solution.weights[None], is_pooled, member.solution.formulation.prior_graph)
    return replace(member.get_transform(), basis_factors=None).compute_coefficients(V[0])
