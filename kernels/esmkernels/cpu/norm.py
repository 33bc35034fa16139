"""The noise norm, a cell at a time."""

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, fma, kernel, load_some, prefetch, put, splat, sqrt, total
from esmkernels.layers import NORM_EPSILON
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

AHEAD = 2048  # Values.


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    out = empty(*x.shape)
    arrays = [tensor.numpy() for tensor in (x.float(), gain, shift, out)] + [np.ones(LANES, np.float32)]
    parallel_ranges(lambda first, last: _norm(*arrays, first, last), len(x) * x.shape[1], 1 + (1 << 18) // x.shape[2])
    return out


@kernel
def _norm(
    x: np.ndarray, gain: np.ndarray, shift: np.ndarray, out: np.ndarray, ones: np.ndarray, first: int, last: int
) -> None:
    _, cells, channels = x.shape
    share = 1 / channels
    for batch in range(first // cells, -(-last // cells)):
        own = batch * channels
        for cell in range(max(first, batch * cells), min(last, (batch + 1) * cells)):
            at, sums, squares = cell * channels, splat(0), splat(0)
            for c in range(0, channels, LANES):
                prefetch(x, at + c + AHEAD)
                prefetch(out, at + c + AHEAD)
                sums += load_some(x, at + c, channels - c)
            mean = total(sums) * share
            for c in range(0, channels, LANES):
                centred = load_some(x, at + c, channels - c) - mean * load_some(ones, 0, channels - c)
                squares = fma(centred, centred, squares)
            scale = 1 / sqrt(total(squares) * share + NORM_EPSILON)
            for c in range(0, channels, LANES):
                left = channels - c
                normal = (load_some(x, at + c, left) - mean) * scale
                put(out, at + c, fma(normal, load_some(gain, own + c, left) + 1, load_some(shift, own + c, left)), left)
