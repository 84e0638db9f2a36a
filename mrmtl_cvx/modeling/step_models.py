"""The two steps as CVXPY models: equations (1) and (3) of the paper.

`w_model`, `l_model`, the reference backend and the cone programs all come from these two builders.
"""

from __future__ import annotations  # A dataclass evaluates annotations, which would import CVXPY.

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._utils.expressions import cp
from .._utils.validation import Array
from .graphs.graph import Graph
from .problem import Problem
from .terms.declared import build_terms
from .terms.losses import LOSSES


@dataclass(frozen=True)
class StepModel:
    """The parts of a step's CVXPY problem.

    Attributes:
        objective: the expression to minimise.
        structure: the constraints that define the variables.
        constraints: those of the problem's terms.
        block: W or L.
        variables: the variables in which the step is stated.
    """

    objective: cp.Expression
    structure: list[cp.Constraint]
    constraints: list[cp.Constraint]
    block: cp.Expression
    variables: list[cp.Variable]

    def build_problem(self) -> cp.Problem:
        return cp.Problem(cp.Minimize(self.objective), [*self.structure, *self.constraints])

    def build_ordered_problem(self) -> cp.Problem:
        """Return the problem with `variables` as the first columns of its compiled data, column-major.

        CVXPY orders variables by their first appearance.
        """
        zeros = (np.zeros(variable.size) @ cp.vec(variable, order="F") for variable in self.variables)
        constraints = [*self.structure, *self.constraints] or [cp.Variable() == 0]  # SCS needs at least one.
        return cp.Problem(cp.Minimize(sum(zeros) + self.objective), constraints)


def build_weight_model(
    problem: Problem,
    graph: Graph | None,
    *,
    column_scales: Array | None = None,
    objective_scale: float = 1.0,
    link_scores: bool = False,
    include_loss: bool = True,
) -> StepModel:
    """Build: minimise C Σ ω ℓ(y, Xw) + wᵀ((I + γL) ⊗ I)w + penalties, over w = vec(W).

    Args:
        problem: the data and terms.
        graph: the fixed block. With None the quadratic form is left out, to be added to the compiled data.
        column_scales: if given, the variable is W with each column divided by its scale.
        objective_scale: divides the objective.
        link_scores: whether the scores are a variable. The dual of its equation holds the loss's slopes.
        include_loss: whether the objective has the loss.
    """
    variable = cp.Variable((problem.n_tasks, problem.n_features), name="W")
    variables = [variable]
    W = variable if column_scales is None else variable @ sp.diags_array(column_scales)
    scales = np.ones(problem.n_features) if column_scales is None else column_scales
    rows = select_model_rows(problem)
    design = problem.data.build_design_matrix()[rows] @ sp.diags_array(np.tile(scales, problem.n_tasks))
    scores = design @ cp.vec(variable, order="C") + problem.offset[rows]
    if problem.intercept:
        variables.append(cp.Variable(problem.n_tasks, name="intercepts"))
        scores = scores + variables[1][problem.data.index[rows]]
    structure = []
    if link_scores:
        linked_scores = cp.Variable(len(rows), name="scores")
        structure.append(scores == linked_scores)
        scores = linked_scores

    objective, constraints = build_terms(problem, {"W": W, "scores": scores})
    objective = objective / objective_scale
    if include_loss:
        row_weights = problem.C / objective_scale * problem.sample_weight[rows]
        objective += row_weights @ problem.loss.cvxpy(problem.y[rows], scores)
    if graph is not None:
        regulariser = build_regulariser(problem, graph, scales**2 / objective_scale)
        # CVXPY's own test for positive semidefiniteness rejects some valid Laplacians.
        objective += cp.quad_form(cp.vec(variable, order="F"), cp.psd_wrap(regulariser))
    return StepModel(objective, structure, constraints, W, variables)


def build_regulariser(problem: Problem, graph: Graph, column_weights: Array) -> sp.csc_array:
    """Return diag(column_weights) ⊗ (I + γL), which acts on W flattened by columns."""
    coupling = sp.csr_array(np.eye(graph.n) + problem.gamma * graph.laplacian())
    return sp.kron(sp.diags_array(column_weights), coupling, format="csc")


def select_model_rows(problem: Problem) -> Array:
    """Return the rows that have weight, or all rows if a user's term may hold a constant for each."""
    if problem.get_terms("scores") or not isinstance(problem.loss, tuple(LOSSES.values())):
        return np.arange(problem.n_rows)
    return np.flatnonzero(problem.sample_weight)


def build_graph_model(
    degrees: Array,
    edge_costs: Array | None,
    problem: Problem | None = None,
    *,
    penalty_weight: float = 0.0,
    matrix_variable: bool = False,
) -> StepModel:
    """Build: minimise ‖s‖² + edge_costs · s + ‖diag(L) − degrees‖²/2 + penalties, over Laplacians L.

    Here s is the vector of edge weights, in the order of `np.triu_indices`. Up to a constant, the first three
    terms are ‖L − L*‖²/2 for the target L* that has `degrees` on its diagonal and `edge_costs`/2 elsewhere.

    Args:
        degrees: the diagonal of the target.
        edge_costs: one cost per edge. With None the objective has only the penalties.
        problem: the source of the terms on L, if there are any.
        penalty_weight: multiplies the penalties.
        matrix_variable: whether the variable is the symmetric matrix L, as in the paper. Otherwise the
            variables are the edge weights and the degrees, on which solvers are more accurate.
    """
    n = len(degrees)
    i, j = np.triu_indices(n, 1)
    if matrix_variable:
        L = cp.Variable((n, n), symmetric=True, name="L")
        variables = [L]
        edges = -L[i, j]
        diagonal = L[np.arange(n), np.arange(n)]
        structure = [cp.sum(L, axis=1) == 0, cp.upper_tri(L) <= 0]
    else:
        edges = cp.Variable(len(i), name="edges")
        diagonal = cp.Variable(n, name="degrees")
        variables = [edges, diagonal]
        columns = np.tile(np.arange(len(i)), 2)
        ones = np.ones(len(columns))
        incidence = sp.csr_array((ones, (np.r_[i, j], columns)), shape=(n, len(i)))
        cells = sp.csr_array((ones, (np.r_[i * n + j, j * n + i], columns)), shape=(n * n, len(i)))
        L = cp.diag(diagonal) - cp.reshape(cells @ edges, (n, n), order="C")
        structure = [diagonal == incidence @ edges, edges >= 0]

    penalty, constraints = build_terms(problem, {"L": L}) if problem else (0, [])
    objective = penalty_weight * penalty if penalty_weight else cp.Constant(0)
    if edge_costs is not None:
        objective += cp.sum_squares(edges) + edge_costs @ edges + cp.sum_squares(diagonal - degrees) / 2
    return StepModel(objective, structure, constraints, L, variables)


def compute_edge_costs(problem: Problem, W: Array) -> Array:
    """Return the `edge_costs` of the L-step: ‖w_i − w_j‖²/γ0 less twice the prior's edge weight."""
    from scipy.spatial.distance import pdist

    prior = problem.prior_graph.laplacian()[np.triu_indices(problem.n_tasks, 1)]
    return pdist(W, "sqeuclidean") / problem.gamma0 + 2 * prior


def get_graph_penalty_weight(problem: Problem) -> float:
    """Return the `penalty_weight` of the L-step, whose objective is divided by γγ0."""
    return 1 / (problem.gamma * problem.gamma0) if problem.get_penalties("L") else 0.0
