"""3x3 convolutions by Winograd's F(4, 3): 36 products for 16 cells, in place of 144.

A tile reads its 6 x 6 inputs through the halo table, so nothing is padded. A dilated convolution is a plain one on
each of the interleaved subgrids, and differs only in its table. The transforms amplify rounding errors, so the
operands are always float32.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from esmkernels import healpix
from esmkernels.cpu.gemm import activate, pack, padded, product
from esmkernels.cpu.simd import LANES, Vector, fma, inlined, kernel, load, load_some, put, store
from esmkernels.halo import nside_of
from esmkernels.layers import Conv3x3
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

A, B = 0.625, 1.5  # With 0 and infinity, +-A and +-B are the points. They round less than the usual 1 and 2.
TILES = 32  # At a time.


@cache
def _tiles(nside: int, dilation: int, scheme: healpix.Scheme) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's inputs `[tile, 2, 36]`, as pairs to average, and its outputs `[tile, 16]`, -1 off the face."""
    table, cells = healpix.halo_table(nside, dilation, scheme), healpix.faces(nside)
    corners = np.array(
        [first + k for first in range(0, nside, 4 * dilation) for k in range(min(dilation, nside - first))]
    )
    lines = corners[:, None] + dilation * np.arange(6)
    read, write = lines.clip(max=nside + 2 * dilation - 1), lines[:, :4]
    inputs = table[:, read[:, None, :, None], read[None, :, None, :]].reshape(-1, 36, 2)
    cells = np.pad(cells, ((0, 0), (0, 4 * dilation), (0, 4 * dilation)), constant_values=-1)
    outputs = cells[:, write[:, None, :, None], write[None, :, None, :]].reshape(-1, 16)
    order = np.argsort(outputs[:, 0])
    return inputs[order].transpose(0, 2, 1).astype(np.int32, "C"), outputs[order].astype(np.int32)


def _pack(layer: Conv3x3) -> tuple[np.ndarray, np.ndarray]:
    points = [0, A, -A, B, -B]
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    g = torch.tensor(np.array([*rows, [0, 0, 1]]))
    return pack(torch.einsum("ak,bl,oikl->abio", g, g, layer.weight.double())), torch.nn.functional.pad(
        layer.bias, (0, LANES)
    ).numpy()


