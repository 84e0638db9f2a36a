"""Parse the cells of a table file as numbers or labels. A cell that is ambiguous raises CellError."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_numeric_dtype, is_string_dtype

from .._utils.validation import Array
from ..estimators.preprocessing.categories import infer_column_type
from ..estimators.preprocessing.columns import find_column, find_inexact_floats, raise_cell_error
from ..estimators.preprocessing.labels import NUMBER_PATTERN, normalize_label

PROBE_ROW_COUNT = 1000  # Leading rows that usually settle a question without a scan of the whole column.
# Lower case. A spreadsheet error is missing in any column; the other markers can also be labels.
BLANK_MARKERS = ("", "#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#spill!", "#calc!")
MISSING_MARKERS = (*BLANK_MARKERS, "na", "n/a", "nan", "null", "<na>", "\\n", "?")
_DITTO_MARKS = ('"', "〃", "”", "''")
_REGION_CODE = r"(?!NO|NA)[A-Z]{2}|APAC|EMEA|LATAM"  # Beside such codes, NA is North America or Namibia.
_FLOAT_NOTATION = re.compile(r"-?(?:\d[.,]?\d*[eE]\+\d\d|\d+[.,]0)")
_THOUSANDS_SEPARATORS = {".": r"[,'’\pZ]", ",": r"[.'’\pZ]"}
_AMBIGUOUS_NUMBER = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 is also a way to write 1234.


@dataclass(frozen=True, eq=False)
class RawTable:
    """A table as its file holds it.

    Attributes:
        frame: text cells, or a Parquet file's Arrow columns, indexed by row number as in a spreadsheet.
        decimal: the decimal mark that the user gave. Only with it are thousands separators accepted.
        inferred_decimal: the decimal mark otherwise, or None if the table does not show it.
        is_workbook: whether a cell that reads as empty may be a formula.
    """

    frame: pd.DataFrame
    decimal: str | None = None
    inferred_decimal: str | None = "."
    is_workbook: bool = False

    @cached_property
    def names(self) -> list[str]:
        """The column names."""
        return self.frame.columns.tolist()

    def __getitem__(self, name: str) -> pd.Series:
        return as_pandas(self.frame[self.resolve_name(name)])

    def resolve_name(self, name: str) -> str:
        """Return the table's spelling of a column name."""
        return self.names[find_column(self.names, name)]

    def infer_decimal_mark(self, names: Iterable[str]) -> RawTable:
        """Return the table with the decimal mark of the first unambiguous number in the columns `names`."""
        columns = [column for column in map(self.__getitem__, names) if column.dtype == "str"]
        for column in chain((column.head(PROBE_ROW_COUNT) for column in columns), columns):
            text = column[column.str.contains("[.,]")].str.strip()
            text = text[text.str.fullmatch(NUMBER_PATTERN) & ~text.str.fullmatch(_AMBIGUOUS_NUMBER)]
            if len(text):
                return replace(self, inferred_decimal="," if "," in text.iloc[0] else ".")
        return self

    def parse_labels(
        self, name: str, markers: Collection[str] = BLANK_MARKERS, known: Collection = ()
    ) -> pd.Series:
        """Return a categorical of normalized text, with NA for `markers`. A `known` label is unchanged."""
        column = self[name]
        codes, values = pd.factorize(column)
        texts = values.astype(str).tolist()
        if values.dtype.kind == "f":
            texts = [np.format_float_positional(value, trim="-") for value in values.to_numpy()]
        labels = [text if text in known else normalize_label(text) for text in texts]
        present = [None if text.lower() in markers and text not in known else text for text in labels]
        levels = pd.Categorical(pd.array(present, dtype="str"))
        return pd.Series(levels.take(codes, allow_fill=True), column.index, name=column.name)

    def parse_tasks(self, name: str, known: Collection = ()) -> pd.Series:
        """Return a column of task labels, which must not have lost digits."""
        tasks = self.parse_labels(name, known=known)
        _check_ditto_marks(tasks, known)
        rounded = [label for label in tasks.cat.categories if _is_rounded(label) and label not in known]
        is_rounded = tasks.isin(rounded)
        if self[name].dtype.kind == "f":
            is_rounded = find_inexact_floats(self[name].to_numpy()) & tasks.notna()
        if is_rounded.any():
            raise_cell_error(
                self[name], is_rounded, "is an ID that has been rounded; save the column as text"
            )
        return tasks

    def parse_numbers(self, name: str, advice: str = "") -> pd.Series:
        """Return floats, with NaN for a missing cell. A column of true and false is read as 1 and 0."""
        numbers, is_invalid = self.coerce_numbers(name)
        if not is_invalid.any():
            return numbers
        text = self[name].astype(str).str.strip()
        booleans = text.str.lower().map({"true": 1.0, "false": 0.0})
        if np.array_equal(booleans.notna(), is_invalid) and numbers.isna().all():
            return booleans
        if re.fullmatch(r"[-+−]?\d*(?:[.,'’\s]\d+)+", text[is_invalid].iloc[0]):
            advice = "; for a thousands separator or another decimal mark, give --decimal . or --decimal ,"
        raise_cell_error(self[name], is_invalid, f"is not a number{advice}")

    def parse_column(self, name: str, advice: str, is_feature: bool = True) -> pd.Series:
        """Return floats if every cell is a number, and else categories by the rules of the schema."""
        if self[name].dtype == "category":
            return self.parse_labels(name)
        numbers, is_invalid = self.coerce_numbers(name)
        if not is_invalid.any():
            return numbers
        labels = self.parse_labels(name, MISSING_MARKERS)
        if is_feature and labels.cat.categories.str.fullmatch(_REGION_CODE).any():
            labels = self.parse_labels(name, MISSING_MARKERS, known=["NA"])
        labels = infer_column_type(
            labels.astype(str), advice, lambda: self.parse_numbers(name, f"; correct it, or {advice}")
        )
        _check_ditto_marks(labels)
        return labels

    def coerce_numbers(self, name: str) -> tuple[pd.Series, Array]:
        """Return each cell's number or NaN, and a mask of the cells that are neither numbers nor missing."""
        column = self.frame[self.resolve_name(name)]
        mark = self.decimal or self.inferred_decimal
        if is_numeric_dtype(column) or (mark == "." and is_string_dtype(column.dtype)):
            with suppress(pa.ArrowException):  # The fast path, for a column of plain numbers.
                numbers = _cast_to_float(column)
                is_infinite = np.isinf(numbers.to_numpy())
                if not is_infinite.any():
                    return numbers, is_infinite
        text = self[name].astype(str).str.strip().fillna("")
        pattern = NUMBER_PATTERN.replace("[.,]", f"[{mark}]") if mark else r"[-+−]?\d+(?:[eE][-+]?\d+)?"
        digits = text
        if self.decimal:
            separator = _THOUSANDS_SEPARATORS[self.decimal]
            pattern += rf"|[-+−]?[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}(?:[{mark}]\d*)?"
            digits = text.str.replace(separator, "", regex=True)
        digits = digits.where(text.str.fullmatch(f"(?:{pattern})"))
        numbers = _cast_to_float(digits.str.replace(",", ".").str.replace("−", "-"))
        is_missing = text.str.lower().isin([*MISSING_MARKERS, "."])
        return numbers, np.asarray(~np.isfinite(numbers) & ~is_missing)

    def check_missing(self, values: pd.DataFrame, advice: str) -> None:
        """Raise CellError for the first missing value in the parsed columns `values`."""
        is_incomplete = values.isna().any().to_numpy()
        if not is_incomplete.any():
            return
        column = values.iloc[:, is_incomplete.argmax()]
        cells = self[column.name]
        if cells[column.isna()].astype(str).fillna("").iloc[0].strip():
            reason = "marks a missing value"
            if column.dtype == "category":
                advice += " (if it is a category, fit with --categorical)"
        elif self.is_workbook:
            reason = "is empty, or is a formula with no stored value (recalculate and save the workbook)"
        else:
            reason = "is empty"
        raise_cell_error(cells, column.isna(), f"{reason}; {advice}")


