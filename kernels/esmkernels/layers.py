"""The fused layers that networks are built from, on channels-last `[batch, cell, channel]` HEALPix tensors.

A call that needs gradients runs the plain torch reference. Any other call runs the tuned back end of its device.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels import halo
from esmkernels.backends import backend
from esmkernels.healpix import Scheme

CAP = 10.0
NORM_EPSILON = 1e-5

T = TypeVar("T")


def capped_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x).clamp(max=CAP)


class Layer(nn.Module):
    """A layer with tuned back ends. `precision` is the type of its matrix operands; sums are in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.precision = torch.float32
        self._packed: tuple[Hashable, Any] = (None, None)

    def packed(self, pack: Callable[[Any], T]) -> T:
        """The weights as a back end lays them out, made again only when they have changed."""
        stamp = pack, self.precision, *((p.data_ptr(), p._version) for p in self.parameters())
        if self._packed[0] != stamp:
            with torch.no_grad():
                self._packed = stamp, pack(self)
        return self._packed[1]


def set_precision(network: nn.Module, precision: torch.dtype) -> None:
    for layer in network.modules():
        if isinstance(layer, Layer):
            layer.precision = precision


class Conv3x3(Layer):
    """`skip + capped_gelu(convolution(x))`, reading across the edges of faces. `x` may come in parts, as if joined."""

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, scheme: Scheme = "isolatitude") -> None:
        super().__init__()
        self.dilation, self.scheme = dilation, scheme
        initial = nn.Conv2d(inputs, outputs, 3)
        self.weight, self.bias = initial.weight, nn.Parameter(torch.zeros(outputs))

    def forward(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled():
            return self.reference(*x, skip=skip)
        return backend("conv", x[0]).conv3x3(self, _checked(x, self.weight.shape[1]), skip)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        faces = halo.pad(_joined(x), self.dilation, self.scheme).flatten(0, 1).permute(0, 3, 1, 2)
        y = functional.conv2d(faces, self.weight, self.bias, dilation=self.dilation)
        y = capped_gelu(halo.flatten(y.permute(0, 2, 3, 1).unflatten(0, (-1, 12))))
        return y if skip is None else y + skip


class Pointwise(Layer):
    """1x1 convolutions. With two widths, a linear map. With three, a pair of them that each end in the capped GELU."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        if len(widths) not in (2, 3):
            raise ValueError(f"a pointwise layer has two or three widths, not {widths}")
        self.weights = nn.ParameterList(nn.Linear(i, o).weight for i, o in zip(widths, widths[1:]))
        self.biases = nn.ParameterList(torch.zeros(o) for o in widths[1:])

    def forward(self, *x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self.reference(*x)
        return backend("pointwise", x[0]).pointwise(self, _checked(x, self.weights[0].shape[1]))

    def reference(self, *x: Tensor) -> Tensor:
        y = _joined(x)
        for weight, bias in zip(self.weights, self.biases):
            y = functional.linear(y, weight, bias)
            y = capped_gelu(y) if len(self.weights) == 2 else y
        return y


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """`(1 + gain) * LayerNorm(x) + shift` over the channels, with one gain and shift for each batch element."""
    if x.is_cuda and not torch.is_grad_enabled():
        return backend("norm", x).noise_norm(x.contiguous(), gain.contiguous(), shift.contiguous())
    return noise_norm_reference(x, gain, shift)


def noise_norm_reference(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    normal = functional.layer_norm(x.float(), x.shape[-1:], eps=NORM_EPSILON)
    return torch.addcmul(shift[:, None], normal, 1 + gain[:, None])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def _checked(parts: Sequence[Tensor], channels: int) -> list[Tensor]:
    """The back ends check no bounds."""
    shapes = [tuple(part.shape) for part in parts]
    if len(parts) > 2 or len({shape[:2] for shape in shapes}) != 1 or sum(shape[2] for shape in shapes) != channels:
        raise ValueError(f"the layer takes {channels} channels in one or two parts, not tensors of shapes {shapes}")
    return [part.detach().contiguous() for part in parts]
