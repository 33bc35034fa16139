"""The matrix product under the GPU layers: rows of a channels-last tensor, perhaps through a table, times weights.

Tile shapes follow from the layer's shape alone. Nothing is tuned at run time, so every run sums in the same order.
A width such as 136 is held as a main part and a tail, 128 + 16, each a power of two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from esmkernels.layers import CAP, GELU_RANGE, GELU_TAIL
from esmkernels.precision import OPERANDS, round_to_tf32

MAX_WHOLE = 192  # The widest result that one program holds whole.
AMPLE_SHARED_MEMORY = 160 << 10  # An A100 or H100 has more, and cards for workstations have 99 KiB.

# Three TF32 products have about the accuracy of one in float32, and run on the tensor cores.
DOT_PRECISION = {"float32": "tf32x3", "tf32": "tf32", "float16": "ieee", "bfloat16": "ieee"}

_CAP, _RANGE = tl.constexpr(CAP), tl.constexpr(GELU_RANGE)
_P0, _P1, _P2, _P3, _P4, _P5, _P6, _P7 = map(tl.constexpr, GELU_TAIL)


def ceil16(size: int) -> int:
    return -(-size // 16) * 16


def split(width: int) -> tuple[int, int]:
    """The main part and the tail that hold a width. A width above MAX_WHOLE takes several main parts."""
    if width > MAX_WHOLE:
        return 128, 0
    main = 1 << ceil16(width).bit_length() - 1
    tail = triton.next_power_of_2(ceil16(width) - main) if ceil16(width) > main else 0
    return (2 * main, 0) if tail == main else (main, tail)


def held(width: int) -> int:
    return triton.cdiv(width, sum(split(width))) * sum(split(width))


def pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Pads the last axes with zeros, so that weights load without masks."""
    gaps = [gap for size, now in zip(sizes[::-1], tensor.shape[::-1]) for gap in (0, size - now)]
    return functional.pad(tensor, gaps).contiguous()


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may have. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return 1 << 30
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Packed:
    """A layer's weights, `[tap, output, input]`. In TF32 the tensor cores take them only with the inputs last."""

    weight: Tensor
    bias: Tensor
    outputs: int
    precision: str


def as_operand(weight: Tensor, precision: str) -> Tensor:
    """The tensor cores cut a TF32 operand short, so it is rounded first."""
    return round_to_tf32(weight) if precision == "tf32" else weight.to(OPERANDS[precision])


def pack(weight: Tensor, bias: Tensor, precision: str, own: int) -> Packed:
    """From `[tap, output, input]`. The first `own` inputs are the first part's, and each part is padded apart."""
    outputs = weight.shape[1]
    parts = [pad_to(part, held(outputs), ceil16(part.shape[2])) for part in weight.tensor_split([own], 2)]
    return Packed(as_operand(torch.cat(parts, 2), precision), pad_to(bias, held(outputs)), outputs, precision)


