"""Fills land by linear interpolation along circles of latitude, so that convolutions see smooth fields."""

import numpy as np
from scipy.sparse import block_diag, csr_array

from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse

RING_SPACING = 2000  # In degrees: more than three times round, so that circles laid end to end do not overlap.


def zonal_fill(grid: Grid, wet: np.ndarray) -> Sparse:
    """Returns the linear map that fills the land of flattened `(channel, cell)` values. It never reads a land cell."""
    distinct = {mask.tobytes(): mask for mask in wet}
    blocks = {key: _fill(grid, mask) for key, mask in distinct.items()}
    return Sparse(block_diag([blocks[mask.tobytes()] for mask in wet]))


def _fill(grid: Grid, wet: np.ndarray) -> csr_array:
    latitudes, ring = np.unique(grid.lat, return_inverse=True)
    # A circle with no sea borrows the nearest one that has some.
    with_sea = np.unique(ring[wet])
    nearest = abs(latitudes[:, None] - latitudes[with_sea]).argmin(1)
    donor_ring = with_sea[nearest][ring]

    # On one axis, each circle's sea cells three times round, so that every longitude lies between two of them.
    sea_cells = np.tile(np.flatnonzero(wet), 3)
    sea_positions = RING_SPACING * ring[sea_cells] + grid.lon[sea_cells] + np.repeat([-360, 0, 360], wet.sum())
    order = np.argsort(sea_positions)
    sea_cells = sea_cells[order]
    sea_positions = sea_positions[order]

    positions = RING_SPACING * donor_ring + grid.lon
    east = np.searchsorted(sea_positions, positions, "right")
    west = east - 1
    east_weight = (positions - sea_positions[west]) / (sea_positions[east] - sea_positions[west])
    weights = np.concatenate([1 - east_weight, east_weight])
    rows = np.tile(np.arange(grid.cells), 2)
    columns = np.concatenate([sea_cells[west], sea_cells[east]])
    return csr_array((weights, (rows, columns)), shape=(grid.cells, grid.cells))
