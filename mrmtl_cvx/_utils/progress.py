"""Progress bars for long searches and fits."""

import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

DISPLAY_DELAY = 3.0  # Seconds. Shorter work ends before a bar could be read.


def create_progress_bar(
    name: str, show: bool | None, items: Iterable | None = None, total: int | None = None, **options: object
) -> tqdm:
    """Create a bar that appears after `DISPLAY_DELAY`. With `show=None`, only if stderr is a terminal."""
    from tqdm import tqdm

    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        show = False
    if show is None:  # tqdm's own test ignores notebooks and streams without `isatty`.
        show = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    options.setdefault("delay", DISPLAY_DELAY)
    return tqdm(items, name, total, leave=False, disable=not show, **options)


class RoundCounter:
    """Displays the round count of a fit. The bar is created lazily, because that would slow a small fit."""

    def __init__(self, show: bool | None) -> None:
        self.show = show
        self.display_time = time.perf_counter() + DISPLAY_DELAY
        self.round_count = 0
        self.bar: tqdm | None = None

    def __call__(self, change: float) -> None:
        if self.bar is None and time.perf_counter() >= self.display_time:
            self.bar = create_progress_bar(
                "fitting", self.show, delay=0, initial=self.round_count, unit=" rounds"
            )
        self.round_count += 1
        if self.bar is not None:
            self.bar.set_postfix_str(f"change in W {change:.0e}", refresh=False)
            self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
