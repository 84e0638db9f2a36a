import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.cli import main
from mrmtl_cvx.optimization import reference
from tests.helpers import FIXTURES, ROOT

CASE = testing.get_case("two-tasks")


def write_answer(path, **parts):
    Path(path).parent.mkdir(exist_ok=True)
    file = {"format": "mrmtl-answer", "version": 1, **parts}
    Path(path).write_text(json.dumps(file, default=lambda array: array.tolist()), "utf-8")


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_verify(*arguments, **answer):
        if answer:
            write_answer("answer.json", **answer)
            arguments += ("answer.json",)
        status = main(["verify", *arguments])
        return status, "".join(capsys.readouterr())

    return run_verify


@pytest.mark.slow
def test_two_solvers_confirm_catalogue(verify):
    status, output = verify()
    rows = [line.split() for line in output.splitlines()[2:-1]]
    assert status == 0
    assert {row[0] for row in rows} == {case.name for case in testing.cases()}
    assert all(
        row[-1] == "ok" and {row[-4].rstrip(","), row[-3]} < {"CLARABEL", "SCS", "OSQP"} for row in rows
    )


def test_listed_files_verify(verify):
    paths = verify("--list")[1].splitlines()
    assert len(paths) == len(testing.cases())
    assert verify(paths[0])[0] == 0


def test_custom_case(verify):
    testing.write_case(CASE, "mine.json")
    assert verify("mine.json")[0] == 0
    testing.write_case(replace(CASE, name="\x1b[2J", expected_L=1.001 * CASE.expected_L), "mine.json")
    status, output = verify("mine.json")
    assert status == 1 and "WRONG" in output and "1 of 2 answers are right" in output and "\x1b" not in output
    assert verify("mine.json", "--tol", "0.01")[0] == 0


def test_answers_are_diagnosed(verify):
    fit = mr.solve(CASE.problem)
    parts = {
        "w_step": CASE.expected_W,
        "l_step": CASE.expected_L,
        "fit": {"W": fit.weights, "L": fit.laplacian},
    }
    status, output = verify("two-tasks", case="two-tasks", **parts)
    assert status == 0 and "3 of 3" in output
    status, output = verify("two-tasks", **{**parts, "w_step": CASE.expected_W.T})
    assert status == 1 and "2 of 3" in output and "transposed" in output
    status, output = verify("two-tasks", l_step=[[None, 0], [0, 0]])
    assert status == 1 and "NaN" in output


def test_flat_single_row(verify):
    assert verify("one-task", w_step=testing.get_case("one-task").expected_W[0], l_step=0)[0] == 0


@pytest.mark.parametrize(
    ("case", "answer", "message"),
    [
        ("missing.json", {}, "missing.json"),
        ("no-such-case", {}, "no case named"),
        ("two-tasks", {"case": "two-tasks"}, "none of w_step"),
        ("two-tasks", {"case": "one-task", "l_step": 0}, "answers the case 'one-task'"),
        ("two-tasks", {"W": 0}, "unknown key 'W'"),
        ("two-tasks", {"version": 2, "l_step": 0}, "newer"),
    ],
)
def test_bad_input_exits_2(verify, case, answer, message):
    status, output = verify(case, **answer)
    assert status == 2 and message in output and output.count("\n") == 1


def test_oracle_error_exits_3(verify, monkeypatch):
    monkeypatch.setattr(reference.WeightReference, "iterate_results", lambda *_, **__: iter(()))
    testing.write_case(CASE, "mine.json")
    status, output = verify("mine.json")
    assert status == 3 and "NOT JUDGED" in output and "WRONG" not in output


def test_documented_files(verify):
    page = (ROOT / "docs" / "case-format.md").read_text(encoding="utf-8")
    case, penalty, answer = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    for name, text in (("mine.json", case), ("answer.json", answer)):
        Path(name).write_text(text, "utf-8")
    assert verify("mine.json")[0] == verify("mine.json", "answer.json")[0] == 0
    document = json.loads(case)
    document["problem"]["penalties"] = [json.loads(penalty)]
    Path("fused.json").write_text(json.dumps(document), "utf-8")
    [term] = testing.read_case("fused.json").problem.penalties
    assert term.text == json.loads(penalty)["text"]
    assert term.value(np.array([[1.0], [3.0]])) == pytest.approx(0.6)


def test_directory_report(verify):
    write_answer("out/two-tasks.json", w_step=CASE.expected_W, l_step=CASE.expected_L)
    write_answer("out/other.json", case="huber", w_step=testing.get_case("huber").expected_W)
    status, output = verify("--answers", "out")
    assert status == 0 and "3 of 3" in output and output.count("judged by") == 1
    testing.write_case(replace(CASE, name="mine"), "out/my-case.json")
    status, output = verify("--answers", "out")
    assert status == 1 and "MISSING" in output and "3 of 4" in output
    write_answer("out/mine.json", w_step=2 * CASE.expected_W)
    status, output = verify("--answers", "out")
    assert status == 1 and "W is 2 times the right W" in output and "3 of 4" in output
    Path("out/cut.json").write_text("{", "utf-8")
    write_answer("out/no-such-case.json", l_step=0)
    status, output = verify("--answers", "out")
    assert status == 2 and output.count("UNREADABLE") == 2 and "3 of 6" in output


