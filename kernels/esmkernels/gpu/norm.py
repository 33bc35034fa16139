"""The noise norm in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.layers import NORM_EPSILON


def noise_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    batch, cells, channels = x.shape
    out, slots = torch.empty_like(x, dtype=torch.float32), triton.next_power_of_2(channels)
    block = max(1, 2048 // slots)
    _norm[(triton.cdiv(cells, block), batch)](
        x, gain, shift, out, cells, NORM_EPSILON, CHANNELS=channels, SLOTS=slots, BLOCK=block, enable_fp_fusion=True
    )
    return out


@triton.jit
def _norm(x, gain, shift, out, cells, epsilon, CHANNELS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    batch, cell = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, SLOTS)[None, :]
    real = channel < CHANNELS
    at, inside = (batch * cells + cell) * CHANNELS + channel, real & (cell < cells)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    centred = tl.where(real, values - tl.sum(values, 1)[:, None] / CHANNELS, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / CHANNELS + epsilon)
    scale = 1 + tl.load(gain + batch * CHANNELS + channel, real, 0.0)
    tl.store(out + at, normal * scale + tl.load(shift + batch * CHANNELS + channel, real, 0.0), inside)
