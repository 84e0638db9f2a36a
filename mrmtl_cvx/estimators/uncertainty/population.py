"""The population effects of a tuned model: the fixed effects of a mixed model of its training rows.

The blend's coefficients are shrunk for prediction, which would bias a reported effect, so the effects are
estimated again without a penalty. That happens on first use, since most fits never need it.
"""

from copy import replace
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, to_dense
from ...modeling.terms.losses import Logistic, SmoothLoss
from ...modeling.terms.multinomial import Multinomial
from ...modeling.terms.ordinal import Ordinal
from ..coefficient_table import order_terms
from ..fitted_model import FittedModel
from ..preprocessing.columns import as_table
from ..preprocessing.labels import find_labels
from ..preprocessing.scaler import MAX_NARROW_FEATURES, fit_scaler
from ..preprocessing.schema import TableSchema, infer_schema
from ..preprocessing.training_data import TrainingData
from ..preprocessing.transform import compute_scores
from ..summary import INTERCEPT, PopulationEffects, build_term_matrix, compute_standard_errors
from ..tuning.targets import MAX_ABSOLUTE_SCORE, compute_information, get_family
from .glmm import Contrasts, Design, fit_contrasts

MAX_FIXED_LEVELS = 5  # More levels are enough to estimate their variance, and become a random factor.
ALIASING_THRESHOLD = 1e-9  # The fraction of a column's variance that the earlier columns leave.
MIN_DOF = 0.5  # With fewer, the rows say nothing of the variance, as for a feature of two tasks.
MIN_THRESHOLD_GAP = 1e-3  # Keeps an ordinal class's probability positive during the iteration.


class Columns(NamedTuple):
    """Encoded columns in the user's units. `blocks` numbers each one's random factor, or is -1."""

    matrix: sp.csr_array
    labels: Array
    blocks: Array

    def select_columns(self, mask: Array) -> Columns:
        return Columns(self.matrix[:, np.flatnonzero(mask)], self.labels[mask], self.blocks[mask])


