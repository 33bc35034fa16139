"""What defines a `dlesym` model: the `model` section of a training namelist, which its weights then carry."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Names, Widths
from esmdriver.clock import DAY, Duration
from esmdriver.grids.shapes import Healpix, named_grid
from esmdriver.namelist.values import GridName, Several, Span

Dilations = list[Annotated[int, Field(ge=1)]]
Blocks = Annotated[int, Field(ge=1, le=16)]


class Recipe(EmulatorRecipe):
    BALANCE_AFTER = 10
    FREE = ("members", "alpha")

    grid: GridName = "hpx64"
    fields: Names = ["sic", "sit", "ssh", "thetao", "so", "uo", "vo"]
    forcing: Several[str] = ["ws10", "z1000", "olr"]
    frame: Span = Duration(seconds=4 * DAY)
    widths: Widths = [136, 64, 34]
    dilations: Dilations | None = None
    blocks: Blocks = 2
    halo: Literal["isolatitude", "karlbauer"] = "isolatitude"
    noise: int = Field(32, ge=0, le=4096)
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
        self.__dict__["dilations"] = dilations
        return self
