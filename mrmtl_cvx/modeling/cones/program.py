"""The terms of a step, compiled by CVXPY to the data of a cone program."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..._utils.memory import check_memory
from ..._utils.validation import Array
from ..problem import Problem
from ..step_models import StepModel, build_graph_model, build_weight_model
from ..terms.losses import SmoothLoss
from .projection import Cones

MAX_HESSIAN_FEATURES = 150  # With more, the loss's Hessian blocks are larger than its cone data.
BYTES_PER_VARIABLE = 3000  # Measured peak of CVXPY's compilation and a sparse factorisation.


@dataclass(frozen=True, eq=False)
class ConeProgram:
    """minimise f(x) + xᵀPx/2 + cᵀx + offset subject to Ax + s = b, with s in `cones`.

    The smooth function f is not part of the data, so that one program serves every round of a fit. It depends
    only on the first `size` entries of x, and is:

    - for the W-step, the ridge and the graph term, and the loss unless `includes_loss`. The entries are W by
      rows, then any intercepts.
    - for the L-step, γγ0/2 ‖L − L*‖². The entries are the edge weights, then the degrees.
    """

    P: sp.csc_array
    c: Array
    offset: float
    A: sp.csc_array
    b: Array
    cones: Cones
    size: int
    includes_loss: bool = False

    def round_to_bounds(self, u: Array) -> Array:
        """Return the first `size` variables within their simple bounds, and on those that they almost meet.

        The largest violation of a bound serves as the estimate of a solver's error.
        """
        lower, upper = self._bounds
        error = 2 * np.abs(u - u.clip(lower, upper)).max()
        return np.where(u <= lower + error, lower, np.where(u >= upper - error, upper, u))

    def round_to_active_bounds(self, x: Array, s: Array) -> Array:
        """Return x with each variable exactly on a simple bound whose slack in s is zero."""
        rows, columns, _, limits = self._simple_bounds
        is_active = s[rows] == 0
        rounded = x.copy()
        rounded[columns[is_active]] = limits[is_active]
        return rounded

    @cached_property
    def _simple_bounds(self) -> tuple[Array, Array, Array, Array]:
        """The row, column, coefficient and limit of each linear inequality in one variable."""
        linear = slice(self.cones.zero, self.cones.zero + self.cones.nonnegative)
        A = sp.csr_array(self.A[linear])
        A.eliminate_zeros()
        rows = np.flatnonzero(np.diff(A.indptr) == 1)
        columns = A.indices[A.indptr[rows]]
        coefficients = A.data[A.indptr[rows]]
        limits = self.b[linear][rows] / coefficients + 0.0  # Adding zero turns −0.0 into 0.0.
        return self.cones.zero + rows, columns, coefficients, limits

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The bounds that linear inequalities in one variable put on the first `size` variables."""
        _, columns, coefficients, limits = self._simple_bounds
        lower = np.full(len(self.c), -np.inf)
        upper = np.full(len(self.c), np.inf)
        np.maximum.at(lower, columns[coefficients < 0], limits[coefficients < 0])
        np.minimum.at(upper, columns[coefficients > 0], limits[coefficients > 0])
        return lower[: self.size], upper[: self.size]


def compile_weight_program(problem: Problem) -> ConeProgram:
    """Compile the terms on W and on the scores, and the loss unless it has derivatives."""
    n, d = problem.n_tasks, problem.n_features
    is_smooth = isinstance(problem.loss, SmoothLoss) and problem.loss.score_bounds is None
    includes_loss = not is_smooth or d > MAX_HESSIAN_FEATURES
    uses_scores = includes_loss or bool(problem.get_terms("scores"))
    work = f"the cone program for {n:,} tasks and {d:,} features"
    check_memory(BYTES_PER_VARIABLE * (n * d + uses_scores * problem.n_rows), work, "use built-in terms")
    model = build_weight_model(problem, None, link_scores=uses_scores, include_loss=includes_loss)
    return _compile_model(model, np.arange(n * d).reshape(d, n).T.ravel(), includes_loss)


def compile_graph_program(problem: Problem) -> ConeProgram:
    """Compile the constraints of a Laplacian and the terms on L. Penalties do not move a fixed graph."""
    n = problem.n_tasks
    check_memory(
        BYTES_PER_VARIABLE * n * n / 2, f"the cone program for a graph of {n:,} tasks", "use built-in terms"
    )
    penalty_weight = 1.0 if problem.get_penalties("L") and problem.gamma0 < np.inf else 0.0
    model = build_graph_model(problem.prior_graph.degrees, None, problem, penalty_weight=penalty_weight)
    return _compile_model(model, np.arange(0))


def _compile_model(model: StepModel, leading_columns: Array, includes_loss: bool = False) -> ConeProgram:
    """Compile `model`, and permute its first columns to the order `leading_columns`."""
    data, _, inverse_data = model.build_ordered_problem().get_problem_data("SCS", ignore_dpp=True)
    dims = data["dims"]
    columns = np.r_[leading_columns, len(leading_columns) : len(data["c"])]
    A = sp.csr_array(sp.csc_array(data["A"])[:, columns])
    cones = Cones(dims.zero, dims.nonneg, tuple(dims.soc), tuple(dims.psd), dims.exp, tuple(dims.p3d))
    # A solver would treat a constraint such as 1e-12 · W ≥ 0 as satisfied to rounding.
    row_norms = cones.compute_cone_maxima(abs(A).max(axis=1).toarray())
    row_scales = 1 / np.where(row_norms > 0, row_norms, 1)
    is_unbounded = data["b"] == np.inf  # An infinite bound becomes 0 ≤ 1.
    P = (
        sp.csc_array(data["P"])[columns][:, columns]
        if "P" in data
        else sp.csc_array((len(columns), len(columns)))
    )
    return ConeProgram(
        P=P,
        c=data["c"][columns],
        offset=float(inverse_data[-1]["offset"]),
        A=sp.csc_array(sp.diags_array(row_scales * ~is_unbounded) @ A),
        b=np.where(is_unbounded, 1, row_scales * data["b"]),
        cones=cones,
        size=sum(variable.size for variable in model.variables),
        includes_loss=includes_loss,
    )
