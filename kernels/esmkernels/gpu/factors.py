"""The gated mix in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    out, channels = torch.empty_like(x), x.shape[-1]
    cells, slots = x.numel() // channels, triton.next_power_of_2(channels)
    block = max(1, 2048 // slots)
    shape = {"CHANNELS": channels, "GROUPS": len(mixing), "SLOTS": slots, "BLOCK": block}
    _gated_mix[(triton.cdiv(cells, block),)](x, gate, mixing, out, cells, **shape, enable_fp_fusion=True)
    return out


@triton.jit
def _gated_mix(
    x, gate, mixing, out, cells, CHANNELS: tl.constexpr, GROUPS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
):
    cell, channel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, SLOTS)[None, :]
    width, real = CHANNELS // GROUPS, channel < CHANNELS
    group, inside = channel // width, real & (cell < cells)
    total = tl.zeros((BLOCK, SLOTS), tl.float32)
    for j in tl.static_range(GROUPS):
        values = tl.load(x + cell * CHANNELS + j * width + channel % width, inside, 0.0)
        total += values * tl.load(mixing + group * GROUPS + j, real, 0.0)
    tl.store(out + cell * CHANNELS + channel, total * tl.load(gate + cell * GROUPS + group, inside, 0.0), inside)
