"""Each step on its own, its CVXPY model, the projection, and the certificate of any answer."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from .._utils.expressions import cp
from .._utils.validation import Array, MatrixLike, align_by_label, to_dense, validate_array
from ..errors import SolverError
from ..modeling import Problem
from ..modeling.graphs.graph import Graph, read_laplacian
from ..modeling.step_models import (
    build_graph_model,
    build_weight_model,
    compute_edge_costs,
    get_graph_penalty_weight,
)
from .certificates import Certificate
from .certificates.graph import add_laplacian_defects, certify_projection
from .certificates.weights import add_intercept_errors
from .conflicts import name_conflicts
from .dispatch import BlockSolvers, run_with_solvers
from .fast.bregman import project_dykstra
from .fast.l_step import project_newton
from .interface import MIN_TOLERANCE, Options, StepOptions, SubproblemSolver
from .preparation import PreparedProblem
from .reference import Model, iterate_projections
from .reference.l_step import check_graph_model_memory
from .reference.w_step import check_weight_model_memory
from .subproblem import GraphSubproblem, WeightSubproblem
from .verification import verify_solution
from .verified_reference import select_result


def w_step(
    problem: Problem, L: MatrixLike | Graph, backend: str = "auto", **options: Unpack[StepOptions]
) -> Array:
    """Solve for the weights, given the graph.

    Args:
        problem: the data and settings.
        L: a Laplacian, (tasks, tasks).
        backend: as in `solve`.
        **options: `tol`, `solver`, `solver_options` and `verbose`, as in `solve`.

    Returns:
        W, (tasks, features). With free intercepts, `problem.best_intercepts(W)` gives them.

    Raises:
        SolverError: no answer was certified to within `tol`.
    """

    def solve_weights(solvers: BlockSolvers) -> Array:
        subproblem = WeightSubproblem(solvers.prepared, problem.as_graph(L))
        for W in _iterate_answers(
            solvers.weights, subproblem.fixed_block, (solvers.options.tol / 1000, MIN_TOLERANCE)
        ):
            certificate = verify_solution(subproblem, W, solvers.options)
            if certificate.ok:
                break
        solvers.check_numpy_methods(W, subproblem.fixed_block, certificate.ok)
        if not certificate.ok:
            raise SolverError(f"the W-step failed its certificate: {certificate.describe_failure('W')}")
        return W

    return run_with_solvers(problem, Options(backend, **options), solve_weights)


@name_conflicts
def l_step(problem: Problem, W: ArrayLike, backend: str = "auto", **options: Unpack[StepOptions]) -> Array:
    """Solve for the graph, given the weights.

    Args:
        problem: the data and settings.
        W: the weights, (tasks, features).
        backend: as in `solve`.
        **options: `tol`, `solver`, `solver_options` and `verbose`, as in `solve`.

    Returns:
        The Laplacian, (tasks, tasks).

    Raises:
        SolverError: no answer was certified to within `tol`.
    """
    solvers = BlockSolvers(problem, Options(backend, **options))
    subproblem = GraphSubproblem(solvers.prepared, problem.as_weights(W))
    for graph in _iterate_answers(solvers.graph, subproblem.fixed_block, (0.0,)):
        certificate = verify_solution(subproblem, graph, solvers.options)
        if certificate.ok:
            return graph.laplacian()
    raise SolverError(f"the L-step failed its certificate: {certificate.describe_failure('L')}")


def _iterate_answers[Fixed, Value](
    solver: SubproblemSolver[Fixed, Value], fixed_block: Fixed, tolerances: tuple[float, ...]
) -> Iterator[Value]:
    """Yield the solver's answer at each tolerance, and then that of its fallback."""
    value = None
    for tolerance in tolerances:
        value = solver.solve_subproblem(fixed_block, value, tolerance)
        yield value
    if solver.use_fallback():
        yield solver.solve_subproblem(fixed_block, value, tolerances[-1])


