"""Order the rows of a table by a column of numbers, dates or periods."""

from itertools import product

import numpy as np
import pandas as pd

from ..estimators.preprocessing.columns import raise_cell_error
from .cells import MISSING_MARKERS, RawTable

MAX_TWO_DIGIT_YEAR_SPAN = 50  # A longer span may come from years that were put in the wrong century.
MIN_INFERRED_YEAR = 1500  # Keeps 20120131 from also fitting the format %d%m%Y.

# These match text whose separators are replaced by spaces, and whose month names are abbreviated.
_DATE_FORMATS = (
    *("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y", "%m %d %y", "%y %m %d", "%m %Y", "%Y %m"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b", "%b %y"),
    *("%d%m%Y", "%m%d%Y"),
)
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_PERIOD_PATTERN = r"^(\d{4})[- ]?[QWM](\d\d?)$"  # A year's quarter, week or month.
_ADVICE = "give --time-format, such as %d/%m/%Y, or write dates as 2024-12-31"


def parse_times(table: RawTable, name: str, time_format: str | None) -> pd.Series:
    """Return numbers that sort the rows by the column `name`, with NaN for a missing cell.

    Without `time_format`, all formats that fit the whole column must give the same order.

    Raises:
        CellError: no format fits every cell, or the order is ambiguous.
    """
    labels = table.parse_labels(name, MISSING_MARKERS)
    texts = labels.cat.categories.to_series()
    numbers, is_invalid = table.coerce_numbers(name)
    if time_format:
        candidates = {time_format: _parse_dates(texts, time_format)}
    elif texts.empty or (table.decimal and not is_invalid.any()):
        return numbers
    else:
        candidates = _parse_candidates(texts)
    orders = {
        key: labels.map(dates.rank()).astype(float) for key, dates in candidates.items() if not dates.hasnans
    }
    if not time_format and not is_invalid.any():
        orders["number"] = numbers
    if not orders:
        closest = min(candidates.values(), key=lambda dates: dates.isna().sum())
        reason = (
            f"does not match {time_format!r}" if time_format else f"is not a date like the others; {_ADVICE}"
        )
        raise_cell_error(labels, labels.isin(texts[closest.isna()]), reason)
    key, order = orders.popitem()
    for other_key, other in orders.items():
        if not other.rank().equals(order.rank()):
            reason = f"fits both {other_key!r} and {key!r}, which order the column differently; {_ADVICE}"
            raise_cell_error(labels, labels.notna(), reason)
    if "%y" in key and np.ptp(candidates[key].dt.year) > MAX_TWO_DIGIT_YEAR_SPAN:
        raise_cell_error(labels, labels.notna(), "has an ambiguous century; write the years with four digits")
    return order


def _parse_candidates(texts: pd.Series) -> dict[str, pd.Series]:
    """Return the values of `texts` under each format that fits the first, with NA where it does not fit."""
    periods = texts.str.extract(_PERIOD_PATTERN).astype(float)
    is_dotted = texts.iloc[0].count(".") == 2  # By convention, 31.12.23 never starts with the year.
    candidates = {"ISO8601": _parse_dates(texts, "ISO8601"), "period": 100 * periods[0] + periods[1]}
    texts = texts.str.replace(r"\b[-/., ]+", " ", regex=True)
    texts = texts.str.replace(r"([A-Za-z]{3})[A-Za-z]+", r"\1", regex=True)
    for date_format in map("".join, product(_DATE_FORMATS, _CLOCK_FORMATS)):
        if is_dotted and date_format.startswith("%y"):
            continue
        if not _parse_dates(texts[:1], date_format).hasnans:
            dates = _parse_dates(texts, date_format)
            candidates[date_format] = dates.where(dates.dt.year >= MIN_INFERRED_YEAR)
    return candidates


def _parse_dates(texts: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
