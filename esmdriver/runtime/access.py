"""Reads and changes the fields of a run between two steps. Every process takes part, with its own members."""

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.coupler.state import StateFields
from esmdriver.errors import InputError, suggest
from esmdriver.rundir import restart
from esmdriver.rundir.restart_reader import load_restart
from esmdriver.runtime.leg import Leg
from esmdriver.step import Step


class Access:
    """The models' fields in an open leg, as arrays `(member, [depth,] cell)` of the whole ensemble."""

    def __init__(self, leg: Leg) -> None:
        self._leg = leg
        self._case = leg.case
        self._loop = leg.loop
        self.fields = {name: StateFields(name, model) for name, model in leg.case.models.instances.items()}

    def owner_of(self, name: str, component: str | None) -> str:
        """Returns the model that exports a field."""
        if component is not None and component not in self.fields:
            raise InputError(f"'{component}' is not a model. {suggest(component, self.fields)}")
        candidates = {model: own.exported for model, own in self.fields.items() if component in (None, model)}
        owners = [model for model, exported in candidates.items() if name in exported]
        if not owners:
            known = {field for exported in candidates.values() for field in exported}
            raise InputError(f"No model exports '{name}'. {suggest(name, known)}")
        if len(owners) > 1:
            raise InputError(f"Both {owners[0]} and {owners[1]} export {name}. Say which, with 'component'.")
        return owners[0]

    def time_of(self, model: str) -> int:
        """Returns the time that a model's state is at."""
        return self._last_step(model).end

    def get(self, model: str, name: str) -> np.ndarray:
        """Returns a field's latest frame, with NaN on land."""
        communicator = self._case.ensemble.communicator
        with self._leg.computing():
            self._loop.check_every_step()
            with communicator.together():
                own = self._latest(model, name).float().cpu().numpy()
        values = np.concatenate(communicator.all_gather(own))
        return np.where(self.fields[model].exported[name].wet, values, np.nan)

    def set(self, model: str, name: str, values: np.ndarray) -> None:
        """Makes a field's latest frame in the state these values. Earlier frames move with it."""
        if self._leg.is_complete:
            raise InputError(
                f"The run in {self._case.directory.path} is complete. Give it a later stop, or a new directory."
            )
        fields = self.fields[model]
        members = self._case.ensemble.members
        with self._leg.computing():
            step = self._last_step(model)
            state = self._loop.states[model]
            held = fields.read(state, step)
            fields.require_held([name], held, "set")
            now = fields.with_surface(held)[name][:, -1]
            wanted = torch.tensor(values[members.start : members.stop], device=now.device)
            is_as_got = wanted == now.float()  # `get` rounds, and setting what it gave must be no change.
            increments = fields.increments_for(name, (wanted - now).masked_fill(is_as_got, 0), held)
            state, _ = fields.add(state, {}, increments, step)
        self._loop.set_state(model, state, name)

    def _last_step(self, model: str) -> Step:
        self._require_states()
        return self._case.stepper.step(model, self._loop.steps_done[model] - 1)

    def _require_states(self) -> None:
        """A run that was already complete reads its last restart only if a script asks for a field."""
        case = self._case
        if self._loop.states:
            return
        saved = restart.listed(case.directory.path / "restart")
        try:
            snapshot = load_restart(saved[-1], case.ensemble.members, case.setup.device) if saved else None
        except restart.Damaged:
            snapshot = None
        if snapshot is None or snapshot.facts["finished"] != case.setup.stop:
            raise InputError(f"The last restart of {case.directory.path} is gone or damaged. Read its history instead.")
        self._loop.restore(snapshot)

    def _latest(self, model: str, name: str) -> Tensor:
        """A field comes from the state if that holds or decides it, and otherwise from the last step's frames."""
        fields = self.fields[model]
        step = self._last_step(model)
        state = self._loop.states[model]
        held = fields.with_surface(fields.read(state, step))
        if name in held:
            return held[name][:, -1]
        frames: Tensors = {**self._loop.latest_frames.get(model, {}), **fields.decided_by(state, step)}
        exported = fields.exported[name]
        if any(export.name not in frames for export in exported.exports):
            raise InputError(f"The state of {model} does not hold {name}, so it is known only after the next advance.")
        latest = {export.name: frames[export.name][:, -1:] for export in exported.exports}
        return exported.frames(latest, [step.start, step.end])[-1].values
