"""The manual's examples run, and print what the pages show. Its links are checked when the site is built."""

import runpy
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import mrmtl_cvx as mr
from tests.helpers import ROOT, pages

GALLERY = ROOT / "docs" / "gallery.md"
OTHER_PAGES = [page for page in pages.PAGES if pages.find_examples(page) and page != GALLERY]
VERIFY_SCRIPT = """
import sys
from mrmtl_cvx.cli import main
sys.exit(max(main(["verify", path]) for path in sys.argv[1:]))
"""


def check_page(page):
    """Run a page's examples, compare their output, and return their namespace."""
    namespace = {}
    for example, actual in pages.run_examples(page, namespace):
        if example["expected"] is not None and not pages.is_matching_output(example["expected"], actual):
            assert actual == example["expected"], f"to accept it: python -m tests.helpers.pages {page.stem}"
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
def test_example_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_page(page)


@pytest.mark.slow
def test_gallery_is_proven_and_portable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    fits = check_page(GALLERY)["fits"]
    statements = [
        example["code"] for example in pages.find_examples(GALLERY) if 'variants["' in example["code"]
    ]
    assert len(statements) == len(fits) - 1 >= 15
    assert max(code.count("\n") for code in statements) <= 5
    for name, fit in fits.items():
        assert fit.certificate.proven, name
        mr.save(fit, f"{name}.npz", data=True)
    paths = sorted(tmp_path.glob("*.npz"))
    result = subprocess.run(
        [sys.executable, "-c", VERIFY_SCRIPT, *paths], capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("proof of W") == result.stdout.count("proof of L") == len(paths)


@pytest.mark.slow
def test_notebook_ends_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples" / "variants.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert "proof of W" in notebook.cells[-1].outputs[0].text  # The cell raises unless the file passes.


def test_readme_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.plt.switch_backend("agg")
    runpy.run_path(str(pages.README_IMAGE_SCRIPT))
    (image,) = tmp_path.glob("*.png")
    assert f"(docs/images/{image.name})" in pages.PAGES[0].read_text("utf-8")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("x1  -0.13  3.2e-16  12 edges", True),
        ("x1 -0.12 0.0e+00 12 edges", True),
        ("x1 -0.12 0. 12. edges", True),
        ("x1 0.12 1.0e-09 12 edges", False),
        ("x1 -0.15 1.0e-09 12 edges", False),
        ("x1 -0.12 1.0e-04 12 edges", False),
        ("x1 -0.12 1.0e-09 13 edges", False),
        ("x2 -0.12 1.0e-09 12 edges", False),
        ("x1 -0.12 1.0e-09 edges", False),
    ],
)
def test_output_tolerance(actual, expected):
    assert pages.is_matching_output("x1 -0.12 1.0e-09 12 edges", actual) == expected
