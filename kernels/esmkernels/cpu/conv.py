"""3x3 convolutions on HEALPix by Winograd's F(4, 3) (Lavin and Gray, 2016): 36 products for 16 cells, in place of 144.

A *tile* is 4 x 4 output cells, which depend on 6 x 6 inputs. The kernel takes TILES of them at a time through:

1. `read_tile`, which transforms each tile's inputs into 36 components for each channel;
2. one matrix product over the channels for each component, with weights that were transformed when they were packed;
3. `_write_tile`, which transforms the 36 results back into 16 cells.

The components lie in 37 *slots*, each a matrix `[tile, channel]`. The inputs fill slots 1 to 36, and each product
writes into the slot below the one that it reads, which the previous product has just left in the cache.

A tile reads its inputs through the halo table, so nothing is padded. A dilated convolution is a plain one on each of
the interleaved subgrids, and differs only in its table. The transforms amplify rounding errors, so the operands are
always float32.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from esmkernels import healpix
from esmkernels.cpu.gemm import Matrix, Span, activate, odd_stride, pack, padded, product
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load, load_masked, store, store_up_to
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3
from esmkernels.memory import empty
from esmkernels.threads import PRODUCT_GRAIN, parallel_ranges

# The interpolation points are 0, +-A, +-B and infinity. These round less than the usual 1 and 2.
A = 0.625
B = 1.5

TILES = 32


class TileTables(NamedTuple):
    """The cells of each tile of one batch element."""

    reads: np.ndarray  # [tile, 2, 36]: each input is the mean of two cells, mostly the same one twice.
    writes: np.ndarray  # [tile, 16]: -1 beyond the edge of the face.


class _PackedLayer(NamedTuple):
    """The transformed weights, packed as 36 matrices, and the bias, padded so that it loads without a mask."""

    weight: np.ndarray
    bias: np.ndarray


class Part(NamedTuple):
    """One part of the input, flattened. An absent part has no channels."""

    values: np.ndarray
    channels: int


class _Output(NamedTuple):
    """The result and the skip, flattened. Without a skip, `skip` is `out`, and is only prefetched."""

    out: np.ndarray
    skip: np.ndarray
    has_skip: bool
    activated: bool
    cells: int  # Of one batch element.
    channels: int


class Scratch(NamedTuple):
    """One thread's working memory."""

    slots: np.ndarray
    stride: int  # From one tile's row to the next within a slot.
    patch: np.ndarray  # One tile, between the transforms along its two axes.