@dataclass(frozen=True, eq=False, repr=False)
class PopulationEstimator:
    """A function that returns the model's `PopulationEffects`, which it estimates once.

    Attributes:
        data: the training rows, without the shared columns' scores in their offset.
        task_features: a frame that is indexed by task label, or None.
        classes: a classifier's labels.
    """

    model: FittedModel
    data: TrainingData
    task_features: pd.DataFrame | None
    classes: Array | None

    def __call__(self) -> PopulationEffects:
        return self._effects

    @property
    def _refits_slopes(self) -> bool:
        """Whether the mixed model estimates the same slopes as the fit. Otherwise they are an offset."""
        loss = self.model.loss
        has_likelihood = loss.least_squares or loss.has_link or loss.binary
        has_terms = bool(self.model.members[0].solution.formulation.get_terms("W"))
        return has_likelihood and not has_terms and not self.data.is_wide

    @cached_property
    def _effects(self) -> PopulationEffects:
        model = self.model
        data = self.data.normalize_weights()
        B = model.standardized_coefficients[:, find_labels(data.tasks, model.tasks)]
        scores = compute_scores(data.Z, B, data.index) + data.offset
        if self._refits_slopes:
            return self._estimate_effects(data, self._collect_columns(data), scores)
        fitted = self._get_fitted_means()
        if not data.shared and self.task_features is None:
            return fitted
        intercepts = data.scaler.intercept * B[:, data.index, -1]
        Z = np.full((len(data.index), 1), float(data.scaler.intercept))
        data = replace(data, Z=Z, offset=scores - intercepts)
        others = self._estimate_effects(data, self._collect_columns(data), scores)
        is_new = ~pd.Index(others.terms).isin(fitted.terms)
        names = ("terms", "is_level", "estimates", "standard_errors", "dof")
        return PopulationEffects(
            *(
                np.concatenate([getattr(fitted, name), getattr(others, name)[..., is_new]], -1)
                for name in names
            )
        )

    def _get_fitted_means(self) -> PopulationEffects:
        """Return the means of the tasks' coefficients, with the errors that `summary` gives them."""
        model = self.model
        matrix = build_term_matrix(model.scaler, model.schema)
        errors = compute_standard_errors(matrix, model.get_uncertainty().population)
        terms = order_terms(model, np.array([*model.schema.labels, INTERCEPT], dtype=object))
        estimates = order_terms(model, model.add_shared_constants(model.population))[:, 0]
        dof = np.full(errors.shape, max(len(self.data.tasks) - 1.0, 1))
        return PopulationEffects(terms, np.zeros(len(terms), dtype=bool), estimates, errors, dof)

    def _collect_columns(self, data: TrainingData) -> Columns:
        """Return the features if they are refitted, then the shared columns, then the task features."""
        schema = self.model.schema
        scaler = data.scaler
        parts = []
        if self._refits_slopes:
            features = to_dense(data.Z)[:, : len(scaler.unit)] * scaler.unit + scaler.mean
            parts.append(_assign_roles(features, schema, scaler.intercept, MAX_NARROW_FEATURES))
        if data.shared and schema.shared:
            parts.append(_assign_roles(data.shared.matrix, schema.shared, scaler.intercept, MAX_FIXED_LEVELS))
        table = pd.DataFrame() if self.task_features is None else _select_task_rows(self.task_features, data)
        if not table.empty:
            task_schema = infer_schema(as_table(table), (), np.ones(len(table)))
            matrix = task_schema.encode_table(as_table(table), impute=True)[data.index]
            parts.append(_assign_roles(matrix, task_schema, scaler.intercept, MAX_FIXED_LEVELS))
        if not parts:
            return Columns(sp.csr_array((len(data.index), 0)), np.empty(0, object), np.empty(0, int))
        blocks = [np.where(part.blocks < 0, -1, part.blocks * len(parts) + k) for k, part in enumerate(parts)]
        matrix = sp.hstack([part.matrix for part in parts], format="csr")
        return Columns(matrix, np.concatenate([part.labels for part in parts]), np.concatenate(blocks))

    def _estimate_effects(self, data: TrainingData, columns: Columns, scores: Array) -> PopulationEffects:
        model = self.model
        loss = model.loss
        if model.shared and data.shared:
            scores = scores + model.shared.compute_scores(data.shared.matrix)
        fixed = columns.select_columns(columns.blocks < 0)
        random = columns.select_columns(columns.blocks >= 0)
        intercept = data.scaler.intercept or isinstance(loss, Ordinal)
        X, matrix = _standardize_design(fixed.matrix.toarray(), data.weight, intercept)
        design = Design(X, random.matrix, np.unique(random.blocks, return_inverse=True)[1])
        terms = [*[INTERCEPT][:intercept], *fixed.labels]
        data = replace(data, offset=np.broadcast_to(data.offset, data.Y.shape))
        if isinstance(loss, Ordinal):
            assert self.classes is not None
            terms[:1] = [f"(threshold {low}|{high})" for low, high in pairwise(self.classes.tolist())]
            results = [_fit_ordinal(data, design, matrix, scores[0], np.array(loss.thresholds))]
        elif isinstance(loss, Multinomial) and len(data.Y) > 1:
            results = _fit_multinomial(data, design, matrix, scores)
        else:
            family = get_family(loss)
            results = [
                _fit_output(replace(data, Y=y[None], offset=offset), design, matrix, z, family)
                for y, offset, z in zip(data.Y, data.offset, scores)
            ]
        estimates, influences, variances, dof = map(np.array, zip(*results))
        variances[:, : len(terms)] += np.sum(influences**2, axis=1)
        is_estimable = variances > 0
        return PopulationEffects(
            np.array([*terms, *random.labels], dtype=object),
            np.arange(variances.shape[1]) >= len(terms),
            np.where(is_estimable, estimates, np.nan),
            np.where(is_estimable & (dof >= MIN_DOF), np.sqrt(np.abs(variances)), np.nan),
            np.maximum(dof, MIN_DOF),
        )


def _assign_roles(matrix: Matrix, schema: TableSchema, intercept: bool, max_fixed_levels: int) -> Columns:
    """Make each large category a random factor, and drop the first level of the others, as R does."""
    is_factor = np.bincount(schema.sources)[schema.sources] > max_fixed_levels
    is_reference = intercept & ~is_factor & (schema.blocks >= 0) & (np.diff(schema.sources, prepend=-1) > 0)
    blocks = np.where(is_factor, schema.blocks + 1, -1)
    if np.sum(blocks < 0) > MAX_NARROW_FEATURES:  # Too many to estimate freely, so they share one prior.
        blocks = np.maximum(blocks, 0)
    return Columns(sp.csr_array(matrix), np.array(schema.labels, object), blocks).select_columns(
        ~is_reference
    )


def _select_task_rows(table: pd.DataFrame, data: TrainingData) -> pd.DataFrame:
    """Return the fitted tasks' features as numbers and categories, without empty columns and identifiers."""
    table = table.iloc[find_labels(data.tasks, np.fromiter(table.index, object))].dropna(axis=1, how="all")
    columns = {}
    for name, column in table.infer_objects().items():
        if column.dtype.kind in "mM":
            columns[str(name)] = (column - column.min()) / pd.Timedelta(days=1)
        elif column.dtype.kind in "biuf":
            columns[str(name)] = column
        elif column.nunique() <= max(len(column) / 2, 2):
            columns[str(name)] = column.astype("category")
    return pd.DataFrame(columns)


