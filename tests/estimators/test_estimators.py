"""The estimators at given settings, and what all four share."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import mrmtl_cvx as mr
from mrmtl_cvx.datasets import make_curves
from mrmtl_cvx.metrics import nmse_scorer
from mrmtl_cvx.model_selection import TaskKFold

REGRESSORS = [mr.MRMTLRegressor, mr.MRMTLRegressorCV]
CLASSIFIERS = [mr.MRMTLClassifier, mr.MRMTLClassifierCV]
UNREGULARISED = {"C": 1e9, "gamma": 0.0}


def make_table(n=8, d=4, rows=14, seed=0):
    data = make_curves(n, d, rows, n_test_rows=0, noise=0.5, random_state=seed)
    return np.column_stack([data.task, data.X]), data.y + data.task


def make_target(kind, y):
    return y > np.median(y) if kind in CLASSIFIERS else y


def predict_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


# Three of the checks fill the task column with random reals and then predict for other ones.
@parametrize_with_checks(
    [kind(0, unknown_task="population") for kind in (mr.MRMTLRegressor, mr.MRMTLClassifier)]
)
def test_scikit_learn_conformance(estimator, check):
    check(estimator)


def test_unregularized_fit_is_least_squares():
    X, y = make_table()
    X[:, 1:] = X[:, 1:] * [1e-3, 1, 50, 1e4] + [5, -3, 1e3, 0]
    model = mr.MRMTLRegressor(0, **UNREGULARISED).fit(X, y)
    for k in range(8):
        actual = LinearRegression(tol=1e-14).fit(X[X[:, 0] == k, 1:], y[X[:, 0] == k])
        np.testing.assert_allclose(model.coef_[k], actual.coef_, rtol=1e-5)
        np.testing.assert_allclose(model.intercept_[k], actual.intercept_, rtol=1e-5)


def test_unregularized_fit_matches_glm():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.zeros(300), rng.normal(size=(300, 2)) + 2])
    labels = np.where(X[:, 1] - X[:, 2] + rng.logistic(size=300) > 0, "yes", "no")
    heavy = np.full(300, 1e12)  # row weights that drown the ridge
    expected = LogisticRegression(tol=1e-12).fit(X[:, 1:], labels, heavy).predict_proba(X[:, 1:])
    model = mr.MRMTLClassifier(0, **UNREGULARISED).fit(X, labels)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)
    counts = rng.poisson(np.exp(X[:, 1]))
    expected = PoissonRegressor(alpha=0, tol=1e-12, max_iter=1000).fit(X[:, 1:], counts).predict(X[:, 1:])
    model = mr.MRMTLRegressor(0, loss="poisson", **UNREGULARISED).fit(X, counts)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS + CLASSIFIERS)
def test_table_type_invariance(kind):
    X, y = make_table()
    X, y = np.round(2 * X), make_target(kind, y)
    X[:, 4] = X[:, 4] > 0
    expected = predict_scores(kind(0).fit(X, y), X)
    frame = pd.DataFrame(X.astype(int), columns=list("tabcd")).astype({"d": bool})
    unused = frame.assign(t=pd.Categorical(frame.t, categories=range(-3, 40)))
    tables = [
        (0, X.astype(int)),
        (0, sp.csr_array(X)),
        (0, X.tolist()),
        (-1, np.roll(X, -1, axis=1)),
        ("t", frame),
        ("t", unused),
        ("t", pl.DataFrame({name: frame[name].to_numpy() for name in frame})),
        ("t", frame.assign(t=frame.t + 2**60)),
    ]
    for column, same in tables:
        model = kind(column).fit(same, y)
        assert len(model.tasks_) == 8
        np.testing.assert_allclose(predict_scores(model, same), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS + CLASSIFIERS)
def test_row_and_column_order_invariance(kind):
    X, y = make_table()
    y, order, columns = make_target(kind, y), np.random.default_rng(0).permutation(len(y)), [0, 3, 1, 4, 2]
    shuffled = kind(0).fit(X[order][:, columns], y[order])
    np.testing.assert_allclose(
        predict_scores(shuffled, X[:, columns]), predict_scores(kind(0).fit(X, y), X), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "discrete"),
    [
        *((kind, False) for kind in REGRESSORS + CLASSIFIERS),
        (mr.MRMTLRegressor, True),
        (mr.MRMTLClassifier, True),
    ],
)
def test_integer_weights_equal_copies(kind, discrete):
    X, y = make_table()
    X[:, 1:] = np.sign(X[:, 1:]) if discrete else X[:, 1:]
    y, k = make_target(kind, y.round()), np.random.default_rng(0).integers(0, 4, len(y))
    copied = kind(0).fit(X.repeat(k, axis=0), y.repeat(k))
    np.testing.assert_allclose(predict_scores(kind(0).fit(X, y, k), X), predict_scores(copied, X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "huber", "absolute"])
@pytest.mark.parametrize("kind", REGRESSORS)
def test_unit_invariance(kind, loss):
    X, y = make_table()
    moved = X * [1, 1e-4, -3, 1e5, 1] + [0, 2, -1e3, 0, 1e6]
    expected = kind(0, loss=loss).fit(X, y).predict(X)
    predicted = kind(0, loss=loss).fit(moved, 1e4 - 250 * y).predict(moved)
    np.testing.assert_allclose((1e4 - predicted) / 250, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS)
def test_degenerate_tables(kind):
    X, y = make_table()
    constant = kind(0).fit(X, np.full(len(y), 0.1))
    np.testing.assert_allclose(constant.predict(X), 0.1)
    padded = np.column_stack([X, np.full(len(y), 0.7)])
    assert np.all(kind(0).fit(padded, y).coef_[:, -1] == pytest.approx(0, abs=1e-9))
    twins = kind(0).fit(np.column_stack([X[:, 0], np.tile(X[:14, 1:], (8, 1))]), np.tile(y[:14], 8))
    np.testing.assert_allclose(twins.coef_ - twins.coef_[0], 0, atol=1e-6)
    exact = X[:, 1:] @ [1, 2, 3, 4]
    # With the share of the target's variance that may be left.
    others = [(X[:, :1], y, 0.7), (X[::14], y[::14], 1), (X[:14], y[:14], 0.2), (X[:1], y[:1], 0)]
    for rows, target, left in [*others, (X, exact, 0.01), (X, X[:, 0], 0.01)]:
        model = kind(0).fit(rows, target)
        assert model.certificate_.ok
        assert np.mean((model.predict(rows) - target) ** 2) <= left * np.var(target) + 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
def test_single_class_task(kind, loss):
    X, _ = make_table(rows=30)
    labels = np.array(["ant", "bee", "cat"])[X[:, 1:4].argmax(axis=1)]
    labels[X[:, 0] == 2] = "bee"
    model = kind(0, loss=loss).fit(X, labels)
    assert model.coef_.shape == (3, 8, 4)
    assert model.certificate_.ok
    assert model.score(X, labels) > 0.85
    assert hasattr(model, "predict_proba") == (loss == "logistic")


@pytest.mark.parametrize("kind", REGRESSORS)
def test_weights_match_reference(kind):
    model = kind(0).fit(*make_table())
    W = mr.w_step(model.problem_, model.solution_.laplacian, backend="cvxpy")
    np.testing.assert_allclose(model.solution_.weights, W, atol=1e-5)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_constraints_use_original_units(kind):
    X, y = make_table()
    X[:, 1:] *= [100, 1, 0.01, 1]
    lower, upper = [-0.002, 0, -np.inf, 0.5], [0.001, np.inf, 20, 0.6]
    terms = [mr.WeightBounds(lower, upper), mr.ForbidEdges([(0, 1)])]
    model = kind(0, constraints=terms, prior=mr.Chain()).fit(X, y)
    assert np.all(model.coef_ >= np.subtract(lower, 1e-7)) and np.all(model.coef_ <= np.add(upper, 1e-7))
    assert np.isclose(model.coef_[:, 0], 0.001).any() or np.isclose(model.coef_[:, 0], -0.002).any()
    assert 1 not in model.edges_.neighbours(0)
    assert model.certificate_.ok


@pytest.mark.parametrize("kind", REGRESSORS)
def test_quantile_loss_level(kind):
    X, y = make_table(rows=60)
    assert np.mean(y <= kind(0, loss=mr.Quantile(0.9)).fit(X, y).predict(X)) == pytest.approx(0.9, abs=0.05)


def test_predicts_by_task():
    X, y = make_table()
    model = mr.MRMTLRegressor(0).fit(X, y)
    task = X[:, 0].astype(int)
    expected = (X[:, 1:] * model.coef_[task]).sum(axis=1) + model.intercept_[task]
    np.testing.assert_allclose(model.predict(X[::-1]), expected[::-1])
    np.testing.assert_allclose([model.predict(X[[row]])[0] for row in (3, 50, 111)], expected[[3, 50, 111]])


def test_unknown_task():
    X, y = make_table()
    model, unknown_row = mr.MRMTLRegressor(0).fit(X, y), np.array([[99, 1, 2, 3, 4]])
    with pytest.raises(ValueError, match="task 99 "):
        model.predict(unknown_row)
    all_tasks = np.column_stack([np.arange(8), np.tile(unknown_row[:, 1:], (8, 1))])
    expected = model.predict(all_tasks).mean()
    assert model.set_params(unknown_task="population").predict(unknown_row) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS)
def test_attach_beats_single_task_fit(kind):
    data = make_curves(40, 12, 15, noise=0.5)
    X, test = np.column_stack([data.task, data.X]), np.column_stack([data.task_test, data.X_test])
    new, selected = np.isin(data.task, [5, 30]), np.isin(data.task_test, [5, 30])
    few = new & (np.arange(len(new)) % 15 < 6)
    model = kind(0).fit(X[~new], data.y[~new])
    before = model.predict(X[~new])
    model.attach(X[few], data.y[few])
    single_task = mr.MRMTLRegressor(0, gamma=0.0).fit(X[few], data.y[few])
    errors = [
        np.mean((fit.predict(test[selected]) - data.y_test[selected]) ** 2) for fit in (model, single_task)
    ]
    assert errors[0] < 0.6 * errors[1]
    assert model.tasks_.tolist() == list(range(40))
    np.testing.assert_array_equal(model.predict(X[~new]), before)
    with pytest.raises(ValueError, match="already in the model"):
        model.attach(X[few], data.y[few])


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS + CLASSIFIERS)
def test_pickle_and_clone(kind):
    X, y = make_table()
    model = kind(0).fit(X, y := make_target(kind, y))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    np.testing.assert_array_equal(clone(model).fit(X, y).coef_, model.coef_)


@pytest.mark.slow
def test_pipeline_grid_search_and_cross_val_predict():
    X, y = make_table(rows=25)
    frame = pd.DataFrame(X, columns=list("tabcd")).assign(t=lambda f: "shop " + f.t.astype(str))
    frame["day"] = np.resize(["weekday", "sunday"], len(y))
    y = y + 3 * (frame.day == "sunday")
    encode = ColumnTransformer(
        [("day", OneHotEncoder(sparse_output=False), ["day"])],
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    pipeline = make_pipeline(encode.set_output(transform="pandas"), mr.MRMTLRegressor("t"))
    grid = {"mrmtlregressor__C": [1e-4, 10]}
    search = GridSearchCV(pipeline, grid, cv=TaskKFold("t"), scoring=nmse_scorer("t")).fit(frame, y)
    assert search.best_params_ == {"mrmtlregressor__C": 10}
    predicted = cross_val_predict(search.best_estimator_, frame, y, cv=TaskKFold("t"))
    assert np.mean((predicted - y) ** 2) < 0.6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(a=f.a.where(f.index != 3)), "NaN at row 3, column 'a'"),
        (lambda f: f.assign(b="1.5"), "column 'b'"),
        (lambda f: f.assign(t=f.t.where(f.index != 5)), "missing label at row 5"),
        (lambda f: f.assign(t=f.t + 2.0**60), "too large to be exact"),
        (lambda f: f.drop(columns="t"), "no column 't'"),
    ],
)
def test_invalid_table_errors(change, message):
    X, y = make_table()
    with pytest.raises(ValueError, match=message):
        mr.MRMTLRegressorCV("t").fit(change(pd.DataFrame(X, columns=list("tabcd"))), y)


def test_failed_refit_is_atomic():
    X, y = make_table()
    model = mr.MRMTLClassifier(0).fit(X, y > 3)
    before = model.predict(X)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(X[:, :3], np.where(y > 3, "a", "b"), sample_weight=-np.ones(len(y)))
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["huber", "absolute", "epsilon_insensitive"])
@pytest.mark.parametrize("kind", REGRESSORS)
def test_robust_loss_ignores_outliers(kind, loss):
    X, y = make_table(rows=30)
    corrupted = y + 1e4 * np.isin(np.arange(len(y)), [3, 70, 200])
    clean, corrupted_predictions = (kind(0, loss=loss).fit(X, target).predict(X) for target in (y, corrupted))
    assert np.mean((corrupted_predictions - clean) ** 2) < 0.5**2 / 4  # a quarter of the noise


@pytest.mark.parametrize("kind", REGRESSORS)
def test_poisson_fits_tiny_rates(kind):
    X, _ = make_table(rows=30)
    mean = np.exp(X[:, 1] / X[:, 1].std())
    rates = 1e-6 * np.random.default_rng(0).poisson(mean)
    predicted = kind(0, loss="poisson").fit(X, rates).predict(X)
    assert np.mean(np.abs(np.log(1e6 * predicted / mean))) < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSORS)
def test_wide_table_layout_invariance(kind):
    X, y = make_table(n=4, d=130)
    X[:, 4:] *= np.random.default_rng(0).random(X[:, 4:].shape) < 0.2
    X[:, 1] += 2000
    forms = X, sp.csr_array(X), X + np.r_[0, np.ones(130)]
    dense, *others = (kind(0).fit(form, y).predict(form) for form in forms)
    np.testing.assert_allclose(others, [dense, dense], atol=1e-4)


def test_class_labels_keep_their_type():
    X, y = make_table()
    for labels in pd.Series(y > 3, dtype="boolean"), pd.Series(2**60 + (y > 3), dtype="Int64"):
        classes = mr.MRMTLClassifier(0).fit(X, labels).classes_
        assert classes.tolist() == sorted(set(labels)) and classes.dtype == labels.dtype.numpy_dtype
    with pytest.raises(ValueError, match=r"y has a missing value .* at row 0; drop the rows"):
        mr.MRMTLClassifier(0).fit(X, [np.nan, *np.where(y[1:] > 3, "a", "b").tolist()])


@pytest.mark.filterwarnings("error")
def test_many_classes_do_not_warn():
    X, y = make_table(n=2, rows=50)
    assert len(mr.MRMTLClassifier(0).fit(X, np.arange(len(y)) % 25).classes_) == 25


def test_decimals_are_numbers():
    X, y = make_table()
    frame = pd.DataFrame(X).map(Decimal)
    np.testing.assert_allclose(mr.MRMTLRegressor(0).fit(frame, y).coef_, mr.MRMTLRegressor(0).fit(X, y).coef_)


@pytest.mark.parametrize(
    ("X", "column", "message"),
    [
        (pd.DataFrame(np.eye(2), columns=[1, 0]), 1, "also the name of the column at position 0"),
        (np.eye(2), True, "must be a column name or position"),
        (np.array([[0, 1], [0, 1e200]]), 0, "at row 1, column 1, which is too large to square"),
        (pd.DataFrame({"t": [0, 1], "x": [True, None]}), "t", "NaN at row 1, column 'x'"),
        (pl.DataFrame({"t": [0, 1]}).cast(pl.Datetime("ns")), "t", "under a microsecond apart"),
    ],
)
def test_rejects_ambiguous_tables(X, column, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mr.MRMTLRegressor(column).fit(X, [0, 1])
