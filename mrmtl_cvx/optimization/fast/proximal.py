"""The W-step with penalties and constraints, by the semismooth Newton steps of `lagrangian`.

With a very large H and s ← s′ + H(A(W + ΔW) − Z), they are the primal-dual active-set method (Hintermüller,
Ito and Kunisch 2002), which is fast but may cycle. The fallback uses them to minimize the augmented
Lagrangian with a line search (Li, Sun and Toh 2018), which always converges.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter

import numpy as np
from numpy.linalg import norm

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.data import Data
from ...modeling.diagnostics import check_bounds_intersect
from ...modeling.graphs.graph import Graph
from ...modeling.terms.affine import Curvature
from ...modeling.terms.losses import split_slopes
from ...modeling.terms.term import Envelope
from ..interface import MIN_TOLERANCE, Options, PrimalDualPoint
from .domain import check_domain_feasibility
from .kink_term import estimate_kink_slopes
from .lagrangian import Iterate, Lagrangian
from .linalg.iterations import search_line
from .subgradients import balance_subgradients
from .w_step import MAX_STEP_SIZE, has_diverged

PENALTY_FACTOR = 1e4  # The active-set method's H over σ: the error reduction of one step on an active entry.
FORCING_TERM = 1e-3  # The residual reduction of a linear solve; the multipliers amplify what remains.
MAX_ACTIVE_SET_STEPS = 30  # Before the fallback.
MAX_STALLED_STEPS = 3  # Likewise, of steps that do not reduce the error by `STALL_THRESHOLD`.
STALL_THRESHOLD = 0.95  # A larger ratio of successive errors counts as no progress.
MAX_MULTIPLIER_UPDATES = 60  # With σ growing geometrically, more updates would exceed float64.
MAX_NEWTON_STEPS = 100  # Between two multiplier updates.
SIGMA_GROWTH = 10  # Applies wherever an update fails to reduce the violation by this factor.
INNER_TOLERANCE = 1e-2  # The Newton decrement allowed, as a fraction of the next update's dual ascent.
NOISE_THRESHOLD = 1e-11  # A smaller error that has stopped shrinking is rounding error.
STAGNATION_THRESHOLD = 1e-6  # So is a smaller error that has not halved in `STAGNATION_WINDOW` iterations.
STAGNATION_WINDOW = 8


class ProximalSolver(Lagrangian):
    """Semismooth Newton methods, for any loss and terms on W that have NumPy implementations."""

    def __init__(self, problem: Problem, options: Options, compress: bool = True) -> None:
        super().__init__(problem, options, compress)
        check_bounds_intersect(problem)
        self.last_iterate: Iterate | None = None

    @np.errstate(over="ignore", invalid="ignore")  # A step that diverges is discarded.
    def minimize_objective(self, start: Array | None, accuracy: float) -> Array:
        accuracy = max(accuracy, MIN_TOLERANCE)
        initial = self._build_initial_iterate(start)
        sigmas = self.choose_sigmas(initial.W, initial.multipliers)
        result = self._run_active_set(initial, accuracy, sigmas)
        if result.error > max(accuracy, NOISE_THRESHOLD):
            result = self._run_augmented_lagrangian(initial, accuracy)
        if not result.error <= max(accuracy, STAGNATION_THRESHOLD):
            check_domain_feasibility(self.problem)
        self.last_iterate = result
        return self.snap_to_active_set(result.W, result.violations)

    def iterate_points(self, graph: Graph, start: Array) -> Iterator[PrimalDualPoint[Array]]:
        # The gap of a row near a kink is linear in its distance from it, so kinks need full accuracy.
        W = self.solve_subproblem(graph, start, MIN_TOLERANCE if self.kink_term else self.options.tol / 100)
        assert self.last_iterate is not None
        multipliers = self.last_iterate.multipliers
        if self.kink_term:
            slopes = self._add_kink_slopes(self.compute_smooth_slopes(self.compute_scores(W)), multipliers)
            yield PrimalDualPoint(W, self.restore_row_order(slopes), tuple(multipliers[:-1]))
        else:
            yield PrimalDualPoint(W, None, tuple(multipliers))
            W = self.solve_subproblem(graph, W, MIN_TOLERANCE)
            yield PrimalDualPoint(W, None, tuple(self.last_iterate.multipliers))
            if len(multipliers) > 1:
                yield self._balance_multipliers(W)
        point = self.refine_point(graph, PrimalDualPoint(start))
        yield point
        yield self.refine_point(graph, point)

    def _balance_multipliers(self, W: Array) -> PrimalDualPoint[Array]:
        """Return W without its noise around zeros and bounds, with the multipliers that best fit it.

        Where a norm and a bound both hold a feature at zero, its weights shrink to noise while its
        multipliers stall, since the norm's curvature grows without limit.
        """
        terms = self.problem.composed_terms
        noise = [NOISE_THRESHOLD * np.abs(image).max() for image in self.compute_images(W)]
        W = self.snap_to_active_set(W, noise)
        slopes = self.compute_smooth_slopes(self.compute_scores(W))
        gradient = self.rows.rmatvec(slopes) + self.hessian.apply_regulariser(W)
        return PrimalDualPoint(W, None, tuple(balance_subgradients(terms, W, gradient, sweep_count=2)[0]))

    def refine_point(
        self, graph: Graph, point: PrimalDualPoint[Array], accuracy: float = MIN_TOLERANCE
    ) -> PrimalDualPoint[Array]:
        if self.rows.source is None:
            solver = self.build_uncompressed_solver()
            solver.last_iterate = self.last_iterate
            return solver.refine_point(graph, point, accuracy)
        multipliers = list(point.subgradients)
        if self.kink_term and point.dual is not None:
            smooth_slopes = self.compute_smooth_slopes(self.compute_scores(point.primal))
            kink_slopes = point.dual[self.rows.source] - smooth_slopes
            kinks = self.kink_term
            multipliers.append(split_slopes(kinks.at, kinks.left, kinks.right, kink_slopes))
        if len(multipliers) == len(self.terms):
            self.last_iterate = Iterate(point.primal, multipliers)
        W = self.solve_subproblem(graph, point.primal, accuracy)
        assert self.last_iterate is not None
        multipliers = self.last_iterate.multipliers
        absolute_data = self.problem.data.with_absolute_values()
        for _ in range(3):
            W, slopes, multipliers = self._refine_stationarity(W, multipliers, absolute_data)
        subgradients = tuple(multipliers[: len(self.problem.composed_terms)])
        return PrimalDualPoint(W, self.restore_row_order(slopes), subgradients)

    def _build_initial_iterate(self, start: Array | None) -> Iterate:
        """Return `start` with the last multipliers. Whatever is missing is estimated or zero."""
        if start is not None:
            W = self.hessian.average_duplicates(start)
            multipliers = (
                self.last_iterate.multipliers if self.last_iterate else self._estimate_multipliers(W)
            )
            return Iterate(W, multipliers)
        if self.last_iterate:
            return Iterate(self.last_iterate.W, self.last_iterate.multipliers)
        W = np.zeros(self.rows.shape)
        return Iterate(W, list(map(np.zeros_like, self.compute_images(W))))

    def _estimate_multipliers(self, W: Array) -> list[Array]:
        """Return subgradients at W that encode its active set, and cancel as much gradient as possible."""
        images = self.compute_images(W)
        multipliers = list(map(np.zeros_like, images))
        if self.kink_term:
            kinks = self.kink_term
            multipliers[-1] = estimate_kink_slopes(self.rows.matvec(W), kinks.at, kinks.left, kinks.right)
        sigmas = self.choose_sigmas(W, multipliers)
        gradient = self.compute_gradient(W, self.compute_smooth_slopes(self.compute_scores(W)), multipliers)
        for index, (term, affine_map) in enumerate(self.problem.composed_terms):
            sigma = PENALTY_FACTOR * sigmas[index]
            projected = term.envelope(images[index], multipliers[index], sigma).point
            if not self.kink_term:  # The gradient is unknown until the slopes on the kinks are solved for.
                multipliers[index] = affine_map.estimate_multiplier(-gradient)
            multipliers[index] = term.envelope(projected, multipliers[index], sigma).subgradient
            gradient += affine_map.apply_adjoint(multipliers[index])
        return multipliers

    def _run_active_set(self, initial: Iterate, accuracy: float, sigmas: list[Array]) -> Iterate:
        W = initial.W
        multipliers = initial.multipliers
        images = self.compute_images(W)
        best = initial._replace(error=np.inf)
        stall_count = 0
        for iteration in range(MAX_ACTIVE_SET_STEPS):
            scores = self.compute_scores(W)
            envelopes = self.compute_envelopes(images, multipliers, sigmas)
            hessians, multipliers = _linearize_envelopes(envelopes, images, sigmas)
            gradient = self.compute_gradient(W, self.compute_smooth_slopes(scores), multipliers)
            self.update_hessian(scores, hessians)
            current = self.build_iterate(W, self.hessian.precondition(gradient), images, envelopes, sigmas)
            converged = current.error <= (accuracy if iteration else 0)
            is_noise = best.error / 2 < current.error < NOISE_THRESHOLD
            if not current.error < STALL_THRESHOLD * best.error:
                stall_count += 1
            best = min(best, current, key=attrgetter("error"))
            if converged or is_noise or stall_count > MAX_STALLED_STEPS:
                break
            direction = self.hessian.solve(-gradient, FORCING_TERM)
            if has_diverged(direction):
                break
            image_changes = self.compute_image_changes(direction)
            step = self._search_model_step(scores, direction, gradient)
            W = W + step * direction
            # Updating the images, rather than recomputing them, keeps H from amplifying rounding error.
            images = _advance_images(images, image_changes, step)
            multipliers = _advance_multipliers(multipliers, hessians, image_changes)
        return best

    def _search_model_step(self, scores: Array, direction: Array, gradient: Array) -> float:
        """Return the best step length for the Newton model with the exact loss in place of its quadratic."""
        if not self.smooth_loss or self.loss.least_squares:
            return 1.0
        initial_derivative = float(np.vdot(gradient, direction))
        score_change = self.rows.matvec(direction)
        if initial_derivative >= 0 or np.abs(score_change).max() <= NOISE_THRESHOLD * np.abs(scores).max():
            return 1.0
        slopes = self.compute_smooth_slopes(scores)
        loss_curvature = float(np.vdot(direction, self.hessian.apply_loss(direction)))
        other_curvature = max(-initial_derivative - loss_curvature, 0)

        def compute_derivative(step: float) -> float:
            slope_change = self.compute_smooth_slopes(scores + step * score_change) - slopes
            return initial_derivative + step * other_curvature + slope_change @ score_change

        return search_line(compute_derivative, initial_derivative, 0.5)

    def _run_augmented_lagrangian(self, initial: Iterate, accuracy: float) -> Iterate:
        best = initial
        current = initial
        min_sigmas = [np.zeros(1)] * len(self.terms)
        previous_norms = [np.full(1, np.inf)] * len(self.terms)
        errors = [np.inf] * STAGNATION_WINDOW
        for _ in range(MAX_MULTIPLIER_UPDATES):
            snapped = self.snap_to_active_set(current.W, current.violations) if current.violations else None
            sigmas = self.choose_sigmas(current.W, current.multipliers, snapped)
            sigmas = list(map(np.maximum, min_sigmas, sigmas))
            current = self._minimize_lagrangian(current.W, current.multipliers, sigmas)
            polished = self._run_active_set(current, accuracy, sigmas)
            best = min(current, best, polished, key=attrgetter("error"))
            errors.append(best.error)
            has_stagnated = errors[-STAGNATION_WINDOW] / 2 < best.error < STAGNATION_THRESHOLD
            if best.error <= max(accuracy, NOISE_THRESHOLD) or has_stagnated:
                break
            violation_norms = [
                term.compute_group_norms(violation)
                for (term, _), violation in zip(self.terms, current.violations)
            ]
            min_sigmas = list(map(_increase_sigma, sigmas, violation_norms, previous_norms))
            previous_norms = violation_norms
        return best

    def _minimize_lagrangian(self, W: Array, multipliers: list[Array], sigmas: list[Array]) -> Iterate:
        """Take Newton steps until the decrement is small relative to the next multiplier update."""
        damping = np.zeros(len(self.row_weights))
        decrements = [np.inf] * STAGNATION_WINDOW
        for _ in range(MAX_NEWTON_STEPS):
            scores = self.compute_scores(W)
            envelopes = self.compute_envelopes(self.compute_images(W), multipliers, sigmas)
            subgradients = [envelope.subgradient for envelope in envelopes]
            gradient = self.compute_gradient(W, self.compute_smooth_slopes(scores), subgradients)
            hessians = [envelope.curvature(sigma) for envelope, sigma in zip(envelopes, sigmas)]
            self.update_hessian(scores, hessians, damping)
            direction = self.hessian.solve(-gradient, FORCING_TERM)
            decrement = -float(np.vdot(gradient, direction))
            if has_diverged(direction) or decrement <= 0:
                break
            step = search_line(self._build_derivative(W, direction, multipliers, sigmas), -decrement, 0.01)
            W = W + step * direction
            if self.smooth_loss and not self.loss.least_squares:
                damping = self.update_damping(damping, scores, self.rows.matvec(direction), step)
            dual_ascent = sum(
                np.sum((subgradient - multiplier) ** 2 / sigma)
                for subgradient, multiplier, sigma in zip(subgradients, multipliers, sigmas)
            )
            decrements.append(decrement)
            has_stagnated = decrement > decrements[-STAGNATION_WINDOW] / 2
            tolerance = STAGNATION_THRESHOLD if has_stagnated else MIN_TOLERANCE
            converged = norm(direction) <= tolerance * norm(W)
            if converged or step == 0 or (step == 1 and decrement <= INNER_TOLERANCE * dual_ascent):
                break
        images = self.compute_images(W)
        envelopes = self.compute_envelopes(images, multipliers, sigmas)
        return self.build_iterate(W, direction.clip(-MAX_STEP_SIZE, MAX_STEP_SIZE), images, envelopes, sigmas)

    def _build_derivative(
        self, W: Array, direction: Array, multipliers: list[Array], sigmas: list[Array]
    ) -> Callable[[float], float]:
        """Return the augmented Lagrangian's derivative along `direction`, as a function of the step."""
        scores = self.compute_scores(W)
        score_change = self.rows.matvec(direction)
        images = self.compute_images(W)
        image_changes = self.compute_image_changes(direction)
        linear = np.vdot(direction, self.hessian.apply_regulariser(W))
        quadratic = np.vdot(direction, self.hessian.apply_regulariser(direction))

        def compute_derivative(step: float) -> float:
            envelopes = self.compute_envelopes(
                _advance_images(images, image_changes, step), multipliers, sigmas
            )
            term_derivative = sum(
                np.vdot(envelope.subgradient, change) for envelope, change in zip(envelopes, image_changes)
            )
            loss_derivative = self.compute_smooth_slopes(scores + step * score_change) @ score_change
            return float(loss_derivative + linear + step * quadratic + term_derivative)

        return compute_derivative

    def _refine_stationarity(
        self, W: Array, multipliers: list[Array], absolute_data: Data
    ) -> tuple[Array, Array, list[Array]]:
        """Return W, the row slopes and the multipliers, updated linearly until the gradient vanishes."""
        scores = self.compute_scores(W)
        images = self.compute_images(W)
        sigmas = self.choose_sigmas(W, multipliers)
        natural_sigmas = sigmas.copy()
        for index, (term, affine_map) in enumerate(self.problem.composed_terms):
            natural = term.estimate_natural_sigma(affine_map.compute_magnitude(W), multipliers[index])
            natural_sigmas[index] = np.where(natural > 0, natural, sigmas[index])
        envelopes = self.compute_envelopes(images, multipliers, natural_sigmas)
        sigmas = list(map(np.maximum, sigmas, natural_sigmas))
        hessians, multipliers = _linearize_envelopes(envelopes, images, sigmas)
        slopes = self.compute_smooth_slopes(scores)
        curvature = self.update_hessian(scores, hessians, max_drift=0.0)
        rounding = self.estimate_gradient_rounding(self._add_kink_slopes(slopes, multipliers), absolute_data)
        for refinement in range(4):
            gradient = self.compute_gradient(W, slopes, multipliers)
            rhs = -gradient * (abs(gradient) > rounding)
            direction = self.hessian.solve(rhs, 1e-8, fresh=refinement == 0)
            W = W + direction
            slopes = slopes + self.predict_slope_change(curvature, direction)
            multipliers = _advance_multipliers(multipliers, hessians, self.compute_image_changes(direction))
        images = self.compute_images(W)
        envelopes = self.compute_envelopes(images, multipliers, natural_sigmas)
        violations = []
        for (term, _), image, envelope in zip(self.terms, images, envelopes):
            # Truncating a singular value would change every weight, and so perturb the gradient again.
            is_spectral = len(term.coupled_axes) == 2 and envelope.point.any()
            violations.append(np.zeros_like(image) if is_spectral else image - envelope.point)
        return self.snap_to_active_set(W, violations), self._add_kink_slopes(slopes, multipliers), multipliers

    def _add_kink_slopes(self, smooth_slopes: Array, multipliers: list[Array]) -> Array:
        return smooth_slopes + multipliers[-1].sum(axis=0) if self.kink_term else smooth_slopes


