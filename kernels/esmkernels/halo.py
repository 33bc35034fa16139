"""HEALPix halos for channels-last tensors."""

import math

from torch import Tensor

from esmkernels import healpix


def nside_of(x: Tensor) -> int:
    """The nside of a `[batch, cell, channel]` tensor."""
    return math.isqrt(x.shape[1] // 12)


def pad(x: Tensor, width: int, scheme: healpix.Scheme = "isolatitude") -> Tensor:
    """From `[batch, cell, channel]` to padded faces, `[batch, 12, row, column, channel]`. Differentiable."""
    nside = nside_of(x)
    side = nside + 2 * width
    return healpix.padding(nside, width, scheme).mix(x).view(len(x), 12, side, side, -1)


def flatten(faces: Tensor) -> Tensor:
    """From faces without a halo back to `[batch, cell, channel]`."""
    return healpix.padding(faces.shape[2], 0, "isolatitude").transposed.mix(faces.flatten(1, 3))


def reference(x: Tensor, width: int, scheme: healpix.Scheme = "isolatitude") -> Tensor:
    """`pad` with plain torch."""
    table = healpix.halo_table(nside_of(x), width, scheme)
    return (x[:, table[..., 0]] + x[:, table[..., 1]]) / 2
