"""`slab`: the column physics and the weather as a component."""

import math

import torch
from pydantic import Field
from torch import Tensor

from esmcomponents import geography
from esmcomponents.atmosphere.climatology import Climatology
from esmcomponents.ocean.slab import physics
from esmcomponents.ocean.slab.weather import Weather
from esmcomponents.seasons import Sun, seasonal
from esmdriver.clock import DAY, Duration
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.values import AnySource, ComponentSettings, GridName, Several, Span
from esmdriver.step import Step
from esmkernels.transfer import to_device

SPUN_UP = Climatology.Settings(type="climatology", path=["builtin:slab-state"])
NOW = ((0, 0),)
ABOUT = (
    "A physical slab ocean with thermodynamic sea ice, flux-corrected to the 1991-2020 SST climatology. "
    "It has no ocean dynamics, and its ensemble spread comes from synthetic weather."
)


class Slab:
    class Settings(ComponentSettings):
        grid: GridName = Field("hpx16", description="cells that are at least half sea are wet")
        step: Span = Field(Duration(seconds=DAY), description="a longer one is taken in parts, under its mean forcing")
        weather: float = Field(1, ge=0, le=5, description="the amplitude of the synthetic weather; 0 turns it off")
        initial: Several[AnySource] | None = Field(
            None, description="sources of `sst`, `thetao` and `sit`; by default its spun-up state for that date"
        )

    def __init__(self, settings: Settings, setup: Setup) -> None:
        grid, device = named_grid(settings.grid), setup.device
        self.spec = Spec(
            grid,
            geography.sea(grid),
            settings.step,
            imports=[Import("ws10", "m s-1"), Import("t2m", "K"), Import("hfsea", "W m-2", optional=True)],
            exports=[
                *(Export(*export) for export in [("sst", "K"), ("sic", "1"), ("sit", "m"), ("ohc", "J m-2")]),
                Export("thetao", "K", depth=physics.DEPTH),
                Export("hfds", "W m-2", mean=True),
                Export("hfcorr", "W m-2", mean=True),
            ],
            initial=[Import("sst", "K", NOW), Import("thetao", "K", NOW, physics.DEPTH[1:]), Import("sit", "m", NOW)],
            initial_sources=settings.initial or [SPUN_UP],
            batch=max(1, min(64, 2**22 // grid.cells) if device.type == "cuda" else min(10, 2**15 // grid.cells)),
            precision="float32",
            about=ABOUT,
            member_bytes=200 * grid.cells,
        )
        self._sun, self._weather = Sun(grid, setup.calendar), Weather(grid, settings.weather, device)
        self._share = torch.tensor(self.spec.wet * grid.area / grid.area[self.spec.wet].sum(), device=device)
        self._clear = physics.transmission(grid.lat)
        self._correction = geography.embedded("slab-correction", "correction", grid).to(device)
        self._reference = geography.embedded("slab-correction", "reference", grid).to(device)

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        def start(given: Tensors) -> dict[str, Tensor]:
            sst, ice = physics.settle(given["sst"].double(), given["sit"].double())
            still = torch.zeros_like(given["sst"][:, 0])
            return _results(torch.cat([sst, given["thetao"][:, 0]], 1), ice[:, 0], still, still, step.wanted)

        return _split(step.map(start, initial) | {"state/weather": step.noise("weather", *Weather.shape)})

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        count = math.ceil((step.end - step.start) / DAY)
        seconds = (step.end - step.start) / count
        middles = [step.start + round((k + 0.5) * seconds) for k in range(count)]
        suns = [to_device(self._sun.daily_mean(time) * self._clear, step.device) for time in middles]
        corrections = [seasonal(self._correction, step.calendar.phase(time)) for time in middles]

        def march(state: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            temperature, ice, weather = state["thetao"][:, 0], state["sit"][:, 0], state["weather"]
            owed = (inputs["hfsea"][:, 0], self._share) if "hfsea" in inputs else None
            surface = dynamics = torch.zeros(1, device=step.device)
            for noise, sun, correction in zip(inputs["noise"].unbind(1), suns, corrections):
                weather = Weather.evolve(weather, noise, seconds)
                air, wind = self._weather.disturb(weather, inputs["t2m"][:, 0], inputs["ws10"][:, 0])
                temperature, ice, *fluxes = physics.advance(
                    temperature, ice, air, wind, sun, correction, self._reference, seconds, owed
                )
                surface, dynamics = surface + fluxes[0], dynamics + fluxes[1]
            return _results(temperature, ice, surface / count, dynamics / count, step.wanted) | {
                "state/weather": weather
            }

        return _split(step.map(march, state, {**inputs, "noise": step.noise("weather", count, *Weather.shape)}))


def _results(
    temperature: Tensor, ice: Tensor, surface: Tensor, dynamics: Tensor, wanted: frozenset[str]
) -> dict[str, Tensor]:
    """The state and the frames in one mapping. The state has its fields' names, so other runs can start from it."""
    makers = {
        "sst": lambda: temperature[:, 0],
        "thetao": lambda: temperature,
        "sit": lambda: ice,
        "sic": lambda: physics.concentration(ice.float()),
        "ohc": lambda: physics.heat_content(temperature, ice),
        "hfds": lambda: surface,
        "hfcorr": lambda: dynamics,
    }
    state = {"state/thetao": temperature[:, None], "state/sit": ice[:, None]}
    return state | {name: makers[name]().float()[:, None] for name in wanted}


def _split(result: dict[str, Tensor]) -> tuple[Tensors, Tensors]:
    return {name: result.pop(f"state/{name}") for name in ("thetao", "sit", "weather")}, result
