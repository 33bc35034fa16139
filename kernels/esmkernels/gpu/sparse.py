"""Products with a sparse matrix in CSR form. One program sums a whole row, in a fixed order and with no atomics."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.sparse import Sparse

_MIX_BLOCK = 1024  # The values that one program of `_mix` writes.


def apply(x: Tensor, matrix: Sparse) -> Tensor:
    """Returns the matrix applied to each row of `[batch, cell]`, summing in float64."""
    csr = matrix.on(x.device)
    out = x.new_empty(len(x), matrix.rows)
    # Short rows (a regridding) go many to a program, and long ones (an area mean) many terms at a time.
    mean_row_length = matrix.matrix.nnz // matrix.rows
    block_terms = int(np.clip(triton.next_power_of_2(mean_row_length), 1, 1024))
    block_rows = max(1, 512 // block_terms)
    row_blocks = triton.cdiv(matrix.rows, block_rows)
    grid = (row_blocks * len(x),)
    _apply[grid](
        offsets=csr.offsets,
        columns=csr.columns,
        weights=csr.weights,
        x=x,
        out=out,
        rows=matrix.rows,
        cells=matrix.columns,
        row_blocks=row_blocks,
        BLOCK_ROWS=block_rows,
        BLOCK_TERMS=block_terms,
        enable_fp_fusion=True,
    )
    return out


def apply_channels_last(x: Tensor, matrix: Sparse) -> Tensor:
    """Returns the matrix applied to the cells of `[batch, cell, channel]`, summing in float32."""
    batch, cells, channels = x.shape
    csr = matrix.on(x.device)
    out = x.new_empty(batch, matrix.rows, channels)
    alignment = channels & -channels  # The largest power of two that divides it.
    grid = (triton.cdiv(out.numel(), _MIX_BLOCK),)
    _mix[grid](
        offsets=csr.offsets,
        columns=csr.columns,
        weights=csr.weights,
        x=x,
        out=out,
        total_rows=batch * matrix.rows,
        rows=matrix.rows,
        cells=cells,
        CHANNELS=channels,
        VECTOR=min(alignment, 4),
        BLOCK=_MIX_BLOCK,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _apply(
    offsets, columns, weights, x, out, rows, cells, row_blocks, BLOCK_ROWS: tl.constexpr, BLOCK_TERMS: tl.constexpr
):
    """A program sums BLOCK_ROWS rows for one batch element, BLOCK_TERMS terms of each at a time."""
    batch = (tl.program_id(0) // row_blocks).to(tl.int64)
    row = tl.program_id(0) % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    begin = tl.load(offsets + row, row < rows, 0)
    end = tl.load(offsets + row + 1, row < rows, 0)
    length = (end - begin).to(tl.int32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_TERMS), tl.float64)
    longest = tl.max(length, 0)
    done = 0
    while done < longest:
        term = done + tl.arange(0, BLOCK_TERMS)[None, :]
        in_row = term < length[:, None]
        field = x + batch * cells
        cell = tl.load(columns + begin[:, None] + term, in_row, 0)
        value = tl.load(field + cell, in_row, 0.0)
        weight = tl.load(weights + begin[:, None] + term, in_row, 0.0)
        total += weight * value.to(tl.float64)
        done += BLOCK_TERMS
    tl.store(out + batch * rows + row, tl.sum(total, 1).to(tl.float32), row < rows)


@triton.jit
def _mix(
    offsets,
    columns,
    weights,
    x,
    out,
    total_rows,
    rows,
    cells,
    CHANNELS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program writes BLOCK successive values, in vectors of VECTOR channels that each move as one access."""
    VECTORS: tl.constexpr = BLOCK // VECTOR
    VECTORS_PER_CELL: tl.constexpr = CHANNELS // VECTOR
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    flat_row = (vector // VECTORS_PER_CELL).to(tl.int32)  # It counts through the whole batch.
    lane = tl.arange(0, VECTOR)[None, :]
    inside = flat_row < total_rows
    begin = tl.load(offsets + flat_row % rows, inside, 0)
    end = tl.load(offsets + flat_row % rows + 1, inside, 0)
    length = (end - begin).to(tl.int32)
    first_cell = (flat_row // rows).to(tl.int64) * cells
    total = tl.zeros((VECTORS, VECTOR), tl.float32)
    longest = tl.max(length, 0)
    term = 0
    while term < longest:
        in_row = term < length
        cell = first_cell + tl.load(columns + begin + term, in_row, 0)
        source = (cell * VECTORS_PER_CELL + vector % VECTORS_PER_CELL) * VECTOR
        weight = tl.load(weights + begin + term, in_row, 0.0).to(tl.float32)
        total += weight[:, None] * tl.load(x + source[:, None] + lane, in_row[:, None], 0.0)
        term += 1
    tl.store(out + (vector * VECTOR)[:, None] + lane, total, inside[:, None])
