"""The one function that decides whether a block is optimal. `solve`, `certify` and the oracle all call it.

A verifier starts a new solver from the candidate, and passes its points to a certificate. So verifying
changes no solver of a fit, and a verdict depends only on the subproblem, the candidate and the options.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace

import numpy as np

from ..errors import SolverError, TooLargeError
from .agreement import certify_by_consensus, find_reference_consensus
from .certificates import BlockCertificate, Outcome
from .certificates.sensitivity import add_sensitivity, displace_point, is_ill_conditioned, perturb_features
from .extended import ExtendedSolver, certify_in_extended_precision
from .fast import create_fast_solver
from .fast.hessian import ProductLimitError, limit_hessian_products
from .interface import ConePoint, Options, PrimalDualPoint, SubproblemSolver
from .reference import REFERENCE_SOLVERS
from .subproblem import Subproblem

type Verifier[Fixed, Value] = Callable[[Subproblem[Fixed, Value], Value, Options], Iterable[BlockCertificate]]


def verify_solution[Fixed, Value](
    subproblem: Subproblem[Fixed, Value],
    candidate: Value,
    options: Options,
    verifiers: Sequence[Verifier[Fixed, Value]] | None = None,
) -> BlockCertificate:
    """Return the first certificate of `candidate` that passes or fails, or else the tightest one.

    Args:
        subproblem: the step that `candidate` should solve.
        candidate: W, (tasks, features), or a graph.
        options: the tolerance, and the backend whose solvers supply points.
        verifiers: what to try, in order. The default is `select_verifiers`.
    """
    direct = subproblem.certify_directly(candidate, options.tol)
    if direct:
        return direct
    best = BlockCertificate.unknown("no solver gave a point", options.tol)
    for verify in verifiers or select_verifiers(subproblem, options):
        for certificate in verify(subproblem, candidate, options):
            if certificate.outcome is not Outcome.INCONCLUSIVE:
                return certificate
            best = min(best, certificate, key=lambda item: item.distance)
    return best


def select_verifiers(subproblem: Subproblem, options: Options) -> list[Verifier]:
    """Return the verifiers of a backend. Agreement comes last, and only where a proof may be out of reach."""
    problem = subproblem.problem
    has_declared_terms = problem.has_declared_terms(subproblem.block)
    verifiers: list[Verifier] = []
    if not options.is_reference_only:
        verifiers += [verify_with_fast_solver, verify_in_extended_precision]
    if options.is_reference_only or has_declared_terms:
        verifiers.append(verify_with_reference)
    if has_declared_terms or (
        options.is_reference_only and subproblem.block == "W" and problem.composed_terms
    ):
        verifiers.append(verify_by_agreement)
    return verifiers


def verify_with_fast_solver[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], candidate: Value, options: Options
) -> Iterator[BlockCertificate]:
    """Prove a bound from the fast path's points. If extended precision can follow, the work is limited."""
    problem = subproblem.problem
    solver = create_fast_solver(subproblem.block, subproblem.prepared.declared, options)
    can_extend = subproblem.block == "W" and ExtendedSolver.supports_problem(problem)
    with suppress(ProductLimitError, SolverError):
        with limit_hessian_products(ExtendedSolver.estimate_products(problem) if can_extend else np.inf):
            points = solver.iterate_points(subproblem.fixed_block, candidate)
            certificates = _take_until_conclusive(certify_points(subproblem, candidate, solver, points))
        for certificate in certificates:
            # On an ill-conditioned problem float64 may misplace the optimum, so its rejection is not final.
            if (
                can_extend
                and not certificate.ok
                and is_ill_conditioned(subproblem.problem, np.asarray(candidate))
            ):
                certificate = replace(certificate, uncertainty=certificate.distance)
            yield certificate


def verify_in_extended_precision(
    subproblem: Subproblem, candidate: object, options: Options
) -> Iterator[BlockCertificate]:
    """Prove a bound on W in decimal arithmetic, if the problem is small."""
    problem = subproblem.problem
    if subproblem.block == "W" and ExtendedSolver.supports_problem(problem):
        W = np.asarray(candidate)
        with suppress(SolverError):
            for point in ExtendedSolver(problem, options).iterate_points(subproblem.fixed_block, W):
                yield certify_in_extended_precision(
                    subproblem.problem, subproblem.fixed_block, W, options.tol, point
                )


def verify_with_reference[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], candidate: Value, options: Options
) -> Iterator[BlockCertificate]:
    """Prove a bound from the points of CVXPY's solvers."""
    subproblem = replace(subproblem, prepared=subproblem.prepared.uncompiled)
    with suppress(TooLargeError):
        solver = REFERENCE_SOLVERS[subproblem.block](subproblem.problem, options)
        points = solver.iterate_points(subproblem.fixed_block, candidate)
        yield from certify_points(subproblem, candidate, solver, points)


def verify_by_agreement[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], candidate: Value, options: Options
) -> Iterator[BlockCertificate]:
    """Compare with an answer that two CVXPY solvers agree on. This is evidence, not a proof."""
    subproblem = replace(subproblem, prepared=subproblem.prepared.uncompiled)
    with suppress(TooLargeError):
        solver = REFERENCE_SOLVERS[subproblem.block](subproblem.problem, options)
        consensus = find_reference_consensus(subproblem, solver)
        if consensus:
            yield certify_by_consensus(subproblem, candidate, consensus, options.tol)


def certify_points[Fixed, Value](
    subproblem: Subproblem[Fixed, Value],
    candidate: Value,
    solver: SubproblemSolver[Fixed, Value],
    points: Iterable[PrimalDualPoint[Value]],
) -> Iterator[BlockCertificate]:
    """Yield the certificate of `candidate` from each of `solver`'s points.

    A duality gap in float64 ignores rounding errors, which can move an ill-conditioned problem's optimum. So
    there a W that passes must also be near the optimum for perturbed features.
    """
    for point in points:
        certificate = subproblem.certify_point(candidate, point, solver.options.tol)
        is_duality_gap = isinstance(candidate, np.ndarray) and not isinstance(point, ConePoint)
        if (
            certificate.ok
            and is_duality_gap
            and is_ill_conditioned(subproblem.problem, np.asarray(candidate))
        ):
            perturbed_solver = type(solver)(perturb_features(solver.problem), solver.options)
            moved = perturbed_solver.refine_point(
                subproblem.fixed_block, displace_point(subproblem.problem, point)
            )
            certificate = add_sensitivity(
                certificate, subproblem.problem, np.asarray(candidate), np.asarray(moved.primal)
            )
        yield certificate


def _take_until_conclusive(certificates: Iterable[BlockCertificate]) -> list[BlockCertificate]:
    taken = []
    for certificate in certificates:
        taken.append(certificate)
        if certificate.outcome is not Outcome.INCONCLUSIVE:
            break
    return taken
