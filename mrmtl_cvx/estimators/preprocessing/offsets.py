"""The known part of each row's score: an offset, plus the logarithm of an exposure."""

import numpy as np
import scipy

from ..._utils.validation import Array
from ...modeling.terms.losses import Loss
from .columns import Table, as_numbers, get_column, raise_cell_error

PROBE_SCORES = np.array([-1.5, 0.25, 2.0])
MAX_LOG_OFFSET = 50  # No exposure is as large as exp(50).


def read_offset(table: Table, offset_index: int | None, exposure_index: int | None, loss: Loss) -> Array:
    """Return each row's offset from the columns at these indices; zero if both are None."""
    offset = np.zeros(table.shape[0])
    if offset_index is not None:
        column = get_column(table, offset_index)
        offset += as_numbers(column)
        if not np.isfinite(offset).all():
            raise_cell_error(column, ~np.isfinite(offset), "is not finite, as an offset must be")
        is_too_large = np.abs(offset) > MAX_LOG_OFFSET
        if has_log_link(loss) and is_too_large.any():
            advice = "take its logarithm, or give the column as an exposure"
            raise_cell_error(column, is_too_large, f"is too large for an offset under a log link; {advice}")
    if exposure_index is not None:
        if not has_log_link(loss):
            raise ValueError(f"exposure_column needs a loss with a log link, such as Poisson, not {loss!r}")
        column = get_column(table, exposure_index)
        exposure = as_numbers(column)
        is_valid = np.isfinite(exposure) & (exposure > 0)
        if not is_valid.all():
            raise_cell_error(column, ~is_valid, "is not a positive number, as an exposure must be")
        offset += np.log(exposure)
    return offset


def absorb_offset(Y: Array, offset: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the targets and the remaining offset. A loss of y − z moves the offset into the targets."""
    if not offset.any():
        return Y, offset
    if len(Y) > 1:
        raise ValueError(f"offset_column needs a regression or two classes, not {len(Y)} classes")
    if loss.binary or loss.has_link:
        return Y, offset
    if not np.allclose(
        loss.value(PROBE_SCORES + 3, 3 - PROBE_SCORES), loss.value(PROBE_SCORES, -PROBE_SCORES)
    ):
        raise ValueError(f"offset_column needs a loss of y − z, or one with an inverse_link, not {loss!r}")
    return Y - offset, np.zeros_like(offset)


def has_log_link(loss: Loss) -> bool:
    return bool(np.allclose(loss.inverse_link(PROBE_SCORES), np.exp(PROBE_SCORES)))


def compute_typical_offset(offset: Array, fractions: Array, loss: Loss) -> float:
    """Return the constant offset that gives about the same mean prediction."""
    fractions = np.broadcast_to(fractions * len(fractions) / offset.size, offset.shape)
    return float(
        scipy.special.logsumexp(offset, b=fractions) if has_log_link(loss) else np.vdot(fractions, offset)
    )
