"""Read delimited text, which may be compressed, into a frame of text cells."""

import codecs
import csv
import io
import re
import statistics
import zipfile
from collections.abc import Callable, Sequence
from compression import bz2, gzip, lzma, zstd
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..estimators.preprocessing.columns import raise_cell_error
from .headers import MAX_HEADER_SEARCH_ROWS, Rows, find_header

COMPRESSED_OPENERS: dict[str, Callable] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
DELIMITERS = ",;\t| "  # The space is last, since it would also split a title such as "Sales by shop".
MAX_ROW_BYTES = 1 << 28  # Arrow's block size, which no row may exceed.
_ALIGNMENT_SPACES = rb'("[^"]*")|(?<![^ \r\n]) +| +(?![^\r\n])'


def read_csv(path: Path, names: Sequence[str], encoding: str) -> tuple[pd.DataFrame, str]:
    """Return the rows below the header that has `names`, indexed by row number, and the delimiter."""
    data = _transcode_to_utf8(_decompress_file(path), path, encoding)
    sources = ((delimiter, _parse_leading_rows(data, delimiter)) for delimiter in DELIMITERS)
    delimiter, rows, header_index = find_header(sources, names)
    if delimiter == " ":
        # With single spaces, every row has the same width, and a double space is an empty cell.
        single_spaced = _parse_leading_rows(data, " ", skip_spaces=False)[header_index:]
        if len(set(map(len, filter(None, single_spaced)))) > 1:
            data = re.sub(_ALIGNMENT_SPACES, rb"\1", data)
        rows = _parse_leading_rows(data, " ", skip_spaces=False)
    elif f'{delimiter} "'.encode() in data:  # Arrow recognizes a quote only at the start of a cell.
        data = re.sub(rf'(?<![^\r\n{delimiter}]) *("(?:[^"]|"")*+")'.encode(), rb"\1", data)
    header = _pad_header(rows[header_index], rows[header_index + 1 :], delimiter, b'\n"' in data)
    frame = _parse_body(data, header, delimiter, header_index + 1)
    if b'"' in data:
        _check_unclosed_quotes(frame, delimiter)
    return frame, delimiter


def _decompress_file(path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with COMPRESSED_OPENERS.get(suffix, open)(path, "rb") as file:
            return file.read()
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1:
            raise ValueError(f"{path} holds {len(members)} files; unpack the one with the table")
        return archive.read(members[0])


def _transcode_to_utf8(data: bytes, path: Path, encoding: str) -> bytes:
    if b"\0" in data and "\0" in data.decode(encoding, "replace"):
        line_number = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise ValueError(
            f"{path} has a NUL byte in line {line_number}, so it is binary data, not CSV; export it as CSV, "
            "Parquet or a workbook, or if it is UTF-16 text, give --encoding utf-16"
        )
    try:
        return data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"line {line_number} of {path} is not {encoding} text; give --encoding, such as cp1252"
        ) from None


def _parse_leading_rows(data: bytes, delimiter: str, skip_spaces: bool = True) -> Rows:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces)
    rows: Rows = []
    with suppress(csv.Error):  # A cell above the csv module's size limit ends the sample.
        rows.extend(islice(reader, MAX_HEADER_SEARCH_ROWS))
    return rows


def _pad_header(header: list[str], rows: Rows, delimiter: str, is_quoted: bool) -> list[str]:
    """Match the header to the most common row width, for trailing delimiters and R's row names."""
    rows = [row for row in rows if "".join(row).strip()]
    width = statistics.mode(map(len, rows or [header]))
    rows = [row for row in rows if len(row) == width]
    if not any(header[width:]) and not any("".join(row[len(header) :]).strip() for row in rows):
        return (header + [""] * width)[:width]
    # In a file without decimal points, the extra cell may instead come from an unquoted decimal comma.
    is_numbered = all(row[0].isdecimal() for row in rows) and (delimiter != "," or "." in str(rows))
    is_unique = len({row[0] for row in rows}) == len(rows)
    if width == len(header) + 1 and is_unique and (is_numbered or is_quoted):
        return ["", *header]
    return header


def _parse_body(data: bytes, header: list[str], delimiter: str, header_number: int) -> pd.DataFrame:
    """Parse the rows below the header. Only a blank row may have another width."""
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def skip_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip"

    keys = list(map(str, range(len(header))))
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data if data.endswith(b"\n") else data + b"\n"),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_ROW_BYTES,
            column_names=keys,
            skip_rows_after_names=header_number,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_row,
        ),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(keys, pa.large_string())),
    )
    for row in invalid_rows:
        if row.text.strip(f'{delimiter} \t\r\n"\x1a'):
            raise ValueError(
                f"row {row.number} has {row.actual_columns} cell(s) and the header has {len(header)}; "
                f"correct or remove it: {row.text!r:.80}"
            )
    numbers = np.arange(len(table) + len(invalid_rows)) + header_number + 1
    numbers = numbers[~np.isin(numbers, [row.number for row in invalid_rows])]
    return table.to_pandas().set_axis(header, axis=1).set_axis(numbers)


def _check_unclosed_quotes(frame: pd.DataFrame, delimiter: str) -> None:
    """Reject a multi-line cell whose first line completes its row and whose second starts another."""
    for index, (_, column) in enumerate(frame.items()):
        cells = column[column.str.contains(r"[\r\n]")]
        for row, text in enumerate(cells):
            first, second, *_ = re.split(r"[\r\n]+", text)
            if first.count(delimiter) == frame.shape[1] - 1 - index and second.count(delimiter) >= index:
                reason = "has an unclosed quote; if it is a ditto mark, write out the value"
                raise_cell_error(cells[row:], np.ones(1), reason)
