"""The tropical seas on a staggered grid (Arakawa's C), with its differences and averages as sparse matrices.

Sea level lives in the wet *cells*. The eastward current lives on the *east faces* between two wet cells, and the
northward current on the *north faces*. No water crosses a coast, since a coast has no face.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse import csr_array, diags_array

from esmcomponents import geography
from esmdriver.grids.shapes import EARTH_RADIUS, LatLon, named_grid, regular_axis

ROTATION = 7.292e-5  # Of the Earth, in s-1.
EDGE = 30  # The latitude of the northern and southern walls.
GRID = LatLon(regular_axis(-EDGE, EDGE, 2 * EDGE), regular_axis(0, 360, 180))
SHELF = -100.0  # Water that is shallower, in metres, holds no thermocline, and counts as land.
ISTHMUS = ((9, 281), (10, 277), (12, 275), (17, 265))  # Central America, which is thinner than a cell.


@dataclass(frozen=True)
class Faces:
    """The open faces in one direction."""

    difference: csr_array  # `(face, cell)`: the cell after a face, minus the cell before it.
    distance: np.ndarray  # Between those two cells, in m.
    length: np.ndarray  # Of the face, in m.
    lat: np.ndarray

    @property
    def area(self) -> np.ndarray:
        """The area that each face stands for, in m2."""
        return self.distance * self.length

    @property
    def gradient(self) -> csr_array:
        """`(face, cell)`: the slope across each face."""
        return diags_array(1 / self.distance) @ self.difference

    @property
    def mean(self) -> csr_array:
        """`(face, cell)`: the mean of the two cells. Its transpose takes the mean of a cell's two faces."""
        return abs(self.difference) / 2


class Basins:
    """The wet cells of a lat-lon grid that goes round the globe, and the faces between them."""

    def __init__(self, grid: LatLon, wet: np.ndarray) -> None:
        self.grid = grid
        self.wet = wet
        self.cells = int(wet.sum())
        self.lat = grid.lat[wet]
        self.lon = grid.lon[wet]
        self.area = grid.area[wet] * EARTH_RADIUS**2
        self.coriolis = 2 * ROTATION * np.sin(np.radians(self.lat))

        numbers = np.where(wet, wet.cumsum() - 1, -1).reshape(grid.shape)
        height, width = (EARTH_RADIUS * np.radians(np.diff(axis.bounds[0])) for axis in (grid.rows, grid.columns))
        difference, lat = self._faces(numbers, np.roll(numbers, -1, 1))
        self.east = Faces(difference, width * np.cos(np.radians(lat)), np.full(len(lat), height), lat)
        difference, lat = self._faces(numbers[:-1], numbers[1:])
        self.north = Faces(difference, np.full(len(lat), height), width * np.cos(np.radians(lat)), lat)

    def _faces(self, before: np.ndarray, after: np.ndarray) -> tuple[csr_array, np.ndarray]:
        is_open = (before >= 0) & (after >= 0)
        cells = np.stack([before[is_open], after[is_open]])
        count = cells.shape[1]
        places = np.tile(np.arange(count), 2), cells.ravel()
        difference = csr_array((np.repeat([-1.0, 1.0], count), places), shape=(count, self.cells))
        return difference, self.lat[cells].mean(0)

    def divergence(self, faces: Faces) -> csr_array:
        """Returns `(cell, face)`: what a current through some faces takes out of each cell, for each m2 of it."""
        return -diags_array(1 / self.area) @ faces.difference.T @ diags_array(faces.length)

    def turning(self, onto: Faces, of: Faces) -> csr_array:
        """Returns the Coriolis parameter times one current, on the faces of the other. It does no work."""
        return diags_array(1 / onto.area) @ onto.mean @ diags_array(self.coriolis * self.area) @ of.mean.T


@cache
def tropics() -> Basins:
    """Returns the real seas within 30 degrees of the equator, in cells of 1 by 2 degrees."""
    fine = named_grid("1deg")
    is_deep = geography.sea(fine) & (geography.embedded("surface", "height", fine).numpy() < SHELF)
    wet = is_deep.reshape(180, 180, 2)[90 - EDGE : 90 + EDGE].all(2)
    lat, lon = np.transpose(ISTHMUS)
    along = np.linspace(0, len(lat) - 1, 100)
    rows, columns = (np.interp(along, range(len(lat)), x).astype(int) for x in (lat + EDGE, lon / 2))
    wet[rows, columns] = False
    return Basins(GRID, wet.ravel())
