"""The L-step where the graph cannot move: there is one task, or γ0 is infinite and nothing constrains L."""

from collections.abc import Iterator

import numpy as np

from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.graphs.bounds import make_infeasible_error
from ..modeling.graphs.graph import Graph
from .certificates.feasibility import measure_graph_infeasibility
from .interface import Options, PrimalDualPoint, SubproblemSolver


class PriorSolver(SubproblemSolver[Array, Graph]):
    """Returns the prior."""

    block = "L"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        self.name = "cvxpy" if options.is_reference_only else "fast"
        if problem.get_terms("L") and measure_graph_infeasibility(problem, problem.prior_graph, 1.0):
            raise make_infeasible_error("the graph is fixed at a prior that does not satisfy the terms on L")
        for penalty in problem.get_penalties("L"):
            if not np.isfinite(penalty.evaluate_graph(problem.prior_graph)):
                raise make_infeasible_error(f"{penalty!r} is infinite at the prior, where the graph is fixed")

    @classmethod
    def supports_problem(cls, problem: Problem) -> bool:
        return problem.n_tasks == 1 or problem.has_fixed_graph

    def solve_subproblem(
        self, fixed_block: Array, warm_start: Graph | None = None, tolerance: float = 0.0, /
    ) -> Graph:
        return self.problem.prior_graph

    def compute_cost(self, value: Graph, /) -> float:
        return self.problem.compute_graph_cost(value)

    def iterate_points(self, fixed_block: Array, candidate: Graph, /) -> Iterator[PrimalDualPoint[Graph]]:
        yield PrimalDualPoint(self.problem.prior_graph)
