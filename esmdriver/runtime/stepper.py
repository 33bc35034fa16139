"""Takes one model through one step. The time loop and the gradients both step in this way."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace

from esmdriver.component import Setup, Tensors
from esmdriver.coupler.state_editor import StateEditor
from esmdriver.coupler.wiring import Wiring
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.runtime.models import Models
from esmdriver.step import Step
from esmkernels.precision import torch_precision

Stepped = tuple[Tensors, Tensors]  # A state, and the frames that led to it.


@dataclass(frozen=True)
class Stepper:
    """A run's models, each with its schedule, its precision and the edits of its state. It keeps no state."""

    setup: Setup
    seed: int
    models: Models
    wiring: Wiring
    ensemble: Ensemble
    state_editors: Mapping[str, StateEditor]

    def times(self, model: str, index: int) -> tuple[int, int]:
        """Returns the start and the end of a model's step. Step -1 makes the initial state, and takes no time."""
        schedule = self.wiring.steps[model]
        return schedule.tick(max(index, 0)), schedule.tick(index + 1)

    def step(self, model: str, index: int, wanted: Set[str] = frozenset()) -> Step:
        """Returns what a model is told of one of its steps."""
        start, end = self.times(model, index)
        return Step(
            calendar=self.setup.calendar,
            start=start,
            end=end,
            wanted=frozenset(wanted),
            ensemble=self.ensemble,
            batch=self.models.numerics[model].batch,
            device=self.setup.device,
            key=(self.seed, self.setup.start, model),
        )

    def initialize(self, model: str, initial: Tensors, step: Step) -> Stepped:
        """Returns a model's first state, with any edits that are due at the start."""
        return self._edited(model, step, lambda own: self.models.instances[model].initialize(initial, own))

    def advance(self, model: str, state: Tensors, inputs: Tensors, step: Step) -> Stepped:
        """Returns a model's state after a step and the edits that follow it."""
        return self._edited(model, step, lambda own: self.models.instances[model].advance(state, inputs, own))

    def frame_edges(self, model: str, index: int) -> list[int]:
        """Returns the times that bound the frames of a model's step."""
        frames = self.wiring.specs[model].frames
        return [self.wiring.steps[model].between(index, k / frames) for k in range(frames + 1)]

    def given_edges(self, model: str, index: int) -> list[int]:
        """Returns the times that bound the frames which a step gives. The initial state gives only one."""
        edges = self.frame_edges(model, index)
        return edges if index >= 0 else edges[-2:]

    def _edited(self, model: str, step: Step, take_step: Callable[[Step], Stepped]) -> Stepped:
        editor = self.state_editors.get(model)
        with torch_precision(self.models.precisions[model], step.device):
            if editor is None:
                return take_step(step)
            state, frames = take_step(replace(step, wanted=step.wanted - editor.increments))
            with step.ensemble.communicator.together():
                return editor.apply(state, frames, step)
