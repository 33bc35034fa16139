"""Synthetic wind bursts: brief westerlies on the equator. Weak easterlies between them make the mean zero."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from esmcomponents.ocean.dynamic.basins import Basins
from esmdriver.clock import DAY
from esmkernels.sparse import Sparse

LONGITUDES = (65, 88, 150, 170, 190, 215, 330)  # Of the patches' centres.
WIDTHS = (5, 12)  # Their standard deviations, in degrees of latitude and of longitude.
MEMORY = 8 * DAY
STRESS = 0.02  # The easterly stress at a patch's centre when there is no burst at all, in N m-2.
SKEW = 0.8  # The standard deviation of the logarithm of the westerly stress.


class Bursts:
    """Each patch's stress follows a red noise of unit variance. Those are the state, `(member, patch)`."""

    shape = (len(LONGITUDES),)

    def __init__(self, basins: Basins, amplitude: float) -> None:
        east = (basins.lon[:, None] - LONGITUDES + 180) % 360 - 180
        patches = np.exp(-((basins.lat[:, None] / WIDTHS[0]) ** 2 + (east / WIDTHS[1]) ** 2) / 2)
        eastward = amplitude * STRESS * np.where(patches > 0.02, patches, 0)
        self._patches = Sparse(csr_array(np.r_[eastward, 0 * eastward]))

    def stress(self, state: Tensor) -> Tensor:
        """Returns the eastward and then the northward stress in each cell, as `(1, 2 * cell, member)`."""
        return self._patches.apply_channels_last(torch.expm1(SKEW * state - SKEW**2 / 2).T[None])
