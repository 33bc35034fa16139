"""Mask-aware regridding, as one sparse matrix."""

import numpy as np
from scipy.sparse import block_diag, coo_array, csr_array, diags_array, hstack
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import Grid, Healpix, LatLon, Mesh
from esmkernels.sparse import Sparse

FAR = 0.25  # A chord of 1,600 km, far beyond the distance over which a value may be carried into the sea.


class Regridder:
    """First-order conservative over the wet area that two cells share, or bilinear over the wet neighbours.

    `wet` is the source's mask, of shape `([depth,] cell)`. Its other cells are never read. A target cell that gets
    nothing from the source takes the value of the nearest wet source cell.

    With `component`, 0 or 1, the values have an axis of two before those of `wet`: a vector's eastward and northward
    parts. They are combined as vectors in space, since east and north turn quickly near a pole.
    """

    def __init__(
        self, source: Grid, wet: np.ndarray, target: Grid, bilinear: bool = False, component: int | None = None
    ) -> None:
        self._axes, self._shape = wet.ndim + (component is not None), (*wet.shape[:-1], target.cells)
        shared = diags_array(source.area).tocsr() if source == target else overlap(target, source)
        self.reached = shared.sum(1) > 0  # The target cells that the source's grid touches at all.
        if bilinear and source != target:
            shared = diags_array(target.area) @ _bilinear(source, target)
        masks = wet.reshape(-1, source.cells)
        distinct = {mask.tobytes(): mask for mask in masks}
        made = {key: _level(shared, source, mask, target) for key, mask in distinct.items()}
        matrices, areas, distances = zip(*(made[mask.tobytes()] for mask in masks))
        self.wet_area = np.reshape(areas, self._shape)
        self.distance = np.reshape(distances, self._shape)  # In radians, to the value used.
        self._matrix = None
        if component is not None:
            onto = _compass(target)[component]
            parts = [block_diag([_turned(matrix, onto, away) for matrix in matrices]) for away in _compass(source)]
            self._matrix = Sparse(hstack(parts))
        elif source != target or not wet.all():
            self._matrix = Sparse(block_diag(matrices) if len(matrices) > 1 else matrices[0])

    def __call__(self, values: Tensor) -> Tensor:
        if self._matrix is None:
            return values
        return self._matrix.apply(values.flatten(-self._axes)).unflatten(-1, self._shape)


def _level(shared: csr_array, source: Grid, wet: np.ndarray, target: Grid) -> tuple[csr_array, np.ndarray, np.ndarray]:
    weights = shared if wet.all() else shared @ diags_array(wet.astype(float))
    area, distance = weights.sum(1), np.zeros(target.cells)
    matrix = diags_array(1 / np.where(area > 0, area, 1)) @ weights
    empty = np.flatnonzero(area <= 0)
    if len(empty) and wet.any():
        chord, nearest = _nearest(source.xyz[wet], target.xyz[empty], FAR if isinstance(source, Mesh) else np.inf)
        distance[empty] = 2 * np.arcsin(np.minimum(chord / 2, 1))
        matrix += csr_array((np.ones(len(empty)), (empty, np.flatnonzero(wet)[nearest])), shape=matrix.shape)
    return matrix, area, distance


def _nearest(centres: np.ndarray, points: np.ndarray, exact_within: float) -> tuple[np.ndarray, np.ndarray]:
    """The chord to each point's nearest centre, and its index.

    A tree is slow for points far from all its centres, as half the globe is from a polar grid. Those beyond
    `exact_within` choose among a sample of the centres.
    """
    from scipy.spatial import KDTree

    chord, nearest = KDTree(centres, balanced_tree=False).query(points, distance_upper_bound=exact_within)
    if (far := np.isinf(chord)).any():
        stride = len(centres) // 2000 + 1
        chord[far], sampled = KDTree(centres[::stride]).query(points[far])
        nearest[far] = stride * sampled
    return chord, nearest


def _compass(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's unit vectors to the east and to the north."""
    lon = np.radians(grid.lon)
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], 1)
    return east, np.cross(grid.xyz, east)


def _turned(matrix: csr_array, onto: np.ndarray, away: np.ndarray) -> coo_array:
    terms = matrix.tocoo()
    return coo_array(
        (terms.data * np.einsum("kd,kd->k", onto[terms.row], away[terms.col]), terms.coords), shape=matrix.shape
    )


def _bilinear(source: Grid, target: Grid) -> csr_array:
    """Poleward of a lat-lon grid's last row, the values are that row's."""
    if isinstance(source, Healpix):
        import hpgeom

        cells, weights = (part.T for part in hpgeom.get_interpolation_weights(source.nside, target.lon, target.lat))
    elif isinstance(source, LatLon):
        (rows, columns), lon = source.shape, source.columns.centres
        y = np.interp(target.lat, source.rows.centres, np.arange(rows))
        x = np.interp(target.lon, np.r_[lon[-1] - 360, lon, lon[0] + 360], np.arange(-1, columns + 1))
        corners = [(dy, dx) for dy in (0, 1) for dx in (0, 1)]
        cells = np.array(
            [np.minimum(y // 1 + dy, rows - 1) * columns + (x // 1 + dx) % columns for dy, dx in corners], int
        )
        weights = np.array([abs(1 - dy - y % 1) * abs(1 - dx - x % 1) for dy, dx in corners])
    else:
        raise InputError(f"'regrid: bilinear' needs a lat-lon, Gaussian or HEALPix source, not {source}.")
    places = np.tile(np.arange(target.cells), 4), cells.ravel()
    return csr_array((weights.ravel(), places), shape=(target.cells, source.cells))
