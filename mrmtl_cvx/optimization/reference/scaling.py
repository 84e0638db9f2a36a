"""Rescale constraints, since a solver treats one such as 1e-12 · W ≥ 0 as satisfied to rounding."""

import numpy as np

from ..._utils.expressions import cp

MAX_SLOPE_RATIO = 1e3  # The solvers' own equilibration handles slopes within this factor of 1.
SAMPLE_COUNT = 4


def rescale_constraint(constraint: cp.Constraint) -> cp.Constraint:
    """Return an equivalent constraint whose slopes, estimated from random points, are about 1."""
    if not isinstance(constraint, cp.constraints.Inequality | cp.constraints.Equality):
        return constraint
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(SAMPLE_COUNT):
        for variable in constraint.variables():
            variable.value = variable.project(rng.uniform(0.5, 1.5, variable.shape))
        with np.errstate(all="ignore"):
            samples.append([np.asarray(side.value, float) for side in constraint.args])
    slopes = sum(np.ptp(side, axis=0) for side in zip(*samples))
    is_extreme = (
        (slopes > 0) & (np.abs(np.log(slopes + 1e-300)) > np.log(MAX_SLOPE_RATIO)) & np.isfinite(slopes)
    )
    if not np.any(is_extreme):
        return constraint
    factors = 1 / np.where(is_extreme, slopes, 1)
    return type(constraint)(*(cp.multiply(factors, side) for side in constraint.args))
