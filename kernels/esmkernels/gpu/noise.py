"""numpy's normal deviates on a GPU: Philox 4x64-10, and the ziggurat of Marsaglia and Tsang (2000).

The ziggurat reads a stream of 32-bit words. An attempt mostly takes one word and gives one value, but about one in 70
takes more words, and may give nothing. So a value's place depends on all the attempts before it. To work in parallel,
we compute the attempt that would begin at every word, find the words at which one really does, and count.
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
MOST_WORDS = 1 << 26  # At a time, which bounds the working memory.
BLOCK = 1024

# A walk from any word soon falls in step with the true one. It takes more than this many once in over 1e18 words.
_LOOK_BACK = tl.constexpr(32)
_EDGE, _INVERSE_EDGE = tl.constexpr(EDGE), tl.constexpr(1 / EDGE)


def ziggurat() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each layer: the 23-bit number below which it accepts at once, its width per unit of that, and its height."""
    height = math.exp(-(EDGE**2) / 2)
    area = EDGE * height + math.sqrt(math.pi / 2) * math.erfc(EDGE / math.sqrt(2))
    widths = [EDGE]
    while len(widths) < LAYERS - 1:
        widths.append(math.sqrt(-2 * math.log(area / widths[-1] + math.exp(-(widths[-1] ** 2) / 2))))
    outer = np.array([area / height, *reversed(widths)])  # Layer 0 is the base, with the tail.
    inner = np.array([EDGE, 0, *outer[1:-1]])
    heights = np.array([1, *np.exp(-(outer[1:] ** 2) / 2)])
    return np.rint(inner / outer * 2**23).astype("i4"), (outer / 2**23).astype("f4"), heights.astype("f4")


@cache
def _tables(device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(table).to(device) for table in ziggurat()]


