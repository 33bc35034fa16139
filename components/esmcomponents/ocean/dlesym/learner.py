"""How `dlesym` is trained: its rollout and its loss."""

from functools import cached_property

import torch
from torch import Tensor

from esmcomponents.ocean.dlesym.emulator import Emulator
from esmcomponents.ocean.dlesym.loss import PatchEnergyScore
from esmcomponents.ocean.dlesym.recipe import Recipe
from esmcomponents.ocean.emulation.calibration import filled_rows
from esmcomponents.ocean.emulation.learner import EmulatorLearner
from esmdriver.namelist.training import Stage
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.training.learner import Noise


class Learner(EmulatorLearner):
    """Trains DLESyM-Ocean as the paper does: by the patch energy score of a small ensemble, along a rollout."""

    Emulator = Emulator

    def __init__(self, recipe: Recipe, data: TrainingSet) -> None:
        super().__init__(recipe, data)
        torch.nn.init.zeros_(self.module.network.head.weights[0])  # Training starts from persistence.

    @cached_property
    def _score(self) -> PatchEnergyScore:
        recipe = self.module.recipe
        return PatchEnergyScore(self.module.wet, self.module.grid.nside, recipe.alpha, recipe.area_weight)

    def window(self, stage: Stage) -> int:
        """Returns the records in one sample: two to start from, and two for each call."""
        return 2 + 2 * stage.calls

    def loss(self, batch: Batch, stage: Stage, noise: Noise) -> dict[str, Tensor]:
        """Returns each channel's score in units of its `tendency_std`, averaged over the calls that are scored."""
        emulator = self.module
        recipe = emulator.recipe
        rows = filled_rows(emulator, batch.values, self.data.calendar, min(batch.times))
        truth, forcing = rows.tensor_split([emulator.channels], 2)
        z = noise("z", stage.calls, recipe.members, emulator.noise_size)

        def for_each_member(x: Tensor) -> Tensor:
            return x.repeat_interleave(recipe.members, 0)

        state = for_each_member(truth[:, :2])
        scores = []
        for call in range(stage.calls):
            predicted = slice(2 * call + 2, 2 * call + 4)
            season = {key: for_each_member(x) for key, x in self.season(batch, 2 * call + 1).items()}
            state = stage.call(
                emulator, state, for_each_member(forcing[:, predicted]), season, z[:, call].flatten(0, 1)
            )
            if stage.scores(call):
                members = state.unflatten(0, (-1, recipe.members)).transpose(0, 1)
                scores.append(self._score(members, truth[:, predicted]) / emulator.tendency_std[:, 0])
        return dict(zip(self.terms, torch.stack(scores).mean(0)))