def test_directory_without_answers(verify):
    Path("out").mkdir()
    assert verify("--answers", "out") == (2, "mrmtl: error: the directory out contains no answer file\n")
    assert verify("--answers", "missing")[0] == 2


def test_convention_files_are_self_contained(verify):
    convention = ["loss_factor=0.5", "mean=true", "intercept=true", "transposed=true"]
    assert verify("--write-cases", "cases", "--convention", *convention)[0] == 0
    paths = list(Path("cases").iterdir())
    for path in paths:
        file = json.loads(path.read_text("utf-8"))
        R = np.array(file["R"])
        n = len(file["tasks"])
        d = len(file["tasks"][0]["X"][0])
        penalties = file["rho_graph"] * R @ R.T + file["rho_ridge"] * np.eye(n)
        system = 2 * np.kron(penalties, np.diag([1] * d + [0]))
        rhs = np.zeros(n * (d + 1))
        for k, task in enumerate(file["tasks"]):
            A = np.kron(np.eye(n)[k], np.c_[task["X"], np.ones(len(task["y"]))])
            system += A.T @ A / len(A)
            rhs += A.T @ task["y"] / len(A)
        answer = np.linalg.solve(system, rhs).reshape(n, d + 1).T
        write_answer(f"out/{path.name}", w_step=answer[:d].squeeze(), intercepts=answer[d].squeeze())
    status, output = verify("cases", "--answers", "out")
    assert status == 0 and f"{len(paths)} of {len(paths)}" in output and "no-ridge" in output
    assert verify("cases")[0] == 0
    assert verify("--write-cases", "cases", "--convention", "mean=true")[0] == 2
    assert "no setting 'los'" in verify("--write-cases", "new", "--convention", "los=squared")[1]


def test_wrong_stored_convention_answer(verify):
    assert verify("--write-cases", "cases", "--convention", "loss_factor=1/2", "graph_factor=.25")[0] == 0
    file = json.loads(Path("cases/ordinary.json").read_text("utf-8"))
    assert (file["convention"]["loss_factor"], file["convention"]["graph_factor"]) == (0.5, 0.25)
    file["expected"]["W"][0][0] += 0.01
    Path("mine.json").write_text(json.dumps(file), "utf-8")
    assert verify("mine.json")[0] == 1


def test_duplicate_case_names(verify):
    write_answer("out/mine.json", w_step=CASE.expected_W)
    for name in ("huber", "two-tasks"):
        testing.write_case(replace(testing.get_case(name), name="mine"), f"out/case-{name}.json")
    for cases in ([], ["out"]):
        status, output = verify(*cases, "--answers", "out")
        assert status == 2 and "2 case files hold a case named 'mine'" in output


def test_saved_fit_is_recertified(verify):
    fit = mr.solve(CASE.problem.replace(intercept=True), n_starts=1)
    mr.save(fit, "fit.npz", data=True)
    assert verify("fit.npz")[0] == 0
    mr.save(replace(fit, weights=1.01 * fit.weights), "forged", data=True)  # The stored certificate passes.
    status, output = verify("forged")
    assert status == 1 and "W is 1.01 times the right W" in output
    mr.save(fit, "fit.npz")
    status, output = verify("fit.npz")
    assert status == 2 and "data=True" in output


@pytest.mark.parametrize("name", ["command-line", "three-classes", "estimator-penalties", "unstored-graph"])
def test_version_1_model_files(verify, name):
    assert verify(str(FIXTURES / f"model_v1/{name}.npz"))[0] == 0


def test_modified_coefficients_fail(verify):
    model = mr.load(FIXTURES / "model_v1/regressor.npz")
    model.model_ = replace(model.model_, coefficients=model.model_.coefficients * [1, 1.001, 1])
    mr.save(model, "forged.npz", data=True)
    status, output = verify("forged.npz")
    assert status == 1 and "coefficients and its weights do not agree" in output


def test_every_member_is_verified(verify):
    data = mr.datasets.make_curves(n_tasks=12, n_features=4, n_rows=10)
    model = mr.MRMTLRegressorCV(0, constraints=[mr.WeightBounds(upper=1)]).fit(
        np.c_[data.task, data.X], data.y
    )
    mr.save(model, "ensemble.npz", data=True)
    status, output = verify("ensemble.npz")
    assert status == 0 and "member 2" in output
    last = model.members_[-1]
    last = replace(last, solution=replace(last.solution, weights=0.9 * last.solution.weights))
    model.model_ = replace(model.model_, members=(*model.members_[:-1], last))
    mr.save(model, "ensemble.npz", data=True)
    assert verify("ensemble.npz")[0] == 1
