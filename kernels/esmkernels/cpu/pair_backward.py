"""The backward pass of a pair of 1x1 convolutions, which go *up* to a wide hidden layer and *down* again.

It takes a block of cells at a time, and computes their hidden layer again. Neither that nor its gradient ever leaves
the cache. The operands are always float32.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from esmkernels.autograd import Gradients
from esmkernels.backward.weights import bias_gradient
from esmkernels.cpu.blocks import CELLS, Input, add_outer_products, as_input, multiply, read_block
from esmkernels.cpu.gemm import Span, activate, activation_slope, odd_stride, pack, padded
from esmkernels.cpu.pointwise_backward import GRAIN
from esmkernels.cpu.simd import LANES, inlined, kernel, load, store, store_up_to
from esmkernels.cpu.sums import sum_in_pieces
from esmkernels.layers import Pointwise
from esmkernels.memory import empty
from esmkernels.threads import PRODUCT_GRAIN, parallel_ranges

_CELLS = 2 * CELLS  # In a block. Each block passes over the sums once, so it is larger than in the forward pass.


class _PackedPair(NamedTuple):
    """A pair as the kernel reads it."""

    up: np.ndarray
    up_bias: np.ndarray
    down_transposed: np.ndarray
    up_transposed: np.ndarray
    hidden: int


class _Blocks(NamedTuple):
    """One thread's working memory."""

    x: np.ndarray  # At the end it takes the input's gradient.
    grad: np.ndarray
    hidden: np.ndarray
    hidden_grad: np.ndarray


class _Sums(NamedTuple):
    """The parameters' gradients, padded, as views of one flat array."""

    up: np.ndarray  # [hidden, input]
    down: np.ndarray  # [hidden, output]
    up_bias: np.ndarray  # [hidden, 1]


_NO_SUMS = _Sums(*np.empty((3, 0, 0), np.float32))


def gradients(layer: Pointwise, x: Tensor, grad: Tensor, learns: bool) -> Gradients:
    """Returns the gradients of `x[batch, cell, channel]` and, if the layer `learns`, of its weights and biases."""
    packed = layer.packed(_pack)
    source = as_input([x])
    result = as_input([grad])
    inputs = source.channels
    outputs = result.channels
    hidden = packed.hidden
    x_grad = empty(*x.shape)
    sum_widths = [padded(inputs), padded(outputs), 1]

    def as_sums(flat: np.ndarray) -> _Sums:
        pieces = np.split(flat, padded(hidden) * np.cumsum(sum_widths[:-1]))
        return _Sums(*(piece.reshape(padded(hidden), -1) for piece in pieces))

    def work(sums: _Sums, first: int, last: int) -> None:
        blocks = _Blocks(*(empty(_CELLS, odd_stride(width)).numpy() for width in (inputs, outputs, hidden, hidden)))
        _backward(source, result, packed, blocks, x_grad.numpy(), learns, sums, first, last)

    if not learns:
        grain = _CELLS * (1 + PRODUCT_GRAIN // (_CELLS * hidden * inputs))
        parallel_ranges(partial(work, _NO_SUMS), len(source.x), grain)
        return x_grad, None, None, None, None

    def add(flat: np.ndarray, first: int, last: int) -> None:
        work(as_sums(flat), first, last)

    total = sum_in_pieces(add, [padded(hidden) * sum(sum_widths)], len(source.x), GRAIN)
    up, down, up_bias = (torch.from_numpy(sums[:hidden]) for sums in as_sums(total.numpy()))
    return x_grad, up[:, :inputs].contiguous(), down[:, :outputs].T.contiguous(), up_bias[:, 0], bias_gradient(grad)


def _pack(layer: Pointwise) -> _PackedPair:
    up, down = layer.weights
    return _PackedPair(
        up=pack(up.T),
        up_bias=functional.pad(layer.biases[0], (0, LANES)).numpy(),
        down_transposed=pack(down),
        up_transposed=pack(up),
        hidden=len(up),
    )


@kernel
def _backward(
    source: Input,
    grad: Input,
    layer: _PackedPair,
    blocks: _Blocks,
    x_grad: np.ndarray,
    learns: bool,
    sums: _Sums,
    first: int,
    last: int,
) -> None:
    """Computes a range of cells, counted through the whole batch. Only if the layer `learns` does it touch `sums`."""
    inputs = source.channels
    outputs = grad.channels
    hidden = layer.hidden
    for start in range(first, last, _CELLS):
        rows = min(_CELLS, last - start)
        read_block(source, start, rows, blocks.x, blocks.x.shape[1])
        upcoming = Span(grad.x, start * outputs, _CELLS * outputs)
        multiply(blocks.x, layer.up, blocks.hidden, rows, inputs, hidden, False, upcoming)

        read_block(grad, start, rows, blocks.grad, blocks.grad.shape[1])
        upcoming = Span(source.x, (start + _CELLS) * inputs, _CELLS * inputs)
        multiply(blocks.grad, layer.down_transposed, blocks.hidden_grad, rows, outputs, hidden, False, upcoming)
        _through_activation(layer, blocks, rows, learns, sums.up_bias)

        if learns:
            add_outer_products(blocks.hidden_grad, blocks.x, sums.up, rows, hidden)
            add_outer_products(blocks.hidden, blocks.grad, sums.down, rows, hidden)

        upcoming = Span(x_grad, start * inputs, _CELLS * inputs)
        multiply(blocks.hidden_grad, layer.up_transposed, blocks.x, rows, hidden, inputs, False, upcoming)
        for row in range(rows):
            for c in range(0, inputs, LANES):
                value = load(blocks.x, row * blocks.x.shape[1] + c)
                store_up_to(x_grad, (start + row) * inputs + c, value, inputs - c)


@inlined
def _through_activation(layer: _PackedPair, blocks: _Blocks, rows: int, learns: bool, bias_sums: np.ndarray) -> None:
    """Takes the hidden layer's gradient back through the activation, in place.

    If the layer `learns`, it also activates the hidden layer, and adds to the gradient of its bias.
    """
    stride = blocks.hidden.shape[1]
    for row in range(rows):
        for c in range(0, layer.hidden, LANES):
            index = row * stride + c
            value = load(blocks.hidden, index) + load(layer.up_bias, c)
            gradient = load(blocks.hidden_grad, index) * activation_slope(value)
            store(blocks.hidden_grad, index, gradient)
            if learns:
                store(blocks.hidden, index, activate(value))
                store(bias_sums, c, load(bias_sums, c) + gradient)
