"""Attention over the levels of a column, whole in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def attend_columns(x: Tensor, places: Tensor, strength: Tensor, heads: int) -> Tensor:
    out, (levels, channels) = torch.empty_like(x), places.shape
    rows, slots = (max(16, triton.next_power_of_2(size)) for size in (levels, channels // heads))
    shape = {"LEVELS": levels, "CHANNELS": channels, "WIDTH": channels // heads, "ROWS": rows, "SLOTS": slots}
    _attend[(x.numel() // places.numel(), heads)](
        x, places, strength, out, (channels // heads) ** -0.5, **shape, enable_fp_fusion=True
    )
    return out


@triton.jit
def _attend(
    x,
    places,
    strength,
    out,
    scale,
    LEVELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    level, slot = tl.arange(0, ROWS), tl.arange(0, SLOTS)[None, :]
    at, real = level[:, None] * CHANNELS + tl.program_id(1) * WIDTH + slot, (level[:, None] < LEVELS) & (slot < WIDTH)
    column = tl.program_id(0).to(tl.int64) * (LEVELS * CHANNELS)
    values = tl.load(x + column + at, real, 0.0)
    keys = values + tl.load(places + at, real, 0.0)
    scores = tl.dot(keys, tl.trans(keys), input_precision="tf32x3") * scale
    scores = tl.where(level[None, :] < LEVELS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    attended = tl.dot(weights, values, input_precision="tf32x3") / tl.sum(weights, 1)[:, None]
    tl.store(out + column + at, values + tl.load(strength) * attended, real)
