"""The parts of a Newton step on f(W) + Σ g_k(A_k W), where each g has a multiplier s and a penalty σ.

A term's Moreau envelope at (AW, s) gives a point Z, a subgradient s′ there and a Hessian H. The step solves

    (∇²f + Σ AᵀHA) ΔW = −∇f − Σ Aᵀ(s′ + H(AW − Z)).

The smooth part of the loss belongs to f. Its kinks are the last g, on the residuals z − at.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from ..._utils.validation import Array
from ...modeling import Problem
from ...modeling.terms.affine import Curvature
from ...modeling.terms.losses import scale_kink_slopes
from ...modeling.terms.term import ComposedTerm, Envelope, snap_weights
from ..interface import Options
from .kink_term import KinkResiduals, KinkTerm
from .linalg.blocks import build_hessian_blocks
from .w_step import MAX_CURVATURE_DRIFT, RELATIVE_ROUNDING, WeightSolver

MIN_NORM_FRACTION = 1e-3  # Errors are relative to at least this fraction of the shrinkage by the terms.


class Iterate(NamedTuple):
    W: Array
    multipliers: list[Array]
    error: float = np.inf  # An estimate of ‖W − W*‖ / ‖W‖.
    violations: Sequence[Array] = ()  # Each AW − Z.


class Lagrangian(WeightSolver):
    """Evaluates the augmented Lagrangian. Each list has one entry for each of `terms`."""

    def __init__(self, problem: Problem, options: Options, compress: bool = True) -> None:
        super().__init__(problem, options, compress)
        self.terms = list(problem.composed_terms)
        self.kink_term = None
        if self.loss.kinked_part is not None:
            at, left, right = self.loss.kinked_part.stack_kinks(self.rows.y)
            residual_map = KinkResiduals(self.rows, at - self.rows.offset)
            self.kink_term = KinkTerm(residual_map, *scale_kink_slopes(self.row_weights, left, right))
            self.terms.append(ComposedTerm(self.kink_term, residual_map))
        data = problem.data
        # Where the loss is linear, only the data bound the norm that W would have without the terms.
        self._max_shrinkage = (data.mean_absolute_targets.mean() or 1) / (norm(data.column_rms) or 1)
        self._preconditioned_hessians: list[Curvature] = []
        # A smaller change in the column of free intercepts is below the rounding error of the scores.
        score_rounding = RELATIVE_ROUNDING * np.abs(self.rows.offset).max()
        self._intercept_resolution = score_rounding / (data.column_rms[-1] or 1)

    def compute_images(self, W: Array) -> list[Array]:
        return [affine_map(W) for _, affine_map in self.terms]

    def compute_image_changes(self, direction: Array) -> list[Array]:
        return [affine_map.apply_linear(direction) for _, affine_map in self.terms]

    def compute_envelopes(
        self, images: list[Array], multipliers: list[Array], sigmas: list[Array]
    ) -> list[Envelope]:
        return [
            term.envelope(image, multiplier, sigma)
            for (term, _), image, multiplier, sigma in zip(self.terms, images, multipliers, sigmas)
        ]

    def compute_gradient(self, W: Array, smooth_slopes: Array, multipliers: list[Array]) -> Array:
        gradient = self.hessian.apply_regulariser(W)
        if self.smooth_loss:
            gradient += self.rows.rmatvec(smooth_slopes)
        for (_, affine_map), multiplier in zip(self.terms, multipliers):
            gradient += affine_map.apply_adjoint(multiplier)
        return gradient

    def choose_sigmas(self, W: Array, multipliers: list[Array], snapped: Array | None = None) -> list[Array]:
        """Return each σ: about the curvature of the rest of the objective, in the term's coordinates."""
        shift = 2 + 2 * self.problem.gamma * self.hessian.graph.degrees[:, None]
        kink_sigmas = []
        if self.kink_term:
            curvature = self.compute_smooth_curvature(self.compute_scores(W))
            kink_sigmas.append(
                self.kink_term.choose_row_sigmas(multipliers[-1], float(shift.mean()), curvature)
            )
            if not self.problem.composed_terms:
                return kink_sigmas
            diagonal = build_hessian_blocks(self.rows, kink_sigmas[0].sum(axis=0) + curvature).diagonal
        else:
            self.update_curvature(self.compute_scores(W), max_drift=MAX_CURVATURE_DRIFT)
            diagonal = self.hessian.blocks.diagonal
        terms = self.problem.composed_terms
        magnitudes = [
            affine_map.compute_magnitude(W if snapped is None else snapped) for _, affine_map in terms
        ]
        # The curvature of a norm adds to that of the other terms, if their images have the same shape.
        norm_curvature: Array | float = 0.0
        if len(terms) > 1 and len({magnitude.shape for magnitude in magnitudes}) == 1:
            for (term, _), magnitude, multiplier in zip(terms, magnitudes, multipliers):
                if term.coupled_axes:
                    norm_curvature = norm_curvature + term.estimate_natural_sigma(magnitude, multiplier)
        sigmas = [
            term.choose_sigma(
                affine_map.push_curvature(diagonal + shift) + norm_curvature, magnitude, multiplier
            )
            for (term, affine_map), magnitude, multiplier in zip(terms, magnitudes, multipliers)
        ]
        return sigmas + kink_sigmas

    def update_hessian(
        self,
        scores: Array,
        term_hessians: list[Curvature],
        damping: Array | float = 0.0,
        max_drift: float = MAX_CURVATURE_DRIFT,
    ) -> Array:
        """Update the Hessian and its preconditioner, and return the row curvatures of the smooth loss."""
        kinks_changed = False
        if self.kink_term:
            curvature = self.compute_smooth_curvature(scores, damping)
            previous = self.hessian.curvature
            kinks_changed = (
                self.hessian.update_curvature(curvature + term_hessians[-1].weights.sum(axis=0), 0.0)
                is not previous
            )
        else:
            curvature = self.update_curvature(scores, damping, max_drift)
        self.hessian.terms = [
            affine_map.pull_curvature(hessian)
            for (_, affine_map), hessian in zip(self.problem.composed_terms, term_hessians)
        ]
        is_stale = (
            kinks_changed
            or not self._preconditioned_hessians
            or any(map(_needs_new_preconditioner, self.hessian.terms, self._preconditioned_hessians))
        )
        if self.hessian.refresh_preconditioner(force=is_stale):
            self._preconditioned_hessians = self.hessian.terms
        return curvature

    def build_iterate(
        self, W: Array, next_step: Array, images: list[Array], envelopes: list[Envelope], sigmas: list[Array]
    ) -> Iterate:
        """Return W with an error estimate, given an approximation of the next Newton step."""
        violations = [image - envelope.point for image, envelope in zip(images, envelopes)]
        if self.hessian.has_intercept_column:
            next_step[:, -1] *= np.abs(next_step[:, -1]) > self._intercept_resolution
        error = norm(next_step)
        reference_norm = norm(W)
        for (_, affine_map), violation, envelope, sigma in zip(self.terms, violations, envelopes, sigmas):
            error += norm(affine_map.compute_preimage(violation))
            shrinkage = norm(affine_map.compute_preimage(envelope.subgradient / sigma.max()))
            fraction = MIN_NORM_FRACTION**2 if envelope.point.any() else MIN_NORM_FRACTION
            reference_norm += fraction * min(shrinkage, self._max_shrinkage)
        multipliers = [envelope.subgradient for envelope in envelopes]
        return Iterate(W, multipliers, float(error / (reference_norm + 1e-200)), violations)

    def snap_to_active_set(self, W: Array, violations: Sequence[Array]) -> Array:
        """Return W with the zeros and bounds of the points Z made exact."""
        terms = self.problem.composed_terms
        tolerances = [
            2 * np.abs(violation) + RELATIVE_ROUNDING * affine_map.compute_magnitude(W)
            for violation, (_, affine_map) in zip(violations, terms)
        ]
        return snap_weights(terms, W, tolerances)


def _needs_new_preconditioner(current: Curvature, previous: Curvature) -> bool:
    """Return whether the directions have changed, or any weight by more than a factor of 2."""
    has_drifted = (current.weights > 2 * previous.weights) | (previous.weights > 2 * current.weights)
    return current.directions is not previous.directions or bool(has_drifted.any())
