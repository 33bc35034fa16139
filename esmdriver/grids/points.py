"""Finds the cell of a grid that holds a point."""

import numpy as np

from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon, Mapped, Mesh, Patch, Reduced, unit_vectors

_NUDGE = 1e-9  # Degrees. Moves a point off an edge, by more than rounding does and by far less than any cell.


def cell_at(grid: Grid, lat: float, lon: float) -> int | None:
    """Returns the cell that holds a point, or None if the grid does not reach it.

    A point on an edge belongs to the cell to its north and east. On a grid whose cells have no known edges, a point
    belongs to the nearest centre.
    """
    lat = min(lat + _NUDGE, 90 - _NUDGE)
    lon = (lon + 2 * _NUDGE) % 360
    if isinstance(grid, Healpix):
        return _healpix_cell(grid, lat, lon)
    if isinstance(grid, Patch):
        return _first(grid.kept == _healpix_cell(Healpix(grid.nside), lat, lon))
    if isinstance(grid, LatLon):
        return _latlon_cell(grid, lat, lon)
    if isinstance(grid, Reduced):
        return _reduced_cell(grid, lat, lon)
    if isinstance(grid, Mesh):
        return _mesh_cell(grid, lat, lon)
    assert isinstance(grid, Mapped)
    via_cell = cell_at(grid.via, lat, lon)
    if via_cell is None or not grid.weights[[via_cell]].nnz:
        return None
    return nearest_cell(grid, lat, lon, np.arange(grid.cells))


def nearest_cell(grid: Grid, lat: float, lon: float, candidates: np.ndarray) -> int:
    """Returns the one of some cells whose centre is nearest to a point."""
    cosines = grid.xyz[candidates] @ unit_vectors(np.array(lat), np.array(lon))
    return int(candidates[cosines.argmax()])


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _row_at(rows: Axis, lat: float) -> int | None:
    south, north = rows.bounds.T
    return _first((south <= lat) & (lat < north))


def _latlon_cell(grid: LatLon, lat: float, lon: float) -> int | None:
    west, east = grid.columns.bounds.T
    row = _row_at(grid.rows, lat)
    column = _first((lon - west) % 360 < east - west)
    if row is None or column is None:
        return None
    return row * grid.shape[1] + column


def _reduced_cell(grid: Reduced, lat: float, lon: float) -> int | None:
    row = _row_at(grid.rows, lat)
    if row is None:
        return None
    count = int(grid.counts[row])
    return int(grid.counts[:row].sum()) + round(lon / 360 * count) % count


def _healpix_cell(grid: Healpix, lat: float, lon: float) -> int:
    import hpgeom

    return int(hpgeom.angle_to_pixel(grid.nside, lon, lat))


def _mesh_cell(grid: Mesh, lat: float, lon: float) -> int | None:
    point = unit_vectors(np.array(lat), np.array(lon))
    near = np.flatnonzero(np.linalg.norm(grid.xyz - point, axis=1) <= 1.001 * grid.radius)
    if grid.corners is not None:
        corners = unit_vectors(grid.corners[0, near], grid.corners[1, near])
        normals = np.cross(corners, np.roll(corners, -1, axis=1))
        near = near[(normals @ point >= -1e-15).all(axis=1)]  # The corners run anticlockwise.
    return nearest_cell(grid, lat, lon, near) if len(near) else None
