"""Depth levels, as forcing and output both treat them."""

import numpy as np
from numpy.typing import ArrayLike


def floor_of(levels: np.ndarray) -> float:
    """Returns the depth to which the last level's layer reaches: below it by half the spacing above it."""
    return levels[-1] + np.diff(np.r_[0, levels])[-1] / 2


def linear_weights(depth: ArrayLike, levels: np.ndarray) -> np.ndarray:
    """Returns the weights `(depth, level)` that interpolate linearly from levels to depths.

    Beyond the first and last levels, their values hold. A depth that is a level's, as people round it, is that level,
    and takes nothing from the next.
    """
    wanted = np.asarray(depth, float)
    nearest = levels[abs(np.subtract.outer(wanted, levels)).argmin(-1)]
    is_at_level = abs(nearest - wanted) <= np.maximum(0.01, 1e-4 * nearest)
    depth = np.where(is_at_level, nearest, wanted)
    return np.stack([np.interp(depth, levels, unit) for unit in np.eye(len(levels))], 1)
