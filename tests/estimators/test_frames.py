"""Data frames as estimator input: categories, columns by name, label types and missing values."""

import datetime as dt
import io
import pickle
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main
from mrmtl_cvx.estimators.preprocessing.columns import as_table
from mrmtl_cvx.estimators.preprocessing.schema import infer_schema

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "region": rng.choice(["north", "south", "east"], 120),
        "shop": np.arange(120) % 4 + 6,
        "price": rng.normal(size=120),
        "open": rng.random(120) < 0.5,
        "month": pd.Categorical(rng.choice([2, 10, 11], 120)),
        "size": rng.choice(["big", "small"], 120),
    }
)
y = (X.shop * (1 + X.price) + 2 * (X.region == "east") - 3 * (X.month == 10) + X.open).to_numpy()
y = y + 0.1 * rng.normal(size=120)
NAMES = [
    "region=east",
    "region=north",
    "region=south",
    "price",
    "open",
    "month=2",
    "month=10",
    "month=11",
    "size=small",
]


def encode_manually(frame):
    return pd.get_dummies(frame, prefix_sep="=", dtype=float).astype({"open": float})[["shop", *NAMES]]


def fit_model(frame=X, **options):
    return mr.MRMTLRegressor("shop", **options).fit(frame, y)


@pytest.mark.parametrize("kind", [mr.MRMTLRegressor, mr.MRMTLRegressorCV])
def test_matches_one_hot_encoding(kind):
    model = kind("shop").fit(X, y)
    expected = kind("shop").fit(encode_manually(X), y)
    assert model.coef_names_.tolist() == NAMES
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    other = X.iloc[:2, ::-1].assign(note="x", when=dt.date.today())
    np.testing.assert_allclose(model.predict(other), expected.predict(encode_manually(X))[:2])
    with pytest.raises(ValueError, match="no column 'price'"):
        model.predict(X.drop(columns="price"))


def test_frame_libraries_agree():
    text = X.astype({"month": str})
    polars = pl.DataFrame(text.to_dict("list"))
    kinds = {"region": pl.Categorical, "month": pl.Enum(["11", "2", "10", "12"])}
    frames = [polars, polars.cast(kinds), text.astype(object), text.convert_dtypes(dtype_backend="pyarrow")]
    expected = fit_model().predict(X)
    for frame in frames:
        np.testing.assert_allclose(fit_model().predict(frame), expected)
        np.testing.assert_allclose(fit_model(frame).predict(X), expected, atol=1e-5)


@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 2019, 2020], [0, 1, 2], [0, "b", 2.5]])
@pytest.mark.parametrize("wrap", [pd.DataFrame, nw.from_native])
def test_schema_aligns_columns_by_name(names, wrap):
    frame = X[["shop", "price", "open"]].set_axis(names, axis=1)
    schema = infer_schema(as_table(wrap(frame)), [0], np.ones(120))
    encoded = schema.encode_table(schema.align_table(wrap(frame.iloc[:, ::-1])), impute=False)
    np.testing.assert_array_equal(encoded, X[["price", "open"]].to_numpy(float))
    with pytest.raises(ValueError, match="expecting 3 features"):
        schema.align_table(np.ones((1, 2)))


@pytest.mark.parametrize("dtype", [pl.Float64, pl.String, pl.Null])
def test_polars_null_column_is_named(dtype):
    frame = pl.from_pandas(X[["shop", "price"]]).with_columns(blank=pl.lit(None, dtype))
    with pytest.raises(ValueError, match=r"column 'blank', which is in a column without"):
        fit_model(frame, missing="impute")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_repeated_hour_tasks_are_distinct(convert):
    hours = pd.date_range("2024-10-26 23:30", periods=4, freq="h", tz="UTC").tz_convert("Europe/Zurich")
    frame = convert(X[["price"]].assign(shop=hours[X.shop - 6]))
    np.testing.assert_allclose(fit_model(frame).predict(frame), fit_model(X[["price", "shop"]]).predict(X))


def test_open_ended_bands_are_categories():
    assert fit_model(X[["shop"]].assign(age=["24-", "25+"] * 60)).coef_names_.tolist() == ["age=25+"]


