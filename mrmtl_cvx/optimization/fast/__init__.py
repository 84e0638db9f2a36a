"""The fast backend: both steps in NumPy and SciPy, using the block and graph structure."""

from ...modeling import Problem
from ..interface import Options, SubproblemSolver
from .bregman import DykstraSolver
from .conic import ConicGraphSolver, ConicWeightSolver
from .group_lasso import GroupLassoSolver
from .intercepts import InterceptSolver
from .kinked import KinkedSolver
from .l_step import GraphSolver
from .proximal import ProximalSolver
from .smooth import SmoothSolver
from .working_set import WorkingSetSolver

__all__ = ["GraphSolver", "KinkedSolver", "SmoothSolver", "create_fast_solver"]

# The first solver that supports a problem serves it. The last of each list supports every problem.
FAST_SOLVERS: dict[str, list[type[SubproblemSolver]]] = {
    "W": [
        WorkingSetSolver,
        GroupLassoSolver,
        InterceptSolver,
        SmoothSolver,
        KinkedSolver,
        ProximalSolver,
        ConicWeightSolver,
    ],
    "L": [GraphSolver, ConicGraphSolver],
}


def create_fast_solver(block: str, problem: Problem, options: Options) -> SubproblemSolver:
    """Return a new solver for the block "W" or "L"."""
    if block == "L" and options.projection == "dykstra":
        return DykstraSolver(problem, options)
    solver_type = next(item for item in FAST_SOLVERS[block] if item.supports_problem(problem))
    return solver_type(problem, options)
