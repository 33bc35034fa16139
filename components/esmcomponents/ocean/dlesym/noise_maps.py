"""Smooth random maps, which give the network noise that differs from place to place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from esmkernels import healpix
from esmkernels.healpix import Scheme


def values_needed(nsides: Sequence[int]) -> int:
    """Returns how many random values make one map at each of these resolutions."""
    return sum(12 * nside**2 for nside in nsides)


def noise_maps(normal: Tensor, nsides: Sequence[int], finest: int, halo: Scheme) -> Tensor:
    """Turns `(batch, value)` into `(batch, map, cell)`, with the coarsest map first.

    Each is drawn at its own nside, and interpolated to `finest`.
    """
    nside = min(nsides)
    maps = normal.new_zeros(len(normal), 0, 12 * nside**2)
    while True:
        count = nsides.count(nside)
        drawn, normal = normal.tensor_split([count * 12 * nside**2], 1)
        maps = torch.cat([maps, drawn.unflatten(1, (count, 12 * nside**2))], 1)
        if nside == finest:
            return maps
        maps = healpix.upsampling(nside, halo).apply(maps)
        nside *= 2
