"""The best free intercepts where terms on the scores couple the tasks."""

from typing import TYPE_CHECKING

import numpy as np

from .._utils.expressions import cp
from .._utils.solvers import run_solver
from .._utils.validation import Array
from ..errors import SolverError
from .terms.declared import build_terms

if TYPE_CHECKING:
    from .problem import Problem


def solve_score_intercepts(problem: Problem, z: Array) -> Array:
    """Return the intercepts that minimise the loss and the terms at the scores z plus intercepts.

    If z comes from weights for which no intercepts satisfy the constraints, those are ignored.
    """
    intercepts = cp.Variable(problem.n_tasks)
    scores = z + intercepts[problem.data.index]
    penalty, constraints = build_terms(problem, {"scores": scores})
    objective = cp.Minimize(
        problem.C * problem.sample_weight @ problem.loss.cvxpy(problem.y, scores) + penalty
    )
    for model in (cp.Problem(objective, constraints), cp.Problem(objective)):
        if run_solver(model, "CLARABEL"):
            return np.where(problem.data.sum_by_task() > 0, intercepts.value, 0)
    raise SolverError(f"the best intercepts were not found: their problem is {model.status}")
