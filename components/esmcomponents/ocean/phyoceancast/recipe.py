"""What defines a `phyoceancast` model."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Width, Widths
from esmdriver.namelist.values import Settings


class Graph(Settings):
    """The size of the spherical graph module, which the paper calls SGAN-MOC."""

    enabled: bool = Field(True, description="false leaves the module out")
    encoder: Width = Field(32, description="the width of each variable's encoder")
    mesh: int = Field(5, ge=0, le=7, description="how often the icosahedron's edges are halved")
    hops: int = Field(4, ge=1, le=32, description="the reach of the attention, in edges")
    width: Width = Field(256, description="of a node")
    heads: int = Field(4, ge=1, description="of the attention")
    layers: int = Field(6, ge=1, le=64, description="of attention")


class Physics(Settings):
    """The size of the physics module, which the paper calls PWTC."""

    enabled: bool = Field(True, description="false leaves the module out")
    width: Width = Field(64, description="of its features")
    scales: int = Field(2, ge=1, le=6, description="of the wavelet transform and of the pyramid")
    depth_width: Width = Field(16, description="of a level in the depth attention")
    depth_heads: int = Field(2, ge=1, description="of that attention")
    memory: int = Field(2, ge=1, le=8, description="ConvGRU layers")


class Sampler(Settings):
    """The levels of noise that a draw passes through."""

    steps: int = Field(20, ge=2, le=1000, description="levels of noise, each one call of the denoiser")
    highest: float = Field(80, gt=0, description="the first level")
    lowest: float = Field(0.03, gt=0, description="the last level")


class Recipe(EmulatorRecipe):
    """The PhyOceanCast emulator."""

    TRAINING: ClassVar = {"weight_decay": 0.01, "stages": [{"rate": 1e-3, "decay": "root", "average": True}]}
    FREE = ("sampler", "dropout", "draws", "depth_scale")

    type: str = "phyoceancast"
    features: Width = Field(192, description="the width of what conditions the denoiser")
    graph: Graph = Field(Graph(), description="the spherical graph module, SGAN-MOC")
    physics: Physics = Field(Physics(), description="the physics module, PWTC")
    widths: Widths = Field([192, 256, 384], description="of the denoiser's levels, from the finest")
    blocks: int = Field(2, ge=1, le=16, description="in each level")
    kernel: int = Field(7, ge=1, le=31, description="the denoiser's taps along each axis")
    guess: bool = Field(False, description="predict the change's mean and spread, and diffuse only the rest")
    sampler: Sampler = Field(Sampler(), description="DPM-Solver++(2M)")
    dropout: float = Field(
        0.13, ge=0, lt=1, description="the share of each denoiser block's channels that training drops"
    )
    draws: int = Field(1, ge=1, le=64, description="levels of noise for each training sample")
    depth_scale: float = Field(
        1000, gt=0, description="the depth in metres at which a level's weight in the loss is doubled"
    )

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        self.require_rows(2 ** (len(self.widths) - 1), f"a denoiser of {len(self.widths)} widths")
        if self.physics.enabled:
            self.require_rows(2**self.physics.scales, f"a wavelet transform of {self.physics.scales} scales")
        if self.graph.width % self.graph.heads or self.physics.depth_width % self.physics.depth_heads:
            raise ValueError("the width of an attention must be a multiple of its heads")
        if self.kernel % 2 == 0:
            raise ValueError("'kernel' must be odd")
        if self.sampler.lowest >= self.sampler.highest:
            raise ValueError("the sampler's 'lowest' noise must be below its 'highest'")
        return self
