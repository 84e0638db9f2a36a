"""A step as a cone program plus its smooth function f, for one value of the fixed block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array, is_sparse
from ...modeling import Problem
from ...modeling.cones.program import ConeProgram, compile_graph_program, compile_weight_program
from ...modeling.diagnostics import check_barriers
from ...modeling.graphs.graph import Graph, MatrixGraph
from ...modeling.rounding import round_weights
from ...modeling.step_models import compute_edge_costs
from ...modeling.terms.losses import SmoothLoss

type Operator = Callable[[Array], Array]

ZERO_THRESHOLD = 1e-9  # A weight below this fraction of the largest is a solver's rounding error.
MIN_MAGNITUDE_FRACTION = 1e-3  # Of the size that the data or the prior suggest.
METRIC_FACTOR = 1.1  # L ⪯ 2(D − ddᵀ/Σd), so steps in a metric of over half that bound converge.
MAX_EXACT_EDGES_PER_TASK = 6  # With more, the exact graph fills in the factorisation.
INTERCEPT_DAMPING = 1e-8  # Keeps an intercept without curvature from making the metric singular.

# The key is a term's adapter, which exists for one call. So each call compiles once, and anew.
_PROGRAMS: WeakKeyDictionary[object, ConeProgram] = WeakKeyDictionary()


def get_cone_program(problem: Problem, block: str) -> ConeProgram:
    """Return the program for "W" or "L", which all rounds, starts and certificates of a call share."""
    compile_program = compile_weight_program if block == "W" else compile_graph_program
    terms = problem.get_conic_terms(block)
    if not terms:
        return compile_program(problem)
    if terms[0] not in _PROGRAMS:
        check_barriers(problem, block)
        _PROGRAMS[terms[0]] = compile_program(problem)
    return _PROGRAMS[terms[0]]


class ConicStep[Value](ABC):
    """Here u stands for the first `program.size` entries of x."""

    problem: Problem
    program: ConeProgram
    block_size: int  # The entries of u that are not intercepts.
    min_magnitude: float

    def estimate_magnitude(self, u: Array) -> float:
        """Return the size of the block, with a floor for one that the terms hold at zero."""
        return max(float(np.abs(u[: self.block_size]).max()), self.min_magnitude)

    @abstractmethod
    def compute_value(self, u: Array) -> float:
        """Return f(u), with the objective's own constant."""

    @abstractmethod
    def compute_gradient(self, u: Array) -> Array:
        """Return ∇f(u)."""

    @abstractmethod
    def build_hessian(self, u: Array) -> Operator:
        """Return the product with ∇²f(u)."""

    @abstractmethod
    def build_metric(self, u: Array, exact: bool = False) -> sp.csc_array:
        """Return a sparse matrix whose Schur complement onto u approximates the Hessian, or is it if `exact`.

        Any rows beyond those of u form a diagonal block.
        """

    @abstractmethod
    def compute_metric_diagonal(self, u: Array) -> Array:
        """Return the approximate diagonal of the Hessian."""

    @abstractmethod
    def encode_value(self, value: Value | None) -> Array:
        """Return the u of a block, or a default start for None."""

    @abstractmethod
    def decode_value(self, u: Array) -> Value:
        """Return the block that u represents."""

    @abstractmethod
    def compute_coupling(self, value: Value) -> float:
        """Return γ tr(Wᵀ L W)."""


