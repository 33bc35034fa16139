"""Mask-aware regridding, as a sparse matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType

import numpy as np
import torch
from scipy.sparse import block_diag, coo_array, csr_array, diags_array, hstack
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import Grid, Healpix, LatLon, Mesh, digest
from esmdriver.utils.cache import Arrays, cached
from esmkernels.backends import dispatch
from esmkernels.sparse import Sparse
from esmkernels.threads import parallel

FAR = 0.25  # A chord of 1,600 km, far beyond the distance over which a value may be carried into the sea.
MAX_WEIGHTS = 1 << 23  # With more than this on all levels together, the levels share one matrix.
BLOCK = 1 << 16  # Weights whose cosines are worked out together.


class Regridder:
    """Regrids values: conservatively over the wet area that two cells share, or bilinearly over the wet neighbours.

    `wet` is the source's mask, of shape `([depth,] cell)`. Its other cells are never read. A target cell that gets
    nothing from the source takes the value of the nearest wet source cell, or 0 with `fill=False`.

    With `component`, 0 or 1, the values have an axis of two before those of `wet`: a vector's eastward and northward
    parts. They are combined as vectors in space, since east and north turn quickly near a pole.

    A small field has one matrix, with a block for each level. The levels of a large one share the weights of the two
    grids, and apply their masks as they go. Both ways give bit-identical results.
    """

    def __init__(
        self,
        source: Grid,
        wet: np.ndarray,
        target: Grid,
        bilinear: bool = False,
        component: int | None = None,
        fill: bool = True,
    ) -> None:
        self._source = source
        self._target = target
        self._bilinear = bilinear and source != target
        self._component = component
        self._mask_axes = wet.ndim
        self._shape = (*wet.shape[:-1], target.cells)
        self._masks = wet.reshape(-1, source.cells)
        self._changes_nothing = component is None and source == target and bool(wet.all())
        self._shared = _shared_areas(source, target, self._bilinear)
        self._is_large = self._shared.nnz * len(self._masks) > MAX_WEIGHTS
        # The target cells that the source's grid touches at all.
        self.reached = _shared_areas(source, target, False).sum(1) > 0

        self._keys = [digest(np.packbits(mask)) for mask in self._masks]
        self._distinct_masks = dict(zip(self._keys, self._masks))
        by_key = {key: self._level(key, fill) for key in self._distinct_masks}
        self._levels = [by_key[key] for key in self._keys]
        self.wet_area = np.reshape([level.wet_area for level in self._levels], self._shape)
        self.distance = np.reshape([level.distance for level in self._levels], self._shape)
        self._whole: Sparse | None = None  # The matrix with a block for each level.
        if not self._is_large and not self._changes_nothing:
            self._whole = self._matrix_of(range(len(self._masks)))

    def __call__(self, values: Tensor) -> Tensor:
        """Returns values on the target grid. Their leading axes stay as they are."""
        if self._changes_nothing:
            return values
        is_vector = self._component is not None
        if not self._is_large or values.is_cuda or values.requires_grad:
            self._whole = self._whole or self._matrix_of(range(len(self._masks)))
            return self._whole.apply(values.flatten(-self._mask_axes - is_vector)).unflatten(-1, self._shape)
        parts = values.unbind(-self._mask_axes - 1) if is_vector else [values]
        if self._mask_axes == 1:
            return self.of_levels([part[..., None, :] for part in parts], first=0)[..., 0, :]
        return self.of_levels(parts, first=0)

    def of_levels(self, parts: Sequence[Tensor], first: int) -> Tensor:
        """Regrids the levels from `first` on. `parts` are a scalar or two components, `(..., level, cell)` on a CPU."""
        *leading, count, cells = parts[0].shape
        maps = [part.float().reshape(-1, count, cells) for part in parts]
        out = torch.empty(len(maps[0]), count, self._target.cells)

        def regrid_map(index: int) -> None:
            member, k = divmod(index, count)
            values = [part[member, k].contiguous() for part in maps]
            out[member, k] = dispatch(
                "sparse",
                out.device,
                tuned=partial(self._with_shared_matrix, first + k, values),
                reference=lambda: self._matrix_of([first + k]).apply(torch.cat(values)),
            )

        self._prepare_shared_matrix()
        parallel(regrid_map, len(out) * count)
        return out.view(*leading, count, -1)

    def _level(self, key: str, fill: bool) -> "_Level":
        """A large grid's levels take seconds each, so they are cached on disk."""
        compute = partial(_level_arrays, self._shared, self._source, self._distinct_masks[key], self._target, fill)
        if not self._is_large:
            return _Level(**compute())
        name = f"{self._source.key} {self._target.key} {self._bilinear} {fill} {key}"
        return _Level(**cached("level-1", name, compute))

    def _matrix_of(self, levels: Sequence[int]) -> Sparse:
        """Returns the matrix that has a block for each of some levels."""
        distinct = {self._keys[k]: k for k in levels}
        by_key = {key: _level_matrix(self._shared, self._masks[k], self._levels[k]) for key, k in distinct.items()}
        matrices = [by_key[self._keys[k]] for k in levels]
        if self._component is None:
            return Sparse(block_diag(matrices) if len(matrices) > 1 else matrices[0])
        projected = [_projected(matrix, self._source, self._target, self._component) for matrix in matrices]
        return Sparse(hstack([block_diag(part) for part in zip(*projected)]))

    def _prepare_shared_matrix(self) -> None:
        """Builds it before the threads that need it would each do so."""
        _shared_matrix(self._source, self._target, self._bilinear).on(torch.device("cpu"))
        if self._component is not None:
            _cosines_of_shared_matrix(self._source, self._target, self._bilinear)

    def _with_shared_matrix(self, index: int, parts: Sequence[Tensor], kernels: ModuleType) -> Tensor:
        """Regrids one level, with the very products and order of sums that its own matrix would have."""
        level = self._levels[index]
        grids = self._source, self._target
        matrix = _shared_matrix(*grids, self._bilinear)
        scales = np.where(level.wet_area > 0, level.inverse_area, 0)
        wet = np.ascontiguousarray(self._masks[index])
        total = np.zeros(self._target.cells)
        for number, part in enumerate(parts):
            factors = None
            fill_weights = np.ones(len(level.filled))
            if self._component is not None:
                factors = _cosines_of_shared_matrix(*grids, self._bilinear)[self._component, number]
                fill_weights = _cosines(*grids, level.nearest, level.filled)[self._component, number]
            kernels.add_masked(part.numpy(), wet, matrix, scales, factors, total)
            total[level.filled] += fill_weights * part.numpy()[level.nearest]
        return torch.from_numpy(total).float()


