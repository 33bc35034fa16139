"""The areas that spherical polygons share with the cells of a HEALPix or lat-lon grid.

Each quarter of the globe, between two meridians, has an equal-area map on which the grid's cells are rectangles. A
polygon's great-circle edges are drawn on that map as short straight segments. By Green's theorem, its area within a
rectangle is then a sum over the segments. Neighbours share their segments, so no area is lost or counted twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from esmdriver.grids.intervals import SLIVER, mean_above_zero, meeting
from esmdriver.grids.shapes import Healpix, LatLon, Mesh
from esmkernels import healpix
from esmkernels.threads import parallel

TOLERANCE = 3e-4  # The area between a segment and its great circle, as a share of a typical cell.
LONGEST = 0.05  # Of a segment, in radians.
BLOCK = 8192  # Polygons that are handled together.


@dataclass(frozen=True)
class Map:
    """An equal-area map of a quarter of the globe, on which a grid's cells are rectangles."""

    project: Callable[[np.ndarray], np.ndarray]  # From unit vectors (3, point) with x, y >= 0 to (2, point).
    columns: np.ndarray  # Sorted intervals.
    rows: np.ndarray
    cell: Callable[[np.ndarray, np.ndarray], np.ndarray]  # At a row and column.
    scale: float  # The area on the unit sphere of a unit square.


@dataclass(frozen=True)
class Edges:
    """Directed edges in any order, on the sphere or on a map. `start` and `end` are `(coordinate, edge)`."""

    polygon: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Edges":
        return Edges(self.polygon[chosen], self.start.compress(chosen, 1), self.end.compress(chosen, 1))

    def split(self, points: np.ndarray) -> "Edges":
        """Returns each edge as two, which meet at its point."""
        return _joined([Edges(self.polygon, self.start, points), Edges(self.polygon, points, self.end)])


def _joined(parts: list[Edges]) -> Edges:
    return Edges(
        np.concatenate([part.polygon for part in parts]),
        np.concatenate([part.start for part in parts], 1),
        np.concatenate([part.end for part in parts], 1),
    )


def polygon_overlap(target: Healpix | LatLon, source: Mesh) -> csr_array:
    """Returns the area on the unit sphere that each two cells share, as `(target cell, source cell)`."""
    maps = [_healpix_map(target, k) if isinstance(target, Healpix) else _latlon_map(target, k) for k in range(4)]
    source_area = np.median(source.area)
    target_area = np.median(target.area)
    tolerance = TOLERANCE * min(source_area, target_area)
    size = int(np.clip(4 * BLOCK * target_area / source_area, 64, BLOCK))  # Fewer where each meets many cells.
    blocks = {}

    def compute(block: int) -> None:
        corners = source.corner_vectors(slice(block * size, (block + 1) * size))
        shape = corners.shape[1], target.cells
        shared = csr_array(shape)
        for quarter in maps:
            segments = _drawn(_edges_in_first_quarter(corners), quarter, tolerance)
            shared += _areas(segments, quarter, shape)
            corners = np.stack([corners[1], -corners[0], corners[2]])  # Turns the next quarter into the first.
        is_sliver = shared.data < SLIVER * np.minimum(source_area, target.area[shared.indices])
        shared.data[is_sliver] = 0
        shared.eliminate_zeros()
        blocks[block] = shared

    parallel(compute, math.ceil(source.cells / size))
    return csr_array(vstack([blocks[block] for block in sorted(blocks)]).T)


