"""A grid, and the order in which another program's tensors hold its cells."""

import numpy as np
import torch
from torch import Tensor

from esmdriver.grids.shapes import Grid, Healpix
from esmdriver.sources.regular import Arrange, latlon
from esmdriver.sources.space import ordered_healpix
from esmkernels.transfer import to_device


class Arrangement:
    """`arrange` goes from the program's `(..., *shape)` to our `(..., cell)`."""

    def __init__(self, grid: Grid, shape: tuple[int, ...], arrange: Arrange) -> None:
        self.grid, self.shape = grid, shape
        places = arrange(np.arange(np.prod(shape)).reshape(shape))
        if len(places) != np.prod(shape):
            raise ValueError("its grid repeats a latitude or a longitude")
        self._plain = bool((np.diff(places) == 1).all())
        self._ours, self._theirs = torch.from_numpy(places), torch.from_numpy(np.argsort(places))

    @classmethod
    def of_axes(cls, lat: np.ndarray, lon: np.ndarray) -> "Arrangement":
        grid, arrange = latlon(lat.astype(float), lon.astype(float), None, "The model's grid")
        return cls(grid, (len(lat), len(lon)), arrange)

    @classmethod
    def of_healpix(cls, grid: Healpix, order: str) -> "Arrangement":
        shape = (12, grid.nside, grid.nside) if order == "faces" else grid.shape
        return cls(grid, shape, ordered_healpix(("",) * len(shape), grid.nside, order, [], "The model").arrange)

    def theirs(self, values: Tensor) -> Tensor:
        return (values if self._plain else values[..., to_device(self._theirs, values.device)]).unflatten(
            -1, self.shape
        )

    def ours(self, values: Tensor) -> Tensor:
        values = values.flatten(-len(self.shape))
        return values if self._plain else values[..., to_device(self._ours, values.device)]
