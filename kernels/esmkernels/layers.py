"""The fused layers that networks are built from, on channels-last `[batch, cell, channel]` tensors.

A call runs the tuned kernel of its device, and `esmkernels.backward` has the backward passes. An input may come in two
*parts*, which act as if they were joined along the channels, and a *skip* is a tensor that is added to the result. Both
save a pass through memory.

The result of a linear map, or of a sum with a skip, is float32. On a GPU other results may have the type of the matrix
operands, unless they need a gradient.

An operand that overflows float16 gives NaN. Infinity would not do, since the activation's cap would hide it.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels import halo
from esmkernels.autograd import differentiable, differentiates_references, needs_gradient
from esmkernels.backends import current_choice, dispatch
from esmkernels.healpix import Scheme
from esmkernels.precision import OPERANDS

CAP = 10.0  # The largest value of the activation.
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
    """Returns the GELU of `x`, but at most CAP."""
    return functional.hardtanh(functional.gelu(x), -CAP, CAP)  # Its backward pass is quicker than that of `clamp`.


class Layer(nn.Module):
    """The base class of layers with tuned kernels. `precision` is that of its matrix operands."""

    OPERATION: ClassVar[str]  # The name of its kernels' modules.

    def __init__(self) -> None:
        super().__init__()
        self.precision = "float32"
        self._packed: dict[Hashable, tuple[Hashable, Any]] = {}

    @property
    def operand(self) -> torch.dtype:
        """The type of its matrix operands."""
        return OPERANDS[self.precision]

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the layer's result with plain torch."""
        raise NotImplementedError

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the layer's result from a kernel's module, for contiguous inputs whose shapes have been checked."""
        raise NotImplementedError

    def signature(self) -> Hashable:
        """Returns everything about the layer that its GPU kernel is compiled for."""
        settings = (value for value in vars(self).values() if isinstance(value, int | str))
        shapes = (parameter.shape for parameter in self.parameters())
        return (*settings, *shapes)

    def packed(self, pack: Callable[..., T], *options: Hashable) -> T:
        """Returns `pack(self, *options)`, the weights as a kernel lays them out. It is cached until they change."""
        versions = [(id(parameter), parameter.data_ptr(), parameter._version) for parameter in self.parameters()]
        stamp = (self.precision, *versions)
        cached_stamp, weights = self._packed.get((pack, options), (None, None))
        if cached_stamp != stamp:
            with torch.no_grad():
                weights = pack(self, *options)
            self._packed[pack, options] = (stamp, weights)  # In one step, since other threads may be reading it.
        return weights

    def replace(self, **changes: Any) -> Self:
        """Returns a layer with these attributes or parameters changed, which shares all others with this one."""
        layer = copy.copy(self)
        layer._parameters = dict(self._parameters)
        layer._modules = dict(self._modules)
        layer._packed = {}
        for name, value in changes.items():
            setattr(layer, name, value)
        return layer

    def needs_gradient(self, *inputs: Tensor | None) -> bool:
        """Returns whether autograd must record a call with these inputs."""
        return torch.is_grad_enabled() and needs_gradient(*inputs, *self.parameters())

    def _differentiable(self, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns `run_kernel`, with a backward pass if anything needs a gradient."""
        if not self.needs_gradient(*parts, skip):
            return self.run_kernel(parts, skip)
        if differentiates_references():
            return self.reference(*parts, skip=skip)
        return import_module("esmkernels.backward.layer").recorded(self, parts, skip)  # It imports this module.

    def run_kernel(self, parts: Sequence[Tensor], skip: Tensor | None = None) -> Tensor:
        """Returns the layer's result with no backward pass, for contiguous inputs whose shapes have been checked."""
        parts = [part.detach() for part in parts]
        skip = None if skip is None else skip.detach()

        def self_test(module: ModuleType) -> None:
            import_module("esmkernels.selftest").require_layer(self, module, parts, skip)  # It imports this module.

        return dispatch(
            self.OPERATION,
            parts[0].device,
            tuned=lambda module: self.tuned(module, parts, skip),
            reference=lambda: self.reference(*parts, skip=skip),
            self_test=self_test,
        )

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor, dilation: int = 1) -> Tensor:
        """Returns torch's convolution, in the layer's precision."""
        if self.operand == torch.float32:
            return functional.conv2d(x, weight, bias, dilation=dilation)
        y = functional.conv2d(x.to(self.operand), weight.to(self.operand), bias.to(self.operand), dilation=dilation)
        return y.float().nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Returns a linear map of `x`, computed as a convolution.

        With a batch of 16 or more that goes to oneDNN, which on AMD is twice as fast as torch's `linear`.
        """
        channels = x.shape[-1]
        batch = math.gcd(x.numel() // channels, 48)
        y = x.reshape(batch, -1, 1, channels).permute(0, 3, 1, 2)
        y = self._convolve(y, weight[..., None, None], bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def set_precision(network: nn.Module, precision: str, device: torch.device) -> str:
    """Sets the precision of a network's layers, and returns the one in use."""
    if not has_precision(precision, device):
        precision = "float32"
    for layer in network.modules():
        if isinstance(layer, Layer):
            layer.precision = precision
    return precision


def has_precision(precision: str, device: torch.device) -> bool:
    """Returns whether a device's kernels can multiply in a precision. A CPU has float32, and perhaps bfloat16."""
    if device.type != "cpu" or precision == "float32":
        return True
    return precision == "bfloat16" and _cpu_multiplies_bfloat16()


