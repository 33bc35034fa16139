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
from esmdriver.component import Tensors, add_to_fields
from esmdriver.namelist.values import GridName
from esmdriver.step import Step
from esmkernels.backends import current_choice
from esmkernels.precision import torch_precision

# On a GPU our kernels give a member the same bits in a batch of any size, so members are joined up to these limits.
# cuDNN and cuBLAS do not, so where they stand in for a kernel, each member goes alone.
MAX_JOINED_MEMBERS = 50
MAX_JOINED_CELLS = 2**19
BATCHING = "gpu.batching"  # Gives way like a kernel, if a card shows otherwise.

_SHAPES_RANDOM = "shapes random weights, as in a training's `model`"


class Dlesym(EmulatedOcean):
    """DLESyM-Ocean, a U-Net emulator of the ocean and sea ice on a HEALPix grid. It needs `weights`.

    Its state is each field's last two frames, and a step makes two more.
    """

    Recipe = Recipe
    Learner = Learner
    KERNELS = ("conv", "pointwise", "norm")
    RANDOM_DEPTH = (0.5, 25.0, 50.0, 100.0, 200.0)
    HISTORY = 2
    FORCING = 2

    class Settings(EmulatorSettings):
        grid: GridName | None = Field(None, description=_SHAPES_RANDOM)
        widths: Widths | None = Field(None, description=_SHAPES_RANDOM)
        dilations: Dilations | None = Field(None, description=_SHAPES_RANDOM)
        blocks: Blocks | None = Field(None, description=_SHAPES_RANDOM)
        fields: Names | None = Field(None, description=_SHAPES_RANDOM)
        depth: Depths | None = Field(None, description=_SHAPES_RANDOM)
        forcing: Names | None = Field(None, description=_SHAPES_RANDOM)

        @property
        def recipe_keys(self) -> dict[str, Any]:
            """The keys of the recipe that are given, which here stand beside `weights`."""
            return {key: value for key, value in self.resolved().items() if key in Recipe.model_fields}

        @model_validator(mode="after")
        def _buildable(self) -> Self:
            if self.weights == RANDOM:
                Recipe(**self.recipe_keys)
            return self

    def batch_size(self) -> int:
        """Returns the number of members in a micro-batch. On a GPU it is one, and a step joins several if it may."""
        return 1 if self.device.type == "cuda" else super().batch_size()

    def member_bytes(self) -> int:
        """Returns the working memory for each member of a micro-batch, with those that are joined to it."""
        emulator = self.emulator
        values_per_cell = 6 * emulator.recipe.widths[0] + 12 * emulator.channels
        return 4 * emulator.grid.cells * values_per_cell * (self._joined_members() or 1)

    def _joined_members(self) -> int | None:
        """The most members in one call, or None if their number would change a member's bits."""
        if self.device.type != "cuda":
            return None
        needed = [BATCHING, *(f"gpu.{operation}" for operation in (*self.KERNELS, "linear", "sparse"))]
        if any(current_choice().is_disabled(kernel) for kernel in needed):
            return None
        return max(1, min(MAX_JOINED_MEMBERS, MAX_JOINED_CELLS // self.emulator.grid.cells))

    def try_kernels(self) -> None:
        """Tests each kernel, and then that joining members leaves their results bit-identical."""
        super().try_kernels()
        if self._joined_members():
            self._try_joining()

    def _try_joining(self) -> None:
        # The network's own result is compared too, since adding it to the state rounds most of its bits away.
        outputs: list[Tensor] = []  # The first member's, from each call.
        hook = self.emulator.network.register_forward_hook(lambda module, given, result: outputs.append(result[0]))
        with hook, torch_precision(self.precision, self.device):
            alone = self.sample_step(members=1)
            joined = self.sample_step(members=2)
        pairs = [(outputs[0], outputs[len(outputs) // 2])]
        pairs += [(alone[name][0], joined[name][0]) for name in alone]
        if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
            current_choice().fall_back(BATCHING, ArithmeticError("a member's bits depend on the size of its batch"))

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the two initial frames with their land filled, and the later of them."""
        state = self._with_land_filled(self.initial_or_typical(initial), step)
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the next two frames, which are both the new state and the output."""
        season = self.emulator.season(step.calendar, step.start)
        noise = noise_for_draws(step, self.emulator.inflation, "z", self.emulator.noise_size)

        def in_graph(*batch: Tensors) -> Tensors:
            return self.graphs.call("step", self._advance_batch, *batch, season)

        state = step.map(in_graph, state, inputs, noise, any_size_up_to=self._joined_members())
        return state, state

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with increments of some fields, and with its land filled anew."""
        return self._with_land_filled(add_to_fields(state, increments), step), {}

    def _with_land_filled(self, fields: Tensors, step: Step) -> Tensors:
        emulator = self.emulator

        def fill_land(batch: Tensors) -> Tensors:
            return emulator.unpack(emulator.fill(emulator.pack(batch, emulator.fields)))

        return step.map(fill_land, fields, any_size_up_to=self._joined_members())

    def _advance_batch(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self.emulator
        frames = emulator.pack(state, emulator.fields)
        forcing = emulator.pack(inputs, emulator.forcing, like=frames)
        draws = [emulator(frames, forcing, season, z) for z in noise.values()]
        return emulator.unpack(inflated(draws, emulator.inflation, *emulator.limits))
