"""One-line errors, warnings and notes on standard error."""

import sys

from .._utils.display import format_printable
from ..errors import CellError


def print_message(severity: str, message: str) -> None:
    """Print one line on standard error, with control characters escaped."""
    print(f"mrmtl: {severity}: {format_printable(' '.join(message.strip().splitlines()))}", file=sys.stderr)


def describe_error(error: Exception) -> str:
    """Return an error's message. A cell's row is its index label, since tables are indexed by row number."""
    if isinstance(error, CellError):
        value = "the cell" if error.shown in ("''", "NaN") else error.shown
        return f"row {error.index}, column {error.column!r}: {value} {error.reason}"
    return str(error) or type(error).__name__
