"""Products with a sparse matrix in CSR form. An item of work is one row of the matrix for one batch element."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from esmkernels.cpu.simd import (
    LANES,
    fma,
    kernel,
    load,
    load_masked,
    prefetch,
    splat,
    store,
    store_masked,
    store_up_to,
)
from esmkernels.memory import empty
from esmkernels.sparse import Sparse
from esmkernels.threads import GRAIN, parallel_ranges

_PREFETCH_ENTRIES = 16  # How far ahead in the matrix `_mix` prefetches.


class _CSRArrays(NamedTuple):
    """`esmkernels.sparse.CSR` as numpy arrays."""

    offsets: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def apply(x: Tensor, matrix: Sparse) -> Tensor:
    """Returns the matrix applied to each row of `[batch, cell]`, summing in float64."""
    out = empty(len(x), matrix.rows)
    csr = _CSRArrays(*(tensor.numpy() for tensor in matrix.on(x.device)))
    work = partial(_apply, csr, x.numpy(), out.numpy())
    parallel_ranges(work, out.numel(), grain=1 + GRAIN * matrix.rows // max(1, matrix.matrix.nnz))
    return out


def apply_channels_last(x: Tensor, matrix: Sparse) -> Tensor:
    """Returns the matrix applied to the cells of `[batch, cell, channel]`, summing in float32."""
    batch, _, channels = x.shape
    out = empty(batch, matrix.rows, channels)
    csr = _CSRArrays(*(tensor.numpy() for tensor in matrix.on(x.device)))
    work = partial(_mix, csr, x.numpy(), out.numpy())
    parallel_ranges(work, batch * matrix.rows, grain=1 + GRAIN // channels)
    return out


def add_masked(
    x: np.ndarray, wet: np.ndarray, matrix: Sparse, scales: np.ndarray, factors: np.ndarray | None, total: np.ndarray
) -> None:
    """Adds the matrix times the `wet` cells of one map to a float64 `total`.

    Each weight is first multiplied by its row's scale, and then by its own factor. Rows whose scale is 0 are skipped.
    """
    csr = _CSRArrays(*(tensor.numpy() for tensor in matrix.on(torch.device("cpu"))))
    _add_masked(csr, x, wet, scales, factors, total)


@kernel
def _add_masked(
    csr: _CSRArrays, x: np.ndarray, wet: np.ndarray, scales: np.ndarray, factors: np.ndarray | None, out: np.ndarray
) -> None:
    offsets, columns, weights = csr
    for row in range(len(out)):
        scale = scales[row]
        if scale == 0:
            continue
        total = out[row]
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            cell = np.uint32(columns[entry])
            if wet[cell]:
                weight = scale * weights[entry]
                if factors is not None:
                    weight *= factors[entry]
                total += weight * x[cell]
        out[row] = total


@kernel
def _apply(csr: _CSRArrays, x: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    offsets, columns, weights = csr
    rows = out.shape[1]
    for batch in range(first // rows, -(-last // rows)):
        for row in range(max(first - batch * rows, 0), min(last - batch * rows, rows)):
            total = 0.0
            for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                total += weights[entry] * x[batch, np.uint32(columns[entry])]
            out[batch, row] = total


@kernel
def _mix(csr: _CSRArrays, x: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    offsets, columns, weights = csr
    _, cells, channels = x.shape
    whole = channels - channels % LANES  # The channels that fill whole vectors.
    rows = out.shape[1]
    for batch in range(first // rows, -(-last // rows)):
        for row in range(max(first - batch * rows, 0), min(last - batch * rows, rows)):
            begin = offsets[np.uint64(row)]
            end = offsets[np.uint64(row + 1)]
            target = (batch * rows + row) * channels
            if end - begin == 1:  # A scaled copy, as most of a halo's rows are.
                source = (batch * cells + columns[np.uint64(begin)]) * channels
                weight = splat(weights[np.uint64(begin)])
                later_entry = min(begin + _PREFETCH_ENTRIES, len(columns) - 1)
                later_source = (batch * cells + columns[np.uint64(later_entry)]) * channels
                for c in range(0, whole, LANES):
                    prefetch(x, later_source + c)
                    store(out, target + c, weight * load(x, source + c))
                if whole < channels:
                    prefetch(x, later_source + channels - 1)
                    rest = load_masked(x, source + whole, channels - whole)
                    store_masked(out, target + whole, weight * rest, channels - whole)
                continue
            for c in range(0, channels, 2 * LANES):  # Two vectors share each look at the matrix.
                left = channels - c
                total = splat(0)
                second = splat(0)
                for entry in range(np.uint64(begin), np.uint64(end)):
                    source = (batch * cells + columns[entry]) * channels + c
                    if left > LANES:
                        total = fma(weights[entry], load(x, source), total)
                        second = fma(weights[entry], load_masked(x, source + LANES, left - LANES), second)
                    else:
                        total = fma(weights[entry], load_masked(x, source, left), total)
                store_up_to(out, target + c, total, left)
                if left > LANES:
                    store_up_to(out, target + c + LANES, second, left - LANES)
