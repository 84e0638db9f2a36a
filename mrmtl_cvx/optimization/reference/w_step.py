"""The W-step by CVXPY's solvers."""

from typing import Any

import numpy as np

from ..._utils.memory import check_memory
from ..._utils.solvers import solve_compiled
from ..._utils.validation import Array, is_sparse
from ...modeling import Problem
from ...modeling.graphs.graph import Graph
from ...modeling.rounding import round_weights
from ...modeling.step_models import StepModel, build_regulariser, build_weight_model, select_model_rows
from ...modeling.terms.losses import KinkedLoss
from ..interface import Options, PrimalDualPoint
from .polish import polish_weights
from .solver import SLOW_ITERATION_THRESHOLD, Attempt, ReferenceSolver

FORMS = ("as written", "columns", "columns and objective", "objective")  # What is rescaled.
FIRST_ORDER_THRESHOLD = 300  # Weights, from which SCS is the fastest for any loss but the squared one.
RESIDUAL_FRACTION = 1e-3  # Of the tolerance on W, since relative residuals understate its error.
MIN_LOSS_RATIO = 1e-1  # Of the loss to the ridge. Below it, W is too small to affect a relative residual.
MAX_LOSS_RATIO = 1e6  # Above it, a small residual does not imply an accurate W.
MAX_TOLERANCE = 1e-2  # A less accurate step costs more rounds than it saves iterations.
ZERO_THRESHOLD = 1e-9  # A weight below this fraction of the largest is a solver's rounding error.
MAX_COLUMN_RATIO = 1e4  # Beside a feature this much larger, a violated constraint looks like rounding.
MAX_POLISHED_WEIGHTS = 600  # With terms on W, whose Hessians are formed column by column.
# For warm-started solves, which are so short that setup and refactorisation dominate.
APPROXIMATE_SETTINGS = {
    "eps_abs": 0,
    "max_iters": SLOW_ITERATION_THRESHOLD,
    "linear_solver": "qdldl",
    "adaptive_diag_scale": False,
}


class WeightReference(ReferenceSolver[Graph, Array]):
    """Tries the model as written, then with its columns rescaled, its objective, or both."""

    block = "W"

    def __init__(self, problem: Problem, options: Options) -> None:
        check_weight_model_memory(problem)
        super().__init__(problem, options)
        is_large = (
            problem.n_tasks * problem.n_features >= FIRST_ORDER_THRESHOLD and not problem.loss.least_squares
        )
        has_terms = problem.get_terms("W") or problem.get_conic_terms("W")
        solvers = ("SCS", "CLARABEL", "OSQP") if is_large or has_terms else ("CLARABEL", "OSQP", "SCS")
        sizes = problem.data.column_rms
        is_uneven = sizes.max() > MAX_COLUMN_RATIO * sizes.min(where=sizes > 0, initial=1)
        forms = FORMS[1:3] if is_uneven and problem.get_constraints("W") else FORMS
        self.attempts = [Attempt(solver, form) for form in forms for solver in solvers]
        # One factorisation solves least squares exactly. An approximate point could violate a constraint.
        is_eligible = not (problem.loss.least_squares or has_terms or options.solver)
        loss_ratio = problem.loss_weight * (sizes @ sizes)
        self.can_approximate = is_eligible and MIN_LOSS_RATIO <= loss_ratio <= MAX_LOSS_RATIO
        self.scs_scale = 1.0  # Kept between steps, since SCS refactorises whenever it adapts it.

    @property
    def can_polish(self) -> bool:
        problem = self.problem
        is_too_large = problem.composed_terms and problem.n_tasks * problem.n_features > MAX_POLISHED_WEIGHTS
        return super().can_polish and not is_too_large

    def solve_approximately(self, fixed_block: Graph, tolerance: float) -> Array | None:
        """Run SCS from its previous solution. After one failure to converge, always return None."""
        attempt = Attempt("SCS", FORMS[0])
        compiled = self.can_approximate and self.compile_attempt(fixed_block, self.options, attempt)
        if not compiled:
            return None
        problem, data, chain, inverse_data, read_point = compiled
        residual = RESIDUAL_FRACTION * min(tolerance, MAX_TOLERANCE)
        settings = APPROXIMATE_SETTINGS | {"eps_rel": residual, "scale": self.scs_scale}
        is_solved = solve_compiled(
            problem, "SCS", data, chain, inverse_data, settings, self.options.verbose, warm_start=True
        )
        self.can_approximate = is_solved and problem.status == "optimal"
        if not self.can_approximate:
            return None
        self.scs_scale = problem.solver_stats.extra_stats["info"]["scale"]
        return read_point().primal

    def build_model(self, fixed_block: Graph | None, form: str) -> StepModel:
        column_scales, objective_scale = self._get_scales(form)
        return build_weight_model(
            self.problem,
            fixed_block,
            column_scales=column_scales if "columns" in form else None,
            objective_scale=objective_scale,
            link_scores=isinstance(
                self.problem.loss, KinkedLoss
            ),  # On a kink, only this dual gives the slope.
        )

    def add_fixed_block(self, data: dict[str, Any], fixed_block: Graph, form: str) -> dict[str, Any]:
        column_scales, objective_scale = self._get_scales(form)
        P = build_regulariser(self.problem, fixed_block, 2 * column_scales**2 / objective_scale)
        P.resize((data["A"].shape[1], data["A"].shape[1]))
        return data | {"P": P + data["P"] if "P" in data else P}

    def read_point(self, model: StepModel, form: str) -> PrimalDualPoint[Array]:
        problem = self.problem
        column_scales, objective_scale = self._get_scales(form)
        W = round_weights(problem, model.variables[0].value * column_scales, ZERO_THRESHOLD)
        if not model.structure:
            return PrimalDualPoint(W)
        slopes = objective_scale * model.structure[0].dual_value
        return PrimalDualPoint(W, np.bincount(select_model_rows(problem), slopes, problem.n_rows))

    def polish_point(self, fixed_block: Graph, point: PrimalDualPoint[Array]) -> PrimalDualPoint[Array]:
        if not self.can_polish:
            return point
        try:
            with np.errstate(over="raise", invalid="raise"):
                return polish_weights(self.problem, fixed_block, point)
        except RuntimeError, FloatingPointError, np.linalg.LinAlgError:  # It was too far from the optimum.
            return point

    def compute_cost(self, value: Array, /) -> float:
        return self.problem.compute_weight_cost(value)

    def _get_scales(self, form: str) -> tuple[Array, float]:
        """Return the scale of each column, and of the objective."""
        loss_weight = self.problem.loss_weight
        squared_sizes = self.problem.data.column_rms**2
        if "columns" in form:
            return 1 / np.sqrt(squared_sizes + 1 / loss_weight), loss_weight if "objective" in form else 1.0
        return np.ones(len(squared_sizes)), loss_weight * float(
            squared_sizes.sum()
        ) + 1 if "objective" in form else 1.0


def check_weight_model_memory(problem: Problem) -> None:
    """Raise `TooLargeError` if the model, or a solver's factorisation of it, would not fit."""
    n = problem.n_tasks
    d = problem.n_features
    entries = problem.X.nnz if is_sparse(problem.X) else problem.X.size
    factor_entries = min(n * d, problem.n_rows + n * np.sqrt(d)) ** 2 / 2
    work = f"the CVXPY W-step for {n:,} tasks, {d:,} features and {problem.n_rows:,} rows"
    check_memory(450.0 * entries + 200.0 * n * n * d + 16.0 * factor_entries, work, 'use backend="fast"')
