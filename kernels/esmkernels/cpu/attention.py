"""Attention over the levels of columns.

A column has too few levels and channels to fill vectors. So LANES columns at a time are transposed into scratch
buffers, with a column in each lane, and the scalar algorithm then runs on all of them at once.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, Vector, exp, fma, inlined, kernel, load, maximum, splat, store
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

GRAIN = 1 << 16  # Products of vectors that are worth waking another core for.


class Attention(NamedTuple):
    """The layer's parameters."""

    positions: np.ndarray  # [level, channel]
    strength: float
    head_width: int


class _Scratch(NamedTuple):
    """One thread's working memory. The first three are `[level * channel, lane]`."""

    values: np.ndarray
    keys: np.ndarray
    results: np.ndarray
    scores: np.ndarray  # [level, level, lane], for one head.


def attend_columns(x: Tensor, positions: Tensor, strength: Tensor, heads: int) -> Tensor:
    """Returns `x + strength * attention` for `x[..., level, channel]`. Queries and keys are `x + positions`."""
    levels, channels = positions.shape
    out = empty(*x.shape)
    columns = x.view(-1, levels * channels).numpy()
    out_columns = out.view(-1, levels * channels).numpy()
    attention = Attention(positions.numpy(), float(strength), head_width=channels // heads)

    def work(first: int, last: int) -> None:
        values, keys, results = np.zeros((3, levels * channels, LANES), np.float32)
        scores = np.zeros((levels, levels, LANES), np.float32)
        _attend(columns, out_columns, attention, _Scratch(values, keys, results, scores), first, last)

    parallel_ranges(work, len(columns), grain=LANES * (1 + GRAIN // (levels * levels * channels)))
    return out


@kernel
def _attend(x: np.ndarray, out: np.ndarray, attention: Attention, scratch: _Scratch, first: int, last: int) -> None:
    """Computes a range of columns."""
    positions, strength, head_width = attention
    values, keys, results, scores = scratch
    levels, channels = positions.shape
    stride = channels * LANES  # From one level to the next in the scratch buffers.
    for start in range(first, last, LANES):
        columns = min(LANES, last - start)
        read_columns(x, start, columns, values)
        make_keys(attention, values, keys)
        for head_start in range(0, stride, head_width * LANES):
            head_end = head_start + head_width * LANES
            make_scores(keys, stride, head_start, head_end, scores)
            for i in range(levels):
                row_start = i * levels * LANES
                scale = strength / exponentiate(scores, row_start, row_start + levels * LANES)
                for c in range(head_start, head_end, LANES):
                    attended = splat(0)
                    for j in range(levels):
                        attended = fma(load(scores, row_start + j * LANES), load(values, j * stride + c), attended)
                    store(results, i * stride + c, fma(attended, scale, load(values, i * stride + c)))
        write_columns(results, start, columns, out)


@inlined
def read_columns(x: np.ndarray, start: int, columns: int, buffer: np.ndarray) -> None:
    """Transposes some columns into a scratch buffer."""
    for lane in range(np.uint64(columns)):
        for k in range(np.uint64(len(buffer))):
            buffer[k, lane] = x[np.uint64(start) + lane, k]


@inlined
def write_columns(buffer: np.ndarray, start: int, columns: int, out: np.ndarray) -> None:
    """Transposes some columns back from a scratch buffer."""
    for lane in range(np.uint64(columns)):
        for k in range(np.uint64(len(buffer))):
            out[np.uint64(start) + lane, k] = buffer[k, lane]


@inlined
def key_scale(attention: Attention) -> float:
    """Returns the factor in each key. A score is a product of two keys, so it is scaled by the square of this."""
    return attention.head_width**-0.25


@inlined
def make_keys(attention: Attention, values: np.ndarray, keys: np.ndarray) -> None:
    """Fills `keys` with the values plus the positions, scaled."""
    levels, channels = attention.positions.shape
    scale = key_scale(attention)
    for level in range(levels):
        for c in range(channels):
            index = (level * channels + c) * LANES
            store(keys, index, (load(values, index) + attention.positions[level, c]) * scale)


@inlined
def make_scores(keys: np.ndarray, stride: int, head_start: int, head_end: int, scores: np.ndarray) -> None:
    """Fills `scores` for one head. Queries are keys, so the scores are symmetric."""
    levels = len(scores)
    for i in range(levels):
        for j in range(i + 1):
            score = splat(0)
            for c in range(head_start, head_end, LANES):
                score = fma(load(keys, i * stride + c), load(keys, j * stride + c), score)
            store(scores, (i * levels + j) * LANES, score)
            store(scores, (j * levels + i) * LANES, score)


@inlined
def exponentiate(scores: np.ndarray, row_start: int, row_end: int) -> Vector:
    """Replaces one level's scores by their softmax, but for the division by their sum, which it returns."""
    highest = load(scores, row_start)
    for index in range(row_start, row_end, LANES):
        highest = maximum(load(scores, index), highest)
    weight_sum = splat(0)
    for index in range(row_start, row_end, LANES):
        weight = exp(load(scores, index) - highest)
        store(scores, index, weight)
        weight_sum += weight
    return weight_sum
