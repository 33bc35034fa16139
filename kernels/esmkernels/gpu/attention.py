"""Attention over the levels of a column, which is small enough to stay in one program's registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_SIDE = 16  # Of an operand of `tl.dot`.


def attend_columns(x: Tensor, positions: Tensor, strength: Tensor, heads: int) -> Tensor:
    """Returns `x + strength * attention` for `x[..., level, channel]`. Queries and keys are `x + positions`."""
    return by_heads(_attend, x, positions, heads, strength=strength)


def by_heads(kernel: Any, x: Tensor, positions: Tensor, heads: int, **others: Tensor) -> Tensor:
    """Returns the result of a kernel, each of whose programs takes one head of one column."""
    out = torch.empty_like(x)
    levels, channels = positions.shape
    head_width = channels // heads
    columns = x.numel() // positions.numel()
    grid = (columns, heads)
    kernel[grid](
        x=x,
        positions=positions,
        **others,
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
def own_head(
    LEVELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Returns where the column of a program of `by_heads` starts, its head's offsets in it, and which of them exist."""
    level = tl.arange(0, BLOCK_LEVELS)[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    column_start = tl.program_id(0).to(tl.int64) * (LEVELS * CHANNELS)
    offset = level * CHANNELS + tl.program_id(1) * HEAD_WIDTH + channel
    return column_start, offset, (level < LEVELS) & (channel < HEAD_WIDTH)


@triton.jit
def exponentiated_scores(keys, scale, LEVELS: tl.constexpr):
    """Returns the softmax of each level's scores, but for the division by their sum."""
    scores = tl.dot(keys, tl.trans(keys), input_precision="tf32x3") * scale
    scores = tl.where(tl.arange(0, keys.shape[0])[None, :] < LEVELS, scores, float("-inf"))
    return tl.exp(scores - tl.max(scores, 1)[:, None])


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
    column_start, offset, inside = own_head(LEVELS, CHANNELS, HEAD_WIDTH, BLOCK_LEVELS, BLOCK_CHANNELS)
    values = tl.load(x + column_start + offset, inside, 0.0)
    weights = exponentiated_scores(values + tl.load(positions + offset, inside, 0.0), scale, LEVELS)
    attended = tl.dot(weights, values, input_precision="tf32x3") / tl.sum(weights, 1)[:, None]
    tl.store(out + column_start + offset, values + tl.load(strength) * attended, inside)
