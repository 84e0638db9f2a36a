"""The derivatives, kinks and domain that the compiler derives from an expression."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.loss_compiler import compile_loss

Y = np.array([0.5, 1.0, 2.0, 3.0, 0.25])
MASK = np.array([1.0, 0, 1, 0, 0])


def compile_function(function):
    return compile_loss(mr.CustomLoss(function), Y)


def stack_rows(y, z):
    return cp.vstack([z - y, 2 * z, y])


@pytest.mark.parametrize(
    "function",
    [
        lambda y, z: z / 2 + cp.multiply(y, cp.exp(-z)),
        lambda y, z: cp.logistic(y - z) + cp.huber(z - y, 0.7),
        lambda y, z: cp.power(z - y, 4) + (z - y) ** 2.0,
        lambda y, z: cp.power(cp.abs(z - y), np.pi),
        lambda y, z: cp.inv_pos(z) - cp.sqrt(z) - cp.log1p(z) - cp.entr(z),
        lambda y, z: cp.kl_div(y, z) + cp.rel_entr(z, z + y) + cp.xexp(cp.square(z)),
        lambda y, z: cp.log_sum_exp(stack_rows(y, z), axis=0),
        lambda y, z: cp.norm(stack_rows(y, z).T, 2, axis=1),
        lambda y, z: cp.sum_squares(stack_rows(y, z), axis=0) + cp.mean(stack_rows(y, z), axis=0),
        lambda y, z: cp.sum(cp.exp(z[:, None] - np.array([[1.0, 2.0]])), axis=1),
        lambda y, z: np.diag(y) @ cp.exp(z) - cp.log_normcdf(z),
        lambda y, z: cp.exp(stack_rows(y, z))[0],
    ],
)
def test_smooth_derivatives_match_finite_differences(function):
    loss = compile_function(function)
    z = np.array([0.3, 1.4, 0.9, 1.1, 0.6])
    step = 1e-4
    left, center, right = (function(Y, cp.Constant(z + shift)).value for shift in (-step, 0, step))
    assert isinstance(loss, mr.SmoothLoss)
    assert loss.value(Y, z) == pytest.approx(center, rel=1e-12)
    assert loss.slope(Y, z) == pytest.approx((right - left) / (2 * step), rel=1e-6)
    assert loss.curvature(Y, z) == pytest.approx((right - 2 * center + left) / step**2, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "offsets", "jumps"),
    [
        (lambda y, z: cp.abs(y - z) + cp.pos(z - y) + 3 * z + 1, [0], [3]),
        (lambda y, z: cp.pos(cp.abs(y - z) - 0.1), [-0.1, 0.1], [1, 1]),
        (lambda y, z: -cp.minimum(y - z, z - y + 2, 5), [-1], [2]),
        (lambda y, z: cp.norm(cp.vstack([z - y, 2 * (y - z)]), "inf", axis=0), [0], [4]),
        (lambda y, z: cp.norm(cp.vstack([3 * (z - y), 4 * (y - z)]), 2, axis=0), [0], [10]),
        (lambda y, z: cp.maximum(cp.abs(y - z), cp.square(y - z)), [-1, 0, 1], [1, 2, 1]),
        (lambda y, z: cp.pos(cp.exp(z - y) - 2), [np.log(2)], [2]),
        (lambda y, z: cp.pos(cp.square(1e3 * (z - y)) - 1), [-1e-3, 1e-3], [2e3, 2e3]),
    ],
)
def test_kinks_match_closed_forms(function, offsets, jumps):
    at, left, right = compile_function(function).kinked_part.stack_kinks(Y)
    assert at == pytest.approx(np.add.outer(offsets, Y), abs=1e-14)
    assert right - left == pytest.approx(np.outer(jumps, np.ones(len(Y))), rel=1e-6)


@pytest.mark.parametrize(
    ("function", "lower", "upper", "has_kinks"),
    [
        (lambda y, z: -cp.log(z - y), Y, np.inf, False),
        (lambda y, z: cp.inv_pos(1 - cp.square(1e3 * (z - y))), Y - 1e-3, Y + 1e-3, False),
        (lambda y, z: -cp.log(cp.log(2 * z)), 0.5, np.inf, False),
        (lambda y, z: cp.power(y - z, 3), -np.inf, Y, True),
        (lambda y, z: z - cp.multiply(MASK, cp.log(z)), 0, np.inf, True),
    ],
)
def test_domain_matches_closed_form(function, lower, upper, has_kinks):
    loss = compile_function(function)
    assert loss.score_bounds[0] == pytest.approx(lower, abs=1e-14)
    assert loss.score_bounds[1] == pytest.approx(upper, abs=1e-14)
    assert (loss.kinked_part is not None) == has_kinks


def test_selected_rows_keep_their_constants():
    loss = compile_function(lambda y, z: cp.multiply(MASK, cp.abs(y - z)) + cp.exp(z))
    index = np.array([2, 2, 1, 0])
    z = np.array([0.0, 3.0, 1.0, -1.0])
    expected = MASK[index] * np.abs(Y[index] - z) + np.exp(z)
    assert loss.select_rows(index).value(Y[index], z) == pytest.approx(expected)


def test_smoothed_kinks_stay_within_width():
    loss = compile_function(lambda y, z: cp.maximum(cp.abs(y - z), cp.square(y - z)))
    smoothed = loss.smooth_kinks(0.1)
    assert isinstance(smoothed, mr.SmoothLoss)
    for residual in (-2, -1, 0, 0.5):
        excess = smoothed.value(Y, Y + residual) - max(abs(residual), residual**2)
        assert (excess > -1e-9).all()
        assert (excess < 0.1).all()


def test_declared_methods_are_kept():
    declared = mr.CustomLoss(lambda y, z: cp.exp(z) - cp.multiply(y, z), np.exp, lambda y, z: y + z)
    loss = compile_loss(declared, Y)
    assert repr(loss) == repr(declared)
    assert loss.has_link
    assert loss.inverse_link(Y) == pytest.approx(np.exp(Y))
    assert loss.deviance(Y, Y) == pytest.approx(2 * Y)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, z: cp.exp(z) - y @ z,
        lambda y, z: cp.square(y - z[::-1]),
        lambda y, z: cp.abs(z - cp.mean(z)),
        lambda y, z: cp.square(cp.cumsum(z)),
        lambda y, z: cp.square(z) + cp.pos(cp.max(z) - 100),
    ],
)
def test_coupled_rows_are_rejected(function):
    with pytest.raises(ValueError, match=r"CustomLoss\(<lambda> on line \d+\) is not elementwise"):
        compile_function(function)


def test_empty_domain_is_rejected():
    with pytest.raises(ValueError, match=r"domain of CustomLoss.* is empty .* row 1"):
        compile_function(lambda y, z: -cp.log(z - y) - cp.log(0.75 - z))


def test_unset_parameter_is_rejected():
    with pytest.raises(ValueError, match=r"CustomLoss.* has the parameter shift"):
        compile_function(lambda y, z: cp.square(z - cp.Parameter(name="shift")))


def test_row_blocks_have_independent_kink_counts():
    y = np.linspace(-3, 1, 5000)
    loss = compile_loss(mr.CustomLoss(lambda y, z: cp.pos(cp.square(z) - y)), y)
    at, left, right = loss.kinked_part.stack_kinks(y)
    assert ((left < right) == (y > 0)).all()
    assert at[1, y > 0] == pytest.approx(np.sqrt(y[y > 0]))
