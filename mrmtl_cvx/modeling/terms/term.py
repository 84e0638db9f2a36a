"""The base class of penalties and constraints, and the methods that the fast path calls on terms on W."""

from collections.abc import Callable
from itertools import permutations
from typing import ClassVar, NamedTuple

import numpy as np

from ..._utils.validation import Array
from ..graphs.bounds import GraphBounds
from .affine import IDENTITY, AffineMap, Curvature

type Prox = Callable[[Array, float], Array]

DIFFERENCE_STEP = 1e-8  # Relative step of a finite difference: about the square root of the rounding error.
MIN_SIGMA_FRACTION = 1e-2  # Of the natural σ. Below it, s + σW loses the digits of W.
MAX_SIGMA_RATIO = 1e14  # Natural σ over curvature. Beyond it, W is the rounding error of a zero.
ZERO_THRESHOLD = 1e-100  # Dividing by a smaller W could overflow.


class Envelope(NamedTuple):
    """The minimiser Z of g(Z) + ⟨s, W − Z⟩ + σ‖W − Z‖²/2, whose minimum is the Moreau envelope of g."""

    point: Array  # Z
    subgradient: Array  # s + σ(W − Z): a subgradient of g at Z, and the gradient of the envelope.
    curvature: Callable[[Array], Curvature]  # For any σ, the envelope's Hessian σ(I − J) at this pair.


class Term:
    """A convex function g of the argument that `on` names. A constraint's g is zero inside its set."""

    on: str = "W"
    coupled_axes: ClassVar[tuple[int, ...]] = (0, 1)  # g is a sum over the other axes, where σ may vary.

    def prox(self, W: Array, step: float) -> Array:
        """Return the Z, of W's shape, that minimises step · g(Z) + ‖Z − W‖²/2. Defining it is optional."""
        raise NotImplementedError

    @property
    def supports_fast_backend(self) -> bool:
        """Whether the term has NumPy methods. Otherwise it is compiled to a cone program."""
        return self.on == "W" and getattr(self.prox, "__func__", None) is not Term.prox

    def split_composed_terms(self) -> list[ComposedTerm]:
        """Return this term as a sum of terms, each on an affine map of W."""
        return [ComposedTerm(self, IDENTITY)]

    def transform_term(self, transform: Callable[[Term], Term]) -> Term:
        """Return this term with `transform` applied inside any affine maps."""
        return transform(self)

    def restrict_to_features(self, features: Array) -> Term | None:
        """Return this term on some columns of W, if it is a sum over the columns and is zero at zero."""
        return None

    def merge_with(self, other: Term) -> Term | None:
        """Return the sum as one term, if its envelope has a closed form."""
        return None

    def envelope(self, W: Array, s: Array, sigma: Array) -> Envelope:
        """Return the envelope at W. This default calls `prox`, and takes its Jacobian J by differences."""
        Z = self.prox(W + s / sigma, 1 / sigma.item())
        subgradient = s + sigma * (W - Z)

        def compute_curvature(sigma: Array) -> Curvature:
            argument = Z + subgradient / sigma
            step = 1 / sigma.item()
            base = self.prox(argument, step)
            length = DIFFERENCE_STEP * (np.abs(argument).max() or 1)

            def apply_hessian(D: Array) -> Array:
                h = length / (np.abs(D).max() or 1)
                return sigma * (D - (self.prox(argument + h * D, step) - base) / h)

            # Hutchinson's estimate of the diagonal.
            signs = np.random.default_rng(0).choice([-1.0, 1.0], argument.shape)
            return Curvature(apply_hessian, (signs * apply_hessian(signs)).clip(0, sigma))

        return Envelope(Z, subgradient, compute_curvature)

    def compute_group_norms(self, values: Array) -> Array:
        """Return the norm over each group of entries that g couples."""
        return np.sqrt((values**2).sum(axis=self.coupled_axes, keepdims=True))

    def estimate_natural_sigma(self, magnitudes: Array, s: Array) -> Array:
        """Return ‖s‖/‖W‖ per feature or group: the σ that keeps the digits of both, or 0 if either is 0."""
        dual_norms = self.compute_group_norms(s).max(axis=0, keepdims=True)
        primal_norms = self.compute_group_norms(magnitudes).max(axis=0, keepdims=True)
        return dual_norms / np.where(primal_norms > ZERO_THRESHOLD, primal_norms, np.inf)

    def choose_sigma(self, curvature: Array, magnitudes: Array, s: Array) -> Array:
        """Return one σ per group, from the curvature that the rest of the objective has in each entry."""
        axes = self.coupled_axes
        natural = self.estimate_natural_sigma(magnitudes, s)
        limit = MAX_SIGMA_RATIO * curvature.max(axis=(0, *axes[1:]), keepdims=True)
        natural = np.where(natural < limit, natural, 0)
        if axes:  # The natural σ is about g's own curvature, so it selects within the group's range.
            mean = np.exp(np.log(curvature).mean(axis=axes, keepdims=True))
            maximum = curvature.max(axis=axes, keepdims=True)
            curvature = np.where(natural > 0, natural, np.inf).clip(mean, maximum)
        return np.maximum(curvature, MIN_SIGMA_FRACTION * natural)

    def snap(self, W: Array, tolerance: Array) -> Array:
        """Return W with each entry that is within `tolerance` of a zero or a bound set to it exactly."""
        return np.where(np.abs(W) <= tolerance, 0.0, W)


class ComposedTerm(NamedTuple):
    """g(map(W))"""

    term: Term
    map: AffineMap


class GraphTerm(Term):
    """A built-in term on the edge weights or the degrees, which enters the L-step's dual as bounds."""

    on = "L"
    supports_fast_backend = True

    def tighten(self, bounds: GraphBounds, tasks: Array) -> None:
        """Add this term to `bounds`."""
        raise NotImplementedError


def validate_argument_name(on: str) -> str:
    """Return `on` if it names something that a custom term can act on."""
    if on not in ("W", "L", "scores"):
        raise ValueError(
            f'on must be "W", "L" or "scores", not {on!r}; to reach intercepts, give X a column of ones'
        )
    return on


def merge_terms(terms: list[ComposedTerm]) -> list[ComposedTerm]:
    """Sum pairs where possible, since two terms that hold one weight at zero converge slowly."""
    for first, second in permutations(terms, 2):
        merged = first.term.merge_with(second.term)
        if merged and first.map.is_equivalent(second.map):
            replacement = ComposedTerm(merged, first.map)
            return merge_terms(
                [replacement if item is first else item for item in terms if item is not second]
            )
    return terms


def snap_weights(terms: list[ComposedTerm], W: Array, tolerances: list[Array]) -> Array:
    """Apply each term's `snap`. Terms on single entries come last, so that their values stay exact."""
    start = W
    for (term, image), tolerance in sorted(
        zip(terms, tolerances), key=lambda pair: -len(pair[0].term.coupled_axes)
    ):
        drift = 0 if W is start else 2 * np.abs(image.apply_linear(W - start))
        W = image.move_to_image(W, term.snap(image(W), tolerance + drift))
    return W
