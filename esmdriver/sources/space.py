"""Finds a variable's grid, and the way from the file's order of cells to the grid's."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from esmdriver.errors import InputError
from esmdriver.grids.shapes import MAX_CELLS, Axis, Grid, Healpix, LatLon, Mapped, Reduced
from esmdriver.sources import files
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.names import coordinate, is_a
from esmdriver.sources.settings import FileSettings
from esmkernels import healpix

DECIMALS = 4  # Coordinates stored as float32 and as float64 agree to this many.

Arrange = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Space:
    dims: tuple[str, ...]
    grid: Grid
    arrange: Arrange  # From (..., *dims) to a new (..., cell).
    backwards: tuple[str, ...] = ()  # Values that lie in memory with these axes reversed are arranged as a view.


def space_of(header: Header, variable: Variable, settings: FileSettings) -> Space:
    what = f"{variable.name} in {header.file.location}"
    if len(variable.dims) == 1 and (time := coordinate(header, variable, "time")) and time.dims:
        return Space((), LatLon.box(-90, 90, 0, 360), lambda x: x[..., None].copy())  # One value for the globe.
    lat, lon = ([c for c in header.coordinates(variable) if c.dims and is_a(c, role)] for role in ("lat", "lon"))
    pair = [max(found, key=lambda c: len(c.dims)) for found in (lat, lon) if found]
    dims = tuple(dict.fromkeys(dim for c in pair for dim in c.dims)) if len(pair) == 2 else ()
    dims = dims or variable.dims[-3 if settings.order == "faces" else -2 if settings.weights else -1 :]
    cells = math.prod(variable.shape[variable.dims.index(dim)] for dim in dims)
    if cells > MAX_CELLS:
        raise InputError(f"{what} has more than {MAX_CELLS:,} cells, the limit for a grid.")
    if settings.weights:
        return _mapped(dims, cells, pair, settings.weights, what)
    mapping = header.variables.get(variable.text("grid_mapping"))
    stated = (mapping.text("indexing_scheme") or mapping.text("healpix_order")) if mapping else ""
    if (order := settings.order or {"nest": "nested"}.get(stated, stated)) and _nside(cells):
        return ordered_healpix(dims, _nside(cells), order, pair, what)
    found = None
    if len(pair) == 2 and "nominal" not in pair[0].text("long_name"):  # MOM6 says so of a tripolar grid's axes.
        found = _from_coordinates(header, pair[0], pair[1], what)
    if found is None:
        raise InputError(
            f"{what}, with the axes {variable.dims}, is not on a grid that its coordinates identify. For HEALPix, say "
            "how the cells are laid out with 'order: nested', 'ring' or 'faces'. For a curvilinear grid, give an ESMF "
            "or SCRIP file from it to a lat-lon grid under 'weights', such as `cdo gencon,global_1` makes."
        )
    return found


def _nside(cells: int) -> int:
    nside = math.isqrt(cells // 12)
    return nside if cells == 12 * nside**2 and not nside & (nside - 1) else 0


def _taking(places: np.ndarray, axes: int) -> Arrange:
    return lambda x: x.reshape(*x.shape[:-axes], -1).take(places, -1)


def ordered_healpix(dims: tuple[str, ...], nside: int, order: str, pair: list[Variable], what: str) -> Space:
    ring, turns = healpix.rings(nside)
    stored = {"nested": np.arange(len(ring)), "ring": np.lexsort((turns, ring)), "faces": healpix.faces(nside).ravel()}
    if order not in stored:
        raise InputError(f"{what} has the HEALPix order '{order}', which is not one of {', '.join(stored)}.")
    grid, places = Healpix(nside), np.argsort(stored[order])
    if len(pair) == 2 and not _same_places(pair[0].flat[places], pair[1].flat[places], grid):
        raise InputError(f"{what} is said to be in {order} order, and its latitudes and longitudes say otherwise.")
    return Space(dims, grid, _taking(places, len(dims)))


def _same_places(lat: np.ndarray, lon: np.ndarray, grid: Grid) -> bool:
    east = ((lon - grid.lon + 180) % 360 - 180) * np.cos(np.radians(grid.lat))
    return bool(np.hypot(lat - grid.lat, east).max() < 0.25 * np.degrees(np.sqrt(grid.area.max())))


def _from_coordinates(header: Header, lat: Variable, lon: Variable, what: str) -> Space | None:
    if lat.dims != lon.dims:
        if len(lat.dims) + len(lon.dims) > 2:
            return None
        grid, arrange = latlon(lat.flat, lon.flat, header.bounds(lat), what)
        return Space((*lat.dims, *lon.dims), grid, arrange, lat.dims if lat.flat[0] > lat.flat[-1] else ())
    found = _from_points(lat.flat, lon.flat, what)
    if found is None:
        return None
    return Space(lat.dims, found[0], _taking(found[1], len(lat.dims)))


def _rounded(lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return lat.round(DECIMALS), (lon.round(DECIMALS) % 360).round(DECIMALS)


def _from_points(lat: np.ndarray, lon: np.ndarray, what: str) -> tuple[Grid, np.ndarray] | None:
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
    if nside := _nside(len(lat)):
        pixels = Healpix(nside)
        nested = places[np.argsort(np.lexsort(_rounded(pixels.lat, pixels.lon)[::-1]))]
        if _same_places(lat[nested], lon[nested], pixels):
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


def _mapped(dims: tuple[str, ...], cells: int, pair: list[Variable], location: str, what: str) -> Space:
    grid = _read_weights(files.find([location])[0])
    if grid.cells != cells or (
        len(pair) == 2 and pair[0].flat.size == cells and np.nanmedian(abs(pair[0].flat - grid.lat)) > 0.01
    ):
        raise InputError(f"{location} holds weights for another grid than that of {what}.")
    return Space(dims, grid, _taking(np.arange(cells), len(dims)))


_WEIGHT_NAMES = {
    "ESMF": ("S", "row", "col", "yc_a", "xc_a", "yc_b", "xc_b"),
    "SCRIP": (
        "remap_matrix",
        "dst_address",
        "src_address",
        *(f"{end}_grid_center_{axis}" for end in ("src", "dst") for axis in ("lat", "lon")),
    ),
}


@cache
def _read_weights(file: files.File) -> Mapped:
    def degrees(variable: xr.DataArray) -> np.ndarray:
        return np.degrees(variable.values) if variable.attrs.get("units") == "radians" else variable.values

    with file.attempt(file.open) as dataset:
        keys = next((keys for keys in _WEIGHT_NAMES.values() if set(keys) <= set(dataset.variables)), None)
        if keys is None or dataset[keys[0]].size != dataset[keys[1]].size:
            raise InputError(f"{file.location} is not a file of first-order ESMF or SCRIP weights, with cell centres.")
        weights, rows, columns = (dataset[key].values.ravel() for key in keys[:3])
        if dataset.attrs.get("normalization") == "fracarea":  # Undone, so that a half-dry cell counts by half.
            weights = (
                weights * dataset["frac_b" if "frac_b" in dataset else "dst_grid_frac"].values[rows.astype(int) - 1]
            )
        lat, lon, *destination = (degrees(dataset[key]).astype(float).ravel() for key in keys[3:])
    found = _from_points(destination[0], destination[1], file.location)
    if found is None:
        raise InputError(f"The weights in {file.location} must lead to a lat-lon, Gaussian or HEALPix grid.")
    matrix = csr_array(
        (weights, (rows.astype(int) - 1, columns.astype(int) - 1)), shape=(len(destination[0]), len(lat))
    )
    return Mapped(lat, lon % 360, found[0], matrix[found[1]])
