"""The capped GELU and its backward pass, each in one pass through memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu.gemm import activate, activation_slope, overflow_as_nan

BLOCK = 2048


def activated(x: Tensor, skip: Tensor | None) -> Tensor:
    """Returns `skip + capped_gelu(x)`."""
    out = torch.empty_like(x)
    _activated[(triton.cdiv(x.numel(), BLOCK),)](
        x=x,
        skip=x if skip is None else skip,
        out=out,
        count=x.numel(),
        SKIP=skip is not None,
        BLOCK=BLOCK,
        enable_fp_fusion=True,
    )
    return out


def input_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Returns `grad` times the activation's slope at `x`."""
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK),)
    _activation_backward[grid](x=x, grad=grad, out=out, count=x.numel(), BLOCK=BLOCK, enable_fp_fusion=True)
    return out


@triton.jit
def _activated(x, skip, out, count, SKIP: tl.constexpr, BLOCK: tl.constexpr):
    """A program computes BLOCK values. `skip` is read only with SKIP."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value = activate(overflow_as_nan(tl.load(x + index, inside, 0.0)))
    if SKIP:
        value += tl.load(skip + index, inside, 0.0)
    tl.store(out + index, value, inside)


@triton.jit
def _activation_backward(x, grad, out, count, BLOCK: tl.constexpr):
    """A program computes BLOCK values."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    slope = activation_slope(tl.load(x + index, inside, 0.0))
    tl.store(out + index, slope * tl.load(grad + index, inside, 0.0), inside)
