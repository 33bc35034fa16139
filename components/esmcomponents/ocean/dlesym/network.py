"""The U-Net, on channels-last `[batch, cell, channel]` tensors in nested order."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from esmkernels import healpix
from esmkernels.halo import nside_of
from esmkernels.healpix import Scheme
from esmkernels.layers import Conv3x3, Linear, Pointwise, noise_norm

EXPANSION = 4
NOISE_WIDTH = 64


class NoiseNorm(nn.Module):
    """A layer norm whose gain and shift come from the noise. Both start at zero, so training starts deterministic."""

    def __init__(self, noise: int, channels: int) -> None:
        super().__init__()
        self.gain, self.shift = self._mlp(noise, channels), self._mlp(noise, channels)

    @staticmethod
    def _mlp(noise: int, channels: int) -> nn.Module:
        last = Linear(NOISE_WIDTH, channels)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        return nn.Sequential(Linear(noise, NOISE_WIDTH), nn.GELU(), Linear(NOISE_WIDTH, NOISE_WIDTH), nn.GELU(), last)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return noise_norm(x, self.gain(z), self.shift(z))


class Block(nn.Module):
    def __init__(self, inputs: int, latent: int, outputs: int, dilation: int, halo: Scheme, noise: int) -> None:
        super().__init__()
        self.norm = NoiseNorm(noise, inputs) if noise else None
        self.first = Conv3x3(inputs, latent, dilation, halo)
        self.wide = Pointwise(latent, EXPANSION * latent, latent)
        self.last = Conv3x3(latent, outputs, dilation, halo)
        self.skip = None if inputs == outputs else Pointwise(inputs, outputs)

    def forward(self, parts: Sequence[Tensor], z: Tensor) -> Tensor:
        """The input may come in two parts, which count as joined along the channels."""
        hidden = self.wide(self.first(self.norm(parts[0], z)) if self.norm else self.first(*parts))
        return self.last(hidden, skip=self.skip(*parts) if self.skip else parts[0])


class Level(nn.ModuleList):
    def __init__(
        self, count: int, inputs: int, latent: int, outputs: int, dilation: int, halo: Scheme, noise: int
    ) -> None:
        super().__init__(Block(outputs if k else inputs, latent, outputs, dilation, halo, noise) for k in range(count))

    def forward(self, parts: Sequence[Tensor], z: Tensor) -> Tensor:
        if len(parts) > 1 and self[0].skip is None:
            parts = [torch.cat(list(parts), -1)]
        for block in self:
            parts = [block(parts, z)]
        return parts[0]


class UNet(nn.Module):
    """Levels are listed from the finest. With `noise=0` there are no noise layers."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: Sequence[int] = (136, 64, 34),
        dilations: Sequence[int] = (1, 2, 4),
        blocks: int = 2,
        halo: Scheme = "isolatitude",
        noise: int = 32,
    ) -> None:
        super().__init__()
        self.halo = halo
        self.encoder, self.decoder, self.rise = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for k, (width, dilation) in enumerate(zip(widths, dilations, strict=True)):
            deepest = k == len(widths) - 1
            shared = dilation, halo, noise if deepest else 0
            self.encoder.append(Level(blocks, widths[k - 1] if k else inputs, width, width, *shared))
            self.decoder.append(Level(blocks, width if deepest else 2 * width, width, widths[max(k - 1, 0)], *shared))
            if not deepest:
                self.rise.append(Conv3x3(width, width, 1, halo))
        self.head = Pointwise(widths[0], outputs)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.encoder:
            x = level([healpix.pooling(nside_of(x)).mix(x) if skips else x], z)
            skips.append(x)
        x = self.decoder[-1]([skips.pop()], z)
        for k in reversed(range(len(self.rise))):
            x = self.rise[k](healpix.upsampling(nside_of(x), self.halo).mix(x))
            x = self.decoder[k]([x, skips.pop()], z)
        return self.head(x)
