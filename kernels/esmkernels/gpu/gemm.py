"""The matrix product under the GPU layers: `out[cell] = sum over taps of weight[tap] @ x[table[tap, cell]]`.

A 1x1 convolution has one tap and no table, and a 3x3 convolution has nine taps. A program keeps a tile of cells by
output channels in its registers for the whole sum, and then adds the bias, the activation and the skip.

The sides of a tile must be powers of two. So as not to round 136 outputs up to 256, a program holds them as two tiles:
a *main* one of 128 channels and a *tail* of 16. The input may come in two *parts*, which act as if they were joined
along the channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from esmkernels.layers import CAP, GELU_RANGE, GELU_TAIL
from esmkernels.precision import OPERANDS, round_to_tf32

MAX_PROGRAM_WIDTH = 192  # The most output channels that one program holds.
AMPLE_SHARED_MEMORY = 160 << 10  # An A100 or H100 has more, and cards for workstations have 99 KiB.

# Three TF32 products have about the accuracy of one in float32, and run on the tensor cores.
DOT_PRECISION = {"float32": "tf32x3", "tf32": "tf32", "float16": "ieee", "bfloat16": "ieee"}

_CAP = tl.constexpr(CAP)
_GELU_RANGE = tl.constexpr(GELU_RANGE)
_P0, _P1, _P2, _P3, _P4, _P5, _P6, _P7 = map(tl.constexpr, GELU_TAIL)


class Split(NamedTuple):
    """The widths of the two tiles that hold some channels. Each is a power of two, or 0 for no tail."""

    main: int
    tail: int

    @property
    def width(self) -> int:
        """The channels that the two hold together."""
        return self.main + self.tail


@dataclass(frozen=True)
class Packed:
    """A layer's weights, `[tap, output, input]`, padded with zeros so that they load without masks.

    The inputs come last because in TF32 the tensor cores take no other layout.
    """

    weight: Tensor
    bias: Tensor
    outputs: int  # Before padding.
    precision: str


@dataclass(frozen=True)
class Taps:
    """Where the taps of a convolution read.

    `table[tap, cell]` is a row of the input. A number past the last cell means a row of `extra_rows`, which has one
    tensor `[batch, row, channel]` for each part of the input.
    """

    table: Tensor
    extra_rows: Sequence[Tensor]


@dataclass(frozen=True)
class _Tiling:
    """How a product is divided among programs."""

    rows: int  # The cells of a tile.
    columns: Split  # Its output channels.
    column_blocks: int  # How many programs it takes to cover the outputs.
    depth: int  # The input channels of one step of the sum.
    stages: int  # How many steps are in flight at once.


def round_up(size: int, multiple: int) -> int:
    """Returns the first multiple that is at least `size`."""
    return -(-size // multiple) * multiple


def split(channels: int) -> Split:
    """Returns the tiles that hold so many channels. More than MAX_PROGRAM_WIDTH take several programs."""
    if channels > MAX_PROGRAM_WIDTH:
        return Split(128, 0)
    padded = round_up(channels, 16)
    main = 1 << (padded.bit_length() - 1)
    if padded == main:
        return Split(main, 0)
    tail = triton.next_power_of_2(padded - main)
    if tail == main:
        return Split(2 * main, 0)
    return Split(main, tail)


def padded_width(channels: int) -> int:
    """Returns the number of channels in the whole tiles that hold these."""
    return round_up(channels, split(channels).width)


def pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Returns the tensor with its last axes padded with zeros to these sizes."""
    padding = []
    for size, current in zip(reversed(sizes), reversed(tensor.shape)):
        padding += [0, size - current]
    return functional.pad(tensor, padding).contiguous()


