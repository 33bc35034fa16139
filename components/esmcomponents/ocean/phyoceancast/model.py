"""`phyoceancast`: the emulator as a component. Its state is each field's last two frames."""

import torch
from pydantic import Field

from esmcomponents.ocean.emulation.component import EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.inflation import noise_for_draws
from esmcomponents.ocean.emulation.latlon import GLORYS_DEPTH
from esmcomponents.ocean.phyoceancast.learner import Learner
from esmcomponents.ocean.phyoceancast.recipe import Recipe
from esmdriver.component import Tensors
from esmdriver.step import Step


class PhyOceanCast(EmulatedOcean):
    """PhyOceanCast, an ocean emulator that draws each step from a diffusion model. It needs `weights`."""

    Recipe = Recipe
    Learner = Learner
    KERNELS = ("pointwise", "norm", "axial", "attention")
    RANDOM_DEPTH = GLORYS_DEPTH
    HISTORY = 2
    FORCING = 1

    class Settings(EmulatorSettings):
        model: Recipe | None = Field(None, description="shapes random weights: any keys of a training's `model`")

    def member_bytes(self) -> int:
        """Returns the working memory for each member of a micro-batch."""
        emulator = self.emulator
        recipe = emulator.recipe
        column = max(field.levels for field in emulator.fields) * recipe.physics.depth_width
        values_per_cell = 4 * recipe.features + 6 * recipe.widths[0] + 12 * emulator.channels + 3 * column
        return 4 * emulator.grid.cells * values_per_cell

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the two initial frames with zeros on land, and the later of them."""
        state = step.map(self.emulator.zero_land, self.initial_or_typical(initial))
        return state, _latest(state)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the last two frames after one step, and the new one of them."""
        emulator = self.emulator
        season = emulator.season(step.calendar, step.start)
        forcing_is_shared = all(len(x) == 1 for x in inputs.values())
        if forcing_is_shared:
            season["prepared"] = emulator.prepare(inputs, season)
            inputs = {}
        noise = noise_for_draws(step, emulator.inflation, "residual", *emulator.grid.shape, emulator.channels)

        def in_graph(*batch: Tensors) -> Tensors:
            return self.graphs.call("step", self._advance_batch, *batch, season)

        state = step.map(in_graph, state, inputs, noise)
        return state, _latest(state)

    def _advance_batch(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self.emulator
        prepared = emulator.prepare(inputs, season) if inputs else season["prepared"]
        frames = emulator.normalise(state, season["means"][:, :2])
        drawn = emulator.denormalise(emulator.advance(frames, season, prepared, *noise.values()), season)
        return {name: torch.cat([state[name][:, 1:], frame], 1) for name, frame in drawn.items()}


def _latest(state: Tensors) -> Tensors:
    return {name: frames[:, 1:] for name, frames in state.items()}
