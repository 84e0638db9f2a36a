"""Released model files of version 2 open whole, and migrate to the current version."""

import json

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main
from mrmtl_cvx.io.version2 import build_codecs
from tests.fixtures.model_v2 import write
from tests.helpers.model_files import assert_pinned_outputs


def test_reader_accepts_pinned_schema():
    codecs = build_codecs()
    for name, keys in json.loads((write.DIRECTORY / "schema.json").read_text("utf-8")).items():
        assert set(keys.split()) <= set(codecs[name].getters)


@pytest.mark.parametrize("name", write.FILES)
def test_released_file_reproduces_outputs(name):
    assert_pinned_outputs(write, name)


@pytest.mark.parametrize("name", ["tuned", "tuned-terms", "tuned-quantile"])
def test_migrated_file_verifies_resaves_and_attaches(name, tmp_path):
    assert main(["verify", str(write.DIRECTORY / f"{name}-with-data.npz")]) == 0
    X, y = write.make_table()
    model = mr.load(write.DIRECTORY / f"{name}.npz")
    mr.save(model, tmp_path / "model.npz")
    resaved = mr.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(resaved.predict_interval(X), model.predict_interval(X))
    new_rows = X[-23:].assign(task=99), y[-23:]
    np.testing.assert_allclose(resaved.attach(*new_rows).coef_, model.attach(*new_rows).coef_)
    assert model.coef_[-1, 0] == pytest.approx(2, abs=0.3)
