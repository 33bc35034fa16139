"""One call of the emulator, from physical fields to physical fields. Training and inference both use it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmcomponents import geography
from esmcomponents.ocean.dlesym.network import UNet
from esmcomponents.ocean.dlesym.noise_maps import noise_maps, values_needed
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.seasons import SOLAR_CONSTANT, Sun
from esmdriver.clock import Calendar
from esmdriver.component import Tensors
from esmdriver.grids.shapes import Healpix
from esmkernels.transfer import to_device


class Emulator(Channels):
    """The whole DLESyM-Ocean model: the U-Net, with the paper's inputs and its residual outputs.

    States are two frames, as `(batch, 2, channel, cell)`. The recipe's `seasons`, `local`, `embedding` and
    `noise_maps` are ours.
    """

    LAG = 2

    recipe: Recipe
    constants: Tensor

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        inputs = 2 * self.rows + 4 + recipe.embedding  # The 4 are two frames of insolation, and the constants.
        if recipe.seasons:
            inputs += self.rows + self.channels
        if recipe.local:
            inputs += 2 * self.channels
        inputs += len(recipe.noise_maps)
        self.noise_size = recipe.noise + values_needed(recipe.noise_maps)  # The random values in one call.
        assert isinstance(self.grid, Healpix)
        self._nside = self.grid.nside
        self.network = UNet(
            inputs,
            outputs=2 * self.channels,
            widths=recipe.widths,
            dilations=recipe.dilations or [],
            blocks=recipe.blocks,
            halo=recipe.halo,
            noise=recipe.noise,
        )
        self.register_buffer("constants", torch.zeros(2, self.grid.cells))
        self._suns: dict[Calendar, Sun] = {}

    def set_constants(self) -> None:
        """Fills the two constant inputs: the land fraction, and the surface's height in units of 3 km."""
        self.constants[0] = 2 * geography.land_fraction(self.grid) - 1
        self.constants[1] = geography.embedded("surface", "height", self.grid) / 3000

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """Returns what a call from `time` needs that depends only on its date, each with a batch axis of one.

        `means` are those of the two given and the two predicted frames, and `maps` are inputs. With `local` there are
        also the `damping` and the `tendency_std` of each predicted frame.
        """
        phases = [self.phase(calendar, time, k) for k in (-1, 0, 1, 2)]
        season = {"means": torch.stack([self.mean_at(phase) for phase in phases])}
        maps = [self._insolation(calendar, time), self.constants]
        if self.recipe.seasons:
            maps.append(self.mean_as_input(season["means"][2]))
        if self.recipe.local:
            damping, local_std = torch.stack([self.local_at(phase) for phase in phases[2:]], 1)
            maps += [2 * damping[0] - 1, local_std[0]]
            local_std[1] = local_std[1].hypot(damping[1] * local_std[0])  # The first frame's change persists too.
            season["damping"] = damping.cumprod(0)
            season["tendency_std"] = local_std * self.tendency_std
        season["maps"] = torch.cat(maps)
        return {key: x[None] for key, x in season.items()}

    def _insolation(self, calendar: Calendar, time: int) -> Tensor:
        """The sunlight at the two given frames, normalised."""
        if calendar not in self._suns:
            self._suns[calendar] = Sun(self.grid, calendar)
        sun = self._suns[calendar]
        earlier = calendar.add(time, self.recipe.frame, -1)
        light = torch.stack([sun.instant(earlier), sun.instant(time)])
        return to_device(light * (4 / SOLAR_CONSTANT) - 1, self.wet.device)

    def forward(self, state: Tensor, forcing: Tensor, season: Tensors, z: Tensor) -> Tensor:
        """Returns the next two frames, for `noise_size` standard normal values `z`.

        Each is a residual on the matching frame of `state` or, with `local`, on the damped latest frame.
        """
        batch = len(state)
        state_means = season["means"][:, :, : self.channels]
        forcing_means = season["means"][:, 2:, self.channels :]
        anomaly = state - state_means[:, :2]
        inputs = [
            (anomaly / self.state_std).flatten(1, 2),
            season["maps"].expand(batch, -1, -1),
            ((forcing - forcing_means) / self.forcing_std).flatten(1, 2),
            self.embedding.expand(batch, -1, -1),
        ]
        if self.recipe.seasons:  # Anomalies hide how near the water is to freezing, or the ice to vanishing.
            inputs.append(2 * torch.exp((self.floor - state[:, 1]).clamp(max=0) / self.state_std))
        if self.recipe.noise_maps:
            z, for_maps = z.tensor_split([self.recipe.noise], 1)
            inputs.append(noise_maps(for_maps, self.recipe.noise_maps, self._nside, self.recipe.halo))
            z = z.contiguous()

        change = self.network(torch.cat(inputs, 1).mT.contiguous(), z)  # It has the channels last.
        change = change.mT.contiguous().view(state.shape)

        persisted = anomaly[:, 1:] * season["damping"] if self.recipe.local else anomaly
        tendency_std = season.get("tendency_std", self.tendency_std)
        predicted = torch.addcmul(persisted, change.float(), tendency_std).add_(state_means[:, 2:])
        return self.fill(predicted.clamp(*self.limits))
