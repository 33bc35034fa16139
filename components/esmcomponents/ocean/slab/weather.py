"""Synthetic weather: smooth random fields that persist for days, the same on any grid."""

import math

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.grids.shapes import Grid

WAVES = 24
MEMORY = 3 * DAY
WIND_SPREAD = 0.12  # As a share of the speed.
AIR_SPREAD = (0.3, 1.5)  # In K, at the equator and at the poles.


class Weather:
    """Random disturbances of the air temperature and the wind speed, each a sum of plane waves.

    Its state is their amplitudes, `(member, 2, mode)`, each a red noise of unit variance.
    """

    shape = (2, 2 * WAVES)

    def __init__(self, grid: Grid, amplitude: float, device: torch.device) -> None:
        at_equator, at_poles = AIR_SPREAD
        air_std = amplitude * (at_equator + (at_poles - at_equator) * grid.xyz[:, 2] ** 2)
        wavenumbers = 2 + 5 * (np.arange(WAVES) * 7 % WAVES) / WAVES
        self._modes = torch.tensor(plane_waves(grid.xyz, wavenumbers), dtype=torch.float32, device=device)
        self._air_std = torch.tensor(air_std, dtype=torch.float32, device=device)
        self._wind_std = amplitude * WIND_SPREAD

    @staticmethod
    def evolve(state: Tensor, noise: Tensor, seconds: float) -> Tensor:
        """Returns the amplitudes so many seconds later, given standard normal noise."""
        return red_noise(state, noise, seconds / MEMORY)

    def disturb(self, state: Tensor, air: Tensor, wind: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the weather to the air temperature and the wind speed. Their expected values stay the same."""
        warmth, gust = (state @ self._modes).unbind(1)
        wind_factor = torch.exp(self._wind_std * gust - self._wind_std**2 / 2)
        return air + self._air_std * warmth, wind * wind_factor


def red_noise(state: Tensor, noise: Tensor, memories: float) -> Tensor:
    """Returns a red noise of unit variance after so many times its memory, given standard normal noise."""
    kept = math.exp(-memories)
    return kept * state + math.sqrt(1 - kept**2) * noise


def plane_waves(points: np.ndarray, wavenumbers: np.ndarray) -> np.ndarray:
    """Returns `(mode, point)`, with unit variance at every point. The waves' directions lie on a Fibonacci spiral."""
    count = len(wavenumbers)
    k = np.arange(count)
    height = (k + 0.5) / count
    angle = k * math.pi * (3 - math.sqrt(5))
    radius = np.sqrt(1 - height**2)
    directions = np.stack([radius * np.cos(angle), radius * np.sin(angle), height], 1)
    phase = np.einsum("wd,cd->wc", wavenumbers[:, None] * directions, points)
    return np.concatenate([np.cos(phase), np.sin(phase)]) / math.sqrt(count)
