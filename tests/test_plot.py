import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import mrmtl_cvx as mr
from mrmtl_cvx import plot
from mrmtl_cvx.plot.labels import format_task_labels

DATA = mr.datasets.make_curves(7, 4, 10, n_test_rows=0)
LABELS = np.array([f"$\\bad{{{k}$" for k in range(7)])  # Invalid as TeX.
FIT = mr.solve(mr.Problem(DATA.X, DATA.y, LABELS[DATA.task]))


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def tuned_model():
    return mr.MRMTLRegressorCV(0, cv=2).fit(np.c_[DATA.task, DATA.X], DATA.y)


def compute_squared_distances(points):
    return ((points[:, None] - points) ** 2).sum(axis=2)


@pytest.mark.parametrize(
    "draw", [plot.task_graph, plot.distance_grid, plot.principal_components, plot.convergence]
)
def test_accepts_solution_or_estimator(draw, tuned_model):
    for fit in (FIT, tuned_model):
        ax = Figure().add_subplot()
        assert draw(fit, ax=ax) is ax and ax.has_data()
    with pytest.raises(TypeError, match="fitted estimator"):
        draw(mr.MRMTLRegressor(0))


def test_graph_edges_and_literal_labels(ax):
    plot.task_graph(FIT, ax).figure.savefig(io.BytesIO())
    assert len(ax.collections[0].get_segments()) == np.sum(FIT.laplacian < 0) // 2
    assert [text.get_text() for text in ax.texts] == LABELS.tolist()


def test_uniform_graph_has_no_edges(ax):
    plot.task_graph(mr.solve(FIT.problem.replace(gamma0=np.inf)), ax)
    assert len(ax.collections) == 1 and "no graph was learned" in ax.get_title()


def test_grid_values(ax):
    plot.distance_grid(FIT, ax).figure.savefig(io.BytesIO())
    np.testing.assert_allclose(ax.images[0].get_array(), compute_squared_distances(FIT.weights))


def test_large_grid_is_sampled(ax):
    W = np.random.default_rng(0).normal(size=(200_000, 2))
    assert plot.distance_grid(W, ax).images[0].get_array().shape == (500, 500)


def test_components_preserve_planar_distances(ax):
    W = np.random.default_rng(0).normal(size=(9, 2)) @ np.random.default_rng(1).normal(size=(2, 5))
    true_points, points = (line.get_xydata() for line in plot.principal_components(2 * W, W, ax).lines)
    np.testing.assert_allclose(compute_squared_distances(true_points), compute_squared_distances(W))
    np.testing.assert_allclose(compute_squared_distances(points), compute_squared_distances(2 * W))


def test_default_axes_are_3d():
    import matplotlib.pyplot as plt

    ax = plot.principal_components(FIT, DATA.weights)
    plt.close(ax.figure)
    assert ax.name == "3d"


def test_tuning_surface(ax, tuned_model):
    plot.tuning_surface(tuned_model, ax)
    assert ax.images[0].get_array().min() == tuned_model.cv_results_["loss"].min()
    assert tuned_model.best_params_["model"] in ax.get_title()
    assert {"no sharing", "pooled"} <= {label.get_text() for label in ax.get_xticklabels()}


