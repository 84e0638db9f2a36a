"""Tables formatted for terminals and notebooks."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

MAX_TERM_WIDTH = 120  # Characters. A term may list thousands of pairs or bounds.


def format_printable(value: object) -> str:
    """Format `value` as one line of text, with control characters escaped."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_term(term: object) -> str:
    """Format a term, or a list of terms, as one line of at most `MAX_TERM_WIDTH` characters."""
    return textwrap.shorten(repr(term), MAX_TERM_WIDTH, placeholder=" ...")


class Tabular:
    """Prints as the table that `table` returns."""

    def table(self) -> Table:
        """Return the printed form, with its title, header and rows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self.table()
        parts = (format_printable(table.title), table.format_body("simple"), format_printable(table.note))
        return "\n".join(part for part in parts if part)

    def _repr_html_(self) -> str:
        table = self.table()
        title, note = html.escape(table.title), html.escape(table.note)
        return f"<p><b>{title}</b></p>{table.format_body('html')}<p>{note}</p>"


@dataclass(frozen=True, repr=False)
class Table(Tabular):
    """Rows of cells under a title and a header, with an optional closing note."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""

    def table(self) -> Table:
        return self

    def format_body(self, style: str) -> str:
        """Format the header and rows in the tabulate format `style`."""
        from tabulate import tabulate

        cells = [[format_printable(cell) for cell in row] for row in self.rows]
        header = [format_printable(name) for name in self.header]
        return str(tabulate(cells, header, tablefmt=style, disable_numparse=bool(cells)))
