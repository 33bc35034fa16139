"""HEALPix geometry as index tables. Cells are in nested order everywhere.

A face is an n x n array whose element [0, 0] is its northern corner. Faces 0-3 are northern, 4-7 equatorial and 8-11
southern. A *halo* is the border of neighbouring faces' cells that a convolution needs round a face. The two schemes
fill it differently where faces meet at an angle: `isolatitude` follows the rings of latitude, and `karlbauer` simply
turns the neighbouring face, as in Karlbauer et al. (2024).
"""

from functools import cache
from typing import Literal

import numpy as np
import scipy.sparse

from esmkernels.sparse import Sparse

Scheme = Literal["isolatitude", "karlbauer"]


@cache
def faces(nside: int) -> np.ndarray:
    """Returns the cell at each `[face, row, column]`."""
    # A cell's number within its face interleaves the bits of its row and column, counted from the southern corner.
    from_south = np.arange(nside)[::-1]
    even_bits = np.zeros(nside, int)
    for bit in range(nside.bit_length()):
        even_bits += ((from_south >> bit) & 1) << (2 * bit)
    first_cells = np.arange(12)[:, None, None] * nside**2
    return first_cells + even_bits[:, None] + 2 * even_bits


@cache
def rings(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's ring (1 to 4 nside - 1, from the north) and its centre's longitude in turns."""
    face, row, column = np.indices((12, nside, nside))
    ring = face // 4 * nside + row + column + 1
    face_centre = (face % 4 + np.where(face // 4 == 1, 0.0, 0.5)) / 4
    turns = (face_centre + (column - row) / (2 * ring_size(nside, ring))) % 1
    to_nested = np.argsort(faces(nside).ravel())
    return ring.ravel()[to_nested], turns.ravel()[to_nested]


def ring_size(nside: int, ring: np.ndarray) -> np.ndarray:
    """Returns how many cells go round the globe at a ring, which may be fractional."""
    return 4 * np.minimum(nside, np.minimum(ring, 4 * nside - ring))


@cache
def halo_table(nside: int, width: int, scheme: Scheme) -> np.ndarray:
    """Returns the two cells whose mean fills each place of the padded faces, `[face, row, column, 2]`.

    They are mostly the same cell twice.
    """
    if not 0 <= width <= nside:
        raise ValueError(f"a halo of width {width} does not fit faces of {nside} x {nside} cells")
    cells = faces(nside)
    # Turned by 180 degrees about the axis through longitude 0 on the equator, the globe maps faces onto faces.
    turned = np.array([11, 10, 9, 8, 4, 7, 6, 5, 3, 2, 1, 0])
    northern = _northern_halos(cells, width, scheme)
    southern = _northern_halos(cells[turned, ::-1, ::-1], width, scheme)[turned, ::-1, ::-1]
    return np.where(northern < 0, southern, northern)


def _northern_halos(cells: np.ndarray, width: int, scheme: Scheme) -> np.ndarray:
    """Returns the halo table of the northern faces and of the north of the equatorial ones, with -1 elsewhere.

    Each face is first put in the middle of 3 x 3 whole faces, which are then cropped to the halo's width.
    """
    n = cells.shape[1]
    table = np.full((12, 3 * n, 3 * n, 2), -1)
    before = slice(0, n)
    middle = slice(n, 2 * n)
    after = slice(2 * n, 3 * n)
    for face in range(4):
        table[face] = _around_northern_face(cells, face, scheme)[..., None]

        east = (face + 1) % 4
        west = (face - 1) % 4
        equatorial = table[4 + face]
        equatorial[before, before] = _missing_corner(top=cells[face], left=cells[west], scheme=scheme)
        equatorial[before, middle] = cells[face, ..., None]
        equatorial[before, after] = cells[4 + east, ..., None]
        equatorial[middle, before] = cells[west, ..., None]
        equatorial[middle, middle] = cells[4 + face, ..., None]
        equatorial[after, before] = cells[4 + west, ..., None]
    kept = slice(n - width, 2 * n + width)
    return table[:, kept, kept]


def _around_northern_face(cells: np.ndarray, face: int, scheme: Scheme) -> np.ndarray:
    """Returns the cells of a northern face and of the eight blocks round it, as one array."""
    n = cells.shape[1]
    east = (face + 1) % 4
    west = (face - 1) % 4
    opposite = (face + 2) % 4
    row, column = np.indices((n, n))
    distance = n - 1 - row  # Of a row in the block above the face, from the face's edge.
    along = np.maximum(column - 2 * distance - 1, 0) if scheme == "isolatitude" else column
    blocks = [
        [cells[opposite, ::-1, ::-1], cells[east][along, distance], cells[east]],
        [cells[west][distance, along].T, cells[face], cells[4 + east]],
        [cells[west], cells[4 + face], cells[8 + face]],
    ]
    return np.block(blocks)


def _missing_corner(top: np.ndarray, left: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Returns the pairs of cells that fill the block north of an equatorial face, from the faces on either side.

    Only three faces meet at that corner, so the block has no cells of its own.
    """
    n = len(top)
    row, column = np.indices((n, n))
    # The distances from the corner.
    up = n - 1 - row
    across = n - 1 - column
    if scheme == "isolatitude":
        along_edge = np.maximum(n - 2 - up - across, 0)
        return np.stack([top[along_edge, 0], left[0, along_edge]], -1)
    from_top = top[row, np.maximum(up - across - 1, 0)]
    from_left = left[np.maximum(across - up - 1, 0), column]
    # The diagonal gets one of each.
    return np.stack([np.where(up >= across, from_top, from_left), np.where(up > across, from_top, from_left)], -1)


def tap_places(nside: int, dilation: int) -> np.ndarray:
    """Returns the place of the padded faces, in C order, that each `[tap, cell]` of a 3x3 convolution reads."""
    side = nside + 2 * dilation
    places = np.arange(12 * side**2).reshape(12, side, side)
    windows = [slice(k * dilation, k * dilation + nside) for k in range(3)]
    to_nested = np.argsort(faces(nside).ravel())
    return np.stack([places[:, down, across].ravel()[to_nested] for down in windows for across in windows])


def _mean_of(table: np.ndarray, cells: int) -> Sparse:
    """Returns the matrix whose every row is the mean of the cells in that row of `table`."""
    rows, terms = table.shape
    weights = np.full(table.size, 1 / terms)
    row_indices = np.repeat(np.arange(rows), terms)
    return Sparse(scipy.sparse.csr_array((weights, (row_indices, table.ravel())), shape=(rows, cells)))


@cache
def padding(nside: int, width: int, scheme: Scheme) -> Sparse:
    """Returns the map from cells to the places of the padded faces, in C order."""
    return _mean_of(halo_table(nside, width, scheme).reshape(-1, 2), 12 * nside**2)


@cache
def pooling(nside: int) -> Sparse:
    """Returns the map from `nside` to half of it: the mean of each four cells."""
    return _mean_of(np.arange(12 * nside**2).reshape(-1, 4), 12 * nside**2)


@cache
def upsampling(nside: int, scheme: Scheme) -> Sparse:
    """Returns the map from `nside` to twice it.

    A fine cell is half of its parent, and a quarter of each of the parent's two nearest edge neighbours.
    """
    fine = halo_table(nside, 1, scheme).repeat(2, 1).repeat(2, 2)[:, 1:-1, 1:-1]
    neighbours = [fine[:, :-2, 1:-1], fine[:, 2:, 1:-1], fine[:, 1:-1, :-2], fine[:, 1:-1, 2:]]
    table = np.concatenate(neighbours, -1).reshape(-1, 8)
    return _mean_of(table[np.argsort(faces(2 * nside).ravel())], 12 * nside**2)
