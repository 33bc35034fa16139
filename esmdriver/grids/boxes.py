"""The weight that a box of latitudes and longitudes, or a Gaussian patch, gives to each cell of a grid."""

import numpy as np

from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import Grid, LatLon

PATCH_REACH = 5  # Standard deviations, at which a Gaussian has fallen to 4e-6.

Limits = tuple[float, float]  # South and north, or west and east, in degrees.


def weights_at_centres(grid: Grid, lat: Limits, lon: Limits, taper: float, mask: np.ndarray) -> np.ndarray:
    """Returns `mask` times the box's weight at each cell's centre.

    The weight is exactly 0 outside the box, and rises to 1 as sin^2 over the first `taper` degrees inside each edge.
    """
    weights = mask.astype(float)
    for margin in _margins(grid, lat, lon):
        if taper:
            weights *= np.sin(np.pi / 2 * np.clip(margin / taper, 0, 1)) ** 2
        else:
            weights *= margin >= 0
    return weights


def gaussian_weights(grid: Grid, centre: tuple[float, float], sigma: tuple[float, float]) -> np.ndarray:
    """Returns a Gaussian patch at each cell's centre. It is 1 at its own, and exactly 0 beyond `PATCH_REACH` sigmas."""
    northward = (grid.lat - centre[0]) / sigma[0]
    eastward = ((grid.lon - centre[1] + 180) % 360 - 180) / sigma[1]
    squared = northward**2 + eastward**2
    return np.where(squared <= PATCH_REACH**2, np.exp(-squared / 2), 0)


def shared_area(grid: Grid, lat: Limits, lon: Limits) -> np.ndarray:
    """Returns the area on the unit sphere that each cell shares with the box."""
    return overlap(LatLon.box(*lat, *lon), grid).toarray()[0]


def _margins(grid: Grid, lat: Limits, lon: Limits) -> list[np.ndarray]:
    """Returns how far each centre lies inside each edge, in degrees. A pole is no edge, and a full circle has none."""
    south, north = lat
    west, east = lon
    margins = []
    if south > -90:
        margins.append(grid.lat - south)
    if north < 90:
        margins.append(north - grid.lat)
    width = (east - west) % 360
    if width > 0:
        eastward = (grid.lon - west) % 360
        margins += [eastward, width - eastward]
    return margins
