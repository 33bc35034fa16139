"""Ensemble statistics on a tile of cells by members that is loaded once and sorted in registers."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_SORTED = 256  # Larger ensembles do not fit a sorting network in registers, and torch sorts them first.


@lru_cache(64)
def _tables(rows: tuple[int, ...], places: tuple[float, ...], device: torch.device) -> tuple[Tensor, ...]:
    below, share = [int(place) for place in (*places, 0)], [place % 1 for place in (*places, 0.0)]
    return tuple(torch.tensor(values, device=device) for values in (rows, below, share))


def reduce(x: Tensor, truth: Tensor | None, rows: Sequence[int], places: Sequence[float], out: Tensor) -> None:
    members, cells = x.shape
    slots = max(2, triton.next_power_of_2(members))
    sort = bool(places) or max(rows[4:6]) >= 0
    if sort and slots > MAX_SORTED:
        x, sort = x.sort(0).values, False
    block = max(1, min(256, 8192 // slots))
    _reduce[(triton.cdiv(cells, block),)](
        x,
        x if truth is None else truth,
        *_tables(tuple(rows), tuple(places), x.device),
        out,
        cells,
        MEMBERS=members,
        SLOTS=slots,
        QUANTILES=len(places),
        SORT=sort,
        SCORE=truth is not None,
        BLOCK=block,
        num_warps=4 if slots * block <= 8192 else 8,
        enable_fp_fusion=True,
    )


@triton.jit
def _put(out, rows, k, cells, cell, value):
    row = tl.load(rows + k)
    if row >= 0:
        tl.store(out + row * cells + cell, value, cell < cells)


@triton.jit
def _pick(x, member, wanted):
    return tl.sum(tl.where(member == wanted, x, 0.0), 1)


@triton.jit(do_not_specialize=["cells"])  # So that the order of a sum does not depend on how the cells were divided.
def _reduce(
    x,
    truth,
    rows,
    below,
    share,
    out,
    cells,
    MEMBERS: tl.constexpr,
    SLOTS: tl.constexpr,
    QUANTILES: tl.constexpr,
    SORT: tl.constexpr,
    SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    member = tl.arange(0, SLOTS)[None, :]
    real, last = member < MEMBERS, float("inf")
    values = tl.load(x + member.to(tl.int64) * cells + cell[:, None], real & (cell < cells)[:, None], 0.0)
    # Sums are of differences from one member, which keeps a small spread on a large value accurate.
    base = tl.load(x + cell, cell < cells, 0.0)
    difference = tl.where(real, values - base[:, None], 0.0)
    shift = tl.sum(difference, 1) / MEMBERS
    poison = shift * 0  # NaN where a member is.
    deviation = tl.where(real, difference - shift[:, None], 0.0)
    _put(out, rows, 0, cells, cell, base + shift)
    _put(out, rows, 1, cells, cell, tl.sqrt(tl.sum(deviation * deviation, 1) / (MEMBERS - 1)))
    _put(out, rows, 2, cells, cell, tl.min(tl.where(real, values, last), 1) + poison)
    _put(out, rows, 3, cells, cell, tl.max(tl.where(real, values, -last), 1) + poison)
    if SORT:
        values = tl.sort(tl.where(real, values, last), 1)
    for k in tl.static_range(QUANTILES):
        place = tl.load(below + k)
        low, high = _pick(values, member, place), _pick(values, member, tl.minimum(place + 1, MEMBERS - 1))
        _put(out, rows, 8 + k, cells, cell, low + (high - low) * tl.load(share + k) + poison)
    if SCORE:
        y = tl.load(truth + cell, cell < cells, 0.0)
        poison += y * 0
        miss = tl.where(real, values - y[:, None], 0.0)
        error = tl.sum(tl.abs(miss), 1) / MEMBERS + poison
        pairs = tl.sum(miss * (2 * member + 1 - MEMBERS), 1)
        _put(out, rows, 4, cells, cell, error - pairs / (MEMBERS * MEMBERS))
        _put(out, rows, 5, cells, cell, error - pairs / (MEMBERS * (MEMBERS - 1)))
        _put(out, rows, 6, cells, cell, tl.sum((miss < 0).to(tl.float32), 1) + poison)
        _put(out, rows, 7, cells, cell, tl.sum((real & (miss == 0)).to(tl.float32), 1) + poison)
