"""The gradient of a 3x3 convolution's weight, whose nine taps read through the table of `conv`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels.backward.frozen import gradient_precision
from esmkernels.gpu.conv import with_taps
from esmkernels.gpu.sums import sum_over_cells
from esmkernels.layers import Conv3x3
from esmkernels.precision import OPERANDS


def weight_gradient(layer: Conv3x3, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for an input in one or two parts."""
    precision = gradient_precision(layer)
    parts, taps = with_taps(layer, parts, OPERANDS[precision])
    sums = [sum_over_cells(part, grad, precision, taps.table, extra) for part, extra in zip(parts, taps.extra_rows)]
    return torch.cat(sums, 1).contiguous().view(layer.weight.shape)