def conv3x3(layer: Conv3x3, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
    tables, weights = _tiles(nside_of(parts[0]), layer.dilation, layer.scheme), layer.packed(_pack)
    outputs, inputs = layer.weight.shape[:2]
    out = empty(*parts[0].shape[:2], outputs)
    x, other, added = (
        part.float().numpy().reshape(-1) for part in (parts[0], parts[-1], out if skip is None else skip)
    )
    own = parts[0].shape[2]
    stride = max(padded(outputs), own + padded(inputs - own), padded(own))
    stride = padded(stride) | LANES  # An odd number of lines spreads over the cache.

    def work(first: int, last: int) -> None:
        slots, patch = empty(37, TILES * stride + LANES).numpy(), empty(36 * (stride + LANES)).numpy()
        _conv(
            x,
            other,
            own,
            inputs - own,
            *tables,
            *weights,
            added,
            skip is not None,
            out.numpy(),
            out.numpy().reshape(-1),
            slots,
            patch,
            stride,
            first,
            last,
        )

    parallel_ranges(work, len(out) * len(tables[0]), TILES * (1 + 2**24 // (TILES * 36 * inputs * outputs)))
    return out


@inlined
def _spread(to: np.ndarray, at: int, step: int, d: tuple[Vector, ...]) -> None:
    """The input transform, of six values along one axis."""
    even_a, odd_a = fma(d[2], -B * B, d[4]), fma(d[1], -B * B, d[3])
    even_b, odd_b = fma(d[2], -A * A, d[4]), fma(d[1], -A * A, d[3])
    store(to, at, fma(d[0], A * A * B * B, fma(d[2], -A * A - B * B, d[4])))
    store(to, at + step, fma(odd_a, A, even_a))
    store(to, at + 2 * step, fma(odd_a, -A, even_a))
    store(to, at + 3 * step, fma(odd_b, B, even_b))
    store(to, at + 4 * step, fma(odd_b, -B, even_b))
    store(to, at + 5 * step, fma(d[1], A * A * B * B, fma(d[3], -A * A - B * B, d[5])))


@inlined
def _gather(m: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """The output transform, from six values to four."""
    sum_a, gap_a, sum_b, gap_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + sum_a + sum_b,
        fma(gap_a, A, gap_b * B),
        fma(sum_a, A * A, sum_b * (B * B)),
        fma(gap_a, A * A * A, fma(gap_b, B * B * B, m[5])),
    )


@inlined
def _six(array: np.ndarray, at: int, step: int) -> tuple[Vector, ...]:
    return (
        load(array, at),
        load(array, at + step),
        load(array, at + 2 * step),
        load(array, at + 3 * step),
        load(array, at + 4 * step),
        load(array, at + 5 * step),
    )


@kernel
def _read_tile(
    x: np.ndarray, channels: int, base: int, table: np.ndarray, tile: int, slots: np.ndarray, at: int, patch: np.ndarray
) -> None:
    """Transforms one tile of `x` into a row of slots 1 to 36."""
    slot, width = slots.shape[1], -(-channels // LANES) * LANES
    for k in range(36):
        one, two = (base + table[tile, 0, k]) * channels, (base + table[tile, 1, k]) * channels
        for c in range(0, channels, LANES):
            value = load_some(x, one + c, channels - c)
            if one != two:
                value = (value + load_some(x, two + c, channels - c)) * 0.5
            store(patch, 36 * c + k * LANES, value)
    for c in range(0, width, LANES):
        for k in range(6):
            _spread(patch, 36 * c + k * LANES, 6 * LANES, _six(patch, 36 * c + k * LANES, 6 * LANES))
        for k in range(6):
            _spread(slots, (1 + 6 * k) * slot + at + c, slot, _six(patch, 36 * c + 6 * k * LANES, LANES))


@kernel
def _write_tile(
    slots: np.ndarray,
    at: int,
    table: np.ndarray,
    tile: int,
    base: int,
    bias: np.ndarray,
    skip: np.ndarray,
    skipping: bool,
    out: np.ndarray,
    patch: np.ndarray,
) -> None:
    """Transforms a row of slots 0 to 35 back, and adds the bias, the activation and the skip."""
    slot, channels = slots.shape[1], out.shape[2]
    for c in range(0, channels, LANES):
        for k in range(6):
            column = _gather(_six(slots, k * slot + at + c, 6 * slot))
            for i in range(4):
                store(patch, (6 * i + k) * LANES, column[i])
        shift = load(bias, c)
        for i in range(4):
            row = _gather(_six(patch, 6 * i * LANES, LANES))
            for j in range(4):
                store(patch, 24 * LANES + 16 * c + (4 * i + j) * LANES, activate(row[j] + shift))
    for k in range(16):
        if table[tile, k] >= 0:
            to = (base + table[tile, k]) * channels
            for c in range(0, channels, LANES):
                value = load(patch, 24 * LANES + 16 * c + k * LANES)
                put(out, to + c, value + load_some(skip, to + c, channels - c) if skipping else value, channels - c)


@kernel
def _conv(
    x: np.ndarray,
    other: np.ndarray,
    own: int,
    others: int,
    reads: np.ndarray,
    writes: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    skip: np.ndarray,
    skipping: bool,
    out: np.ndarray,
    target: np.ndarray,
    slots: np.ndarray,
    patch: np.ndarray,
    stride: int,
    first: int,
    last: int,
) -> None:
    tiles, (_, cells, outputs), slot = len(reads), out.shape, slots.shape[1]
    inputs, columns = own + others, -(-outputs // LANES) * LANES
    for start in range(first, last, TILES):
        count = min(TILES, last - start)
        for row in range(count):
            batch, tile = divmod(start + row, tiles)
            _read_tile(x, own, batch * cells, reads, tile, slots, row * stride, patch)
            if others:
                _read_tile(other, others, batch * cells, reads, tile, slots, row * stride + own, patch)
        # In nested order a run of tiles is a run of cells, so what is read or written next can be fetched ahead.
        cell, span = 16 * start, 16 * TILES
        for k in range(36):  # Each product takes the slot that the one before has just read.
            soon, channels, ahead = ((target, outputs, 0), (skip, outputs, 0), (other, others, span), (x, own, span))[
                k // 9
            ]
            part = soon, (cell + ahead) * channels + k % 9 * span * channels // 9, span * channels // 9
            matrices = (
                (slots, (k + 1) * slot, stride),
                (weight, k * inputs * columns, columns),
                (slots, k * slot, stride),
            )
            product(matrices[0], matrices[1], matrices[2], count, inputs, False, part)
        for row in range(count):
            batch, tile = divmod(start + row, tiles)
            _write_tile(slots, row * stride, writes, tile, batch * cells, bias, skip, skipping, out, patch)
