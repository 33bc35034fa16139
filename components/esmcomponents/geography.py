"""The maps that ship with esmdriver, such as the coastline, on any grid."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Grid, named_grid
from esmdriver.registry import locate
from esmdriver.sources.files import find


def embedded(file: str, variable: str, grid: Grid) -> Tensor:
    """Returns a variable of `builtin:FILE` on the grid, as `(..., cell)`, with a value in every cell."""
    with find([locate(f"builtin:{file}")])[0].open() as dataset:
        values = dataset[variable].values
        source = named_grid(dataset.attrs["grid"])
    values = values.reshape(*values.shape[:-2], -1)
    wet = np.isfinite(values).reshape(-1, source.cells).all(0)
    regrid = Regridder(source, wet, grid)
    return regrid(torch.tensor(values, dtype=torch.float32))


@cache
def land_fraction(grid: Grid) -> Tensor:
    """Returns the share of each cell that is land."""
    return embedded("surface", "land", grid)


def sea(grid: Grid) -> np.ndarray:
    """Returns a mask that is True in the cells that are at least half sea."""
    return (land_fraction(grid) <= 0.5 + 1e-6).numpy()
