"""`ebm`: an energy-balance atmosphere with stochastic weather, as departures from the embedded climatology."""

import itertools
import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from esmcomponents import geography
from esmcomponents.atmosphere.climatology import Climatology
from esmcomponents.ocean.slab import physics
from esmcomponents.ocean.slab.weather import Weather
from esmcomponents.seasons import Sun
from esmdriver.clock import DAY, Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import Grid, named_grid
from esmdriver.namelist.values import ComponentSettings, GridName, Span
from esmdriver.step import Step
from esmkernels.transfer import to_device

CAPACITY = 1.0e7  # Of a column of air, J m-2 K-1.
FEEDBACK = 1.3  # What it radiates to space for each kelvin, W m-2 K-1.
DIFFUSIVITY = 0.6  # On the unit sphere, W m-2 K-1.
STORMS = 40.0  # The heating, in W m-2, for each kelvin of the slab's synthetic weather.
DEGREE = 8  # Of the last spherical harmonics. All that is finer diffuses as the next would.

NOW = ((0, 0),)
NORMALS = ("t2m", "ws10", "sst", "sic")
ABOUT = (
    "An energy-balance atmosphere: departures from the embedded climatology, with diffusion and synthetic weather. "
    "It has no dynamics, so its winds do not answer the sea, and its climate sensitivity is prescribed."
)


class Ebm:
    class Settings(ComponentSettings):
        grid: GridName = Field("3deg", description="no coarser than the ocean's, or its air will be blocky there")
        step: Span = Field(Duration(seconds=DAY), description="a longer one is taken in parts of a day or less")
        weather: float = Field(1, ge=0, le=5, description="the amplitude of the synthetic weather")
        forcing: float = Field(0, ge=-20, le=20, description="uniform heating in W m-2; 3.7 is that of doubled CO2")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        grid, self._forcing = named_grid(settings.grid), settings.forcing
        sea = geography.sea(grid)
        self.spec = Spec(
            grid,
            np.ones(grid.cells, bool),
            settings.step,
            imports=[
                Import("sst", "K", NOW, wet=sea),
                Import("sic", "1", NOW, wet=sea),
                Import("sea", "1", NOW, cover_of="sst"),
            ],
            exports=[
                *(
                    Export(*export, mean=True)
                    for export in [("t2m", "K"), ("ws10", "m s-1"), ("hfsea", "W m-2"), ("hftop", "W m-2")]
                ),
                Export("ahc", "J m-2"),
            ],
            batch=max(1, min(64, 2**22 // grid.cells) if setup.device.type == "cuda" else min(10, 2**15 // grid.cells)),
            precision="float32",
            about=ABOUT,
            member_bytes=150 * grid.cells,
        )
        reader = Reader(Climatology.Settings(type="climatology", path=["builtin:air", "builtin:slab-state"]), setup)
        source_fields = {name: reader.source_field(FIELDS[name]) for name in NORMALS}
        self._normals = {
            name: RegriddedField(source_field, grid, sea, None, setup.start)
            for name, source_field in source_fields.items()
            if source_field
        }
        self._sun, self._clear = Sun(grid, setup.calendar), physics.transmission(grid.lat)
        self._weather = Weather(grid, settings.weather, setup.device)
        modes, degrees = _harmonics(grid)
        self._modes, self._analysis = (torch.tensor(x, device=setup.device) for x in (modes, (modes * grid.area).T))
        self._rates = torch.tensor(DIFFUSIVITY / CAPACITY * degrees * (degrees + 1), device=setup.device)
        self._finest = DIFFUSIVITY / CAPACITY * (degrees[-1] + 1) * (degrees[-1] + 2)

    def _normal(self, t0: int, t1: int, device: torch.device) -> dict[str, Tensor]:
        """The climatology, with the flux that its sea would take."""
        normal = {name: regridded.read(t0, t1) for name, regridded in self._normals.items()}
        normal["light"] = self._sun.daily_mean((t0 + t1) // 2) * self._clear
        normal["flux"] = _flux(*(normal[name] for name in ("sst", "sic", "t2m", "ws10", "light")))
        return {name: to_device(values, device) for name, values in normal.items()}

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        normal, shape = (
            self._normal(step.start - DAY, step.start, step.device),
            (len(step.members), 1, self.spec.grid.cells),
        )
        calm = torch.zeros(shape, device=step.device)
        state = {"warmth": calm[:, 0].double(), "weather": step.noise("weather", *Weather.shape)}
        return state, {
            "t2m": calm + normal["t2m"],
            "ws10": calm + normal["ws10"],
            "hfsea": calm,
            "hftop": calm,
            "ahc": calm,
        }

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        count = math.ceil((step.end - step.start) / DAY)
        seconds = (step.end - step.start) / count
        edges = [step.start + round(k * seconds) for k in range(count + 1)]
        normals = [self._normal(t0, t1, step.device) for t0, t1 in itertools.pairwise(edges)]
        lasting = math.exp(-self._finest * seconds)
        slower = torch.exp(-self._rates * seconds) - lasting

        def march(state: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            warmth, weather, parts = state["warmth"], state["weather"], []
            sst, ice, sea = (inputs[name][:, 0] for name in ("sst", "sic", "sea"))
            for noise, normal in zip(inputs["noise"].unbind(1), normals):
                weather = Weather.evolve(weather, noise, seconds)
                storm, wind = self._weather.disturb(weather, torch.zeros_like(normal["t2m"]), normal["ws10"])
                air = normal["t2m"] + warmth.float()
                down = _flux(sst, ice, air, wind, normal["light"])
                top = self._forcing - FEEDBACK * warmth.float() + STORMS * storm + sea * normal["flux"]
                warmth = warmth + (top.double() - sea.double() * down) * (seconds / CAPACITY)
                warmth = lasting * warmth + (warmth @ self._analysis * slower) @ self._modes
                parts.append(torch.stack([air, wind, down, top]))
            means = dict(zip(("t2m", "ws10", "hfsea", "hftop"), (sum(parts[1:], parts[0]) / count)[:, :, None]))
            return means | {"ahc": (CAPACITY * warmth).float()[:, None], "warmth": warmth, "weather": weather}

        frames = step.map(march, state, {**inputs, "noise": step.noise("weather", count, *Weather.shape)})
        return {name: frames.pop(name) for name in ("warmth", "weather")}, frames


def _flux(sst: Tensor, cover: Tensor, air: Tensor, wind: Tensor, light: Tensor) -> Tensor:
    """Into the sea, by the slab's formulas. Emulators give no ice volume, so it is taken from the cover."""
    volume = -physics.CLOSING * torch.log1p(-cover.clamp(0, 0.99))
    return torch.lerp(*physics.surface_fluxes(sst, volume, air, wind, light), cover)


def _harmonics(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """`(mode, cell)` and each mode's degree. They are orthonormal on this very grid, so diffusion conserves heat.

    LAPACK would orthogonalise them with bits that depend on its threads.
    """
    (x, y, z), degrees = grid.xyz.T, []
    modes: list[np.ndarray] = []
    for degree in range(min(DEGREE, math.isqrt(grid.cells) // 3) + 1):
        for c in range(min(degree, 1) + 1):
            for a in range(degree - c + 1):
                mode = x**a * y ** (degree - c - a) * z**c
                for other in modes:
                    mode = mode - (mode * other * grid.area).sum() * other
                modes.append(mode / np.sqrt((mode * mode * grid.area).sum()))
                degrees.append(degree)
    return np.array(modes), np.array(degrees, float)
