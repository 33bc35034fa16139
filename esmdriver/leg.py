"""One leg of a run: from the start or a restart, to the stop or an interruption."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version

import torch

from esmdriver import continuity, registry
from esmdriver.case import Builder, Case
from esmdriver.clock import DAY, YEAR
from esmdriver.errors import RunError, Stopped
from esmdriver.kernels import close_choice, describe_kernels, log_failures, using_kernels
from esmdriver.namelist.schema import CaseSettings
from esmdriver.progress import progress
from esmdriver.simulation import Simulation
from esmdriver.sources.archive import releasing_files
from esmdriver.stopping import Stopper
from esmdriver.team import Team
from esmdriver.timing import Timers
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")


def take_part(
    settings: CaseSettings, team: Team, stopper: Stopper, build: Builder = registry.build, whole: bool = True
) -> None:
    """What each process does. Only the leader keeps the lock, the log and the provenance. See `Case` for the rest."""
    timers = Timers()
    with single_threaded(), torch.no_grad(), releasing_files(), ExitStack() as stack:
        if not team.leads:
            log.disabled = True
            stack.callback(setattr, log, "disabled", False)
        with timers("setting up"):
            with team.together():
                case = Case(settings, team, build=build, whole=whole)
                if team.leads:
                    case.probe()
                    stopper.mind_slurm()
                case.try_kernels()
            close_choice(case.kernels, team)
            with team.together():
                if team.leads:
                    stack.enter_context(case.directory.claimed())
            simulation = stack.enter_context(closing(Simulation(case, timers)))
            fresh = not simulation.resume()
            with team.together():
                needed = team.leads and _begin(case, simulation)
        if team.share(needed):
            _leg(case, simulation, stopper, fresh)


def _begin(case: Case, simulation: Simulation) -> bool:
    """Records the leg, unless there is nothing left to do."""
    setup, directory, text = case.setup, case.directory, case.setup.calendar.text
    if simulation.finished == setup.stop and directory.provenance["legs"][-1]["outcome"] == "finished":
        log.info("The run in %s is already complete to %s.", directory.path, text(setup.stop))
        return False
    changed = continuity.changed_inputs(case, directory.provenance, simulation.consumed)
    if case.control:
        changed += continuity.changed_inputs(case, case.control.directory.provenance, setup.stop)
    about, processes = {name: model.spec.about for name, model in case.models.items()}, case.team.size
    facts = {
        "about": about,
        "numerics": case.numerics,
        "reference_kernels": sorted(case.kernels.avoided),
        "weights": case.weights,
        "inputs": case.inputs,
    }
    leg = {
        "coupled": case.ensemble.coupled,
        "processes": processes,
        "start": text(min(simulation.time, setup.stop)),
        "changed_inputs": changed,
    }
    directory.begin_leg(case.settings.resolved(), setup.device, leg, **facts, samples=continuity.sample_forcing(case))
    where = f"{setup.device.type}, in {processes} processes" if processes > 1 else setup.device
    log.info("Running %d members from %s to %s on %s.", case.ensemble.size, leg["start"], text(setup.stop), where)
    log_failures(case.kernels)
    log.debug("It uses %s.", describe_kernels(case.kernels.avoided))
    for name, words in about.items():
        log.info("%s, in %s: %s", name, case.precisions[name], words)
    if changed:
        log.warning("These inputs have changed since the last leg: %s.", ", ".join(changed))
    return True


def _leg(case: Case, simulation: Simulation, stopper: Stopper, fresh: bool) -> None:
    setup, timers, text = case.setup, simulation.timers, case.setup.calendar.text
    first, began, outcome = min(simulation.time, setup.stop), time.monotonic(), "interrupted"

    def standing() -> dict:
        now = min(simulation.time, setup.stop)
        speed = (now - first) / YEAR * DAY / (time.monotonic() - began)
        facts = {"end": text(now), "years_per_day": speed, "seconds": dict(timers.seconds)}
        on_gpu = setup.device.type == "cuda"
        return facts | ({"gpu_bytes": torch.cuda.max_memory_reserved(setup.device)} if on_gpu else {})

    def describe(now: float, rate: float) -> str:
        return f"{text(int(now))}, {rate * DAY / YEAR:,.0f} years a day"

    case.directory.news = standing
    try:
        with using_kernels(case.kernels):
            _prepare(case, simulation, fresh)
            stopper.start()
            with progress(first, setup.stop, describe, case.team.leads) as bar:
                reason = simulation.run(lambda: _reason(simulation, stopper), bar)
        with timers("waiting for output"):
            simulation.restarts.wait()
        outcome = f"stopped by {reason}" if reason else "finished"
    except RunError as error:
        with suppress(RunError):
            simulation.restarts.wait()
        if simulation.restarts.latest:
            error.args = (f"{error} The last good restart is of {simulation.restarts.latest}.",)
        outcome = f"failed: {error}"
        log.debug("%s", error)
        raise
    except Exception as error:
        outcome = f"failed: {error!r}"
        log.debug("The run failed.", exc_info=True)
        raise
    finally:
        case.directory.news = dict  # Or a cycle would keep the models, and their memory on the GPU, alive.
        facts = standing()
        if case.team.leads:
            with suppress(OSError):  # A full disk must not hide the error that it caused.
                case.directory.end_leg(outcome, coupled=case.ensemble.coupled, **facts)
    log.info(
        "Reached %s in %.1f s: %s simulated years a day.",
        facts["end"],
        time.monotonic() - began,
        f"{facts['years_per_day']:,.0f}",
    )
    log.debug("Time by part:\n%s", "\n".join(timers.table()))
    if reason:
        raise Stopped(f"Stopped by {reason} at {facts['end']}, with a restart. Run the same command to continue.")


def _reason(simulation: Simulation, stopper: Stopper) -> str | None:
    """Any process's reason to stop is everyone's. After a failed write, the save that follows raises its error."""
    own = "a failed write" if simulation.history.failing else stopper.reason(2 * simulation.restarts.seconds + 1)
    return simulation.case.team.first(own)


def _prepare(case: Case, simulation: Simulation, fresh: bool) -> None:
    with simulation.timers("setting up"):
        snapshot = case.control.departure(case) if fresh and case.control else None
        for name, count in (snapshot.facts["steps"] if snapshot else simulation.done).items():
            simulation.coupler.prefetch(name, count)
        run = case.settings.run
        attrs = {"source": f"esmdriver {version('esmdriver')}", "run_id": case.directory.provenance.get("id")}
        attrs |= {"start": run.start, **({"summary": run.description} if run.description else {})}
        simulation.history.open(attrs)
    if not fresh:
        return
    if case.control and snapshot:
        simulation.adopt(snapshot, {name: case.control.location(name) for name in case.stores})
        log.info("Branching from the control's restart of %s.", case.setup.calendar.text(simulation.time))
    else:
        with case.team.together():
            initial = {name: state.read() for name, state in case.initial.items()}
        simulation.initialize(initial)
        if case.control:
            case.control.require_same_start(case, simulation.states)
    simulation.save()
