"""Ensemble statistics. A program loads a tile of cells by members once, and sorts the members in its registers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from esmkernels.statistics import FIRST_QUANTILE, FIRST_SCORE, needs_sorting

MAX_SORTED = 256  # Larger ensembles do not fit a sorting network in registers, and torch sorts them first.
_TILE_VALUES = 8192

_FIRST_SCORE = tl.constexpr(FIRST_SCORE)
_FIRST_QUANTILE = tl.constexpr(FIRST_QUANTILE)


class _Tables(NamedTuple):
    """A request for statistics, on the card."""

    rows: Tensor  # The row of the result for each statistic, or -1.
    lower_members: Tensor  # For each quantile, the sorted member at or below it,
    fractions: Tensor  # and how far it lies towards the next.


@lru_cache(64)
def _tables(rows: tuple[int, ...], positions: tuple[float, ...], device: torch.device) -> _Tables:
    padded = (*positions, 0.0)  # So that no table is empty.
    return _Tables(
        rows=torch.tensor(rows, device=device),
        lower_members=torch.tensor([int(position) for position in padded], device=device),
        fractions=torch.tensor([position % 1 for position in padded], device=device),
    )


def reduce(x: Tensor, truth: Tensor | None, rows: Sequence[int], positions: Sequence[float], out: Tensor) -> None:
    """Fills `out[row, cell]` with statistics of `x[member, cell]`. `esmkernels.statistics` explains the arguments."""
    members, cells = x.shape
    block_members = max(2, triton.next_power_of_2(members))
    block_cells = max(1, min(256, _TILE_VALUES // block_members))
    sort = needs_sorting(rows, positions)
    if sort and block_members > MAX_SORTED:
        x = x.sort(0).values
        sort = False
    tables = _tables(tuple(rows), tuple(positions), x.device)
    grid = (triton.cdiv(cells, block_cells),)
    _reduce[grid](
        x=x,
        truth=x if truth is None else truth,
        rows=tables.rows,
        lower_members=tables.lower_members,
        fractions=tables.fractions,
        out=out,
        cells=cells,
        MEMBERS=members,
        QUANTILES=len(positions),
        SORT=sort,
        SCORE=truth is not None,
        BLOCK_MEMBERS=block_members,
        BLOCK_CELLS=block_cells,
        num_warps=4 if block_members * block_cells <= _TILE_VALUES else 8,
        enable_fp_fusion=True,
    )


@triton.jit
def _store_if_wanted(out, rows, statistic, cells, cell, value):
    row = tl.load(rows + statistic)
    if row >= 0:
        tl.store(out + row * cells + cell, value, cell < cells)


@triton.jit
def _select_member(values, member, wanted):
    """Returns `values[:, wanted]`. A tile in registers cannot be indexed, so this is a masked sum."""
    return tl.sum(tl.where(member == wanted, values, 0.0), 1)


@triton.jit(do_not_specialize=["cells"])  # So that the order of a sum does not depend on how the cells were divided.
def _reduce(
    x,
    truth,
    rows,
    lower_members,
    fractions,
    out,
    cells,
    MEMBERS: tl.constexpr,
    QUANTILES: tl.constexpr,
    SORT: tl.constexpr,
    SCORE: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    """A program reduces BLOCK_CELLS cells. `truth` is read only with SCORE."""
    cell = tl.program_id(0).to(tl.int64) * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)
    member = tl.arange(0, BLOCK_MEMBERS)[None, :]
    is_member = member < MEMBERS
    infinity = float("inf")
    values = tl.load(x + member.to(tl.int64) * cells + cell[:, None], is_member & (cell < cells)[:, None], 0.0)

    # Sums are of differences from one member, which keeps a small spread on a large value accurate.
    base = tl.load(x + cell, cell < cells, 0.0)
    difference = tl.where(is_member, values - base[:, None], 0.0)
    mean_difference = tl.sum(difference, 1) / MEMBERS
    nan_or_zero = mean_difference * 0  # NaN where a member is.
    deviation = tl.where(is_member, difference - mean_difference[:, None], 0.0)
    _store_if_wanted(out, rows, 0, cells, cell, base + mean_difference)
    std = tl.sqrt(tl.sum(deviation * deviation, 1) / (MEMBERS - 1))
    _store_if_wanted(out, rows, 1, cells, cell, std)
    lowest = tl.min(tl.where(is_member, values, infinity), 1)
    _store_if_wanted(out, rows, 2, cells, cell, lowest + nan_or_zero)
    highest = tl.max(tl.where(is_member, values, -infinity), 1)
    _store_if_wanted(out, rows, 3, cells, cell, highest + nan_or_zero)

    if SORT:
        values = tl.sort(tl.where(is_member, values, infinity), 1)
    for k in tl.static_range(QUANTILES):
        lower = tl.load(lower_members + k)
        low = _select_member(values, member, lower)
        high = _select_member(values, member, tl.minimum(lower + 1, MEMBERS - 1))
        quantile = low + (high - low) * tl.load(fractions + k)
        _store_if_wanted(out, rows, _FIRST_QUANTILE + k, cells, cell, quantile + nan_or_zero)

    if SCORE:
        observed = tl.load(truth + cell, cell < cells, 0.0)
        nan_or_zero += observed * 0
        error = tl.where(is_member, values - observed[:, None], 0.0)
        mean_error = tl.sum(tl.abs(error), 1) / MEMBERS + nan_or_zero
        # For sorted members this is the sum of the distances within all pairs.
        pair_sum = tl.sum(error * (2 * member + 1 - MEMBERS), 1)
        crps = mean_error - pair_sum / (MEMBERS * MEMBERS)
        _store_if_wanted(out, rows, _FIRST_SCORE, cells, cell, crps)
        fair_crps = mean_error - pair_sum / (MEMBERS * (MEMBERS - 1))
        _store_if_wanted(out, rows, _FIRST_SCORE + 1, cells, cell, fair_crps)
        rank = tl.sum((error < 0).to(tl.float32), 1)
        _store_if_wanted(out, rows, _FIRST_SCORE + 2, cells, cell, rank + nan_or_zero)
        ties = tl.sum((is_member & (error == 0)).to(tl.float32), 1)
        _store_if_wanted(out, rows, _FIRST_SCORE + 3, cells, cell, ties + nan_or_zero)
