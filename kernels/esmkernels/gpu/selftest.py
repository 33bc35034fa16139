"""Before a GPU kernel's first result is used, it must agree with the reference on that card."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from esmkernels import attention, factors, layers, sparse, statistics
from esmkernels.backends import KernelError

# Relative to the largest value. These find wrong indices and compiler faults; the tests bound the rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def require_close(what: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    got, expected = got.float().cpu(), expected.float().cpu()
    finite = expected.isfinite()
    error, size = (got - expected)[finite].abs(), expected[finite].abs()
    if finite.any() and not error.max() <= tolerance * size.max():
        raise KernelError(f"The GPU kernel for {what} is off by {error.max():.3g} in values up to {size.max():.3g}.")


def require_layer(layer: layers.Layer, got: Tensor, reference: Callable[[], Tensor]) -> None:
    """Checks a layer on the first input that it meets, so in its real shape."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        require_close(type(layer).__name__, got, reference(), TOLERANCE[layer.precision])


@cache
def require(name: str, device: torch.device) -> None:
    """Checks the operations that have no weights, on awkward sizes."""
    module, random = import_module(f"esmkernels.gpu.{name}"), torch.Generator().manual_seed(0)
    x = torch.randn(7, 301, 12, generator=random)
    pairs = []
    if name == "sparse":
        matrix = sparse.Sparse(scipy.sparse.csr_array(np.triu(np.tril(x[0, :, :1].T.expand(77, -1).numpy(), 9))))
        for kernel, given in ((module.mix, x), (module.apply, x[..., 0].contiguous())):
            pairs.append((kernel(given.to(device), matrix), sparse.reference(given, matrix)))
    elif name == "statistics":
        members, truth, names = x.flatten(1), x[0].flatten() + 0.5, [*statistics.MOMENTS, *statistics.SCORES, "q25"]
        out = torch.empty(len(names), len(truth), device=device)
        module.reduce(members.to(device), truth.to(device), range(len(names)), [1.5], out)
        pairs = list(zip(out, statistics.reference(members, names, truth).values()))
    elif name == "norm":
        three = x, x[:, 0].contiguous(), x[:, 1].contiguous()
        pairs = [(module.noise_norm(*(tensor.to(device) for tensor in three)), layers.noise_norm_reference(*three))]
    elif name == "factors":
        three = x, x[..., :3].softmax(-1), x[0, :3, :3].contiguous()
        pairs = [(module.gated_mix(*(tensor.to(device) for tensor in three)), factors.reference(*three))]
    elif name == "attention":
        three = x.unflatten(1, (43, 7)), x[0, :7], x[0, 0, :1]
        pairs = [(module.attend_columns(*(tensor.to(device) for tensor in three), 2), attention.reference(*three, 2))]
    for got, expected in pairs:
        require_close(name, got, expected, 1e-4)
