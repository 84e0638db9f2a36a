"""A test for ill-conditioned problems, where the last digits of X could move the optimum.

A duality gap in float64 cannot detect that, so the optimum is computed again for perturbed features.
"""

from copy import replace

import numpy as np

from ..._utils.validation import Array, is_sparse
from ...modeling import Problem
from ...modeling.terms.losses import SmoothLoss
from ..interface import PrimalDualPoint
from .report import BlockCertificate

CONDITION_THRESHOLD = 1e10  # Curvature of the loss over the ridge's, where rounding moves W by about 1e-6.
FEATURE_PERTURBATION = 2e-15  # About ten units in the last place.
START_DISPLACEMENT = 1e-4  # Far above the tolerance, but too small to change the active set.
FLAT_DIRECTION_MARGIN = 10  # Along a flat direction two solves differ by noise, and one sample may be small.


def is_ill_conditioned(problem: Problem, W: Array | None = None) -> bool:
    """Return whether the loss outweighs the ridge by `CONDITION_THRESHOLD`, with its curvature at any W."""
    loss = problem.loss
    total_weight = problem.sample_weight.sum()
    if W is not None and isinstance(loss, SmoothLoss) and not loss.least_squares:
        total_weight = problem.sample_weight @ np.maximum(loss.curvature(problem.y, problem.scores(W)), 1)
    condition = problem.C * total_weight / problem.n_tasks * np.sum(problem.data.column_rms**2)
    return bool(condition >= CONDITION_THRESHOLD)


def perturb_features(problem: Problem) -> Problem:
    """Return the problem with pseudo-random relative errors in X."""
    X = problem.X.copy()
    entries = X.data if is_sparse(X) else np.asarray(X)
    # Equal entries get equal errors, so that duplicate rows and columns stay duplicates.
    entries *= 1 + FEATURE_PERTURBATION * np.sin(1e12 * np.abs(np.frexp(entries)[0]))
    return problem.replace(X=X)


def displace_point(problem: Problem, point: PrimalDualPoint) -> PrimalDualPoint:
    """Return a start for that problem, since a direction can be so flat that no solver moves along it.

    Terms create such directions. So does a smooth loss whose large slopes cancel.
    """
    if not problem.composed_terms and not isinstance(problem.loss, SmoothLoss):
        return point
    noise = np.sin(np.arange(point.primal.size) ** 2 + 1).reshape(point.primal.shape)
    return replace(point, primal=point.primal * (1 + START_DISPLACEMENT * noise))


def add_sensitivity(
    certificate: BlockCertificate, problem: Problem, W: Array, moved: Array
) -> BlockCertificate:
    """Return the certificate, loosened to cover `moved`, the optimum of the perturbed problem."""
    distance = float(np.linalg.norm(moved - W)) * (FLAT_DIRECTION_MARGIN if problem.composed_terms else 1)
    return replace(certificate, distance=max(certificate.distance, distance), uncertainty=distance)