class ConicWeightStep(ConicStep[Array]):
    """f is ‖W‖² + γ tr(Wᵀ L W), and the loss unless the program includes it."""

    def __init__(self, problem: Problem, program: ConeProgram, graph: Graph) -> None:
        self.problem = problem
        self.program = program
        self.graph = graph
        self.loss = (
            None if program.includes_loss or not isinstance(problem.loss, SmoothLoss) else problem.loss
        )
        self.row_weights = problem.C * problem.sample_weight
        self.block_size = problem.n_tasks * problem.n_features
        x = float(np.linalg.norm(problem.data.column_rms)) or 1.0
        y = float(problem.data.mean_absolute_targets.mean()) or 1.0
        self.min_magnitude = MIN_MAGNITUDE_FRACTION * y * x / (x**2 + 1 / problem.loss_weight)

    @cached_property
    def design(self) -> sp.csr_array:
        return _get_design(self.problem)

    def compute_value(self, u: Array) -> float:
        W = self._get_weights(u)
        value = float(np.vdot(W, W)) + self.compute_coupling(W)
        if self.loss:
            value += float(self.row_weights @ self.loss.value(self.problem.y, self._compute_scores(u)))
        return value

    def compute_gradient(self, u: Array) -> Array:
        gradient = self._apply_regulariser(u)
        if self.loss:
            gradient += (
                self.row_weights * self.loss.slope(self.problem.y, self._compute_scores(u)) @ self.design
            )
        return gradient

    def build_hessian(self, u: Array) -> Operator:
        if not self.loss:
            return self._apply_regulariser
        curvature = self._compute_curvature(u)
        coupling = self.loss.build_coupling(self.problem.y, self._compute_scores(u), self.row_weights)

        def apply_hessian(direction: Array) -> Array:
            scores = self.design @ direction
            slopes = curvature * scores + (coupling.apply(scores) if coupling else 0)
            return self._apply_regulariser(direction) + slopes @ self.design

        return apply_hessian

    def build_metric(self, u: Array, exact: bool = False) -> sp.csc_array:
        """Unless the graph is sparse, each task is linked only to an auxiliary mean task, by its degree."""
        n, d = self.problem.n_tasks, self.problem.n_features
        graph = self.graph
        degrees = graph.degrees
        if exact or not self.problem.gamma or graph.n_edges <= MAX_EXACT_EDGES_PER_TASK * n:
            first, second, weights = map(np.concatenate, zip(*graph.iterate_edge_batches()))
            upper = sp.coo_array((weights, (first, second)), shape=(n, n))
            laplacian = sp.diags_array(degrees) - upper - upper.T
        else:
            star = [
                [sp.diags_array(degrees), -degrees[:, None]],
                [-degrees[None], np.array([[degrees.sum()]])],
            ]
            laplacian = METRIC_FACTOR * sp.block_array(star)
        coupling = sp.kron(2 * self.problem.gamma * laplacian, sp.eye_array(d), format="coo")
        coupling.eliminate_zeros()
        size = len(u) + (laplacian.shape[0] - n) * d * bool(coupling.nnz)
        indices = np.r_[: self.block_size, len(u) : size]  # The intercepts lie between W and the mean.
        metric = sp.csc_array(
            (coupling.data, (indices[coupling.row], indices[coupling.col])), shape=(size, size)
        )
        blocks = sp.diags_array(self._get_ridge(), format="csc")
        if self.loss:
            blocks = blocks + self.design.T @ sp.diags_array(self._compute_curvature(u)) @ self.design
            rest = self.loss.build_coupling(self.problem.y, self._compute_scores(u), self.row_weights)
            if rest and (exact or is_sparse(rest.factor)):  # A dense factor would fill in the matrix.
                factor = sp.csr_array(rest.factor.T @ self.design)
                blocks += self.design.T @ sp.diags_array(rest.diagonal) @ self.design - factor.T @ factor
        blocks.resize((size, size))
        return sp.csc_array(metric + blocks)

    def compute_metric_diagonal(self, u: Array) -> Array:
        diagonal = self._get_ridge()
        diagonal[: self.block_size] += (
            2 * self.problem.gamma * self.graph.degrees.repeat(self.problem.n_features)
        )
        if self.loss:
            diagonal += self._compute_curvature(u) @ self.design.power(2)
        return diagonal

    def encode_value(self, value: Array | None) -> Array:
        u = np.zeros(self.program.size)
        if value is not None:
            u[: self.block_size] = value.ravel()
        if self.problem.intercept and self.loss and not self.problem.get_terms("scores"):
            u[self.block_size :] = self.problem.best_intercepts(self._get_weights(u))
        return u

    def decode_value(self, u: Array) -> Array:
        return round_weights(self.problem, self._get_weights(self.program.round_to_bounds(u)), ZERO_THRESHOLD)

    def compute_coupling(self, value: Array) -> float:
        return self.problem.gamma * float(np.vdot(value - value[0], self.graph.apply(value)))

    def _get_weights(self, u: Array) -> Array:
        return u[: self.block_size].reshape(self.problem.n_tasks, -1)

    def _get_ridge(self) -> Array:
        return np.where(np.arange(self.program.size) < self.block_size, 2.0, INTERCEPT_DAMPING)

    def _compute_scores(self, u: Array) -> Array:
        return self.design @ u + self.problem.offset

    def _compute_curvature(self, u: Array) -> Array:
        assert self.loss
        return self.row_weights * self.loss.curvature(self.problem.y, self._compute_scores(u))

    def _apply_regulariser(self, u: Array) -> Array:
        W = self._get_weights(u)
        result = np.zeros(len(u))
        result[: self.block_size] = 2 * (W + self.problem.gamma * self.graph.apply(W)).ravel()
        return result


