"""The noise-conditioned layer norm. A cell's channels are read three times, but only once from memory."""

from functools import partial

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import (
    LANES,
    Vector,
    fma,
    inlined,
    kernel,
    load_masked,
    prefetch,
    splat,
    sqrt,
    store_up_to,
    sum_lanes,
)
from esmkernels.layers import NORM_EPSILON
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

PREFETCH_VALUES = 2048  # How far ahead it prefetches.


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns `(1 + gain) * LayerNorm(x) + shift` for `x[batch, cell, channel]` and the others `[batch, channel]`."""
    batch, cells, channels = x.shape
    out = empty(*x.shape)
    ones = np.ones(LANES, np.float32)
    work = partial(_norm, x.float().numpy(), gain.numpy(), shift.numpy(), out.numpy(), ones)
    parallel_ranges(work, batch * cells, grain=1 + GRAIN // channels)
    return out


@kernel
def _norm(
    x: np.ndarray, gain: np.ndarray, shift: np.ndarray, out: np.ndarray, ones: np.ndarray, first: int, last: int
) -> None:
    """Normalises a range of cells, counted through the whole batch."""
    _, cells, channels = x.shape
    for batch in range(first // cells, -(-last // cells)):
        gain_start = batch * channels
        for cell in range(max(first, batch * cells), min(last, (batch + 1) * cells)):
            start = cell * channels
            mean, inverse_std = moments(x, start, channels, ones, out)
            for c in range(0, channels, LANES):
                left = channels - c
                normalised = (load_masked(x, start + c, left) - mean) * inverse_std
                scale = load_masked(gain, gain_start + c, left) + 1
                result = fma(normalised, scale, load_masked(shift, gain_start + c, left))
                store_up_to(out, start + c, result, left)


@inlined
def moments(x: np.ndarray, start: int, channels: int, ones: np.ndarray, out: np.ndarray) -> tuple[Vector, Vector]:
    """Returns the mean of one cell's channels, and one over their standard deviation. It prefetches `x` and `out`."""
    per_channel = 1 / channels
    sums = splat(0)
    for c in range(0, channels, LANES):
        prefetch(x, start + c + PREFETCH_VALUES)
        prefetch(out, start + c + PREFETCH_VALUES)
        sums += load_masked(x, start + c, channels - c)
    mean = sum_lanes(sums) * per_channel

    squares = splat(0)
    for c in range(0, channels, LANES):
        # The masked ones keep the lanes beyond the last channel at zero.
        centred = load_masked(x, start + c, channels - c) - mean * load_masked(ones, 0, channels - c)
        squares = fma(centred, centred, squares)
    return mean, 1 / sqrt(sum_lanes(squares) * per_channel + NORM_EPSILON)
