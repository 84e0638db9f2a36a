import datetime as dt
import io
import json
import pickle
import zipfile
from dataclasses import fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.base import BaseEstimator, clone

import mrmtl_cvx as mr
from mrmtl_cvx.estimators.uncertainty.population import PopulationEstimator
from mrmtl_cvx.io import version3
from mrmtl_cvx.modeling.graphs.graph import Graph
from tests.helpers import FIXTURES
from tests.helpers.tracing import trace_calls


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def make_table(labels=("a", "b", "c", "d"), rows=8):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(len(labels) * rows, 2)), columns=["u", "v"])
    y = X["u"] * np.repeat(np.arange(len(labels)) - 1, rows) + 0.1 * rng.normal(size=len(X))
    return X.assign(task=[label for label in labels for _ in range(rows)]), y.to_numpy()


def make_problem(**settings):
    X, y = make_table()
    return mr.Problem(X[["u", "v"]], y, X["task"], **settings)


def assert_same(a, b):
    if isinstance(a, Graph):
        np.testing.assert_array_equal(a.laplacian(), b.laplacian())
    elif sp.issparse(a):
        assert (a != b).nnz == 0
    elif isinstance(a, pd.DataFrame):
        assert a.equals(b)
    else:
        a = a() if isinstance(a, PopulationEstimator) else a
        a, b = (item.item() if isinstance(item, np.generic) else item for item in (a, b))
        assert type(a) is type(b)
        if isinstance(a, np.ndarray):
            assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())
        elif isinstance(a, mr.Problem):
            assert_same(
                *({**vars(p), **vars(p.data), "data": None} for p in (a.replace(X=a.X), b.replace(X=b.X)))
            )
        elif isinstance(a, BaseEstimator):
            assert_same(dict(sorted(vars(a).items())), dict(sorted(vars(b).items())))
        elif is_dataclass(a):
            assert_same(
                *([getattr(item, field.name) for field in fields(a) if field.compare] for item in (a, b))
            )
        elif isinstance(a, dict):
            assert_same(list(a.items()), list(b.items()))
        elif isinstance(a, list | tuple):
            for pair in zip(a, b, strict=True):
                assert_same(*pair)
        else:
            assert a == b


def assert_round_trip(model, path):
    mr.save(model, path, data=True)
    loaded = mr.load(path)
    assert_same(model, loaded)
    return loaded


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Regressor", "RegressorCV", "Classifier", "ClassifierCV"])
def test_estimator_round_trip(name, path):
    X, y = make_table()
    y = np.array(["low", "mid", "high"])[np.digitize(y, [-0.3, 0.3])] if "Classifier" in name else y
    new = (X["task"] == "b").to_numpy()
    model = getattr(mr, f"MRMTL{name}")("task").fit(X[~new], y[~new])
    loaded = assert_round_trip(model, path)
    for fit in (model, loaded):
        fit.attach(X[new], y[new])
    assert loaded.coef_ == pytest.approx(model.coef_, rel=1e-6)
    loaded = assert_round_trip(model, path)
    assert np.array_equal(loaded.predict(X), model.predict(X))
    assert list(loaded.edges_) == list(model.edges_)
    assert mr.certify(loaded.problem_, loaded.solution_.weights, loaded.solution_.laplacian).ok
    assert np.array_equal(pickle.loads(pickle.dumps(loaded)).predict(X), model.predict(X))
    assert clone(loaded).get_params() == model.get_params()


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "7", "Zürich", "=1"],
        [2**53, 2**53 + 1, 2**70, -(2**70)],
        [0.5, 1.5, -2.0],
        [False, True],
        [b"a", b"\xff"],
        [("a", 1), ("a", 2)],
        [dt.date(2024, 1, 1), dt.date(2024, 1, 2)],
        [dt.time(1), dt.time(2)],
        [Decimal("0.1"), Decimal("0.2")],
        [UUID(int=1), UUID(int=2)],
        list(pd.date_range("2024-01-01", periods=3)),
        list(pd.date_range("2024-01-01", periods=3, tz="Europe/Oslo")),
        list(pd.to_timedelta([1, 2], "D")),
        list(pd.period_range("2024-01", periods=3, freq="M")),
        list(pd.interval_range(0, 3)),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_any_label(labels, path):
    X, y = make_table(labels)
    model = mr.MRMTLRegressor("task").fit(X, y)
    assert np.array_equal(assert_round_trip(model, path).predict(X), model.predict(X))
    chained = mr.Problem(X[["u", "v"]], y, list(X["task"]), prior=mr.Chain(labels))
    assert_round_trip(mr.solve(chained), path)


