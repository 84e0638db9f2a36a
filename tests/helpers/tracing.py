"""Record which functions a call runs."""

import sys


def trace_calls(function):
    """Return the result of `function()`, and the names of the Python functions that it called."""
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_name))
    try:
        return function(), called
    finally:
        sys.setprofile(None)
