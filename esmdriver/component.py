"""What the driver asks of a component, and what it offers one.

A component is a class in the entry-point group `esmdriver.components`. It has a `Settings` class, is built from
`(settings, setup)`, and is a `Source` if its settings derive from `SourceSettings` and a `Model` otherwise.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Calendar, Duration
from esmdriver.fields import Field
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.values import SourceSettings

if TYPE_CHECKING:
    from esmdriver.step import Step
    from esmkernels.sparse import Sparse

Tensors = Mapping[str, Tensor]
Depth = tuple[float, ...] | None
Fill = Callable[[Grid, np.ndarray], "Sparse | None"]  # Gives the map that fills a source's land, from its grid and sea.


@dataclass(frozen=True)
class Setup:
    """What a component is told of its run when it is built. Times are whole seconds since 1970 on the calendar."""

    calendar: Calendar
    start: int
    stop: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "auto"
    first_need: int | None = None  # The first time that a model reads from a source, where that is not `start`.
    observed_only: bool = False  # A source is to leave what was not observed missing, as the truth of a score must.

    @property
    def plain_precision(self) -> str:
        """The precision of a plain torch network: on a GPU it may use TF32, unless float32 is asked for."""
        return "tf32" if self.device.type == "cuda" and self.precision != "float32" else "float32"


@dataclass(frozen=True)
class Series:
    """One field of a source, as records in time order on the run's calendar."""

    origin: str  # Names the data in messages.
    grid: Grid
    bounds: np.ndarray  # [record, 2]: the interval that a record is the mean of, or its instant twice.
    load: Callable[[int], Tensor]  # A record as float32 `(member, [depth,] cell)` in the field's units.
    depth: Depth = None
    members: int = 1
    cadence: int = 0  # Instants more than 1.5 times this apart have a gap between them.
    slack: int = 0  # For how long before the first instant, and after the last, their values hold.
    monthly: bool = False  # The records are means of calendar months.
    dated: bool = True  # False for a climatology.
    cache: bool = False  # The records were made for one model, and may only be used just as they are.
    notes: tuple[str, ...] = ()  # How the data were understood, for `check`.
    thread_safe: bool = False  # `load` may run while another field's does.
    question: str = ""  # What must be settled before a state is taken from these records, if their times are in doubt.


class Source(Protocol):
    """A component that gives fields which depend on time alone, and has no state."""

    inputs: Mapping[str, str]  # The files read, each with a mark that changes when its content does.

    def series(self, field: Field) -> Series | None:
        """Returns the field's records, or None if the source does not hold it."""


@dataclass(frozen=True)
class Import:
    """A field that a model reads, as `(member or 1, when, [depth,] cell)`.

    Each of `when` is an interval to average over, or an instant given twice, in steps from the step's start. So
    `(0, 1)` is the mean over the step, and `(0, 0)` is the value at its start.
    """

    name: str
    units: str
    when: Sequence[tuple[float, float]] = ((0, 1),)
    depth: Depth = None
    wet: np.ndarray | None = None  # `(cell,)`: where a source must cover it, if not just in the model's wet cells.
    optional: bool = False  # It is among the inputs only if another model exports it.
    cover_of: str | None = None  # Makes it a constant: the share of each cell where this other import has values.
    fill: Fill | None = None  # For a model that was trained on data whose land was filled in before regridding.


@dataclass(frozen=True)
class Export:
    """A field that a model gives, as `(member, frame, [depth,] cell)`.

    The frames divide the step evenly, or into calendar months. Each is the mean over its part, or the instant at its
    end.
    """

    name: str
    units: str
    mean: bool = False  # True if the frames are means, and False if they are instants.
    depth: Depth = None
    wet: np.ndarray | None = None  # `([depth,] cell)`, where it differs from the model's.


@dataclass(frozen=True)
class Spec:
    """What a model declares: its grid, its step, and the fields that it reads and gives."""

    grid: Grid
    wet: np.ndarray  # `(cell,)`: True where the model's fields have a value.
    step: Duration
    imports: Sequence[Import]
    exports: Sequence[Export]
    frames: int = 1  # How many times each export is given in a step.
    initial: Sequence[Import] = ()  # The fields that `initialize` gets. Their `when` ends at 0 or before.
    initial_sources: Sequence[SourceSettings] = ()  # Each field of `initial` comes from the first that has it.
    batch: int = 1  # Members in a micro-batch. It may depend on the model, grid and device kind, and nothing else.
    precision: str | None = None  # The one in use, if the model sets it. By default, `Setup.plain_precision`.
    about: str = ""  # What the model is and is good for. Every output carries this.
    inputs: Mapping[str, str] = field(default_factory=dict)  # Files such as weights, each with its checksum.
    coupled: bool = False  # Members affect each other, so each depends on the ensemble's size.
    goes_first: bool = False  # It reads other models only at its step's start, so it runs ahead of any that need it.
    member_bytes: int = 0  # Working memory for each member of a micro-batch, for `check`.
    differentiable: bool = True  # torch can follow its whole step, as `sensitivity` needs.


class Model(Protocol):
    """A component that has a state and steps it forward in time, for all of a process's members at once.

    The state is a flat mapping of finite tensors with the member first. The driver owns it: a model keeps nothing else
    that changes, and changes no tensor that it was given or has returned.

    A model that is built on `esmkernels` may also have `try_kernels()`, which a new run calls before its first step.

    Edits of the state, and `simulate`, go through `fields_in` and `add_to_fields` below. A model whose state is not its
    exports as they are has two methods in their place:

    - `fields_in(state, step)` returns the exports that the state holds at `step.end`.
    - `add_to_state(state, increments, step)` takes increments of some of those, and returns the new state with the
      frames of any other exports that follow from it.
    """

    spec: Spec

    def initialize(self, initial: Tensors, step: "Step") -> tuple[Tensors, Tensors]:
        """Returns the state at the run's start, and each export's frame that ends there."""

    def advance(self, state: Tensors, inputs: Tensors, step: "Step") -> tuple[Tensors, Tensors]:
        """Returns the state at `step.end`, and the frames of at least the exports in `step.wanted`."""


def wet_of(export: Export, spec: Spec) -> np.ndarray:
    """Returns the cells in which an export has values, as `([depth,] cell)`."""
    shape = (len(export.depth), spec.grid.cells) if export.depth else (spec.grid.cells,)
    return np.broadcast_to(spec.wet if export.wet is None else export.wet, shape)


def fields_in(spec: Spec, state: Tensors) -> dict[str, Tensor]:
    """Returns the tensors of a state that have an export's name and shape, each as `(member, frame, [depth,] cell)`.

    The frames are the latest ones. A tensor may lack their axis if it holds only one.
    """
    fields = {}
    for export in spec.exports:
        shape = wet_of(export, spec).shape
        values = state.get(export.name)
        if values is not None and shape in (values.shape[1:], values.shape[2:]):
            fields[export.name] = values.reshape(len(values), -1, *shape)
    return fields


def add_to_fields(state: Tensors, increments: Tensors) -> dict[str, Tensor]:
    """Returns a state with increments added to some of the tensors that `fields_in` gives."""
    changed = dict(state)
    for name, increment in increments.items():
        old = state[name]
        changed[name] = (old + increment.reshape(old.shape)).to(old.dtype)
    return changed