def _cpu_multiplies_bfloat16() -> bool:
    if current_choice().is_disabled("cpu.pointwise"):
        return True  # The reference always can.
    return import_module("esmkernels.cpu.gemm").HAS_BFLOAT16


class Conv3x3(Layer):
    """A 3x3 convolution on HEALPix that reads across the edges of faces. If `activated`, the capped GELU follows."""

    OPERATION = "conv"

    def __init__(
        self, inputs: int, outputs: int, dilation: int = 1, scheme: Scheme = "isolatitude", activated: bool = True
    ) -> None:
        super().__init__()
        self.activated = activated
        self.dilation = dilation
        self.scheme = scheme
        self.weight = nn.Conv2d(inputs, outputs, 3).weight  # For torch's usual initial values.
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns `skip + activation(convolution(x))`, for `x` in one or two parts."""
        if skip is not None:
            if skip.shape != (*x[0].shape[:2], len(self.bias)):
                raise ValueError(f"a skip of shape {tuple(skip.shape)} does not fit the layer's output")
            skip = skip.float().contiguous()
        return self._differentiable(checked_parts(x, self.weight.shape[1]), skip)

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the result from a kernel's module."""
        return module.conv3x3(self, parts, skip)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result with plain torch, which convolves each padded face as an image."""
        faces = halo.pad(_joined(x), self.dilation, self.scheme)
        images = faces.flatten(0, 1).permute(0, 3, 1, 2)
        y = self._convolve(images, self.weight, self.bias, self.dilation)
        y = y.permute(0, 2, 3, 1).unflatten(0, (-1, 12))
        y = halo.flatten(y)
        if self.activated:
            y = capped_gelu(y)
        return y if skip is None else y + skip


class Pointwise(Layer):
    """One or two 1x1 convolutions, between channels of these widths.

    Two widths give a linear map. Three give a pair of them, each followed by the capped GELU.
    """

    OPERATION = "pointwise"

    def __init__(self, *widths: int) -> None:
        super().__init__()
        if len(widths) not in (2, 3):
            raise ValueError(f"a pointwise layer has two or three widths, not {widths}")
        self.weights = nn.ParameterList(
            nn.Linear(inputs, outputs).weight for inputs, outputs in itertools.pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(outputs) for outputs in widths[1:])
        self.activated = len(widths) == 3  # Whether the last convolution has the activation.

    def forward(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result for `x` in one or two parts, whose cells may have several axes.

        `skip` is added last, and may be one for the whole batch.
        """
        parts = checked_parts([part.flatten(1, -2) for part in x], self.weights[0].shape[1])
        shape = (*x[0].shape[:-1], len(self.biases[-1]))
        if skip is not None:
            skip = skip.float().expand(shape).contiguous().flatten(1, -2)
        return self._differentiable(parts, skip).reshape(shape)

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the result from a kernel's module."""
        return module.pointwise(self, parts, skip)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result with plain torch."""
        y = self._linear(_joined(x), self.weights[0], self.biases[0])
        if len(self.weights) == 2:
            y = self._linear(capped_gelu(y), self.weights[1], self.biases[1])
        if self.activated:
            y = capped_gelu(y)
        return y if skip is None else y + skip


class Activated(Pointwise):
    """A linear map followed by the capped GELU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.activated = True


class Dense(Pointwise):
    """A linear map, or with three widths a perceptron with no last activation. With `zero` it starts as zero."""

    def __init__(self, *widths: int, zero: bool = False) -> None:
        super().__init__(*widths)
        self.activated = False
        if zero:
            nn.init.zeros_(self.weights[-1])


class Linear(nn.Linear):
    """torch's linear layer for `[batch, channel]`. On a GPU a row's result is the same in a batch of any size."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns `input @ weight.T + bias`."""
        if not input.is_cuda or needs_gradient(input, self.weight, self.bias):
            return super().forward(input)
        x, weight, bias = (tensor.detach().float().contiguous() for tensor in (input, self.weight, self.bias))
        return dispatch(
            "linear",
            x.device,
            tuned=lambda module: module.linear(x, weight, bias),
            reference=lambda: functional.linear(x, weight, bias),
        )


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns `(1 + gain) * LayerNorm(x) + shift` over the channels, the norm through which noise enters a network.

    `gain` and `shift` are `[batch, channel]`, or `[1, channel]` for the whole batch.
    """
    gain, shift = (part.float().expand(len(x), x.shape[-1]).contiguous() for part in (gain, shift))
    flat = x.flatten(1, -2).contiguous()
    return differentiable("norm", "noise_norm", noise_norm_reference, [flat, gain, shift]).view(x.shape)


def noise_norm_reference(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns `noise_norm` of `[batch, cell, channel]` with plain torch."""
    normalised = functional.layer_norm(x.float(), x.shape[-1:], eps=NORM_EPSILON)
    return torch.addcmul(shift[:, None], normalised, 1 + gain[:, None])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0].float()
    return torch.cat(list(parts), -1).float()


def checked_parts(parts: Sequence[Tensor], channels: int) -> list[Tensor]:
    """Returns the parts as a kernel takes them, after checking their shapes, since the kernels check no bounds."""
    shapes = [tuple(part.shape) for part in parts]
    same_cells = len({shape[:2] for shape in shapes}) == 1
    if len(parts) > 2 or not same_cells or sum(shape[2] for shape in shapes) != channels:
        raise ValueError(f"the layer takes {channels} channels in one or two parts, not tensors of shapes {shapes}")
    return [part.contiguous() for part in parts]
