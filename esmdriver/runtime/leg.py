"""One leg of a run: from the start or a restart, to the stop or an interruption."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from typing import Any

import torch

from esmdriver import registry
from esmdriver.clock import DAY, YEAR
from esmdriver.coupler.effects import describe_effects
from esmdriver.errors import RunError, Stopped
from esmdriver.namelist.schema import CaseSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.lifecycle import recording_the_end
from esmdriver.runtime import input_checks, resumption
from esmdriver.runtime.case import Builder, Case
from esmdriver.runtime.forcing_notes import describe_changes
from esmdriver.runtime.kernels import close_choice, describe_kernels, log_failures, using_kernels
from esmdriver.runtime.simulation import Simulation
from esmdriver.runtime.stopping import Stopper
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.progress import progress
from esmdriver.utils.timing import Timers
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")


def run_leg(
    settings: CaseSettings,
    communicator: Communicator,
    stopper: Stopper,
    build: Builder = registry.build,
    whole: bool = True,
    like: str | None = None,
) -> None:
    """What each process does. Only the leader keeps the lock, the log and the provenance. See `Case` for the rest."""
    timers = Timers()
    with single_threaded(), torch.no_grad(), releasing_files(), ExitStack() as stack:
        if not communicator.is_root:
            log.disabled = True
            stack.callback(setattr, log, "disabled", False)
        with timers("setting up"):
            with communicator.together():
                case = Case(settings, communicator, build=build, whole=whole, like=like)
                if communicator.is_root:
                    case.probe()
                    stopper.mind_slurm()
                case.try_kernels()
            close_choice(case.kernels, communicator)
            with communicator.together():
                if communicator.is_root:
                    stack.enter_context(case.directory.claimed())
                complete = communicator.is_root and _is_complete(case)
            if communicator.broadcast(complete):
                log.info("The run in %s is already complete to %s.", case.directory.path, settings.run.stop)
                return
            with communicator.together():
                changed = input_checks.changes_ahead(case) if communicator.is_root else []
            simulation = stack.enter_context(closing(Simulation(case, timers)))
            began = time.monotonic()
            if found := resumption.find_restart(case):
                simulation.resume(*found, time.monotonic() - began)
            fresh = not found
            del found  # The restart's tensors go as the run moves on.
            with communicator.together(), using_kernels(case.kernels):
                if communicator.is_root:
                    _begin(case, simulation, changed)
        _leg(case, simulation, stopper, fresh)


def _is_complete(case: Case) -> bool:
    """Whether there is nothing left to do. Finished results must not pass for those of other inputs."""
    if not resumption.is_complete(case.settings):
        return False
    facts = input_checks.forcing_read(case.directory) or {"forcing_until": case.setup.stop}
    with using_kernels(case.kernels):
        input_checks.changed_inputs(case, case.directory.provenance, facts)
    return True


def _begin(case: Case, simulation: Simulation, changed: list[str]) -> None:
    """Records the leg, with the inputs that have `changed` since the last."""
    setup, directory, text = case.setup, case.directory, case.setup.calendar.text
    about, processes = {name: model.spec.about for name, model in case.models.items()}, case.communicator.size
    known = directory.provenance.get("inputs", {})
    starting = directory.provenance.get("initial_inputs", list(known)) if case.begun else list(case.initial_inputs)
    facts: dict[str, Any] = {
        "about": about,
        "numerics": case.numerics,
        "reference_kernels": sorted(case.kernels.avoided),
        "weights": case.weights,
        "inputs": {path: mark for path, mark in known.items() if path in starting} | case.inputs,
        "fixed_inputs": case.fixed_inputs,
        "initial_inputs": starting,
        "fallbacks": case.fallbacks,
        "old_edits_until": input_checks.old_edits_until(case, directory),
    }
    if not case.begun:
        facts["initial_checksums"] = input_checks.initial_checksums(case)
    leg = {
        "coupled": case.ensemble.coupled,
        "processes": processes,
        "precision": case.precisions,
        "start": text(min(simulation.time, setup.stop)),
        "changed_inputs": changed,
    }
    directory.begin_leg(case.settings.resolved(), setup.device, leg, **facts, samples=input_checks.sample_forcing(case))
    where = f"{setup.device.type}, in {processes} processes" if processes > 1 else setup.device
    log.info("Running %d members from %s to %s on %s.", case.ensemble.size, leg["start"], text(setup.stop), where)
    log_failures(case.kernels)
    log.debug("It uses %s.", describe_kernels(case.kernels.avoided))
    for name, words in about.items():
        log.info("%s, in %s: %s", name, case.precisions[name], words)
    for line in describe_changes(case.fallbacks, case.settings.resolved()["edits"]):
        log.info("%s", line)
    for line in describe_effects(case.effects):
        log.info("%s", line)
    if changed:
        log.warning(
            "These inputs have changed since the last leg, but not where the run has read them: %s.", ", ".join(changed)
        )


def _leg(case: Case, simulation: Simulation, stopper: Stopper, fresh: bool) -> None:
    setup, timers, text = case.setup, simulation.timers, case.setup.calendar.text
    first, began = min(simulation.time, setup.stop), time.monotonic()

    def standing() -> dict:
        now = min(simulation.time, setup.stop)
        speed = (now - first) / YEAR * DAY / (time.monotonic() - began)
        facts = {"end": text(now), "years_per_day": speed, "seconds": dict(timers.seconds)}
        facts["coupled"] = case.ensemble.coupled
        on_gpu = setup.device.type == "cuda"
        return facts | ({"gpu_bytes": torch.cuda.max_memory_reserved(setup.device)} if on_gpu else {})

    case.directory.news = standing
    try:
        with recording_the_end(
            case.directory, case.communicator.is_root, lambda: standing() | {"forcing_read": simulation.forcing_read}
        ):
            reason = _step(case, simulation, stopper, fresh)
            facts = standing()
            speed = f"{facts['years_per_day']:,.0f}"
            log.info("Reached %s in %.1f s: %s simulated years a day.", facts["end"], time.monotonic() - began, speed)
            log.debug("Time by part:\n%s", "\n".join(timers.table()))
            if reason:
                words = f"Stopped by {reason} at {facts['end']}, with a restart. Run the same command to continue."
                raise Stopped(words, reason)
    finally:
        case.directory.news = dict  # Or a cycle would keep the models, and their memory on the GPU, alive.


def _step(case: Case, simulation: Simulation, stopper: Stopper, fresh: bool) -> str | None:
    """Steps until the stop, or returns the reason for stopping before it. Either way, all output is then stored."""
    setup = case.setup

    def describe(now: float, rate: float) -> str:
        return f"{setup.calendar.text(int(now))}, {rate * DAY / YEAR:,.0f} years a day"

    first = min(simulation.time, setup.stop)
    try:
        with using_kernels(case.kernels):
            _prepare(case, simulation, fresh)
            stopper.start()
            with progress(first, setup.stop, describe, case.communicator.is_root) as bar:
                reason = simulation.run(lambda: _reason(simulation, stopper), bar)
        with simulation.timers("waiting for output"):
            simulation.restarts.wait()
    except RunError as error:
        with suppress(RunError):
            simulation.restarts.wait()
        if simulation.restarts.latest:
            error.args = (f"{error} The last good restart is of {simulation.restarts.latest}.",)
        raise
    return reason


def _reason(simulation: Simulation, stopper: Stopper) -> str | None:
    """Any process's reason to stop is everyone's. After a failed write, the save that follows raises its error."""
    own = "a failed write" if simulation.history.failing else stopper.reason(2 * simulation.restarts.seconds + 1)
    return simulation.case.communicator.first_not_none(own)


def _prepare(case: Case, simulation: Simulation, fresh: bool) -> None:
    with simulation.timers("setting up"):
        snapshot = case.control.departure(case) if fresh and case.control else None
        for name, count in (snapshot.facts["steps"] if snapshot else simulation.done).items():
            simulation.coupler.prefetch(name, count)
        run = case.settings.run
        attrs: dict[str, Any] = {"source": f"esmdriver {version('esmdriver')}", "run_id": case.directory.identity}
        attrs["leg_id"] = case.directory.leg_ids[-1] if case.communicator.is_root else None
        attrs |= {"start": run.start, **({"summary": run.description} if run.description else {})}
        changes = describe_changes(case.fallbacks, case.settings.resolved()["edits"])
        simulation.history.open(attrs | ({"forcing_changes": "\n".join(changes)} if changes else {}))
    if not fresh:
        return
    if case.control and snapshot:
        simulation.adopt(snapshot, {name: case.control.location(name) for name in case.stores})
        log.info("Branching from the control's restart of %s.", case.setup.calendar.text(simulation.time))
    else:
        with case.communicator.together():
            initial = {name: state.read() for name, state in case.initial.items()}
        simulation.initialize(initial)
        if case.control:
            case.control.require_same_start(case, simulation.states)
    simulation.save()
