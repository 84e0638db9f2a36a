"""Both steps of a tiny problem in 150-digit arithmetic, sharing nothing with the package.

Each step is a `Program`. A solution is returned only with a proof by duality gap; otherwise
`UnprovenError` is raised. The start affects only the running time.
"""

from decimal import Decimal, localcontext
from typing import Any, NamedTuple

import numpy as np

from tests.helpers.precise_program import ABSOLUTE_TOLERANCE, Program, UnprovenError
from tests.helpers.precise_terms import (
    DIGITS,
    ONE,
    ZERO,
    AffineMap,
    Bounds,
    Kinks,
    NuclearNorm,
    Smooth,
    build_identity,
    to_decimals,
)

__all__ = ["Optimum", "UnprovenError", "solve_l_step", "solve_w_step"]

MAX_LOG = Decimal(1000)  # Exceeds the logarithm of any float64 odds or rate.


class Optimum(NamedTuple):
    value: np.ndarray
    excess: float  # The start's relative suboptimality, beyond rounding error.
    intercepts: np.ndarray  # Optimal to within the duality gap, but not necessarily unique.


def solve_w_step(
    X: Any, y: Any, index: Any, L: Any, start: Any, *, loss: str, parameter: float, C: float, gamma: float,
    weight: Any = 1.0, offset: Any = 0.0, l1: float = 0.0, l21: float = 0.0, trace_norm: float = 0.0,
    bounds: Any = (-np.inf, np.inf), intercepts: Any = None,
) -> Optimum:  # fmt: skip
    """The W-step for the edges of L. `parameter` is the loss's δ, q or ε, and `index` each row's task.

    `bounds` are W's (lower, upper). `intercepts`, if given, are the start of a free intercept per task.
    """
    with localcontext(prec=DIGITS):
        n, d = np.shape(start)
        entries = np.arange(n * d).reshape(n, d)
        n_free = 0 if intercepts is None else n
        has_weight = np.broadcast_to(weight, len(y)) > 0
        y, weight, offset = (to_decimals(np.broadcast_to(v, len(y))[has_weight]) for v in (y, weight, offset))
        X = to_decimals(X[has_weight])
        index = index[has_weight]
        scale = to_decimals(C) * weight
        p = to_decimals(parameter)
        x = to_decimals(np.ravel(start))
        rows = AffineMap(entries[index], X, -offset)
        if n_free:
            x = np.r_[x, to_decimals(intercepts)]
            rows = AffineMap(np.c_[entries[index], n * d + index], np.c_[X, np.full(len(X), ONE)], -offset)
        adjacency = to_decimals(np.diag(np.diag(L)) - L)
        Q = np.full((len(x), len(x)), ZERO)
        Q[: n * d, : n * d] = np.kron(
            build_identity(n) + to_decimals(gamma) * (np.diag(adjacency.sum(axis=1)) - adjacency),
            build_identity(d),
        )
        kinks = _build_kinked_loss(loss, rows, y, p, scale, x)
        smooth = [] if kinks else [_build_smooth_loss(loss, rows, y, p, scale)]
        score_scale = ONE if loss in ("poisson", "binomial") else abs(y).max(initial=ZERO) or ONE
        terms = _build_weight_terms(
            x[entries], X, score_scale, scale, *to_decimals([l1, l21, trace_norm]), bounds
        )
        max_row_norm = abs(X).sum(axis=1).max(initial=ZERO)
        max_score = MAX_LOG + p + (abs(y) + abs(offset)).max(initial=ZERO)

        def compute_free_radius(x: Any) -> Decimal:
            # A task's loss is monotone in its intercept once all its scores exceed `max_score` in size.
            w, free = np.split(abs(x), [n * d])
            return free.max(initial=ZERO) + max_score + 2 * max_row_norm * (w.max() + ABSOLUTE_TOLERANCE)

        program = Program(Q, 0 * x, smooth, kinks + terms, n_free, compute_free_radius)
        best = program.find_minimum(x)
        W, free = np.split(best.astype(float), [n * d])
        free = np.where(np.isin(range(n), index), free, 0.0) if n_free else np.zeros(n)
        return Optimum(W.reshape(n, d), _compute_excess(program, x, best), free)


