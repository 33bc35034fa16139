"""From the reference ensemble to the one that is reported. This is where members are coupled."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from esmcomponents.ocean.oceanflow.emulator import QUICK, Emulator
from esmcomponents.ocean.oceanflow.patterns import over_grid
from esmdriver.component import Tensors

UPDATES = 2
START = 0.3  # Sigma 0: the size of the first residuals.
RESIDUAL_BOUND = 20.0  # In the season's unit.
DEPARTURE_BOUND = 5.0  # In standard deviations of the normalised field.
FLOOR = 0.8  # Rho: the least share of the reference's spread that a channel keeps.


class Members(Protocol):
    """The ensemble, of which this process may hold only a part."""

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        """The `mean`, `min` or `max` over all members, with a batch axis of one."""

    def each(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        """`function(*own, *shared)`, which treats each member alone."""


class Transport:
    """Between the calls of `each` there is only arithmetic whose bits do not depend on an element's place."""

    def __init__(self, emulator: Emulator, members: Members, season: Tensors, outer: Tensor) -> None:
        self._emulator, self._members, self._season, self._outer = emulator, members, season, outer

    def centred(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the departures from it."""
        (mean,) = self._members.reduce(x, "mean")
        return mean, x - mean

    def deviation(self, departures: Tensor) -> Tensor:
        return (self._members.reduce(departures * departures, "mean")[0] + 1e-20).sqrt()

    def anchor(self, before: Tensor, after: Tensor) -> dict[str, Tensor]:
        mean, departures = self.centred(after)
        given = self._members.reduce(before, "mean")[0], mean, self.deviation(departures)
        return self._emulator.anchor(*given, self._outer, self._season)

    def noise(self, normal: Tensor) -> Tensor:
        """Smooth patterns. They are centred over the members, and then each is normalised."""
        return self._members.each(self._emulator.pattern, [self.centred(normal)[1]])

    def velocity(self, residuals: Tensor, before: Tensor, embedding: Tensor, time: Tensor) -> Tensor:
        mean, departures = self.centred(residuals)
        summaries = mean, self.deviation(departures), self._members.reduce(departures.abs(), "mean")[0]
        del departures
        prepared = self._emulator.prepare_velocity(summaries, self._outer, embedding, time)
        return self._members.each(self._emulator.flow, [residuals, before], self._season, prepared)

    def residuals(self, noise: Tensor, before: Tensor, centre: Tensors) -> Tensor:
        """Equation 7, and then the centring, smoothing and calibration of equation 48."""
        emulator, z = self._emulator, START * noise
        for k in range(UPDATES):
            time = torch.full((), (k + 0.5) / UPDATES, device=z.device)
            z = (z + self.velocity(z, before, centre["embedding"], time) / UPDATES).clamp(
                -RESIDUAL_BOUND, RESIDUAL_BOUND
            )
        z = self._members.each(emulator.smooth, [self.centred(z)[1]])
        blend = torch.sigmoid(QUICK * emulator.blend)
        return z * ((1 - blend + blend * centre["size"] / (self.deviation(z) + 1e-3)) * emulator.unit(self._season))

    def members(self, anchor: Tensor, reference: Tensor, residuals: Tensor) -> Tensor:
        """Adds the reference's departures and the residuals to the anchor, which stays the mean.

        In a cell where a member would pass a physical bound, all the departures shrink alike.
        """
        _, departures = self.centred((reference + residuals).clamp(-DEPARTURE_BOUND, DEPARTURE_BOUND))
        least, own = (over_grid(self.deviation(x) ** 2).sqrt() for x in (reference, departures))
        departures = departures * (FLOOR * least / own).clamp(min=1)
        with torch.no_grad():
            low, high = self._members.reduce(departures, "min", "max")
            down = (anchor - self._season["low"]) / (-low).clamp(min=1e-20)
            share = torch.minimum(down, (self._season["high"] - anchor) / high.clamp(min=1e-20)).clamp(0, 1)
        return anchor + self.centred(departures * share)[1]

    def __call__(self, before: Tensor, after: Tensor, normal: Tensor) -> Tensor:
        centre = self.anchor(before, after)
        residuals = self.residuals(self.noise(normal), before, centre)
        return self.members(centre["anchor"], self.centred(after)[1], residuals)
