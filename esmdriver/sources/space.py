"""Finds a variable's grid, and the way from the file's order of cells to the grid's."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.shapes import MAX_CELLS, Axis, Grid, Healpix, LatLon
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.names import coordinate
from esmdriver.sources.settings import FileSettings
from esmkernels import healpix

DECIMALS = 4  # Coordinates stored as float32 and as float64 agree to this many.


@dataclass(frozen=True)
class Space:
    dims: tuple[str, ...]
    grid: Grid
    arrange: Callable[[np.ndarray], np.ndarray]  # From (..., *dims) to a new (..., cell).


def space_of(header: Header, variable: Variable, settings: FileSettings) -> Space:
    what = f"{variable.name} in {header.file.location}"
    lat, lon = (coordinate(header, variable, role) for role in ("lat", "lon"))
    if lat and lon and len(lat.dims) == len(lon.dims) == 1 and lat.dims != lon.dims:
        if lat.shape[0] * lon.shape[0] > MAX_CELLS:
            raise InputError(f"{what} has more than {MAX_CELLS:,} cells, the limit for a grid.")
        return _latlon(header, lat, lon, what)
    mapping = header.variables.get(variable.text("grid_mapping"))
    stated = (mapping.text("indexing_scheme") or mapping.text("healpix_order")) if mapping else ""
    order = settings.order or {"nest": "nested"}.get(stated, stated)
    axes = 3 if order == "faces" else 1
    dims = lat.dims if lat and len(lat.dims) == axes else variable.dims[-axes:]
    cells = math.prod(variable.shape[variable.dims.index(dim)] for dim in dims)
    nside = math.isqrt(cells // 12)
    if cells == 12 * nside**2 and not nside & (nside - 1) and order in ("nested", "ring", "faces"):
        return _healpix(dims, nside, order)
    raise InputError(
        f"{what} has the axes {variable.dims}, among which is no latitude and longitude. If it is HEALPix, "
        "say how its cells are laid out with 'order: nested', 'ring' or 'faces'."
    )


def _healpix(dims: tuple[str, ...], nside: int, order: str) -> Space:
    ring, turns = healpix.rings(nside)
    stored = {"nested": np.arange(len(ring)), "ring": np.lexsort((turns, ring)), "faces": healpix.faces(nside).ravel()}
    places = np.argsort(stored[order])
    return Space(dims, Healpix(nside), lambda x: x.reshape(*x.shape[: -len(dims)], -1).take(places, -1))


def _latlon(header: Header, lat: Variable, lon: Variable, what: str) -> Space:
    latitudes, rows = np.unique(np.round(lat.flat, DECIMALS), return_index=True)
    wrapped = np.round(np.round(lon.flat, DECIMALS) % 360, DECIMALS)
    longitudes, columns = np.unique(wrapped, return_index=True)  # This drops a repeated 0/360 column.
    if min(len(rows), len(columns)) < 2 or not (abs(latitudes) <= 90).all() or not np.isfinite(longitudes).all():
        raise InputError(f"{what} needs at least two latitudes within 90 degrees of the equator, and two longitudes.")
    grid = LatLon(_rows(latitudes, header.bounds(lat), rows), _columns(longitudes))
    row_runs, column_runs = _runs(rows), _runs(columns)

    def arrange(values: np.ndarray) -> np.ndarray:
        out = np.empty((*values.shape[:-2], *grid.shape), values.dtype)
        for row_to, row_from in row_runs:
            for column_to, column_from in column_runs:
                out[..., row_to, column_to] = values[..., row_from, column_from]
        return out.reshape(*values.shape[:-2], -1)

    return Space((*lat.dims, *lon.dims), grid, arrange)


def _runs(indices: np.ndarray) -> list[tuple[slice, slice]]:
    """Indices as a few slices, which copy many times faster."""
    step = 1 if np.median(np.diff(indices)) > 0 else -1
    cuts = [0, *(np.flatnonzero(np.diff(indices) != step) + 1), len(indices)]
    ends = [(indices[a], indices[b - 1] + step) for a, b in itertools.pairwise(cuts)]
    return [(slice(a, b), slice(i, j if j >= 0 else None, step)) for a, b, (i, j) in zip(cuts, cuts[1:], ends)]


def _rows(centres: np.ndarray, bounds: np.ndarray | None, order: np.ndarray) -> Axis:
    """Without bounds, edges lie midway, and a row within one spacing of a pole reaches it."""
    if bounds is not None:
        return Axis(centres, np.round(np.sort(bounds[order].astype(float)), DECIMALS + 2).clip(-90, 90))
    ends, spacing = centres[[0, -1]], np.diff(centres)[[0, -1]] * [-1, 1]
    south, north = np.where(abs(ends + 1.001 * spacing) >= 90, [-90, 90], ends + spacing / 2)
    edges = np.concatenate([[south], (centres[:-1] + centres[1:]) / 2, [north]]).round(DECIMALS + 2)
    return Axis(centres, np.stack([edges[:-1], edges[1:]], 1))


def _columns(centres: np.ndarray) -> Axis:
    """Edges lie midway, except beside the gap that a regional grid leaves."""
    gaps = np.diff(np.r_[centres, centres[0] + 360])
    east, west = gaps / 2, np.roll(gaps, 1) / 2
    widest = int(gaps.argmax())
    if gaps[widest] > 1.5 * np.sort(gaps)[-2]:
        after = (widest + 1) % len(gaps)
        east[widest], west[after] = west[widest], east[after]
    return Axis(centres, np.round(np.stack([centres - west, centres + east], 1), DECIMALS + 2))
