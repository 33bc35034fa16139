"""HEALPix geometry as index tables. Cells are in nested order everywhere.

A face is an n x n array whose element [0, 0] is its northern corner. Faces 0-3 are northern, 4-7 equatorial and 8-11
southern.
"""

from functools import cache
from typing import Literal

import numpy as np
import scipy.sparse

from esmkernels.sparse import Sparse

Scheme = Literal["isolatitude", "karlbauer"]


@cache
def faces(nside: int) -> np.ndarray:
    """The cell at each [face, row, column]."""
    back = np.arange(nside)[::-1]
    spread = sum((((back >> bit) & 1) << (2 * bit) for bit in range(nside.bit_length())), np.zeros(nside, int))
    return np.arange(12)[:, None, None] * nside**2 + spread[:, None] + 2 * spread


@cache
def rings(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's ring (1 to 4 nside - 1, from the north) and its centre's longitude in turns."""
    face, row, column = np.indices((12, nside, nside))
    ring = face // 4 * nside + row + column + 1
    centre = (face % 4 + np.where(face // 4 == 1, 0.0, 0.5)) / 4
    turns = (centre + (column - row) / (2 * ring_size(nside, ring))) % 1
    order = np.argsort(faces(nside).ravel())
    return ring.ravel()[order], turns.ravel()[order]


def ring_size(nside: int, ring: np.ndarray) -> np.ndarray:
    """How many cells go round the globe at a ring, which may be fractional."""
    return 4 * np.minimum(nside, np.minimum(ring, 4 * nside - ring))


@cache
def halo_table(nside: int, width: int, scheme: Scheme) -> np.ndarray:
    """[face, row, column, 2]: the two cells (mostly the same one twice) whose mean fills each place of padded faces."""
    if not 0 <= width <= nside:
        raise ValueError(f"a halo of width {width} does not fit faces of {nside} x {nside} cells")
    cells = faces(nside)
    # Turned by 180 degrees about the axis through longitude 0 on the equator, the globe maps faces onto faces.
    twin = np.array([11, 10, 9, 8, 4, 7, 6, 5, 3, 2, 1, 0])
    table = _northern_halos(cells, width, scheme)
    southern = _northern_halos(cells[twin, ::-1, ::-1], width, scheme)[twin, ::-1, ::-1]
    return np.where(table < 0, southern, table)


def _northern_halos(cells: np.ndarray, p: int, scheme: Scheme) -> np.ndarray:
    """The halo table of the northern faces and of the north of the equatorial ones; -1 elsewhere."""
    n = cells.shape[1]
    out = np.full((12, 3 * n, 3 * n, 2), -1)
    before, own, after = slice(0, n), slice(n, 2 * n), slice(2 * n, 3 * n)
    i, j = np.indices((n, n))
    i = n - 1 - i  # The distance from the face's top edge.
    for q in range(4):
        east, west = (q + 1) % 4, (q - 1) % 4
        along = np.maximum(j - 2 * i - 1, 0) if scheme == "isolatitude" else j
        north = [
            [cells[(q + 2) % 4, ::-1, ::-1], cells[east][along, i], cells[east]],
            [cells[west][i, along].T, cells[q], cells[4 + east]],
            [cells[west], cells[4 + q], cells[8 + q]],
        ]
        out[q] = np.block(north)[..., None]
        top, left = cells[q], cells[west]
        for rows, columns, block in [
            (before, own, top),
            (own, before, left),
            (own, own, cells[4 + q]),
            (before, after, cells[4 + east]),
            (after, before, cells[4 + west]),
        ]:
            out[4 + q, rows, columns] = block[..., None]
        # Only three faces meet at this corner, so its halo has no cells of its own.
        k = n - 1 - j
        if scheme == "isolatitude":
            place = np.maximum(n - 2 - i - k, 0)
            pair = top[place, 0], left[0, place]
        else:
            above, beside = top[n - 1 - i, np.maximum(i - k - 1, 0)], left[np.maximum(k - i - 1, 0), n - 1 - k]
            pair = np.where(i >= k, above, beside), np.where(i > k, above, beside)
        out[4 + q, before, before] = np.stack(pair, -1)
    return out[:, n - p : 2 * n + p, n - p : 2 * n + p]


def _mean_of(table: np.ndarray, cells: int) -> Sparse:
    """The matrix whose every row is the mean of the cells in that row of `table`."""
    rows, terms = table.shape
    entries = (np.full(table.size, 1 / terms), (np.repeat(np.arange(rows), terms), table.ravel()))
    return Sparse(scipy.sparse.csr_array(entries, shape=(rows, cells)))


@cache
def padding(nside: int, width: int, scheme: Scheme) -> Sparse:
    """From cells to the places of the padded faces, in C order."""
    return _mean_of(halo_table(nside, width, scheme).reshape(-1, 2), 12 * nside**2)


@cache
def pooling(nside: int) -> Sparse:
    """From `nside` to half of it: the mean of each four cells."""
    return _mean_of(np.arange(12 * nside**2).reshape(-1, 4), 12 * nside**2)


@cache
def upsampling(nside: int, scheme: Scheme) -> Sparse:
    """From `nside` to twice it: half of the parent, and a quarter of each of the two nearest edge neighbours."""
    fine = halo_table(nside, 1, scheme).repeat(2, 1).repeat(2, 2)[:, 1:-1, 1:-1]
    cross = [fine[:, :-2, 1:-1], fine[:, 2:, 1:-1], fine[:, 1:-1, :-2], fine[:, 1:-1, 2:]]
    table = np.concatenate(cross, -1).reshape(-1, 8)
    return _mean_of(table[np.argsort(faces(2 * nside).ravel())], 12 * nside**2)
