"""Smooth noise and smoothing on a global lat-lon grid, each as one sparse matrix."""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from torch import Tensor

from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse

OCTAVES = 3


class Perlin:
    """The gradient noise that perturbs the paper's reference members and starts its flow.

    The first lattice has `rows` from pole to pole. Each further octave is twice as fine and half as strong.
    """

    def __init__(self, grid: Grid, rows: int) -> None:
        octaves = [_gradient_octave(grid, rows * 2**k) / 2**k for k in _resolved_octaves(grid, rows)]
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


class ValueNoise:
    """Noise that blends random values at the nodes of the same lattices, with a variance of 1 in every cell.

    Perlin noise vanishes at its nodes, and has no mean over large areas. This has both, as weather does.
    """

    def __init__(self, grid: Grid, rows: int) -> None:
        octaves = [_value_octave(grid, rows * 2**k) / 2**k for k in _resolved_octaves(grid, rows)]
        weights = scipy.sparse.hstack(octaves)
        self._matrix = Sparse(scipy.sparse.diags_array(1 / scipy.sparse.linalg.norm(weights, axis=1)) @ weights)
        self._shape = grid.shape
        self.size = self._matrix.columns  # The normal values that one field takes.

    def __call__(self, normal: Tensor, sea: Tensor) -> Tensor:
        """Turns `(batch, size, channel)` into fields that are 0 on land."""
        return self._matrix.apply_channels_last(normal.contiguous()).unflatten(1, self._shape) * sea


def grid_sum(x: Tensor) -> Tensor:
    """Sums `(batch, row, column, channel)` over the grid, and keeps the axes."""
    return x.flatten(1, 2).sum(1)[:, None, None]


def _resolved_octaves(grid: Grid, rows: int) -> list[int]:
    return [k for k in range(OCTAVES) if k == 0 or rows * 2**k <= grid.shape[0]]


def _corners(grid: Grid, rows: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields for the four nodes around each cell: the node, its weight, and the cell's offsets east and north of it."""
    row, y = np.divmod((grid.lat + 90) * rows / 180, 1)
    column, x = np.divmod(grid.lon * rows / 180, 1)
    for up, right in itertools.product((0, 1), repeat=2):
        node = (row + up) * 2 * rows + (column + right) % (2 * rows)
        yield node.astype(int), _fade(1 - abs(y - up)) * _fade(1 - abs(x - right)), x - right, y - up


def _gradient_octave(grid: Grid, rows: int) -> scipy.sparse.csr_array:
    """`[cell, (node, direction)]`: each corner's gradient times the offset from it, faded."""
    weights = []
    gradients = []
    for node, fade, east, north in _corners(grid, rows):
        weights += [fade * east, fade * north]
        gradients += [2 * node, 2 * node + 1]
    indices = (np.tile(np.arange(grid.cells), 8), np.concatenate(gradients))
    return scipy.sparse.csr_array((np.concatenate(weights), indices), shape=(grid.cells, 4 * rows * (rows + 1)))


def _value_octave(grid: Grid, rows: int) -> scipy.sparse.csr_array:
    """`[cell, node]`: each corner's value, faded."""
    nodes, weights, _, _ = map(np.concatenate, zip(*_corners(grid, rows)))
    indices = (np.tile(np.arange(grid.cells), 4), nodes)
    return scipy.sparse.csr_array((weights, indices), shape=(grid.cells, 2 * rows * (rows + 1)))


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