@cache
def shared_memory(device: torch.device) -> int:
    """Returns the bytes of shared memory that one program may have. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return 1 << 30
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def as_operand(weight: Tensor, precision: str) -> Tensor:
    """Returns the weights in a precision. The tensor cores truncate a TF32 operand, so it is rounded first."""
    if precision == "tf32":
        return round_to_tf32(weight)
    return weight.to(OPERANDS[precision])


def pack(weight: Tensor, bias: Tensor, precision: str, first_channels: int) -> Packed:
    """Packs `weight[tap, output, input]`, for an input whose first part has so many channels.

    The inputs of each part are padded separately.
    """
    outputs = weight.shape[1]
    padded_outputs = padded_width(outputs)
    parts = weight.tensor_split([first_channels], 2)
    padded = torch.cat([pad_to(part, padded_outputs, round_up(part.shape[2], 16)) for part in parts], 2)
    return Packed(as_operand(padded, precision), pad_to(bias, padded_outputs), outputs, precision)


def _choose_tiling(x: Tensor, packed: Packed, has_table: bool) -> _Tiling:
    _, cells, channels = x.shape
    single_product = packed.precision != "float32"  # On the tensor cores, float32 takes three.
    half_precision = x.dtype != torch.float32 and packed.weight.dtype != torch.float32
    if has_table:  # Loading through the table takes a stage.
        stages = 4 if single_product else 3
    elif shared_memory(x.device) >= AMPLE_SHARED_MEMORY:
        stages = 3
    else:
        stages = 2
    columns = split(packed.outputs)
    return _Tiling(
        rows=128 if single_product and cells >= 3072 else 64,
        columns=columns,
        column_blocks=triton.cdiv(packed.outputs, columns.width),
        depth=64 if half_precision and channels >= 64 else 32,
        stages=stages,
    )


def multiply(
    parts: Sequence[Tensor],
    packed: Packed,
    *,
    dtype: torch.dtype,
    activated: bool,
    skip: Tensor | None = None,
    taps: Taps | None = None,
) -> Tensor:
    """Returns `skip + activation(product + bias)` as `dtype`, for one or two parts `[batch, cell, channel]`."""
    # Where a tensor is absent, the kernel is given another in its place, and does not read it.
    x = parts[0]
    second = parts[-1]
    extra_rows = parts if taps is None else taps.extra_rows
    batch, cells, channels = x.shape
    out = x.new_empty(batch, cells, packed.outputs, dtype=dtype)
    tiling = _choose_tiling(x, packed, has_table=taps is not None)
    grid = (triton.cdiv(cells, tiling.rows) * tiling.column_blocks, batch)
    _multiply[grid](
        x=x,
        second=second,
        x_extra=extra_rows[0],
        second_extra=extra_rows[-1],
        table=x if taps is None else taps.table,
        weight=packed.weight,
        bias=packed.bias,
        skip=out if skip is None else skip,
        out=out,
        cells=cells,
        extra_rows=0 if taps is None else extra_rows[0].shape[1],
        CHANNELS=channels,
        SECOND_CHANNELS=second.shape[2] if len(parts) == 2 else 0,
        OUTPUTS=packed.outputs,
        TAPS=len(packed.weight),
        ACTIVATION=activated,
        SKIP=skip is not None,
        PRECISION=DOT_PRECISION[packed.precision],
        ROWS=tiling.rows,
        MAIN=tiling.columns.main,
        TAIL=tiling.columns.tail,
        COLUMN_BLOCKS=tiling.column_blocks,
        DEPTH=tiling.depth,
        num_warps=tiling.rows // 16,
        num_stages=tiling.stages,
        enable_fp_fusion=True,
    )
    return out


class Output(NamedTuple):
    """In a kernel: where a program's results go, and what is added to them."""

    out: tl.tensor
    bias: tl.tensor
    skip: tl.tensor
    row: tl.tensor  # The rows of `out` that it writes, counted through the whole batch.
    inside: tl.tensor  # Which of them exist.


class Part(NamedTuple):
    """In a kernel: pointers to one part of the input, for one batch element, and to the weights that multiply it."""

    x: tl.tensor
    extra: tl.tensor
    weight: tl.tensor


class Cells(NamedTuple):
    """In a kernel: the cells that a program computes, and the table through which they read."""

    cell: tl.tensor
    total: tl.tensor  # The number of cells of a batch element.
    table: tl.tensor


