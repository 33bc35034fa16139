"""Ensemble statistics on tiles of cells that stay in the first-level cache, sorted by a network of min and max."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from torch import Tensor

from esmkernels.cpu.simd import (
    LANES,
    absolute,
    below,
    fma,
    kernel,
    load,
    load_some,
    maximum,
    minimum,
    prefetch,
    put,
    splat,
    sqrt,
    store,
)
from esmkernels.memory import empty
from esmkernels.threads import parallel_ranges

TILE = 8 * LANES


def reduce(x: Tensor, truth: Tensor | None, rows: Sequence[int], places: Sequence[float], out: Tensor) -> None:
    members, cells = x.shape
    network = _network(members) if places or max(rows[4:6]) >= 0 else _network(1)
    observed = np.empty(0, np.float32) if truth is None else truth.numpy()
    arrays = x.numpy(), observed, np.array(rows), np.array(places, float), network, out.numpy()

    def work(first: int, last: int) -> None:
        _reduce(*arrays, empty(members + 1, TILE).numpy(), first, last)

    parallel_ranges(work, cells, TILE * (1 + 2048 // members))


@cache
def _network(count: int) -> np.ndarray:
    """The comparators of Batcher's merge exchange (Knuth, The Art of Computer Programming, 5.2.2 M)."""
    pairs = []
    top = p = 1 << (count - 1).bit_length() >> 1
    while p:
        q, r, d = top, 0, p
        while d:
            pairs += [(i, i + d) for i in range(count - d) if i & p == r]
            d, q, r = q - p, q // 2, p
        p //= 2
    return np.array(pairs, np.int32).reshape(-1, 2) * TILE


@kernel
def _reduce(
    x: np.ndarray,
    truth: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    network: np.ndarray,
    out: np.ndarray,
    tile: np.ndarray,
    first: int,
    last: int,
) -> None:
    members, cells = x.shape
    for start in range(first, last, TILE):
        for member in range(members):
            for c in range(0, TILE, LANES):
                store(tile, member * TILE + c, load_some(x, member * cells + start + c, last - start - c))
                prefetch(x, member * cells + start + c + TILE)
        for c in range(0, min(TILE, last - start), LANES):
            # Sums are of differences from one member, which keeps a small spread on a large value accurate.
            base, total, squares = load(tile, c), splat(0), splat(0)
            low, high = base, base
            for member in range(members):
                value = load(tile, member * TILE + c)
                total += value - base
                low, high = minimum(low, value), maximum(high, value)
            shift, poison = total / members, total * 0  # NaN where a member is.
            store(tile, members * TILE + c, poison)
            for member in range(members):
                value = load(tile, member * TILE + c) - base - shift
                squares = fma(value, value, squares)
            for k, value in enumerate((base + shift, sqrt(squares / (members - 1)), low + poison, high + poison)):
                if rows[k] >= 0:
                    put(out, rows[k] * cells + start + c, value, last - start - c)
        for k in range(len(network)):
            i, j = network[k, 0], network[k, 1]
            for c in range(0, TILE, LANES):
                a, b = load(tile, i + c), load(tile, j + c)
                store(tile, i + c, minimum(a, b))
                store(tile, j + c, maximum(a, b))
        for c in range(0, min(TILE, last - start), LANES):
            poison, left = load(tile, members * TILE + c), last - start - c
            for k in range(len(places)):
                i = int(places[k])
                a, b = load(tile, i * TILE + c), load(tile, min(i + 1, members - 1) * TILE + c)
                put(out, rows[8 + k] * cells + start + c, fma(b - a, places[k] - i, a) + poison, left)
            if len(truth):
                y = load_some(truth, start + c, left)
                error, pairs, under, over = splat(0), splat(0), poison + y * 0, splat(0)
                for member in range(members):
                    value = load(tile, member * TILE + c) - y
                    error += absolute(value)
                    pairs = fma(value, 2 * member + 1 - members, pairs)
                    under += below(value, 0)
                    over += below(0, value)
                error = error / members + poison
                crps, fair = error - pairs / (members * members), error - pairs / (members * (members - 1))
                for k, value in enumerate((crps, fair, under, members - under - over)):
                    if rows[4 + k] >= 0:
                        put(out, rows[4 + k] * cells + start + c, value, left)