@pytest.mark.slow
@pytest.mark.parametrize("values", [[10, 0.1, 1], [0, 0.1, 1]])
def test_path_lines_and_edge_counts(ax, values):
    fits = mr.path(FIT.problem.replace(gamma0=10.0), gamma=values)
    plot.path(fits, ax).figure.savefig(io.BytesIO())
    lines = ax.collections[0].get_segments()
    assert len(lines) == 7 and lines[0][:, 0].tolist() == sorted(values)
    assert (
        np.diff(np.ptp([line[:, 1] for line in lines], axis=0)) < 0
    ).all()  # The range shrinks with gamma.
    assert ax.texts[-1].get_text() == str(np.sum(fits[int(np.argmax(values))].laplacian < 0) // 2)


@pytest.mark.slow
def test_path_of_terms(ax):
    plot.path(mr.path(FIT.problem, penalties=[[mr.L1(2)], [mr.L1(1)]]), ax)
    assert (ax.get_xlabel(), ax.get_xscale()) == ("L1.strength", "linear")
    assert ax.collections[0].get_segments()[0][:, 0].tolist() == [1, 2]
    ax = plot.path(
        mr.path(FIT.problem, loss={"$\\bad{$": "squared", "Huber": "huber"}), Figure().add_subplot()
    )
    ax.figure.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$\\bad{$", "Huber"]
    with pytest.raises(ValueError, match="X changes them"):
        plot.path(mr.path(FIT.problem, X=[DATA.X, DATA.X[:, :2]]), ax)


POINTS = np.arange(14.0).reshape(7, 2) ** 2
POINT_FRAME = pd.DataFrame(POINTS, LABELS)


@pytest.mark.parametrize(
    "coordinates", [POINTS, POINT_FRAME[::-1], {"other": (0, 0), **dict(zip(LABELS[::-1], POINTS[::-1]))}]
)
def test_graph_coordinates(ax, coordinates):
    plot.task_graph(FIT, ax, coordinates=coordinates, max_edges=21).figure.savefig(io.BytesIO())
    lines, markers = ax.collections
    np.testing.assert_array_equal(markers.get_offsets(), POINTS)
    assert {text.get_text(): list(text.xy) for text in ax.texts} == dict(zip(LABELS, POINTS.tolist()))
    expected = POINTS[np.argwhere(np.triu(FIT.laplacian < 0))]
    assert sorted(line.tolist() for line in lines.get_segments()) == expected.tolist()


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        (POINTS.T, r"coordinates.*\(7, 2\)"),
        (POINT_FRAME[:-1], "no key or index label for the task.*6"),
        (pd.concat([POINT_FRAME, POINT_FRAME[2:3]]), "several rows for the task.*2"),
        (POINT_FRAME.assign(height=0), "coordinates of task.*0"),
        (POINT_FRAME.replace(49, np.nan), "coordinates of task.*3"),
    ],
)
def test_invalid_coordinates(ax, coordinates, message):
    with pytest.raises(ValueError, match=message):
        plot.task_graph(FIT, ax, coordinates=coordinates)


def test_coefficient_intervals(ax, tuned_model):
    rows = tuned_model.summary().query("term == 'x2'").sort_values("estimate")
    ends = np.array(plot.coefficients(tuned_model, "x2", ax, level=0.95).collections[0].get_segments())[
        :, :, 0
    ]
    np.testing.assert_allclose(ends.mean(axis=1), rows["estimate"])
    np.testing.assert_allclose(np.diff(ends)[:, 0], 2 * 1.96 * rows["standard_error"], rtol=1e-4)
    assert [float(label.get_text()) for label in ax.get_yticklabels()] == rows["task"].tolist()
    with pytest.raises(ValueError, match="term must be one of"):
        plot.coefficients(tuned_model, "x9", ax)


@pytest.mark.slow
def test_map_labels_do_not_overlap(ax):
    data = mr.datasets.make_curves(46, 3, 10, n_test_rows=0)
    table = pd.DataFrame(data.X).add_prefix("x").assign(task=[f"$\\bad{{{k}$" for k in data.task])
    plot.similarity_map(mr.MRMTLRegressor("task").fit(table, data.y), ax).figure.savefig(io.BytesIO())
    assert {text.get_text() for text in ax.texts} == set(table["task"])
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.slow
def test_one_task_with_one_feature():
    solution = mr.solve(mr.Problem([[1.0]], [0.0], ["a"]))
    for fit in (solution, mr.MRMTLRegressorCV(0).fit([[0, 1.0], [0, 2.0]], [0.0, 1.0])):
        figure = plot.overview(fit)
        figure.savefig(io.BytesIO(), dpi=20)
        assert sum(ax.has_data() for ax in figure.axes) >= 2
        assert not any("round" in ax.get_xlabel() for ax in figure.axes)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["gamma", "C"])