class Layout(NamedTuple):
    """In a kernel: the shape of the packed weights and how to multiply by them, all known at compile time."""

    taps: int
    outputs: int
    inputs: int
    tail: int
    precision: str


@triton.jit
def overflow_as_nan(x):
    """Turns infinity into NaN. An operand that has overflowed makes a sum infinite, which the activation would cap."""
    return x + x * 0.0


@triton.jit
def _polynomial(t):
    return ((((((_P0 * t + _P1) * t + _P2) * t + _P3) * t + _P4) * t + _P5) * t + _P6) * t + _P7


@triton.jit
def activate(x):
    """Returns the capped GELU, by the polynomial that `esmkernels.layers` describes. A NaN stays one."""
    t = tl.minimum(tl.abs(x), _GELU_RANGE)
    p = _polynomial(t)
    p *= p
    p *= p
    capped = tl.minimum(x, _CAP, tl.PropagateNan.ALL)
    return tl.maximum(capped, 0.0, tl.PropagateNan.ALL) - t * (p * p)


@triton.jit
def activation_slope(x):
    """Returns the derivative of `activate`."""
    t = tl.minimum(tl.abs(x), _GELU_RANGE, tl.PropagateNan.ALL)
    p = _polynomial(t)
    p_slope = (((((7 * _P0 * t + 6 * _P1) * t + 5 * _P2) * t + 4 * _P3) * t + 3 * _P4) * t + 2 * _P5) * t + _P6
    p2 = p * p
    tail_slope = (p2 * p2) * (p2 * p) * (p + 8 * t * p_slope)  # The derivative of t p(t)^8.
    return tl.where(x >= _CAP, 0.0, tl.where(x > 0, 1 - tail_slope, tail_slope))


@triton.jit
def zero_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Returns a tile to sum into. A tile cannot be empty, so an absent tail gets 16 columns that are never used."""
    return tl.zeros((ROWS, COLUMNS if COLUMNS else 16), tl.float32)


@triton.jit
def store_tile(total, output, first_column, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, SKIP: tl.constexpr):
    """Adds the bias, the activation and the skip to a tile of sums, and stores it in an `Output`."""
    column = first_column + tl.arange(0, total.shape[1])[None, :]
    value = overflow_as_nan(total) + tl.load(output.bias + column)
    if ACTIVATION:
        value = activate(value)
    offset = output.row[:, None] * OUTPUTS + column
    mask = output.inside[:, None] & (column < OUTPUTS)
    if SKIP:
        value += tl.load(output.skip + offset, mask, 0.0)
    tl.store(output.out + offset, value.to(output.out.dtype.element_ty), mask)


@triton.jit
def rows_of_tap(x, extra, cells, tap, TAPS: tl.constexpr, CHANNELS: tl.constexpr):
    """Returns a pointer to the row that a tap reads, for each of some `Cells`."""
    if TAPS == 1:
        rows = x + cells.cell.to(tl.int64) * CHANNELS
    else:
        source = tl.load(cells.table + tap * cells.total + cells.cell).to(tl.int64)
        is_cell = source < cells.total
        rows = tl.where(is_cell, x + source * CHANNELS, extra + (source - cells.total) * CHANNELS)
        # The compiler loses sight of the rows' alignment, and would then copy a value at a time.
        ROW_BYTES: tl.constexpr = CHANNELS * x.dtype.element_ty.primitive_bitwidth // 8
        rows = tl.multiple_of(rows, min(ROW_BYTES & -ROW_BYTES, 16))
    return rows


@triton.jit
def _add_channels(
    main,
    tail,
    part,
    cells,
    LAYOUT: tl.constexpr,
    CHANNELS: tl.constexpr,
    FIRST: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Adds STEPS steps of DEPTH channels, from FIRST on, for every tap. As one loop, it is pipelined whole."""
    for k in range(LAYOUT.taps * STEPS):
        tap = k // STEPS
        channel = FIRST + k % STEPS * DEPTH + tl.arange(0, DEPTH)
        rows = rows_of_tap(part.x, part.extra, cells, tap, LAYOUT.taps, CHANNELS)
        if FIRST + STEPS * DEPTH <= CHANNELS:
            values = tl.load(rows[:, None] + channel[None, :])
        else:
            values = tl.load(rows[:, None] + channel[None, :], channel[None, :] < CHANNELS, 0.0)
        values = values.to(part.weight.dtype.element_ty)
        weights = part.weight + tap * LAYOUT.outputs * LAYOUT.inputs + channel[:, None]
        main_weights = tl.load(weights + tl.arange(0, main.shape[1])[None, :] * LAYOUT.inputs)
        main = tl.dot(values, main_weights, main, input_precision=LAYOUT.precision)
        if LAYOUT.tail:
            tail_weights = tl.load(weights + (main.shape[1] + tl.arange(0, LAYOUT.tail)[None, :]) * LAYOUT.inputs)
            tail = tl.dot(values, tail_weights, tail, input_precision=LAYOUT.precision)
    return main, tail