def solve_l_step(
    W: Any, prior: Any, gamma0: float, start: Any, edges: Any = (0, np.inf), degrees: Any = (0, np.inf),
    *, total_degree: float | None = None, log_degree: float = 0.0, gamma: float = 1.0,
) -> np.ndarray:  # fmt: skip
    """The L-step over the edge weights s, within (lower, upper) bounds on `edges` and on `degrees`.

    With a = `log_degree`, and 2 Σ s = `total_degree` if that is given, it minimises
    Σ (s − s0)² + ‖degrees − prior degrees‖²/2 + Σ s ‖w_i − w_j‖²/γ0 − a Σ log(degrees)/(γ γ0).
    """
    n = len(W)
    i, j = np.triu_indices(n, 1)
    if n == 1:
        return np.zeros((1, 1))
    with localcontext(prec=DIGITS):
        W = to_decimals(W)
        prior_edges = to_decimals(-prior[i, j])
        incidence = (build_identity(n)[i] + build_identity(n)[j]).T
        Q = build_identity(len(i)) + incidence.T @ incidence / 2
        b = ((W[i] - W[j]) ** 2).sum(axis=1) / to_decimals(gamma0) - 2 * (Q @ prior_edges)
        s = to_decimals(-start[i, j])
        indices = np.arange(len(i))
        incident = np.nonzero(incidence)[1].reshape(n, n - 1)
        smooth = []
        size = abs(s).max() or ONE
        barrier = to_decimals(log_degree) / to_decimals(gamma) / to_decimals(gamma0) if log_degree else 0
        if barrier:
            smooth.append(_build_log_barrier(AffineMap.from_sums(incident), barrier))
            if (incidence @ s).min() <= 0:
                s = abs(s) + size / 10**6
            size = (incidence @ s).min()
        penalty_scale = 1 + (abs(b).max() + barrier / size) / size if barrier else 1 + abs(b).max() / size
        terms = Bounds.from_sums(
            indices[:, None], *(np.broadcast_to(e, (n, n))[i, j] for e in edges), penalty_scale
        )
        terms += Bounds.from_sums(incident, *degrees, penalty_scale)
        if total_degree is not None:
            terms += Bounds.from_sums(indices[None], total_degree / 2, total_degree / 2, penalty_scale)
        s = Program(Q, b, smooth, terms).find_minimum(s)
    adjacency = np.zeros((n, n))
    adjacency[i, j] = adjacency[j, i] = s.astype(float)
    return np.diag(adjacency.sum(axis=1)) - adjacency


def _build_kinked_loss(loss: str, rows: AffineMap, y: Any, p: Decimal, scale: Any, x: Any) -> list[Kinks]:
    """Return the loss as piecewise-linear terms, or no terms if it is smooth."""
    pieces = {
        "absolute": [(y, -ONE, ONE)],
        "quantile": [(y, -p, 1 - p)],
        "epsilon_insensitive": [(y - p, -ONE, ZERO), (y + p, ZERO, ONE)],
        "hinge": [(y, np.where(y > 0, -ONE, ZERO), np.where(y > 0, ZERO, ONE))],
    }
    terms = []
    for shift, left, right in pieces.get(loss, []):
        shifted = AffineMap(rows.columns, rows.values, rows.shift + shift)
        size = shifted.compute_magnitude(x)
        terms.append(Kinks(shifted, scale * left, scale * right, scale / np.where(size > 0, size, ONE)))
    return terms


