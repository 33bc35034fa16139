"""The wind's stress, and the flow that its climatology drives."""

import numpy as np
from torch import Tensor

from esmcomponents.normals import Normals
from esmcomponents.ocean.dynamic.basins import Basins
from esmcomponents.ocean.dynamic.waves import Mode, Waves
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup, Tensors
from esmdriver.utils.cache import Arrays, cached

DRAG = 1.22 * 1.3e-3  # Air density x drag coefficient.
WINDS = ("u10", "v10", "ws10")
MONTHS = 12
HARMONICS = 3  # The mean, and the cycles of a year and of half a year.


def stress_of(winds: Tensors) -> list[Tensor]:
    """Returns the eastward and the northward stress in N m-2. The mean speed counts the gusts too."""
    return [DRAG * winds["ws10"] * winds[name] for name in ("u10", "v10")]


def normal_flow(basins: Basins, waves: Waves, mode: Mode) -> np.ndarray:
    """Returns the flow in the middle of each twelfth of the year, as `(month, state and stress)`."""

    def compute() -> Arrays:
        normals = Normals(WINDS, basins.grid, basins.wet, Setup(Calendar("360_day"), 0, 360 * DAY), "bilinear")
        months = (stress_of(normals.read(30 * DAY * month, 30 * DAY * (month + 1))) for month in range(MONTHS))
        stress = np.array([np.concatenate([part[0].numpy()[basins.wet] for part in both]) for both in months], float)
        amplitudes = np.fft.rfft(stress, axis=0)[:HARMONICS]
        states = [waves.periodic(amplitude, harmonic) for harmonic, amplitude in enumerate(amplitudes)]
        return {"flow": np.c_[np.fft.irfft(states, MONTHS, axis=0), stress].astype(np.float32)}

    return cached("normal-flow-1", repr(mode), compute)["flow"].astype(float)
