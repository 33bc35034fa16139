"""A namelist made ready to run: components built, wired and checked, with nothing written yet."""

import os
from dataclasses import replace
from functools import partial

import torch

from esmdriver import registry
from esmdriver.clock import Calendar, Schedule
from esmdriver.component import Model, Setup
from esmdriver.coupler.edits import Change, require_effect
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import intervals
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.wiring import Wiring
from esmdriver.ensemble import Ensemble
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS
from esmdriver.history.store import attributes_of
from esmdriver.history.stream import Stream
from esmdriver.namelist import schema, text
from esmdriver.namelist.values import SourceSettings
from esmdriver.rundir import RunDirectory, require_same
from esmdriver.sources.archive import releasing_files
from esmdriver.sources.files import attempt
from esmdriver.team import Team
from esmkernels.threads import single_threaded

# The keys that may differ from leg to leg.
FREE = (
    "run.directory",
    "run.description",
    "run.stop",
    "restart",
    "compute.device",
    "compute.processes",
    "compute.walltime",
    "compute.scheduler",
    "prepare",
)


def pick_device(name: str, team: Team) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    # A launcher may show each process only its own GPU.
    own = torch.cuda.device_count() == 1 and (team.size == 1 or "SLURM_STEP_ID" in os.environ)
    index = int(name.partition(":")[2] or 0) + (0 if own else team.local_rank)
    if index >= torch.cuda.device_count():
        raise InputError(
            f"compute.device is {name}, and torch sees {torch.cuda.device_count()} GPUs. "
            "Each process needs one of its own; or use 'cpu'."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Case:
    def __init__(self, settings: schema.CaseSettings, team: Team, existing: bool = True) -> None:
        """With `existing=False`, whatever is already in the run's directory and stores is of no concern."""
        self.settings, self.team = settings, team
        self.directory = RunDirectory(settings.run.directory)
        self.setup = setup = Setup(
            Calendar(settings.run.calendar),
            *settings.run.times,
            pick_device(settings.compute.device, team),
            settings.compute.precision,
        )
        if existing:
            self._require_same_run()
        else:
            self.directory.provenance = {}
        self.models: dict[str, Model] = {}
        self.numerics = dict(self.directory.provenance.get("numerics", {}))  # A run keeps those that it started with.
        for name, component in settings.components.items():
            if not isinstance(component, SourceSettings):
                own = replace(setup, precision=self.numerics.get(name, {}).get("precision", setup.precision))
                model = self.models[name] = registry.component_class(component.type)(component, own)
                self.numerics.setdefault(name, {"precision": model.spec.precision, "batch": model.spec.batch})
        if not self.models:
            raise InputError("components: there is no model to run. Add one, such as 'ocean: {type: slab}'.")
        self.ensemble = Ensemble(
            settings.ensemble.members, max(entry["batch"] for entry in self.numerics.values()), team
        )
        changes = [Change(k, edit, setup.calendar) for k, edit in enumerate(settings.edits)]
        forcing, initial = ([c for c in changes if c.edit.target == target] for target in ("forcing", "initial"))
        specs = {name: model.spec for name, model in self.models.items()}
        needs = [
            intervals(need, Schedule(setup.calendar, setup.start, spec.step), 0)
            for spec in specs.values()
            for need in spec.imports
        ]
        reading = replace(setup, first_need=min((min(times)[0] for times in needs), default=None))
        self.sources = {
            name: Reader(c, reading) for name, c in settings.components.items() if isinstance(c, SourceSettings)
        }
        self.wiring = Wiring(specs, self.sources, forcing, setup, self.ensemble)
        self.initial = {
            name: InitialState(name, spec, initial, setup, settings.ensemble, self.ensemble)
            for name, spec in specs.items()
        }
        require_effect(changes, setup.start)
        self._require_perturbable()
        self.streams = [
            Stream(name, stream, self.wiring, setup, self.ensemble) for name, stream in settings.history.items()
        ]
        self.stores = {name: self._store(name, stream.path) for name, stream in settings.history.items() if existing}
        if len(set(self.stores.values())) < len(self.stores):
            raise InputError("history: two streams have the same path. Give each its own.")
        self.weights = {path: mark for spec in specs.values() for path, mark in spec.inputs.items()}
        readers = [*self.sources.values(), *(reader for state in self.initial.values() for reader in state.readers)]
        known = {*FIELDS, *(need.name for spec in specs.values() for need in (*spec.imports, *spec.initial))}
        for reader in readers:
            reader.require_known(known)
        self.inputs = {
            path: mark
            for reader in readers
            for path, mark in reader.inputs.items()
            if not path.startswith(registry.BUILTIN)
        }
        for path, mark in self.directory.provenance.get("weights", {}).items():
            if self.weights.get(path) != mark:
                raise InputError(f"{path} has changed since the run started. Put it back, or use a new directory.")

    def probe(self) -> None:
        """Reads the initial states and the first and last record of forcing, to find bad data before any is written."""
        for name, count in self.wiring.counts.items():
            for link in self.initial[name].links:
                link.gather(0)
            for link in self.wiring.source_links(name):
                link.delivery.probe(*max(intervals(link.need, link.steps, count - 1)))

    def _require_same_run(self) -> None:
        self.directory.require_free()
        if stored := self.directory.provenance.get("namelist"):
            if "run" not in stored:
                raise InputError(f"{self.directory.path} holds a training, not a run. Use a new directory.")
            before = schema.load(text.from_mapping(stored))
            require_same(self.directory.path, before.resolved(), self.settings.resolved(), FREE)
            if self.setup.stop < before.run.times[1]:
                raise InputError(
                    f"run.stop is {self.settings.run.stop}, and the run in {self.directory.path} goes on to "
                    f"{before.run.stop}. A run can be extended but not shortened."
                )

    def _require_perturbable(self) -> None:
        starting = {link.need.name for state in self.initial.values() for link in state.links}
        for number, entry in enumerate(self.settings.ensemble.perturb):
            if idle := [name for name in entry.fields if name not in starting]:
                raise InputError(
                    f"ensemble.perturb.{number}: no model starts from {idle[0]}. {suggest(idle[0], starting)}"
                )

    def _store(self, name: str, path: str | None) -> str:
        location = path or str(self.directory.path / "history" / f"{name}.zarr")
        if path:
            attrs = (
                attempt(location, partial(attributes_of, location))
                if "://" in location or os.path.isdir(location)
                else None
            )
            foreign = attrs and attrs.get("run_id") != self.directory.provenance.get("id", "")
            if foreign or (
                attrs is None and os.path.exists(location) and (os.path.isfile(location) or os.listdir(location))
            ):
                raise InputError(f"history.{name}.path: {location} holds data that are not this run's. Use a new path.")
        return location


def checked(settings: schema.CaseSettings) -> Case:
    """The case, built and probed in this process alone, for commands that do not step it."""
    with single_threaded(), torch.no_grad(), releasing_files():
        case = Case(settings, Team())
        case.probe()
    return case
