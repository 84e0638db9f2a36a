"""Check a solver's answers to cases, a case file, the catalogue, or a model that was saved with its data.

The exit status is 0 if all answers are right, 1 if one is wrong or missing, 2 if a file cannot be read, and
3 if the oracle cannot certify its own answer.
"""

import argparse
import zipfile
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "case",
        nargs="?",
        help="a case name, a case file, a directory of case files, or a model file (default: the catalogue)",
    )
    parser.add_argument("answer", nargs="?", help="an answer file (default: the answers stored in the case)")
    parser.add_argument("--tol", type=float, help="the largest relative error (default: set by the problem)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--answers", metavar="DIRECTORY", help="check every answer file in a directory")
    action.add_argument("--list", action="store_true", help="print the path of each file in the catalogue")
    action.add_argument("--write-cases", metavar="DIRECTORY", help="write case files for a --convention")
    parser.add_argument(
        "--convention",
        nargs="+",
        metavar="KEY=VALUE",
        help="the solver's objective, such as loss=squared loss_factor=0.5 penalty=l1 transposed=true",
    )


def run(args: argparse.Namespace) -> int:
    from .. import testing
    from . import verdicts

    if bool(args.convention) != bool(args.write_cases):
        raise ValueError("--write-cases and --convention must be given together")
    if args.answers and args.answer:
        raise ValueError("give an answer file or --answers, not both")
    if args.list:
        print(*testing.case_files(), sep="\n")
        return 0
    if args.write_cases:
        _write_cases(Path(args.write_cases), _parse_settings(args.convention))
        return 0
    if args.answers:
        rows = verdicts.verify_directory(Path(args.answers), args.case, args.tol)
    elif args.case and (args.case.endswith(".npz") or zipfile.is_zipfile(args.case)):
        if args.answer:
            raise ValueError(f"the model file {args.case} takes no answer file")
        from .model_verdicts import verify_model

        rows = verify_model(args.case, args.tol)
    else:
        cases = verdicts.find_cases(args.case)
        rows = [row for case in cases for row in verdicts.verify_case(case, args.answer, args.tol)]
    return verdicts.print_report(rows)


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A value is a number, a fraction, a name, true, false or none."""
    literals = {"true": True, "false": False, "none": None}
    try:
        return {
            key: literals.get(text.lower(), text) if text.isidentifier() else float(Fraction(text))
            for key, text in (setting.split("=") for setting in settings)
        }
    except ValueError, ArithmeticError:
        raise ValueError(f"--convention takes settings such as loss_factor=0.5, not {settings}") from None


def _write_cases(output_directory: Path, settings: dict[str, Any]) -> None:
    from .. import testing

    known = [field.name for field in fields(testing.Convention)]
    unknown = settings.keys() - known
    if unknown:
        raise ValueError(f"--convention has no setting {min(unknown)!r}; it takes {', '.join(known)}")
    cases = {output_directory / f"{case.name}.json": case for case in testing.Convention(**settings).cases()}
    for path in cases:
        if path.exists():
            raise FileExistsError(f"{path} exists; choose another directory for --write-cases")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, case in cases.items():
        testing.write_case(case, path)
    print(*cases, sep="\n")
