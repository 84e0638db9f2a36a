import copy
import json
import random

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx import testing
from mrmtl_cvx.modeling.terms.registry import CONSTRAINT_CODECS, LOSS_CODECS, PENALTY_CODECS
from mrmtl_cvx.problems import exact
from mrmtl_cvx.testing.json_files import MAX_BYTES

FILES = {path.stem: path for path in testing.case_files()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.json"


def test_catalogue_covers_all_terms():
    cases = testing.cases()
    assert len(cases) >= 40 and len(testing.cases(exact=True)) >= 10
    assert {case.name for case in cases} == set(FILES)
    assert all(case.purpose and case.source for case in cases)
    term_types = {
        type(term) for c in cases for term in (c.problem.loss, *c.problem.constraints, *c.problem.penalties)
    }
    assert term_types == {codec.kind for codec in (LOSS_CODECS | CONSTRAINT_CODECS | PENALTY_CODECS).values()}
    assert any(case.problem.intercept for case in cases)
    assert any(set(case.problem.tasks) - set(case.problem.task) for case in cases)


@pytest.mark.parametrize("case", [c for c in testing.cases(plain=False) if c.problem.gamma0 < np.inf])
def test_extensions_change_answers(case):
    plain_problem = case.problem.replace(
        constraints=(), penalties=(), prior=None, sample_weight=None, offset=None
    )
    plain_problem = plain_problem.replace(intercept=False)
    if not case.problem.data.sum_by_task().all():  # An ignored task without rows would have zero weights.
        assert abs(case.expected_W[case.problem.data.sum_by_task() == 0]).min() > 0.01
        return
    W = mr.w_step(plain_problem, case.given_L)
    L = mr.l_step(plain_problem, case.given_W)
    assert max(abs(W - case.expected_W).max(), abs(L - case.expected_L).max()) > 0.01


def test_edge_cases_match_purpose():
    get = testing.get_case
    assert not get("graph-empties").expected_L.any()
    assert not get("graph-splits").expected_L[:2, 2:].any() and get("graph-splits").expected_L[0, 1] < 0
    assert get("edge-at-threshold").expected_L.tolist() == [[1, -1, 0], [-1, 2, -1], [0, -1, 1]]
    assert -0.01 < get("edge-barely-present").expected_L[0, 2] < 0
    assert set(np.sign(get("l1").expected_W.round(9)).flat) == {-1, 0, 1}
    assert (abs(get("l21").expected_W).max(axis=0) < 1e-6).sum() in (1, 2)
    assert np.linalg.matrix_rank(get("trace-norm").expected_W, 1e-6) in (1, 2)


@pytest.mark.parametrize("case", [case for case in testing.cases(exact=True) if case.problem.n_tasks <= 4])
def test_exact_answers_are_reproduced(case):
    np.testing.assert_array_equal(exact.solve_w_step(case.problem, case.given_L), case.expected_W)
    np.testing.assert_array_equal(exact.solve_l_step(case.problem, case.given_W), case.expected_L)


@pytest.mark.parametrize("case", testing.cases("hinge"))
def test_case_name_is_parameter_id(case, request):
    assert request.node.callspec.id == case.name


def test_filters():
    assert {type(c.problem.loss) for c in testing.cases(["huber", "hinge"])} == {mr.Huber, mr.Hinge}
    plain = {case.name for case in testing.cases("squared", plain=True)}
    assert "two-tasks" in plain and not plain & {"l1", "offset", "regmtl", "chain-prior", "sample-weights"}
    assert [case.plain for case in testing.random_cases(4, "huber")] == [True, False, True, False]
    with pytest.raises(ValueError, match="not 'squares'"):
        testing.cases("squares")


def test_case_round_trip(path):
    for file in FILES.values():
        testing.write_case(testing.read_case(file), path)
        assert json.loads(path.read_bytes()) == json.loads(file.read_bytes())


def test_intercepts_and_empty_tasks_round_trip(path):
    problem = testing.get_case("two-tasks").problem.replace(intercept=True, tasks=[1, 2, 3])
    testing.write_case(testing.make_case("mine", problem), path)
    case = testing.read_case(path)
    assert case.problem.intercept and case.problem.tasks.tolist() == [1, 2, 3] and not case.plain
    testing.assert_w_step(case.problem, case.given_L, case.expected_W)


def test_labels_stay_text(path):
    labels = ["007", "7", "=1+1", "NA", "Zürich", "inf", "[\n 1 ]", "\x1b[31m"]
    constraints = [mr.ForbidEdges([("inf", "007")]), mr.DegreeBounds(upper={"7": 0.5})]
    problem = mr.Problem(np.ones((8, 1)), np.arange(8), labels, constraints=constraints)
    testing.write_case(testing.make_case("mine", problem), path)
    case = testing.read_case(path)
    assert case.problem.task.tolist() == labels
    testing.assert_l_step(case.problem, case.given_W, case.expected_L)
    verdict = testing.judge_w_step(case.problem, case.given_L, case.expected_W + np.eye(8, 1))
    assert r"task '\x1b[31m'" in str(verdict)


def test_custom_atom_keeps_existing_file(path):
    class Absolute(cp.abs):
        pass

    path.write_text("old", "utf-8")
    case = testing.get_case("two-tasks")
    problem = case.problem.replace(loss=mr.CustomLoss(lambda y, z: Absolute(y - z)))
    with pytest.raises(ValueError, match="not CVXPY's atoms"):
        testing.write_case(copy.replace(case, problem=problem), path)
    assert path.read_text("utf-8") == "old"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "newer"),
        ("mrmtl-case", "mrmtl-answer", '"format": "mrmtl-case"'),
        ('"gamma":', '"gama":', "unknown key 'gama'"),
        ('"C": 1.5,', "", "lacks the key 'C'"),
        ('"C": 1.5,', '"C": 1.5, "C": 2,', "'C' appears twice"),
        ('"C": 1.5', '"C": NaN', "C must be"),
        ('"C": 1.5', '"C": 1' + "0" * 400, "too large"),
        ('"squared"', "\"__import__('os').getcwd()\"", "must be one of squared"),
        ('"squared"', '"huber"', "lacks the key 'delta'"),
        ('"tasks": [1, 2]', '"tasks": [2, 1]', "tasks must list"),
        ('"task": [1,', '"task": [null,', "label must be"),
        ("[0.75, -0.75]", "[0, 0.75]", "w_step.L is not a Laplacian"),
        ("[0.75, -0.75]", "[0.75]", "w_step.L must be a rectangular"),
        ("{", "[" * 100_000, "corrupt"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_file_error(path, old, new, message):
    path.write_text(FILES["two-tasks"].read_text("utf-8").replace(old, new, 1), "utf-8")
    with pytest.raises(ValueError, match=f"case.json: .*{message}"):
        testing.read_case(path)


def test_truncated_and_oversized_files(path):
    content = FILES["two-tasks"].read_bytes()
    for length in range(0, len(content) - 1, 37):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            testing.read_case(path)
    path.write_bytes(content + b" " * MAX_BYTES)
    with pytest.raises(ValueError, match="larger than the limit"):
        testing.read_case(path)


def mutate_document(file, rng):
    """Return the serialized file with a few bytes changed, or with one nested value replaced."""
    if rng.random() < 0.3:
        content = bytearray(json.dumps(file).encode())
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.randrange(256)
        return bytes(content)
    node = file = copy.deepcopy(file)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    invalid_values = [
        None,
        True,
        -1,
        0,
        1e308,
        10**400,
        np.nan,
        "",
        "inf",
        "\ud800",
        [],
        [[]],
        [None],
        {},
        {"name": []},
    ]
    node[key] = rng.choice(invalid_values)
    return json.dumps(file).encode()


@pytest.mark.slow
def test_fuzzed_files(path):
    rng = random.Random(0)
    case = testing.get_case("two-tasks")
    rejected_count = 0
    names = ("mixed-constraints", "weight-box", "chain-prior", "quantile-wide", "several-fixed-points", "l1")
    answer = {
        "format": "mrmtl-answer",
        "version": 1,
        "w_step": [[0] * 3] * 2,
        "fit": {"W": [[1]], "L": [[0]]},
    }
    files = [answer, *(json.loads(FILES[name].read_bytes()) for name in names)]
    for _ in range(1500):
        file = rng.choice(files)
        path.write_bytes(mutate_document(file, rng))
        try:
            if file is answer:
                testing.read_answer(path, case)
            else:
                testing.read_case(path)
        except ValueError as error:
            assert str(path) in str(error)
            rejected_count += 1
    assert 1000 < rejected_count < 1500
