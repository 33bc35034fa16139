"""The matrix product under the CPU layers, and the activation that follows it.

The weights are packed once into *panels* of up to three vectors of columns, each of which is read straight through. A
*block* of the result, ROWS rows by one panel, stays in registers for the whole sum, which always runs in the same
order. So a value depends only on its own row, whatever the batch, the tiling or the number of cores.

A weight's gradient is a sum over cells. `add_transposed_product` computes it with the same blocks, and packs nothing.

With bfloat16, each 32 bits of an operand hold two successive terms of the sum, and one instruction adds both products.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from esmkernels.cpu import simd
from esmkernels.cpu.simd import (
    FLOATS,
    I64,
    LANES,
    Vector,
    absolute,
    fma,
    inlined,
    kernel,
    less_than,
    maximum,
    minimum,
    splat,
)
from esmkernels.layers import CAP, GELU_RANGE, GELU_TAIL

ROWS = 8 if LANES == 16 else 4  # Times three vectors, this leaves a few registers for the operands.
PANEL_VECTORS = 3
PANEL = PANEL_VECTORS * LANES
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in simd.FEATURES


class Matrix(NamedTuple):
    """A matrix within an array."""

    array: np.ndarray
    start: int  # The flat index of its first element.
    stride: int  # From one row to the next. For packed weights, the padded number of columns.


class Span(NamedTuple):
    """A run of successive values in an array."""

    array: np.ndarray
    start: int
    length: int


class _BFloat16Type(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16Type)

    def __hash__(self) -> int:
        return 0


_BFLOAT16S = ir.VectorType(_BFloat16Type(), 2 * LANES)


def padded(channels: int) -> int:
    """Returns the channels rounded up to whole vectors."""
    return -(-channels // LANES) * LANES


def odd_stride(length: int) -> int:
    """Returns a stride of an odd number of vectors that holds `length`, so that rows spread over the cache's sets."""
    return padded(length) | LANES


def pack(matrices: Tensor, bfloat16: bool = False) -> np.ndarray:
    """Returns `(..., depth, column)` laid out in panels, as one flat array."""
    depth, columns = matrices.shape[-2:]
    extra_depth = depth % 2 if bfloat16 else 0
    matrices = functional.pad(matrices.float(), (0, padded(columns) - columns, 0, extra_depth))
    if bfloat16:
        pairs = matrices.bfloat16().unflatten(-2, (-1, 2)).mT.contiguous()
        matrices = pairs.view(torch.float32)[..., 0]
    panels = []
    first = 0
    while first < columns:
        width = _panel_width.py_func(first, padded(columns))
        panels.append(matrices[..., first : first + width].flatten(-2))
        first += width
    return torch.cat(panels, -1).flatten().numpy()


@inlined
def _panel_width(first: int, columns: int) -> int:
    """Returns the width of the panel that starts at a column."""
    if columns - first == 4 * LANES:  # Two vectors and two are faster than three and one.
        return 2 * LANES
    return min(PANEL, columns - first)


class _Operand(NamedTuple):
    """A `Matrix` as LLVM values."""

    pointer: Any
    stride: Any


