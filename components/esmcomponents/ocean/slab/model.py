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
from esmdriver.component import Export, Import, Setup, Spec, Tensors, add_to_fields
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.values import AnySource, ComponentSettings, GridName, Several, Span
from esmdriver.step import Step
from esmkernels.transfer import to_device

SPUN_UP = Climatology.Settings(type="climatology", path=["builtin:slab-state"])
NOW = ((0, 0),)
STATE = ("thetao", "sit", "weather")  # It has its fields' names, so that other runs can start from it.
INSTANTS = frozenset({"sst", "thetao", "sit", "sic", "ohc"})  # The exports that the state decides.
ABOUT = (
    "A physical slab ocean with thermodynamic sea ice, flux-corrected to the 1991-2020 SST climatology. "
    "It has no ocean dynamics, and its ensemble spread comes from synthetic weather."
)


class Slab:
    """A simple ocean with sea ice and no currents. It needs no weights, and conserves heat."""

    class Settings(ComponentSettings):
        grid: GridName = Field("hpx16", description="cells that are at least half sea are wet")
        step: Span = Field(Duration(seconds=DAY), description="a longer one is taken in parts, under its mean forcing")
        weather: float = Field(1, ge=0, le=5, description="the amplitude of the synthetic weather; 0 turns it off")
        initial: Several[AnySource] | None = Field(
            None, description="sources of `sst`, `thetao` and `sit`; by default its spun-up state for that date"
        )

    def __init__(self, settings: Settings, setup: Setup) -> None:
        grid = named_grid(settings.grid)
        device = setup.device
        wet = geography.sea(grid)
        self.spec = Spec(
            grid=grid,
            wet=wet,
            step=settings.step,
            imports=[Import("ws10", "m s-1"), Import("t2m", "K"), Import("hfsea", "W m-2", optional=True)],
            exports=[
                Export("sst", "K"),
                Export("sic", "1"),
                Export("sit", "m"),
                Export("ohc", "J m-2"),
                Export("thetao", "K", depth=physics.DEPTH),
                Export("hfds", "W m-2", mean=True),
                Export("hfcorr", "W m-2", mean=True),
            ],
            initial=[Import("sst", "K", NOW), Import("thetao", "K", NOW, physics.DEPTH[1:]), Import("sit", "m", NOW)],
            initial_sources=settings.initial or [SPUN_UP],
            batch=physics.batch_size(grid.cells, device),
            precision="float32",
            about=ABOUT,
            member_bytes=200 * grid.cells,
        )
        self._sun = Sun(grid, setup.calendar)
        self._weather = Weather(grid, settings.weather, device)
        self._sea_weights = torch.tensor(wet * grid.area / grid.area[wet].sum(), device=device)
        self._transmission = physics.transmission(grid.lat)
        self._correction = geography.embedded("slab-correction", "correction", grid).to(device)
        self._reference = geography.embedded("slab-correction", "reference", grid).to(device)

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the first state, in which water below freezing has turned to ice, and its fields."""

        def start(fields: Tensors) -> dict[str, Tensor]:
            sst, ice = physics.settle(fields["sst"].double(), fields["sit"].double())
            temperature = torch.cat([sst, fields["thetao"][:, 0]], 1)
            no_flux = torch.zeros_like(fields["sst"][:, 0])
            return _results(physics.Stepped(temperature, ice[:, 0], no_flux, no_flux), step.wanted)

        results = step.map(start, initial)
        results["state/weather"] = step.noise("weather", *Weather.shape)
        return _state_and_frames(results)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Takes the step in equal parts of a day or less, and returns the new state and its fields."""
        parts = math.ceil((step.end - step.start) / DAY)
        seconds = (step.end - step.start) / parts
        middles = [step.start + round((k + 0.5) * seconds) for k in range(parts)]
        sunlights = [to_device(self._sun.daily_mean(time) * self._transmission, step.device) for time in middles]
        corrections = [seasonal(self._correction, step.calendar.phase(time)) for time in middles]

        def integrate(state: Tensors, inputs: Tensors) -> dict[str, Tensor]:
            temperature = state["thetao"][:, 0]
            ice = state["sit"][:, 0]
            weather = state["weather"]
            coupled = physics.CoupledFlux(inputs["hfsea"][:, 0], self._sea_weights) if "hfsea" in inputs else None
            surface_sum = dynamics_sum = torch.zeros(1, device=step.device)
            for noise, sunlight, correction in zip(inputs["noise"].unbind(1), sunlights, corrections):
                weather = Weather.evolve(weather, noise, seconds)
                t2m, ws10 = self._weather.disturb(weather, inputs["t2m"][:, 0], inputs["ws10"][:, 0])
                stepped = physics.advance(
                    temperature,
                    ice,
                    physics.Air(t2m, ws10, sunlight),
                    correction=correction,
                    reference=self._reference,
                    seconds=seconds,
                    coupled=coupled,
                )
                temperature = stepped.temperature
                ice = stepped.volume
                surface_sum = surface_sum + stepped.surface_flux
                dynamics_sum = dynamics_sum + stepped.dynamics_flux
            whole_step = physics.Stepped(temperature, ice, surface_sum / parts, dynamics_sum / parts)
            return _results(whole_step, step.wanted) | {"state/weather": weather}

        noise = step.noise("weather", parts, *Weather.shape)
        return _state_and_frames(step.map(integrate, state, {**inputs, "noise": noise}))

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with increments of `thetao` or `sit`, and the fields that follow from it."""
        state = add_to_fields(state, increments)

        def instants(columns: Tensors) -> dict[str, Tensor]:
            temperature = columns["thetao"][:, 0]
            ice = columns["sit"][:, 0]
            return _frames(physics.Stepped(temperature, ice, ice, ice), INSTANTS)

        return state, step.map(instants, state)


def _results(columns: physics.Stepped, wanted: frozenset[str]) -> dict[str, Tensor]:
    """The columns' state and the wanted frames, in the one mapping that `Step.map` needs."""
    state = {"state/thetao": columns.temperature[:, None], "state/sit": columns.volume[:, None]}
    return state | _frames(columns, wanted)


def _frames(columns: physics.Stepped, wanted: frozenset[str]) -> dict[str, Tensor]:
    temperature = columns.temperature
    ice = columns.volume
    makers = {
        "sst": lambda: temperature[:, 0],
        "thetao": lambda: temperature,
        "sit": lambda: ice,
        "sic": lambda: physics.concentration(ice.float()),
        "ohc": lambda: physics.heat_content(temperature, ice),
        "hfds": lambda: columns.surface_flux,
        "hfcorr": lambda: columns.dynamics_flux,
    }
    return {name: makers[name]().float()[:, None] for name in wanted}


def _state_and_frames(results: dict[str, Tensor]) -> tuple[Tensors, Tensors]:
    state = {name: results.pop(f"state/{name}") for name in STATE}
    return state, results
