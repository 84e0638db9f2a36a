import numpy as np
import pytest

import mrmtl_cvx as mr


@pytest.fixture(scope="module")
def problem():
    data = mr.datasets.make_curves(5, 3, 10)
    return mr.Problem(data.X, data.y, data.task)


def test_table_rows(problem):
    fits = {
        "RegMTL": mr.regmtl(problem),
        "<b>single</b>": mr.single_task(problem),
        "c": mr.clustered_mtl(problem, 2),
    }
    table = mr.side_by_side(fits)
    names, objectives, edges, distances, statuses, *_ = zip(*table.rows)
    first = fits["RegMTL"].weights
    expected = [np.sqrt(np.sum((fit.weights - first) ** 2) / np.sum(first**2)) for fit in fits.values()]
    assert names == tuple(fits) and edges == ("10", "0", "-")
    assert statuses == ("stationary", "stationary", "optimal")
    assert list(map(float, distances)) == pytest.approx(expected, rel=5e-3)
    assert list(map(float, objectives)) == pytest.approx([fit.objective for fit in fits.values()])
    assert "&lt;b&gt;single" in table._repr_html_()


def test_unconverged_fit_is_marked(problem):
    with pytest.warns(mr.ConvergenceWarning):
        assert "NOT stationary" in repr(mr.side_by_side({"short": mr.solve(problem, max_iter=1)}))


def test_invalid_input(problem):
    fit = mr.solve(problem)
    with pytest.raises(TypeError, match="dict from names to fits"):
        mr.side_by_side([fit])
    with pytest.raises(TypeError, match="'b' must be a fit"):
        mr.side_by_side({"a": fit, "b": problem})
    with pytest.raises(ValueError, match="'b' must have the same tasks"):
        mr.side_by_side({"a": fit, "b": mr.solve(problem.replace(task=problem.task + 1))})
