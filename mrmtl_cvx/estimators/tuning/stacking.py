"""Weights for an average of candidates, from their held-out scores: stacking (Breiman 1996).

The weights α minimize the held-out loss of Σ α_k z_k over the simplex. On a small table much of the gain is
chance, so α is then shrunk towards a default blend by the positive-part James-Stein factor 1 − chance/gain,
where gain is the loss saved over the default.
"""

import numpy as np
import scipy

from ..._utils.validation import Array
from ...modeling.terms.losses import SmoothLoss
from .evaluator import CandidateEvaluator, CandidateResult, select_best
from .hyperparameters import Hyperparameters
from .smoothing import smooth_loss

WEIGHT_RESOLUTION = 20  # Weights are multiples of 1/20; a smaller one would not justify its member's fit.
MAX_RELATIVE_EXCESS = 1.0  # A candidate whose loss is this far above the best would only fit noise.
MAX_NEWTON_STEPS = 6
MAX_HALVINGS = 10
MAX_COSTLY_GRAPHS = 2  # Each further one costs a full fit, for a few percent of the error.

type Blend = dict[Hyperparameters, float]


def fit_stacking_weights(evaluator: CandidateEvaluator, default: Blend, single: bool = False) -> Blend:
    """Return the members and their weights, in descending order; one member if `single` is true."""
    best = select_best(evaluator.results.values())
    results = [
        result
        for candidate, result in evaluator.results.items()
        if candidate in default or result.compute_gain(best) >= -MAX_RELATIVE_EXCESS
    ]
    blend = _select_members(evaluator, results, default, single)
    graphs = [member for member in blend if member.sharpness]
    if evaluator.has_costly_graphs and len(graphs) > MAX_COSTLY_GRAPHS:
        allowed = graphs[:MAX_COSTLY_GRAPHS]
        results = [item for item in results if not item.candidate.sharpness or item.candidate in allowed]
        return _select_members(evaluator, results, default, single)
    return blend


def compute_blend_scores(evaluator: CandidateEvaluator, blend: Blend) -> Array:
    return np.sum([weight * evaluator.results[member].scores for member, weight in blend.items()], axis=0)


def _select_members(
    evaluator: CandidateEvaluator, results: list[CandidateResult], default: Blend, single: bool
) -> Blend:
    candidates, losses, score_rows = zip(*results)
    scores = np.array(score_rows)
    alpha = np.eye(len(results))[np.argmin(losses)]
    prior = np.array([default.get(candidate, 0.0) for candidate in candidates])
    precision = evaluator.fitter.get_transform(next(iter(default)).config).precision
    loss = smooth_loss(evaluator.fitter.terms["loss"], precision)
    if isinstance(loss, SmoothLoss) and not single:
        alpha = _minimize_on_simplex(loss, evaluator.y, evaluator.loss_weights, scores, alpha)
    minimum = evaluator.compute_loss(alpha @ scores)
    gain = evaluator.compute_loss(prior @ scores) - minimum
    chance = evaluator.chance_gain * abs(minimum)
    alpha = prior + (alpha - prior) * (1 - chance / gain if gain > chance else 0)
    counts = np.zeros(len(alpha)) if single else np.round(WEIGHT_RESOLUTION * alpha)
    counts[alpha.argmax()] = max(counts.max(), 1)
    order = np.argsort(-alpha, kind="stable")
    return {candidates[k]: float(counts[k] / counts.sum()) for k in order if counts[k]}


def _minimize_on_simplex(loss: SmoothLoss, y: Array, weight: Array, scores: Array, alpha: Array) -> Array:
    """Run Newton's method from `alpha`."""
    for _ in range(1 if loss.least_squares else MAX_NEWTON_STEPS):
        z = alpha @ scores
        value = weight @ loss.value(y, z)
        slope = loss.slope(y, z)
        curvature = loss.curvature(y, z)
        typical_curvature = weight @ curvature or weight @ slope**2 / (abs(value) or 1)
        curvature = curvature + 1e-3 * typical_curvature + 1e-300  # Keeps the working targets finite.
        residuals = (scores - z + slope / curvature) * np.sqrt(weight * curvature)
        step = _find_least_norm_mixture(residuals, alpha) - alpha
        trials = (alpha + step / 2**k for k in range(MAX_HALVINGS))
        alpha = next((trial for trial in trials if weight @ loss.value(y, trial @ scores) <= value), alpha)
    return alpha


def _find_least_norm_mixture(rows: Array, alpha: Array) -> Array:
    """Minimize ‖Σ α_k rows_k‖ over the simplex. The given `alpha` sets the scale.

    The minimizer is u/Σu for the u ≥ 0 that minimizes ‖Σ u_k rows_k‖² + (Σu − 1)².
    """
    scale = np.linalg.norm(alpha @ rows)
    if not scale:
        return alpha
    system = np.r_[np.linalg.qr(rows.T / scale, mode="r"), np.ones((1, len(rows)))]
    norms = np.linalg.norm(system, axis=0)
    u = scipy.optimize.nnls(system / norms, np.eye(len(system))[-1], maxiter=100 * len(rows))[0] / norms
    return u / u.sum()
