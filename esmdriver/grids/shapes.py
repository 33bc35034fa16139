"""The kinds of grid. Each has one flat axis of cells."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.sparse import csr_array

from esmkernels import healpix

EARTH_RADIUS = 6_371_000.0
MAX_CELLS = 12 * 2048**2


class Grid:
    """The base of all grids: a flat axis of cells, each with a centre and an area."""

    shape: tuple[int, ...]
    key: str  # Equal for equal grids.
    name: str
    may_omit_land = False  # Whether a place that no cell covers is taken for land, rather than as out of range.

    @property
    def cells(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @cached_property
    def lat(self) -> np.ndarray:
        """The latitude of each cell's centre, in degrees."""
        raise NotImplementedError

    @cached_property
    def lon(self) -> np.ndarray:
        """The longitude of each cell's centre, in degrees."""
        raise NotImplementedError

    @cached_property
    def area(self) -> np.ndarray:
        """The area of each cell on the unit sphere."""
        raise NotImplementedError

    @cached_property
    def xyz(self) -> np.ndarray:
        """The centres as unit vectors, `(cell, 3)`."""
        return unit_vectors(self.lat, self.lon)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self.name

    def place(self, cell: int) -> str:
        """Returns where a cell is, in words for a message."""
        return f"latitude {self.lat[cell]:.1f}, longitude {self.lon[cell]:.1f}"


def unit_vectors(lat: np.ndarray, lon: np.ndarray, axis: int = -1) -> np.ndarray:
    """Returns places in degrees as points on the unit sphere, with x, y and z along a new axis."""
    lat = np.radians(lat, dtype=float)
    lon = np.radians(lon, dtype=float)
    radius = np.cos(lat)
    return np.stack([radius * np.cos(lon), radius * np.sin(lon), np.sin(lat)], axis)


