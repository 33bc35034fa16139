"""The part of an emulator's component that does not depend on its network: its weights and its `Spec`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, WrapValidator, model_validator

from esmcomponents.atmosphere.climatology import Climatology
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.ocean.emulation.half_precision import try_float16
from esmcomponents.ocean.emulation.random_weights import random_emulator
from esmcomponents.ocean.slab.model import SPUN_UP
from esmdriver import weights
from esmdriver.clock import Calendar, Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError
from esmdriver.namelist.values import AnySource, ComponentSettings, Location, Several
from esmdriver.parallel.communicator import Communicator
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.registry import BUILTIN
from esmdriver.runtime.limits import AllocationLimit
from esmdriver.step import Step
from esmkernels import selftest
from esmkernels.graph import Graphs
from esmkernels.layers import set_precision
from esmkernels.precision import torch_precision

RANDOM = "random"
RANDOM_ABOUT = "RANDOM, UNTRAINED WEIGHTS: this run is for timing only, and its output means nothing."
NORMAL_CURRENTS = Climatology.Settings(type="climatology", path=["builtin:currents"])
GPU_CELLS = 2**16  # A fixed micro-batch of this many cells keeps a GPU busy. A larger one only wastes slots.
CPU_CELLS = 2**14  # The same for one core.


def _random_or_location(value: Any, as_location: Callable[[Any], str]) -> str:
    return RANDOM if value == RANDOM else as_location(value)


class EmulatorSettings(ComponentSettings):
    """The keys that every emulator has in a run's namelist."""

    weights: Annotated[Location, WrapValidator(_random_or_location)] = Field(
        description="a file from `train`, hf://OWNER/NAME@REVISION/FILE, a URL, builtin:NAME, or `random` for timing"
    )
    initial: Several[AnySource] | None = Field(
        None, description="sources of its fields; only built-in and random weights start without"
    )
    inflation: float = Field(1, gt=0, le=10, description="scales the spread that each step adds, and keeps its mean")

    @model_validator(mode="after")
    def _model_only_with_random_weights(self) -> Self:
        if getattr(self, "model", None) and self.weights != RANDOM:
            raise ValueError("'model' shapes random weights, and trained ones bring their own")
        return self

    @property
    def recipe_keys(self) -> dict[str, Any]:
        """The keys of the recipe that shape random weights. Trained ones must agree with any that are given."""
        model = getattr(self, "model", None)
        if not model:
            return {}
        return {key: value for key, value in model.resolved().items() if key in model.model_fields_set}


