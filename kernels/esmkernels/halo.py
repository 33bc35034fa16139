"""HEALPix halos for channels-last tensors."""

import math

from torch import Tensor

from esmkernels import healpix


def nside_of(x: Tensor) -> int:
    """Returns the nside of a `[batch, cell, channel]` tensor."""
    return math.isqrt(x.shape[1] // 12)


def pad(x: Tensor, width: int, scheme: healpix.Scheme = "isolatitude") -> Tensor:
    """Returns `[batch, cell, channel]` as padded faces, `[batch, 12, row, column, channel]`. It is differentiable."""
    nside = nside_of(x)
    side = nside + 2 * width
    return healpix.padding(nside, width, scheme).apply_channels_last(x).view(len(x), 12, side, side, -1)


def flatten(faces: Tensor) -> Tensor:
    """Returns faces without a halo as `[batch, cell, channel]`."""
    to_faces = healpix.padding(faces.shape[2], 0, "isolatitude")  # A permutation, so its transpose is its inverse.
    return to_faces.transposed.apply_channels_last(faces.flatten(1, 3))


def reference(x: Tensor, width: int, scheme: healpix.Scheme = "isolatitude") -> Tensor:
    """Returns `pad` with plain torch."""
    table = healpix.halo_table(nside_of(x), width, scheme)
    return (x[:, table[..., 0]] + x[:, table[..., 1]]) / 2
