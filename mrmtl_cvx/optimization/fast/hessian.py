"""Linear systems in the W-step's Hessian, XᵀDX + 2(I + γL), by preconditioned conjugate gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np

from ..._utils.norms import compute_norm
from ..._utils.validation import Array
from ...modeling.graphs.graph import Graph
from ...modeling.terms.affine import Curvature
from ...modeling.terms.loss_types import Coupling
from .linalg.blocks import Blocks, build_hessian_blocks
from .linalg.iterations import Operator, run_conjugate_gradient
from .linalg.rows import Rows

MAX_STORED_ENTRIES = 2_000_000  # Of the CG directions kept for reorthogonalisation: 32 MB with their images.
MAX_POOLED_COMPONENTS = 100  # Each costs a factorisation.
MAX_MEAN_DRIFT = 0.15  # Mean log ratio of the diagonal, above which a new preconditioner saves time.
MAX_DRIFT = 1.5  # The same limit for any single task.
APPROXIMATION_THRESHOLD = 1e-3  # For a residual reduction of at least this, approximate products suffice.
MODEL_REDUCTION = 0.25  # The initial model of L-BFGS is approximate, so its solves may be too.
MAX_PRECONDITIONER_ERROR = 0.3  # Up to this relative error, the preconditioner itself is such a solve.
COUPLING_THRESHOLD = 3  # If every 2 + 2γ · degree is smaller, the pooled correction is unnecessary.
INTERCEPT_DAMPING_RATIO = 1e-7  # Relative to an intercept's curvature. It keeps the block nonsingular.
MAX_INTERCEPT_DAMPING = 1e-3  # Far below the curvature of the ridge term.

_products_left = ContextVar("products_left", default=np.inf)


class ProductLimitError(Exception):
    """A solver exceeded the number of Hessian products that `limit_hessian_products` allows."""


@contextmanager
def limit_hessian_products(products: float) -> Iterator[None]:
    with _products_left.set(products):
        yield


class Hessian:
    """The Hessian for the current graph and curvature D, with a preconditioner that may lag behind.

    The preconditioner inverts each task's diagonal block. That misses the common mode of strongly coupled
    tasks, so it adds a pooled correction: over all tasks at first, and per component after a slow solve.
    """

    graph: Graph
    blocks: Blocks
    curvature: Array | None = None
    coupling: Coupling | None = None  # What a loss that is not elementwise adds to D.

    def __init__(self, rows: Rows, gamma: float, duplicate_projection: Operator | None) -> None:
        self.rows = rows
        self.gamma = gamma
        self.duplicate_projection = duplicate_projection
        self.strong_preconditioner = False  # whether to build the slower, more accurate preconditioner
        self._is_preconditioner_accurate = False
        self.terms: list[Curvature] = []  # of the terms on W, which are added to the Hessian
        self.has_intercept_column = False  # whether the last column holds intercepts, outside the regulariser
        self._built_for: Array | None = None  # the shifts and traces at the last preconditioner build

    def average_duplicates(self, W: Array) -> Array:
        """Return W with equal weights for duplicate features, where rounding would not keep them equal."""
        return self.duplicate_projection(W) if self.duplicate_projection else W

    def set_curvature(self, curvature: Array, few_changes: bool = False) -> None:
        """Set D, of shape (rows,). With `few_changes`, recompute only the blocks that it changes."""
        if few_changes and self.curvature is not None:
            self.blocks = self.blocks.update_curvature(curvature)
        else:
            self.blocks = build_hessian_blocks(self.rows, curvature)
        self.curvature = curvature
        self._traces = self.blocks.diagonal.sum(axis=1)
        if self.has_intercept_column:
            diagonal = self.blocks.diagonal[:, -1]
            damping = np.minimum(INTERCEPT_DAMPING_RATIO * diagonal, MAX_INTERCEPT_DAMPING)
            self._damping = np.where(diagonal > 0, damping, 2)

    def update_curvature(self, curvature: Array, lag: float) -> Array:
        """Call `set_curvature` if the relative drift exceeds `lag`. Return the curvature in use."""
        if self.curvature is not None:
            drift = np.abs(curvature - self.curvature) / (curvature + self.curvature + 1e-300)
            if drift @ self.rows.weight <= lag * self.rows.weight.sum() and drift.max() <= 8 * lag:
                return self.curvature
        self.set_curvature(curvature)
        return curvature

    def apply_regulariser(self, V: Array) -> Array:
        """Return 2(I + γL) V, the gradient of ‖V‖² + γ tr(Vᵀ L V)."""
        gradient = V + self.gamma * self.graph.apply(V) if self.gamma else V
        gradient = gradient + gradient
        if self.has_intercept_column:
            gradient[:, -1] = 0
        return gradient

    def apply_loss(self, V: Array, approximate: bool = False) -> Array:
        """Return the product of V with the Hessian of the loss alone."""
        if self.coupling:
            scores = self.rows.matvec(V)
            return self.rows.rmatvec(self.curvature * scores + self.coupling.apply(scores))
        return self.blocks.apply_approximately(V) if approximate else self.blocks.apply(V)

    def apply(self, V: Array, approximate: bool = False) -> Array:
        """Return the Hessian's product with V, or raise `ProductLimitError`."""
        remaining = _products_left.get()
        if remaining <= 0:
            raise ProductLimitError
        _products_left.set(remaining - 1)
        product = self.apply_loss(V, approximate) + self.apply_regulariser(V)
        for term in self.terms:
            product += term.apply(V)
        if self.has_intercept_column:
            product[:, -1] += self._damping * V[:, -1]
        return product

    def solve(self, rhs: Array, reduction: float, floor: float = 0.0, fresh: bool = False) -> Array:
        """Solve to the tolerances of `run_conjugate_gradient`. `fresh` forces a new preconditioner."""
        return self._solve_preconditioned(rhs, reduction, floor, self.refresh_preconditioner(force=fresh))

    def _solve_preconditioned(self, rhs: Array, reduction: float, floor: float, rebuilt: bool) -> Array:
        apply = partial(self.apply, approximate=reduction >= APPROXIMATION_THRESHOLD)
        limit = self.blocks.max_cg_iterations
        x, converged = run_conjugate_gradient(apply, self.precondition, rhs, reduction, limit, floor)
        if converged:
            return x
        was_current = rebuilt and self.strong_preconditioner
        self.strong_preconditioner = True
        self.refresh_preconditioner(force=not was_current)
        floor = max(floor, reduction**2 * float(np.vdot(rhs, self.precondition(rhs))))
        residual = rhs - self.apply(x)
        limit = min(1000, 3 * x.size + 20)
        memory = MAX_STORED_ENTRIES // x.size
        return x + run_conjugate_gradient(self.apply, self.precondition, residual, 0, limit, floor, memory)[0]

    def apply_inverse_model(self, rhs: Array) -> Array:
        """Solve loosely. Once a solve shows the preconditioner to be accurate, it alone is applied."""
        if self._is_preconditioner_accurate:
            return self.precondition(rhs)
        x = self._solve_preconditioned(rhs, MODEL_REDUCTION, 0.0, False)
        error = compute_norm(x - self.precondition(rhs))
        self._is_preconditioner_accurate = error <= MAX_PRECONDITIONER_ERROR * compute_norm(x)
        return x

    def solve_approximately(self, rhs: Array, error: float, fresh: bool) -> Array:
        """Solve to about `error` in norm, and far more accurately where a task's block is ill-conditioned.

        The first and last steps apply only the preconditioner, which is exact in those directions.
        """
        self.refresh_preconditioner(force=fresh)
        x = self.precondition(rhs)
        if compute_norm(x) <= error:
            return x
        residual = rhs - self.apply(x)
        step, converged = run_conjugate_gradient(
            self.apply, self.precondition, residual, 0, self.blocks.max_cg_iterations, error**2, smooth=True
        )
        return x + (step if converged else self.solve(residual, 1e-7))

    def refresh_preconditioner(self, force: bool = False) -> bool:
        """Rebuild the preconditioner if `force` or if the Hessian has drifted. Return whether it did."""
        shift = 2.0 + 2 * self.gamma * self.graph.degrees
        state = np.concatenate([shift, self._traces + shift])
        if self._built_for is not None and not force:
            drift = np.abs(np.log(state / self._built_for))
            if drift.sum() < MAX_MEAN_DRIFT * len(drift) and drift.max() < MAX_DRIFT:
                return False
        self._built_for = state
        inverse = self._build_preconditioner(shift[:, None])
        project = self.duplicate_projection
        self.precondition: Operator = (lambda R: project(inverse(project(R)))) if project else inverse
        self._is_preconditioner_accurate = False
        return True

    def _build_preconditioner(self, shift: Array) -> Operator:
        blocks = self.blocks
        ridge = np.full(shift.shape, 2.0)
        is_coupled = shift.max() >= COUPLING_THRESHOLD
        if self.terms or self.has_intercept_column:
            term_diagonal = np.zeros(self.rows.shape)
            for _, weights, directions in self.terms:
                if directions is None:
                    term_diagonal += weights
                else:
                    blocks = blocks.with_rows(np.sqrt(weights)[:, :, None] * directions.T)
            ridge = ridge + term_diagonal
            shift = shift + term_diagonal
            if self.has_intercept_column:
                ridge[:, -1] = shift[:, -1] = self._damping
        per_task = blocks.build_inverse(shift, self.strong_preconditioner)
        if not is_coupled:
            return per_task
        members = np.ones((1, len(shift)))
        if self.strong_preconditioner:
            component = self.graph.label_components()
            sizes = np.bincount(component)
            largest = np.argsort(-sizes)[: min(MAX_POOLED_COMPONENTS, np.count_nonzero(sizes > 1))]
            members = (component == largest[:, None]).astype(float)
        pooled = blocks.build_pooled_inverse(members, ridge, shift)
        if members.all():
            return lambda R: per_task(R) + pooled(members.dot(R))
        return lambda R: per_task(R) + members.T.dot(pooled(members.dot(R)))
