"""Declared terms as expression graphs."""

import json

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.expression_graph import validate_nodes
from mrmtl_cvx.modeling.expression_graph.operations import OPERATIONS
from mrmtl_cvx.modeling.terms.recorded import record_terms
from mrmtl_cvx.testing.json_files import decode_term, encode_term
from tests.helpers import FIXTURES, ROOT
from tests.helpers.declarations import PENALTIES, evaluate_penalty

RNG = np.random.default_rng(0)
PROBLEM = mr.Problem(RNG.normal(size=(12, 3)), RNG.uniform(1, 3, 12), np.arange(12) % 3)
PINNED = FIXTURES / "declared_terms.json"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def record_penalty(function):
    return record_terms(PROBLEM.replace(penalties=[mr.CustomPenalty(function)]))["penalties"][0]


def record_loss(*arguments, **settings):
    return record_terms(PROBLEM.replace(loss=mr.CustomLoss(*arguments, **settings)))["loss"]


@pytest.mark.parametrize("name", PENALTIES)
def test_new_and_pinned_graphs_match_declaration(name):
    expected = evaluate_penalty(PENALTIES[name])
    assert np.isfinite(expected)
    written = json.loads(json.dumps(encode_term(record_penalty(PENALTIES[name]), []), allow_nan=False))
    for fields in (written, json.loads(PINNED.read_text("utf-8"))[name]):
        penalty = decode_term("penalties", fields, {}, "declared_penalty")
        assert evaluate_penalty(penalty.cvxpy) == pytest.approx(expected, rel=1e-7)


def test_every_operation_is_pinned_and_documented():
    terms = json.loads(PINNED.read_text("utf-8")).values()
    assert set(OPERATIONS) - {node["op"] for term in terms for node in term["nodes"]} == {"targets"}
    page = (ROOT / "docs/case-format.md").read_text("utf-8")
    assert [name for name in OPERATIONS if f"`{name}`" not in page] == []


def test_recording_copies_parameters_and_arrays():
    strength = cp.Parameter(nonneg=True, value=2.0)
    centre = np.ones(3)
    penalty = record_penalty(lambda W: strength * cp.norm1(W[0] - centre))
    strength.value = 5.0
    centre[:] = 0
    assert penalty.value(np.zeros((3, 3))) == 6
    assert penalty.text == "2 · norm1(W[0] - [1, 1, 1])"


def test_recorded_penalty_rejects_other_shapes():
    with pytest.raises(ValueError, match=r"saved for the shape \(3, 3\), not \(2, 3\)"):
        record_penalty(cp.norm1).value(np.zeros((2, 3)))


def test_loss_of_targets_alone_accepts_new_rows():
    loss = record_loss(lambda y, z: cp.exp(z) - cp.multiply(y, z), inverse_link=np.exp)
    assert loss.text == "exp(z) - y · z"
    assert loss.value(np.array([4.0]), np.array([1.0])) == pytest.approx(np.e - 4)
    assert loss.inverse_link(np.array([1.0])) == pytest.approx(np.e)


@pytest.mark.parametrize(
    "function", [lambda y, z: cp.square(np.log(y) - z), lambda y, z: cp.huber(y - z, y.std())]
)
def test_loss_with_derived_constants_rejects_new_targets(function):
    loss = record_loss(function)
    z = np.zeros(12)
    np.testing.assert_allclose(loss.value(PROBLEM.y, z), function(PROBLEM.y, cp.Constant(z)).value)
    with pytest.raises(ValueError, match="constants for the rows"):
        loss.value(2 * PROBLEM.y, z)


def test_unknown_link_is_not_guessed():
    loss = record_loss(lambda y, z: cp.square(y - z), inverse_link=np.sinh)
    with pytest.raises(ValueError, match="without its inverse_link"):
        loss.inverse_link(np.zeros(1))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([{"op": "Problem"}], "unknown operation"),
        ([{"op": "abs", "args": [0]}], "args of node 0"),
        ([{"op": "argument", "callback": "f"}], "unknown key"),
        ([{"op": "argument"}, *({"op": "add", "args": [k, k]} for k in range(40))], "expands to"),
    ],
)
def test_invalid_nodes(nodes, message):
    with pytest.raises(ValueError, match=message):
        validate_nodes(nodes, [0])


def test_formula_shows_every_term():
    problem = PROBLEM.replace(
        loss=mr.Huber(0.5),
        C=3,
        intercept=True,
        penalties=[mr.L1(0.25), mr.CustomPenalty(lambda L: -cp.log_det(L + np.eye(3)), on="L")],
        constraints=[mr.TotalDegree(4), mr.CustomConstraint(lambda z: cp.sum(z[:6]) <= 2, on="scores")],
    )
    assert problem.format_formula().splitlines() == [
        "minimize    3 · Σ ℓ(y, z) + ‖W‖^2 + tr(Wᵀ L W) + 0.5 · ‖L - L₀‖^2",
        "            + 0.25 · sum(|W|)",
        "            - log_det(L + array(3×3))",
        "subject to  L ∈ Laplacians",
        "            tr(L) = 4",
        "            sum(z[:6]) ≤ 2",
        "where       ℓ(y, z) = huber(y - z, 0.5)",
        "            z = x · W[task] + intercept[task]",
        "            L₀ = Complete, with 3 edges",
        "            3 tasks, 3 features, 12 rows",
    ]
    assert r"- \mathrm{log\_det}(L + \mathrm{array}(3\times 3))" in problem._repr_latex_()


def test_latex_escapes_labels():
    labels = np.array(["<b>$", "\\x{", "c"])[PROBLEM.task]
    latex = PROBLEM.replace(task=labels, constraints=[mr.ForbidEdges([labels[:2]])])._repr_latex_()
    assert "ForbidEdges" in latex
    assert latex.count("$") == 4 and "<" not in latex and latex.count("{") == latex.count("}")
