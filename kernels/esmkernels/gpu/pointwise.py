"""1x1 convolutions. A pair is one kernel, whose wide middle stays in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu import gemm
from esmkernels.gpu.gemm import activate, finish
from esmkernels.layers import Pointwise


def _pack_each(layer: Pointwise) -> list[gemm.Packed]:
    return [gemm.pack(weight.T[None], bias, layer.precision) for weight, bias in zip(layer.weights, layer.biases)]


def _pack_pair(layer: Pointwise) -> tuple[Tensor, ...]:
    (up, down), (rise, fall) = layer.weights, layer.biases
    inputs, hidden, outputs = gemm.held(up.shape[1]), triton.cdiv(len(up), 64) * 64, gemm.held(len(down))
    weights = gemm.pad_to(up.T, inputs, hidden), gemm.pad_to(down.T, hidden, outputs)
    return *(weight.to(layer.precision) for weight in weights), gemm.pad_to(rise, hidden), gemm.pad_to(fall, outputs)


def pointwise(layer: Pointwise, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    result = layer.precision if layer.activated and skip is None else torch.float32
    if len(layer.weights) == 1:
        return gemm.multiply(parts, layer.packed(_pack_each)[0], result, False, skip)
    x, (hidden, inputs), outputs = parts[0], layer.weights[0].shape, len(layer.weights[1])
    half = layer.precision != torch.float32
    if len(parts) > 1 or max(inputs, outputs) > (gemm.MAX_WHOLE if half else 64):  # Too wide for the registers.
        up, down = layer.packed(_pack_each)
        return gemm.multiply([gemm.multiply(parts, up, layer.precision, True)], down, result, layer.activated, skip)
    out, count, rows = (
        x.new_empty(*x.shape[:2], outputs, dtype=result),
        len(x) * x.shape[1],
        128 if half else 64,
    )
    shapes = dict(zip(("IN_MAIN", "IN_TAIL", "MAIN", "TAIL"), (*gemm.split(inputs), *gemm.split(outputs))))
    _pair[(triton.cdiv(count, rows),)](
        x,
        *layer.packed(_pack_pair),
        out if skip is None else skip,
        out,
        count,
        INPUTS=inputs,
        HIDDEN=triton.cdiv(hidden, 64) * 64,
        OUTPUTS=outputs,
        ACTIVATION=layer.activated,
        SKIP=skip is not None,
        PRECISION=gemm.dot_precision(layer.precision),
        ROWS=rows,
        RUN=64 if half else 32,
        **shapes,
        num_warps=rows // 16,
        num_stages=2,
    )
    return out


@triton.jit
def _pair(
    x,
    up,
    down,
    rise,
    fall,
    skip,
    out,
    count,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SKIP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    IN_MAIN: tl.constexpr,
    IN_TAIL: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = row < count
    front, back = tl.arange(0, IN_MAIN), IN_MAIN + tl.arange(0, IN_TAIL + 16 * (IN_TAIL == 0))
    rows = x + row[:, None] * INPUTS
    head = tl.load(rows + front[None, :], inside[:, None] & (front < INPUTS)[None, :], 0.0).to(up.dtype.element_ty)
    rest = tl.load(rows + back[None, :], inside[:, None] & (back < INPUTS)[None, :], 0.0).to(up.dtype.element_ty)
    main, tail = tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, TAIL + 16 * (TAIL == 0)), tl.float32)
    for first in range(0, HIDDEN, RUN):
        unit = first + tl.arange(0, RUN)
        wide = tl.dot(head, tl.load(up + front[:, None] * HIDDEN + unit[None, :]), input_precision=PRECISION)
        if IN_TAIL:
            wide = tl.dot(rest, tl.load(up + back[:, None] * HIDDEN + unit[None, :]), wide, input_precision=PRECISION)
        active = activate(wide + tl.load(rise + unit)[None, :]).to(up.dtype.element_ty)
        lines = down + unit[:, None] * (MAIN + TAIL)
        main = tl.dot(active, tl.load(lines + tl.arange(0, MAIN)[None, :]), main, input_precision=PRECISION)
        if TAIL:
            tail = tl.dot(active, tl.load(lines + MAIN + tl.arange(0, TAIL)[None, :]), tail, input_precision=PRECISION)
    finish(main, fall, skip, out, row, inside, 0, OUTPUTS, ACTIVATION, SKIP)
    if TAIL:
        finish(tail, fall, skip, out, row, inside, MAIN, OUTPUTS, ACTIVATION, SKIP)
