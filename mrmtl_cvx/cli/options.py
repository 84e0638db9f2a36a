"""The options that several commands share, and the validation of output paths."""

import argparse
import codecs
import os
from collections.abc import Sequence
from pathlib import Path

from ..modeling.terms.losses import NAMED_LOSSES, Loss

# Extensions of formats that are read but not written.
_READ_ONLY_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".zip")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add the table and the options that describe its format."""
    parser.add_argument(
        "table", type=Path, metavar="TABLE", help="a CSV, Parquet or workbook file with a header"
    )
    parser.add_argument(
        "--encoding",
        type=_parse_encoding,
        default="utf-8",
        metavar="NAME",
        help="such as cp1252 (default: utf-8)",
    )
    parser.add_argument(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="the decimal mark, . or , (allows thousands separators)",
    )
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the one with the columns)")


def add_target_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of a table that has a target column."""
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    add_reading_options(parser)
    parser.add_argument(
        "--missing",
        choices=("error", "drop", "impute"),
        action="append",
        default=[],
        help="stop at a missing value (the default), drop its row, or impute a feature; give "
        "--missing impute --missing drop to impute features and drop the rows that lack anything else",
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `fit` and `compare` share."""
    parser.add_argument("--task", required=True, metavar="COLUMN", help="the column of task labels")
    add_target_options(parser)
    selection = parser.add_mutually_exclusive_group()
    add_column_list(selection, "--features", "the columns to predict from (default: all others)")
    add_column_list(selection, "--ignore", "columns to leave out")
    add_column_list(parser, "--categorical", "columns whose cells are categories, as written")
    parser.add_argument(
        "--loss",
        type=_parse_loss,
        metavar="NAME[=NUMBER]",
        help=f"{', '.join(NAMED_LOSSES)}, with any parameter as in quantile=0.9 "
        "(default: squared, logistic or multinomial)",
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        metavar="LABEL",
        help="ordered classes, the lowest first (implies --loss ordinal)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed of the splits (default: 0)")
    parser.add_argument("--jobs", type=int, metavar="N", help="folds to run in parallel; -1 for all cores")


def add_column_list(parser: argparse._ActionsContainer, option: str, help_text: str) -> None:
    """Add a repeatable option that takes column names."""
    parser.add_argument(option, nargs="+", action="extend", default=[], metavar="COLUMN", help=help_text)


def split_names(arguments: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Split each argument at commas, unless it is the name of one of `columns`."""
    return [name for item in arguments for name in ([item] if item in columns else item.split(","))]


def parse_table_path(text: str) -> Path:
    """Return the path of an output table, whose extension must not promise another format."""
    if text.lower().endswith(_READ_ONLY_SUFFIXES):
        raise argparse.ArgumentTypeError(f"tables are written as .csv, .csv.gz or .parquet, unlike {text}")
    return Path(text)


def _parse_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(error) from None


def _parse_loss(text: str) -> str | Loss:
    name, separator, parameter = text.replace(":", "=").partition("=")
    if name not in NAMED_LOSSES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(NAMED_LOSSES)}")
    try:
        return NAMED_LOSSES[name](*[float(parameter)]) if separator else name
    except TypeError:
        raise argparse.ArgumentTypeError(f"the loss {name} has no parameter") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Raise ValueError unless each output is writable and differs from all inputs and other outputs."""
    roles = {_get_file_identity(path): "an input" for path in filter(None, inputs)}
    for path in filter(None, outputs):
        identity = _get_file_identity(path)
        if identity in roles:
            raise ValueError(f"cannot write {path}: it is also {roles[identity]}")
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        if not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(f"cannot write {path}: its directory does not exist or is not writable")
        roles[identity] = "another output"


def _get_file_identity(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
