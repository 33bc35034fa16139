"""An emulator's fields as normalised channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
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

LOCAL_NODES = 12  # The most parts of the year that `Channels.local` has maps for.


@dataclass(frozen=True)
class Variable:
    """A field of an emulator's state or forcing. Weights store these attributes under their names."""

    name: str
    units: str
    mean: bool  # Its frames are means, not instants.
    depth: Depth = None

    @property
    def levels(self) -> int:
        """The number of its channels."""
        return len(self.depth) if self.depth else 1

    @property
    def labels(self) -> list[str]:
        """A name for each of its channels, such as `thetao@25`."""
        return [f"{self.name}@{z:g}" for z in self.depth] if self.depth else [self.name]


class Channels(nn.Module):
    """The base class of the emulators: a module that holds the normalisation and the masks of its channels.

    Each level of each field of the state is a channel. The rows are those channels, followed by the forcing's.
    """

    LAG = 1  # The frames that a call advances.
    # The attributes that have another name in weights, checkpoints and prepared stores.
    STORED_NAMES: ClassVar[dict[str, str]] = {
        "mean": "centre",
        "constant_mean": "level",
        "std": "scale",
        "tendency_std": "tendency",
    }

    inflation = 1.0  # Of the spread that a step adds, in a run.

    mean: Tensor  # Of each of `mean_rows`: one number or, with `seasons`, a map for each part of the year.
    constant_mean: Tensor  # One number for each row. It exists only if `mean` leaves out some rows.
    std: Tensor  # Of each row about its mean.
    tendency_std: Tensor  # Of each channel's change in one call.
    floor: Tensor  # Each channel's least value in the training data.
    wet: Tensor  # `(channel, cell)`: True at sea.
    local: Tensor  # With the recipe's `local`, the two maps of `local_at` for each part of the year.
    limits: Tensor  # `(2, channel, 1)`: the lower and the upper physical bounds.

    def __init__(self, recipe: EmulatorRecipe, fields: Sequence[Variable], forcing: Sequence[Variable]) -> None:
        super().__init__()
        self.recipe = recipe
        self.fields = fields
        self.forcing = forcing
        self.grid = named_grid(recipe.grid)
        self.labels = [label for field in fields for label in field.labels]  # Of each channel.
        self.names = [v.name for v in (*fields, *forcing) for _ in range(v.levels)]  # Of each row.
        self.channels = len(self.labels)
        self.rows = len(self.names)
        anomalies = recipe.anomalies if recipe.seasons else None
        self.mean_rows = [row for row, name in enumerate(self.names) if not anomalies or name in anomalies]

        cells = self.grid.cells
        nodes = recipe.seasons or 1
        self.embedding = nn.Parameter(torch.zeros(recipe.embedding, cells))
        mean_shape = (nodes, len(self.mean_rows), cells if recipe.seasons else 1)
        self.register_buffer("mean", torch.from_numpy(np.zeros(mean_shape, np.float32)))  # It takes no memory yet.
        if self.has_constant_rows:
            self.register_buffer("constant_mean", torch.zeros(self.rows, 1))
        self.register_buffer("std", torch.ones(self.rows, 1))
        self.register_buffer("tendency_std", torch.ones(self.channels, 1))
        self.register_buffer("floor", torch.zeros(self.channels, 1))
        self.register_buffer("wet", torch.ones(self.channels, cells, dtype=torch.bool))
        if recipe.local:
            local = torch.ones(min(nodes, LOCAL_NODES), 2, self.channels, cells, dtype=torch.float16)
            self.register_buffer("local", local)
        bounds = [field_of(name).bounds for name in self.names[: self.channels]]
        limits = torch.tensor(bounds, dtype=torch.float32).T[..., None].contiguous()
        self.register_buffer("limits", limits, persistent=False)

    def state_dict(self, **options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Returns the module's tensors under their stored names."""
        return _renamed(super().state_dict(**options), self.STORED_NAMES)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Loads tensors that have their stored names."""
        attributes = {stored: attribute for attribute, stored in self.STORED_NAMES.items()}
        return super().load_state_dict(_renamed(state_dict, attributes), strict, assign)

    def take_over(self, state_dict: Mapping[str, Tensor]) -> None:
        """Loads tensors that nothing else will use. The seasonal mean, which can take gigabytes, is not copied."""
        mean = state_dict[self.STORED_NAMES["mean"]]
        if (mean.shape, mean.dtype) == (self.mean.shape, self.mean.dtype):
            self.mean = mean
        self.load_state_dict(state_dict)

    @property
    def has_constant_rows(self) -> bool:
        """Whether the recipe's `anomalies` leave some rows without a seasonal mean."""
        return len(self.mean_rows) < self.rows

    @property
    def state_std(self) -> Tensor:
        """The rows of `std` that belong to the state."""
        return self.std[: self.channels]

    @property
    def forcing_std(self) -> Tensor:
        """The rows of `std` that belong to the forcing."""
        return self.std[self.channels :]

    def raise_limits(self) -> None:
        """Raises the lower limits to the recipe's `at_least`."""
        for name, lowest in self.unpack(self.limits[None, :1]).items():
            lowest.clamp_(min=self.recipe.at_least.get(name, -torch.inf))

    def set_constants(self) -> None:
        """Fills any buffers that depend on the grid alone."""

    @cached_property
    def _land_fill(self) -> Sparse:
        return zonal_fill(self.grid, self.wet.cpu().numpy())

    @cached_property
    def _climatology_scaling(self) -> tuple[Tensor, Tensor]:
        """Each row's offset and divisor, over all cells and the whole year."""
        year = self.mean
        if self.has_constant_rows:
            year = torch.stack([self.mean_at((k + 0.5) / LOCAL_NODES) for k in range(LOCAL_NODES)])
        offset = year.mean((0, 2))[:, None]
        divisor = year.std((0, 2))[:, None] + self.std
        return offset, divisor

    def mean_as_input(self, mean: Tensor) -> Tensor:
        """Scales the maps of `mean_at`, so that a network can take them as inputs."""
        offset, divisor = self._climatology_scaling
        return (mean - offset) / divisor

    def fill(self, state: Tensor) -> Tensor:
        """Gives land the values of the sea beside it."""
        return self._land_fill.apply(state.flatten(-2)).view(state.shape)

    def pack(self, tensors: Mapping[str, Tensor], variables: Sequence[Variable], like: Tensor | None = None) -> Tensor:
        """Joins each variable's `(batch, frame, [depth,] cell)` into `(batch, frame, channel, cell)`.

        With no variables, the result has no channels and is otherwise shaped as `like`.
        """
        parts = [tensors[v.name] if v.depth else tensors[v.name][:, :, None] for v in variables]
        if not parts and like is not None:
            return like[:, :, :0]
        return torch.cat(parts, 2)

    def unpack(self, state: Tensor, variables: Sequence[Variable] | None = None) -> dict[str, Tensor]:
        """Splits channels into variables, by default the state's fields. It is the reverse of `pack`."""
        if variables is None:
            variables = self.fields
        if not variables:
            return {}
        parts = state.split([v.levels for v in variables], 2)
        return {v.name: part if v.depth else part[:, :, 0] for v, part in zip(variables, parts)}

    def zero_land(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the state's fields with zeros on land."""
        return self.unpack(self.pack(fields, self.fields).where(self.wet, 0))

    def phase(self, calendar: Calendar, time: int, frames: int = 0) -> float:
        """Returns the time of year of the frame that ends so many `frames` after `time`. Months count as equal."""
        end = calendar.add(time, self.recipe.frame, frames)
        if self.recipe.frame.months:
            return (calendar.month(end - 1) % 12 + 0.5) / 12
        return calendar.phase(end)

    def mean_at(self, phase: float) -> Tensor:
        """Returns every row's mean at a time of year, as `(row, cell or 1)`."""
        mean = seasonal(self.mean, phase)
        if not self.has_constant_rows:
            return mean
        all_rows = self.constant_mean.repeat(1, self.grid.cells)
        all_rows[to_device(torch.tensor(self.mean_rows), all_rows.device)] = mean
        return all_rows

    def local_at(self, phase: float) -> Tensor:
        """Returns the maps of damped persistence for the frame that is predicted, as `(2, channel, cell)`.

        The first is the share of an anomaly that outlasts a frame. The second is the standard deviation of what that
        leaves unexplained, divided by `tendency_std`.
        """
        return seasonal(self.local, phase).float()


def _renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Replaces the first part of each dotted key, if it is in `names`."""
    renamed = {}
    for key, tensor in tensors.items():
        first, dot, rest = key.partition(".")
        renamed[names.get(first, first) + dot + rest] = tensor
    return renamed
