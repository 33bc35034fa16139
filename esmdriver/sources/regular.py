"""Recognises lat-lon, Gaussian and HEALPix grids by their coordinates."""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon, Reduced

DECIMALS = 4  # Coordinates stored as float32 and as float64 agree to this many.

Arrange = Callable[[np.ndarray], np.ndarray]


def nside_of(cells: int) -> int:
    nside = math.isqrt(cells // 12)
    return nside if cells == 12 * nside**2 and not nside & (nside - 1) else 0


def taking(places: np.ndarray, axes: int) -> Arrange:
    return lambda x: x.reshape(*x.shape[:-axes], -1).take(places, -1)


def same_places(lat: np.ndarray, lon: np.ndarray, grid: Grid) -> bool:
    east = ((lon - grid.lon + 180) % 360 - 180) * np.cos(np.radians(grid.lat))
    return bool(np.hypot(lat - grid.lat, east).max() < 0.25 * np.degrees(np.sqrt(grid.area.max())))


def _rounded(lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return lat.round(DECIMALS), (lon.round(DECIMALS) % 360).round(DECIMALS)


def from_points(lat: np.ndarray, lon: np.ndarray, what: str) -> tuple[Grid, np.ndarray] | None:
    """Recognises cells that lie on circles of latitude, and gives each of the grid's cells its place in the file."""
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
        nested = places[np.argsort(np.lexsort(_rounded(pixels.lat, pixels.lon)[::-1]))]
        if same_places(lat[nested], lon[nested], pixels):
            return pixels, nested
    if all(np.allclose(circle, np.arange(len(circle)) * 360 / len(circle), atol=0.002) for circle in circles):
        return Reduced(_rows(latitudes, None), counts), places
    return None


def latlon(lat: np.ndarray, lon: np.ndarray, bounds: np.ndarray | None, what: str) -> tuple[LatLon, Arrange]:
    # This drops a repeated 0/360 column.
    (latitudes, rows), (longitudes, columns) = (np.unique(x, return_index=True) for x in _rounded(lat, lon))
    if min(len(rows), len(columns)) < 2 or not (abs(latitudes) <= 90).all() or not np.isfinite(longitudes).all():
        raise InputError(f"{what} needs at least two latitudes within 90 degrees of the equator, and two longitudes.")
    grid = LatLon(_rows(latitudes, None if bounds is None else bounds[rows]), _columns(longitudes))
    row_runs, column_runs = _runs(rows), _runs(columns)

    def arrange(values: np.ndarray) -> np.ndarray:
        if values.strides[-2] < 0 and len(row_runs) == len(column_runs) == 1:
            ordered = np.ascontiguousarray(values[..., row_runs[0][1], column_runs[0][1]])
            return ordered.reshape(*values.shape[:-2], -1)
        out = np.empty((*values.shape[:-2], *grid.shape), values.dtype)
        for row_to, row_from in row_runs:
            for column_to, column_from in column_runs:
                out[..., row_to, column_to] = values[..., row_from, column_from]
        return out.reshape(*values.shape[:-2], -1)

    return grid, arrange


def _runs(indices: np.ndarray) -> list[tuple[slice, slice]]:
    """Indices as a few slices, which copy many times faster."""
    step = 1 if np.median(np.diff(indices)) > 0 else -1
    cuts = [0, *(np.flatnonzero(np.diff(indices) != step) + 1), len(indices)]
    ends = [(a, b, indices[a], indices[b - 1] + step) for a, b in itertools.pairwise(cuts)]
    return [(slice(a, b), slice(i, j if j >= 0 else None, step)) for a, b, i, j in ends]


def _rows(centres: np.ndarray, bounds: np.ndarray | None) -> Axis:
    """Without bounds, edges lie midway, and a row within one spacing of a pole reaches it.

    The rows of a Gaussian grid instead get the areas of their quadrature weights.
    """
    if bounds is not None:
        return Axis(centres, np.round(np.sort(bounds.astype(float)), DECIMALS + 2).clip(-90, 90))
    ends, spacing = centres[[0, -1]], np.diff(centres)[[0, -1]] * [-1, 1]
    south, north = np.where(abs(ends + 1.001 * spacing) >= 90, [-90, 90], ends + spacing / 2)
    edges = np.concatenate([[south], (centres[:-1] + centres[1:]) / 2, [north]])
    if abs((90 - centres[-1]) * (len(centres) + 0.5) - 137.8) < 1:  # The first zero of J0, in degrees.
        nodes, gaussian = _gaussian(len(centres))
        edges = gaussian if abs(nodes - centres).max() < 2e-3 else edges
    return Axis(centres, np.stack([edges[:-1], edges[1:]], 1).round(DECIMALS + 2))


@cache
def _gaussian(rows: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(rows)
    return np.degrees(np.arcsin(nodes)), np.degrees(np.arcsin(np.concatenate([[-1], np.cumsum(weights)[:-1] - 1, [1]])))


def _columns(centres: np.ndarray) -> Axis:
    """Edges lie midway, except beside the gap that a regional grid leaves."""
    gaps = np.diff(np.r_[centres, centres[0] + 360])
    east, west = gaps / 2, np.roll(gaps, 1) / 2
    widest = int(gaps.argmax())
    if gaps[widest] > 1.5 * np.sort(gaps)[-2]:
        after = (widest + 1) % len(gaps)
        east[widest], west[after] = west[widest], east[after]
    return Axis(centres, np.round(np.stack([centres - west, centres + east], 1), DECIMALS + 2))
