"""The gradient of a single 1x1 convolution's weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels.backward.frozen import gradient_precision
from esmkernels.gpu.sums import sum_over_cells
from esmkernels.layers import Pointwise


def weight_gradient(layer: Pointwise, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for an input in one or two parts `[batch, cell, channel]`."""
    return torch.cat([sum_over_cells(part, grad, gradient_precision(layer))[..., 0] for part in parts], 1)
