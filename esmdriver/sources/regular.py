"""Recognises lat-lon, Gaussian and HEALPix grids by their coordinates."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon, Reduced

DECIMALS = 4  # Coordinates stored as float32 and as float64 agree to this many.

Arrange = Callable[[np.ndarray], np.ndarray]  # From a file's horizontal axes to a grid's axis of cells.

# The files and the variables of an archive share one grid, whose geometry can take hundreds of megabytes.
_grids: WeakValueDictionary[str, LatLon] = WeakValueDictionary()


def nside_of(cells: int) -> int:
    """Returns the nside of the HEALPix grid with so many cells, or 0 if there is none."""
    nside = math.isqrt(cells // 12)
    is_power_of_two = nside.bit_count() == 1
    return nside if cells == 12 * nside**2 and is_power_of_two else 0


def taking(places: np.ndarray, axes: int) -> Arrange:
    """Returns a function that flattens the last `axes` axes of an array, and takes these places from them."""
    return lambda values: values.reshape(*values.shape[:-axes], -1).take(places, -1)


def same_places(lat: np.ndarray, lon: np.ndarray, grid: Grid) -> bool:
    """Returns whether each point lies within a quarter of a cell of the grid's centre with the same index."""
    eastward = ((lon - grid.lon + 180) % 360 - 180) * np.cos(np.radians(grid.lat))
    cell_size = np.degrees(np.sqrt(grid.area.max()))
    return bool(np.hypot(lat - grid.lat, eastward).max() < 0.25 * cell_size)


def _rounded(lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return lat.round(DECIMALS), (lon.round(DECIMALS) % 360).round(DECIMALS)


def from_points(lat: np.ndarray, lon: np.ndarray, what: str) -> tuple[Grid, np.ndarray] | None:
    """Returns the grid of points that lie on circles of latitude, and each of its cells' place among the points.

    Returns None unless they are a lat-lon, HEALPix or reduced Gaussian grid.
    """
    lat, lon = _rounded(lat, lon)
    places = np.lexsort((lon, lat))
    latitudes, firsts, counts = np.unique(lat[places], return_index=True, return_counts=True)
    if len(latitudes) < 2 or counts.min() < 2 or not (abs(latitudes) <= 90).all():
        return None
    circles = np.split(lon[places], firsts[1:])
    if all(np.array_equal(circle, circles[0]) for circle in circles):
        grid, arrange = latlon(latitudes, circles[0], None, what)
        return grid, arrange(places.reshape(len(latitudes), -1))
    if nside := nside_of(len(lat)):
        pixels = Healpix(nside)
        pixel_lat, pixel_lon = _rounded(pixels.lat, pixels.lon)
        nested = places[np.argsort(np.lexsort((pixel_lon, pixel_lat)))]
        if same_places(lat[nested], lon[nested], pixels):
            return pixels, nested
    if all(np.allclose(circle, np.arange(len(circle)) * 360 / len(circle), atol=0.002) for circle in circles):
        return Reduced(_rows(latitudes, None), counts), places
    return None


def latlon(lat: np.ndarray, lon: np.ndarray, bounds: np.ndarray | None, what: str) -> tuple[LatLon, Arrange]:
    """Returns the grid that has these axes, in any order, and the way to it. `bounds` are those of the latitudes."""
    lat, lon = _rounded(lat, lon)
    latitudes, rows = np.unique(lat, return_index=True)
    longitudes, columns = np.unique(lon, return_index=True)  # This drops a repeated 0/360 column.
    if min(len(rows), len(columns)) < 2 or not (abs(latitudes) <= 90).all() or not np.isfinite(longitudes).all():
        raise InputError(f"{what} needs at least two latitudes within 90 degrees of the equator, and two longitudes.")
    grid = LatLon(_rows(latitudes, None if bounds is None else bounds[rows]), _columns(longitudes))
    grid = _grids.setdefault(grid.key, grid)
    row_runs = _runs(rows)
    column_runs = _runs(columns)

    def arrange(values: np.ndarray) -> np.ndarray:
        # Rows that were read into memory backwards need no copy.
        if values.strides[-2] < 0 and len(row_runs) == len(column_runs) == 1:
            ordered = np.ascontiguousarray(values[..., row_runs[0].source, column_runs[0].source])
            return ordered.reshape(*values.shape[:-2], -1)
        out = np.empty((*values.shape[:-2], *grid.shape), values.dtype)
        for row in row_runs:
            for column in column_runs:
                out[..., row.target, column.target] = values[..., row.source, column.source]
        return out.reshape(*values.shape[:-2], -1)

    return grid, arrange


class _Run(NamedTuple):
    """Consecutive indices of a file's axis, and where they go on the grid's."""

    source: slice
    target: slice


def _runs(indices: np.ndarray) -> list[_Run]:
    """Returns indices as a few slices, which copy many times faster."""
    step = 1 if np.median(np.diff(indices)) > 0 else -1
    breaks = np.flatnonzero(np.diff(indices) != step) + 1
    runs = []
    for start, stop in itertools.pairwise([0, *breaks, len(indices)]):
        source_stop = indices[stop - 1] + step
        source = slice(indices[start], source_stop if source_stop >= 0 else None, step)
        runs.append(_Run(source, target=slice(start, stop)))
    return runs


def _rows(centres: np.ndarray, bounds: np.ndarray | None) -> Axis:
    """Without bounds, edges lie midway, and a row within one spacing of a pole reaches it.

    The rows of a Gaussian grid instead get the areas of their quadrature weights.
    """
    if bounds is not None:
        return Axis(centres, np.round(np.sort(bounds.astype(float)), DECIMALS + 2).clip(-90, 90))
    outermost = centres[[0, -1]]
    outward_step = np.diff(centres)[[0, -1]] * [-1, 1]
    reaches_pole = abs(outermost + 1.001 * outward_step) >= 90
    south, north = np.where(reaches_pole, [-90, 90], outermost + outward_step / 2)
    edges = np.concatenate([[south], (centres[:-1] + centres[1:]) / 2, [north]])
    if abs((90 - centres[-1]) * (len(centres) + 0.5) - 137.8) < 1:  # The first zero of J0, in degrees.
        gaussian_centres, gaussian_edges = _gaussian(len(centres))
        if abs(gaussian_centres - centres).max() < 2e-3:
            edges = gaussian_edges
    return Axis(centres, np.stack([edges[:-1], edges[1:]], 1).round(DECIMALS + 2))


@cache
def _gaussian(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the latitudes of a Gaussian grid's rows, and of the edges between them."""
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(rows)
    sines_of_edges = np.concatenate([[-1], np.cumsum(weights)[:-1] - 1, [1]])
    return np.degrees(np.arcsin(nodes)), np.degrees(np.arcsin(sines_of_edges))


def _columns(centres: np.ndarray) -> Axis:
    """Edges lie midway, except beside the gap that a regional grid leaves."""
    gaps = np.diff(np.r_[centres, centres[0] + 360])
    east = gaps / 2  # How far each column reaches.
    west = np.roll(gaps, 1) / 2
    widest = int(gaps.argmax())
    if gaps[widest] > 1.5 * np.sort(gaps)[-2]:
        after = (widest + 1) % len(gaps)
        east[widest] = west[widest]
        west[after] = east[after]
    return Axis(centres, np.round(np.stack([centres - west, centres + east], 1), DECIMALS + 2))
