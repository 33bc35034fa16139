"""Makes the layers that a backward pass runs, from the weights of those that it differentiates."""

from typing import TypeVar

from torch import Tensor, nn

from esmkernels.layers import Layer, Pointwise

L = TypeVar("L", bound=Layer)


def gradient_precision(layer: Layer) -> str:
    """Returns the precision of a layer's backward pass. Gradients are often too small for the range of float16."""
    return "tf32" if layer.precision == "float16" else layer.precision


def with_weight(layer: L, weight: Tensor, outputs: int) -> L:
    """Returns a convolution like `layer`, with another weight, and with no bias or activation."""
    return layer.replace(
        weight=_frozen(weight),
        bias=_frozen(weight.new_zeros(outputs)),
        activated=False,
        precision=gradient_precision(layer),
    )


class LinearMap(Pointwise):
    """A 1x1 convolution with a given `weight[output, input]`, in the backward pass of `layer`."""

    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor | None = None) -> None:
        Layer.__init__(self)  # `Pointwise` would draw random weights.
        self.weights = nn.ParameterList([_frozen(weight)])
        self.biases = nn.ParameterList([_frozen(weight.new_zeros(len(weight)) if bias is None else bias)])
        self.activated = False
        self.precision = gradient_precision(layer)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)
