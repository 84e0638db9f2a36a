"""Every supported file gives the rows of the clean table, or an error that names the cause."""

import csv
import datetime as dt
import io
import shutil
import uuid
import zipfile
from compression import zstd

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from mrmtl_cvx.cli import build_parser
from mrmtl_cvx.cli.frames import read_training_data
from mrmtl_cvx.cli.messages import describe_error
from mrmtl_cvx.io.tables import write_table
from tests.helpers import FIXTURES

PARSER = build_parser()
CLEAN = (
    "shop,sales,price,region\n007,12.5,1.25,north\n7,-3.5,2,south\nNA,9,3.75,north\nZürich,1e1,0.5,south\n"
)
EXPECTED_X = [["007", 1.25, "north"], ["7", 2, "south"], ["NA", 3.75, "north"], ["Zürich", 0.5, "south"]]
EXPECTED_Y = [12.5, -3.5, 9, 10]
FRAME = pd.DataFrame(EXPECTED_X, columns=["shop", "price", "region"]).assign(sales=EXPECTED_Y)
TWO_SHOPS = "shop,sales,price\n" + "".join(f"{'AAABBB'[row]},{2 + row**2},{row}.5\n" for row in range(6))


@pytest.fixture
def read(tmp_path):
    """Return the dataset of `mrmtl fit`, given a file's content or a function that writes the file."""

    def read_dataset(content, options="", name="table.csv"):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        command = ["fit", str(path), "--task", "shop", "--target", "sales", *options.split()]
        try:
            return read_training_data(PARSER.parse_args(command))
        except ValueError as error:
            raise ValueError(describe_error(error)) from error

    return read_dataset


def assert_clean(dataset):
    assert dataset.X.to_numpy().tolist() == EXPECTED_X
    assert dataset.y.tolist() == EXPECTED_Y


def build_csv(cells, delimiter=","):
    """Return a table with one task, whose column x holds `cells`."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(["shop", "sales", "x"])
    writer.writerows(("a", row, cell) for row, cell in enumerate(cells))
    return text.getvalue()


def format_as_r(delimiter, quoting=csv.QUOTE_NONNUMERIC):
    """Imitate R's write.table, whose row names have no header cell."""
    text = FRAME.set_axis(list("1234")).to_csv(sep=delimiter, quoting=quoting)
    return text.split(delimiter, 1)[1]


def write_workbook(path, sheet_names=("Sales",)):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Sales by shop"]}).to_excel(writer, sheet_name="Notes")
        frame = FRAME.assign(shop=["007", 7, "NA", "Zürich"])
        for name in sheet_names:
            frame.to_excel(writer, sheet_name=name, startrow=2, startcol=1)


def make_workbook_writer(coordinate, value, number_format="General"):
    """Return a function that writes FRAME as a workbook with one cell replaced."""

    def write_file(path):
        FRAME.to_excel(path, index=False)
        workbook = openpyxl.load_workbook(path)
        workbook.active[coordinate] = value
        workbook.active[coordinate].number_format = number_format
        workbook.save(path)

    return write_file


def make_parquet_writer(**columns):
    """Return a function that writes FRAME as Parquet, with these Arrow columns."""
    return lambda path: pq.write_table(pa.table(FRAME.to_dict("list") | columns), path)


CSV_DIALECTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\nNA", "\n\n  \n,,,\n,\nNA") + "\n\n",
    "title": 'Sales by shop, 2024\n"two\nlines"\n\n' + CLEAN,
    "title with other delimiters": "a,b,c,d,e,f\n" + CLEAN.replace(",", ";"),
    "upper-case names": CLEAN.replace("shop,sales", "SHOP, Sales "),
    "padded cells": CLEAN.replace(",", " , "),
    "spaces before quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "aligned columns": FRAME.to_string(index=False),
    "aligned columns with row names": FRAME.to_string(),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in the header": CLEAN.replace("region", "region,"),
    "trailing delimiter below the header": CLEAN.replace("th\n", "th,\n"),
    "row names": FRAME.to_csv(),
    "repeated row names": FRAME.set_axis([0, 1, 0, 1]).to_csv(),
    "row names saved twice": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "R": format_as_r(" "),
    "R with a title": "Sales\n" + format_as_r(";").replace('\n"', '\n"r'),
    "R with tabs": format_as_r("\t"),
    "R with commas and no quotes": format_as_r(",", csv.QUOTE_MINIMAL),
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_dialects(read, dialect):
    assert_clean(read(CSV_DIALECTS[dialect]))


