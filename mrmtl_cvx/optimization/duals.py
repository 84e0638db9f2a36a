"""The Lagrange multipliers of a fit's constraints, from the CVXPY model of each step."""

from copy import replace

import numpy as np

from .._utils.expressions import cp
from .._utils.solvers import run_solver
from .._utils.validation import Array
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph
from ..modeling.step_models import build_weight_model
from .preparation import PreparedProblem
from .reference import Model
from .solution import Dual
from .steps import l_model

MAX_PRIMAL_ERROR = 1e-4  # Relative. A solver whose block is further from the fit's has inaccurate duals.


def compute_duals(problem: Problem, W: Array, graph: Graph) -> list[Dual]:
    """Return the multipliers of each of `problem.constraints` at the stationary point (W, graph)."""
    duals: dict[int, Dual] = {}
    for block, arguments in (("W", ("W", "scores")), ("L", ("L",))):
        counts = {
            index: len(term.cvxpy(cp.Variable(problem.get_argument_shape(term.on)), problem.tasks))
            for index, term in enumerate(problem.constraints)
            if term.on in arguments
        }
        if not counts:
            continue
        model = _build_weight_model(problem, W, graph) if block == "W" else l_model(problem, W)
        _solve_model(model, W if block == "W" else graph.laplacian(), block)
        scale = 0.0 if block == "L" and problem.gamma == 0 else 1.0  # The objective then ignores L.
        constraints = model.problem.constraints  # Those of the terms come last, in order.
        for index, count in reversed(counts.items()):
            values = [_scale_dual(constraints.pop().dual_value, scale) for _ in range(count)]
            duals[index] = values[0] if count == 1 else values[::-1]
    return [duals[index] for index in range(len(duals))]


def _build_weight_model(problem: Problem, W: Array, graph: Graph) -> Model:
    """Replace the graph term by a separable bound with the same gradient at W, and so the same duals."""
    model = build_weight_model(PreparedProblem(problem).declared, None)
    curvature = 1 + 2 * problem.gamma * graph.degrees[:, None]
    gradient = 2 * (W + problem.gamma * graph.apply(W))
    step = model.block - W
    regulariser = cp.sum(cp.multiply(gradient, step) + cp.multiply(curvature, cp.square(step)))
    return Model(replace(model, objective=model.objective + regulariser).build_problem(), model.block)


def _solve_model(model: Model, expected: Array, block: str) -> None:
    for solver in ("CLARABEL", "SCS"):
        if run_solver(model.problem, solver):
            error = np.linalg.norm(model.variable.value - expected)
            if error <= MAX_PRIMAL_ERROR * (np.linalg.norm(expected) or 1):
                return
    raise SolverError(f"the duals were not found: no solver's {block}-step reproduced the fit's {block}")


def _scale_dual(value: object, scale: float) -> Dual:
    """CVXPY gives a list for a cone constraint with several arguments."""
    if isinstance(value, list):
        return [_scale_dual(item, scale) for item in value]
    return scale * np.asarray(value, dtype=float)
