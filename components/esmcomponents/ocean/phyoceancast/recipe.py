"""What defines a `phyoceancast` model."""

from typing import Self

from pydantic import Field, model_validator

from esmcomponents.ocean.emulation.recipe import EmulatorRecipe, Width, Widths
from esmdriver.namelist.values import Settings


class Graph(Settings):
    """SGAN-MOC."""

    enabled: bool = True
    encoder: Width = 32
    mesh: int = Field(5, ge=0, le=7)
    hops: int = Field(4, ge=1, le=32)
    width: Width = 256
    heads: int = Field(4, ge=1)
    layers: int = Field(6, ge=1, le=64)


class Physics(Settings):
    """PWTC."""

    enabled: bool = True
    width: Width = 64
    scales: int = Field(2, ge=1, le=6)
    depth_width: Width = 16
    depth_heads: int = Field(2, ge=1)
    memory: int = Field(2, ge=1, le=8)


class Sampler(Settings):
    steps: int = Field(20, ge=2, le=1000)
    highest: float = Field(80, gt=0)
    lowest: float = Field(0.03, gt=0)


class Recipe(EmulatorRecipe):
    FREE = ("sampler", "dropout", "draws", "depth_scale")

    type: str = "phyoceancast"
    features: Width = 192
    graph: Graph = Graph()
    physics: Physics = Physics()
    widths: Widths = [192, 256, 384]
    blocks: int = Field(2, ge=1, le=16)
    kernel: int = Field(7, ge=1, le=31)
    guess: bool = False
    sampler: Sampler = Sampler()
    dropout: float = Field(0.13, ge=0, lt=1)
    draws: int = Field(1, ge=1, le=64)
    depth_scale: float = Field(1000, gt=0)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.require_rows(1 << len(self.widths) - 1, f"a denoiser of {len(self.widths)} widths")
        if self.physics.enabled:
            self.require_rows(1 << self.physics.scales, f"a wavelet transform of {self.physics.scales} scales")
        if self.graph.width % self.graph.heads or self.physics.depth_width % self.physics.depth_heads:
            raise ValueError("the width of an attention must be a multiple of its heads")
        if self.kernel % 2 == 0:
            raise ValueError("'kernel' must be odd")
        if self.sampler.lowest >= self.sampler.highest:
            raise ValueError("the sampler's 'lowest' noise must be below its 'highest'")
        return self
