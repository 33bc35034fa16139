"""Finds a variable's grid, and the way from the file's order of cells to the grid's."""

import math
from dataclasses import dataclass, replace

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.shapes import MAX_CELLS, Grid, Healpix, LatLon, Mesh
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources import files
from esmdriver.sources.header import Header, Variable, read_header
from esmdriver.sources.irregular import degrees, irregular_grid, is_position, latitudes_and_longitudes
from esmdriver.sources.names import coordinate
from esmdriver.sources.projection import projected_axes
from esmdriver.sources.regular import Arrange, latlon, nside_of, same_places, taking
from esmdriver.sources.weights_file import read_weights
from esmkernels import healpix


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
    if settings.grid_file:
        header = _with_grid_file(header, variable, settings, what)
    pair = [found[0] for found in latitudes_and_longitudes(header, variable) if found]
    axes = projected_axes(header, variable)
    dims = tuple(dict.fromkeys(dim for c in (pair if len(pair) == 2 else axes) for dim in c.dims))
    dims = dims or variable.dims[-3 if settings.order == "faces" else -2 if settings.weights else -1 :]
    cells = math.prod(variable.shape[variable.dims.index(dim)] for dim in dims)
    if cells > MAX_CELLS:
        raise InputError(f"{what} has more than {MAX_CELLS:,} cells, the limit for a grid.")
    if settings.weights:
        return _mapped(dims, cells, pair, settings.weights, what)
    mapping = header.variables.get(variable.text("grid_mapping"))
    stated = (mapping.text("indexing_scheme") or mapping.text("healpix_order")) if mapping else ""
    if (order := settings.order or {"nest": "nested"}.get(stated, stated)) and nside_of(cells):
        return ordered_healpix(dims, nside_of(cells), order, pair, what)
    if len(pair) == 2 and len(dims) == 2 and len(pair[0].dims) == len(pair[1].dims) == 1:
        return _from_axes(header, variable, pair[0], pair[1], what)
    if (len(pair) == 2 and pair[0].dims == pair[1].dims) or (len(pair) < 2 and axes):
        return Space(dims, *irregular_grid(header, variable, what))
    raise InputError(
        f"{what}, with the axes {variable.dims}, is not on a grid that its coordinates identify. If its latitudes and "
        "longitudes are in another file, name that under 'grid_file'. For HEALPix, say how the cells are laid out "
        "with 'order: nested', 'ring' or 'faces'."
    )


def space_of_mask(header: Header, mask: Variable, settings: FileSettings, field: Space) -> Space:
    """The mask of a mesh often lacks the corners that its fields have, or any coordinates. Its shape then decides."""
    grid, axes = field.grid, len(field.dims)
    transposed = axes > 1 and mask.dims[-axes:] == field.dims[::-1]
    if isinstance(grid, Mesh) and mask.shape[-axes:] == grid.stored_shape and not transposed:
        latitudes = [lat for lat in latitudes_and_longitudes(header, mask)[0] if lat.shape == grid.stored_shape]
        if not latitudes or any(np.nanmedian(abs(field.arrange(degrees(lat)) - grid.lat)) < 0.01 for lat in latitudes):
            return replace(field, dims=mask.dims[-axes:])
    return space_of(header, mask, settings)


def _with_grid_file(header: Header, variable: Variable, settings: FileSettings, what: str) -> Header:
    """The header of the file that holds the coordinates, with the variable's names for its horizontal axes."""
    other = read_header(files.find([str(settings.grid_file)], settings.storage)[0])
    latitudes = [v for v in other.variables.values() if v.dims and v.values is not None and is_position(v, "lat")]
    fitting = [lat for lat in latitudes if lat.shape == variable.shape[-len(lat.dims) :]]
    if not fitting:
        raise InputError(
            f"{other.file.location} has no latitude for each cell of {what}, whose shape is {variable.shape}. "
            "Name the file of this grid under 'grid_file'."
        )
    # Staggered grids have equal shapes, so the names of the axes go first.
    fitting = [lat for lat in fitting if lat.dims == variable.dims[-len(lat.dims) :]] or fitting
    dims = max((lat.dims for lat in fitting), key=len)
    renamed = variable.dims[-len(dims) :]
    shape = variable.shape[-len(dims) :]
    variables = {
        name: replace(found, dims=renamed + found.dims[len(dims) :])
        for name, found in other.variables.items()
        if found.shape[: len(dims)] == shape and (found.dims[: len(dims)] == dims or dims != renamed)
    }
    return replace(other, variables=variables)


def ordered_healpix(dims: tuple[str, ...], nside: int, order: str, pair: list[Variable], what: str) -> Space:
    ring, turns = healpix.rings(nside)
    stored = {"nested": np.arange(len(ring)), "ring": np.lexsort((turns, ring)), "faces": healpix.faces(nside).ravel()}
    if order not in stored:
        raise InputError(f"{what} has the HEALPix order '{order}', which is not one of {', '.join(stored)}.")
    grid, places = Healpix(nside), np.argsort(stored[order])
    if len(pair) == 2 and not same_places(pair[0].flat[places], pair[1].flat[places], grid):
        raise InputError(f"{what} is said to be in {order} order, and its latitudes and longitudes say otherwise.")
    return Space(dims, grid, taking(places, len(dims)))


def _from_axes(header: Header, variable: Variable, lat: Variable, lon: Variable, what: str) -> Space:
    """A grid of rows and columns. MOM writes such axes for a tripolar grid too, where they are wrong in the Arctic."""
    mom6 = "nominal" in lat.text("long_name")
    mom5 = lat.text("long_name").endswith("cell latitude") and "geolat" in variable.text("coordinates")
    if mom6 or (mom5 and lat.flat.max() > 65):
        raise InputError(
            f"{what} is on a curvilinear grid, and its axes {lat.name} and {lon.name} are only nominal. Name the file "
            "that holds geolat and geolon, such as ocean_static.nc, under 'grid_file'."
        )
    bounds = header.bounds(lat)
    grid, arrange = latlon(degrees(lat), degrees(lon), None if bounds is None else degrees(lat, bounds), what)
    return Space((*lat.dims, *lon.dims), grid, arrange, lat.dims if lat.flat[0] > lat.flat[-1] else ())


def _mapped(dims: tuple[str, ...], cells: int, pair: list[Variable], location: str, what: str) -> Space:
    grid = read_weights(files.find([location])[0])
    if grid.cells != cells or (
        len(pair) == 2 and pair[0].flat.size == cells and np.nanmedian(abs(degrees(pair[0]).ravel() - grid.lat)) > 0.01
    ):
        raise InputError(f"{location} holds weights for another grid than that of {what}.")
    return Space(dims, grid, taking(np.arange(cells), len(dims)))