def _linearize_envelopes(
    envelopes: list[Envelope], images: list[Array], sigmas: list[Array]
) -> tuple[list[Curvature], list[Array]]:
    """Return the active-set method's Hessians H and multipliers s′ + H(AW − Z)."""
    hessians = [envelope.curvature(PENALTY_FACTOR * sigma) for envelope, sigma in zip(envelopes, sigmas)]
    subgradients = [envelope.subgradient for envelope in envelopes]
    violations = [image - envelope.point for image, envelope in zip(images, envelopes)]
    return hessians, _advance_multipliers(subgradients, hessians, violations)


def _advance_images(images: list[Array], changes: list[Array], step: float) -> list[Array]:
    return [image + step * change for image, change in zip(images, changes)]


def _advance_multipliers(
    multipliers: list[Array], hessians: list[Curvature], changes: list[Array]
) -> list[Array]:
    return [
        multiplier + hessian.apply(change)
        for multiplier, hessian, change in zip(multipliers, hessians, changes)
    ]


def _increase_sigma(sigma: Array, violation: Array, previous_violation: Array) -> Array:
    """Increase σ where the violation shrinks slowly, and by two more factors where it is nearly constant."""
    is_slow = SIGMA_GROWTH * violation > previous_violation
    is_constant = np.abs(violation - previous_violation) < violation / SIGMA_GROWTH
    return sigma * SIGMA_GROWTH ** (1.0 * is_slow + 2.0 * is_constant)