def test_double_space_is_empty_cell(read):
    content = FRAME.assign(price=[1.5, None, 2, 3]).to_csv(sep=" ", index=False)
    assert read(content, "--missing impute").X["price"].isna().tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *((f"t.csv.{suffix}", FRAME.to_csv) for suffix in ("gz", "bz2", "xz", "zip")),
        ("t.csv.zst", lambda path: path.write_bytes(zstd.compress(CLEAN.encode()))),
        ("t.parquet", FRAME.set_axis([5, 2, 2, 9]).astype({"region": "category"}).to_parquet),
        ("t.pq", FRAME.set_index("shop").to_parquet),
        ("t.PARQUET", pl.DataFrame(FRAME.to_dict("list")).cast({"region": pl.Categorical}).write_parquet),
        ("t.xlsx", write_workbook),
        *(
            (f"shops.{suffix}", lambda path: shutil.copy(FIXTURES / "workbooks" / path.name, path))
            for suffix in ("xlsm", "xlsb", "xls", "ods")
        ),
    ],
)
def test_file_formats(read, name, write):
    assert_clean(read(write, name=name))
    if "csv" not in name:  # A typed number does not depend on the decimal mark.
        assert_clean(read(write, "--decimal ,", name))
    with pytest.raises(ValueError, match=f"{name} cannot be read as a "):
        read(CLEAN, name=name)


@pytest.mark.parametrize("name", ["dataset", "dataset.parquet"])
def test_partitioned_parquet(read, name):
    assert_clean(read(lambda path: FRAME.to_parquet(path, partition_cols=["shop"]), name=name))


def test_sheet_selection(read):
    def write_sheets(path):
        write_workbook(path, ["2023", "2024"])

    with pytest.raises(ValueError, match=r"\['2023', '2024'\] .* --sheet"):
        read(write_sheets, name="t.xlsx")
    with pytest.raises(ValueError, match="no sheet '2025'"):
        read(write_sheets, "--sheet 2025", "t.xlsx")
    assert_clean(read(write_sheets, "--sheet 2024", "t.xlsx"))
    with pytest.raises(ValueError, match="row 4, column 'region': 'north' is not a number"):
        read(write_sheets, "--sheet 2024 --target region --loss squared", "t.xlsx")


def test_zip_with_several_files(read):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.csv", CLEAN)
        file.writestr("b.csv", CLEAN)
    with pytest.raises(ValueError, match="holds 2 files"):
        read(archive.getvalue(), name="t.zip")


def test_merged_cells_fill_their_rows(read):
    frame = FRAME.assign(shop=list("aabb")).set_index(["shop", "region"])
    assert read(frame.to_excel, name="t.xlsx").X["shop"].tolist() == list("aabb")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: openpyxl.Workbook().save(path), "the file is empty"),
        (make_workbook_writer("B3", "#DIV/0!"), "row 3, column 'price': '#DIV/0!' marks a missing value"),
        (make_workbook_writer("A3", "#REF!"), "row 3, column 'shop': '#REF!' marks a missing value"),
        (make_workbook_writer("B3", "=1+1"), "row 3, column 'price': .* formula with no stored value"),
        (make_workbook_writer("B3", 1e12, "[h]:mm"), "'Sheet1' has a date or duration that is out of range"),
        (
            make_workbook_writer("B3", -1e20, "yyyy-mm-dd"),
            "'Sheet1' has a date or duration that is out of range",
        ),
        (make_workbook_writer("A3", 4111111111111111), "row 3, column 'shop': .* has been rounded"),
    ],
)
def test_workbook_errors(read, write, message):
    with pytest.raises(ValueError, match=message):
        read(write, name="t.xlsx")


def test_error_cell_is_imputed(read):
    dataset = read(make_workbook_writer("B3", "#DIV/0!"), "--missing impute", "t.xlsx")
    assert dataset.X["price"].isna().tolist() == [False, True, False, False]


def test_out_of_range_date_can_be_ignored(read):
    write = make_parquet_writer(until=pa.array([1, 2, 3, 5_000_000], pa.date32()))
    assert_clean(read(write, "--ignore until", "t.parquet"))
    with pytest.raises(ValueError, match="'until' has a value that is out of range"):
        read(write, name="t.parquet")


