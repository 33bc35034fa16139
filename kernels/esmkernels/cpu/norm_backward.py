"""The backward pass of the noise-conditioned layer norm, in one pass through memory."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from esmkernels.cpu.gemm import padded
from esmkernels.cpu.norm import PREFETCH_VALUES, moments
from esmkernels.cpu.simd import LANES, fma, kernel, load, load_masked, prefetch, splat, store, store_up_to, sum_lanes
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

_PIECE = 256  # The cells that have sums of their own, so that the order of a sum does not depend on the cores.


def gradients(x: Tensor, gain: Tensor, shift: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x[batch, cell, channel]`, of the gain and of the shift."""
    batch, cells, channels = x.shape
    pieces = -(-cells // _PIECE)
    x_grad = empty(*x.shape)
    sums = torch.zeros(batch, pieces, 2, padded(channels))
    ones = np.ones(LANES, np.float32)
    work = partial(_backward, x.float().numpy(), gain.numpy(), grad.numpy(), x_grad.numpy(), sums.numpy(), ones)
    parallel_ranges(work, batch * pieces, grain=1 + GRAIN // (_PIECE * channels))
    gain_grad, shift_grad = sums.sum(1)[..., :channels].unbind(1)
    return x_grad, gain_grad, shift_grad


@kernel
def _backward(
    x: np.ndarray,
    gain: np.ndarray,
    grad: np.ndarray,
    x_grad: np.ndarray,
    sums: np.ndarray,
    ones: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Computes a range of pieces, counted through the whole batch."""
    _, cells, channels = x.shape
    _, pieces, _, padded_channels = sums.shape
    per_channel = 1 / channels
    for piece in range(first, last):
        batch = piece // pieces
        first_cell = piece % pieces * _PIECE
        gain_start = batch * channels
        gain_sums = 2 * piece * padded_channels
        shift_sums = gain_sums + padded_channels
        for cell in range(first_cell, min(cells, first_cell + _PIECE)):
            start = (batch * cells + cell) * channels
            mean, inverse_std = moments(x, start, channels, ones, x_grad)

            # The norm removes the parts of a gradient that would change the mean and the variance.
            along_mean = splat(0)
            along_variance = splat(0)
            for c in range(0, channels, LANES):
                left = channels - c
                prefetch(grad, start + c + PREFETCH_VALUES)
                normalised = (load_masked(x, start + c, left) - mean) * inverse_std
                given = load_masked(grad, start + c, left)
                store(sums, gain_sums + c, fma(given, normalised, load(sums, gain_sums + c)))
                store(sums, shift_sums + c, given + load(sums, shift_sums + c))
                scaled = fma(given, load_masked(gain, gain_start + c, left), given)
                along_mean += scaled
                along_variance = fma(scaled, normalised, along_variance)
            along_mean = sum_lanes(along_mean) * per_channel
            along_variance = sum_lanes(along_variance) * per_channel

            for c in range(0, channels, LANES):
                left = channels - c
                normalised = (load_masked(x, start + c, left) - mean) * inverse_std
                given = load_masked(grad, start + c, left)
                scaled = fma(given, load_masked(gain, gain_start + c, left), given)
                result = (scaled - fma(normalised, along_variance, along_mean)) * inverse_std
                store_up_to(x_grad, start + c, result, left)
