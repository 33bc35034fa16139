"""The network inside the denoiser: a U-Net of axial convolutions, modulated by the level of noise."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from esmcomponents.ocean.emulation.latlon import patches, unpatched
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmkernels.axial import Axial
from esmkernels.layers import Dense, noise_norm

EXPANSION = 2
HARMONICS, EMBEDDING = 8, 64  # Of the level of noise.


class Block(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.near, self.channel = Axial(width, kernel), Dense(width, EXPANSION * width, width)

    def forward(self, x: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        return self.channel(noise_norm(self.near(x), next(modulation), next(modulation)), skip=x)


class Level(nn.ModuleList):
    def forward(self, x: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        for block in self:
            x = block(x, modulation)
        return x


class UNet(nn.Module):
    def __init__(self, recipe: Recipe, channels: int) -> None:
        super().__init__()
        widths, count = recipe.widths, recipe.blocks

        def level(width: int) -> Level:
            return Level(Block(width, recipe.kernel) for _ in range(count))

        self.enter, self.enter_features = Dense(channels, widths[0]), Dense(recipe.features, widths[0])
        self.encoder, self.decoder = nn.ModuleList(map(level, widths)), nn.ModuleList(map(level, widths[:-1]))
        self.down = nn.ModuleList(Dense(4 * fine, coarse) for fine, coarse in itertools.pairwise(widths))
        self.up = nn.ModuleList(Dense(coarse, 4 * fine) for fine, coarse in itertools.pairwise(widths))
        self.leave = Dense(widths[0], channels, zero=True)
        self.blocks = [width for width in (*widths, *widths[-2::-1]) for _ in range(count)]  # In the order of use.
        self._sizes = [*(width for width in self.blocks for _ in range(2)), channels, channels]
        last = nn.Linear(EMBEDDING, sum(self._sizes))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.modulate = nn.Sequential(nn.Linear(2 * HARMONICS, EMBEDDING), nn.GELU(), last)

    def modulations(self, sigma: Tensor, kept: Tensor | None = None) -> list[Tensor]:
        """For each level of noise. `kept` is dropout's factor for each channel of each block's branch."""
        angles = sigma.log()[:, None] / 4 * torch.arange(1, HARMONICS + 1, device=sigma.device)
        parts = list(self.modulate(torch.cat([angles.sin(), angles.cos()], 1)).float().split(self._sizes, 1))
        for k, factor in enumerate([] if kept is None else kept.split(self.blocks, 1)):
            parts[2 * k : 2 * k + 2] = (1 + parts[2 * k]) * factor - 1, parts[2 * k + 1] * factor
        return parts

    def forward(self, x: Tensor, features: Tensor, modulation: Iterator[Tensor]) -> Tensor:
        """`features` have been through `enter_features`. The last two modulations are left for the caller."""
        hidden, skips = self.enter(x, skip=features).float(), []
        for k, level in enumerate(self.encoder):
            skips.append(hidden := level(self.down[k - 1](patches(hidden, 2)).float() if k else hidden, modulation))
        for k in reversed(range(len(self.decoder))):
            hidden = self.decoder[k](unpatched(self.up[k](hidden, skip=patches(skips[k], 2)), 2), modulation)
        return self.leave(hidden).float()
