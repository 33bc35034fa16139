"""The surface layer: its Ekman current, its upwelling, and what they and the thermocline do to its temperature.

Everything is linear in the *departures* from the climatology, of the waves' state and of the wind's stress. So each
relation is a sparse matrix over one vector, `[state, stress]`, which is called the *flow*.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import block_array, csr_array, diags_array, eye_array

from esmcomponents.ocean.dynamic.basins import Basins, Faces
from esmcomponents.ocean.dynamic.waves import DENSITY, GRAVITY, Mode, Waves
from esmcomponents.ocean.slab.physics import DEPTH, THICKNESS
from esmdriver.clock import DAY

SLIP = 1 / (
    2 * DAY
)  # The friction between the surface layer and the water below, which keeps it finite at the equator.
ENTRAINMENT = 0.75  # The share of the upwelling water that comes from below the mixed layer.
MIXED_LAYER = THICKNESS[0]
UPPER_OCEAN = 150.0  # Its depth, in m.


@dataclass(frozen=True)
class Gains:
    """The factors of the three ways in which the flow changes SST."""

    thermocline: float  # The normal upwelling brings warmer water where the thermocline is deeper.
    advection: float  # Other currents cross the normal gradient of SST.
    upwelling: float  # Other upwelling crosses the normal gradient in depth.


class Surface:
    """The matrices that give the surface layer's fields from the flow."""

    def __init__(self, basins: Basins, waves: Waves, mode: Mode) -> None:
        self._basins = basins
        cells = basins.cells
        edges = np.cumsum([0, *waves.sizes, cells, cells])
        identity = eye_array(edges[-1], format="csr")
        level, east, north, eastward_stress, northward_stress = (identity[a:b] for a, b in pairwise(edges))

        # The waves' current is the mean over the upper ocean. The surface layer slides over the water below.
        share = (1 - MIXED_LAYER / UPPER_OCEAN) / (DENSITY * MIXED_LAYER * (SLIP**2 + basins.coriolis**2))
        along = diags_array(share * SLIP)
        across = diags_array(share * basins.coriolis)
        self.level = level
        self.thermocline = GRAVITY * mode.depth / mode.speed**2 * level  # How much deeper it lies, in m.
        self.east = east + basins.east.mean @ (along @ eastward_stress + across @ northward_stress)
        self.north = north + basins.north.mean @ (along @ northward_stress - across @ eastward_stress)
        divergence = basins.divergence(basins.east) @ self.east + basins.divergence(basins.north) @ self.north
        self.upwelling = MIXED_LAYER * divergence

    def fields(self) -> csr_array:
        """Returns the matrix for the sea level and the two currents in each cell, one after the other."""
        basins = self._basins
        return block_array(
            [[self.level], [basins.east.mean.T @ self.east], [basins.north.mean.T @ self.north]], format="csr"
        )

    def warming(self, normal_flow: np.ndarray, temperature: np.ndarray, gains: Gains) -> csr_array:
        """Returns the matrix for the mixed layer's warming in K s-1. `temperature` is the normal `(layer, cell)`."""
        basins = self._basins
        sst = temperature[0]
        normal_upwelling = (self.upwelling @ normal_flow).clip(0)
        across_thermocline = _gradient(temperature, 0, 2)
        below_mixed_layer = _gradient(temperature, 0, 1)
        thermocline = diags_array(ENTRAINMENT * normal_upwelling / MIXED_LAYER * across_thermocline) @ self.thermocline
        upwelling = diags_array(-ENTRAINMENT * (normal_upwelling > 0) * below_mixed_layer) @ self.upwelling
        advection = -sum(
            faces.mean.T @ diags_array(faces.gradient @ sst) @ current
            for faces, current in ((basins.east, self.east), (basins.north, self.north))
        )
        return gains.thermocline * thermocline + gains.advection * advection + gains.upwelling * upwelling

    def heaving(self, temperature: np.ndarray) -> list[csr_array]:
        """Returns the matrices for how much warmer the second and third layers are, as the thermocline sinks."""
        return [diags_array(_gradient(temperature, layer - 1, layer + 1)) @ self.thermocline for layer in (1, 2)]

    def transport(self, normal_flow: np.ndarray) -> csr_array:
        """Returns the matrix from an anomaly of SST to its change in K s-1, by the normal currents and upwelling."""
        basins = self._basins
        inflow = _upwind(basins.east, self.east @ normal_flow) + _upwind(basins.north, self.north @ normal_flow)
        from_below = ENTRAINMENT * (self.upwelling @ normal_flow).clip(0) / MIXED_LAYER
        return diags_array(1 / basins.area) @ inflow - diags_array(from_below)


def _gradient(temperature: np.ndarray, upper: int, lower: int) -> np.ndarray:
    """Returns by how many kelvins the water cools in each metre between two layers."""
    return ((temperature[upper] - temperature[lower]) / (DEPTH[lower] - DEPTH[upper])).clip(0)


def _upwind(faces: Faces, current: np.ndarray) -> csr_array:
    """Returns what flows into each cell through some faces, times how much warmer it is than the cell."""
    flow = current * faces.length
    into_later = (faces.difference > 0).T @ diags_array(flow.clip(min=0))
    into_earlier = (faces.difference < 0).T @ diags_array(flow.clip(max=0))
    return -(into_later + into_earlier) @ faces.difference
