"""The noise-conditioned layer norm, in one pass through memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.layers import NORM_EPSILON

_TILE_VALUES = 2048


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns `(1 + gain) * LayerNorm(x) + shift` for `x[batch, cell, channel]` and the others `[batch, channel]`."""
    return by_cells(_norm, x, torch.float32, gain=gain, shift=shift)


def cells_of_a_program(channels: int) -> int:
    """Returns how many cells each program of `by_cells` takes."""
    return max(1, _TILE_VALUES // triton.next_power_of_2(channels))


def by_cells(kernel: Any, x: Tensor, dtype: torch.dtype, **parameters: Tensor) -> Tensor:
    """Returns the result of a norm's kernel, each of whose programs takes all the channels of a few cells."""
    batch, cells, channels = x.shape
    out = torch.empty_like(x, dtype=dtype)
    block_cells = cells_of_a_program(channels)
    grid = (triton.cdiv(cells, block_cells), batch)
    kernel[grid](
        x=x,
        **parameters,
        out=out,
        cells=cells,
        epsilon=NORM_EPSILON,
        CHANNELS=channels,
        BLOCK_CHANNELS=triton.next_power_of_2(channels),
        BLOCK_CELLS=block_cells,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def own_cells(cells, CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_CELLS: tl.constexpr):
    """Returns the batch element, channels and offsets of a program of `by_cells`, and which of them exist."""
    batch = tl.program_id(1).to(tl.int64)
    cell = tl.program_id(0) * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_channel = channel < CHANNELS
    offset = (batch * cells + cell) * CHANNELS + channel
    inside = is_channel & (cell < cells)
    return batch, channel, is_channel, offset, inside


@triton.jit
def normalise(values, is_channel, epsilon, CHANNELS: tl.constexpr):
    """Returns the layer norm of a tile `[cell, channel]`, and one over each cell's standard deviation."""
    mean = tl.sum(values, 1)[:, None] / CHANNELS
    centred = tl.where(is_channel, values - mean, 0.0)
    variance = tl.sum(centred * centred, 1)[:, None] / CHANNELS
    inverse_std = tl.rsqrt(variance + epsilon)
    return centred * inverse_std, inverse_std


@triton.jit
def _norm(
    x, gain, shift, out, cells, epsilon, CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_CELLS: tl.constexpr
):
    """A program normalises all the channels of BLOCK_CELLS cells of one batch element."""
    batch, channel, is_channel, offset, inside = own_cells(cells, CHANNELS, BLOCK_CHANNELS, BLOCK_CELLS)
    normalised, _ = normalise(tl.load(x + offset, inside, 0.0).to(tl.float32), is_channel, epsilon, CHANNELS)
    scale = 1 + tl.load(gain + batch * CHANNELS + channel, is_channel, 0.0)
    tl.store(out + offset, normalised * scale + tl.load(shift + batch * CHANNELS + channel, is_channel, 0.0), inside)
