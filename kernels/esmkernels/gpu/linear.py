"""A small linear map in float32. Unlike cuBLAS, it sums each row in the same order in a batch of any size."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns `x @ weight.T + bias` for `x[batch, input]`."""
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs)
    grid = (len(x), triton.cdiv(outputs, BLOCK))
    _linear[grid](
        x=x, weight=weight, bias=bias, out=out, INPUTS=inputs, OUTPUTS=outputs, BLOCK=BLOCK, enable_fp_fusion=True
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["x"])  # The order of the sum must not depend on where the batch begins.
def _linear(x, weight, bias, out, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """A program computes BLOCK outputs of one row, from BLOCK inputs at a time."""
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_output = output < OUTPUTS
    terms = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        weights = tl.load(weight + output[:, None] * INPUTS + column, is_output[:, None] & (column < INPUTS), 0.0)
        terms += weights * tl.load(x + row * INPUTS + column, column < INPUTS, 0.0)
    destination = out + row * OUTPUTS + output
    tl.store(destination, tl.sum(terms, 1) + tl.load(bias + output, is_output, 0.0), is_output)
