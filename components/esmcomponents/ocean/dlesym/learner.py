"""How `dlesym` is trained: its rollout and its loss."""

from functools import cached_property

import torch
from torch import Tensor

from esmcomponents.ocean.dlesym.emulator import Emulator
from esmcomponents.ocean.dlesym.loss import PatchEnergyScore
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.ocean.emulation.calibration import filled
from esmcomponents.ocean.emulation.learner import EmulatorLearner
from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.learner import Noise


class Learner(EmulatorLearner):
    Emulator = Emulator

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        torch.nn.init.zeros_(self.module.network.head.weights[0])  # Training starts from persistence.

    @cached_property
    def _score(self) -> PatchEnergyScore:
        return PatchEnergyScore(self.module.wet, self.module.grid.nside, self.module.recipe.alpha)

    def window(self, stage: Stage) -> int:
        return 2 + 2 * stage.calls

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        emulator, recipe = self.module, self.module.recipe
        values = filled(emulator, batch.values, self.data.calendar, min(batch.times))
        truth, forcing = values.tensor_split([emulator.channels], 2)
        z = noise("z", stage.calls, recipe.members, recipe.noise)

        def each(x: Tensor) -> Tensor:
            return x.repeat_interleave(recipe.members, 0)

        state, scores = each(truth[:, :2]), []
        for call in range(stage.calls):
            ahead = slice(2 * call + 2, 2 * call + 4)
            season = {key: each(x) for key, x in self.season(batch, 2 * call + 1).items()}
            state = stage.call(emulator, state, each(forcing[:, ahead]), season, z[:, call].flatten(0, 1))
            if stage.scores(call):
                members = state.unflatten(0, (-1, recipe.members)).transpose(0, 1)
                scores.append(self._score(members, truth[:, ahead]) / emulator.tendency[:, 0])
        return dict(zip(self.terms, torch.stack(scores).mean(0)))
