"""The keys that every emulator has in the `model` section of a training namelist, which its weights then carry."""

from typing import Annotated, ClassVar, Literal, Self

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
    BALANCE_AFTER: ClassVar[int] = 0  # The default of `train.balance_after`.
    FREE: ClassVar[tuple[str, ...]] = ()  # The keys that may differ from those of weights that are fine-tuned.

    grid: GridName = "1deg"
    fields: Names = ["ssh", "thetao", "so", "uo", "vo"]
    depth: Depths | None = None
    forcing: Several[str] = ["u10", "v10", "t2m", "msl"]
    forcing_time: Literal["mean", "middle"] = "mean"
    frame: Span = Duration(seconds=DAY)
    seasons: int = Field(0, ge=0, le=366)
    anomalies: Names | None = None
    local: bool = False
    embedding: int = Field(0, ge=0, le=256)
    at_least: dict[str, float] = {}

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
        for key, names in (("at_least", self.at_least), ("anomalies", self.anomalies or [])):
            if unknown := set(names) - set(self.fields):
                raise ValueError(f"'{key}' names {unknown.pop()}, which is not in 'fields'")
        return self

    def require_rows(self, multiple: int, why: str) -> None:
        grid = named_grid(self.grid)
        if not isinstance(grid, LatLon):
            raise ValueError(f"{self.type} needs a lat-lon grid, such as 1deg")
        if grid.shape[0] % multiple:
            raise ValueError(f"{self.grid} has {grid.shape[0]} rows, and {why} needs a multiple of {multiple}")