class EmulatedOcean:
    """The base class of the emulators' components. It loads `self.emulator`, and a subclass steps it."""

    Settings: ClassVar[Any]
    Recipe: ClassVar[Any]
    Learner: ClassVar[Any]
    KERNELS: ClassVar[Sequence[str]]  # The operations of `esmkernels` that its network uses on any device.
    RANDOM_DEPTH: ClassVar[Sequence[float]]  # The levels of random weights, unless the namelist gives some.
    HISTORY: ClassVar[int]  # The frames that it starts from.
    FORCING: ClassVar[int]  # The frames of forcing that a step reads, up to its last.

    def __init__(self, settings: EmulatorSettings, setup: Setup, emulator: Any = None) -> None:
        """With an `emulator`, which is one in training, the settings' weights are not read."""
        untrained = emulator is None and settings.weights == RANDOM
        stored = None
        if untrained:
            recipe = self.Recipe(**{"type": settings.type} | settings.recipe_keys)
            emulator = random_emulator(self.Learner.Emulator, recipe, self.RANDOM_DEPTH).requires_grad_(False).eval()
        elif emulator is None:
            stored = weights.load(settings.weights, settings.type)
            emulator = self._stored_emulator(stored, settings).requires_grad_(False).eval()
        self.trained: list[str] | None = stored.model.get("trained") if stored else None  # The parts, in order.
        self.emulator = emulator.to(setup.device)
        self.emulator.inflation = settings.inflation

        first_of_month = setup.calendar.month_start(setup.calendar.month(setup.start))
        if emulator.recipe.frame.months and setup.start != first_of_month:
            raise InputError(f"{settings.weights} steps by calendar months. Start on the first of a month.")
        self.spec = self._describe(settings, stored, untrained)
        self.graphs = Graphs()
        # Picking the precision may take a step, which needs the spec.
        precision = self._pick_precision(setup.precision, settings.weights)
        self.precision = set_precision(self.emulator, precision, setup.device)
        self.spec = replace(self.spec, precision=self.precision)

    @classmethod
    def around(cls, emulator: Channels, setup: Setup) -> Self:
        """Returns a component that steps an emulator in training, for rollouts."""
        return cls(cls.Settings(type=emulator.recipe.type, weights=RANDOM), setup, emulator)

    @property
    def device(self) -> torch.device:
        """The device that the emulator is on."""
        return self.emulator.wet.device

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the first state, and the fields at the start."""
        raise NotImplementedError

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state after one step, and the step's frames."""
        raise NotImplementedError

    def batch_size(self) -> int:
        """Returns the number of members in a micro-batch."""
        cells = self.emulator.grid.cells
        if self.device.type == "cuda":
            return max(1, min(20, GPU_CELLS // cells))
        return max(1, min(5, CPU_CELLS // cells))

    def member_bytes(self) -> int:
        """Returns the working memory for each member of a micro-batch."""
        raise NotImplementedError

    def couples_members(self) -> bool:
        """Returns whether the members affect each other."""
        return False

    def initial_or_typical(self, initial: Tensors) -> Tensors:
        """Returns the initial fields or, for random weights that were given none, typical values."""
        emulator = self.emulator
        typical = emulator.mean_at(0)[None, None, : emulator.channels]
        return initial or emulator.unpack(typical.expand(1, self.HISTORY, -1, emulator.grid.cells))

    def try_kernels(self) -> None:
        """Makes each kernel that a step needs compile, and pass its test. Triton compiles one for each shape."""
        if self.device.type == "cuda":
            with torch_precision(self.precision, self.device):
                self.sample_step()
        else:
            for operation in self.KERNELS:
                selftest.try_kernel(operation, self.device)

    @torch.no_grad()
    def sample_step(self, members: int = 1) -> Tensors:
        """Returns the frames after one step from made-up fields: the means, with white noise of the usual spread."""
        if self.spec.coupled:
            members = max(members, 2)
        start = Step(
            calendar=Calendar(),
            start=0,
            end=0,
            wanted=frozenset(export.name for export in self.spec.exports),
            ensemble=Ensemble(members, 1, Communicator()),
            batch=min(members, self.spec.batch),
            device=self.device,
            key=("sample",),
        )
        first_step = replace(start, end=start.calendar.add(0, self.spec.step))
        fields, forcing = self._sample_inputs(start)
        with self.graphs.bypassed():
            state, _ = self.initialize(fields, start)
            _, frames = self.advance(state, forcing, first_step)
        return frames

    def _sample_inputs(self, step: Step) -> tuple[Tensors, Tensors]:
        """Made-up initial fields for each member, and forcing that they share."""
        emulator = self.emulator
        channels = emulator.channels
        cells = emulator.grid.cells
        rows = emulator.mean_at(0) + emulator.std * step.noise("values", self.FORCING, emulator.rows, cells)
        changes = emulator.tendency_std * step.noise("changes", self.HISTORY, channels, cells)
        frames = (rows[:, -1:, :channels] + changes).clamp(*emulator.limits)
        return emulator.unpack(frames), emulator.unpack(rows[:1, :, channels:], emulator.forcing)

    def _pick_precision(self, asked: str, origin: str) -> str:
        if self.device.type != "cuda" or asked not in ("auto", "float16"):
            return asked
        trial = try_float16(self.emulator, self.sample_step)
        if asked == "auto":
            return "float16" if trial.accurate and trial.has_headroom else "tf32"
        if not trial.accurate:
            raise InputError(f"{origin} needs a wider range of values than float16 has. Use 'compute.precision: tf32'.")
        return asked

    def _describe(self, settings: EmulatorSettings, stored: weights.Weights | None, untrained: bool) -> Spec:
        emulator = self.emulator
        frames = emulator.LAG
        frame = emulator.recipe.frame
        masks = emulator.unpack(emulator.wet[None, None].cpu())

        last_forcing = frames - 0.5 if emulator.recipe.forcing_time == "middle" else frames
        imports = [self._import(variable, self.FORCING, last_forcing) for variable in emulator.forcing]
        exports = [Export(v.name, v.units, v.mean, v.depth, masks[v.name][0, 0].numpy()) for v in emulator.fields]

        sources = settings.initial or []
        if not sources and settings.weights.startswith(BUILTIN):
            sources = [SPUN_UP, NORMAL_CURRENTS] if "ssh" in emulator.recipe.fields else [SPUN_UP]
        initial = []
        if sources or not untrained:
            for field in emulator.fields:
                wet_at_any_level = masks[field.name].view(-1, emulator.grid.cells).any(0).numpy()
                initial.append(replace(self._import(field, self.HISTORY, last=0), wet=wet_at_any_level))

        return Spec(
            grid=emulator.grid,
            wet=emulator.wet.any(0).cpu().numpy(),
            step=Duration(frames * frame.months, frames * frame.seconds),
            imports=imports,
            exports=exports,
            frames=frames,
            initial=initial,
            initial_sources=sources,
            batch=self.batch_size(),
            about=stored.about if stored else RANDOM_ABOUT,
            inputs={settings.weights: stored.checksum} if stored else {},
            coupled=self.couples_members(),
            member_bytes=self.member_bytes(),
        )

    def _import(self, variable: Variable, count: int, last: float) -> Import:
        """Asks for `count` frames, of which the last ends `last` frames after the step's start."""
        frames_per_step = self.emulator.LAG
        length = 1 if variable.mean else 0
        ends = [last - k for k in reversed(range(count))]
        when = [((end - length) / frames_per_step, end / frames_per_step) for end in ends]
        return Import(variable.name, variable.units, when, variable.depth)

    def _stored_emulator(self, stored: weights.Weights, settings: EmulatorSettings) -> Channels:
        with stored.reading():
            recipe = self.Recipe(**stored.model["recipe"])
            stored_bytes = sum(tensor.nbytes for tensor in stored.tensors.values())
            complaint = f"{stored.location} describes a far larger model than it holds."
            with AllocationLimit(4 * stored_bytes + (1 << 28), complaint):
                fields = _stored_variables(stored.model["fields"])
                forcing = _stored_variables(stored.model["forcing"])
                emulator = self.Learner.Emulator(recipe, fields, forcing)
            emulator.take_over(stored.tensors)
        emulator.raise_limits()
        for key, asked in settings.recipe_keys.items():
            own = recipe.resolved().get(key)
            if asked != own:
                raise InputError(f"{settings.weights} was trained with {key}: {own}, not {asked}. Leave '{key}' out.")
        return emulator


def _stored_variables(entries: Sequence[dict[str, Any]]) -> list[Variable]:
    """JSON has turned each tuple of depths into a list."""
    variables = [Variable(**entry) for entry in entries]
    return [replace(variable, depth=variable.depth and tuple(variable.depth)) for variable in variables]
