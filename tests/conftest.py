import os
import signal
from pathlib import Path

import pytest

# `pytest -n auto` runs a worker on each core, so more threads would only compete. Workers inherit these.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(variable, "1")


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and some tests and time limits rely on it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def data_directory():
    """The public data sets, which are not part of the project. Tests that need them skip without them."""
    directory = Path(os.environ.get("MRMTL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set MRMTL_DATA to a directory with the public data sets")
    return directory
