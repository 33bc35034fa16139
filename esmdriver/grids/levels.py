"""Depth levels, as forcing and output both treat them."""

import numpy as np
from numpy.typing import ArrayLike


def floor_of(levels: np.ndarray) -> float:
    """A level stands for a layer, and the last reaches down by half the spacing above it."""
    return levels[-1] + np.diff(np.r_[0, levels])[-1] / 2


def linear_weights(depth: ArrayLike, levels: np.ndarray) -> np.ndarray:
    """`(depth, level)`. Beyond the first and last levels, their values hold."""
    return np.stack([np.interp(np.asarray(depth), levels, unit) for unit in np.eye(len(levels))], 1)