def conv3x3(layer: Conv3x3, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    """Returns the layer's result for one or two parts `[batch, cell, channel]`."""
    tables = tile_tables(nside_of(parts[0]), layer.dilation, layer.scheme)
    packed = layer.packed(_pack)
    outputs, inputs = layer.weight.shape[:2]
    batch, cells, channels = parts[0].shape
    out = empty(batch, cells, outputs)
    x = Part(flat(parts[0]), channels)
    second = Part(flat(parts[-1]), inputs - channels)
    output = _Output(
        out=flat(out),
        skip=flat(out if skip is None else skip),
        has_skip=skip is not None,
        activated=layer.activated,
        cells=cells,
        channels=outputs,
    )
    widest = max(outputs, x.channels + padded(second.channels))

    def work(first: int, last: int) -> None:
        _conv(x, second, tables, packed, output, new_scratch(TILES, widest), first, last)

    products = TILES * 36 * inputs * outputs
    parallel_ranges(work, batch * len(tables.reads), grain=TILES * (1 + PRODUCT_GRAIN // products))
    return out


def new_scratch(tiles: int, channels: int) -> Scratch:
    """Returns the working memory for so many tiles at a time."""
    stride = odd_stride(channels)
    return Scratch(
        slots=empty(37, tiles * stride + LANES).numpy(),
        stride=stride,
        patch=empty(36 * (stride + LANES)).numpy(),
    )


def flat(tensor: Tensor) -> np.ndarray:
    """Returns a contiguous tensor as a kernel reads it."""
    return tensor.float().numpy().reshape(-1)


@cache
def tile_tables(nside: int, dilation: int, scheme: healpix.Scheme) -> TileTables:
    """Returns the cells that the tiles of a convolution read and write."""
    # Along one axis of a face: where each tile begins, and the six lines that it reads of the padded face.
    corners = [first + k for first in range(0, nside, 4 * dilation) for k in range(min(dilation, nside - first))]
    lines = np.array(corners)[:, None] + dilation * np.arange(6)

    read = lines.clip(max=nside + 2 * dilation - 1)
    halos = healpix.halo_table(nside, dilation, scheme)
    reads = halos[:, read[:, None, :, None], read[None, :, None, :]].reshape(-1, 36, 2)

    written = lines[:, :4]
    margin = (0, 4 * dilation)
    cells = np.pad(healpix.faces(nside), ((0, 0), margin, margin), constant_values=-1)
    writes = cells[:, written[:, None, :, None], written[None, :, None, :]].reshape(-1, 16)

    nested = np.argsort(writes[:, 0])
    return TileTables(reads[nested].transpose(0, 2, 1).astype(np.int32, "C"), writes[nested].astype(np.int32))


@cache
def weight_transform() -> Tensor:
    """Returns the float64 matrix that takes three taps along one axis to their six components."""
    points = [0, A, -A, B, -B]
    finite_rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    return torch.tensor(np.array([*finite_rows, [0, 0, 1]]))


def _pack(layer: Conv3x3) -> _PackedLayer:
    transform = weight_transform()
    weight = torch.einsum("ak,bl,oikl->abio", transform, transform, layer.weight.double())
    return _PackedLayer(pack(weight), functional.pad(layer.bias, (0, LANES)).numpy())


@kernel
def _conv(
    x: Part,
    second: Part,
    tables: TileTables,
    layer: _PackedLayer,
    output: _Output,
    scratch: Scratch,
    first: int,
    last: int,
) -> None:
    """Computes a range of tiles, counted through the whole batch."""
    slots, stride, _ = scratch
    slot_size = slots.shape[1]
    tiles = len(tables.reads)
    inputs = x.channels + second.channels
    columns = -(-output.channels // LANES) * LANES
    for start in range(first, last, TILES):
        rows = min(TILES, last - start)
        for row in range(rows):
            batch, tile = divmod(start + row, tiles)
            read_tile(x, batch * output.cells, tables.reads, tile, scratch, row * stride)
            if second.channels:
                read_tile(second, batch * output.cells, tables.reads, tile, scratch, row * stride + x.channels)
        for k in range(36):
            product(
                a=Matrix(slots, (k + 1) * slot_size, stride),
                b=Matrix(layer.weight, k * inputs * columns, columns),
                c=Matrix(slots, k * slot_size, stride),
                rows=rows,
                depth=inputs,
                bfloat16=False,
                upcoming=_upcoming(x, second, output, start, k),
            )
        for row in range(rows):
            batch, tile = divmod(start + row, tiles)
            _write_tile(output, batch * output.cells, tables.writes, tile, scratch, row * stride, layer.bias)


@inlined
def _upcoming(x: Part, second: Part, output: _Output, first_tile: int, k: int) -> Span:
    """Returns what the k-th of the 36 products prefetches: a ninth of one of four arrays' next cells.

    In nested order a run of tiles is a run of cells. These tiles' cells are written next, and then the following
    tiles' cells are read.
    """
    cells = 16 * TILES
    targets = (
        (output.out, output.channels, 0),
        (output.skip, output.channels, 0),
        (second.values, second.channels, cells),
        (x.values, x.channels, cells),
    )
    array, channels, cells_ahead = targets[k // 9]
    start = (16 * first_tile + cells_ahead) * channels
    return Span(array, start + k % 9 * cells * channels // 9, cells * channels // 9)


@kernel
def read_tile(part: Part, first_cell: int, reads: np.ndarray, tile: int, scratch: Scratch, offset: int) -> None:
    """Transforms one tile of a part into slots 1 to 36, from `offset` on in each."""
    x, channels = part
    slots, _, patch = scratch
    slot_size = slots.shape[1]
    # The patch is [vector of channels, row, column, lane].
    for k in range(36):
        source = (first_cell + reads[tile, 0, k]) * channels
        other_source = (first_cell + reads[tile, 1, k]) * channels
        for c in range(0, channels, LANES):
            value = load_masked(x, source + c, channels - c)
            if source != other_source:
                value = (value + load_masked(x, other_source + c, channels - c)) * 0.5
            store(patch, 36 * c + k * LANES, value)
    for c in range(0, -(-channels // LANES) * LANES, LANES):
        for column in range(6):
            start = 36 * c + column * LANES
            _store_input_transform(patch, start, 6 * LANES, _load_six(patch, start, 6 * LANES))
        for row in range(6):
            values = _load_six(patch, 36 * c + 6 * row * LANES, LANES)
            _store_input_transform(slots, (1 + 6 * row) * slot_size + offset + c, slot_size, values)


@kernel
def _write_tile(
    output: _Output, first_cell: int, writes: np.ndarray, tile: int, scratch: Scratch, offset: int, bias: np.ndarray
) -> None:
    """Transforms one tile back from slots 0 to 35, adds the bias, the activation and the skip, and stores it."""
    slots, _, patch = scratch
    slot_size = slots.shape[1]
    channels = output.channels
    # The patch begins with 4 x 6 half-transformed vectors. The results follow, [vector of channels, cell, lane].
    results = 24 * LANES
    for c in range(0, channels, LANES):
        for column in range(6):
            values = _output_transform(_load_six(slots, column * slot_size + offset + c, 6 * slot_size))
            for row in range(4):
                store(patch, (6 * row + column) * LANES, values[row])
        shift = load(bias, c)
        for row in range(4):
            values = _output_transform(_load_six(patch, 6 * row * LANES, LANES))
            for column in range(4):
                value = values[column] + shift
                if output.activated:
                    value = activate(value)
                store(patch, results + 16 * c + (4 * row + column) * LANES, value)
    for k in range(16):
        if writes[tile, k] >= 0:
            target = (first_cell + writes[tile, k]) * channels
            for c in range(0, channels, LANES):
                value = load(patch, results + 16 * c + k * LANES)
                if output.has_skip:
                    value += load_masked(output.skip, target + c, channels - c)
                store_up_to(output.out, target + c, value, channels - c)


@inlined
def _load_six(array: np.ndarray, start: int, step: int) -> tuple[Vector, ...]:
    return (
        load(array, start),
        load(array, start + step),
        load(array, start + 2 * step),
        load(array, start + 3 * step),
        load(array, start + 4 * step),
        load(array, start + 5 * step),
    )


@inlined
def _store_input_transform(array: np.ndarray, start: int, step: int, d: tuple[Vector, ...]) -> None:
    """Stores the six components of six inputs along one axis, in the order of the points."""
    even_a = fma(d[2], -B * B, d[4])
    odd_a = fma(d[1], -B * B, d[3])
    even_b = fma(d[2], -A * A, d[4])
    odd_b = fma(d[1], -A * A, d[3])
    store(array, start, fma(d[0], A * A * B * B, fma(d[2], -A * A - B * B, d[4])))
    store(array, start + step, fma(odd_a, A, even_a))
    store(array, start + 2 * step, fma(odd_a, -A, even_a))
    store(array, start + 3 * step, fma(odd_b, B, even_b))
    store(array, start + 4 * step, fma(odd_b, -B, even_b))
    store(array, start + 5 * step, fma(d[1], A * A * B * B, fma(d[3], -A * A - B * B, d[5])))


@inlined
def _output_transform(m: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Returns the four outputs of six components along one axis."""
    sum_a = m[1] + m[2]
    difference_a = m[1] - m[2]
    sum_b = m[3] + m[4]
    difference_b = m[3] - m[4]
    return (
        m[0] + sum_a + sum_b,
        fma(difference_a, A, difference_b * B),
        fma(sum_a, A * A, sum_b * (B * B)),
        fma(difference_a, A * A * A, fma(difference_b, B * B * B, m[5])),
    )
