"""Mixes equal groups of channels with each other, and weighs each result cell by cell."""

import torch
from torch import Tensor

from esmkernels.autograd import differentiable


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    """Returns `x` with each group k of its channels replaced by `gate[..., k] * sum_j mixing[k, j] * group j`."""
    groups = len(mixing)
    if gate.shape != (*x.shape[:-1], groups) or mixing.shape != (groups, groups) or x.shape[-1] % groups:
        shapes = [tuple(tensor.shape) for tensor in (x, gate, mixing)]
        raise ValueError(f"the shapes {shapes} do not fit together")
    inputs = [tensor.float().contiguous() for tensor in (x, gate, mixing)]
    return differentiable("factors", "gated_mix", reference, inputs)


def reference(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    """Returns `gated_mix` with plain torch."""
    grouped = x.unflatten(-1, (len(mixing), -1))
    mixed = torch.einsum("kj,...jd->...kd", mixing, grouped)
    return (mixed * gate[..., None]).flatten(-2)
