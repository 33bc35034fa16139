"""The card that says what an ONNX model's tensors mean."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Discriminator, Field, Tag, model_validator

from esmcomponents.external.arrangement import Arrangement
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import MAX_CELLS, Healpix, named_grid
from esmdriver.namelist.regions import Latitude, Longitude, Region
from esmdriver.namelist.values import GridName, LocalPath, Named, Settings, Several, Span

Role = Literal["state", "forcing", "sea", "noise", "phase"]


class Channel(Settings):
    """One field. The model sees (value - `mean`) / `std`, with a channel for each level."""

    units: str = Field(description="those of `mean` and `std`")
    depth: tuple[Annotated[float, Field(ge=0)], ...] | None = Field(
        None, min_length=1, description="in metres, downward"
    )
    mean: Several[float] = Field([0], description="one number, or one for each level")
    std: Several[Annotated[float, Field(gt=0)]] = Field([1], description="likewise")

    @property
    def levels(self) -> int:
        """The number of its channels."""
        return len(self.depth or [0])

    @model_validator(mode="after")
    def _by_level(self) -> Self:
        if self.depth and list(self.depth) != sorted(set(self.depth)):
            raise ValueError("'depth' lists levels from the top down")
        if not {len(self.mean), len(self.std)} <= {1, self.levels}:
            raise ValueError(f"'mean' and 'std' each take one number, or one for each of the {self.levels} levels")
        return self


class Axes(Settings):
    """A regular lat-lon grid, in the model's own order."""

    lat: tuple[Latitude, Latitude] = Field(description="the first and the last row")
    lon: tuple[Longitude, Longitude] = Field(description="the first and the last column")
    shape: tuple[Annotated[int, Field(ge=2)], Annotated[int, Field(ge=2)]] = Field(description="rows and columns")


class Frames(Settings):
    """How many frames one call takes and gives."""

    given: int = Field(1, alias="in", ge=1, le=64, description="the latest frames that the model takes, oldest first")
    out: int = Field(1, ge=1, le=64, description="those that it gives, which divide the step evenly")


def _name_or_keys(given: object) -> str:
    return "[name]" if isinstance(given, str) else "[keys]"


_GridOrAxes = Annotated[
    Annotated[GridName, Tag("[name]")] | Annotated[Axes, Tag("[keys]")], Discriminator(_name_or_keys)
]
_NameOrMask = Annotated[
    Annotated[Literal["embedded", "everywhere"], Tag("[name]")] | Annotated[Region, Tag("[keys]")],
    Discriminator(_name_or_keys),
]


class Card(Settings):
    """The description of an ONNX model: its grid, its step, and the fields that its channels hold."""

    onnx: LocalPath = Field(description="the model")
    about: str = Field(description="what it was trained on and is good for. Every output carries this")
    grid: _GridOrAxes = Field(description="a grid such as `1deg` runs from the south, and east from longitude 0")
    order: Literal["nested", "ring", "faces"] | None = Field(None, description="required for HEALPix")
    step: Span = Field(description="of one call")
    frames: Frames = Frames()
    time: Literal["instant", "mean"] = Field("instant", description="what a frame of `fields` is")
    fields: Named[Channel] = Field(min_length=1, description="the state, in the order of its channels")
    diagnosed: Named[Channel] = Field({}, description="channels that follow the state's in each frame of the output")
    forcing: Named[Channel] = Field({}, description="what it imports")
    forcing_at: Literal["mean", "start", "end", "both"] = Field(
        "mean", description="the mean over each frame that it gives, or the instants at the step's ends"
    )
    residual: bool = Field(False, description="the output is a change from the latest frame, in units of `std`")
    sea: _NameOrMask | None = Field(
        None, description="where the fields have values. A mask file may have a level for each depth"
    )
    land: float = Field(0, description="what the model sees elsewhere, after normalising")
    inputs: dict[str, Several[Role]] | None = Field(
        None, description="what each of the model's inputs holds, channel after channel. By default its name says"
    )
    output: str | None = Field(None, description="the model's output, if it has several")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        healpix = isinstance(self.grid, str) and isinstance(named_grid(self.grid), Healpix)
        if healpix != bool(self.order):
            raise ValueError("'order' is nested, ring or faces for a HEALPix grid, and is left out for any other")
        if isinstance(self.grid, Axes) and np.prod(self.grid.shape, dtype=float) > MAX_CELLS:
            raise ValueError(f"a grid has at most {MAX_CELLS:,} cells")
        if self.step.months and self.frames.out > 1:
            raise ValueError("a step of months gives one frame")
        if both := set(self.fields) & {*self.diagnosed, *self.forcing}:
            raise ValueError(f"{both.pop()} is under 'fields', so it cannot also be diagnosed or forcing")
        for name in self.fields | self.diagnosed | self.forcing:
            if name not in FIELDS and name.lower() in FIELDS:
                raise ValueError(f"write {name} as {name.lower()}, or no other component will know it")
        if isinstance(self.sea, Region):
            mask_alone = Region(mask=self.sea.mask or "?", variable=self.sea.variable, codes=self.sea.codes)
            if self.sea != mask_alone:
                raise ValueError("'sea' takes a 'mask', and no box")
        return self

    @property
    def outputs(self) -> dict[str, Channel]:
        """The fields in each frame of the output: the state, and then what is diagnosed."""
        return self.fields | self.diagnosed

    def forcing_times(self) -> list[tuple[float, float]]:
        """Returns the interval of each frame of forcing, in steps from the step's start."""
        if self.forcing_at == "start":
            return [(0, 0)]
        if self.forcing_at == "end":
            return [(1, 1)]
        if self.forcing_at == "both":
            return [(0, 0), (1, 1)]
        count = self.frames.out
        return [(k / count, (k + 1) / count) for k in range(count)]

    def initial_times(self) -> list[tuple[float, float]]:
        """Returns the interval of each frame that the model starts from, in steps from the start."""
        count = self.frames.out
        length = 1 if self.time == "mean" else 0
        return [((k - length) / count, k / count) for k in range(1 - self.frames.given, 1)]

    def arrangement(self) -> Arrangement:
        """Returns the grid, with the order in which the model holds its cells."""
        if isinstance(self.grid, Axes):
            rows, columns = self.grid.shape
            return Arrangement.of_axes(np.linspace(*self.grid.lat, rows), np.linspace(*self.grid.lon, columns))
        grid = named_grid(self.grid)
        if isinstance(grid, Healpix):
            return Arrangement.of_healpix(grid, self.order or "")
        return Arrangement(grid, grid.shape, np.ravel)
