"""Every built-in loss on both backends, and losses that users write."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    BACKENDS,
    FORMULAS,
    build_complete_laplacian,
    compute_objective,
    compute_relative_error,
    make_problem,
    make_random_laplacian,
    project_by_nnls,
    solve_by_qr,
    solve_in_high_precision,
)


@pytest.mark.parametrize("loss", FORMULAS)
def test_numpy_and_cvxpy_match_formula(loss):
    problem = make_problem(loss)
    y, z = problem.y, np.linspace(-4, 4, len(problem.y))
    assert problem.loss.value(y, z) == pytest.approx(FORMULAS[loss](y, z))
    assert problem.loss.cvxpy(y, cp.Constant(z)).value == pytest.approx(FORMULAS[loss](y, z))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("density", [1.0, 0.5], ids=["dense", "sparse"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weights and offset"])
@pytest.mark.parametrize("loss", FORMULAS)
def test_w_step(loss, weighted, density, backend):
    problem = make_problem(loss, density=density, weighted=weighted, shifted=weighted, C=2, gamma=0.5)
    L = make_random_laplacian(5)
    W = mr.w_step(problem, L, backend)
    assert compute_relative_error(W, solve_in_high_precision(problem, loss, L, W)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loss", FORMULAS)
def test_whole_fit_is_stationary(loss, backend):
    problem = make_problem(loss, weighted=True, shifted=True, C=2, gamma=0.3, gamma0=0.5)
    fit = mr.solve(problem, backend)
    W, L = fit.weights, fit.laplacian
    assert fit.certificate.ok
    assert compute_relative_error(W, solve_in_high_precision(problem, loss, L, W)) < 1e-6
    assert compute_relative_error(L, project_by_nnls(build_complete_laplacian(5) - W @ W.T / 0.5)) < 1e-6
    assert fit.objective == pytest.approx(compute_objective(problem, loss, W, L), rel=1e-10)
    assert problem.objective(W, L) == pytest.approx(compute_objective(problem, loss, W, L), rel=1e-10)


@pytest.mark.parametrize(
    ("make", "value"),
    [(mr.Huber, 0), (mr.Huber, np.inf), (mr.Quantile, 0), (mr.Quantile, 1), (mr.EpsilonInsensitive, -1)],
)
def test_bad_parameters(make, value):
    with pytest.raises(ValueError, match="must be"):
        make(value)


@dataclass(frozen=True)
class ThriceSquared(mr.SmoothLoss):
    wrong: tuple = ()

    def cvxpy(self, y, z):
        return 3 * cp.square(y - z)

    def value(self, y, z):
        return 3 * (y - z) ** 2 * (1 + ("value" in self.wrong))

    def slope(self, y, z):
        return 6 * (z - y) * (1 + ("slope" in self.wrong))

    def curvature(self, y, z):
        return np.full_like(z, 6 * (1 + ("curvature" in self.wrong)))


@dataclass(frozen=True)
class Pinball(mr.KinkedLoss):
    factor: float = 1.0

    def cvxpy(self, y, z):
        return 0.3 * cp.pos(y - z) + 0.7 * cp.pos(z - y)

    def kinks(self, y):
        return [(y, -0.3 * self.factor, 0.7 * self.factor)]


class OnlyCvxpy(mr.Loss):
    def cvxpy(self, y, z):
        return 3 * cp.square(y - z)


def assert_thrice_squared(fit):
    assert fit.certificate.ok
    assert compute_relative_error(fit.weights, solve_by_qr(fit.problem.replace(C=3), fit.laplacian)) < 1e-6


def test_user_smooth_loss_uses_fast_backend():
    fit = mr.solve(make_problem().replace(loss=ThriceSquared()))
    assert fit.backends["W"] == "fast"
    assert_thrice_squared(fit)


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [("value",), ("slope",), ("curvature",), ("value", "slope", "curvature")])
def test_wrong_numpy_factor_is_detected(wrong):
    problem = make_problem(gamma0=10).replace(loss=ThriceSquared(wrong))
    with pytest.raises(ValueError, match=f"ThriceSquared.*its {wrong[0]}"):
        mr.solve(problem, "fast")
    fit = mr.solve(problem)
    assert_thrice_squared(fit)
    expected = compute_objective(problem.replace(C=3), "squared", fit.weights, fit.laplacian)
    assert fit.objective == pytest.approx(expected)
    doubled = mr.solve(problem.replace(loss="squared", C=6))
    assert not mr.certify(problem, doubled.weights, doubled.laplacian).ok


@pytest.mark.parametrize(("factor", "backend"), [(1, "fast"), (2, "fast")])
def test_user_kinked_loss(factor, backend):
    problem = make_problem(gamma0=10).replace(loss=Pinball(factor))
    fit = mr.solve(problem)
    assert fit.backends["W"].startswith(backend)
    assert (
        compute_relative_error(
            fit.weights, solve_in_high_precision(problem, "quantile", fit.laplacian, fit.weights)
        )
        < 1e-6
    )


def test_fault_on_large_targets_is_detected():
    class Lopsided(mr.Squared):
        def cvxpy(self, y, z):  # The NumPy methods omit the term for z > y.
            return cp.square(y - z) + cp.square(cp.pos(z - y))

    problem = make_problem()
    with pytest.raises(ValueError, match="Lopsided"):
        mr.solve(problem.replace(y=1000 + problem.y, loss=Lopsided()), "fast")


@pytest.mark.slow
@pytest.mark.parametrize("loss", [OnlyCvxpy(), mr.CustomLoss(lambda y, z: 3 * cp.square(y - z))])
def test_loss_without_numpy_methods(loss):
    problem = make_problem(weighted=True, gamma0=10).replace(loss=loss)
    fit = mr.solve(problem)
    assert_thrice_squared(fit)
    assert fit.certificate.proven
