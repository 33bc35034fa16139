"""One source's field on another grid, where it replaces, changes, completes or continues a field."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.grids.shapes import Grid


class Resampled:
    """The unbroken stretch of a field that holds the time `first`, regridded so that it covers the `needed` cells."""

    def __init__(self, source_field: SourceField, grid: Grid, needed: np.ndarray, depth: Depth, first: int) -> None:
        self.regridded = RegriddedField(source_field, grid, needed, depth, first, fill=True)
        self.begin, self.end = source_field.span(first) or (first, first)

    def within(self, t0: int, t1: int) -> tuple[int, int]:
        """Returns the part of an interval that has data, or else the nearest instant that has.

        A record that straddles the edge of an edit's window, or a neighbouring month, may lie outside the stretch.
        """
        return min(max(t0, self.begin), self.end), min(max(t1, self.begin), self.end)

    def read(self, t0: int, t1: int, omit: frozenset[Edit] = frozenset()) -> Tensor:
        """Returns the mean over the part of an interval that has data, without the edits in `omit`."""
        return self.regridded.read(*self.within(t0, t1), omit=omit)


class ResampledAmount(Resampled):
    """What an edit adds to a field with the levels `depth`, or multiplies it by.

    Cells for which its file has no value at all are left as they are. A map without levels serves every level.
    """

    def __init__(
        self, edit: Edit, amount: SourceField, grid: Grid, needed: np.ndarray, depth: Depth, first: int
    ) -> None:
        self._takes_top_level = bool(amount.depth) and not depth
        levels = amount.depth and (depth or amount.depth[:1])
        super().__init__(amount, grid, np.zeros_like(needed), levels, first)
        has_value = self.regridded.remapping.wet_share > 0
        if not (has_value & needed).any():
            raise InputError(f"{amount.origin} has no value where the edit acts.")
        self._has_value = torch.tensor(has_value)
        self._no_change = 1.0 if edit.settings.add is None else 0.0

    def read(self, t0: int, t1: int, omit: frozenset[Edit] = frozenset()) -> Tensor:
        """Returns the amount's mean over the part of an interval that has data."""
        return self._constant if self.regridded.source_field.is_constant else self._read(t0, t1)

    @cached_property
    def _constant(self) -> Tensor:
        return self._read(0, 0)

    def _read(self, t0: int, t1: int) -> Tensor:
        values = super().read(t0, t1).where(self._has_value, self._no_change)
        return values[:, 0] if self._takes_top_level else values


def resampled_data(
    edit: Edit, data: SourceField, grid: Grid, needed: np.ndarray, depth: Depth, first: int
) -> Resampled:
    """Returns an edit's amount or replacement on the grid and levels of the field that it changes."""
    if edit.settings.replace:
        return Resampled(data, grid, needed, depth, first)
    return ResampledAmount(edit, data, grid, needed, depth, first)