def _emit_block(
    builder: Any, operands: list[_Operand], depth: Any, vectors: int, bfloat16: bool, transposed: bool
) -> None:
    """Emits the code for one block. Python's loops are unrolled, so that each sum has a register of its own."""
    a, b, c, upcoming = operands
    a_row_step = I64(1) if transposed else a.stride
    a_term_step = a.stride if transposed else I64(1)
    b_term_step = b.stride if transposed else I64(vectors * LANES)

    def vector_at(pointer: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(pointer, [offset]), FLOATS.as_pointer())

    def multiply_add(value: Any, column: Any, total: Any) -> Any:
        if not bfloat16:
            return simd.emit_fma(builder, value, column, total)
        factors = [builder.bitcast(factor, _BFLOAT16S) for factor in (value, column)]
        return simd.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *factors)

    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in range(ROWS)]
    a_rows = [builder.gep(a.pointer, [builder.mul(a_row_step, I64(i))]) for i in range(ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        simd.emit_prefetch(builder, builder.gep(upcoming.pointer, [builder.mul(loop.index, upcoming.stride)]))
        b_row = builder.gep(b.pointer, [builder.mul(loop.index, b_term_step)])
        a_term = builder.mul(loop.index, a_term_step)
        columns = [builder.load(vector_at(b_row, I64(j * LANES)), align=4) for j in range(vectors)]
        for a_row, row_sums in zip(a_rows, sums):
            value = simd.emit_splat(builder, builder.load(builder.gep(a_row, [a_term])))
            for column, total in zip(columns, row_sums):
                builder.store(multiply_add(value, column, builder.load(total)), total)
    for i, row_sums in enumerate(sums):
        for j, total in enumerate(row_sums):
            offset = builder.add(builder.mul(c.stride, I64(i)), I64(j * LANES))
            target = vector_at(c.pointer, offset)
            value = builder.load(total)
            if transposed:
                value = builder.fadd(value, builder.load(target, align=4))
            builder.store(value, target, align=4)


def _block_code(transposed: bool, *matrix_types: Any) -> tuple[Any, Any]:
    """Returns the signature and code of `_block` or `_transposed_block`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *matrices, depth, chosen = args
        operands = []
        for matrix_type, matrix in zip(signature.args, matrices):
            array, start, stride = cgutils.unpack_tuple(builder, matrix)
            data = context.make_array(matrix_type[0])(context, builder, array).data
            operands.append(_Operand(builder.gep(data, [start]), stride))
        for bfloat16 in (False, True) if HAS_BFLOAT16 and not transposed else (False,):
            for vectors in range(1, PANEL_VECTORS + 1):
                variant = vectors + PANEL_VECTORS if bfloat16 else vectors
                with builder.if_then(builder.icmp_signed("==", chosen, I64(variant))):
                    _emit_block(builder, operands, depth, vectors, bfloat16, transposed)
        return context.get_dummy_value()

    return types.none(*matrix_types, types.int64, types.int64), generate


@intrinsic
def _block(_: Any, a: Any, b: Any, c: Any, upcoming: Any, depth: Any, variant: Any) -> Any:
    """Computes one block of `c = a b`, and prefetches one row of the matrix `upcoming` for each term of the sum.

    `variant` is the panel's number of vectors, plus PANEL_VECTORS for bfloat16. Each has its own code.
    """
    return _block_code(False, a, b, c, upcoming)


@intrinsic
def _transposed_block(_: Any, a: Any, b: Any, c: Any, upcoming: Any, depth: Any, vectors: Any) -> Any:
    """Computes one block of `c += a.T b` in float32, and prefetches as `_block` does."""
    return _block_code(True, a, b, c, upcoming)


@kernel
def product(a: Matrix, b: Matrix, c: Matrix, rows: int, depth: int, bfloat16: bool, upcoming: Span) -> None:
    """Computes `c = a b` for packed weights `b`. Rows and columns are rounded up to whole blocks.

    Meanwhile it prefetches `upcoming`, which the caller needs next, since the memory would otherwise be idle.
    """
    columns = b.stride
    steps = depth * -(-rows // ROWS) * -(-columns // PANEL)
    prefetch_stride = -(-upcoming.length // steps)
    prefetch_start = upcoming.start
    first = 0
    while first < columns:
        width = _panel_width(first, columns)
        panel = Matrix(b.array, b.start + first * depth, width)
        variant = width // LANES + PANEL_VECTORS * bfloat16
        for row in range(0, rows, ROWS):
            a_rows = Matrix(a.array, a.start + row * a.stride, a.stride)
            result = Matrix(c.array, c.start + row * c.stride + first, c.stride)
            prefetched = Matrix(upcoming.array, prefetch_start, prefetch_stride)
            _block(a_rows, panel, result, prefetched, depth, variant)
            prefetch_start += prefetch_stride * depth
        first += width


@kernel
def add_transposed_product(a: Matrix, b: Matrix, c: Matrix, rows: int, depth: int) -> None:
    """Computes `c += a.T b`, where `a` and `b` have `depth` rows.

    It fills `c` to its stride, and to a whole block of rows. Meanwhile it prefetches the next block of rows.
    """
    columns = c.stride
    prefetch_stride = -(-ROWS * columns // (depth * -(-columns // PANEL)))
    for row in range(0, rows, ROWS):
        a_columns = Matrix(a.array, a.start + row, a.stride)
        prefetch_start = c.start + (row + ROWS) * columns
        first = 0
        while first < columns:
            width = _panel_width(first, columns)
            panel = Matrix(b.array, b.start + first, b.stride)
            result = Matrix(c.array, c.start + row * columns + first, columns)
            prefetched = Matrix(c.array, prefetch_start, prefetch_stride)
            _transposed_block(a_columns, panel, result, prefetched, depth, width // LANES)
            prefetch_start += prefetch_stride * depth
            first += width


@intrinsic
def to_bfloat16(_: Any, low: Any, high: Any) -> Any:
    """Returns two vectors rounded to bfloat16, in the bits of one."""

    def emit(builder: Any, low: Any, high: Any) -> Any:
        if not HAS_BFLOAT16:
            return low  # Never reached, but it must compile.
        rounded = simd.emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOAT16S, high, low)
        return builder.bitcast(rounded, FLOATS)

    return simd.lanewise(emit, low, high)


@inlined
def activate(x: Vector) -> Vector:
    """Returns the capped GELU, by the polynomial that `esmkernels.layers` describes. A NaN stays one."""
    t = minimum(GELU_RANGE, absolute(x))
    p = splat(GELU_TAIL[0])
    for k in range(1, len(GELU_TAIL)):
        p = fma(p, t, GELU_TAIL[k])
    p2 = p * p
    p4 = p2 * p2
    return minimum(CAP, fma(p4 * p4, t * -1, maximum(0, x)))


@inlined
def activation_slope(x: Vector) -> Vector:
    """Returns the derivative of `activate`."""
    t = minimum(GELU_RANGE, absolute(x))
    p = splat(GELU_TAIL[0])
    p_slope = p
    for k in range(1, len(GELU_TAIL) - 1):
        p = fma(p, t, GELU_TAIL[k])
        p_slope = fma(p_slope, t, p)
    p = fma(p, t, GELU_TAIL[-1])
    p2 = p * p
    tail_slope = (p2 * p2) * (p2 * p) * fma(t * 8, p_slope, p)  # The derivative of t p(t)^8.
    slope = fma(less_than(0, x), fma(tail_slope, -2, 1), tail_slope)
    return slope * less_than(x, CAP)
