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
    """A step's `season` is what depends only on its date. Each entry has a batch axis of one.

    `centres` are of the frames before, at and after the step's start. `maps` are inputs. The others are normalised,
    and of the frame to come: an anomaly persists by `damping`, a change is measured in `pace`, and values lie from
    `low` to `high`. `least` and `most` are the same bounds at the start, and `floor` is the least value in training.
    """

    def __init__(self, recipe: EmulatorRecipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        self.maps = 1 + (3 + self.rows + 2 * self.channels if recipe.local else 0)
        self.hints = self.channels * recipe.local
        self.raise_limits()

    @cached_property
    def sea(self) -> Tensor:
        """1 at sea and 0 on land."""
        return self.to_grid(self.wet.float()[None])

    @cached_property
    def latitude(self) -> Tensor:
        """In radians, with one channel."""
        return self.to_grid(torch.tensor(np.radians(self.grid.lat), dtype=torch.float32)[None, None]).to(
            self.wet.device
        )

    def to_grid(self, x: Tensor) -> Tensor:
        """From `(..., channel, cell)`."""
        return x.expand(*x.shape[:-1], self.grid.cells).mT.contiguous().unflatten(-2, self.grid.shape)

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        phases, split = [self.phase(calendar, time, k) for k in (-1, 0, 1)], self.channels
        centres, scale = torch.stack([self.centre_at(phase) for phase in phases]), self.scale[:split]
        least, low, most, high = ((self.limits[:, None] - centres[1:, :split]) / scale).flatten(0, 1)
        out = {"least": least, "most": most, "low": low, "high": high}
        out = {name: self.to_grid(bound.where(self.wet, 0)[None]) for name, bound in out.items()}
        out |= {"centres": centres[None], "damping": self.sea, "maps": self.sea.amax(-1, keepdim=True) * 2 - 1}
        out["pace"] = self.sea * (self.tendency / scale).T
        if self.recipe.local:
            damping, pace = self.to_grid(self.local_at(phases[2])[:, None]) * self.sea
            height, turn = self.latitude.sin(), 2 * math.pi * phases[2]
            maps = [out["maps"], height, height * math.cos(turn), height * math.sin(turn), 2 * damping - 1, pace]
            out["maps"] = torch.cat([*maps, self.to_grid(self.background(centres[2])[None])], -1)
            out |= {"damping": damping, "pace": out["pace"] * pace}
            out["floor"] = self.to_grid((self.floor - centres[1, :split])[None] / scale)
        return out

    def normal_state(self, fields: Tensors, centres: Tensor) -> Tensor:
        """From `(batch, frame, [depth,] cell)` of each field to `(batch, frame, row, column, channel)`."""
        anomaly = self.pack(fields, self.fields) - centres[:, :, : self.channels]
        return self.to_grid((anomaly / self.scale[: self.channels]).where(self.wet, 0))

    def physical(self, state: Tensor, season: Tensors) -> dict[str, Tensor]:
        """Each field's one frame, from the normalised frame to come."""
        centre, scale = season["centres"][:, 2:, : self.channels], self.scale[: self.channels]
        return self.unpack(
            torch.addcmul(centre, state.flatten(1, 2).mT.contiguous()[:, None], scale).clamp_(*self.limits)
        )

    def surroundings(self, forcing: Tensors, season: Tensors) -> Tensor:
        """The inputs that are not the ocean's: the frames of forcing up to the one to come, and the maps."""
        parts = [season["maps"], self.to_grid(self.embedding[None])]
        if self.forcing:
            batch = max(len(forcing[v.name]) for v in self.forcing)
            values = self.pack({name: x.expand(batch, *x.shape[1:]) for name, x in forcing.items()}, self.forcing)
            anomaly = values - season["centres"][:, 3 - values.shape[1] :, self.channels :]
            parts.append(self.to_grid((anomaly / self.scale[self.channels :]).flatten(1, 2)))
        return joined(*parts)

    def with_hints(self, state: Tensor, season: Tensors) -> Tensor:
        """Anomalies hide how near the water is to freezing, or the ice to vanishing. `local` adds that."""
        if not self.recipe.local:
            return state
        return joined(state, 2 * torch.exp((season["floor"] - state).clamp(max=0)) * self.sea)


def joined(*parts: Tensor) -> Tensor:
    """Along the channels. A part may be one for the whole batch."""
    batch = max(map(len, parts))
    return torch.cat([part.expand(batch, *part.shape[1:]) for part in parts], -1)


def bounded(state: Tensor, season: Tensors) -> Tensor:
    """Within the bounds of the frame to come. Gradients pass as if it were not, so that a value can leave its bound."""
    within = state.detach().clamp(season["low"], season["high"])
    return within + (state - state.detach()) if state.requires_grad else within


def patches(x: Tensor, size: int) -> Tensor:
    """Makes each block of `size` by `size` cells one cell."""
    return x.unflatten(1, (-1, size)).unflatten(3, (-1, size)).transpose(2, 3).flatten(3)


def unpatched(x: Tensor, size: int) -> Tensor:
    return x.unflatten(3, (size, size, -1)).transpose(2, 3).reshape(len(x), x.shape[1] * size, x.shape[2] * size, -1)
