"""The compiler's entry point, and its checks on a declaration."""

import numpy as np

from ..._utils.expressions import cp, validate_expression
from ..._utils.validation import Array
from ..terms.losses import Loss
from .analysis import (
    OUTWARD,
    compute_score_scale,
    extend_function,
    find_domain,
    find_kinks,
    is_piecewise_linear,
)
from .compiled import CompiledCompositeLoss, CompiledKinkedLoss, CompiledLoss, CompiledSmoothLoss
from .nodes import Node, Remainder
from .parser import ExpressionParser, UnsupportedExpressionError

PROBE_COUNT = 8  # For each range of scores; a probe finds a dependence on one other row with probability 1/4.


def compile_loss(loss: Loss, y: Array) -> CompiledLoss | None:
    """Derive the value, derivatives and kinks of a loss from its CVXPY expression.

    Args:
        loss: the declaration. Only its `cvxpy` method is compiled, with the current parameter values.
        y: the targets, of shape (rows,).

    Returns:
        A loss for exactly these rows, or None if the expression has an atom without a rule.

    Raises:
        ValueError: if the loss is not elementwise, has an empty domain, or has a parameter without a value.
        NotConvexError: if it is not convex by CVXPY's rules.
    """
    z = cp.Variable(len(y))
    expression = validate_expression(loss.cvxpy(y, z), z, y.shape, repr(loss))
    parser = ExpressionParser(len(y))
    with np.errstate(all="ignore"):
        try:
            function = parser.parse_expression(expression, parser.row_indices)
        except UnsupportedExpressionError:
            _check_elementwise(loss, y, expression, z)
            return None
        return _build_loss(loss, expression, y, function, parser.domain_functions)


def _build_loss(
    loss: Loss, expression: cp.Expression, y: Array, function: Node, domain_functions: list[Node]
) -> CompiledLoss:
    scale = compute_score_scale(function, len(y))
    bounds = find_domain(domain_functions, scale)
    is_empty = bounds[0] >= bounds[1]
    if is_empty.any():
        row = is_empty.argmax()
        raise ValueError(
            f"the domain of {loss!r} is empty or a single point in row {row}, where y={y[row]:g}"
        )
    bound_kinks = np.empty((3, 0, len(y)))
    if np.isfinite(bounds).any():
        function = extend_function(function, bounds, scale, float(np.abs(y).mean()))
        bound_kinks = _build_bound_kinks(bounds, np.isfinite(bounds) & ~function.is_barrier)
    kinks, radius = find_kinks(function, bounds, scale)
    loss_class: type[CompiledLoss] = CompiledCompositeLoss
    if not kinks.size and not bound_kinks.size:
        loss_class = CompiledSmoothLoss
    elif is_piecewise_linear(function) and (kinks[1] < kinks[2]).all():
        loss_class = CompiledKinkedLoss
        kinks[1:, 0] += Remainder(function, kinks, radius).evaluate(kinks[0, 0])[1]
    kink_table = np.concatenate([kinks, bound_kinks], axis=1)
    return loss_class(loss, expression, function, bounds, scale, kink_table, radius)


def _build_bound_kinks(bounds: Array, is_attainable: Array) -> Array:
    """Return the bounds that an optimum may lie on, as kinks with an infinite outer slope."""
    outer_slopes = np.where(is_attainable, OUTWARD * np.inf, 0)
    at = np.where(is_attainable, bounds, 0)
    kinks = np.stack([at, np.minimum(outer_slopes, 0), np.maximum(outer_slopes, 0)])
    return kinks[:, is_attainable.any(axis=1)]


def _check_elementwise(loss: Loss, y: Array, expression: cp.Expression, z: cp.Variable) -> None:
    """Raise ValueError if changing the scores of some rows changes the loss of another."""
    rng = np.random.default_rng(0)
    for center, width in ((y, 1), (0, 1), (0, -1), (-1e3, 2e3), (0, 1e6), (0, -1e6)) * PROBE_COUNT:
        scores, other_scores = center + width * rng.random((2, len(y)))
        is_fixed = rng.random(len(y)) < 0.5
        z.value = scores
        before = np.array(expression.value)
        z.value = np.where(is_fixed, scores, other_scores)
        after = np.array(expression.value)
        has_changed = is_fixed & (np.abs(after - before) > 1e-9 * np.abs(before))
        if has_changed.any():
            raise ValueError(
                f"{loss!r} is not elementwise: the loss of row {has_changed.argmax()} depends on the scores "
                "of other rows. CVXPY reads y * z as an inner product, so write cp.multiply(y, z); state "
                "a term that couples rows as a penalty"
            )
