"""A namelist made ready to run: components built, wired and checked, with nothing written yet."""

import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from esmdriver import registry
from esmdriver.clock import Calendar
from esmdriver.component import Model, Setup
from esmdriver.coupler.edits import Change
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import intervals
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.wiring import Wiring
from esmdriver.ensemble import Ensemble
from esmdriver.errors import InputError
from esmdriver.history.store import attributes_of
from esmdriver.history.stream import Stream
from esmdriver.namelist import schema, text
from esmdriver.namelist.values import SourceSettings
from esmdriver.rundir import RunDirectory

# The keys that may differ from leg to leg.
FREE = (
    "run.directory",
    "run.description",
    "run.stop",
    "restart",
    "compute.device",
    "compute.processes",
    "compute.walltime",
)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise InputError(
            f"compute.device is {name}, and torch sees {torch.cuda.device_count()} GPUs. Use 'auto' or 'cpu'."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Case:
    def __init__(self, namelist: schema.Namelist, overrides: Iterable[str] = ()) -> None:
        self.settings = settings = schema.load(namelist, overrides)
        self.directory = RunDirectory(settings.run.directory)
        self.setup = setup = Setup(
            Calendar(settings.run.calendar),
            *settings.run.times,
            pick_device(settings.compute.device),
            settings.compute.precision,
        )
        self._require_same_run()
        self.ensemble = Ensemble(settings.ensemble.members)
        self.sources: dict[str, Reader] = {}
        self.models: dict[str, Model] = {}
        self.numerics = dict(self.directory.provenance.get("numerics", {}))  # A run keeps those that it started with.
        for name, component in settings.components.items():
            if isinstance(component, SourceSettings):
                self.sources[name] = Reader(component, setup)
                continue
            precision = self.numerics.get(name, {}).get("precision", setup.precision)
            model = self.models[name] = registry.component_class(component.type)(
                component, replace(setup, precision=precision)
            )
            self.numerics.setdefault(name, {"precision": model.spec.precision, "batch": model.spec.batch})
        if not self.models:
            raise InputError("components: there is no model to run. Add one, such as 'ocean: {type: slab}'.")
        changes = [Change(k, edit, setup.calendar) for k, edit in enumerate(settings.edits)]
        forcing, initial = ([c for c in changes if c.edit.target == target] for target in ("forcing", "initial"))
        specs = {name: model.spec for name, model in self.models.items()}
        self.wiring = Wiring(specs, self.sources, forcing, setup, self.ensemble)
        self.initial = {name: InitialState(name, spec, initial, setup, self.ensemble) for name, spec in specs.items()}
        self._require_effect(changes)
        self.streams = [
            Stream(name, stream, self.wiring, setup, self.ensemble) for name, stream in settings.history.items()
        ]
        self.stores = {name: self._store(name, stream.path) for name, stream in settings.history.items()}
        if len(set(self.stores.values())) < len(self.stores):
            raise InputError("history: two streams have the same path. Give each its own.")
        self.weights = {path: mark for spec in specs.values() for path, mark in spec.inputs.items()}
        readers = [*self.sources.values(), *(reader for state in self.initial.values() for reader in state.readers)]
        self.inputs = {path: mark for reader in readers for path, mark in reader.inputs.items()}
        for path, mark in self.directory.provenance.get("weights", {}).items():
            if self.weights.get(path) != mark:
                raise InputError(f"{path} has changed since the run started. Put it back, or use a new directory.")

    def probe(self) -> None:
        """Reads the initial states and the first and last record of forcing, to find bad data before any is written."""
        for name, count in self.wiring.counts.items():
            for link in self.initial[name].links:
                link.gather(0)
            for link in self.wiring.source_links(name):
                for interval in (
                    max(intervals(link.need, link.steps, count - 1)),
                    min(intervals(link.need, link.steps, 0)),
                ):
                    link.delivery.require_whole(link.feed.records(*interval)[-1])

    def _require_same_run(self) -> None:
        self.directory.require_free()
        if stored := self.directory.provenance.get("namelist"):
            if "run" not in stored:
                raise InputError(f"{self.directory.path} holds a training, not a run. Use a new directory.")
            before = schema.load(text.from_mapping(stored))
            self.directory.require_same(before.resolved(), self.settings.resolved(), FREE)
            if self.setup.stop < before.run.times[1]:
                raise InputError(
                    f"run.stop is {self.settings.run.stop}, and the run in {self.directory.path} goes on to "
                    f"{before.run.stop}. A run can be extended but not shortened."
                )

    def _require_effect(self, changes: list[Change]) -> None:
        for change in changes:
            if idle := [name for name in change.edit.fields if name not in change.reached]:
                what = "initial state" if change.edit.target == "initial" else "forcing from a source"
                raise InputError(f"{change.label} would change nothing: {idle[0]} is no part of any model's {what}.")
            if change.until <= self.setup.start:
                raise InputError(f"{change.label} would change nothing: it ends before the run starts.")

    def _store(self, name: str, path: str | None) -> str:
        location = path or str(self.directory.path / "history" / f"{name}.zarr")
        if path:
            attrs = attributes_of(location) if "://" in location or os.path.isdir(location) else None
            foreign = attrs and attrs.get("run_id") != self.directory.provenance.get("id", "")
            if foreign or (
                attrs is None and os.path.exists(location) and (os.path.isfile(location) or os.listdir(location))
            ):
                raise InputError(f"history.{name}.path: {location} holds data that are not this run's. Use a new path.")
        return location
