"""The reports, output files and errors of the commands."""

import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.cli import fit_outputs, holdout, training
from tests.helpers import FIXTURES, ROOT

SHOPS = pd.read_csv(FIXTURES / "shops.csv", na_filter=False)
FIT = "fit shops.csv --task shop --target sales"


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), na_filter=False, **options)


def read_csv(path, **options):
    return pd.read_csv(path, na_filter=False, **options)


def get_reported_value(report, label):
    """Return the first number in the last line that starts with `label`."""
    lines = [line for line in report.splitlines() if line.startswith(label)]
    return float(lines[-1].removeprefix(label).split()[0])


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    heavy = "{'cvxpy', 'sklearn', 'pandas', 'matplotlib'}"
    code = f"import sys, mrmtl_cvx.cli as c; c.build_parser().print_help(); print({heavy} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], encoding="utf-8")
    assert "predict" in output
    assert output.endswith("set()\n")


@pytest.mark.slow
def test_period_labels_in_new_process(tmp_path):
    """Writing a period registers its Arrow type, which would hide a reader that does not register it."""
    months = pd.period_range("2020-01", periods=6, freq="M").repeat(12)
    SHOPS.assign(shop=months).to_parquet(tmp_path / "t.parquet")
    arguments = ["fit", tmp_path / "t.parquet", "--coefficients", tmp_path / "c.csv"]
    options = ["--task", "shop", "--target", "sales", "--C", "1", "--holdout", "0"]
    subprocess.run([sys.executable, "-m", "mrmtl_cvx", *arguments, *options], check=True, cwd=ROOT)
    assert read_csv(tmp_path / "c.csv")["shop"][0] == "2020-01"


def test_fit_help(mrmtl):
    assert "%d/%m/%Y" in mrmtl("fit --help")


@pytest.mark.slow
def test_demo(mrmtl):
    report = mrmtl("demo")
    assert "The backends agree" in report
    assert "to 1e-06, proven" in report
    labels = ("the true weights", "MRMTL", "single-task, at its best C")
    lower, middle, upper = (get_reported_value(report, label) for label in labels)
    assert lower < middle < upper


@pytest.mark.slow
def test_fit_matches_python(mrmtl):
    report = mrmtl(f"{FIT} -o m.npz --coefficients c.csv --edges e.csv")
    X = pd.get_dummies(SHOPS.drop(columns="sales"), columns=["day"], prefix_sep="=", dtype=float)
    expected = mr.MRMTLRegressorCV("shop").fit(X, SHOPS["sales"])
    np.testing.assert_allclose(parse_csv(mrmtl("predict m.npz shops.csv"))["prediction"], expected.predict(X))
    np.testing.assert_allclose(mr.load("m.npz").predict(SHOPS), expected.predict(X))
    coefficients = read_csv("c.csv", index_col="shop").loc[expected.tasks_]
    np.testing.assert_allclose(coefficients.iloc[:, :5], np.c_[expected.intercept_, expected.coef_])
    errors = coefficients.filter(like="(standard error)").to_numpy().ravel()
    np.testing.assert_allclose(errors, mr.load("m.npz").summary()["standard_error"])
    assert len(read_csv("e.csv")) == len(expected.edges_)
    assert get_reported_value(report, "MRMTL") < 1
    assert get_reported_value(report, "per-task") < 1 < get_reported_value(report, "pooled")
    assert "to 1e-06, proven" in report
    assert "Similar tasks" in report


@pytest.mark.slow
def test_parallel_holdout_matches_serial(mrmtl, monkeypatch):
    serial_report = mrmtl(FIT)
    monkeypatch.setattr(training, "MIN_PARALLEL_ROWS", 0)
    assert mrmtl(FIT) == serial_report


def test_fixed_hyperparameters(mrmtl):
    command = f"{FIT} --C 2 --gamma 0.5 --gamma0 inf --loss absolute --features PRICE --holdout 0 -o m"
    mrmtl(command)
    with pytest.raises(ValueError, match="--with-data"):
        _ = mr.load("m").problem_
    mrmtl(f"{command} --with-data")
    model = mr.load("m")
    assert type(model) is mr.MRMTLRegressor
    assert model.coef_names_.tolist() == ["price"]
    problem = model.problem_
    assert problem.y.tolist() == SHOPS["sales"].tolist()
    assert (problem.C, problem.gamma, problem.gamma0, problem.loss) == (2, 0.5, np.inf, mr.Absolute())


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["no", "yes"], ["-1", "+1"], ["0.0", "1.0"], ["low", "None", "Zürich"]])
def test_class_labels_round_trip(mrmtl, labels):
    classes = pd.qcut(SHOPS["price"], len(labels), labels).astype(str)
    SHOPS.assign(sales=classes).to_csv("shops.csv", index=False)
    report = mrmtl(f"{FIT} --C 100 -o m --coefficients c.csv")
    assert report.startswith("Classification of 72 rows in 6 tasks")
    assert "error rate" in report
    output = parse_csv(mrmtl("predict m shops.csv --probabilities"), dtype={"prediction": str})
    assert np.mean(output["prediction"] == classes) > 0.9
    assert (output.iloc[:, 1:].idxmax(axis=1) == "probability_" + output["prediction"]).all()
    coefficients = read_csv("c.csv", dtype={"(class)": str})
    scored_classes = sorted(labels)[1:] if len(labels) == 2 else sorted(labels)
    assert coefficients["(class)"].tolist() == np.repeat(scored_classes, 6).tolist()
    np.testing.assert_allclose(coefficients["price"], mr.load("m").coef_[..., 0].ravel())