def multiply(
    parts: Sequence[Tensor],
    packed: Packed,
    result: torch.dtype,
    activation: bool,
    skip: Tensor | None = None,
    table: Tensor | None = None,
    extras: Sequence[Tensor] = (),
) -> Tensor:
    """`table[tap, cell]` is the row that each tap reads. Rows past the last cell are in `extras`, one for each part."""
    x, other = parts[0], parts[-1]
    batch, cells, own = x.shape
    out = x.new_empty(batch, cells, packed.outputs, dtype=result)
    main, tail = split(packed.outputs)
    single = packed.precision != "float32"  # One product on the tensor cores, and not three.
    rows = 128 if single and cells >= 3072 else 64
    stages = 3 if shared_memory(x.device) >= AMPLE_SHARED_MEMORY else 2
    if table is not None:
        stages = 4 if single else 3  # Loading through the table takes a stage.
    blocks = triton.cdiv(packed.outputs, main + tail)
    _multiply[(triton.cdiv(cells, rows) * blocks, batch)](
        x,
        other,
        extras[0] if extras else x,
        extras[-1] if extras else other,
        x if table is None else table,
        packed.weight,
        packed.bias,
        out if skip is None else skip,
        out,
        cells,
        extras[0].shape[1] if extras else 0,
        OWN=own,
        OTHERS=other.shape[2] * (len(parts) - 1),
        OUTPUTS=packed.outputs,
        TAPS=len(packed.weight),
        ACTIVATION=activation,
        SKIP=skip is not None,
        PRECISION=DOT_PRECISION[packed.precision],
        ROWS=rows,
        MAIN=main,
        TAIL=tail,
        BLOCKS=blocks,
        DEPTH=64 if x.dtype != torch.float32 and packed.weight.dtype != torch.float32 and own >= 64 else 32,
        num_warps=rows // 16,
        num_stages=stages,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def overflow_as_nan(x):
    """An operand that has overflowed makes a sum infinite, which an activation would turn into a wrong number."""
    return x + x * 0.0


@triton.jit
def activate(x):
    """The capped GELU. A NaN stays one."""
    t = tl.minimum(tl.abs(x), _RANGE)
    p = ((((((_P0 * t + _P1) * t + _P2) * t + _P3) * t + _P4) * t + _P5) * t + _P6) * t + _P7
    p *= p
    p *= p
    return tl.maximum(tl.minimum(x, _CAP, tl.PropagateNan.ALL), 0.0, tl.PropagateNan.ALL) - t * (p * p)


@triton.jit
def finish(
    total, bias, skip, out, row, inside, first, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, SKIP: tl.constexpr
):
    column = first + tl.arange(0, total.shape[1])[None, :]
    value = overflow_as_nan(total) + tl.load(bias + column)
    if ACTIVATION:
        value = activate(value)
    at, mask = row[:, None] * OUTPUTS + column, inside[:, None] & (column < OUTPUTS)
    if SKIP:
        value += tl.load(skip + at, mask, 0.0)
    tl.store(out + at, value.to(out.dtype.element_ty), mask)


@triton.jit
def _sweep(
    main,
    tail,
    x,
    extra,
    table,
    weight,
    cell,
    cells,
    FIRST: tl.constexpr,
    CHUNKS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Adds CHUNKS runs of DEPTH channels, from FIRST on, for every tap. As one loop, it is pipelined whole."""
    for k in range(TAPS * CHUNKS):
        tap, channel = k // CHUNKS, FIRST + k % CHUNKS * DEPTH + tl.arange(0, DEPTH)
        if TAPS == 1:
            rows = x + cell.to(tl.int64) * CHANNELS
        else:
            source = tl.load(table + tap * cells + cell).to(tl.int64)
            rows = tl.where(source < cells, x + source * CHANNELS, extra + (source - cells) * CHANNELS)
            # The compiler loses sight of this, and would then copy a value at a time.
            BYTES: tl.constexpr = CHANNELS * x.dtype.element_ty.primitive_bitwidth // 8
            rows = tl.multiple_of(rows, min(BYTES & -BYTES, 16))
        if FIRST + CHUNKS * DEPTH <= CHANNELS:
            values = tl.load(rows[:, None] + channel[None, :])
        else:
            values = tl.load(rows[:, None] + channel[None, :], channel[None, :] < CHANNELS, 0.0)
        values = values.to(weight.dtype.element_ty)
        lines = weight + tap * COLUMNS * INPUTS + channel[:, None]
        front = tl.load(lines + tl.arange(0, main.shape[1])[None, :] * INPUTS)
        main = tl.dot(values, front, main, input_precision=PRECISION)
        if TAIL:
            back = tl.load(lines + (main.shape[1] + tl.arange(0, TAIL)[None, :]) * INPUTS)
            tail = tl.dot(values, back, tail, input_precision=PRECISION)
    return main, tail


@triton.jit
def _part(
    main,
    tail,
    x,
    extra,
    table,
    weight,
    cell,
    cells,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Adds one input's channels: in runs of DEPTH, and what is left in runs of 16."""
    WHOLE: tl.constexpr = (CHANNELS + 15) // 16 * 16 // DEPTH
    LEFT: tl.constexpr = (CHANNELS + 15) // 16 - WHOLE * DEPTH // 16
    if WHOLE:
        main, tail = _sweep(
            main,
            tail,
            x,
            extra,
            table,
            weight,
            cell,
            cells,
            0,
            WHOLE,
            DEPTH,
            CHANNELS,
            TAPS,
            INPUTS,
            COLUMNS,
            TAIL,
            PRECISION,
        )
    if LEFT:
        main, tail = _sweep(
            main,
            tail,
            x,
            extra,
            table,
            weight,
            cell,
            cells,
            WHOLE * DEPTH,
            LEFT,
            16,
            CHANNELS,
            TAPS,
            INPUTS,
            COLUMNS,
            TAIL,
            PRECISION,
        )
    return main, tail


@triton.jit
def _multiply(
    x,
    other,
    x_extra,
    other_extra,
    table,
    weight,
    bias,
    skip,
    out,
    cells,
    extras,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SKIP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCKS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    OWN_PADDED: tl.constexpr = (OWN + 15) // 16 * 16
    INPUTS: tl.constexpr = OWN_PADDED + (OTHERS + 15) // 16 * 16
    COLUMNS: tl.constexpr = BLOCKS * (MAIN + TAIL)
    batch, first = tl.program_id(1).to(tl.int64), tl.program_id(0) % BLOCKS * MAIN
    cell = tl.program_id(0) // BLOCKS * ROWS + tl.arange(0, ROWS)
    inside = cell < cells
    read = tl.minimum(cell, cells - 1)
    main, tail = tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, TAIL + 16 * (TAIL == 0)), tl.float32)
    x, x_extra, weight = x + batch * cells * OWN, x_extra + batch * extras * OWN, weight + first * INPUTS
    main, tail = _part(
        main, tail, x, x_extra, table, weight, read, cells, DEPTH, OWN, TAPS, INPUTS, COLUMNS, TAIL, PRECISION
    )
    if OTHERS:
        other, other_extra = other + batch * cells * OTHERS, other_extra + batch * extras * OTHERS
        weight += OWN_PADDED
        main, tail = _part(
            main,
            tail,
            other,
            other_extra,
            table,
            weight,
            read,
            cells,
            DEPTH,
            OTHERS,
            TAPS,
            INPUTS,
            COLUMNS,
            TAIL,
            PRECISION,
        )
    finish(main, bias, skip, out, batch * cells + cell, inside, first, OUTPUTS, ACTIVATION, SKIP)
    if TAIL:
        finish(tail, bias, skip, out, batch * cells + cell, inside, MAIN, OUTPUTS, ACTIVATION, SKIP)
