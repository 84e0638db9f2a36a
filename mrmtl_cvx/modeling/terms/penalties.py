"""Convex terms that are added to the objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._utils.expressions import (
    cp,
    describe_function,
    infer_argument_name,
    validate_constraints,
    validate_expression,
)
from ..._utils.solvers import run_solver
from ..._utils.validation import Array, validate_float
from ..graphs.bounds import GraphBounds
from ..graphs.graph import Graph
from ..indicators import remove_indicators
from .affine import Curvature
from .term import Envelope, GraphTerm, Prox, Term, validate_argument_name


class Penalty(Term, ABC):
    """A convex function of W, or of what `on` names: "L" or "scores". Only `cvxpy` is required."""

    @abstractmethod
    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        """Return the scalar CVXPY expression, which defines the penalty. Its own variables are minimised."""

    def value(self, point: Array) -> float:
        """Return the penalty at `point`, an array of its argument's shape."""
        expression = cp.sum(self.cvxpy(cp.Constant(point)))
        if not expression.variables():
            with np.errstate(all="ignore"):
                return float(expression.value)
        constraints: list[cp.Constraint] = []
        objective = cp.Minimize(remove_indicators(expression, constraints))
        model = cp.Problem(objective, constraints)
        run_solver(model, "CLARABEL")
        return np.nan if model.value is None else float(model.value)

    def evaluate_graph(self, graph: Graph) -> float:
        """Return `value` for a penalty on L. An override need not form L."""
        return self.value(graph.laplacian())


@dataclass(frozen=True)
class _Norm(Penalty):
    """A multiple a of a norm. Its envelope's gradient is s + σW, projected onto the dual ball of radius a."""

    strength: float

    def __post_init__(self) -> None:
        validate_float("strength", self.strength, zero=True)

    def prox(self, W: Array, step: float) -> Array:
        return self.envelope(W, np.zeros_like(W), np.full((1, 1), 1 / step)).point

    def restrict_to_features(self, features: Array) -> Term | None:
        return None if 1 in self.coupled_axes else self


class L1(_Norm):
    """The lasso penalty, `strength · Σ |W|`: each task uses few features."""

    coupled_axes = ()

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return self.strength * cp.sum(cp.abs(variable))

    def value(self, point: Array) -> float:
        return self.strength * float(np.abs(point).sum())

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        G = s + sigma * W
        clipped = G.clip(-self.strength, self.strength)
        return Envelope(
            (G - clipped) / sigma, clipped, lambda sigma: Curvature.diagonal(sigma * (clipped == G))
        )

    def merge_with(self, other: Term) -> Term | None:
        return SparseGroup(self, other) if isinstance(other, L21) else None


class L21(_Norm):
    """The group lasso, `strength` times the sum of the norms of W's columns: all tasks share few features."""

    coupled_axes = (0,)

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return self.strength * cp.sum(cp.norm(variable, 2, axis=0))

    def value(self, point: Array) -> float:
        return self.strength * float(np.linalg.norm(point, axis=0).sum())

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        G = s + sigma * W
        radius = self.strength
        norms = np.sqrt(np.einsum("ij,ij->j", G, G))
        directions = np.divide(G, norms, out=np.zeros_like(G), where=norms > radius)
        lengths = np.maximum(norms - radius, 0) / sigma

        def compute_curvature(sigma: Array) -> Curvature:
            # The curvature is zero along each column, and this across it.
            tangential = sigma * radius / (radius + sigma * lengths) if radius else 0 * lengths
            return Curvature(
                lambda D: tangential * (D - directions * np.einsum("ij,ij->j", directions, D)),
                tangential * (1 - directions**2),
            )

        return Envelope(
            directions * lengths, np.where(norms > radius, radius * directions, G), compute_curvature
        )

    def snap(self, W: Array, tolerance: Array) -> Array:
        return np.where((np.abs(W) <= tolerance).all(axis=0), 0.0, W)


@dataclass(frozen=True)
class SparseGroup(Penalty):
    """L1 + L21, whose proximal map is that of L1 followed by that of L21 (Simon et al. 2013)."""

    coupled_axes = (0,)

    entries: L1
    groups: L21

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return self.entries.cvxpy(variable) + self.groups.cvxpy(variable)

    def value(self, point: Array) -> float:
        return self.entries.value(point) + self.groups.value(point)

    def prox(self, W: Array, step: float) -> Array:
        return self.groups.prox(self.entries.prox(W, step), step)

    def restrict_to_features(self, features: Array) -> Term | None:
        return self

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        first = self.entries.envelope(W, s, sigma)
        is_free = first.point != 0
        second = self.groups.envelope(W * is_free, (s - first.subgradient) * is_free, sigma)

        def compute_curvature(sigma: Array) -> Curvature:
            diagonal = sigma * ~is_free
            inner = second.curvature(sigma)
            return Curvature(
                lambda D: diagonal * D + is_free * inner.apply(is_free * D),
                diagonal + is_free * inner.weights,
            )

        return Envelope(second.point, first.subgradient + second.subgradient, compute_curvature)


