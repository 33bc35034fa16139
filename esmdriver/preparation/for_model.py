"""Fields on a model's grid and at its times: a forcing cache, or a training set."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from esmdriver import hub
from esmdriver.clock import Calendar, Duration, Schedule
from esmdriver.component import Depth, Setup
from esmdriver.coupler.links import intervals
from esmdriver.coupler.reader import Reader, preferred
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.grids.shapes import Grid, named_grid
from esmdriver.namelist.prepare import PrepareSettings
from esmdriver.namelist.schema import CaseSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.preparation.product import Product, field_named, land_of, open_forcing, variable_from
from esmdriver.runtime.case import CaseOptions, build_case

Frames = Sequence[tuple[int, int]]


def cache_of_run(settings: CaseSettings) -> Product:
    """Returns each import that a run's model takes from a source, as the model receives it."""
    options = CaseOptions(ignore_directory=True, partial=True, commits=hub.commits_in_use())
    case = build_case(settings, Communicator(), options)
    hub.commits_in_use().update(case.commits)  # So that the workers read the same commits.
    wiring = case.forcing.wiring
    forced = [model for model in case.models.specs if wiring.source_links(model)]
    if len(forced) != 1:
        raise InputError(f"A cache serves one model, and {len(forced)} of this run's take forcing from a source.")
    (model,) = forced
    variables = []
    for link in wiring.source_links(model):
        steps = range(wiring.counts[model])
        bounds = sorted({interval for step in steps for interval in intervals(link.need, link.steps, step)})
        start, end = bounds[0]
        variables.append(variable_from(link.regridded, link.need.depth, bounds, is_mean=start < end))
    return Product(
        kind="cache",
        comment=f"Forcing as {model} receives it.",
        calendar=case.setup.calendar,
        grid=wiring.specs[model].grid,
        variables=variables,
        inputs={path: mark for reader in case.forcing.sources.values() for path, mark in reader.inputs.items()},
    )


def for_recipe(prepare: PrepareSettings, model: Any) -> Product:
    """Returns a training set for a trainable model, or with no `states` a cache of its forcing.

    `model` is its recipe, which has a `grid`, a `frame`, `fields`, `depth`, `forcing` and `forcing_time`.
    """
    setup = Setup(Calendar(prepare.calendar), *prepare.times)
    grid = named_grid(model.grid)
    frames = _frames(prepare, model, setup)

    readers = [Reader(source, setup) for source in prepare.states]
    variables = []
    needs_forcing = np.ones(grid.cells, bool)
    if readers:
        needs_forcing = np.zeros(grid.cells, bool)
        is_mean = prepare.time == "mean"
        for name in model.fields:
            state, depth = _state(name, readers, model, grid, frames, is_mean)
            is_marine = state.source_field.field.marine
            variables.append(variable_from(state, depth, frames, is_mean=is_mean, is_state=is_marine))
            needs_forcing |= ~land_of(state).reshape(-1, grid.cells)[0] if is_marine else True
        for reader in readers:
            reader.require_used("prepare.states")

    if model.forcing or not prepare.states:
        reader, source_fields = open_forcing(prepare, setup, model.forcing)
        readers.append(reader)
        is_mean = model.forcing_time != "middle"
        middles = [(start + end) // 2 for start, end in frames]
        bounds = frames if is_mean else [(middle, middle) for middle in middles]
        for source_field in source_fields:
            regridded = RegriddedField(source_field, grid, needs_forcing, source_field.depth, *bounds[0])
            variables.append(variable_from(regridded, source_field.depth, bounds, is_mean=is_mean))

    paths = [reader.settings.resolved().get("path", ["?"])[0] for reader in readers]
    origins = dict.fromkeys("/".join(path.split("/")[-2 if "*" in path else -1 :]) for path in paths)
    return Product(
        kind="training" if prepare.states else "cache",
        comment=f"Prepared from {', '.join(origins)}.",
        calendar=setup.calendar,
        grid=grid,
        variables=variables,
        inputs={path: mark for reader in readers for path, mark in reader.inputs.items()},
    )


def finest_spacing(prepare: PrepareSettings, model: Any) -> Duration:
    """Returns the shortest time between records that divides the model's frame, and that every source resolves."""
    setup = Setup(Calendar(prepare.calendar), *prepare.times)
    _frames(prepare, model, setup)  # It refuses a period that is too short, before any file is opened.
    readers = [Reader(source, setup) for source in prepare.states]
    states = [_source_of(name, readers).series for name in model.fields]
    forcing = [found.series for found in open_forcing(prepare, setup, model.forcing)[1]] if model.forcing else []
    # Monthly forcing and climatologies are smooth paths, which serve any time.
    limiting = [*states, *(series for series in forcing if series.dated and not series.monthly)]
    if model.frame.months or model.forcing_time == "middle" or any(len(series.bounds) < 2 for series in limiting):
        return model.frame
    seconds = math.lcm(*(int(np.median(np.diff(series.bounds[:, 1]))) for series in limiting))
    return model.frame if model.frame.seconds % seconds else Duration(seconds=seconds)


def _frames(prepare: PrepareSettings, model: Any, setup: Setup) -> Frames:
    """Returns the start and the end of each record in the period."""
    every = prepare.every or model.frame
    if every != model.frame:
        if every.months or model.frame.months or model.frame.seconds % every.seconds:
            raise InputError(f"prepare.every: {every} does not divide the model's frame of {model.frame}.")
        if model.forcing and model.forcing_time == "middle":
            raise InputError("prepare.every: records that are shorter than a frame need 'model.forcing_time: mean'.")
    schedule = Schedule(setup.calendar, setup.start, every)
    frames = [(schedule.tick(k), schedule.tick(k + 1)) for k in range(schedule.index(setup.stop))]
    whole_frames = Schedule(setup.calendar, setup.start, model.frame).index(setup.stop)
    if not whole_frames:
        raise InputError(f"prepare: there is no whole frame of {model.frame} between start and stop.")
    if prepare.states and whole_frames < 2:
        raise InputError(
            f"prepare: a training set needs at least two frames of {model.frame}, and there is only one between "
            f"{prepare.start} and {prepare.stop}. Give it a longer period."
        )
    return frames


def _source_of(name: str, readers: Sequence[Reader]) -> SourceField:
    field = field_named(name, readers)
    source_field = next(filter(None, (reader.source_field(field) for reader in preferred(readers, field))), None)
    if source_field is None:
        raise InputError(f"None of the sources under prepare.states has {name}.")
    return source_field


def _state(
    name: str, readers: Sequence[Reader], model: Any, grid: Grid, frames: Frames, is_mean: bool
) -> tuple[RegriddedField, Depth]:
    """Returns one field of the states, from the first source that has it, and its levels."""
    source_field = _source_of(name, readers)
    if source_field.series.question and not is_mean:
        raise InputError(source_field.series.question)
    depth = tuple(model.depth or source_field.depth) if source_field.depth else None
    start, end = frames[0]
    needed = np.zeros(grid.cells, bool)
    first = start if is_mean else end
    return RegriddedField(source_field, grid, needed, depth, first, end, fill=not source_field.field.marine), depth
