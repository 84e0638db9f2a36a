"""The schema of version 3 of the model file, which docs/model-format.md describes.

Every type name and key of the format is a literal here, in `values` or in the registry of terms. If the code
renames an attribute, keep its key and give the codec a getter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from numbers import Integral, Real
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._utils.validation import Array
from ..errors import NoRowsError
from ..estimators.attach import TaskPrior
from ..estimators.fitted_model import FittedModel
from ..estimators.members import Member, RedactedSolution
from ..estimators.mixed_model.shared import SharedEffects
from ..estimators.predictor import Predictor
from ..estimators.preprocessing.scaler import FeatureScaler
from ..estimators.preprocessing.schema import CategoryLevels, TableSchema
from ..estimators.preprocessing.task_features import index_by_task
from ..estimators.preprocessing.transform import CoefficientTransform
from ..estimators.summary import PopulationEffects
from ..estimators.uncertainty.model import Uncertainty
from ..modeling import Formulation, Problem
from ..modeling.formulation import as_terms
from ..modeling.graphs.graph import Graph, MatrixGraph, UniformGraph
from ..modeling.graphs.priors import Prior
from ..modeling.terms.affine import RowMap
from ..modeling.terms.declared import is_builtin
from ..modeling.terms.losses import Loss
from ..modeling.terms.mapped import MappedConstraint, MappedPenalty, remove_maps
from ..modeling.terms.recorded import RECORDED_CODECS, RecordedLoss, link_constraints
from ..modeling.terms.registry import TERM_CODECS, Codec
from ..modeling.terms.term import Term
from ..modeling.terms.zero_loss import ZeroLoss
from ..optimization.certificates import BlockCertificate, Certificate
from ..optimization.fast.l_step import rebuild_graph
from ..optimization.solution import Solution, StationaryPoint
from .values import VALUE_CODECS

if TYPE_CHECKING:
    from ..estimators.tuned import TunedEstimator

MAX_STORED_EDGES = 2_000_000  # 32 MB. A larger graph is stored as its multipliers, if the weights are stored.

TERM_KEYS = ("loss", "prior", "constraints", "penalties")
SETTING_KEYS = ("loss", "C", "gamma", "gamma0", "prior", "constraints", "penalties", "intercept")
ROW_KEYS = ("X", "y", "sample_weight", "offset")
RUN_KEYS = ("certificate", "history", "changes", "backends", "seconds")
BLOCK_CERTIFICATE_KEYS = (
    "method",
    "infeasibility",
    "gap",
    "distance",
    "uncertainty",
    "scale",
    "tol",
    "proven",
)
ESTIMATOR_KEYS = (
    *("task_column", "fit_intercept", "unknown_task"),
    *("missing", "offset_column", "exposure_column", "backend", "tol", "max_iter", "n_features_in_"),
    "shared_columns",
)
FIXED_KEYS = (*ESTIMATOR_KEYS, "C", "gamma", "gamma0", "metric", "scale_tasks")
TUNED_KEYS = (*ESTIMATOR_KEYS, "random_state", "n_jobs", "progress", "cv_results_")
FITTED_MODEL_KEYS = (
    *("schema", "scaler", "tasks", "has_rows", "is_unknown", "coefficients", "population"),
    *("averages_responses", "members", "is_pooled", "intercept_shifts", "correlations", "uncertainty"),
    *("task_priors", "task_names", "shared"),
)
TRANSFORM_KEYS = ("units", "centre", "basis", "shift", "scale", "precision", "task_centres", "origins")
TASK_PRIOR_KEYS = (
    "transform",
    "origin_projection",
    "error_cost",
    "weight_means",
    "weight_slopes",
    "multipliers",
)
UNCERTAINTY_KEYS = (
    *("covariances", "population", "noise", "rows", "identified", "moments", "half_widths", "centres"),
    *("weight_unit", "typical_weight", "counts", "quantile_shift"),
)


class SavedPredictor(Predictor, SimpleNamespace):
    """The fields of a saved estimator, for prediction without scikit-learn."""


def build_codecs(data: bool = True, estimators: bool = True) -> dict[str, Codec]:
    """Return the codec of each type name.

    Args:
        data: whether the codecs extract anything about single rows.
        estimators: whether they build the scikit-learn classes, or a `SavedPredictor` for each.
    """
    fixed: dict[str, Callable[[Any], object]] = {
        **{name: partial(_extract_estimator_term, name=name, data=data) for name in TERM_KEYS},
        "feature_names_in_": lambda estimator: getattr(estimator, "feature_names_in_", None),
        "model_": lambda estimator: estimator.model_ if data else estimator.model_.remove_private_state(),
    }
    tuned: dict[str, Callable[[Any], object]] = {
        **fixed,
        "cv": partial(_extract_cv, data=data),
        "task_features": _extract_task_features,
    }
    solution: dict[str, Callable[[Any], object]] = {
        "tasks": lambda fit: fit.formulation.tasks,
        "starts": lambda fit: [list(point) for point in fit.starts],
        "n_rows": lambda fit: fit.formulation.n_rows,
        "settings": partial(_extract_settings, data=data),
        "graph": _extract_graph,
        "rows": lambda fit: _extract_rows(fit.formulation) if data else None,
    }

    def build_estimator_codec(name: str, *keys: str, **getters: Callable[[Any], object]) -> Codec:
        estimator_type = (
            getattr(import_module("..estimators", __package__), name) if estimators else SavedPredictor
        )
        return Codec(estimator_type, *keys, **getters, build=partial(_build_estimator, estimator_type))

    return {
        **VALUE_CODECS,
        **TERM_CODECS,
        **(RECORDED_CODECS if data else {}),  # Their constants may come from single rows.
        "regressor": build_estimator_codec("MRMTLRegressor", *FIXED_KEYS, **fixed),
        "classifier": build_estimator_codec("MRMTLClassifier", *FIXED_KEYS, "classes_", **fixed),
        "regressor_cv": build_estimator_codec("MRMTLRegressorCV", *TUNED_KEYS, **tuned),
        "classifier_cv": build_estimator_codec("MRMTLClassifierCV", *TUNED_KEYS, "classes_", **tuned),
        "fitted_model": Codec(FittedModel, *FITTED_MODEL_KEYS, effects=FittedModel.get_effects),
        "population_effects": Codec(
            PopulationEffects, "terms", "is_level", "estimates", "standard_errors", "dof"
        ),
        "uncertainty": Codec(
            Uncertainty,
            *UNCERTAINTY_KEYS,
            "variance_factors",
            "feature_covariance",
            "trends",
            "new_task_factor",
            "shared_variances",
        ),
        "task_prior": Codec(TaskPrior, *TASK_PRIOR_KEYS),
        "encoder": Codec(TableSchema, "columns", "features", "categories", "fill", "shared"),
        "categories": Codec(CategoryLevels, "levels", "unused", "accepts_unseen"),
        "shared_effects": Codec(SharedEffects, "values", "constant", "variances", "prior_variances"),
        "task_k_fold": Codec(
            _import_splitter() if estimators else SimpleNamespace, "task_column", "n_splits", "random_state"
        ),
        "unsaved_splits": Codec(UnsavedSplits, "description"),
        "scaling": Codec(CoefficientTransform, *TRANSFORM_KEYS, "basis_factors"),
        "member": Codec(Member, "weight", "params", "scaling", "solution"),
        "units": Codec(FeatureScaler, "mean", "unit", "intercept"),
        "row_map": Codec(RowMap, "matrix", "scale", "offset"),
        "mapped_constraint": Codec(MappedConstraint, "term", "maps"),
        "mapped_penalty": Codec(MappedPenalty, "term", "maps"),
        "solution": Codec(Solution, *RUN_KEYS, "weights", "intercepts", **solution, build=_build_solution),
        "redacted_solution": Codec(
            RedactedSolution,
            *RUN_KEYS,
            **solution,
            n_features=lambda fit: fit.formulation.n_features,
            build=_build_solution,
        ),
        "certificate": Codec(Certificate, "weights", "graph", "passes_global_test", "is_timed_out"),
        "block_certificate": Codec(BlockCertificate, *BLOCK_CERTIFICATE_KEYS),
    }


@dataclass(frozen=True)
class UnsavedSplits:
    """A placeholder for a `cv` that the file does not hold, so that a refit cannot use other folds."""

    description: str

    def split(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"this model was tuned with cv={self.description}, which its file does not hold; "
            "give it one with set_params(cv=...) before fitting it again"
        )

    get_n_splits = split


def _import_splitter() -> type:
    from ..model_selection import TaskKFold

    return TaskKFold


def _extract_task_features(estimator: TunedEstimator) -> object:
    if estimator.task_features is None:
        return None
    return index_by_task(estimator.task_features, estimator.task_column)


def _extract_cv(estimator: TunedEstimator, data: bool) -> object:
    cv = estimator.cv
    if isinstance(cv, Integral | None) or type(cv) in (_import_splitter(), UnsavedSplits):
        return cv
    if isinstance(cv, list | tuple | np.ndarray):
        return cv if data else UnsavedSplits(f"a list of {len(cv)} splits")
    # Only numbers are kept: a splitter such as PredefinedSplit holds an entry for each row.
    numbers = (
        f"{name}={value}" for name, value in getattr(cv, "__dict__", {}).items() if isinstance(value, Real)
    )
    return UnsavedSplits(f"{type(cv).__name__}({', '.join(numbers)})")


def _build_estimator(estimator_type: type, **fields: object) -> object:
    """Keys that end in an underscore are fitted attributes, of which None marks an absent one."""
    estimator = estimator_type(**{name: value for name, value in fields.items() if not name.endswith("_")})
    vars(estimator).update({name: value for name, value in fields.items() if value is not None})
    return estimator


def _extract_settings(fit: Solution, data: bool) -> dict[str, Any]:
    problem = fit.formulation
    if data and isinstance(problem, Problem):  # Otherwise `_extract_rows` names the cause.
        problem = fit.recorded_problem
    settings = {name: getattr(problem, name) for name in SETTING_KEYS}
    if not data:  # Without the rows, free thresholds could not be recomputed.
        settings["loss"] = fit.loss
    if isinstance(problem.loss, ZeroLoss):
        settings["loss"] = None
    if isinstance(problem.prior, Prior) and not is_builtin(problem.prior) and data:
        settings["prior"] = problem.prior_graph.laplacian()
    return settings


def _extract_estimator_term(estimator: Predictor, name: str, data: bool) -> object:
    """Return a parameter, with the user's terms in it as the leading member recorded them."""
    value = getattr(estimator, name)
    if not data:
        return value
    recorded = _extract_settings(estimator.model_.members[0].solution, data)[name]
    if name in ("loss", "prior"):
        if isinstance(recorded, RecordedLoss) and recorded.link is None:
            raise TypeError(
                f"cannot save {value!r}: its inverse_link is neither exp nor the logistic function"
            )
        is_code = isinstance(value, Loss | Prior) and not is_builtin(value)
        return recorded if is_code else value
    terms = as_terms(name, value, Term)
    if all(map(is_builtin, terms)) or len(terms) != len(recorded):
        return value
    return [term if is_builtin(term) else remove_maps(other) for term, other in zip(terms, recorded)]


