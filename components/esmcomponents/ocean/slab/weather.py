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
    """Its state is the amplitudes of plane waves, `(member, 2, mode)`, each a red noise of unit variance."""

    shape = (2, 2 * WAVES)

    def __init__(self, grid: Grid, amplitude: float, device: torch.device) -> None:
        k = np.arange(WAVES)
        height, turn = (k + 0.5) / WAVES, k * math.pi * (3 - math.sqrt(5))
        directions = np.stack([np.sqrt(1 - height**2) * np.cos(turn), np.sqrt(1 - height**2) * np.sin(turn), height], 1)
        phase = np.einsum("wd,cd->wc", (2 + 5 * (k * 7 % WAVES) / WAVES)[:, None] * directions, grid.xyz)
        modes = np.concatenate([np.cos(phase), np.sin(phase)]) / math.sqrt(WAVES)  # Unit variance in every cell.
        air = amplitude * (AIR_SPREAD[0] + (AIR_SPREAD[1] - AIR_SPREAD[0]) * grid.xyz[:, 2] ** 2)
        self._modes, self._air = (torch.tensor(x, dtype=torch.float32, device=device) for x in (modes, air))
        self._wind = amplitude * WIND_SPREAD

    @staticmethod
    def evolve(state: Tensor, noise: Tensor, seconds: float) -> Tensor:
        kept = math.exp(-seconds / MEMORY)
        return kept * state + math.sqrt(1 - kept**2) * noise

    def disturb(self, state: Tensor, air: Tensor, wind: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the weather to the air temperature and the wind speed. Their expected values stay the same."""
        warmth, gust = (state @ self._modes).unbind(1)
        return air + self._air * warmth, wind * torch.exp(self._wind * gust - self._wind**2 / 2)
