"""One call of the emulator, from physical fields to physical fields. Training and inference both use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from esmcomponents.ocean.dlesym.network import UNet
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.ocean.landfill import zonal_fill
from esmcomponents.seasons import SOLAR_CONSTANT, Sun, seasonal
from esmdriver.clock import Calendar
from esmdriver.component import Depth
from esmdriver.fields import field_of
from esmdriver.grids.shapes import named_grid
from esmkernels.sparse import Sparse


@dataclass(frozen=True)
class Variable:
    name: str
    units: str
    mean: bool  # Its frames are means, not instants.
    depth: Depth = None

    @property
    def levels(self) -> int:
        return len(self.depth) if self.depth else 1


class Emulator(nn.Module):
    """States are `(batch, 2, channel, cell)`: two frames, with a channel for each level of each field.

    The buffers hold one row for each channel of the state and then of the forcing. `centre` is a mean or, with
    `seasons`, a map for each part of the year. `scale` is the spread about it, and `tendency` that of a call's change.
    `floor` is the least value in the training data.
    """

    centre: Tensor
    scale: Tensor
    tendency: Tensor
    floor: Tensor
    wet: Tensor
    constants: Tensor
    limits: Tensor

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__()
        self.recipe, self.fields, self.forcing, self.grid = recipe, fields, forcing, named_grid(recipe.grid)
        self.channels, cells = sum(field.levels for field in fields), self.grid.cells
        rows = self.channels + sum(field.levels for field in forcing)
        inputs = 2 * rows + 4 + recipe.embedding + (rows + self.channels if recipe.seasons else 0)
        shape = recipe.widths, recipe.dilations or [], recipe.blocks, recipe.halo, recipe.noise
        self.network = UNet(inputs, 2 * self.channels, *shape)
        self.embedding = nn.Parameter(torch.zeros(recipe.embedding, cells))
        self.register_buffer("centre", torch.zeros(recipe.seasons or 1, rows, cells if recipe.seasons else 1))
        self.register_buffer("scale", torch.ones(rows, 1))
        self.register_buffer("tendency", torch.ones(self.channels, 1))
        self.register_buffer("floor", torch.zeros(self.channels, 1))
        self.register_buffer("wet", torch.ones(self.channels, cells, dtype=torch.bool))
        self.register_buffer("constants", torch.zeros(2, cells))
        bounds = [field_of(field.name).bounds for field in fields for _ in range(field.levels)]
        self.register_buffer("limits", torch.tensor(bounds).T[..., None].contiguous(), persistent=False)

    @cached_property
    def _fill(self) -> Sparse:
        return zonal_fill(self.grid, self.wet.cpu().numpy())

    @cached_property
    def _background(self) -> tuple[Tensor, Tensor]:
        """The mean and spread of the seasonal maps, which are inputs themselves."""
        return self.centre.mean((0, 2))[:, None], self.centre.std((0, 2))[:, None] + self.scale

    def fill(self, state: Tensor) -> Tensor:
        return self._fill.apply(state.flatten(-2)).view(state.shape)

    def pack(self, tensors: Mapping[str, Tensor], variables: Sequence[Variable]) -> Tensor:
        """From each variable's `(batch, frame, [depth,] cell)` to channels."""
        return torch.cat([tensors[v.name] if v.depth else tensors[v.name][:, :, None] for v in variables], 2)

    def unpack(self, state: Tensor) -> dict[str, Tensor]:
        parts = state.split([field.levels for field in self.fields], 2)
        return {field.name: part if field.depth else part[:, :, 0] for field, part in zip(self.fields, parts)}

    def season(self, sun: Sun, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """What a call from `time` needs that is the same for all members, each with a batch axis of one."""
        frame = self.recipe.frame.seconds
        centre = torch.stack([seasonal(self.centre, calendar.phase(time + k * frame)) for k in (-1, 0, 1, 2)])
        light = torch.stack([sun.instant(time - frame), sun.instant(time)]) * (4 / SOLAR_CONSTANT) - 1
        maps = [light.to(centre.device), self.constants]
        if self.recipe.seasons:
            maps.append((centre[2] - self._background[0]) / self._background[1])
        return {"centre": centre[None], "maps": torch.cat(maps)[None]}

    def forward(self, state: Tensor, forcing: Tensor, centre: Tensor, maps: Tensor, z: Tensor) -> Tensor:
        """The next two frames, each a residual on the matching frame of `state`."""
        split, batch = self.channels, len(state)
        anomaly = state - centre[:, :2, :split]
        parts = [
            (anomaly / self.scale[:split]).flatten(1, 2),
            maps.expand(batch, -1, -1),
            ((forcing - centre[:, 2:, split:]) / self.scale[split:]).flatten(1, 2),
            self.embedding.expand(batch, -1, -1),
        ]
        if self.recipe.seasons:  # Anomalies hide how near the water is to freezing, or the ice to vanishing.
            parts.append(2 * torch.exp((self.floor - state[:, 1]).clamp(max=0) / self.scale[:split]))
        change = transposed(self.network(transposed(torch.cat(parts, 1)), z)).view(state.shape)
        ahead = torch.addcmul(anomaly, change, self.tendency).add_(centre[:, 2:, :split])
        return self.fill(ahead.clamp(*self.limits))


def transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous()
