"""1x1 convolutions. A pair is one kernel, whose wide middle stays in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu import gemm
from esmkernels.gpu.gemm import activate, finish, overflow_as_nan
from esmkernels.layers import Pointwise


def _pack_each(layer: Pointwise, own: int) -> list[gemm.Packed]:
    first, *later = zip(layer.weights, layer.biases)
    return [
        gemm.pack(first[0][None], first[1], layer.precision, own),
        *(gemm.pack(weight[None], bias, layer.precision, weight.shape[1]) for weight, bias in later),
    ]


def _pack_pair(layer: Pointwise) -> tuple[Tensor, ...]:
    (up, down), (rise, fall) = layer.weights, layer.biases
    inputs, hidden, outputs = gemm.held(up.shape[1]), triton.cdiv(len(up), 64) * 64, gemm.held(len(down))
    weights = gemm.pad_to(up, hidden, inputs), gemm.pad_to(down, outputs, hidden)
    operands = (gemm.as_operand(weight, layer.precision) for weight in weights)
    return *operands, gemm.pad_to(rise, hidden), gemm.pad_to(fall, outputs)


def _widest_pair(layer: Pointwise, device: torch.device) -> int:
    """The most inputs or outputs for which one kernel has the registers and the shared memory."""
    ample = gemm.shared_memory(device) >= gemm.AMPLE_SHARED_MEMORY
    if layer.operand != torch.float32:
        return gemm.MAX_WHOLE if ample else 144
    return 144 if ample and layer.precision == "tf32" else 64


def pointwise(layer: Pointwise, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    x = parts[0]
    result = layer.operand if layer.activated and skip is None else torch.float32
    if len(layer.weights) == 1:
        return gemm.multiply(parts, layer.packed(_pack_each, x.shape[2])[0], result, False, skip)
    hidden, inputs = layer.weights[0].shape
    outputs = len(layer.weights[1])
    if len(parts) > 1 or max(inputs, outputs) > _widest_pair(layer, x.device):
        up, down = layer.packed(_pack_each, x.shape[2])
        return gemm.multiply([gemm.multiply(parts, up, layer.operand, True)], down, result, layer.activated, skip)
    out = x.new_empty(*x.shape[:2], outputs, dtype=result)
    count = len(x) * x.shape[1]
    rows = 64 if layer.precision == "float32" else 128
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
        PRECISION=gemm.DOT_PRECISION[layer.precision],
        ROWS=rows,
        RUN=32 if layer.operand == torch.float32 else 64,
        **shapes,
        num_warps=rows // 16,
        num_stages=2,
        enable_fp_fusion=True,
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
        lines = up + unit[None, :] * (IN_MAIN + IN_TAIL)
        wide = tl.dot(head, tl.load(lines + front[:, None]), input_precision=PRECISION)
        if IN_TAIL:
            wide = tl.dot(rest, tl.load(lines + back[:, None]), wide, input_precision=PRECISION)
        active = activate(overflow_as_nan(wide) + tl.load(rise + unit)[None, :]).to(up.dtype.element_ty)
        lines = down + unit[:, None]
        main = tl.dot(active, tl.load(lines + tl.arange(0, MAIN)[None, :] * HIDDEN), main, input_precision=PRECISION)
        if TAIL:
            last = tl.load(lines + (MAIN + tl.arange(0, TAIL)[None, :]) * HIDDEN)
            tail = tl.dot(active, last, tail, input_precision=PRECISION)
    finish(main, fall, skip, out, row, inside, 0, OUTPUTS, ACTIVATION, SKIP)
    if TAIL:
        finish(tail, fall, skip, out, row, inside, MAIN, OUTPUTS, ACTIVATION, SKIP)
