"""Read one sheet of a workbook into a frame of text cells."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from .headers import MAX_HEADER_SEARCH_ROWS, Rows, find_absent_names, find_header

MAX_EXACT_NUMBER = 1e15  # A spreadsheet keeps 15 significant digits.


def read_workbook(path: Path, names: Sequence[str], decimal: str, sheet_name: str | None) -> pd.DataFrame:
    """Return the rows below the header that has `names`, indexed by row number.

    Numbers are formatted with the decimal mark `decimal`. Without `sheet_name`, exactly one sheet must match.
    """
    try:
        from python_calamine import CellError, load_workbook
    except ImportError:
        raise ImportError(f'{path} needs the extra "excel": pip install "mrmtl_cvx[excel]"') from None

    with path.open("rb") as file:
        workbook = load_workbook(file)
    if sheet_name and sheet_name not in workbook.sheet_names:
        raise ValueError(f"{path} has no sheet {sheet_name!r}; its sheets are {workbook.sheet_names}")
    # For ODS, calamine has no merged ranges.
    has_merges = path.suffix.lower() != ".ods"
    sheets = {
        name: workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
        for name in ([sheet_name] if sheet_name else workbook.sheet_names)
    }

    def format_cell(cell: object) -> str:
        if isinstance(cell, float):
            text = repr(cell) if abs(cell) < MAX_EXACT_NUMBER else f"{cell:.16E}"
            return text.removesuffix(".0").replace(".", decimal)
        return cell.value if isinstance(cell, CellError) else str(cell)

    def read_rows(name: str, row_count: int | None) -> Rows:
        try:
            rows = sheets[name].to_python(skip_empty_area=False, nrows=row_count, preserve_errors=True)
        except KeyboardInterrupt, MemoryError:
            raise
        except BaseException:  # OverflowError, or a Rust panic, whose class cannot be imported.
            raise ValueError(
                f"the sheet {name!r} has a date or duration that is out of range; format its cell as a number"
            ) from None
        return [list(map(format_cell, row)) for row in rows]

    samples = {name: read_rows(name, MAX_HEADER_SEARCH_ROWS) for name in sheets}
    matches = [name for name in sheets if not all(find_absent_names(row, names) for row in samples[name])]
    if len(matches) > 1:
        raise ValueError(f"the sheets {matches} of {path} all have the columns; choose one with --sheet")
    sheet_name, _, header_index = find_header(samples.items(), names)
    rows = read_rows(sheet_name, None)
    if has_merges:
        for (top, left), (bottom, right) in sheets[sheet_name].merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                if left == right < len(row) and any(row):
                    row[left] = rows[top][left]
    frame = pd.DataFrame(rows, range(1, len(rows) + 1), rows[header_index], dtype=str)
    return frame.iloc[header_index + 1 :]
