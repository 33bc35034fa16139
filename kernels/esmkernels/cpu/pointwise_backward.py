"""The gradient of a single 1x1 convolution's weight, a block of cells at a time."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from esmkernels.cpu.blocks import CELLS, Input, add_outer_products, as_input, read_block
from esmkernels.cpu.gemm import odd_stride, padded
from esmkernels.cpu.simd import LANES, kernel
from esmkernels.cpu.sums import sum_in_pieces
from esmkernels.layers import Pointwise
from esmkernels.memory import empty

GRAIN = 64 * CELLS  # So many cells are worth sums of their own.


def weight_gradient(layer: Pointwise, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for an input in one or two parts `[batch, cell, channel]`."""
    outputs, inputs = layer.weights[0].shape
    source = as_input(parts)
    result = as_input([grad])

    def add(sums: np.ndarray, first: int, last: int) -> None:
        block = empty(CELLS, odd_stride(inputs + LANES)).numpy()
        grad_block = empty(CELLS, odd_stride(outputs)).numpy()
        _add_cells(source, result, block, grad_block, sums, first, last)

    sums = sum_in_pieces(add, (padded(outputs), padded(inputs)), len(source.x), GRAIN)
    return sums[:outputs, :inputs].contiguous()


@kernel
def _add_cells(
    source: Input, grad: Input, block: np.ndarray, grad_block: np.ndarray, sums: np.ndarray, first: int, last: int
) -> None:
    """Adds a range of cells, counted through the whole batch, to `sums[output, input]`."""
    for start in range(first, last, CELLS):
        rows = min(CELLS, last - start)
        read_block(source, start, rows, block, block.shape[1])
        read_block(grad, start, rows, grad_block, grad_block.shape[1])
        add_outer_products(grad_block, block, sums, rows, grad.channels)
