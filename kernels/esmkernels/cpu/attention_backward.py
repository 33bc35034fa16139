"""The backward pass of attention over the levels of columns. Read `attention` first. The weights are computed again."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.attention import (
    GRAIN,
    Attention,
    exponentiate,
    key_scale,
    make_keys,
    make_scores,
    read_columns,
    write_columns,
)
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load, splat, store
from esmkernels.cpu.sums import sum_in_pieces
from esmkernels.memory import empty


class _Scratch(NamedTuple):
    """One thread's working memory. The first four are `[level * channel, lane]`, and the others are for one head."""

    values: np.ndarray
    keys: np.ndarray
    grads: np.ndarray
    results: np.ndarray
    weights: np.ndarray  # [level, level, lane]
    score_grads: np.ndarray  # Likewise.


def gradients(x: Tensor, positions: Tensor, strength: Tensor, grad: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Returns the gradients of `x[..., level, channel]`, of the positions and of the strength."""
    levels, channels = positions.shape
    size = levels * channels
    x_grad = empty(*x.shape)
    columns = [tensor.view(-1, size).numpy() for tensor in (x, grad, x_grad)]
    attention = Attention(positions.numpy(), float(strength), head_width=channels // heads)

    def add(sums: np.ndarray, first: int, last: int) -> None:
        scratch = _Scratch(*np.zeros((4, size, LANES), np.float32), *np.zeros((2, levels, levels, LANES), np.float32))
        _backward(*columns, attention, scratch, sums, first, last)

    grain = LANES * (1 + GRAIN // (levels * size))
    sums = sum_in_pieces(add, (size + 1, LANES), x.numel() // size, grain).sum(1)
    return x_grad, sums[:size].view(levels, channels), sums[size:]


@kernel
def _backward(
    x: np.ndarray,
    grad: np.ndarray,
    x_grad: np.ndarray,
    attention: Attention,
    scratch: _Scratch,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Computes a range of columns. The rows of `sums` are the positions' gradient, and last the strength's."""
    values, keys, grads, results, weights, score_grads = scratch
    levels, channels = attention.positions.shape
    stride = channels * LANES  # From one level to the next in the scratch buffers.
    strength_sum = levels * stride
    scale = key_scale(attention) * attention.strength
    for start in range(first, last, LANES):
        columns = min(LANES, last - start)
        for index in range(0, levels * stride, LANES):  # A lane without a column must add nothing to the sums.
            store(grads, index, splat(0))
        read_columns(grad, start, columns, grads)
        read_columns(x, start, columns, values)
        make_keys(attention, values, keys)
        for head_start in range(0, stride, attention.head_width * LANES):
            head_end = head_start + attention.head_width * LANES
            make_scores(keys, stride, head_start, head_end, weights)
            for i in range(levels):
                strength_grad = _through_softmax(scratch, i, stride, head_start, head_end)
                store(sums, strength_sum, load(sums, strength_sum) + strength_grad)

            for i in range(levels):
                for c in range(head_start, head_end, LANES):
                    value_grad = splat(0)
                    key_grad = splat(0)
                    for j in range(levels):
                        as_query = (i * levels + j) * LANES
                        as_key = (j * levels + i) * LANES
                        value_grad = fma(load(weights, as_key), load(grads, j * stride + c), value_grad)
                        score_grad = load(score_grads, as_query) + load(score_grads, as_key)
                        key_grad = fma(score_grad, load(keys, j * stride + c), key_grad)
                    index = i * stride + c
                    key_grad = key_grad * scale
                    store(sums, index, load(sums, index) + key_grad)
                    store(results, index, fma(value_grad, attention.strength, load(grads, index)) + key_grad)
        write_columns(results, start, columns, x_grad)


@inlined
def _through_softmax(scratch: _Scratch, i: int, stride: int, head_start: int, head_end: int) -> Vector:
    """Turns level i's scores into weights, and finds their gradients for a strength of one.

    It returns the level's share of the strength's gradient.
    """
    values, _, grads, _, weights, score_grads = scratch
    levels = len(weights)
    row_start = i * levels * LANES
    row_end = row_start + levels * LANES
    inverse_sum = 1 / exponentiate(weights, row_start, row_end)
    mean_grad = splat(0)
    for j in range(levels):
        weight_grad = splat(0)
        for c in range(head_start, head_end, LANES):
            weight_grad = fma(load(grads, i * stride + c), load(values, j * stride + c), weight_grad)
        index = row_start + j * LANES
        weight = load(weights, index) * inverse_sum
        store(weights, index, weight)
        store(score_grads, index, weight_grad)
        mean_grad = fma(weight, weight_grad, mean_grad)
    for index in range(row_start, row_end, LANES):
        store(score_grads, index, load(weights, index) * (load(score_grads, index) - mean_grad))
    return mean_grad
