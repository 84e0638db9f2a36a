"""A solver in MALSAR's convention, and its test: `pytest examples/accelerated_gradient.py`.

It minimises ½ Σ ‖X_t w_t − y_t‖² + ρ1 ‖W R‖² + ρ2 ‖W‖₁ + ρ_L2 ‖W‖² over W, which is features x tasks.
"""

import numpy as np
import pytest

from mrmtl_cvx import testing


def least_srmtl(Xs, ys, R, rho1, rho2, rho_L2=0.0, max_iter=5000):
    """FISTA (Beck and Teboulle 2009) with a fixed step size."""
    lipschitz = max(np.linalg.norm(X, 2) for X in Xs) ** 2 + 2 * rho1 * np.linalg.norm(R, 2) ** 2 + 2 * rho_L2
    W = extrapolated = np.zeros((Xs[0].shape[1], len(Xs)))
    t = 1.0
    for _ in range(max_iter):
        gradient = np.column_stack([X.T @ (X @ w - y) for X, y, w in zip(Xs, ys, extrapolated.T)])
        V = (
            extrapolated
            - (gradient + 2 * rho1 * extrapolated @ R @ R.T + 2 * rho_L2 * extrapolated) / lipschitz
        )
        previous = W
        W = np.sign(V) * np.maximum(np.abs(V) - rho2 / lipschitz, 0)
        if np.linalg.norm(W - extrapolated) <= 1e-10 * np.linalg.norm(W):
            break
        previous_t = t
        t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        extrapolated = W + (previous_t - 1) / t * (W - previous)
    return W


MALSAR = testing.Convention("squared", loss_factor=0.5, penalty="l1", transposed=True)


@pytest.mark.parametrize("case", MALSAR.cases())
def test_least_srmtl(case):
    W = least_srmtl(case.Xs, case.ys, case.R, case.rho_graph, case.rho_penalty, case.rho_ridge)
    case.assert_answer(W)
