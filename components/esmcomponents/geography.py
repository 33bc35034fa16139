"""Embedded maps, on any grid."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Grid, named_grid
from esmdriver.registry import locate
from esmdriver.sources.files import find


def embedded(file: str, variable: str, grid: Grid) -> Tensor:
    """A variable of `builtin:FILE` as `(..., cell)`, with a value in every cell."""
    with find([locate(f"builtin:{file}")])[0].open() as dataset:
        values = dataset[variable].values
        source = named_grid(dataset.attrs["grid"])
    values = values.reshape(*values.shape[:-2], -1)
    wet = np.isfinite(values).reshape(-1, source.cells).all(0)
    return Regridder(source, wet, grid)(torch.tensor(values, dtype=torch.float32))


@cache
def land_fraction(grid: Grid) -> Tensor:
    return embedded("surface", "land", grid)


def sea(grid: Grid) -> np.ndarray:
    """The cells that are at least half sea."""
    return (land_fraction(grid) <= 0.5 + 1e-6).numpy()
