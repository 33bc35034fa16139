"""The backward pass of attention over the levels of a column. The weights are computed again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.gpu.attention import by_heads, exponentiated_scores, own_head


def gradients(x: Tensor, positions: Tensor, strength: Tensor, grad: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Returns the gradients of `x[..., level, channel]`, of the positions and of the strength."""
    key_grad = torch.empty_like(x)
    shares = x.new_empty(x.numel() // positions.numel() * heads)
    x_grad = by_heads(
        _attend_backward, x, positions, heads, strength=strength, grad=grad, key_grad=key_grad, strength_shares=shares
    )
    return x_grad, key_grad.view(-1, *positions.shape).sum(0), shares.sum(0, keepdim=True)


@triton.jit
def _attend_backward(
    x,
    positions,
    strength,
    grad,
    key_grad,
    strength_shares,
    out,
    scale,
    LEVELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_LEVELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """A program computes one head of one column, and its share of the strength's gradient."""
    column_start, offset, inside = own_head(LEVELS, CHANNELS, HEAD_WIDTH, BLOCK_LEVELS, BLOCK_CHANNELS)
    values = tl.load(x + column_start + offset, inside, 0.0)
    keys = values + tl.load(positions + offset, inside, 0.0)
    given = tl.load(grad + column_start + offset, inside, 0.0)
    weights = exponentiated_scores(keys, scale, LEVELS)
    weights /= tl.sum(weights, 1)[:, None]

    # These gradients are for a strength of one.
    weight_grads = tl.dot(given, tl.trans(values), input_precision="tf32x3")
    mean_grads = tl.sum(weights * weight_grads, 1)
    score_grads = weights * (weight_grads - mean_grads[:, None])
    through_keys = tl.dot(score_grads + tl.trans(score_grads), keys, input_precision="tf32x3") * scale
    through_values = tl.dot(tl.trans(weights), given, input_precision="tf32x3")

    own_strength = tl.load(strength)
    tl.store(out + column_start + offset, given + own_strength * (through_values + through_keys), inside)
    tl.store(key_grad + column_start + offset, own_strength * through_keys, inside)
    tl.store(strength_shares + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(mean_grads))
