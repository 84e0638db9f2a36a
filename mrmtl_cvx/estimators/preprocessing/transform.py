"""The change of variables between a user's table and the `Problem` that is solved.

On standardized features, measured from origins[t], task t has the coefficients
scale[t] (centre + task_centres[t] + basis_factors[t] basis v_t), plus shift[t] on the intercept. The
problem's weights are the v_t. Its targets and scores stay in the user's units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, Matrix, MatrixLike
from ...modeling import Problem
from ...modeling.data import compute_row_products
from ...modeling.graphs.priors import Prior
from ...modeling.outputs import OutputFeatures, apply_basis
from ...modeling.terms.affine import RowMap
from ...modeling.terms.constraints import Constraint
from ...modeling.terms.losses import Loss
from ...modeling.terms.mapped import MappedConstraint, MappedPenalty
from ...modeling.terms.penalties import Penalty
from ...modeling.terms.term import Term, snap_weights
from .scaler import FeatureScaler, scale_matrix
from .training_data import TrainingData

RELATIVE_ROUNDING_ERROR = 1e-12  # Of the summands of a coefficient that is computed from V.


class Terms(TypedDict):
    """The arguments of `Problem` that the user chooses."""

    loss: Loss
    prior: Prior | MatrixLike | None
    constraints: Sequence[Constraint]
    penalties: Sequence[Penalty]


def drop_graph_terms(terms: Terms) -> Terms:
    constraints = [term for term in terms["constraints"] if term.on != "L"]
    penalties = [term for term in terms["penalties"] if term.on != "L"]
    return Terms(loss=terms["loss"], prior=None, constraints=constraints, penalties=penalties)


def get_weight_terms(terms: Terms) -> list[Term]:
    """Return the penalties and the constraints on W."""
    return [term for term in (*terms["penalties"], *terms["constraints"]) if term.on == "W"]


@dataclass(frozen=True)
class CoefficientTransform:
    """The affine map from a problem's weights V to coefficients.

    Attributes:
        units: the standardization of the features.
        centre: (outputs, columns), the coefficients that tasks are shrunk towards.
        basis: (outputs, columns, columns), a root of the covariance between tasks; or only its diagonal.
        shift, scale: each task's target origin and unit.
        precision: a factor on each task's row weights.
        task_centres: (outputs, tasks, columns), what each task adds to the centre.
        origins: (tasks, columns), the standardized row at which each task's intercept is defined.
        basis_factors: a factor on each task's basis, above 1 for an outlying task.
    """

    units: FeatureScaler
    centre: Array
    basis: Array
    shift: Array
    scale: Array
    precision: Array
    task_centres: Array | None = None
    origins: Array | None = None
    basis_factors: Array | None = None

    @property
    def _weight_factors(self) -> Array:
        """(tasks, 1), the total factor on basis v_t."""
        return (self.scale if self.basis_factors is None else self.scale * self.basis_factors)[:, None]

    @property
    def zero_weights(self) -> Array:
        return np.zeros((len(self.scale), self.centre.size))

    def select_tasks(self, selection: Array) -> Self:
        """Return the transform of the tasks in a Boolean mask or an index array."""
        names = ("shift", "scale", "precision", "origins", "basis_factors")
        selected = {name: getattr(self, name)[selection] for name in names if getattr(self, name) is not None}
        if self.task_centres is not None:
            selected["task_centres"] = self.task_centres[:, selection]
        return replace(self, **selected)

    def build_problem(self, data: TrainingData, terms: Terms, **settings: Any) -> Problem:
        """Build the problem in V. Several outputs form one block-diagonal problem, and share a graph."""
        Z = subtract_origins(data, self.origins)
        features = scale_matrix(Z, self._weight_factors[data.index])
        centres = self._compute_local_coefficients(self.zero_weights)
        for term in terms["constraints"]:
            term.check(data.tasks, len(self.units.unit))
        maps = self.build_slope_maps() if get_weight_terms(terms) else ()
        return Problem(
            apply_basis(features, self.basis[0])
            if len(centres) == 1
            else OutputFeatures(features, self.basis),
            data.Y.ravel(),
            data.tasks[data.index],
            terms["loss"],
            sample_weight=data.weight * self.precision[data.index],
            offset=(compute_scores(Z, centres, data.index) + data.offset).ravel(),
            prior=terms["prior"],
            constraints=[MappedConstraint(t, maps) if t.on == "W" else t for t in terms["constraints"]],
            penalties=[MappedPenalty(t, maps) if t.on == "W" else t for t in terms["penalties"]],
            **settings,
        )

    def compute_standardized_coefficients(self, V: Array) -> Array:
        """Return the (outputs, tasks, columns) coefficients of the standardized features."""
        coefficients = self._compute_local_coefficients(V)
        if self.origins is not None:
            coefficients[..., -1] -= (coefficients * self.origins).sum(axis=2)
        return coefficients

    def _compute_local_coefficients(self, V: Array) -> Array:
        """Return standardized coefficients whose intercepts are defined at `origins`."""
        centres = self.centre[:, None] + (0 if self.task_centres is None else self.task_centres)
        coefficients = self.scale[:, None] * centres
        coefficients[..., -1] += self.shift
        return coefficients + multiply_bases(V, self.basis) * self._weight_factors

    def compute_coefficients(self, V: Array, terms: Sequence[Term] = ()) -> Array:
        """Return (outputs, tasks, features + 1) coefficients in the user's units, the intercept last.

        The zeros and bounds of `terms`, which V gives only to rounding error, are made exact.
        """
        coefficients = self.units.restore_coefficients(self.compute_standardized_coefficients(V))
        terms = [term for term in terms if term.supports_fast_backend]
        composed_terms = [composed for term in terms for composed in term.split_composed_terms()]
        if composed_terms:
            magnitudes = np.broadcast_to(np.abs(V).max(axis=1, keepdims=True), V.shape)
            for slopes, slope_map in zip(coefficients[..., :-1], self.build_slope_maps()):
                tolerance = RELATIVE_ROUNDING_ERROR * slope_map.compute_magnitude(magnitudes)
                slopes[:] = snap_weights(composed_terms, slopes, [tolerance] * len(composed_terms))
        return coefficients

    def build_slope_maps(self) -> tuple[RowMap, ...]:
        """Return, for each output, the affine map from V to the slopes in the user's units."""
        width = self.centre.shape[1]
        centres = self.compute_coefficients(self.zero_weights)[..., :-1]
        maps = []
        for output, (basis, centre) in enumerate(zip(self.basis, centres)):
            selector = sp.eye_array(self.centre.size, width, k=-output * width, format="csr")
            matrix = selector @ (basis.T if basis.ndim == 2 else sp.diags_array(basis, format="csr"))
            matrix = scale_matrix(matrix[:, : centre.shape[1]], 1 / self.units.unit)
            maps.append(RowMap(matrix, self._weight_factors, centre))
        return tuple(maps)


def multiply_bases(V: Array, bases: Array) -> Array:
    """Return basis v_t for each output and task, as (outputs, tasks, columns)."""
    return np.array([apply_basis(block, basis.T) for block, basis in zip(np.hsplit(V, len(bases)), bases)])


def compute_scores(Z: Matrix, coefficients: Array, index: Array) -> Array:
    """Return the (outputs, rows) products of each row with the coefficients of its task."""
    return np.array([compute_row_products(Z, np.ascontiguousarray(B), index) for B in coefficients])


def subtract_origins(data: TrainingData, origins: Array | None) -> Matrix:
    """Measure each row from its task's origin. In compressed rows, the intercept column is not 1."""
    return data.Z if origins is None else data.Z - data.Z[:, -1:] * origins[data.index]