@triton.jit
def add_part(main, tail, part, cells, LAYOUT: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr):
    """Adds all the channels of one part: in steps of DEPTH, and what is left in steps of 16."""
    PADDED: tl.constexpr = (CHANNELS + 15) // 16 * 16
    FULL_STEPS: tl.constexpr = PADDED // DEPTH
    DONE: tl.constexpr = FULL_STEPS * DEPTH
    SHORT_STEPS: tl.constexpr = (PADDED - DONE) // 16
    if FULL_STEPS:
        main, tail = _add_channels(main, tail, part, cells, LAYOUT, CHANNELS, FIRST=0, STEPS=FULL_STEPS, DEPTH=DEPTH)
    if SHORT_STEPS:
        main, tail = _add_channels(main, tail, part, cells, LAYOUT, CHANNELS, FIRST=DONE, STEPS=SHORT_STEPS, DEPTH=16)
    return main, tail


@triton.jit
def _multiply(
    x,
    second,
    x_extra,
    second_extra,
    table,
    weight,
    bias,
    skip,
    out,
    cells,
    extra_rows,
    CHANNELS: tl.constexpr,
    SECOND_CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SKIP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program computes ROWS cells by MAIN + TAIL outputs of one batch element."""
    PADDED_CHANNELS: tl.constexpr = (CHANNELS + 15) // 16 * 16
    LAYOUT: tl.constexpr = Layout(
        taps=TAPS,
        outputs=COLUMN_BLOCKS * (MAIN + TAIL),
        inputs=PADDED_CHANNELS + (SECOND_CHANNELS + 15) // 16 * 16,
        tail=TAIL,
        precision=PRECISION,
    )
    batch = tl.program_id(1).to(tl.int64)
    first_column = tl.program_id(0) % COLUMN_BLOCKS * MAIN  # Only a single block can have a tail.
    cell = tl.program_id(0) // COLUMN_BLOCKS * ROWS + tl.arange(0, ROWS)
    inside = cell < cells
    # Rows past the end read the last cell again, which spares the loads a mask.
    reading = Cells(cell=tl.minimum(cell, cells - 1), total=cells, table=table)
    main = zero_tile(ROWS, MAIN)
    tail = zero_tile(ROWS, TAIL)

    first_part = Part(
        x=x + batch * cells * CHANNELS,
        extra=x_extra + batch * extra_rows * CHANNELS,
        weight=weight + first_column * LAYOUT.inputs,
    )
    main, tail = add_part(main, tail, first_part, reading, LAYOUT, CHANNELS, DEPTH)
    if SECOND_CHANNELS:
        second_part = Part(
            x=second + batch * cells * SECOND_CHANNELS,
            extra=second_extra + batch * extra_rows * SECOND_CHANNELS,
            weight=first_part.weight + PADDED_CHANNELS,
        )
        main, tail = add_part(main, tail, second_part, reading, LAYOUT, SECOND_CHANNELS, DEPTH)

    output = Output(out=out, bias=bias, skip=skip, row=batch * cells + cell, inside=inside)
    store_tile(main, output, first_column, OUTPUTS, ACTIVATION, SKIP)
    if TAIL:
        store_tile(tail, output, MAIN, OUTPUTS, ACTIVATION, SKIP)
