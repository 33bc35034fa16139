"""`dlesym`: the emulator as a component."""

from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from esmcomponents.ocean.dlesym.learner import Learner
from esmcomponents.ocean.dlesym.recipe import Blocks, Dilations, Recipe
from esmcomponents.ocean.emulation.component import RANDOM, EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.inflation import inflated, noise_for_draws
from esmcomponents.ocean.emulation.recipe import Depths, Names, Widths
from esmdriver.component import Tensors
from esmdriver.namelist.values import GridName
from esmdriver.step import Step
from esmkernels.backends import current_choice
from esmkernels.precision import torch_precision

# On a GPU our kernels give a member the same bits in a batch of any size, so members are joined up to these limits.
# cuDNN and cuBLAS do not, so where they stand in for a kernel, each member goes alone.
MOST_MEMBERS, MOST_CELLS = 50, 2**19
BATCHING = "gpu.batching"  # Gives way like a kernel, if a card shows otherwise.


class Dlesym(EmulatedOcean):
    Recipe, Learner = Recipe, Learner
    KERNELS = ("conv", "pointwise", "norm")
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
        member_bytes = 4 * cells * (6 * emulator.recipe.widths[0] + 12 * emulator.channels)
        if gpu:
            return 1, member_bytes * (self._joined_members() or 1)
        return max(1, min(5, 2**14 // cells)), member_bytes

    def _joined_members(self) -> int | None:
        """The most members in one call, where their number does not matter to the bits."""
        needed = [BATCHING, *(f"gpu.{operation}" for operation in (*self.KERNELS, "linear", "sparse"))]
        if self.device.type != "cuda" or any(map(current_choice().avoids, needed)):
            return None
        return max(1, min(MOST_MEMBERS, MOST_CELLS // self.emulator.grid.cells))

    def try_kernels(self) -> None:
        super().try_kernels()
        if self._joined_members():
            self._try_joining()

    def _try_joining(self) -> None:
        # The network's own result is compared too, since adding it to the state rounds most of its bits away.
        firsts: list[Tensor] = []
        hook = self.emulator.network.register_forward_hook(lambda module, given, result: firsts.append(result[0]))
        with hook, torch_precision(self.precision, self.device):
            alone, joined = self.sample_step(1), self.sample_step(2)
        pairs = [(firsts[0], firsts[len(firsts) // 2]), *((alone[name][0], joined[name][0]) for name in alone)]
        if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
            current_choice().give_way(BATCHING, ArithmeticError("a member's bits depend on the size of its batch"))

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator, initial = self.emulator, self.starting(initial)

        def filled(given: Tensors) -> Tensors:
            return emulator.unpack(emulator.fill(emulator.pack(given, emulator.fields)))

        state = step.map(filled, initial, any_size_up_to=self._joined_members())
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        season = self.emulator.season(step.calendar, step.start)
        noise = noise_for_draws(step, self.emulator.inflation, "z", self.emulator.recipe.noise)

        def call(*batch: Tensors) -> Tensors:
            return self.graphs.call("step", self._call, *batch, season)

        state = step.map(call, state, inputs, noise, any_size_up_to=self._joined_members())
        return state, state

    def _call(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self.emulator
        frames = emulator.pack(state, emulator.fields)
        given = frames, emulator.pack(inputs, emulator.forcing, frames), season
        draws = [emulator(*given, z) for z in noise.values()]
        return emulator.unpack(inflated(draws, emulator.inflation, *emulator.limits))
