"""The backward pass of a pair of 1x1 convolutions, which go *up* to a wide hidden layer and *down* again.

One kernel computes the hidden layer again, and its gradient. Both live only during this pass, as operands of the
products that give the other gradients. The hidden layer itself is written only if the weights need gradients.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.autograd import Gradients
from esmkernels.backward.frozen import gradient_precision
from esmkernels.backward.weights import bias_gradient
from esmkernels.gpu import gemm
from esmkernels.gpu.gemm import Cells, Layout, Part, activate, activation_slope, add_part, zero_tile
from esmkernels.gpu.sums import sum_over_cells
from esmkernels.layers import Pointwise
from esmkernels.precision import OPERANDS

UNITS = 64  # The hidden units of a program.


class _PackedPair(NamedTuple):
    """The three products of the pass. The outputs of the first two are padded to a multiple of UNITS."""

    up: gemm.Packed
    down_transposed: gemm.Packed
    up_transposed: gemm.Packed


def gradients(layer: Pointwise, x: Tensor, grad: Tensor, learns: bool) -> Gradients:
    """Returns the gradients of `x[batch, cell, channel]` and, if the layer `learns`, of its weights and biases."""
    packed = layer.packed(_pack)
    precision = packed.up.precision
    # Converted once, because every program along the hidden layer reads them.
    x_operand = x.to(OPERANDS[precision])
    grad_operand = grad.to(OPERANDS[precision])
    batch, cells, inputs = x.shape
    units = len(layer.biases[0])
    hidden_grad = x_operand.new_empty(batch, cells, units)
    hidden = torch.empty_like(hidden_grad) if learns else hidden_grad
    rows = 64 if precision == "float32" else 128
    grid = (triton.cdiv(cells, rows) * triton.cdiv(units, UNITS), batch)
    _pair_backward[grid](
        x=x_operand,
        grad=grad_operand,
        up_weight=packed.up.weight,
        up_bias=packed.up.bias,
        down_weight=packed.down_transposed.weight,
        hidden=hidden,
        out=hidden_grad,
        cells=cells,
        INPUTS=inputs,
        HIDDEN=units,
        OUTPUTS=grad.shape[2],
        LEARNS=learns,
        PRECISION=gemm.DOT_PRECISION[precision],
        ROWS=rows,
        UNITS=UNITS,
        DEPTH=32,
        num_warps=rows // 16,
        num_stages=3,
        enable_fp_fusion=True,
    )
    x_grad = gemm.multiply([hidden_grad], packed.up_transposed, dtype=torch.float32, activated=False)
    if not learns:
        return x_grad, None, None, None, None
    up_grad = sum_over_cells(x_operand, hidden_grad, precision)[..., 0]
    down_grad = sum_over_cells(grad_operand, hidden, precision)[..., 0].T.contiguous()
    return x_grad, up_grad, down_grad, bias_gradient(hidden_grad), bias_gradient(grad)


def _pack(layer: Pointwise) -> _PackedPair:
    up, down = layer.weights
    units = gemm.round_up(len(up), UNITS)

    def pack(weight: Tensor, bias: Tensor, outputs: int) -> gemm.Packed:
        inputs = weight.shape[1]
        return gemm.pack(gemm.pad_to(weight, outputs, inputs)[None], bias, gradient_precision(layer), inputs)

    no_bias = up.new_zeros(1)
    return _PackedPair(
        up=pack(up, layer.biases[0], units),
        down_transposed=pack(down.T, no_bias, units),
        up_transposed=pack(up.T, no_bias, up.shape[1]),
    )


@triton.jit
def _to_hidden(
    x,
    weight,
    reading,
    first_unit,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Returns the product of some `Cells` of this program's batch element with the weights of UNITS hidden units."""
    LAYOUT: tl.constexpr = Layout(taps=1, outputs=0, inputs=(CHANNELS + 15) // 16 * 16, tail=0, precision=PRECISION)
    own_x = x + tl.program_id(1).to(tl.int64) * reading.total * CHANNELS
    part = Part(x=own_x, extra=own_x, weight=weight + first_unit * LAYOUT.inputs)
    zeros = zero_tile(reading.cell.shape[0], UNITS)
    product, _ = add_part(zeros, zeros, part, reading, LAYOUT, CHANNELS, DEPTH)
    return product


@triton.jit
def _pair_backward(
    x,
    grad,
    up_weight,
    up_bias,
    down_weight,
    hidden,
    out,
    cells,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LEARNS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program computes ROWS cells by UNITS of the hidden layer's gradient and, with LEARNS, of the hidden layer."""
    UNIT_BLOCKS: tl.constexpr = (HIDDEN + UNITS - 1) // UNITS
    first_unit = tl.program_id(0) % UNIT_BLOCKS * UNITS
    unit = first_unit + tl.arange(0, UNITS)[None, :]
    cell = tl.program_id(0) // UNIT_BLOCKS * ROWS + tl.arange(0, ROWS)
    reading = Cells(cell=tl.minimum(cell, cells - 1), total=cells, table=x)
    offset = (tl.program_id(1).to(tl.int64) * cells + cell[:, None]) * HIDDEN + unit
    inside = (cell[:, None] < cells) & (unit < HIDDEN)

    value = _to_hidden(x, up_weight, reading, first_unit, INPUTS, PRECISION, UNITS, DEPTH) + tl.load(up_bias + unit)
    if LEARNS:
        tl.store(hidden + offset, activate(value).to(hidden.dtype.element_ty), inside)
    gradient = _to_hidden(grad, down_weight, reading, first_unit, OUTPUTS, PRECISION, UNITS, DEPTH)
    tl.store(out + offset, (gradient * activation_slope(value)).to(out.dtype.element_ty), inside)
