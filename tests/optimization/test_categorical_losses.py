"""Multinomial and ordinal problems, whose losses are not elementwise."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main
from mrmtl_cvx.modeling.terms import ordinal
from mrmtl_cvx.optimization.definitions import define_problem
from tests.helpers.reference_solutions import build_complete_laplacian, compute_relative_error

NAMES = ["multinomial", "ordinal"]
TERMS = {
    "none": {},
    "l1": {"penalties": [mr.L1(1.0)]},
    "trace norm": {"penalties": [mr.TraceNorm(1.0)]},
    "bounds": {"constraints": [mr.WeightBounds(-0.2, 0.3), mr.DegreeBounds(upper=2)]},
    "custom": {"constraints": [mr.CustomConstraint(lambda W: cp.norm(W, axis=1) <= 0.5)]},
}


def make_rows(task_count=4, row_count=12, feature_count=3):
    """Return X, four classes and shuffled tasks of unequal sizes."""
    rng = np.random.default_rng(0)
    task = rng.integers(task_count, size=task_count * row_count)
    X = rng.normal(size=(len(task), feature_count))
    scores = X[:, 0] + X[:, 1] * (task % 2) + rng.logistic(size=len(task))
    return X, np.digitize(scores, [-1, 0, 1.5]), task


def build_problem(name, X, y, task, **settings):
    if name == "multinomial":
        return mr.Problem.from_classes(X, y, task, **settings)
    return mr.Problem(X, y, task, name, **settings)


def test_single_task_matches_scikit_learn():
    X, y, task = make_rows(1, 80)
    weight = np.arange(80) % 3
    labels = np.array(list("dcba"))[y]
    fit = mr.solve(mr.Problem.from_classes(X, labels, task, C=3, sample_weight=weight), tol=1e-8)
    expected = LogisticRegression(alpha=2 / 3, fit_intercept=False, solver="newton-cg", tol=1e-12)
    np.testing.assert_allclose(fit.weights.reshape(4, 3), expected.fit(X, labels, weight).coef_, atol=1e-7)
    np.testing.assert_allclose(fit.predict(X, 0), expected.predict_proba(X), atol=1e-7)


def test_single_task_matches_statsmodels():
    X, y, task = make_rows(1, 80)
    problem = mr.Problem(X, y, task, "ordinal", C=1e7)
    fit = mr.solve(problem)
    model = OrderedModel(y, X, distr="logit")
    expected = model.fit(method="newton", disp=False).params
    thresholds = fit.loss.thresholds
    np.testing.assert_allclose(fit.weights[0], expected[:3], atol=1e-5)
    np.testing.assert_allclose(fit.predict(X, 0), model.predict(expected), atol=1e-5)
    np.testing.assert_allclose(thresholds, model.transform_threshold_params(expected)[1:-1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("name", NAMES)
def test_backends_agree(name, terms):
    X, y, task = make_rows()
    rng = np.random.default_rng(1)
    offset = rng.normal(size=(len(y), 4) if name == "multinomial" else len(y))
    weight = rng.integers(0, 4, len(y))
    problem = build_problem(
        name, sp.csr_array(X), y, task, offset=offset, sample_weight=weight, **TERMS[terms]
    )
    fast, reference = (mr.solve(problem, backend, n_starts=1) for backend in ("fast", "cvxpy"))
    assert fast.certificate.ok and fast.certificate.proven
    assert reference.certificate.ok and reference.certificate.proven
    assert compute_relative_error(fast.weights, reference.weights) < 1e-5
    assert not mr.certify(problem, 1.0001 * fast.weights, fast.laplacian).weights.ok


@pytest.mark.parametrize("transform", [define_problem, mr.Problem.replace], ids=["definition", "fast"])
@pytest.mark.parametrize("name", [*NAMES, mr.Ordinal([-1, 0, 2])], ids=str)
def test_derivatives_match_expression(name, transform):
    problem = transform(build_problem(name, *make_rows(), sample_weight=1 + np.arange(48) % 3))
    loss = problem.loss
    y = problem.y
    weight = problem.sample_weight
    z, direction = np.random.default_rng(1).normal(size=(2, len(y)))
    expected = cp.Problem(cp.Minimize(weight @ loss.cvxpy(y, cp.Constant(z)))).solve("CLARABEL")
    assert weight @ loss.value(y, z) == pytest.approx(expected, rel=1e-7)

    def differentiate_along(function):
        return weight * (function(y, z + 1e-5 * direction) - function(y, z - 1e-5 * direction)) / 2e-5

    assert weight * loss.slope(y, z) @ direction == pytest.approx(differentiate_along(loss.value).sum())
    coupling = loss.build_coupling(y, z, weight)
    product = weight * loss.curvature(y, z) * direction + (coupling.apply(direction) if coupling else 0)
    np.testing.assert_allclose(product, differentiate_along(loss.slope), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_fault_in_fast_slope_is_detected(name, monkeypatch):
    problem = build_problem(name, *make_rows())
    L = build_complete_laplacian(4)
    expected = mr.w_step(problem, L)
    slope = type(problem.loss).slope
    monkeypatch.setattr(type(problem.loss), "slope", lambda self, y, z: 1.002 * slope(self, y, z))
    with pytest.raises(mr.SolverError, match="failed its certificate"):
        mr.w_step(problem, L, "fast")
    assert compute_relative_error(mr.w_step(problem, L, "cvxpy"), expected) < 2e-6


def test_wrong_thresholds_are_not_certified(monkeypatch):
    problem = build_problem("ordinal", *make_rows())
    solve_thresholds = ordinal.Ordinal._solve_thresholds
    monkeypatch.setattr(ordinal.Ordinal, "_solve_thresholds", lambda *args: solve_thresholds(*args) + 1e-7)
    with pytest.raises(mr.SolverError):
        mr.w_step(problem, build_complete_laplacian(4), "fast")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("shape", "density", "settings"),
    [
        ((30, 150, 5), 1, {}),
        ((4, 60, 400), 0.02, {}),
        ((4, 40, 60), 1, {"penalties": [mr.L21(6.0)]}),
        ((4, 5, 8), 1, {"C": 1e5}),
    ],
    ids=["tall", "sparse", "working set", "separable"],
)
def test_large_problem_is_certified(name, shape, density, settings):
    X, y, task = make_rows(*shape)
    if density < 1:
        X = sp.csr_array(X * (np.random.default_rng(1).random(X.shape) < density))
    assert mr.solve(build_problem(name, X, y, task, **settings), n_starts=1).certificate.ok


def test_class_without_weight_is_ignored():
    X, y, task = make_rows()
    is_kept = y != 1
    weighted = mr.solve(mr.Problem(X, y + 1, task, "ordinal", sample_weight=is_kept))
    expected = mr.solve(mr.Problem(X[is_kept], np.maximum(y[is_kept] - 1, 0), task[is_kept], "ordinal"))
    assert compute_relative_error(weighted.weights, expected.weights) < 1e-6


def test_given_thresholds_allow_intercepts():
    problem = mr.Problem(*make_rows(), mr.Ordinal([-1, 0, 2]), intercept=True)
    fast, reference = (mr.solve(problem, backend, n_starts=1) for backend in ("fast", "cvxpy"))
    assert fast.certificate.ok
    np.testing.assert_allclose(fast.intercepts, reference.intercepts, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_saved_fit_is_certified(name, tmp_path):
    fit = mr.solve(build_problem(name, *make_rows(), sample_weight=np.arange(48) % 3))
    mr.save(fit, tmp_path / "fit.npz", data=True)
    loaded = mr.load(tmp_path / "fit.npz")
    assert mr.certify(loaded.problem, loaded.weights, loaded.laplacian).ok
    assert main(["verify", str(tmp_path / "fit.npz")]) == 0
    mr.save(fit, tmp_path / "fit.npz")
    X, _, task = make_rows()
    np.testing.assert_array_equal(mr.load(tmp_path / "fit.npz").predict(X, task), fit.predict(X, task))


@pytest.mark.parametrize("name", NAMES)
def test_oracle_diagnoses_doubled_loss(name):
    case = mr.testing.get_case(name)
    W = mr.w_step(case.problem.replace(C=2 * case.problem.C), case.given_L)
    assert "loss x 2" in mr.testing.judge_w_step(case.problem, case.given_L, W).diagnoses[0]
    with pytest.raises(ValueError, match="one score per row"):
        mr.testing.check_loss(name)


def test_invalid_problems():
    X, y, task = make_rows()
    for name in NAMES:
        with pytest.raises(ValueError, match="intercept=True is not identifiable"):
            build_problem(name, X, y, task, intercept=True)
        with pytest.raises(ValueError, match=r"two (or more )?classes"):
            build_problem(name, X, 0 * y, task)
    for targets in (y, np.where(y > 0, 1, -1)):
        with pytest.raises(ValueError, match=r"Problem\.from_classes"):
            mr.Problem(X, targets, task, "multinomial")
    with pytest.raises(ValueError, match=r"class index .* row 0 is"):
        mr.Problem(X, y + 0.5, task, "ordinal")
    with pytest.raises(ValueError, match="increasing"):
        mr.Ordinal([1, 0])
