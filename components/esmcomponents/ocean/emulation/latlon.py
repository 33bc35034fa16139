"""Channels on a lat-lon grid, as networks take them: `(batch, row, column, channel)`, normalised, and zero on land."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmdriver.clock import Calendar
from esmdriver.component import Tensors

# The upper 36 levels of GLORYS12, in metres.
GLORYS_DEPTH = (
    *(0.49, 1.54, 2.65, 3.82, 5.08, 6.44, 7.93, 9.57, 11.41, 13.47, 15.81, 18.5, 21.6, 25.21, 29.44, 34.43, 40.34),
    *(47.37, 55.76, 65.81, 77.85, 92.32, 109.73, 130.67, 155.85, 186.13, 222.48, 266.04, 318.13, 380.21, 453.94),
    *(541.09, 643.57, 763.33, 902.34, 1062.44),
)


class LatLonChannels(Channels):
    """The base class of the emulators on a lat-lon grid. It normalises fields and assembles the networks' inputs."""

    def __init__(self, recipe: EmulatorRecipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        self.map_channels = 1  # Of the season's `maps`.
        self.state_channels = self.channels  # Of `state_inputs`.
        if recipe.local:
            self.map_channels += 3 + 2 * self.channels + self.rows
            self.state_channels += self.channels
        self.raise_limits()

    @cached_property
    def sea(self) -> Tensor:
        """The mask of each channel: 1 at sea and 0 on land."""
        return self.to_grid(self.wet.float()[None])

    @cached_property
    def latitude(self) -> Tensor:
        """The latitude in radians, as one channel."""
        radians = torch.tensor(np.radians(self.grid.lat), dtype=torch.float32)
        return self.to_grid(radians[None, None]).to(self.wet.device)

    def to_grid(self, x: Tensor) -> Tensor:
        """Rearranges `(..., channel, cell or 1)` to `(..., row, column, channel)`."""
        return x.expand(*x.shape[:-1], self.grid.cells).mT.contiguous().unflatten(-2, self.grid.shape)

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """Returns what the step from `time` needs that depends only on its date.

        It is a mapping, so that a CUDA graph can take it. Each entry has a batch axis of one, and all but `means` are
        normalised and on the grid.

        - `means`: those of the frames before, at and after the step's start, as `(1, 3, row, cell or 1)`.
        - `maps`: inputs for the networks.
        - `damping`: the share of an anomaly that persists to the next frame.
        - `tendency_std`: the unit of the change to the next frame.
        - `low`, `high`: the bounds of the next frame. `start_low` and `start_high` are those at the start.
        - `floor`: with `local`, the least value in the training data.
        """
        phases = [self.phase(calendar, time, k) for k in (-1, 0, 1)]
        means = torch.stack([self.mean_at(phase) for phase in phases])
        bounds = (self.limits[:, None] - means[1:, : self.channels]) / self.state_std
        season = {
            name: self.to_grid(bound.where(self.wet, 0)[None])
            for name, bound in zip(("start_low", "low", "start_high", "high"), bounds.flatten(0, 1))
        }
        season["means"] = means[None]
        season["damping"] = self.sea
        season["maps"] = self.sea.amax(-1, keepdim=True) * 2 - 1
        season["tendency_std"] = self.sea * (self.tendency_std / self.state_std).T
        if not self.recipe.local:
            return season

        damping, local_std = self.to_grid(self.local_at(phases[2])[:, None]) * self.sea
        sin_latitude = self.latitude.sin()
        angle = 2 * math.pi * phases[2]
        maps = [
            season["maps"],
            sin_latitude,
            sin_latitude * math.cos(angle),
            sin_latitude * math.sin(angle),
            2 * damping - 1,
            local_std,
            self.to_grid(self.mean_as_input(means[2])[None]),
        ]
        season["maps"] = torch.cat(maps, -1)
        season["damping"] = damping
        season["tendency_std"] = season["tendency_std"] * local_std
        season["floor"] = self.to_grid((self.floor - means[1, : self.channels])[None] / self.state_std)
        return season

    def normalise(self, fields: Tensors, means: Tensor) -> Tensor:
        """Turns each field's `(batch, frame, [depth,] cell)` into normalised `(batch, frame, row, column, channel)`."""
        anomaly = self.pack(fields, self.fields) - means[:, :, : self.channels]
        return self.to_grid((anomaly / self.state_std).where(self.wet, 0))

    def denormalise(self, state: Tensor, season: Tensors) -> dict[str, Tensor]:
        """Turns the normalised next frame into one frame of each field, in physical units and within its bounds."""
        mean = season["means"][:, 2:, : self.channels]
        values = torch.addcmul(mean, state.flatten(1, 2).mT.contiguous()[:, None], self.state_std)
        return self.unpack(values.clamp_(*self.limits))

    def bounded(self, state: Tensor, season: Tensors) -> Tensor:
        """Clamps to the next frame's bounds. In training gradients pass straight through, so a value can leave one."""
        if not (self.training and state.requires_grad):
            return state.clamp(season["low"], season["high"])
        return state.detach().clamp(season["low"], season["high"]) + (state - state.detach())

    def external_inputs(self, forcing: Tensors, season: Tensors) -> Tensor:
        """Returns the inputs that do not depend on the ocean: the maps, and the forcing up to the next frame."""
        parts = [season["maps"], self.to_grid(self.embedding[None])]
        if self.forcing:
            batch = max(len(forcing[v.name]) for v in self.forcing)
            values = self.pack({name: x.expand(batch, *x.shape[1:]) for name, x in forcing.items()}, self.forcing)
            frames = values.shape[1]
            anomaly = values - season["means"][:, -frames:, self.channels :]
            parts.append(self.to_grid((anomaly / self.forcing_std).flatten(1, 2)))
        return join_channels(*parts)

    def state_inputs(self, state: Tensor, season: Tensors) -> Tensor:
        """Returns the state and, with `local`, how near each value is to its floor.

        Anomalies alone hide how near the water is to freezing, or the ice to vanishing.
        """
        if not self.recipe.local:
            return state
        nearness = 2 * torch.exp((season["floor"] - state).clamp(max=0)) * self.sea
        return join_channels(state, nearness)


def join_channels(*parts: Tensor) -> Tensor:
    """Concatenates along the channels. A part with a batch axis of one serves the whole batch."""
    batch = max(map(len, parts))
    return torch.cat([part.expand(batch, *part.shape[1:]) for part in parts], -1)


def patchify(x: Tensor, size: int) -> Tensor:
    """Makes each block of `size` by `size` cells one cell, with all their channels."""
    return x.unflatten(1, (-1, size)).unflatten(3, (-1, size)).transpose(2, 3).flatten(3)


def unpatchify(x: Tensor, size: int) -> Tensor:
    """Reverses `patchify`."""
    batch, rows, columns, _ = x.shape
    return x.unflatten(3, (size, size, -1)).transpose(2, 3).reshape(batch, rows * size, columns * size, -1)
