"""The part of an emulator's `Learner` that does not depend on its loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor

from esmcomponents.ocean.emulation.calibration import calibrate
from esmcomponents.ocean.emulation.channels import Variable
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmdriver.component import Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.training import Stage
from esmdriver.rundir.experiment import differences
from esmdriver.training.data import Batch, TrainingSet
from esmdriver.weights import Weights


@contextmanager
def frozen(like: Tensor) -> Iterator[None]:
    """For a part that is not being trained: it runs as in a run, on the tuned kernels."""
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        yield


class EmulatorLearner:
    Emulator: ClassVar[Any]
    parts: tuple[str | None, ...] = (None,)  # What a stage's `part` may be.

    def __init__(self, recipe: EmulatorRecipe, data: TrainingSet) -> None:
        middles = recipe.forcing if recipe.forcing_time == "middle" else []
        stored = data.select([*recipe.fields, *recipe.forcing], recipe.grid, recipe.frame, recipe.depth, middles)
        variables = {name: Variable(name, entry.units, entry.mean, entry.depth) for name, entry in stored.items()}
        self.module = self.Emulator(
            recipe, *([variables[n] for n in names] for names in (recipe.fields, recipe.forcing))
        )
        self.terms: list[str] = list(self.module.labels)
        self.data = data
        self.trained: list[str] = []  # The parts, in the order of their training.

    def calibrate(self) -> None:
        calibrate(self.module, self.data)

    def plan(self, stages: Sequence[Stage], start: Weights | None) -> None:
        for k, stage in enumerate(stages):
            if stage.part not in self.parts:
                choices = " or ".join(filter(None, self.parts))
                cure = f"Give {choices}." if choices else "Leave 'part' out."
                raise InputError(f"train.stages.{k}.part: {self.module.recipe.type} cannot train that. {cure}")
        earlier = start.model.get("trained", []) if start else []
        self.trained = [*earlier, *(stage.part or "all" for stage in stages)]
        if start:
            with start.reading():
                theirs = start.model | {"recipe": type(self.module.recipe)(**start.model["recipe"]).resolved()}
            free = tuple(f"recipe.{key}" for key in (*self.module.recipe.FREE, "at_least", "depth"))
            for key, old, new in differences(theirs, self.describe()):
                if key != "trained" and not key.startswith(free):
                    key = key.replace("recipe.", "model.")
                    raise InputError(f"train.weights: {start.location} has {key}: {old}, and this training has {new}.")

    def describe(self) -> dict[str, Any]:
        emulator = self.module
        variables = {
            key: [asdict(v) | {"depth": v.depth and list(v.depth)} for v in getattr(emulator, key)]
            for key in ("fields", "forcing")
        }
        return {"recipe": emulator.recipe.resolved(), **variables, "trained": self.trained}

    def season(self, batch: Batch, frames: int) -> dict[str, Tensor]:
        """Each sample's season, for the step that starts so many `frames` after the end of its first record."""
        calendar, frame = self.data.calendar, self.module.recipe.frame
        each = [self.module.season(calendar, calendar.add(time, frame, frames)) for time in batch.times]
        return {key: torch.cat([season[key] for season in each]) for key in each[0]}

    def forcing(self, batch: Batch, first: int, count: int) -> Tensors:
        return {v.name: batch.values[v.name][:, first : first + count] for v in self.module.forcing}

    def state(self, batch: Batch, first: int, centres: Tensor) -> Tensor:
        """Normalised records from `first` on, one for each of the centres."""
        fields = {v.name: batch.values[v.name][:, first : first + centres.shape[1]] for v in self.module.fields}
        state = self.module.normal_state(fields, centres)
        if not state.sum().isfinite():
            date = self.data.calendar.text(min(batch.times))
            raise InputError(f"The training data have missing values at or soon after {date}.")
        return state
