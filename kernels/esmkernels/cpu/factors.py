"""The gated mix of groups of channels, in one pass through memory."""

from functools import partial

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, fma, kernel, load_masked, prefetch, splat, store_up_to
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

PREFETCH_CELLS = 4  # How far ahead it prefetches.


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    """Returns `x` with each group k of its channels replaced by `gate[..., k] * sum_j mixing[k, j] * group j`."""
    out = empty(*x.shape)
    channels = x.shape[-1]
    matrices = [tensor.view(-1, tensor.shape[-1]).numpy() for tensor in (x, gate, mixing, out)]
    parallel_ranges(partial(_gated_mix, *matrices), x.numel() // channels, grain=1 + GRAIN // channels)
    return out


@kernel
def _gated_mix(x: np.ndarray, gate: np.ndarray, mixing: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    channels = x.shape[1]
    groups = len(mixing)
    group_width = channels // groups
    for cell in range(first, last):
        for c in range(0, group_width, LANES):
            start = cell * channels + c
            left = group_width - c
            for group in range(groups):
                target = start + group * group_width
                prefetch(x, target + PREFETCH_CELLS * channels)
                prefetch(out, target + PREFETCH_CELLS * channels)
                total = splat(0)
                for source_group in range(groups):
                    weight = mixing[group, source_group]
                    total = fma(weight, load_masked(x, start + source_group * group_width, left), total)
                store_up_to(out, target, total * gate[cell, group], left)
