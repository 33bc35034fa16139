"""A depthwise convolution along the rows and columns of a global lat-lon grid, `[batch, row, column, channel]`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels.layers import Layer, capped_gelu


class Axial(Layer):
    """A convolution in which each channel has its own cross of taps.

    `weight[0]` runs north and `weight[1]` east, each with `size` taps. Rows wrap round, and beyond the poles there are
    zeros. `activated` adds the capped GELU.
    """

    OPERATION = "axial"

    def __init__(self, channels: int, size: int = 7, dilation: int = 1, activated: bool = False) -> None:
        super().__init__()
        if size % 2 == 0:
            raise ValueError(f"a kernel's size is odd, not {size}")
        self.dilation = dilation
        self.activated = activated
        weight = (torch.rand(2, size, channels) - 0.5) / size**0.5
        weight[:, size // 2] += 0.5  # It starts near the identity.
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        """Returns the convolution of `[batch, row, column, channel]`."""
        if x.ndim != 4 or x.shape[3] != len(self.bias):
            raise ValueError(f"the layer takes {len(self.bias)} channels on a grid, not the shape {tuple(x.shape)}")
        return self._differentiable([x.float().contiguous()], skip=None)

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the result from a kernel's module."""
        return module.axial(parts[0], self.weight.detach(), self.bias.detach(), self.dilation, self.activated)

    def reference(self, *parts: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result with plain torch, as the sum of two depthwise convolutions."""
        (x,) = parts
        north, east = self.weight.permute(0, 2, 1)[:, :, None]
        reach = self.weight.shape[1] // 2 * self.dilation
        columns = x.shape[2]
        wrapped = x.index_select(2, torch.arange(-reach, columns + reach, device=x.device) % columns)
        options: dict[str, Any] = {"dilation": self.dilation, "groups": len(self.bias)}
        y = functional.conv2d(x.permute(0, 3, 1, 2), north[..., None], self.bias, padding=(reach, 0), **options)
        y = y + functional.conv2d(wrapped.permute(0, 3, 1, 2), east[:, :, None], **options)
        y = y.permute(0, 2, 3, 1)
        return capped_gelu(y) if self.activated else y
