"""`synthetic`: the embedded climatology with random anomalies, under which a model shows how it responds."""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from esmcomponents.normals import Normals
from esmcomponents.ocean.slab.weather import plane_waves, red_noise
from esmdriver.clock import DAY, YEAR, Duration
from esmdriver.component import Export, Setup, Spec, Tensors
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.values import ComponentSettings, GridName, Span
from esmdriver.step import Step
from esmkernels.transfer import to_device

UNITS = {"u10": "m s-1", "v10": "m s-1", "ws10": "m s-1", "t2m": "K"}
MEMORIES = (8 * DAY, 60 * DAY, 2 * YEAR)
# For each memory, the standard deviations at the equator of u10, v10, the logarithm of the gusts, and t2m.
SPREADS = ((1.5, 1.0, 0.05, 0.7), (1.2, 0.8, 0.06, 0.5), (0.8, 0.5, 0.06, 1.2))
STRENGTH_MEMORY = 2 * YEAR
STRONGEST = 1.7  # All anomalies share a factor that wanders between 0 and this, so that there are calm years too.
WAVES = 160
WAVENUMBERS = (0.4, 16)  # The least and the greatest.
STRETCH = (1, 1, 2.5)  # Anomalies are longer from west to east than from south to north.
ABOUT = "Synthetic winds and air temperatures: the embedded climatology with random anomalies. They are not observed."


class Synthetic:
    """Random winds and air temperatures about the embedded climatology, different for each member.

    The anomalies last from days to years, and span from a few cells to the globe. They are for training emulators.
    """

    shape = (len(MEMORIES), len(UNITS), 2 * WAVES)

    class Settings(ComponentSettings):
        grid: GridName = Field("hpx16", description="best the ocean's own")
        step: Span = Field(Duration(seconds=DAY), description="the anomalies are constant within it")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        grid = named_grid(settings.grid)
        everywhere = np.ones(grid.cells, bool)
        self.spec = Spec(
            grid=grid,
            wet=everywhere,
            step=settings.step,
            imports=[],
            exports=[Export(name, units, mean=True) for name, units in UNITS.items()],
            batch=8,
            precision="float32",
            about=ABOUT,
            member_bytes=60 * grid.cells,
        )
        self._normals = Normals(UNITS, grid, everywhere, setup)
        shuffled = np.arange(WAVES) * 67 % WAVES  # So that a wave's length does not follow its direction.
        waves = plane_waves(grid.xyz * STRETCH, np.geomspace(*WAVENUMBERS, WAVES)[shuffled])
        poleward = 1 + grid.xyz[:, 2] ** 2
        self._modes = torch.tensor(waves * poleward, dtype=torch.float32, device=setup.device)
        self._spreads = torch.tensor(SPREADS, device=setup.device)[..., None]

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns each member's first amplitudes, and its fields on the day before the start."""
        state = self._noise(step)
        return state, self._frames(state, step.start - DAY, step)

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the amplitudes a step later, and the fields that they make."""
        seconds = step.end - step.start
        noise = self._noise(step)
        amplitudes = [
            red_noise(state["amplitudes"][:, k], noise["amplitudes"][:, k], seconds / memory)
            for k, memory in enumerate(MEMORIES)
        ]
        strength = red_noise(state["strength"], noise["strength"], seconds / STRENGTH_MEMORY)
        state = {"amplitudes": torch.stack(amplitudes, 1), "strength": strength}
        return state, self._frames(state, step.start, step)

    def _noise(self, step: Step) -> Tensors:
        return {"amplitudes": step.noise("amplitudes", *self.shape), "strength": step.noise("strength", 1, 1)}

    def _frames(self, state: Tensors, start: int, step: Step) -> Tensors:
        normal = {name: to_device(x, step.device) for name, x in self._normals.read(start, step.end).items()}

        def disturb(own: Tensors) -> dict[str, Tensor]:
            strength = STRONGEST / 2 * (1 + torch.erf(own["strength"] / math.sqrt(2)))
            amplitudes = strength * (self._spreads * own["amplitudes"]).sum(1)
            east, north, gusts, warmth = (amplitudes @ self._modes).split(1, 1)
            # An anomaly along the normal wind adds to the speed.
            along = (normal["u10"] * east + normal["v10"] * north) / normal["ws10"].square().clamp(min=25)
            return {
                "u10": normal["u10"] + east,
                "v10": normal["v10"] + north,
                "ws10": normal["ws10"] * (1 + 0.8 * torch.tanh((along + gusts) / 0.8)),
                "t2m": normal["t2m"] + warmth,
            }

        return step.map(disturb, state)
