"""The gradients of a linear layer's weight and bias."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.layers import Layer


def parameter_gradients(layer: Layer, parts: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the weight and of the bias."""
    weight_grad = dispatch(
        f"{layer.OPERATION}_backward",
        grad.device,
        tuned=lambda module: module.weight_gradient(layer, parts, grad),
        reference=lambda: reference(layer, parts, grad)[len(parts)],
    )
    return weight_grad, bias_gradient(grad)


def bias_gradient(grad: Tensor) -> Tensor:
    """Returns the gradient of the bias that a layer adds last."""
    return grad.flatten(0, -2).sum(0)


def reference(layer: Layer, parts: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    """Returns the gradients of the parts and then of the parameters, of a layer without its last activation."""
    plain = copy.deepcopy(layer.replace(activated=False)).requires_grad_()
    leaves = [part.detach().requires_grad_() for part in parts]
    with torch.enable_grad():
        return torch.autograd.grad(plain.reference(*leaves), [*leaves, *plain.parameters()], grad)
