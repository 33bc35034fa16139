"""The matrix product under the CPU layers, and the activation that follows it.

A block of the result stays in registers for the whole sum, which always runs in the same order. So a value depends
only on its own row, whatever the batch, the tiling or the number of cores.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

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
    maximum,
    minimum,
    splat,
)
from esmkernels.layers import CAP, GELU_RANGE, GELU_TAIL

ROWS = 8 if LANES == 16 else 4  # Times three vectors, this leaves a few registers for the operands.
PANEL = 3 * LANES
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in simd.FEATURES

Matrix = tuple[np.ndarray, int, int]  # An array, the flat index of the first element, and the stride of the rows.


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return 0


PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def padded(channels: int) -> int:
    return -(-channels // LANES) * LANES


def pack(matrices: Tensor, paired: bool = False) -> np.ndarray:
    """Lays `(..., depth, column)` out in panels of up to three vectors, each to be read straight through.

    With `paired`, each 32 bits hold the bfloat16 values of two successive depths.
    """
    depth, columns = matrices.shape[-2:]
    matrices = torch.nn.functional.pad(matrices.float(), (0, padded(columns) - columns, 0, depth % 2 * paired))
    if paired:
        matrices = matrices.bfloat16().unflatten(-2, (-1, 2)).mT.contiguous().view(torch.float32)[..., 0]
    panels, first = [], 0
    while first < columns:
        width = panel_width.py_func(first, padded(columns))
        panels.append(matrices[..., first : first + width].flatten(-2))
        first += width
    return torch.cat(panels, -1).flatten().numpy()


@inlined
def panel_width(first: int, columns: int) -> int:
    """Four vectors at the end go as two and two, which is faster than three and one."""
    return 2 * LANES if columns - first == 4 * LANES else min(PANEL, columns - first)


def _emit_block(builder: Any, vectors: int, paired: bool, operands: list[Any], depth: Any) -> None:
    (a, lda), (b, _), (c, ldc), (soon, pace) = operands

    def vector_at(pointer: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(pointer, [offset]), FLOATS.as_pointer())

    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in range(ROWS)]
    rows = [builder.gep(a, [builder.mul(lda, I64(i))]) for i in range(ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        simd.fetch(builder, builder.gep(soon, [builder.mul(loop.index, pace)]))
        line = builder.gep(b, [builder.mul(loop.index, I64(vectors * LANES))])
        columns = [builder.load(vector_at(line, I64(j * LANES)), align=4) for j in range(vectors)]
        for row, totals in zip(rows, sums):
            value = simd.repeat(builder, builder.load(builder.gep(row, [loop.index])))
            for column, total in zip(columns, totals):
                if paired:
                    halves = builder.bitcast(value, PAIRS), builder.bitcast(column, PAIRS)
                    new = simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), *halves)
                else:
                    new = simd.fused(builder, value, column, builder.load(total))
                builder.store(new, total)
    for i, totals in enumerate(sums):
        for j, total in enumerate(totals):
            builder.store(
                builder.load(total), vector_at(c, builder.add(builder.mul(ldc, I64(i)), I64(j * LANES))), align=4
            )


@intrinsic
def _block(_: Any, a: Any, b: Any, c: Any, soon: Any, depth: Any, kind: Any) -> Any:
    """Each of the first four is a `Matrix`. `kind` is the number of vectors, plus three for bfloat16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = []
        for matrix, value in zip(signature.args[:4], args):
            array, index, stride = cgutils.unpack_tuple(builder, value)
            operands.append((builder.gep(context.make_array(matrix[0])(context, builder, array).data, [index]), stride))
        for kind in range(6 if HAS_BFLOAT16 else 3):
            with builder.if_then(builder.icmp_signed("==", args[5], I64(kind + 1))):
                _emit_block(builder, kind % 3 + 1, kind >= 3, operands, args[4])
        return context.get_dummy_value()

    return types.none(a, b, c, soon, types.int64, types.int64), generate


@kernel
def product(a: Matrix, b: Matrix, c: Matrix, rows: int, depth: int, paired: bool, soon: Matrix) -> None:
    """c = a b, where the stride of the packed `b` is its columns. Rows and columns are rounded up to whole blocks.

    Meanwhile it draws `soon` into the cache, an array with a first index and a length, since memory is otherwise idle.
    """
    first, columns, fetched = 0, b[2], soon[1]
    pace = -(-soon[2] // (depth * -(-rows // ROWS) * -(-columns // PANEL)))
    while first < columns:
        width = panel_width(first, columns)
        panel, kind = (b[0], b[1] + first * depth, width), width // LANES + 3 * paired
        for row in range(0, rows, ROWS):
            result = c[0], c[1] + row * c[2] + first, c[2]
            _block((a[0], a[1] + row * a[2], a[2]), panel, result, (soon[0], fetched, pace), depth, kind)
            fetched += pace * depth
        first += width


@intrinsic
def pair(_: Any, low: Any, high: Any) -> Any:
    """Two vectors rounded to bfloat16, in the bits of one."""

    def emit(builder: Any, low: Any, high: Any) -> Any:
        if not HAS_BFLOAT16:
            return low  # Never reached, but it must compile.
        return builder.bitcast(simd.call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, high, low), FLOATS)

    return simd.lanewise(emit, low, high)


@inlined
def activate(x: Vector) -> Vector:
    """The capped GELU. A NaN stays one."""
    t = minimum(GELU_RANGE, absolute(x))
    p = splat(GELU_TAIL[0])
    for k in range(1, len(GELU_TAIL)):
        p = fma(p, t, GELU_TAIL[k])
    p = p * p
    p = p * p
    return minimum(CAP, fma(p * p, t * -1, maximum(0, x)))
