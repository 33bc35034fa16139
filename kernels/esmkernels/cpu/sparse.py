"""CSR products."""

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import LANES, fma, kernel, load, load_some, prefetch, put, splat, store, store_some
from esmkernels.memory import empty
from esmkernels.sparse import Sparse
from esmkernels.threads import parallel_ranges

_GRAIN = 1 << 18  # Terms that are worth waking another core for.


def apply(x: Tensor, matrix: Sparse) -> Tensor:
    out = empty(len(x), matrix.rows)
    arrays = [tensor.numpy() for tensor in (*matrix.on(x.device), x, out)]
    grain = 1 + _GRAIN * matrix.rows // max(1, matrix.matrix.nnz)
    parallel_ranges(lambda first, last: _apply(*arrays, first, last), out.numel(), grain)
    return out


def mix(x: Tensor, matrix: Sparse) -> Tensor:
    out = empty(len(x), matrix.rows, x.shape[2])
    arrays = [tensor.numpy() for tensor in (*matrix.on(x.device), x, out)]
    parallel_ranges(lambda first, last: _mix(*arrays, first, last), len(x) * matrix.rows, 1 + _GRAIN // x.shape[2])
    return out


@kernel
def _apply(
    offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray, first: int, last: int
) -> None:
    rows = out.shape[1]
    for batch in range(first // rows, -(-last // rows)):
        for row in range(max(first - batch * rows, 0), min(last - batch * rows, rows)):
            total = 0.0
            for k in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):  # Unsigned indices are not wrapped.
                total += weights[k] * x[batch, np.uint32(columns[k])]
            out[batch, row] = total


@kernel
def _mix(
    offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray, x: np.ndarray, out: np.ndarray, first: int, last: int
) -> None:
    _, cells, channels = x.shape
    whole = channels - channels % LANES
    rows = out.shape[1]
    for batch in range(first // rows, -(-last // rows)):
        for row in range(max(first - batch * rows, 0), min(last - batch * rows, rows)):
            begin, end = offsets[np.uint64(row)], offsets[np.uint64(row + 1)]
            target = (batch * rows + row) * channels
            if end - begin == 1:  # Most of a halo's rows.
                source, weight = (
                    (batch * cells + columns[np.uint64(begin)]) * channels,
                    splat(weights[np.uint64(begin)]),
                )
                later = (batch * cells + columns[np.uint64(min(begin + 16, len(columns) - 1))]) * channels
                for c in range(0, whole, LANES):
                    prefetch(x, later + c)
                    store(out, target + c, weight * load(x, source + c))
                if whole < channels:
                    prefetch(x, later + channels - 1)
                    store_some(
                        out, target + whole, weight * load_some(x, source + whole, channels - whole), channels - whole
                    )
                continue
            for c in range(0, channels, LANES):
                total = splat(0)
                for k in range(begin, end):
                    total = fma(
                        weights[k], load_some(x, (batch * cells + columns[k]) * channels + c, channels - c), total
                    )
                put(out, target + c, total, channels - c)
