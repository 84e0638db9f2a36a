"""Fits over the values of one argument of a problem."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any, overload

import numpy as np

from .._utils.display import Table, Tabular, format_term
from .._utils.validation import Array
from ..modeling import Problem
from ..modeling.problem import DATA_ARGUMENTS, MODEL_ARGUMENTS
from ..modeling.terms.recorded import record_terms
from .solution import Solution
from .solve import solve


@dataclass(frozen=True, repr=False, eq=False)
class Path(Tabular, Sequence[Solution]):
    """A sequence of fits over the values of one argument of `Problem`.

    Attributes:
        setting: the argument's name, such as "gamma" or "penalties".
        values: a number for each fit if there is one, and otherwise a text label, (fits,).
        fits: one `Solution` per value, in input order.
        axis_name: what `values` holds: `setting`, or the parameter that varies, such as "L1.strength".
    """

    setting: str
    values: Array
    fits: tuple[Solution, ...]
    axis_name: str

    @overload
    def __getitem__(self, index: int) -> Solution: ...
    @overload
    def __getitem__(self, index: slice) -> Path: ...
    def __getitem__(self, index: int | slice) -> Solution | Path:
        if isinstance(index, slice):
            return replace(self, values=self.values[index], fits=self.fits[index])
        return self.fits[index]

    def __len__(self) -> int:
        return len(self.fits)

    def table(self) -> Table:
        header = (self.axis_name, "objective", "edges", "components", "certificate")
        rows = [
            (value, fit.objective, len(fit.edges), len(fit.edges.components()), fit.certificate.verdict)
            for value, fit in zip(self.values.tolist(), self.fits)
        ]
        return Table(f"Path of {len(self)} fits along {self.setting}", header, rows)


def path(problem: Problem, **arguments: Any) -> Path:
    """Solve `problem` for each value of one argument of `Problem.replace`.

    Each fit is the one that `solve` gives, whatever the order of the values. Along convex problems (gamma is
    0 or gamma0 infinite) each is warm-started from the previous fit. Others are not, since they would stay in
    that fit's local minimum after another one becomes lower.

    Args:
        problem: the data, the terms and the other arguments.
        **arguments: the values of exactly one argument, as in `gamma=[0.1, 1]` or
            `penalties=[[L1(1)], [L1(2)]]`. The keys of a dict are the numbers or labels of its values. Any
            other keyword is an option of `solve`, for every fit.

    Returns:
        One `Solution` per value, with its certificate, in input order.

    Raises:
        ValueError: not exactly one argument is swept, its values are empty or not iterable, or a value or
            an option is invalid. All values are validated before the first fit.
        TypeError: a keyword is unknown, or a value has the wrong type.
        InfeasibleError, NotConvexError, SolverError, TooLargeError: as in `solve`.
    """
    names = (*MODEL_ARGUMENTS, *DATA_ARGUMENTS)
    settings = [name for name in names if arguments.get(name) is not None]
    options = {name: value for name, value in arguments.items() if name not in names}
    if len(settings) != 1:
        raise ValueError(f"path takes the values of exactly one of {', '.join(names)}; got {settings}")
    [setting] = settings
    grid = arguments[setting]
    keys = list(grid) if isinstance(grid, Iterable) and not isinstance(grid, str) else []
    if not keys:
        raise ValueError(f"{setting} must list at least one value, not {grid!r}")
    values = grid.values() if isinstance(grid, Mapping) else keys
    variants = [problem.replace(**{setting: value}) for value in values]
    _check_distinct_terms(setting, variants)
    fits: list[Solution] = []
    for variant in variants:
        warm_start: dict[str, Any] = (
            {"start": fits[-1]} if fits and _can_warm_start(variant, fits[-1]) else {}
        )
        fits.append(solve(variant, **(warm_start | options)))
    axis_name, axis_values = _describe_axis(setting, keys)
    return Path(setting, axis_values, tuple(fits), axis_name)


def _check_distinct_terms(setting: str, variants: list[Problem]) -> None:
    """Functions that one loop defines all read the loop variable's last value, so they give equal terms."""
    terms = [getattr(variant, setting) for variant in variants]
    if setting not in ("loss", "constraints", "penalties") or len(terms) < 2 or terms[0] == terms[1]:
        return
    import joblib

    recordings = [record_terms(variant).get(setting) for variant in variants]
    if recordings[0] and len({joblib.hash(recording) for recording in recordings}) == 1:
        raise ValueError(
            f"all values of {setting} are the same term. A lambda in a loop reads the loop variable's last "
            "value; bind it with a default argument, as in `lambda W, s=s: s * cp.norm1(W)`"
        )


def _can_warm_start(problem: Problem, previous: Solution) -> bool:
    is_convex = not problem.is_coupled and not previous.formulation.is_coupled
    return is_convex and problem.tasks.tolist() == previous.formulation.tasks.tolist()


def _describe_axis(setting: str, values: list[Any]) -> tuple[str, Array]:
    """Return the name and the values of the one number that varies among `values`, or else their labels."""
    if all(_is_number(value) for value in values):
        return setting, np.array(values, dtype=float)
    parameters = [list(_iterate_parameters(setting, value)) for value in values]
    if len({tuple(name for name, _ in items) for items in parameters}) == 1:
        varying = [column for column in zip(*parameters) if len(set(column)) > 1]
        if len(varying) == 1 and all(_is_number(number) for _, number in varying[0]):
            names, numbers = zip(*varying[0])
            return names[0], np.array(numbers, dtype=float)
    labels = [_format_label(value) for value in values]
    if len(set(labels)) < len(labels):
        labels = [f"{index}: {label}" for index, label in enumerate(labels)]
    return setting, np.array(labels, dtype=object)


def _iterate_parameters(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each scalar in `value`. Any other object is identified by its id."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_parameters(name, item)
    elif is_dataclass(value) and fields(value):
        for field in fields(value):
            yield from _iterate_parameters(f"{type(value).__name__}.{field.name}", getattr(value, field.name))
    else:
        yield name, value if isinstance(value, Real | str | None) else f"object {id(value)}"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _format_label(value: object) -> str:
    if hasattr(value, "shape"):
        return f"array of shape {value.shape}" if value.shape else str(value)
    return value if isinstance(value, str) else format_term(value)
