"""Checks a compiled loss against CVXPY's own evaluation of its expression, on the rows of a certificate.

α is a subgradient of the convex ℓ at z if and only if ℓ(z + h) − ℓ(z) ≥ αh for every h, where ℓ is infinite
outside its domain. Short chords detect a wrong slope, and longer ones a wrong kink or bound.
"""

import numpy as np

from ..._utils.expressions import cp
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.loss_compiler import CompiledLoss, is_even_power

CHORD_LENGTHS = np.array([[0], [-1e-7], [1e-7], [-1e-4], [1e-4]])  # Relative to a row's and the mean |z|.
MAX_CENTER_SHIFT = 1e-8  # Likewise, for a score on a bound of the domain, where CVXPY may have no value.
VALUE_TOLERANCE = 32 * np.finfo(float).eps  # Relative to the running error bound of a value.
MIN_TOLERANCE = 1e-40  # The compiled exponential does not underflow, so it exceeds CVXPY's by up to 1e-52.


@np.errstate(all="ignore")
def check_declared_slopes(
    problem: Problem, z: Array, slopes: Array, rounding: Array | float = 0.0, gap: float = 0.0
) -> bool:
    """Return whether CVXPY confirms a compiled loss's domain, values and `slopes`; True for other losses.

    Args:
        problem: the problem, with its loss.
        z: the scores, of shape (rows,).
        slopes: the claimed subgradients, C ω ℓ′.
        rounding: the rounding error of z, within which a slope may be taken and the domain left.
        gap: the ε that the certificate already charges for `slopes`.
    """
    loss = problem.loss
    if not isinstance(loss, CompiledLoss):
        return True
    row_weights = problem.C * problem.sample_weight
    is_inside = (loss.bounds[0] <= z + rounding) & (z - rounding <= loss.bounds[1])
    centers = loss.clip_scores(z)
    score_scale = np.abs(z) + (np.abs(z).mean() or 1)
    is_inside &= np.abs(centers - z) <= MAX_CENTER_SHIFT * score_scale
    points = centers + CHORD_LENGTHS * score_scale
    values = evaluate_declaration(loss.expression, points)
    magnitude = loss.function.compute_magnitude(centers) + np.abs(values)
    tolerance = VALUE_TOLERANCE * magnitude + MIN_TOLERANCE
    has_value = np.isfinite(values[0]) & (np.abs(values[0] - loss.value(problem.y, centers)) <= tolerance[0])
    steps = points[1:] - centers
    chord_slopes = row_weights * (values[1:] - values[0]) / steps
    # At a kink, a shift of z changes the chord by the shift times the jump in slope.
    shift = rounding + np.abs(centers - z)
    slack = row_weights * tolerance[1:] + gap + 2 * shift * (np.abs(slopes) + np.abs(chord_slopes))
    is_supported = (values[1:] == np.inf) | ((chord_slopes - slopes) * steps >= -slack)
    return bool((is_inside & has_value & is_supported.all(axis=0))[row_weights > 0].all())


def evaluate_declaration(expression: cp.Expression, points: Array) -> Array:
    """Return CVXPY's value of an elementwise expression at `points`, (points, rows); inf outside its domain.

    The value alone would not do: CVXPY evaluates inv_pos(−1) as −1.
    """
    row_count = points.shape[1]
    constraints = _list_domain_constraints(expression)
    variables = expression.variables()
    values = np.empty(points.shape)
    for index, scores in enumerate(points):
        for variable in variables:
            variable.save_value(scores)
        values[index] = expression.value
        for constraint in constraints:
            is_violated = constraint.expr.value > 0
            if is_violated.shape[-1] != row_count:
                is_violated = is_violated.T
            values[index, is_violated.reshape(-1, row_count).any(axis=0)] = np.inf
    return values


def _list_domain_constraints(expression: cp.Expression) -> list[cp.Constraint]:
    """Return the inequalities that the atoms of `expression` impose on z, except those that signs imply."""
    constraints = [item for argument in expression.args for item in _list_domain_constraints(argument)]
    # CVXPY's `domain` restricts x ** 2.0 to x ≥ 0, although its solvers receive x ** 2.
    if expression.args and not is_even_power(expression):
        constraints += [
            item for item in expression._domain() if item.variables() and not item.expr.is_nonpos()
        ]
    return constraints
