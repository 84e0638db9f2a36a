"""When progress bars are displayed."""

import io
import sys
from types import SimpleNamespace

import pytest
import tqdm

import mrmtl_cvx as mr
from mrmtl_cvx._utils import progress


@pytest.mark.parametrize(
    ("is_terminal", "show", "expected"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_long_fit_displays_rounds(monkeypatch, is_terminal, show, expected):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "DISPLAY_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    mr.solve(mr.Problem([[1], [2], [3]], [1, -1, 1], [0, 0, 1]), progress=show)
    assert ("rounds" in stream.getvalue()) == expected


@pytest.mark.parametrize("stream", [io.StringIO(), SimpleNamespace(write=len), None])
def test_bar_is_disabled_without_terminal(monkeypatch, stream):
    """tqdm's notebook bar treats `disable=None` as False, so the decision cannot be left to it."""
    monkeypatch.setattr(tqdm, "tqdm", lambda *arguments, disable, **options: disable)
    monkeypatch.setattr(sys, "stderr", stream)
    assert progress.create_progress_bar("tuning", None) is True
