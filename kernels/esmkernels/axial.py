"""A depthwise convolution along the rows and columns of a global lat-lon grid, `[batch, row, column, channel]`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels.backends import current_choice
from esmkernels.layers import Layer, capped_gelu


class Axial(Layer):
    """Each channel has a cross of taps: `weight[0]` runs north and `weight[1]` east, each with `size` of them.

    Rows wrap round, and beyond the poles there are zeros. `activated` adds the capped GELU.
    """

    OPERATION = "axial"

    def __init__(self, channels: int, size: int = 7, dilation: int = 1, activated: bool = False) -> None:
        super().__init__()
        if size % 2 == 0:
            raise ValueError(f"a kernel's size is odd, not {size}")
        self.dilation, self.activated = dilation, activated
        weight = (torch.rand(2, size, channels) - 0.5) / size**0.5
        weight[:, size // 2] += 0.5  # It starts near the identity.
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[3] != len(self.bias):
            raise ValueError(f"the layer takes {len(self.bias)} channels on a grid, not the shape {tuple(x.shape)}")
        if not torch.is_grad_enabled():
            return self._dispatch([x.detach().float().contiguous()], None)
        if x.is_cuda or not self.weight.requires_grad or current_choice().avoids("cpu.axial"):
            return self.reference(x)
        y = _Differentiable.apply(x.float().contiguous(), self.weight, self.bias, self.dilation)
        return capped_gelu(y) if self.activated else y

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        return module.axial(parts[0], self.weight.detach(), self.bias.detach(), self.dilation, self.activated)

    def reference(self, *parts: Tensor, skip: Tensor | None = None) -> Tensor:
        (x,) = parts
        north, east = self.weight.permute(0, 2, 1)[:, :, None]
        reach, columns = self.weight.shape[1] // 2 * self.dilation, x.shape[2]
        wrapped = x.index_select(2, torch.arange(-reach, columns + reach, device=x.device) % columns)
        shape: dict[str, Any] = {"dilation": self.dilation, "groups": len(self.bias)}
        y = functional.conv2d(x.permute(0, 3, 1, 2), north[..., None], self.bias, padding=(reach, 0), **shape)
        y = (y + functional.conv2d(wrapped.permute(0, 3, 1, 2), east[:, :, None], **shape)).permute(0, 2, 3, 1)
        return capped_gelu(y) if self.activated else y


class _Differentiable(torch.autograd.Function):
    """For a CPU, where torch's backward pass of a depthwise convolution is many times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        from esmkernels.cpu.axial import axial

        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return axial(x.detach(), weight.detach(), bias.detach(), dilation, False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        from esmkernels.cpu.axial import axial, weight_gradient

        x, weight = (tensor.detach() for tensor in ctx.saved_tensors)
        grad = grads[0].detach().float().contiguous()
        by_input = axial(grad, weight.flip(1), torch.zeros(x.shape[3]), ctx.dilation, False)
        by_weight = weight_gradient(x, grad, weight.shape[1], ctx.dilation)
        return by_input, by_weight, grad.sum((0, 1, 2)), None
