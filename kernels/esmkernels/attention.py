"""Attention in small groups: tiles of a mesh, and the levels of a column."""

import torch
from torch import Tensor
from torch.nn import functional

from esmkernels.backends import dispatch
from esmkernels.threads import rowwise


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """torch's own, on `(group, head, token, channel)`, with the groups shared out among the cores."""
    if torch.is_grad_enabled() or queries.is_cuda:
        return functional.scaled_dot_product_attention(queries, keys, values, bias)
    out = torch.empty_like(queries)
    rowwise(
        lambda part, *given: part.copy_(functional.scaled_dot_product_attention(*given)),
        out,
        queries,
        keys,
        values,
        bias,
    )
    return out


def attend_columns(x: Tensor, places: Tensor, strength: Tensor, heads: int) -> Tensor:
    """`x + strength * attention` over the levels of `(..., level, channel)`. Queries and keys are `x + places`."""
    if places.shape != x.shape[-2:] or x.shape[-1] % heads:
        raise ValueError(f"{heads} heads and the shapes {tuple(x.shape)} and {tuple(places.shape)} do not fit together")
    if torch.is_grad_enabled():
        return reference(x, places, strength, heads)
    x, places, strength = (tensor.detach().float().contiguous() for tensor in (x, places, strength.view(1)))
    given = x, places, strength, heads
    return dispatch("attention", x.device, lambda module: module.attend_columns(*given), lambda: reference(*given))


def reference(x: Tensor, places: Tensor, strength: Tensor, heads: int) -> Tensor:
    def split(y: Tensor) -> Tensor:
        return y.flatten(0, -3).unflatten(-1, (heads, -1)).transpose(1, 2)

    # On a GPU the batch is a dimension of the launch, which has a limit.
    parts = zip(split((x + places).to(x.dtype)).split(1 << 15), split(x).split(1 << 15))
    attended = torch.cat([functional.scaled_dot_product_attention(keys, keys, values) for keys, values in parts])
    return x + strength * attended.transpose(1, 2).reshape(x.shape)
