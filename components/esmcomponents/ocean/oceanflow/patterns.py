"""Perlin noise and smoothing on a global lat-lon grid, each as one sparse matrix."""

import itertools

import numpy as np
import scipy.sparse
from torch import Tensor

from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse

OCTAVES = 3


class Perlin:
    """The gradient noise that perturbs the paper's reference members and starts its flow.

    The first lattice has `rows` from pole to pole. Each further octave is twice as fine and half as strong.
    """

    def __init__(self, grid: Grid, rows: int) -> None:
        resolved = [k for k in range(OCTAVES) if k == 0 or rows * 2**k <= grid.shape[0]]
        octaves = [_octave(grid, rows * 2**k) / 2**k for k in resolved]
        self._matrix = Sparse(scipy.sparse.hstack(octaves))
        self._shape = grid.shape
        self.size = self._matrix.columns  # The normal values that one field takes.

    def __call__(self, normal: Tensor, sea: Tensor) -> Tensor:
        """Turns `(batch, size, channel)` into fields whose mean over the sea is 0 and whose RMS there is 1."""
        vectors = normal.unflatten(1, (-1, 2))
        east, north = vectors.unbind(2)
        gradients = vectors * (east * east + north * north + 1e-12).rsqrt()[:, :, None]
        field = self._matrix.apply_channels_last(gradients.flatten(1, 2)).unflatten(1, self._shape) * sea
        wet_cells = grid_sum(sea)
        field = field - sea * (grid_sum(field) / wet_cells)
        return field * (grid_sum(field * field) / wet_cells + 1e-12).rsqrt()


def grid_sum(x: Tensor) -> Tensor:
    """Sums `(batch, row, column, channel)` over the grid, and keeps the axes."""
    return x.flatten(1, 2).sum(1)[:, None, None]


def _octave(grid: Grid, rows: int) -> scipy.sparse.csr_array:
    """`[cell, (node, direction)]`: each corner's gradient times the offset from it, faded."""
    row, y = np.divmod((grid.lat + 90) * rows / 180, 1)
    column, x = np.divmod(grid.lon * rows / 180, 1)
    weights = []
    gradients = []
    for up, right in itertools.product((0, 1), repeat=2):
        node = (row + up) * 2 * rows + (column + right) % (2 * rows)
        fade = _fade(1 - abs(y - up)) * _fade(1 - abs(x - right))
        weights += [fade * (x - right), fade * (y - up)]
        gradients += [2 * node, 2 * node + 1]
    indices = (np.tile(np.arange(grid.cells), 8), np.concatenate(gradients).astype(int))
    return scipy.sparse.csr_array((np.concatenate(weights), indices), shape=(grid.cells, 4 * rows * (rows + 1)))


def _fade(t: np.ndarray) -> np.ndarray:
    return t**3 * (6 * t**2 - 15 * t + 10)


def smoothing(grid: Grid) -> Sparse:
    """Returns the filter with weights of 1, 2 and 1 along both axes. It wraps in longitude, and stops at the poles."""
    rows, columns = grid.shape
    north_south = (np.arange(rows)[:, None] + [-1, 0, 1]).clip(0, rows - 1)
    east_west = (np.arange(columns)[:, None] + [-1, 0, 1]) % columns
    return Sparse(scipy.sparse.kron(_one_two_one(north_south), _one_two_one(east_west)))


def _one_two_one(neighbours: np.ndarray) -> scipy.sparse.csr_array:
    size = len(neighbours)
    indices = (np.repeat(np.arange(size), 3), neighbours.ravel())
    return scipy.sparse.csr_array((np.tile([0.25, 0.5, 0.25], size), indices))