def _latlon_map(grid: LatLon, quarter: int) -> Map:
    """Returns the map of longitude against the sine of latitude."""

    def project(points: np.ndarray) -> np.ndarray:
        return np.stack([np.degrees(np.arctan2(points[1], points[0])) + 90 * quarter, points[2]])

    def cell(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return row * grid.shape[1] + column % grid.shape[1]

    columns = np.concatenate([grid.columns.bounds + 360 * turn for turn in (-2, -1, 0, 1, 2)])
    rows = np.sin(np.radians(grid.rows.bounds))
    return Map(project, columns=columns, rows=rows, cell=cell, scale=np.pi / 180)


def _healpix_map(grid: Healpix, quarter: int) -> Map:
    """Returns HEALPix's own projection, turned by 45 degrees. The four faces that meet the quarter form a square."""
    faces = healpix.faces(grid.nside)
    north = faces[quarter]
    south = faces[8 + quarter]
    west = faces[4 + quarter]
    east = faces[4 + (quarter + 1) % 4]
    cells = np.block([[north, east], [west, south]]).T

    def project(points: np.ndarray) -> np.ndarray:
        x, y, z = points
        ring = grid.ring(np.degrees(np.arctan2(z, np.sqrt(x * x + y * y))))
        eastward = (np.arctan2(y, x) / (2 * np.pi) - 1 / 8) * healpix.ring_size(grid.nside, ring)
        return np.stack([ring / 2 - eastward, ring / 2 + eastward])

    def cell(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return cells[row, column]

    intervals = np.arange(2.0 * grid.nside)[:, None] + [0, 1]
    return Map(project, columns=intervals, rows=intervals, cell=cell, scale=4 * np.pi / grid.cells)


def _edges_in_first_quarter(corners: np.ndarray) -> Edges:
    """Returns the edges of the polygons `(3, polygon, corner)`, clipped to longitudes from 0 to 90 degrees.

    What lies outside is pressed onto the two meridians, where it encloses nothing.
    """
    polygons = np.flatnonzero((corners[0] > 0).any(1) & (corners[1] > 0).any(1))
    corners = corners.take(polygons, 1)
    edges = Edges(polygons.repeat(corners.shape[2]), corners.reshape(3, -1), np.roll(corners, -1, 2).reshape(3, -1))
    if (corners[:2] > 0).all():
        return edges
    for axis in (0, 1):
        crosses = edges.start[axis] * edges.end[axis] < 0
        cut = edges[crosses]
        crossings = cut.start * abs(cut.end[axis]) + cut.end * abs(cut.start[axis])
        edges = _joined([edges[~crosses], cut.split(_normalised(crossings))])
    for points in (edges.start, edges.end):
        points[:2] = np.where(points[:2] > 0, points[:2], 0.0)
    return Edges(edges.polygon, _normalised(edges.start), _normalised(edges.end))


def _normalised(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt((points * points).sum(0))


def _drawn(edges: Edges, quarter: Map, tolerance: float) -> Edges:
    """Returns great-circle edges as straight segments on a map. Each is halved until it is straight enough."""
    segments = Edges(edges.polygon, quarter.project(edges.start), quarter.project(edges.end))
    finished = []
    while len(edges.polygon):
        middles = _normalised(edges.start + edges.end)
        drawn_middles = quarter.project(middles)
        chord = segments.end - segments.start
        half = drawn_middles - segments.start
        bulge = abs(chord[0] * half[1] - chord[1] * half[0]) / 2 * quarter.scale
        long = ((edges.end - edges.start) ** 2).sum(0) > LONGEST**2
        cosine = np.sqrt(middles[0] ** 2 + middles[1] ** 2)  # Of the latitude, since cells shrink towards the poles.
        halved = long | (bulge > tolerance * (cosine + 1e-3))
        finished.append(segments[~halved])
        edges = edges[halved].split(middles.compress(halved, 1))
        segments = segments[halved].split(drawn_middles.compress(halved, 1))
    return _joined([*finished, segments])


def _areas(segments: Edges, quarter: Map, shape: tuple[int, int]) -> csr_array:
    """Returns the areas `(polygon, cell)`. A leftward segment adds the area below it, and a rightward subtracts."""
    bottom = np.full(shape[0], np.inf)
    np.minimum.at(bottom, segments.polygon, segments.start[1])
    segments = segments[segments.start[0] != segments.end[0]]
    x0, y0 = segments.start
    x1, y1 = segments.end

    # The piece of each segment in each column.
    segment, column = meeting(np.minimum(x0, x1), np.maximum(x0, x1), quarter.columns)
    polygon, x0, y0, x1, y1 = (values[segment] for values in (segments.polygon, x0, y0, x1, y1))
    left, right = quarter.columns.T.take(column, 1)
    x_start = x0.clip(left, right)
    x_end = x1.clip(left, right)
    slope = (y1 - y0) / (x1 - x0)
    y_start = y0 + slope * (x_start - x0)
    y_end = y0 + slope * (x_end - x0)

    # The area below each piece in each row, down to the polygon's lowest.
    piece, row = meeting(bottom[polygon], np.maximum(y_start, y_end), quarter.rows)
    y_start = y_start[piece]
    y_end = y_end[piece]
    low, high = quarter.rows.T.take(row, 1)
    height = mean_above_zero(y_start - low, y_end - low) - mean_above_zero(y_start - high, y_end - high)
    area = (x_start - x_end)[piece] * height * quarter.scale
    return csr_array((area, (polygon[piece], quarter.cell(row, column[piece]))), shape=shape)
