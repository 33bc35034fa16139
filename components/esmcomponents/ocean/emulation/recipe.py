"""The keys that every emulator has in the `model` section of a training namelist, which its weights then carry."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from esmdriver.clock import DAY, Duration
from esmdriver.grids.shapes import LatLon, named_grid
from esmdriver.namelist.values import ComponentSettings, GridName, Several, Span

Width = Annotated[int, Field(ge=1, le=2048)]
Widths = Annotated[list[Width], Field(min_length=1, max_length=8)]
Names = Annotated[Several[str], Field(min_length=1)]
Depths = Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=1)]
MONTH = Duration(months=1)


class EmulatorRecipe(ComponentSettings):
    """The keys of `model` that all emulators share."""

    TRAINING: ClassVar[dict[str, Any]] = {}  # The defaults of the section `train` that the model's paper gives.
    FREE: ClassVar[tuple[str, ...]] = ()  # The keys that may differ from those of weights that are fine-tuned.

    grid: GridName = Field("1deg", description="the model's grid")
    fields: Names = Field(["ssh", "thetao", "so", "uo", "vo"], description="the state")
    depth: Depths | None = Field(None, description="levels in metres; by default all that the data have")
    forcing: Several[str] = Field(["u10", "v10", "t2m", "msl"], description="what it imports; it may be empty")
    forcing_time: Literal["mean", "middle"] = Field(
        "mean", description="forcing is each frame's mean, or the instant in its middle"
    )
    frame: Span = Field(
        Duration(seconds=DAY),
        description="the time from one state to the next: a fixed duration, by default 1d, or 1mo",
    )
    seasons: int = Field(
        0, ge=0, le=366, description="with N, the networks work on anomalies from a year that is fitted at N dates"
    )
    anomalies: Names | None = Field(
        None, description="what `seasons` applies to; by default all, but for oceanflow not currents or forcing"
    )
    local: bool = Field(
        False, description="start from each cell's damped persistence, and scale changes by what it leaves"
    )
    embedding: int = Field(0, ge=0, le=256, description="learned maps that are added to the inputs")
    at_least: dict[str, float] = Field({}, description="lower bounds that runs enforce, such as {sst: 271.35}")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.frame.months and (self.frame != MONTH or self.seasons not in (0, 12)):
            raise ValueError("'frame' is a fixed duration such as 4d, or else 1mo, with 'seasons' 0 or 12")
        if self.frame.months and self.forcing and self.forcing_time == "middle":
            raise ValueError("a frame of 1mo needs 'forcing_time: mean'")
        if self.depth and self.depth != sorted(set(self.depth)):
            raise ValueError("'depth' lists levels from the top down")
        if both := set(self.fields) & set(self.forcing):
            raise ValueError(f"{both.pop()} is in both 'fields' and 'forcing'")
        if unknown := set(self.at_least) - set(self.fields):
            raise ValueError(f"'at_least' names {unknown.pop()}, which is not in 'fields'")
        if unknown := set(self.anomalies or []) - {*self.fields, *self.forcing}:
            raise ValueError(f"'anomalies' names {unknown.pop()}, which is in neither 'fields' nor 'forcing'")
        return self

    def require_rows(self, multiple: int, why: str) -> None:
        """Raises a `ValueError` unless the grid is lat-lon with a multiple of so many rows, as `why` needs."""
        grid = named_grid(self.grid)
        if not isinstance(grid, LatLon):
            raise ValueError(f"{self.type} needs a lat-lon grid, such as 1deg")
        if grid.shape[0] % multiple:
            raise ValueError(f"{self.grid} has {grid.shape[0]} rows, and {why} needs a multiple of {multiple}")
