"""Attention over the levels of columns, with a column in each lane."""

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, exp, fma, kernel, load, maximum, splat, store
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges


def attend_columns(x: Tensor, places: Tensor, strength: Tensor, heads: int) -> Tensor:
    out, (levels, channels) = empty(*x.shape), places.shape
    arrays = [tensor.view(-1, levels * channels).numpy() for tensor in (x, out)]

    def work(first: int, last: int) -> None:
        scratch = np.zeros((3, levels * channels, LANES), np.float32)
        scores = np.zeros((levels, levels, LANES), np.float32)
        _attend(*arrays, places.numpy(), float(strength), channels // heads, *scratch, scores, first, last)

    parallel_ranges(work, len(arrays[0]), LANES * (1 + (1 << 16) // (levels * levels * channels)))
    return out


@kernel
def _attend(
    x: np.ndarray,
    out: np.ndarray,
    places: np.ndarray,
    strength: float,
    width: int,
    values: np.ndarray,
    keys: np.ndarray,
    results: np.ndarray,
    scores: np.ndarray,
    first: int,
    last: int,
) -> None:
    levels, channels = places.shape
    stride, root = channels * LANES, width**-0.25
    for start in range(first, last, LANES):
        count = min(LANES, last - start)
        for lane in range(np.uint64(count)):
            for k in range(np.uint64(levels * channels)):
                values[k, lane] = x[np.uint64(start) + lane, k]
        for i in range(levels):
            for c in range(channels):
                at = i * stride + c * LANES
                store(keys, at, (load(values, at) + places[i, c]) * root)
        for head in range(0, stride, width * LANES):
            for i in range(levels):
                for j in range(i + 1):  # Queries are keys, so the scores are symmetric.
                    total = splat(0)
                    for c in range(head, head + width * LANES, LANES):
                        total = fma(load(keys, i * stride + c), load(keys, j * stride + c), total)
                    store(scores, (i * levels + j) * LANES, total)
                    store(scores, (j * levels + i) * LANES, total)
            for i in range(levels):
                row = i * levels * LANES
                top, total = load(scores, row), splat(0)
                for at in range(row, row + levels * LANES, LANES):
                    top = maximum(load(scores, at), top)
                for at in range(row, row + levels * LANES, LANES):
                    weight = exp(load(scores, at) - top)
                    store(scores, at, weight)
                    total += weight
                share = strength / total
                for c in range(head, head + width * LANES, LANES):
                    total = splat(0)
                    for j in range(levels):
                        total = fma(load(scores, row + j * LANES), load(values, j * stride + c), total)
                    store(results, i * stride + c, fma(total, share, load(values, i * stride + c)))
        for lane in range(np.uint64(count)):
            for k in range(np.uint64(levels * channels)):
                out[np.uint64(start) + lane, k] = results[k, lane]
