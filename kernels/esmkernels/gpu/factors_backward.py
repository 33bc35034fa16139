"""The backward pass of the gated mix, in one pass through memory.

A cell's *overlap* `[k, j]` is the dot product of group k of the result's gradient with group j of the input. The
gradients of the gate and of the mixing matrix are both sums of overlaps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 2048


def gradients(x: Tensor, gate: Tensor, mixing: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, of the gate and of the mixing matrix."""
    channels = x.shape[-1]
    cells = x.numel() // channels
    groups = len(mixing)
    block_groups = triton.next_power_of_2(groups)
    block_width = triton.next_power_of_2(channels // groups)
    block_cells = max(1, _TILE_VALUES // (block_groups * block_width))
    programs = triton.cdiv(cells, block_cells)
    x_grad = torch.empty_like(x)
    gate_grad = torch.empty_like(gate)
    mixing_sums = x.new_empty(programs, groups, groups)
    _gated_mix_backward[(programs,)](
        x=x,
        gate=gate,
        mixing=mixing,
        grad=grad,
        out=x_grad,
        gate_grad=gate_grad,
        mixing_sums=mixing_sums,
        cells=cells,
        CHANNELS=channels,
        GROUPS=groups,
        BLOCK_CELLS=block_cells,
        BLOCK_GROUPS=block_groups,
        BLOCK_WIDTH=block_width,
        enable_fp_fusion=True,
    )
    return x_grad, gate_grad, mixing_sums.sum(0)


@triton.jit
def _gated_mix_backward(
    x,
    gate,
    mixing,
    grad,
    out,
    gate_grad,
    mixing_sums,
    cells,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """A program computes BLOCK_CELLS cells, as a tile `[cell, group, channel of the group]`."""
    WIDTH: tl.constexpr = CHANNELS // GROUPS
    program = tl.program_id(0).to(tl.int64)
    cell = program * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)[:, None, None]
    group = tl.arange(0, BLOCK_GROUPS)[None, :, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, None, :]
    is_cell = cell < cells
    is_group = group < GROUPS
    in_a_group = is_cell & (channel < WIDTH)
    offset = cell * CHANNELS + group * WIDTH + channel
    values = tl.load(x + offset, in_a_group & is_group, 0.0)
    total = tl.zeros(values.shape, tl.float32)
    for k in tl.static_range(GROUPS):
        given = tl.load(grad + cell * CHANNELS + k * WIDTH + channel, in_a_group, 0.0)
        own_gate = tl.load(gate + cell * GROUPS + k, is_cell, 0.0)
        weights = tl.load(mixing + k * GROUPS + group, is_group, 0.0)
        total += given * (own_gate * weights)
        overlap = tl.sum(given * values, 2, keep_dims=True)
        tl.store(gate_grad + cell * GROUPS + k, tl.sum(overlap * weights, 1, keep_dims=True), is_cell)
        share = tl.sum(overlap * own_gate, 0, keep_dims=True)
        tl.store(mixing_sums + (program * GROUPS + k) * GROUPS + group, share, is_group)
    tl.store(out + offset, total, in_a_group & is_group)
