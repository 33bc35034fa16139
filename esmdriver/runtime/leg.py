"""One leg of a run: from the start or a restart, to the stop or an interruption."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from esmdriver.clock import DAY, YEAR
from esmdriver.coupler.exchange import Coupler
from esmdriver.errors import RunError, Stopped
from esmdriver.history.recorder import History
from esmdriver.namelist.schema import CaseSettings
from esmdriver.parallel.communicator import Communicator
from esmdriver.rundir.lifecycle import recording_the_end
from esmdriver.rundir.restart_writer import Restarts
from esmdriver.runtime import downloads, input_checks, leg_record, resumption
from esmdriver.runtime.case import Case, CaseOptions, build_case
from esmdriver.runtime.kernels import close_choice
from esmdriver.runtime.replay import Replay, remove_replays
from esmdriver.runtime.restart_schedule import RestartSchedule
from esmdriver.runtime.resumption import Departure
from esmdriver.runtime.stopping import Stopper
from esmdriver.runtime.time_loop import TimeLoop
from esmdriver.sources.archive import releasing_files
from esmdriver.utils.progress import progress
from esmdriver.utils.timing import Timers
from esmkernels.threads import single_threaded

log = logging.getLogger("esmdriver")


class _Paused(Stopped):
    """A script has left its run before the stop. The provenance records that, and it is no error."""


def run_leg(settings: CaseSettings, communicator: Communicator, stopper: Stopper, options: CaseOptions) -> None:
    """Runs this process's part of a leg."""
    with open_leg(settings, communicator, stopper, options) as leg:
        leg.advance()


@contextmanager
def open_leg(
    settings: CaseSettings, communicator: Communicator, stopper: Stopper, options: CaseOptions
) -> Iterator["Leg"]:
    """Begins a leg, and ends it with a restart. Only the root process keeps the lock, the log and the provenance."""
    timers = Timers()
    with releasing_files(), ExitStack() as stack:
        if not communicator.is_root:
            stack.callback(setattr, log, "disabled", log.disabled)
            log.disabled = True
        with single_threaded(), torch.no_grad(), timers("setting up"):
            case = _checked_case(settings, communicator, stopper, options)
            is_complete = _claim(case, stack)
            leg = Leg(case, _open_loop(case, timers, stack), stopper, is_complete)
            departure = None if is_complete else _begin(leg, stopper, options)
        if is_complete:
            log.info("The run in %s is already complete to %s.", case.directory.path, settings.run.stop)
            yield leg
            return
        case.directory.news = leg.facts
        # Or a cycle would keep the models, and their memory on the GPU, alive.
        stack.callback(setattr, case.directory, "news", dict)
        with suppress(_Paused), recording_the_end(case.directory, communicator.is_root, leg.last_facts):
            leg.start(departure, options.is_stepped)
            yield leg
            leg.end()


