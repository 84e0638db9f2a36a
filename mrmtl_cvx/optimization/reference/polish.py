"""Solution polishing (Stellato et al. 2020): from CVXPY's primal and dual point to ones exact to rounding.

With D the loss's curvature, or a very large number for a row on a kink at distance r, a Newton step solves

    2(I + γL) ΔW + Xᵀ√D q = −2(I + γL) W − Xᵀα,    √D X ΔW − q = −√D r,    Δα = √D q

by sparse LU. A loss that is not elementwise adds its factor's rows to √D, with +q in place of −q.
A term on W adds the Hessian of its Moreau envelope to the first block. Unlike the refinement of
a cone program, this keeps its accuracy on badly scaled data.
"""

import numpy as np
import scipy.sparse as sp

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.graphs.graph import Graph, MatrixGraph
from ...modeling.rounding import round_weights
from ...modeling.terms.affine import Curvature
from ...modeling.terms.loss_types import Coupling
from ...modeling.terms.losses import KinkedLoss, SmoothLoss
from ..definitions.graph_terms import solve_degrees
from ..interface import PrimalDualPoint

MAX_NEWTON_STEPS = 6  # The start is near the optimum, and its active set is almost right.
SOLVES_PER_FACTOR = 4  # Iterative refinement removes the error that the finite D leaves.
ACTIVE_CURVATURE = 1e8  # Over all other curvature. It fixes a row or a weight, but allows duplicates.
DAMPING = 1e-12  # Keeps a free direction, such as an intercept, from being singular.


def polish_weights(problem: Problem, graph: Graph, point: PrimalDualPoint[Array]) -> PrimalDualPoint[Array]:
    """Return a more accurate point than `point`, which must be near the W-step's optimum."""
    polisher = _WeightPolisher(problem, graph, point)
    active_set = None
    for step in range(MAX_NEWTON_STEPS):
        previous_active_set = active_set
        active_set = polisher.linearise_loss()
        is_repeated = active_set is not None and np.array_equal(active_set, previous_active_set)
        if is_repeated and not problem.composed_terms:
            break
        polisher.take_newton_step(is_first=step == 0)
    W = round_weights(problem, polisher.W, DAMPING)
    return PrimalDualPoint(
        W, polisher.slopes, tuple(polisher.subgradients), polisher.intercepts if problem.intercept else None
    )