def _build_smooth_loss(loss: str, rows: AffineMap, y: Any, delta: Decimal, scale: Any) -> Smooth:
    probability = (y + 1) / 2 if loss == "logistic" else y

    def compute_half_slope(z: Any) -> Any:
        """Half the slope of a piecewise quadratic loss."""
        if loss == "squared_hinge":
            return np.where(y * z < 1, z - y, ZERO)
        return {"squared": z - y, "huber": np.clip(z - y, -delta, delta)}[loss]

    def compute_values(z: Any) -> Any:
        if loss == "poisson":
            return scale * (np.exp(np.minimum(z, MAX_LOG)) - y * z)
        if loss in ("logistic", "binomial"):
            # The value enters no proof, and logarithms are slow.
            up, down = (to_decimals(np.logaddexp(0, side * z.astype(float))) for side in (1, -1))
            return scale * ((1 - probability) * up + probability * down)
        return scale * compute_half_slope(z) * (2 * (z - y) - compute_half_slope(z))

    def compute_derivatives(z: Any) -> tuple[Any, Any]:
        if loss == "poisson":
            rate = np.exp(np.minimum(z, MAX_LOG))
            return scale * (rate - y), scale * rate
        if loss in ("logistic", "binomial"):
            odds = np.exp(-abs(z))
            positive = np.where(z > 0, ONE, odds) / (1 + odds)
            negative = np.where(z > 0, odds, ONE) / (1 + odds)
            return scale * (
                (1 - probability) * positive - probability * negative
            ), scale * positive * negative
        half_slope = compute_half_slope(z)
        return 2 * scale * half_slope, np.where(half_slope == z - y, 2 * scale, ZERO)

    return Smooth(rows, compute_values, compute_derivatives)


def _build_weight_terms(
    W: Any,
    X: Any,
    score_scale: Decimal,
    scale: Any,
    l1: Decimal,
    l21: Decimal,
    trace_norm: Decimal,
    bounds: Any,
) -> list[Kinks | NuclearNorm]:
    """The penalties and bounds on W. The other arguments only set their penalty scales."""
    n, d = W.shape
    entries = np.arange(n * d).reshape(n, d)
    column_maxima = abs(X).max(axis=0, initial=ZERO)
    weight_scales = score_scale / np.where(column_maxima > 0, column_maxima, score_scale)
    size = abs(W).max() or weight_scales.min()
    sizes = np.array(
        [max(abs(w).max(), min(size, weight_scale)) for w, weight_scale in zip(W.T, weight_scales)]
    )
    max_slopes = scale.sum() * column_maxima * max(score_scale, ONE) + l1 + l21 + trace_norm
    indices = entries.reshape(-1, 1)
    lower, upper = (np.broadcast_to(bound, (n, d)).ravel() for bound in bounds)
    terms = Bounds.from_sums(indices, lower, upper, np.tile(1 + max_slopes / sizes, n))
    if l1:
        terms.append(Kinks(AffineMap.from_sums(indices), -l1, l1, np.tile(l1 / sizes, n)))
    if l21:
        terms += [NuclearNorm(entries[:, [k]], l21, l21 / sizes[k]) for k in range(d)]
    if trace_norm:
        terms.append(NuclearNorm(entries, trace_norm, trace_norm / size))
    return terms


def _build_log_barrier(rows: AffineMap, strength: Decimal) -> Smooth:
    def compute_derivatives(r: Any) -> tuple[Any, Any]:
        if r.min() <= 0:
            return np.full(len(r), Decimal("-Infinity")), r
        return -strength / r, strength / r**2

    return Smooth(rows, lambda r: -strength * np.array([v.ln() for v in r]), compute_derivatives)


def _compute_excess(program: Program, x: Any, best: Any) -> float:
    """Return the relative suboptimality of x, less the effect of 64 ulps of rounding in each score."""
    terms = [term for term in (*program.smooth, *program.nonsmooth) if not isinstance(term, Bounds)]
    size = best @ program.Q @ best
    excess = x @ program.Q @ x - size
    for term in terms:
        r = term.rows(best)
        rounding = to_decimals(64 * np.finfo(float).eps) * term.rows.compute_magnitude(best)
        minimum = term.value(r)
        excess += term.value(term.rows(x)).sum() - minimum.sum()
        if not isinstance(term, NuclearNorm):
            excess -= sum(abs(term.value(r + side * rounding) - minimum).sum() for side in (-1, 1))
        size += abs(minimum).sum()
    zero_threshold = Decimal("1e-60")
    if size <= zero_threshold:  # The intercepts fit every row, so use the objective at zero as the scale.
        size = sum(abs(term.value(term.rows(0 * x))).sum() for term in terms)
    return float(max(excess, 0) / size) if size > zero_threshold else 0.0
