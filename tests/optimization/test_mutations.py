"""A fault in the fast path must fail the certificate, and must not reach the reference or the oracle."""

from copy import replace

import cvxpy as cp
import numpy as np
import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.modeling.terms.losses import LOSSES, NAMED_LOSSES
from mrmtl_cvx.modeling.terms.registry import CONSTRAINT_CODECS, PENALTY_CODECS
from mrmtl_cvx.optimization.conic.step import ConicWeightStep
from mrmtl_cvx.optimization.definitions import DEFINITIONS
from mrmtl_cvx.optimization.extended import ExtendedSolver
from tests.helpers.reference_solutions import build_complete_laplacian, compute_relative_error, make_problem

FACTOR = 1.002
WEIGHT_TERMS = [mr.L1(2.0), mr.L21(3.0), mr.TraceNorm(3.0), mr.WeightBounds(-0.3, 0.3)]
GRAPH_TERMS = [
    mr.LogDegree(3.0),
    mr.ForbidEdges([(0, 2)]),
    mr.EdgeBounds(0.2, 0.8),
    mr.DegreeBounds(upper=1.5),
    mr.TotalDegree(6.0),
]


def add_term(problem, term):
    return problem.replace(**{"penalties" if isinstance(term, mr.Penalty) else "constraints": [term]})


def scale_term(term):
    fields = {name: FACTOR * value for name, value in vars(term).items() if isinstance(value, float)}
    return replace(term, **fields)


def inject_loss_fault(monkeypatch, loss_type):
    """Scale every NumPy method alike, so that they stay consistent with each other."""
    if issubclass(loss_type, mr.KinkedLoss):
        kinks = loss_type.kinks
        monkeypatch.setattr(
            loss_type, "kinks", lambda self, y: [(at, FACTOR * a, FACTOR * b) for at, a, b in kinks(self, y)]
        )
        return
    for name in ("value", "slope", "curvature"):
        method = getattr(loss_type, name)
        monkeypatch.setattr(loss_type, name, lambda self, y, z, method=method: FACTOR * method(self, y, z))


def inject_term_fault(monkeypatch, term):
    """Make every NumPy method that of a term whose parameters are 0.2% larger."""
    term_type = type(term)
    if term_type is mr.ForbidEdges:
        monkeypatch.setattr(
            term_type, "tighten", lambda _, bounds, tasks: bounds.limit_pairs(np.r_[0], np.r_[2], 0, 0.002)
        )
        return
    faulty = scale_term(term)
    names = ("tighten", "evaluate_graph") if term.on == "L" else ("envelope", "prox", "value")
    for name in names:
        if hasattr(term_type, name):
            method = getattr(term_type, name)
            monkeypatch.setattr(
                term_type, name, lambda _, *arguments, method=method: method(faulty, *arguments)
            )


def assert_weight_fault_is_contained(monkeypatch, problem, inject_fault):
    L = build_complete_laplacian(5)
    expected = mr.w_step(problem, L)
    inject_fault()
    monkeypatch.setattr(ExtendedSolver, "supports_problem", lambda _: False)  # It would repair the answer.
    with pytest.raises(mr.SolverError, match="failed its certificate"):
        mr.w_step(problem, L, "fast")
    with pytest.warns(mr.ConvergenceWarning):
        fit = mr.solve(problem.replace(gamma0=np.inf), max_iter=2)
    assert not fit.certificate.weights.ok
    assert compute_relative_error(fit.weights, expected) > 1e-5
    assert compute_relative_error(mr.w_step(problem, L, "cvxpy"), expected) < 2e-6
    assert mr.testing.judge_w_step(problem, L, expected).ok


def test_every_builtin_term_is_mutated():
    codecs = CONSTRAINT_CODECS | PENALTY_CODECS
    assert {type(term) for term in WEIGHT_TERMS + GRAPH_TERMS} == {codec.kind for codec in codecs.values()}
    assert set(DEFINITIONS) == {*NAMED_LOSSES.values(), *(codec.kind for codec in codecs.values())}


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_fault_in_loss(loss, monkeypatch):
    problem = make_problem("logistic" if loss == "binomial" else loss, C=0.3)
    if loss == "binomial":
        problem = problem.replace(loss=loss, y=(problem.y + 1.5) / 3)
    assert_weight_fault_is_contained(
        monkeypatch, problem, lambda: inject_loss_fault(monkeypatch, type(problem.loss))
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize("term", WEIGHT_TERMS, ids=repr)
def test_fault_in_weight_term(term, loss, monkeypatch):
    problem = add_term(make_problem(loss, C=2.0), term)
    assert_weight_fault_is_contained(monkeypatch, problem, lambda: inject_term_fault(monkeypatch, term))


@pytest.mark.parametrize("term", GRAPH_TERMS, ids=repr)
def test_fault_in_graph_term(term, monkeypatch):
    problem = add_term(make_problem(gamma0=2.0), term)
    W = mr.w_step(problem, np.zeros((5, 5)))
    expected = mr.l_step(problem, W)
    inject_term_fault(monkeypatch, term)
    problem = problem.replace()  # The first has cached its bounds.
    with pytest.raises(mr.SolverError, match="failed its certificate"):
        mr.l_step(problem, W, "fast")
    assert compute_relative_error(mr.l_step(problem, W, "cvxpy"), expected) < 2e-6
    assert mr.testing.judge_l_step(problem, W, expected).ok


@pytest.mark.slow
def test_fault_in_conic_solver(monkeypatch):
    problem = make_problem(penalties=[mr.CustomPenalty(lambda W: 2 * cp.norm1(W))])
    expected = mr.w_step(make_problem(penalties=[mr.L1(2)]), build_complete_laplacian(5))
    compute_gradient = ConicWeightStep.compute_gradient
    monkeypatch.setattr(
        ConicWeightStep, "compute_gradient", lambda self, u: FACTOR * compute_gradient(self, u)
    )
    with pytest.raises(mr.SolverError, match="failed its certificate"):
        mr.w_step(problem, build_complete_laplacian(5), "fast")
    assert mr.testing.judge_w_step(problem, build_complete_laplacian(5), expected).ok
