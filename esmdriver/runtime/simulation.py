"""The time loop, and the models' states that it carries."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

from esmdriver.clock import Schedule
from esmdriver.component import Tensors
from esmdriver.coupler.exchange import Coupler
from esmdriver.errors import InputError
from esmdriver.history.recorder import History
from esmdriver.rundir.restart import Restarts
from esmdriver.rundir.snapshot import Snapshot
from esmdriver.runtime.case import Case
from esmdriver.runtime.health import Health
from esmdriver.sources.restarts import describe_fields
from esmdriver.step import Step
from esmdriver.utils.timing import Timers
from esmkernels.precision import torch_precision


class Simulation:
    def __init__(self, case: Case, timers: Timers) -> None:
        self.case, self.timers = case, timers
        setup, keep = case.setup, case.settings.restart.keep
        self.coupler = Coupler(case.wiring, setup.device, case.communicator, timers)
        self.history = History(case.streams, case.stores, case.communicator.new_group(), timers)
        self.restarts = Restarts(case.directory.path / "restart", setup.calendar, case.ensemble, keep, timers)
        self.health = Health(setup.device)
        # On a GPU the other parts only queue work, and this is where the host waits for it.
        self._checking = "waiting for the GPU" if setup.device.type == "cuda" else "checking the state"
        self._saved_at = monotonic()
        self.states: dict[str, Tensors] = {}
        self.done = dict.fromkeys(case.models, 0)  # Steps.
        self.finished: int | None = None  # The stop up to which all output was written.
        self.forcing_read: dict[str, Any] = {}  # As of the last restart.

    @property
    def time(self) -> int:
        """The time that every model has reached."""
        return min(map(self._clock, self.done))

    def _clock(self, name: str) -> int:
        return self.case.wiring.steps[name].tick(self.done[name])

    def run(self, stop_requested: Callable[[], str | None], report: Callable[[int], None]) -> str | None:
        """Steps to the run's stop and returns None, or returns the reason for stopping before it."""
        setup, timers = self.case.setup, self.timers
        saves = Schedule(setup.calendar, setup.start, self.case.settings.restart.every).on_calendar()
        due = saves.tick(saves.index(self.time) + 1)
        for name, index in self.case.wiring.turns(self.done, setup.stop):
            try:
                with timers("waiting for inputs"):
                    inputs = self.coupler.collect(name, index)
            except InputError:
                self.save()
                raise
            step = self._step(name, index, index + 1)
            with timers(f"model: {name}"), torch_precision(self.case.precisions[name], setup.device):
                state, frames = self.case.models[name].advance(self.states[name], inputs, step)
            self._accept(name, state, frames, step, inputs)
            self.done[name] += 1
            report(min(self.time, setup.stop))
            if self.time >= setup.stop:
                break
            if (reason := stop_requested()) or self.time >= due or self._overdue():
                self.save()
                due = saves.tick(saves.index(self.time) + 1)
            if reason:
                return reason
        self._catch_up()
        with timers("history"):
            self.history.finish()
        self.finished = setup.stop
        self.save()
        return None

    def _overdue(self) -> bool:
        """Whether, by any process's clock, a kill would now lose too much work."""
        late = monotonic() - self._saved_at > self.case.settings.restart.walltime.nominal
        return bool(self.case.communicator.first_not_none(late or None))

    def initialize(self, initial: Mapping[str, Tensors]) -> None:
        for name, model in self.case.models.items():
            step = self._step(name, 0, 0)
            with torch_precision(self.case.precisions[name], step.device):
                state, frames = model.initialize(initial[name], step)
            self._accept(name, state, frames, step, {})

    def _step(self, name: str, first: int, last: int) -> Step:
        case, steps = self.case, self.case.wiring.steps[name]
        key = case.settings.ensemble.seed, case.setup.start, name
        times, batch = (steps.tick(first), steps.tick(last)), case.numerics[name]["batch"]
        wanted = frozenset(self.coupler.wanted(name) | self.history.wanted(name, *times))
        return Step(case.setup.calendar, *times, wanted, case.ensemble, batch, case.setup.device, key)

    def _edges(self, name: str, index: int) -> list[int]:
        """The times that bound a step's frames."""
        steps, frames = self.case.wiring.steps[name], self.case.wiring.specs[name].frames
        return [steps.between(index, k / frames) for k in range(frames + 1)]

    def _accept(self, name: str, state: Tensors, frames: Tensors, step: Step, inputs: Tensors) -> None:
        """Takes a model's new state, and passes its frames on."""
        spec = self.case.wiring.specs[name]
        with self.timers(self._checking), self.case.communicator.together():
            self.health.check(name, spec, state, frames, step)
        self.states[name] = state
        edges = self._edges(name, self.done[name]) if step.end > step.start else self._edges(name, -1)[-2:]
        with self.timers("history"):
            self.coupler.publish(name, frames, edges)
            self.history.take(name, frames, edges, inputs, self.done[name], step.wanted)

    def _catch_up(self) -> None:
        with self.timers(self._checking), self.case.communicator.together():
            self.health.catch_up()

    def save(self) -> None:
        self._catch_up()
        self._saved_at = monotonic()
        with self.timers("restarts"):
            snapshot = Snapshot(
                facts={"steps": dict(self.done), "finished": self.finished, "forcing_until": self.consumed}
            )
            snapshot.facts["run_id"] = self.case.directory.identity
            snapshot.facts["leg_id"] = self.case.directory.leg_ids[-1] if self.case.communicator.is_root else None
            snapshot.facts["aligned"] = all(self._clock(name) == self.time for name in self.done)
            snapshot.facts["models"] = models = {}
            for name, state in self.states.items():
                edges = self._edges(name, self.done[name] - 2)[:-1] + self._edges(name, self.done[name] - 1)
                models[name] = describe_fields(self.case.wiring.specs[name], state, edges)
                snapshot.tensors |= {f"state/{name}/{key}": tensor for key, tensor in state.items()}
            self.coupler.save(snapshot)
            about_forcing = "steps", "forcing_until", "forcing_checksums", "forcing_records"
            self.forcing_read = {key: snapshot.facts[key] for key in about_forcing}
            self.history.save(snapshot)
            self.restarts.save(self.time, snapshot, self.history.commit(self.finished == self.case.setup.stop))

    @property
    def consumed(self) -> int:
        """The latest time at which forcing has entered a state."""
        wiring = self.case.wiring
        reads = [
            link.extent(count - 1)[1]
            for name, count in self.done.items()
            if count
            for link in wiring.source_links(name)
        ]
        return max([self.case.setup.start, *reads])

    def resume(self, path: Path, snapshot: Snapshot, seconds: float) -> None:
        """Takes up the run's own restart, which took so many seconds to load."""
        self.restarts.follow(path, seconds)
        self._restore(snapshot)

    def adopt(self, snapshot: Snapshot, stores: Mapping[str, str]) -> None:
        """Takes up another run's restart, with the output that led to it. The history must be open."""
        self._restore(snapshot)
        self.finished = None
        with self.timers("history"):
            self.history.inherit(stores)

    def _restore(self, snapshot: Snapshot) -> None:
        self.done = {name: snapshot.facts["steps"][name] for name in self.done}
        self.finished = snapshot.facts["finished"]
        self.states = {name: snapshot.under(f"state/{name}/") for name in self.done}
        self.coupler.restore(snapshot)
        self.history.restore(snapshot)

    def close(self) -> None:
        with closing(self.restarts), closing(self.history):
            self.coupler.close()
