"""PhyOceanCast's conditioning, its denoiser and its step. Fields are normalised, `(batch, row, column, channel)`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.inflation import inflated
from esmcomponents.ocean.emulation.latlon import LatLonChannels, bounded, joined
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
SPREAD_BOUNDS = (0.01, 2.0)  # In the season's pace.
RESIDUAL_BOUND = 4.0  # In that spread.


class Emulator(LatLonChannels):
    """The next frame is `mean + spread * residual`, and the residual is what diffuses.

    The mean is the latest frame and the spread that of a change, unless with `guess` the features predict both.
    """

    recipe: Recipe
    places: Tensor
    sigmas: Tensor

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        count, width, self.maps = self.channels, recipe.features, self.maps + 7
        self.enter_shared = Dense(self.maps + recipe.embedding + self.rows - count, width)
        self.enter, self.refine = Dense(2 * count + self.hints, width), Dense(width, width, width)
        levels = [field.levels for field in fields]
        self.graph = GraphModule(recipe.graph, self.grid, levels, width) if recipe.graph.enabled else None
        self.physics = PhysicsModule(recipe.physics, self.grid, fields, width) if recipe.physics.enabled else None
        self.guess = Dense(width, width, 3 * count, zero=True) if recipe.guess else None
        self.network = UNet(recipe, count)
        self.register_buffer("places", self.to_grid(torch.tensor(self.grid.xyz.T, dtype=torch.float32)[None]), False)
        self.register_buffer("sigmas", torch.tensor(diffusion.levels(recipe.sampler)), False)

    def season(self, calendar: Calendar, time: int) -> dict[str, Tensor]:
        """The maps also say where each cell is, and when in the year each frame is."""
        season, turns = super().season(calendar, time), [2 * math.pi * self.phase(calendar, time, k) for k in (-1, 0)]
        dates = torch.tensor([wave(turn) for turn in turns for wave in (math.sin, math.cos)])
        dates = to_device(dates, self.places.device)
        return season | {"maps": joined(season["maps"], self.places, dates.expand(1, *self.grid.shape, -1))}

    def prepare(self, forcing: Tensors, season: Tensors) -> Tensor:
        """The part of the features that does not depend on the ocean."""
        return self.enter_shared(self.surroundings(forcing, season))

    def condition(self, frames: Tensor, season: Tensors, prepared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the mean and the spread, from two frames. None of them depends on the noise."""
        earlier, latest = frames.unbind(1)
        change = (latest - earlier) * (self.scale[: self.channels] / self.tendency).T
        features = self.enter(self.with_hints(latest, season), change, skip=prepared).float()
        features = self.refine(features, skip=features)
        for module in filter(None, (self.graph, self.physics)):
            features = module(frames, features)
        mean, pace = latest * season["damping"], season["pace"]
        if not self.guess:
            return features, mean, pace
        shift, gain, spread = self.guess(features).float().chunk(3, -1)
        mean = bounded(torch.addcmul(mean, torch.addcmul(shift, gain, latest), pace), season)
        return features, mean, (functional.softplus(spread) + SPREAD_BOUNDS[0]).clamp(max=SPREAD_BOUNDS[1]) * pace

    def denoise(self, noisy: Tensor, sigma: Tensor, features: Tensor, modulation: Sequence[Tensor]) -> Tensor:
        """EDM's preconditioning, for residuals of unit variance. The gains of both paths also learn from the noise."""
        sigma, (gain, direct) = sigma[:, None, None, None], (x[:, None, None] for x in modulation[-2:])
        inward = (1 + sigma * sigma).rsqrt()
        given = noisy * (inward * self.sea)
        made = self.network(given, features, iter(modulation))
        return (made * (sigma * inward * (1 + gain))).addcmul_(given, inward * (1 + sigma * direct))

    def advance(self, frames: Tensor, season: Tensors, prepared: Tensor, *normal: Tensor) -> Tensor:
        """The next frame, from the noise of one draw, or with inflation of two."""
        features, mean, spread = self.condition(frames, season, prepared)
        features, modulations = self.network.enter_features(features), self.network.modulations(self.sigmas)

        def denoise(noisy: Tensor, k: int) -> Tensor:
            clean = self.denoise(noisy, self.sigmas[k : k + 1], features, [x[k : k + 1] for x in modulations])
            return clean.clamp_(-RESIDUAL_BOUND, RESIDUAL_BOUND) if self.guess else clean

        levels = diffusion.levels(self.recipe.sampler)
        draws = [torch.addcmul(mean, diffusion.solve(denoise, noise, levels), spread) for noise in normal]
        if len(draws) == 1:
            return draws[0]
        return inflated([bounded(draw, season) for draw in draws], self.inflation, season["low"], season["high"])
