"""One call of the emulator, from physical fields to physical fields. Training and inference both use it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmcomponents import geography
from esmcomponents.ocean.dlesym.network import UNet
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.seasons import SOLAR_CONSTANT, Sun
from esmdriver.clock import Calendar
from esmdriver.component import Tensors
from esmkernels.transfer import to_device


class Emulator(Channels):
    """States are `(batch, 2, channel, cell)`: two frames."""

    LAG = 2

    recipe: Recipe
    constants: Tensor

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        inputs = 2 * self.rows + 4 + recipe.embedding + (self.rows + self.channels if recipe.seasons else 0)
        shape = recipe.widths, recipe.dilations or [], recipe.blocks, recipe.halo, recipe.noise
        self.network = UNet(inputs + 2 * self.channels * recipe.local, 2 * self.channels, *shape)
        self.register_buffer("constants", torch.zeros(2, self.grid.cells))
        self._suns: dict[Calendar, Sun] = {}

    def set_constants(self) -> None:
        """The land fraction, and the surface's height in units of 3 km."""
        self.constants[0] = 2 * geography.land_fraction(self.grid) - 1
        self.constants[1] = geography.embedded("surface", "height", self.grid) / 3000

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """What a call from `time` needs that is the same for all members, each with a batch axis of one."""
        sun = self._suns.get(calendar) or self._suns.setdefault(calendar, Sun(self.grid, calendar))
        phases = [self.phase(calendar, time, k) for k in (-1, 0, 1, 2)]
        out = {"centre": torch.stack([self.centre_at(phase) for phase in phases])}
        light = torch.stack([sun.instant(calendar.add(time, self.recipe.frame, -1)), sun.instant(time)])
        maps = [to_device(light * (4 / SOLAR_CONSTANT) - 1, self.wet.device), self.constants]
        if self.recipe.seasons:
            maps.append(self.background(out["centre"][2]))
        if self.recipe.local:
            damping, pace = torch.stack([self.local_at(phase) for phase in phases[2:]], 1)
            maps += [2 * damping[0] - 1, pace[0]]
            pace[1] = pace[1].hypot(damping[1] * pace[0])
            out |= {"damping": damping.cumprod(0), "pace": pace * self.tendency}
        return {key: x[None] for key, x in (out | {"maps": torch.cat(maps)}).items()}

    def forward(self, state: Tensor, forcing: Tensor, season: Tensors, z: Tensor) -> Tensor:
        """The next two frames, each a residual on the matching frame of `state`, or with `local` on its latest."""
        split, batch, centre = self.channels, len(state), season["centre"]
        anomaly = state - centre[:, :2, :split]
        parts = [
            (anomaly / self.scale[:split]).flatten(1, 2),
            season["maps"].expand(batch, -1, -1),
            ((forcing - centre[:, 2:, split:]) / self.scale[split:]).flatten(1, 2),
            self.embedding.expand(batch, -1, -1),
        ]
        if self.recipe.seasons:  # Anomalies hide how near the water is to freezing, or the ice to vanishing.
            parts.append(2 * torch.exp((self.floor - state[:, 1]).clamp(max=0) / self.scale[:split]))
        change = transposed(self.network(transposed(torch.cat(parts, 1)), z)).view(state.shape)
        kept = anomaly[:, 1:] * season["damping"] if self.recipe.local else anomaly
        ahead = torch.addcmul(kept, change.float(), season.get("pace", self.tendency)).add_(centre[:, 2:, :split])
        return self.fill(ahead.clamp(*self.limits))


def transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous()
