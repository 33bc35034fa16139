"""From the reference ensemble to the one that is reported. This is where members are coupled."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from esmcomponents.ocean.oceanflow.emulator import SCALAR_GAIN, Anchor, Emulator
from esmcomponents.ocean.oceanflow.patterns import grid_sum
from esmdriver.component import Tensors

FLOW_STEPS = 2  # Euler steps that integrate the flow.
INITIAL_STD = 0.3  # Sigma 0: the size of the first residuals.
RESIDUAL_BOUND = 20.0  # In the emulator's `residual_unit`.
DEPARTURE_BOUND = 5.0  # In standard deviations of the normalised field.
SPREAD_FLOOR = 0.8  # Rho: the least share of the reference's spread that a channel keeps.


class Members(Protocol):
    """The ensemble, of which this process may hold only a part."""

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        """Returns the `mean`, `min` or `max` over all members, each with a batch axis of one."""

    def map(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        """Returns `function(*own, *shared)`, for a function that treats each member alone."""


class Transport:
    """The paper's residual flow, which reshapes the reference ensemble about the anchor.

    Between the calls of `Members.map` there is only arithmetic whose bits do not depend on an element's place.
    """

    def __init__(self, emulator: Emulator, members: Members, season: Tensors, external: Tensor) -> None:
        self._emulator = emulator
        self._members = members
        self._season = season
        self._external = external

    def __call__(self, before: Tensor, after: Tensor, normal: Tensor) -> Tensor:
        """Returns the reported members, from the reference members before and after the step."""
        anchor = self.anchor(before, after)
        residuals = self.residuals(self.noise(normal), before, anchor)
        return self.assemble(anchor.mean, self.departures(after), residuals)

    def mean(self, x: Tensor) -> Tensor:
        """Returns the ensemble mean."""
        (mean,) = self._members.reduce(x, "mean")
        return mean

    def departures(self, x: Tensor) -> Tensor:
        """Returns each member's departure from the ensemble mean."""
        return x - self.mean(x)

    def std(self, departures: Tensor) -> Tensor:
        """Returns the ensemble's standard deviation, from its departures."""
        return (self.mean(departures * departures) + 1e-20).sqrt()

    def anchor(self, before: Tensor, after: Tensor) -> Anchor:
        """Returns the anchor for these reference members."""
        mean_after = self.mean(after)
        mean_before = self.mean(before)
        spread = self.std(after - mean_after)
        return self._emulator.anchor(mean_before, mean_after, spread, self._external, self._season)

    def noise(self, normal: Tensor) -> Tensor:
        """Returns a smooth pattern for each member. They are centred over the members, and then each is normalised."""
        return self._members.map(self._emulator.pattern, [self.departures(normal)])

    def velocity(self, residuals: Tensor, before: Tensor, embedding: Tensor, time: Tensor) -> Tensor:
        """Returns the velocity of each member's residual, which depends on summaries of them all."""
        mean = self.mean(residuals)
        departures = residuals - mean
        summaries = [mean, self.std(departures), self.mean(departures.abs())]
        del departures
        prepared = self._emulator.prepare_velocity(summaries, self._external, embedding, time)
        return self._members.map(self._emulator.flow, [residuals, before], self._season, prepared)

    def residuals(self, noise: Tensor, before: Tensor, anchor: Anchor) -> Tensor:
        """Integrates the flow (equation 7), and then centres, smooths and calibrates its result (equation 48)."""
        emulator = self._emulator
        z = INITIAL_STD * noise
        for k in range(FLOW_STEPS if emulator.recipe.learned_flow else 0):
            time = torch.full((), (k + 0.5) / FLOW_STEPS, device=z.device)
            z = z + self.velocity(z, before, anchor.embedding, time) / FLOW_STEPS
            z = z.clamp(-RESIDUAL_BOUND, RESIDUAL_BOUND)
        anchored = emulator.recipe.anchored
        z = self._members.map(emulator.smooth, [self.departures(z) if anchored else z])
        spread = self.std(z if anchored else self.departures(z))
        blend = torch.sigmoid(SCALAR_GAIN * emulator.blend)
        calibration = 1 - blend + blend * anchor.spread / (spread + 1e-3)
        return z * (calibration * emulator.residual_unit(self._season))

    def assemble(self, mean: Tensor, reference: Tensor, residuals: Tensor) -> Tensor:
        """Adds the reference's departures and the residuals to the anchor's `mean`, which stays the ensemble mean.

        In a cell where a member would pass a physical bound, all the departures shrink alike.
        """
        if not self._emulator.recipe.anchored:  # The residuals then move the mean too.
            mean = self._emulator.bounded(mean + self.mean(residuals), self._season)
        departures = self.departures((reference + residuals).clamp(-DEPARTURE_BOUND, DEPARTURE_BOUND))
        reference_spread = self._global_spread(reference)
        own_spread = self._global_spread(departures)
        departures = departures * (SPREAD_FLOOR * reference_spread / own_spread).clamp(min=1)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._emulator.training):
            lowest, highest = self._members.reduce(departures, "min", "max")
            fits_below = _share_that_fits(-lowest, mean - self._season["low"])
            fits_above = _share_that_fits(highest, self._season["high"] - mean)
            share = torch.minimum(fits_below, fits_above)
        return mean + self.departures(departures * share)

    def _global_spread(self, departures: Tensor) -> Tensor:
        return grid_sum(self.std(departures) ** 2).sqrt()


def _share_that_fits(departure: Tensor, room: Tensor) -> Tensor:
    """Returns a share from 0 to 1. The room is limited first, since an infinite ratio has no derivative."""
    departure = departure.clamp(min=1e-20)
    return room.clamp(min=0).minimum(departure) / departure
