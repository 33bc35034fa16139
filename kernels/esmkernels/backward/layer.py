"""Records a layer's call for autograd."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from esmkernels.autograd import Gradients, needs_gradient, record
from esmkernels.axial import Axial
from esmkernels.backward import activation, pair, transposed, weights
from esmkernels.layers import Conv3x3, Layer, Pointwise, has_precision
from esmkernels.precision import asked_of_torch

L = TypeVar("L", bound=Layer)


def recorded(layer: Conv3x3 | Pointwise | Axial, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    """Returns the layer's result, with a backward pass.

    Like its reference, a float32 layer follows torch's autocast and TF32 setting. Training relies on that.
    """
    device = parts[0].device
    asked = asked_of_torch(device)
    if layer.precision == "float32" and asked != "float32":
        if not has_precision(asked, device):
            return layer.reference(*parts, skip=skip)
        layer = layer.packed(_in_precision, asked)
    inner_skip = None if layer.activated else skip
    if isinstance(layer, Pointwise) and len(layer.weights) == 2:
        y = _recorded_pair(layer, parts, inner_skip)
    else:
        y = _recorded_linear(layer, parts, inner_skip)
    return activation.recorded(y, skip) if layer.activated else y


def _recorded_linear(layer: Layer, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    """Returns a single convolution without its activation. The input is saved only if the layer learns."""
    weight, bias = layer.parameters()
    learns = needs_gradient(weight, bias)
    widths = [part.shape[-1] for part in parts]

    def backward(grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
        part_grads = []
        first = 0
        for width, is_needed in zip(widths, needed):
            part_grads.append(transposed.input_gradient(layer, grad, first, first + width) if is_needed else None)
            first += width
        parameter_grads = weights.parameter_gradients(layer, saved[1:], grad) if learns else (None, None)
        return *part_grads, *parameter_grads, grad

    return record(
        forward=lambda: layer.packed(_without_activation).run_kernel(parts, skip),
        backward=backward,
        inputs=[*parts, weight, bias, skip],
        saved=[weight, *parts] if learns else [weight],  # Autograd notices if a saved weight changes.
    )


def _recorded_pair(layer: Pointwise, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    """Returns a pair of 1x1 convolutions without its last activation."""
    parameters = list(layer.parameters())
    learns = needs_gradient(*parameters)

    def backward(grad: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
        return *pair.gradients(layer, saved[len(parameters) :], grad, learns), grad

    return record(
        forward=lambda: layer.packed(_without_activation).run_kernel(parts, skip),
        backward=backward,
        inputs=[*parts, *parameters, skip],
        saved=[*parameters, *parts],
    )


def _in_precision(layer: L, precision: str) -> L:
    return layer.replace(precision=precision)


def _without_activation(layer: Layer) -> Layer:
    return layer.replace(activated=False)
