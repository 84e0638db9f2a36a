"""Convex constraints on the graph and on the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._utils.expressions import cp, describe_function, infer_argument_name, validate_constraints
from ..._utils.validation import (
    Array,
    Label,
    find_pair_indices,
    find_task_indices,
    to_float_array,
    validate_float,
    validate_tuples,
)
from ...errors import InfeasibleError
from ..graphs.bounds import GraphBounds
from .affine import Curvature
from .term import Envelope, GraphTerm, Prox, Term, validate_argument_name

type Bound = ArrayLike | Sequence[float | None] | Mapping[Label, float | None] | None


class Constraint(Term, ABC):
    """A convex set for W, or for what `on` names: "L" or "scores". An optional `prox` projects onto it."""

    @abstractmethod
    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        """Return the CVXPY constraints that define the set. The rows of W and L follow `tasks`."""

    def check(self, tasks: Array, n_features: int) -> None:
        """Raise ValueError if the constraint does not fit a problem's tasks and features."""

    def resolve_columns(self, columns: Sequence[Label]) -> Constraint:
        """Return this constraint for a table whose features have the given names."""
        return self

    def snap(self, W: Array, tolerance: Array) -> Array:
        nearest = self.prox(W, 1.0) if self.supports_fast_backend else W
        return nearest if np.linalg.norm(nearest - W) <= 2 * np.linalg.norm(tolerance) else W


class GraphBound(GraphTerm, Constraint):
    """Bounds on edge weights or degrees."""

    def check(self, tasks: Array, n_features: int) -> None:
        self.tighten(GraphBounds(len(tasks)), tasks)


@dataclass(frozen=True)
class ForbidEdges(GraphBound):
    """L_ij = 0 for the given pairs of task labels."""

    pairs: Iterable[tuple[Label, Label]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "pairs", validate_tuples("ForbidEdges", self.pairs))

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        i, j = find_pair_indices("ForbidEdges", self.pairs, tasks)
        return [variable[i, j] == 0] if len(i) else []

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.limit_pairs(*find_pair_indices("ForbidEdges", self.pairs, tasks), 0, 0)


@dataclass(frozen=True)
class EdgeBounds(GraphBound):
    """lower ≤ −L_ij ≤ upper for all pairs of tasks, or for the given pairs of labels."""

    lower: float | None = None
    upper: float | None = None
    pairs: Iterable[tuple[Label, Label]] | None = None

    def __post_init__(self) -> None:
        if _validate_bounds("EdgeBounds", self.lower, self.upper, minimum=0)[0].ndim:
            raise ValueError("EdgeBounds takes one lower and one upper bound; use several for several pairs")
        if self.pairs is not None:
            object.__setattr__(self, "pairs", validate_tuples("EdgeBounds", self.pairs))

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        i, j = np.triu_indices(len(tasks), 1) if self.pairs is None else self._find_pairs(tasks)
        return (
            _build_bound_constraints(-variable[i, j], *_validate_bounds("EdgeBounds", self.lower, self.upper))
            if len(i)
            else []
        )

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        lower, upper = map(float, _validate_bounds("EdgeBounds", self.lower, self.upper))
        if self.pairs is None:
            bounds.limit_edges(lower, upper)
        else:
            bounds.limit_pairs(*self._find_pairs(tasks), lower, upper)

    def _find_pairs(self, tasks: Array) -> tuple[Array, Array]:
        return find_pair_indices("EdgeBounds", self.pairs or (), tasks)