@dataclass(frozen=True)
class _Level:
    """What one level's mask means for the target's cells."""

    wet_area: np.ndarray  # In each target cell.
    distance: np.ndarray  # In radians, from each target cell to the value that it gets.
    filled: np.ndarray  # The target cells that take the value of the nearest wet source cell,
    nearest: np.ndarray  # and that cell for each of them.

    @property
    def inverse_area(self) -> np.ndarray:
        return 1 / np.where(self.wet_area > 0, self.wet_area, 1)


def _shared_areas(source: Grid, target: Grid, bilinear: bool) -> csr_array:
    """Returns `(target cell, source cell)`: the part of each target cell's area that each source cell stands for."""
    if source == target:
        return diags_array(source.area).tocsr()
    return diags_array(target.area) @ _bilinear(source, target) if bilinear else overlap(target, source)


@lru_cache(4)
def _shared_matrix(source: Grid, target: Grid, bilinear: bool) -> Sparse:
    return Sparse(_shared_areas(source, target, bilinear).copy())


@lru_cache(2)
def _cosines_of_shared_matrix(source: Grid, target: Grid, bilinear: bool) -> np.ndarray:
    matrix = _shared_matrix(source, target, bilinear).matrix
    return _cosines(source, target, matrix.indices, np.repeat(np.arange(target.cells), np.diff(matrix.indptr)))


def _wet_areas(shared: csr_array, wet: np.ndarray) -> csr_array:
    return shared if wet.all() else shared @ diags_array(wet.astype(float))


def _level_arrays(shared: csr_array, source: Grid, wet: np.ndarray, target: Grid, fill: bool) -> Arrays:
    """Returns the attributes of a `_Level`."""
    area = _wet_areas(shared, wet).sum(1)
    distance = np.zeros(target.cells)
    filled = nearest = np.empty(0, int)
    if fill and wet.any() and (area <= 0).any():
        filled = np.flatnonzero(area <= 0)
        exact_within = FAR if isinstance(source, Mesh) else np.inf
        chord, among_wet = _nearest(source.xyz[wet], target.xyz[filled], exact_within)
        distance[filled] = 2 * np.arcsin(np.minimum(chord / 2, 1))
        nearest = np.flatnonzero(wet)[among_wet]
    return {"wet_area": area, "distance": distance, "filled": filled, "nearest": nearest}


def _level_matrix(shared: csr_array, wet: np.ndarray, level: _Level) -> csr_array:
    matrix = diags_array(level.inverse_area) @ _wet_areas(shared, wet)
    if len(level.filled):
        matrix += csr_array((np.ones(len(level.filled)), (level.filled, level.nearest)), shape=matrix.shape)
    return matrix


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


def _east_and_north(grid: Grid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unit vectors to the east and to the north in some cells."""
    lon = np.radians(grid.lon[cells])
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], 1)
    return east, np.cross(grid.xyz[cells], east)


def _cosines(source: Grid, target: Grid, source_cells: np.ndarray, target_cells: np.ndarray) -> np.ndarray:
    """Returns the cosines between east and north in some pairs of cells, as `(the target's, the source's, pair)`."""
    cosines = np.empty((2, 2, len(source_cells)))
    for first in range(0, len(source_cells), BLOCK):
        block = slice(first, first + BLOCK)
        source_directions = _east_and_north(source, source_cells[block])
        cells, places = np.unique(target_cells[block], return_inverse=True)
        for i, onto in enumerate(_east_and_north(target, cells)):
            for j, direction in enumerate(source_directions):
                cosines[i, j, block] = np.einsum("kd,kd->k", onto[places], direction)
    return cosines


def _projected(matrix: csr_array, source: Grid, target: Grid, component: int) -> list[coo_array]:
    """Returns the matrices that take a vector's eastward and northward parts to one component on the target."""
    terms = matrix.tocoo()
    cosines = _cosines(source, target, terms.col, terms.row)[component]
    return [coo_array((terms.data * part, terms.coords), shape=matrix.shape) for part in cosines]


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
