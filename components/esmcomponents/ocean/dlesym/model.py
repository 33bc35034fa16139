"""`dlesym`: the emulator as a component."""

from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.dlesym.learner import Learner
from esmcomponents.ocean.dlesym.recipe import Blocks, Dilations, Recipe
from esmcomponents.ocean.emulation.component import RANDOM, EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.recipe import Depths, Names, Widths
from esmdriver.component import Tensors
from esmdriver.namelist.values import GridName
from esmdriver.step import Step
from esmkernels.graph import Graphed


class Dlesym(EmulatedOcean):
    Recipe, Learner = Recipe, Learner
    RANDOM_DEPTH = (0.5, 25.0, 50.0, 100.0, 200.0)
    HISTORY = FORCING = 2

    class Settings(EmulatorSettings):
        grid: GridName | None = Field(None, description="shapes random weights, as in a training's `model`")
        widths: Widths | None = Field(None, description="shapes random weights, as in a training's `model`")
        dilations: Dilations | None = Field(None, description="shapes random weights, as in a training's `model`")
        blocks: Blocks | None = Field(None, description="shapes random weights, as in a training's `model`")
        fields: Names | None = Field(None, description="shapes random weights, as in a training's `model`")
        depth: Depths | None = Field(None, description="shapes random weights, as in a training's `model`")
        forcing: Names | None = Field(None, description="shapes random weights, as in a training's `model`")

        @property
        def shape(self) -> dict[str, Any]:
            return {key: value for key, value in self.resolved().items() if key in Recipe.model_fields}

        @model_validator(mode="after")
        def _buildable(self) -> Self:
            if self.weights == RANDOM:
                Recipe(**self.shape)
            return self

    def sizes(self, gpu: bool) -> tuple[int, int]:
        emulator, cells = self.emulator, self.emulator.grid.cells
        batch = max(1, min(50, 2**19 // cells) if gpu else min(5, 2**14 // cells))
        return batch, 4 * cells * (6 * emulator.recipe.widths[0] + 12 * emulator.channels)

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator, initial = self.emulator, self.starting(initial)
        state = step.map(lambda given: emulator.unpack(emulator.fill(emulator.pack(given, emulator.fields))), initial)
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        season, graphed = self.emulator.season(step.calendar, step.start), self._graphed
        noise = {"z": step.noise("z", self.emulator.recipe.noise)}
        state = step.map(lambda *batch: graphed(*batch, season), state, inputs, noise)
        return state, state

    @cached_property
    def _graphed(self) -> Graphed:
        return Graphed(self._call)

    def _call(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self.emulator
        frames = emulator.pack(state, emulator.fields)
        given = frames, emulator.pack(inputs, emulator.forcing, frames), season
        ahead = emulator(*given, noise["z"])
        if emulator.inflation != 1:  # The network saturates, so larger noise would not do.
            ahead = emulator(*given, 0 * noise["z"]).lerp_(ahead, emulator.inflation).clamp_(*emulator.limits)
        return emulator.unpack(ahead)
