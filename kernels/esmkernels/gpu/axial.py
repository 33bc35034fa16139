"""The axial convolution, on tiles of cells by channels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu.gemm import activate

_TILE_VALUES = 2048


def axial(x: Tensor, weight: Tensor, bias: Tensor, dilation: int, activated: bool) -> Tensor:
    """Returns the convolution of `x[batch, row, column, channel]` with `weight[direction, tap, channel]`."""
    batch, rows, columns, channels = x.shape
    out = torch.empty_like(x)
    block_channels = min(64, triton.next_power_of_2(channels))
    block_cells = _TILE_VALUES // block_channels
    grid = (triton.cdiv(rows * columns, block_cells), triton.cdiv(channels, block_channels), batch)
    _axial[grid](
        x=x,
        weight=weight,
        bias=bias,
        out=out,
        rows=rows,
        columns=columns,
        CHANNELS=channels,
        TAPS=weight.shape[1],
        DILATION=dilation,
        ACTIVATION=activated,
        BLOCK_CHANNELS=block_channels,
        BLOCK_CELLS=block_cells,
        enable_fp_fusion=True,
    )
    return out


class Tile(NamedTuple):
    """In a kernel: some cells by some channels of one batch element, and the size of the grid."""

    first_cell: tl.tensor  # Of the batch element.
    row: tl.tensor
    column: tl.tensor
    channel: tl.tensor
    inside: tl.tensor  # Which of them exist.
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def read_tap(x, tile, tap, CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr):
    """Returns what a tap reads to the north and to the east of a `Tile`."""
    first_cell, row, column, channel, inside, rows, columns = tile
    distance = (tap - TAPS // 2) * DILATION
    tap_row = row + distance
    # Whole turns of the globe are added because `%` keeps the sign of a negative number here, as in C.
    tap_column = (column + distance + TAPS * DILATION * columns) % columns
    between_poles = inside & (tap_row >= 0) & (tap_row < rows)
    north = tl.load(x + (first_cell + tap_row * columns + column) * CHANNELS + channel, between_poles, 0.0)
    east = tl.load(x + (first_cell + row * columns + tap_column) * CHANNELS + channel, inside, 0.0)
    return north, east


@triton.jit
def _axial(
    x,
    weight,
    bias,
    out,
    rows,
    columns,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    """A program computes BLOCK_CHANNELS channels of BLOCK_CELLS successive cells of one batch element."""
    cell = tl.program_id(0) * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    row = cell // columns
    column = cell % columns
    is_channel = channel < CHANNELS
    first_cell = tl.program_id(2).to(tl.int64) * rows * columns
    inside = is_channel & (row < rows)
    tile = Tile(first_cell, row, column, channel, inside, rows, columns)
    total = tl.zeros((BLOCK_CELLS, BLOCK_CHANNELS), tl.float32) + tl.load(bias + channel, is_channel, 0.0)
    for tap in tl.static_range(TAPS):
        north, east = read_tap(x, tile, tap, CHANNELS, TAPS, DILATION)
        total += north * tl.load(weight + tap * CHANNELS + channel, is_channel, 0.0)
        total += east * tl.load(weight + (TAPS + tap) * CHANNELS + channel, is_channel, 0.0)
    if ACTIVATION:
        total = activate(total)
    tl.store(out + (first_cell + cell) * CHANNELS + channel, total, inside)