def digest(*arrays: np.ndarray) -> str:
    """Returns a checksum of some arrays' values."""
    return hashlib.sha256(b"|".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()


class Healpix(Grid):
    """A global HEALPix grid, in nested order."""

    def __init__(self, nside: int) -> None:
        if nside < 1 or nside & (nside - 1):
            raise ValueError(f"a HEALPix nside must be a power of two, not {nside}")
        self.nside = nside
        self.shape = (12 * nside**2,)
        self.key = self.name = f"hpx{nside}"

    @cached_property
    def lat(self) -> np.ndarray:
        """The latitude of each pixel's centre, in degrees."""
        rings, _ = healpix.rings(self.nside)
        return np.degrees(np.arcsin(self.height(rings)))

    @cached_property
    def lon(self) -> np.ndarray:
        """The longitude of each pixel's centre, in degrees."""
        _, turns = healpix.rings(self.nside)
        return 360 * turns

    @cached_property
    def area(self) -> np.ndarray:
        """The area of each pixel on the unit sphere, which is the same for all."""
        return np.full(self.cells, 4 * np.pi / self.cells)

    def height(self, ring: np.ndarray) -> np.ndarray:
        """Returns the sine of a ring's latitude. Rings count from the north pole."""
        north = 2 - ring / self.nside
        in_polar_cap = np.sign(north) * (1 - (2 - abs(north)) ** 2 / 3)
        return np.where(abs(north) > 1, in_polar_cap, 2 * north / 3)

    def ring(self, lat: np.ndarray) -> np.ndarray:
        """Returns the fractional ring at a latitude."""
        z = np.sin(np.radians(lat))
        cap = np.sqrt(6) * np.sin(np.radians(90 - abs(lat)) / 2)
        return self.nside * (2 - np.where(abs(z) > 2 / 3, np.sign(z) * (2 - cap), 1.5 * z))


class Patch(Grid):
    """Some cells of a HEALPix grid, for output."""

    def __init__(self, whole: Healpix, kept: np.ndarray) -> None:
        self.nside = whole.nside
        self.kept = kept
        self.shape = (len(kept),)
        self.lat = whole.lat[kept]
        self.lon = whole.lon[kept]
        self.area = whole.area[kept]
        self.key = whole.key + digest(kept)
        self.name = f"{len(kept)} cells of {whole}"


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a grid: ascending centres, and each one's low and high bound, in degrees."""

    centres: np.ndarray
    bounds: np.ndarray

    def part(self, kept: np.ndarray) -> "Axis":
        """Returns the rows or columns for which `kept` is true."""
        return Axis(self.centres[kept], self.bounds[kept])


class LatLon(Grid):
    """A grid of rows by columns, regular or Gaussian, global or regional. Longitudes lie in [0, 360)."""

    def __init__(self, rows: Axis, columns: Axis, name: str = "") -> None:
        self.rows = rows
        self.columns = columns
        self.shape = (len(rows.centres), len(columns.centres))
        self.key = digest(rows.centres, rows.bounds, columns.centres, columns.bounds)
        self.name = name or f"{self.shape[0]} x {self.shape[1]} lat-lon"

    @classmethod
    def box(cls, south: float, north: float, west: float, east: float) -> "LatLon":
        """Returns a grid of a single cell, which runs eastward from `west`."""
        width = (east - west) % 360 or 360
        lat = np.array([[south, north]], float)
        lon = np.array([[west, west + width]], float)
        return cls(Axis(lat.mean(1), lat), Axis(lon.mean(1) % 360, lon))

    @cached_property
    def lat(self) -> np.ndarray:
        """The latitude of each cell's centre, in degrees."""
        return np.repeat(self.rows.centres, self.shape[1])

    @cached_property
    def lon(self) -> np.ndarray:
        """The longitude of each cell's centre, in degrees."""
        return np.tile(self.columns.centres, self.shape[0])

    @cached_property
    def area(self) -> np.ndarray:
        """The area of each cell on the unit sphere."""
        heights = np.diff(np.sin(np.radians(self.rows.bounds)))
        widths = np.diff(np.radians(self.columns.bounds))
        return np.outer(heights, widths).ravel()


def cropped(grid: Grid, inside: np.ndarray) -> tuple[Grid, np.ndarray]:
    """Returns the smallest part of a grid that holds the cells `inside`, and the indices of its cells in the whole.

    A lat-lon grid keeps each row and each column that has such a cell.
    """
    if isinstance(grid, Healpix):
        kept = np.flatnonzero(inside)
        return Patch(grid, kept), kept
    assert isinstance(grid, LatLon)
    inside_map = inside.reshape(grid.shape)
    rows = np.asarray(inside_map.any(1))
    columns = np.asarray(inside_map.any(0))
    return LatLon(grid.rows.part(rows), grid.columns.part(columns)), np.flatnonzero(np.outer(rows, columns))


class Reduced(Grid):
    """A reduced Gaussian grid: each row has its own number of equal cells, the first centred on longitude 0."""

    def __init__(self, rows: Axis, counts: np.ndarray) -> None:
        self.rows = rows
        self.counts = counts
        self.shape = (int(counts.sum()),)
        self.key = digest(rows.bounds, counts)
        self.name = f"reduced Gaussian with {len(counts)} rows"
        self.lat = np.repeat(rows.centres, counts)
        self.lon = np.concatenate([np.arange(count) * 360 / count for count in counts])
        heights = np.diff(np.sin(np.radians(rows.bounds)))[:, 0]
        self.area = np.repeat(2 * np.pi * heights / counts, counts)

    def parts(self) -> Iterator[tuple[LatLon, np.ndarray]]:
        """Yields the rows of each length as a lat-lon grid, with the indices of their cells in this one."""
        for count in np.unique(self.counts).tolist():
            rows = self.counts == count
            columns = regular_axis(-180 / count, 360 - 180 / count, count)
            part = LatLon(Axis(self.rows.centres[rows], self.rows.bounds[rows]), columns)
            yield part, np.flatnonzero(np.repeat(rows, self.counts))


class Mapped(Grid):
    """A grid of any cells, known by the user's weights `(cell of via, cell)` onto a grid of another kind."""

    def __init__(self, lat: np.ndarray, lon: np.ndarray, via: Grid, weights: csr_array) -> None:
        self.lat = lat
        self.lon = lon
        self.via = via
        self.weights = weights
        self.shape = (len(lat),)
        self.area = via.area @ weights
        self.key = digest(weights.data, weights.indices) + via.key
        self.name = f"{len(lat)} cells, through {via}"


class Mesh(Grid):
    """The distinct cells of a curvilinear, unstructured or projected grid. `grids.mesh.make_mesh` makes one.

    `corners`, if known, is `(2, cell, corner)`: latitudes and longitudes, anticlockwise. Edges are great circles. No
    part of a cell is further from its centre than `radius`. Without corners, that and the area are estimates.
    """

    def __init__(
        self,
        key: str,
        stored_shape: tuple[int, ...],
        lat: np.ndarray,
        lon: np.ndarray,
        area: np.ndarray,
        radius: np.ndarray,
        corners: np.ndarray | None,
        projected: bool,
    ) -> None:
        self.key = key
        self.shape = (len(lat),)
        self.stored_shape = stored_shape
        self.lat = lat.astype(float)
        self.lon = lon.astype(float)
        self.area = area
        self.radius = radius
        self.corners = corners
        self.may_omit_land = not projected
        if projected:
            kind = "projected"
        elif len(stored_shape) > 1:
            kind = "curvilinear"
        else:
            kind = "unstructured"
        self.name = f"{' x '.join(map(str, stored_shape))} {kind}"
        if corners is None:
            self.name += " without corners"

    def corner_vectors(self, cells: slice) -> np.ndarray:
        """Returns the corners of some cells as unit vectors, `(3, cell, corner)`."""
        assert self.corners is not None
        return unit_vectors(self.corners[0, cells], self.corners[1, cells], axis=0)


@cache
def named_grid(name: str) -> Grid:
    """Returns the grid with a name: `hpx32`, or `1deg` for a global grid with edges at multiples of 1 degree."""
    match = re.fullmatch(r"hpx([0-9]{1,6})|([0-9]{1,3}(?:\.[0-9]+)?)deg", name)
    if not match:
        raise ValueError(f"'{name}' is not a grid such as hpx32 or 1deg")
    nside, degrees = match.groups()
    size = float(nside or degrees)
    if not size or (12 * size**2 if nside else 2 * (180 / size) ** 2) > MAX_CELLS:
        raise ValueError(f"a grid has from 1 to {MAX_CELLS:,} cells, which {name} does not")
    if nside:
        return Healpix(int(nside))
    rows = round(180 / size)
    if not math.isclose(rows * size, 180):
        raise ValueError(f"{size:g} degrees do not divide 180")
    return LatLon(regular_axis(-90, 90, rows), regular_axis(0, 360, 2 * rows), name)


def regular_axis(low: float, high: float, count: int) -> Axis:
    """Returns an axis of `count` equal cells between two limits."""
    edges = np.linspace(low, high, count + 1)
    centres = (edges[:-1] + edges[1:]) / 2
    bounds = np.stack([edges[:-1], edges[1:]], 1)
    return Axis(np.round(centres, 6), np.round(bounds, 6))
