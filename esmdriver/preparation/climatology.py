"""A climatology: each day's or month's mean, or quantile, over the years that hold all of it."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.grids.shapes import Grid, Healpix, LatLon, named_grid
from esmdriver.namelist.prepare import PrepareSettings
from esmdriver.preparation.product import Product, Variable, open_forcing, variable_from
from esmdriver.timerule import combine
from esmkernels.statistics import statistics

NEIGHBOURS = 5  # The days on each side that a daily quantile pools, as in Hobday et al. (2016).
SMOOTHING = 15  # The days on each side in the running mean of a smooth climatology, as there too.
NOMINAL_YEAR = 2001  # The records are dated in it.


def climatology(prepare: PrepareSettings) -> Product:
    """Returns the climatology that the section `prepare` describes. A daily one has no 29 February."""
    setup = Setup(Calendar(prepare.calendar), *prepare.times)
    reader, source_fields = open_forcing(prepare, setup, prepare.fields)
    grid = named_grid(prepare.grid) if prepare.grid else _common_grid(source_fields)
    year = _Year(setup, daily=prepare.climatology == "daily")
    if not year.is_covered:
        raise InputError(f"prepare: a climatology needs a whole year, and {prepare.start} to {prepare.stop} is less.")
    kind = f"{prepare.quantile:g} quantile" if prepare.quantile else "climatology"
    origin = source_fields[0].origin
    return Product(
        kind="climatology",
        comment=f"The {prepare.climatology} {kind} of {origin}, {prepare.start} to {prepare.stop}.",
        calendar=year.calendar,
        grid=grid,
        variables=[_variable(source_field, grid, year, prepare) for source_field in source_fields],
        inputs=reader.inputs,
    )


def _common_grid(source_fields: Sequence[SourceField]) -> Grid:
    grid = source_fields[0].series.grid
    if not isinstance(grid, LatLon | Healpix) or any(other.series.grid != grid for other in source_fields):
        raise InputError("prepare.grid is needed, because the fields are not all on one lat-lon or HEALPix grid.")
    return grid


class _Year:
    """The records of a climatology, in one block for each month, and their dates in the years of a period."""

    def __init__(self, setup: Setup, daily: bool) -> None:
        self.setup = setup
        self.daily = daily
        self.calendar = Calendar("360_day" if setup.calendar.name == "360_day" else "noleap")
        self.bounds: list[tuple[int, int]] = []
        self.blocks: list[range] = []
        edges = [self.calendar.month_start(12 * NOMINAL_YEAR + month) for month in range(13)]
        for start, end in itertools.pairwise(edges):
            records = [(day, day + DAY) for day in range(start, end, DAY)] if daily else [(start, end)]
            self.blocks.append(range(len(self.bounds), len(self.bounds) + len(records)))
            self.bounds += records

    @property
    def is_covered(self) -> bool:
        """Whether every record occurs in the period."""
        return all(len({place for place, _, _ in self.occurrences(block)}) == len(block) for block in self.blocks)

    def holds(self, t0: int, t1: int) -> bool:
        """Returns whether an interval lies within the period."""
        return self.setup.start <= t0 and t1 <= self.setup.stop

    def occurrences(self, block: range) -> Iterator[tuple[int, int, int]]:
        """Yields each record's place in its block, with its start and end in each year, in the order of time."""
        calendar = self.setup.calendar
        month = self.blocks.index(block)
        for year in range(calendar.date(self.setup.start).year, calendar.date(self.setup.stop).year + 1):
            start = calendar.month_start(12 * year + month)
            for place in range(len(block)):
                t0 = start + place * DAY
                t1 = t0 + DAY if self.daily else calendar.month_start(12 * year + month + 1)
                if self.holds(t0, t1):
                    yield place, t0, t1

    def dates_of(self, record: int) -> list[tuple[int, int]]:
        """Returns a record's start and end in each year. The records go round, so that -1 is the last."""
        record %= len(self.bounds)
        block = next(block for block in self.blocks if record in block)
        return [(t0, t1) for place, t0, t1 in self.occurrences(block) if place == record - block.start]


def _variable(source_field: SourceField, grid: Grid, year: _Year, prepare: PrepareSettings) -> Variable:
    quantile = prepare.quantile
    if quantile and year.daily and source_field.series.monthly:
        raise InputError(
            f"prepare: {source_field.origin} holds monthly means of {source_field.field.name}, which vary less "
            "than days do, so a daily quantile of them would be passed too often. Use a source of daily data."
        )
    setup = year.setup
    regridded = RegriddedField(source_field, grid, np.zeros(grid.cells, bool), source_field.depth, setup.start)
    whole_period = variable_from(regridded, source_field.depth, [(setup.start, setup.stop)], is_mean=True)
    outside = torch.tensor(regridded.remapping.wet_share <= 0)

    def compute(block: range) -> Iterator[Tensor]:
        statistic = f"q{100 * quantile:.6f}" if quantile else "mean"
        if prepare.smooth:
            around = range(block.start - SMOOTHING, block.stop + SMOOTHING)
            records = _running_means(_pooled(regridded, year, around, statistic))
        else:
            records = _pooled(regridded, year, block, statistic) if quantile else _means(regridded, year, block)
        return (values.masked_fill(outside, torch.nan) for values in records)

    return replace(
        whole_period,
        bounds=np.array(year.bounds),
        compute=compute,
        blocks=year.blocks,
        read_with=source_field.field.name,
        source_times=None,
    )


def _means(regridded: RegriddedField, year: _Year, block: range) -> Iterator[Tensor]:
    sums: dict[int, Tensor] = {}
    counts = [0] * len(block)
    for place, t0, t1 in year.occurrences(block):
        sums[place] = regridded.read(t0, t1).double() + sums.get(place, 0)
        counts[place] += 1
    for place, count in enumerate(counts):
        yield (sums[place] / count).float()


def _pooled(regridded: RegriddedField, year: _Year, records: range, statistic: str) -> Iterator[Tensor]:
    """Yields a statistic of each record over the years, and for a day also over the days around it."""
    offsets = [days * DAY for days in range(-NEIGHBOURS, NEIGHBOURS + 1)] if year.daily else [0]
    years = len(year.dates_of(records[0])) + 1
    read = lru_cache((len(offsets) + 2) * years)(regridded.read)
    for record in records:
        windows = [(t0 + offset, t1 + offset) for t0, t1 in year.dates_of(record) for offset in offsets]
        pooled = torch.stack([read(*window) for window in windows if year.holds(*window)])
        yield statistics(pooled, [statistic])[statistic]


def _running_means(days: Iterable[Tensor]) -> Iterator[Tensor]:
    window: deque[Tensor] = deque(maxlen=2 * SMOOTHING + 1)
    for day in days:
        window.append(day)
        if len(window) == window.maxlen:
            yield combine((values, 1.0) for values in window)
