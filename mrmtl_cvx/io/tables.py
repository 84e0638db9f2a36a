"""Read and write table files. The extension gives the format: Parquet, a workbook, or else CSV."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..estimators.preprocessing.columns import raise_cell_error
from ..estimators.preprocessing.labels import NUMBER_PATTERN, normalize_label
from .cells import RawTable, as_pandas
from .csv_files import COMPRESSED_OPENERS, read_csv
from .workbooks import read_workbook

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMULA_PATTERN = r"(?s)^(?:\t|[\s\v\pZ]*[=+\-@＝＋－＠].)"


def read_table(
    path: Path, names: Sequence[str], encoding: str, decimal: str | None, sheet_name: str | None = None
) -> RawTable:
    """Read a table, without its blank rows and its columns of row names.

    Args:
        path: a file, or the directory of a partitioned Parquet dataset.
        names: the columns that the header must have.
        encoding: the text encoding of a CSV file.
        decimal: the decimal mark, or None to infer it.
        sheet_name: the sheet of a workbook, or None for the one that has `names`.

    Raises:
        ValueError: the file is corrupt or empty, or its layout is not that of a table with `names`.
    """
    path.stat()
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET_SUFFIXES or path.is_dir():
            table = RawTable(_read_parquet(path), decimal)
        elif suffix in WORKBOOK_SUFFIXES:
            frame = read_workbook(path, names, decimal or ".", sheet_name)
            table = RawTable(_drop_padding(frame), decimal, is_workbook=True)
        else:
            frame, delimiter = read_csv(path, names, encoding)
            table = RawTable(_drop_padding(frame), decimal, "." if delimiter == "," else None)
    except Exception as error:  # Each library has its own classes for a corrupt file.
        if isinstance(error, ValueError | ImportError) and not isinstance(error, pa.ArrowException):
            raise
        raise ValueError(f"{path} cannot be read as a {suffix or 'table'} file: {error!s:.200}") from None
    if table.frame.empty:
        raise ValueError(f"{path} has no rows below its header")
    columns = [table[name] for name in names[:2]]
    is_header = pd.concat([column == column.name for column in columns], axis=1).all(axis=1)
    if len(columns) > 1 and is_header.any():
        raise_cell_error(columns[0], is_header, "repeats the header; remove the row")
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    # Deferred, since these slow the start of every command.
    import pandas.core.arrays.arrow.extension_types  # noqa: F401  Registers Period and Interval with Arrow.
    from pyarrow import dataset, parquet

    # Partition keys are read as text, since type inference would merge 007 and 7.
    keys = dataset.dataset(path, partitioning="hive").partitioning.schema.names
    schema = pa.schema(dict.fromkeys(keys if path.is_dir() else [], pa.string()))
    table = parquet.read_table(path, partitioning=dataset.partitioning(schema, flavor="hive"))
    # Parquet does not record that numbers were categories, but pandas' metadata does.
    metadata = (table.schema.pandas_metadata or {}).get("columns", [])
    declared = {column["name"] for column in metadata if column["pandas_type"] == "categorical"}
    columns = []
    for name, chunks in zip(table.column_names, table.columns):
        column = chunks.combine_chunks()
        if column.type in (pa.string(), pa.large_string(), pa.string_view()):
            column = column.cast(pa.large_string())
            if pd.Series(column.drop_null(), dtype=str).str.isdecimal().all():
                declared.add(name)
        if name in declared:
            column = column.dictionary_encode()
        if not name.startswith("__index_level_"):
            columns.append(pd.Series(pd.arrays.ArrowExtensionArray(column), name=normalize_label(name)))
    return pd.concat(columns, axis=1).set_axis(range(1, len(table) + 1))


def _drop_padding(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, unnamed blank columns, and leading unnamed columns of row names."""
    is_blank = np.ones(len(frame), dtype=bool)
    for _, column in frame.items():
        if is_blank.any():
            is_blank &= (column.str.strip() == "").to_numpy()
    frame = frame[~is_blank].rename(columns=normalize_label)
    indices: list[int] = []
    for index, (name, column) in enumerate(frame.items()):
        if not name:
            cells = column.str.strip()
            if (cells == "").all() or (not indices and (cells.is_unique or cells.str.isdecimal().all())):
                continue
        indices.append(index)
    return frame.iloc[:, indices]


def write_table(file: BinaryIO, frame: pd.DataFrame, path: Path | None = None) -> None:
    """Write `frame`, without its index, in the format that the extension of `path` gives.

    In CSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    suffix = path.suffix.lower() if path else ""
    if suffix in PARQUET_SUFFIXES:
        arrays = [
            pa.array(column.astype(str) if column.dtype == object else column) for _, column in frame.items()
        ]
        from pyarrow import parquet

        parquet.write_table(pa.table(arrays, names=list(frame)), file)
        return
    header = _escape_formulas(frame.columns.to_series())
    columns = [_escape_formulas(column) for _, column in frame.items()]
    options = pyarrow.csv.WriteOptions(
        quoting_header=_choose_quoting([header]), quoting_style=_choose_quoting(columns)
    )
    with (
        COMPRESSED_OPENERS[suffix](file, "wb")
        if suffix in COMPRESSED_OPENERS
        else nullcontext(file) as stream
    ):
        pyarrow.csv.write_csv(pa.table(list(map(pa.array, columns)), names=list(header)), stream, options)


def _escape_formulas(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iuf":
        return column
    text = as_pandas(column).astype(str).str.replace("\r", "\n")  # Some readers start a row at a bare CR.
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.fullmatch(NUMBER_PATTERN)
    return text.mask(is_formula, "'" + text)


def _choose_quoting(columns: list[pd.Series]) -> str:
    """Return Arrow's quoting style. "needed" quotes all text, so it is used only if some cell requires it."""
    texts = (column for column in columns if column.dtype == "str")
    return "needed" if any(text.str.contains('[",\n]').any() for text in texts) else "none"
