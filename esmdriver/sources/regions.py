"""Turns a namelist's region into weights on a grid. Masks are read here, and `grids` weights boxes and points."""

import math

import numpy as np

from esmdriver.errors import InputError, suggest
from esmdriver.grids import boxes, points
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import MAX_CELLS, Grid, Mesh
from esmdriver.namelist.regions import Region
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources import files
from esmdriver.sources.coordinates import is_a
from esmdriver.sources.grid_detection import space_of
from esmdriver.sources.header import Header, Variable, read_header
from esmdriver.sources.irregular import is_position


def at_centres(region: Region, grid: Grid) -> np.ndarray:
    """Returns the region's weight in each cell, from 0 to 1. It is exactly 0 where a centre is outside the box.

    A point has the weight 1 in the cell that holds it.
    """
    if region.sigma and region.centre:
        return boxes.gaussian_weights(grid, region.centre, region.sigma) * _mask_map(region, grid)
    if not region.point:
        return boxes.weights_at_centres(grid, region.lat, region.lon, region.taper, _mask_map(region, grid))
    weights = np.zeros(grid.cells)
    cell = points.cell_at(grid, *region.point)
    if cell is not None:
        weights[cell] = 1
    return weights


def area_within(region: Region, grid: Grid) -> np.ndarray:
    """Returns the weight of each cell in a mean: the area on the unit sphere that it shares with the region."""
    if region.centre or region.taper or isinstance(grid, Mesh):
        return at_centres(region, grid) * grid.area
    return boxes.shared_area(grid, region.lat, region.lon) * _mask_map(region, grid)


def nearest_sea_hint(region: Region | None, grid: Grid, sea: np.ndarray) -> str:
    """Returns a sentence that names the sea cell nearest to a point, to follow an error about a region without sea.

    It starts with a space, and is empty unless the region is a point. `sea` is `(..., cell)`, and 0 on land.
    """
    if not region or not region.point:
        return ""
    sea_cells = np.flatnonzero((sea.reshape(-1, grid.cells) > 0).any(axis=0))
    if not len(sea_cells):
        return ""
    lat, lon = region.point
    cell = points.nearest_cell(grid, lat, lon, sea_cells)
    cell_lon = (grid.lon[cell] - lon + 180) % 360 - 180 + lon  # East or west, as the user wrote it.
    place = f"{{lat: {round(grid.lat[cell], 3):g}, lon: {round(cell_lon, 3):g}}}"
    return f" The sea cell nearest to the point {{lat: {lat:g}, lon: {lon:g}}} is at {place}."


def mask_levels(region: Region, grid: Grid) -> np.ndarray:
    """Returns the mask's mean over each cell, as `(map, cell)`. It is 0 where the file has no value or does not reach.

    A region without a mask has one map of ones.
    """
    if not region.mask:
        return np.ones((1, grid.cells))
    mask_grid, values = _read_mask(region, region.mask)
    if mask_grid == grid:
        return values
    means = values @ overlap(grid, mask_grid).T / grid.area
    return means.round(6).clip(0, 1)


def _mask_map(region: Region, grid: Grid) -> np.ndarray:
    levels = mask_levels(region, grid)
    if len(levels) > 1:
        raise InputError(f"The mask in {region.mask} has {len(levels)} levels or times. It must be one map.")
    return levels[0]


def _read_mask(region: Region, path: str) -> tuple[Grid, np.ndarray]:
    """Returns the grid of a mask's file, and the weights on it as `(map, cell)`."""
    file, *other_files = files.find([path])
    header = read_header(file)
    candidates = _possible_masks(header)
    only_candidate = candidates[0] if len(candidates) == 1 else ""
    name = region.variable or only_candidate
    if other_files or name not in header.variables:
        raise InputError(
            f"Name one file and its map, under 'variable', for the mask {path}. {suggest(name, candidates)}"
        )
    variable = header.variables[name]
    space = space_of(header, variable, FileSettings(type="replay", path=[path]))
    if math.prod(variable.shape) > MAX_CELLS * 8:
        raise InputError(f"{name} in {path}, of the shape {variable.shape}, is too large to be a mask.")

    with file.attempt(file.open) as dataset:
        stored = file.attempt(dataset.variables[name].transpose(..., *space.dims).load)
    values = space.arrange(stored.values).reshape(-1, space.grid.cells).astype(float)
    values = np.isin(values, region.codes) if region.codes else np.nan_to_num(values)
    full_weight = 100 if variable.text("units") in ("%", "percent") else 1
    values = values / full_weight
    if values.min() < 0 or values.max() > 1:
        raise InputError(
            f"The mask {name} in {path} runs from {values.min():g} to {values.max():g}, and weights lie from "
            "0 to 1. If these are basin numbers, choose among them with 'codes'."
        )
    return space.grid, values


def _possible_masks(header: Header) -> list[str]:
    """Returns the variables that could be a mask. On an unstructured grid they have one axis, as coordinates do."""
    bounds = {variable.text("bounds") for variable in header.variables.values()}
    arrays = [
        variable
        for variable in header.variables.values()
        if variable.dims and variable.name not in bounds and variable.name not in variable.dims
    ]
    maps = [variable.name for variable in arrays if variable.values is None]
    return maps or [variable.name for variable in arrays if not _is_coordinate(variable)]


def _is_coordinate(variable: Variable) -> bool:
    return is_position(variable, "lat") or is_position(variable, "lon") or is_a(variable, "time")
