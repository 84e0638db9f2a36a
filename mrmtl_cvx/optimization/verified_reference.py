"""The reference as a fit uses it. A solver's status proves little, so each result is verified."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee

from ..errors import SolverError
from .agreement import ACCEPTANCE_MARGIN, RESIDUAL_THRESHOLD, certify_by_consensus, find_reference_consensus
from .certificates import BlockCertificate
from .interface import Options, PrimalDualPoint, SubproblemSolver
from .preparation import PreparedProblem
from .reference import REFERENCE_SOLVERS, SolverResult
from .subproblem import Subproblem
from .verification import certify_points, select_verifiers, verify_by_agreement, verify_solution

MAX_REFINEMENT = 1e-3  # A result that refinement moves further is no longer CVXPY's.


class VerifiedReference[Fixed, Value](SubproblemSolver[Fixed, Value]):
    """Tries the reference's solvers and scalings until a result passes `verify_solution`."""

    def __init__(
        self, subproblem_type: type[Subproblem[Fixed, Value]], prepared: PreparedProblem, options: Options
    ) -> None:
        prepared = prepared.uncompiled
        super().__init__(prepared.defined, options)
        self.create_subproblem = partial(subproblem_type, prepared)
        self.reference = REFERENCE_SOLVERS[subproblem_type.block](self.problem, options)
        self.name = "cvxpy"
        self.is_trusted = (
            False  # Whether the preferred attempt may go unverified while a fit is far from done.
        )

    def solve_subproblem(
        self, fixed_block: Fixed, warm_start: Value | None = None, tolerance: float = 0.0, /
    ) -> Value:
        result = None
        if tolerance > self.options.tol / 10:
            approximation = self.reference.solve_approximately(fixed_block, tolerance)
            if approximation is not None:
                self.name = "cvxpy (SCS)"
                return approximation
            if self.is_trusted:
                result = next(self.reference.iterate_results(fixed_block), None)
        try:
            result = result or self._find_verified_result(self.create_subproblem(fixed_block))
        except SolverError:
            self.reference.check_terms()
            raise
        self.reference.prefer_attempt(result)
        self.name = f"cvxpy ({result.solver})"
        return result.point.primal

    def compute_cost(self, value: Value, /) -> float:
        return self.reference.compute_cost(value)

    def iterate_points(self, fixed_block: Fixed, candidate: Value, /) -> Iterator[PrimalDualPoint[Value]]:
        return self.reference.iterate_points(fixed_block, candidate)

    def _find_verified_result(self, subproblem: Subproblem[Fixed, Value]) -> SolverResult[Value]:
        tol = self.options.tol
        try:
            result = select_result(
                self._iterate_candidates(subproblem),
                partial(self._verify_result, subproblem),
                subproblem.block,
            )
        except SolverError:
            if verify_by_agreement not in select_verifiers(subproblem, Options("cvxpy")):
                raise
        else:
            self.is_trusted = result.residual <= RESIDUAL_THRESHOLD * tol
            return result
        consensus = find_reference_consensus(subproblem, self.reference, accept_single=True)
        if consensus is None or consensus.uncertainty > tol:
            detail = f": at best they differ by {consensus.uncertainty:.1e} (relative)" if consensus else ""
            raise SolverError(f"no two CVXPY solvers agree on the {subproblem.block}-step{detail}")
        if self.options.solver:
            return select_result(
                self.reference.iterate_results(subproblem.fixed_block),
                lambda result: certify_by_consensus(subproblem, result.point.primal, consensus, tol),
                subproblem.block,
            )
        self.is_trusted = True
        return consensus.result

    def _verify_result(
        self, subproblem: Subproblem[Fixed, Value], result: SolverResult[Value]
    ) -> BlockCertificate:
        points = self.reference.iterate_refinements(subproblem.fixed_block, result.point)
        certificates = certify_points(subproblem, result.point.primal, self.reference, points)
        verify_next = partial(
            verify_solution, subproblem, result.point.primal, self.options, [lambda *_: certificates]
        )
        certificate = verify_next()
        if certificate.ok and not _has_margin(certificate):  # A refined point costs less than another solver.
            certificate = min(certificate, verify_next(), key=_rank_certificate)
        return certificate

    def _iterate_candidates(self, subproblem: Subproblem[Fixed, Value]) -> Iterator[SolverResult[Value]]:
        """Yield CVXPY's results as they are, and then with their last digits refined."""
        results, repeated = tee(self.reference.iterate_results(subproblem.fixed_block))
        yield from results
        for result in repeated:
            point = self.reference.refine_point(subproblem.fixed_block, result.point)
            change = subproblem.certify_by_comparison(result.point.primal, point.primal, self.options.tol)
            if change.relative_distance <= MAX_REFINEMENT:
                yield result._replace(point=point)


def _has_margin(certificate: BlockCertificate) -> bool:
    return certificate.ok and certificate.relative_distance <= certificate.tol / ACCEPTANCE_MARGIN


def _rank_certificate(certificate: BlockCertificate) -> tuple[bool, float]:
    return not certificate.ok, certificate.relative_distance


def select_result[Value](
    results: Iterable[SolverResult[Value]],
    certify: Callable[[SolverResult[Value]], BlockCertificate],
    block: str,
) -> SolverResult[Value]:
    """Return the first result that passes with a margin, or else the best that passes at all."""
    certified = []
    for result in results:
        certificate = certify(result)
        certified.append((certificate, result))
        if _has_margin(certificate):
            break
    if not certified:
        raise SolverError(f"CVXPY's solvers gave no answer to the {block}-step")
    certificate, result = min(certified, key=lambda pair: _rank_certificate(pair[0]))
    if not certificate.ok:
        raise SolverError(
            f"no CVXPY answer to the {block}-step passed: at best, {certificate.describe_failure(block)}"
        )
    return result
