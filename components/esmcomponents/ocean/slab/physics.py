"""The column physics of the slab ocean. Fluxes are in W m-2, positive into the ocean.

Every flux is added to exactly one reservoir, or moved between two, so the heat content changes by their sum.
"""

import numpy as np
import torch
from torch import Tensor

DEPTH = (25.0, 75.0, 150.0, 300.0)  # Each layer's middle.
THICKNESS = (50.0, 50.0, 100.0, 200.0)
WATER = 4.09e6  # Heat capacity, J m-3 K-1.
FUSION = 3.06e8  # Of ice, J m-3.
FREEZING, MELTING = 271.35, 273.15

STEFAN_BOLTZMANN, EMISSIVITY = 5.670e-8, 0.97
SKY_EMISSIVITY = 0.85
TRANSMISSION = (0.55, 0.35)  # The share of sunlight that reaches the surface, at the equator and at the poles.
WATER_ALBEDO, ICE_ALBEDO = 0.07, 0.68
SENSIBLE = 1.22 * 1005 * 1.2e-3  # Air density x heat capacity x exchange coefficient.
LATENT = 1.22 * 2.5e6 * 1.2e-3
HUMIDITY = 0.8

CONDUCTIVITY = 2.0  # Of ice, W m-1 K-1.
SNOW = 0.3  # The metres of ice that insulate as well as its snow.
CLOSING = 0.5  # The ice volume, in metres, at which open water has fallen to 1/e.
BASAL = 120.0  # From the mixed layer to the ice above it, W m-2 K-1.
EXPORT = 0.25 / 3.156e7  # Drift carries off this times the volume squared, in m s-1, which keeps thick ice finite.

MIXING = (3.0, 1.6, 0.8)  # Between layers, W m-2 K-1: a diffusivity of about 3e-5 m2 s-1.
STIRRING = 0.06  # What the wind adds to the first of these, for each m2 s-2.
VENTILATION = 4 * 3.156e7  # Seconds in which the deeper layers relax to their reference.


def transmission(lat: np.ndarray) -> Tensor:
    return torch.tensor(np.interp(np.sin(np.radians(lat)) ** 2, (0, 1), TRANSMISSION), dtype=torch.float32)


def concentration(volume: Tensor) -> Tensor:
    return -torch.expm1(volume / -CLOSING)


def heat_content(temperature: Tensor, volume: Tensor) -> Tensor:
    """J m-2, relative to ice-free water at the freezing point."""
    return WATER * sum((layer - FREEZING) * h for layer, h in zip(temperature.unbind(-2), THICKNESS)) - FUSION * volume


def _saturation(temperature: Tensor) -> Tensor:
    """Specific humidity at 1013 hPa, from the Magnus formula."""
    return 3.753e-3 * torch.exp(17.62 * (temperature - MELTING) / (temperature - 30.03).clamp(min=1))


def _glow(temperature: Tensor) -> Tensor:
    return EMISSIVITY * STEFAN_BOLTZMANN * temperature.square().square()


def surface_fluxes(sst: Tensor, volume: Tensor, air: Tensor, wind: Tensor, light: Tensor) -> tuple[Tensor, Tensor]:
    """The flux into open water, and into ice."""
    sky, exchange = SKY_EMISSIVITY * _glow(air), SENSIBLE * wind
    evaporation = LATENT * wind * (0.98 * _saturation(sst) - HUMIDITY * _saturation(air))
    water = (1 - WATER_ALBEDO) * light + sky - _glow(sst) + exchange * (air - sst) - evaporation
    # The ice's skin takes the temperature at which it conducts what it receives, unless it would melt first.
    at_freezing = (
        (1 - ICE_ALBEDO) * light + sky - EMISSIVITY * STEFAN_BOLTZMANN * FREEZING**4 + exchange * (air - FREEZING)
    )
    slope = exchange + 4 * EMISSIVITY * STEFAN_BOLTZMANN * 260.0**3
    skin = (at_freezing / (slope + CONDUCTIVITY / (volume + SNOW))).clamp(max=MELTING - FREEZING)
    return water, at_freezing - slope * skin


def advance(
    temperature: Tensor,
    volume: Tensor,
    air: Tensor,
    wind: Tensor,
    light: Tensor,
    correction: Tensor,
    reference: Tensor,
    seconds: float,
    owed: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One explicit step of a day or less. `temperature` is `(member, layer, cell)` and `volume` is `(member, cell)`.

    Returns their new values, the flux through the surface, and the flux that stands in for ocean and ice dynamics.
    `owed` is an atmosphere's own surface flux and each cell's share of the sea. One amount is then added to every
    cell's flux, so that the sea as a whole takes just what that atmosphere gives.
    The state is float64, because a deep layer's daily change is below the resolution of float32.
    """
    layers, ice = temperature.float().unbind(1), volume.float()
    cover = concentration(ice)
    water, skin = surface_fluxes(layers[0], ice, air, wind, light)
    if owed:
        rest = ((owed[0] - torch.lerp(water, skin, cover)).double() * owed[1]).sum(1, keepdim=True).float()
        water, skin = water + rest, skin + rest
    basal = BASAL * cover * (layers[0] - FREEZING)
    conductance: list[Tensor | float] = [MIXING[0] + STIRRING * (1 - cover) * wind.square(), *MIXING[1:]]
    down = [k * (upper - lower) for k, upper, lower in zip(conductance, layers, layers[1:])]
    relax = [(target - t) * (WATER * h / VENTILATION) for target, t, h in zip(reference, layers[1:], THICKNESS[1:])]
    heating = [(1 - cover) * (water + correction) - basal - down[0]]
    heating += [above - below + extra for above, below, extra in zip(down, [*down[1:], torch.zeros_like(basal)], relax)]
    export = EXPORT * FUSION * ice.square()
    # Under ice the correction may only warm: cooling there would grow ice without end.
    under = correction.clamp(min=0)
    melting = cover * (skin + under) + basal + export
    temperature = temperature + torch.stack([q * (seconds / (WATER * h)) for q, h in zip(heating, THICKNESS)], 1)
    temperature[:, 0], volume = settle(temperature[:, 0], volume - melting * (seconds / FUSION))
    return (
        temperature,
        volume,
        torch.lerp(water, skin, cover),
        torch.lerp(correction, under, cover) + export + sum(relax),
    )


def settle(sst: Tensor, volume: Tensor) -> tuple[Tensor, Tensor]:
    """Heat left over from melting all the ice warms the water, and water below the freezing point turns to ice."""
    ratio = FUSION / (WATER * THICKNESS[0])
    sst = sst - ratio * volume.clamp(max=0)
    return sst.clamp(min=FREEZING), volume.clamp(min=0) + (FREEZING - sst).clamp(min=0) / ratio
