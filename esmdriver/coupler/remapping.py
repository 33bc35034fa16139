"""Moves a field from one grid and set of levels to another."""

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.errors import InputError
from esmdriver.grids.levels import floor_of, linear_weights
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Grid
from esmdriver.timerule import combine
from esmkernels.transfer import to_device


class Remapping:
    """Regrids each level that is needed over its own wet cells, then interpolates linearly in depth.

    `bilinear` and `component` are as for `Regridder`.
    """

    def __init__(
        self,
        source: Grid,
        wet: np.ndarray,
        levels: Depth,
        target: Grid,
        depth: Depth,
        what: str,
        bilinear: bool = False,
        component: int | None = None,
    ) -> None:
        if (levels is None) != (depth is None):
            raise InputError(
                f"{what} has {'no' if levels is None else 'a'} depth axis, unlike the field that is needed."
            )
        how = ", bilinear" * bilinear + ", as a vector" * (component is not None)
        self.notes = [] if source == target else [f"{source} to {target}{how}"]
        self._weights = None
        if levels and depth and (levels != depth or not wet.any(1).all()):
            usable = np.flatnonzero(wet.any(1))
            known = np.array(levels)[usable]
            # The first level's layer reaches up to the surface.
            if max(depth) > floor_of(known) or min(depth) < known[0] - max(25, np.diff(known)[:1].sum()):
                raise InputError(
                    f"{what} has levels from {known[0]:g} to {known[-1]:g} m, "
                    f"and {min(depth):g} to {max(depth):g} m are needed."
                )
            weights = linear_weights(depth, known)
            self._levels, self._weights = usable[weights.any(0)].tolist(), weights[:, weights.any(0)]
            wet = wet[self._levels]
            self.notes.append(f"{len(levels)} to {len(depth)} levels")
        self.regridder = Regridder(source, wet, target, bilinear, component)
        self.wet_share = self.regridder.wet_area / target.area  # Of each cell, on each level that is given out.
        if self._weights is not None:
            self.wet_share = np.stack([self.wet_share[row > 0].min(0) for row in self._weights])

    def __call__(self, values: Tensor) -> Tensor:
        if self._weights is None:
            return self.regridder(values)
        used = values.index_select(-2, to_device(torch.tensor(self._levels), values.device))
        levels = self.regridder(used).unbind(-2)
        return torch.stack([combine((x, w) for x, w in zip(levels, row) if w > 0) for row in self._weights], -2)
