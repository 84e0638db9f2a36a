"""The reference backend: each step is a declarative CVXPY model."""

from .l_step import GraphReference, iterate_projections
from .solver import Model, ReferenceSolver, SolverResult
from .w_step import WeightReference

__all__ = [
    "REFERENCE_SOLVERS",
    "Model",
    "ReferenceSolver",
    "SolverResult",
    "WeightReference",
    "iterate_projections",
]

REFERENCE_SOLVERS: dict[str, type[ReferenceSolver]] = {"W": WeightReference, "L": GraphReference}
