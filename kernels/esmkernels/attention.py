"""Attention in small groups: tiles of a mesh, and the levels of a column."""

import torch
from torch import Tensor
from torch.nn import functional

from esmkernels.autograd import differentiable, needs_gradient
from esmkernels.threads import rowwise

_MAX_BATCH = 1 << 15  # On a GPU, torch makes the batch an axis of its launch, whose size is limited.


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Returns torch's attention on `(group, head, token, channel)`, with the groups shared out among the cores."""
    if queries.is_cuda or needs_gradient(queries, keys, values, bias):
        return functional.scaled_dot_product_attention(queries, keys, values, bias)

    def attend_into(destination: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> None:
        destination.copy_(functional.scaled_dot_product_attention(q, k, v, mask))

    out = torch.empty_like(queries)
    rowwise(attend_into, out, queries, keys, values, bias)
    return out


def attend_columns(x: Tensor, positions: Tensor, strength: Tensor, heads: int) -> Tensor:
    """Returns `x + strength * attention` over the levels of `(..., level, channel)`.

    The values are `x`. The queries and the keys are both `x + positions`, which is an embedding `(level, channel)`.
    """
    if positions.shape != x.shape[-2:] or x.shape[-1] % heads:
        shapes = f"{tuple(x.shape)} and {tuple(positions.shape)}"
        raise ValueError(f"{heads} heads and the shapes {shapes} do not fit together")
    inputs = [tensor.float().contiguous() for tensor in (x, positions, strength.view(1))]
    return differentiable("attention", "attend_columns", reference, inputs, heads)


def reference(x: Tensor, positions: Tensor, strength: Tensor, heads: int) -> Tensor:
    """Returns `attend_columns` with plain torch."""

    def in_batches(y: Tensor) -> tuple[Tensor, ...]:
        """Returns `y` as pieces of `(column, head, level, channel)`."""
        return y.flatten(0, -3).unflatten(-1, (heads, -1)).transpose(1, 2).split(_MAX_BATCH)

    batches = zip(in_batches((x + positions).to(x.dtype)), in_batches(x))
    attended = torch.cat([functional.scaled_dot_product_attention(keys, keys, values) for keys, values in batches])
    return x + strength * attended.transpose(1, 2).reshape(x.shape)
