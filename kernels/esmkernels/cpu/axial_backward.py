"""The gradient of the axial convolution's weights. A *line* is a row, counted through the whole batch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from esmkernels.axial import Axial
from esmkernels.cpu.axial import column_offsets
from esmkernels.cpu.simd import LANES, fma, kernel, load_masked, splat, store_up_to
from esmkernels.cpu.sums import sum_in_pieces
from esmkernels.threads import GRAIN


def weight_gradient(layer: Axial, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for one part `[batch, row, column, channel]`."""
    batch, rows, columns, channels = grad.shape
    offsets = column_offsets(columns, channels, layer.weight.shape[1] // 2 * layer.dilation)
    add = partial(_add_lines, parts[0].numpy(), grad.numpy(), offsets, layer.dilation)
    return sum_in_pieces(add, layer.weight.shape, batch * rows, grain=1 + GRAIN // (columns * channels))


@kernel
def _add_lines(
    x: np.ndarray, grad: np.ndarray, offsets: np.ndarray, dilation: int, out: np.ndarray, first: int, last: int
) -> None:
    """Adds to each tap's gradient, a line at a time, the sum of `grad` times the input that the tap reads."""
    _, rows, columns, channels = x.shape
    size = out.shape[1]
    stride = columns * channels
    half = size // 2
    for line in range(first, last):
        for tap in range(2 * size):
            if tap < size:
                rows_north = (tap - half) * dilation
                east_tap = half
            else:
                rows_north = 0
                east_tap = tap - size
            if 0 <= line % rows + rows_north < rows:
                for c in range(0, channels, LANES):
                    left = channels - c
                    grad_start = line * stride + c
                    x_start = (line + rows_north) * stride + c
                    total = splat(0)
                    for column in range(columns):
                        value = load_masked(x, x_start + offsets[np.uint64(column + east_tap * dilation)], left)
                        total = fma(value, load_masked(grad, grad_start + column * channels, left), total)
                    target = tap * channels + c
                    store_up_to(out, target, total + load_masked(out, target, left), left)
