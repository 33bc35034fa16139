"""The network inside the denoiser: a U-Net of axial convolutions, modulated by the level of noise."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from esmcomponents.ocean.emulation.latlon import patchify, unpatchify
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmkernels.axial import Axial
from esmkernels.layers import Dense, noise_norm

EXPANSION = 2
HARMONICS = 8  # Of the logarithm of the level of noise.
EMBEDDING = 64  # The width of the network that turns those into modulations.


class Block(nn.Module):
    """A residual block: an axial convolution, a modulated layer norm, and an update of the channels."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.near = Axial(width, kernel)
        self.channel = Dense(width, EXPANSION * width, width)

    def forward(self, x: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        """Applies the block, with the next two modulations as its gain and shift."""
        gain = next(modulation)
        shift = next(modulation)
        return self.channel(noise_norm(self.near(x), gain, shift), skip=x)


class Level(nn.ModuleList):
    """The blocks at one resolution of the encoder or the decoder."""

    def forward(self, x: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        """Applies the blocks in turn."""
        for block in self:
            x = block(x, modulation)
        return x


class UNet(nn.Module):
    """The network of the paper's diffusion model. Its layout is ours."""

    def __init__(self, recipe: Recipe, channels: int) -> None:
        super().__init__()
        widths = recipe.widths

        def level(width: int) -> Level:
            return Level(Block(width, recipe.kernel) for _ in range(recipe.blocks))

        self.enter = Dense(channels, widths[0])
        self.enter_features = Dense(recipe.features, widths[0])
        self.encoder = nn.ModuleList(level(width) for width in widths)
        self.decoder = nn.ModuleList(level(width) for width in widths[:-1])
        self.down = nn.ModuleList(Dense(4 * fine, coarse) for fine, coarse in itertools.pairwise(widths))
        self.up = nn.ModuleList(Dense(coarse, 4 * fine) for fine, coarse in itertools.pairwise(widths))
        self.leave = Dense(widths[0], channels, zero=True)

        down_and_up = [*widths, *reversed(widths[:-1])]
        self.block_widths = [width for width in down_and_up for _ in range(recipe.blocks)]  # In the order of use.
        gains_and_shifts = [width for width in self.block_widths for _ in range(2)]
        self._modulation_widths = [*gains_and_shifts, channels, channels]
        last = nn.Linear(EMBEDDING, sum(self._modulation_widths))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.modulate = nn.Sequential(nn.Linear(2 * HARMONICS, EMBEDDING), nn.GELU(), last)

    def modulations(self, sigma: Tensor, dropout: Tensor | None = None) -> list[Tensor]:
        """Returns each block's gain and shift, and then two gains for the caller, with a row for each level of noise.

        `dropout` is a factor for each channel of each block's branch.
        """
        angles = sigma.log()[:, None] / 4 * torch.arange(1, HARMONICS + 1, device=sigma.device)
        joined = self.modulate(torch.cat([angles.sin(), angles.cos()], 1)).float()
        parts = list(joined.split(self._modulation_widths, 1))
        if dropout is not None:
            for k, factor in enumerate(dropout.split(self.block_widths, 1)):
                parts[2 * k] = (1 + parts[2 * k]) * factor - 1
                parts[2 * k + 1] = parts[2 * k + 1] * factor
        return parts

    def forward(self, x: Tensor, features: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        """Returns the network's output for a noisy field. `features` have been through `enter_features`."""
        hidden = self.enter(x, skip=features).float()
        skips = []
        for k, level in enumerate(self.encoder):
            if k > 0:
                hidden = self.down[k - 1](patchify(hidden, 2)).float()
            hidden = level(hidden, modulation)
            skips.append(hidden)
        for k in reversed(range(len(self.decoder))):
            hidden = unpatchify(self.up[k](hidden, skip=patchify(skips[k], 2)), 2)
            hidden = self.decoder[k](hidden, modulation)
        return self.leave(hidden).float()
