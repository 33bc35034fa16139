"""The axial convolution, four columns at a time, and the gradient of its weights."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmkernels.cpu.gemm import activate
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load_some, prefetch, put, splat
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

Four = tuple[Vector, Vector, Vector, Vector]


@cache
def _places(columns: int, channels: int, reach: int) -> np.ndarray:
    """Where each column starts in its row, from `reach` before the first to beyond the last."""
    return np.arange(-reach, columns + reach + 4) % columns * channels


def axial(x: Tensor, weight: Tensor, bias: Tensor, dilation: int, activated: bool) -> Tensor:
    out, places = empty(*x.shape), _places(*x.shape[2:], weight.shape[1] // 2 * dilation)
    given = *(tensor.numpy() for tensor in (x, weight, bias, out)), places, dilation, activated
    parallel_ranges(lambda a, b: _axial(*given, a, b), len(x) * x.shape[1], 1 + (1 << 17) // x[0, 0].numel())
    return out


def weight_gradient(x: Tensor, grad: Tensor, size: int, dilation: int) -> Tensor:
    out = torch.zeros(2, size, x.shape[3])
    _weight_gradient(x.numpy(), grad.numpy(), out.numpy(), _places(*x.shape[2:], size // 2 * dilation), dilation)
    return out


@inlined
def _tap(sums: Four, weight: Vector, x: np.ndarray, at: int, places: np.ndarray, column: int, left: int) -> Four:
    k = np.uint64(column)
    return (
        fma(weight, load_some(x, at + places[k], left), sums[0]),
        fma(weight, load_some(x, at + places[k + np.uint64(1)], left), sums[1]),
        fma(weight, load_some(x, at + places[k + np.uint64(2)], left), sums[2]),
        fma(weight, load_some(x, at + places[k + np.uint64(3)], left), sums[3]),
    )


@kernel
def _axial(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    places: np.ndarray,
    dilation: int,
    activated: bool,
    first: int,
    last: int,
) -> None:
    _, rows, columns, channels = x.shape
    size, stride = weight.shape[1], columns * channels
    half = size // 2
    reach = half * dilation
    for begin in range(0, columns, 32):  # Strips keep the rows above and below in cache.
        for line in range(first, last):
            row = line % rows
            low, high = max(0, half - row // dilation), min(size, half + 1 + (rows - 1 - row) // dilation)
            for column in range(begin, min(begin + 32, columns), 4):
                for c in range(0, channels, LANES):
                    left, at = channels - c, line * stride + c
                    for k in range(4):  # The row that the next line is the first to read, and the one it writes.
                        prefetch(x, at + (reach + 1) * stride + (column + k) * channels)
                        prefetch(out, at + stride + (column + k) * channels)
                    start = load_some(bias, c, left)
                    sums = start, start, start, start
                    for k in range(low, high):
                        above, tap = at + (k - half) * dilation * stride, load_some(weight, k * channels + c, left)
                        sums = _tap(sums, tap, x, above, places, column + reach, left)
                    for k in range(size):
                        tap = load_some(weight, (size + k) * channels + c, left)
                        sums = _tap(sums, tap, x, at, places, column + k * dilation, left)
                    for k, value in enumerate(sums):
                        put(out, at + places[column + reach + k], activate(value) if activated else value, left)


@kernel
def _weight_gradient(x: np.ndarray, grad: np.ndarray, out: np.ndarray, places: np.ndarray, dilation: int) -> None:
    batch, rows, columns, channels = x.shape
    size, stride = out.shape[1], columns * channels
    half = size // 2
    for line in range(batch * rows):
        for tap in range(2 * size):
            up, shift = ((tap - half) * dilation, half) if tap < size else (0, tap - size)
            if 0 <= line % rows + up < rows:
                for c in range(0, channels, LANES):
                    left, own, other, sums = channels - c, line * stride + c, (line + up) * stride + c, splat(0)
                    for column in range(columns):
                        value = load_some(x, other + places[np.uint64(column + shift * dilation)], left)
                        sums = fma(value, load_some(grad, own + column * channels, left), sums)
                    put(out, tap * channels + c, sums + load_some(out, tap * channels + c, left), left)