def as_pandas(column: pd.Series) -> pd.Series:
    """Convert an Arrow column to a native dtype. This is deferred, so an ignored column cannot fail."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    if pa.types.is_nested(column.dtype.pyarrow_dtype):
        raise ValueError(f"the column {column.name!r} holds {column.dtype}, not single values; leave it out")
    try:
        if column.dtype.type is bytes and column.dtype.pyarrow_dtype != pa.uuid():
            column = column.astype(pd.ArrowDtype(pa.large_string()))
        return (
            pa.array(column).to_pandas(integer_object_nulls=True).set_axis(column.index).rename(column.name)
        )
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"the column {column.name!r} has a value that is out of range or not text: {error}"
        ) from None


def _is_rounded(label: str) -> bool:
    """Return whether a label is in a spreadsheet's E notation, or is a float too large to be exact."""
    if not _FLOAT_NOTATION.fullmatch(label):
        return False
    return "E" in label or abs(float(label.replace(",", "."))) >= 2**53


def _cast_to_float(column: pd.Series) -> pd.Series:
    values = pa.array(column)
    values[:PROBE_ROW_COUNT].cast(pa.float64(), safe=False)  # Arrow is slow to reject a long column of text.
    return pd.Series(np.asarray(values.cast(pa.float64(), safe=False)), column.index, name=column.name)


def _check_ditto_marks(labels: pd.Series, known: Collection = ()) -> None:
    is_ditto = labels.isin([mark for mark in _DITTO_MARKS if mark not in known])
    if is_ditto.any():
        raise_cell_error(labels, is_ditto, "is a ditto mark; write out the value")
