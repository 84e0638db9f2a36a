"""Evidence where no proof is reached: independent solvers that return the same answer."""

from collections.abc import Callable, Iterable
from copy import replace
from functools import partial
from typing import NamedTuple

from .certificates import BlockCertificate
from .reference import ReferenceSolver, SolverResult
from .subproblem import Subproblem

ACCEPTANCE_MARGIN = 4  # A step this far within the tolerance lets the outer loop converge within it.
RESIDUAL_THRESHOLD = 1e-3  # Fraction of the tolerance, since KKT residuals understate the distance.
MAX_INTERIOR_POINT_ERROR = 100  # In tolerances: on curved cones the error is the square root of the gap.


class Consensus[Value](NamedTuple):
    """The result that solvers agree on, its relative uncertainty, and a description of the evidence."""

    result: SolverResult[Value]
    uncertainty: float
    method: str


def find_consensus[Value](
    results: Iterable[SolverResult[Value]],
    compare: Callable[[Value, Value], BlockCertificate],
    tol: float,
    accept_single: bool = False,
    accept_approximate: bool = True,
) -> Consensus[Value] | None:
    """Return the result with the strongest evidence, or None if no two solvers returned one.

    Args:
        results: the answers of different solvers.
        compare: certifies one value as if another were exact.
        tol: the tolerance of the certificate.
        accept_single: whether tiny KKT residuals of a fast solve suffice without a second solver.
        accept_approximate: whether they suffice when a second solver only comes near.
    """
    previous: list[SolverResult[Value]] = []
    found: list[Consensus[Value]] = []
    for result in results:
        if accept_single and result.residual <= RESIDUAL_THRESHOLD * tol and not result.is_slow:
            return Consensus(result, result.residual, f"KKT residuals of {result.solver}")
        for other in previous:
            if other.solver == result.solver:
                continue
            distance = compare(other.point.primal, result.point.primal).relative_distance
            method = f"agreement of {other.solver} and {result.solver}"
            found.append(Consensus(result if other.is_slow else other, distance, method))
            best, second = sorted((other, result), key=lambda item: item.residual)
            is_near = tol / ACCEPTANCE_MARGIN < distance <= MAX_INTERIOR_POINT_ERROR * tol
            if accept_approximate and is_near and best.residual <= RESIDUAL_THRESHOLD * tol:
                method = f"KKT residuals of {best.solver}, with {second.solver} within {distance:.0e}"
                found.append(Consensus(best, best.residual, method))
        previous.append(result)
        if any(item.uncertainty <= tol / ACCEPTANCE_MARGIN for item in found):
            break
    return min(found, key=lambda item: item.uncertainty, default=None)


def find_reference_consensus[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], solver: ReferenceSolver[Fixed, Value], accept_single: bool = False
) -> Consensus[Value] | None:
    """Return what CVXPY's solvers agree on, whichever of them the user chose."""
    tol = solver.options.tol
    results = solver.iterate_results(subproblem.fixed_block, use_all_solvers=True)
    # Where polishing should have given a proof and did not, one solver's residuals are not evidence.
    accept_approximate = accept_single or not solver.can_polish
    return find_consensus(
        results, partial(subproblem.certify_by_comparison, tol=tol), tol, accept_single, accept_approximate
    )


def certify_by_consensus[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], candidate: Value, consensus: Consensus[Value], tol: float
) -> BlockCertificate:
    """Return the certificate of `candidate` on the evidence of `consensus`."""
    certificate = subproblem.certify_by_comparison(candidate, consensus.result.point.primal, tol)
    uncertainty = consensus.uncertainty * certificate.scale
    return replace(
        certificate,
        method=consensus.method,
        distance=certificate.distance + uncertainty,
        uncertainty=uncertainty,
    )