def w_model(problem: Problem, L: MatrixLike | Graph) -> Model:
    """Build the W-step: minimise C Σ ω ℓ(y, Xw) + wᵀ((I + γL) ⊗ I)w + penalties, over w = vec(W).

    Args:
        problem: the data and settings.
        L: a Laplacian, (tasks, tasks).

    Returns:
        The `cp.Problem` and its variable W. Free intercepts are `model.problem.var_dict["intercepts"]`.
    """
    check_weight_model_memory(problem)
    model = build_weight_model(PreparedProblem(problem).declared, problem.as_graph(L))
    return Model(model.build_problem(), model.block)


def l_model(problem: Problem, W: ArrayLike) -> Model:
    """Build the L-step: minimise γ (tr(Wᵀ L W) + γ0/2 ‖L − L0‖²) + penalties, over Laplacians L.

    With γ = 0 or γ0 = ∞, which leave the objective no scale, the first two terms are divided by γγ0.

    Args:
        problem: the data and settings.
        W: the weights, (tasks, features).

    Returns:
        The `cp.Problem` and its variable L, under the paper's constraints: L = Lᵀ, L 1 = 0 and L_ij ≤ 0.
    """
    check_graph_model_memory(problem.n_tasks)
    prior = problem.prior_graph.laplacian()
    model = build_graph_model(
        prior.diagonal(),
        compute_edge_costs(problem, problem.as_weights(W)),
        PreparedProblem(problem).declared,
        penalty_weight=get_graph_penalty_weight(problem),
        matrix_variable=True,
    )
    scale = problem.gamma * problem.gamma0 if problem.is_coupled else 1.0
    objective = cp.Minimize(scale * (model.objective + np.sum(np.triu(prior, 1) ** 2)))
    return Model(cp.Problem(objective, [*model.structure, *model.constraints]), model.block)


def project_laplacian(M: MatrixLike, method: str = "newton", *, solver: str | None = None) -> Array:
    """Project a matrix onto the Laplacians, in Frobenius norm.

    Args:
        M: a square matrix.
        method: "newton" (on the dual), "dykstra" (the paper's Bregman projection) or "cvxpy".
        solver: for "cvxpy", the name of one solver to use.

    Returns:
        The nearest Laplacian, of M's shape.

    Raises:
        SolverError: the method did not converge.
    """
    if method not in ("newton", "dykstra", "cvxpy"):
        raise ValueError(f"method must be one of newton, dykstra, cvxpy, not {method!r}")
    M = validate_array("M", to_dense(M), (None, None))
    if M.shape[0] != M.shape[1] or not M.size:
        raise ValueError(f"M must be a square matrix, not of shape {M.shape}")
    M = (M + M.T) / 2  # The skew part is orthogonal to every Laplacian.
    if len(M) == 1 or not M.any():
        return np.zeros_like(M)
    if method != "cvxpy":
        return (project_newton if method == "newton" else project_dykstra)(M).laplacian()
    scale = float(np.abs(M.diagonal()).max() or np.abs(M).max())
    results = iterate_projections(M / scale, Options(solver=solver))
    result = select_result(results, lambda result: certify_projection(M / scale, result.point.primal), "L")
    return scale * result.point.primal.laplacian()


@name_conflicts
def certify(
    problem: Problem, W: ArrayLike, L: MatrixLike, tol: float = 1e-6, *, intercepts: ArrayLike | None = None
) -> Certificate:
    """Verify any answer: that W is the best for L, and L the best for W.

    Args:
        problem: the data and settings.
        W: the weights, (tasks, features).
        L: a matrix, (tasks, tasks). One that is not a Laplacian is reported as infeasible.
        tol: the largest relative distance from each block to its optimum that passes.
        intercepts: one per task, to verify too. By default they are the best for W.

    Returns:
        The certificate, whose `ok` is the verdict.
    """
    solvers = BlockSolvers(problem, Options(tol=tol))
    W = problem.as_weights(W)
    graph, defects, _ = read_laplacian(
        "L", align_by_label("L", L, problem.tasks, square=True), problem.n_tasks
    )
    certificate = solvers.certify_pair(W, graph)
    weights = certificate.weights
    if intercepts is not None:
        weights = add_intercept_errors(
            weights, solvers.prepared.defined, W, problem.as_intercepts(intercepts)
        )
    return Certificate(
        weights, add_laplacian_defects(certificate.graph, defects), certificate.passes_global_test
    )
