"""`ebm`: an energy-balance atmosphere with stochastic weather, as departures from the embedded climatology."""

import itertools
import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from esmcomponents import geography
from esmcomponents.normals import Normals
from esmcomponents.ocean.slab import physics
from esmcomponents.ocean.slab.weather import Weather
from esmcomponents.seasons import Sun
from esmdriver.clock import DAY, Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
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
NORMALS = ("t2m", "ws10", "sst", "sic")  # What it reads from the climatology.
MEANS = ("t2m", "ws10", "hfsea", "hftop")  # What it exports as means over the step.
STATE = ("warmth", "weather")
ABOUT = (
    "An energy-balance atmosphere: departures from the embedded climatology, with diffusion and synthetic weather. "
    "It has no dynamics, so its winds do not answer the sea, and its climate sensitivity is prescribed."
)


class Ebm:
    """A simple energy-balance atmosphere that responds to the ocean. It needs no weights.

    Its state is each column's warmth above the climatology.
    """

    class Settings(ComponentSettings):
        grid: GridName = Field("3deg", description="no coarser than the ocean's, or its air will be blocky there")
        step: Span = Field(Duration(seconds=DAY), description="a longer one is taken in parts of a day or less")
        weather: float = Field(1, ge=0, le=5, description="the amplitude of the synthetic weather")
        forcing: float = Field(0, ge=-20, le=20, description="uniform heating in W m-2; 3.7 is that of doubled CO2")
        tuning: float = Field(0, ge=-20, le=20, description="more such heating, which keeps an ocean from drifting")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        grid = named_grid(settings.grid)
        sea = geography.sea(grid)
        self.spec = Spec(
            grid=grid,
            wet=np.ones(grid.cells, bool),
            step=settings.step,
            imports=[
                Import("sst", "K", NOW, wet=sea),
                Import("sic", "1", NOW, wet=sea),
                Import("sea", "1", NOW, cover_of="sst"),
            ],
            exports=[
                Export("t2m", "K", mean=True),
                Export("ws10", "m s-1", mean=True),
                Export("hfsea", "W m-2", mean=True),
                Export("hftop", "W m-2", mean=True),
                Export("ahc", "J m-2"),
            ],
            batch=physics.batch_size(grid.cells, setup.device),
            precision="float32",
            about=ABOUT,
            member_bytes=150 * grid.cells,
        )
        self._forcing = settings.forcing + settings.tuning
        self._sun = Sun(grid, setup.calendar)
        self._transmission = physics.transmission(grid.lat)
        self._weather = Weather(grid, settings.weather, setup.device)

        self._normals = Normals(NORMALS, grid, sea, setup)

        modes, degrees = _harmonics(grid)
        self._modes = torch.tensor(modes, device=setup.device)
        self._projection = torch.tensor((modes * grid.area).T, device=setup.device)
        self._decay_rates = torch.tensor(DIFFUSIVITY / CAPACITY * degrees * (degrees + 1), device=setup.device)
        self._fine_decay_rate = DIFFUSIVITY / CAPACITY * (degrees[-1] + 1) * (degrees[-1] + 2)

    def _normal(self, start: int, end: int, device: torch.device) -> dict[str, Tensor]:
        """The climatology over an interval, with its sunlight and the flux that its sea would take."""
        normal = dict(self._normals.read(start, end))
        normal["sunlight"] = self._sun.daily_mean((start + end) // 2) * self._transmission
        air = physics.Air(normal["t2m"], normal["ws10"], normal["sunlight"])
        normal["flux"] = _flux_into_sea(normal["sst"], normal["sic"], air)
        return {name: to_device(values, device) for name, values in normal.items()}

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Starts every member from the climatology, with weather of its own."""
        normal = self._normal(step.start - DAY, step.start, step.device)
        zeros = torch.zeros(len(step.members), 1, self.spec.grid.cells, device=step.device)
        state = {"warmth": zeros[:, 0].double(), "weather": step.noise("weather", *Weather.shape)}
        frames = {
            "t2m": zeros + normal["t2m"],
            "ws10": zeros + normal["ws10"],
            "hfsea": zeros,
            "hftop": zeros,
            "ahc": zeros,
        }
        return state, frames

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Takes the step in equal parts of a day or less, and returns the new state and its fields."""
        parts = math.ceil((step.end - step.start) / DAY)
        seconds = (step.end - step.start) / parts
        edges = [step.start + round(k * seconds) for k in range(parts + 1)]
        normals = [self._normal(start, end, step.device) for start, end in itertools.pairwise(edges)]
        # Diffusion damps the whole field as it does the fine scales, and gives the harmonics back what they keep.
        fine_kept = math.exp(-self._fine_decay_rate * seconds)
        extra_kept = torch.exp(-self._decay_rates * seconds) - fine_kept

        def integrate(state: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            warmth = state["warmth"]
            weather = state["weather"]
            sst, sic, sea = (inputs[name][:, 0] for name in ("sst", "sic", "sea"))
            values = []  # The `MEANS` of each part.
            for noise, normal in zip(inputs["noise"].unbind(1), normals):
                weather = Weather.evolve(weather, noise, seconds)
                storm, ws10 = self._weather.disturb(weather, torch.zeros_like(normal["t2m"]), normal["ws10"])
                t2m = normal["t2m"] + warmth.float()
                hfsea = _flux_into_sea(sst, sic, physics.Air(t2m, ws10, normal["sunlight"]))
                hftop = self._forcing - FEEDBACK * warmth.float() + STORMS * storm + sea * normal["flux"]
                warmth = warmth + (hftop.double() - sea.double() * hfsea) * (seconds / CAPACITY)
                warmth = fine_kept * warmth + (warmth @ self._projection * extra_kept) @ self._modes
                values.append(torch.stack([t2m, ws10, hfsea, hftop]))
            means = sum(values[1:], values[0]) / parts
            frames = dict(zip(MEANS, means[:, :, None]))
            frames["ahc"] = (CAPACITY * warmth).float()[:, None]
            return frames | {"warmth": warmth, "weather": weather}

        noise = step.noise("weather", parts, *Weather.shape)
        results = step.map(integrate, state, {**inputs, "noise": noise})
        state = {name: results.pop(name) for name in STATE}
        return state, results

    def fields_in(self, state: Tensors, step: Step) -> Tensors:
        """Returns the air's temperature: the last day's climatology, with each column's warmth."""
        normal = self._normal(step.end - DAY, step.end, step.device)
        return {"t2m": (normal["t2m"] + state["warmth"])[:, None]}

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with an increment of `t2m`, and the heat content that follows."""
        warmth = state["warmth"] + increments["t2m"][:, 0] if increments else state["warmth"]
        return {**state, "warmth": warmth}, {"ahc": (CAPACITY * warmth).float()[:, None]}


def _flux_into_sea(sst: Tensor, cover: Tensor, air: physics.Air) -> Tensor:
    """The surface flux, by the slab's formulas. Emulators give no ice volume, so it is taken from the cover."""
    volume = -physics.CLOSING * torch.log1p(-cover.clamp(0, 0.99))
    into_water, into_ice = physics.surface_fluxes(sst, volume, air)
    return torch.lerp(into_water, into_ice, cover)


def _harmonics(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The spherical harmonics as `(mode, cell)`, and each one's degree.

    They are orthonormal on this very grid, so diffusion conserves heat. They come from monomials by Gram-Schmidt,
    since LAPACK would orthogonalise them with bits that depend on its threads.
    """
    x, y, z = grid.xyz.T
    highest = min(DEGREE, math.isqrt(grid.cells) // 3)
    modes: list[np.ndarray] = []
    degrees = []
    for degree in range(highest + 1):
        for z_power in range(min(degree, 1) + 1):  # On the sphere, z squared is 1 - x^2 - y^2.
            for x_power in range(degree - z_power + 1):
                mode = x**x_power * y ** (degree - z_power - x_power) * z**z_power
                for other in modes:
                    mode = mode - (mode * other * grid.area).sum() * other
                modes.append(mode / np.sqrt((mode * mode * grid.area).sum()))
                degrees.append(degree)
    return np.array(modes), np.array(degrees, float)
