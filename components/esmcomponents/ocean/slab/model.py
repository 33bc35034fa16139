"""`slab`: the column physics and the weather as a component."""

import math
from dataclasses import dataclass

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
from esmdriver.utils.tensors import prefixed, under
from esmkernels.transfer import to_device

SPUN_UP = Climatology.Settings(type="climatology", path=["builtin:slab-state"])
NOW = ((0, 0),)
STATE = "state/"  # What marks the state among the results of `Step.map`.
ABOUT = (
    "A physical slab ocean with thermodynamic sea ice, flux-corrected to the 1991-2020 SST climatology. "
    "It has no ocean dynamics, and its ensemble spread comes from synthetic weather."
)


@dataclass(frozen=True)
class Part:
    """A day or less of a step."""

    number: int  # Within the step.
    start: int
    seconds: float
    sunlight: Tensor
    correction: Tensor


class Slab:
    """A simple ocean with sea ice and no currents. It needs no weights, and conserves heat."""

    INSTANTS = frozenset({"sst", "thetao", "sit", "sic", "ohc"})  # The exports that the state decides.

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

        def start(fields: Tensors, others: Tensors) -> dict[str, Tensor]:
            sst, ice = physics.settle(fields["sst"].double(), fields["sit"].double())
            # The state has its fields' names, so that other runs can start from it.
            state = {"thetao": torch.cat([sst, fields["thetao"][:, 0]], 1)[:, None], "sit": ice, **others}
            no_flux = torch.zeros_like(fields["sst"][:, 0])
            return self._results(state, {"hfds": no_flux, "hfcorr": no_flux}, step)

        return _state_and_frames(step.map(start, initial, self._first_state(step)))

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Takes the step in equal parts of a day or less, and returns the new state and its fields."""
        parts = self._parts(step)

        def integrate(state: Tensors, drivers: Tensors) -> dict[str, Tensor]:
            coupled = physics.CoupledFlux(drivers["hfsea"][:, 0], self._sea_weights) if "hfsea" in drivers else None
            surface_sum = dynamics_sum = torch.zeros(1, device=step.device)
            for part in parts:
                weather = Weather.evolve(state["weather"], drivers["noise"][:, part.number], part.seconds)
                t2m, ws10 = self._weather.disturb(weather, drivers["t2m"][:, 0], drivers["ws10"][:, 0])
                of_currents, transported = self._transported(state, drivers, part)
                stepped = physics.advance(
                    state["thetao"][:, 0],
                    state["sit"][:, 0],
                    physics.Air(t2m, ws10, part.sunlight),
                    correction=part.correction,
                    reference=self._reference,
                    seconds=part.seconds,
                    coupled=coupled,
                    transported=transported,
                )
                columns = {"thetao": stepped.temperature[:, None], "sit": stepped.volume[:, None]}
                state = {**columns, "weather": weather, **of_currents}
                surface_sum = surface_sum + stepped.surface_flux
                dynamics_sum = dynamics_sum + stepped.dynamics_flux
            return self._results(state, {"hfds": surface_sum / len(parts), "hfcorr": dynamics_sum / len(parts)}, step)

        return _state_and_frames(step.map(integrate, state, self._drivers(inputs, step, parts)))

    def add_to_state(self, state: Tensors, increments: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state with increments of `thetao` or `sit`, and the fields that follow from it."""
        state = add_to_fields(state, increments)
        return state, step.map(lambda own: self._instants(own, self.INSTANTS, step), state)

    def _parts(self, step: Step) -> list[Part]:
        count = math.ceil((step.end - step.start) / DAY)
        seconds = (step.end - step.start) / count
        parts = []
        for number in range(count):
            middle = step.start + round((number + 0.5) * seconds)
            sunlight = to_device(self._sun.daily_mean(middle) * self._transmission, step.device)
            correction = seasonal(self._correction, step.calendar.phase(middle))
            parts.append(Part(number, step.start + round(number * seconds), seconds, sunlight, correction))
        return parts

    def _results(self, state: Tensors, fluxes: Tensors, step: Step) -> dict[str, Tensor]:
        """Returns the state and the wanted frames, in the one mapping that `Step.map` needs."""
        means = {name: flux[:, None] for name, flux in fluxes.items() if name in step.wanted}
        return prefixed(STATE, state) | self._instants(state, step.wanted, step) | means

    # An ocean with currents extends the next four.

    def _first_state(self, step: Step) -> Tensors:
        """Returns what the first state holds besides the columns."""
        return {"weather": step.noise("weather", *Weather.shape)}

    def _drivers(self, inputs: Tensors, step: Step, parts: list[Part]) -> Tensors:
        """Returns all that drives a step: its imports, and its noise."""
        return {**inputs, "noise": step.noise("weather", len(parts), *Weather.shape)}

    def _transported(self, state: Tensors, drivers: Tensors, part: Part) -> tuple[Tensors, list[Tensor]]:
        """Returns the currents' state after a part, and the heat that they bring to each layer. The slab has none."""
        return {}, []

    def _instants(self, state: Tensors, wanted: frozenset[str], step: Step) -> dict[str, Tensor]:
        """Returns the wanted frames that the state decides."""
        temperature = state["thetao"][:, 0]
        ice = state["sit"][:, 0]
        makers = {
            "sst": lambda: temperature[:, 0],
            "thetao": lambda: temperature,
            "sit": lambda: ice,
            "sic": lambda: physics.concentration(ice.float()),
            "ohc": lambda: physics.heat_content(temperature, ice),
        }
        return {name: make().float()[:, None] for name, make in makers.items() if name in wanted}


def _state_and_frames(results: Tensors) -> tuple[Tensors, Tensors]:
    return under(STATE, results), {name: values for name, values in results.items() if not name.startswith(STATE)}
