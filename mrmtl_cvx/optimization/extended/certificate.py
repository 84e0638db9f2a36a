"""The duality gap in decimal arithmetic. Unlike the gap in float64, it holds for the data as given."""

import numpy as np

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.terms.decimals import use_extended_precision
from ..certificates import BlockCertificate
from ..certificates.loss_gap import ULPS
from ..certificates.weights import certify_weights_near, estimate_score_rounding
from ..interface import PrimalDualPoint
from .step import DecimalStep


def certify_in_extended_precision(
    problem: Problem, graph: Graph, W: Array, tol: float, point: PrimalDualPoint[Array]
) -> BlockCertificate:
    """Bound the error of W, from a point of `Decimal` numbers."""
    with use_extended_precision():
        step = DecimalStep(problem)
        distance = float(step.compute_gap(step.build_regulariser(graph), point).sqrt())
        V = step.project_onto_bounds(point.primal)[:, : step.d].astype(float)
    z = problem.scores(V)
    _, loss_noise = estimate_score_rounding(problem, V, z, problem.data.with_absolute_values())
    gap = float(distance + ULPS * np.linalg.norm(V)) ** 2
    return certify_weights_near(problem, graph, W, tol, V, z, gap, loss_noise)
