"""The terms of the coefficient table: their standard errors, and whether a task's rows identify them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
import scipy.sparse as sp

from .._utils.validation import Array
from .preprocessing.scaler import MAX_NARROW_FEATURES, FeatureScaler
from .preprocessing.schema import TableSchema
from .preprocessing.training_data import TrainingData
from .uncertainty.small_tasks import mask_small_tasks

INTERCEPT = "(intercept)"
MIN_RELATIVE_EIGENVALUE = 1e-13  # The rounding error of exact collinearity.
MAX_NULL_SPACE_FRACTION = 1e-8  # Of the squared norm of an identified term.


@dataclass(frozen=True, eq=False, repr=False)
class PopulationEffects:
    """The numbers of `summarize_population`, in the user's units.

    Attributes:
        terms: the name of each effect.
        is_level: for each term, whether it is a shrunken level of a random factor.
        estimates, standard_errors, dof: (outputs, terms); the last are those of Student's t.
    """

    terms: Array
    is_level: Array
    estimates: Array
    standard_errors: Array
    dof: Array

    def tabulate_intervals(self, level: float, classes: Array | None) -> pd.DataFrame:
        """Return a row for each output and term, with an interval of probability `level`."""
        margins = scipy.special.stdtrit(self.dof, (1 + level) / 2) * self.standard_errors
        columns = {
            "term": self.terms,
            "estimate": self.estimates,
            "standard_error": self.standard_errors,
            "lower": self.estimates - margins,
            "upper": self.estimates + margins,
        }
        return build_long_table(columns, classes, self.estimates.shape)


def build_long_table(
    columns: dict[str, Array], classes: Array | None, shape: tuple[int, ...]
) -> pd.DataFrame:
    """Broadcast each column to `shape`, whose first axis is the outputs. Several get a `class` column."""
    table = pd.DataFrame({name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})
    if shape[0] > 1:
        table.insert(
            list(columns).index("term"), "class", np.repeat(np.asarray(classes), len(table) // shape[0])
        )
    return table


def build_term_matrix(scaler: FeatureScaler, schema: TableSchema) -> sp.csr_array:
    """Return the map from standardized coefficients to terms, the intercept first.

    A full set of indicators sums to the intercept, so only differences between its levels are identified.
    Each level is therefore measured from the levels' mean, which the fit keeps near zero.
    """
    feature_count = len(scaler.unit)
    slopes = sp.diags_array(
        1 / scaler.unit, shape=(feature_count, feature_count + scaler.intercept), format="csr"
    )
    if not scaler.intercept:
        return slopes
    terms = sp.vstack([sp.csr_array(np.r_[-scaler.mean / scaler.unit, 1][None]), slopes], format="csr")
    if feature_count > MAX_NARROW_FEATURES:
        return terms
    contrasts = np.eye(feature_count + 1)
    for column in schema.categories:
        levels = np.flatnonzero(schema.sources == column)
        if len(levels) > 1:
            fractions = scaler.unit[levels] ** 2 / np.sum(scaler.unit[levels] ** 2)
            contrasts[0, 1 + levels] += fractions
            contrasts[np.ix_(1 + levels, 1 + levels)] -= fractions
    return sp.csr_array(contrasts @ terms)


def compute_standard_errors(terms: sp.csr_array, stack: Array) -> Array:
    """Return (covariances, terms) standard errors for a stack of covariances."""
    if stack.ndim == 2:
        return np.sqrt(stack @ (terms**2).T)
    A = terms.toarray()
    return np.sqrt(np.maximum((A @ stack * A).sum(axis=2), 0))


def mask_identified_terms(data: TrainingData, schema: TableSchema) -> Array:
    """Return a (tasks, terms) mask of the terms that lie in the row space of each task.

    In a wide table, a feature must vary in a task that has more rows than varying features. A small task
    has all its terms marked or none, since the pattern would disclose its category levels.
    """
    intercept = data.scaler.intercept
    if data.is_wide:
        means = data.average_rows_by_task(data.Z)
        squares = data.average_rows_by_task(data.Z**2)
        varies = (squares - intercept * means**2 > MIN_RELATIVE_EIGENVALUE * squares)[
            :, : len(data.scaler.unit)
        ]
        has_enough_rows = (data.row_counts >= varies.sum(axis=1) + intercept)[:, None]
        mask = np.c_[np.ones((len(varies), int(intercept)), dtype=bool), varies] & has_enough_rows
    else:
        A = build_term_matrix(data.scaler, schema).toarray()
        values, vectors = np.linalg.eigh(data.compute_grams(1.0 * (data.weight > 0)))
        is_null = values <= MIN_RELATIVE_EIGENVALUE * values[:, -1:]
        mask = np.matvec((A @ vectors) ** 2, 1.0 * is_null) <= MAX_NULL_SPACE_FRACTION * (A**2).sum(axis=1)
    if intercept and data.shared:
        mask[:, 0] &= ~_mask_confounded_intercepts(data, data.shared.matrix)
    return np.where(mask_small_tasks(data)[:, None], mask.all(axis=1, keepdims=True), mask)


def _mask_confounded_intercepts(data: TrainingData, shared: sp.csr_array) -> Array:
    """Return a mask of the tasks in which a shared column is a nonzero constant."""
    fractions = data.weight / np.maximum(data.task_weights, 1e-300)[data.index]
    averaging = sp.csr_array((fractions, (data.index, np.arange(len(fractions)))))
    excess = (averaging @ shared) ** 2 - (1 - MIN_RELATIVE_EIGENVALUE) * (averaging @ shared**2)
    return (excess > 0).sum(axis=1) > 0
