"""Attention over the levels of a column, which is small enough to stay in one program's registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_SIDE = 16  # Of an operand of `tl.dot`.


def attend_columns(x: Tensor, positions: Tensor, strength: Tensor, heads: int) -> Tensor:
    """Returns `x + strength * attention` for `x[..., level, channel]`. Queries and keys are `x + positions`."""
    out = torch.empty_like(x)
    levels, channels = positions.shape
    head_width = channels // heads
    columns = x.numel() // positions.numel()
    grid = (columns, heads)
    _attend[grid](
        x=x,
        positions=positions,
        strength=strength,
        out=out,
        scale=head_width**-0.5,
        LEVELS=levels,
        CHANNELS=channels,
        HEAD_WIDTH=head_width,
        BLOCK_LEVELS=max(_SMALLEST_SIDE, triton.next_power_of_2(levels)),
        BLOCK_CHANNELS=max(_SMALLEST_SIDE, triton.next_power_of_2(head_width)),
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _attend(
    x,
    positions,
    strength,
    out,
    scale,
    LEVELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """A program computes one head of one column."""
    level = tl.arange(0, BLOCK_LEVELS)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    offset = level[:, None] * CHANNELS + tl.program_id(1) * HEAD_WIDTH + channel
    inside = (level[:, None] < LEVELS) & (channel < HEAD_WIDTH)
    column_start = tl.program_id(0).to(tl.int64) * (LEVELS * CHANNELS)
    values = tl.load(x + column_start + offset, inside, 0.0)
    keys = values + tl.load(positions + offset, inside, 0.0)
    scores = tl.dot(keys, tl.trans(keys), input_precision="tf32x3") * scale
    scores = tl.where(level[None, :] < LEVELS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    attended = tl.dot(weights, values, input_precision="tf32x3") / tl.sum(weights, 1)[:, None]
    tl.store(out + column_start + offset, values + tl.load(strength) * attended, inside)
