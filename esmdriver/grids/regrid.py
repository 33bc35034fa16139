"""Mask-aware regridding, as one sparse matrix."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import block_diag, coo_array, csr_array, diags_array, hstack
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import Grid, Healpix, LatLon, Mesh
from esmkernels.sparse import Sparse

FAR = 0.25  # A chord of 1,600 km, far beyond the distance over which a value may be carried into the sea.


class Regridder:
    """Regrids values: conservatively over the wet area that two cells share, or bilinearly over the wet neighbours.

    `wet` is the source's mask, of shape `([depth,] cell)`. Its other cells are never read. A target cell that gets
    nothing from the source takes the value of the nearest wet source cell.

    With `component`, 0 or 1, the values have an axis of two before those of `wet`: a vector's eastward and northward
    parts. They are combined as vectors in space, since east and north turn quickly near a pole.
    """

    def __init__(
        self, source: Grid, wet: np.ndarray, target: Grid, bilinear: bool = False, component: int | None = None
    ) -> None:
        self._input_axes = wet.ndim if component is None else wet.ndim + 1
        self._shape = (*wet.shape[:-1], target.cells)
        shared = diags_array(source.area).tocsr() if source == target else overlap(target, source)
        self.reached = shared.sum(1) > 0  # The target cells that the source's grid touches at all.
        if bilinear and source != target:
            shared = diags_array(target.area) @ _bilinear(source, target)

        masks = wet.reshape(-1, source.cells)
        distinct_masks = {mask.tobytes(): mask for mask in masks}
        by_mask = {key: _regrid_level(shared, source, mask, target) for key, mask in distinct_masks.items()}
        levels = [by_mask[mask.tobytes()] for mask in masks]
        self.wet_area = np.reshape([level.wet_area for level in levels], self._shape)
        self.distance = np.reshape([level.distance for level in levels], self._shape)

        matrices = [level.matrix for level in levels]
        self._matrix = None
        if component is not None:
            onto = _east_and_north(target)[component]
            parts = [
                block_diag([_projected(matrix, onto, direction) for matrix in matrices])
                for direction in _east_and_north(source)
            ]
            self._matrix = Sparse(hstack(parts))
        elif source != target or not wet.all():
            self._matrix = Sparse(block_diag(matrices) if len(matrices) > 1 else matrices[0])

    def __call__(self, values: Tensor) -> Tensor:
        """Returns values on the target grid. Their leading axes stay as they are."""
        if self._matrix is None:
            return values
        return self._matrix.apply(values.flatten(-self._input_axes)).unflatten(-1, self._shape)


@dataclass(frozen=True)
class _Level:
    """The regridding of one level."""

    matrix: csr_array
    wet_area: np.ndarray  # In each target cell.
    distance: np.ndarray  # In radians, from each target cell to the value that it gets.


def _regrid_level(shared: csr_array, source: Grid, wet: np.ndarray, target: Grid) -> _Level:
    weights = shared if wet.all() else shared @ diags_array(wet.astype(float))
    area = weights.sum(1)
    matrix = diags_array(1 / np.where(area > 0, area, 1)) @ weights
    distance = np.zeros(target.cells)
    empty = np.flatnonzero(area <= 0)
    if len(empty) and wet.any():
        exact_within = FAR if isinstance(source, Mesh) else np.inf
        chord, nearest = _nearest(source.xyz[wet], target.xyz[empty], exact_within)
        distance[empty] = 2 * np.arcsin(np.minimum(chord / 2, 1))
        matrix += csr_array((np.ones(len(empty)), (empty, np.flatnonzero(wet)[nearest])), shape=matrix.shape)
    return _Level(matrix, area, distance)


def _nearest(centres: np.ndarray, points: np.ndarray, exact_within: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the chord to each point's nearest centre, and its index.

    A tree is slow for points far from all its centres, as half the globe is from a polar grid. Those beyond
    `exact_within` choose among a sample of the centres.
    """
    from scipy.spatial import KDTree

    chord, nearest = KDTree(centres, balanced_tree=False).query(points, distance_upper_bound=exact_within)
    far = np.isinf(chord)
    if far.any():
        stride = len(centres) // 2000 + 1
        chord[far], sampled = KDTree(centres[::stride]).query(points[far])
        nearest[far] = stride * sampled
    return chord, nearest


def _east_and_north(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's unit vectors to the east and to the north."""
    lon = np.radians(grid.lon)
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], 1)
    return east, np.cross(grid.xyz, east)


def _projected(matrix: csr_array, onto: np.ndarray, direction: np.ndarray) -> coo_array:
    """Scales each weight by the cosine between its source cell's `direction` and its target cell's `onto`."""
    terms = matrix.tocoo()
    cosines = np.einsum("kd,kd->k", onto[terms.row], direction[terms.col])
    return coo_array((terms.data * cosines, terms.coords), shape=matrix.shape)


def _bilinear(source: Grid, target: Grid) -> csr_array:
    """Returns the weights of the four source cells around each target cell's centre."""
    if isinstance(source, Healpix):
        import hpgeom

        cells, weights = (part.T for part in hpgeom.get_interpolation_weights(source.nside, target.lon, target.lat))
    elif isinstance(source, LatLon):
        cells, weights = _four_neighbours(source, target)
    else:
        raise InputError(f"'regrid: bilinear' needs a lat-lon, Gaussian or HEALPix source, not {source}.")
    places = np.tile(np.arange(target.cells), 4), cells.ravel()
    return csr_array((weights.ravel(), places), shape=(target.cells, source.cells))


def _four_neighbours(source: LatLon, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Returns cells and their weights, each `(4, target cell)`. Poleward of the last row, the values are that row's."""
    rows, columns = source.shape
    lon = source.columns.centres
    y = np.interp(target.lat, source.rows.centres, np.arange(rows))
    x = np.interp(target.lon, np.r_[lon[-1] - 360, lon, lon[0] + 360], np.arange(-1, columns + 1))
    cells = []
    weights = []
    for dy, dx in ((0, 0), (0, 1), (1, 0), (1, 1)):
        row = np.minimum(y // 1 + dy, rows - 1)
        column = (x // 1 + dx) % columns
        cells.append(row * columns + column)
        weights.append(abs(1 - dy - y % 1) * abs(1 - dx - x % 1))
    return np.array(cells, int), np.array(weights)
