"""The part of an emulator's component that does not depend on its network: its weights and its `Spec`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, WrapValidator, model_validator

from esmcomponents import geography
from esmcomponents.ocean.emulation.channels import Channels, Variable
from esmcomponents.ocean.emulation.half_precision import try_float16
from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmcomponents.ocean.slab.model import SPUN_UP
from esmdriver import weights
from esmdriver.clock import Calendar, Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError
from esmdriver.fields import ANY, field_of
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
GPU_CELLS = 2**16  # A fixed micro-batch of this many cells keeps a GPU busy. A larger one only wastes slots.
RANDOM_ABOUT = "RANDOM, UNTRAINED WEIGHTS: this run is for timing only, and its output means nothing."


class EmulatorSettings(ComponentSettings):
    weights: Annotated[Location, WrapValidator(lambda value, inner: RANDOM if value == RANDOM else inner(value))] = (
        Field(description="a file from `train`, a URL, builtin:NAME, or `random` for timing")
    )
    initial: Several[AnySource] | None = Field(
        None, description="sources of its fields; only built-in and random weights start without"
    )
    inflation: float = Field(1, gt=0, le=10, description="scales the spread that each step adds, and keeps its mean")

    @model_validator(mode="after")
    def _only_random(self) -> Self:
        if getattr(self, "model", None) and self.weights != RANDOM:
            raise ValueError("'model' shapes random weights, and trained ones bring their own")
        return self

    @property
    def shape(self) -> dict[str, Any]:
        """The keys of the recipe that shape random weights. Trained ones must agree with any that are given."""
        model = getattr(self, "model", None)
        return {key: value for key, value in model.resolved().items() if key in model.model_fields_set} if model else {}


class EmulatedOcean:
    """A subclass steps `self.emulator`, whose call advances `LAG` frames."""

    Settings: ClassVar[Any]
    Recipe: ClassVar[Any]
    Learner: ClassVar[Any]
    KERNELS: ClassVar[Sequence[str]]  # The operations of `esmkernels` that its network uses on any device.
    RANDOM_DEPTH: ClassVar[Sequence[float]]
    HISTORY: ClassVar[int]  # The frames that it starts from.
    FORCING: ClassVar[int]  # The frames of forcing that a step reads, up to its last.

    def __init__(self, settings: EmulatorSettings, setup: Setup, emulator: Any = None) -> None:
        """With an `emulator`, which is one in training, the settings' weights are not read."""
        self.trained: list[str] | None = None
        about, inputs, starts = RANDOM_ABOUT, {}, emulator is not None or settings.weights != RANDOM
        if emulator is None and settings.weights == RANDOM:
            emulator = self._random(self.Recipe(**{"type": settings.type} | settings.shape)).requires_grad_(False)
        elif emulator is None:
            stored = weights.load(settings.weights, settings.type)
            emulator, about = self._stored(stored, settings).requires_grad_(False), stored.about
            inputs, self.trained = {settings.weights: stored.checksum}, stored.model.get("trained")
        self.emulator = emulator = emulator.to(setup.device)
        emulator.inflation = settings.inflation
        frame, grid, calendar = emulator.recipe.frame, emulator.grid, setup.calendar
        if frame.months and setup.start != calendar.month_start(calendar.month(setup.start)):
            raise InputError(f"{settings.weights} steps by calendar months. Start on the first of a month.")
        sources = settings.initial or ([SPUN_UP] if settings.weights.startswith(BUILTIN) else [])
        wet, frames = emulator.unpack(emulator.wet[None, None].cpu()), emulator.LAG
        seas = {name: mask.view(-1, grid.cells).any(0).numpy() for name, mask in wet.items()}
        back = 0.5 * (emulator.recipe.forcing_time == "middle")
        batch, member_bytes = self.sizes(setup.device.type == "cuda")
        self.spec = Spec(
            grid,
            emulator.wet.any(0).cpu().numpy(),
            Duration(frames * frame.months, frames * frame.seconds),
            imports=[self._frames(variable, frames - back, self.FORCING) for variable in emulator.forcing],
            exports=[Export(v.name, v.units, v.mean, v.depth, wet[v.name][0, 0].numpy()) for v in emulator.fields],
            frames=frames,
            initial=[
                replace(self._frames(v, 0, self.HISTORY), wet=seas[v.name])
                for v in emulator.fields
                if sources or starts
            ],
            initial_sources=sources,
            batch=batch,
            about=about,
            inputs=inputs,
            coupled=self.coupled(settings),
            member_bytes=member_bytes,
        )
        self.graphs = Graphs()
        self.precision = set_precision(emulator, self._pick_precision(setup.precision, settings.weights), setup.device)
        self.spec = replace(self.spec, precision=self.precision)

    @property
    def device(self) -> torch.device:
        return self.emulator.wet.device

    def _pick_precision(self, asked: str, origin: str) -> str:
        if self.device.type != "cuda" or asked not in ("auto", "float16"):
            return asked
        trial = try_float16(self.emulator, self.sample_step)
        if asked == "auto":
            return "float16" if trial.accurate and trial.has_headroom else "tf32"
        if not trial.accurate:
            raise InputError(f"{origin} needs a wider range of values than float16 has. Use 'compute.precision: tf32'.")
        return asked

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
        """The frames after one step from made-up fields: the usual values, with white noise of the usual spread."""
        members = max(members, 2) if self.spec.coupled else members
        emulator, calendar = self.emulator, Calendar()
        wanted = frozenset(export.name for export in self.spec.exports)
        ensemble = Ensemble(members, 1, Communicator())
        start = Step(calendar, 0, 0, wanted, ensemble, min(members, self.spec.batch), self.device, ("sample",))
        split, cells = emulator.channels, emulator.grid.cells
        latest = emulator.centre_at(0) + emulator.scale * start.noise("values", self.FORCING, emulator.rows, cells)
        frames = latest[:, -1:, :split] + emulator.tendency * start.noise("changes", self.HISTORY, split, cells)
        fields = emulator.unpack(frames.clamp(*emulator.limits))
        forcing = emulator.unpack(latest[:1, :, split:], emulator.forcing)
        with self.graphs.bypassed():
            state, _ = self.initialize(fields, start)
            return self.advance(state, forcing, replace(start, end=calendar.add(0, self.spec.step)))[1]

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        raise NotImplementedError

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        raise NotImplementedError

    @classmethod
    def around(cls, emulator: Channels, setup: Setup) -> Self:
        """For rollouts during training."""
        return cls(cls.Settings(type=emulator.recipe.type, weights=RANDOM), setup, emulator)

    def sizes(self, gpu: bool) -> tuple[int, int]:
        """The members in a micro-batch, and the working memory of each."""
        raise NotImplementedError

    def coupled(self, settings: Any) -> bool:
        return False

    def starting(self, initial: Tensors) -> Tensors:
        """The initial fields. Random weights may start from typical values."""
        emulator = self.emulator
        typical = emulator.centre_at(0)[None, None, : emulator.channels]
        return initial or emulator.unpack(typical.expand(1, self.HISTORY, -1, emulator.grid.cells))

    def _frames(self, variable: Variable, last: float, count: int) -> Import:
        """So many frames, of which the last ends `last` frames after the step's start."""
        ends, frames = [last - k for k in reversed(range(count))], self.emulator.LAG
        when = [((end - variable.mean) / frames, end / frames) for end in ends]
        return Import(variable.name, variable.units, when, variable.depth)

    def _stored(self, stored: weights.Weights, settings: EmulatorSettings) -> Channels:
        with stored.reading():
            recipe = self.Recipe(**stored.model["recipe"])
            groups = ([Variable(**entry) for entry in stored.model[key]] for key in ("fields", "forcing"))
            held = sum(tensor.nbytes for tensor in stored.tensors.values())
            complaint = f"{stored.location} describes a far larger model than it holds."
            with AllocationLimit(4 * held + (1 << 28), complaint):
                emulator = self.Learner.Emulator(
                    recipe, *([replace(v, depth=v.depth and tuple(v.depth)) for v in group] for group in groups)
                )
            emulator.load_state_dict(stored.tensors)
        emulator.raise_limits()
        for key, value in settings.shape.items():
            if value != (own := recipe.resolved().get(key)):
                raise InputError(f"{settings.weights} was trained with {key}: {own}, not {value}. Leave '{key}' out.")
        return emulator

    def _random(self, recipe: EmulatorRecipe) -> Channels:
        def variable(name: str, mean: bool) -> Variable:
            field = field_of(name)
            return Variable(
                name, field.units, mean, tuple(recipe.depth or self.RANDOM_DEPTH) if field.layered else None
            )

        fields = [variable(name, self.Learner.Emulator.LAG == 1) for name in recipe.fields]
        forcing = [variable(name, recipe.forcing_time == "mean") for name in recipe.forcing]
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            emulator = self.Learner.Emulator(recipe, fields, forcing)
            for parameter in emulator.parameters():
                if parameter is not emulator.embedding and parameter.ndim > 1 and not parameter.any():
                    parameter.normal_(0, min(0.1, parameter.shape[-1] ** -0.5))  # Lets the noise through.
        typical = [field_of(name).typical for name in emulator.names]
        low, high = torch.tensor([(-1, 1) if span == ANY else span for span in typical], dtype=torch.float32).T[
            ..., None
        ]
        middle, emulator.scale[:] = (low + high) / 2, (high - low) / 4
        emulator.centre[:] = middle[emulator.centred]
        if len(emulator.centred) < emulator.rows:
            emulator.level[:] = middle
        emulator.tendency[:] = 1e-3 * emulator.scale[: emulator.channels]  # Small, so that long runs stay finite.
        emulator.wet[:] = torch.tensor(geography.sea(emulator.grid))
        emulator.set_constants()
        return emulator
