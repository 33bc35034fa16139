"""The column physics of the slab ocean. Fluxes are in W m-2, positive into the ocean.

Every flux is added to exactly one reservoir, or moved between two, so the heat content changes by their sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

DEPTH = (25.0, 75.0, 150.0, 300.0)  # Each layer's middle.
THICKNESS = (50.0, 50.0, 100.0, 200.0)
WATER = 4.09e6  # Heat capacity, J m-3 K-1.
FUSION = 3.06e8  # Of ice, J m-3.
FREEZING = 271.35  # Of sea water, K.
MELTING = 273.15  # Of the ice's surface, K.

STEFAN_BOLTZMANN = 5.670e-8
EMISSIVITY = 0.97
SKY_EMISSIVITY = 0.85
TRANSMISSION = (0.55, 0.35)  # The share of sunlight that reaches the surface, at the equator and at the poles.
WATER_ALBEDO = 0.07
ICE_ALBEDO = 0.68
SENSIBLE = 1.22 * 1005 * 1.2e-3  # Air density x heat capacity x exchange coefficient.
LATENT = 1.22 * 2.5e6 * 1.2e-3  # Air density x latent heat x exchange coefficient.
HUMIDITY = 0.8  # Relative, of the air.

CONDUCTIVITY = 2.0  # Of ice, W m-1 K-1.
SNOW = 0.3  # The metres of ice that insulate as well as its snow.
CLOSING = 0.5  # The ice volume, in metres, at which open water has fallen to 1/e.
BASAL = 120.0  # From the mixed layer to the ice above it, W m-2 K-1.
EXPORT = 0.25 / 3.156e7  # Drift carries off this times the volume squared, in m s-1, which keeps thick ice finite.

MIXING = (3.0, 1.6, 0.8)  # Between layers, W m-2 K-1: a diffusivity of about 3e-5 m2 s-1.
STIRRING = 0.06  # What the wind adds to the first of these, for each m2 s-2.
VENTILATION = 4 * 3.156e7  # Seconds in which the deeper layers relax to their reference.


@dataclass(frozen=True)
class Air:
    """The atmosphere above each cell."""

    temperature: Tensor  # In K.
    wind: Tensor  # The speed, in m s-1.
    sunlight: Tensor  # What reaches the surface, in W m-2.


@dataclass(frozen=True)
class CoupledFlux:
    """An atmosphere's own surface flux, which the sea as a whole must take."""

    flux: Tensor
    weights: Tensor  # Each cell's share of the sea's area.


@dataclass(frozen=True)
class Stepped:
    """The columns after a step, and the fluxes during it."""

    temperature: Tensor
    volume: Tensor
    surface_flux: Tensor
    dynamics_flux: Tensor  # It stands in for ocean and ice dynamics.


def transmission(lat: np.ndarray) -> Tensor:
    """Returns the share of sunlight that reaches the surface at each latitude."""
    return torch.tensor(np.interp(np.sin(np.radians(lat)) ** 2, (0, 1), TRANSMISSION), dtype=torch.float32)


def concentration(volume: Tensor) -> Tensor:
    """Returns the share of a cell that this volume of ice covers."""
    return -torch.expm1(volume / -CLOSING)


def heat_content(temperature: Tensor, volume: Tensor) -> Tensor:
    """Returns a column's heat in J m-2, relative to ice-free water at the freezing point."""
    kelvin_metres = sum((layer - FREEZING) * thickness for layer, thickness in zip(temperature.unbind(-2), THICKNESS))
    return WATER * kelvin_metres - FUSION * volume


def _saturation(temperature: Tensor) -> Tensor:
    """Specific humidity at 1013 hPa, from the Magnus formula."""
    return 3.753e-3 * torch.exp(17.62 * (temperature - MELTING) / (temperature - 30.03).clamp(min=1))


def _longwave(temperature: Tensor) -> Tensor:
    return EMISSIVITY * STEFAN_BOLTZMANN * temperature.square().square()