def _standardize_design(features: Array, weight: Array, intercept: bool) -> tuple[Array, Array]:
    """Return independent standardized columns, any intercept last, and the map from their effects to terms.

    A column that the earlier ones determine is dropped, and its term has a row of zeros.
    """
    scaler = fit_scaler(features, weight, intercept)
    X = to_dense(scaler.standardize_features(features))
    order = np.roll(np.arange(X.shape[1]), int(intercept))
    gram = (X.T * (weight / weight.sum()) @ X)[np.ix_(order, order)]
    pivots = np.linalg.cholesky(gram + 1e-3 * ALIASING_THRESHOLD * np.eye(len(gram))).diagonal()
    independent = np.sort(order[pivots**2 > ALIASING_THRESHOLD])
    matrix = scaler.restore_coefficients(np.eye(len(gram))).T
    return X[:, independent], matrix[np.ix_(order, independent)]


def _fit_output(data: TrainingData, design: Design, matrix: Array, z: Array, family: SmoothLoss) -> Contrasts:
    derivatives = None if family.least_squares else partial(_differentiate_loss, family, data.Y[0])
    return fit_contrasts(data, design, matrix, derivatives, z, not family.binary)


def _differentiate_loss(family: SmoothLoss, y: Array, z: Array) -> tuple[Array, Array]:
    z = z.clip(-MAX_ABSOLUTE_SCORE, MAX_ABSOLUTE_SCORE)
    return family.slope(y, z), compute_information(family, z)


def _fit_multinomial(data: TrainingData, design: Design, matrix: Array, scores: Array) -> list[Contrasts]:
    """Fit each class against the largest on their own rows (Begg and Gray 1984), and centre the effects."""
    reference = np.argmax(data.Y @ data.weight)
    others = np.delete(np.arange(len(data.Y)), reference)
    pairs = []
    for other in others:
        weight = data.weight * (data.Y[[other, reference]] > 0).any(axis=0)
        offset = data.offset[other] - data.offset[reference]
        pair_data = replace(data, Y=data.Y[[other]], weight=weight, offset=offset)
        pairs.append(_fit_output(pair_data, design, matrix, scores[other] - scores[reference], Logistic()))
    estimates, influences, variances, dof = map(np.array, zip(*pairs))
    centring = (np.eye(len(data.Y)) - 1 / len(data.Y))[:, others]
    return [
        Contrasts(row @ estimates, np.tensordot(row, influences, 1), row**2 @ variances, dof.min(axis=0))
        for row in centring
    ]


def _fit_ordinal(data: TrainingData, design: Design, matrix: Array, z: Array, thresholds: Array) -> Contrasts:
    """Fit a cumulative logit, whose thresholds replace the intercept.

    A row's loss is a logistic loss at each of its two thresholds, plus a function of their gap, so each of
    those three terms becomes a row.
    """
    classes = data.Y[0].astype(int)
    indicators = np.eye(len(thresholds))
    below = np.flatnonzero(classes < len(thresholds))
    above = np.flatnonzero(classes > 0)
    between = np.intersect1d(below, above)
    rows = np.r_[below, above, between]
    signs = np.repeat([-1.0, 1.0, 0.0], [len(below), len(above), len(between)])
    gaps = indicators[classes[between]] - indicators[classes[between] - 1]
    threshold_columns = np.r_[-indicators[classes[below]], -indicators[classes[above] - 1], gaps]
    has_score = np.abs(signs)

    def differentiate_terms(scores: Array) -> tuple[Array, Array]:
        odds = 1 / np.expm1(scores.clip(MIN_THRESHOLD_GAP, MAX_ABSOLUTE_SCORE))
        slope, information = _differentiate_loss(Logistic(), signs, scores)
        return np.where(signs, slope, -odds), np.where(signs, information, odds * (1 + odds))

    data = replace(
        data,
        Z=data.Z[rows] * has_score[:, None],
        Y=signs[None],
        index=data.index[rows],
        weight=data.weight[rows],
        offset=data.offset[0, rows] * has_score,
    )
    X = np.c_[design.X[rows, :-1] * has_score[:, None], threshold_columns]
    design = Design(X, sp.csr_array(sp.diags_array(has_score) @ design.U[rows]), design.blocks)
    threshold_terms = np.c_[np.tile(-matrix[0, :-1], (len(thresholds), 1)), indicators]
    matrix = np.r_[threshold_terms, np.pad(matrix[1:, :-1], ((0, 0), (0, len(thresholds))))]
    scores = z[rows] * has_score + threshold_columns @ thresholds
    return fit_contrasts(data, design, matrix, differentiate_terms, scores, has_dispersion=False)
