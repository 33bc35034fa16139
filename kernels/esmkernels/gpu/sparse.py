"""CSR products. No atomics: one program sums a row, in a fixed order."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.sparse import Sparse


def apply(x: Tensor, matrix: Sparse) -> Tensor:
    out = x.new_empty(len(x), matrix.rows)
    # Short rows (a regridding) go many to a program, and long ones (an area mean) many terms at a time.
    terms = int(np.clip(triton.next_power_of_2(matrix.matrix.nnz // matrix.rows), 1, 1024))
    rows = max(1, 512 // terms)
    blocks = triton.cdiv(matrix.rows, rows)
    _apply[(blocks * len(x),)](
        *matrix.on(x.device), x, out, matrix.rows, matrix.columns, blocks, ROWS=rows, TERMS=terms, enable_fp_fusion=True
    )
    return out


def mix(x: Tensor, matrix: Sparse) -> Tensor:
    batch, cells, channels = x.shape
    out = x.new_empty(batch, matrix.rows, channels)
    _mix[(triton.cdiv(batch * matrix.rows * channels, 1024),)](
        *matrix.on(x.device),
        x,
        out,
        batch * matrix.rows,
        matrix.rows,
        cells,
        CHANNELS=channels,
        RUN=min(channels & -channels, 4),
        BLOCK=1024,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _apply(offsets, columns, weights, x, out, rows, cells, blocks, ROWS: tl.constexpr, TERMS: tl.constexpr):
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    row = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    begin = tl.load(offsets + row, row < rows, 0)
    length = (tl.load(offsets + row + 1, row < rows, 0) - begin).to(tl.int32)
    total = tl.zeros((ROWS, TERMS), tl.float64)
    done, longest = 0, tl.max(length, 0)
    while done < longest:
        k = done + tl.arange(0, TERMS)[None, :]
        live = k < length[:, None]
        value = tl.load(x + batch * cells + tl.load(columns + begin[:, None] + k, live, 0), live, 0.0)
        total += tl.load(weights + begin[:, None] + k, live, 0.0) * value.to(tl.float64)
        done += TERMS
    tl.store(out + batch * rows + row, tl.sum(total, 1).to(tl.float32), row < rows)


@triton.jit
def _mix(
    offsets,
    columns,
    weights,
    x,
    out,
    count,
    rows,
    cells,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program writes BLOCK successive values, in runs of RUN channels that each move as one access."""
    run = tl.program_id(0).to(tl.int64) * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)
    place, lane = (run // (CHANNELS // RUN)).to(tl.int32), tl.arange(0, RUN)[None, :]
    inside = place < count
    begin = tl.load(offsets + place % rows, inside, 0)
    length = (tl.load(offsets + place % rows + 1, inside, 0) - begin).to(tl.int32)
    first = (place // rows).to(tl.int64) * cells
    total = tl.zeros((BLOCK // RUN, RUN), tl.float32)
    k, longest = 0, tl.max(length, 0)
    while k < longest:
        live = k < length
        source = ((first + tl.load(columns + begin + k, live, 0)) * (CHANNELS // RUN) + run % (CHANNELS // RUN)) * RUN
        weight = tl.load(weights + begin + k, live, 0.0).to(tl.float32)
        total += weight[:, None] * tl.load(x + source[:, None] + lane, live[:, None], 0.0)
        k += 1
    tl.store(out + (run * RUN)[:, None] + lane, total, inside[:, None])
