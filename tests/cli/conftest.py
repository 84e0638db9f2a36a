import shlex
import shutil

import pytest

from mrmtl_cvx.cli import main
from tests.helpers import ROOT


@pytest.fixture
def mrmtl(tmp_path, monkeypatch, capsys):
    """Run a command in a directory that holds shops.csv, and return its output or its one-line error."""
    shutil.copy(ROOT / "tests/fixtures/shops.csv", tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        try:
            actual_status = main(shlex.split(command))
        except SystemExit as error:
            actual_status = error.code
        out, err = capsys.readouterr()
        assert actual_status == status, err
        if status:
            assert (out, err.count("\n")) == ("", 1)
        run_command.notes = err
        return err if status else out

    return run_command
