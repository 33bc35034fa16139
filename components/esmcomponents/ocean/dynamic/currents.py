"""The tropical dynamics as a model on any grid sees them: winds go in, and heat, sea level and currents come out.

Inside, a state or a stress is `(1, place, member)`, so that each product with a matrix serves a whole micro-batch.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import block_diag, csr_array, diags_array, vstack
from torch import Tensor

from esmcomponents import geography
from esmcomponents.ocean.dynamic.basins import GRID, tropics
from esmcomponents.ocean.dynamic.stress import normal_flow
from esmcomponents.ocean.dynamic.surface import Gains, Surface
from esmcomponents.ocean.dynamic.waves import Mode, Waves
from esmcomponents.ocean.slab.physics import THICKNESS, WATER
from esmdriver.clock import HOUR
from esmdriver.grids.overlap import overlap
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Grid
from esmkernels.sparse import Sparse

LONGEST_STEP = 6 * HOUR  # Of the waves.


class Currents:
    """Steps the waves, and gives their effects on a model's grid. `wet` marks the model's cells that have them."""

    def __init__(self, grid: Grid, sea: np.ndarray, mode: Mode, gains: Gains, device: torch.device) -> None:
        self.basins = basins = tropics()
        waves = Waves(basins, mode)
        surface = Surface(basins, waves, mode)
        self.size = sum(waves.sizes)
        self._step = lru_cache(8)(lambda seconds: [Sparse(matrix) for matrix in waves.step(seconds)])
        self._onto_basins = Regridder(grid, sea, GRID, bilinear=True)
        self._open_cells = torch.tensor(np.flatnonzero(basins.wet), device=device)

        shared = diags_array(sea.astype(float)) @ overlap(grid, GRID)[:, basins.wet]
        self.wet = shared.sum(1) > grid.area / 4
        onto_grid = diags_array(self.wet.astype(float)) @ _as_means(shared)

        by_month = normal_flow(basins, waves, mode)
        normal = by_month.mean(0)
        temperature = geography.embedded("slab-state", "thetao", GRID).numpy().astype(float).mean(0)[:, basins.wet]
        capacities = WATER * np.array(THICKNESS)
        self._warming = Sparse(capacities[0] * onto_grid @ surface.warming(normal, temperature, gains))
        self._transport = Sparse(capacities[0] * onto_grid @ surface.transport(normal) @ _as_means(shared.T))
        heaving = [
            capacity * onto_grid @ layer for capacity, layer in zip(capacities[1:], surface.heaving(temperature))
        ]
        self._heat_below = Sparse(vstack(heaving, "csr")[:, : self.size])
        self._fields = Sparse(block_diag([onto_grid] * 3) @ surface.fields())
        normal_fields = (self._fields.matrix @ by_month.T).T.reshape(len(by_month), 3, grid.cells)
        self.normal_fields = torch.tensor(normal_fields, dtype=torch.float32, device=device)

    def onto_basins(self, stress: Tensor) -> Tensor:
        """Turns a stress on the model's grid, `(member, 2, cell)`, into `(member, 2 * cell of the basins)`."""
        return self._onto_basins(stress).index_select(2, self._open_cells).flatten(1)

    def advance(self, state: Tensor, stress: Tensor, seconds: float) -> Tensor:
        """Returns the waves' state a day or less later, under a steady stress."""
        count = int(-(-seconds // LONGEST_STEP))
        of_state, of_stress = self._step(seconds / count)
        pushed = of_stress.apply_channels_last(stress)
        for _ in range(count):
            state = of_state.apply_channels_last(state) + pushed
        return state

    def heating(self, before: Tensor, after: Tensor, stress: Tensor, anomaly: Tensor, seconds: float) -> list[Tensor]:
        """Returns what each of the upper three layers gains in W m-2, as `(member, cell)`. `anomaly` is that of SST."""
        of_flow = _by_member(self._warming.apply_channels_last(torch.cat([after, stress], 1)))
        below = _by_member(self._heat_below.apply_channels_last(after - before)) / seconds
        return [of_flow + self._transport.apply(anomaly), *below.chunk(2, 1)]

    def fields(self, state: Tensor, stress: Tensor) -> Tensor:
        """Returns the departures of the sea level and the two surface currents, as `(member, 3, cell)`."""
        return _by_member(self._fields.apply_channels_last(torch.cat([state, stress], 1))).unflatten(1, (3, -1))


def _by_member(values: Tensor) -> Tensor:
    return values[0].T.contiguous()


def _as_means(shared: csr_array) -> csr_array:
    """Scales each row of shared areas to a sum of one, unless it is empty."""
    areas = shared.sum(1)
    return diags_array(1 / np.where(areas > 0, areas, 1)) @ shared
