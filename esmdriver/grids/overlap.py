"""The areas that the cells of two grids share."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack, kron

from esmdriver.grids.intervals import SLIVER, mean_above_zero, meeting
from esmdriver.grids.neighbours import centre_overlap, neighbour_overlap
from esmdriver.grids.polygons import polygon_overlap
from esmdriver.grids.shapes import Grid, Healpix, LatLon, Mapped, Mesh, Reduced
from esmdriver.utils.cache import Arrays, cached
from esmkernels import healpix


@lru_cache(16)
def overlap(target: Grid, source: Grid) -> csr_array:
    """Returns the area on the unit sphere that each two cells share, as `(target cell, source cell)`."""
    if isinstance(source, Mapped):
        return overlap(target, source.via) @ source.weights
    if isinstance(source, Mesh) and isinstance(target, Healpix | LatLon):
        return _from_mesh(target, source)
    if isinstance(target, Mesh) and isinstance(source, Healpix | LatLon):
        return _onto_mesh(target, source)
    if isinstance(target, Mesh) or isinstance(source, Mesh):
        return _through_healpix(target, source)
    if isinstance(source, Reduced):
        return _from_reduced(target, source)
    if isinstance(target, Healpix) and isinstance(source, Healpix):
        return _healpix_with_healpix(target, source)
    if isinstance(target, LatLon) and isinstance(source, LatLon):
        return _latlon_with_latlon(target, source)
    if isinstance(target, Healpix) and isinstance(source, LatLon):
        return _cached(target, source, "overlap-1", lambda: _healpix_with_latlon(target, source))
    return overlap(source, target).T.tocsr()


def _from_reduced(target: Grid, source: Reduced) -> csr_array:
    parts, cells = zip(*source.parts())
    by_part = hstack([overlap(target, part) for part in parts], "csc")
    return csr_array(by_part[:, np.argsort(np.concatenate(cells))])


def _healpix_with_healpix(target: Healpix, source: Healpix) -> csr_array:
    """In nested order, each pixel of the coarser grid is a run of the finer one's."""
    count = max(target.cells, source.cells)
    fine = np.arange(count)
    rows = fine // (count // target.cells)
    columns = fine // (count // source.cells)
    return csr_array((np.full(count, 4 * np.pi / count), (rows, columns)))


def _latlon_with_latlon(target: LatLon, source: LatLon) -> csr_array:
    heights = _shared_lengths(np.sin(np.radians(target.rows.bounds)), np.sin(np.radians(source.rows.bounds)))
    shifts = (-720, -360, 0, 360, 720)
    first, *others = (_shared_lengths(target.columns.bounds + shift, source.columns.bounds) for shift in shifts)
    widths = sum(others, first) * (np.pi / 180)
    return csr_array(kron(heights, widths))


def _cached(target: Grid, source: Grid, kind: str, compute: Callable[[], csr_array]) -> csr_array:
    """Returns an overlap from the disk cache, and computes it if it is not there."""

    def arrays() -> Arrays:
        matrix = compute()
        return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}

    parts = cached(kind, target.key + source.key, arrays)
    return csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=(target.cells, source.cells))


def _from_mesh(target: Healpix | LatLon, source: Mesh) -> csr_array:
    method = neighbour_overlap if source.corners is None else polygon_overlap
    return _cached(target, source, "mesh-overlap-1", lambda: method(target, source))


def _onto_mesh(target: Mesh, source: Healpix | LatLon) -> csr_array:
    """A cell that is wholly covered gets exactly its area, so that a mask of ones stays one."""
    if target.corners is None:
        return centre_overlap(target, source)
    shared = _from_mesh(source, target).T
    covered = shared.sum(1) / target.area
    whole = abs(covered - 1) < 0.02
    return csr_array(diags_array(1 / np.where(whole, covered, 1)) @ shared)


