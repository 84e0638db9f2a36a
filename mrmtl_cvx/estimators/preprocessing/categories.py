"""Type inference for text columns, from frames and files alike. An ambiguous column is an error."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..._utils.validation import Array
from .columns import raise_cell_error
from .labels import is_number, normalize_label

MAX_BAND_COUNT = 20  # A longer scale is more likely a numeric column with a censored value.
MAX_SMALL_CARDINALITY = 20  # Up to this many levels are categories, however few rows each has.
MAX_SAMPLE_SIZE = 2000  # Distinct texts that are matched against the patterns.

_DIGITS = re.compile(r"\s*[0-9]+\s*")
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TEMPORAL = re.compile(
    r"(?:\d{1,4}([-/.])\d\d?\1\d{1,4}(?:[ T].*)?|\d{4}[-/]\d\d|\d\d?/\d{4}"
    r"|-?(?:\d+ days?,? \+?)?\d+:\d\d.*)$"
    rf"|.*(?:\d(?:st|nd|rd|th)?[-./ ]+{_MONTH}[-,/ ]+\d|{_MONTH}[-/ ]+\d)|\d\d?[-/ ]{_MONTH}$",
    re.IGNORECASE,
)
# A number with a unit, a currency or thousands separators, but not an ordinal such as 2nd.
_QUANTITY = re.compile(r"[-+−(]?(?:[$€£¥₹]|[A-Z]{3} )?\s?[-+−]?\d[\d.,'’\s]*+(?!(?:st|nd|rd|th)\b)\D{0,10}\Z")


class TypeInferenceIssue(NamedTuple):
    """A text that suggests numbers, or another type than categories, for its column."""

    text: str
    reason: str
    is_numeric: bool = False


def infer_column_type(
    column: pd.Series, advice: str, parse_numbers: Callable[[], pd.Series] | None = None
) -> pd.Series:
    """Convert a text column to the dtype category, and return any other column unchanged.

    Args:
        column: the cells, with missing values as NA.
        advice: how the caller's user can override the inference, for the error message.
        parse_numbers: a file reader's number parser, which takes over if the text suggests numbers.

    Raises:
        CellError: the text may be numbers, dates, identifiers or misspelled levels.
    """
    if column.dtype.kind in "biufmMc" or infer_dtype(column, skipna=True) != "string":
        return column
    codes, texts = pd.factorize(column)
    issue = _find_issue(texts.tolist(), np.bincount(codes[codes >= 0]))
    if issue and issue.is_numeric and parse_numbers:
        return parse_numbers()
    if issue:
        raise_cell_error(column, codes == texts.get_loc(issue.text), f"{issue.reason}, or {advice}")
    return pd.Series(pd.Categorical.from_codes(codes, texts), column.index, name=column.name)


def _find_issue(texts: Sequence[str], counts: Array) -> TypeInferenceIssue | None:
    """Check the distinct texts of a column, given in order of appearance with their row counts.

    One number among words is an issue, so that a stray word never turns numbers into categories. The
    exceptions are codes that are all digits, and a scale of bands such as 0, 1, 2, 3+.
    """
    sample = [text.strip() for text in texts[:MAX_SAMPLE_SIZE]]

    def find_majority_match(pattern: re.Pattern[str]) -> str | None:
        matches = [bool(pattern.match(text)) for text in sample]
        is_majority = 2 * counts[: len(sample)] @ matches > counts[: len(sample)].sum()
        return texts[matches.index(True)] if is_majority else None

    date = find_majority_match(_TEMPORAL)
    if date:
        return TypeInferenceIssue(date, "is a date or a time; turn it into a number")
    if _is_band_scale(sample):
        return None
    is_numeric = any(map(is_number, sample)) or find_majority_match(_QUANTITY)
    if is_numeric and not all(_DIGITS.fullmatch(text) for text in texts):
        for text in texts:
            if not is_number(text.strip()):
                return TypeInferenceIssue(text, "is not a number; correct it", True)
        return TypeInferenceIssue(texts[0], "is a number written as text; convert the column", True)
    if len(texts) > max(MAX_SMALL_CARDINALITY, counts.sum() / 2):
        reason = f"is one of {len(texts):,} different texts, too many to learn from; group them"
        return TypeInferenceIssue(texts[0], reason)
    spellings: dict[str, str] = {}
    for index in np.argsort(-counts, kind="stable"):
        text = texts[index]
        key = normalize_spelling(text)
        if spellings.setdefault(key, text) != text:
            return TypeInferenceIssue(text, f"looks like another spelling of {spellings[key]!r}; correct it")
    return None


def normalize_spelling(text: str) -> str:
    """Return the key that is equal for two spellings of one level."""
    return normalize_label(unicodedata.normalize("NFKC", text)).casefold().rstrip(".")


def _is_band_scale(texts: list[str]) -> bool:
    """Return whether the texts are a few integer ranges, or integers and ranges that are contiguous."""
    # Several texts such as 24- are negative numbers in accounting notation.
    if len(texts) > MAX_BAND_COUNT or sum(text.endswith("-") for text in texts) > 1:
        return False
    bands = sorted(map(_parse_band, texts))
    if not all(low <= high for low, high in bands):
        return False
    if all(low < high for low, high in bands):
        return True
    # 0, 1, 2, 90+ is a numeric column with one censored cell.
    return all(0 < upper[0] - lower[1] <= 1 for lower, upper in pairwise(bands))


def _parse_band(text: str) -> tuple[float, float]:
    """Return the least and the greatest integer in a band, or NaN if `text` is not a band."""
    limits = [float(digits) for digits in re.findall(r"\d+", text)]
    match re.sub(r"\d+", "0", text).replace(" ", ""):
        case "0" | "0-0" | "0–0" | "0to0":
            return limits[0], limits[-1]
        case "<0":
            return -np.inf, limits[0] - 1
        case "<=0" | "≤0" | "0-":
            return -np.inf, limits[0]
        case ">0":
            return limits[0] + 1, np.inf
        case ">=0" | "≥0" | "0+":
            return limits[0], np.inf
    return np.nan, np.nan
