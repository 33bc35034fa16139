"""Arrays as a CF store holds them, and a grid's coordinates in that form."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esmdriver.clock import Calendar
from esmdriver.grids.shapes import EARTH_RADIUS, Axis, Grid, Healpix, LatLon, Patch, named_grid


@dataclass(frozen=True)
class Array:
    """The description of one array in a store."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    values: np.ndarray | None = None  # Coordinates have them from the start.
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None

    @property
    def bytes(self) -> int:
        """The size of the array in float32."""
        return 4 * math.prod(self.shape)


def fixed(dims: tuple[str, ...], values: Any, **attrs: Any) -> Array:
    """Returns an array whose values are known from the start, as a coordinate's are."""
    return Array(dims, np.shape(values), attrs, np.asarray(values))


def space_arrays(grid: Grid) -> dict[str, Array]:
    """Returns a grid's coordinates, with the bounds of a lat-lon grid or the grid mapping of HEALPix."""
    north = {"standard_name": "latitude", "units": "degrees_north"}
    east = {"standard_name": "longitude", "units": "degrees_east"}
    if isinstance(grid, LatLon):
        return {
            "lat": fixed(("lat",), grid.rows.centres, **north, axis="Y", bounds="lat_bnds"),
            "lon": fixed(("lon",), grid.columns.centres, **east, axis="X", bounds="lon_bnds"),
            "lat_bnds": fixed(("lat", "bnds"), grid.rows.bounds),
            "lon_bnds": fixed(("lon", "bnds"), grid.columns.bounds),
        }
    assert isinstance(grid, Healpix | Patch)
    cells = grid.kept if isinstance(grid, Patch) else np.arange(grid.cells)
    mapping = {
        "indexing_scheme": "nested",
        "refinement_level": grid.nside.bit_length() - 1,
        "earth_radius": EARTH_RADIUS,
    }
    for_cdo = {"healpix_order": "nested", "healpix_nside": grid.nside}
    return {
        "cell": fixed(("cell",), cells.astype(np.int32), standard_name="healpix_index", units="1"),
        "lat": fixed(("cell",), grid.lat, **north),
        "lon": fixed(("cell",), grid.lon, **east),
        "crs": fixed((), np.int32(0), grid_mapping_name="healpix", **mapping, **for_cdo),
    }


def grid_from(mapping: Mapping[str, Any] | None, array: Callable[[str], np.ndarray]) -> Grid:
    """Returns the whole grid that `space_arrays` described, from any attributes of `crs` and from the arrays."""
    if mapping:
        return named_grid(f"hpx{mapping['healpix_nside']}")
    return LatLon(Axis(array("lat"), array("lat_bnds")), Axis(array("lon"), array("lon_bnds")))


def space_axes(grid: Grid) -> dict[str, int]:
    """Returns the name and size of each axis that a grid has in a store."""
    names = ("lat", "lon") if isinstance(grid, LatLon) else ("cell",)
    return dict(zip(names, grid.shape))


def space_attributes(grid: Grid, *coordinates: str) -> dict[str, str]:
    """Returns the attributes that tie a variable to its grid, and to any other auxiliary coordinates."""
    if not isinstance(grid, LatLon):
        return {"grid_mapping": "crs", "coordinates": " ".join(["lat", "lon", *coordinates])}
    return {"coordinates": " ".join(coordinates)} if coordinates else {}


def time_arrays(
    name: str, calendar: Calendar, origin: int, stamps: np.ndarray, bounds: np.ndarray | None
) -> dict[str, Array]:
    """Returns a time axis in seconds since `origin`, and its bounds if it has any."""
    attrs = {"units": f"seconds since {calendar.date(origin).isoformat(' ')}", "calendar": calendar.name, "axis": "T"}
    arrays = {}
    if bounds is not None:
        attrs["bounds"] = f"{name}_bnds"
        arrays[f"{name}_bnds"] = fixed((name, "bnds"), (bounds - origin).astype(float))
    return {name: fixed((name,), (stamps - origin).astype(float), standard_name="time", **attrs), **arrays}


def member_array(size: int) -> Array:
    """Returns the coordinate of an ensemble's members."""
    return fixed(("member",), np.arange(size, dtype=np.int32), standard_name="realization", units="1")


def depth_array(name: str, depth: tuple[float, ...]) -> Array:
    """Returns a coordinate of depths in metres."""
    return fixed((name,), np.array(depth, float), standard_name="depth", units="m", positive="down", axis="Z")


def axis_names(base: str, kinds: Iterable[Hashable]) -> dict[Any, str]:
    """Returns a name for each distinct kind of an axis: `depth`, `depth_2` and so on."""
    return {kind: f"{base}_{k + 1}" if k else base for k, kind in enumerate(dict.fromkeys(kinds))}
