"""One leg of a run: from the start or a restart, to the stop or an interruption."""

import logging
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib.metadata import version

import torch

from esmdriver.analysis.results import Run
from esmdriver.case import Case
from esmdriver.clock import DAY, YEAR
from esmdriver.errors import RunError, Stopped
from esmdriver.namelist.schema import Namelist, load
from esmdriver.progress import progress
from esmdriver.simulation import Simulation
from esmdriver.stopping import Stopper
from esmdriver.timing import Timers
from esmkernels.backends import KernelError
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")


def run(namelist: Namelist, overrides: Iterable[str] = (), *, began: float | None = None) -> Run:
    """Starts a run, continues it, or extends it to a later stop. `overrides` are `KEY=VALUE`, as after `--set`.

    Raises `InputError` for a wrong namelist or input, `Stopped` if the run stopped early with a restart, and `RunError`
    if it failed. The wall time counts from `began`, a reading of `time.monotonic()`, or else from this call.
    """
    began, timers = began or time.monotonic(), Timers()
    with single_threaded(), torch.no_grad():
        with timers("setting up"):
            case = Case(load(namelist, overrides))
            case.probe()
        stopper = Stopper(case.settings.compute.walltime, began)
        with case.directory.claimed(), stopper.listening(), closing(Simulation(case, timers)) as simulation:
            _leg(case, simulation, stopper)
    return Run(case.directory.path)


def _leg(case: Case, simulation: Simulation, stopper: Stopper) -> None:
    setup, directory, timers = case.setup, case.directory, simulation.timers
    text = setup.calendar.text
    with timers("setting up"):
        if snapshot := simulation.restarts.load_latest(setup.device):
            simulation.restore(snapshot)
    if simulation.finished == setup.stop and directory.provenance["legs"][-1]["outcome"] == "finished":
        log.info("The run in %s is already complete to %s.", directory.path, text(setup.stop))
        return
    about = {name: model.spec.about for name, model in case.models.items()}
    facts = {"about": about, "numerics": case.numerics, "weights": case.weights, "inputs": case.inputs}
    directory.begin_leg(case.settings.resolved(), setup.device, **facts)
    first, stepping = min(simulation.time, setup.stop), time.monotonic()
    log.info("Running %d members from %s to %s on %s.", case.ensemble.size, text(first), text(setup.stop), setup.device)
    for name, words in about.items():
        log.info("%s, in %s: %s", name, case.numerics[name]["precision"], words)
    outcome = "killed"
    try:
        _prepare(case, simulation, fresh=snapshot is None)
        del snapshot
        with progress(
            first, setup.stop, lambda now, rate: f"{text(int(now))}, {rate * DAY / YEAR:,.0f} years a day"
        ) as bar:
            reason = simulation.run(lambda: stopper.reason(2 * simulation.restarts.seconds + 1), bar)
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
    except KernelError as error:
        outcome = f"failed: {error}"
        raise RunError(f"{error} Please report this; 'compute.device: cpu' avoids it.") from error
    except Exception as error:
        outcome = f"failed: {error!r}"
        log.debug("The run failed.", exc_info=True)
        raise
    finally:
        last, seconds = min(simulation.time, setup.stop), time.monotonic() - stepping
        speed = (last - first) / YEAR * DAY / seconds
        with suppress(OSError):  # A full disk must not hide the error that it caused.
            directory.end_leg(outcome, start=text(first), end=text(last), years_per_day=speed, seconds=timers.seconds)
    log.info("Reached %s in %.1f s: %s simulated years a day.", text(last), seconds, f"{speed:,.0f}")
    log.debug("Time by part:\n%s", "\n".join(timers.table()))
    if reason:
        raise Stopped(f"Stopped by {reason} at {text(last)}, with a restart. Run the same command to continue.")


def _prepare(case: Case, simulation: Simulation, fresh: bool) -> None:
    with simulation.timers("setting up"):
        for name, count in simulation.done.items():
            simulation.coupler.prefetch(name, count)
        run = case.settings.run
        attrs = {"source": f"esmdriver {version('esmdriver')}", "run_id": case.directory.provenance["id"]}
        attrs |= {"start": run.start, **({"summary": run.description} if run.description else {})}
        simulation.history.open(attrs)
    if fresh:
        simulation.initialize({name: state.read() for name, state in case.initial.items()})
        simulation.save()
