"""Problem construction and input validation."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.io import loadmat, savemat

import mrmtl_cvx as mr
from tests.helpers.reference_solutions import (
    build_complete_laplacian,
    compute_relative_error,
    make_problem,
    solve_by_qr,
)

X = np.arange(12.0).reshape(6, 2) % 5
Y = np.array([1.0, -1, 2, 0, 3, 1])
TASK = ["b", "a", "b", "c", "a", "b"]


def solve_weights(problem):
    return mr.w_step(problem, build_complete_laplacian(problem.n_tasks))


def replace_entry(values, index, entry):
    values = np.array(values, dtype=object if entry is None else None)
    values[index] = entry
    return values


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.asfortranarray, np.float32, np.int8, pd.DataFrame, sp.csc_matrix, sp.coo_array],
)
def test_feature_matrix_types(convert):
    problem = mr.Problem(convert(X), pd.Series(Y, index=range(6, 0, -1)), pd.Categorical(TASK))
    assert (
        compute_relative_error(
            solve_weights(problem), solve_by_qr(mr.Problem(X, Y, TASK), build_complete_laplacian(3))
        )
        < 1e-9
    )


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "7", "NA"],
        [-1, 2, 10],
        [0.5, 1.0, 2.0],
        [(0, "x"), (0, "y"), (1, "x")],
        [2**63, 2**63 + 1, 2**70],
    ],
)
def test_weights_follow_sorted_labels(labels):
    task = [labels["abc".index(name)] for name in TASK]
    problem = mr.Problem(X, Y, task)
    assert problem.tasks.tolist() == labels
    assert problem.task.tolist() == task
    assert np.array_equal(solve_weights(problem), solve_weights(mr.Problem(X, Y, TASK)))


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_from_tasks(convert):
    masks = [np.array(TASK) == name for name in "cab"]
    weight = np.arange(6.0)
    Xs, ys, omegas = ([values[rows] for rows in masks] for values in (X, Y, weight))
    problem = mr.Problem.from_tasks(list(map(convert, Xs)), ys, list("cab"), sample_weight=omegas, C=2)
    expected = solve_by_qr(mr.Problem(X, Y, TASK, sample_weight=weight, C=2), build_complete_laplacian(3))
    assert compute_relative_error(solve_weights(problem), expected) < 1e-9


def test_from_tasks_accepts_matlab_cells(tmp_path):
    spans = [slice(0, 1), slice(1, 4), slice(4, 6)]
    arrays = {"X": X, "y": Y[:, None], "weight": np.arange(1, 7, dtype=np.uint8)[:, None]}
    cells = {name: np.fromiter((array[span] for span in spans), object) for name, array in arrays.items()}
    savemat(tmp_path / "tasks.mat", cells)
    loaded = loadmat(tmp_path / "tasks.mat")
    Xs, ys, weights = (loaded[name][0] for name in arrays)
    problem = mr.Problem.from_tasks(Xs, ys, sample_weight=weights, offset=ys)
    assert np.array_equal(problem.X, X)
    assert problem.y.tolist() == problem.offset.tolist() == Y.tolist()
    assert problem.sample_weight.tolist() == [1, 2, 3, 4, 5, 6]
    assert problem.task.tolist() == [0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("weight", [np.arange(1.0, 7), np.arange(1.0, 13).reshape(6, 2)])
def test_from_shared_omits_missing_targets(weight):
    wide = pd.DataFrame({"z": replace_entry(Y, 1, np.nan), "a": replace_entry(-Y, [0, 5], np.nan)})
    row, column = np.nonzero(wide.notna().to_numpy())
    row_weights = np.broadcast_to(weight.reshape(6, -1), (6, 2))[row, column]
    long = mr.Problem(X[row], wide.to_numpy()[row, column], wide.columns[column], sample_weight=row_weights)
    problem = mr.Problem.from_shared(X, wide, sample_weight=weight)
    assert problem.tasks.tolist() == ["a", "z"]
    assert (
        compute_relative_error(solve_weights(problem), solve_by_qr(long, build_complete_laplacian(2))) < 1e-9
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mr.Problem.from_tasks([], []), "at least one task"),
        (lambda: mr.Problem.from_tasks([X, X], [Y]), "2 tasks"),
        (lambda: mr.Problem.from_tasks([X, X], [Y, Y[1:]], ["p", "q"]), "task 'q'"),
        (lambda: mr.Problem.from_tasks([X], [Y.reshape(3, 2)]), r"y of task 0 .*\(6, 1\), not \(3, 2\)"),
        (lambda: mr.Problem.from_tasks([X, X[:, :1]], [Y, Y]), "task 1"),
        (lambda: mr.Problem.from_tasks([X, X], [Y, Y], ["p", "p"]), "distinct"),
        (lambda: mr.Problem.from_shared(X, np.c_[Y, Y * np.nan]), "task 1"),
        (lambda: mr.Problem.from_shared(X, np.c_[Y, Y + np.inf]), "infinity"),
        (lambda: mr.Problem.from_shared(X, np.c_[Y, Y], ["p"]), "label"),
    ],
)
def test_invalid_task_arrays(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": replace_entry(X, (4, 1), np.nan)}, "X .*NaN at row 4, column 1"),
        ({"X": sp.csr_array(replace_entry(X, (4, 1), np.inf))}, "X .*infinity at row 4, column 1"),
        ({"X": np.ma.masked_equal(X, 4)}, "X .*NaN"),
        ({"X": X + 1j}, "X .*complex"),
        ({"X": sp.csr_array(X + 1j)}, "X .*complex"),
        ({"X": np.ma.array(X + 1j)}, "X .*complex"),
        ({"X": X.astype(str)}, "X .*text"),
        ({"X": X[:, 0]}, "X .*shape"),
        ({"X": X[:, :0]}, "X .*one column"),
        ({"X": [[1, 2], [3]]}, "X .*rectangular"),
        ({"y": Y[:, None]}, "y .*shape"),
        ({"y": Y[1:]}, "y .*shape"),
        ({"y": replace_entry(Y, 2, np.inf)}, "y .*row 2"),
        ({"task": TASK[1:]}, "task .*6 rows"),
        ({"task": "abcabc"}, "task"),
        ({"task": replace_entry(TASK, 3, None)}, "missing label at row 3"),
        ({"task": replace_entry(Y, 3, np.nan)}, "missing label at row 3"),
        ({"task": pd.array(replace_entry(TASK, 3, None), dtype="string")}, "missing label at row 3"),
        ({"task": np.ma.masked_equal(np.arange(6), 3)}, "missing label at row 3"),
        ({"task": [1, "1", 1, 1, 1, 1]}, "one sortable kind"),
        ({"sample_weight": Y}, "sample_weight .*row 1"),
        ({"sample_weight": 0 * Y}, "sample_weight .*zero"),
        ({"offset": Y[1:]}, "offset .*shape"),
        ({"C": 0}, "C must"),
        ({"C": "1"}, "C must"),
        ({"gamma": -1}, "gamma must"),
        ({"gamma": np.inf}, "gamma must"),
        ({"gamma0": 0}, "gamma0 must"),
        ({"gamma0": np.nan}, "gamma0 must"),
        ({"loss": "l2"}, "loss must be one of"),
        ({"loss": abs}, "CustomLoss"),
        ({"loss": "hinge"}, r"-1 or \+1.*row 2"),
        ({"loss": "logistic"}, r"-1 or \+1"),
        ({"loss": "poisson"}, "non-negative.*row 1"),
        ({"lambda_": 1}, "lambda_"),
    ],
)
def test_invalid_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mr.Problem(**{"X": X, "y": Y, "task": TASK, **change})
    with pytest.raises((ValueError, TypeError), match=message):
        mr.Problem(X, Y, TASK).replace(**change)


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_problem_is_immutable(convert):
    features = convert(X)
    y = Y.copy()
    problem = mr.Problem(features, y, TASK)
    features *= 2
    y *= 2
    assert (problem.X[0, 1], problem.y[0]) == (1, 1)
    with pytest.raises(AttributeError, match="replace"):
        problem.C = 2
    with pytest.raises(ValueError, match="read-only"):
        problem.y[0] = 0
    with pytest.raises(ValueError, match="read-only"):
        problem.X[0, 1] = 7


def test_bounds_and_priors_are_copied():
    upper = np.ones(3)
    prior = build_complete_laplacian(3)
    problem = mr.Problem(X, Y, TASK, gamma0=np.inf, prior=prior, constraints=[mr.DegreeBounds(upper=upper)])
    upper *= 0.1
    prior *= 0.1
    assert mr.solve(problem.replace(task=TASK)).laplacian.diagonal() == pytest.approx(1)


def test_score_penalty_determines_objective_and_intercepts():
    penalty = mr.CustomPenalty(lambda scores: cp.sum_squares(scores - Y), on="scores")
    problem = mr.Problem(X, Y, TASK, loss=None, gamma=0, intercept=True, penalties=[penalty])
    W = np.arange(6.0).reshape(3, 2)
    residuals = pd.Series(Y - (X * W[problem.data.index]).sum(axis=1)).groupby(TASK)
    expected = (residuals.var(ddof=0) * residuals.size()).sum() + np.sum(W**2)
    assert problem.best_intercepts(W) == pytest.approx(residuals.mean().to_numpy())
    assert problem.objective(W, build_complete_laplacian(3)) == pytest.approx(expected)


def test_replace_preserves_other_arguments():
    problem = make_problem(weighted=True, shifted=True, C=2, gamma=3, prior=mr.Chain())
    other = problem.replace(y=-problem.y, offset=-problem.offset)
    assert compute_relative_error(mr.solve(other).weights, -mr.solve(problem).weights) < 1e-9
    assert problem.replace(C=5).X is problem.X
    assert problem.C == 2
    assert mr.solve(problem.replace(task=problem.task % 2)).laplacian.shape == (2, 2)


def test_pickle_and_repr():
    problem = make_problem("huber", constraints=[mr.ForbidEdges([(0, 2)])], prior=mr.Chain(), density=0.5)
    copy = pickle.loads(pickle.dumps(problem))
    assert np.array_equal(mr.solve(copy).weights, mr.solve(problem).weights)
    assert all(part in repr(copy) for part in ("5 tasks", "40 rows", "Huber(delta=0.3)", "ForbidEdges"))
