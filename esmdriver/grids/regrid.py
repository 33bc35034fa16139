"""Mask-aware regridding, as one sparse matrix."""

import numpy as np
from scipy.sparse import block_diag, csr_array, diags_array
from torch import Tensor

from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse


class Regridder:
    """First-order conservative over the wet area that two cells share.

    `wet` is the source's mask, of shape `([depth,] cell)`. Its other cells are never read. A target cell that shares
    no wet area with the source takes the value of the nearest wet source cell.
    """

    def __init__(self, source: Grid, wet: np.ndarray, target: Grid) -> None:
        self._axes, self._cells = wet.ndim, target.cells
        shared = diags_array(source.area).tocsr() if source == target else overlap(target, source)
        self.reached = shared.sum(1) > 0  # The target cells that the source's grid touches at all.
        levels = [_level(shared, source, mask, target) for mask in wet.reshape(-1, source.cells)]
        shape = (*wet.shape[:-1], target.cells)
        self.wet_area = np.reshape([area for _, area, _ in levels], shape)
        self.distance = np.reshape([distance for _, _, distance in levels], shape)  # In radians, to the value used.
        self._matrix = None if source == target and wet.all() else Sparse(block_diag([m for m, _, _ in levels]))

    def __call__(self, values: Tensor) -> Tensor:
        if self._matrix is None:
            return values
        return self._matrix.apply(values.flatten(-self._axes)).view(*values.shape[:-1], self._cells)


def _level(shared: csr_array, source: Grid, wet: np.ndarray, target: Grid) -> tuple[csr_array, np.ndarray, np.ndarray]:
    weights = shared if wet.all() else shared @ diags_array(wet.astype(float))
    area, distance = weights.sum(1), np.zeros(target.cells)
    matrix = diags_array(1 / np.where(area > 0, area, 1)) @ weights
    empty = np.flatnonzero(area <= 0)
    if len(empty) and wet.any():
        from scipy.spatial import KDTree

        chord, nearest = KDTree(source.xyz[wet]).query(target.xyz[empty])
        distance[empty] = 2 * np.arcsin(np.minimum(chord / 2, 1))
        matrix += csr_array((np.ones(len(empty)), (empty, np.flatnonzero(wet)[nearest])), shape=matrix.shape)
    return matrix, area, distance
