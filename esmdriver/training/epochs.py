"""The epochs of a training, and the learning rate at each of their steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from esmdriver.namelist.training import Stage, TrainSettings

WARM_UP = 0.03  # The share of a stage over which the rate rises.


@dataclass(frozen=True)
class Epoch:
    """The steps between two validations."""

    stage: Stage
    stage_number: int  # From 1.
    number: int  # Within its stage, from 0.
    first_step: int  # Counted over the whole training.
    first_call: int  # The calls of the model in the rollouts of all earlier epochs.
    steps: int
    averaging: bool  # Its steps enter the moving average of the weights.

    def calls_before(self, step: int) -> int:
        """Returns the calls in all rollouts before a step of this epoch, which is counted over the whole training."""
        return self.first_call + self.stage.calls * (step - self.first_step)

    def rate(self, step: int) -> float:
        """Returns the learning rate at a step of this epoch, which is counted over the whole training."""
        steps_into_stage = self.number * self.steps + step - self.first_step
        progress = (steps_into_stage + 0.5) / (self.stage.epochs * self.steps)
        if self.stage.decay == "root":
            return self.stage.rate * min(progress / WARM_UP, (WARM_UP / progress) ** 0.5)
        return self.stage.rate * min(progress / WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2


def plan_epochs(settings: TrainSettings, available: Sequence[int]) -> list[Epoch]:
    """Returns the epochs of all stages, given how many samples the data hold for each stage."""
    epochs = []
    first_step = first_call = 0
    averaging = False
    for k, stage in enumerate(settings.stages):
        samples = stage.samples or settings.samples or available[k]
        steps = math.ceil(samples / settings.batch)
        for number in range(stage.epochs):
            # Averaging begins after one epoch of warming up, and goes on through later stages.
            averaging = stage.average and (number > 0 or averaging)
            epochs.append(
                Epoch(
                    stage,
                    stage_number=k + 1,
                    number=number,
                    first_step=first_step,
                    first_call=first_call,
                    steps=steps,
                    averaging=averaging,
                )
            )
            first_step += steps
            first_call += steps * stage.calls
    return epochs
