"""The U-Net, on channels-last `[batch, cell, channel]` tensors in nested order."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from esmkernels import healpix
from esmkernels.halo import nside_of
from esmkernels.healpix import Scheme
from esmkernels.layers import Conv3x3, Linear, Pointwise, noise_norm

EXPANSION = 4
NOISE_WIDTH = 64


class NoiseNorm(nn.Module):
    """The paper's conditional layer norm, whose gain and shift come from the noise vector.

    Both start at zero, so training starts deterministic.
    """

    def __init__(self, noise: int, channels: int) -> None:
        super().__init__()
        self.gain = self._mlp(noise, channels)
        self.shift = self._mlp(noise, channels)

    @staticmethod
    def _mlp(noise: int, channels: int) -> nn.Module:
        last = Linear(NOISE_WIDTH, channels)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        return nn.Sequential(Linear(noise, NOISE_WIDTH), nn.GELU(), Linear(NOISE_WIDTH, NOISE_WIDTH), nn.GELU(), last)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """Returns (1 + gain(z)) * LayerNorm(x) + shift(z)."""
        return noise_norm(x, self.gain(z), self.shift(z))


class Block(nn.Module):
    """The paper's ConvNeXt block: a 3 x 3 convolution, two 1 x 1 through a wider layer, a 3 x 3, and a skip."""

    def __init__(self, inputs: int, latent: int, outputs: int, dilation: int, halo: Scheme, noise: int) -> None:
        super().__init__()
        self.norm = NoiseNorm(noise, inputs) if noise else None
        self.first = Conv3x3(inputs, latent, dilation, halo)
        self.wide = Pointwise(latent, EXPANSION * latent, latent)
        self.last = Conv3x3(latent, outputs, dilation, halo)
        self.skip = None if inputs == outputs else Pointwise(inputs, outputs)

    def forward(self, parts: Sequence[Tensor], z: Tensor) -> Tensor:
        """Applies the block. The input may come in two parts, which count as joined along the channels."""
        hidden = self.first(self.norm(parts[0], z)) if self.norm else self.first(*parts)
        hidden = self.wide(hidden)
        skip = self.skip(*parts) if self.skip else parts[0]
        return self.last(hidden, skip=skip)


class Level(nn.ModuleList):
    """The blocks at one resolution of the encoder or the decoder."""

    def __init__(
        self, *, blocks: int, inputs: int, latent: int, outputs: int, dilation: int, halo: Scheme, noise: int
    ) -> None:
        super().__init__()
        for k in range(blocks):
            self.append(Block(inputs if k == 0 else outputs, latent, outputs, dilation, halo, noise))

    def forward(self, parts: Sequence[Tensor], z: Tensor) -> Tensor:
        """Applies the blocks in turn. The input may come in two parts, as a block's may."""
        if len(parts) > 1 and self[0].skip is None:  # An identity skip needs its input in one piece.
            parts = [torch.cat(list(parts), -1)]
        for block in self:
            parts = [block(parts, z)]
        return parts[0]


class UNet(nn.Module):
    """The paper's U-Net on HEALPix, with noise layers in its deepest level.

    Levels are listed from the finest. With `noise=0` there are no noise layers.
    """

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
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()
        self.rise = nn.ModuleList()  # The convolution that follows each upsampling.
        for k, (width, dilation) in enumerate(zip(widths, dilations, strict=True)):
            deepest = k == len(widths) - 1
            finer_width = widths[max(k - 1, 0)]
            level_noise = noise if deepest else 0
            level = partial(Level, blocks=blocks, latent=width, dilation=dilation, halo=halo, noise=level_noise)
            self.encoder.append(level(inputs=inputs if k == 0 else finer_width, outputs=width))
            self.decoder.append(level(inputs=width if deepest else 2 * width, outputs=finer_width))
            if not deepest:
                self.rise.append(Conv3x3(width, width, 1, halo))
        self.head = Pointwise(widths[0], outputs)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """Maps `(batch, cell, inputs)` and the noise `(batch, noise)` to `(batch, cell, outputs)`."""
        skips: list[Tensor] = []
        for level in self.encoder:
            if skips:
                x = healpix.pooling(nside_of(x)).apply_channels_last(x)
            x = level([x], z)
            skips.append(x)
        x = self.decoder[-1]([skips.pop()], z)
        for k in reversed(range(len(self.rise))):
            x = healpix.upsampling(nside_of(x), self.halo).apply_channels_last(x)
            x = self.rise[k](x)
            x = self.decoder[k]([x, skips.pop()], z)
        return self.head(x)
