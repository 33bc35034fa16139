"""numpy's normal deviates on a GPU: Philox 4x64-10, and the ziggurat of Marsaglia and Tsang (2000).

The ziggurat reads a stream of 32-bit words. An attempt mostly takes one word and gives one value, but about one in 70
takes more words, and may give nothing. So a value's place depends on all the attempts before it. To work in parallel,
we take four steps, each over `[member, word]`:

1. `_philox` makes the stream of words.
2. `_attempt` computes the attempt that would begin at every word.
3. `_walk` finds the words at which an attempt really begins and succeeds.
4. `_place` moves their values together, by a running count of them.
"""

import math
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.noise import Draw
from esmkernels.transfer import to_device

LAYERS = 256
EDGE = 3.6541528853610088  # Where the tail begins, for that many layers of equal area.
MAX_WORDS = 1 << 26  # At a time, which bounds the working memory.
MAX_MEMBERS = 1 << 15  # At a time, since they are an axis of the grid.
BLOCK = 1024

# A walk from any word soon falls in step with the true one. It takes more than this many once in over 1e18 words.
_LOOK_BACK = tl.constexpr(32)
_EDGE = tl.constexpr(EDGE)
_INVERSE_EDGE = tl.constexpr(1 / EDGE)


def ziggurat() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns three tables over the layers: their limits, widths and heights.

    A 23-bit number below the limit is accepted at once. The width is per unit of that number.
    """
    base_height = math.exp(-(EDGE**2) / 2)
    area = EDGE * base_height + math.sqrt(math.pi / 2) * math.erfc(EDGE / math.sqrt(2))
    edges = [EDGE]
    while len(edges) < LAYERS - 1:
        height = area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2)
        edges.append(math.sqrt(-2 * math.log(height)))
    outer = np.array([area / base_height, *reversed(edges)])  # Layer 0 is the base, with the tail.
    inner = np.array([EDGE, 0, *outer[1:-1]])
    limits = np.rint(inner / outer * 2**23)
    widths = outer / 2**23
    heights = np.array([1, *np.exp(-(outer[1:] ** 2) / 2)])
    return limits.astype(np.int32), widths.astype(np.float32), heights.astype(np.float32)


@cache
def _ziggurat_on(device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(table).to(device) for table in ziggurat()]


def normal(draw: Draw, device: torch.device) -> Tensor:
    """Returns the draw's values, `[member, value]`."""
    out = torch.empty(len(draw.members), draw.count, device=device)
    # A value takes 1.022 words on average, so this leaves room for 30 standard deviations or more.
    length = triton.cdiv(draw.count + draw.count // 16 + 256, 16) * 16
    members_at_once = max(1, min(MAX_WORDS // length, MAX_MEMBERS))
    key = draw.philox_key.view(np.int64).tolist()
    for first in range(0, len(out), members_at_once):
        group = slice(first, first + members_at_once)
        seeds = torch.tensor([*key, draw.time, *draw.members[group]])
        _fill(out[group], to_device(seeds, device), length)
    return out


def _fill(out: Tensor, seeds: Tensor, length: int) -> None:
    """Fills each row of `out` from a stream of `length` words."""
    members, count = out.shape
    words = out.new_empty(members, length, dtype=torch.int32)
    values = out.new_empty(members, length)
    consumed = out.new_empty(members, length, dtype=torch.int8)
    kept = torch.empty_like(words)
    # Nothing is fused, because numpy rounds a product before it adds.
    common = {"length": length, "BLOCK": BLOCK, "num_warps": 8, "enable_fp_fusion": False}

    philox_grid = (triton.cdiv(length, 8 * BLOCK), members)
    _philox[philox_grid](seeds=seeds, words=words, **common)
    grid = (triton.cdiv(length, BLOCK), members)
    limits, widths, heights = _ziggurat_on(out.device)
    _attempt[grid](
        words=words, limits=limits, widths=widths, heights=heights, values=values, consumed=consumed, **common
    )
    _walk[grid](values=values, consumed=consumed, kept=kept, **common)
    ranks = kept.view(-1).cumsum(0, dtype=torch.int32)
    _place[grid](values=values, kept=kept, ranks=ranks, out=out, count=count, **common)


@triton.jit
def _store_halves(words, offset, bits, inside):
    """Stores 64 bits as two words, the low one first."""
    tl.store(words + offset, bits.to(tl.int32), inside)
    tl.store(words + offset + 1, (bits >> 32).to(tl.int32), inside)


@triton.jit
def _philox(seeds, words, length, BLOCK: tl.constexpr):
    """Makes eight words from each count. `seeds` holds the two halves of the key, the time, and then each member."""
    row = tl.program_id(1)
    counter = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), tl.uint64)
    key_low = zero + tl.load(seeds).to(tl.uint64, bitcast=True)
    key_high = zero + tl.load(seeds + 1).to(tl.uint64, bitcast=True)
    time = zero + tl.load(seeds + 2).to(tl.uint64, bitcast=True)
    member = zero + tl.load(seeds + 3 + row).to(tl.uint64, bitcast=True)
    # numpy counts up before each use.
    a, b, c, d = tl.philox_impl((counter + 1).to(tl.uint64), zero, member, time, key_low, key_high)
    offset = row.to(tl.int64) * length + 8 * counter
    inside = 8 * counter < length
    _store_halves(words, offset, a, inside)
    _store_halves(words, offset + 2, b, inside)
    _store_halves(words, offset + 4, c, inside)
    _store_halves(words, offset + 6, d, inside)


@triton.jit
def _uniform(words, index, length):
    """Returns a word as a number from 0 up to 1."""
    word = tl.load(words + index, index < length, 0)
    return ((word >> 8) & 0xFFFFFF).to(tl.float32) * (1.0 / 16777216)


@triton.jit
def _exponential(words, index, length):
    """Returns a word as an exponential deviate."""
    return -tl.log(1 - _uniform(words, index, length).to(tl.float64)).to(tl.float32)


@triton.jit
def _attempt(words, limits, widths, heights, values, consumed, length, BLOCK: tl.constexpr):
    """Stores, for the attempt that would begin at each word, how many words it consumes and its value or NaN."""
    row_start = tl.program_id(1).to(tl.int64) * length
    words += row_start
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + index, index < length, 0)
    # From its lowest bit, a word holds 8 bits for the layer, one for the sign and 23 for the magnitude.
    layer = word & 0xFF
    magnitude = (word >> 9) & 0x7FFFFF
    value = magnitude.to(tl.float32) * tl.load(widths + layer)
    value = tl.where((word & 0x100) != 0, -value, value)
    undecided = magnitude >= tl.load(limits + layer)

    # In a layer's wedge, one more word gives a height, and the value is rejected if that is above the density.
    in_wedge = undecided & (layer > 0)
    bottom = tl.load(heights + layer)
    top = tl.load(heights + tl.maximum(layer - 1, 0))
    height = (top - bottom) * _uniform(words, index + 1, length) + bottom
    value64 = value.to(tl.float64)
    rejected = in_wedge & (height.to(tl.float64) >= tl.exp(-0.5 * value64 * value64))
    value = tl.where(rejected, float("nan"), value)
    count = 1 + in_wedge.to(tl.int32)

    # In the tail, pairs of words are tried until one is accepted.
    in_tail = undecided & (layer == 0)
    while tl.max(in_tail.to(tl.int32), 0) > 0:
        beyond = _INVERSE_EDGE * _exponential(words, index + count, length)
        test = _exponential(words, index + count + 1, length)
        tail_value = tl.where((magnitude & 0x100) != 0, -(_EDGE + beyond), _EDGE + beyond)
        value = tl.where(in_tail, tail_value, value)
        count += 2 * in_tail.to(tl.int32)
        in_tail = in_tail & (test + test <= beyond * beyond) & (index + count < length)
    tl.store(values + row_start + index, value, index < length)
    tl.store(consumed + row_start + index, count.to(tl.int8), index < length)


