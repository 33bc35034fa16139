"""The fused layers that networks are built from, on channels-last `[batch, cell, channel]` tensors.

With gradients enabled a call runs the plain torch reference, and otherwise the tuned kernel of its device. A linear
map and a sum with a skip are float32. On a GPU other results may have the type of the matrix operands.

An operand that overflows float16 gives NaN. Infinity would not do, since the activation's cap would hide it.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels import halo
from esmkernels.backends import current_choice, dispatch
from esmkernels.healpix import Scheme
from esmkernels.precision import OPERANDS

CAP = 10.0
NORM_EPSILON = 1e-5

# The kernels compute GELU as max(x, 0) - t p(t)^8 with t = min(|x|, GELU_RANGE), which needs no exponential or
# division. p is a minimax fit, highest power first, and the error is below 2e-7.
GELU_RANGE = 6.0
GELU_TAIL = (
    3.42832183e-6,
    -3.8106653e-5,
    -2.78194543e-5,
    1.59971554e-3,
    -7.50953794e-4,
    -0.0318958188,
    -0.0914625467,
    0.917004156,
)

T = TypeVar("T")


def capped_gelu(x: Tensor) -> Tensor:
    return functional.hardtanh(functional.gelu(x), -CAP, CAP)  # Its backward pass is quicker than that of `clamp`.


class Layer(nn.Module):
    """A layer with tuned kernels. `precision` is that of its matrix operands."""

    OPERATION: ClassVar[str]  # The name of its kernels' modules.

    def __init__(self) -> None:
        super().__init__()
        self.precision = "float32"
        self._packed: tuple[Hashable, Any] = (None, None)

    @property
    def operand(self) -> torch.dtype:
        return OPERANDS[self.precision]

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """The layer in plain torch."""
        raise NotImplementedError

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """The layer by a kernel's module, for contiguous inputs whose shapes have been checked."""
        raise NotImplementedError

    def signature(self) -> Hashable:
        """All of the layer that its GPU kernel is compiled for."""
        settings = (value for value in vars(self).values() if isinstance(value, int | str))
        return *settings, *(parameter.shape for parameter in self.parameters())

    def packed(self, pack: Callable[..., T], *options: Hashable) -> T:
        """`pack(self, *options)`: the weights as a kernel lays them out, made again only when they have changed."""
        stamp = pack, options, self.precision, *((p.data_ptr(), p._version) for p in self.parameters())
        if self._packed[0] != stamp:
            with torch.no_grad():
                self._packed = stamp, pack(self, *options)
        return self._packed[1]

    def _dispatch(self, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        return dispatch(
            self.OPERATION,
            parts[0].device,
            lambda module: self.tuned(module, parts, skip),
            lambda: self.reference(*parts, skip=skip),
            lambda module: import_module("esmkernels.selftest").require_layer(self, module, parts, skip),
        )

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int = 1) -> Tensor:
        """torch's convolution, in the layer's precision."""
        if self.operand == torch.float32:
            return functional.conv2d(x, weight, bias, dilation=dilation)
        y = functional.conv2d(x.to(self.operand), weight.to(self.operand), bias.to(self.operand), dilation=dilation)
        return y.float().nan_to_num(torch.nan, torch.nan, torch.nan)


def set_precision(network: nn.Module, precision: str, device: torch.device) -> str:
    """Asks for a precision, and returns the one in use. A CPU has float32, and perhaps bfloat16."""
    if device.type == "cpu" and not (precision == "bfloat16" and _cpu_multiplies_bfloat16()):
        precision = "float32"
    for layer in network.modules():
        if isinstance(layer, Layer):
            layer.precision = precision
    return precision


def _cpu_multiplies_bfloat16() -> bool:
    return current_choice().avoids("cpu.pointwise") or import_module("esmkernels.cpu.gemm").HAS_BFLOAT16


