"""The backward pass of the gated mix, in one pass through memory.

A cell's *overlap* `[k, j]` is the dot product of group k of the result's gradient with group j of the input. The
gradients of the gate and of the mixing matrix are both sums of overlaps.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.factors import PREFETCH_CELLS
from esmkernels.cpu.simd import LANES, fma, kernel, load_masked, prefetch, splat, store_masked, store_up_to, sum_lanes
from esmkernels.memory import empty
from esmkernels.threads import GRAIN, parallel_ranges


class _Gradients(NamedTuple):
    """The kernel's results, each with the cell first."""

    x: np.ndarray
    gate: np.ndarray
    mixing: np.ndarray  # Each cell's share of it.


def gradients(x: Tensor, gate: Tensor, mixing: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, of the gate and of the mixing matrix."""
    channels = x.shape[-1]
    cells = x.numel() // channels
    x_grad = empty(*x.shape)
    gate_grad = empty(*gate.shape)
    shares = empty(cells, *mixing.shape)
    out = _Gradients(*(tensor.view(cells, -1).numpy() for tensor in (x_grad, gate_grad, shares)))
    matrices = [tensor.view(-1, tensor.shape[-1]).numpy() for tensor in (x, gate, mixing, grad)]
    parallel_ranges(partial(_backward, *matrices, out), cells, grain=1 + GRAIN // channels)
    return x_grad, gate_grad, shares.sum(0)


@kernel
def _backward(
    x: np.ndarray, gate: np.ndarray, mixing: np.ndarray, grad: np.ndarray, out: _Gradients, first: int, last: int
) -> None:
    channels = x.shape[1]
    groups = len(mixing)
    group_width = channels // groups
    for cell in range(first, last):
        start = cell * channels
        for c in range(0, channels, LANES):
            for array in (x, grad, out.x):
                prefetch(array, start + c + PREFETCH_CELLS * channels)

        for j in range(groups):
            for c in range(0, group_width, LANES):
                total = splat(0)
                for k in range(groups):
                    given = load_masked(grad, start + k * group_width + c, group_width - c)
                    total = fma(mixing[k, j] * gate[cell, k], given, total)
                store_up_to(out.x, start + j * group_width + c, total, group_width - c)

        for k in range(groups):
            gate_grad = splat(0)
            for j in range(groups):
                overlap = splat(0)
                for c in range(0, group_width, LANES):
                    given = load_masked(grad, start + k * group_width + c, group_width - c)
                    overlap = fma(given, load_masked(x, start + j * group_width + c, group_width - c), overlap)
                overlap = sum_lanes(overlap)
                gate_grad = fma(overlap, mixing[k, j], gate_grad)
                store_masked(out.mixing, (cell * groups + k) * groups + j, overlap * gate[cell, k], 1)
            store_masked(out.gate, cell * groups + k, gate_grad, 1)
