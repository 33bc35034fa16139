"""Makes a namelist ready to run: builds its components, wires them and checks them, and writes nothing."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from esmdriver import hub, registry
from esmdriver.clock import Calendar
from esmdriver.component import Model, Setup
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS
from esmdriver.history.stream import Stream, rules_of
from esmdriver.namelist.schema import CaseSettings, load
from esmdriver.namelist.values import ComponentSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.devices import pick_device
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir import restart
from esmdriver.rundir.directory import RunDirectory
from esmdriver.rundir.lifecycle import earlier_settings
from esmdriver.runtime import limits
from esmdriver.runtime.additions import added_keys, require_repeatable
from esmdriver.runtime.branch import Control
from esmdriver.runtime.forcing import Forcing
from esmdriver.runtime.inputs import Inputs, inputs_of
from esmdriver.runtime.kernels import continued_choice, try_kernels, using_kernels
from esmdriver.runtime.models import Builder, Models, build_models
from esmdriver.runtime.stepper import Stepper
from esmdriver.sources.archive import releasing_files
from esmkernels.backends import KernelChoice
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")

# The keys that may differ from leg to leg.
FREE_KEYS = (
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


@dataclass(frozen=True)
class CaseOptions:
    """How a case is built, where that differs from a plain `run`."""

    ignore_directory: bool = False  # Whatever is in the run's directory and stores is of no concern.
    partial: bool = False  # The run is only part of what its namelist describes, so an edit may begin after it stops.
    elsewhere: bool = False  # It is to run on another machine, so this one's memory is no limit.
    like: str | None = None  # The directory of a run whose precision and kernels a new run takes.
    campaign_id: str | None = None  # The identity of the campaign that it is a start of.
    commits: Mapping[str, str] = field(default_factory=dict)  # On the hub, for revisions that the run has yet to use.
    is_stepped: bool = False  # A script steps it, and may look at any of its fields.
    build: Builder = registry.build


@dataclass(frozen=True)
class Case:
    """The parts of a run, ready to step."""

    settings: CaseSettings
    setup: Setup
    directory: RunDirectory
    has_restart: bool
    control: Control | None  # A branch needs its control until it has a restart of its own.
    kernels: KernelChoice
    commits: hub.Commits  # Of all that it takes from the hub.
    models: Models
    ensemble: Ensemble
    forcing: Forcing
    streams: list[Stream]
    stream_rules: int  # The version of the rules that they follow.
    stores: dict[str, str]  # Where each stream is written.
    inputs: Inputs
    tensor_bytes: int  # An estimate of the memory that it needs.

    @property
    def stepper(self) -> Stepper:
        """What takes its models through their steps."""
        seed = self.settings.ensemble.seed
        return Stepper(self.setup, seed, self.models, self.forcing.wiring, self.ensemble, self.forcing.state_editors)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this block use the case's kernels and commits."""
        with using_kernels(self.kernels), hub.keeping(self.commits):
            yield

    def probe(self) -> None:
        """Reads enough of the inputs to find bad data before anything is written."""
        with self.in_use():
            self.forcing.probe()
            self._probe_edited_states()

    def _probe_edited_states(self) -> None:
        """Makes the first state of each model that edits act on, since only that shows which fields it holds."""
        alone = Ensemble(len(self.ensemble.members), 1, Communicator())
        stepper = replace(self.stepper, ensemble=alone, state_editors={})
        for name, editor in self.forcing.state_editors.items():
            if name in self.forcing.initial:
                step = stepper.step(name, -1)
                state, _ = stepper.initialize(name, self.forcing.initial[name].read(), step)
                editor.probe(state, step)

    def same_model(self, component: ComponentSettings, _: Setup) -> Model:
        """Returns the model with these settings that is already built, for another case of the same run."""
        name = next(name for name in self.settings.models if self.settings.components[name] == component)
        return self.models.instances[name]

    def try_kernels(self) -> None:
        """Finds the kernels that fail here before anything is written, unless the run has already settled that."""
        if self.directory.provenance and not self.kernels.may_fall_back:
            return
        has_statistics = any(track.statistics for stream in self.streams for track in stream.tracks)
        with self.in_use():
            models = list(self.models.instances.values())
            try_kernels(models, has_statistics or self.ensemble.coupled, self.setup.device)