def _extract_rows(problem: Formulation) -> dict[str, object]:
    if not isinstance(problem, Problem):
        raise NoRowsError("data=True needs the training rows, and this model came from a file without them")
    rows = {name: getattr(problem, name) for name in ROW_KEYS}
    return {"task": problem.data.index, "lists_tasks": problem.data.lists_tasks, **rows}


def _extract_graph(fit: Solution) -> dict[str, object] | None:
    graph = vars(fit).get("graph")
    if graph is None:
        return None
    if graph.multipliers is not None and graph.n_edges > MAX_STORED_EDGES and "weights" in vars(fit):
        return {"multipliers": graph.multipliers}
    return extract_edges(graph)


def extract_edges(graph: Graph) -> dict[str, object]:
    """Return a graph's one weight for all pairs, or else its edges."""
    if isinstance(graph, UniformGraph):
        return {"uniform": graph.weight}
    first, second, weight = map(np.concatenate, zip(*graph.iterate_edge_batches()))
    return {"first": first.astype(np.int32), "second": second.astype(np.int32), "weight": weight}


def _build_graph(formulation: Formulation, W: Any, fields: dict[str, Any]) -> Graph:
    if "uniform" in fields:
        return UniformGraph(formulation.n_tasks, float(fields["uniform"]))
    if "multipliers" in fields:
        return rebuild_graph(formulation, W, fields["multipliers"])
    return MatrixGraph.from_edges(formulation.n_tasks, fields["first"], fields["second"], fields["weight"])


def _build_solution(
    tasks: Array,
    n_rows: int,
    settings: dict[str, Any],
    rows: dict[str, Any] | None,
    graph: dict[str, Any] | None,
    starts: list[list[Any]],
    weights: Array | None = None,
    n_features: int = 0,
    **fields: Any,
) -> Solution:
    link_constraints(settings["constraints"])
    if rows is None:
        formulation = Formulation(
            tasks, (n_rows, n_features if weights is None else weights.shape[1]), **settings
        )
    else:
        labels = tasks[rows.pop("task")]
        formulation = Problem(
            task=labels, tasks=tasks if rows.pop("lists_tasks") else None, **rows, **settings
        )
    fields |= {"formulation": formulation, "starts": tuple(StationaryPoint(*point) for point in starts)}
    if weights is None:
        return RedactedSolution(graph=graph and _build_graph(formulation, None, graph), **fields)
    W = formulation.as_weights(weights)
    return Solution(weights=W, graph=_build_graph(formulation, W, graph or {}), **fields)
