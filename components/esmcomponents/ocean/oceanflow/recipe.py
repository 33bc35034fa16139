"""What defines an `oceanflow` model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Width
from esmdriver.namelist.values import Settings

Count = Annotated[int, Field(ge=0, le=64)]
Weight = Annotated[float, Field(ge=0)]


class Shape(Settings):
    """The size of one operator's encoding and decoding streams."""

    widths: tuple[Width, Width] = Field(description="of the encoding and the decoding stream")
    blocks: tuple[Count, Count] = Field(description="in each of them")


class LossWeights(Settings):
    """The weights of the terms in the flow's loss (the paper's appendix E.4)."""

    matching: Weight = Field(1, description="flow matching")
    anchor: Weight = Field(0.5, description="the anchor's relative error")
    mean: Weight = Field(0.5, description="the ensemble mean's relative error")
    improvement: Weight = Field(1, description="a mean that is worse than the reference's")
    crps: Weight = Field(1, description="the empirical CRPS")
    gain: Weight = Field(1, description="a CRPS that is worse than the reference's")
    member: Weight = Field(0.05, description="each member's relative error")
    spread: Weight = Field(1, description="the ensemble's spread against the error")
    spread_map: Weight = Field(0.5, description="the learned spread against its target")
    floor: Weight = Field(0.5, description="a spread below the reference's")


class Recipe(EmulatorRecipe):
    """The OceanFlow emulator. The defaults give about the paper's size."""

    TRAINING: ClassVar = {"stages": [{"rate": 1e-3}]}
    INHERITED: ClassVar = ("seasons",)  # Left out, these are as in a training that is continued or fine-tuned.
    FREE = ("members", "references", "loss", "renew", "noise", "lattice", "anchored", "learned_flow")

    type: str = "oceanflow"
    forcing_time: Literal["mean", "middle"] = Field(
        "middle", description="forcing is each frame's mean, or the instant in its middle"
    )
    seasons: int = Field(
        24, ge=0, le=366, description="with N, the networks work on anomalies from a year that is fitted at N dates"
    )
    reference: Shape = Field(Shape(widths=(256, 512), blocks=(12, 6)), description="the deterministic operator")
    velocity: Shape = Field(Shape(widths=(256, 384), blocks=(6, 2)), description="the flow's operator")
    patch: int = Field(2, ge=1, le=16, description="the side of the blocks of cells that an operator works on")
    kernel: int = Field(7, ge=1, le=31, description="the taps along each axis")
    factors: int = Field(4, ge=1, le=64, description="the groups that a block's channels form")
    expansion: int = Field(4, ge=1, le=16, description="of the channel update")
    context: Width = Field(128, description="the width of the context vector")
    response: Width = Field(128, description="the width of the state response and of the anchor's network")
    noise: Literal["perlin", "value"] = Field("perlin", description="`value` noise also spreads means over large areas")
    lattice: int = Field(6, ge=1, le=1024, description="the rows of the noise's coarsest lattice")
    renew: bool = Field(False, description="perturb at every step, and not only at the start")
    members: int = Field(10, ge=2, le=64, description="residual particles in training")
    references: int = Field(20, ge=2, le=64, description="reference members in training")
    loss: LossWeights = Field(LossWeights(), description="the weights of the flow stage's terms")
    factorized: bool = Field(True, description="false gives the reference plain convolutional blocks")
    state_response: Literal["learned", "fixed", "none"] = Field(
        "learned", description="`fixed` adds only the reference's input to its result, and `none` adds nothing"
    )
    anchored: bool = Field(True, description="false leaves out the mean's correction, and the centring on it")
    learned_flow: bool = Field(True, description="false leaves the residuals as the noise that they start from")

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        self.require_rows(self.patch, f"a patch of {self.patch}")
        if any(width % self.factors for width in (*self.reference.widths, *self.velocity.widths)):
            raise ValueError(f"each width must be a multiple of the {self.factors} factors")
        if self.kernel % 2 == 0:
            raise ValueError("'kernel' must be odd")
        if self.references < self.members:
            raise ValueError("'references' must be at least 'members'")
        if self.anomalies is None:  # Currents and forcing are not taken about the seasons.
            scalars = [name for name in self.fields if name not in ("uo", "vo")]
            self.__dict__["anomalies"] = scalars or self.fields  # Settings are frozen.
        return self
