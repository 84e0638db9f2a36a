"""Short, distinct labels for tasks."""

from itertools import pairwise
from typing import Any

from .._utils.display import format_printable
from .._utils.validation import Array

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$5 to $10" is not TeX.
MAX_LABELLED_TASKS = 60  # More labels would overlap.
SAMPLED_LABEL_COUNT = 20  # Labels drawn when there are more tasks than that.
LABEL_WIDTH = 20  # Characters that fit beside a marker.
CONTEXT_WIDTH = 4  # Characters shown before a difference, so that "2019" does not become "9".


def format_task_labels(tasks: Array) -> list[str]:
    """Return a distinct label for each task, longer than `LABEL_WIDTH` only if two would be equal."""
    texts = [format_printable(f"{task:.15g}" if isinstance(task, float) else task) for task in tasks.tolist()]
    if len(set(texts)) < len(texts):
        texts = [format_printable(repr(task)) for task in tasks.tolist()]
    # The longest prefix that a text shares with any other is shared with a neighbour in sorted order.
    prefix_lengths = dict.fromkeys(texts, 0)
    for first, second in pairwise(sorted(texts)):
        mismatches = (index for index, character in enumerate(first) if character != second[index])
        prefix_lengths[second] = next(mismatches, len(first))
        prefix_lengths[first] = max(prefix_lengths[first], prefix_lengths[second])
    width = LABEL_WIDTH
    while True:
        labels = [_abbreviate_text(text, prefix_lengths[text], width) for text in texts]
        if len(set(labels)) == len(prefix_lengths):
            return labels
        width += 4


def _abbreviate_text(text: str, prefix_length: int, width: int) -> str:
    """Shorten `text` to `width` characters, including its start and the character at `prefix_length`."""
    if len(text) > width and prefix_length >= width - 1:
        half = width // 2
        start = min(prefix_length - CONTEXT_WIDTH, len(text) - half)
        text = f"{text[: half - 1]}…{text[start:]}"
    return text if len(text) <= width else f"{text[: width - 1]}…"
