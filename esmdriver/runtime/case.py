"""A namelist made ready to run: components built, wired and checked, with nothing written yet."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from esmdriver import registry
from esmdriver.clock import Calendar, Schedule
from esmdriver.component import Model, Setup
from esmdriver.coupler.edits import Change, require_effect
from esmdriver.coupler.effects import Effect, measure_effects
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import intervals
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS
from esmdriver.history.stream import Stream
from esmdriver.namelist import schema
from esmdriver.namelist.values import ComponentSettings, SourceSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.devices import pick_device
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir import fingerprints, restart
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings
from esmdriver.runtime import limits
from esmdriver.runtime.branch import Control
from esmdriver.runtime.kernels import continued_choice, try_kernels, using_kernels
from esmdriver.sources.archive import releasing_files
from esmdriver.sources.files import find
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")

Builder = Callable[[ComponentSettings, Setup], Model]

# The keys that may differ from leg to leg.
FREE = (
    "run.directory",
    "run.description",
    "run.stop",
    "run.branch.from",
    "restart",
    "compute.device",
    "compute.processes",
    "compute.walltime",
    "compute.scheduler",
    "prepare",
)


def _inputs_of(readers: Iterable[Reader]) -> dict[str, str]:
    """The users' files, each with its fingerprint."""
    found = {path: mark for reader in readers for path, mark in reader.inputs.items()}
    return {path: mark for path, mark in found.items() if not path.startswith(registry.BUILTIN)}


