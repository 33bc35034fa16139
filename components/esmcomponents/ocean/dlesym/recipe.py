"""What defines a `dlesym` model: the `model` section of a training namelist, which its weights then carry."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Names, Widths
from esmdriver.clock import DAY, Duration
from esmdriver.grids.shapes import Healpix, named_grid
from esmdriver.namelist.values import GridName, Several, Span

Dilations = list[Annotated[int, Field(ge=1)]]
Blocks = Annotated[int, Field(ge=1, le=16)]


class Recipe(EmulatorRecipe):
    """The DLESyM-Ocean emulator. The defaults give the paper's size."""

    TRAINING: ClassVar = {"balance_after": 10, "clip": 0.05, "stages": [{"average": False}, {"average": True}]}
    TRAINS_ON_EVERY_PHASE: ClassVar = True  # `prepare` keeps records as close together as the data allow.
    FREE = ("members", "alpha", "area_weight")

    grid: GridName = Field("hpx64", description="the model's grid")
    fields: Names = Field(["sic", "sit", "ssh", "thetao", "so", "uo", "vo"], description="the state")
    forcing: Several[str] = Field(["ws10", "z1000", "olr"], description="what it imports; it may be empty")
    frame: Span = Field(
        Duration(seconds=4 * DAY), description="a call makes two: a fixed duration, by default 4d, or 1mo"
    )
    widths: Widths = Field([136, 64, 34], description="for each level, from the finest")
    dilations: Dilations | None = Field(None, description="for each level; by default 1, 2, 4 and so on")
    blocks: Blocks = Field(2, description="in each level")
    halo: Literal["isolatitude", "karlbauer"] = Field("isolatitude", description="how faces meet")
    noise: int = Field(32, ge=0, le=4096, description="the length of the paper's noise vector, which may be 0")
    noise_maps: list[int] = Field(
        [], max_length=64, description="adds smooth random maps to the inputs; give the nside at which each is drawn"
    )
    members: int = Field(2, ge=1, le=64, description="of the almost-fair patch energy score")
    alpha: float = Field(0.95, ge=0, le=1, description="how fair that score is")
    area_weight: float = Field(
        0, ge=0, le=100, description="adds that score for means over large areas, so that their spread is learned too"
    )

    @model_validator(mode="after")
    def _fit_to_grid(self) -> Self:
        grid = named_grid(self.grid)
        if not isinstance(grid, Healpix):
            raise ValueError("dlesym needs a HEALPix grid, such as hpx64")
        sides = [grid.nside >> level for level in range(len(self.widths))]
        if grid.nside < 4 or not sides[-1]:
            raise ValueError(f"{self.grid} is too coarse for {len(sides)} levels, or for the loss's 3 x 3 patches")
        dilations = self.dilations or [min(1 << level, side) for level, side in enumerate(sides)]
        if len(dilations) != len(sides) or any(dilation > side for dilation, side in zip(dilations, sides)):
            raise ValueError(f"give one dilation for each width, each at most its level's nside: {sides}")
        possible = [grid.nside >> level for level in range(grid.nside.bit_length())]
        if not set(self.noise_maps) <= set(possible):
            raise ValueError(f"each of 'noise_maps' must be one of {possible}")
        self.__dict__["dilations"] = dilations  # Settings are frozen.
        return self
