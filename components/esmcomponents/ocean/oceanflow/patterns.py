"""Perlin noise and smoothing on a global lat-lon grid, each as one sparse matrix."""

import itertools

import numpy as np
import scipy.sparse
from torch import Tensor

from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse

OCTAVES = 3


class Perlin:
    """Gradient noise. The first lattice has `rows` from pole to pole. Each next is half as coarse and as strong."""

    def __init__(self, grid: Grid, rows: int) -> None:
        octaves = [_octave(grid, rows << k) / 2**k for k in range(OCTAVES) if not k or rows << k <= grid.shape[0]]
        self._matrix, self._shape = Sparse(scipy.sparse.hstack(octaves)), grid.shape
        self.size = self._matrix.columns  # The normal values that one field takes.

    def __call__(self, normal: Tensor, sea: Tensor) -> Tensor:
        """From `(batch, size, channel)` to fields whose mean over the sea is 0 and whose RMS there is 1."""
        east, north = normal.unflatten(1, (-1, 2)).unbind(2)
        gradients = normal.unflatten(1, (-1, 2)) * (east * east + north * north + 1e-12).rsqrt()[:, :, None]
        field = self._matrix.mix(gradients.flatten(1, 2)).unflatten(1, self._shape) * sea
        count = over_grid(sea)
        field = field - sea * (over_grid(field) / count)
        return field * (over_grid(field * field) / count + 1e-12).rsqrt()


def over_grid(x: Tensor) -> Tensor:
    """Each channel's sum."""
    return x.flatten(1, 2).sum(1)[:, None, None]


def _octave(grid: Grid, rows: int) -> scipy.sparse.csr_array:
    """`[cell, (node, direction)]`: each corner's gradient times the offset from it, faded."""
    (row, y), (column, x) = (np.divmod(place * rows / 180, 1) for place in (grid.lat + 90, grid.lon))
    weights, nodes = [], []
    for up, right in itertools.product((0, 1), repeat=2):
        node = (row + up) * 2 * rows + (column + right) % (2 * rows)
        fade = _fade(1 - abs(y - up)) * _fade(1 - abs(x - right))
        weights += [fade * (x - right), fade * (y - up)]
        nodes += [2 * node, 2 * node + 1]
    places = np.tile(np.arange(grid.cells), 8), np.concatenate(nodes).astype(int)
    return scipy.sparse.csr_array((np.concatenate(weights), places), shape=(grid.cells, 4 * rows * (rows + 1)))


def _fade(t: np.ndarray) -> np.ndarray:
    return t**3 * (6 * t**2 - 15 * t + 10)


def smoothing(grid: Grid) -> Sparse:
    """Weights of 1, 2 and 1 along both axes."""

    def along(beside: np.ndarray) -> scipy.sparse.csr_array:
        places = np.repeat(np.arange(len(beside)), 3), beside.ravel()
        return scipy.sparse.csr_array((np.tile([0.25, 0.5, 0.25], len(beside)), places))

    rows, columns = (np.arange(size)[:, None] + [-1, 0, 1] for size in grid.shape)
    return Sparse(scipy.sparse.kron(along(rows.clip(0, len(rows) - 1)), along(columns % len(columns))))