def test_mat_file_is_named_binary(read):
    with pytest.raises(ValueError, match=r"t.mat has a NUL byte .* binary data, not CSV; export it"):
        read(lambda path: savemat(path, {"X": np.eye(2)}), name="t.mat")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pa.array([9_000_000_000_001.0, 0.1] * 2), ["9000000000001", "0.1"]),
        (pa.array([1_234_567, 0.1] * 2, pa.float32()), ["1234567", "0.1"]),
        (pa.array([2**62 + 1, 2**62, 1, None]), [str(2**62 + 1), str(2**62)]),
        (pa.array([uuid.UUID(int=row).bytes for row in range(4)], pa.uuid()), [str(uuid.UUID(int=0))]),
        (pa.array(pd.period_range("2023Q4", periods=4, freq="Q")), ["2023Q4", "2024Q1"]),
        (pa.array(pd.date_range("2024-01-31", periods=4)), ["2024-01-31", "2024-02-01"]),
    ],
)
def test_parquet_labels_are_exact(read, labels, expected):
    tasks = read(make_parquet_writer(shop=labels), "--missing drop", "t.parquet").X["shop"]
    assert tasks.tolist()[: len(expected)] == expected


@pytest.mark.parametrize("labels", [pa.array([1, 2.0**53, 3, 4]), pa.array([1, 2**24, 3, 4], pa.float32())])
def test_inexact_parquet_labels(read, labels):
    with pytest.raises(ValueError, match=r"row 2, column 'shop': .* has been rounded"):
        read(make_parquet_writer(shop=labels), name="t.parquet")


@pytest.mark.parametrize("label", ["1.23457E+11", "1E+11", "1.2345678901234568e+17", "9007199254740992.0"])
def test_rounded_csv_labels(read, label):
    with pytest.raises(ValueError, match=r"row 2, column 'shop': .* has been rounded"):
        read(CLEAN.replace("007", label))


@pytest.mark.parametrize("label", ["123456789012345601", "1e+05", "2E10"])
def test_exact_csv_labels(read, label):
    assert read(CLEAN.replace("007", label)).X["shop"].iloc[0] == label


@pytest.mark.parametrize("label", ["St\u00a0Gall", "St  Gall", "\ufeffSt Gall\u200b", "St\u202fGa\u00adll"])
def test_invisible_characters_in_labels(read, label):
    content = f"shop,sales,town\nSt Gall,1,St Gall\n{label},2,{label}\nChur,4,Chur\n"
    assert read(content).X.to_numpy().tolist() == [["St Gall"] * 2, ["St Gall"] * 2, ["Chur"] * 2]


def test_similar_labels_warn(read, capsys):
    assert read(CLEAN.replace("007", "7.0")).X["shop"].nunique() == 4
    assert "'7' and '7.0' are two tasks" in capsys.readouterr().err


def test_parquet_column_types(read):
    frame = FRAME.assign(price=pd.Categorical([1, 2, 3, 1]), region=["01", "02"] * 2, open=[True, False] * 2)
    X = read(frame.to_parquet, name="t.parquet").X
    assert X.to_numpy().tolist()[:2] == [["007", "1", "01", "True"], ["7", "2", "02", "False"]]
    months = pd.period_range("2020-01", periods=4, freq="M")
    with pytest.raises(ValueError, match="'2020-01' is a date"):
        read(frame.assign(x=months).to_parquet, name="t.parquet")
    with pytest.raises(ValueError, match=r"'shop' has a value that is .* not text"):
        read(frame.assign(shop=b"\xff").to_parquet, name="t.parquet")
    with pytest.raises(ValueError, match="'tags' holds list"):
        read(frame.assign(tags=[[1]] * 4).to_parquet, name="t.parquet")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
