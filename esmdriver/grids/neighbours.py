"""The areas that cells without corners share with a HEALPix or lat-lon grid.

Points are spread evenly over each target cell, and each point belongs to the nearest centre. So a coarse target gets
the mean of the cells within it, and a fine one gets its nearest neighbour. A point that is further from that
centre than the cell's radius is outside the grid.
"""

import math

import numpy as np
from scipy.sparse import csr_array, vstack

from esmdriver.grids.shapes import Healpix, LatLon, Mesh, unit_vectors
from esmkernels.threads import parallel

MAX_POINTS = 1 << 22
BLOCK = 1 << 16  # Points that are handled together.


def neighbour_overlap(target: Healpix | LatLon, source: Mesh) -> csr_array:
    """Returns the area on the unit sphere that each two cells share, as `(target cell, source cell)`."""
    from scipy.spatial import KDTree

    tree = KDTree(source.xyz, balanced_tree=False)
    side = _points_per_side(target, source)
    block_size = max(1, BLOCK // side**2)
    radius = np.append(source.radius, 0)  # The tree answers with one index more where it finds nothing.
    farthest = radius.max()
    blocks = {}

    def compute(block: int) -> None:
        cells = np.arange(block * block_size, min((block + 1) * block_size, target.cells))
        distance, nearest = tree.query(_points(target, cells, side), distance_upper_bound=farthest)
        inside = distance <= radius[nearest]
        rows = inside.nonzero()[0]
        areas = target.area[cells[rows]] / side**2
        blocks[block] = csr_array((areas, (rows, nearest[inside])), shape=(len(cells), source.cells))

    parallel(compute, math.ceil(target.cells / block_size))
    return csr_array(vstack([blocks[block] for block in sorted(blocks)]))


def centre_overlap(target: Mesh, source: Healpix | LatLon) -> csr_array:
    """Returns `(target cell, source cell)`: each target cell's whole area, in the source cell at its centre."""
    if isinstance(source, Healpix):
        import hpgeom

        cells = np.arange(target.cells)
        holders = hpgeom.angle_to_pixel(source.nside, target.lon, target.lat.clip(-90, 90))
    else:
        rows = _holding(source.rows.bounds, target.lat)
        west = source.columns.bounds[0, 0]
        columns = _holding(source.columns.bounds, west + (target.lon - west) % 360)
        cells = np.flatnonzero((rows >= 0) & (columns >= 0))
        holders = rows[cells] * source.shape[1] + columns[cells]
    return csr_array((target.area[cells], (cells, holders)), shape=(target.cells, source.cells))


def _holding(intervals: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the index of the sorted interval that holds each value, or -1."""
    index = np.searchsorted(intervals[:, 0], values, "right") - 1
    return np.where(values <= intervals[index, 1] + 1e-4, index, -1)


def _points_per_side(target: Healpix | LatLon, source: Mesh) -> int:
    """Returns a power of two that puts several points into a typical source cell."""
    wanted = 2 * np.sqrt(np.median(target.area) / np.median(source.area))
    side = 2
    while side < wanted and target.cells * (2 * side) ** 2 <= MAX_POINTS:
        side *= 2
    return side


def _points(grid: Healpix | LatLon, cells: np.ndarray, side: int) -> np.ndarray:
    """Returns `(cell, side * side, 3)`: the centres of each cell's parts, which have equal areas."""
    if isinstance(grid, Healpix):
        import hpgeom

        parts = cells[:, None] * side**2 + np.arange(side**2)
        return np.stack(hpgeom.pixel_to_vector(grid.nside * side, parts.ravel()), -1).reshape(len(cells), -1, 3)
    rows, columns = np.divmod(cells, grid.shape[1])
    steps = (np.arange(side) + 0.5) / side
    blend = np.stack([1 - steps, steps])
    lat = np.degrees(np.arcsin(np.sin(np.radians(grid.rows.bounds[rows])) @ blend))
    lon = grid.columns.bounds[columns] @ blend
    return unit_vectors(lat.repeat(side, 1), np.tile(lon, side))
