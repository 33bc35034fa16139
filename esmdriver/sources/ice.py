"""What missing sea ice means. It may be open water, or a place that the satellite did not see."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.grids.shapes import Grid
from esmdriver.sources.header import Variable

POLE_HOLE = 84.0  # The widest, that of the SMMR, begins just north of this latitude.
ICE_FREE = 45.0  # Nearer the equator, missing ice is none. Polar products end about here.


def is_floe_thickness(variable: Variable) -> bool:
    """Whether a thickness is that of the ice itself, and so not its volume for each unit of the sea's area."""
    methods = variable.text("cell_methods")
    if "where" in methods:
        return "where sea_ice" in methods
    return variable.name.lower() in ("sithick", "icetk", "sithic")


def shows_open_water(values: np.ndarray, grid: Grid) -> bool:
    """Returns whether a record of ice can be taken to be missing only on land.

    That is so if it stores open water as 0, or if too little is missing to be the land and the open ocean.
    """
    seen = ~np.isnan(values)
    stores_zeros = np.count_nonzero(values[seen] == 0) > 0.1 * seen.sum()
    return stores_zeros or not seen.any() or grid.area[seen].sum() > 0.4 * grid.area.sum()


class MissingIce:
    """Settles the cells of `sea` in which a record of ice has no value.

    With `fill`, an unobserved cell takes the value of the nearest observed one. Otherwise it stays missing.
    """

    def __init__(self, grid: Grid, sea: np.ndarray, fill: bool) -> None:
        self._grid, self._sea, self._fill = grid, sea, fill
        self._nearest = lru_cache(2)(self._find_nearest)

    def __call__(self, record: Tensor) -> Tensor:
        values = record.numpy().copy()
        for one in values.reshape(-1, self._grid.cells):
            missing = self._sea & np.isnan(one)
            if not missing.any() or missing.sum() == self._sea.sum():
                continue
            unseen = missing & self._unobserved(one)
            one[missing & ~unseen] = 0
            if self._fill and unseen.any():
                one[unseen] = one[self._nearest(unseen.tobytes())]
        return torch.from_numpy(values)

    def _unobserved(self, one: np.ndarray) -> np.ndarray:
        """A file that stores open water as 0 has other reasons for a gap. One that does not has only its pole hole."""
        lat, seen = self._grid.lat, self._sea & ~np.isnan(one)
        if np.count_nonzero(one[seen] == 0) > 0.1 * seen.sum():
            return abs(lat) > ICE_FREE
        rim = self._sea & (lat > POLE_HOLE - 5) & (lat <= POLE_HOLE)
        return (lat > POLE_HOLE) & (np.count_nonzero(one[rim] > 0) > rim.sum() / 2)

    def _find_nearest(self, holes: bytes) -> np.ndarray:
        from scipy.spatial import KDTree

        unseen = np.frombuffer(holes, bool)
        known = np.flatnonzero(self._sea & ~unseen)
        return known[KDTree(self._grid.xyz[known], balanced_tree=False).query(self._grid.xyz[unseen])[1]]
