"""Declared terms that use every operation of an expression graph, on a 3 × 3 argument."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine import wraps
from cvxpy.transforms import indicator
from cvxpy.transforms.partial_optimize import partial_optimize

from mrmtl_cvx.modeling.indicators import remove_indicators

MATRIX = np.array([[2.0, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])
WEIGHTS = np.array([0.5, 0.3, 0.2])


def minimize_partially(W):
    B = cp.Variable(W.shape)
    return partial_optimize(cp.Problem(cp.Minimize(cp.norm1(W - B)), [cp.abs(B) <= 0.2]), [B])


def maximize_partially(W):
    B = cp.Variable(3)
    return -partial_optimize(cp.Problem(cp.Maximize(cp.sum(B)), [W[0] >= B, B <= 1]), [B])


def use_perspective(W):
    x = cp.Variable(3)
    s = cp.Variable(nonneg=True)
    return cp.perspective(cp.sum_squares(x), s) + s + indicator([x == W[0]])


def use_support_function(W):
    x = cp.Variable(3)
    return cp.suppfunc(x, [cp.norm(x) <= 1, x >= -0.5])(W[1])


def use_variable_attributes(W):
    P = cp.Variable((3, 3), PSD=True)
    B = cp.Variable((3, 3), bounds=[-np.inf, np.full((3, 3), 0.1)])
    S = cp.Variable((3, 3), sparsity=([0, 1], [1, 2]))
    return cp.trace(P) + cp.sum_squares(W - P - B - S)


def use_complex_variable(W):
    u = cp.Variable(complex=True)
    return cp.abs(u - W[0, 0]) + cp.imag(cp.conj(u)) / 2 + cp.real(u) / 2


def use_cones(W):
    t = cp.Variable(6)
    cones = [
        cp.SOC(t[:3], W, axis=1),
        cp.RSOC(t[3], cp.Constant(1), W[0]),
        cp.ExpCone(W[0, 0], 1, t[4]),
        cp.PowCone3D(t[5], 1, W[1, 1], 0.3),
        cp.PowConeND(t[:3], W[2, 2], WEIGHTS),
        cp.NonNeg(t - 0.1),
    ]
    return cp.sum(t) + indicator(cones)


def use_entropy_cones(W):
    t = cp.Variable(3)
    slack = cp.Variable()
    cones = [
        cp.RelEntrConeQuad(W[0], W[1], t, 2, 2),
        cp.Zero(slack - W[0, 0]),
    ]
    return cp.sum(t) + slack + indicator(cones)


PENALTIES = {
    "arithmetic": lambda W: cp.sum(cp.abs(1 - W / 2 + WEIGHTS - cp.multiply(WEIGHTS[:, None], W.T @ MATRIX))),
    "indices": lambda W: cp.norm1(W[::-1, 0] - W[[0, 2, 1], [1, 1, 0]]) + W[-1, 2] + cp.sum(W[MATRIX > 0.4]),
    "new_axes": lambda W: cp.norm1(W[:, None] - W[..., 0]) + cp.sum(cp.promote(W[0, 0], (2, 2))),
    "stacks": lambda W: cp.norm_inf(cp.concatenate([cp.vstack([W, W[0]]), cp.hstack([W, W]).T], axis=0)),
    "layout": lambda W: cp.norm1(cp.reshape(W, 9, "C")[:3] + cp.diag(W) + cp.vec(cp.upper_tri(W), "F")),
    "linear_maps": lambda W: cp.norm1(cp.kron(MATRIX, cp.diag(W[0], 1))) + cp.sum(cp.convolve(WEIGHTS, W[0])),
    "sparse": lambda W: cp.max(sp.csr_array(MATRIX) @ cp.cumsum(W, axis=1)) + cp.sum(cp.cummax(W, axis=1)),
    "broadcast": lambda W: (
        cp.sum(cp.maximum(cp.broadcast_to(W[0], (3, 3)), W, 0.4)) - cp.min(cp.minimum(W, 1))
    ),
    "complex": use_complex_variable,
    "logarithms": lambda W: -cp.sum(cp.log(W) + cp.log1p(W) + cp.entr(W)) + cp.sum(cp.rel_entr(W, 2)),
    "exponentials": lambda W: cp.sum(cp.exp(W) + cp.logistic(W) + cp.xexp(cp.abs(W)) + cp.kl_div(W, 2)),
    "powers": lambda W: cp.sum(cp.power(W, 1.5) + cp.inv_pos(W) - cp.power(W, 0.3, approx=False)),
    "norms": lambda W: cp.pnorm(W, 3) + cp.sum(cp.norm(W, axis=1)) + cp.pnorm(W[0], 1.7, approx=False),
    "reductions": lambda W: cp.sum(cp.log_sum_exp(W, axis=0, keepdims=True)) - cp.geo_mean(W[0], [1, 2, 0]),
    "order": lambda W: cp.sum_largest(W, 2.5) + cp.dotsort(W, WEIGHTS) + cp.cvar(W[0], 0.4),
    "huber": lambda W: cp.sum(cp.huber(W, 0.7)) + cp.huber(W[0, 0], 0.5, W[1, 1]),
    "quadratics": lambda W: cp.quad_form(W[0], MATRIX, True) + cp.quad_over_lin(W[1], W[2, 2]),
    "spectral": lambda W: cp.normNuc(W) + cp.sigma_max(W) + cp.lambda_max(W) + cp.lambda_sum_largest(W, 2),
    "inverses": lambda W: cp.tr_inv(W) + cp.matrix_frac(WEIGHTS, W) - cp.log_det(cp.hermitian_wrap(W)),
    "entropies": lambda W: (
        cp.quantum_rel_entr(cp.symmetric_wrap(W), np.eye(3), (2, 2))
        - cp.von_neumann_entr(cp.symmetric_wrap(W))
    ),
    "wraps": lambda W: (
        cp.square(wraps.nonneg_wrap(cp.max(W)))
        + cp.square(wraps.nonpos_wrap(-cp.max(W)))
        - cp.quad_form(W[0], wraps.nsd_wrap(-MATRIX))
        + cp.norm1(cp.skew_symmetric_wrap(W - W.T))
    ),
    "semidefinite": lambda W: indicator([W >> 0.1 * np.eye(3)]) + cp.trace(W),
    "partial_minimum": minimize_partially,
    "partial_maximum": maximize_partially,
    "perspective": use_perspective,
    "support_function": use_support_function,
    "variables": use_variable_attributes,
    "cones": use_cones,
    "entropy_cones": use_entropy_cones,
}
POINT = MATRIX + 0.1


def evaluate_penalty(function):
    """Return a penalty at `POINT`, as the optimum of a plain CVXPY problem."""
    W = cp.Variable((3, 3))
    constraints = [W == POINT]
    objective = cp.Minimize(remove_indicators(function(W), constraints))
    return cp.Problem(objective, constraints).solve("CLARABEL", canon_backend="SCIPY")
