"""What defines an `oceanflow` model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Width
from esmdriver.namelist.values import Settings

Count = Annotated[int, Field(ge=0, le=64)]
Weight = Annotated[float, Field(ge=0)]


class Shape(Settings):
    """Of one operator's encoding and decoding streams."""

    widths: tuple[Width, Width]
    blocks: tuple[Count, Count]


class LossWeights(Settings):
    matching: Weight = 1
    anchor: Weight = 0.5
    mean: Weight = 0.5
    improvement: Weight = 1
    crps: Weight = 1
    gain: Weight = 1
    member: Weight = 0.05
    spread: Weight = 1
    spread_map: Weight = 0.5
    floor: Weight = 0.5


class Recipe(EmulatorRecipe):
    FREE = ("members", "references", "loss", "renew")

    type: str = "oceanflow"
    forcing_time: Literal["mean", "middle"] = "middle"
    seasons: int = Field(365, ge=0, le=366)
    reference: Shape = Shape(widths=(256, 512), blocks=(12, 6))
    velocity: Shape = Shape(widths=(256, 384), blocks=(6, 2))
    patch: int = Field(2, ge=1, le=16)
    kernel: int = Field(7, ge=1, le=31)
    factors: int = Field(4, ge=1, le=64)
    expansion: int = Field(4, ge=1, le=16)
    context: Width = 128
    response: Width = 128
    lattice: int = Field(6, ge=1, le=1024)
    renew: bool = False
    members: int = Field(10, ge=2, le=64)
    references: int = Field(20, ge=2, le=64)
    loss: LossWeights = LossWeights()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.require_rows(self.patch, f"a patch of {self.patch}")
        if any(width % self.factors for width in (*self.reference.widths, *self.velocity.widths)):
            raise ValueError(f"each width must be a multiple of the {self.factors} factors")
        if self.kernel % 2 == 0:
            raise ValueError("'kernel' must be odd")
        if self.references < self.members:
            raise ValueError("'references' must be at least 'members'")
        if self.anomalies is None:  # Currents and forcing are not taken about the seasons.
            self.__dict__["anomalies"] = [name for name in self.fields if name not in ("uo", "vo")] or self.fields
        return self
