"""The migration of version 1 of the model file, which is frozen, to the fields of version 2.

Text, integers, finite floats, Booleans and None stand for themselves. Anything else is a list: the name of
its type, then its parts. The names in `_BUILDERS`, and the parameters of its functions, are version 1's
own. They must never be renamed.
"""

import datetime as dt
from collections.abc import Callable, Iterator
from copy import replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from .._utils.validation import Array
from ..estimators.preprocessing.columns import resolve_column_index
from ..modeling import Problem
from ..modeling.graphs.graph import Graph, MatrixGraph, Strip, UniformGraph
from ..optimization.certificates import BlockCertificate, Certificate
from ..optimization.dispatch import BlockSolvers
from ..optimization.interface import Options
from ..optimization.solution import Solution, StationaryPoint
from . import version2

type Builder = Callable[..., Any]

VERSION2 = {name: codec.build for name, codec in version2.build_codecs().items()}


def decode_tree(tree: object, read_array: Callable[[str], Array]) -> object:
    """Return the value of a tree, given a function from an array's name to the array."""
    seen: set[int] = set()

    def decode_node(tree: object) -> object:
        if not isinstance(tree, list):
            return tree
        name, *parts = tree
        if name in ("array", "scalar"):
            (number,) = parts
            if number in seen:  # or a small file could fill the memory with copies
                raise ValueError(f"array {number} is used twice")
            seen.add(number)
            return read_array(f"{number:d}")[... if name == "array" else ()]
        if name not in _BUILDERS:
            raise ValueError(f"it holds the unknown type {name!r}")
        return _BUILDERS[name](*map(decode_node, parts))

    return decode_node(tree)


class _RebuiltGraph(Graph):
    """A graph of over two million edges, which version 1 left out. Its first use runs the L-step."""

    def __init__(self, problem: Problem, W: Array) -> None:
        self._problem = problem
        self._W = W

    @cached_property
    def _graph(self) -> Graph:
        return BlockSolvers(self._problem, Options()).graph.solve_subproblem(self._W)

    @property
    def n(self) -> int:
        return self._problem.n_tasks

    @property
    def degrees(self) -> Array:  # type: ignore[override]
        return self._graph.degrees

    @property
    def multipliers(self) -> Array | None:  # type: ignore[override]
        return self._graph.multipliers

    def iterate_strips(self) -> Iterator[Strip]:
        return self._graph.iterate_strips()

    def multiply_adjacency(self, V: Array) -> Array:
        return self._graph.multiply_adjacency(V)


def _build_problem(tasks: Array, index: Array, arguments: dict[str, object]) -> object:
    names = ("X", "y", "sample_weight", "offset", "loss", "C", "gamma", "gamma0")
    build = partial(Problem, task=tasks[index])
    return _make_record_builder(build, *names, "prior", "constraints", "penalties")(arguments)


def _build_solution(
    problem: Problem,
    weights: Array,
    graph: float | tuple[Array, Array, Array] | None,
    certificate: Certificate,
    history: Array,
    changes: Array,
    backends: dict[str, str],
    seconds: float,
) -> Solution:
    W = problem.as_weights(weights)
    if graph is None:
        learned: Graph = _RebuiltGraph(problem, W)
    elif isinstance(graph, tuple):
        learned = MatrixGraph.from_edges(problem.n_tasks, *graph)
    else:
        learned = UniformGraph(problem.n_tasks, float(graph))
    return Solution(
        formulation=problem,
        weights=W,
        intercepts=np.zeros(len(W)),
        graph=learned,
        certificate=certificate,
        history=history,
        changes=changes,
        backends=backends,
        seconds=seconds,
        starts=(StationaryPoint("saved", float(history[-1]), 0.0),) if certificate.ok else (),
    )


def _build_block_certificate(
    method: str, infeasibility: float, gap: float, distance: float, doubt: float, scale: float, tol: float
) -> BlockCertificate:
    return BlockCertificate(
        method=method,
        infeasibility=infeasibility / scale,  # version 1 held it in absolute terms
        proven=not method.startswith(("agreement", "KKT", "no two")),
        gap=gap,
        distance=distance,
        uncertainty=doubt,
        scale=scale,
        tol=tol,
    )


def _make_record_builder(build: Builder, *keys: str) -> Builder:
    """Return a function that passes a dict with exactly these `keys` to `build`."""

    def build_record(fields: dict[str, object]) -> object:
        if fields.keys() != set(keys):
            raise ValueError(f"it has the fields {', '.join(fields)} where {', '.join(keys)} belong")
        return build(**fields)

    return build_record


def _build_estimator(
    name: str, keys: tuple[str, ...], parameters: dict[str, Any], fitted: dict[str, Any]
) -> object:
    """Version 1 has one member and no categories. A feature's origin serves as its fill value."""
    fields = _make_record_builder(dict, *_PARAMETERS, *keys)(parameters)
    transform = fitted.pop("scaling_")
    member = VERSION2["member"](1.0, fitted.get("best_params_", {}), transform, fitted.pop("solution_"))
    columns = fitted.get("feature_names_in_", np.arange(fitted["n_features_in_"]))
    features = np.delete(
        np.arange(len(columns)), resolve_column_index(columns.tolist(), fields["task_column"])
    )
    return VERSION2[name](
        **fields,
        **{key: fitted[key] for key in _ATTRIBUTES if key in fitted},
        members_=[member],
        has_rows_=np.ones(len(fitted["tasks_"]), dtype=bool),
        encoder_=VERSION2["encoder"](columns, features, {}, transform.units.mean),
    )


