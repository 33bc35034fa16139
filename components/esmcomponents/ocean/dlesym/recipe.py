"""What defines a `dlesym` model: the `model` section of a training namelist, which its weights then carry."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from esmdriver.clock import DAY, Duration
from esmdriver.grids.shapes import Healpix, named_grid
from esmdriver.namelist.values import ComponentSettings, GridName, Several, Span

Widths = Annotated[list[Annotated[int, Field(ge=1, le=2048)]], Field(min_length=1, max_length=8)]
Dilations = list[Annotated[int, Field(ge=1)]]
Blocks = Annotated[int, Field(ge=1, le=16)]
Names = Annotated[Several[str], Field(min_length=1)]
Depths = Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=1)]


class Recipe(ComponentSettings):
    grid: GridName = "hpx64"
    widths: Widths = [136, 64, 34]
    dilations: Dilations | None = None
    blocks: Blocks = 2
    halo: Literal["isolatitude", "karlbauer"] = "isolatitude"
    noise: int = Field(32, ge=0, le=4096)
    fields: Names = ["sic", "sit", "ssh", "thetao", "so", "uo", "vo"]
    depth: Depths | None = None
    forcing: Names = ["ws10", "z1000", "olr"]
    frame: Span = Duration(seconds=4 * DAY)
    seasons: int = Field(0, ge=0, le=366)
    embedding: int = Field(0, ge=0, le=256)
    at_least: dict[str, float] = {}
    members: int = Field(2, ge=1, le=64)
    alpha: float = Field(0.95, ge=0, le=1)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        grid = named_grid(self.grid)
        if not isinstance(grid, Healpix):
            raise ValueError("dlesym needs a HEALPix grid, such as hpx64")
        sides = [grid.nside >> level for level in range(len(self.widths))]
        if grid.nside < 4 or not sides[-1]:
            raise ValueError(f"{self.grid} is too coarse for {len(sides)} levels, or for the loss's 3 x 3 patches")
        dilations = self.dilations or [min(1 << level, side) for level, side in enumerate(sides)]
        if len(dilations) != len(sides) or any(dilation > side for dilation, side in zip(dilations, sides)):
            raise ValueError(f"give one dilation for each width, each at most its level's nside: {sides}")
        if self.frame.months:
            raise ValueError("'frame' is a fixed duration, such as 4d")
        if self.depth and self.depth != sorted(set(self.depth)):
            raise ValueError("'depth' lists levels from the top down")
        if both := set(self.fields) & set(self.forcing):
            raise ValueError(f"{both.pop()} is in both 'fields' and 'forcing'")
        if unknown := set(self.at_least) - set(self.fields):
            raise ValueError(f"'at_least' names {unknown.pop()}, which is not in 'fields'")
        self.__dict__["dilations"] = dilations
        return self
