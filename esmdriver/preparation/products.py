"""What `prepare` can make. A product is a set of variables on one grid, each a function of its record's number."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Calendar, Schedule
from esmdriver.component import Depth, Setup
from esmdriver.coupler.edits import Change, require_effect
from esmdriver.coupler.links import intervals
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, Field, field_of
from esmdriver.grids.shapes import Grid, Healpix, LatLon, named_grid
from esmdriver.namelist.prepare import PrepareSettings
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.runtime.case import CaseOptions, build_case
from esmkernels.statistics import statistics

BLOCK = 16  # Records in a task.
NEIGHBOURS = 5  # The days on each side that a daily quantile pools, as in Hobday et al. (2016).


@dataclass(frozen=True)
class Column:
    field: Field
    depth: Depth
    members: int
    bounds: np.ndarray  # [record, 2]
    mean: bool
    make: Callable[[range], Iterator[Tensor]]  # Some records, each as (member, [depth,] cell).
    blocks: list[range]


@dataclass(frozen=True)
class Product:
    kind: str
    comment: str
    calendar: Calendar
    grid: Grid
    columns: list[Column]
    inputs: dict[str, str]


def build(settings: CaseSettings | TrainingSettings) -> Product:
    if isinstance(settings, CaseSettings):
        return _cache_of_run(settings)
    assert settings.prepare
    if settings.prepare.climatology:
        return _climatology(settings.prepare)
    if settings.model is None:
        raise InputError(
            "prepare needs a 'model' to make a training set or cache for, or 'climatology: daily' or 'monthly'."
        )
    return _for_model(settings.prepare, settings.model)


def _column(
    regridded: RegriddedField, depth: Depth, bounds: Sequence[Sequence[int]], mean: bool, masked: bool = False
) -> Column:
    source_field, times = regridded.source_field, np.array(bounds)
    if problem := source_field.lack(times[0, 0 if mean else 1], times[-1, 1]):
        raise InputError(f"{problem}. Prepare only the dates that the data cover.")
    regridded.probe(times[-1, 0 if mean else 1], times[-1, 1])
    land = torch.tensor(regridded.remapping.wet_share < 0.5 if masked else False)

    def make(records: range) -> Iterator[Tensor]:
        # A state is read as an initial state is, with nothing from later months.
        smooth = not (masked and source_field.series.dated)
        return (
            regridded.read(t0 if mean else t1, t1, smooth).masked_fill(land, torch.nan)
            for t0, t1 in times[records].tolist()
        )

    blocks = [range(first, min(first + BLOCK, len(times))) for first in range(0, len(times), BLOCK)]
    return Column(source_field.field, depth, source_field.series.members, times, mean, make, blocks)


def _cache_of_run(settings: CaseSettings) -> Product:
    case = build_case(settings, Communicator(), CaseOptions(ignore_directory=True, partial=True))
    links = {name: found for name in case.models.specs if (found := case.forcing.wiring.source_links(name))}
    if len(links) != 1:
        raise InputError(f"A cache serves one model, and {len(links)} of this run's take forcing from a source.")
    (name, forcing), columns = links.popitem(), []
    for link in forcing:
        times = sorted(
            {
                interval
                for index in range(case.forcing.wiring.counts[name])
                for interval in intervals(link.need, link.steps, index)
            }
        )
        columns.append(_column(link.regridded, link.need.depth, times, times[0][0] < times[0][1]))
    inputs = {path: mark for reader in case.forcing.sources.values() for path, mark in reader.inputs.items()}
    return Product(
        "cache",
        f"Forcing as {name} receives it.",
        case.setup.calendar,
        case.forcing.wiring.specs[name].grid,
        columns,
        inputs,
    )


def _forcing(prepare: PrepareSettings, setup: Setup, names: Sequence[str] | None) -> tuple[Reader, list[SourceField]]:
    """With no names, every atmospheric field that the source has."""
    if prepare.forcing is None:
        raise InputError("prepare.forcing: this key is required.")
    reader, changes = (
        Reader(prepare.forcing, setup),
        [Change(k, edit, setup.calendar) for k, edit in enumerate(prepare.edits)],
    )
    forcing = [change for change in changes if change.edit.target == "forcing"]
    source_fields = {
        name: reader.source_field(field_of(name), forcing)
        for name in names or [f.name for f in FIELDS.values() if not f.marine]
    }
    if (names and (missing := [name for name in names if not source_fields[name]])) or not any(source_fields.values()):
        raise InputError(
            f"prepare.forcing has no {missing[0] if names else 'known field'}. "
            "Name it under 'variables', or give a 'fallback'."
        )
    require_effect(changes, setup.start, setup.stop)
    reader.require_known({*FIELDS, *source_fields})
    reader.require_used("prepare.forcing")
    return reader, [source_field for source_field in source_fields.values() if source_field]


def _for_model(prepare: PrepareSettings, model: Any) -> Product:
    """A trainable model's recipe has a `grid`, a `frame`, `fields`, `depth`, `forcing` and `forcing_time`."""
    setup, grid = Setup(Calendar(prepare.calendar), *prepare.times), named_grid(model.grid)
    frames = Schedule(setup.calendar, setup.start, model.frame)
    bounds = [(frames.tick(k), frames.tick(k + 1)) for k in range(frames.index(setup.stop))]
    if not bounds:
        raise InputError(f"prepare: there is no whole frame of {model.frame} between start and stop.")
    if prepare.states and len(bounds) < 2:
        raise InputError(
            f"prepare: a training set needs at least two frames of {model.frame}, and there is only one between "
            f"{prepare.start} and {prepare.stop}. Give it a longer period."
        )
    readers, columns, mean = [Reader(source, setup) for source in prepare.states], [], prepare.time == "mean"
    for name in model.fields if readers else []:
        if not (
            source_field := next(
                (source_field for reader in readers if (source_field := reader.source_field(field_of(name)))), None
            )
        ):
            raise InputError(f"None of the sources under prepare.states has {name}.")
        if source_field.series.question and not mean:
            raise InputError(source_field.series.question)
        depth = source_field.depth and tuple(model.depth or source_field.depth)
        regridded = RegriddedField(
            source_field, grid, np.zeros(grid.cells, bool), depth, bounds[0][not mean], bounds[0][1]
        )
        columns.append(_column(regridded, depth, bounds, mean, masked=source_field.field.marine))
    for reader in readers:
        reader.require_used("prepare.states")
    sea = np.any([next(column.make(range(1))).isfinite().reshape(-1, grid.cells)[0].numpy() for column in columns], 0)
    kind, needed = ("training", sea) if readers else ("cache", np.ones(grid.cells, bool))
    if model.forcing or not readers:
        reader, source_fields = _forcing(prepare, setup, model.forcing)
        middle = model.forcing_time == "middle"
        times = [((t0 + t1) // 2,) * 2 if middle else (t0, t1) for t0, t1 in bounds]
        for source_field in source_fields:
            columns.append(
                _column(
                    RegriddedField(source_field, grid, needed, source_field.depth, *times[0]),
                    source_field.depth,
                    times,
                    not middle,
                )
            )
        readers.append(reader)
    origins = ", ".join(
        dict.fromkeys(reader.settings.resolved().get("path", ["?"])[0].rpartition("/")[2] for reader in readers)
    )
    inputs = {path: mark for source in readers for path, mark in source.inputs.items()}
    return Product(kind, f"Prepared from {origins}.", setup.calendar, grid, columns, inputs)


def _climatology(prepare: PrepareSettings) -> Product:
    """Each day or month is the mean over the years that hold all of it. A daily one has no 29 February."""
    setup = Setup(calendar := Calendar(prepare.calendar), *prepare.times)
    reader, source_fields = _forcing(prepare, setup, prepare.fields)
    grid = named_grid(prepare.grid) if prepare.grid else source_fields[0].series.grid
    if not prepare.grid and (
        not isinstance(grid, LatLon | Healpix)
        or any(source_field.series.grid != grid for source_field in source_fields)
    ):
        raise InputError("prepare.grid is needed, because the fields are not all on one lat-lon or HEALPix grid.")
    own, daily = Calendar("360_day" if calendar.name == "360_day" else "noleap"), prepare.climatology == "daily"
    edges = [own.month_start(month) for month in range(12 * 2001, 12 * 2002 + 1)]
    slots = [[(t, t + DAY) for t in range(a, b, DAY)] if daily else [(a, b)] for a, b in itertools.pairwise(edges)]
    firsts = np.cumsum([0, *map(len, slots)]).tolist()
    blocks = {range(first, last): month for month, (first, last) in enumerate(itertools.pairwise(firsts))}
    years = range(calendar.date(setup.start).year, calendar.date(setup.stop).year + 1)

    def occurrences(block: range) -> Iterator[tuple[int, int, int]]:
        """Each slot of a month in each year, in time order."""
        for month in (12 * year + blocks[block] for year in years):
            start, end = calendar.month_start(month), calendar.month_start(month + 1)
            for k in range(len(block)):
                t0, t1 = (start + k * DAY, start + (k + 1) * DAY) if daily else (start, end)
                if setup.start <= t0 and t1 <= setup.stop:
                    yield k, t0, t1

    if any(len({k for k, *_ in occurrences(block)}) < len(block) for block in blocks):
        raise InputError(f"prepare: a climatology needs a whole year, and {prepare.start} to {prepare.stop} is less.")

    def column(source_field: SourceField) -> Column:
        if prepare.quantile and daily and source_field.series.monthly:
            raise InputError(
                f"prepare: {source_field.origin} holds monthly means of {source_field.field.name}, which vary less "
                "than days do, so a daily quantile of them would be passed too often. Use a source of daily data."
            )
        regridded = RegriddedField(source_field, grid, np.zeros(grid.cells, bool), source_field.depth, setup.start)
        base = _column(regridded, source_field.depth, [(setup.start, setup.stop)], True)
        outside = torch.tensor(regridded.remapping.wet_share <= 0)

        def make(block: range) -> Iterator[Tensor]:
            sums: dict[int, Tensor] = {}
            counts = [0] * len(block)
            for k, t0, t1 in occurrences(block):
                sums[k], counts[k] = regridded.read(t0, t1).double() + sums.get(k, 0), counts[k] + 1
            return ((sums[k] / count).float().masked_fill(outside, torch.nan) for k, count in enumerate(counts))

        def make_quantile(block: range) -> Iterator[Tensor]:
            read, name = cache(regridded.read), f"q{100 * (prepare.quantile or 0):.6f}"
            around = range(-NEIGHBOURS * DAY * daily, NEIGHBOURS * DAY * daily + 1, DAY)
            for slot in range(len(block)):
                times = [(t0 + n, t1 + n) for k, t0, t1 in occurrences(block) if k == slot for n in around]
                pooled = torch.stack([read(t0, t1) for t0, t1 in times if setup.start <= t0 and t1 <= setup.stop])
                yield statistics(pooled, [name])[name].masked_fill(outside, torch.nan)

        maker = make_quantile if prepare.quantile else make
        return replace(base, bounds=np.concatenate(slots), make=maker, blocks=list(blocks))

    kind = f"{prepare.quantile:g} quantile" if prepare.quantile else "climatology"
    comment = (
        f"The {prepare.climatology} {kind} of {source_fields[0].series.origin}, {prepare.start} to {prepare.stop}."
    )
    return Product(
        "climatology", comment, own, grid, [column(source_field) for source_field in source_fields], reader.inputs
    )
