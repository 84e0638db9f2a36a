"""The proof in the file of a `Solution`: for each block a primal and a dual point, with any cone data."""

from dataclasses import asdict
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..modeling.cones.program import ConeProgram
from ..optimization.certificates import BlockCertificate
from ..optimization.conic.step import get_cone_program
from ..optimization.interface import ConePoint, PrimalDualPoint
from ..optimization.preparation import PreparedProblem
from ..optimization.proof_points import find_proof_point
from ..optimization.solution import Solution
from ..optimization.subproblem import GraphSubproblem, Subproblem, WeightSubproblem
from .version3 import extract_edges

type Fields = dict[str, Any]

MAX_COMPILATION_ERROR = 1e-12  # Relative; CVXPY may fold constants in another order.


class ProgramMismatchError(ValueError):
    """The data that a proof refers to is not what its problem compiles to."""


def build_proof(fit: Solution) -> Fields:
    """Return the prior's edges, and the point of each block that passes its certificate, or None."""
    problem = fit.recorded_problem
    proof: Fields = {"prior": extract_edges(problem.prior_graph)}
    for block, certificate in (("W", fit.certificate.weights), ("L", fit.certificate.graph)):
        subproblem, candidate = _create_subproblem(fit, block, PreparedProblem(problem))
        point = find_proof_point(subproblem, candidate, certificate.tol) if certificate.ok else None
        proof[block] = point and _extract_point(point, fit, block)
    return proof


def certify_proof(fit: Solution, proof: Fields, block: str, tol: float) -> BlockCertificate:
    """Return the certificate that the stored point of `block` gives. No solver runs.

    Raises:
        ProgramMismatchError: the stored prior or cone data differs from that of the fit's problem.
    """
    fields = proof[block]
    prepared = PreparedProblem(fit.problem)
    _check_equal("prior", proof["prior"], extract_edges(fit.problem.prior_graph))
    if "program" not in fields:
        subproblem, candidate = _create_subproblem(fit, block, prepared)
        return subproblem.certify_point(candidate, PrimalDualPoint(**{"primal": candidate, **fields}), tol)
    if fields["program"]["includes_loss"]:
        prepared = prepared.uncompiled
    subproblem, candidate = _create_subproblem(fit, block, prepared)
    program = get_cone_program(prepared.declared, block)
    _check_equal("program", fields["program"], _extract_program(program))
    scales = fields["dual_scales"]
    v = fields["slack"] - fields["dual"] / scales
    point = ConePoint(candidate, program=program, x=fields["primal"], v=v, dual_scales=scales)
    return subproblem.certify_point(candidate, point, tol)


def _create_subproblem(fit: Solution, block: str, prepared: PreparedProblem) -> tuple[Subproblem, Any]:
    if block == "W":
        return WeightSubproblem(prepared, fit.graph), fit.weights
    return GraphSubproblem(prepared, fit.weights), fit.graph


def _extract_point(point: PrimalDualPoint, fit: Solution, block: str) -> Fields:
    if isinstance(point, ConePoint):
        cones = point.program.cones
        slack = cones.project_point(point.v)
        scales = cones.compute_cone_maxima(point.dual_scales)
        return {
            "primal": point.x,
            "slack": slack,
            "dual": scales * (slack - point.v),
            "dual_scales": scales,
            "program": _extract_program(point.program),
        }
    if block == "L":
        return {
            "dual": fit.problem.prior_graph.degrees - fit.graph.degrees if point.dual is None else point.dual
        }
    return {
        "primal": point.primal,
        "dual": point.dual,
        "subgradients": list(point.subgradients),
        "intercepts": fit.problem.best_intercepts(point.primal)
        if point.intercepts is None
        else point.intercepts,
    }


def _extract_program(program: ConeProgram) -> Fields:
    cones = {name: np.array(value) for name, value in asdict(program.cones).items()}
    return {name: getattr(program, name) for name in ("P", "c", "A", "b", "includes_loss")} | {"cones": cones}


def _check_equal(name: str, stored: Any, expected: Any) -> None:
    if isinstance(expected, dict):
        for key, value in expected.items():
            _check_equal(f"{name}.{key}", stored.get(key, ()), value)
        return
    is_equal = np.shape(stored) == np.shape(expected)
    if is_equal:
        excess = abs(stored - expected) - MAX_COMPILATION_ERROR * abs(expected)
        is_equal = np.all((excess.data if sp.issparse(excess) else excess) <= 0)
    if not is_equal:
        raise ProgramMismatchError(f"The proof's {name} is not that of the file's problem.")
