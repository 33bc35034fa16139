"""The gated mix in one pass."""

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, fma, kernel, load_some, prefetch, put, splat
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    out = empty(*x.shape)
    arrays = [tensor.view(-1, tensor.shape[-1]).numpy() for tensor in (x, gate, mixing, out)]
    parallel_ranges(lambda first, last: _mix(*arrays, first, last), len(arrays[0]), 1 + (1 << 18) // x.shape[-1])
    return out


@kernel
def _mix(x: np.ndarray, gate: np.ndarray, mixing: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    channels, groups = x.shape[1], len(mixing)
    width = channels // groups
    for cell in range(first, last):
        for c in range(0, width, LANES):
            at = cell * channels + c
            for k in range(groups):
                prefetch(x, at + k * width + 4 * channels)
                prefetch(out, at + k * width + 4 * channels)
                total = splat(0)
                for j in range(groups):
                    total = fma(mixing[k, j], load_some(x, at + j * width, width - c), total)
                put(out, at + k * width, total * gate[cell, k], width - c)
