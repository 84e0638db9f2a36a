"""The inverse Hessian of L-BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994)."""

import math
from collections.abc import Callable

import numpy as np

from .._utils.validation import Array

MEMORY = 10  # A longer memory saved no rounds.
MIN_CURVATURE_FRACTION = 0.2  # Of the model's curvature, in Powell's (1978) damping.
MAX_SCALE = 2.0  # Where the graph does not adapt to a step, a longer one would overshoot.


class InverseHessian:
    """Steps S and gradient changes Y, as the rows of circular buffers.

    R holds s_i · y_j for each step i that is no later than j. Products with R⁻¹ replace the two loops of the
    usual recursion.
    """

    def __init__(self, size: int) -> None:
        self.steps = np.zeros((MEMORY, size))
        self.gradient_changes = np.zeros((MEMORY, size))
        self.curvatures = np.zeros(MEMORY)  # The diagonal of R.
        self.inverse_products = np.zeros((MEMORY, MEMORY))  # R⁻¹
        self.step_count = 0

    def add_step(self, step: Array, gradient: Array, new_gradient: Array) -> None:
        """Replace the oldest step, unless `step` does not descend."""
        model_curvature = -float(np.vdot(step, gradient))
        if not model_curvature > 0:
            return
        gradient_change = new_gradient - gradient
        curvature = float(np.vdot(step, gradient_change))
        min_curvature = MIN_CURVATURE_FRACTION * model_curvature
        if curvature < min_curvature:  # The objective is not convex here.
            gradient_change -= (min_curvature - curvature) / model_curvature * gradient
            curvature = min_curvature
        index = self.step_count % MEMORY
        self.step_count += 1
        self.steps[index] = step.ravel()
        self.gradient_changes[index] = gradient_change.ravel()
        self.curvatures[index] = curvature
        inverse = self.inverse_products
        inverse[index] = 0
        inverse[:, index] = inverse.dot(self.steps.dot(gradient_change.ravel())) / -curvature
        inverse[index, index] = 1 / curvature

    def estimate_scale(self, precondition: Callable[[Array], Array], shape: tuple[int, ...]) -> float:
        """Return a factor for the initial inverse H = `precondition`: the root of the usual sᵀy / yᵀHy."""
        if not self.step_count:
            return 1.0
        index = (self.step_count - 1) % MEMORY
        change = self.gradient_changes[index].reshape(shape)
        energy = float(np.vdot(change, precondition(change)))
        if not 0 < energy < self.curvatures[index]:
            return 1.0
        return min(math.sqrt(self.curvatures[index] / energy), MAX_SCALE)

    def apply(self, gradient: Array, apply_initial: Callable[[Array], Array], scale: float = 1.0) -> Array:
        """Return the product with `gradient`. The steps update the inverse `scale` · `apply_initial`."""
        alphas = self.inverse_products.dot(self.steps.dot(gradient.ravel()))
        direction = scale * apply_initial(
            gradient - alphas.dot(self.gradient_changes).reshape(gradient.shape)
        )
        residuals = self.curvatures * alphas - self.gradient_changes.dot(direction.ravel())
        return direction + residuals.dot(self.inverse_products).dot(self.steps).reshape(gradient.shape)