class ConicGraphStep(ConicStep[Graph]):
    """f is γ tr(Wᵀ L W) + γγ0/2 ‖L − L0‖². If γγ0 is zero or infinite, it is that divided by γγ0."""

    def __init__(self, problem: Problem, program: ConeProgram, W: Array) -> None:
        self.problem = problem
        self.program = program
        self.W = W
        self.pairs = np.triu_indices(problem.n_tasks, 1)
        weight = problem.gamma * problem.gamma0 if problem.is_coupled else 1.0
        self.hessian = weight * np.repeat([2.0, 1.0], [len(self.pairs[0]), problem.n_tasks])
        self.min_magnitude = MIN_MAGNITUDE_FRACTION * (float(problem.prior_graph.degrees.max()) or 1.0)
        self.block_size = program.size
        self.prior = self.encode_value(problem.prior_graph)
        self.target = np.r_[-compute_edge_costs(problem, W) / 2, problem.prior_graph.degrees]

    def compute_value(self, u: Array) -> float:
        return float(self.hessian @ ((u - self.prior) ** 2 / 2 + (self.prior - self.target) * u))

    def compute_gradient(self, u: Array) -> Array:
        return self.hessian * (u - self.target)

    def build_hessian(self, u: Array) -> Operator:
        return lambda direction: self.hessian * direction

    def build_metric(self, u: Array, exact: bool = False) -> sp.csc_array:
        return sp.diags_array(self.hessian, format="csc")

    def compute_metric_diagonal(self, u: Array) -> Array:
        return self.hessian

    def encode_value(self, value: Graph | None) -> Array:
        L = (value or self.problem.prior_graph).laplacian()
        return np.r_[-L[self.pairs], L.diagonal()]

    def decode_value(self, u: Array) -> Graph:
        i, j = self.pairs
        edges = self.program.round_to_bounds(u)[: len(i)]
        is_present = edges > ZERO_THRESHOLD**1.5 * np.abs(u).max()
        return MatrixGraph.from_edges(self.problem.n_tasks, i[is_present], j[is_present], edges[is_present])

    def compute_coupling(self, value: Graph) -> float:
        return self.problem.gamma * float(np.vdot(self.W - self.W[0], value.apply(self.W)))


_DESIGNS: WeakKeyDictionary[Problem, sp.csr_array] = WeakKeyDictionary()


def _get_design(problem: Problem) -> sp.csr_array:
    """Return the matrix that maps u to the scores, without the offset."""
    if problem not in _DESIGNS:
        blocks = [problem.data.build_design_matrix()]
        if problem.intercept:
            blocks.append(sp.eye_array(problem.n_tasks, format="csr")[problem.data.index])
        _DESIGNS[problem] = sp.hstack(blocks, format="csr")
    return _DESIGNS[problem]


def create_conic_step(problem: Problem, program: ConeProgram, fixed_block: Graph | Array) -> ConicStep:
    """Return the step for the other block than `fixed_block`."""
    if isinstance(fixed_block, Graph):
        return ConicWeightStep(problem, program, fixed_block)
    return ConicGraphStep(problem, program, fixed_block)
