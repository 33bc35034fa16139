"""The gated mix of groups of channels, in one pass through memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 2048


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    """Returns `x` with each group k of its channels replaced by `gate[..., k] * sum_j mixing[k, j] * group j`."""
    out = torch.empty_like(x)
    channels = x.shape[-1]
    cells = x.numel() // channels
    block_channels = triton.next_power_of_2(channels)
    block_cells = max(1, _TILE_VALUES // block_channels)
    grid = (triton.cdiv(cells, block_cells),)
    _gated_mix[grid](
        x=x,
        gate=gate,
        mixing=mixing,
        out=out,
        cells=cells,
        CHANNELS=channels,
        GROUPS=len(mixing),
        BLOCK_CHANNELS=block_channels,
        BLOCK_CELLS=block_cells,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _gated_mix(
    x,
    gate,
    mixing,
    out,
    cells,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    """A program computes all the channels of BLOCK_CELLS cells."""
    cell = tl.program_id(0).to(tl.int64) * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    group_width = CHANNELS // GROUPS
    is_channel = channel < CHANNELS
    group = channel // group_width
    inside = is_channel & (cell < cells)
    total = tl.zeros((BLOCK_CELLS, BLOCK_CHANNELS), tl.float32)
    for source_group in tl.static_range(GROUPS):
        values = tl.load(x + cell * CHANNELS + source_group * group_width + channel % group_width, inside, 0.0)
        total += values * tl.load(mixing + group * GROUPS + source_group, is_channel, 0.0)
    destination = out + cell * CHANNELS + channel
    tl.store(destination, total * tl.load(gate + cell * GROUPS + group, inside, 0.0), inside)
