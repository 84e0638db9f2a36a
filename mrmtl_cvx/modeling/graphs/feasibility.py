"""Feasibility of graph bounds that `GraphBounds.check` cannot decide from single edges or tasks."""

import numpy as np
import scipy.sparse as sp

from ..._utils.memory import check_memory
from .bounds import GraphBounds, make_infeasible_error

ZERO_DEGREE_THRESHOLD = 1e-9  # Relative to the bounds. A smaller degree is rounding error of the LP solver.


def check_feasibility(bounds: GraphBounds) -> None:
    """Raise `InfeasibleError` if no graph satisfies `bounds`.

    The variables of the linear program are the edge weights and the minimum degree, which it maximises.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    if bounds.known_feasible or not bounds.limits_degrees:
        return
    n = bounds.n
    task_indices = np.arange(n)
    check_memory(400.0 * n * n, f"checking tight degree bounds on {n:,} tasks", "loosen them")
    i, j = np.triu_indices(n, 1)
    edge_indices = np.arange(len(i))
    incidence = sp.csr_array(
        (np.ones(2 * len(i)), (np.r_[i, j], np.r_[edge_indices, edge_indices])), shape=(n, len(i) + 1)
    )
    min_degree = sp.csr_array((np.ones(n), (task_indices, np.full(n, len(i)))), shape=incidence.shape)
    lower, upper = (
        np.broadcast_to(bound, (n, n))[i, j] for bound in bounds.get_block(task_indices, task_indices)
    )
    # The solver's tolerances are absolute, so the bounds are scaled by the smallest positive one.
    sizes = np.r_[lower, upper, bounds.min_degree, bounds.max_degree, bounds.total or 0]
    unit = sizes.min(where=sizes > 0, initial=1.0)
    constraints = [
        LinearConstraint(incidence, bounds.min_degree / unit, bounds.max_degree / unit),
        LinearConstraint(incidence - min_degree, 0),
    ]
    if bounds.total:
        constraints.append(LinearConstraint(incidence.sum(axis=0), bounds.total / unit, bounds.total / unit))
    box = Bounds(np.r_[lower / unit, 0], np.r_[upper / unit, 1])
    result = milp(np.r_[np.zeros(len(i)), -1], bounds=box, constraints=constraints)
    if result.status == 2:
        raise make_infeasible_error("no graph satisfies both the edge bounds and the degree bounds")
    if bounds.barrier and result.success and result.x[-1] < ZERO_DEGREE_THRESHOLD:
        raise make_infeasible_error("LogDegree needs an edge at every task, which no feasible graph has")
    bounds.known_feasible = True
