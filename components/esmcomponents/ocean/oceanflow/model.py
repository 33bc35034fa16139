"""`oceanflow` as a component. The reference members carry the state, and the flow shapes what is reported."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from esmcomponents.ocean.emulation.component import EmulatedOcean, EmulatorSettings
from esmcomponents.ocean.emulation.latlon import GLORYS_DEPTH
from esmcomponents.ocean.oceanflow.learner import Learner
from esmcomponents.ocean.oceanflow.recipe import Recipe
from esmcomponents.ocean.oceanflow.transport import Transport
from esmdriver.component import Setup, Tensors
from esmdriver.errors import InputError
from esmdriver.step import Step
from esmkernels.graph import Graphs

NORMALISED = "/"  # The key of the normalised state among fields, none of which can have this name.


class ShardedMembers:
    """The `Members` of a run: this process's part of the ensemble, in fixed micro-batches and CUDA graphs."""

    def __init__(self, step: Step, graphs: Graphs) -> None:
        self._step = step
        self._graphs = graphs

    def reduce(self, values: Tensor, *names: str) -> Sequence[Tensor]:
        """Returns each of the named statistics over the members of all processes."""
        return list(self._step.statistics(values, names).values())

    def map(self, function: Callable[..., Tensor], own: Sequence[Tensor], *shared: Tensors) -> Tensor:
        """Returns `function(*own, *shared)`, computed one micro-batch at a time."""

        def on_mappings(batch: Tensors, *shared: Tensors) -> Tensors:
            return {"out": function(*batch.values(), *shared)}

        def in_graph(batch: Tensors) -> Tensors:
            return self._graphs.call(function.__name__, on_mappings, batch, *shared)

        return self._step.map(in_graph, {str(k): x for k, x in enumerate(own)})["out"]


class OceanFlow(EmulatedOcean):
    """OceanFlow, an ocean emulator whose members are shaped by flow matching. It needs `weights`.

    Its state is the normalised reference members, and the flow never feeds back.
    """

    Recipe = Recipe
    Learner = Learner
    KERNELS = ("pointwise", "norm", "axial", "factors")
    RANDOM_DEPTH = tuple(GLORYS_DEPTH[k] for k in (*range(0, 21, 2), *range(21, 33)))
    HISTORY = 1
    FORCING = 2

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

    def member_bytes(self) -> int:
        """Returns the working memory for each member of a micro-batch."""
        emulator = self.emulator
        recipe = emulator.recipe
        hidden = 8 * max(recipe.reference.widths) // recipe.patch**2
        return 4 * emulator.grid.cells * (hidden + 3 * recipe.response + 16 * emulator.channels)

    def couples_members(self) -> bool:
        """Returns whether the flow is in use, since it reads summaries of the whole ensemble."""
        return self._variant == "flow"

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the reference members, perturbed unless each step will do that, and the unperturbed fields."""
        emulator = self.emulator
        season = emulator.season(step.calendar, step.start)

        def start(fields: Tensors) -> Tensors:
            normalised = emulator.normalise(fields, season["means"][:, 1:2])[:, 0]
            return emulator.zero_land(fields) | {NORMALISED: normalised}

        frames = step.map(start, self.initial_or_typical(initial))
        reference = frames.pop(NORMALISED)
        if not emulator.recipe.renew:
            reference = self._perturbed(reference, season, step)
        return {"reference": reference}, frames

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Steps the reference members and, if anyone reads this step, reshapes them by the flow."""
        emulator = self.emulator
        members = ShardedMembers(step, self.graphs)
        season = emulator.season(step.calendar, step.start)
        renew = emulator.recipe.renew and self._variant != "deterministic"

        before = self._perturbed(state["reference"], season, step) if renew else state["reference"]
        after = self._advance_reference(before, inputs, season, members)
        carried = emulator.carry_over(after, before - state["reference"], season) if renew else after
        state = {"reference": carried}
        if not step.wanted:
            return state, {}

        reported = after
        if self._variant == "flow":
            mean_forcing = {
                name: members.reduce(x.expand(len(after), *x.shape[1:]), "mean")[0] for name, x in inputs.items()
            }
            transport = Transport(emulator, members, season, emulator.external_inputs(mean_forcing, season))
            reported = transport(before, after, self._normal_values("residual", step))
        frames = step.map(lambda batch: emulator.denormalise(batch[NORMALISED], season), {NORMALISED: reported})
        return state, frames

    def fields_in(self, state: Tensors, step: Step) -> Tensors:
        """Returns the reference members as fields. They are what is stepped, before the flow shapes them."""
        emulator = self.emulator
        mean = emulator.mean_at(emulator.phase(step.calendar, step.end))[: emulator.channels]
        normalised = state["reference"].flatten(1, 2).mT[:, None]
        return emulator.unpack(mean.double() + normalised.double() * emulator.state_std)

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the reference members with increments of some fields."""
        emulator = self.emulator
        reference = state["reference"]
        nothing = emulator.unpack(torch.zeros_like(reference.flatten(1, 2).mT[:, None], dtype=torch.float64))
        change = emulator.pack({**nothing, **increments}, emulator.fields) / emulator.state_std
        return {"reference": (reference + emulator.to_grid(change)[:, 0]).float()}, {}

    def _advance_reference(self, before: Tensor, inputs: Tensors, season: Tensors, members: ShardedMembers) -> Tensor:
        emulator = self.emulator
        forcing_is_shared = all(len(x) == 1 for x in inputs.values())
        if forcing_is_shared:
            prepared = emulator.prepare_reference(emulator.external_inputs(inputs, season))
            return members.map(emulator.advance, [before], season, prepared)
        forcing = [inputs[variable.name] for variable in emulator.forcing]
        return members.map(self._advance_with_own_forcing, [before, *forcing], season)

    def _advance_with_own_forcing(self, state: Tensor, *forcing_and_season: Any) -> Tensor:
        emulator = self.emulator
        *values, season = forcing_and_season
        forcing = {variable.name: x for variable, x in zip(emulator.forcing, values)}
        prepared = emulator.prepare_reference(emulator.external_inputs(forcing, season))
        return emulator.advance(state, season, prepared)

    def _normal_values(self, label: str, step: Step) -> Tensor:
        """The standard normal values that make one pattern for each member and channel."""
        return step.noise(label, self.emulator.noise.size, self.emulator.channels)

    def _perturbed(self, state: Tensor, season: Tensors, step: Step) -> Tensor:
        if self._variant == "deterministic":
            return state
        normal = self._normal_values("perturbation", step)
        return ShardedMembers(step, self.graphs).map(self.emulator.perturbed, [state, normal], season)
