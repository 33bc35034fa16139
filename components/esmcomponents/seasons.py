"""What depends on the time of year alone: sunlight, and tables that repeat every year."""

import math

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Calendar
from esmdriver.grids.shapes import Grid

SOLAR_CONSTANT = 1361.0
OBLIQUITY = math.radians(23.44)
ECCENTRICITY = 0.0167
PERIHELION = 2.5 / 365.25  # As a share of the year.
PERIHELION_LONGITUDE = math.radians(282.9)  # The Sun's ecliptic longitude then.


class Sun:
    """Sunlight at the top of the atmosphere in W m-2, for today's orbit."""

    def __init__(self, grid: Grid, calendar: Calendar) -> None:
        self._calendar, self._xyz = calendar, grid.xyz.T.copy()
        latitudes, self._rows = np.unique(np.radians(grid.lat), return_inverse=True)
        self._sin, self._cos = np.sin(latitudes), np.cos(latitudes)

    def _orbit(self, time: int) -> tuple[float, float, float]:
        """The flux, the declination and the equation of time, as an angle."""
        mean = 2 * math.pi * (self._calendar.phase(time) - PERIHELION)
        true = mean + 2 * ECCENTRICITY * math.sin(mean)
        longitude = true + PERIHELION_LONGITUDE
        ascension = math.atan2(math.cos(OBLIQUITY) * math.sin(longitude), math.cos(longitude))
        flux = SOLAR_CONSTANT * ((1 + ECCENTRICITY * math.cos(true)) / (1 - ECCENTRICITY**2)) ** 2
        return flux, math.asin(math.sin(OBLIQUITY) * math.sin(longitude)), mean + PERIHELION_LONGITUDE - ascension

    def instant(self, time: int) -> Tensor:
        flux, declination, equation = self._orbit(time)
        noon = math.pi - 2 * math.pi * (time % DAY) / DAY - equation  # The longitude under the Sun.
        x, y, z = self._xyz
        height = math.cos(declination) * (math.cos(noon) * x + math.sin(noon) * y) + math.sin(declination) * z
        return torch.tensor(flux * height.clip(0), dtype=torch.float32)

    def daily_mean(self, time: int) -> Tensor:
        flux, declination, _ = self._orbit(time)
        level, swing = self._sin * math.sin(declination), self._cos * math.cos(declination)
        sunset = np.arccos((-level / swing).clip(-1, 1))
        return torch.tensor(
            (flux / math.pi * (sunset * level + swing * np.sin(sunset)))[self._rows], dtype=torch.float32
        )


def neighbours(phase: float, nodes: int) -> tuple[int, int, float]:
    """The two nodes around a phase, and the later's weight. Nodes sit in the middle of equal parts of the year."""
    place = phase * nodes - 0.5
    return math.floor(place) % nodes, (math.floor(place) + 1) % nodes, place % 1


def seasonal(table: Tensor, phase: float) -> Tensor:
    """Interpolates such a table. One with a single node is constant."""
    before, after, weight = neighbours(phase, len(table))
    return table[0] if len(table) == 1 else torch.lerp(table[before], table[after], weight)
