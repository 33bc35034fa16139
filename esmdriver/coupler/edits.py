"""Counterfactual changes to forcing and to initial states."""

import math
from collections.abc import Collection, Iterable
from functools import cache

import torch
from torch import Tensor

from esmdriver.clock import DAY, Calendar
from esmdriver.component import Spec
from esmdriver.coupler import quantities
from esmdriver.errors import InputError
from esmdriver.fields import field_of
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.regions import Region
from esmdriver.namelist.schema import Edit
from esmdriver.sources import regions


class Change:
    """One edit: where and when it acts, and what it does to a field's values."""

    def __init__(self, number: int, edit: Edit, calendar: Calendar) -> None:
        self.number = number
        self.label = f"edits.{number}"
        self.edit = edit
        quantities.require_meaning(edit, self.label)
        self.direct = quantities.direct_fields(edit)
        self.following = quantities.following_fields(edit)
        self.reached: set[str] = set()  # The fields of each quantity that it has been found to change.
        self.grids: set[Grid] = set()  # Those of the sources that it changes.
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

    def require_sea(self, specs: Collection[Spec]) -> None:
        region = self.edit.region
        if region and not any(
            (regions.area_within(region.model_copy(update={"taper": 0}), spec.grid) * spec.wet).any() for spec in specs
        ):
            hint = next((regions.nearest_sea_hint(region, spec.grid, spec.wet) for spec in specs), "")
            raise InputError(f"{self.label} would change nothing: its region holds no sea of any model.{hint}")

    def require_full_amount(self) -> None:
        """Refuses an edit that its taper or its field's bounds keep from reaching its amount anywhere."""
        edit = self.edit
        for field in map(field_of, edit.fields):
            low, high = field.bounds
            if edit.add is not None and abs(edit.add * edit.weight) > high - low:
                raise InputError(
                    f"{self.label} cannot reach its amount: {field.name} lies between {low:g} and {high:g}. "
                    f"Give 'add' in the field's units, {field.units}."
                )
        if not edit.region or not edit.region.taper:
            return
        if edit.region.taper > (room := _room_for_taper(edit.region)) + 1e-9:
            raise InputError(
                f"{self.label} cannot reach its amount: the taper lies inside the box, and {edit.region.taper:g} "
                f"degrees do not fit. Widen the box, or make 'taper' at most {room:g}."
            )
        box = edit.region.model_copy(update={"mask": None})
        for grid in self.grids:
            if (peak := round(regions.at_centres(box, grid).max(), 3)) < 0.5:
                raise InputError(
                    f"{self.label} cannot reach its amount: on the source's grid, {grid}, the taper leaves at most "
                    f"{peak:.0%} of it. Widen the box, or shorten the taper."
                )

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

    def acts_on_top_level(self, name: str) -> bool:
        """Whether the field is `thetao`, and the edit is of `sst` alone."""
        return name == "thetao" and name not in self.edit.fields

    def apply(self, name: str, values: Tensor, grid: Grid, strength: float, other: Tensor | None) -> Tensor:
        """A record of one of the `direct` fields, edited. `other` is what `replace` puts in."""
        if self.acts_on_top_level(name):
            top = self._blend(values[:, 0], grid, strength, other)
            return torch.cat([top[:, None], values[:, 1:]], 1)
        changed = self._blend(values, grid, strength, other)
        if name == "ws10" and self.edit.scale is not None:  # A wind that is reversed still has a positive speed.
            return changed.copysign(values)
        return changed

    def _blend(self, values: Tensor, grid: Grid, strength: float, other: Tensor | None) -> Tensor:
        """Where the strength or the region's weight is zero, the values keep their bits."""
        edit = self.edit
        if other is not None:
            target = other
        else:
            target = values + edit.add if edit.add is not None else values * (edit.scale or 0.0)
        weight = strength * self.footprint(grid)
        blend = torch.where(weight == 1, target, values + weight * (target - values))
        return torch.where((weight == 0) | values.isnan(), values, blend)


def _room_for_taper(region: Region) -> float:
    """The greatest distance, in degrees, that a point in the box can have from its edges. A pole is no edge."""
    south, north = region.lat
    west, east = region.lon
    edges = (south > -90) + (north < 90)
    width = (east - west) % 360
    return min((north - south) / edges if edges else math.inf, width / 2 if width else math.inf)


def require_effect(changes: Iterable[Change], start: int, stop: int | None, begun: bool = False) -> None:
    """Refuses edits that do less than they say. A run that has `begun` with a weak one may go on with it."""
    for change in changes:
        if not begun:
            change.require_full_amount()
        if idle := [name for name in change.edit.fields if name not in change.reached]:
            what = "initial state" if change.edit.target == "initial" else "forcing from a source"
            raise InputError(f"{change.label} would change nothing: {idle[0]} is no part of any model's {what}.")
        if change.until <= start:
            raise InputError(f"{change.label} would change nothing: it ends before the run starts.")
        if stop is not None and change.begin >= stop:
            raise InputError(f"{change.label} would change nothing: it begins after the run stops.")
