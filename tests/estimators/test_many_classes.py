"""Classes share one copy of the features, and must pose the problem that a copy for each would."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from mrmtl_cvx._utils import memory
from mrmtl_cvx.modeling.outputs import OutputFeatures
from tests.helpers.reference_solutions import compute_relative_error, compute_weight_error_bound


def draw_classes(rows, features, n_classes, n_tasks=6):
    rng = np.random.default_rng(0)
    X, task = rng.normal(size=(rows, features)), rng.integers(n_tasks, size=rows)
    scores = X @ rng.normal(size=(features, n_classes)) / features**0.5 + rng.gumbel(size=(rows, n_classes))
    return X, task, scores.argmax(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("kind", ["full bases", "diagonal bases", "wide", "sparse"])
def test_shared_features_match_block_diagonal(loss, kind):
    rows, d = (900, 20) if "bases" in kind else (150, 160)
    rng, (X, task, y) = np.random.default_rng(1), draw_classes(rows, d, 4)
    X *= rng.random(X.shape) < 0.1 if kind == "sparse" else 1
    bases = rng.normal(size=(4, d, d)) / 4 if kind == "full bases" else rng.uniform(0.1, 1, (4, d))
    Y, weight = np.where(y == np.arange(4)[:, None], 1, -1).ravel(), rng.integers(3, size=rows)
    settings = {"loss": loss, "C": 0.3, "gamma0": 20, "offset": rng.normal(size=len(Y))}
    features = OutputFeatures(sp.csr_array(X) if kind == "sparse" else X, bases)
    shared = mr.Problem(features, Y, task, sample_weight=weight, **settings)
    copies = sp.block_diag([sp.csr_array(X @ B if B.ndim == 2 else X * B) for B in bases], "csr")
    plain = mr.Problem(copies, Y, np.tile(task, 4), sample_weight=np.tile(weight, 4), **settings)
    assert abs(shared.X - copies).max() < 1e-14
    fit = mr.solve(shared, n_starts=1)
    assert fit.certificate.ok and mr.certify(plain, fit.weights, fit.laplacian).ok
    assert fit.objective == pytest.approx(plain.objective(fit.weights, fit.laplacian), rel=1e-12)
    assert compute_weight_error_bound(plain, loss, mr.w_step(shared, fit.laplacian), fit.laplacian) < 1e-6
    assert not mr.certify(shared, fit.weights * (1 + 1e-4), fit.laplacian).ok


def test_multiclass_bounds():
    X, task, y = draw_classes(2500, 6, 5)
    model = mr.MRMTLClassifier(0, constraints=[mr.WeightBounds(lower=0)]).fit(np.c_[task, X], y)
    written_out = model.problem_.replace(X=model.problem_.X)
    assert model.coef_.min() == 0 and model.certificate_.ok
    assert (
        compute_relative_error(model.solution_.weights, mr.w_step(written_out, model.solution_.laplacian))
        < 2e-6
    )


@pytest.mark.slow
def test_features_are_not_copied():
    X, task, y = draw_classes(4000, 60, 12, n_tasks=2)
    tracemalloc.start()
    try:
        mr.MRMTLClassifier(0).fit(np.c_[task, X], y)
        assert tracemalloc.get_traced_memory()[1] < 2 * 12 * X.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [mr.MRMTLClassifier, mr.MRMTLClassifierCV])
def test_rejects_too_many_classes(monkeypatch, kind):
    monkeypatch.setattr(memory, "_get_available_memory", lambda: 2e8)
    with pytest.raises(mr.TooLargeError, match=r"20,000 rows and 100 classes needs about"):
        kind(0).fit(np.ones((20_000, 2)), np.arange(20_000) % 100)
