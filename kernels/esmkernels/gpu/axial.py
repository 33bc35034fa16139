"""The axial convolution, on tiles of cells by channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu.gemm import activate


def axial(x: Tensor, weight: Tensor, bias: Tensor, dilation: int, activated: bool) -> Tensor:
    batch, rows, columns, channels = x.shape
    out, slots = torch.empty_like(x), min(64, triton.next_power_of_2(channels))
    block = 2048 // slots
    shape = {"CHANNELS": channels, "TAPS": weight.shape[1], "DILATION": dilation, "ACTIVATION": activated}
    tiles = triton.cdiv(rows * columns, block), triton.cdiv(channels, slots), batch
    _axial[tiles](x, weight, bias, out, rows, columns, SLOTS=slots, BLOCK=block, **shape, enable_fp_fusion=True)
    return out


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
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)[None, :]
    row, column, real = cell // columns, cell % columns, channel < CHANNELS
    origin, inside = tl.program_id(2).to(tl.int64) * rows * columns, real & (row < rows)
    total = tl.zeros((BLOCK, SLOTS), tl.float32) + tl.load(bias + channel, real, 0.0)
    for k in tl.static_range(TAPS):
        offset = (k - TAPS // 2) * DILATION
        north, east = row + offset, (column + offset + TAPS * DILATION * columns) % columns
        within = inside & (north >= 0) & (north < rows)
        above = tl.load(x + (origin + north * columns + column) * CHANNELS + channel, within, 0.0)
        beside = tl.load(x + (origin + row * columns + east) * CHANNELS + channel, inside, 0.0)
        total += above * tl.load(weight + k * CHANNELS + channel, real, 0.0)
        total += beside * tl.load(weight + (TAPS + k) * CHANNELS + channel, real, 0.0)
    if ACTIVATION:
        total = activate(total)
    tl.store(out + (origin + cell) * CHANNELS + channel, total, inside)
