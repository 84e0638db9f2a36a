"""`InfeasibleError` names an irreducible infeasible subset of the terms."""

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr

DATA = mr.datasets.make_curves(4, 3, 8, n_test_rows=0)
PROBLEM = mr.Problem(DATA.X, DATA.y, DATA.task)
INDICATOR = cp.transforms.indicator
REDUNDANT_TERMS = [mr.WeightBounds(upper=50), mr.EdgeBounds(upper=50), mr.L1(0.1)]

# In each list, every proper subset is feasible.
WEIGHT_CONFLICTS = {
    "bounds": [mr.WeightBounds(lower=1), mr.WeightBounds(upper=[None, 0, None])],
    "bounds and sum": [mr.WeightBounds(lower=1), mr.CustomConstraint(lambda W: cp.sum(W, axis=1) == 1)],
    "cycle": [mr.CustomConstraint(lambda W, t=t: W[t, 0] >= W[(t + 1) % 3, 0] + 1) for t in range(3)],
    "barrier": [mr.CustomPenalty(lambda W: -cp.sum(cp.log(W))), mr.WeightBounds(upper=0)],
    "domains": [
        mr.CustomPenalty(lambda W: INDICATOR([W >= 1])),
        mr.CustomPenalty(lambda W: -cp.sum(cp.sqrt(-W))),
    ],
    "scores": [mr.WeightBounds(-1, 1), mr.CustomConstraint(lambda z: z[0] >= 20, on="scores")],
}
GRAPH_CONFLICTS = {
    "edge": [mr.ForbidEdges([(0, 1)]), mr.EdgeBounds(lower=1, pairs=[(1, 0)])],
    "totals": [mr.TotalDegree(1), mr.TotalDegree(2)],
    "degree": [mr.DegreeBounds(upper=1), *(mr.EdgeBounds(lower=0.6, pairs=[(0, t)]) for t in (1, 2))],
    "star": [mr.ForbidEdges([(1, 2), (1, 3), (2, 3)]), mr.DegreeBounds(lower=1), mr.DegreeBounds(upper=2)],
    "log degree": [mr.LogDegree(1), mr.DegreeBounds(upper={2: 0})],
    "trace": [mr.TotalDegree(4), mr.CustomConstraint(lambda L: cp.trace(L) <= 1, on="L")],
    "single": [mr.CustomConstraint(lambda L: L[0, 1] >= 1, on="L")],
}
CONFLICTS = WEIGHT_CONFLICTS | GRAPH_CONFLICTS


def split_terms(terms):
    return {
        "constraints": [term for term in terms if isinstance(term, mr.Constraint)],
        "penalties": [term for term in terms if isinstance(term, mr.Penalty)],
    }


def assert_conflict(expected, function, *args, problem=PROBLEM, **options):
    problem = problem.replace(**split_terms([expected[0], *REDUNDANT_TERMS, *expected[1:]]))
    with pytest.raises(mr.InfeasibleError) as caught:
        function(problem, *args, **options)
    for argument in ("constraints", "penalties"):
        for index, term in enumerate(getattr(problem, argument)):
            assert (f"{argument}[{index}] = {term!r}" in str(caught.value)) == (term in expected)


@pytest.mark.parametrize("backend", ["fast", "cvxpy"])
@pytest.mark.parametrize("name", CONFLICTS)
def test_solve_names_conflict(name, backend):
    assert_conflict(CONFLICTS[name], mr.solve, backend=backend)


@pytest.mark.parametrize("backend", ["fast", "cvxpy"])
def test_steps_name_conflict(backend):
    assert_conflict(CONFLICTS["bounds and sum"], mr.w_step, np.zeros((4, 4)), backend=backend)
    assert_conflict(CONFLICTS["star"], mr.l_step, DATA.weights, backend=backend)


def test_checks_name_conflict():
    assert_conflict(CONFLICTS["edge"], mr.certify, DATA.weights, np.zeros((4, 4)))
    assert_conflict(CONFLICTS["bounds"], mr.cross_check)


def test_conflict_with_infinite_gamma0():
    problem = PROBLEM.replace(gamma0=np.inf, prior=mr.EdgeList([(0, 1)]))
    assert_conflict(CONFLICTS["log degree"], mr.solve, problem=problem)


@pytest.mark.parametrize(
    "term", [mr.DegreeBounds(lower=1), mr.CustomConstraint(lambda L: cp.trace(L) >= 1, on="L")]
)
def test_conflict_with_one_task(term):
    assert_conflict([term], mr.solve, problem=PROBLEM.replace(task=0 * DATA.task))


def test_conflict_with_loss_domain():
    loss = mr.CustomLoss(lambda y, z: z - cp.log(z))
    problem = PROBLEM.replace(X=np.abs(DATA.X), loss=loss)
    assert_conflict([mr.WeightBounds(upper=-1)], mr.solve, problem=problem)


@pytest.mark.parametrize("estimator", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
@pytest.mark.parametrize("name", ["bounds", "bounds and sum", "degree", "trace"])
def test_estimators_name_conflict(name, estimator):
    model = estimator(0, constraints=[mr.WeightBounds(upper=50), *CONFLICTS[name]])
    with pytest.raises(mr.InfeasibleError) as caught:
        model.fit(np.c_[DATA.task, DATA.X], DATA.y)
    assert "constraints[0]" not in str(caught.value)
    for index, term in enumerate(CONFLICTS[name], 1):
        assert f"constraints[{index}] = {type(term).__name__}" in str(caught.value)


def test_conflict_below_solver_tolerance():
    assert_conflict([mr.WeightBounds(lower=1e-11), mr.WeightBounds(upper=0)], mr.solve)


def test_indicator_beside_feasible_constraint():
    penalty = mr.CustomPenalty(lambda W: INDICATOR([W >= 0]))
    fit = mr.solve(PROBLEM.replace(penalties=[penalty], constraints=[mr.WeightBounds(upper=1)]), n_starts=1)
    expected = mr.solve(PROBLEM.replace(constraints=[mr.WeightBounds(0, 1)]), n_starts=1)
    np.testing.assert_allclose(fit.weights, expected.weights, atol=1e-5)
