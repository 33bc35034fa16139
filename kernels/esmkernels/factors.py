"""Mixes equal groups of channels with each other, and weighs each result cell by cell."""

import torch
from torch import Tensor

from esmkernels.backends import dispatch


def gated_mix(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    """Group k becomes `gate[..., k] * sum_j mixing[k, j] * group j`."""
    groups = len(mixing)
    if gate.shape != (*x.shape[:-1], groups) or mixing.shape != (groups, groups) or x.shape[-1] % groups:
        raise ValueError(f"the shapes {[tuple(tensor.shape) for tensor in (x, gate, mixing)]} do not fit together")
    if torch.is_grad_enabled():
        return reference(x, gate, mixing)
    given = [tensor.detach().float().contiguous() for tensor in (x, gate, mixing)]
    return dispatch("factors", x.device, lambda module: module.gated_mix(*given), lambda: reference(*given))


def reference(x: Tensor, gate: Tensor, mixing: Tensor) -> Tensor:
    mixed = torch.einsum("kj,...jd->...kd", mixing, x.unflatten(-1, (len(mixing), -1)))
    return (mixed * gate[..., None]).flatten(-2)
