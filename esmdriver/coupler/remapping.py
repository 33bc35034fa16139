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

MIN_TOP_LAYER = 25  # Metres. The first level stands for the water at least this far above it.


class Remapping:
    """Regrids each level that is needed over its own wet cells, then interpolates linearly in depth.

    The field goes from `source` and its `levels` to `target` and its `depth`. `what` names it in messages, and
    `bilinear`, `component` and `fill` are as for `Regridder`.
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
        fill: bool = True,
    ) -> None:
        if (levels is None) != (depth is None):
            article = "no" if levels is None else "a"
            raise InputError(f"{what} has {article} depth axis, unlike the field that is needed.")
        self.notes = []
        if source != target:
            self.notes.append(_describe(source, target, bilinear, is_vector=component is not None))

        self._depth_weights = None  # `(target level, used level)`, unless the levels stay as they are.
        if levels and depth and (levels != depth or not wet.any(1).all()):
            self._used_levels, self._depth_weights = interpolation(levels, np.asarray(wet.any(1)), depth, what)
            if len(self._used_levels) < len(wet):
                wet = wet[self._used_levels]
            self.notes.append(f"{len(levels)} to {len(depth)} levels")
        self.regridder = Regridder(source, wet, target, bilinear, component, fill)
        self.wet_share = self.regridder.wet_area / target.area  # Of each cell, on each level that is given out.
        if self._depth_weights is not None:
            self.wet_share = np.stack([self.wet_share[row > 0].min(0) for row in self._depth_weights])

    def __call__(self, values: Tensor) -> Tensor:
        """Returns values of the shape `(..., [depth,] cell)` on the target's grid and levels."""
        if self._depth_weights is None:
            return self.regridder(values)
        used = values.index_select(-2, to_device(torch.tensor(self._used_levels), values.device))
        return self.in_depth(self.regridder(used))

    def in_depth(self, regridded: Tensor) -> Tensor:
        """Returns the target's levels, given what the `regridder` has made of the source's."""
        if self._depth_weights is None:
            return regridded
        levels = regridded.unbind(-2)
        interpolated = []
        for row in self._depth_weights:
            interpolated.append(combine((level, weight) for level, weight in zip(levels, row) if weight > 0))
        return torch.stack(interpolated, -2)


def _describe(source: Grid, target: Grid, bilinear: bool, is_vector: bool) -> str:
    note = f"{source} to {target}"
    if bilinear:
        note += ", bilinear"
    if is_vector:
        note += ", as a vector"
    return note


def interpolation(
    levels: tuple[float, ...], has_sea: np.ndarray, depth: tuple[float, ...], what: str
) -> tuple[list[int], np.ndarray]:
    """Returns the indices of the levels that make the depths, and their weights in each depth."""
    usable = np.flatnonzero(has_sea)
    known = np.array(levels)[usable]
    first_spacing = known[1] - known[0] if len(known) > 1 else 0
    shallowest = known[0] - max(MIN_TOP_LAYER, first_spacing)
    if max(depth) > floor_of(known) or min(depth) < shallowest:
        raise InputError(
            f"{what} has levels from {known[0]:g} to {known[-1]:g} m, "
            f"and {min(depth):g} to {max(depth):g} m are needed."
        )
    weights = linear_weights(depth, known)
    is_used = weights.any(0)
    return usable[is_used].tolist(), weights[:, is_used]
