"""The certificate of the W-step.

Take any point V, any slopes α, and any subgradient s for each term g(AW). Let r = Xᵀα + Σ Aᵀs + 2(I + γL) V.
The duality gap is at most ε + ‖r‖²/4, where ε is zero if α and each s are subgradients at V itself. Since
I + γL ⪰ I, also once free intercepts are minimised out,

    ‖W − W*‖ ≤ ‖W − V‖ + √(ε + ‖r‖²/4).
"""

from copy import replace

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.graphs.graph import Graph
from ...modeling.terms.losses import SmoothLoss
from ..interface import PrimalDualPoint
from .chords import check_declared_slopes
from .distance import compute_intercept_errors, measure_weights
from .feasibility import measure_weight_infeasibility
from .loss_gap import (
    ULPS,
    add_bound_tolerance,
    compute_kink_resolution,
    compute_summation_factors,
    project_slopes,
)
from .report import BlockCertificate
from .term_gap import project_subgradient

METHOD = "duality gap"
MIN_NORM_FRACTION = 1e-4  # Of the norm that the data suggest. A smaller W is measured against this.


def certify_weights(
    problem: Problem, graph: Graph, W: Array, tol: float, point: PrimalDualPoint[Array]
) -> BlockCertificate:
    """Bound the error of W, from a point V near the optimum and its dual point."""
    data = problem.data
    V = point.primal
    z = problem.scores(V, point.intercepts)
    slopes = point.dual
    if slopes is None and isinstance(problem.loss, SmoothLoss):
        slopes = problem.C * data.weight * problem.loss.slope(data.y, z)
    if slopes is None or problem.get_conic_terms("W"):
        return BlockCertificate.unknown(METHOD, tol)
    gap = 0.0
    loss_noise = 0.0
    rounding = np.zeros(len(z))
    magnitude = np.zeros(V.shape)  # The sum of the absolute summands of r.
    if point.dual is not None or problem.intercept:
        absolute_data = data.with_absolute_values()
        rounding, loss_noise = estimate_score_rounding(problem, V, z, absolute_data)
        rounding = add_bound_tolerance(problem, z, rounding)
        slopes, gap = project_slopes(problem, z, rounding, slopes)
        gap += compute_kink_resolution(problem, V, z, rounding)
        magnitude += compute_summation_factors(problem) * absolute_data.rmatvec(np.abs(slopes))
        magnitude += (2 + 4 * problem.gamma * graph.degrees[:, None]) * np.abs(V)
    if not check_declared_slopes(problem, z, slopes, rounding, gap):
        return BlockCertificate.unknown(METHOD, tol)
    residual = data.rmatvec(slopes) + 2 * (V + problem.gamma * graph.apply(V))
    gap += _compute_residual_gap(problem, point, residual, magnitude)
    return certify_weights_near(problem, graph, W, tol, V, z, gap, loss_noise)


def _compute_residual_gap(
    problem: Problem, point: PrimalDualPoint[Array], residual: Array, magnitude: Array
) -> float:
    """Add each term's subgradient to `residual`, and return the terms' ε plus ‖r‖²/4."""
    terms = problem.composed_terms
    subgradients = point.subgradients or [np.zeros_like(image(point.primal)) for _, image in terms]
    for (term, image), s in zip(terms, subgradients, strict=True):
        residual += image.apply_adjoint(s)
        if point.dual is not None:
            magnitude += image.apply_adjoint(
                np.broadcast_to(term.compute_group_norms(s), s.shape), absolute=True
            )

    def remove_rounding(values: Array) -> Array:
        return values - values.clip(-ULPS * magnitude, ULPS * magnitude)

    gap = 0.0
    for composed, s in zip(terms, subgradients):
        if not point.subgradients:
            projected, term_gap = project_subgradient(
                composed, point.primal, composed.map.estimate_multiplier(-residual)
            )
        else:
            excess = None if point.dual is None else remove_rounding(residual)
            projected, term_gap = project_subgradient(composed, point.primal, s, excess)
        residual += composed.map.apply_adjoint(projected - s)
        gap += term_gap
    residual = remove_rounding(residual)
    return gap + float(np.vdot(residual, residual)) / 4


