"""The climatology that the dynamic ocean departs from: the wind's stress, and the flow that it drives."""

import numpy as np
from torch import Tensor

from esmcomponents.atmosphere.climatology import Climatology
from esmcomponents.ocean.dynamic.basins import Basins
from esmcomponents.ocean.dynamic.waves import Mode, Waves
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup, Tensors
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import Grid
from esmdriver.utils.cache import Arrays, cached

DRAG = 1.22 * 1.3e-3  # Air density x drag coefficient.
WINDS = ("u10", "v10", "ws10")
MONTHS = 12
HARMONICS = 3  # The mean, and the cycles of a year and of half a year.


def stress_of(winds: Tensors) -> list[Tensor]:
    """Returns the eastward and the northward stress in N m-2. The mean speed counts the gusts too."""
    return [DRAG * winds["ws10"] * winds[name] for name in ("u10", "v10")]


class Normals:
    """The embedded winds and the slab's own SST, on a grid, just as a run would give them to a model."""

    def __init__(self, grid: Grid, wet: np.ndarray, setup: Setup, regrid: str = "conservative") -> None:
        paths = ["builtin:air", "builtin:slab-state"]
        reader = Reader(Climatology.Settings(type="climatology", path=paths, regrid=regrid), setup)
        source_fields = {name: reader.source_field(FIELDS[name]) for name in (*WINDS, "sst")}
        self._fields = {
            name: RegriddedField(source_field, grid, wet, None, setup.start)
            for name, source_field in source_fields.items()
            if source_field
        }

    def stress(self, start: int, end: int) -> list[Tensor]:
        """Returns the stress of the winds' means over an interval."""
        return stress_of({name: self._fields[name].read(start, end) for name in WINDS})

    def sst(self, time: int) -> Tensor:
        """Returns the SST at an instant."""
        return self._fields["sst"].read(time, time)


def normal_flow(basins: Basins, waves: Waves, mode: Mode) -> np.ndarray:
    """Returns the flow in the middle of each twelfth of the year, as `(month, state and stress)`."""

    def compute() -> Arrays:
        normals = Normals(basins.grid, basins.wet, Setup(Calendar("360_day"), 0, 360 * DAY), "bilinear")
        months = (normals.stress(30 * DAY * month, 30 * DAY * (month + 1)) for month in range(MONTHS))
        stress = np.array([np.concatenate([part[0].numpy()[basins.wet] for part in both]) for both in months], float)
        amplitudes = np.fft.rfft(stress, axis=0)[:HARMONICS]
        states = [waves.periodic(amplitude, harmonic) for harmonic, amplitude in enumerate(amplitudes)]
        return {"flow": np.c_[np.fft.irfft(states, MONTHS, axis=0), stress].astype(np.float32)}

    return cached("normal-flow-1", repr(mode), compute)["flow"].astype(float)
