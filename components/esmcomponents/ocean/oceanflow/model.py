"""`oceanflow` as a component. The reference members carry the state, and the flow shapes what is reported."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import Field
from torch import Tensor

from esmcomponents.ocean.emulation.component import GPU_CELLS, EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.latlon import GLORYS_DEPTH
from esmcomponents.ocean.oceanflow.learner import Learner
from esmcomponents.ocean.oceanflow.recipe import Recipe
from esmcomponents.ocean.oceanflow.transport import Transport
from esmdriver.component import Setup, Tensors
from esmdriver.errors import InputError
from esmdriver.step import Step
from esmkernels.graph import Graphs


class Sharded:
    """This process's part of the ensemble, in fixed micro-batches."""

    def __init__(self, step: Step, graphs: Graphs) -> None:
        self._step, self._graphs = step, graphs

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        return list(self._step.statistics(values, names).values())

    def each(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        def on_mappings(batch: Tensors, *shared: Tensors) -> Tensors:
            return {"out": function(*batch.values(), *shared)}

        def call(batch: Tensors) -> Tensors:
            return self._graphs.call(function.__name__, on_mappings, batch, *shared)

        return self._step.map(call, {str(k): x for k, x in enumerate(own)})["out"]


class OceanFlow(EmulatedOcean):
    Recipe, Learner = Recipe, Learner
    KERNELS = ("pointwise", "norm", "axial", "factors")
    RANDOM_DEPTH = tuple(GLORYS_DEPTH[k] for k in (*range(0, 21, 2), *range(21, 33)))
    HISTORY, FORCING = 1, 2

    class Settings(EmulatorSettings):
        variant: Literal["flow", "perlin", "deterministic"] = Field(
            "flow", description="the whole model, its perturbed reference alone, or its reference unperturbed"
        )
        model: Recipe | None = Field(None, description="shapes random weights: any keys of a training's `model`")

    def __init__(self, settings: Settings, setup: Setup, emulator: Any = None) -> None:
        self._variant = settings.variant
        super().__init__(settings, setup, emulator)
        if self._variant == "flow" and self.trained and self.trained[-1] != "flow":
            raise InputError(
                f"The flow of {settings.weights} was not trained for its reference. "
                "Train a stage with 'part: flow', or give 'variant: perlin' or 'deterministic'."
            )

    def sizes(self, gpu: bool) -> tuple[int, int]:
        emulator, cells = self.emulator, self.emulator.grid.cells
        hidden = 8 * max(emulator.recipe.reference.widths) // emulator.recipe.patch**2
        batch = min(20, GPU_CELLS // cells) if gpu else min(5, 2**14 // cells)
        return max(1, batch), 4 * cells * (hidden + 3 * emulator.recipe.response + 16 * emulator.channels)

    def coupled(self, settings: Settings) -> bool:
        return settings.variant == "flow"

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator, initial = self.emulator, self.starting(initial)
        season = emulator.season(step.calendar, step.start)

        def start(given: Tensors) -> Tensors:
            frames = emulator.unpack(emulator.pack(given, emulator.fields).where(emulator.wet, 0))
            return frames | {"/": emulator.normal_state(given, season["centres"][:, 1:2])[:, 0]}

        frames = step.map(start, initial)
        state = frames.pop("/")
        return {"reference": state if emulator.recipe.renew else self._perturbed(state, season, step)}, frames

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator, members, before = self.emulator, Sharded(step, self.graphs), state["reference"]
        season = emulator.season(step.calendar, step.start)
        before = self._perturbed(before, season, step) if emulator.recipe.renew else before
        if all(len(x) == 1 for x in inputs.values()):
            after = members.each(emulator.advance, [before], season, emulator.prepare(inputs, season))
        else:
            after = members.each(self._forced, [before, *(inputs[v.name] for v in emulator.forcing)], season)
        renewed = emulator.recipe.renew and self._variant != "deterministic"
        state = {"reference": emulator.carried(after, before - state["reference"], season) if renewed else after}
        if not step.wanted:
            return state, {}
        reported = after
        if self._variant == "flow":
            forcing = {
                name: members.reduce(x.expand(len(after), *x.shape[1:]), "mean")[0] for name, x in inputs.items()
            }
            transport = Transport(emulator, members, season, emulator.surroundings(forcing, season))
            reported = transport(before, after, self._normal("residual", step))
        return state, step.map(lambda x: emulator.physical(x["/"], season), {"/": reported})

    def _forced(self, state: Tensor, *others: Any) -> Tensor:
        """For members that each have their own forcing."""
        emulator, (*forcing, season) = self.emulator, others
        prepared = emulator.prepare({v.name: x for v, x in zip(emulator.forcing, forcing)}, season)
        return emulator.advance(state, season, prepared)

    def _normal(self, label: str, step: Step) -> Tensor:
        return step.noise(label, self.emulator.perlin.size, self.emulator.channels)

    def _perturbed(self, state: Tensor, season: Tensors, step: Step) -> Tensor:
        if self._variant == "deterministic":
            return state
        own = [state, self._normal("perturbation", step)]
        return Sharded(step, self.graphs).each(self.emulator.perturbed, own, season)
