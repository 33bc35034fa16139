"""OceanFlow's networks, and what each does for one member. All fields are normalised."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.latlon import LatLonChannels, bounded, joined
from esmcomponents.ocean.oceanflow.operator import Operator
from esmcomponents.ocean.oceanflow.patterns import Perlin, over_grid, smoothing
from esmcomponents.ocean.oceanflow.recipe import Recipe
from esmdriver.component import Tensors
from esmkernels.axial import Axial
from esmkernels.layers import Dense

CORRECTION = 0.25  # The bound on the anchor's correction.
AFTERMATH = 2 - math.sqrt(3)  # The means of a random walk change by e(t) plus this times e(t - 1).
HARMONICS = 4  # Of the flow's time.
QUICK = 10  # The scalars below are held this much smaller than they act, so that they learn as fast as the networks.


class Emulator(LatLonChannels):
    """`error` is the reference's RMS error in one step, for each channel, in the season's `pace`.

    Their product is the `unit` of perturbations and of the flow's residuals.
    """

    recipe: Recipe

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        count, width, own = self.channels, recipe.response, self.channels + self.hints
        outer = self.maps + recipe.embedding + 2 * (self.rows - count)
        self.reference = Operator(recipe, recipe.reference, own, outer, count, 1.0)
        self.static = nn.Parameter(torch.randn(1, recipe.context))
        self.log_error = nn.Parameter(torch.zeros(count))
        self.log_amplitude = nn.Parameter(torch.zeros(()))
        self.centre_in, self.centre_near = Dense(own + 2 * count + outer, width), Axial(width, recipe.kernel, 1, True)
        self.centre_out = Dense(width, width, 2 * count, zero=True)
        self.embed = nn.Sequential(
            nn.Linear(width + 2 * HARMONICS, recipe.context), nn.GELU(), nn.Linear(recipe.context, recipe.context)
        )
        self.summarise = Dense(3 * count, count)
        self.velocity = Operator(recipe, recipe.velocity, count + own, 3 * count + outer, count, 0.0)
        self.blend = nn.Parameter(torch.zeros(()))
        self.perlin, self._smoothing = Perlin(self.grid, recipe.lattice), smoothing(self.grid)

    @property
    def error(self) -> Tensor:
        return (QUICK * self.log_error).exp()

    @property
    def amplitude(self) -> Tensor:
        return (QUICK * self.log_amplitude).exp()

    def unit(self, season: Tensors) -> Tensor:
        return season["pace"] * (self.inflation * self.error.detach())

    def smooth(self, x: Tensor) -> Tensor:
        return self._smoothing.mix(x.flatten(1, 2)).view(x.shape)

    def pattern(self, normal: Tensor) -> Tensor:
        return self.perlin(normal, self.sea)

    def perturbed(self, state: Tensor, normal: Tensor, season: Tensors) -> Tensor:
        """Equation 42. Near a bound both signs are cut alike, so that the mean stays."""
        room = torch.minimum(state - season["least"], season["most"] - state).clamp(min=0)
        return state + (self.pattern(normal) * (self.amplitude * self.unit(season))).clamp(-room, room)

    def carried(self, after: Tensor, perturbation: Tensor, season: Tensors) -> Tensor:
        """The next step's state, with `renew`. A frame's mean shows only a part of what happened within it."""
        room = torch.minimum(after - season["low"], season["high"] - after).clamp(min=0)
        return after + (AFTERMATH * self.fields[0].mean * perturbation).clamp(-room, room)

    def prepare(self, forcing: Tensors, season: Tensors) -> Tensors:
        return self.reference.prepare(self.surroundings(forcing, season), self.static)

    def advance(self, state: Tensor, season: Tensors, prepared: Tensors) -> Tensor:
        """The deterministic reference."""
        change = self.reference(self.with_hints(state, season), **prepared)
        return bounded(torch.addcmul(state * season["damping"], change, season["pace"]), season)

    def anchor(
        self, before: Tensor, after: Tensor, spread: Tensor, outer: Tensor, season: Tensors
    ) -> dict[str, Tensor]:
        """From the reference ensemble's means and spread: the anchor (equation 3), a spread map, and an embedding."""
        change = in_units(after - before * season["damping"], season["pace"])
        spread = in_units(spread, self.unit(season))
        unit = season["pace"] * self.error.detach()  # The correction moves the mean, so it is not inflated.
        hidden = self.centre_near(self.centre_in(joined(self.with_hints(before, season), change, spread, outer)))
        correction, size = self.centre_out(hidden).float().chunk(2, -1)

        def level(x: Tensor) -> Tensor:
            """Takes out each channel's mean, from each cell in proportion to its unit."""
            return x - unit * (over_grid(x) / over_grid(unit).clamp(min=1e-30))

        anchor = bounded(after + level(CORRECTION * torch.tanh(level(correction * unit) / CORRECTION)), season)
        size = nn.functional.softplus(size - 1) * self.sea
        return {"anchor": anchor, "size": size, "embedding": hidden.float().mean((1, 2))}

    def prepare_velocity(self, summaries: Sequence[Tensor], outer: Tensor, embedding: Tensor, time: Tensor) -> Tensors:
        """`summaries` are the residuals' mean, standard deviation and mean absolute deviation."""
        angles = math.pi * time * torch.arange(1, HARMONICS + 1, device=time.device)[None]
        context = self.embed(torch.cat([embedding, angles.sin(), angles.cos()], 1))
        return self.velocity.prepare(joined(*summaries[:2], self.summarise(joined(*summaries)), outer), context)

    def flow(self, residual: Tensor, before: Tensor, season: Tensors, prepared: Tensors) -> Tensor:
        """A residual's velocity."""
        return self.velocity(joined(residual, self.with_hints(before, season)), **prepared) * self.sea


def in_units(x: Tensor, unit: Tensor) -> Tensor:
    """Where a field hardly varies, the quotient is kept within reason."""
    return (x / unit.clamp(min=1e-12)).clamp(-10, 10)
