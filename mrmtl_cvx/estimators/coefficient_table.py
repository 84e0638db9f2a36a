"""The table of `summary`: a row for each output, task and term, with the intercept first."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .._utils.validation import Array
from .preprocessing.scaler import MAX_NARROW_FEATURES
from .summary import INTERCEPT, build_long_table, build_term_matrix, compute_standard_errors

if TYPE_CHECKING:
    from .fitted_model import FittedModel


def build_coefficient_table(model: FittedModel, classes: Array | None) -> pd.DataFrame:
    """Return the table of `MRMTLRegressorCV.summary`, without its errors if there is no uncertainty."""
    schema = model.schema
    labels = order_terms(model, np.array([*schema.labels, INTERCEPT], dtype=object))
    shared_labels = np.array((schema.shared or schema).labels, dtype=object)
    columns = {
        "task": model.task_labels[:, None],
        "term": insert_shared_terms(model, labels, shared_labels),
        "estimate": _collect_estimates(model, model.coefficients),
    }
    uncertainty = model.uncertainty
    if uncertainty:
        entries = model.uncertainty_entries
        columns["standard_error"] = _collect_errors(model, uncertainty.covariances)[:, entries]
        columns["rows"] = uncertainty.rows[entries, None]
        columns["identified"] = insert_shared_terms(model, uncertainty.identified[entries], False)
    columns["population"] = _collect_estimates(model, model.population)
    if uncertainty:
        columns["population_standard_error"] = _collect_errors(model, uncertainty.population[:, None])
    return build_long_table(columns, classes, columns["estimate"].shape)


def order_terms(model: FittedModel, coefficients: Array) -> Array:
    """Move the intercept from the end of the last axis to its front, or drop it if none was fitted."""
    return np.roll(coefficients, 1, axis=-1)[..., 0 if model.scaler.intercept else 1 :]


def insert_shared_terms(model: FittedModel, values: Array, shared_values: ArrayLike) -> Array:
    """Insert values of the shared columns among those of the other terms, in the order of X's columns.

    The levels of a very large category are left out, since they would repeat for every task.
    """
    shared = model.schema.shared
    if shared is None:
        return values
    is_listed = np.bincount(shared.sources)[shared.sources] <= MAX_NARROW_FEATURES
    shared_values = np.broadcast_to(shared_values, (*values.shape[:-1], len(is_listed)))[..., is_listed]
    intercept_source = np.full(int(model.scaler.intercept), -1)
    order = np.argsort(np.r_[intercept_source, model.schema.sources, shared.sources[is_listed]], stable=True)
    return np.concatenate([values, shared_values], axis=-1)[..., order]


def _collect_estimates(model: FittedModel, coefficients: Array) -> Array:
    estimates = order_terms(model, model.add_shared_constants(coefficients))
    return insert_shared_terms(model, estimates, model.shared.values[:, None]) if model.shared else estimates


def _collect_errors(model: FittedModel, covariances: Array) -> Array:
    """Return the terms' standard errors, from a stack of covariances for each output."""
    matrix = build_term_matrix(model.scaler, model.schema)
    errors = np.array([compute_standard_errors(matrix, stack) for stack in covariances])
    if not (model.shared and model.schema.shared):
        return errors
    if model.scaler.intercept:  # It is the score where the shared numbers are zero, not at their means.
        extrapolation = model.shared.variances @ model.schema.shared.fill**2
        errors[..., 0] = np.sqrt(errors[..., 0] ** 2 + extrapolation[:, None])
    return insert_shared_terms(model, errors, np.sqrt(model.shared.variances[:, None]))
