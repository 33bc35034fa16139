"""The part of an emulator's `Learner` that does not depend on its loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.calibration import calibrate, require_finite
from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.training import Stage
from esmdriver.rundir.experiment import differences
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.weights import Weights


@contextmanager
def frozen(device: torch.device) -> Iterator[None]:
    """Runs a part that is not being trained as a run would: without gradients, and on the tuned kernels."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class EmulatorLearner:
    """The base class of the emulators' learners. A subclass adds `window` and `loss` to complete the protocol."""

    Emulator: ClassVar[Any]
    parts: tuple[str | None, ...] = (None,)  # What a stage's `part` may be.

    def __init__(self, recipe: EmulatorRecipe, data: TrainingSet) -> None:
        middles = recipe.forcing if recipe.forcing_time == "middle" else []
        stored = data.select([*recipe.fields, *recipe.forcing], recipe.grid, recipe.frame, recipe.depth, middles)
        variables = {name: Variable(name, entry.units, entry.mean, entry.depth) for name, entry in stored.items()}
        fields = [variables[name] for name in recipe.fields]
        forcing = [variables[name] for name in recipe.forcing]
        self.module = self.Emulator(recipe, fields, forcing)
        self.terms: list[str] = list(self.module.labels)
        self.data = data
        self.trained: list[str] = []  # The parts, in the order of their training.

    def calibrate(self) -> None:
        """Fills the emulator's normalisation and masks from the training years."""
        calibrate(self.module, self.data)

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        """Notes which parts will have been trained, and refuses stages or starting weights that do not fit."""
        for k, stage in enumerate(stages):
            if stage.part not in self.parts:
                choices = " or ".join(part for part in self.parts if part)
                cure = f"Give {choices}." if choices else "Leave 'part' out."
                raise InputError(f"train.stages.{k}.part: {self.module.recipe.type} cannot train that. {cure}")
        earlier = start.model.get("trained", []) if start else []
        self.trained = [*earlier, *(stage.part or "all" for stage in stages)]
        if start:
            self._require_same_model(start)

    def _require_same_model(self, start: Weights) -> None:
        recipe_class = type(self.module.recipe)
        with start.reading():
            theirs = start.model | {"recipe": recipe_class(**start.model["recipe"]).resolved()}
        may_differ = tuple(f"recipe.{key}" for key in (*recipe_class.FREE, "at_least", "depth"))
        for key, old, new in differences(theirs, self.describe()):
            if key != "trained" and not key.startswith(may_differ):
                key = key.replace("recipe.", "model.")
                raise InputError(f"train.weights: {start.location} has {key}: {old}, and this training has {new}.")

    def describe(self) -> dict[str, Any]:
        """Returns what the weights store so that the emulator can be built again."""
        return {
            "recipe": self.module.recipe.resolved(),
            "fields": [_as_json(variable) for variable in self.module.fields],
            "forcing": [_as_json(variable) for variable in self.module.forcing],
            "trained": self.trained,
        }

    def season(self, batch: Batch, frames: int) -> dict[str, Tensor]:
        """Returns each sample's season, for the step that starts so many `frames` after the end of its first record."""
        calendar = self.data.calendar
        starts = [calendar.add(time, self.module.recipe.frame, frames) for time in batch.times]
        seasons = [self.module.season(calendar, start) for start in starts]
        return {key: torch.cat([season[key] for season in seasons]) for key in seasons[0]}

    def forcing(self, batch: Batch, first: int, count: int) -> Tensors:
        """Returns `count` records of the forcing, from `first` on."""
        return {v.name: batch.values[v.name][:, first : first + count] for v in self.module.forcing}

    def state(self, batch: Batch, first: int, means: Tensor) -> Tensor:
        """Returns normalised records of the state from `first` on, one for each frame of `means`."""
        records = slice(first, first + means.shape[1])
        fields = {v.name: batch.values[v.name][:, records] for v in self.module.fields}
        state = self.module.normalise(fields, means)
        require_finite(state, self.data.calendar, min(batch.times))
        return state


def _as_json(variable: Variable) -> dict[str, Any]:
    return asdict(variable) | {"depth": variable.depth and list(variable.depth)}
