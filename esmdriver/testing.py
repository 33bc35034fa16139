"""`check_component`: tests that a component keeps the promises on which the driver's exactness rests."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from esmdriver import registry
from esmdriver.clock import Calendar, Schedule
from esmdriver.commands.verify import STEPS, first_difference
from esmdriver.component import Model, Setup, Source, Tensors
from esmdriver.errors import InputError, RunError
from esmdriver.fields import FIELDS
from esmdriver.namelist.schema import load_case
from esmdriver.namelist.values import ComponentSettings, SourceSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.results import Run
from esmdriver.runtime.case import CaseOptions
from esmdriver.runtime.leg import run_leg
from esmdriver.runtime.stopping import Stopper
from esmdriver.sources.archive import releasing_files
from esmdriver.step import Step

Component = str | Mapping[str, Any]

NAME = "tested"


def check_component(
    component: Component, forcing: Component = "climatology", start: str = "2001-01-01", calendar: str = "standard"
) -> None:
    """Tests a source or a model, and raises `AssertionError` with the first promise that it breaks.

    `component` and `forcing` are given as in a namelist.

    A model takes a few steps from `start` under `forcing`. Its shapes must be those that it declares. It must keep no
    state of its own, and change no tensor. A restart must change no bit. And unless it declares its members coupled,
    none may depend on another. A source must give well-formed records, whatever the order in which they are read.
    """
    with tempfile.TemporaryDirectory(prefix="esmdriver-check-") as folder:
        period = {"directory": folder, "start": start, "calendar": calendar}
        namelist = {"run": period | {"length": "1y"}, "components": {"forcing": forcing, NAME: component}}
        settings = load_case(namelist)
        tested = settings.components[NAME]
        setup = Setup(Calendar(settings.run.calendar), *settings.run.times)
        if isinstance(tested, SourceSettings):
            with releasing_files():
                _check_source(registry.build(tested, setup), registry.build(tested, setup))
        else:
            _check_model(settings.resolved(), registry.build(tested, setup), setup, Path(folder))


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _check_source(source: Source, fresh: Source) -> None:
    """`fresh` is a second instance, which reads the records in another order."""
    found = {field: series for field in FIELDS.values() if (series := source.series(field))}
    _require(found, f"The source has none of the fields {', '.join(FIELDS)}.")
    for field, series in found.items():
        bounds = series.bounds
        has_records = bounds.ndim == 2 and len(bounds)
        is_ordered = has_records and (np.diff(bounds.ravel()) >= 0).all() and (np.diff(bounds[:, 1]) > 0).all()
        _require(is_ordered, f"The records of {field.name} are not in the order of time, or they overlap.")

        levels = [len(series.depth)] if series.depth else []
        shape = (series.members, *levels, series.grid.cells)
        records = sorted({0, min(1, len(bounds) - 1), len(bounds) // 2, len(bounds) - 1})
        first_reading = {record: series.load(record).clone() for record in records}
        again = fresh.series(field)
        for record in reversed(records):
            got = first_reading[record]
            _require(
                (got.shape, got.dtype) == (shape, torch.float32),
                f"{field.name} must be float32 of the shape {shape}, and is {got.dtype} of {tuple(got.shape)}.",
            )
            is_same = again and all(_equal(got, own.load(record)) for own in (series, again))
            _require(is_same, f"Hidden state: a record of {field.name} depends on what was read before it.")


def _check_model(namelist: dict[str, Any], model: Model, setup: Setup, folder: Path) -> None:
    spec = model.spec
    steps = Schedule(setup.calendar, setup.start, spec.step)
    members = spec.batch + 2
    stream = {"component": NAME, "variables": [export.name for export in spec.exports], "members": True}
    namelist["history"] = {"exports": stream | {"every": str(spec.step), "time": "instant"}}

    def run(name: str, size: int, stops: list[int], watched: bool = False) -> Run:
        def build(settings: ComponentSettings, setup: Setup) -> Model:
            built = registry.build(settings, setup)
            is_tested = built.spec.exports and settings.resolved() == namelist["components"][NAME]
            return _Watched(built) if watched and is_tested else built

        for stop in stops:
            namelist["run"] |= {"directory": str(folder / name), "stop": setup.calendar.text(stop)}
            namelist["ensemble"]["members"] = size
            try:
                run_leg(load_case(namelist), Communicator(), Stopper(None, 0), CaseOptions(build=build))
            except InputError:
                raise
            except RunError as error:
                raise AssertionError(str(error)) from None
        return Run(folder / name)

    run("watched", members, [steps.tick(2)], watched=True)
    whole = run("whole", members, [steps.tick(STEPS)])
    difference = first_difference(whole, run("legs", members, [steps.tick(1), steps.tick(STEPS)]))
    _require(not difference, f"A restart changes the result: {difference}. Keep all that changes in the state.")
    if not spec.coupled:
        alone = run("few", 2, [steps.tick(STEPS)])["exports"]
        among_others = whole["exports"].isel(member=[0, 1])
        for name in (export.name for export in spec.exports):
            complaint = _DEPENDENT.format(f"{name} depends on the ensemble's size")
            _require(alone[name].equals(among_others[name]), complaint)


_DEPENDENT = "Members are not independent: {}. Compute through `step.map`, or declare `coupled=True` in the Spec."


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _copy(*mappings: Tensors) -> list[dict[str, torch.Tensor]]:
    return [{name: tensor.clone() for name, tensor in mapping.items()} for mapping in mappings]


def _changed(before: Any, after: Any) -> str | None:
    """The first name whose tensor differs, in two sequences of mappings."""
    pairs = ((name, tensor, new.get(name)) for old, new in zip(before, after) for name, tensor in old.items())
    return next((name for name, old, new in pairs if new is None or not _equal(old, new)), None)


class _Watched:
    """Repeats each step in ways that must not matter."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.spec = model.spec
        self.initialize = model.initialize

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        given = _copy(state, inputs)
        result = self._model.advance(state, inputs, step)
        kept = _copy(*result)
        name = _changed(given, (state, inputs))
        _require(not name, f"`advance` changes the tensor '{name}' that it is given.")
        # Every member but the first gets another state and other inputs.
        other = [
            {name: torch.cat([x[:1], x[1:] * 1.001 + 0.001]).to(x.dtype) for name, x in own.items()} for own in given
        ]
        disturbed = _copy(*self._model.advance(other[0], other[1], step))
        name = _changed(kept, result)
        _require(not name, f"`advance` changes the tensor '{name}' that it has returned before.")
        name = _changed(kept, self._model.advance(state, inputs, step))
        _require(
            not name,
            f"Hidden state: the same step gives another '{name}' the second time. "
            "Draw noise from `step.noise`, and keep all that changes in the state.",
        )
        name = _changed(kept[:1], self._model.advance(state, inputs, replace(step, wanted=frozenset()))[:1])
        _require(not name, f"The state '{name}' depends on which exports are wanted.")
        firsts = ([{name: x[:1] for name, x in own.items()} for own in mappings] for mappings in (kept, disturbed))
        name = None if self.spec.coupled else _changed(*firsts)
        _require(not name, _DEPENDENT.format(f"member 0's {name} depends on the others' states"))
        return result