def build_case(settings: CaseSettings, communicator: Communicator, options: CaseOptions) -> Case:
    """Builds this process's part of a run. Raises `InputError` for whatever would keep it from starting."""
    device = pick_device(settings.compute.device, communicator)
    setup = Setup(Calendar(settings.run.calendar), *settings.run.times, device, settings.compute.precision)
    directory = _open_directory(settings, options)
    has_restart = not options.ignore_directory and bool(restart.listed(directory.path / "restart"))
    is_new_branch = settings.run.branch and not has_restart and not options.ignore_directory
    control = Control(settings) if is_new_branch else None
    precedent = _precedent(settings, directory, control, options.like)

    kernels = continued_choice(settings.compute.kernels, precedent.provenance, device)
    commits = {**options.commits, **precedent.provenance.get("commits", {})}
    with using_kernels(kernels), hub.keeping(commits):
        if not options.elsewhere:
            limits.require_room_for_grids(settings)
        models = build_models(settings, setup, precedent.provenance, options.build)
        for location in filter(hub.is_on_hub, models.weights):  # Also those that a model has loaded by its own means.
            hub.commit_of(location)
        ensemble = Ensemble(settings.ensemble.members, models.largest_batch, communicator)
        ensemble.coupled = any(spec.coupled for spec in models.specs.values())
        tensor_bytes = limits.tensor_bytes(models.specs, settings.history.values(), len(ensemble.members), device)
        if not options.elsewhere:
            limits.require_room_for_run(tensor_bytes, device)

        forcing = Forcing(settings, models.instances, setup, ensemble, has_restart)
        forcing.require_effective_edits(before_the_stop=not options.partial and not directory.provenance)
        stream_rules = rules_of(precedent.provenance)
        streams = _build_streams(settings, forcing, setup, ensemble, stream_rules)
        stores = {} if options.ignore_directory else _own_stores(settings, directory)
        _require_known_fields(forcing, streams)
        if not precedent.provenance:  # Work that has begun goes on as it began.
            forcing.require_used()
        inputs = inputs_of(settings, forcing, streams)
    precedent.require_weights(models.weights)

    return Case(
        settings=settings,
        setup=setup,
        directory=directory,
        has_restart=has_restart,
        control=control,
        kernels=kernels,
        commits=commits,
        models=models,
        ensemble=ensemble,
        forcing=forcing,
        streams=streams,
        stream_rules=stream_rules,
        stores=stores,
        inputs=inputs,
        tensor_bytes=tensor_bytes,
    )


def checked_case(settings: CaseSettings, options: CaseOptions) -> Case:
    """Builds and probes a case in this process alone, for commands that do not step it."""
    with single_threaded(), torch.no_grad(), releasing_files():
        case = build_case(settings, Communicator(), options)
        case.probe()
    return case


def _open_directory(settings: CaseSettings, options: CaseOptions) -> RunDirectory:
    """Returns the run's directory, once it is known to be empty or to hold this same run."""
    directory = RunDirectory(settings.run.directory, settings.resolved())
    if options.ignore_directory:
        directory.provenance = {}
        return directory
    before = earlier_settings(directory, settings, load, FREE_KEYS, added_keys)
    if before is None:
        return directory
    if added := added_keys(before.resolved(), settings.resolved()):
        require_repeatable(directory, added)
    if before.models != settings.models:
        raise InputError(
            f"{directory.path} was started with the models in the order {', '.join(before.models)}, "
            "which decides whose turn is first. Undo the change, or use a new directory."
        )
    if settings.run.times[1] < before.run.times[1]:
        raise InputError(
            f"run.stop is {settings.run.stop}, and the run in {directory.path} goes on to "
            f"{before.run.stop}. A run can be extended but not shortened."
        )
    return directory


def _precedent(
    settings: CaseSettings, directory: RunDirectory, control: Control | None, like: str | None
) -> RunDirectory:
    """Returns the run whose numerics, kernels and weights this one keeps: its control, itself, or one to be like."""
    if control:
        return control.directory
    if like and not directory.provenance:
        return RunDirectory(like, settings.resolved())
    return directory


def _build_streams(
    settings: CaseSettings, forcing: Forcing, setup: Setup, ensemble: Ensemble, rules: int
) -> list[Stream]:
    streams = [
        Stream(name, stream, settings.diagnostics, forcing.wiring, setup, ensemble, rules)
        for name, stream in settings.history.items()
    ]
    listed = {name for stream in streams for name in stream.diagnostics}
    if unused := [name for name in settings.diagnostics if name not in listed]:
        log.warning("No stream lists the diagnostic %s under 'variables' or 'indices'.", unused[0])
    return streams


def _own_stores(settings: CaseSettings, directory: RunDirectory) -> dict[str, str]:
    """Returns where each stream is written, once it is known that the run may write there."""
    directory.require_own_folders()
    stores = {}
    for name, stream in settings.history.items():
        cure = f"Move it away, or start a new run with another history.{name}.path."
        directory.require_own_store(name, stream.path, cure, writing=True)
        stores[name] = directory.store(name, stream.path)
    if len(set(stores.values())) < len(stores):
        raise InputError("history: two streams have the same path. Give each its own.")
    return stores


def _require_known_fields(forcing: Forcing, streams: Sequence[Stream]) -> None:
    """Refuses a source whose keys name a field that neither the table nor any model has."""
    known = set(FIELDS)
    for spec in forcing.wiring.specs.values():
        known.update(need.name for need in (*spec.imports, *spec.initial))
    of_output = [reader for stream in streams for reader in stream.readers]
    for reader in (*forcing.sources.values(), *forcing.initial_readers, *of_output):
        reader.require_known(known)