@triton.jit
def _walk(values, consumed, kept, length, BLOCK: tl.constexpr):
    """Marks the words at which an attempt really begins and succeeds, by following attempts from a little before."""
    row_start = tl.program_id(1).to(tl.int64) * length
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < length
    reached = tl.maximum(index - _LOOK_BACK, 0)
    for _ in range(_LOOK_BACK):
        reached += tl.load(consumed + row_start + reached, inside & (reached < index), 0).to(tl.int32)
    value = tl.load(values + row_start + index, inside, 0.0)
    destination = kept + row_start + index
    begins_here = reached == index
    succeeds = value == value  # A failed attempt left NaN.
    tl.store(destination, (begins_here & succeeds).to(tl.int32), inside)


@triton.jit
def _place(values, kept, ranks, out, length, count, BLOCK: tl.constexpr):
    """Moves each member's first `count` values to its row. `ranks` counts the kept values of all the rows."""
    row = tl.program_id(1).to(tl.int64)
    row_start = row * length
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_kept = tl.load(kept + row_start + index, index < length, 0) != 0
    kept_in_earlier_rows = tl.load(ranks + row_start) - tl.load(kept + row_start)
    rank = tl.load(ranks + row_start + index, is_kept, 0) - kept_in_earlier_rows - 1
    destination = out + row * count + rank
    value = tl.load(values + row_start + index, is_kept, 0.0)
    tl.store(destination, value, is_kept & (rank < count))
