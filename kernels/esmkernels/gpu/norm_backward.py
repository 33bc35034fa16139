"""The backward pass of the noise-conditioned layer norm. Each program has sums of its own, which torch then adds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu.norm import by_cells, cells_of_a_program, normalise, own_cells


def gradients(x: Tensor, gain: Tensor, shift: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x[batch, cell, channel]`, of the gain and of the shift."""
    batch, cells, channels = x.shape
    sums = grad.new_empty(batch, triton.cdiv(cells, cells_of_a_program(channels)), 2, channels)
    x_grad = by_cells(_norm_backward, x, torch.float32, gain=gain, grad=grad, sums=sums)
    gain_grad, shift_grad = sums.sum(1).unbind(1)
    return x_grad, gain_grad, shift_grad


@triton.jit
def _norm_backward(
    x,
    gain,
    grad,
    sums,
    out,
    cells,
    epsilon,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    """A program computes all the channels of BLOCK_CELLS cells of one batch element."""
    batch, channel, is_channel, offset, inside = own_cells(cells, CHANNELS, BLOCK_CHANNELS, BLOCK_CELLS)
    normalised, inverse_std = normalise(tl.load(x + offset, inside, 0.0).to(tl.float32), is_channel, epsilon, CHANNELS)
    given = tl.load(grad + offset, inside, 0.0)

    gain_sums = sums + (batch * tl.num_programs(0) + tl.program_id(0)) * 2 * CHANNELS + channel
    tl.store(gain_sums, tl.sum(given * normalised, 0)[None, :], is_channel)
    tl.store(gain_sums + CHANNELS, tl.sum(given, 0)[None, :], is_channel)

    # The norm removes the parts of a gradient that would change the mean and the variance.
    scaled = given * (1 + tl.load(gain + batch * CHANNELS + channel, is_channel, 0.0))
    along_mean = tl.sum(scaled, 1)[:, None] / CHANNELS
    along_variance = tl.sum(scaled * normalised, 1)[:, None] / CHANNELS
    tl.store(out + offset, (scaled - along_mean - normalised * along_variance) * inverse_std, inside)
