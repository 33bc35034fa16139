"""Corrects records of sea ice: for how a thickness is defined, and for what a missing value means.

Missing ice may be open water, or a place that the satellite did not see.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.shapes import Grid
from esmdriver.sources.header import Variable
from esmdriver.sources.layout import Layout
from esmdriver.sources.records import Records

ICE_FIELDS = ("sic", "sit")

POLE_HOLE = 84.0  # The widest, that of the SMMR, begins just north of this latitude.
ICE_FREE = 45.0  # Nearer the equator, missing ice is none. Polar products end about here.


def is_floe_thickness(variable: Variable) -> bool:
    """Returns whether a thickness is that of the ice itself, and not its volume for each unit of the sea's area."""
    methods = variable.text("cell_methods")
    if "where" in methods:
        return "where sea_ice" in methods
    return variable.name.lower() in ("sithick", "icetk", "sithic")


class VolumePerArea:
    """Turns the thickness of floes into `sit`, which is the ice's volume for each unit of the sea's area."""

    def __init__(self, thickness: Layout, concentration: Records | None) -> None:
        self._problem = (
            f"{thickness.what} is the thickness of the floes. To make sit of it, the same source needs the ice's "
            "concentration, on the same grid and at the same times. Add that to its 'path'."
        )
        if concentration is None or concentration.layouts[0].space.grid != thickness.space.grid:
            raise InputError(self._problem)
        self._concentration = concentration

    def __call__(self, thickness: Tensor, stamp: int) -> Tensor:
        """Returns a record of thickness times the concentration at the same time."""
        stamps = self._concentration.stamps
        if stamp not in stamps:
            raise InputError(self._problem)
        cover = self._concentration.load(int(np.searchsorted(stamps, stamp)))
        return (thickness * cover).where(cover != 0, 0)


def shows_open_water(values: np.ndarray, grid: Grid) -> bool:
    """Returns whether a record of ice can be taken to be missing only on land.

    That is so if it stores open water as 0, or if too little is missing to be the land and the open ocean.
    """
    seen = ~np.isnan(values)
    return _stores_zeros(values[seen]) or not seen.any() or grid.area[seen].sum() > 0.4 * grid.area.sum()


def _stores_zeros(observed: np.ndarray) -> bool:
    return bool(np.count_nonzero(observed == 0) > 0.1 * len(observed))


class MissingIce:
    """Settles the cells of `sea` in which a record of ice has no value.

    With `fill`, an unobserved cell takes the value of the nearest observed one. Otherwise it stays missing.
    """

    def __init__(self, grid: Grid, sea: np.ndarray, fill: bool) -> None:
        self._grid = grid
        self._sea = sea
        self._fill = fill
        self._nearest = lru_cache(2)(self._find_nearest)

    def __call__(self, record: Tensor, stamp: int) -> Tensor:
        """Returns a copy of a record, with 0 where missing ice means open water."""
        values = record.numpy().copy()
        for ice in values.reshape(-1, self._grid.cells):
            missing = self._sea & np.isnan(ice)
            if not missing.any() or missing.sum() == self._sea.sum():
                continue
            unseen = missing & self._may_be_unobserved(ice)
            ice[missing & ~unseen] = 0
            if self._fill and unseen.any():
                ice[unseen] = ice[self._nearest(unseen.tobytes())]
        return torch.from_numpy(values)

    def _may_be_unobserved(self, ice: np.ndarray) -> np.ndarray:
        """A file that stores open water as 0 has other reasons for a gap. One that does not has only its pole hole."""
        lat = self._grid.lat
        if _stores_zeros(ice[self._sea & ~np.isnan(ice)]):
            return abs(lat) > ICE_FREE
        rim = self._sea & (lat > POLE_HOLE - 5) & (lat <= POLE_HOLE)
        is_ringed_by_ice = np.count_nonzero(ice[rim] > 0) > rim.sum() / 2
        return (lat > POLE_HOLE) & is_ringed_by_ice

    def _find_nearest(self, unseen_bytes: bytes) -> np.ndarray:
        """Returns the nearest observed cell to each unseen one. The mask comes as bytes, which can key a cache."""
        from scipy.spatial import KDTree

        unseen = np.frombuffer(unseen_bytes, bool)
        observed = np.flatnonzero(self._sea & ~unseen)
        _, nearest = KDTree(self._grid.xyz[observed], balanced_tree=False).query(self._grid.xyz[unseen])
        return observed[nearest]
