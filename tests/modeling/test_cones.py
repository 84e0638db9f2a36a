"""Projections onto cones, checked by their optimality conditions and by CVXPY."""

import cvxpy as cp
import numpy as np
import pytest

from mrmtl_cvx.modeling.cones.nonsymmetric import project_exponential, project_power
from mrmtl_cvx.modeling.cones.projection import Cones

CONES = Cones(2, 3, (3, 4, 3, 70), (3, 12), 6, (0.3, 0.5, 0.9))


def make_triangle(matrix):
    i, j = np.triu_indices(matrix.shape[0])
    return cp.multiply(np.where(i == j, 1, np.sqrt(2)), matrix[i, j])


@pytest.mark.parametrize("seed", range(3))
def test_projection_matches_cvxpy(seed):
    point = np.random.default_rng(seed).normal(size=CONES.dimensions.sum())
    x = cp.Variable(len(point))
    parts = (x[start : start + size] for start, size in zip(CONES.starts[5:], CONES.dimensions[5:]))
    constraints = [x[:2] == 0, x[2:5] >= 0]
    constraints += [cp.SOC(part[0], part[1:]) for _, part in zip(CONES.second_order, parts)]
    constraints += [
        part == make_triangle(cp.Variable((k, k), PSD=True)) for k, part in zip(CONES.semidefinite, parts)
    ]
    constraints += [cp.ExpCone(part[0], part[1], part[2]) for _, part in zip(range(CONES.exponential), parts)]
    constraints += [cp.PowCone3D(part[0], part[1], part[2], alpha) for alpha, part in zip(CONES.power, parts)]
    cp.Problem(cp.Minimize(cp.sum_squares(x - point)), constraints).solve("SCS", eps_abs=1e-10, eps_rel=1e-10)
    np.testing.assert_allclose(CONES.project_point(point), x.value, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_derivative_matches_differences(seed):
    point, direction = np.random.default_rng(seed).normal(size=(2, CONES.dimensions.sum()))
    expected = (
        CONES.project_point(point + 1e-6 * direction) - CONES.project_point(point - 1e-6 * direction)
    ) / 2e-6
    np.testing.assert_allclose(CONES.differentiate_projection(point)[0](direction), expected, atol=1e-6)


def make_extreme_points():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5000, 3)) * 10 ** rng.uniform(-8, 0, (5000, 3)) * (rng.random((5000, 3)) < 0.9)
    points = points[points.any(axis=1)]
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def assert_is_projection(points, projections, rays):
    """The remainder is orthogonal to the projection, and makes an obtuse angle with each ray of the cone."""
    remainders = points - projections
    assert np.abs(np.vecdot(remainders, projections)).max() < 1e-14
    assert (remainders @ (rays / np.linalg.norm(rays, axis=0))).max() < 1e-14


def test_exponential_projection_at_extreme_scales():
    points = make_extreme_points()
    r, s, t = project_exponential(points).T
    rho = np.r_[-np.geomspace(1e-3, 1e9, 300), np.geomspace(1e-3, 300, 300)]
    assert_is_projection(points, np.c_[r, s, t], np.array([rho, np.ones(600), np.exp(rho)]))
    assert (s >= 0).all() and (t >= 0).all()
    assert (r <= s * np.log((t + 1e-300) / (s + 1e-300)) + 1e-14).all()


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.7])
def test_power_projection_at_extreme_scales(alpha):
    points = make_extreme_points()
    x, y, z = project_power(points, np.array(alpha)).T
    ratios = np.geomspace(1e-20, 1e20, 600)
    assert_is_projection(
        points, np.c_[x, y, z], np.array([ratios, np.ones(600), ratios**alpha * (-1) ** np.arange(600)])
    )
    assert ((x + 1e-15) ** alpha * (y + 1e-15) ** (1 - alpha) >= np.abs(z) - 1e-14).all()