RING = np.roll(np.eye(4), 1, axis=1) + np.roll(np.eye(4), -1, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": mr.Huber(0.5), "prior": mr.Complete(2.0), "gamma0": np.inf},
        {"loss": mr.Quantile(0.3), "prior": mr.EdgeList([("a", "b", 2), ("c", "d")])},
        {"loss": mr.EpsilonInsensitive(0.2), "prior": mr.Clusters(dict(zip("abcd", "xxyy")))},
        {"prior": mr.Adjacency(sp.csr_array(RING), ["d", "c", "b", "a"]), "gamma": 0},
        {"prior": pd.DataFrame(2 * np.eye(4) - RING, list("acbd"), list("acbd"))},
        {"constraints": [mr.ForbidEdges([("a", "b")]), mr.EdgeBounds(upper=2), mr.DegreeBounds({"a": 0.5})]},
        {"constraints": [mr.WeightBounds([0, -np.inf], np.array([1, 2]))], "gamma0": np.inf},
        {"penalties": [mr.L1(0.1), mr.L21(0.1), mr.TraceNorm(0.1)], "gamma0": np.inf},
    ],
)
def test_built_in_terms(settings, path):
    assert_round_trip(mr.solve(make_problem(**settings), tol=1e-4), path)
    assert_round_trip(mr.MRMTLRegressor("task", tol=1e-4, **settings).fit(*make_table()), path)


def test_sparse_rows_with_weights_and_offsets(path):
    dense = make_problem(sample_weight=np.arange(32), offset=np.linspace(0, 1, 32))
    assert_round_trip(mr.solve(dense.replace(X=sp.csr_array(dense.X))), path)


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, np.random.RandomState, lambda seed: np.random.Generator(np.random.Philox(seed))],
)
def test_random_state_round_trip(make, path):
    model = mr.MRMTLRegressorCV("task", cv=2, random_state=make(1)).fit(*make_table())
    mr.save(model, path)
    assert mr.load(path).random_state.random() == model.random_state.random()


@pytest.mark.slow
@pytest.mark.parametrize("data", [False, True])
def test_large_graph_uses_multipliers(data, path, monkeypatch):
    curves = mr.datasets.make_curves(400, 3, 3, n_test_rows=0)
    bounds = [mr.EdgeBounds(upper=1.001)]
    fit = mr.solve(mr.Problem(curves.X, curves.y, curves.task, gamma=0.01, constraints=bounds))
    monkeypatch.setattr(version3, "MAX_STORED_EDGES", 1000)
    mr.save(fit, path, data=data)
    assert path.stat().st_size < 2 * len(fit.edges)
    loaded, called = trace_calls(lambda: mr.load(path))
    assert "rebuild_graph" in called and not any(name.startswith(("solve", "minimi")) for name in called)
    np.testing.assert_allclose(loaded.laplacian, fit.laplacian, rtol=1e-12, atol=1e-12)


