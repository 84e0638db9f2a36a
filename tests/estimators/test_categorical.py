"""The multinomial and ordinal losses in the classifiers."""

import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main
from tests.helpers import ROOT

NAMES = ["multinomial", "ordinal"]
FEATURES = ["a", "b"]
LEVELS = ["low", "medium", "high", "extreme"]


def make_table(name, task_count=12, row_count=25, seed=0, deviation=0.8):
    """Return X, four classes and their true probabilities. Every seed has the same tasks."""
    intercepts = deviation * np.random.default_rng(99).normal(size=(task_count, 4))
    rng = np.random.default_rng(seed)
    task = np.arange(task_count).repeat(row_count)
    X = rng.normal(size=(len(task), 2))
    scores = X @ [[2, 0, -2, 0.5], [-1, 2.5, -1, -2]] + intercepts[task]
    probabilities = scipy.special.softmax(scores, axis=1)
    if name == "ordinal":
        probabilities = np.diff(scipy.special.expit([-np.inf, -2, 0, 2.5, np.inf] - scores[:, :1]))
    y = rng.multinomial(1, probabilities).argmax(axis=1)
    return pd.DataFrame(X, columns=FEATURES).assign(task=task), y, probabilities


def test_default_matches_scikit_learn_on_single_task():
    X, y, _ = make_table("multinomial", 1, 200)
    model = mr.MRMTLClassifier("task", C=1e6).fit(X, y)
    expected = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10).fit(X[FEATURES], y)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X[FEATURES]), atol=1e-5)


def test_ordinal_matches_statsmodels_on_single_task():
    X, y, _ = make_table("ordinal", 1, 200)
    X = X.assign(shift=np.arange(200) % 2)
    model = mr.MRMTLClassifier("task", loss="ordinal", C=1e6, offset_column="shift").fit(X, y)
    reference = OrderedModel(y, X[FEATURES], offset=X["shift"], distr="logit")
    parameters = reference.fit(method="newton", disp=False).params.to_numpy()
    np.testing.assert_allclose(model.coef_[0], parameters[:2], atol=1e-4)
    expected = reference.transform_threshold_params(parameters)[1:-1]
    np.testing.assert_allclose(model.thresholds_ - model.intercept_, expected, atol=1e-4)


def test_logistic_stays_one_versus_rest():
    X, y, _ = make_table("multinomial", 1, 200)
    model = mr.MRMTLClassifier("task", loss="logistic", C=1e6).fit(X, y)
    expected = LogisticRegression(alpha=0, tol=1e-10).fit(X[FEATURES], y == 2)
    np.testing.assert_allclose(model.coef_[2], expected.coef_, atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_released_file_stays_one_versus_rest(version):
    model = mr.load(ROOT / f"tests/fixtures/model_v{version}/three-classes.npz")
    assert model.loss == "auto"
    assert model.model_.loss == mr.Logistic()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_tuned_model_is_calibrated_after_reload_and_attach(name, tmp_path):
    X, y, _ = make_table(name, 20, 40)
    is_new = X["task"] >= 17
    model = mr.MRMTLClassifierCV("task", loss=name).fit(X[~is_new], y[~is_new])
    mr.save(model, tmp_path / "model.npz")
    loaded = mr.load(tmp_path / "model.npz").attach(X[is_new], y[is_new])
    X_test, y_test, expected = make_table(name, 20, 300, seed=1)
    assert model.certificate_.ok
    np.testing.assert_array_equal(loaded.predict_proba(X[~is_new]), model.predict_proba(X[~is_new]))
    assert log_loss(y_test, loaded.predict_proba(X_test)) < 1.1 * log_loss(y_test, expected)
    assert (loaded.predict(X_test) == loaded.decision_function(X_test).argmax(axis=1)).all()
    assert (loaded.summary()["standard_error"] > 0).all()


@pytest.mark.parametrize("name", NAMES)
def test_unknown_task_gets_mean_probabilities(name):
    X, y, _ = make_table(name, 4, deviation=2)
    model = mr.MRMTLClassifier("task", loss=name, unknown_task="population").fit(X, y)
    expected = np.mean([model.predict_proba(X.assign(task=task)) for task in range(4)], axis=0)
    np.testing.assert_allclose(model.predict_proba(X.assign(task=9)), expected, atol=1e-12)
    np.testing.assert_array_equal(model.predict(X.assign(task=9)), expected.argmax(axis=1))


def test_ordered_category_sets_class_order(tmp_path):
    X, y, _ = make_table("ordinal", 4)
    labels = pd.Series(pd.Categorical.from_codes(y + 1, ["unused", *LEVELS], ordered=True))
    mr.save(mr.MRMTLClassifier("task", loss="ordinal").fit(X, labels), tmp_path / "model.npz")
    model = mr.load(tmp_path / "model.npz").attach(X.assign(task=9), labels.astype(str))
    expected = mr.MRMTLClassifier("task", loss="ordinal").fit(X, y).attach(X.assign(task=9), y)
    assert model.classes_.tolist() == LEVELS
    np.testing.assert_allclose(model.coef_, expected.coef_)
    np.testing.assert_array_equal(model.predict(X), np.array(LEVELS)[expected.predict(X)])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("estimator", [mr.MRMTLClassifier, mr.MRMTLClassifierCV])
def test_rare_and_absent_classes(estimator, name):
    """Class 1 has no weight, class 4 has one row, and task 0 has one class."""
    X, y, _ = make_table(name, 6, 10)
    y[X["task"] == 0] = 0
    y[-1] = 4
    model = estimator("task", loss=name).fit(X, y, sample_weight=1.0 * (y != 1))
    means = model.predict_proba(X).mean(axis=0)
    assert model.certificate_.ok
    assert means[1] < 0.002 < means[4] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [4, 30])