@dataclass(frozen=True)
class DegreeBounds(GraphBound):
    """lower ≤ L_ii ≤ upper. Each is a number, one value per task, or a dict from labels to values."""

    lower: Bound = None
    upper: Bound = None

    def __post_init__(self) -> None:
        _copy_bounds(self)
        if not isinstance(self.lower, Mapping) and not isinstance(self.upper, Mapping):
            _validate_bounds("DegreeBounds", self.lower, self.upper, minimum=0)

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        indices = np.arange(len(tasks))
        return _build_bound_constraints(variable[indices, indices], *self._get_task_bounds(tasks))

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.limit_degrees(*self._get_task_bounds(tasks))

    def _get_task_bounds(self, tasks: Array) -> tuple[Array, Array]:
        def expand_bound(bound: Bound, default: float) -> Bound:
            if not isinstance(bound, Mapping):
                return bound
            values = np.full(len(tasks), default)
            values[find_task_indices("DegreeBounds", bound, tasks)] = _convert_bound(
                "DegreeBounds", list(bound.values()), default
            )
            return values

        lower = expand_bound(self.lower, -np.inf)
        upper = expand_bound(self.upper, np.inf)
        return _validate_bounds("DegreeBounds", lower, upper, minimum=0, dimension=(len(tasks), "task"))


@dataclass(frozen=True)
class TotalDegree(GraphBound):
    """tr L = total, which is twice the sum of the edge weights (Dong et al. 2016)."""

    total: float

    def __post_init__(self) -> None:
        validate_float("total", self.total)

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        return [cp.trace(variable) == self.total]

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.fix_total(self.total)


@dataclass(frozen=True)
class WeightBounds(Constraint):
    """lower ≤ W ≤ upper. Each is a number or one value per feature, with None for no bound.

    For an estimator, each may also be a dict or Series by column name, which leaves other columns free.
    """

    coupled_axes = ()

    lower: Bound = None
    upper: Bound = None

    def __post_init__(self) -> None:
        for side in ("lower", "upper"):
            object.__setattr__(self, side, _convert_series(getattr(self, side)))
        if not any(isinstance(bound, Mapping) for bound in (self.lower, self.upper)):
            vars(self)["bound_arrays"] = tuple(
                map(np.array, _validate_bounds("WeightBounds", self.lower, self.upper))
            )
        _copy_bounds(self)

    def resolve_columns(self, columns: Sequence[Label]) -> Constraint:
        def order_bound(bound: Bound) -> Bound:
            if not isinstance(bound, Mapping):
                return bound
            for name in bound:
                if name not in columns:
                    features = ", ".join(map(repr, columns[:20]))
                    raise ValueError(
                        f"WeightBounds names {name!r}, which is not among the features: {features}"
                    )
            return [bound.get(name) for name in columns]

        return WeightBounds(order_bound(self.lower), order_bound(self.upper))

    def check(self, tasks: Array, n_features: int) -> None:
        self.get_feature_bounds(n_features)

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        return _build_bound_constraints(variable, *self.get_feature_bounds(variable.shape[1]))

    def prox(self, W: Array, step: float) -> Array:
        return W.clip(*self.bound_arrays)

    def restrict_to_features(self, features: Array) -> Term | None:
        return WeightBounds(*(bound[features] if bound.ndim else float(bound) for bound in self.bound_arrays))

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        lower, upper = self.bound_arrays
        below = s + sigma * (W - lower)
        above = s + sigma * (W - upper)
        Z = np.where(below <= 0, lower, np.where(above >= 0, upper, W + s / sigma))
        is_active = (below <= 0) | (above >= 0)
        subgradient = np.minimum(below, 0) + np.maximum(above, 0)
        return Envelope(Z, subgradient, lambda sigma: Curvature.diagonal(sigma * is_active))

    def snap(self, W: Array, tolerance: Array) -> Array:
        for bound in self.bound_arrays:
            W = np.where(np.abs(W - bound) <= tolerance, bound, W)
        return W

    @cached_property
    def bound_arrays(self) -> tuple[Array, Array]:
        return _validate_bounds("WeightBounds", self.lower, self.upper)

    def get_feature_bounds(self, n_features: int) -> tuple[Array, Array]:
        """Return both bounds for each feature, infinite where there is none."""
        return _validate_bounds("WeightBounds", self.lower, self.upper, dimension=(n_features, "feature"))


