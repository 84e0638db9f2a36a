"""Random targets in the domain of a loss."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.special import expit

from .._utils.validation import Array
from ..modeling.terms.losses import Loss

MIN_AMOUNT = 0.1  # A positive target stays positive when a case rounds it.


def sample_targets(loss: Loss, scores: Array, rng: np.random.Generator, max_log_mean: float = 3.0) -> Array:
    """Return one target per score, from the first domain whose example values the loss accepts."""
    means = np.exp(scores.clip(max=max_log_mean))
    samplers: dict[tuple[float, ...], Callable[[], Array]] = {
        (-2.5, 2.5): lambda: scores,
        (-1, 1): lambda: np.where(scores > 0, 1, -1),
        (0, 7): lambda: rng.poisson(means),
        (0.5, 7): lambda: np.maximum(means, MIN_AMOUNT),
        (0, 0.5, 1): lambda: expit(scores),
        (0, 1): lambda: scores > 0,
        (0.1, 0.9): lambda: expit(scores),
    }
    for examples, sample in samplers.items():
        with suppress(ValueError):
            loss.check_targets(np.array(examples, dtype=float))
            return sample().astype(float)
    raise ValueError(f"{loss!r} accepts none of the default target domains, so give y")