class Leg:
    """A run that this process has open, and can advance. One that `is_complete` takes no step and writes nothing."""

    def __init__(self, case: Case, loop: TimeLoop, stopper: Stopper, is_complete: bool) -> None:
        self.case = case
        self.loop = loop
        self.is_complete = is_complete
        self._stopper = stopper
        self._communicator = case.ensemble.communicator
        self._failure: RunError | None = None
        self._first = case.setup.start
        self._began = time.monotonic()

    @property
    def reached(self) -> int:
        """The time that every model has reached, but no later than the stop."""
        return self.case.setup.stop if self.is_complete else min(self.loop.time, self.case.setup.stop)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Puts in force all that the run's results depend on. A run that has failed computes no more."""
        if self._failure:
            raise self._failure
        with single_threaded(), torch.no_grad(), self.case.in_use():
            yield

    def start(self, departure: Departure | None, is_stepped: bool) -> None:
        """Opens the output and, in a new run, makes the first state. A script that `is_stepped` may look at that."""
        loop = self.loop
        self._first = self.reached
        self._began = time.monotonic()
        loop.shown_from = self._first if is_stepped else None
        with self._stepping():
            if departure is None and self.case.control:
                departure = self._leave_control()
                self._first = self.reached  # What a branch takes from its control does not count in its speed.
            with loop.timers("setting up"):
                for model, index in loop.steps_done.items():
                    loop.coupler.prefetch(model, index)
                loop.history.open(leg_record.store_attributes(self.case))
            if departure is None:
                self._initialize()
            elif departure.stores or not departure.is_own:
                with loop.timers("history"):
                    loop.history.inherit(departure.snapshot, departure.stores)
                loop.save()

    def advance(self, has_arrived: Callable[[], bool] = lambda: False, shows_progress: bool = True) -> None:
        """Steps until it `has_arrived`, or else to the stop. Raises `Stopped` if it must stop sooner."""
        if self.is_complete:
            return
        setup = self.case.setup

        def describe(now: float, rate: float) -> str:
            return f"{setup.calendar.text(int(now))}, {rate * DAY / YEAR:,.0f} years a day"

        with self._stepping():
            self._stopper.start()
            with progress(self.reached, setup.stop, describe, self._communicator.is_root and shows_progress) as bar:
                reason = self.loop.run(has_arrived, self._stop_requested, bar)
            if reason:
                self._wait_for_output()
                date = setup.calendar.text(self.reached)
                raise Stopped(
                    f"Stopped by {reason} at {date}, with a restart. Run the same command to continue.", reason
                )

    def end(self) -> None:
        """Saves all that the leg has done."""
        with self._stepping():
            if self.reached == self.case.setup.stop:
                self.advance(shows_progress=False)
            if not self.loop.is_saved:
                self.loop.save()
            self._wait_for_output()
            if self._communicator.is_root:
                remove_replays(self.case.directory)
        if self.reached < self.case.setup.stop:
            raise _Paused("Paused.", "its script")

    def facts(self) -> dict[str, Any]:
        """Returns how the leg stands, for the provenance and for `status`."""
        setup = self.case.setup
        facts = {
            "end": setup.calendar.text(self.reached),
            "years_per_day": (self.reached - self._first) / YEAR * DAY / (time.monotonic() - self._began),
            "seconds": dict(self.loop.timers.seconds),
            "coupled": self.case.ensemble.coupled,
        }
        if setup.device.type == "cuda":
            facts["gpu_bytes"] = torch.cuda.max_memory_reserved(setup.device)
        return facts

    def last_facts(self) -> dict[str, Any]:
        """Returns what the provenance keeps of the leg once it has ended."""
        return self.facts() | {"forcing_read": self.loop.forcing_read}

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Remembers a failure, after which the states and the output may no longer agree."""
        try:
            with self.computing():
                yield
        except RunError as error:
            if error is not self._failure and not isinstance(error, Stopped):
                self._name_last_restart(error)
            self._failure = error
            raise
        except BaseException:
            self._failure = RunError("The run was interrupted within a step. Open it again, from its last restart.")
            raise

    def _name_last_restart(self, error: RunError) -> None:
        restarts = self.loop.restarts
        with suppress(RunError):
            restarts.wait()
        if restarts.latest:
            error.args = (f"{error} The last good restart is of {restarts.latest}.",)

    def _stop_requested(self) -> str | None:
        """Any process's reason is everyone's. After a failed write, the save that follows raises its error."""
        if self.loop.history.failing:
            return self._communicator.first_not_none("a failed write")
        return self._communicator.first_not_none(self._stopper.reason(reserve=2 * self.loop.restarts.seconds + 1))

    def _wait_for_output(self) -> None:
        with self.loop.timers("waiting for output"):
            self.loop.restarts.wait()
        facts = self.facts()
        speed = f"{facts['years_per_day']:,.0f}"
        log.info("Reached %s in %.1f s: %s simulated years a day.", facts["end"], time.monotonic() - self._began, speed)
        log.debug("Time by part:\n%s", "\n".join(self.loop.timers.table()))

    def _leave_control(self) -> Departure | None:
        """Takes up the control's restart, if a new branch has one to start from."""
        case = self.case
        assert case.control
        with self.loop.timers("setting up"):
            snapshot = case.control.departure(case.setup, case.forcing, case.streams, case.ensemble)
        if snapshot is None:
            return None
        departure = Departure(snapshot, {name: case.control.location(name) for name in case.stores}, is_own=False)
        self.loop.restore(snapshot, inherited=departure.stores)
        log.info("Branching from the control's restart of %s.", case.setup.calendar.text(self.loop.time))
        return departure

    def _initialize(self) -> None:
        """Gives a new run its first state from its initial fields, and saves that."""
        case = self.case
        with self._communicator.together():
            initial = {name: state.read() for name, state in case.forcing.initial.items()}
        self.loop.initialize(initial)
        if case.control:
            case.control.require_same_start(self.loop.states, case.ensemble, case.setup.device)
        self.loop.save()