def normal(draw: Draw, device: torch.device) -> Tensor:
    out = torch.empty(len(draw.members), draw.count, device=device)
    # A value takes 1.022 words on average, so this leaves room for 30 standard deviations or more.
    length = triton.cdiv(draw.count + draw.count // 16 + 256, 16) * 16
    rows = max(1, min(MOST_WORDS // length, 1 << 15))
    key = draw.philox_key.view(np.int64).tolist()
    for first in range(0, len(out), rows):
        counters = to_device(torch.tensor([*key, draw.time, *draw.members[first : first + rows]]), device)
        _fill(out[first : first + rows], counters, length)
    return out


def _fill(out: Tensor, counters: Tensor, length: int) -> None:
    """Fills each row of `out` from a stream of `length` words."""
    members, count = out.shape
    words = out.new_empty(members, length, dtype=torch.int32)
    values = out.new_empty(members, length)
    taken = out.new_empty(members, length, dtype=torch.int8)
    kept = torch.empty_like(words)
    grid = triton.cdiv(length, BLOCK), members
    launch = {"BLOCK": BLOCK, "num_warps": 8, "enable_fp_fusion": False}  # numpy rounds a product before it adds.
    _philox[triton.cdiv(length, 8 * BLOCK), members](counters, words, length, **launch)
    _attempt[grid](words, *_tables(out.device), values, taken, length, **launch)
    _walk[grid](values, taken, kept, length, **launch)
    ranks = kept.view(-1).cumsum(0, dtype=torch.int32)
    _place[grid](values, kept, ranks, out, length, count, **launch)


@triton.jit
def _store_halves(words, at, bits, inside):
    tl.store(words + at, bits.to(tl.int32), inside)
    tl.store(words + at + 1, (bits >> 32).to(tl.int32), inside)


@triton.jit
def _philox(counters, words, length, BLOCK: tl.constexpr):
    """`counters` holds the key's two words, the time, and then each member."""
    row = tl.program_id(1)
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), tl.uint64)
    key_low = zero + tl.load(counters).to(tl.uint64, bitcast=True)
    key_high = zero + tl.load(counters + 1).to(tl.uint64, bitcast=True)
    time = zero + tl.load(counters + 2).to(tl.uint64, bitcast=True)
    member = zero + tl.load(counters + 3 + row).to(tl.uint64, bitcast=True)
    # numpy counts up before each use.
    a, b, c, d = tl.philox_impl((number + 1).to(tl.uint64), zero, member, time, key_low, key_high)
    at = row.to(tl.int64) * length + 8 * number
    inside = 8 * number < length
    _store_halves(words, at, a, inside)
    _store_halves(words, at + 2, b, inside)
    _store_halves(words, at + 4, c, inside)
    _store_halves(words, at + 6, d, inside)


@triton.jit
def _uniform(words, place, length):
    """A word as a number from 0 up to 1."""
    word = tl.load(words + place, place < length, 0)
    return ((word >> 8) & 0xFFFFFF).to(tl.float32) * (1.0 / 16777216)


@triton.jit
def _exponential(words, place, length):
    return -tl.log(1 - _uniform(words, place, length).to(tl.float64)).to(tl.float32)


@triton.jit
def _attempt(words, limits, widths, heights, values, taken, length, BLOCK: tl.constexpr):
    """For the attempt that would begin at each word: how many words it takes, and its value or NaN."""
    origin = tl.program_id(1).to(tl.int64) * length
    words += origin
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + place, place < length, 0)
    layer = word & 0xFF
    size = (word >> 9) & 0x7FFFFF
    value = size.to(tl.float32) * tl.load(widths + layer)
    value = tl.where((word & 0x100) != 0, -value, value)
    doubtful = size >= tl.load(limits + layer)

    in_wedge = doubtful & (layer > 0)
    low = tl.load(heights + layer)
    height = (tl.load(heights + tl.maximum(layer - 1, 0)) - low) * _uniform(words, place + 1, length) + low
    wide = value.to(tl.float64)
    value = tl.where(in_wedge & (height.to(tl.float64) >= tl.exp(-0.5 * wide * wide)), float("nan"), value)
    count = 1 + in_wedge.to(tl.int32)

    in_tail = doubtful & (layer == 0)
    while tl.max(in_tail.to(tl.int32), 0) > 0:
        beyond = _INVERSE_EDGE * _exponential(words, place + count, length)
        test = _exponential(words, place + count + 1, length)
        value = tl.where(in_tail, tl.where((size & 0x100) != 0, -(_EDGE + beyond), _EDGE + beyond), value)
        count += 2 * in_tail.to(tl.int32)
        in_tail = in_tail & (test + test <= beyond * beyond) & (place + count < length)
    tl.store(values + origin + place, value, place < length)
    tl.store(taken + origin + place, count.to(tl.int8), place < length)


@triton.jit
def _walk(values, taken, kept, length, BLOCK: tl.constexpr):
    """Marks the words at which an attempt really begins, and succeeds."""
    origin = tl.program_id(1).to(tl.int64) * length
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = place < length
    reached = tl.maximum(place - _LOOK_BACK, 0)
    for _ in range(_LOOK_BACK):
        reached += tl.load(taken + origin + reached, inside & (reached < place), 0).to(tl.int32)
    value = tl.load(values + origin + place, inside, 0.0)
    tl.store(kept + origin + place, ((reached == place) & (value == value)).to(tl.int32), inside)


@triton.jit
def _place(values, kept, ranks, out, length, count, BLOCK: tl.constexpr):
    """Moves each member's first `count` values to its row. `ranks` counts the kept values of all the rows."""
    row = tl.program_id(1).to(tl.int64)
    origin = row * length
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_kept = tl.load(kept + origin + place, place < length, 0) != 0
    earlier = tl.load(ranks + origin) - tl.load(kept + origin)
    rank = tl.load(ranks + origin + place, is_kept, 0) - earlier - 1
    tl.store(out + row * count + rank, tl.load(values + origin + place, is_kept, 0.0), is_kept & (rank < count))
