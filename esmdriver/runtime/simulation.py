"""The time loop, and the models' states that it carries."""

from collections.abc import Callable, Mapping
from typing import Any

from esmdriver.component import Setup, Tensors
from esmdriver.coupler.exchange import Coupler
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError
from esmdriver.history.recorder import History
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.rundir.restart import Restarts
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.health import Health
from esmdriver.runtime.models import Models
from esmdriver.runtime.restart_schedule import RestartSchedule
from esmdriver.sources.restarts import describe_fields
from esmdriver.step import Step
from esmdriver.utils.timing import Timers
from esmkernels.precision import torch_precision

ABOUT_FORCING = ("steps", "forcing_until", "forcing_checksums", "forcing_records", "anomaly_checksums")


class Simulation:
    """A run in motion: each model's state, and the steps that it has taken."""

    def __init__(
        self,
        *,
        setup: Setup,
        seed: int,
        models: Models,
        wiring: Wiring,
        ensemble: Ensemble,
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
        self._setup = setup
        self._seed = seed
        self._models = models
        self._wiring = wiring
        self._ensemble = ensemble
        self._restart_schedule = restart_schedule
        self._health = Health(setup.device)
        # On a GPU the other parts only queue work, and this is where the host waits for it.
        self._checking = "waiting for the GPU" if setup.device.type == "cuda" else "checking the state"

        self.states: dict[str, Tensors] = {}
        self.steps_done = dict.fromkeys(models.instances, 0)
        self.forcing_read: dict[str, Any] = {}  # How far the last restart had read its forcing, with checksums.
        self._finished_stop: int | None = None  # The stop up to which all output was written.

    def run(self, stop_requested: Callable[[], str | None], report: Callable[[int], None]) -> str | None:
        """Steps to the run's stop and returns None, or returns the reason for stopping before it."""
        stop = self._setup.stop
        self._restart_schedule.plan_after(self.time)
        for model, index in self._wiring.turns(self.steps_done, stop):
            inputs = self._collect_inputs(model, index)
            step = self._step(model, index, index + 1)
            frames = self._advance(model, inputs, step)
            self._pass_on(model, frames, inputs, step)
            self.steps_done[model] += 1
            report(min(self.time, stop))
            if self.time >= stop:
                break
            reason = stop_requested()
            if reason or self._restart_schedule.is_due(self.time):
                self.save()
            if reason:
                return reason
        self._finish()
        return None

    @property
    def time(self) -> int:
        """The time that every model has reached."""
        return min(map(self._clock, self.steps_done))

    def initialize(self, initial: Mapping[str, Tensors]) -> None:
        """Makes each model's first state from its initial fields."""
        for name, model in self._models.instances.items():
            step = self._step(name, 0, 0)
            with torch_precision(self._models.precisions[name], step.device):
                state, frames = model.initialize(initial[name], step)
            self._accept(name, state, frames, step)
            self._pass_on(name, frames, {}, step)

    def save(self) -> None:
        """Begins to write a restart. It counts once the history up to it is safely stored."""
        self._check_every_step()
        self._restart_schedule.plan_after(self.time)
        with self.timers("restarts"):
            snapshot = self._snapshot()
            self.forcing_read = {key: snapshot.facts[key] for key in ABOUT_FORCING}
            stored = self.history.commit(finished=self._finished_stop == self._setup.stop)
            self.restarts.save(self.time, snapshot, stored)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes up one of the run's own restarts."""
        self.steps_done = {name: snapshot.facts["steps"][name] for name in self.steps_done}
        self._finished_stop = snapshot.facts["finished"]
        self.states = {name: snapshot.under(f"state/{name}/") for name in self.steps_done}
        self.coupler.restore(snapshot)
        self.history.restore(snapshot)

    def adopt(self, snapshot: Snapshot, stores: Mapping[str, str]) -> None:
        """Takes up another run's restart, with the output that led to it. The history must be open."""
        self.restore(snapshot)
        self._finished_stop = None
        with self.timers("history"):
            self.history.inherit(stores)

    def _collect_inputs(self, model: str, index: int) -> Tensors:
        """Bad forcing stops the run with a restart, so that it can go on once the file is repaired."""
        try:
            with self.timers("waiting for inputs"):
                return self.coupler.collect(model, index)
        except InputError:
            self.save()
            raise

    def _step(self, model: str, first: int, last: int) -> Step:
        schedule = self._wiring.steps[model]
        start = schedule.tick(first)
        end = schedule.tick(last)
        return Step(
            calendar=self._setup.calendar,
            start=start,
            end=end,
            wanted=frozenset(self.coupler.wanted(model) | self.history.wanted(model, start, end)),
            ensemble=self._ensemble,
            batch=self._models.numerics[model].batch,
            device=self._setup.device,
            key=(self._seed, self._setup.start, model),
        )

    def _advance(self, model: str, inputs: Tensors, step: Step) -> Tensors:
        """Takes a model through one step, and returns its frames."""
        with self.timers(f"model: {model}"), torch_precision(self._models.precisions[model], step.device):
            state, frames = self._models.instances[model].advance(self.states[model], inputs, step)
        self._accept(model, state, frames, step)
        return frames

    def _accept(self, model: str, state: Tensors, frames: Tensors, step: Step) -> None:
        with self.timers(self._checking), self._ensemble.communicator.together():
            self._health.check(model, self._wiring.specs[model], state, frames, step)
        self.states[model] = state

    def _pass_on(self, model: str, frames: Tensors, inputs: Tensors, step: Step) -> None:
        """Hands a step's frames to the other models and to the history."""
        index = self.steps_done[model]
        is_initial = step.end == step.start
        edges = self._frame_edges(model, -1)[-2:] if is_initial else self._frame_edges(model, index)
        with self.timers("history"):
            self.coupler.publish(model, frames, edges)
            self.history.take(model, frames, edges, inputs, index, step.wanted)

    def _finish(self) -> None:
        """Writes the records that the stop cuts short, and the last restart."""
        self._check_every_step()
        with self.timers("history"):
            self.history.finish()
        self._finished_stop = self._setup.stop
        self.save()

    def _check_every_step(self) -> None:
        with self.timers(self._checking), self._ensemble.communicator.together():
            self._health.catch_up()

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.facts["steps"] = dict(self.steps_done)
        snapshot.facts["finished"] = self._finished_stop
        snapshot.facts["forcing_until"] = self._forcing_until()
        snapshot.facts["aligned"] = all(self._clock(name) == self.time for name in self.steps_done)
        snapshot.facts["models"] = {}
        for name, state in self.states.items():
            done = self.steps_done[name]
            edges = self._frame_edges(name, done - 2)[:-1] + self._frame_edges(name, done - 1)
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

    def _frame_edges(self, model: str, index: int) -> list[int]:
        """Returns the times that bound the frames of a model's step."""
        frames = self._wiring.specs[model].frames
        return [self._wiring.steps[model].between(index, k / frames) for k in range(frames + 1)]
