"""The capped GELU and its backward pass, each in one pass through memory."""

from functools import partial

import numpy as np
from torch import Tensor

from esmkernels.cpu.gemm import activate, activation_slope
from esmkernels.cpu.simd import LANES, kernel, load_masked, prefetch, store_up_to
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges

_PREFETCH_VALUES = 2048  # How far ahead it prefetches.


def activated(x: Tensor, skip: Tensor | None) -> Tensor:
    """Returns `skip + capped_gelu(x)`."""
    out = empty(*x.shape)
    arrays = [tensor.numpy().reshape(-1) for tensor in (x, x if skip is None else skip, out)]
    parallel_ranges(partial(_activated, *arrays, skip is not None), x.numel(), GRAIN)
    return out


def input_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """Returns `grad` times the activation's slope at `x`."""
    out = empty(*x.shape)
    arrays = [tensor.numpy().reshape(-1) for tensor in (x, grad, out)]
    parallel_ranges(partial(_input_gradient, *arrays), x.numel(), GRAIN)
    return out


@kernel
def _activated(x: np.ndarray, skip: np.ndarray, out: np.ndarray, has_skip: bool, first: int, last: int) -> None:
    for k in range(first, last, LANES):
        for array in (x, skip, out):
            prefetch(array, k + _PREFETCH_VALUES)
        value = activate(load_masked(x, k, last - k))
        if has_skip:
            value += load_masked(skip, k, last - k)
        store_up_to(out, k, value, last - k)


@kernel
def _input_gradient(x: np.ndarray, grad: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    for k in range(first, last, LANES):
        for array in (x, grad, out):
            prefetch(array, k + _PREFETCH_VALUES)
        slope = activation_slope(load_masked(x, k, last - k))
        store_up_to(out, k, slope * load_masked(grad, k, last - k), last - k)
