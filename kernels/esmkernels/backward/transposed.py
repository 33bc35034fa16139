"""The gradient of a linear layer's input, from the forward kernel with rearranged weights."""

from torch import Tensor

from esmkernels.axial import Axial
from esmkernels.backward.frozen import LinearMap, with_weight
from esmkernels.backward.seams import seams_of
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3, Layer, Pointwise


def input_gradient(layer: Layer, grad: Tensor, first: int, last: int) -> Tensor:
    """Returns the gradient of the input's channels from `first` up to `last`."""
    if isinstance(layer, Conv3x3):
        return _conv_input_gradient(layer, grad, first, last)
    if isinstance(layer, Axial):
        return layer.packed(_reversed_axial).run_kernel([grad])
    return layer.packed(_transposed_pointwise, first, last).run_kernel([grad])


def _conv_input_gradient(layer: Conv3x3, grad: Tensor, first: int, last: int) -> Tensor:
    """Convolves with the taps reversed, and then corrects the few cells on the seams."""
    reversed_taps, on_seams = layer.packed(_transposed_conv, first, last)
    x_grad = reversed_taps.run_kernel([grad]).float()
    seams = seams_of(nside_of(grad), layer.dilation, layer.scheme, grad.device)
    by_tap = seams.readers.apply_channels_last(grad).view(len(grad), len(seams.cells), -1)
    return x_grad.index_copy_(1, seams.cells, on_seams.run_kernel([by_tap]))


def _transposed_conv(layer: Conv3x3, first: int, last: int) -> tuple[Conv3x3, LinearMap]:
    """Returns the transpose as a convolution, and as a linear map of `[tap, channel]`."""
    weight = layer.weight[:, first:last].transpose(0, 1)
    by_tap = weight.permute(0, 2, 3, 1).flatten(1)
    return with_weight(layer, weight.flip(2, 3), outputs=last - first), LinearMap(layer, by_tap)


def _reversed_axial(layer: Axial) -> Axial:
    return with_weight(layer, layer.weight.flip(1), outputs=len(layer.bias))


def _transposed_pointwise(layer: Pointwise, first: int, last: int) -> LinearMap:
    return LinearMap(layer, layer.weights[0][:, first:last].T)
