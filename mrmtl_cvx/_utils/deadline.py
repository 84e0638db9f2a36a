"""A deadline for the current context, which long loops and native solvers observe."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from math import inf
from time import monotonic

_deadline = ContextVar("deadline", default=inf)


class DeadlineError(Exception):
    """The time that `limit_time` allows has passed."""


def limit_time(seconds: float) -> AbstractContextManager[object]:
    """Return a context in which `check_deadline` raises after `seconds`."""
    return _deadline.set(monotonic() + seconds)


def check_deadline() -> float:
    """Return the remaining seconds, which are positive or infinite, or else raise `DeadlineError`."""
    remaining = _deadline.get() - monotonic()
    if remaining <= 0:
        raise DeadlineError
    return remaining
