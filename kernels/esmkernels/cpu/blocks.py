"""What the kernels of 1x1 convolutions share. They work on *blocks*: scratch buffers `[cell, channel]` in the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.gemm import ROWS, Matrix, Span, add_transposed_product, product, to_bfloat16
from esmkernels.cpu.simd import LANES, inlined, load_masked, stage, store

CELLS = 6 * ROWS  # In a block.


class Input(NamedTuple):
    """The input's parts, each `[cell, channel]`. If there is only one, `second_channels` is 0."""

    x: np.ndarray
    second: np.ndarray
    channels: int
    second_channels: int


def as_input(parts: Sequence[Tensor]) -> Input:
    """Returns one or two parts `[batch, cell, channel]` as a kernel reads them."""
    arrays = [part.float().flatten(0, 1).numpy() for part in parts]
    return Input(
        x=arrays[0],
        second=arrays[-1],
        channels=parts[0].shape[2],
        second_channels=parts[1].shape[2] if len(parts) == 2 else 0,
    )


@stage
def read_block(source: Input, start: int, rows: int, block: np.ndarray, stride: int) -> None:
    """Copies cells into the block, with the second part's channels after the first's."""
    x, second, channels, second_channels = source
    for row in range(rows):
        cell = start + row
        for c in range(0, channels, LANES):
            value = load_masked(x, cell * channels + c, channels - c)
            store(block, row * stride + c, value)
        for c in range(0, second_channels, LANES):
            value = load_masked(second, cell * second_channels + c, second_channels - c)
            store(block, row * stride + channels + c, value)


@inlined
def round_block(block: np.ndarray, channels: int) -> None:
    """Rounds each row to bfloat16 in place, which leaves it half as long."""
    stride = block.shape[1]
    for row in range(CELLS):
        row_start = row * stride
        for c in range(0, channels, 2 * LANES):
            low = load_masked(block, row_start + c, channels - c)
            high = load_masked(block, row_start + c + LANES, channels - c - LANES)
            store(block, row_start + c // 2, to_bfloat16(low, high))


@inlined
def multiply(
    block: np.ndarray,
    weight: np.ndarray,
    result: np.ndarray,
    rows: int,
    inputs: int,
    outputs: int,
    bfloat16: bool,
    upcoming: Span,
) -> None:
    """Multiplies a block by packed weights into another block, and prefetches `upcoming` meanwhile."""
    product(
        a=Matrix(block, 0, block.shape[1]),
        b=Matrix(weight, 0, -(-outputs // LANES) * LANES),
        c=Matrix(result, 0, result.shape[1]),
        rows=rows,
        depth=(inputs + 1) // 2 if bfloat16 else inputs,
        bfloat16=bfloat16,
        upcoming=upcoming,
    )


@inlined
def add_outer_products(left: np.ndarray, right: np.ndarray, sums: np.ndarray, rows: int, left_channels: int) -> None:
    """Adds to `sums[left channel, right channel]`, which is padded to whole vectors, the products in each cell."""
    add_transposed_product(
        a=Matrix(left, 0, left.shape[1]),
        b=Matrix(right, 0, right.shape[1]),
        c=Matrix(sums, 0, sums.shape[1]),
        rows=left_channels,
        depth=rows,
    )
