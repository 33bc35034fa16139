"""OceanFlow's networks, and what each does for one member. All fields are normalised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.latlon import LatLonChannels, join_channels
from esmcomponents.ocean.oceanflow.operator import Operator
from esmcomponents.ocean.oceanflow.patterns import Perlin, ValueNoise, grid_sum, smoothing
from esmcomponents.ocean.oceanflow.recipe import Recipe
from esmdriver.component import Tensors
from esmkernels.axial import Axial
from esmkernels.layers import Dense

CORRECTION_BOUND = 0.25  # On the anchor's correction, in standard deviations of the field.
CARRY_OVER = 2 - math.sqrt(3)  # The means of a random walk change by e(t) plus this times e(t - 1).
HARMONICS = 4  # Of the flow's time.
SCALAR_GAIN = 10  # Learned scalars are held this much smaller than they act, so they learn as fast as the networks.


@dataclass(frozen=True)
class Anchor:
    """What the anchor's network makes of the reference ensemble."""

    mean: Tensor  # The anchor itself, which becomes the mean of the reported ensemble.
    spread: Tensor  # The spread that the residuals should have, in the `residual_unit`.
    embedding: Tensor  # A summary of the whole globe, for the flow's context.


class Emulator(LatLonChannels):
    """The whole OceanFlow model: the reference operator, the anchor's network, and the flow's velocity operator.

    Its methods act on each member alone. `Transport` joins them into the part that couples the members.
    """

    STORED_NAMES = LatLonChannels.STORED_NAMES | {
        "anchor_in": "centre_in",
        "anchor_near": "centre_near",
        "anchor_out": "centre_out",
    }

    recipe: Recipe

    def __init__(self, recipe: Recipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__(recipe, fields, forcing)
        channels = self.channels
        state = self.state_channels
        external = self.map_channels + recipe.embedding + 2 * (self.rows - channels)

        self.reference = Operator(
            recipe,
            recipe.reference,
            own=state,
            shared=external,
            outputs=channels,
            response=1.0 if recipe.state_response == "learned" else None,
            factorized=recipe.factorized,
        )
        self.static = nn.Parameter(torch.randn(1, recipe.context))  # The reference's context vector.
        self.log_error = nn.Parameter(torch.zeros(channels))
        self.log_amplitude = nn.Parameter(torch.zeros(()))

        width = recipe.response
        self.anchor_in = Dense(state + 2 * channels + external, width)
        self.anchor_near = Axial(width, recipe.kernel, activated=True)
        self.anchor_out = Dense(width, width, 2 * channels, zero=True)

        self.embed = nn.Sequential(
            nn.Linear(width + 2 * HARMONICS, recipe.context), nn.GELU(), nn.Linear(recipe.context, recipe.context)
        )
        self.summarise = Dense(3 * channels, channels)
        self.velocity = Operator(
            recipe,
            recipe.velocity,
            own=channels + state,
            shared=3 * channels + external,
            outputs=channels,
            response=0.0,
        )
        self.blend = nn.Parameter(torch.zeros(()))  # How far residuals are rescaled to the anchor's spread, as a logit.

        self.noise = (Perlin if recipe.noise == "perlin" else ValueNoise)(self.grid, recipe.lattice)
        self._smoothing = smoothing(self.grid)

    @property
    def error(self) -> Tensor:
        """The reference's RMS error in one step, for each channel, in the season's `tendency_std`."""
        return (SCALAR_GAIN * self.log_error).exp()

    @property
    def amplitude(self) -> Tensor:
        """The size of the reference's perturbations, in the `residual_unit`."""
        return (SCALAR_GAIN * self.log_amplitude).exp()

    def residual_unit(self, season: Tensors) -> Tensor:
        """Returns the unit of perturbations and of the flow's residuals: the reference's usual error, inflated."""
        return season["tendency_std"] * (self.inflation * self.error.detach())

    def smooth(self, x: Tensor) -> Tensor:
        """Smooths over each cell's nearest neighbours."""
        return self._smoothing.apply_channels_last(x.flatten(1, 2)).view(x.shape)

    def pattern(self, normal: Tensor) -> Tensor:
        """Turns standard normal values into smooth noise with an RMS of one over the sea."""
        return self.noise(normal, self.sea)

    def perturbed(self, state: Tensor, normal: Tensor, season: Tensors) -> Tensor:
        """Adds smooth noise to a state (equation 42). Near a bound both signs are cut alike, so that the mean stays."""
        room = torch.minimum(state - season["start_low"], season["start_high"] - state).clamp(min=0)
        perturbation = self.pattern(normal) * (self.amplitude * self.residual_unit(season))
        return state + perturbation.clamp(-room, room)

    def carry_over(self, after: Tensor, perturbation: Tensor, season: Tensors) -> Tensor:
        """Returns the next step's state, with `renew`. A frame's mean shows only a part of what happened within it."""
        share = CARRY_OVER if self.fields[0].mean else 0.0
        room = torch.minimum(after - season["low"], season["high"] - after).clamp(min=0)
        return after + (share * perturbation).clamp(-room, room)

    def prepare_reference(self, external: Tensor) -> Tensors:
        """Does the part of the reference's work that depends only on the `external_inputs`."""
        return self.reference.prepare(external, self.static)

    def advance(self, state: Tensor, season: Tensors, prepared: Tensors) -> Tensor:
        """Returns the next frame of the deterministic reference."""
        result = self.reference(self.state_inputs(state, season), **prepared)
        if self.recipe.state_response == "none":  # It is the next frame itself, and otherwise the change.
            return self.bounded(result * self.sea, season)
        return self.bounded(torch.addcmul(state * season["damping"], result, season["tendency_std"]), season)

    def anchor(self, before: Tensor, after: Tensor, spread: Tensor, external: Tensor, season: Tensors) -> Anchor:
        """Returns the anchor (equation 3), from the reference ensemble's means before and after, and its spread."""
        change = in_units(after - before * season["damping"], season["tendency_std"])
        spread = in_units(spread, self.residual_unit(season))
        unit = season["tendency_std"] * self.error.detach()  # The correction moves the mean, so it is not inflated.
        hidden = self.anchor_in(join_channels(self.state_inputs(before, season), change, spread, external))
        hidden = self.anchor_near(hidden)
        correction, raw_spread = self.anchor_out(hidden).float().chunk(2, -1)

        def without_global_mean(x: Tensor) -> Tensor:
            """Takes out each channel's mean, from each cell in proportion to its unit."""
            return x - unit * (grid_sum(x) / grid_sum(unit).clamp(min=1e-30))

        correction = without_global_mean(correction * unit)
        correction = without_global_mean(CORRECTION_BOUND * torch.tanh(correction / CORRECTION_BOUND))
        return Anchor(
            mean=self.bounded(after + correction if self.recipe.anchored else after, season),
            spread=nn.functional.softplus(raw_spread - 1) * self.sea,
            embedding=hidden.float().mean((1, 2)),
        )

    def prepare_velocity(
        self, summaries: Sequence[Tensor], external: Tensor, embedding: Tensor, time: Tensor
    ) -> Tensors:
        """Does the part of the velocity's work that all members share.

        `summaries` are the residuals' mean, standard deviation and mean absolute deviation over the ensemble.
        """
        angles = math.pi * time * torch.arange(1, HARMONICS + 1, device=time.device)[None]
        context = self.embed(torch.cat([embedding, angles.sin(), angles.cos()], 1))
        mean, std, _ = summaries
        shared = join_channels(mean, std, self.summarise(join_channels(*summaries)), external)
        return self.velocity.prepare(shared, context)

    def flow(self, residual: Tensor, before: Tensor, season: Tensors, prepared: Tensors) -> Tensor:
        """Returns the velocity of a member's residual."""
        return self.velocity(join_channels(residual, self.state_inputs(before, season)), **prepared) * self.sea


def in_units(x: Tensor, unit: Tensor) -> Tensor:
    """Divides by the unit. The quotient is bounded, for the places where a field hardly varies."""
    return (x / unit.clamp(min=1e-12)).clamp(-10, 10)