def test_ordinal_fits_nearly_separable_classes(class_count):
    X, _, _ = make_table("ordinal")
    y = pd.qcut(X["a"], class_count, labels=False)
    model = mr.MRMTLClassifierCV("task", loss="ordinal").fit(X, y)
    assert model.certificate_.ok
    assert np.abs(model.predict(X) - y).mean() < class_count / 30


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_columns_of_y_are_tasks(name):
    X, y, _ = make_table(name, 1, 200)
    model = mr.MRMTLClassifierCV(loss=name).fit(X[FEATURES], np.c_[y, 3 - y])
    probabilities = model.predict_proba(X[FEATURES])
    assert np.abs(probabilities[:, 0] - probabilities[:, 1, ::-1]).mean() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_terms_apply_to_sparse_features(name):
    X, y, _ = make_table(name, 5)
    features = scipy.sparse.csr_array(X.to_numpy())
    terms = {"constraints": [mr.WeightBounds(upper=0.5)], "penalties": [mr.L1(0.5)]}
    model = mr.MRMTLClassifier(2, loss=name, **terms).fit(features, y)
    assert model.coef_.max() == 0.5
    assert model.certificate_.ok
    assert np.mean(model.predict(features) == y) > 0.45


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_command_line(name, tmp_path):
    X, y, _ = make_table(name, 5, 15)
    table, model, output = (str(tmp_path / file) for file in ("table.csv", "model.npz", "output.csv"))
    X.assign(rating=y + 8).to_csv(table, index=False)
    assert not main(
        [
            "fit",
            table,
            "--task",
            "task",
            "--target",
            "rating",
            "--loss",
            name,
            "-o",
            model,
            "--with-data",
        ]
    )
    assert not main(["predict", model, table, "--probabilities", "-o", output])
    assert not main(["verify", model])
    loaded = mr.load(model)
    assert loaded.classes_.astype(int).tolist() == ([8, 9, 10, 11] if name == "ordinal" else [10, 11, 8, 9])
    probabilities = pd.read_csv(output).filter(like="probability").to_numpy()
    np.testing.assert_allclose(probabilities, loaded.predict_proba(X.astype({"task": str})), atol=1e-5)


def test_invalid_losses():
    X, y, _ = make_table("ordinal", 2)
    with pytest.raises(ValueError, match="needs 3 thresholds"):
        mr.MRMTLClassifier("task", loss=mr.Ordinal([0])).fit(X, y)
    with pytest.raises(ValueError, match="is for classification"):
        mr.MRMTLRegressor("task", loss="ordinal").fit(X, y)
