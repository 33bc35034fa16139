"""An emulator's fields as normalised channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe
from esmcomponents.ocean.landfill import zonal_fill
from esmcomponents.seasons import seasonal
from esmdriver.clock import Calendar
from esmdriver.component import Depth
from esmdriver.fields import field_of
from esmdriver.grids.shapes import named_grid
from esmkernels.sparse import Sparse
from esmkernels.transfer import to_device

LOCAL_NODES = 12


@dataclass(frozen=True)
class Variable:
    name: str
    units: str
    mean: bool  # Its frames are means, not instants.
    depth: Depth = None

    @property
    def levels(self) -> int:
        return len(self.depth) if self.depth else 1

    @property
    def labels(self) -> list[str]:
        return [f"{self.name}@{z:g}" for z in self.depth] if self.depth else [self.name]


class Channels(nn.Module):
    """Each level of each field is a channel. The buffers have a row for each of the state's, then of the forcing's.

    `centre` is a mean or, with `seasons`, a map for each part of the year. With `anomalies` it has only those fields'
    rows, and `level` has the means. `scale` is the spread about the centre, and `tendency` that of a call's change.
    `floor` is the least value in the training data. `local` holds two maps for each part of the year: the share of an
    anomaly that outlasts a frame, and the spread of what that leaves unexplained, over `tendency`.
    """

    LAG = 1  # The frames that a call advances.
    inflation = 1.0  # Of the spread that a step adds, in a run.

    centre: Tensor
    level: Tensor
    scale: Tensor
    tendency: Tensor
    floor: Tensor
    wet: Tensor
    local: Tensor
    limits: Tensor

    def __init__(self, recipe: EmulatorRecipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__()
        self.recipe, self.fields, self.forcing, self.grid = recipe, fields, forcing, named_grid(recipe.grid)
        self.labels = [label for field in fields for label in field.labels]
        self.names = [v.name for v in (*fields, *forcing) for _ in range(v.levels)]  # Of each row.
        self.channels, self.rows, cells = len(self.labels), len(self.names), self.grid.cells
        some = recipe.anomalies if recipe.seasons else None
        self.centred = [row for row, name in enumerate(self.names) if not some or name in some]
        self.embedding = nn.Parameter(torch.zeros(recipe.embedding, cells))
        self.register_buffer(
            "centre", torch.zeros(recipe.seasons or 1, len(self.centred), cells if recipe.seasons else 1)
        )
        if len(self.centred) < self.rows:
            self.register_buffer("level", torch.zeros(self.rows, 1))
        self.register_buffer("scale", torch.ones(self.rows, 1))
        self.register_buffer("tendency", torch.ones(self.channels, 1))
        self.register_buffer("floor", torch.zeros(self.channels, 1))
        self.register_buffer("wet", torch.ones(self.channels, cells, dtype=torch.bool))
        if recipe.local:
            nodes = min(recipe.seasons or 1, LOCAL_NODES)
            self.register_buffer("local", torch.ones(nodes, 2, self.channels, cells, dtype=torch.float16))
        bounds = [field_of(name).bounds for name in self.names[: self.channels]]
        limits = torch.tensor(bounds, dtype=torch.float32).T[..., None].contiguous()
        self.register_buffer("limits", limits, persistent=False)

    def raise_limits(self) -> None:
        """Enforces `at_least` from now on."""
        for name, lowest in self.unpack(self.limits[None, :1]).items():
            lowest.clamp_(min=self.recipe.at_least.get(name, -torch.inf))

    def set_constants(self) -> None:
        """Fills any buffers that depend on the grid alone."""

    @cached_property
    def _fill(self) -> Sparse:
        return zonal_fill(self.grid, self.wet.cpu().numpy())

    @cached_property
    def _background(self) -> tuple[Tensor, Tensor]:
        year = self.centre
        if len(self.centred) < self.rows:
            year = torch.stack([self.centre_at((k + 0.5) / LOCAL_NODES) for k in range(LOCAL_NODES)])
        return year.mean((0, 2))[:, None], year.std((0, 2))[:, None] + self.scale

    def background(self, centre: Tensor) -> Tensor:
        """A centre's maps, scaled to be inputs themselves."""
        return (centre - self._background[0]) / self._background[1]

    def fill(self, state: Tensor) -> Tensor:
        """Gives land the values of the sea beside it."""
        return self._fill.apply(state.flatten(-2)).view(state.shape)

    def pack(self, tensors: Mapping[str, Tensor], variables: Sequence[Variable], like: Tensor | None = None) -> Tensor:
        """From each variable's `(batch, frame, [depth,] cell)` to channels. With no variables, it is none of `like`."""
        parts = [tensors[v.name] if v.depth else tensors[v.name][:, :, None] for v in variables]
        if not parts and like is not None:
            return like[:, :, :0]
        return torch.cat(parts, 2)

    def unpack(self, state: Tensor, variables: Sequence[Variable] | None = None) -> dict[str, Tensor]:
        """The reverse of `pack`, by default for the state's fields."""
        variables = self.fields if variables is None else variables
        parts = state.split([v.levels for v in variables], 2) if variables else ()
        return {v.name: part if v.depth else part[:, :, 0] for v, part in zip(variables, parts)}

    def phase(self, calendar: Calendar, time: int, frames: int = 0) -> float:
        """The time of year of the frame that ends so many `frames` after `time`. Months count as equal."""
        end = calendar.add(time, self.recipe.frame, frames)
        return (calendar.month(end - 1) % 12 + 0.5) / 12 if self.recipe.frame.months else calendar.phase(end)

    def centre_at(self, phase: float) -> Tensor:
        centre = seasonal(self.centre, phase)
        if len(self.centred) == self.rows:
            return centre
        whole = self.level.repeat(1, self.grid.cells)
        whole[to_device(torch.tensor(self.centred), whole.device)] = centre
        return whole

    def local_at(self, phase: float) -> Tensor:
        """The two maps of `local`, for the frame that is predicted."""
        return seasonal(self.local, phase).float()
