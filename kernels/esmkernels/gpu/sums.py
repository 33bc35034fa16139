"""The gradient of a convolution's weight: `out[tap] = sum over cells of outer(grad[cell], x[table[tap, cell]])`.

This is a matrix product with few results and very long sums. So the cells are divided into *pieces*, each with sums of
its own, which torch then adds. `gemm` explains the table, and main and tail tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu import gemm
from esmkernels.gpu.gemm import Cells, rows_of_tap, zero_tile
from esmkernels.precision import OPERANDS

PIECE = 2048  # The most cells in a piece.
ROWS = 64  # The output channels of a program.


def sum_over_cells(
    x: Tensor, grad: Tensor, precision: str, table: Tensor | None = None, extra_rows: Tensor | None = None
) -> Tensor:
    """Returns the sums as `[output, input, tap]`, for `x` and `grad` that are `[batch, cell, channel]`.

    `table` and `extra_rows` are those of `gemm.Taps`. Without them there is one tap.
    """
    batch, cells, inputs = x.shape
    outputs = grad.shape[2]
    taps = 1 if table is None else len(table)
    operand = OPERANDS[precision]
    columns = gemm.split(inputs)
    column_blocks = triton.cdiv(inputs, columns.width)
    pieces = triton.cdiv(cells, PIECE)
    out = x.new_empty(batch * pieces, taps, outputs, inputs, dtype=torch.float32)
    grid = (triton.cdiv(outputs, ROWS) * column_blocks * taps, pieces, batch)
    _sum_over_cells[grid](
        x=x.to(operand),
        x_extra=x if extra_rows is None else extra_rows,
        table=x if table is None else table,
        grad=grad.to(operand),
        out=out,
        cells=cells,
        extra_rows=0 if extra_rows is None else extra_rows.shape[1],
        INPUTS=inputs,
        OUTPUTS=outputs,
        TAPS=taps,
        PRECISION=gemm.DOT_PRECISION[precision],
        PIECE=PIECE,
        ROWS=ROWS,
        MAIN=columns.main,
        TAIL=columns.tail,
        COLUMN_BLOCKS=column_blocks,
        DEPTH={"float32": 16, "tf32": 32}.get(precision, 64),
        num_warps=4,
        num_stages=3,
        enable_fp_fusion=True,
    )
    return out.sum(0).permute(1, 2, 0)


@triton.jit
def _add_columns(total, grads, rows, column, INPUTS: tl.constexpr, PRECISION: tl.constexpr):
    """Returns a tile of sums plus the products of `grads[output, cell]` with some columns of the cells' rows."""
    values = tl.load(rows[:, None] + column[None, :], column[None, :] < INPUTS, 0.0)
    return tl.dot(grads, values, total, input_precision=PRECISION)


@triton.jit
def _sum_over_cells(
    x,
    x_extra,
    table,
    grad,
    out,
    cells,
    extra_rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program sums ROWS outputs by MAIN + TAIL inputs of one tap over one piece, DEPTH cells at a time."""
    tap = tl.program_id(0) % TAPS
    tile = tl.program_id(0) // TAPS
    batch = tl.program_id(2).to(tl.int64)
    output = tile // COLUMN_BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    main_column = tile % COLUMN_BLOCKS * MAIN + tl.arange(0, MAIN)
    tail_column = MAIN + tl.arange(0, TAIL if TAIL else 16)  # Only a single block can have a tail.
    own_x = x + batch * cells * INPUTS
    own_extra = x_extra + batch * extra_rows * INPUTS
    main = zero_tile(ROWS, MAIN)
    tail = zero_tile(ROWS, TAIL)

    first_cell = tl.program_id(1) * PIECE
    for start in range(first_cell, tl.minimum(cells, first_cell + PIECE), DEPTH):
        cell = start + tl.arange(0, DEPTH)
        exists = (cell[None, :] < cells) & (output < OUTPUTS)
        grads = tl.load(grad + (batch * cells + cell[None, :]) * OUTPUTS + output, exists, 0.0)
        # Cells past the end read the last one again, and have a gradient of zero.
        reading = Cells(cell=tl.minimum(cell, cells - 1), total=cells, table=table)
        rows = rows_of_tap(own_x, own_extra, reading, tap, TAPS, INPUTS)
        main = _add_columns(main, grads, rows, main_column, INPUTS, PRECISION)
        if TAIL:
            tail = _add_columns(tail, grads, rows, tail_column, INPUTS, PRECISION)

    piece = batch * tl.num_programs(1) + tl.program_id(1)
    targets = out + ((piece * TAPS + tap) * OUTPUTS + output) * INPUTS
    tl.store(targets + main_column[None, :], main, (output < OUTPUTS) & (main_column[None, :] < INPUTS))
    if TAIL:
        tl.store(targets + tail_column[None, :], tail, (output < OUTPUTS) & (tail_column[None, :] < INPUTS))
