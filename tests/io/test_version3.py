"""What a file of version 3 holds, and what it must not."""

import json
import os
import re
import stat
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit

import mrmtl_cvx as mr
from mrmtl_cvx import plot
from mrmtl_cvx._utils.files import write_atomically
from mrmtl_cvx.errors import NoRowsError
from mrmtl_cvx.io.version3 import build_codecs
from mrmtl_cvx.modeling.terms.registry import TERM_CODECS
from tests.fixtures.model_v1.write import table
from tests.fixtures.model_v3 import write
from tests.helpers import FIXTURES
from tests.helpers.model_files import assert_pinned_outputs

X, y = table()
DOCS = Path(__file__).parents[2] / "docs"


def save_and_load(model, directory, **options):
    mr.save(model, directory / "model.npz", **options)
    return mr.load(directory / "model.npz")


def test_schema_is_pinned_and_documented():
    schema = {name: " ".join(codec.getters) for name, codec in build_codecs().items()}
    assert schema == json.loads((FIXTURES / "model_v3/schema.json").read_text("utf-8"))
    pages = "".join((DOCS / page).read_text("utf-8") for page in ("model-format.md", "case-format.md"))
    assert set(" ".join([*schema, *schema.values()]).split()) <= set(re.findall(r"`(\w+)`", pages))


def test_every_term_has_codec():
    bases = (mr.Loss, mr.Constraint, mr.Penalty, mr.Prior)
    public = (getattr(mr, name) for name in dir(mr) if not name.startswith("Custom"))
    terms = {kind for kind in public if isinstance(kind, type) and issubclass(kind, bases)}
    built_in = {kind for kind in terms - set(bases) if not kind.__abstractmethods__}
    assert built_in == {form.kind for form in TERM_CODECS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Regressor", "RegressorCV", "Classifier", "ClassifierCV"])
def test_default_file_capabilities(name, tmp_path):
    target = table(loss="three classes")[1] if "Classifier" in name else y
    new = (X["task"] == "b").to_numpy()
    model = getattr(mr, f"MRMTL{name}")("task").fit(X[~new], target[~new])
    loaded = save_and_load(save_and_load(model, tmp_path), tmp_path)
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.get_params() == model.get_params()
    for shown in ("solution_", "edges_", "certificate_"):
        assert repr(getattr(loaded, shown)) == repr(getattr(model, shown))
    assert len(plot.overview(loaded).axes) == len(plot.overview(model).axes)
    for each in (model, loaded):
        each.attach(X[new], target[new])
    np.testing.assert_allclose(loaded.coef_, model.coef_, rtol=1e-6)
    np.testing.assert_array_equal(save_and_load(model, tmp_path).predict(X), model.predict(X))
    with pytest.raises(NoRowsError, match="data=True"):
        _ = loaded.problem_
    with pytest.raises(NoRowsError, match="came from a file without them"):
        mr.save(loaded, tmp_path / "other", data=True)


@pytest.mark.parametrize(
    "cv",
    [lambda n: list(KFold(2).split(range(n))), lambda n: PredefinedSplit(np.arange(n) % 2), lambda n: 2],
    ids=["list", "predefined", "number"],
)
def test_default_file_size_is_constant(cv, tmp_path):
    rng, n = np.random.default_rng(0), 40_000
    rows = np.c_[rng.integers(4, size=n), rng.normal(size=(n, 2))]
    target = rows[:, 0] * rows[:, 1] + rng.normal(size=n)
    mr.save(mr.MRMTLRegressorCV(0, cv=cv(n)).fit(rows, target, rng.random(n)), path := tmp_path / "model.npz")
    assert path.stat().st_size < n
    with np.load(path) as file:
        arrays = [file[name] for name in file if name != "manifest.json"]
    numbers = np.concatenate([array.ravel() for array in arrays if array.dtype == float])
    assert not np.isin(numbers, np.c_[rows[:, 1:], target]).any()
    assert "test_fold" not in zipfile.Path(path, "manifest.json").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cv", "data"),
    [
        (3, False),
        (None, False),
        (mr.model_selection.TaskKFold("task", 3, 7), False),
        ([(range(0, 32, 2), [1, 9])], True),
    ],
)
def test_saved_cv_reproduces_fit(cv, data, tmp_path):
    model = mr.MRMTLRegressorCV("task", cv=cv).fit(X, y)
    again = clone(save_and_load(model, tmp_path, data=data)).fit(X, y)
    np.testing.assert_array_equal(again.cv_results_["loss"], model.cv_results_["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "description"),
    [
        (
            lambda: KFold(3, shuffle=True, random_state=1),
            r"KFold\(n_splits=3, shuffle=True, random_state=1\)",
        ),
        (lambda: KFold(3).split(X), "generator"),
        (lambda: list(KFold(3).split(X)), "a list of 3 splits"),
    ],
)
def test_unsaved_cv_blocks_refit(make, description, tmp_path):
    model = mr.MRMTLRegressorCV("task", cv=make()).fit(X, y)
    loaded = save_and_load(save_and_load(model, tmp_path), tmp_path)
    with pytest.raises(ValueError, match=f"cv={description}.* set_params"):
        loaded.fit(X, y)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.set_params(cv=make()).fit(X, y).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "holder",
    [
        lambda labels: pd.array(labels, dtype="string"),
        lambda labels: pd.Series(labels, [7, 5, 3, 1], dtype="category"),
        lambda labels: np.array(labels, dtype=np.dtypes.StringDType()),
        lambda labels: list(np.array(labels)),
        lambda labels: dict.fromkeys(labels).keys(),
        lambda labels: dict(enumerate(labels)).values(),
        "".join,
        pd.Categorical,
        pd.Index,
        pl.Series,
        np.array,
    ],
)
def test_label_containers(holder, tmp_path):
    model = mr.MRMTLRegressor("task", prior=mr.Chain(holder(list("badc"))), gamma0=np.inf).fit(X, y)
    loaded = save_and_load(model, tmp_path)
    assert list(loaded.prior.order) == list("badc")
    linked = np.argwhere(np.triu(loaded.solution_.formulation.prior_graph.laplacian(), 1))
    assert linked.tolist() == [[0, 1], [0, 3], [2, 3]]


@pytest.mark.parametrize("unit", ["D", "ns"])
def test_numpy_dates_as_labels(unit, tmp_path):
    days = np.arange("2024-01-01", "2024-01-05", dtype="M8[D]").astype(f"M8[{unit}]")
    fit = mr.solve(mr.Problem(X[["u", "v"]], y, days.repeat(8), prior=mr.Chain(list(days[::-1]))))
    assert list(save_and_load(fit, tmp_path).edges) == list(fit.edges)


def test_unlabelled_frame(tmp_path):
    prior = pd.DataFrame(4 * np.eye(4) - 1)
    fit = save_and_load(mr.solve(mr.Problem(X[["u", "v"]], y, X["task"], prior=prior)), tmp_path)
    np.testing.assert_array_equal(fit.formulation.prior_graph.laplacian(), prior)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_temporary_file_is_private(mode, tmp_path):
    (path := tmp_path / "model").touch()
    path.chmod(mode)
    with write_atomically(path) as draft:
        assert stat.S_IMODE(os.fstat(draft.fileno()).st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("name", write.FILES)
def test_pinned_file_reproduces_outputs(name):
    assert_pinned_outputs(write, name)
