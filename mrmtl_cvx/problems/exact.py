"""Both steps in exact rational arithmetic, independent of either backend.

Each step is formulated as a strictly convex quadratic program over a box. Pivoting terminates only at a
point that satisfies the optimality conditions exactly. Inputs are read as the decimals in the case files.
"""

from fractions import Fraction
from itertools import combinations
from typing import Any

import numpy as np

from mrmtl_cvx import EdgeBounds, ForbidEdges, Problem, WeightBounds
from mrmtl_cvx._utils.validation import Array
from mrmtl_cvx.modeling.terms.registry import LOSS_CODECS, find_codec_name

# The minimum and maximum slope of each loss, from its definition in the case format and not from its class.
_SLOPE_BOUNDS = {
    "absolute": lambda loss, y: (_to_rational(-1), _to_rational(1)),
    "quantile": lambda loss, y: (-_to_rational(loss.q), 1 - _to_rational(loss.q)),
    "hinge": lambda loss, y: (np.minimum(-y, 0), np.maximum(-y, 0)),
}


def supports_problem(problem: Problem) -> bool:
    """Return whether this module can solve both steps of `problem`."""
    if problem.intercept or problem.penalties:
        return False
    if _get_loss_name(problem) in _SLOPE_BOUNDS:
        # The dual is strictly convex only if no task has more rows than features.
        return not problem.constraints and int(np.bincount(problem.data.index).max()) <= problem.n_features
    is_box = all(isinstance(term, EdgeBounds | ForbidEdges | WeightBounds) for term in problem.constraints)
    return _get_loss_name(problem) == "squared" and is_box


def solve_w_step(problem: Problem, L: Array) -> Array:
    """Return the optimal W (tasks, features) for the Laplacian L, rounded once to float64."""
    n = problem.n_tasks
    d = problem.n_features
    K = np.kron(np.eye(n, dtype=int) + _to_rational(problem.gamma) * _to_rational(L), np.eye(d, dtype=int))
    A = _to_rational([np.kron(problem.tasks == label, x) for label, x in zip(problem.task, problem.X)])
    y = _to_rational(problem.y)
    shifted_y = y - _to_rational(problem.offset)
    row_weights = _to_rational(problem.C) * _to_rational(problem.sample_weight)
    if _get_loss_name(problem) == "squared":
        lower = np.full((n, d), -np.inf)
        upper = np.full((n, d), np.inf)
        for term in problem.constraints:
            if isinstance(term, WeightBounds):
                lower[:], upper[:] = term.get_feature_bounds(d)
        H = A.T * row_weights @ A + K
        g = -A.T @ (row_weights * shifted_y)
        w = _solve_box_qp(H, g, _to_rational(lower).flat, _to_rational(upper).flat)
    else:
        # The loss is the maximum of α (z − y) over an interval of slopes α, and w = −K⁻¹Aᵀα/2.
        lower, upper = _SLOPE_BOUNDS[_get_loss_name(problem)](problem.loss, y)
        response = _solve_linear_system(K, A.T) / 2
        w = -response @ _solve_box_qp(A @ response, shifted_y, row_weights * lower, row_weights * upper)
    return w.reshape(n, d).astype(float)


def solve_l_step(problem: Problem, W: Array) -> Array:
    """Return the Laplacian Σ s_e B_e nearest to L0 − WWᵀ/γ0, where B_e is the Laplacian of edge e."""
    n = problem.n_tasks
    W = _to_rational(W)
    target = _to_rational(problem.prior_graph.laplacian())
    if problem.gamma0 < np.inf:
        target = target - W @ W.T / _to_rational(problem.gamma0)
    incidence = [first - second for first, second in combinations(np.eye(n, dtype=int), 2)]
    B = _to_rational([np.outer(row, row) for row in incidence]).reshape(len(incidence), n * n)
    edges = [set(pair) for pair in combinations(problem.tasks.tolist(), 2)]
    lower = np.zeros(len(edges))
    upper = np.full(len(edges), np.inf)
    for term in problem.constraints:
        if isinstance(term, EdgeBounds | ForbidEdges):
            mask = [term.pairs is None or edge in map(set, term.pairs) for edge in edges]
            low, high = (term.lower, term.upper) if isinstance(term, EdgeBounds) else (0, 0)
            lower[mask] = np.maximum(lower[mask], low or 0)
            upper[mask] = np.minimum(upper[mask], np.inf if high is None else high)
    edge_weights = _solve_box_qp(B @ B.T, -B @ target.ravel(), _to_rational(lower), _to_rational(upper))
    return (edge_weights @ B).reshape(n, n).astype(float)


def _get_loss_name(problem: Problem) -> str:
    return find_codec_name(type(problem.loss), LOSS_CODECS) or ""


def _to_rational(values: Any) -> Any:
    convert = np.frompyfunc(lambda value: Fraction(str(value)) if abs(value) < np.inf else value, 1, 1)
    return convert(np.asarray(values, float))


def _solve_box_qp(H: Array, g: Array, lower: Any, upper: Any) -> Array:
    """Minimize xᵀHx/2 + gᵀx over lower ≤ x ≤ upper, by Murty's least-index pivoting."""
    x = np.zeros(len(g), dtype=object)
    is_free = np.ones(len(g), dtype=bool)
    while True:
        x[is_free] = 0
        x[is_free] = _solve_linear_system(H[np.ix_(is_free, is_free)], -(g + H @ x)[is_free, None])[:, 0]
        for k, slope in enumerate(H @ x + g):
            if not lower[k] <= x[k] <= upper[k]:
                x[k] = min(max(x[k], lower[k]), upper[k])
                is_free[k] = False
                break
            if (slope > 0 and x[k] > lower[k]) or (slope < 0 and x[k] < upper[k]):
                is_free[k] = True
                break
        else:
            return x


def _solve_linear_system(H: Array, rhs: Array) -> Array:
    """Return H⁻¹ rhs for a positive definite H, by Gauss-Jordan elimination."""
    augmented = np.hstack([H, rhs])
    for k in range(len(H)):
        pivot_row = augmented[k] / augmented[k, k]
        augmented -= np.outer(augmented[:, k], pivot_row)
        augmented[k] = pivot_row
    return augmented[:, len(H) :]