class CustomConstraint(Constraint):
    """A constraint that is declared by a function.

    Args:
        function: takes a CVXPY expression and returns one convex constraint or a list of them. It may create
            variables.
        on: what `function` takes: "W", (tasks, features); "L", (tasks, tasks); or "scores", the linear
            prediction of each row. The default is "W", unless `function` names its parameter `L` or
            `scores`, which raises ValueError.
        prox: optionally, `prox(W, step)`, which projects W onto the set in NumPy and ignores `step`.
    """

    def __init__(
        self,
        function: Callable[[cp.Expression], cp.Constraint | list[cp.Constraint]],
        on: str | None = None,
        prox: Prox | None = None,
    ) -> None:
        self.function = function
        self.on = validate_argument_name(infer_argument_name(function) if on is None else on)
        if prox is not None:
            vars(self)["prox"] = prox

    def cvxpy(self, variable: cp.Expression, tasks: Array) -> list[cp.Constraint]:
        return validate_constraints(self.function(variable), repr(self))

    def __repr__(self) -> str:
        return f"CustomConstraint({describe_function(self.function)}, on={self.on!r})"


def _convert_series(bound: Any) -> Bound:
    """Return a pandas Series as a dict, or as a list if it has the default index. NaN becomes None."""
    if not hasattr(bound, "iloc"):
        return bound
    values = [None if missing else value for value, missing in zip(bound, bound.isna())]
    return values if list(bound.index) == list(range(len(bound))) else dict(zip(bound.index, values))


def _copy_bounds(constraint: DegreeBounds | WeightBounds) -> None:
    """Copy the caller's bounds, so that they cannot change later. A pandas Series counts as a dict."""
    for side, default in (("lower", -np.inf), ("upper", np.inf)):
        bound = getattr(constraint, side)
        if hasattr(bound, "keys"):
            object.__setattr__(constraint, side, dict(bound))
        elif np.ndim(bound):
            object.__setattr__(constraint, side, tuple(_convert_bound(side, bound, default).tolist()))


def _convert_bound(name: str, bound: Bound, default: float) -> Array:
    if isinstance(bound, Mapping):
        raise ValueError(
            f"{name} is by column name, which only an estimator knows; give one value per feature"
        )
    if isinstance(bound, list | tuple):
        return to_float_array(name, [default if value is None else value for value in bound])
    return to_float_array(name, default if bound is None else bound)


def _validate_bounds(
    name: str, lower: Bound, upper: Bound, minimum: float = -np.inf, dimension: tuple[int, str] | None = None
) -> tuple[Array, Array]:
    """Return both bounds as arrays of one shape, with infinities for None."""
    low = _convert_bound(f"{name} lower", lower, -np.inf)
    high = _convert_bound(f"{name} upper", upper, np.inf)
    shapes = {low.shape, high.shape, dimension[:1] if dimension else ()} - {()}
    if len(shapes) > 1 or max(low.ndim, high.ndim) > 1:
        expected = (
            f"one value for each of the {dimension[0]} {dimension[1]}s"
            if dimension
            else "lists of one length"
        )
        raise ValueError(f"{name} takes numbers or {expected}, not shapes {low.shape} and {high.shape}")
    shape = max(shapes, default=())
    low = np.broadcast_to(low, shape)
    high = np.broadcast_to(high, shape)
    if np.isnan(low).any() or np.isnan(high).any():
        raise ValueError(f"{name} has a bound that is NaN; use None or infinity for no bound")
    if ((low < minimum) & (low > -np.inf)).any():
        raise ValueError(f"{name} lower must be non-negative, not {lower!s}")
    if ((np.maximum(low, minimum) > high) | (low == np.inf) | (high == -np.inf)).any():
        raise InfeasibleError(
            f"{name}(lower={lower!s}, upper={upper!s}) is contradictory: no value meets both"
        )
    return low, high


def _build_bound_constraints(expression: cp.Expression, lower: Array, upper: Array) -> list[cp.Constraint]:
    """Return constraints for the finite bounds only, since solvers reject infinite ones."""
    constraints = []
    for sign, bound in ((-1, lower), (1, upper)):
        bound = np.broadcast_to(bound, expression.shape)
        finite = np.isfinite(bound)
        if finite.all():  # The dual then has the shape of the expression.
            constraints.append(sign * expression <= sign * bound)
        elif finite.any():
            constraints.append(sign * expression[finite] <= sign * bound[finite])
    return constraints
