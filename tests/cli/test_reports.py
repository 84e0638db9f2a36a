"""What `mrmtl fit` reports, and the options for shared columns and ordered classes."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr
from tests.helpers import ROOT

FIT = "fit table.csv --task shop --target y"


@pytest.fixture
def table(mrmtl):
    rng = np.random.default_rng(0)
    shop = np.repeat(range(8), 10)
    table = pd.DataFrame({"shop": shop, "week": np.tile(range(10), 8), "price": rng.normal(size=80)})
    table["clerk"] = rng.choice(list("abcdefg"), 80)
    table["y"] = shop - table.price + 2 * (table.clerk == "a") + rng.normal(size=80)
    table.to_csv("table.csv", index=False)
    return table


def read_row(report, name):
    return next(line for line in report.splitlines() if line.startswith(name)).removeprefix(name).split()


@pytest.mark.slow
def test_shared_columns_and_effects(mrmtl, table):
    report = mrmtl(f"{FIT} --ignore week --shared Clerk,price --holdout 0 -o m --effects e.csv")
    model = mr.load("m")
    expected = model.summarize_population()
    assert model.shared_columns == ["clerk", "price"]
    assert read_row(report, "shared") == ["price,", "clerk"]
    assert "graph was learned" in report and "--effects writes all 9" in report
    assert read_row(report, "price") == [f"{value:.4g}" for value in expected.iloc[1, 1:]]
    pd.testing.assert_frame_equal(pd.read_csv("e.csv"), expected)
    table.assign(clerk="new").to_csv("new.csv")
    predictions = pd.read_csv(io.StringIO(mrmtl("predict m new.csv")))["prediction"]
    assert "80 of 80 rows have an unseen level of 'clerk'" in mrmtl.notes
    np.testing.assert_allclose(predictions, model.intercept_[table.shop] + model.coef_[0, 0] * table.price)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shared shop", "--shared takes features"),
        ("--C 1 --effects e.csv", "--effects needs tuning"),
        ("--target clerk --loss ordinal", "list them after --classes"),
        ("--target clerk --classes a b c", "is not listed in --classes"),
        ("--target clerk --classes a,b,c,d,e,f,g --loss hinge", "only --loss ordinal"),
    ],
)
def test_invalid_options(mrmtl, table, options, message):
    assert message in mrmtl(f"{FIT} {options}", 2)


@pytest.mark.parametrize(("options", "text"), [("--gamma0 0.1", "a graph"), ("--gamma0 inf", "no graph")])
def test_graph_statement(mrmtl, table, options, text):
    assert " ".join(read_row(mrmtl(f"{FIT} {options} --holdout 0"), "graph")).startswith(text)


@pytest.mark.slow
def test_last_value_baseline(mrmtl, table):
    report = mrmtl(f"{FIT} --time week --features price --C 1")
    targets = table.y.to_numpy().reshape(8, 10)
    errors = targets[:, 8:] - targets[:, [7]]
    assert read_row(report, "last value") == [f"{np.mean(errors**2) ** 0.5:.4g}", f"{abs(errors).mean():.4g}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "option"),
    [(["low", "mid", "high"], "--classes low mid high"), (["2", "9", "10"], "--loss ordinal")],
)
def test_ordinal_classes_keep_their_order(mrmtl, table, classes, option):
    ranks = np.digitize(table.y, [2, 5])
    table.assign(y=np.array(classes)[ranks]).to_csv("table.csv", index=False)
    report = mrmtl(f"{FIT} {option} --features price --time week --C 1 -o m")
    assert mr.load("m").classes_.tolist() == classes
    assert float(read_row(report, "MRMTL")[0]) < np.log(3)
    assert read_row(report, "last value")[0] == "-"
    output = pd.read_csv(io.StringIO(mrmtl("predict m table.csv --probabilities")))
    assert list(output)[1:] == [f"probability_{label}" for label in classes]


@pytest.mark.slow
def test_predict_imports_no_solver_library(mrmtl, table):
    mrmtl(f"{FIT} --shared clerk --holdout 0 -o m")
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from mrmtl_cvx.cli import main;"
        "assert not main(['predict', 'm', 'table.csv', '-o', 'out.csv']); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"sklearn", "cvxpy", "scipy.special", "scipy.optimize"}.intersection(modules.split())
