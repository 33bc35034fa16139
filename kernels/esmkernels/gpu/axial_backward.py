"""The gradient of the axial convolution's weights. Each row of the grid has sums of its own, which torch then adds."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from esmkernels.axial import Axial
from esmkernels.gpu.axial import Tile, read_tap

BLOCK_COLUMNS = 32


def weight_gradient(layer: Axial, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for one part `[batch, row, column, channel]`."""
    batch, rows, columns, channels = grad.shape
    taps = layer.weight.shape[1]
    out = grad.new_empty(batch * rows, 2, taps, channels)
    block_channels = min(64, triton.next_power_of_2(channels))
    grid = (batch * rows * taps, triton.cdiv(channels, block_channels))
    _axial_backward[grid](
        x=parts[0],
        grad=grad,
        out=out,
        rows=rows,
        columns=columns,
        CHANNELS=channels,
        TAPS=taps,
        DILATION=layer.dilation,
        BLOCK_CHANNELS=block_channels,
        BLOCK_COLUMNS=BLOCK_COLUMNS,
        enable_fp_fusion=True,
    )
    return out.sum(0)


@triton.jit
def _axial_backward(
    x,
    grad,
    out,
    rows,
    columns,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """A program sums BLOCK_CHANNELS channels of one tap, in both directions, over one row of one batch element."""
    tap = tl.program_id(0) % TAPS
    line = (tl.program_id(0) // TAPS).to(tl.int64)  # The row, counted through the whole batch.
    row = tl.full((BLOCK_COLUMNS, 1), line % rows, tl.int64)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_channel = channel < CHANNELS
    first_cell = line // rows * rows * columns
    north_sums = tl.zeros((BLOCK_COLUMNS, BLOCK_CHANNELS), tl.float32)
    east_sums = tl.zeros((BLOCK_COLUMNS, BLOCK_CHANNELS), tl.float32)
    for first_column in range(0, columns, BLOCK_COLUMNS):
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[:, None]
        inside = is_channel & (column < columns)
        given = tl.load(grad + (line * columns + column) * CHANNELS + channel, inside, 0.0)
        tile = Tile(first_cell, row, column, channel, inside, rows, columns)
        north, east = read_tap(x, tile, tap, CHANNELS, TAPS, DILATION)
        north_sums += north * given
        east_sums += east * given
    north_target = out + (2 * line * TAPS + tap) * CHANNELS + channel
    tl.store(north_target, tl.sum(north_sums, 0)[None, :], is_channel)
    tl.store(north_target + TAPS * CHANNELS, tl.sum(east_sums, 0)[None, :], is_channel)
