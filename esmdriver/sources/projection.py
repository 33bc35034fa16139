"""The centres and corners of a grid that is given by x, y and a CF grid mapping."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from esmdriver.errors import InputError
from esmdriver.fields import conversion, measures
from esmdriver.grids.shapes import digest, unit_vectors
from esmdriver.sources.header import Header, Variable

if TYPE_CHECKING:
    from pyproj import CRS

AXES = {"projection_x_coordinate": "x", "projection_y_coordinate": "y", "grid_longitude": "x", "grid_latitude": "y"}
PROJ_STRINGS = ("proj4text", "proj4_string", "proj4")  # Attributes in which NSIDC and OSI SAF repeat the mapping.


def _mapping(header: Header, variable: Variable) -> Variable | None:
    """Returns a variable's map projection, if it has one. The attribute is a name, or has the form 'crs: x y'."""
    mapping = header.variables.get(variable.text("grid_mapping").partition(":")[0])
    unprojected = mapping and mapping.text("grid_mapping_name") in ("latitude_longitude", "healpix")
    return None if unprojected else mapping


def projected_axes(header: Header, variable: Variable) -> list[Variable]:
    """Returns the y and x of a variable that has a map projection, or an empty list."""
    if not _mapping(header, variable):
        return []
    axes: dict[str, Variable] = {}
    for axis in header.coordinates(variable):
        if len(axis.dims) == 1 and axis.shape[0] > 1:
            role = AXES.get(axis.text("standard_name")) or axis.text("axis") or axis.name
            axes.setdefault(role.lower(), axis)
    if "x" not in axes or "y" not in axes or axes["x"].dims == axes["y"].dims:
        return []
    return [axes["y"], axes["x"]]


def description(header: Header, variable: Variable) -> str:
    """Returns a text that is equal for equal projected grids, and empty for any other grid."""
    mapping = _mapping(header, variable)
    axes = projected_axes(header, variable)
    if not mapping or not axes:
        return ""
    return f"{mapping.attrs} {[axis.text('units') for axis in axes]} {digest(*(axis.flat for axis in axes))}"


def cells(header: Header, variable: Variable, what: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the cells' latitudes and longitudes `(y, x)`, and their corners `(2, y, x, 4)`, in degrees."""
    y, x = projected_axes(header, variable)
    systems = _systems(header, variable)
    cure = "Correct it, or name a file with the cells' latitudes and longitudes under 'grid_file'."
    if not systems:
        raise InputError(f"The grid mapping of {what} is incomplete, or is not a projection of the CF rules. {cure}")
    centres, *others = (_unprojected(crs, y, x, corners=False) for crs in systems)
    if not all(_agree(centres, other) for other in others):
        raise InputError(f"The grid mapping of {what} describes two different projections. {cure}")
    return centres[0], centres[1], _corners(systems[0], y, x)


def corners_around(
    header: Header, variable: Variable, dims: tuple[str, ...], lat: np.ndarray, lon: np.ndarray
) -> np.ndarray | None:
    """Returns the corners for a file's own latitudes and longitudes, if the projection gives the same centres."""
    y, x = projected_axes(header, variable)
    if set(dims) != {*y.dims, *x.dims}:
        return None
    order = (0, 1, 2) if dims == y.dims + x.dims else (0, 2, 1)
    for crs in _systems(header, variable):
        with suppress(InputError):  # The axes have no usable units.
            if _agree(np.stack([lat, lon]), _unprojected(crs, y, x, corners=False).transpose(order)):
                return _corners(crs, y, x).transpose(*order, 3)
    return None


def _systems(header: Header, variable: Variable) -> list["CRS"]:
    """Returns each readable description of the projection."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    mapping = _mapping(header, variable)
    assert mapping
    systems = []
    with suppress(CRSError, KeyError, TypeError, ValueError):
        # Without a prime meridian, pyproj spends a third of a second on looking up Greenwich.
        systems.append(CRS.from_cf({"longitude_of_prime_meridian": 0.0} | _cf_attributes(header, variable, mapping)))
    for text in filter(None, map(mapping.text, PROJ_STRINGS)):
        with suppress(CRSError):
            systems.append(CRS(text))
    return [crs for crs in systems if crs.is_projected or crs.is_derived]


def _cf_attributes(header: Header, variable: Variable, mapping: Variable) -> dict[str, Any]:
    """Returns a grid mapping's attributes as pyproj takes them. CF gives the false origin in the units of the axes."""
    attrs = dict(mapping.attrs)
    for key, axis in zip(("false_northing", "false_easting"), projected_axes(header, variable)):
        if key in attrs and measures(axis.text("units"), "m"):
            attrs[key] = float(attrs[key]) * conversion(axis.text("units"), "m", axis.name)[0]
    # NSIDC gives the meridian that points up on the map, where CF means the one that points down.
    vertical = "straight_vertical_longitude_from_pole"
    origin = "longitude_of_projection_origin"
    if vertical in attrs and origin in attrs and (float(attrs[vertical]) - float(attrs[origin])) % 360 == 180:
        attrs[vertical] = attrs[origin]
    return attrs


def _unprojected(crs: "CRS", y: Variable, x: Variable, corners: bool) -> np.ndarray:
    """Returns `(2, y, x)`: the latitudes and longitudes of the centres, or of the points between and around them."""
    from pyproj import Transformer

    axes = []
    for axis in (x, y):
        values = axis.flat
        if crs.is_projected:
            if not axis.text("units"):
                raise InputError(f"The projected axis {axis.name} has no units. Give it some, such as m or km.")
            metres = conversion(axis.text("units"), "m", axis.name)[0]
            values = values * metres / crs.axis_info[0].unit_conversion_factor
        if corners:
            padded = np.pad(values, 1, "reflect", reflect_type="odd")
            values = (padded[:-1] + padded[1:]) / 2
        axes.append(values)
    transformer = Transformer.from_crs(crs, "+proj=longlat +ellps=WGS84", always_xy=True)
    lon, lat = transformer.transform(*np.meshgrid(*axes))
    places = np.stack([lat, lon])
    return np.where(np.isfinite(places), places, np.nan)  # A map's corners can lie off the globe.


def _corners(crs: "CRS", y: Variable, x: Variable) -> np.ndarray:
    nodes = _unprojected(crs, y, x, corners=True)
    return np.stack([nodes[:, :-1, :-1], nodes[:, :-1, 1:], nodes[:, 1:, 1:], nodes[:, 1:, :-1]], -1)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether nine in ten of the centres `(2, y, x)` are within a quarter of a cell of each other."""
    points = unit_vectors(*first)
    others = unit_vectors(*second)
    spacing = np.linalg.norm(np.diff(points, axis=1), axis=-1)
    distance = np.linalg.norm(points - others, axis=-1)[:, 1:]
    known = np.isfinite(spacing + distance)
    return bool(known.any() and (distance[known] < spacing[known] / 4).mean() > 0.9)
