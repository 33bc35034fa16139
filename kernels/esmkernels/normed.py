"""A pair of 1x1 convolutions between three norms, whose scales and shifts differ from member to member.

The norms divide a cell's channels by their root mean square. That is a layer norm if the channels' mean is zero, which
`centred` arranges in the weights of the convolution before it.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from esmkernels.layers import NORM_EPSILON, Layer, capped_gelu, checked_parts


def centred(parameter: Tensor) -> Tensor:
    """Returns a weight or a bias, with the outputs first, whose results have lost their mean over the channels."""
    return (parameter.double() - parameter.double().mean(0)).float()


class NormedPair(Layer):
    """A norm, a 1x1 convolution to `hidden` channels, a norm, one back, and a norm. Each norm has the capped GELU."""

    OPERATION = "normed"

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.channels = channels
        self.hidden = hidden
        self.up = nn.Linear(channels, hidden)
        self.down = nn.Linear(hidden, channels)

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        """Returns the result for `x[batch, cell, channel]`.

        `modulation[batch, 1, :]` holds the first norm's scales, then its shifts, and so on for the other two.
        """
        if self.needs_gradient(x, modulation):
            return self.reference(x, modulation)
        expected = (len(x), 1, 4 * self.channels + 2 * self.hidden)
        if modulation.shape != expected:
            raise ValueError(f"the modulation has the shape {tuple(modulation.shape)}, not {expected}")
        return self.run_kernel([*checked_parts([x], self.channels), modulation.float()])

    def scales_and_shifts(self, modulation: Tensor) -> list[Tensor]:
        """Returns each norm's share of the modulation, as `[batch, 2, channel]`."""
        shares = modulation[:, 0].split([2 * self.channels, 2 * self.hidden, 2 * self.channels], 1)
        return [share.unflatten(1, (2, -1)) for share in shares]

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the result from a kernel's module."""
        x, modulation = parts
        return module.normed_pair(self, x, self.scales_and_shifts(modulation))

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result with plain torch."""
        y, modulation = x
        first, second, third = self.scales_and_shifts(modulation)
        y = self._linear(_normed(y.float(), first), self.up.weight, self.up.bias)
        y = self._linear(_normed(y, second), self.down.weight, self.down.bias)
        return _normed(y, third)


def _normed(x: Tensor, scale_and_shift: Tensor) -> Tensor:
    scale, shift = scale_and_shift.chunk(2, 1)
    return capped_gelu(torch.addcmul(shift, functional.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON), scale))
