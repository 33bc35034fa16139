"""The exact areas that the cells of two grids share."""

from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array, hstack, kron

from esmdriver.cache import Arrays, cached
from esmdriver.grids.shapes import Grid, Healpix, LatLon, Mapped, Reduced
from esmkernels import healpix

SLIVER = 1e-9  # Overlaps below this share of a cell are round-off.


@lru_cache(16)
def overlap(target: Grid, source: Grid) -> csr_array:
    """[target cell, source cell]: the shared area on the unit sphere."""
    if isinstance(source, Mapped):
        return overlap(target, source.via) @ source.weights
    if isinstance(source, Reduced):
        pieces, columns = zip(*source.parts())
        return csr_array(
            hstack([overlap(target, piece) for piece in pieces], "csc")[:, np.argsort(np.concatenate(columns))]
        )
    if isinstance(target, Healpix) and isinstance(source, Healpix):
        fine = np.arange(max(target.cells, source.cells))
        cells = fine // (len(fine) // target.cells), fine // (len(fine) // source.cells)
        return csr_array((np.full(len(fine), 4 * np.pi / len(fine)), cells))
    if isinstance(target, LatLon) and isinstance(source, LatLon):
        rows = _intervals(*(np.sin(np.radians(grid.rows.bounds)) for grid in (target, source)))
        turns = [
            _intervals(target.columns.bounds + shift, source.columns.bounds) for shift in (-720, -360, 0, 360, 720)
        ]
        return csr_array(kron(rows, sum(turns[1:], turns[0]) * (np.pi / 180)))
    if isinstance(target, Healpix) and isinstance(source, LatLon):
        parts = cached("overlap-1", target.key + source.key, lambda: _healpix_with_latlon(target, source))
        return csr_array((parts["data"], parts["indices"], parts["indptr"]), shape=(target.cells, source.cells))
    return overlap(source, target).T.tocsr()


def _pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the intervals in `a` and in the sorted `b` that meet."""
    first, last = np.searchsorted(b[:, 1], a[:, 0], "right"), np.searchsorted(b[:, 0], a[:, 1], "left")
    return expand_ranges(first, last)


def expand_ranges(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with first[i] <= j < last[i]."""
    counts = np.maximum(last - first, 0)
    i = np.repeat(np.arange(len(first)), counts)
    return i, np.arange(len(i)) - np.repeat(np.cumsum(counts) - counts - first, counts)


def _intervals(a: np.ndarray, b: np.ndarray) -> csr_array:
    i, j = _pairs(a, b)
    length = np.minimum(a[i, 1], b[j, 1]) - np.maximum(a[i, 0], b[j, 0])
    keep = length > SLIVER * np.minimum(a[i, 1] - a[i, 0], b[j, 1] - b[j, 0])
    return csr_array((length[keep], (i[keep], j[keep])), shape=(len(a), len(b)))


def _healpix_with_latlon(pixels: Healpix, boxes: LatLon) -> Arrays:
    """Works in the plane of (u, ring), where u is the longitude in turns times the ring's number of pixels.

    That map keeps areas. In it a pixel is a diamond of area 1, and a meridian is straight between two rings, so the
    overlap of half a pixel with a box is an integral of straight lines.
    """
    nside = pixels.nside
    rings, turns = healpix.rings(nside)
    by_ring = np.argsort(rings, kind="stable")
    starts = np.searchsorted(rings[by_ring], np.arange(4 * nside + 1))
    rows = pixels.ring(boxes.rows.bounds)  # Falling, as rings count from the north.
    columns = np.concatenate([boxes.columns.bounds / 360 + turn for turn in (-2, -1, 0, 1, 2)])
    entries: list[tuple[np.ndarray, ...]] = []
    for ring in range(1, 4 * nside):
        row = np.flatnonzero((rows[:, 0] > ring - 1) & (rows[:, 1] < ring + 1))
        if not len(row):
            continue
        cell, size = by_ring[starts[ring] : starts[ring + 1]], healpix.ring_size(nside, np.array(ring))
        i, column = _pairs(turns[cell, None] + np.array([-0.5, 0.5]) / size, columns)
        cell = cell[i]
        quadrant = (np.floor(4 * turns[cell]) + 0.5) / 4
        meridians, centre = columns[column].T - quadrant, (turns[cell] - quadrant) * size
        area = np.zeros((len(row), len(cell)))
        for half in ((ring - 1, ring), (ring, ring + 1)):
            ends = np.clip(rows[row].T, *half)[..., None]  # [end, row, 1]
            reach, scale = 1 - abs(ends - ring), healpix.ring_size(nside, ends)
            left, right = centre - reach / 2, centre + reach / 2
            west, east = meridians[0] * scale, meridians[1] * scale
            width = _above(right - west) - _above(left - west) - _above(right - east) + _above(left - east)
            area += width * (ends[0] - ends[1])
        area *= pixels.area[0]
        box = row[:, None] * boxes.shape[1] + column % boxes.shape[1]
        keep = area > SLIVER * np.minimum(pixels.area[0], boxes.area[box])
        entries.append((area[keep], np.broadcast_to(cell, box.shape)[keep], box[keep]))
    area, cell, box = map(np.concatenate, zip(*entries))
    matrix = csr_array((area, (cell, box)), shape=(pixels.cells, boxes.cells))
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}


def _above(line: np.ndarray) -> np.ndarray:
    """The mean of max(0, y) along the straight line from `line[0]` to `line[1]`."""
    low, high = line.min(0), line.max(0)
    crossing = np.maximum(high, 0) ** 2 / np.where(high > low, 2 * (high - low), 1)
    return np.where(low >= 0, (low + high) / 2, crossing)