class Case:
    def __init__(
        self,
        settings: schema.CaseSettings,
        communicator: Communicator,
        existing: bool = True,
        build: Builder = registry.build,
        whole: bool = True,
        elsewhere: bool = False,
        like: str | None = None,
    ) -> None:
        """With `existing=False`, whatever is already in the run's directory and stores is of no concern.

        With `whole=False` it is only part of what its namelist describes, so an edit may begin after it stops.
        With `elsewhere`, it is to run on another machine, so this one's memory is no limit.
        A new run takes its precision and kernels from the run in the directory `like`, if one is given.
        """
        self.settings, self.communicator, self._elsewhere = settings, communicator, elsewhere
        self.directory = RunDirectory(settings.run.directory, settings.resolved())
        self.setup = setup = Setup(
            Calendar(settings.run.calendar),
            *settings.run.times,
            pick_device(settings.compute.device, communicator),
            settings.compute.precision,
        )
        if existing:
            self._require_same_run()
        else:
            self.directory.provenance = {}
        self.models: dict[str, Model] = {}
        self.precisions: dict[str, str] = {}  # In use, which on another device may not be those that it started with.
        self.effects: list[Effect] = []  # What each edit does, which `probe` measures.
        # A branch needs its control until it has a restart of its own.
        self.begun = existing and bool(restart.listed(self.directory.path / "restart"))
        new_branch = existing and settings.run.branch and not self.begun
        self.control = Control(settings) if new_branch else None
        origin = self.control.directory if self.control else self.directory
        if like and not origin.provenance:
            origin = RunDirectory(like, settings.resolved())
        self.kernels = continued_choice(settings.compute.kernels, origin.provenance, setup.device)
        with using_kernels(self.kernels):
            self._build(origin, existing, build, whole)

    def _build(self, origin: RunDirectory, existing: bool, build: Builder, whole: bool) -> None:
        """`origin` is the run whose numerics and weights this one keeps: itself, or one that it is to be like."""
        settings, setup, communicator = self.settings, self.setup, self.communicator
        self.numerics = dict(origin.provenance.get("numerics", {}))  # A run keeps those that it started with.
        for name, component in settings.components.items():
            if not isinstance(component, SourceSettings):
                if not self._elsewhere:
                    limits.require_room_for_grid(name, component)
                own = replace(setup, precision=self.numerics.get(name, {}).get("precision", setup.precision))
                model = self.models[name] = build(component, own)
                self.precisions[name] = model.spec.precision or own.plain_precision
                self.numerics.setdefault(name, {"precision": self.precisions[name], "batch": model.spec.batch})
        if not self.models:
            raise InputError("components: there is no model to run. Add one, such as 'ocean: {type: slab}'.")
        self.ensemble = Ensemble(
            settings.ensemble.members, max(entry["batch"] for entry in self.numerics.values()), communicator
        )
        self.ensemble.coupled = any(model.spec.coupled for model in self.models.values())
        changes = [Change(k, edit, setup.calendar) for k, edit in enumerate(settings.edits)]
        forcing, initial = ([c for c in changes if c.edit.target == target] for target in ("forcing", "initial"))
        specs = {name: model.spec for name, model in self.models.items()}
        self.tensor_bytes = limits.tensor_bytes(
            specs, settings.history.values(), len(self.ensemble.members), setup.device
        )
        if not self._elsewhere:
            cure = "Use fewer members or a coarser grid, or share the members among more machines or GPUs."
            limits.require_memory(self.tensor_bytes, setup.device, "The run", cure)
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
        # A run that has a restart no longer needs its initial state, whose files may be gone.
        self.initial = {
            name: InitialState(name, spec, initial, setup, settings.ensemble, self.ensemble)
            for name, spec in specs.items()
            if not self.begun
        }
        changes = forcing if self.begun else changes
        require_effect(
            changes, setup.start, setup.stop if whole and not self.directory.provenance else None, self.begun
        )
        for change in changes:
            change.require_sea(specs.values())
        if not self.begun:
            self._require_perturbable()
        self.streams = [
            Stream(name, stream, settings.diagnostics, self.wiring, setup, self.ensemble)
            for name, stream in settings.history.items()
        ]
        shown = {key for stream in settings.history.values() for key in (*stream.variables, *stream.indices)}
        if unused := [name for name in settings.diagnostics if name not in shown]:
            log.warning("No stream lists the diagnostic %s under 'variables' or 'indices'.", unused[0])
        self.stores = {name: self._store(name, stream.path) for name, stream in settings.history.items() if existing}
        if len(set(self.stores.values())) < len(self.stores):
            raise InputError("history: two streams have the same path. Give each its own.")
        self.weights = {path: mark for spec in specs.values() for path, mark in spec.inputs.items()}
        starting = [reader for state in self.initial.values() for reader in state.readers]
        of_output = [reader for stream in self.streams for reader in stream.readers]
        known = {*FIELDS, *(need.name for spec in specs.values() for need in (*spec.imports, *spec.initial))}
        for reader in (*self.sources.values(), *starting, *of_output):
            reader.require_known(known)
        if not origin.provenance:  # Work that has begun goes on as it began.
            for name, reader in self.sources.items():
                reader.require_used(f"components.{name}")
            for state in self.initial.values():
                state.require_used()
        placed: list[Any] = [*settings.edits, *settings.diagnostics.values(), *settings.history.values()]
        masks = find([part.region.mask for part in placed if part.region and part.region.mask])
        self.initial_inputs = _inputs_of(starting)
        # Unlike forcing, these cannot be told to have changed only where they have yet to be read.
        climatologies = _inputs_of(reader for reader in of_output if reader.settings.type == "climatology")
        self.fixed_inputs = fingerprints.in_full({file.location: file.fingerprint() for file in masks} | climatologies)
        self.inputs = _inputs_of([*self.sources.values(), *of_output]) | self.initial_inputs | self.fixed_inputs
        links = {f"{name}.{link.need.name}": link for name in specs for link in self.wiring.source_links(name)}
        self.fallbacks = {key: link.source_field.origin for key, link in links.items() if "fallback" in link.notes}
        origin.require_weights(self.weights)

    def probe(self) -> None:
        """Reads the initial states and the first and last record of forcing, to find bad data before any is written."""
        with using_kernels(self.kernels):
            for link in (link for state in self.initial.values() for link in state.links):
                link.gather(0)
            for name, count in self.wiring.counts.items():
                for link in self.wiring.source_links(name):
                    link.regridded.probe(*max(intervals(link.need, link.steps, count - 1)))
            self.effects = measure_effects(self.wiring, self.initial)

    def try_kernels(self) -> None:
        """Finds the kernels that fail here before anything is written, unless the run has already settled that."""
        if self.kernels.open or not self.directory.provenance:
            tracks = [track for stream in self.streams for track in stream.tracks]
            statistics = self.ensemble.coupled or any(track.statistics for track in tracks)
            with using_kernels(self.kernels):
                try_kernels(list(self.models.values()), statistics, self.setup.device)

    def _require_same_run(self) -> None:
        if not (before := earlier_settings(self.directory, self.settings, schema.load, FREE)):
            return
        if before.models != self.settings.models:
            raise InputError(
                f"{self.directory.path} was started with the models in the order {', '.join(before.models)}, "
                "which decides whose turn is first. Undo the change, or use a new directory."
            )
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
        cure = f"Move it away, or start a new run with another history.{name}.path."
        self.directory.require_own_store(name, path, cure, writing=True)
        return self.directory.store(name, path)


def checked(
    settings: schema.CaseSettings,
    build: Builder = registry.build,
    whole: bool = True,
    existing: bool = True,
    elsewhere: bool = False,
    like: str | None = None,
) -> Case:
    """The case, built and probed in this process alone, for commands that do not step it."""
    with single_threaded(), torch.no_grad(), releasing_files():
        case = Case(settings, Communicator(), existing, build, whole, elsewhere, like)
        case.probe()
    return case
