"""Elementwise operations whose result for an element does not depend on where it lies."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from esmkernels.backends import dispatch
from esmkernels.memory import empty
from esmkernels.threads import rowwise

_MIN_ROW_SIZE = 1 << 14  # For shorter rows, a kernel is not worth loading.


def accumulate(total: Tensor, x: Tensor, weight: float) -> None:
    """Adds `weight * x` to a contiguous float64 `total` of the same shape, in place."""

    def reference() -> None:
        total.add_(x, alpha=weight)

    def tuned(module: ModuleType) -> None:
        def add(total_rows: Tensor, x_rows: Tensor) -> None:
            module.add_scaled(total_rows.view(-1).numpy(), x_rows.contiguous().view(-1).numpy(), weight)

        rowwise(add, total, x.expand_as(total))

    if total.is_cuda or total.requires_grad or x.requires_grad or total[0].numel() < _MIN_ROW_SIZE:
        reference()
    else:
        dispatch("streams", total.device, tuned, reference)


def any_outside(x: Tensor, low: float, high: float) -> bool:
    """Returns whether a float32 tensor on the CPU has a value below `low` or above `high`. NaN is neither."""
    flat = x.numpy().reshape(-1)

    def reference() -> bool:
        return bool(np.fmin.reduce(flat) < low or np.fmax.reduce(flat) > high)

    def tuned(module: ModuleType) -> bool:
        return module.any_outside(flat, np.float32(low), np.float32(high))

    if flat.size < _MIN_ROW_SIZE:
        return reference()
    return dispatch("streams", x.device, tuned, reference)


def speed(u: Tensor, v: Tensor) -> Tensor:
    """Returns the length of the vector with these components."""

    def reference() -> Tensor:
        return (u * u + v * v).sqrt()

    def tuned(module: ModuleType) -> Tensor:
        east, north = (x.float().contiguous() for x in torch.broadcast_tensors(u, v))
        out = empty(*east.shape)
        module.speed(*(x.view(-1).numpy() for x in (east, north, out)))
        return out

    if u.requires_grad or v.requires_grad:  # A calm has no direction, and this gives it a derivative of zero.
        return torch.linalg.vector_norm(torch.stack(torch.broadcast_tensors(u, v)), dim=0)
    if u.is_cuda:
        return reference()
    return dispatch("streams", u.device, tuned, reference)