def _checked_case(settings: CaseSettings, communicator: Communicator, stopper: Stopper, options: CaseOptions) -> Case:
    """Builds the case in every process, and settles on the commits and the kernels that all of them use."""
    with communicator.together():
        kept = {**options.commits, **downloads.commits_of_run(settings)}
    options = replace(options, commits=downloads.shared_commits(settings, kept, communicator))
    with communicator.together():
        case = build_case(settings, communicator, options)
        if communicator.is_root:
            case.probe()
            stopper.mind_slurm()
        case.try_kernels()
    downloads.require_same_commits(case.commits, communicator)
    close_choice(case.kernels, communicator)
    return case


def _claim(case: Case, stack: ExitStack) -> bool:
    """Takes the directory's lock until `stack` closes, and returns whether the run is already complete."""
    communicator = case.ensemble.communicator
    is_complete = False
    with communicator.together():
        if communicator.is_root:
            stack.enter_context(case.directory.claimed())
            is_complete = resumption.is_complete(case.settings)
            if is_complete:  # Finished results must not pass for those of other inputs.
                input_checks.require_same_forcing(case)
    return communicator.broadcast(is_complete)


def _open_loop(case: Case, timers: Timers, stack: ExitStack) -> TimeLoop:
    """Starts the threads that read, write and save. They end when `stack` closes."""
    setup = case.setup
    communicator = case.ensemble.communicator
    coupler = Coupler(case.forcing.wiring, case.forcing.records_read, setup.device, communicator, timers)
    history = History(case.streams, case.stores, communicator.new_group(), timers)
    restarts = Restarts(case.directory, setup.calendar, case.ensemble, case.settings.restart.keep, timers)
    for part in (restarts, history, coupler):
        stack.enter_context(closing(part))
    return TimeLoop(
        stepper=case.stepper,
        coupler=coupler,
        history=history,
        restarts=restarts,
        restart_schedule=RestartSchedule(case.settings.restart, setup, communicator),
        timers=timers,
    )


def _begin(leg: Leg, stopper: Stopper, options: CaseOptions) -> Departure | None:
    """Takes up the run's latest usable restart, if there is one, and records the leg."""
    case = leg.case
    communicator = case.ensemble.communicator
    with communicator.together():
        changed_inputs = input_checks.changes_ahead(case) if communicator.is_root else []
    departure = _resume(case, leg.loop, stopper)
    with communicator.together(), case.in_use():
        if communicator.is_root:
            leg_record.begin_leg(case, leg.loop.time, changed_inputs, options.campaign_id)
    return departure


def _resume(case: Case, loop: TimeLoop, stopper: Stopper) -> Departure | None:
    began = time.monotonic()
    found = resumption.find_restart(case.directory, case.streams, case.stores, case.ensemble, case.setup)
    if found is None:
        if not case.control:  # A branch's history may hold records of its control's.
            resumption.require_nothing_written(case.directory, case.stores, case.ensemble.communicator)
        return None
    path, snapshot = found
    loop.restarts.follow(path, time.monotonic() - began)
    departure = Departure(snapshot, stores={})
    replay = Replay(case, path, snapshot)
    if replay.is_needed:
        with open_leg(replay.begin(), case.ensemble.communicator, stopper, replay.options) as earlier:
            earlier.advance(lambda: earlier.loop.steps_done == snapshot.facts["steps"])
        departure = replay.departure()
    loop.restore(departure.snapshot, inherited=departure.stores)
    return departure
