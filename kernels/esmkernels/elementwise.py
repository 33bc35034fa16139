"""Elementwise operations whose result for an element does not depend on where it lies."""

import torch
from torch import Tensor

from esmkernels.backends import backend
from esmkernels.memory import empty
from esmkernels.threads import rowwise


def accumulate(total: Tensor, x: Tensor, weight: float) -> None:
    """Adds `weight * x` to a contiguous float64 `total` of the same shape, in place."""
    if total.is_cuda or total[0].numel() < 1 << 14:
        total.add_(x, alpha=weight)
        return
    add_scaled = backend("streams", x).add_scaled
    rowwise(
        lambda part, y: add_scaled(part.view(-1).numpy(), y.contiguous().view(-1).numpy(), weight),
        total,
        x.expand_as(total),
    )


def speed(u: Tensor, v: Tensor) -> Tensor:
    if u.is_cuda:
        return (u * u + v * v).sqrt()
    u, v = (x.float().contiguous() for x in torch.broadcast_tensors(u, v))
    out = empty(*u.shape)
    backend("streams", u).speed(*(x.view(-1).numpy() for x in (u, v, out)))
    return out