class _WeightPolisher:
    """The primal and dual variables, and the loss's linearisation at them."""

    slopes: Array
    curvature: Array  # D
    typical_curvature: Array  # D without the factor for rows on a kink.
    distances: Array  # r
    coupling: Coupling | None = None

    def __init__(self, problem: Problem, graph: Graph, point: PrimalDualPoint[Array]) -> None:
        self.problem = problem
        self.graph = graph
        self.W = point.primal
        self.intercepts = problem.best_intercepts(self.W)
        self.slopes = np.zeros(problem.n_rows) if point.dual is None else point.dual
        self.subgradients = [np.zeros_like(image(self.W)) for _, image in problem.composed_terms]
        coupling = 2 * (np.eye(graph.n) + problem.gamma * graph.laplacian())
        self.regulariser = sp.kron(coupling, sp.eye_array(problem.n_features), "csr")
        self.X = problem.data.build_design_matrix()
        membership = sp.eye_array(graph.n, format="csr")[problem.data.index]
        self.design = sp.hstack([self.X, membership * problem.intercept], format="csr")

    def linearise_loss(self) -> Array | None:
        """Update the linearisation. For a kinked loss, return the slopes with infinity for rows on a kink."""
        problem = self.problem
        loss = problem.loss
        row_weights = problem.C * problem.sample_weight
        z = problem.scores(self.W, self.intercepts)
        if isinstance(loss, SmoothLoss):
            self.slopes = row_weights * loss.slope(problem.y, z)
            self.curvature = self.typical_curvature = row_weights * loss.curvature(problem.y, z)
            self.coupling = loss.build_coupling(problem.y, z, row_weights)
            if self.coupling:
                self.curvature = self.curvature + self.coupling.diagonal
            self.distances = np.zeros_like(z)
            return None
        assert isinstance(loss, KinkedLoss)
        slope_per_distance = np.abs(self.slopes).max() / (np.median(np.abs(z) + np.abs(problem.y)) or 1)
        at, left, right = loss.stack_kinks(problem.y)
        nearest = np.take_along_axis(at, np.abs(z - at).argmin(axis=0, keepdims=True), 0)[0]
        lower, upper = (
            row_weights * np.where(is_passed, right, left).sum(axis=0)
            for is_passed in (at < nearest, at <= nearest)
        )
        self.distances = z - nearest
        shifted = self.slopes + slope_per_distance * self.distances
        on_kink = (lower < shifted) & (shifted < upper)
        self.slopes = np.where(on_kink, self.slopes, shifted).clip(lower, upper)
        norms = self.design.power(2).sum(axis=1)
        self.typical_curvature = (norms > 0) * (
            self.regulariser.diagonal().max() / (norms + (norms == 0)) + slope_per_distance
        )
        self.curvature = on_kink * ACTIVE_CURVATURE * self.typical_curvature
        return np.where(on_kink, np.inf, self.slopes)

    def take_newton_step(self, is_first: bool) -> None:
        from scipy.sparse.linalg import splu

        problem = self.problem
        terms = problem.composed_terms
        shape = self.W.shape
        hessians = [self._linearise_term(index, is_first) for index in range(len(terms))]
        weight_block = self.regulariser
        for (_, image), hessian in zip(terms, hessians):
            apply_hessian = image.pull_curvature(hessian).apply
            weight_block += sp.csr_array(
                np.array([apply_hessian(unit.reshape(shape)).ravel() for unit in np.eye(self.W.size)])
            )
        damping = DAMPING * problem.data.sum_by_task(self.typical_curvature) + 1e-300
        intercept_block = sp.diags_array(np.where(problem.data.sum_by_task(self.curvature) > 0, damping, 1))
        roots = sp.diags_array(np.sqrt(self.curvature), format="csr")[np.flatnonzero(self.curvature)]
        signs = np.ones(roots.shape[0])
        if self.coupling:
            roots = sp.vstack([roots, sp.csr_array(self.coupling.factor.T)], format="csr")
            signs = np.pad(signs, (0, self.coupling.factor.shape[1]), constant_values=-1)
        A = roots @ self.design
        system = [[sp.block_diag([weight_block, intercept_block]), A.T], [A, sp.diags_array(-signs)]]
        factors = splu(sp.block_array(system, format="csc"))
        distances = roots @ self.distances
        for index in range(SOLVES_PER_FACTOR):
            gradient = 2 * (self.W + problem.gamma * self.graph.apply(self.W))
            gradient += sum(image.apply_adjoint(s) for (_, image), s in zip(terms, self.subgradients))
            residual = np.pad(gradient.ravel(), (0, shape[0])) + self.design.T @ self.slopes
            solution = factors.solve(-np.r_[residual, distances])
            step, intercept_step, q = np.split(solution, [self.W.size, self.W.size + shape[0]])
            self.W = self.W + step.reshape(shape)
            self.intercepts = self.intercepts + intercept_step
            self.slopes += q @ roots
            for s, hessian, (_, image) in zip(self.subgradients, hessians, terms):
                s += hessian.apply(image.apply_linear(step.reshape(shape)))
            # The later solves only balance the slopes, which rounding errors in r would unbalance again.
            distances = q if index == 0 and isinstance(problem.loss, KinkedLoss) else 0 * q

    def _linearise_term(self, index: int, is_first: bool) -> Curvature:
        """Update a term's subgradient, and return the Hessian of its envelope."""
        term, image = self.problem.composed_terms[index]
        diagonal = (self.regulariser.diagonal() + self.X.power(2).T @ self.typical_curvature).reshape(
            self.W.shape
        )
        sigma = term.choose_sigma(
            image.push_curvature(diagonal), image.compute_magnitude(self.W), self.subgradients[index]
        )
        # At first there are no multipliers, so W's exact zeros and bounds must determine the active set.
        envelope = term.envelope(
            image(self.W), self.subgradients[index], ACTIVE_CURVATURE * sigma if is_first else sigma
        )
        hessian = envelope.curvature(ACTIVE_CURVATURE * sigma)
        self.subgradients[index] = envelope.subgradient + hessian.apply(image(self.W) - envelope.point)
        return hessian


def polish_graph(problem: Problem, W: Array, point: PrimalDualPoint[Graph]) -> PrimalDualPoint[Graph]:
    """Return the L-step's graph and multipliers u after Newton steps on S(u) 1 = the feasible degrees."""
    assert point.dual is not None
    u = point.dual
    bounds = problem.graph_bounds
    prior = problem.prior_graph.laplacian()
    tasks = np.arange(len(W))
    base = -prior - np.array([((W - w) ** 2).sum(axis=1) for w in W]) / (2 * problem.gamma0)
    is_edge = tasks[:, None] != tasks
    min_error = np.inf
    for _ in range(MAX_NEWTON_STEPS):
        unclipped = base + (u[:, None] + u) / 2
        S = unclipped.clip(*bounds.get_block(tasks, tasks)) * is_edge
        degrees, derivatives = solve_degrees(bounds, prior.diagonal() - u, problem.barrier)
        residual = S.sum(axis=1) - degrees
        if np.linalg.norm(residual) < min_error:
            point = PrimalDualPoint(MatrixGraph(S), u)
            min_error = float(np.linalg.norm(residual))
        free = (unclipped == S) * is_edge / 2
        jacobian = free + np.diag(free.sum(axis=1) + derivatives)
        if bounds.total and derivatives.any():
            jacobian -= np.outer(derivatives, derivatives) / derivatives.sum()
        u = u - np.linalg.lstsq(jacobian, residual)[0]
    return point