@pytest.mark.parametrize("value", [dt.timedelta(hours=36), dt.date(2024, 1, 31), dt.time(8, 30)])
def test_typed_times_are_not_features(read, name, value):
    def write_file(path):
        if path.suffix == ".parquet":
            return FRAME.assign(x=value).to_parquet(path)
        workbook = openpyxl.Workbook()
        for row in [("shop", "sales", "x"), ("a", 1, value)]:
            workbook.active.append(row)
        workbook.save(path)

    with pytest.raises(ValueError, match=r"column 'x': .* is a date or a time"):
        read(write_file, name=name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_option(read, encoding):
    with pytest.raises(ValueError, match="give --encoding"):
        read(CLEAN.encode(encoding))
    assert_clean(read(CLEAN.encode(encoding), f"--encoding {encoding}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("shop,sales\n", "no rows"),
        ("shop,sales", "no rows"),
        (CLEAN.split("\n", 1)[1], "no header row with 'shop', 'sales'; it starts with '007', '12.5'"),
        (CLEAN.replace("shop", "store"), "no column 'shop'; its columns are 'store', 'sales'"),
        (CLEAN.replace("region", "price"), "2 columns named 'price'"),
        (CLEAN.replace("price", ""), "has no name"),
        ("shop,sales\n,1\n,2\n", "row 2, column 'shop': the cell is empty"),
        (CLEAN.replace("3.75", ""), "row 4, column 'price': the cell is empty"),
        ("Title\n\n" + CLEAN.replace("\nNA", "\n\n,\n"), "row 8, column 'shop': the cell is empty"),
        (CLEAN.replace(",2,south", ",south"), r"row 3 has 3 cell\(s\) and the header has 4"),
        (CLEAN.replace("3.75", "3,75"), r"row 4 has 5 cell\(s\) and the header has 4"),
        ("id,shop,sales\n1,a,2,5\n2,b,3,5\n", r"row 2 has 4 cell\(s\) and the header has 3"),
        ('"two\nlines"\n\n' + CLEAN + "\nSource: the tills\n", "row 9 has 1 cell"),
        (CLEAN.replace("12.5", "n/a"), "row 2, column 'sales': 'n/a' marks a missing value"),
        (CLEAN.replace("NA", "N\0A"), "NUL byte in line 4"),
        ("1,2,3,north\n" + CLEAN, "row 1 looks like data"),
        (CLEAN + CLEAN, "row 6, column 'shop': 'shop' repeats the header"),
        (CLEAN.replace("1.25,north", "1.25,North"), "another spelling"),
        (CLEAN.replace("south", '"'), "row 3, column 'region': .* unclosed quote"),
        (CLEAN.replace("south", '"', 1), "row 3, column 'region': .* unclosed quote"),
        (CLEAN.replace("\n7,", '\n",').replace("NA", '"'), "row 3, column 'shop': .* unclosed quote"),
        (CLEAN.replace("\n7,", '\n"""",'), "row 3, column 'shop': .* is a ditto mark"),
    ],
)
def test_csv_errors(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_quoted_cells(read):
    cells = ['1 High St,\nOld Town, "Kent", UK', 'a, "b"', '12" pipe']
    assert read(build_csv(cells), "--categorical x").X["x"].tolist() == cells


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (TWO_SHOPS + "Total,1,\n", 8),
        (TWO_SHOPS + "Total,67,18\nAverage,11.2,3\n", 8),
        ("shop,sales\n" + "a,1\nb,2\nTotal,3\n" * 3, 4),
        ("shop,sales\n" + "a,1\nb,2\nSubtotal,3\n" * 2, 4),
        (TWO_SHOPS + "Yhteensä,67,18\n", 8),
        (TWO_SHOPS.replace("\n", "\nMean,11.17,3\n", 1), 2),
        (TWO_SHOPS.replace("\nB", "\nA Total,11,4.5\nB", 1) + "B Total,56,13.5\n", 5),
        (TWO_SHOPS.replace("\nB", "\nTotal,11,4.5\nB", 1) + "Total,56,13.5\n", 5),
    ],
)
def test_summary_rows(read, content, row):
    with pytest.raises(ValueError, match=f"row {row}, column 'shop': .* row of totals"):
        read(content, "--missing impute")
    assert len(read(content, "--missing impute --categorical shop").y) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        TWO_SHOPS.replace("B", "Total"),
        "shop,sales\n" + "Shell,3\nTotal,4\nEsso,5\n" * 3,
        TWO_SHOPS + "All Saints,11.17,1\n",
    ],
)
def test_tasks_named_like_summaries(read, content):
    assert len(read(content).y) == content.count("\n") - 1


@pytest.mark.parametrize("word", ["missing", "inf", "1e999", "1o", "1+", "<1", "90+", "-", "TRUE"])
@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("numbers", [["0", "2"], ["0.5", "1.5", "7"]])
def test_word_among_numbers(read, word, count, numbers):
    with pytest.raises(ValueError, match=f"row {2 + 3 * len(numbers)}, column 'x': .* is not a number"):
        read(build_csv(numbers * 3 + [word] * count), "--missing impute")


