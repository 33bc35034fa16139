"""`phyoceancast`: the emulator as a component. Its state is each field's last two frames."""

import torch
from pydantic import Field

from esmcomponents.ocean.emulation.component import GPU_CELLS, EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.inflation import noise_for_draws
from esmcomponents.ocean.emulation.latlon import GLORYS_DEPTH
from esmcomponents.ocean.phyoceancast.learner import Learner
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmdriver.component import Tensors
from esmdriver.step import Step


class PhyOceanCast(EmulatedOcean):
    Recipe, Learner = Recipe, Learner
    KERNELS = ("pointwise", "norm", "axial", "attention")
    RANDOM_DEPTH = GLORYS_DEPTH
    HISTORY, FORCING = 2, 1

    class Settings(EmulatorSettings):
        model: Recipe | None = Field(None, description="shapes random weights: any keys of a training's `model`")

    def sizes(self, gpu: bool) -> tuple[int, int]:
        emulator, recipe, cells = self.emulator, self.emulator.recipe, self.emulator.grid.cells
        batch = max(1, min(20, GPU_CELLS // cells) if gpu else min(5, 2**14 // cells))
        columns = max(field.levels for field in emulator.fields) * recipe.physics.depth_width
        return batch, 4 * cells * (4 * recipe.features + 6 * recipe.widths[0] + 12 * emulator.channels + 3 * columns)

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator, initial = self.emulator, self.starting(initial)
        state = step.map(lambda x: emulator.unpack(emulator.pack(x, emulator.fields).where(emulator.wet, 0)), initial)
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator = self.emulator
        season = emulator.season(step.calendar, step.start)
        if all(len(x) == 1 for x in inputs.values()):
            season, inputs = season | {"prepared": emulator.prepare(inputs, season)}, {}
        noise = noise_for_draws(step, emulator.inflation, "residual", *emulator.grid.shape, emulator.channels)
        state = step.map(lambda *batch: self.graphs.call("step", self._call, *batch, season), state, inputs, noise)
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def _call(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self.emulator
        prepared = emulator.prepare(inputs, season) if inputs else season["prepared"]
        frames = emulator.normal_state(state, season["centres"][:, :2])
        ahead = emulator.physical(emulator.advance(frames, season, prepared, *noise.values()), season)
        return {name: torch.cat([state[name][:, 1:], frame], 1) for name, frame in ahead.items()}