def test_path_label_anchors(ax, setting):
    plot.path(mr.path(FIT.problem, **{setting: [0.01, 1.0]}), ax).figure.savefig(io.BytesIO())
    anchors = {text.get_text(): text.xy for text in ax.texts[:7]}
    for label, line in zip(LABELS, ax.collections[0].get_segments(), strict=True):
        np.testing.assert_array_equal(anchors[label], line[0 if setting == "gamma" else -1])


def test_map_colours_follow_components(ax, tuned_model, monkeypatch):
    pairs = pd.DataFrame({"task": [0, 1, 3, 5], "other": [1, 2, 4, 6], "support": [1, 0.9, 0.8, 0.5]})
    monkeypatch.setattr(type(tuned_model), "similar", lambda _: pairs.astype(float))
    colours = [
        tuple(colour) for colour in plot.similarity_map(tuned_model, ax).collections[1].get_facecolors()
    ]
    assert [colours.index(colour) for colour in colours] == [0, 0, 0, 3, 3, 5, 5]
    assert len(set(colours[5][:3])) == 1 and "grey" in ax.get_title() and "share a colour" in ax.get_title()


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (["North", "Northern Territory and islands"], ["North", "Northern Territory …"]),
        (
            ["Leisure and Hospitality: series 10", "Leisure and Hospitality: series 11"],
            ["Leisure a… series 10", "Leisure a… series 11"],
        ),
        (
            ["Unemployment rate in 2018, adjusted", "Unemployment rate in 2019, adjusted"],
            ["Unemploym… 2018, ad…", "Unemploym… 2019, ad…"],
        ),
        ([1000001.0, 1000002.0, 0.25], ["1000001", "1000002", "0.25"]),
        ([0.3, 0.1 + 0.2], ["0.3", "0.30000000000000004"]),
    ],
)
def test_label_text(tasks, expected):
    assert format_task_labels(np.array(tasks)) == expected


def test_random_labels_stay_distinct():
    rng = np.random.default_rng(0)
    parts = ["Australian Capital Territory", "Australian Capital", ": ", "…", "\n", "\\n", "1", "x" * 30]
    for _ in range(100):
        tasks = np.unique(["".join(rng.choice(parts, rng.integers(1, 6))) for _ in range(30)])
        assert len(set(format_task_labels(tasks))) == len(tasks)


@pytest.mark.slow
def test_every_plot_has_distinct_labels():
    names = np.array([f"Leisure and Hospitality: series {index}" for index in range(7)])[DATA.task]
    model = mr.MRMTLRegressor("task").fit(pd.DataFrame(DATA.X).add_prefix("x").assign(task=names), DATA.y)
    fits = mr.path(FIT.problem.replace(task=names), gamma=[0.1, 1.0])
    axes = [plot.path(fits, Figure().add_subplot())]
    for draw in (plot.coefficients, plot.similarity_map, plot.task_graph, plot.distance_grid):
        axes.append(draw(model, ax=Figure().add_subplot()))
    for ax in axes:
        texts = {text.get_text() for text in ax.findobj(Text)}
        assert {f"Leisure a…: series {index}" for index in range(7)} <= texts


@pytest.mark.slow
def test_default_file_plots_without_member_weights(tuned_model, tmp_path):
    mr.save(tuned_model, tmp_path / "model.npz")
    loaded = mr.load(tmp_path / "model.npz")
    for draw in (plot.task_graph, plot.principal_components, plot.convergence, plot.tuning_surface):
        assert draw(loaded, ax=Figure().add_subplot()).has_data()
    # The grid shows the final coefficients of the standardized features, with the intercept.
    coefficients = np.c_[
        loaded.coef_ * DATA.X.std(axis=0), loaded.intercept_ + loaded.coef_ @ DATA.X.mean(axis=0)
    ]
    grid = plot.distance_grid(loaded, Figure().add_subplot()).images[0].get_array()
    np.testing.assert_allclose(grid, compute_squared_distances(coefficients), atol=1e-9)
    expected, actual = (plot.overview(model).axes for model in (tuned_model, loaded))
    assert [ax.get_title() for ax in actual] == [ax.get_title() for ax in expected]
