"""The primal and dual point that certifies a block, for a file to hold."""

from collections.abc import Iterator
from contextlib import suppress
from copy import replace

from ..errors import SolverError, TooLargeError
from ..modeling import Problem
from ..modeling.terms.declared import is_builtin
from ..modeling.terms.losses import SmoothLoss
from .fast import create_fast_solver
from .fast.conic import ConicGraphSolver, ConicWeightSolver
from .interface import Options, PrimalDualPoint, SubproblemSolver
from .preparation import PreparedProblem
from .reference import REFERENCE_SOLVERS
from .subproblem import Subproblem

MAX_CONE_FORM_SIZE = 3000  # Variables and rows, or rows of one cone. Beyond it, saving would take seconds.


def find_proof_point[Fixed, Value](
    subproblem: Subproblem[Fixed, Value], candidate: Value, tol: float
) -> PrimalDualPoint[Value] | None:
    """Return a point that proves `candidate` optimal to within `tol`, or None if no solver gives one."""
    if subproblem.certify_directly(candidate, tol):
        return None
    with suppress(TooLargeError):
        for form, solver in _iterate_solvers(subproblem, Options(tol=tol)):
            with suppress(SolverError):
                for point in solver.iterate_points(form.fixed_block, candidate):
                    certificate = form.certify_point(candidate, point, tol)
                    if certificate.conclusive:
                        return point if certificate.ok else None
    return None


def _iterate_solvers(
    subproblem: Subproblem, options: Options
) -> Iterator[tuple[Subproblem, SubproblemSolver]]:
    """The cone form comes first, since a checker can verify it without knowing any term."""
    block = subproblem.block
    problem = subproblem.prepared.original
    uncompiled = replace(subproblem, prepared=PreparedProblem(problem).uncompiled)
    if _should_use_cones(problem, block):
        solver_type = ConicWeightSolver if block == "W" else ConicGraphSolver
        solver = solver_type(uncompiled.prepared.declared, options)
        cones = solver.program.cones
        if not cones.exponential and not cones.power and cones.dimensions.max() <= MAX_CONE_FORM_SIZE:
            yield uncompiled, solver
    yield subproblem, create_fast_solver(block, subproblem.prepared.declared, options)
    yield uncompiled, REFERENCE_SOLVERS[block](uncompiled.problem, options)


def _should_use_cones(problem: Problem, block: str) -> bool:
    if block == "L":
        return bool(problem.get_terms("L")) and 1 < problem.n_tasks**2 / 2 <= MAX_CONE_FORM_SIZE
    weight_count = problem.n_tasks * problem.n_features
    if is_builtin(problem.loss) and isinstance(problem.loss, SmoothLoss):
        return bool(problem.get_terms("W")) and weight_count <= MAX_CONE_FORM_SIZE
    return weight_count + problem.n_rows <= MAX_CONE_FORM_SIZE
