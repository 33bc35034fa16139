"""Linear shallow water with reduced gravity: the equatorial Kelvin and Rossby waves, and the currents of the gyres.

A state is one vector: the sea level in each cell, the current through each east face, and that through each north face.
Every operation on it is a sparse matrix.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import block_array, block_diag, csr_array, diags_array, eye_array, kron, vstack
from scipy.sparse.linalg import spsolve

from esmcomponents.ocean.dynamic.basins import Basins, Faces
from esmdriver.clock import DAY, YEAR

GRAVITY = 9.81
DENSITY = 1025.0

ZONAL_VISCOSITY = 4e4  # In m2 s-1. It makes the western boundary currents one cell wide.
MERIDIONAL_VISCOSITY = 2e3
SPONGE_WIDTH = 5  # The degrees along each wall in which currents are damped, so that no wave runs along it.
SPONGE_TIME = 5 * DAY


@dataclass(frozen=True)
class Mode:
    """One vertical mode of the upper ocean."""

    speed: float  # Of its Kelvin wave, in m s-1.
    depth: float  # Over which it spreads the wind's stress, in m.
    memory: float  # The seconds in which its currents and its sea level decay.


class Waves:
    """The equations of one mode in some basins: d state / dt = `tendency` state + `forcing` stress.

    The stress is the eastward and then the northward one in each cell, in N m-2.
    """

    def __init__(self, basins: Basins, mode: Mode) -> None:
        east = basins.east
        north = basins.north
        self.sizes = (basins.cells, len(east.lat), len(north.lat))
        stretching = mode.speed**2 / GRAVITY
        motion = block_array(
            [
                [None, -stretching * basins.divergence(east), -stretching * basins.divergence(north)],
                [-GRAVITY * east.gradient, None, basins.turning(east, north)],
                [-GRAVITY * north.gradient, -basins.turning(north, east), None],
            ],
            format="csr",
        )
        drag = block_diag([csr_array((basins.cells, basins.cells)), _drag(basins, east), _drag(basins, north)], "csr")
        self.tendency = motion + drag - eye_array(sum(self.sizes)) / mode.memory
        on_faces = block_diag([east.mean, north.mean]) / (DENSITY * mode.depth)
        self.forcing = vstack([csr_array((basins.cells, 2 * basins.cells)), on_faces], "csr")

    def step(self, seconds: float) -> tuple[csr_array, csr_array]:
        """Returns the matrices that take a state and a stress to the state so many seconds later.

        Its three parts are updated in turn, each from the newest others. That is stable for steps of up to 6 hours.
        """
        size = sum(self.sizes)
        of_state = eye_array(size, format="csr")
        of_stress = csr_array(self.forcing.shape)
        for part in range(3):
            duration = diags_array(np.repeat(seconds * np.eye(3)[part], self.sizes))
            of_stress = of_stress + duration @ (self.tendency @ of_stress + self.forcing)
            of_state = of_state + duration @ self.tendency @ of_state
        return of_state, of_stress

    def periodic(self, stress: np.ndarray, harmonic: int) -> np.ndarray:
        """Returns the complex state that answers a stress with so many cycles in a year. With none it is steady."""
        frequency = 2j * np.pi * harmonic / YEAR
        equations = frequency * eye_array(sum(self.sizes)) - self.tendency
        return spsolve(equations.tocsc(), self.forcing @ stress)


def _drag(basins: Basins, faces: Faces) -> csr_array:
    """Returns the viscosity and the sponge for the current through some faces. It does not slip along a coast."""
    rows, columns = basins.grid.shape
    before = np.flatnonzero(basins.wet)[(faces.difference < 0).indices]  # Each face's place on the whole grid.
    along_row = sum(eye_array(columns, k=k) for k in (-1, 1, 1 - columns, columns - 1)) - 2 * eye_array(columns)
    along_column = eye_array(rows, k=-1) + eye_array(rows, k=1) - 2 * eye_array(rows)
    height, width = basins.north.distance[0], basins.east.distance.max()
    viscosity = ZONAL_VISCOSITY / width**2 * kron(eye_array(rows), along_row, "csr")
    viscosity += MERIDIONAL_VISCOSITY / height**2 * kron(along_column, eye_array(columns), "csr")
    into_sponge = (abs(faces.lat) - basins.grid.rows.bounds.max()) / SPONGE_WIDTH + 1
    return viscosity[before][:, before] - diags_array(into_sponge.clip(0) / SPONGE_TIME)