def _through_healpix(target: Grid, source: Grid) -> csr_array:
    """Two irregular grids meet on a HEALPix grid that is finer than the coarser of them, up to hpx512."""
    pixel_area = max(np.median(target.area), np.median(source.area)) / 4
    level = np.clip(np.ceil(np.log2(np.pi / 3 / pixel_area) / 2), 0, 9)
    between = Healpix(2 ** int(level))
    return csr_array(overlap(target, between) @ overlap(between, source) / between.area[0])


def _shared_lengths(a: np.ndarray, b: np.ndarray) -> csr_array:
    """Returns the length that each interval of `a` shares with each of the sorted intervals `b`."""
    i, j = meeting(a[:, 0], a[:, 1], b)
    length = np.minimum(a[i, 1], b[j, 1]) - np.maximum(a[i, 0], b[j, 0])
    keep = length > SLIVER * np.minimum(a[i, 1] - a[i, 0], b[j, 1] - b[j, 0])
    return csr_array((length[keep], (i[keep], j[keep])), shape=(len(a), len(b)))


def _healpix_with_latlon(pixels: Healpix, boxes: LatLon) -> csr_array:
    """Works in the plane of (u, ring), where u is the longitude in turns times the ring's number of pixels.

    That map keeps areas. In it a pixel is a diamond of area 1, and a meridian is straight between two rings, so the
    overlap of half a pixel with a box is an integral of straight lines.
    """
    nside = pixels.nside
    rings, turns = healpix.rings(nside)
    by_ring = np.argsort(rings, kind="stable")
    ring_starts = np.searchsorted(rings[by_ring], np.arange(4 * nside + 1))
    row_bounds = pixels.ring(boxes.rows.bounds)  # Falling, as rings count from the north.
    column_bounds = np.concatenate([boxes.columns.bounds / 360 + turn for turn in (-2, -1, 0, 1, 2)])
    entries: list[tuple[np.ndarray, ...]] = []
    for ring in range(1, 4 * nside):
        row = np.flatnonzero((row_bounds[:, 0] > ring - 1) & (row_bounds[:, 1] < ring + 1))
        if not len(row):
            continue
        ring_cells = by_ring[ring_starts[ring] : ring_starts[ring + 1]]
        size = healpix.ring_size(nside, np.array(ring))
        which, column = meeting(turns[ring_cells] - 0.5 / size, turns[ring_cells] + 0.5 / size, column_bounds)
        cell = ring_cells[which]
        quadrant = (np.floor(4 * turns[cell]) + 0.5) / 4  # Longitudes count from the middle of this.
        meridians = column_bounds[column].T - quadrant
        centre = (turns[cell] - quadrant) * size
        area = _shares_of_diamonds(nside, ring, centre, row_bounds[row], meridians) * pixels.area[0]
        box = row[:, None] * boxes.shape[1] + column % boxes.shape[1]
        keep = area > SLIVER * np.minimum(pixels.area[0], boxes.area[box])
        entries.append((area[keep], np.broadcast_to(cell, box.shape)[keep], box[keep]))
    area, cell, box = map(np.concatenate, zip(*entries))
    return csr_array((area, (cell, box)), shape=(pixels.cells, boxes.cells))


def _shares_of_diamonds(
    nside: int, ring: int, centre: np.ndarray, row_bounds: np.ndarray, meridians: np.ndarray
) -> np.ndarray:
    """Returns `(row, pixel)`: the share of each pixel of a ring that lies in a row and between its two meridians."""
    share = np.zeros((len(row_bounds), len(centre)))
    for half in ((ring - 1, ring), (ring, ring + 1)):
        ends = np.clip(row_bounds.T, *half)[..., None]  # (end, row, 1)
        diamond_width = 1 - abs(ends - ring)
        left = centre - diamond_width / 2
        right = centre + diamond_width / 2
        scale = healpix.ring_size(nside, ends)
        west = meridians[0] * scale
        east = meridians[1] * scale
        width = mean_above_zero(*(right - west)) - mean_above_zero(*(left - west))
        width = width - mean_above_zero(*(right - east)) + mean_above_zero(*(left - east))
        share += width * (ends[0] - ends[1])
    return share
