"""Counterfactual changes to forcing and to initial states."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from esmdriver import regions
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Spec
from esmdriver.errors import InputError
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.schema import Edit


class Change:
    """One edit: where and when it acts, and what it does to a field's values."""

    def __init__(self, number: int, edit: Edit, calendar: Calendar) -> None:
        self.label, self.edit = f"edits.{number}", edit
        self.reached: set[str] = set()
        self.footprint = cache(self._footprint)
        far = 1 << 60
        self.begin = calendar.parse(edit.begin) if edit.begin else -far
        self.until = calendar.parse(edit.until) if edit.until else far
        self.full = (
            calendar.add(self.begin, edit.ramp) if edit.begin else -far,
            calendar.add(self.until, edit.ramp, -1) if edit.until else far,
        )
        if self.begin >= self.until or self.full[0] > self.full[1]:
            raise InputError(f"{self.label}: 'until' must come after 'from', by enough for both ramps.")

    def _footprint(self, grid: Grid) -> Tensor:
        region = self.edit.region
        return torch.tensor(regions.at_centres(region, grid), dtype=torch.float32) if region else torch.ones(1)

    def require_sea(self, specs: Iterable[Spec]) -> None:
        region = self.edit.region
        if region and not any(
            (regions.area_within(region.model_copy(update={"taper": 0}), spec.grid) * spec.wet).any() for spec in specs
        ):
            raise InputError(f"{self.label} would change nothing: its region holds no sea of any model.")

    def strength(self, time: float) -> float:
        """From 0 to the edit's weight. The ramps lie inside the window."""
        if not self.begin <= time < self.until:
            return 0.0
        rise = (time - self.begin) / (self.full[0] - self.begin) if time < self.full[0] else 1
        fall = (self.until - time) / (self.until - self.full[1]) if time > self.full[1] else 1
        return self.edit.weight * rise * fall

    def breaks(self, t0: int, t1: int) -> Iterable[int]:
        """Times that cut an interval into pieces over which the strength may be taken as constant."""
        yield from (self.begin, *self.full, self.until)
        for low, high in ((self.begin, self.full[0]), (self.full[1], self.until)):
            yield from range(max(low, t0 - (t0 - low) % (DAY // 4)), min(high, t1), DAY // 4)

    def apply(self, values: Tensor, grid: Grid, strength: float, other: Tensor | None) -> Tensor:
        """Where the strength or the region's weight is zero, the values keep their bits."""
        edit = self.edit
        if other is not None:
            target = other
        else:
            target = values + edit.add if edit.add is not None else values * (edit.scale or 0.0)
        weight = strength * self.footprint(grid)
        blend = torch.where(weight == 1, target, values + weight * (target - values))
        return torch.where((weight == 0) | values.isnan(), values, blend)


def require_effect(changes: Iterable[Change], start: int, stop: int | None) -> None:
    for change in changes:
        if idle := [name for name in change.edit.fields if name not in change.reached]:
            what = "initial state" if change.edit.target == "initial" else "forcing from a source"
            raise InputError(f"{change.label} would change nothing: {idle[0]} is no part of any model's {what}.")
        if change.until <= start:
            raise InputError(f"{change.label} would change nothing: it ends before the run starts.")
        if stop is not None and change.begin >= stop:
            raise InputError(f"{change.label} would change nothing: it begins after the run stops.")
