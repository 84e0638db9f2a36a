"""The L-step by CVXPY's solvers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._utils.memory import check_memory
from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.feasibility import check_feasibility
from ...modeling.graphs.graph import Graph, MatrixGraph
from ...modeling.step_models import StepModel, build_graph_model, compute_edge_costs, get_graph_penalty_weight
from ..interface import Options, PrimalDualPoint
from .polish import polish_graph
from .solver import Attempt, CompiledModel, ReferenceSolver, SolverResult, compile_model, run_attempts

ATTEMPTS = tuple(Attempt(solver, "edges") for solver in ("OSQP", "CLARABEL", "SCS"))
ZERO_THRESHOLD = 1e-11  # A weight below this fraction of the largest is a solver's rounding error.


class GraphReference(ReferenceSolver[Array, Graph]):
    """Tries the model in edge weights with each solver."""

    block = "L"

    def __init__(self, problem: Problem, options: Options) -> None:
        check_graph_model_memory(problem.n_tasks)
        super().__init__(problem, options)
        self.attempts = list(ATTEMPTS)
        # Only a term that holds degrees up, or a declared one, can force a graph to use a costly edge.
        self.can_cap_costs = not problem.graph_bounds.can_force_edges and not problem.get_conic_terms("L")

    def build_model(self, fixed_block: Array | None, form: str) -> StepModel:
        problem = self.problem
        pair_count = problem.n_tasks * (problem.n_tasks - 1) // 2
        costs = np.zeros(pair_count) if fixed_block is None else self._compute_costs(fixed_block)
        return build_graph_model(
            problem.prior_graph.degrees, costs, problem, penalty_weight=get_graph_penalty_weight(problem)
        )

    def add_fixed_block(self, data: dict[str, Any], fixed_block: Array, form: str) -> dict[str, Any]:
        key = "c" if "c" in data else "q"
        costs = self._compute_costs(fixed_block)
        return data | {key: data[key] + np.pad(costs, (0, len(data[key]) - len(costs)))}

    def read_point(self, model: StepModel, form: str) -> PrimalDualPoint[Graph]:
        return _read_graph(model)

    def polish_point(self, fixed_block: Array, point: PrimalDualPoint[Graph]) -> PrimalDualPoint[Graph]:
        return polish_graph(self.problem, fixed_block, point)

    def compute_cost(self, value: Graph, /) -> float:
        return self.problem.compute_graph_cost(value)

    def check_terms(self) -> None:
        check_feasibility(self.problem.graph_bounds)  # CVXPY cannot detect a conflict between tiny bounds.
        super().check_terms()

    def _compute_costs(self, W: Array) -> Array:
        costs = compute_edge_costs(self.problem, W)
        return _cap_costs(costs, self.problem.prior_graph.laplacian()) if self.can_cap_costs else costs


def iterate_projections(M: Array, options: Options) -> Iterator[SolverResult[Graph]]:
    """Yield each solver's graph whose Laplacian is nearest to the symmetric matrix M."""
    check_graph_model_memory(len(M))
    costs = _cap_costs(2 * M[np.triu_indices(len(M), 1)], np.diag(M.diagonal()))
    model = build_graph_model(M.diagonal(), costs)

    def compile_attempt(attempt: Attempt) -> CompiledModel[Graph] | None:
        return compile_model(model.build_problem(), attempt.solver, options, lambda: _read_graph(model))

    return run_attempts(compile_attempt, ATTEMPTS, options)


def check_graph_model_memory(n: int) -> None:
    """Raise `TooLargeError` if the model for n tasks would not fit."""
    check_memory(
        1500.0 * n * n, f"the CVXPY L-step for {n:,} tasks", 'use backend="fast" with built-in terms on L'
    )


def _cap_costs(costs: Array, prior: Array) -> Array:
    """Limit each cost to one that already removes its edge, since solvers are inaccurate with large ones."""
    i, j = np.triu_indices(len(prior), 1)
    thresholds = prior[i, i] + prior[j, j]
    return np.minimum(costs, thresholds + 0.1 * np.abs(thresholds - 2 * prior[i, j]).max())


def _read_graph(model: StepModel) -> PrimalDualPoint[Graph]:
    edges, degrees = (variable.value for variable in model.variables)
    degree_duals, sign_duals = (constraint.dual_value for constraint in model.structure)
    i, j = np.triu_indices(len(degrees), 1)
    # An edge is present where its weight exceeds the multiplier that would hold it at zero.
    is_present = edges > np.maximum(sign_duals, ZERO_THRESHOLD * edges.max())
    return PrimalDualPoint(
        MatrixGraph.from_edges(len(degrees), i[is_present], j[is_present], edges[is_present]), degree_duals
    )