def test_many_levels_stay_sparse():
    frame = pd.DataFrame({"shop": np.arange(900) % 2, "item": pd.Categorical(np.arange(900) // 6), "x": 0.0})
    target = np.sin(np.arange(900) // 6)
    model = mr.MRMTLRegressor("shop", C=1e4).fit(frame, target)
    assert model.problem_.X.nnz <= 2 * 900 and model.coef_names_[-1] == "x"
    np.testing.assert_allclose(model.predict(frame), target, atol=0.01)


def test_array_column_names():
    assert mr.MRMTLRegressor(1).fit(X[["price", "shop", "open"]].to_numpy(float), y).coef_names_.tolist() == [
        "x0",
        "x2",
    ]


def test_bound_on_level():
    model = fit_model(constraints=[mr.WeightBounds(upper={"region=east": 0})])
    assert model.coef_[:, 0].max() == 0 < model.coef_[:, 3].min()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "n/a", "2"], "'n/a' at row 1, column 'z', which is not a number"),
        ([1.5, "n/a", 2], "'n/a' at row 1, column 'z', which is not a number"),
        (["1.5", "2"], "written as text"),
        (["2024-01-31", "2024-02-01"], "is a date"),
        ([f"id{k}" for k in range(120)], "120 different texts"),
        (["a b", "a b", "a\u200b b"], "another spelling"),
        (["a", None], "NaN at row 1, column 'z', which is missing"),
        ([pd.Timestamp(0)], "turn it into numbers"),
    ],
)
def test_ambiguous_columns(cells, message):
    with pytest.raises(ValueError, match=message) as caught:
        fit_model(X.assign(z=cells * (120 // len(cells))))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_error_names_index_label():
    with pytest.raises(ValueError, match=r"row 114 \(index 5\), column 'price'"):
        fit_model(X.assign(price=X.price.where(X.index != 5))[::-1])


@pytest.mark.parametrize(("levels", "ordered"), [(["low", "mid", "high"], True), ([1, 2, "3+"], False)])
def test_declared_level_order(levels, ordered):
    model = fit_model(X[["shop"]].assign(z=pd.Categorical(levels * 40, levels, ordered)))
    assert model.coef_names_.tolist() == [f"z={level}" for level in levels]


def test_unseen_and_unused_levels():
    with pytest.raises(ValueError, match="'west' at row 0, column 'region', which is not a category"):
        fit_model().predict(X.assign(region="west"))
    frame = X.assign(month=X.month.cat.add_categories(12))
    model = fit_model(frame)
    mean = sum(
        fraction * model.predict(X.assign(month=month))
        for month, fraction in X.month.value_counts(True).items()
    )
    np.testing.assert_allclose(model.predict(X.assign(month=12)), mean)
    frame.loc[0, "month"] = 12
    assert cross_val_score(model, frame, y, cv=mr.model_selection.TaskKFold("shop", 3)).min() > 0.9


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame, pd.DataFrame.convert_dtypes, lambda f: pl.from_pandas(f.astype({"month": str}))],
)
def test_imputation_uses_training_means(convert):
    incomplete = X.assign(price=X.price.where(X.index % 7 > 0), region=X.region.where(X.index % 5 > 0))
    weight = 1 + X.index % 3
    with pytest.raises(ValueError, match="NaN at row 0, column 'price'"):
        fit_model(convert(incomplete))
    filled = encode_manually(incomplete)
    filled.loc[incomplete.region.isna(), NAMES[:3]] = np.nan
    filled = filled.fillna(filled.mul(weight, axis=0).sum() / filled.notna().mul(weight, axis=0).sum())
    model = mr.MRMTLRegressor("shop", missing="impute").fit(convert(incomplete), y, weight)
    expected = mr.MRMTLRegressor("shop").fit(filled, y, weight).predict(filled)
    np.testing.assert_allclose(model.predict(convert(incomplete)), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(convert(incomplete[:1])), expected[:1], atol=1e-6)
    for bad, message in (({"price": np.nan}, "without a usable value"), ({"shop": None}, "missing label")):
        with pytest.raises(ValueError, match=message):
            model.fit(X.assign(**bad), y)


def test_imputation_does_not_mutate_input():
    array = np.array([[0, 1], [0, np.nan], [1, 3], [1, 8]])
    model = mr.MRMTLRegressor(0, missing="impute").fit(array, [1, 2, 3, 4])
    assert np.isnan(array[1, 1]) and model.predict(array[1:2]) == pytest.approx(model.predict([[0, 4]]))


DAYS = pd.date_range("2024-01-30", periods=4)
LABELS = {
    "integers": [7, 8, 9, 2**60 + 1],
    "floats": [7.0, 0.1, 1e-7, 1e15],
    "float32": np.float32([7, 0.1, 0.2, 0.3]),
    "text": ["007", "7", "NA", "7.0"],
    "unnormalized text": ["a", "a ", " b", "u\u0308"],
    "Booleans": [True, False] * 2,
    "decimals": [Decimal(k) / 10 for k in range(4)],
    "dates": DAYS.date,
    "midnights": DAYS,
    "zoned times": (DAYS + pd.Timedelta("90min")).tz_localize("Europe/Zurich"),
    "durations": DAYS - DAYS[0],
    "periods": DAYS.to_period(),
    "intervals": pd.interval_range(0, 4),
}


@pytest.mark.parametrize("kind", LABELS)
def test_command_matches_python(kind, tmp_path, capsys):
    labels = pd.Series(LABELS[kind])[X.shop - 6].array
    frame = X.assign(shop=labels, size=pd.Categorical(labels[::-1]), price=X.price.where(X.index > 0))
    model = fit_model(frame, missing="impute", unknown_task="population")
    mr.save(model, tmp_path / "m")
    writers = {"t.csv": frame.to_csv}
    if kind not in ("durations", "periods", "intervals"):
        plain = frame.assign(size=labels[::-1], month=X.month.astype(int))
        writers |= {"t.parquet": plain.to_parquet, "p.csv": pl.from_pandas(plain).write_csv}
    for name, write in writers.items():
        write(tmp_path / name)
        assert main(["predict", str(tmp_path / "m"), str(tmp_path / name)]) == 0
        np.testing.assert_allclose(
            pd.read_csv(io.StringIO(capsys.readouterr().out)).prediction, model.predict(frame)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "forms",
    [
        [X.shop, X.shop.astype(str), X.shop * 1.0, (X.shop * 1.0).astype(str), X.shop.astype("category")],
        [DAYS[X.shop - 6], DAYS.date[X.shop - 6], DAYS.astype(str)[X.shop - 6]],
    ],
)
def test_task_labels_match_across_types(forms):
    new = (X.shop == 9).to_numpy()
    for labels in forms:
        model = fit_model(X.assign(shop=labels))
        for other in (X.assign(shop=other) for other in forms):
            np.testing.assert_array_equal(model.predict(other), model.predict(X.assign(shop=labels)))
            with pytest.raises(ValueError, match="already in the model"):
                model.attach(other, y)
            extended = mr.MRMTLRegressor("shop").fit(X.assign(shop=labels)[~new], y[~new])
            assert len(extended.attach(other[new], y[new]).predict(X.assign(shop=labels))) == 120


def test_distinct_texts_are_distinct_tasks():
    model = fit_model(X.assign(shop=X.shop.map({6: "007", 7: "7", 8: "1.1", 9: "08"})))
    assert len(model.tasks_) == 4
    for label in ("07", "1.10", "8"):
        with pytest.raises(ValueError, match="not seen in training"):
            model.predict(X.assign(shop=label))
    with pytest.raises(ValueError, match=r"could be any of \['007', '7'\]"):
        model.predict(X.assign(shop=7))
    with pytest.raises(ValueError, match="'007' was not seen"):
        fit_model().predict(X[:2].assign(shop=["7", "007"]))
    with pytest.raises(ValueError, match="would both be"):
        fit_model().attach(X[:2].assign(shop=["1", "001"]), y[:2])


@pytest.mark.slow
def test_task_feature_label_types():
    features = pd.DataFrame({"town": list("aabbb"), "area": [1.0, 2, 3, 4, 5]}, index=range(6, 11))
    one, other = (
        mr.MRMTLRegressorCV("shop", task_features=table).fit(X[["shop", "price"]], y)
        for table in (features, features.rename(index=str))
    )
    assert other.tasks_.tolist() == [6, 7, 8, 9, 10]
    np.testing.assert_array_equal(one.coef_, other.coef_)


@pytest.mark.slow
def test_polars_task_features_with_missing_values(tmp_path):
    features = pl.DataFrame({"shop": range(6, 11), "town": [*"aabb", None], "area": [1, None, 3, 4, 8]})
    filled = pd.DataFrame({"town": list("aabbc"), "area": [1, 4, 3, 4, 8]}, index=range(6, 11))
    with pytest.raises(ValueError, match="no usable 'town' for the task 10"):
        mr.MRMTLRegressorCV("shop", task_features=features).fit(X, y)
    mr.save(mr.MRMTLRegressorCV("shop", task_features=features, missing="impute").fit(X, y), tmp_path / "m")
    expected = mr.MRMTLRegressorCV("shop", task_features=filled).fit(X, y)
    np.testing.assert_allclose(mr.load(tmp_path / "m").fit(X, y).coef_, expected.coef_, atol=1e-8)
