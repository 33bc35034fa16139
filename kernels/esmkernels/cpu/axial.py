"""The axial convolution on `[batch, row, column, channel]`.

It computes four neighbouring columns at a time, so that each weight is loaded once for four sums. Columns are found
through a table of offsets, which wraps them round the globe. A *line* is a row, counted through the whole batch.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.gemm import activate
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load_masked, prefetch, store_up_to
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

_STRIP = 32  # Columns. Going down one strip at a time keeps the rows above and below in cache.

FourSums = tuple[Vector, Vector, Vector, Vector]


class _Stencil(NamedTuple):
    """A layer as the kernel reads it."""

    weight: np.ndarray  # [direction, tap, channel]
    bias: np.ndarray
    column_offsets: np.ndarray
    dilation: int
    activated: bool


def axial(x: Tensor, weight: Tensor, bias: Tensor, dilation: int, activated: bool) -> Tensor:
    """Returns the convolution of `x` with `weight[direction, tap, channel]`."""
    batch, rows, columns, channels = x.shape
    out = empty(*x.shape)
    stencil = _Stencil(
        weight=weight.numpy(),
        bias=bias.numpy(),
        column_offsets=column_offsets(columns, channels, weight.shape[1] // 2 * dilation),
        dilation=dilation,
        activated=activated,
    )
    work = partial(_axial, x.numpy(), stencil, out.numpy())
    parallel_ranges(work, batch * rows, grain=1 + GRAIN // (2 * columns * channels))
    return out


@cache
def column_offsets(columns: int, channels: int, reach: int) -> np.ndarray:
    """Returns where each column starts in its row, from `reach` before the first to beyond the last."""
    return np.arange(-reach, columns + reach + 4) % columns * channels


@inlined
def _add_tap(
    sums: FourSums, weight: Vector, x: np.ndarray, start: int, offsets: np.ndarray, column: int, left: int
) -> FourSums:
    """Returns the sums plus the weight times four successive columns, from `offsets[column]` on."""
    k = np.uint64(column)
    return (
        fma(weight, load_masked(x, start + offsets[k], left), sums[0]),
        fma(weight, load_masked(x, start + offsets[k + np.uint64(1)], left), sums[1]),
        fma(weight, load_masked(x, start + offsets[k + np.uint64(2)], left), sums[2]),
        fma(weight, load_masked(x, start + offsets[k + np.uint64(3)], left), sums[3]),
    )


@kernel
def _axial(x: np.ndarray, stencil: _Stencil, out: np.ndarray, first: int, last: int) -> None:
    """Computes a range of lines. The last four columns may wrap round, and then write the first ones again."""
    weight, bias, offsets, dilation, activated = stencil
    _, rows, columns, channels = x.shape
    size = weight.shape[1]
    stride = columns * channels
    half = size // 2
    reach = half * dilation
    for strip in range(0, columns, _STRIP):
        for line in range(first, last):
            row = line % rows
            # The northward taps that lie between the poles.
            first_tap = max(0, half - row // dilation)
            last_tap = min(size, half + 1 + (rows - 1 - row) // dilation)
            for column in range(strip, min(strip + _STRIP, columns), 4):
                for c in range(0, channels, LANES):
                    left = channels - c
                    start = line * stride + c
                    for k in range(4):  # The row that the next line is the first to read, and the one it writes.
                        prefetch(x, start + (reach + 1) * stride + (column + k) * channels)
                        prefetch(out, start + stride + (column + k) * channels)
                    initial = load_masked(bias, c, left)
                    sums = (initial, initial, initial, initial)
                    for tap in range(first_tap, last_tap):
                        tap_start = start + (tap - half) * dilation * stride
                        north_weight = load_masked(weight, tap * channels + c, left)
                        sums = _add_tap(sums, north_weight, x, tap_start, offsets, column + reach, left)
                    for tap in range(size):
                        east_weight = load_masked(weight, (size + tap) * channels + c, left)
                        sums = _add_tap(sums, east_weight, x, start, offsets, column + tap * dilation, left)
                    for k, total in enumerate(sums):
                        target = start + offsets[column + reach + k]
                        store_up_to(out, target, activate(total) if activated else total, left)
