"""Reads a grid that has a latitude and longitude for each cell, or a map projection that gives them."""

from collections.abc import Callable

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.mesh import make_mesh
from esmdriver.grids.shapes import Grid, digest
from esmdriver.sources import projection
from esmdriver.sources.files import LIBRARY_LOCK
from esmdriver.sources.header import Header, Variable
from esmdriver.sources.names import is_a
from esmdriver.sources.regular import Arrange, from_points, taking
from esmdriver.utils.cache import Arrays, cached

KEPT = 4  # Grids that stay in memory, so that an archive's files share theirs.

_grids: dict[str, tuple[Grid, Arrange]] = {}


def is_position(coordinate: Variable, role: str) -> bool:
    """Whether a coordinate is the true `lat` or `lon`. ICON's and MPAS's are known only by name and units."""
    if _in_radians(coordinate) and role in coordinate.name.lower():
        return True
    return is_a(coordinate, role) and coordinate.text("standard_name") not in ("grid_latitude", "grid_longitude")


def _in_radians(coordinate: Variable) -> bool:
    return coordinate.text("units").lower() in ("rad", "radian", "radians")


def latitudes_and_longitudes(header: Header, variable: Variable) -> tuple[list[Variable], list[Variable]]:
    """The best candidates for each: those with most axes, and of these the ones that the variable names as its own."""
    named = variable.text("coordinates").split()
    coordinates = [c for c in header.coordinates(variable) if c.dims]

    def best(role: str) -> list[Variable]:
        found = [c for c in coordinates if is_position(c, role)]
        most = max((len(c.dims) for c in found), default=0)
        found = [c for c in found if len(c.dims) == most]
        return [c for c in found if c.name in named] or found

    return best("lat"), best("lon")


def degrees(coordinate: Variable, values: np.ndarray | None = None) -> np.ndarray:
    """A coordinate's values in degrees, or other values that are in its units."""
    values = np.asarray(coordinate.values, float) if values is None else values
    return np.degrees(values, dtype=float) if _in_radians(coordinate) else values


def irregular_grid(header: Header, variable: Variable, what: str) -> tuple[Grid, Arrange]:
    """Corners come from the coordinates' bounds, or else from the projection. There may be none."""
    latitudes, longitudes = latitudes_and_longitudes(header, variable)
    plane = projection.description(header, variable)
    if not (latitudes and longitudes):
        return _remembered(plane, lambda: make_mesh(*projection.cells(header, variable, what), what, projected=True))
    if "featureType" in header.attrs and len(latitudes[0].dims) == 1:
        raise InputError(f"{what} holds observations at points, not a grid. Map them onto a grid first.")
    lat, lon = (max(found, key=lambda c: bool(_bounds(header, c))) for found in (latitudes, longitudes))

    def make() -> tuple[Grid, Arrange]:
        centres = degrees(lat), degrees(lon)
        if regular := from_points(centres[0].ravel(), centres[1].ravel(), what):
            return regular[0], taking(regular[1], len(lat.dims))
        _require_one(latitudes, what)
        _require_one(longitudes, what)
        corners = _read_corners(header, lat, lon)
        if corners is None and plane:
            corners = projection.corners_around(header, variable, lat.dims, *centres)
        return make_mesh(*centres, corners, what, projected=bool(plane))

    places = digest(*(np.asarray(c.values) for c in latitudes + longitudes))
    return _remembered(f"{lat.shape} {lat.text('units')} {places} {_corners_digest(header, lat, lon)} {plane}", make)


def _remembered(key: str, make: Callable[[], tuple[Grid, Arrange]]) -> tuple[Grid, Arrange]:
    found = _grids.pop(key, None) or make()
    _grids[key] = found
    for old in list(_grids)[:-KEPT]:
        _grids.pop(old, None)
    return found


def _require_one(candidates: list[Variable], what: str) -> None:
    """A staggered grid has several sets of coordinates, half a cell apart."""
    first, *others = candidates
    for other in others:
        difference = (degrees(other).ravel() - degrees(first).ravel() + 180) % 360 - 180
        if (abs(difference) > 1e-3).mean() > 0.5:
            raise InputError(
                f"{what} could lie at {first.name} or at {other.name}. Name its own latitude and longitude, and no "
                "others, in its attribute 'coordinates'."
            )


def _bounds(header: Header, coordinate: Variable) -> Variable | None:
    """The variable that lists each cell's corners, along its last axis."""
    bounds = header.variables.get(coordinate.text("bounds"))
    return bounds if bounds and bounds.shape[:-1] == coordinate.shape and bounds.shape[-1] >= 3 else None


def _read_corners(header: Header, lat: Variable, lon: Variable) -> np.ndarray | None:
    """`(2, *shape, corner)` in degrees. They are too large to be kept with each file's header."""
    lat_bounds, lon_bounds = _bounds(header, lat), _bounds(header, lon)
    if not lat_bounds or not lon_bounds or lat_bounds.shape != lon_bounds.shape:
        return None

    def read() -> np.ndarray:
        with LIBRARY_LOCK, header.file.open() as dataset:
            return np.stack([degrees(c, dataset[c.text("bounds")].values) for c in (lat, lon)])

    return header.file.attempt(read)


def _corners_digest(header: Header, lat: Variable, lon: Variable) -> str:
    """Tells whether files have the same corners. It is cached, so that each file's are read only once."""
    if not _bounds(header, lat):
        return ""

    def compute() -> Arrays:
        corners = _read_corners(header, lat, lon)
        return {"digest": np.array("" if corners is None else digest(corners))}

    file = header.file
    key = f"{file.location} {file.mark} {lat.name} {lon.name}"
    found = cached("corners-1", key, compute) if file.mark else compute()
    return str(found["digest"])
