"""The gradients of a linear layer's weight and bias."""

import copy
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from esmkernels.autograd import reference_gradients
from esmkernels.backends import dispatch
from esmkernels.layers import Layer


def parameter_gradients(layer: Layer, parts: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the weight and of the bias."""

    def self_test(module: ModuleType) -> None:
        import_module("esmkernels.selftest").require_weight_gradient(layer, module, parts, grad)  # It imports this.

    weight_grad = dispatch(
        f"{layer.OPERATION}_backward",
        grad.device,
        tuned=lambda module: module.weight_gradient(layer, parts, grad),
        reference=lambda: reference(layer, parts, grad)[len(parts)],
        self_test=self_test,
    )
    return weight_grad, bias_gradient(grad)


def bias_gradient(grad: Tensor) -> Tensor:
    """Returns the gradient of a bias, from that of the sum to which it is added."""
    return grad.flatten(0, -2).sum(0, dtype=torch.float32)


def reference(layer: Layer, parts: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    """Returns the gradients of the parts and then of the parameters, of a layer without its last activation."""
    plain = copy.deepcopy(layer.replace(activated=False)).requires_grad_()
    return reference_gradients(plain.reference, parts, grad, list(plain.parameters()))
