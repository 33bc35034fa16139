"""Attention over the levels of columns.

A column has too few levels and channels to fill vectors. So LANES columns at a time are transposed into scratch
buffers, with a column in each lane, and the scalar algorithm then runs on all of them at once.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, exp, fma, kernel, load, maximum, splat, store
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

_GRAIN = 1 << 16  # Products of vectors that are worth waking another core for.


class _Attention(NamedTuple):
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
    attention = _Attention(positions.numpy(), float(strength), head_width=channels // heads)

    def work(first: int, last: int) -> None:
        values, keys, results = np.zeros((3, levels * channels, LANES), np.float32)
        scores = np.zeros((levels, levels, LANES), np.float32)
        _attend(columns, out_columns, attention, _Scratch(values, keys, results, scores), first, last)

    parallel_ranges(work, len(columns), grain=LANES * (1 + _GRAIN // (levels * levels * channels)))
    return out


@kernel
def _attend(x: np.ndarray, out: np.ndarray, attention: _Attention, scratch: _Scratch, first: int, last: int) -> None:
    """Computes a range of columns."""
    positions, strength, head_width = attention
    values, keys, results, scores = scratch
    levels, channels = positions.shape
    stride = channels * LANES  # From one level to the next in the scratch buffers.
    key_scale = head_width**-0.25  # A score is a product of two keys, so it is scaled by the square of this.
    for start in range(first, last, LANES):
        columns = min(LANES, last - start)
        for lane in range(np.uint64(columns)):
            for k in range(np.uint64(levels * channels)):
                values[k, lane] = x[np.uint64(start) + lane, k]
        for level in range(levels):
            for c in range(channels):
                index = level * stride + c * LANES
                store(keys, index, (load(values, index) + positions[level, c]) * key_scale)

        for head_start in range(0, stride, head_width * LANES):
            head_end = head_start + head_width * LANES
            for i in range(levels):
                for j in range(i + 1):  # Queries are keys, so the scores are symmetric.
                    score = splat(0)
                    for c in range(head_start, head_end, LANES):
                        score = fma(load(keys, i * stride + c), load(keys, j * stride + c), score)
                    store(scores, (i * levels + j) * LANES, score)
                    store(scores, (j * levels + i) * LANES, score)

            for i in range(levels):
                # The softmax of this level's scores, but for the division by their sum.
                row_start = i * levels * LANES
                row_end = row_start + levels * LANES
                highest = load(scores, row_start)
                for index in range(row_start, row_end, LANES):
                    highest = maximum(load(scores, index), highest)
                weight_sum = splat(0)
                for index in range(row_start, row_end, LANES):
                    weight = exp(load(scores, index) - highest)
                    store(scores, index, weight)
                    weight_sum += weight
                scale = strength / weight_sum
                for c in range(head_start, head_end, LANES):
                    attended = splat(0)
                    for j in range(levels):
                        attended = fma(load(scores, row_start + j * LANES), load(values, j * stride + c), attended)
                    store(results, i * stride + c, fma(attended, scale, load(values, i * stride + c)))

        for lane in range(np.uint64(columns)):
            for k in range(np.uint64(levels * channels)):
                out[np.uint64(start) + lane, k] = results[k, lane]
