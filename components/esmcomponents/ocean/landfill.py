"""Fills land by linear interpolation along circles of latitude, so that convolutions see smooth fields."""

import numpy as np
from scipy.sparse import block_diag, csr_array

from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse


def zonal_fill(grid: Grid, wet: np.ndarray) -> Sparse:
    """For the mask `(channel, cell)`, the map over that flattened pair of axes. It never reads a land cell."""
    distinct = {mask.tobytes(): mask for mask in wet}
    blocks = {key: _fill(grid, mask) for key, mask in distinct.items()}
    return Sparse(block_diag([blocks[mask.tobytes()] for mask in wet]))


def _fill(grid: Grid, wet: np.ndarray) -> csr_array:
    latitudes, ring = np.unique(grid.lat, return_inverse=True)
    # A circle with no sea borrows the nearest one that has some.
    with_sea = np.unique(ring[wet])
    donor = with_sea[abs(latitudes[:, None] - latitudes[with_sea]).argmin(1)][ring]
    # On one axis, each circle's sea cells three times round, so that every longitude lies between two of them.
    sea = np.tile(np.flatnonzero(wet), 3)
    places = 2000 * ring[sea] + grid.lon[sea] + np.repeat([-360, 0, 360], wet.sum())
    sea, places = sea[np.argsort(places)], np.sort(places)
    own = 2000 * donor + grid.lon
    east = np.searchsorted(places, own, "right")
    share = (own - places[east - 1]) / (places[east] - places[east - 1])
    entries = np.r_[1 - share, share], (np.tile(np.arange(grid.cells), 2), np.r_[sea[east - 1], sea[east]])
    return csr_array(entries, shape=(grid.cells, grid.cells))
