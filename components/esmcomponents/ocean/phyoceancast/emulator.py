"""PhyOceanCast's conditioning, its denoiser and its step. Fields are normalised, `(batch, row, column, channel)`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.inflation import inflated
from esmcomponents.ocean.emulation.latlon import LatLonChannels, join_channels
from esmcomponents.ocean.phyoceancast import diffusion
from esmcomponents.ocean.phyoceancast.denoiser import UNet
from esmcomponents.ocean.phyoceancast.graph import GraphModule
from esmcomponents.ocean.phyoceancast.physics import PhysicsModule
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmdriver.clock import Calendar
from esmdriver.component import Tensors
from esmkernels.layers import Dense
from esmkernels.transfer import to_device

# A guess's spread and the residual multiply, so without bounds a large draw can feed on itself.
SPREAD_BOUNDS = (0.01, 2.0)  # In the season's `tendency_std`.
RESIDUAL_BOUND = 4.0  # In that spread.
PLACE_AND_DATE_MAPS = 7  # A cell's three coordinates, and a sine and a cosine for each given frame.


class Emulator(LatLonChannels):
    """The whole PhyOceanCast model: the graph and physics modules make features, which condition a diffusion model.

    The next frame is `mean + spread * residual`, and the residual is what diffuses. The mean is the latest frame and
    the spread that of a change, unless with `guess`, which is ours, the features predict both.
    """

    recipe: Recipe
    positions: Tensor
    sigmas: Tensor

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        channels = self.channels
        width = recipe.features
        levels = [field.levels for field in fields]
        self.map_channels += PLACE_AND_DATE_MAPS
        self.enter_shared = Dense(self.map_channels + recipe.embedding + self.rows - channels, width)
        self.enter = Dense(self.state_channels + channels, width)
        self.refine = Dense(width, width, width)
        self.graph = GraphModule(recipe.graph, self.grid, levels, width) if recipe.graph.enabled else None
        self.physics = PhysicsModule(recipe.physics, self.grid, fields, width) if recipe.physics.enabled else None
        self.guess = Dense(width, width, 3 * channels, zero=True) if recipe.guess else None
        self.network = UNet(recipe, channels)
        xyz = torch.tensor(self.grid.xyz.T, dtype=torch.float32)
        self.register_buffer("positions", self.to_grid(xyz[None]), persistent=False)
        self.register_buffer("sigmas", torch.tensor(diffusion.levels(recipe.sampler)), persistent=False)

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """Returns the season, with maps that also say where each cell is, and when in the year each frame is."""
        season = super().season(calendar, time)
        angles = [2 * math.pi * self.phase(calendar, time, k) for k in (-1, 0)]
        dates = torch.tensor([wave(angle) for angle in angles for wave in (math.sin, math.cos)])
        date_maps = to_device(dates, self.positions.device).expand(1, *self.grid.shape, -1)
        season["maps"] = join_channels(season["maps"], self.positions, date_maps)
        return season

    def prepare(self, forcing: Tensors, season: Tensors) -> Tensor:
        """Returns the part of the features that does not depend on the ocean."""
        return self.enter_shared(self.external_inputs(forcing, season))

    def condition(self, frames: Tensor, season: Tensors, prepared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the features, the mean and the spread, from two frames. None of them depends on the noise."""
        earlier, latest = frames.unbind(1)
        change = (latest - earlier) * (self.state_std / self.tendency_std).T
        features = self.enter(self.state_inputs(latest, season), change, skip=prepared).float()
        features = self.refine(features, skip=features)
        if self.graph:
            features = self.graph(frames, features)
        if self.physics:
            features = self.physics(frames, features)

        mean = latest * season["damping"]
        tendency_std = season["tendency_std"]
        if not self.guess:
            return features, mean, tendency_std
        shift, gain, spread = self.guess(features).float().chunk(3, -1)
        mean = self.bounded(torch.addcmul(mean, torch.addcmul(shift, gain, latest), tendency_std), season)
        least, most = SPREAD_BOUNDS
        spread = (functional.softplus(spread) + least).clamp(max=most) * tendency_std
        return features, mean, spread

    def denoise(self, noisy: Tensor, sigma: Tensor, features: Tensor, modulation: Sequence[Tensor]) -> Tensor:
        """Estimates the clean residual, with EDM's preconditioning for data of unit variance.

        EDM's c_out and c_skip each get a learned correction, which depends on the level of noise.
        """
        sigma = sigma[:, None, None, None]
        output_gain, skip_gain = (x[:, None, None] for x in modulation[-2:])
        c_in = (1 + sigma * sigma).rsqrt()
        scaled = noisy * (c_in * self.sea)
        output = self.network(scaled, features, iter(modulation))
        c_out = sigma * c_in * (1 + output_gain)
        return (output * c_out).addcmul_(scaled, c_in * (1 + sigma * skip_gain))

    def advance(self, frames: Tensor, season: Tensors, prepared: Tensor, *normal: Tensor) -> Tensor:
        """Draws the next frame, from the noise of one draw or, with inflation, of two."""
        features, mean, spread = self.condition(frames, season, prepared)
        features = self.network.enter_features(features)
        modulations = self.network.modulations(self.sigmas)

        def denoise(noisy: Tensor, k: int) -> Tensor:
            level = slice(k, k + 1)
            clean = self.denoise(noisy, self.sigmas[level], features, [x[level] for x in modulations])
            return clean.clamp_(-RESIDUAL_BOUND, RESIDUAL_BOUND) if self.guess else clean

        levels = diffusion.levels(self.recipe.sampler)
        draws = [torch.addcmul(mean, diffusion.solve(denoise, noise, levels), spread) for noise in normal]
        if len(draws) == 1:
            return draws[0]
        return inflated([self.bounded(draw, season) for draw in draws], self.inflation, season["low"], season["high"])
