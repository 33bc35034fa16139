"""The time loop, and the models' states that it carries."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from esmdriver.component import Tensors
from esmdriver.coupler.exchange import Coupler
from esmdriver.errors import InputError
from esmdriver.history.recorder import History
from esmdriver.rundir.restart_writer import Restarts
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.health import Health
from esmdriver.runtime.restart_schedule import RestartSchedule
from esmdriver.runtime.stepper import Stepper
from esmdriver.sources.restarts import describe_fields
from esmdriver.step import Step
from esmdriver.utils.timing import Timers

# The facts of a restart that say what has entered the state from outside. The provenance keeps them too.
ABOUT_FORCING = (
    "steps",
    "forcing_until",
    "forcing_checksums",
    "forcing_records",
    "anomaly_checksums",
    "edit_checksums",
    "set_from_python",
)


class TimeLoop:
    """A run in motion: each model's state, and the steps that it has taken."""

    def __init__(
        self,
        *,
        stepper: Stepper,
        coupler: Coupler,
        history: History,
        restarts: Restarts,
        restart_schedule: RestartSchedule,
        timers: Timers,
    ) -> None:
        self.coupler = coupler
        self.history = history
        self.restarts = restarts
        self.timers = timers
        self._stepper = stepper
        self._setup = stepper.setup
        self._wiring = stepper.wiring
        self._communicator = stepper.ensemble.communicator
        self._restart_schedule = restart_schedule
        self._health = Health(self._setup.device)
        # On a GPU the other parts only queue work, and this is where the host waits for it.
        self._checking = "waiting for the GPU" if self._setup.device.type == "cuda" else "checking the state"

        self.states: dict[str, Tensors] = {}
        self.steps_done = dict.fromkeys(stepper.models.instances, 0)
        self.forcing_read: dict[str, Any] = {}  # How far the last restart had read its forcing, with checksums.
        self.is_saved = True  # Whether the last restart holds the states as they are.
        self.shown_from: int | None = None  # A step that reaches this time keeps all its exports in `latest_frames`.
        self.latest_frames: dict[str, Tensors] = {}
        self._set_from_python: dict[str, list[str]] = {}  # For each field, the first and last date.
        self._finished_stop: int | None = None  # The stop up to which all output was written.

    def run(
        self, has_arrived: Callable[[], bool], stop_requested: Callable[[], str | None], report: Callable[[int], None]
    ) -> str | None:
        """Steps until it `has_arrived` or the run is finished, or returns the reason for stopping before that."""
        stop = self._setup.stop
        for model, index in self._wiring.turns(self.steps_done, stop):
            if has_arrived():
                return None
            if reason := self._save_if_due(stop_requested):
                return reason
            inputs = self._collect_inputs(model, index)
            step = self._step(model, index)
            frames = self._advance(model, inputs, step)
            self._pass_on(model, index, frames, inputs, step)
            self.steps_done[model] += 1
            report(min(self.time, stop))
        self._finish()
        return None

    @property
    def time(self) -> int:
        """The time that every model has reached."""
        return min(map(self._clock, self.steps_done))

    def initialize(self, initial: Mapping[str, Tensors]) -> None:
        """Makes each model's first state from its initial fields."""
        for model in self.steps_done:
            step = self._step(model, -1)
            state, frames = self._stepper.initialize(model, initial[model], self._with_shown(model, step))
            self._accept(model, state, frames, step)
            self._pass_on(model, -1, frames, {}, step)

    def set_state(self, model: str, state: Tensors, field: str) -> None:
        """Takes a state in which a script has changed a field."""
        self.states[model] = state
        self.is_saved = False
        date = self._setup.calendar.text(self._clock(model))
        first, _ = self._set_from_python.get(f"{model}.{field}", [date, date])
        self._set_from_python[f"{model}.{field}"] = [first, date]

    def save(self) -> None:
        """Begins to write a restart. It counts once the history up to it is safely stored."""
        self.check_every_step()
        self._restart_schedule.plan_after(self.time)
        with self.timers("restarts"):
            snapshot = self._snapshot()
            self.forcing_read = {key: snapshot.facts[key] for key in ABOUT_FORCING if key in snapshot.facts}
            stored = self.history.commit(finished=self._finished_stop == self._setup.stop)
            self.restarts.save(self.time, snapshot, stored)
        self.is_saved = True

    def restore(self, snapshot: Snapshot, inherited: Collection[str] = ()) -> None:
        """Takes up a restart. The records of the `inherited` streams are another run's, and are yet to be copied."""
        self.steps_done = {name: snapshot.facts["steps"][name] for name in self.steps_done}
        self.states = {name: snapshot.under(f"state/{name}/") for name in self.steps_done}
        self.forcing_read = {key: snapshot.facts[key] for key in ABOUT_FORCING if key in snapshot.facts}
        self._set_from_python = dict(snapshot.facts.get("set_from_python", {}))
        self._restart_schedule.plan_after(self.time)
        self.coupler.restore(snapshot)
        self.history.restore(snapshot, without=inherited)

    def check_every_step(self) -> None:
        """Waits for a GPU to catch up, and refuses any state that is not finite."""
        with self.timers(self._checking), self._communicator.together():
            self._health.catch_up()

    def _save_if_due(self, stop_requested: Callable[[], str | None]) -> str | None:
        """Saves a restart if one is due or the run must stop, and returns the reason for stopping, if any."""
        if self.is_saved:
            return None
        reason = stop_requested()
        if reason or self._restart_schedule.is_due(self.time):
            self.save()
        return reason

    def _collect_inputs(self, model: str, index: int) -> Tensors:
        """Bad forcing stops the run with a restart, so that it can go on once the file is repaired."""
        try:
            with self.timers("waiting for inputs"):
                return self.coupler.collect(model, index)
        except InputError:
            self.save()
            raise

    def _step(self, model: str, index: int) -> Step:
        wanted = self.coupler.wanted(model) | self.history.wanted(model, *self._stepper.times(model, index))
        return self._stepper.step(model, index, wanted)

    def _is_shown(self, step: Step) -> bool:
        return self.shown_from is not None and step.end >= self.shown_from

    def _with_shown(self, model: str, step: Step) -> Step:
        """Asks for every export of a step after which a script may look at them."""
        if not self._is_shown(step):
            return step
        return replace(step, wanted=frozenset(export.name for export in self._wiring.specs[model].exports))

    def _advance(self, model: str, inputs: Tensors, step: Step) -> Tensors:
        """Takes a model through one step, and returns its frames."""
        with self.timers(f"model: {model}"):
            state, frames = self._stepper.advance(model, self.states[model], inputs, self._with_shown(model, step))
        self._accept(model, state, frames, step)
        return frames

    def _accept(self, model: str, state: Tensors, frames: Tensors, step: Step) -> None:
        with self.timers(self._checking), self._communicator.together():
            self._health.check(model, self._wiring.specs[model], state, frames, step)
        self.states[model] = state
        self.is_saved = False
        if self._is_shown(step):
            self.latest_frames[model] = frames

    def _pass_on(self, model: str, index: int, frames: Tensors, inputs: Tensors, step: Step) -> None:
        """Hands a step's frames to the other models and to the history."""
        edges = self._stepper.given_edges(model, index)
        with self.timers("history"):
            self.coupler.publish(model, frames, edges)
            self.history.take(model, frames, edges, inputs, index, step.wanted)

    def _finish(self) -> None:
        """Writes the records that the stop cuts short, and the last restart."""
        if self._finished_stop == self._setup.stop:
            return
        self.check_every_step()
        with self.timers("history"):
            self.history.finish()
        self._finished_stop = self._setup.stop
        self.save()

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.facts["steps"] = dict(self.steps_done)
        snapshot.facts["finished"] = self._finished_stop
        snapshot.facts["forcing_until"] = self._forcing_until()
        snapshot.facts["aligned"] = all(self._clock(name) == self.time for name in self.steps_done)
        if self._set_from_python:
            snapshot.facts["set_from_python"] = dict(self._set_from_python)
        snapshot.facts["models"] = {}
        for name, state in self.states.items():
            done = self.steps_done[name]
            edges = self._stepper.frame_edges(name, done - 2)[:-1] + self._stepper.frame_edges(name, done - 1)
            snapshot.facts["models"][name] = describe_fields(self._wiring.specs[name], state, edges)
            snapshot.tensors |= {f"state/{name}/{key}": tensor for key, tensor in state.items()}
        self.coupler.save(snapshot)
        self.history.save(snapshot)
        return snapshot

    def _forcing_until(self) -> int:
        """Returns the latest time at which forcing has entered a state."""
        times = [self._setup.start]
        for model, done in self.steps_done.items():
            if done:
                times += [link.extent(done - 1)[1] for link in self._wiring.source_links(model)]
        return max(times)

    def _clock(self, model: str) -> int:
        return self._wiring.steps[model].tick(self.steps_done[model])
