"""3x3 convolutions as one matrix product, whose nine taps read their rows through the halo table."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmkernels import healpix
from esmkernels.gpu import gemm
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3


@cache
def _taps(nside: int, dilation: int, scheme: healpix.Scheme, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row that each `[tap, cell]` reads, and the pairs of cells whose means are the rows after the last cell."""
    table = healpix.halo_table(nside, dilation, scheme)
    rows, mixed = table[..., 0].copy(), table[..., 0] != table[..., 1]
    rows[mixed] = 12 * nside**2 + np.arange(mixed.sum())
    shifts = [slice(k * dilation, k * dilation + nside) for k in range(3)]
    order = np.argsort(healpix.faces(nside).ravel())
    taps = np.stack([rows[:, down, across].ravel()[order] for down in shifts for across in shifts])
    return torch.tensor(taps, dtype=torch.int32, device=device), torch.tensor(table[mixed], device=device)


def _pack(layer: Conv3x3, own: int) -> gemm.Packed:
    return gemm.pack(layer.weight.flatten(2).permute(2, 0, 1), layer.bias, layer.precision, own)


def conv3x3(layer: Conv3x3, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    taps, pairs = _taps(nside_of(parts[0]), layer.dilation, layer.scheme, parts[0].device)
    parts = [part.to(layer.operand) for part in parts]  # Once, because the taps read each value nine times.
    parts = [part.clone() if part.data_ptr() % 16 else part for part in parts]  # The kernel counts on alignment.
    extras = [part[:, pairs].mean(2).contiguous() for part in parts]
    packed = layer.packed(_pack, parts[0].shape[2])
    # What joins the residual stream is float32. Anything else is only ever a matrix operand.
    return gemm.multiply(parts, packed, layer.operand if skip is None else torch.float32, True, skip, taps, extras)
