"""The paper's L-step (section 3.3): successive Bregman projection with Dykstra's correction."""

from collections.abc import Iterator

import numpy as np

from ..._utils.deadline import check_deadline
from ..._utils.validation import Array
from ...errors import SolverError
from ...modeling import Problem
from ...modeling.graphs.graph import Graph, MatrixGraph
from ..interface import Options, PrimalDualPoint, SubproblemSolver

MAX_SWEEPS = 200_000
ROW_SUM_TOLERANCE = 1e-13  # Relative. The row sums bound the distance to the projection.


class DykstraSolver(SubproblemSolver[Array, Graph]):
    """Projects L0 − WWᵀ/γ0 onto the Laplacians."""

    block = "L"
    name = "fast (dykstra)"

    def __init__(self, problem: Problem, options: Options) -> None:
        super().__init__(problem, options)
        if problem.get_terms("L"):
            terms = ", ".join(map(repr, problem.get_terms("L")))
            raise ValueError(f'projection="dykstra" cannot serve terms on L, such as {terms}; use "newton"')

    def solve_subproblem(
        self, fixed_block: Array, warm_start: Graph | None = None, tolerance: float = 0.0, /
    ) -> Graph:
        problem = self.problem
        if problem.has_fixed_graph:
            return problem.prior_graph
        W = fixed_block - fixed_block.mean(axis=0)  # This changes no tr(Wᵀ L W), and keeps the target small.
        return project_dykstra(problem.prior_graph.laplacian() - W @ W.T / problem.gamma0)

    def compute_cost(self, value: Graph, /) -> float:
        return self.problem.compute_graph_cost(value)

    def iterate_points(self, fixed_block: Array, candidate: Graph, /) -> Iterator[PrimalDualPoint[Graph]]:
        yield PrimalDualPoint(candidate)


def project_dykstra(M: Array) -> MatrixGraph:
    """Return the graph whose Laplacian is nearest to the symmetric matrix M."""
    L = M
    correction = np.zeros_like(M)
    magnitude = np.abs(M.diagonal()).max()
    for _ in range(MAX_SWEEPS):
        check_deadline()
        corrected = _project_zero_sums(L) + correction  # C1 is a subspace, so only C2 needs a correction.
        L = _project_signs(corrected)
        correction = corrected - L
        if np.abs(L.sum(axis=1)).max() <= ROW_SUM_TOLERANCE * (magnitude + np.abs(L.diagonal()).max()):
            return MatrixGraph(np.diag(L.diagonal()) - L)
    raise SolverError(f'the Bregman projection did not converge in {MAX_SWEEPS:,} sweeps; use "newton"')


def _project_zero_sums(L: Array) -> Array:
    """Project onto C1 = {L 1 = 0, L = Lᵀ}: L + (1ᵀL1 / n²) 11ᵀ − (L 11ᵀ + 11ᵀ L) / n."""
    means = L.mean(axis=1)
    return L + means.mean() - (means[:, None] + means)


def _project_signs(L: Array) -> Array:
    """Project onto C2 = {L_ij ≤ 0 for i ≠ j}."""
    clipped = np.minimum(L, 0)
    np.fill_diagonal(clipped, L.diagonal())
    return clipped
