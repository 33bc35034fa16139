"""Where the transpose of a 3x3 convolution on HEALPix is not a convolution.

On a plane, the transpose of a convolution is the convolution with its taps reversed: if a cell's northern tap reads
another, then that one's southern tap reads the first. On HEALPix this fails only along the *seams*, where faces meet at
an angle.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from esmkernels import healpix
from esmkernels.sparse import Sparse


class Seams(NamedTuple):
    """The cells at which reversing the taps does not give the transpose, and the cells that read them."""

    cells: Tensor
    readers: Sparse  # Its row `[seam cell, tap]` sums the cells that read the seam cell through that tap.


@cache
def seams_of(nside: int, dilation: int, scheme: healpix.Scheme, device: torch.device) -> Seams:
    """Returns the seams of a convolution."""
    padding = healpix.padding(nside, dilation, scheme).matrix
    taps = [padding[places] for places in healpix.tap_places(nside, dilation)]  # What each reads, as a matrix.
    transposes = [tap.T.tocsr() for tap in taps]
    mismatch = sum(abs(transpose - opposite).sum(1) for transpose, opposite in zip(transposes, reversed(taps)))
    cells = np.flatnonzero(mismatch)
    rows = cells[:, None] + 12 * nside**2 * np.arange(len(taps))
    readers = scipy.sparse.vstack(transposes, format="csr")[rows.ravel()]
    return Seams(torch.tensor(cells, device=device), Sparse(readers))
