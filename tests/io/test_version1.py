"""Model files that commit a3ca540 wrote open whole, in every later release."""

import pickle
import zipfile
from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.terms.losses import as_loss
from tests.fixtures.model_v1 import write
from tests.helpers.tracing import trace_calls


@pytest.mark.parametrize("name", write.MODELS)
def test_released_file_reproduces_outputs(name):
    given = write.MODELS[name][1]
    X, _ = write.table(given.get("labels", "abcd"))
    with np.load(write.DIRECTORY / "expected.npz") as expected:
        for key, value in write.observed(mr.load(write.DIRECTORY / f"{name}.npz"), X).items():
            np.testing.assert_allclose(value, expected[f"{name}.{key}"], rtol=1e-9, atol=1e-10, err_msg=key)


def to_comparable(value):
    """A setting or a term in a form that `==` compares."""
    if is_dataclass(value):
        return type(value), {field.name: to_comparable(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, pd.DataFrame):
        return value.to_dict()
    if sp.issparse(value) or isinstance(value, np.ndarray):
        return sp.coo_array(value).toarray().tolist()
    return [to_comparable(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("name", write.MODELS)
def test_labels_and_settings(name, resaved, tmp_path):
    model, given = mr.load(write.DIRECTORY / f"{name}.npz"), write.MODELS[name][1]
    X, _ = write.table(given.get("labels", "abcd"))
    if resaved:
        mr.save(model, tmp_path / "again", data=True)
        before, model = write.observed(model, X), mr.load(tmp_path / "again")
        for key, value in write.observed(model, X).items():
            np.testing.assert_allclose(value, before[key], rtol=1e-12, err_msg=key)
    holder = model.problem if isinstance(model, mr.Solution) else model
    assert type(holder) is given.get("kind", mr.Problem)
    tasks = holder.tasks if isinstance(holder, mr.Problem) else holder.tasks_
    assert tasks.tolist() == sorted(given.get("labels", "abcd"))
    for key in given.keys() & {"prior", "constraints", "penalties", "gamma", "gamma0", "metric", "cv"}:
        assert to_comparable(getattr(holder, key)) == to_comparable(given[key]), key
    assert as_loss(given.get("loss", "squared")) == holder.loss or holder.loss == given.get("loss", "auto")


@pytest.mark.parametrize("name", ["regressor", "regressor-cv", "attached", "estimator-penalties"])
def test_loaded_model_attaches(name):
    X, y = write.table()
    new = (X["task"] == "d").to_numpy()
    new_task = X[new].assign(task="e")
    model = mr.load(write.DIRECTORY / f"{name}.npz").attach(new_task, y[new])
    assert model.tasks_.tolist() == list("abcde")
    assert np.mean((model.predict(new_task) - y[new]) ** 2) < 0.3 * np.var(y[new])


def test_command_line_file(tmp_path):
    model = mr.load(write.DIRECTORY / "command-line.npz")
    shops = pd.read_csv(write.DIRECTORY.parent / "shops.csv", na_filter=False)
    assert type(model) is mr.MRMTLRegressorCV
    assert model.coef_names_.tolist() == ["price", "day=saturday", "day=sunday", "day=weekday"]
    mr.save(model.attach(shops[:12].assign(shop="new"), shops["sales"][:12]), tmp_path / "m")
    then = pd.read_csv(write.DIRECTORY / "command-line.csv")["prediction"]
    np.testing.assert_allclose(mr.load(tmp_path / "m").predict(shops.astype(str)), then, rtol=1e-12)


def test_omitted_graph_is_rebuilt_lazily():
    fit, called = trace_calls(lambda: mr.load(write.DIRECTORY / "unstored-graph.npz"))
    assert "solve_subproblem" not in called
    assert "solve_subproblem" in trace_calls(lambda: len(fit.edges))[1]
    assert mr.certify(fit.problem, fit.weights, pickle.loads(pickle.dumps(fit)).graph).ok


@pytest.mark.parametrize("name", ["regressor-cv", "classifier-cv"])
def test_random_state(name):
    rng = mr.load(write.DIRECTORY / f"{name}.npz").random_state
    position = rng.bit_generator.state["state"]["state"] if name == "regressor-cv" else rng.get_state()[2]
    assert f", {position}," in zipfile.Path(write.DIRECTORY / f"{name}.npz", "manifest.json").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"coef_"', '"other_"'),
        ('"Scaling"', '"Units"'),
        ('"Squared"', '"exec"'),
        ('"array", 1]', '"array", 0]'),
    ],
)
def test_rejects_modified_manifest(old, new, tmp_path):
    with (
        zipfile.ZipFile(write.DIRECTORY / "command-line.npz") as file,
        zipfile.ZipFile(tmp_path / "m", "w") as copy,
    ):
        for name in file.namelist():
            copy.writestr(name, file.read(name).replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match="damaged"):
        mr.load(tmp_path / "m")
