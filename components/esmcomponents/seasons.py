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
        self._calendar = calendar
        self._xyz = grid.xyz.T.copy()
        latitudes, self._row_of_cell = np.unique(np.radians(grid.lat), return_inverse=True)
        self._sin_latitude = np.sin(latitudes)
        self._cos_latitude = np.cos(latitudes)

    def _orbit(self, time: int) -> tuple[float, float, float]:
        """The flux, the declination and the equation of time, as an angle."""
        mean_anomaly = 2 * math.pi * (self._calendar.phase(time) - PERIHELION)
        true_anomaly = mean_anomaly + 2 * ECCENTRICITY * math.sin(mean_anomaly)
        longitude = true_anomaly + PERIHELION_LONGITUDE
        right_ascension = math.atan2(math.cos(OBLIQUITY) * math.sin(longitude), math.cos(longitude))
        flux = SOLAR_CONSTANT * ((1 + ECCENTRICITY * math.cos(true_anomaly)) / (1 - ECCENTRICITY**2)) ** 2
        declination = math.asin(math.sin(OBLIQUITY) * math.sin(longitude))
        equation_of_time = mean_anomaly + PERIHELION_LONGITUDE - right_ascension
        return flux, declination, equation_of_time

    def instant(self, time: int) -> Tensor:
        """Returns each cell's sunlight at that instant."""
        flux, declination, equation_of_time = self._orbit(time)
        noon = math.pi - 2 * math.pi * (time % DAY) / DAY - equation_of_time  # The longitude under the Sun.
        x, y, z = self._xyz
        cos_zenith = math.cos(declination) * (math.cos(noon) * x + math.sin(noon) * y) + math.sin(declination) * z
        return torch.tensor(flux * cos_zenith.clip(0), dtype=torch.float32)

    def daily_mean(self, time: int) -> Tensor:
        """Returns each cell's mean sunlight over the day around `time`."""
        flux, declination, _ = self._orbit(time)
        # The cosine of the zenith angle is offset + amplitude * cos(hour angle).
        offset = self._sin_latitude * math.sin(declination)
        amplitude = self._cos_latitude * math.cos(declination)
        sunset = np.arccos((-offset / amplitude).clip(-1, 1))
        by_row = flux / math.pi * (sunset * offset + amplitude * np.sin(sunset))
        return torch.tensor(by_row[self._row_of_cell], dtype=torch.float32)


def neighbours(phase: float, nodes: int) -> tuple[int, int, float]:
    """Returns the two nodes around a time of year, and the later one's weight.

    The nodes sit in the middle of equal parts of the year.
    """
    position = phase * nodes - 0.5
    before = math.floor(position)
    return before % nodes, (before + 1) % nodes, position % 1


def seasonal(table: Tensor, phase: float) -> Tensor:
    """Interpolates a table with a row for each node to a time of year. One with a single node is constant."""
    if len(table) == 1:
        return table[0]
    before, after, weight = neighbours(phase, len(table))
    return torch.lerp(table[before], table[after], weight)