def test_word_after_many_integers(read):
    with pytest.raises(ValueError, match="'unknown' is not a number"):
        read(build_csv([*range(2500)] * 3 + ["unknown"]))


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "NaN", "NULL", "#N/A", "#VALUE!", "?"])
@pytest.mark.parametrize("cells", [["1.5", "2"], ["TRUE", "FALSE"], ["YES", "NO"], ["red", "blue"]])
def test_missing_markers(read, marker, cells):
    content = build_csv([*cells, marker])
    with pytest.raises(ValueError, match=r"row 4, column 'x': .*--missing drop"):
        read(content)
    assert read(content, "--missing impute").X["x"].isna().tolist() == [False, False, True]
    assert read(content, "--missing drop --loss squared").y.tolist() == [0, 1]
    in_target = content.replace("sales,x", "x,sales")
    with pytest.raises(ValueError, match=r"row 4, column 'sales'.*add --missing drop"):
        read(in_target, "--missing impute")
    assert read(in_target, "--missing impute --missing drop").y.tolist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "2", "3+"],
        ["24-", "25+"],
        ["<18", "18-24", "25-34", "35+"],
        ["0-10", "10-20", "20-30"],
        ["1st", "2nd", "3rd"],
        ["A1", "A2", "B1"],
        ["NA", "EU", "None"],
        ["May", "June", "July"],
    ],
)
def test_categorical_columns(read, cells):
    assert read(build_csv(cells)).X["x"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-01-31", "2024-02-01"], "is a date"),
        (["01/02/2024", "03/02/2024"], "is a date"),
        (["1.2.2024", "3.2.2024"], "is a date"),
        (["2024-01", "2024-02"], "is a date"),
        (["Jan 3, 2024", "4 February 2024"], "is a date"),
        (["2024-01-31T10:00:00Z", "10:30"], "is a date"),
        (["120:00:00", "132:30:00"], "is a date or a time"),
        (["12 kg", "13 kg"], "is not a number"),
        (["$5", "$6.50"], "is not a number"),
        (["5%", "6%"], "is not a number"),
        (["5-", "12-"], "is not a number"),
        ([f"id{row}" for row in range(30)], "30 different texts"),
    ],
)
def test_ambiguous_columns(read, cells, message):
    content = build_csv(cells)
    with pytest.raises(ValueError, match=f"row 2, column 'x': .*{message}.*--ignore.*--categorical"):
        read(content)
    assert read(content, "--ignore x").X.columns.tolist() == ["shop"]
    assert read(content, "--categorical x").X["x"].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "delimiter", "options", "expected"),
    [
        (["1.234", "5"], ",", "", [1.234, 5]),
        (["1.234", "0.500"], ";", "", [1.234, 0.5]),
        (["1,234", "2,5"], ";", "", [1.234, 2.5]),
        (["1,5", "2"], ",", "", [1.5, 2]),
        (["1,234", "5"], ",", "--decimal .", [1234, 5]),
        (["1.234", "1\u202f000,5"], ";", "--decimal ,", [1234, 1000.5]),
        (["+1", " .5", "2.", "1E3"], ",", "", [1, 0.5, 2, 1000]),
    ],
)
def test_decimal_marks(read, cells, delimiter, options, expected):
    assert read(build_csv(cells, delimiter), options).X["x"].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["1.234", "5"], ";"),
        (["1,234", "5"], ";"),
        (["1,234", "5"], ","),
        (["1,234.5", "2.5"], ","),
        (["1.234", "2,5", "3,5"], ";"),
    ],
)
def test_ambiguous_decimal_marks(read, cells, delimiter):
    with pytest.raises(ValueError, match=f"row 2, column 'x': '{cells[0]}'.*--decimal"):
        read(build_csv(cells, delimiter))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["no", "yes", "maybe"], "", ["no", "yes", "maybe"]),
        (["+1", "-1", "1.0"], "", ["+1", "-1", "+1"]),
        (["0", "1", "2"], "", [0.0, 1.0, 2.0]),
        (["0", "1", "2"], "--loss logistic", ["0", "1", "2"]),
        (["0", "1", "1"], "--loss squared", [0.0, 1.0, 1.0]),
        (["TRUE", "FALSE"], "--loss binomial", [1.0, 0.0]),
        (["EU", "NA"], "--categorical sales", ["EU", "NA"]),
    ],
)
def test_target_type(read, cells, options, expected):
    assert read("shop,sales\n" + "".join(f"a,{cell}\n" for cell in cells), options).y.tolist() == expected


