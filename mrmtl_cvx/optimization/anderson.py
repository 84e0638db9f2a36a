"""Anderson mixing (Walker and Ni 2011), which accelerates a fixed-point iteration."""

from collections import deque

import numpy as np

from .._utils.validation import Array

MEMORY = 5  # A longer memory saved no iterations.


class AndersonMixer:
    """Extrapolates from the last few outputs of a map, and their residuals: output minus input."""

    def __init__(self) -> None:
        self.outputs: deque[Array] = deque(maxlen=MEMORY)
        self.residuals: deque[Array] = deque(maxlen=MEMORY)

    @property
    def is_extrapolating(self) -> bool:
        """Whether the last result of `mix_output` differed from its argument."""
        return len(self.outputs) > 1

    def mix_output(self, output: Array, residual: Array) -> Array:
        """Record an iteration, and return the next input: the combination whose residual is least."""
        self.outputs.append(output.ravel())
        self.residuals.append(residual.ravel())
        if not self.is_extrapolating:
            return output
        coefficients = np.linalg.lstsq(np.diff(self.residuals, axis=0).T, self.residuals[-1], rcond=1e-8)[0]
        correction = -coefficients @ np.diff(self.outputs, axis=0)
        # Mixing converges to any fixed point. One that lies against the residual is a saddle point.
        if (correction + self.residuals[-1]) @ self.residuals[-1] <= 0:
            correction = -correction
        return output + correction.reshape(output.shape)