def compare_weights(problem: Problem, graph: Graph, W: Array, tol: float, V: Array) -> BlockCertificate:
    """Return the certificate that W would have if V were exact. It is not a proof."""
    return replace(certify_weights_near(problem, graph, W, tol, V, problem.scores(V)), proven=False)


def add_intercept_errors(
    certificate: BlockCertificate, problem: Problem, W: Array, intercepts: Array
) -> BlockCertificate:
    """Return the certificate of W, loosened by the distance of `intercepts` from the best ones for it."""
    error = float(np.linalg.norm(compute_intercept_errors(problem, W, intercepts, certificate.tol)))
    return replace(certificate, distance=max(certificate.distance, error * certificate.scale))


def estimate_score_rounding(problem: Problem, V: Array, z: Array, absolute_data: Data) -> tuple[Array, float]:
    """Return the rounding error of each of V's scores z, and how far that can move the objective."""
    data = problem.data
    loss = problem.loss
    magnitude = absolute_data.matvec(np.abs(V)) + np.abs(data.offset) + np.abs(z)
    # A link's own rounding error, as in exp(z) − y, is that of a score of size 1.
    rounding = ULPS * (magnitude + data.average_by_task(magnitude)[data.index] + loss.has_link)
    changes = np.abs(loss.value(data.y, z + rounding) - loss.value(data.y, z - rounding))
    return rounding, float(problem.C * data.weight @ changes)


def certify_weights_near(
    problem: Problem,
    graph: Graph,
    W: Array,
    tol: float,
    V: Array,
    z: Array,
    gap: float = 0.0,
    loss_noise: float = 0.0,
    method: str = METHOD,
) -> BlockCertificate:
    """Return the certificate of W, given a point V with the scores z and a duality gap of at most `gap`."""
    data = problem.data
    row_weights = problem.C * data.weight
    step = W - V
    scores = problem.scores(W) if problem.intercept else z + data.matvec(step)
    losses = problem.loss.value(data.y, z)
    coupling = problem.gamma * graph.apply(V)
    # The objective at W minus that at V, summed from differences so that it keeps its digits.
    excess = row_weights @ (problem.loss.value(data.y, scores) - losses)
    excess += np.vdot(step, W + V + 2 * coupling + problem.gamma * graph.apply(step))
    penalties = _evaluate_penalties(problem, V, z)
    excess += sum(_evaluate_penalties(problem, W, scores)) - sum(penalties)
    total_loss = float(row_weights @ np.abs(losses))
    norm = max(float(np.linalg.norm(W)), estimate_min_norm(problem, total_loss))
    objective = total_loss + sum(map(abs, penalties)) + np.vdot(V, coupling) + norm**2
    uncertainty = float(np.sqrt(gap))
    measure = measure_weights(problem, V, step, uncertainty, norm)
    return BlockCertificate(
        method=method,
        infeasibility=measure_weight_infeasibility(problem, W, scores, norm),
        gap=float(max(excess + gap - loss_noise, 0) / objective),
        distance=float(np.linalg.norm(step)) + uncertainty,
        uncertainty=measure.uncertainty,
        scale=measure.scale,
        tol=tol,
    )


def _evaluate_penalties(problem: Problem, W: Array, scores: Array) -> list[float]:
    arguments = {"W": W, "scores": scores}
    return [penalty.value(arguments[penalty.on]) for penalty in problem.penalties if penalty.on in arguments]


def estimate_min_norm(problem: Problem, total_loss: float) -> float:
    """Return a norm far below what the data would give W, to measure against when the optimum is zero."""
    x = float(np.linalg.norm(problem.data.column_rms)) or 1.0
    y = float(problem.data.mean_absolute_targets.mean()) or 1.0
    slope = (total_loss or problem.C * y) / (y * problem.n_tasks)
    return max(float(MIN_NORM_FRACTION * min(min(y, 1) / x, slope * x)), 1e-150)
