"""Locate a table's header: the first row that has all the required column names."""

from collections.abc import Iterable, Sequence

from ..estimators.preprocessing.columns import format_names, normalize_name
from ..estimators.preprocessing.labels import is_number

MAX_HEADER_SEARCH_ROWS = 200  # Covers the title rows, and enough data rows to show the table's width.

type Rows = list[list[str]]


def find_absent_names(row: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the `names` that are not in `row`, regardless of case and whitespace."""
    keys = set(map(normalize_name, row))
    return [name for name in names if normalize_name(name) not in keys]


def find_header(sources: Iterable[tuple[str, Rows]], names: Sequence[str]) -> tuple[str, Rows, int]:
    """Return the key and rows of the first source that has a header, and the header's index.

    Args:
        sources: (key, leading rows) for each sheet of a workbook, or each delimiter of a text file.
        names: the required column names.

    Raises:
        ValueError: no row has all of `names`, or there is data above the header.
    """
    candidates = []
    for key, rows in sources:
        for index, row in enumerate(rows):
            if not find_absent_names(row, names):
                _check_title_rows(rows[:index], len(row))
                return key, rows, index
            if any(map(str.strip, row)):
                candidates.append(row)
    if not candidates:
        raise ValueError("the file is empty")
    closest = min(candidates, key=lambda row: len(find_absent_names(row, names)))
    absent = format_names(find_absent_names(closest, names))
    if find_absent_names(closest, names) == list(names):
        raise ValueError(f"the table has no header row with {absent}; it starts with {format_names(closest)}")
    raise ValueError(f"the table has no column {absent}; its columns are {format_names(closest)}")


def _check_title_rows(rows: Rows, width: int) -> None:
    for number, row in enumerate(rows, 1):
        if len(row) == width and all(row) and any(map(is_number, row)):
            raise ValueError(f"row {number} looks like data, but the header is in row {len(rows) + 1}")
