"""Ensemble statistics, on tiles of cells that stay in the first-level cache.

A tile is `[member, cell]`, with a cell in each lane. The members are sorted by a sorting network, a fixed sequence of
exchanges by min and max that needs no branches. One more row after the members holds NaN for each cell in which some
member is NaN, and zero for the others. It is added to results, since sorting may lose a NaN.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import (
    LANES,
    Vector,
    absolute,
    fma,
    kernel,
    less_than,
    load,
    load_masked,
    maximum,
    minimum,
    prefetch,
    splat,
    sqrt,
    stage,
    store,
    store_up_to,
)
from esmkernels.memory import empty
from esmkernels.statistics import FIRST_QUANTILE, FIRST_SCORE, needs_sorting
from esmkernels.threads import parallel_ranges

TILE = 8 * LANES  # Cells.


class _Request(NamedTuple):
    """What to compute, and where to put it."""

    truth: np.ndarray  # Empty if there is none.
    rows: np.ndarray
    positions: np.ndarray
    network: np.ndarray  # Empty if nothing needs the members sorted.
    out: np.ndarray


def reduce(x: Tensor, truth: Tensor | None, rows: Sequence[int], positions: Sequence[float], out: Tensor) -> None:
    """Fills `out[row, cell]` with statistics of `x[member, cell]`. `esmkernels.statistics` explains the arguments."""
    members, cells = x.shape
    values = x.numpy()
    request = _Request(
        truth=np.empty(0, np.float32) if truth is None else truth.numpy(),
        rows=np.array(rows),
        positions=np.array(positions, float),
        network=_sorting_network(members if needs_sorting(rows, positions) else 1),
        out=out.numpy(),
    )

    def work(first: int, last: int) -> None:
        tile = empty(members + 1, TILE).numpy()
        _reduce(values, request, tile, first, last)

    parallel_ranges(work, cells, grain=TILE * (1 + 2048 // members))


@cache
def _sorting_network(members: int) -> np.ndarray:
    """Returns the pairs of members to exchange, as the offsets of their rows in a tile.

    This is Batcher's merge exchange, with the letters of Knuth, The Art of Computer Programming, 5.2.2 M.
    """
    pairs = []
    top = (1 << (members - 1).bit_length()) // 2
    p = top
    while p:
        q = top
        r = 0
        d = p
        while d:
            pairs += [(i, i + d) for i in range(members - d) if i & p == r]
            d = q - p
            q //= 2
            r = p
        p //= 2
    return np.array(pairs, np.int32).reshape(-1, 2) * TILE


@kernel
def _reduce(x: np.ndarray, request: _Request, tile: np.ndarray, first: int, last: int) -> None:
    members, cells = x.shape
    for start in range(first, last, TILE):
        for member in range(members):
            for c in range(0, TILE, LANES):
                source = member * cells + start + c
                store(tile, member * TILE + c, load_masked(x, source, last - start - c))
                prefetch(x, source + TILE)
        for c in range(0, min(TILE, last - start), LANES):
            _store_moments(request, tile, members, c, start + c, last - start - c)
        _sort(tile, request.network)
        for c in range(0, min(TILE, last - start), LANES):
            nan_or_zero = load(tile, members * TILE + c)
            _store_quantiles(request, tile, members, c, start + c, last - start - c, nan_or_zero)
            if len(request.truth):
                _store_scores(request, tile, members, c, start + c, last - start - c, nan_or_zero)


@stage
def _sort(tile: np.ndarray, network: np.ndarray) -> None:
    for k in range(len(network)):
        lower = network[k, 0]
        upper = network[k, 1]
        for c in range(0, TILE, LANES):
            a = load(tile, lower + c)
            b = load(tile, upper + c)
            store(tile, lower + c, minimum(a, b))
            store(tile, upper + c, maximum(a, b))


# Each of the following handles one vector of cells. It starts at `c` in the tile and at `cell` in the result, and
# `left` cells remain from there on.


@stage
def _store_moments(request: _Request, tile: np.ndarray, members: int, c: int, cell: int, left: int) -> None:
    """Stores the moments, and fills the tile's last row."""
    # Sums are of differences from one member, which keeps a small spread on a large value accurate.
    base = load(tile, c)
    total = splat(0)
    lowest = base
    highest = base
    for member in range(members):
        value = load(tile, member * TILE + c)
        total += value - base
        lowest = minimum(lowest, value)
        highest = maximum(highest, value)
    mean_difference = total / members
    nan_or_zero = total * 0
    store(tile, members * TILE + c, nan_or_zero)

    squares = splat(0)
    for member in range(members):
        deviation = load(tile, member * TILE + c) - base - mean_difference
        squares = fma(deviation, deviation, squares)
    mean = base + mean_difference
    std = sqrt(squares / (members - 1))
    for k, value in enumerate((mean, std, lowest + nan_or_zero, highest + nan_or_zero)):
        row = request.rows[k]
        if row >= 0:
            store_up_to(request.out, row * request.out.shape[1] + cell, value, left)


@stage
def _store_quantiles(
    request: _Request, tile: np.ndarray, members: int, c: int, cell: int, left: int, nan_or_zero: Vector
) -> None:
    for k in range(len(request.positions)):
        position = request.positions[k]
        lower = int(position)
        low = load(tile, lower * TILE + c)
        high = load(tile, min(lower + 1, members - 1) * TILE + c)
        quantile = fma(high - low, position - lower, low) + nan_or_zero
        row = request.rows[FIRST_QUANTILE + k]
        store_up_to(request.out, row * request.out.shape[1] + cell, quantile, left)


@stage
def _store_scores(
    request: _Request, tile: np.ndarray, members: int, c: int, cell: int, left: int, nan_or_zero: Vector
) -> None:
    observed = load_masked(request.truth, cell, left)
    error_sum = splat(0)
    pair_sum = splat(0)  # For sorted members, the sum of the distances within all pairs.
    below = nan_or_zero + observed * 0
    above = splat(0)
    for member in range(members):
        error = load(tile, member * TILE + c) - observed
        error_sum += absolute(error)
        pair_sum = fma(error, 2 * member + 1 - members, pair_sum)
        below += less_than(error, 0)
        above += less_than(0, error)
    mean_error = error_sum / members + nan_or_zero
    crps = mean_error - pair_sum / (members * members)
    fair_crps = mean_error - pair_sum / (members * (members - 1))
    ties = members - below - above
    for k, value in enumerate((crps, fair_crps, below, ties)):
        row = request.rows[FIRST_SCORE + k]
        if row >= 0:
            store_up_to(request.out, row * request.out.shape[1] + cell, value, left)
