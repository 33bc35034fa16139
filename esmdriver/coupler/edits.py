"""Counterfactual changes to forcing and to states."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Depth, Setup, Spec
from esmdriver.coupler import quantities
from esmdriver.errors import InputError
from esmdriver.fields import field_of
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.namelist.edits import EditSettings, OtherYear
from esmdriver.namelist.regions import Region
from esmdriver.sources import regions
from esmkernels.transfer import to_device

FOREVER = 1 << 60  # A time beyond any run, for a window that is open at one end.
RAMP_STEP = DAY // 4  # A ramp rises in steps of this length.
SAME_DEPTH = 0.01  # Metres, within which a depth means a level.
LEAP_CYCLE = 48  # Months, over which months and years have their average lengths.


class Edit:
    """One edit of a namelist: where and when it acts, and what it does to a field's values."""

    def __init__(self, number: int, settings: EditSettings, setup: Setup) -> None:
        self._calendar = calendar = setup.calendar
        self.number = number
        self.label = f"edits.{number}"
        self.settings = settings
        quantities.require_meaning(settings, self.label)
        if settings.region and settings.region.point:
            raise InputError(
                f"{self.label}: an edit's region cannot be a point, since one cell of the source would give the model "
                "only part of the amount. Give a box, {lat: [S, N], lon: [W, E]}, that covers the model's cell and "
                "the source's cells that overlap it. `esmdriver check` prints what the model then gets."
            )
        self.direct = quantities.direct_fields(settings)
        self.following = quantities.following_fields(settings)
        self.footprint = cache(self._footprint)

        # Its window, and the part of that between the ramps.
        self.begin = calendar.parse(settings.begin) if settings.begin else -FOREVER
        self.until = calendar.parse(settings.until) if settings.until else FOREVER
        if settings.at:
            self.begin = calendar.parse(settings.at)
            self.until = self.begin + 1
        self.full_from = calendar.add(self.begin, settings.ramp) if settings.begin else self.begin
        self.full_until = calendar.add(self.until, settings.ramp, -1) if settings.until else self.until
        if self.begin >= self.until or self.full_from > self.full_until:
            raise InputError(f"{self.label}: 'until' must come after 'from', by enough for both ramps.")

        # A trend grows from nothing at its origin, by the amount in each period.
        self._origin = self.begin if settings.begin else setup.start
        self.period = (calendar.add(0, settings.per, LEAP_CYCLE) / LEAP_CYCLE) if settings.per else math.inf

        # What the editors find when they take it up.
        self.reached: set[str] = set()  # The fields of each quantity that it changes.
        self.grids: set[Grid] = set()  # Those on which it is applied.
        self.found_dated_replacement = False  # Whether `replace` gives any field that is not a climatology.

    def require_sea(self, specs: Collection[Spec]) -> None:
        """Refuses a region that holds no wet cell of any model."""
        if not self.settings.region:
            return
        region = self.settings.region.model_copy(update={"taper": 0})
        if not any((regions.area_within(region, spec.grid) * spec.wet).any() for spec in specs):
            raise InputError(f"{self.label} would change nothing: the region covers no sea on any model's grid.")

    def require_full_amount(self) -> None:
        """Refuses an edit that its taper or its field's bounds keep from reaching its amount anywhere."""
        settings = self.settings
        for field in map(field_of, settings.fields):
            low, high = field.bounds
            if (
                isinstance(settings.add, float)
                and not settings.per
                and abs(settings.add * settings.weight) > high - low
            ):
                raise InputError(
                    f"{self.label} cannot reach its amount: {field.name} lies between {low:g} and {high:g}. "
                    f"Give 'add' in the field's units, {field.units}."
                )
        if settings.region and settings.region.taper:
            self._require_fitting_taper(settings.region)
        if settings.region and settings.region.sigma:
            self._require_resolved(settings.region, "the patch", "Widen its 'sigma'.")

    def strength(self, time: float) -> float:
        """Returns the share of its amount that the edit applies at a time. The ramps lie inside the window."""
        settings = self.settings
        if not self.begin <= time < self.until or not self._is_in_season(int(time)):
            return 0.0
        rise = (time - self.begin) / (self.full_from - self.begin) if time < self.full_from else 1
        fall = (self.until - time) / (self.until - self.full_until) if time > self.full_until else 1
        # A state adds up what each step gives it, so its trend needs no growing amount.
        trend = (time - self._origin) / self.period if settings.per and settings.target == "forcing" else 1
        return settings.weight * rise * fall * trend

    def mean_strength(self, t0: int, t1: int) -> float:
        """Returns the mean of the strength over an interval."""
        edges = sorted({t0, t1, *(time for time in self.breaks(t0, t1) if t0 < time < t1)})
        pieces = itertools.pairwise(edges)
        return sum(self.strength((begin + end) / 2) * ((end - begin) / (t1 - t0)) for begin, end in pieces)

    def acts_during(self, t0: int, t1: int) -> bool:
        """Returns whether an interval or an instant meets the window. At the very start of a ramp nothing changes."""
        is_at_begin = t0 == t1 == self.begin
        if not (self.full_from == self.begin if is_at_begin else t0 < self.until and t1 > self.begin):
            return False
        first = max(t0, self.begin)
        last = min(t1, self.until)
        return any(self._is_in_season(time) for time in (first, *self._season_breaks(first, last)))

    def breaks(self, t0: int, t1: int) -> Iterator[int]:
        """Yields the times that cut an interval into pieces over which the strength may be taken as constant."""
        yield from (self.begin, self.full_from, self.full_until, self.until)
        for ramp_begin, ramp_end in ((self.begin, self.full_from), (self.full_until, self.until)):
            step_at_t0 = t0 - (t0 - ramp_begin) % RAMP_STEP
            yield from range(max(ramp_begin, step_at_t0), min(ramp_end, t1), RAMP_STEP)
        yield from self._season_breaks(t0, t1)

    def _is_in_season(self, time: int) -> bool:
        return not self.settings.months or self._calendar.month(time) % 12 + 1 in self.settings.months

    def _season_breaks(self, t0: int, t1: int) -> list[int]:
        """Returns the starts of the months within an interval, if the edit has `months`."""
        if not self.settings.months:
            return []
        months = range(self._calendar.month(t0) + 1, self._calendar.month(t1 - 1) + 1)
        return [self._calendar.month_start(month) for month in months]

    def levels(self, depth: Depth) -> np.ndarray:
        """Returns whether the edit acts on each of some levels. A field without any lies at the surface."""
        top, bottom = self.settings.depth or (0, math.inf)
        metres = np.array(depth or [0.0])
        return (top - SAME_DEPTH <= metres) & (metres <= bottom + SAME_DEPTH)

    def acts_on_top_level(self, name: str) -> bool:
        """Returns whether the field is `thetao`, and the edit is of `sst` alone."""
        return name == "thetao" and name not in self.settings.fields

    def apply(
        self, name: str, values: Tensor, grid: Grid, depth: Depth, strength: float, data: Tensor | None
    ) -> Tensor:
        """Returns the edited values of one of the `direct` fields. `data` is what it reads from a source."""
        weight = strength * to_device(self.footprint(grid), values.device).to(values.dtype)
        if self.acts_on_top_level(name):
            top = self._blend(values[:, 0], weight, data)
            return torch.cat([top[:, None], values[:, 1:].expand(len(top), -1, -1)], 1)
        if depth and self.settings.depth:
            weight = weight * to_device(torch.tensor(self.levels(depth)), values.device)[:, None]
        if data is not None and data.ndim < values.ndim:
            data = data[:, None]
        changed = self._blend(values, weight, data)
        if "ws10" in self.settings.fields and self.settings.scale is not None:  # A speed's factor stops at zero.
            return changed.masked_fill(changed * values < 0, 0)
        if name == "ws10" and self.settings.scale is not None:  # A wind that is reversed still has a positive speed.
            return changed.copysign(values)
        return changed

    def _footprint(self, grid: Grid) -> Tensor:
        """Returns the region's weight in each cell, or a single 1 if the edit acts everywhere."""
        if not self.settings.region:
            return torch.ones(1)
        return torch.tensor(regions.at_centres(self.settings.region, grid), dtype=torch.float32)

    def _blend(self, values: Tensor, weight: Tensor, data: Tensor | None) -> Tensor:
        """Moves values towards the edit's target. Where the weight is zero, they keep their bits."""
        amount: Any = self.settings.amount if data is None else data
        if self.settings.replace:
            target = amount
        elif self.settings.add is not None:
            target = values + amount
        else:
            target = values * amount
        blend = torch.where(weight == 1, target, values + weight * (target - values))
        return torch.where((weight == 0) | values.isnan(), values, blend)

    def _require_fitting_taper(self, region: Region) -> None:
        room = _room_for_taper(region)
        if math.isinf(room):
            raise InputError(
                f"{self.label}: 'taper' would do nothing, since it softens the edges of a box and the region has none. "
                "Give the region 'lat' or 'lon', or remove 'taper'. To soften a mask, put weights from 0 to 1 in it."
            )
        if region.taper > room + 1e-9:
            raise InputError(
                f"{self.label} cannot reach its amount: the taper lies inside the box, and {region.taper:g} "
                f"degrees do not fit. Widen the box, or make 'taper' at most {room:g}."
            )
        self._require_resolved(region, "the taper", "Widen the box, or shorten the taper.")

    def _require_resolved(self, region: Region, shape: str, cure: str) -> None:
        """Refuses a smooth shape whose peak falls between the cells of a grid on which the edit is applied."""
        unmasked = region.model_copy(update={"mask": None})
        for grid in self.grids:
            peak = round(regions.at_centres(unmasked, grid).max(), 3)
            if peak < 0.5:
                raise InputError(
                    f"{self.label} cannot reach its amount: on the field's grid, {grid}, {shape} leaves at most "
                    f"{peak:.0%} of it. {cure}"
                )


