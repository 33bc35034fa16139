"""Reads a grid that has a latitude and longitude for each cell, or a map projection that gives them."""

from collections.abc import Callable

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.mesh import make_mesh
from esmdriver.grids.shapes import Grid, digest
from esmdriver.sources import projection
from esmdriver.sources.coordinates import is_a
from esmdriver.sources.files import LIBRARY_LOCK
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.regular import Arrange, from_points, taking
from esmdriver.utils.cache import Arrays, cached

MAX_KEPT_GRIDS = 4  # Grids that stay in memory, so that an archive's files share theirs.

_grids: dict[str, tuple[Grid, Arrange]] = {}


def is_position(coordinate: Variable, role: str) -> bool:
    """Returns whether a coordinate is the true `lat` or `lon`. ICON's and MPAS's are known only by name and units."""
    if _in_radians(coordinate) and role in coordinate.name.lower():
        return True
    return is_a(coordinate, role) and coordinate.text("standard_name") not in ("grid_latitude", "grid_longitude")


def _in_radians(coordinate: Variable) -> bool:
    return coordinate.text("units").lower() in ("rad", "radian", "radians")


def latitudes_and_longitudes(header: Header, variable: Variable) -> tuple[list[Variable], list[Variable]]:
    """Returns the best candidates for a variable's latitude, and for its longitude.

    They are those with most axes, and of these the ones that the variable names as its own.
    """
    named = variable.text("coordinates").split()
    coordinates = [found for found in header.coordinates(variable) if found.dims]

    def best(role: str) -> list[Variable]:
        candidates = [found for found in coordinates if is_position(found, role)]
        most_axes = max((len(found.dims) for found in candidates), default=0)
        candidates = [found for found in candidates if len(found.dims) == most_axes]
        return [found for found in candidates if found.name in named] or candidates

    return best("lat"), best("lon")


def degrees(coordinate: Variable, values: np.ndarray | None = None) -> np.ndarray:
    """Returns a coordinate's values in degrees, or other values that are in its units."""
    values = np.asarray(coordinate.values, float) if values is None else values
    return np.degrees(values, dtype=float) if _in_radians(coordinate) else values


def irregular_grid(header: Header, variable: Variable, what: str) -> tuple[Grid, Arrange]:
    """Returns a variable's grid and the way to it. The grid is a mesh, unless its points prove to be regular.

    Corners come from the coordinates' bounds, or else from the projection. There may be none.
    """
    latitudes, longitudes = latitudes_and_longitudes(header, variable)
    projection_key = projection.description(header, variable)
    if not (latitudes and longitudes):
        return _remembered(
            projection_key, lambda: make_mesh(*projection.cells(header, variable, what), what, projected=True)
        )
    if "featureType" in header.attrs and len(latitudes[0].dims) == 1:
        raise InputError(f"{what} holds observations at points, not a grid. Map them onto a grid first.")
    lat = _preferably_bounded(header, latitudes)
    lon = _preferably_bounded(header, longitudes)

    def make() -> tuple[Grid, Arrange]:
        lat_values = degrees(lat)
        lon_values = degrees(lon)
        if regular := from_points(lat_values.ravel(), lon_values.ravel(), what):
            grid, places = regular
            return grid, taking(places, len(lat.dims))
        _require_one(latitudes, what)
        _require_one(longitudes, what)
        corners = _read_corners(header, lat, lon)
        if corners is None and projection_key:
            corners = projection.corners_around(header, variable, lat.dims, lat_values, lon_values)
        return make_mesh(lat_values, lon_values, corners, what, projected=bool(projection_key))

    centres_key = digest(*(np.asarray(found.values) for found in latitudes + longitudes))
    corners_key = _corners_digest(header, lat, lon)
    return _remembered(f"{lat.shape} {lat.text('units')} {centres_key} {corners_key} {projection_key}", make)


def _preferably_bounded(header: Header, candidates: list[Variable]) -> Variable:
    return next((found for found in candidates if _bounds(header, found)), candidates[0])


def _remembered(key: str, make: Callable[[], tuple[Grid, Arrange]]) -> tuple[Grid, Arrange]:
    """Returns the grid with a key, which is made unless it is among the latest few."""
    found = _grids.pop(key, None) or make()
    _grids[key] = found
    for old in list(_grids)[:-MAX_KEPT_GRIDS]:
        _grids.pop(old, None)
    return found


def _require_one(candidates: list[Variable], what: str) -> None:
    """Refuses candidates that differ. A staggered grid has several sets of coordinates, half a cell apart."""
    first, *others = candidates
    for other in others:
        difference = (degrees(other).ravel() - degrees(first).ravel() + 180) % 360 - 180
        if (abs(difference) > 1e-3).mean() > 0.5:
            raise InputError(
                f"{what} could lie at {first.name} or at {other.name}. Name its own latitude and longitude, and no "
                "others, in its attribute 'coordinates'."
            )


def _bounds(header: Header, coordinate: Variable) -> Variable | None:
    """Returns the variable that lists each cell's corners, along its last axis."""
    bounds = header.variables.get(coordinate.text("bounds"))
    return bounds if bounds and bounds.shape[:-1] == coordinate.shape and bounds.shape[-1] >= 3 else None


def _read_corners(header: Header, lat: Variable, lon: Variable) -> np.ndarray | None:
    """Returns `(2, *shape, corner)` in degrees. Corners are too large to be kept with each file's header."""
    lat_bounds, lon_bounds = _bounds(header, lat), _bounds(header, lon)
    if not lat_bounds or not lon_bounds or lat_bounds.shape != lon_bounds.shape:
        return None

    def read() -> np.ndarray:
        with LIBRARY_LOCK, header.file.open() as dataset:
            return np.stack(
                [degrees(lat, dataset[lat_bounds.name].values), degrees(lon, dataset[lon_bounds.name].values)]
            )

    return header.file.attempt(read)


def _corners_digest(header: Header, lat: Variable, lon: Variable) -> str:
    """Returns a text that is equal for equal corners. It is cached, so that each file's are read only once."""
    if not _bounds(header, lat):
        return ""

    def compute() -> Arrays:
        corners = _read_corners(header, lat, lon)
        return {"digest": np.array("" if corners is None else digest(corners))}

    file = header.file
    key = f"{file.location} {file.version} {lat.name} {lon.name}"
    found = cached("corners-1", key, compute) if file.version else compute()
    return str(found["digest"])
