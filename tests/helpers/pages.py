"""Run the manual's examples. `python -m tests.helpers.pages [PAGE ...]` rewrites their output and images.

A page's Python blocks run in order, in one namespace. A `text` block right after one shows what it prints.
"""

import io
import re
import runpy
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMAGES = ROOT / "docs" / "images"
README_IMAGE_SCRIPT = ROOT / "examples" / "fertility_graph.py"

_EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(\n```text\n(?P<expected>.*?)^```\n)?", re.S | re.M)
_NUMBER = re.compile(r"((?<![\w.])-?\d+\.?\d*(?:e[-+]\d+)?)")
_ABSOLUTE_TOLERANCE = Decimal("1e-6")  # Residuals below the solver's tolerance depend on the platform.
_RELATIVE_TOLERANCE = Decimal("0.02")  # For tuned results; one unit in the last digit is also allowed.


def find_examples(page):
    return list(_EXAMPLE.finditer(page.read_text("utf-8")))


def run_examples(page, namespace):
    """Run the page's examples in `namespace`, and return each with its output."""
    plt.switch_backend("agg")
    namespace["__name__"] = "__main__"
    results = []
    for example in find_examples(page):
        with redirect_stdout(io.StringIO()) as output:
            exec(compile(example["code"], page.name, "exec"), namespace)
        results.append((example, "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())))
    plt.close("all")
    return results


def is_matching_output(expected, actual):
    """Return whether two outputs have the same words, and numbers within the tolerances."""
    expected_parts = _NUMBER.split(re.sub(r"--+", "", expected))
    actual_parts = _NUMBER.split(re.sub(r"--+", "", actual))
    same_words = [part.split() for part in expected_parts[::2]] == [
        part.split() for part in actual_parts[::2]
    ]
    return same_words and all(
        map(_is_close, map(Decimal, expected_parts[1::2]), map(Decimal, actual_parts[1::2]))
    )


def _is_close(expected, actual):
    exponent = min(expected.as_tuple().exponent, actual.as_tuple().exponent)
    last_digit = Decimal(10) ** exponent if exponent < 0 else 0
    return abs(expected - actual) <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(expected) + last_digit


def rewrite_pages(names):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for page in PAGES:
            if names and page.stem not in names:
                continue
            text = page.read_text("utf-8")
            for example, actual in reversed(run_examples(page, {})):
                if example["expected"] is not None:
                    text = text[: example.start("expected")] + actual + text[example.end("expected") :]
            page.write_text(text, "utf-8", newline="\n")
        if not names or "README" in names:
            runpy.run_path(str(README_IMAGE_SCRIPT))
        for image in Path().glob("*.png"):
            if any(f"images/{image.name})" in page.read_text("utf-8") for page in PAGES):
                shutil.copy(image, IMAGES)


if __name__ == "__main__":
    rewrite_pages(sys.argv[1:])
