"""A region's weight in each cell of a grid."""

import math

import numpy as np

from esmdriver.errors import InputError, suggest
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import MAX_CELLS, Grid, LatLon, Mesh
from esmdriver.namelist.regions import Region
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources import files
from esmdriver.sources.header import Header, read_header
from esmdriver.sources.irregular import is_position
from esmdriver.sources.names import is_a
from esmdriver.sources.space import space_of


def at_centres(region: Region, grid: Grid) -> np.ndarray:
    """From 0 to 1, and exactly 0 in a cell whose centre is outside the box."""
    (south, north), (west, east) = region.lat, region.lon
    width = (east - west) % 360
    eastward = (grid.lon - west) % 360
    margins = [grid.lat - south] * (south > -90) + [north - grid.lat] * (north < 90)
    margins += [eastward, width - eastward] * (width > 0)
    weight = _masked(region, grid)
    for margin in margins:
        weight *= np.sin(np.pi / 2 * np.clip(margin / region.taper, 0, 1)) ** 2 if region.taper else margin >= 0
    return weight


def area_within(region: Region, grid: Grid) -> np.ndarray:
    """The weight of each cell in a mean: the area on the unit sphere that it shares with the region."""
    if region.taper or isinstance(grid, Mesh):
        return at_centres(region, grid) * grid.area
    return overlap(LatLon.box(*region.lat, *region.lon), grid).toarray()[0] * _masked(region, grid)


def _masked(region: Region, grid: Grid) -> np.ndarray:
    if len(levels := mask_levels(region, grid)) > 1:
        raise InputError(f"The mask in {region.mask} has {len(levels)} levels or times. It must be one map.")
    return levels[0]


def mask_levels(region: Region, grid: Grid) -> np.ndarray:
    """`(map, cell)`: the mask's mean over each cell. Where the file has no value, or does not reach, the mask is 0."""
    if not region.mask:
        return np.ones((1, grid.cells))
    file, *others = files.find([region.mask])
    header = read_header(file)
    maps = _maps(header)
    name = region.variable or (next(iter(maps)) if len(maps) == 1 else "")
    if others or name not in header.variables:
        raise InputError(
            f"Name one file and its map, under 'variable', for the mask {region.mask}. {suggest(name, maps)}"
        )
    variable = header.variables[name]
    space = space_of(header, variable, FileSettings(type="replay", path=[region.mask]))
    if math.prod(variable.shape) > MAX_CELLS * 8:
        raise InputError(f"{name} in {region.mask}, of the shape {variable.shape}, is too large to be a mask.")
    with file.attempt(file.open) as dataset:
        stored = file.attempt(dataset.variables[name].transpose(..., *space.dims).load)
    values = space.arrange(stored.values).reshape(-1, space.grid.cells).astype(float)
    values = np.isin(values, region.codes) if region.codes else np.nan_to_num(values)
    values = values / (100 if variable.text("units") in ("%", "percent") else 1)
    if values.min() < 0 or values.max() > 1:
        raise InputError(
            f"The mask {name} in {region.mask} runs from {values.min():g} to {values.max():g}, and weights lie from "
            "0 to 1. If these are basin numbers, choose among them with 'codes'."
        )
    return values if space.grid == grid else (values @ overlap(grid, space.grid).T / grid.area).round(6).clip(0, 1)


def _maps(header: Header) -> list[str]:
    """The variables that could be a mask. On an unstructured grid they have only one axis, as coordinates do."""
    bounds = {variable.text("bounds") for variable in header.variables.values()}
    arrays = [v for v in header.variables.values() if v.dims and v.name not in bounds and v.name not in v.dims]
    maps = [v.name for v in arrays if v.values is None]
    return maps or [v.name for v in arrays if not (is_position(v, "lat") or is_position(v, "lon") or is_a(v, "time"))]
