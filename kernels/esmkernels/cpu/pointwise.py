"""1x1 convolutions, a block of cells at a time, so that the wide middle of a pair never leaves the cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from esmkernels.cpu.gemm import ROWS, activate, pack, padded, pair, product
from esmkernels.cpu.simd import LANES, inlined, kernel, load, load_some, put, store
from esmkernels.layers import Pointwise
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

CELLS = 6 * ROWS


def _pack(layer: Pointwise) -> tuple[np.ndarray, ...]:
    """The weights and the biases of the first and of the last convolution, and the widths."""
    paired = layer.precision == "bfloat16"
    weights = [pack(weight.T, paired) for weight in layer.weights]
    biases = [torch.nn.functional.pad(bias, (0, 2 * LANES)).numpy() for bias in layer.biases]
    return weights[0], biases[0], weights[-1], biases[-1], np.array([len(bias) for bias in layer.biases])


def pointwise(layer: Pointwise, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    *weights, widths = layer.packed(_pack)
    batch, cells, _ = parts[0].shape
    out = empty(batch, cells, int(widths[-1]))
    x, other = (part.float().numpy().reshape(batch * cells, -1) for part in (parts[0], parts[-1]))
    channels = x.shape[1], other.shape[1] * (len(parts) - 1)
    stride = padded(max(sum(channels), *widths)) + 2 * LANES | LANES  # An odd number of lines spreads over the cache.
    modes = layer.precision == "bfloat16", layer.activated, skip is not None
    ends = (out if skip is None else skip.view(out.shape)).numpy(), out.numpy()

    def work(first: int, last: int) -> None:
        scratch = empty(2, CELLS, stride).numpy()
        _pointwise(x, other, *channels, *weights, widths, *modes, *ends, *scratch, first, last)

    parallel_ranges(work, batch * cells, CELLS * (1 + 2**24 // (CELLS * stride * sum(channels))))
    return out


@inlined
def _to_pairs(block: np.ndarray, channels: int) -> None:
    stride = block.shape[1]
    for row in range(CELLS):
        at = row * stride
        for c in range(0, channels, 2 * LANES):
            store(
                block,
                at + c // 2,
                pair(load_some(block, at + c, channels - c), load_some(block, at + c + LANES, channels - c - LANES)),
            )


@kernel
def _pointwise(
    x: np.ndarray,
    other: np.ndarray,
    own: int,
    others: int,
    first_weight: np.ndarray,
    first_bias: np.ndarray,
    last_weight: np.ndarray,
    last_bias: np.ndarray,
    widths: np.ndarray,
    paired: bool,
    activated: bool,
    skipping: bool,
    skip: np.ndarray,
    out: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    first: int,
    last: int,
) -> None:
    stride, inputs, hidden, outputs = narrow.shape[1], own + others, widths[0], widths[-1]
    for start in range(first, last, CELLS):
        rows = min(CELLS, last - start)
        for row in range(rows):
            for c in range(0, own, LANES):
                store(narrow, row * stride + c, load_some(x, (start + row) * own + c, own - c))
            for c in range(0, others, LANES):
                store(narrow, row * stride + own + c, load_some(other, (start + row) * others + c, others - c))
        if paired:
            _to_pairs(narrow, inputs)
        depth = (inputs + 1) // 2 if paired else inputs
        following = x, (start + CELLS) * own, CELLS * own
        product(
            (narrow, 0, stride),
            (first_weight, 0, -(-hidden // LANES) * LANES),
            (wide, 0, stride),
            rows,
            depth,
            paired,
            following,
        )
        result = wide
        if len(widths) == 2:
            for row in range(rows):
                at = row * stride
                for c in range(0, hidden, 2 * LANES):
                    low = activate(load(wide, at + c) + load(first_bias, c))
                    high = activate(load_some(wide, at + c + LANES, hidden - c - LANES) + load(first_bias, c + LANES))
                    if paired:
                        store(wide, at + c // 2, pair(low, high))
                    else:
                        store(wide, at + c, low)
                        store(wide, at + c + LANES, high)
            depth = (hidden + 1) // 2 if paired else hidden
            target = skip, start * outputs, CELLS * outputs
            product(
                (wide, 0, stride),
                (last_weight, 0, -(-outputs // LANES) * LANES),
                (narrow, 0, stride),
                rows,
                depth,
                paired,
                target,
            )
            result = narrow
        for row in range(rows):
            for c in range(0, outputs, LANES):
                value = load(result, row * stride + c) + load(last_bias, c)
                value, at = activate(value) if activated else value, (start + row) * outputs + c
                put(out, at, value + load_some(skip, at, outputs - c) if skipping else value, outputs - c)
