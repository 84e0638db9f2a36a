"""The public API, its documentation and the package metadata."""

import inspect
import re
import tomllib

import pytest

import mrmtl_cvx as mr
from mrmtl_cvx.cli import main
from tests.helpers import ROOT

REFERENCE = ROOT / "docs" / "reference.md"


def test_exported_names_exist():
    assert all(getattr(mr, name) is not None for name in mr.__all__)
    assert re.match(r"\d+\.\d+\.\d+", mr.__version__)


def test_documented_names_are_exported():
    text = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert set(re.findall(r"\bmr\.(\w+)", text)) - {"plot", "__version__"} <= set(mr.__all__)


def test_reference_lists_exported_names():
    entries = re.findall(
        r"^\.\. auto\w+:: (?:mrmtl_cvx\.)?(\w+)$", REFERENCE.read_text("utf-8"), re.MULTILINE
    )
    assert {*mr.__all__, "plot"} - set(entries) == set()


def iterate_public_objects(module):
    defined_names = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    public_names = [name for name in defined_names if not name.startswith("_")]
    for name in getattr(module, "__all__", public_names):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from iterate_public_objects(value)
        else:
            yield value


def test_public_objects_have_docstrings():
    """Sphinx omits undocumented members of a module from the API reference."""
    objects = [*iterate_public_objects(mr), *iterate_public_objects(mr.plot)]
    assert {mr.solve, mr.plot.task_graph, mr.testing.Case, mr.metrics.nmse} <= set(objects)
    # A dataclass or a named tuple without a docstring gets its signature as one.
    undocumented = [
        item for item in objects if not item.__doc__ or item.__doc__.startswith(f"{item.__name__}(")
    ]
    assert undocumented == []


def test_dependency_groups_match_extras():
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    extras = configuration["project"]["optional-dependencies"]
    assert configuration["dependency-groups"] == {name: extras[name] for name in ("docs", "lint")}


def test_version_option(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"mrmtl {mr.__version__}\n"
