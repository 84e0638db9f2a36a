"""Fits with declared terms in model files and case files, `mrmtl verify`, and the NumPy-only checker."""

import json
import runpy
import subprocess
import sys
import zipfile
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.cli import main
from mrmtl_cvx.io.model_file import compute_digest
from tests.helpers import ROOT

SCRIPT = ROOT / "examples" / "check_fit.py"
check_file = runpy.run_path(SCRIPT)["check_file"]

DATA = mr.datasets.make_curves(n_tasks=5, n_features=3, n_rows=8)
BASE = mr.Problem(DATA.X, DATA.y, DATA.task)
SIGNS = np.where(DATA.y > np.median(DATA.y), 1.0, -1.0)
COUNTS = np.round(np.exp(DATA.y / 4))
IS_MARKED = np.arange(BASE.n_rows) % 3 == 0


def penalize_dirty_model(W):
    shared = cp.Variable(W.shape)
    return cp.sum(cp.norm(shared, axis=0)) + 0.6 * cp.norm1(W - shared)


def share_variable():
    level = cp.Variable()
    return [mr.CustomConstraint(lambda W: W[0] <= level), mr.CustomConstraint(lambda W: W[1] >= level)]


def compute_censored_loss(y, z):
    return cp.square(cp.pos(y - z)) + cp.multiply(~IS_MARKED, cp.square(cp.neg(y - z)))


VARIANTS = {
    "plain": {},
    "huber": {"loss": mr.Huber(0.5), "intercept": True, "X": sp.csr_array(DATA.X), "offset": SIGNS},
    "logistic": {"loss": "logistic", "y": SIGNS, "prior": mr.Chain(), "sample_weight": 1.0 + IS_MARKED},
    "squared_hinge": {"loss": "squared_hinge", "y": SIGNS, "gamma0": np.inf},
    "binomial": {"loss": "binomial", "y": (SIGNS + 2) / 4, "gamma": 0},
    "poisson": {"loss": "poisson", "y": COUNTS},
    "gamma": {"loss": "gamma", "y": COUNTS + 0.5},
    "tweedie": {"loss": mr.Tweedie(1.2), "y": COUNTS},
    "negative_binomial": {"loss": mr.NegativeBinomial(0.3), "y": COUNTS},
    "expectile": {"loss": mr.Expectile(0.8)},
    "quantile": {"loss": mr.Quantile(0.3), "intercept": True},
    "built_in": {"penalties": [mr.TraceNorm(1), mr.L1(0.2)], "constraints": [mr.DegreeBounds(lower=3)]},
    "dirty": {"penalties": [mr.CustomPenalty(penalize_dirty_model)], "intercept": True},
    "shared_variable": {"constraints": share_variable()},
    "connected": {"constraints": [mr.CustomConstraint(lambda L: L + 0.8 >> 4 * np.eye(5), on="L")]},
    "censored": {"loss": mr.CustomLoss(compute_censored_loss)},
    "cvar": {
        "loss": None,
        "penalties": [mr.CustomPenalty(lambda z: 20 * cp.cvar(cp.abs(z - DATA.y), 0.7), on="scores")],
    },
}
EXPONENTIAL_VARIANTS = {
    "log_det": {"penalties": [mr.CustomPenalty(lambda L: -cp.log_det(L + 0.2), on="L")]},
    "link": {"y": COUNTS, "loss": mr.CustomLoss(lambda y, z: cp.exp(z) - cp.multiply(y, z), np.exp)},
}


@cache
def solve_variant(name):
    return mr.solve(BASE.replace(**(VARIANTS | EXPONENTIAL_VARIANTS)[name]), n_starts=1)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "fit.npz")


def edit_file(path, edit, update_digest):
    """Apply `edit(manifest, arrays)`. With `update_digest`, only the mathematics can reveal it."""
    with np.load(path) as archive:
        arrays = dict(archive)
    manifest = json.loads(arrays.pop("manifest.json"))
    edit(manifest, arrays)
    if update_digest:
        del manifest["digest"]
        manifest["digest"] = compute_digest(manifest, arrays.items())
    np.savez(path, **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))


@pytest.mark.parametrize("name", [*VARIANTS, *EXPONENTIAL_VARIANTS])
def test_saved_variant_is_verified(name, path, capsys):
    fit = solve_variant(name)
    mr.save(fit, path, data=True)
    assert main(["verify", path]) == 0
    output = capsys.readouterr().out
    assert fit.problem.format_formula() in output
    assert "proof of W" in output and f"cvxpy {cp.__version__}" in output
    assert check_file(path) == (0 if name in VARIANTS else 3)
    assert ("cannot check" in capsys.readouterr().out) == (name not in VARIANTS)

    loaded = mr.load(path)
    np.testing.assert_allclose(loaded.predict(DATA.X, DATA.task), fit.predict(DATA.X, DATA.task))
    np.testing.assert_allclose(mr.w_step(loaded.problem, fit.graph), fit.weights, atol=2e-5)


