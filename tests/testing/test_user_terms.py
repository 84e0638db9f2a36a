"""Verdicts on a user's terms. The CVXPY expression defines a term, whatever its NumPy methods compute."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx import testing

CASE = testing.get_case("squared")
PROBLEM = CASE.problem


class PositiveL1(mr.L1):
    """Its inherited NumPy methods are those of another penalty."""

    def cvxpy(self, variable):
        return self.strength * cp.sum(cp.pos(variable))


class WrongValueL1(mr.L1):
    def value(self, point):
        return 0.0

    def prox(self, W, step):
        return W


class DoubledSquared(mr.Squared):
    """Its inherited NumPy methods are those of another loss."""

    def cvxpy(self, y, z):
        return 2 * cp.square(y - z)


class WrongSlopeHuber(mr.Huber):
    def slope(self, y, z):
        return 2 * (z - y)


class HalvedBounds(mr.WeightBounds):
    def cvxpy(self, variable, tasks):
        return [variable <= self.upper / 2]


# The changes to the problem, then the same terms in CVXPY: a loss of the residuals, and a term on (W, z).
WEIGHT_TERMS = {
    "custom loss": (
        {"loss": mr.CustomLoss(lambda y, z: cp.square(y - z) + cp.pos(y - z))},
        {"loss": lambda r: cp.square(r) + cp.pos(r)},
    ),
    "loss subclass": ({"loss": DoubledSquared()}, {"loss": lambda r: 2 * cp.square(r)}),
    "wrong slope": ({"loss": WrongSlopeHuber(0.5)}, {"loss": lambda r: cp.huber(r, 0.5)}),
    "custom penalty": (
        {"penalties": [mr.CustomPenalty(lambda W: cp.sum(cp.abs(cp.diff(W))))]},
        {"penalty": lambda W, z: cp.sum(cp.abs(W[1:] - W[:-1]))},
    ),
    "penalty on scores": (
        {"penalties": [mr.CustomPenalty(lambda z: 3 * cp.max(z), on="scores")]},
        {"penalty": lambda W, z: 3 * cp.max(z)},
    ),
    "penalty subclass": ({"penalties": [PositiveL1(4.0)]}, {"penalty": lambda W, z: 4 * cp.sum(cp.pos(W))}),
    "wrong prox": ({"penalties": [WrongValueL1(4.0)]}, {"penalty": lambda W, z: 4 * cp.sum(cp.abs(W))}),
    "custom constraint": (
        {"constraints": [mr.CustomConstraint(lambda W: [cp.sum(W, axis=1) == 1])]},
        {"constrain": lambda W: [cp.sum(W, axis=1) == 1]},
    ),
    "constraint subclass": ({"constraints": [HalvedBounds(upper=0.2)]}, {"constrain": lambda W: [W <= 0.1]}),
}


def regularize_mrmtl(W):
    return cp.sum_squares(W) + sum(
        PROBLEM.gamma * cp.quad_form(column, cp.psd_wrap(CASE.given_L)) for column in W.T
    )


def regularize_clustered(W):
    """With k equal to the number of tasks, M = I and the penalty of cCMTL is a ridge of weight ρη."""
    return 0.6 * cp.sum_squares(W)


def solve_weights(
    regularize, loss=cp.square, penalty=lambda W, z: 0, constrain=lambda W: [], intercept=False
):
    W = cp.Variable((4, 3))
    intercepts = cp.Variable(4)
    rows = PROBLEM.task - 1
    z = cp.sum(cp.multiply(PROBLEM.X, W[rows]), axis=1) + intercepts[rows]
    objective = PROBLEM.C * cp.sum(loss(PROBLEM.y - z)) + regularize(W) + penalty(W, z)
    constraints = constrain(W) if intercept else [*constrain(W), intercepts == 0]
    cp.Problem(cp.Minimize(objective), constraints).solve("SCS", eps=1e-11)
    return W.value, intercepts.value


@pytest.mark.parametrize("name", WEIGHT_TERMS)
def test_w_step(name):
    changes, terms = WEIGHT_TERMS[name]
    problem = PROBLEM.replace(**changes)
    W, _ = solve_weights(regularize_mrmtl, **terms)
    testing.assert_w_step(problem, CASE.given_L, W)
    assert testing.judge_w_step(problem, CASE.given_L, 1.001 * W).diagnoses == (
        "W is 1.001 times the right W",
    )
    assert not testing.judge_w_step(problem, CASE.given_L, CASE.expected_W).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHT_TERMS)
def test_clustered(name):
    changes, terms = WEIGHT_TERMS[name]
    problem = PROBLEM.replace(**changes)
    W, _ = solve_weights(regularize_clustered, **terms)
    testing.assert_clustered(problem, W, 4, 1.5, 0.4)
    assert not testing.judge_clustered(problem, 1.001 * W, 4, 1.5, 0.4).ok


@pytest.mark.parametrize("name", ["custom loss", "wrong slope", "penalty on scores"])
def test_intercepts(name):
    changes, terms = WEIGHT_TERMS[name]
    problem = PROBLEM.replace(**changes, intercept=True)
    W, intercepts = solve_weights(regularize_mrmtl, **terms, intercept=True)
    testing.assert_w_step(problem, CASE.given_L, W, intercepts)
    assert not testing.judge_w_step(problem, CASE.given_L, W, intercepts + 0.01).ok


def test_inherited_methods_do_not_define_the_optimum():
    problem = PROBLEM.replace(penalties=[PositiveL1(4.0)])
    W, _ = solve_weights(regularize_mrmtl, **WEIGHT_TERMS["wrong prox"][1])
    (diagnosis,) = testing.judge_w_step(problem, CASE.given_L, W).diagnoses
    assert diagnosis.kind == "unexplained"


@pytest.mark.slow
def test_factor_on_custom_penalty():
    changes, terms = WEIGHT_TERMS["custom penalty"]
    W, _ = solve_weights(regularize_mrmtl, penalty=lambda W, z: 1.3 * terms["penalty"](W, z))
    (diagnosis,) = testing.judge_w_step(PROBLEM.replace(**changes), CASE.given_L, W).diagnoses
    assert diagnosis.endswith("exact for penalty x 1.3")


@pytest.mark.slow
def test_l_step_and_fit():
    problem = PROBLEM.replace(
        constraints=[mr.CustomConstraint(lambda L: [L[0, 0] <= 0.3], on="L")],
        penalties=[mr.CustomPenalty(lambda L: 0.2 * cp.trace(L), on="L"), PositiveL1(4.0)],
    )

    def solve_graph(W):
        L = cp.Variable((4, 4), symmetric=True)
        cost = cp.trace(W.T @ L @ W) + PROBLEM.gamma0 / 2 * cp.sum_squares(L - 4 * np.eye(4) + 1)
        constraints = [cp.sum(L, axis=1) == 0, cp.upper_tri(L) <= 0, L[0, 0] <= 0.3]
        cp.Problem(cp.Minimize(PROBLEM.gamma * cost + 0.2 * cp.trace(L)), constraints).solve("SCS", eps=1e-11)
        return L.value

    testing.assert_l_step(problem, CASE.given_W, solve_graph(CASE.given_W))
    assert not testing.judge_l_step(problem, CASE.given_W, CASE.expected_L).ok
    W = mr.solve(problem, n_starts=1, tol=1e-8).weights
    testing.assert_stationary(problem, W, solve_graph(W))
    assert not testing.judge_stationary(problem, 1.001 * W, solve_graph(W)).ok


@pytest.mark.parametrize("loss", [DoubledSquared(), WrongSlopeHuber(0.5)], ids=repr)
def test_check_loss_rejects_inconsistent_subclass(loss):
    with pytest.raises(testing.WrongAnswer, match="does not conform"):
        testing.check_loss(loss)


def test_check_w_step_with_custom_loss():
    def solve_with(factor):
        loss = mr.CustomLoss(lambda y, z: factor * cp.square(y - z))
        return lambda problem, L: mr.w_step(problem.replace(loss=loss), L)

    options = {"where": lambda case: case.name in ("squared", "l1", "intercepts"), "n_random": 0}
    testing.check_w_step(solve_with(1), "squared", **options)
    with pytest.raises(testing.WrongAnswer, match="doubled"):
        testing.check_w_step(solve_with(2), "squared", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "term_type", "method"),
    [
        ("huber", mr.Huber, "slope"),
        ("logistic-intercepts", mr.Logistic, "slope"),
        ("intercepts", mr.Squared, "value"),
    ],
)
def test_faulty_builtin_method(name, term_type, method, monkeypatch):
    case = testing.get_case(name)
    problem = case.problem
    intercepts = problem.best_intercepts(case.expected_W)
    model = mr.clustered_model(problem, 2)
    model.problem.solve("SCS", eps=1e-10)
    original = getattr(term_type, method)
    monkeypatch.setattr(term_type, method, lambda self, y, z: 1.002 * original(self, y, z) + 0.002)
    testing.assert_w_step(problem, case.given_L, case.expected_W, intercepts)
    testing.assert_clustered(problem, model.variable.value, 2)
    assert not testing.judge_w_step(problem, case.given_L, 1.001 * case.expected_W).ok
    assert not testing.judge_clustered(problem, 1.001 * model.variable.value, 2).ok


def test_early_stop_with_custom_loss():
    problem = PROBLEM.replace(loss=mr.CustomLoss(lambda y, z: cp.square(y - z)))
    A = np.array([np.kron(PROBLEM.tasks == t, x) for t, x in zip(PROBLEM.task, PROBLEM.X)])
    H = PROBLEM.C * A.T @ A + np.kron(np.eye(4) + PROBLEM.gamma * CASE.given_L, np.eye(3))
    w = np.zeros(12)
    for _ in range(5):
        w -= 0.01 * (H @ w - PROBLEM.C * A.T @ PROBLEM.y)
    (diagnosis,) = testing.judge_w_step(problem, CASE.given_L, w.reshape(4, 3)).diagnoses
    assert diagnosis.kind == "early_stop"
    assert diagnosis.endswith("after 5 steps")