@pytest.mark.parametrize("rows", ["a,1\nb,2\nc,4\n", "a,x\na,x\na,y\n", "a,5\na,5\nb,5\nb,5\n"])
def test_minimal_tables(mrmtl, rows):
    Path("shops.csv").write_text("shop,sales\n" + rows, "utf-8")
    mrmtl(f"{FIT} -o m --coefficients c.csv --similar s.csv")
    assert len(parse_csv(mrmtl("predict m shops.csv"))) == rows.count("\n")


def test_predict_matches_columns_by_name(mrmtl):
    mrmtl(f"{FIT} --C 1 --holdout 0 -o m")
    expected = parse_csv(mrmtl("predict m shops.csv"))["prediction"].tolist()
    reordered = SHOPS.drop(columns="sales").assign(note="").iloc[::-1, ::-1].rename(columns=str.upper)
    reordered.to_csv("other.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    mrmtl("predict m other.csv -o out.csv")
    assert read_csv("out.csv")["prediction"].tolist() == pytest.approx(expected[::-1])


def test_predict_rejects_unknown_values(mrmtl):
    mrmtl(f"{FIT} --C 1 --holdout 0 -o m")
    Path("new.csv").write_text("shop,price,day\n7,2,sunday\nRome,2,sunday\n", "utf-8")
    assert "row 3, column 'shop': 'Rome'" in mrmtl("predict m new.csv", 2)
    model = mr.load("m")
    prediction = parse_csv(mrmtl("predict m new.csv --unknown-task population"))["prediction"][1]
    assert prediction == pytest.approx(np.mean(model.coef_ @ [2, 0, 1, 0] + model.intercept_))
    Path("new.csv").write_text("shop;price;day\n7;1.234;sunday\n", "utf-8")
    assert "row 2, column 'price': '1.234'" in mrmtl("predict m new.csv", 2)
    Path("new.csv").write_text("Title\n\nshop,price,day\n7,2,holiday\n", "utf-8")
    assert "row 4, column 'day': 'holiday'" in mrmtl("predict m new.csv", 2)


@pytest.mark.parametrize("names", [("price", "shop"), (2019, 2020)])
def test_predict_with_python_model(mrmtl, names):
    X = pd.DataFrame(dict(zip(names, [SHOPS["price"], np.arange(72) // 12 + 8])))
    model = mr.MRMTLRegressor(1).fit(X, SHOPS["sales"])
    mr.save(model, "m")
    X.to_csv("new.csv", index=False)
    np.testing.assert_allclose(parse_csv(mrmtl("predict m new.csv"))["prediction"], model.predict(X))


@pytest.mark.slow
def test_labels_are_escaped_in_all_outputs(mrmtl):
    names = dict(zip(SHOPS["shop"].unique(), ["=1+1", "@x", "\x1b[31mred", "$\\bad{$", "<b>", "-5"]))
    classes = np.where(SHOPS["price"] > 3, "=A1", "-b")
    SHOPS.assign(shop=SHOPS["shop"].map(names), sales=classes).to_csv("shops.csv", index=False)
    report = mrmtl(f"{FIT} --gamma0 100 -o m --coefficients c.csv --edges e.csv --similar s.csv --plot p.svg")
    assert "\x1b" not in report
    assert "\\x1b[31mred" in report
    texts = [Path(name).read_text("utf-8") for name in ("c.csv", "e.csv", "s.csv")]
    texts.append(mrmtl("predict m shops.csv --keep shop"))
    cells = {cell for row in csv.reader(io.StringIO("".join(texts))) for cell in row}
    assert {"'=1+1", "'@x", "'=A1", "'-b", "-5"} <= cells
    assert not {"=1+1", "@x", "=A1", "-b"} & cells
    assert "<b>" not in Path("p.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT} -o shops.csv", "it is also an input"),
        (f"{FIT} --edges ./link.csv", "it is also an input"),
        (f"{FIT} -o a --edges ./a", "it is also another output"),
        (f"{FIT} -o nowhere/m", "its directory does not exist"),
        (f"{FIT} -o .", "not a regular file"),
        (f"{FIT} --plot p.doc", "--plot must end in"),
        (f"{FIT} --with-data", "give one with -o"),
        (f"{FIT} --time-format %Y", "give one with --time"),
        (f"{FIT} --C -1", "--C must be"),
        (f"{FIT} --holdout 1", "--holdout must be"),
        (f"{FIT} --features price,sales", "different columns"),
        (f"{FIT} --ignore nothing", "no column 'nothing'"),
        (f"{FIT} --encoding nothing", "--encoding"),
        ("fit shops.csv --task shop --target day --loss squared", "row 2, column 'day'"),
        ("fit shops.csv --task shop", "--target"),
        ("fit none.csv --task shop --target sales", "No such file or directory: 'none.csv'"),
        ("predict shops.csv shops.csv", "not a model file"),
        ("predict m shops.csv -o shops.csv", "it is also an input"),
    ],
)
def test_errors_precede_fit(mrmtl, monkeypatch, command, message):
    link = os.symlink if os.name == "posix" else os.link  # On Windows, a symbolic link needs a privilege.
    link("shops.csv", "link.csv")
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(training, "_build_estimator", lambda *_: pytest.fail("the fit began"))
    assert message in mrmtl(command, 2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError("disk full"), 2), (OverflowError(), 2)]
)
def test_failure_preserves_outputs(mrmtl, monkeypatch, error, status):
    def raise_write_error(file, *_):
        file.write(b"half")
        raise error

    monkeypatch.setattr(fit_outputs, "write_table", raise_write_error)
    for name in "me":
        Path(name).write_text("old", "utf-8")
    mrmtl(f"{FIT} --C 1 --holdout 0 -o m --edges e", status)
    outputs = {path.name: path.read_text("utf-8") for path in Path().iterdir() if path.name != "shops.csv"}
    assert outputs == {"m": "old", "e": "old"}


@pytest.mark.slow
def test_documented_commands(mrmtl):
    lines = (ROOT / "docs/command-line.md").read_text("utf-8").splitlines()
    commands = [line.removeprefix("$ mrmtl ") for line in lines if line.startswith("$ mrmtl ")]
    reports = {command.split()[0]: mrmtl(command) for command in commands}
    assert all(name in reports["compare"] for name in ("per-task", "pooled", "RegMTL", "cCMTL", "MRMTL"))
    assert Path("shops.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "target"), [("radon", "county", "log_radon"), ("contraception", "district", "use")]
)
def test_public_tables(mrmtl, data_directory, name, task, target):
    shutil.copy(data_directory / f"{name}.csv", "t.csv")
    assert "to 1e-06, proven" in mrmtl(f"fit t.csv --task {task} --target {target} -o m")
    predictions = parse_csv(mrmtl("predict m t.csv"), dtype=str)["prediction"]
    table = pd.read_csv("t.csv")
    y = table[target]
    if name == "radon":
        assert np.mean((predictions.astype(float) - y) ** 2) < 0.85 * y.var()
    else:
        assert np.mean(predictions == y.astype(str)) > y.value_counts(normalize=True).max() + 0.03
    assert predictions.tolist() == list(map(str, mr.load("m").predict(table).tolist()))


def test_negative_count_names_row(mrmtl):
    Path("shops.csv").write_text("shop,sales\na,1\n\na,-2\n", "utf-8")
    assert "row 4, column 'sales': '-2' is out of range" in mrmtl(f"{FIT} --loss poisson", 2)


def test_compare_per_task(mrmtl):
    report = mrmtl("compare shops.csv --task shop --target sales --features price --per-task")
    assert set(SHOPS["shop"]) <= set(report.split())


def test_intervals_and_similar_tasks(mrmtl):
    report = mrmtl(f"{FIT} --holdout 0 -o m.npz --similar s.csv")
    model = mr.load("m.npz")
    output = parse_csv(mrmtl("predict m.npz shops.csv --interval 0.8"))
    np.testing.assert_allclose(output[["lower", "upper"]], model.predict_interval(SHOPS, 0.8))
    pairs = read_csv("s.csv")
    np.testing.assert_allclose(pairs["support"], model.similar()["support"])
    assert "support" in report
    assert pairs["task"][pairs["support"].idxmax()] in report
    assert "--interval must be between 0 and 1" in mrmtl("predict m.npz shops.csv --interval 90", 2)


def test_fixed_graph_has_no_edges(mrmtl):
    assert "edge" not in mrmtl(f"{FIT} --holdout 0 --gamma0 inf -o m.npz --edges e.csv")
    assert "no graph was learned" in mrmtl.notes
    assert Path("e.csv").read_text("utf-8") == "first,second,weight\n"
    assert "needs a tuned regression" in mrmtl("predict m.npz shops.csv --interval 0.9", 2)


@pytest.mark.slow
def test_holdout_note(mrmtl, monkeypatch):
    report = mrmtl(FIT)
    assert "at random within each task" in report
    assert "RegMTL" not in report
    assert "beat" not in report
    errors = {"squared error": {"MRMTL": np.full(12, 4), "per-task": np.full(12, 9), "pooled": np.ones(12)}}
    monkeypatch.setattr(holdout, "compute_row_errors", lambda *_: errors)
    assert "pooled fit beat MRMTL on them: its root mean squared error is 50.00% lower" in mrmtl(FIT)


@pytest.mark.slow
def test_ensemble_certificate_note(mrmtl):
    report = mrmtl(f"{FIT} -o m")
    member_count = len(mr.load("m").members_)
    assert member_count > 1
    assert f"a weighted mean of {member_count} fits. All {member_count} are proven stationary" in report
    assert report.splitlines()[-2].split()[:3:2] == ["L", "-"]  # No gap is computed for L.