class TraceNorm(_Norm):
    """`strength` times the sum of W's singular values: the tasks share a few directions."""

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        return self.strength * cp.normNuc(variable)

    def value(self, point: Array) -> float:
        return self.strength * float(np.linalg.svd(point, compute_uv=False).sum())

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        U, values, Vt = np.linalg.svd(s + sigma * W, full_matrices=False)
        clipped = np.minimum(values, self.strength)
        shrunk = (values - clipped) / sigma.item()

        def compute_curvature(sigma: Array) -> Curvature:
            return _differentiate_clipping(U, clipped + sigma.item() * shrunk, clipped, Vt, sigma.item())

        return Envelope(U * shrunk @ Vt, U * clipped @ Vt, compute_curvature)

    def snap(self, W: Array, tolerance: Array) -> Array:
        if (np.abs(W) <= tolerance).all():
            return np.zeros_like(W)
        U, values, Vt = np.linalg.svd(W, full_matrices=False)
        # Features may be in any units, so each has its own tolerance.
        is_negligible = (values[:, None] * np.abs(Vt) <= np.linalg.norm(tolerance, axis=0)).all(axis=1)
        return W - U[:, is_negligible] * values[is_negligible] @ Vt[is_negligible]


def _differentiate_clipping(U: Array, values: Array, clipped: Array, Vt: Array, factor: float) -> Curvature:
    """Differentiate U diag(values) Vᵀ ↦ `factor` · U diag(clipped) Vᵀ (Lewis and Sendov 2005)."""
    unclipped = (values == clipped).astype(float)
    differences = values[:, None] - values
    sums = values[:, None] + values
    limits = np.outer(unclipped, unclipped)
    symmetric = np.divide(clipped[:, None] - clipped, differences, out=limits.copy(), where=differences != 0)
    skew = np.divide(clipped[:, None] + clipped, sums, out=limits, where=sums > 0)
    complement = np.divide(clipped, values, out=unclipped, where=values > 0)  # Outside the span of U or V.
    direct = (symmetric + skew) / 2 - complement[:, None] - complement
    transposed = (symmetric - skew) / 2

    def apply_derivative(D: Array) -> Array:
        left = U.T @ D
        core = left @ Vt.T
        inside = complement[:, None] * left + (direct * core + transposed * core.T) @ Vt
        return factor * (D @ Vt.T * complement @ Vt + U @ inside)

    if len(U) < Vt.shape[1]:  # With more features than tasks, the left singular vectors dominate.
        return Curvature(
            apply_derivative, np.repeat(factor * U**2 @ complement[:, None], Vt.shape[1], axis=1)
        )
    return Curvature(apply_derivative, np.tile(factor * complement, (len(U), 1)), Vt.T)


@dataclass(frozen=True)
class LogDegree(GraphTerm, Penalty):
    """`−strength · Σ log L_ii`, which leaves no task without an edge (Kalofolias 2016)."""

    strength: float

    def __post_init__(self) -> None:
        validate_float("strength", self.strength)

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        indices = np.arange(variable.shape[0])
        return -self.strength * cp.sum(cp.log(variable[indices, indices]))

    def evaluate_graph(self, graph: Graph) -> float:
        # A degree of an intermediate graph may round to zero.
        return -self.strength * float(np.log(np.maximum(graph.degrees, np.finfo(float).tiny)).sum())

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        bounds.barrier += self.strength


class CustomPenalty(Penalty):
    """A penalty that is declared by a function.

    Args:
        function: takes a CVXPY expression and returns a convex scalar one, or a pair of that and a list of
            constraints. Variables that it creates are minimised out, subject to those.
        on: what `function` takes: "W", (tasks, features); "L", (tasks, tasks); or "scores", the linear
            prediction of each row. The default is "W", unless `function` names its parameter `L` or
            `scores`, which raises ValueError.
        prox: optionally, the proximal map `prox(W, step)` in NumPy, as in `Penalty.prox`.
    """

    def __init__(
        self,
        function: Callable[[cp.Expression], cp.Expression | tuple[cp.Expression, list[cp.Constraint]]],
        on: str | None = None,
        prox: Prox | None = None,
    ) -> None:
        self.function = function
        self.on = validate_argument_name(infer_argument_name(function) if on is None else on)
        if prox is not None:
            vars(self)["prox"] = prox

    def cvxpy(self, variable: cp.Expression) -> cp.Expression:
        expression = self.function(variable)
        if isinstance(expression, tuple) and len(expression) == 2:
            constraints = validate_constraints(expression[1], repr(self))
            expression = expression[0] + cp.transforms.indicator(constraints)
        return validate_expression(expression, variable, (), repr(self))

    def __repr__(self) -> str:
        return f"CustomPenalty({describe_function(self.function)}, on={self.on!r})"