def describe_area(area: float, share: float) -> str:
    """Returns words for an area on the unit sphere, which is a share of a model's."""
    return f"over {area * EARTH_RADIUS**2 / 1e12:.3g} million km2 ({100 * share:.3g}% of the model's area)"


def _room_for_taper(region: Region) -> float:
    """Returns how many degrees from its edges a point in a box can be. A pole is no edge."""
    south, north = region.lat
    west, east = region.lon
    edges_in_latitude = sum([south > -90, north < 90])
    width = (east - west) % 360
    room_in_latitude = (north - south) / edges_in_latitude if edges_in_latitude else math.inf
    room_in_longitude = width / 2 if width else math.inf
    return min(room_in_latitude, room_in_longitude)


def require_effect(edits: Iterable[Edit], start: int, stop: int | None, begun: bool = False) -> None:
    """Refuses edits that do less than they say. A run that has `begun` with a weak one may go on with it."""
    for edit in edits:
        if not begun:
            edit.require_full_amount()
        if idle := [name for name in edit.settings.fields if name not in edit.reached]:
            what = "initial state" if edit.settings.target == "initial" else edit.settings.target
            levels = " at those depths" if edit.settings.depth else ""
            cure = " To change a model's own field, give 'target: state'." if what == "forcing" else ""
            raise InputError(
                f"{edit.label} would change nothing: {idle[0]} is no part of any model's {what}{levels}.{cure}"
            )
        if isinstance(edit.settings.replace, OtherYear) and not edit.found_dated_replacement:
            raise InputError(f"{edit.label} would change nothing: a climatology has no other years to take.")
        if edit.until <= start:
            raise InputError(f"{edit.label} would change nothing: it ends before the run starts.")
        if stop is not None and edit.begin >= stop:
            raise InputError(f"{edit.label} would change nothing: it begins after the run stops.")
        if stop is not None and edit.settings.months and not edit.acts_during(start, stop):
            raise InputError(f"{edit.label} would change nothing: none of its months is in its window and in the run.")
