"""Detects a loss whose domain no weights can reach."""

import numpy as np

from ..._utils.expressions import cp
from ..._utils.solvers import run_solver
from ...errors import InfeasibleError
from ...modeling import Problem
from ...modeling.loss_compiler import CompiledLoss

MIN_INTERIOR_MARGIN = 1e-7  # Relative to a row's scale; the linear program cannot tell less from zero.


def check_domain_feasibility(problem: Problem) -> None:
    """Raise unless some feasible W has every score in the loss's domain, and strictly inside its barriers."""
    loss = problem.loss
    if not isinstance(loss, CompiledLoss) or loss.score_bounds is None:
        return
    data = problem.data
    W = cp.Variable((problem.n_tasks, problem.n_features))
    margins = cp.Variable(problem.n_tasks)
    scores = data.build_design_matrix() @ cp.vec(W, order="C") + data.offset
    constraints = [margins <= 1]
    for term in problem.get_constraints("W"):
        constraints.extend(term.cvxpy(W, problem.tasks))
    for inward, bound, is_barrier in zip((1, -1), loss.score_bounds, loss.is_barrier):
        rows = np.flatnonzero(np.isfinite(bound) & (data.weight > 0))
        if len(rows):
            distances = inward * (scores[rows] - bound[rows]) / loss.scale[rows]
            constraints.append(distances >= cp.multiply(is_barrier[rows] * 1.0, margins[data.index[rows]]))
    model = cp.Problem(cp.Maximize(cp.sum(margins)), constraints)
    is_solved = run_solver(model, "CLARABEL")
    if is_solved and margins.value.min() < MIN_INTERIOR_MARGIN:
        task = problem.tasks.tolist()[margins.value.argmin()]
        raise InfeasibleError(
            f"no feasible weights put all scores of task {task!r} in the domain of {loss!r}"
        )
    if model.status in cp.settings.INF_OR_UNB:
        raise InfeasibleError(f"no feasible weights put all scores in the domain of {loss!r}")