def _build_table_model(encoding: dict[str, Any], estimator: Any) -> object:
    """Convert what `mrmtl fit` wrote, an estimator of one-hot columns, to one of the table's columns."""
    columns = np.array([encoding["task"], *encoding["features"]], object)
    categories = {
        index: VERSION2["categories"](np.array(levels, object), np.empty(0, object))
        for index, levels in enumerate(encoding["features"].values(), 1)
        if levels is not None
    }
    model = estimator.model_
    schema = VERSION2["encoder"](columns, np.arange(1, len(columns)), categories, model.schema.fill)
    if schema.names != model.schema.names:
        raise ValueError("its encoding does not fit its estimator")
    vars(estimator).update(
        model_=replace(model, schema=schema), feature_names_in_=columns, n_features_in_=len(columns)
    )
    return estimator


def _build_mapped_term(name: str, fields: dict[str, Any]) -> object:
    return VERSION2[name](fields["term"], fields["scaling"].build_slope_maps())


def _build_random_state(kind: str, key: Array, position: int, has_gauss: int, gauss: float) -> object:
    inner = {"key": key, "pos": position}
    return VERSION2["random_state"](
        {"bit_generator": kind, "state": inner, "has_gauss": has_gauss, "gauss": gauss}
    )


_PARAMETERS = (
    *("task_column", "loss", "prior", "constraints", "penalties", "fit_intercept", "unknown_task"),
    *("backend", "tol", "max_iter"),
)
_FIXED = ("C", "gamma", "gamma0", "metric", "scale_tasks")
_TUNED = ("cv", "random_state", "n_jobs", "progress")
_ATTRIBUTES = (
    *("tasks_", "coef_", "intercept_", "population_coef_", "population_intercept_"),
    *("n_features_in_", "feature_names_in_", "classes_", "cv_results_"),
)

_BUILDERS: dict[str, Builder] = {
    # Containers
    "list": lambda *items: list(items),
    "range": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "ndarray": lambda shape, *items: np.fromiter(items, object).reshape(shape),
    "csr_array": VERSION2["sparse"],
    "Index": lambda *items: pd.Index(items),
    "Series": lambda values, index: pd.Series(values, index),
    "DataFrame": lambda values, index, columns: pd.DataFrame(values, index, columns),
    "Generator": VERSION2["generator"],
    "PCG64": lambda state: state,
    "RandomState": _build_random_state,
    # Labels
    "float": float,
    "bytes": bytes.fromhex,
    "Decimal": Decimal,
    "Fraction": lambda numerator, denominator: Fraction(numerator, denominator),
    "UUID": UUID,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "timedelta": dt.timedelta,
    "Timestamp": pd.Timestamp,
    "Timedelta": pd.Timedelta,
    "Period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "Interval": pd.Interval,
    # Terms
    "Squared": _make_record_builder(VERSION2["squared"]),
    "Absolute": _make_record_builder(VERSION2["absolute"]),
    "Huber": _make_record_builder(VERSION2["huber"], "delta"),
    "Quantile": _make_record_builder(VERSION2["quantile"], "q"),
    "EpsilonInsensitive": _make_record_builder(VERSION2["epsilon_insensitive"], "epsilon"),
    "Hinge": _make_record_builder(VERSION2["hinge"]),
    "SquaredHinge": _make_record_builder(VERSION2["squared_hinge"]),
    "Logistic": _make_record_builder(VERSION2["logistic"]),
    "Poisson": _make_record_builder(VERSION2["poisson"]),
    "Complete": _make_record_builder(VERSION2["complete"], "weight"),
    "EdgeList": _make_record_builder(VERSION2["edge_list"], "edges"),
    "Chain": _make_record_builder(VERSION2["chain"], "order", "weight"),
    "Adjacency": _make_record_builder(VERSION2["adjacency"], "matrix", "tasks"),
    "Clusters": _make_record_builder(VERSION2["clusters"], "assignment", "within", "between"),
    "ForbidEdges": _make_record_builder(VERSION2["forbid_edges"], "pairs"),
    "EdgeBounds": _make_record_builder(VERSION2["edge_bounds"], "lower", "upper", "pairs"),
    "DegreeBounds": _make_record_builder(VERSION2["degree_bounds"], "lower", "upper"),
    "WeightBounds": _make_record_builder(VERSION2["weight_bounds"], "lower", "upper"),
    "L1": _make_record_builder(VERSION2["l1"], "strength"),
    "L21": _make_record_builder(VERSION2["l21"], "strength"),
    "TraceNorm": _make_record_builder(VERSION2["trace_norm"], "strength"),
    "CoefficientConstraint": partial(_build_mapped_term, "mapped_constraint"),
    "CoefficientPenalty": partial(_build_mapped_term, "mapped_penalty"),
    # Fits
    "Problem": _build_problem,
    "Solution": lambda fields: _build_solution(**fields),
    "BlockCertificate": lambda fields: _build_block_certificate(**fields),
    "Certificate": _make_record_builder(Certificate, "weights", "graph"),
    "Units": _make_record_builder(VERSION2["units"], "mean", "unit", "intercept"),
    "Scaling": _make_record_builder(
        VERSION2["scaling"], "units", "centre", "basis", "shift", "scale", "precision"
    ),
    "Encoding": _make_record_builder(dict, "task", "features"),
    "TableModel": _make_record_builder(_build_table_model, "encoding", "estimator"),
    "MRMTLRegressor": partial(_build_estimator, "regressor", _FIXED),
    "MRMTLClassifier": partial(_build_estimator, "classifier", _FIXED),
    "MRMTLRegressorCV": partial(_build_estimator, "regressor_cv", _TUNED),
    "MRMTLClassifierCV": partial(_build_estimator, "classifier_cv", _TUNED),
}
