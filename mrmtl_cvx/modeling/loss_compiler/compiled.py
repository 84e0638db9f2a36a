"""Losses whose NumPy methods evaluate nodes. They are bound to the compiled rows, and ignore `y`."""

from __future__ import annotations  # Otherwise the dataclass evaluates `cp.Expression`, importing CVXPY.

from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._utils.expressions import cp
from ..._utils.validation import Array
from ..terms.losses import Kink, KinkedLoss, Loss, SmoothLoss
from .analysis import OUTWARD
from .atoms import evaluate_logistic
from .nodes import Affine, Composition, Constant, Extension, Node, Remainder, combine_linearly, select_rows

ASYMPTOTE_DISTANCE = 1e12  # In units of a row's scale; a slope there has reached its limit.
DELEGATED_ATTRIBUTES = (
    *("binary", "target_rule", "accepts", "check_targets", "get_descent_direction"),
    *("inverse_link", "apply_link", "deviance", "compute_errors"),
)


@dataclass(frozen=True, eq=False, repr=False)
class CompiledLoss(Loss):
    """A declared loss on fixed rows, as a smooth remainder plus kinks.

    Attributes:
        declared: the user's loss, which supplies everything but the value and its derivatives.
        expression: its CVXPY expression for the compiled rows, in one variable.
        function: the loss, extended to a finite convex function outside its domain.
        bounds: each row's domain, of shape (2, rows).
        scale: for each row, the magnitude of z that sets the rounding error of `function`.
        kink_table: at, left and right, of shape (3, kinks, rows). A bound that is no barrier is a last kink
            whose outer slope is infinite.
        kink_radius: the resolution of each kink that is not a bound.
    """

    declared: Loss
    expression: cp.Expression
    function: Node
    bounds: Array
    scale: Array
    kink_table: Array
    kink_radius: Array

    def __post_init__(self) -> None:
        vars(self).update({name: getattr(self.declared, name) for name in DELEGATED_ATTRIBUTES})

    def __repr__(self) -> str:
        return repr(self.declared)

    def cvxpy(self, y: Array, z: cp.Expression) -> cp.Expression:
        return self.declared.cvxpy(y, z)

    def value(self, y: Array, z: Array) -> Array:
        return self._evaluate_derivative(z, 0)

    def select_rows(self, index: Array) -> CompiledLoss:
        names = ("function", "bounds", "scale", "kink_table", "kink_radius")
        return replace(self, **{name: select_rows(getattr(self, name), index) for name in names})

    @property
    def score_bounds(self) -> Array | None:
        return self.bounds if isinstance(self.function, Extension) else None

    @property
    def is_barrier(self) -> Array:
        """A mask, (2, rows), of the bounds at which the slope diverges, so that no optimum lies on them."""
        assert isinstance(self.function, Extension)
        return self.function.is_barrier

    def relax_barriers(self, margin: float) -> CompiledLoss:
        """Return the loss extended quadratically from `margin` inside each barrier, relative to `scale`."""
        assert isinstance(self.function, Extension)
        distance = margin * np.minimum(self.scale, self.bounds[1] - self.bounds[0]) * self.is_barrier
        return replace(
            self, function=replace(self.function, bounds=self.function.bounds - OUTWARD * distance)
        )

    def smooth_kinks(self, width: float) -> CompiledLoss:
        """Return a smooth approximation, in which each kink is a softplus over `width` / the total jump.

        The values change by less than `width`. A loss on a restricted domain is returned as it is.
        """
        if not self.kink_radius.size or self.score_bounds is not None:
            return self
        _, left, right = self.kink_table
        tau = width / (right - left).sum(axis=0).max()
        summands: list[tuple[Constant, Node]] = [
            (1.0, Remainder(self.function, self.kink_table, self.kink_radius))
        ]
        for at, left, right in zip(*self.kink_table):
            summands.append((left, Affine(1.0, -at)))
            summands.append(
                (tau * (right - left), Composition(evaluate_logistic, Affine(1 / tau, -at / tau)))
            )
        return self._convert_to(CompiledSmoothLoss, combine_linearly(*summands))

    def clip_scores(self, z: Array) -> Array:
        """Return the nearest scores at which `function` is not extended."""
        return z.clip(*self.function.bounds) if isinstance(self.function, Extension) else z

    def is_extended(self, z: Array) -> Array:
        """Return a mask of the rows whose score lies in the quadratic extension past a barrier."""
        assert isinstance(self.function, Extension)
        return (self.is_barrier & (OUTWARD * (z - self.function.bounds) > 0)).any(axis=0)

    @np.errstate(all="ignore")
    def compute_asymptotes(self) -> tuple[Array, Array]:
        """Return the outward slope and the curvature as z → −∞ and z → +∞, each of shape (2, rows)."""
        _, slope, curvature = self.function.evaluate(OUTWARD * ASYMPTOTE_DISTANCE * self.scale)
        slope = np.where(np.isfinite(self.bounds), np.inf, OUTWARD * slope)
        return slope, np.broadcast_to(curvature, slope.shape)

    def _convert_to[Kind: CompiledLoss](self, loss_class: type[Kind], function: Node) -> Kind:
        kinks = self.kink_table, self.kink_radius
        return loss_class(self.declared, self.expression, function, self.bounds, self.scale, *kinks)

    @np.errstate(all="ignore")  # A line search may overflow; it then shortens its step.
    def _evaluate_derivative(self, z: Array, order: int) -> Array:
        # A Newton step requests the value, the slope and the curvature at the same scores.
        cached_scores, derivatives = vars(self).get("_last_evaluation", (None, ()))
        if not np.array_equal(z, cached_scores):
            derivatives = self.function.evaluate(z)
            vars(self)["_last_evaluation"] = z.copy(), derivatives
        result = derivatives[order]
        return result if np.shape(result) == z.shape else np.full(z.shape, result)


class CompiledSmoothLoss(CompiledLoss, SmoothLoss):
    """A compiled loss without kinks."""

    def slope(self, y: Array, z: Array) -> Array:
        return self._evaluate_derivative(z, 1)

    def curvature(self, y: Array, z: Array) -> Array:
        return np.maximum(self._evaluate_derivative(z, 2), 0)


class CompiledKinkedLoss(CompiledLoss, KinkedLoss):
    """A compiled piecewise-linear loss. Its value differs from the sum over its kinks by a constant."""

    def kinks(self, y: Array) -> list[Kink]:
        return list(zip(*self.kink_table))

    def stack_kinks(self, y: Array) -> Array:
        return self.kink_table


class CompiledCompositeLoss(CompiledLoss):
    """A compiled loss with both a smooth part and kinks."""

    @cached_property
    def smooth_part(self) -> SmoothLoss:
        function = self.function
        if len(self.kink_radius):
            function = Remainder(function, self.kink_table[:, : len(self.kink_radius)], self.kink_radius)
        return self._convert_to(CompiledSmoothLoss, function)

    @property
    def kinked_part(self) -> KinkedLoss:
        return self._convert_to(CompiledKinkedLoss, self.function)