@pytest.mark.parametrize("update_digest", [False, True])
@pytest.mark.parametrize(
    ("name", "array_name"),
    [
        *(
            ("plain", name)
            for name in ("model.weights", "model.rows.y", "model.graph.weight", "proof.L.dual")
        ),
        *(("dirty", name) for name in ("model.weights", "model.rows.X", "proof.W.dual", "proof.W.program.c")),
        *(("connected", name) for name in ("proof.L.dual", "proof.L.primal", "proof.L.program.b")),
        ("logistic", "proof.prior.weight"),
    ],
)
def test_altered_file_is_rejected(name, array_name, update_digest, path):
    def scale_largest_entry(manifest, arrays):
        array = arrays[array_name]
        array.flat[np.abs(array).argmax()] *= 1.001

    mr.save(solve_variant(name), path, data=True)
    edit_file(path, scale_largest_entry, update_digest)
    assert main(["verify", path]) == 1
    assert check_file(path) == 1


def test_altered_term_is_rejected(path, capsys):
    def change_strength(manifest, arrays):
        nodes = manifest["model"]["settings"]["penalties"]["items"][0]["nodes"]
        next(node for node in nodes if node.get("value") == 0.6)["value"] = 0.5

    mr.save(solve_variant("dirty"), path, data=True)
    edit_file(path, change_strength, update_digest=True)
    assert main(["verify", path]) == 1
    assert "0.5 · norm1(W - u1)" in capsys.readouterr().out


def test_optimum_on_boundary_of_domain(path):
    loss = mr.CustomLoss(lambda y, z: cp.square(y - z) + cp.power(z + 0.3, 1.5))
    fit = mr.solve(BASE.replace(loss=loss), n_starts=1)
    assert fit.problem.scores(fit.weights).min() == pytest.approx(-0.3)
    mr.save(fit, path, data=True)
    assert main(["verify", path]) == 0


def test_datum_without_effect_is_covered_by_digest(path):
    mr.save(mr.solve(BASE.replace(sample_weight=1.0 - IS_MARKED), n_starts=1), path, data=True)
    edit_file(path, lambda manifest, arrays: arrays["model.rows.y"].put(0, 7), update_digest=False)
    assert main(["verify", path]) == 1
    assert check_file(path) == 1


def test_checker_imports_only_numpy(path):
    mr.save(solve_variant("dirty"), path, data=True)
    result = subprocess.run(
        [sys.executable, "-X", "importtime", SCRIPT, path], capture_output=True, text=True
    )
    assert result.returncode == 0 and result.stdout.count(": ok") == 2
    assert not any(name in result.stderr for name in ("scipy", "cvxpy", "mrmtl_cvx."))


def test_file_holds_values_from_time_of_fit(path):
    radius = cp.Parameter(value=0.5)
    fit = mr.solve(BASE.replace(constraints=[mr.CustomConstraint(lambda W: cp.abs(W) <= radius)]), n_starts=1)
    radius.value = 9.0
    mr.save(fit, path, data=True)
    assert "abs(W) ≤ 0.5" in mr.load(path).problem.format_formula()
    assert main(["verify", path]) == 0


def test_declared_terms_need_data_flag(path):
    """The constants of a term can be training rows."""
    mr.save(solve_variant("cvar"), path, data=True)
    for fit in (solve_variant("cvar"), mr.load(path)):
        with pytest.raises(TypeError, match="data=True"):
            mr.save(fit, path)


def test_own_prior_is_saved_as_laplacian(path):
    class Path(mr.Prior):
        def graph(self, tasks):
            return mr.Chain().graph(tasks)

    mr.save(mr.solve(BASE.replace(prior=Path()), n_starts=1), path, data=True)
    assert np.array_equal(mr.load(path).problem.prior.diagonal(), [1, 2, 2, 2, 1])
    assert main(["verify", path]) == 0


def test_estimator_with_declared_terms(path):
    X = np.c_[DATA.task, DATA.X]
    model = mr.MRMTLRegressor(
        0,
        loss=EXPONENTIAL_VARIANTS["link"]["loss"],
        penalties=[mr.L1(0.1), mr.CustomPenalty(lambda W: cp.norm1(W[1:] - W[:-1]))],
    ).fit(X, COUNTS)
    mr.save(model, path, data=True)
    assert main(["verify", path]) == 0
    loaded = mr.load(path)
    np.testing.assert_allclose(loaded.predict(X), model.predict(X))
    np.testing.assert_allclose(
        loaded.fit(X[1:], COUNTS[1:]).coef_, model.fit(X[1:], COUNTS[1:]).coef_, atol=1e-6
    )


@pytest.mark.parametrize("name", ["dirty", "shared_variable", "connected", "censored", "cvar"])
def test_case_file_with_declared_terms(name, tmp_path, capsys):
    case = testing.make_case(name, BASE.replace(**VARIANTS[name]))
    case_path = tmp_path / "case.json"
    testing.write_case(case, case_path)
    assert testing.read_case(case_path).problem.format_formula() == case.problem.format_formula()
    for factor, status in ((1, 0), (1.01, 1)):
        answer = {"w_step": (factor * case.expected_W).tolist(), "l_step": case.expected_L.tolist()}
        answer_path = tmp_path / "answer.json"
        answer_path.write_text(json.dumps({"format": "mrmtl-answer", "version": 1, **answer}), "utf-8")
        assert main(["verify", str(case_path), str(answer_path)]) == status
