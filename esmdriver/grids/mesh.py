"""Makes a mesh from the coordinates that an ocean model writes, which hold more than its cells.

Blocks of land may have no coordinates, and halos and the fold of a tripolar grid repeat cells from elsewhere.
"""

from dataclasses import dataclass

import numpy as np

from esmdriver.errors import InputError
from esmdriver.grids.cells import SAME_PLACE, estimate_sizes, is_place, repaired, survey_polygons
from esmdriver.grids.shapes import Mesh, digest, unit_vectors
from esmdriver.utils.cache import Arrays, cached


@dataclass(frozen=True)
class Selection:
    """Picks a mesh's cells from the stored values, whose last `axes` axes are horizontal."""

    axes: int
    places: np.ndarray  # Where each cell is stored.
    repeated: np.ndarray  # A cell for each further copy that is stored,
    copies: np.ndarray  # and where that copy is.

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        """Returns the cells' values. Some models mask one of a cell's copies, so a gap is filled from another."""
        stored = stored.reshape(*stored.shape[: -self.axes], -1)
        values = stored.take(self.places, -1)
        if len(self.copies) and values.dtype.kind == "f":
            spare = stored.take(self.copies, -1)
            *outer, copy = np.nonzero(np.isnan(values.take(self.repeated, -1)) & ~np.isnan(spare))
            values[*outer, self.repeated[copy]] = spare[*outer, copy]
        return values


def make_mesh(
    lat: np.ndarray, lon: np.ndarray, corners: np.ndarray | None, what: str, projected: bool = False
) -> tuple[Mesh, Selection]:
    """Returns a mesh of the distinct cells, and the way to them from the stored values.

    `lat` and `lon` have the stored shape. `corners` is `(2, *shape, corner)`, latitude first. All are in degrees.
    """
    coordinates = [lat, lon]
    if corners is not None:
        coordinates.append(corners)
        corners = corners.reshape(2, lat.size, -1)
    key = digest(np.array(lat.shape), *coordinates)
    found = cached("mesh-1", key, lambda: _survey(lat, lon, corners, what))
    cells = found["cells"]
    cell_corners = None
    if corners is not None and "order" in found:  # Without an order, the survey did not believe them.
        cell_corners = repaired(corners, found).take(cells, 1)
    mesh = Mesh(
        key=key,
        stored_shape=lat.shape,
        lat=lat.ravel()[cells],
        lon=lon.ravel()[cells] % 360,
        area=found["area"][cells],
        radius=found["radius"][cells],
        corners=cell_corners,
        projected=projected,
    )
    return mesh, Selection(axes=lat.ndim, places=cells, repeated=found["repeated"], copies=found["copies"])


def _survey(lat: np.ndarray, lon: np.ndarray, corners: np.ndarray | None, what: str) -> Arrays:
    """Finds where the distinct cells are stored, their sizes, and what their corners need."""
    located = _located(lat, lon)
    if located.sum() < 2:
        raise InputError(f"{what} has no valid latitudes and longitudes. Name a file with them under 'grid_file'.")
    centres = unit_vectors(np.where(located, lat, np.nan), np.where(located, lon, np.nan))
    polygons = None if corners is None else survey_polygons(centres, corners)

    # Of the copies of a cell, the first in this order is kept: halos and cells with faulty corners come last.
    rank = -_distance_from_border(lat.shape)
    if polygons:
        located = polygons["area"] > 0
        rank[polygons["rebuilt"]] = 1
    places = np.flatnonzero(located)
    places = places[np.argsort(rank[places], kind="stable")]
    originals = places[_first_at_same_place(centres.reshape(-1, 3)[places])]
    is_copy = originals != places
    cells = np.sort(places[~is_copy])
    centres.reshape(-1, 3)[places[is_copy]] = np.nan
    sizes = polygons or estimate_sizes(centres, cells)
    return {"cells": cells, "repeated": np.searchsorted(cells, originals[is_copy]), "copies": places[is_copy], **sizes}


def _located(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Returns which cells have coordinates. A block without any holds a missing value, or 0 or -1 throughout."""
    same_as_next = (lat[..., 1:] == lat[..., :-1]) & (lon[..., 1:] == lon[..., :-1])
    filler = np.zeros(lat.shape, bool)
    filler[..., 1:] |= same_as_next
    filler[..., :-1] |= same_as_next
    return is_place(lat, lon) & ~filler


def _distance_from_border(shape: tuple[int, ...]) -> np.ndarray:
    """Returns each cell's distance from the array's border: in cells, up to 2, and summed over the axes."""
    distances = [np.minimum(index, size - 1 - index) for index, size in zip(np.indices(shape, sparse=True), shape)]
    return np.ravel(sum(np.minimum(distance, 2) for distance in distances))


def _first_at_same_place(centres: np.ndarray) -> np.ndarray:
    """Returns the index of the first centre that coincides with each. Cells that meet at a pole are distinct."""
    from scipy.spatial import KDTree

    away = np.flatnonzero(np.hypot(centres[:, 0], centres[:, 1]) > SAME_PLACE)
    tree = KDTree(centres[away], balanced_tree=False, compact_nodes=False)
    earlier, later = away[tree.query_pairs(SAME_PLACE, output_type="ndarray")].T
    first = np.arange(len(centres))
    np.minimum.at(first, later, earlier)
    while (first[first] != first).any():
        first = first[first]
    return first
