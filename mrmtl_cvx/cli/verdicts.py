"""The report of `mrmtl verify`, with one row per answer."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .. import testing
from .._utils.display import Table, format_printable
from ..testing import Case, ConventionCase, OracleError, Verdict
from ..testing.formats import read_answered_case_name

_EXIT_STATUSES = {"UNREADABLE": 2, "WRONG": 1, "MISSING": 1, "NOT JUDGED": 3, "ok": 0}  # By precedence.
_SOLVERS = ("CLARABEL", "SCS", "OSQP")  # OSQP is last, since it accepts only quadratic programs.

type AnyCase = Case | ConventionCase


class Row(NamedTuple):
    case: str
    answer: str
    outcome: str
    details: str = ""
    method: str = ""
    error: str = ""


def print_report(rows: list[Row]) -> int:
    """Print the table and the details of each failure, and return the exit status."""
    outcomes = [row.outcome for row in rows]
    cells = [(row.case, row.answer, row.method, row.error, row.outcome) for row in rows]
    summary = f"{outcomes.count('ok')} of {len(rows)} answers are right."
    print(Table("", ("case", "answer", "judged by", "error", "verdict"), cells, summary))
    for row in rows:
        if row.details:
            print(f"\n{format_printable(row.case)}, {format_printable(row.answer)}:\n{row.details}")
    return next(status for outcome, status in _EXIT_STATUSES.items() if outcome in outcomes)


def find_cases(source: str | None) -> list[AnyCase]:
    """Return the cases for a case name, a file or a directory, or the catalogue for None."""
    if source is None:
        return [*testing.cases()]
    path = Path(source)
    if path.is_dir():
        case_paths = [file for file in _list_json_files(path) if read_answered_case_name(file) is None]
        if not case_paths:
            raise ValueError(f"the directory {path} contains no case file")
        return [testing.read_case(file) for file in case_paths]
    is_path = path.is_file() or path.suffix or path.name != source
    return [testing.read_case(source) if is_path else testing.get_case(source)]


def verify_case(case: AnyCase, answer_path: str | Path | None, tol: float | None) -> Iterator[Row]:
    """Verify the answers in a file or, without one, the answers stored in the case."""
    answers = case.get_stored_answers() if answer_path is None else testing.read_answer(answer_path, case)
    # Stored answers are the expected values of other tests, so two solvers must confirm them.
    use_two_solvers = answer_path is None and isinstance(case, Case)
    for part, answer in answers.items():
        yield verify_answer(case.name, part, partial(case.judge_part, part, answer, tol), use_two_solvers)


def verify_directory(directory: Path, case_source: str | None, tol: float | None) -> list[Row]:
    """Verify every answer file in a directory. Each case in it or in `case_source` must have an answer."""
    cases = _index_by_name(find_cases(case_source) if case_source else [])
    local_cases = []
    answered_names = {}
    rows = []
    for path in _list_json_files(directory):
        try:
            name = read_answered_case_name(path)
            if name is None:
                local_cases.append(testing.read_case(path))
            else:
                answered_names[path] = name
        except (ValueError, OSError) as error:
            rows.append(Row("", path.name, "UNREADABLE", format_printable(error)))
    if not answered_names and not rows:
        raise ValueError(f"the directory {directory} contains no answer file")
    cases |= _index_by_name([case for case in local_cases if case.name not in cases])
    for path, name in answered_names.items():
        prefix = "" if path.stem == name else f"{path.name}: "
        try:
            case = cases.get(name) or testing.get_case(name)
            rows += [row._replace(answer=prefix + row.answer) for row in verify_case(case, path, tol)]
        except ValueError as error:
            rows.append(Row(name, path.name, "UNREADABLE", format_printable(error)))
    return rows + [Row(name, "", "MISSING") for name in cases if name not in answered_names.values()]


def verify_answer(
    name: str, part: str, verify_with: Callable[[str | None], Verdict], use_two_solvers: bool = False
) -> Row:
    """Report the default verdict, or those of the first two solvers that certify their own solutions."""
    verdicts = []
    required_count = 2 if use_two_solvers else 1
    oracle_error = ""
    for solver in _SOLVERS if use_two_solvers else [None]:
        try:
            verdicts.append(verify_with(solver))
        except OracleError as error:
            oracle_error = format_printable(f"With {solver}, {error}" if solver else error)
        except ValueError:
            if solver != "OSQP":
                raise
        if len(verdicts) == required_count:
            break
    method = ", ".join(verdict.method for verdict in verdicts)
    max_error = f"{max(verdict.error for verdict in verdicts):.1e}" if verdicts else ""
    for verdict in verdicts:
        if not verdict.ok:
            return Row(name, part, "WRONG", str(verdict), method, max_error)
    if len(verdicts) < required_count:
        return Row(name, part, "NOT JUDGED", oracle_error, method, max_error)
    return Row(name, part, "ok", "", method, max_error)


def _index_by_name(cases: list[AnyCase]) -> dict[str, AnyCase]:
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            raise ValueError(f"{count} case files hold a case named {name!r:.80}; case names must be unique")
    return {case.name: case for case in cases}


def _list_json_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix.lower() == ".json")