class UserLoss(mr.Squared):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mr.solve(make_problem(loss=UserLoss())), "cannot save UserLoss"),
        (
            lambda: mr.solve(make_problem(constraints=[mr.CustomConstraint(lambda W: [W <= 9])])),
            "needs data=True",
        ),
        (lambda: mr.MRMTLRegressor("task"), "not fitted"),
        (lambda: {"a": 1}, "not a dict"),
    ],
)
def test_failed_save_is_atomic(make, message, path):
    path.write_text("old", "utf-8")
    with pytest.raises((TypeError, ValueError), match=message):
        mr.save(make(), path)
    assert [file.read_text("utf-8") for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("version", [1, 2])
def test_command_line_fixture_loads(version):
    model, shops = (
        mr.load(FIXTURES / f"model_v{version}/command-line.npz"),
        pd.read_csv(FIXTURES / "shops.csv", na_filter=False),
    )
    expected = pd.read_csv(FIXTURES / f"model_v{version}/command-line.csv")["prediction"]
    np.testing.assert_allclose(model.predict(shops), expected, rtol=1e-12)
    assert np.std(expected - shops["sales"]) < 0.4  # the noise in the table is 0.3
    assert mr.certify(model.problem_, model.solution_.weights, model.solution_.laplacian).ok


def repack_archive(path, changes, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(FIXTURES / "model_v2/command-line.npz") as old,
        zipfile.ZipFile(path, "w", compression) as new,
    ):
        for name, content in ({name: old.read(name) for name in old.namelist()} | changes).items():
            new.writestr(name, content)
    return path


def build_manifest(model=None, version=2):
    return {"manifest.json": json.dumps({"format": "mrmtl_cvx model", "version": version, "model": model})}


def test_rejects_newer_version(path):
    with pytest.raises(ValueError, match=r"version 99, newer .* upgrade"):
        mr.load(repack_archive(path, build_manifest(version=99)))


def test_loading_builds_only_known_types(path):
    marker = path.with_name("marker")

    class Touch:
        def __reduce__(self):
            return Path.touch, (marker,)

    np.save(pickled := io.BytesIO(), np.array([Touch()]), allow_pickle=True)
    for changes in (
        {"model.coef_.npy": pickled.getvalue()},
        build_manifest({"type": "pathlib.Path.touch", "path": str(marker)}),
    ):
        with pytest.raises(ValueError, match="damaged"):
            mr.load(repack_archive(path, changes))
    path.write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match="not a model file"):
        mr.load(path)
    assert not marker.exists()


def test_rejects_oversized_files(path):
    with pytest.raises(ValueError, match="too large"):
        mr.load(repack_archive(path, {"model.coef_.npy": bytes(20_000_000)}, zipfile.ZIP_DEFLATED))
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), claim)
    with pytest.raises(ValueError, match="damaged"):
        mr.load(repack_archive(path, {"model.coef_.npy": header.getvalue()}))


@pytest.mark.slow
def test_detects_corruption(path):
    whole, rng = (FIXTURES / "model_v2/command-line.npz").read_bytes(), np.random.default_rng(0)
    original = mr.load(FIXTURES / "model_v2/command-line.npz")
    rejection_count = 0
    for position in rng.integers(len(whole), size=100):
        path.write_bytes(whole[:position])
        with pytest.raises(ValueError, match="damaged"):
            mr.load(path)
        path.write_bytes(
            whole[:position] + bytes([whole[position] ^ 1 << rng.integers(8)]) + whole[position + 1 :]
        )
        try:
            loaded = mr.load(path)
        except ValueError:
            rejection_count += 1
        else:  # the bit was in a field of the archive that nothing reads, such as a date
            assert_same(original, loaded)
    assert rejection_count > 75


@pytest.mark.parametrize(
    "change", [('"coef_"', '"other_"'), ('_in_": 3', '_in_": 4'), ('"scaling"', '"units"')]
)
def test_rejects_inconsistent_fields(change, path):
    text = zipfile.Path(FIXTURES / "model_v2/command-line.npz", "manifest.json").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="damaged"):
        mr.load(repack_archive(path, {"manifest.json": text.replace(*change)}))
