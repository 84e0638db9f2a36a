"""The compact form of L-BFGS, compared with dense BFGS updates."""

import numpy as np
import pytest

from mrmtl_cvx.optimization.lbfgs import MEMORY, InverseHessian


@pytest.mark.parametrize("step_count", [0, 3, 2 * MEMORY + 3])
def test_product_matches_dense_updates(step_count):
    rng = np.random.default_rng(0)
    hessian = np.diag(rng.uniform(1, 3, 12))
    steps = rng.normal(size=(step_count, 12))
    model = InverseHessian(12)
    for step in steps:
        model.add_step(step, -step, hessian @ step - step)
    expected = np.eye(12) / 2
    for step in steps[-MEMORY:]:
        curvature = step @ hessian @ step
        projection = np.eye(12) - np.outer(step, hessian @ step) / curvature
        expected = projection @ expected @ projection.T + np.outer(step, step) / curvature
    gradient = rng.normal(size=12)
    assert model.apply(gradient, lambda values: values / 2) == pytest.approx(expected @ gradient)