def surface_fluxes(sst: Tensor, volume: Tensor, air: Air) -> tuple[Tensor, Tensor]:
    """Returns the flux into open water and the flux into ice, by bulk formulas."""
    sky = SKY_EMISSIVITY * _longwave(air.temperature)
    exchange = SENSIBLE * air.wind
    evaporation = LATENT * air.wind * (0.98 * _saturation(sst) - HUMIDITY * _saturation(air.temperature))
    water_radiation = (1 - WATER_ALBEDO) * air.sunlight + sky - _longwave(sst)
    into_water = water_radiation + exchange * (air.temperature - sst) - evaporation

    # The ice's skin takes the temperature at which it conducts what it receives, unless it would melt first.
    ice_radiation = (1 - ICE_ALBEDO) * air.sunlight + sky - EMISSIVITY * STEFAN_BOLTZMANN * FREEZING**4
    at_freezing = ice_radiation + exchange * (air.temperature - FREEZING)
    slope = exchange + 4 * EMISSIVITY * STEFAN_BOLTZMANN * 260.0**3
    above_freezing = (at_freezing / (slope + CONDUCTIVITY / (volume + SNOW))).clamp(max=MELTING - FREEZING)
    return into_water, at_freezing - slope * above_freezing


def advance(
    temperature: Tensor,
    volume: Tensor,
    air: Air,
    *,
    correction: Tensor,
    reference: Tensor,
    seconds: float,
    coupled: CoupledFlux | None = None,
    transported: Sequence[Tensor] = (),
) -> Stepped:
    """Takes one explicit step of a day or less, from `temperature` `(member, layer, cell)` and the ice's `volume`.

    `correction` is the flux correction, and `reference` the temperatures that the deeper layers relax to.
    With `coupled`, one amount is added to every cell's flux, so that the sea takes just what that atmosphere gives.
    `transported` is the heat that currents bring to each of the upper layers.
    The state is float64, because a deep layer's daily change is below the resolution of float32.
    """
    layers = temperature.float().unbind(1)
    ice = volume.float()
    cover = concentration(ice)
    into_water, into_ice = surface_fluxes(layers[0], ice, air)
    if coupled:
        difference = coupled.flux - torch.lerp(into_water, into_ice, cover)
        shortfall = (difference.double() * coupled.weights).sum(1, keepdim=True).float()
        into_water = into_water + shortfall
        into_ice = into_ice + shortfall

    basal = BASAL * cover * (layers[0] - FREEZING)
    conductances: list[Tensor | float] = [MIXING[0] + STIRRING * (1 - cover) * air.wind.square(), *MIXING[1:]]
    downward = [k * (upper - lower) for k, upper, lower in zip(conductances, layers, layers[1:])]
    downward.append(torch.zeros_like(basal))  # Through the bottom.
    relaxation = [
        (target - layer) * (WATER * thickness / VENTILATION)
        for target, layer, thickness in zip(reference, layers[1:], THICKNESS[1:])
    ]
    heating = [(1 - cover) * (into_water + correction) - basal - downward[0]]
    heating += [gained - lost + relaxed for gained, lost, relaxed in zip(downward, downward[1:], relaxation)]
    for layer, gained in enumerate(transported):
        heating[layer] = heating[layer] + gained
    warming = [flux * (seconds / (WATER * thickness)) for flux, thickness in zip(heating, THICKNESS)]
    temperature = temperature + torch.stack(warming, 1)

    export = EXPORT * FUSION * ice.square()
    # Under ice the correction may only warm: cooling there would grow ice without end.
    correction_under_ice = correction.clamp(min=0)
    melting = cover * (into_ice + correction_under_ice) + basal + export
    temperature[:, 0], volume = settle(temperature[:, 0], volume - melting * (seconds / FUSION))
    return Stepped(
        temperature=temperature,
        volume=volume,
        surface_flux=torch.lerp(into_water, into_ice, cover),
        dynamics_flux=torch.lerp(correction, correction_under_ice, cover) + export + sum([*relaxation, *transported]),
    )


def settle(sst: Tensor, volume: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an SST and an ice volume within their bounds, with the same heat.

    Heat left over from melting all the ice warms the water, and water below the freezing point turns to ice.
    """
    kelvin_per_metre = FUSION / (WATER * THICKNESS[0])
    # At a bound, `clamp` passes a gradient on and `relu` does not. So each joule counts once there too.
    sst = sst - kelvin_per_metre * volume.clamp(max=0)
    new_ice = (FREEZING - sst).relu() / kelvin_per_metre
    return sst.clamp(min=FREEZING), volume.relu() + new_ice


def batch_size(cells: int, device: torch.device) -> int:
    """Returns the members in a micro-batch, for column physics on a grid of so many cells."""
    if device.type == "cuda":
        return max(1, min(64, 2**22 // cells))
    return max(1, min(10, 2**15 // cells))
