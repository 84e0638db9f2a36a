"""Problems from `from_shared`, against the same rows stacked into an ordinary problem."""

import pickle
import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from mrmtl_cvx.optimization.fast.group_lasso import GroupLassoSolver
from mrmtl_cvx.optimization.interface import Options

LABELS = ["d", "a", "c", "b"]


def make_shared_problem(seed, row_count=30, feature_count=5, layout="complete", **settings):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count)) + 1
    Y = X[:, :3] @ rng.normal(size=(3, 4)) + rng.normal(size=(row_count, 4))
    if settings.get("loss") in ("logistic", "hinge"):
        Y = np.sign(Y - np.median(Y, axis=0))
    if layout == "missing":
        Y[rng.random(Y.shape) < 0.3] = np.nan
    elif layout == "row_weights":
        settings |= {"sample_weight": rng.integers(0, 3, row_count), "offset": rng.normal(size=Y.shape)}
    elif layout == "cell_weights":
        settings["sample_weight"] = rng.random(Y.shape)
    elif layout == "collinear":
        X[:, 1] = X[:, 0]
    elif layout == "sparse":
        X = sp.csr_array(X * (X > 1))
    return mr.Problem.from_shared(X, Y, LABELS, **settings)


def stack_rows(problem):
    return problem.replace(X=problem.X)


SETTINGS = [
    {},
    {"intercept": True},
    {"loss": "logistic", "intercept": True},
    {"loss": "hinge"},
    {"penalties": [mr.L21(20)], "intercept": True},
    {"penalties": [mr.L21(20)], "gamma": 0, "feature_count": 80},
    {"penalties": [mr.L1(3)], "feature_count": 80},
    {"constraints": [mr.CustomConstraint(lambda W: cp.sum(W, axis=1) == 1)]},
]


@pytest.mark.parametrize(
    "layout", ["complete", "missing", "row_weights", "cell_weights", "collinear", "sparse"]
)
@pytest.mark.parametrize("index", range(len(SETTINGS)))
def test_fit_is_certified_on_stacked_rows(index, layout):
    problem = make_shared_problem(index, layout=layout, gamma0=20, **SETTINGS[index])
    fit = mr.solve(problem, n_starts=1)
    stacked = stack_rows(problem)
    certificate = mr.certify(stacked, fit.weights, fit.laplacian, intercepts=fit.intercepts)
    assert fit.certificate.proven and certificate.proven
    assert fit.certificate.is_global == certificate.is_global
    assert fit.objective == pytest.approx(stacked.objective(fit.weights, fit.graph), rel=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_group_lasso_newton_matches_reference(seed):
    rng = np.random.default_rng(seed)
    problem = make_shared_problem(
        seed,
        row_count=rng.choice([6, 40]),
        feature_count=rng.choice([4, 20]),
        layout=rng.choice(["complete", "row_weights", "collinear"]),
        gamma=rng.choice([0, 5]),
        prior=mr.Chain(),
        intercept=bool(seed % 2),
        penalties=[mr.L21(10 ** rng.uniform(-1, 2))],
    )
    solver = GroupLassoSolver(problem, Options())
    W = solver.solve_subproblem(problem.prior_graph)
    assert "general_solver" not in vars(solver)
    np.testing.assert_allclose(W, mr.w_step(stack_rows(problem), problem.prior_graph, "cvxpy"), atol=1e-6)


def test_features_are_stored_once():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 60))
    Y = rng.normal(size=(500, 40))
    mr.solve(
        mr.Problem.from_shared(X[:200], Y[:200, :2], intercept=True)
    )  # Imports are not the fit's memory.
    tracemalloc.start()
    fit = mr.solve(mr.Problem.from_shared(X, Y, intercept=True).replace(y=Y.T.ravel() + 1), n_starts=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.certificate.proven
    assert peak < 40 * X.nbytes


def test_shared_problem_is_saved_and_pickled(tmp_path):
    fit = mr.solve(make_shared_problem(0, layout="missing"))
    mr.save(fit, tmp_path / "fit.npz", data=True)
    for loaded in (mr.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit))):
        assert loaded.problem.objective(fit.weights, fit.graph) == pytest.approx(fit.objective)
