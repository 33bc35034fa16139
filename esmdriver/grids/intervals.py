"""Arithmetic on many intervals at once. An array of intervals has the shape `(interval, 2)`."""

import numpy as np

SLIVER = 1e-9  # Overlaps below this share of a cell are round-off.


def expand_ranges(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns every (i, j) with first[i] <= j < last[i], as two arrays."""
    counts = np.maximum(last - first, 0)
    i = np.repeat(np.arange(len(first)), counts)
    offsets = np.cumsum(counts) - counts  # Where each range begins in the result.
    j = np.arange(len(i)) - np.repeat(offsets - first, counts)
    return i, j


def meeting(low: np.ndarray, high: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns every (i, j) for which the interval from low[i] to high[i] meets others[j]. `others` is sorted."""
    first = np.searchsorted(others[:, 1], low, "right")
    last = np.searchsorted(others[:, 0], high, "left")
    return expand_ranges(first, last)


def mean_above_zero(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Returns the mean of max(0, y) along the straight line from y = start to y = end."""
    low = np.minimum(start, end)
    high = np.maximum(start, end)
    crossing = np.maximum(high, 0) ** 2 / np.where(high > low, 2 * (high - low), 1)
    return np.where(low >= 0, (low + high) / 2, crossing)
