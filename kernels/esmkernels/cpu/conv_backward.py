"""The gradient of a 3x3 convolution's weights, by the transpose of Winograd's algorithm. Read `conv` first.

Each of a tile's 36 components is linear in its own transformed weights. So their gradient is a sum over the tiles, of
the input's component times that of the result's gradient. The 36 sums are transformed back to nine taps at the end.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from esmkernels.cpu.conv import (
    A,
    B,
    Part,
    Scratch,
    TileTables,
    flat,
    new_scratch,
    read_tile,
    tile_tables,
    weight_transform,
)
from esmkernels.cpu.gemm import Matrix, add_transposed_product, padded
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load, load_masked, store
from esmkernels.cpu.sums import sum_in_pieces
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3

TILES = 64  # The terms that are added to the sums at a time.
_GRAIN = 16 * TILES  # So many tiles are worth sums of their own.


def weight_gradient(layer: Conv3x3, parts: Sequence[Tensor], grad: Tensor) -> Tensor:
    """Returns the gradient of the layer's weight, for an input in one or two parts."""
    tables = tile_tables(nside_of(grad), layer.dilation, layer.scheme)
    outputs, inputs = layer.weight.shape[:2]
    batch, cells, channels = parts[0].shape
    x = Part(flat(parts[0]), channels)
    second = Part(flat(parts[-1]), inputs - channels)
    result = Part(flat(grad), outputs)

    def add(sums: np.ndarray, first: int, last: int) -> None:
        input_scratch = new_scratch(TILES, x.channels + padded(second.channels))
        grad_scratch = new_scratch(TILES, outputs)
        _add_tiles(x, second, result, cells, tables, input_scratch, grad_scratch, sums, first, last)

    sums = sum_in_pieces(add, (36, padded(inputs), padded(outputs)), batch * len(tables.reads), _GRAIN)
    to_taps = torch.kron(weight_transform(), weight_transform()).T
    by_tap = to_taps @ sums[:, :inputs, :outputs].flatten(1).double()
    return by_tap.float().view(3, 3, inputs, outputs).permute(3, 2, 0, 1).contiguous()


@kernel
def _add_tiles(
    x: Part,
    second: Part,
    grad: Part,
    cells: int,
    tables: TileTables,
    input_scratch: Scratch,
    grad_scratch: Scratch,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Adds a range of tiles, counted through the whole batch, to `sums[component, input, output]`."""
    _, padded_inputs, padded_outputs = sums.shape
    tiles = len(tables.reads)
    for start in range(first, last, TILES):
        rows = min(TILES, last - start)
        for row in range(rows):
            batch, tile = divmod(start + row, tiles)
            offset = row * input_scratch.stride
            read_tile(x, batch * cells, tables.reads, tile, input_scratch, offset)
            if second.channels:
                read_tile(second, batch * cells, tables.reads, tile, input_scratch, offset + x.channels)
            _read_gradient_tile(grad, batch * cells, tables.writes, tile, grad_scratch, row * grad_scratch.stride)
        for k in range(36):
            add_transposed_product(
                a=_slot(input_scratch, k + 1),
                b=_slot(grad_scratch, k),
                c=Matrix(sums, k * padded_inputs * padded_outputs, padded_outputs),
                rows=x.channels + second.channels,
                depth=rows,
            )


@inlined
def _slot(scratch: Scratch, k: int) -> Matrix:
    return Matrix(scratch.slots, k * scratch.slots.shape[1], scratch.stride)


@inlined
def _read_gradient_tile(
    grad: Part, first_cell: int, writes: np.ndarray, tile: int, scratch: Scratch, offset: int
) -> None:
    """Transforms the gradient of one tile's 16 cells into slots 0 to 35, from `offset` on in each."""
    values, channels = grad
    slots, _, patch = scratch
    slot_size = slots.shape[1]
    # The patch begins with 6 x 4 half-transformed vectors. The gradients follow, [vector of channels, cell, lane].
    gradients = 24 * LANES
    for k in range(16):
        source = (first_cell + writes[tile, k]) * channels
        present = channels if writes[tile, k] >= 0 else 0  # Beyond the edge of the face, the gradient is zero.
        for c in range(0, channels, LANES):
            store(patch, gradients + 16 * c + k * LANES, load_masked(values, source + c, present - c))
    for c in range(0, channels, LANES):
        for column in range(4):
            along_column = _load_four(patch, gradients + 16 * c + column * LANES, 4 * LANES)
            _store_transform(patch, column * LANES, 4 * LANES, along_column)
        for row in range(6):
            along_row = _load_four(patch, 4 * row * LANES, LANES)
            _store_transform(slots, 6 * row * slot_size + offset + c, slot_size, along_row)


@inlined
def _load_four(array: np.ndarray, start: int, step: int) -> tuple[Vector, ...]:
    return load(array, start), load(array, start + step), load(array, start + 2 * step), load(array, start + 3 * step)


@inlined
def _store_transform(array: np.ndarray, start: int, step: int, g: tuple[Vector, ...]) -> None:
    """Stores the six components of four gradients along one axis. It is the transpose of the output's transform."""
    even_a = fma(g[2], A * A, g[0])
    odd_a = fma(g[3], A * A, g[1])
    even_b = fma(g[2], B * B, g[0])
    odd_b = fma(g[3], B * B, g[1])
    store(array, start, g[0])
    store(array, start + step, fma(odd_a, A, even_a))
    store(array, start + 2 * step, fma(odd_a, -A, even_a))
    store(array, start + 3 * step, fma(odd_b, B, even_b))
    store(array, start + 4 * step, fma(odd_b, -B, even_b))
    store(array, start + 5 * step, g[3])
