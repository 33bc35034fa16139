"""`dlesym`: the emulator as a component."""

from dataclasses import replace
from typing import Annotated, Any, Self

import torch
from pydantic import WrapValidator, model_validator

from esmcomponents import geography
from esmcomponents.ocean.dlesym.emulator import Emulator, Variable
from esmcomponents.ocean.dlesym.learner import Learner, set_constants
from esmcomponents.ocean.dlesym.recipe import Blocks, Depths, Dilations, Names, Recipe, Widths
from esmcomponents.ocean.slab.model import SPUN_UP
from esmcomponents.seasons import Sun
from esmdriver import weights
from esmdriver.clock import Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError
from esmdriver.fields import ANY, field_of
from esmdriver.namelist.values import AnySource, ComponentSettings, GridName, Location, Several
from esmdriver.registry import BUILTIN
from esmdriver.step import Step
from esmkernels.graph import Graphed
from esmkernels.layers import set_precision

RANDOM = "random"
RANDOM_DEPTH = (0.5, 25.0, 50.0, 100.0, 200.0)
HALF_IS_SAFE = (RANDOM, "builtin:dlesym-demo")  # Random weights have no climate; run/precision.py tested the demo.
RANDOM_ABOUT = "RANDOM, UNTRAINED WEIGHTS: this run is for timing only, and its output means nothing."


class Dlesym:
    Recipe, Learner = Recipe, Learner

    class Settings(ComponentSettings):
        weights: Annotated[Location, WrapValidator(lambda value, inner: RANDOM if value == RANDOM else inner(value))]
        initial: Several[AnySource] | None = None
        # These shape random weights. Trained ones bring their own, with which any that are given must agree.
        grid: GridName | None = None
        widths: Widths | None = None
        dilations: Dilations | None = None
        blocks: Blocks | None = None
        fields: Names | None = None
        depth: Depths | None = None
        forcing: Names | None = None

        @property
        def shape(self) -> dict[str, Any]:
            return {key: value for key, value in self.resolved().items() if key in Recipe.model_fields}

        @model_validator(mode="after")
        def _buildable(self) -> Self:
            if self.weights == RANDOM:
                Recipe(**self.shape)
            return self

    def __init__(self, settings: Settings, setup: Setup) -> None:
        if settings.weights == RANDOM:
            emulator, about, inputs = _random(Recipe(**settings.shape)), RANDOM_ABOUT, {}
        else:
            stored = weights.load(settings.weights, "dlesym")
            emulator, about, inputs = _trained(stored, settings), stored.about, {settings.weights: stored.checksum}
        self._emulator = emulator.to(setup.device).requires_grad_(False)
        automatic = "float16" if setup.device.type == "cuda" and settings.weights in HALF_IS_SAFE else "float32"
        precision = set_precision(emulator, automatic if setup.precision == "auto" else setup.precision, setup.device)
        recipe, grid, wet = emulator.recipe, emulator.grid, emulator.unpack(emulator.wet[None, None].cpu())
        sources = settings.initial or ([SPUN_UP] if settings.weights.startswith(BUILTIN) else [])
        self._sun, self._graphed = Sun(grid, setup.calendar), Graphed(self._call)
        self.spec = Spec(
            grid,
            emulator.wet.any(0).cpu().numpy(),
            Duration(seconds=2 * recipe.frame.seconds),
            imports=[_frames(variable, 0) for variable in emulator.forcing],
            exports=[Export(v.name, v.units, v.mean, v.depth, wet[v.name][0, 0].numpy()) for v in emulator.fields],
            frames=2,
            initial=[_frames(variable, -1) for variable in emulator.fields if sources or settings.weights != RANDOM],
            initial_sources=sources,
            batch=max(1, min(50, 2**19 // grid.cells) if setup.device.type == "cuda" else min(5, 2**14 // grid.cells)),
            precision=precision,
            about=about,
            inputs=inputs,
            member_bytes=4 * grid.cells * (6 * recipe.widths[0] + 12 * emulator.channels),
        )

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        emulator = self._emulator
        if not initial:  # Random weights start from typical values.
            typical = emulator.unpack(
                emulator.centre[None, :, : emulator.channels].expand(1, 2, -1, emulator.grid.cells)
            )
            initial = dict(typical)
        state = step.map(lambda given: emulator.unpack(emulator.fill(emulator.pack(given, emulator.fields))), initial)
        return state, {name: frames[:, 1:] for name, frames in state.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        season = self._emulator.season(self._sun, step.calendar, step.start)
        noise = {"z": step.noise("z", self._emulator.recipe.noise)}
        state = step.map(lambda *batch: self._graphed(*batch, season), state, inputs, noise)
        return state, state

    def _call(self, state: Tensors, inputs: Tensors, noise: Tensors, season: Tensors) -> Tensors:
        emulator = self._emulator
        frames, forcing = emulator.pack(state, emulator.fields), emulator.pack(inputs, emulator.forcing)
        return emulator.unpack(emulator(frames, forcing, season["centre"], season["maps"], noise["z"]))


def _frames(variable: Variable, first: float) -> Import:
    """The two frames of the step that begins `first` steps from now."""
    when = [(end - 0.5 * variable.mean, end) for end in (first + 0.5, first + 1)]
    return Import(variable.name, variable.units, when, variable.depth)


def _trained(stored: weights.Weights, settings: Dlesym.Settings) -> Emulator:
    with stored.reading():
        recipe = Recipe(**stored.model["recipe"])
        fields, forcing = ([Variable(**entry) for entry in stored.model[key]] for key in ("fields", "forcing"))
        fields, forcing = ([replace(v, depth=v.depth and tuple(v.depth)) for v in group] for group in (fields, forcing))
        emulator = Emulator(recipe, fields, forcing)
        emulator.load_state_dict(stored.tensors)
    for name, lowest in emulator.unpack(emulator.limits[None, :1]).items():
        lowest.clamp_(min=recipe.at_least.get(name, -torch.inf))
    for key, value in settings.shape.items():
        if value != (own := recipe.resolved().get(key)):
            raise InputError(f"{settings.weights} was trained with {key}: {own}, not {value}. Leave '{key}' out.")
    return emulator


def _random(recipe: Recipe) -> Emulator:
    def variable(name: str, mean: bool) -> Variable:
        field = field_of(name)
        return Variable(name, field.units, mean, tuple(recipe.depth or RANDOM_DEPTH) if field.layered else None)

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        emulator = Emulator(
            recipe, [variable(n, False) for n in recipe.fields], [variable(n, True) for n in recipe.forcing]
        )
        for parameter in emulator.network.parameters():
            if parameter.ndim > 1 and not parameter.any():
                parameter.normal_(0, 0.1)  # Lets the noise through.
    typical = [field_of(v.name).typical for v in (*emulator.fields, *emulator.forcing) for _ in range(v.levels)]
    low, high = torch.tensor([(-1, 1) if span == ANY else span for span in typical], dtype=torch.float32).T[..., None]
    emulator.centre[0], emulator.scale[:] = (low + high) / 2, (high - low) / 4
    emulator.tendency[:] = 1e-3 * emulator.scale[: emulator.channels]  # Small, so that long runs stay finite.
    emulator.wet[:] = torch.tensor(geography.sea(emulator.grid))
    set_constants(emulator)
    return emulator