class Conv3x3(Layer):
    """`skip + capped_gelu(convolution(x))`, reading across the edges of faces. `x` may come in parts, as if joined."""

    OPERATION = "conv"

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, scheme: Scheme = "isolatitude") -> None:
        super().__init__()
        self.dilation, self.scheme = dilation, scheme
        initial = nn.Conv2d(inputs, outputs, 3)
        self.weight, self.bias = initial.weight, nn.Parameter(torch.zeros(outputs))

    def forward(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled():
            return self.reference(*x, skip=skip)
        if skip is not None and skip.shape != (*x[0].shape[:2], len(self.bias)):
            raise ValueError(f"a skip of shape {tuple(skip.shape)} does not fit the layer's output")
        skip = None if skip is None else skip.detach().float().contiguous()
        return self._dispatch(_checked(x, self.weight.shape[1]), skip)

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        return module.conv3x3(self, parts, skip)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        faces = halo.pad(_joined(x), self.dilation, self.scheme).flatten(0, 1).permute(0, 3, 1, 2)
        y = self._convolve(faces, self.weight, self.bias, self.dilation)
        y = capped_gelu(halo.flatten(y.permute(0, 2, 3, 1).unflatten(0, (-1, 12))))
        return y if skip is None else y + skip


class Pointwise(Layer):
    """1x1 convolutions. With two widths, a linear map. With three, a pair of them that each end in the capped GELU."""

    OPERATION = "pointwise"

    def __init__(self, *widths: int) -> None:
        super().__init__()
        if len(widths) not in (2, 3):
            raise ValueError(f"a pointwise layer has two or three widths, not {widths}")
        self.weights = nn.ParameterList(nn.Linear(i, o).weight for i, o in itertools.pairwise(widths))
        self.biases = nn.ParameterList(torch.zeros(o) for o in widths[1:])
        self.activated = len(widths) == 3  # Whether the last convolution has the activation.

    def forward(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """The cells may have several axes. `skip` is added last, and may be one for the whole batch."""
        if torch.is_grad_enabled():
            return self.reference(*x, skip=skip)
        parts = _checked([part.flatten(1, -2) for part in x], self.weights[0].shape[1])
        shape = *x[0].shape[:-1], len(self.biases[-1])
        added = None if skip is None else skip.detach().float().expand(shape).contiguous().flatten(1, -2)
        return self._dispatch(parts, added).reshape(shape)

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        return module.pointwise(self, parts, skip)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        y = self._linear(_joined(x), 0)
        if len(self.weights) == 2:
            y = self._linear(capped_gelu(y), 1)
        y = capped_gelu(y) if self.activated else y
        return y if skip is None else y + skip

    def _linear(self, x: Tensor, k: int) -> Tensor:
        """As a convolution with a batch of 16 or more this goes to oneDNN, on AMD twice as fast as `linear`."""
        y = x.reshape(math.gcd(x.numel() // x.shape[-1], 48), -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        y = self._convolve(y, self.weights[k][..., None, None], self.biases[k])
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Dense(Pointwise):
    """A linear map, or with three widths a perceptron that ends in one. With `zero` it starts by giving nothing."""

    def __init__(self, *widths: int, zero: bool = False) -> None:
        super().__init__(*widths)
        self.activated = False
        if zero:
            nn.init.zeros_(self.weights[-1])


class Linear(nn.Linear):
    """torch's linear layer for `[batch, channel]`. On a GPU a row's result is the same in a batch of any size."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not input.is_cuda:
            return super().forward(input)
        given = [tensor.detach().float().contiguous() for tensor in (input, self.weight, self.bias)]
        return dispatch("linear", input.device, lambda module: module.linear(*given), lambda: functional.linear(*given))


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """`(1 + gain) * LayerNorm(x) + shift` over the channels, with one gain and shift for each batch element, or all."""
    if torch.is_grad_enabled():
        return noise_norm_reference(x.flatten(1, -2), gain, shift).view(x.shape)
    gain, shift = (part.detach().float().expand(len(x), x.shape[-1]).contiguous() for part in (gain, shift))
    given = x.detach().flatten(1, -2).contiguous(), gain, shift
    out = dispatch("norm", x.device, lambda module: module.noise_norm(*given), lambda: noise_norm_reference(*given))
    return out.view(x.shape)


def noise_norm_reference(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    normal = functional.layer_norm(x.float(), x.shape[-1:], eps=NORM_EPSILON)
    return torch.addcmul(shift[:, None], normal, 1 + gain[:, None])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)).float()


def _checked(parts: Sequence[Tensor], channels: int) -> list[Tensor]:
    """The kernels check no bounds."""
    shapes = [tuple(part.shape) for part in parts]
    if len(parts) > 2 or len({shape[:2] for shape in shapes}) != 1 or sum(shape[2] for shape in shapes) != channels:
        raise ValueError(f"the layer takes {channels} channels in one or two parts, not tensors of shapes {shapes}")
    return [part.detach().contiguous() for part in parts]
