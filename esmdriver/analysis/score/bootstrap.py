"""Confidence intervals from a circular bootstrap over blocks of starts."""

import math
from collections.abc import Sequence

import numpy as np

from esmdriver.analysis.score.lineup import Start

RESAMPLES = 1000
LEVEL = 0.95
FEWEST = 8  # Starts, for an interval.


def block_length(starts: Sequence[Start]) -> int:
    """Returns the starts in a block. Starts whose runs overlap share their errors."""
    times = np.array([start.time for start in starts])
    overlapping = np.searchsorted(times, [start.end for start in starts]) - np.arange(len(starts))
    wanted = max(int(np.median(overlapping)), math.ceil(len(starts) ** (1 / 3)))
    return max(1, min(wanted, len(starts) // 4))


def means_of_draws(drawn: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the mean of the finite `(start, ...)` in each draw, given how often each start is `drawn`."""
    return np.tensordot(drawn, np.nan_to_num(values), 1) / np.tensordot(drawn, np.isfinite(values), 1)


def times_drawn(starts: int, block: int) -> np.ndarray:
    """Returns how often each start is drawn, as `(draw, start)`."""
    firsts = np.random.default_rng(0).integers(starts, size=(RESAMPLES, math.ceil(starts / block), 1))
    draws = ((firsts + np.arange(block)) % starts).reshape(RESAMPLES, -1)[:, :starts]
    return np.stack([np.bincount(draw, minlength=starts) for draw in draws]).astype(float)


def central_interval(draws: np.ndarray) -> np.ndarray:
    """Returns the two percentiles that enclose `LEVEL` of the finite `(draw, ...)`, as `(..., 2)`."""
    finite = np.isfinite(draws).sum(0)
    places = np.rint(np.multiply.outer([1 - LEVEL, 1 + LEVEL], (finite - 1) / 2)).astype(int)
    return np.moveaxis(np.take_along_axis(np.sort(draws, 0), places, 0), 0, -1)