def test_proportions_are_not_classes(read):
    with pytest.raises(ValueError, match=r"row 3, column 'sales': '0.25' .*--loss binomial"):
        read("shop,sales\na,1\na,0.25\na,0.5\n", "--loss logistic")


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["9", "10", "200"], ""),
        (["20111231", "20120102", "20120201"], ""),
        (["-0.5", "2023.25", "2023.5"], ""),
        (["2023-12-31", "2024-01-02", "2024-02-01 08:30"], ""),
        (["2024-01-01T09:00+02:00", "2024-01-01T08:00Z", "2024-01-01T04:00-05:00"], ""),
        (["31/12/2023", "02/01/2024", "01/02/2024"], ""),
        (["12/31/2023", "1/2/2024", "2/1/2024"], ""),
        (["12/31/99", "1/2/00", "2/1/00"], ""),
        (["01/01/2024", "01/02/2024", "01/03/2024"], ""),
        (["12/2023", "01/2024", "02/2024"], ""),
        (["01/13/2024 12:30 AM", "01/13/2024 11:00 AM", "01/13/2024 01:00 PM"], ""),
        (["Dec 31, 2023", "May 2, 2024", "Sept. 1, 2024"], ""),
        (["December 2023", "May 2024", "June 2024"], ""),
        (["Dec-23", "Jan-24", "Feb-24"], ""),
        (["2023Q4", "2024Q1", "2024Q2"], ""),
        (["2023-W52", "2024-W01", "2024-W10"], ""),
        (["31.12.23", "02.01.24", "01.02.24"], ""),
        (["23/12/31", "24/01/02", "24/02/01"], "--time-format %y/%m/%d"),
        (["12.2023", "01.2024", "02.2024"], "--time-format %m.%Y"),
        (["2023.05", "2023.1", "2023.2"], "--decimal ."),
    ],
)
def test_time_order(read, cells, options):
    content = build_csv([cells[1], cells[2], "", cells[0]])
    assert np.argsort(read(content, f"--time x --missing drop {options}").time).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["02/01/2024", "01/02/2024"], "", "row 2.* fits both .*--time-format"),
        (["23/12/31", "24/01/02"], "", "row 2.* fits both .*--time-format"),
        (["12.2023", "01.2024"], "", "row 2.* fits both .*--time-format"),
        (["12312023", "01132024"], "", "row 2.* fits both .*--time-format"),
        (["06/17/64", "06/17/71"], "", "ambiguous century"),
        (["2024-01-02", "soon"], "", "row 3.* not a date"),
        (["13/01/2024", "31/02/2024"], "", "row 3.* not a date"),
        (["13/01/2024", "01/13/2024"], "--time-format %d/%m/%Y", "row 3.* does not match '%d/%m/%Y'"),
    ],
)
def test_ambiguous_times(read, cells, options, message):
    with pytest.raises(ValueError, match=message):
        read(build_csv(cells), f"--time x {options}")


def write_csv_rows(frame):
    file = io.BytesIO()
    write_table(file, frame)
    return list(csv.reader(io.StringIO(file.getvalue().decode(), newline="")))


def test_formulas_are_escaped():
    formulas = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "\u00a0=1", "-\n=1", "\n=1", "＝1"]
    others = ["-1", "+1", "-1.5e-3", "-", "a=b", 'say "hi", twice', -2.5]
    cells = [row[0] for row in write_csv_rows(pd.DataFrame({"=name": formulas + others}))]
    assert cells == ["'=name", *(f"'{cell}" for cell in formulas), *map(str, others)]


def test_carriage_return_does_not_start_row():
    assert write_csv_rows(pd.DataFrame({"name": ["a\r=1"]})) == [["name"], ["a\n=1"]]


def test_plain_text_is_not_quoted():
    file = io.BytesIO()
    write_table(file, pd.DataFrame({"shop": ["a", None], "open": [True, False], "x": [0.1, np.nan]}))
    assert file.getvalue() == b"shop,open,x\na,True,0.1\n,False,\n"
