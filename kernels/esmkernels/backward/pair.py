"""The backward pass of a pair of 1x1 convolutions, which go *up* to a wide hidden layer and *down* again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels import selftest
from esmkernels.autograd import Gradients
from esmkernels.backends import dispatch
from esmkernels.backward import weights
from esmkernels.layers import Pointwise


def gradients(layer: Pointwise, parts: Sequence[Tensor], grad: Tensor, learns: bool) -> Gradients:
    """Returns the gradients of the parts, of the two weights and of the two biases.

    Unless the layer `learns`, those of the parameters may be None.
    """
    x = parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)
    x_grad, *parameter_grads = dispatch(
        "pair_backward",
        grad.device,
        tuned=lambda module: module.gradients(layer, x, grad, learns),
        reference=lambda: weights.reference(layer, [x], grad),
        self_test=lambda module: selftest.require_pair_gradients(layer, module, x, grad, learns),
    )
    return *x_grad.split([part.shape[-1] for part in parts], -1), *parameter_grads
