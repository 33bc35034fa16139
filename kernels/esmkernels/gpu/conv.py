"""3x3 convolutions on HEALPix as one matrix product, whose nine taps read their rows through a table.

The table comes from the halo table, so no padded copy of the input is made. A few places in a halo are the mean of two
cells. Those means are computed first, and the table numbers them as extra rows after the last cell.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmkernels import healpix
from esmkernels.gpu import gemm
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3


def conv3x3(layer: Conv3x3, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    """Returns the layer's result for one or two parts `[batch, cell, channel]`."""
    parts, taps = with_taps(layer, parts, layer.operand)
    packed = layer.packed(_pack, parts[0].shape[2])
    # What joins the residual stream is float32. Anything else is only ever a matrix operand.
    dtype = layer.operand if skip is None else torch.float32
    return gemm.multiply(parts, packed, dtype=dtype, activated=layer.activated, skip=skip, taps=taps)


def with_taps(layer: Conv3x3, parts: Sequence[Tensor], operand: torch.dtype) -> tuple[list[Tensor], gemm.Taps]:
    """Returns the parts as matrix operands, and where the layer's taps read them."""
    table, averaged_cells = _tap_table(nside_of(parts[0]), layer.dilation, layer.scheme, parts[0].device)
    parts = [part.to(operand) for part in parts]  # Once, because the taps read each value nine times.
    parts = [part.clone() if part.data_ptr() % 16 else part for part in parts]  # The kernel counts on alignment.
    extra_rows = [part[:, averaged_cells].mean(2).contiguous() for part in parts]
    return parts, gemm.Taps(table, extra_rows)


@cache
def _tap_table(nside: int, dilation: int, scheme: healpix.Scheme, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the row that each `[tap, cell]` reads, and the two cells whose mean is each extra row."""
    halos = healpix.halo_table(nside, dilation, scheme)
    is_mean = halos[..., 0] != halos[..., 1]
    rows = halos[..., 0].copy()
    rows[is_mean] = 12 * nside**2 + np.arange(is_mean.sum())
    table = rows.ravel()[healpix.tap_places(nside, dilation)]
    return torch.tensor(table, dtype=torch.int32, device=device), torch.tensor(halos[is_mean], device=device)


def _pack(layer: Conv3x3, first_channels: int) -> gemm.Packed:
    by_tap = layer.weight.flatten(2).permute(2, 0, 1)
    return gemm.pack(by_tap, layer.bias, layer.precision, first_channels)
