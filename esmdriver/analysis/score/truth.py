"""The reference of a score on a stream's grid, and the simple forecasts that are made from it alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Duration
from esmdriver.component import Depth
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import conversion, convert
from esmdriver.grids.shapes import Grid
from esmkernels.memory import empty
from esmkernels.statistics import statistics

Window = tuple[int, int]

PRIOR = 20  # The years' worth of weight that the globe's damping gets, beside a cell's own.


@dataclass(frozen=True)
class DampedPersistence:
    """A Gaussian forecast, cut off at the field's bounds. Its maps are `(level, cell)`."""

    mean: Tensor
    std: Tensor
    bounds: tuple[float, float]
    residuals: Callable[[int, Tensor], Tensor]  # The fit's errors `(year, cell)`, at one level and some cells.

    def std_of_index(self, level: int, cells: Tensor, weights: Tensor) -> Tensor:
        """The spread of a weighted mean of cells, whose errors are not independent."""
        errors = self.residuals(level, cells) @ weights
        return _forecast_std(errors.square().sum(), len(errors))


@dataclass(frozen=True)
class Reference:
    """For one record, as `([year,] level, cell)`. What the truth cannot supply is None."""

    observed: Tensor
    persistence: Tensor | None
    climatology: Tensor | None
    normal: Tensor | None  # The climatology's mean.
    damped: DampedPersistence | None


class Truth:
    """Its land is where it has no value in the window `first`. It keeps up to `budget` bytes of what it has read."""

    def __init__(
        self,
        source_field: SourceField,
        grid: Grid,
        depth: Depth,
        units: str,
        first: Window,
        years: Window | None,
        budget: int,
    ) -> None:
        if source_field.series.members > 1:
            raise InputError(
                f"{source_field.origin} has several members. Pick one: --truth '{{path: ..., member: 0}}'."
            )
        self.source_field, self._calendar, self._stated = source_field, source_field.calendar, years is not None
        self._regridded = RegriddedField(source_field, grid, np.zeros(grid.cells, bool), depth, *first)
        self._units, self._area = (
            conversion(source_field.field.units, units, source_field.field.name),
            torch.tensor(grid.area).float(),
        )
        share = self._regridded.remapping.wet_share.reshape(-1, grid.cells)
        self._land = torch.tensor(np.where(share > 0, 0, np.nan), dtype=torch.float32)
        stamps = source_field.series.bounds
        self.years = years or (self._calendar.date(stamps[0, 0]).year, self._calendar.date(stamps[-1].sum() // 2).year)
        self._read: Callable[[int, int, bool], Tensor | None] = lru_cache(budget // self._land.nbytes + 1)(self._load)
        self._shifted = lru_cache(1 << 14)(self._shift)
        self._span = [self._calendar.month_start(12 * year) for year in (self.years[0], self.years[1] + 1)]
        self._anomalies = lru_cache(1)(self._initial_anomalies)

    def _load(self, t0: int, t1: int, smooth: bool) -> Tensor | None:
        if not (span := self.source_field.span(t0)) or span[1] < t1:
            return None
        values = convert(self._regridded.sample(t0, t1, smooth), *self._units).view(self._land.shape) + self._land
        return None if np.isnan(values.numpy()).all() else values

    def initial(self, start: int, window: Window) -> Window:
        """The window before the start, moved back if the truth's value there would draw on later data."""
        ends = self.source_field.series.bounds[:, 1]
        if (
            not self.source_field.series.dated
            or self.source_field.lack(*window)
            or ends[self.source_field.records(*window)[-1]] <= start
        ):
            return window
        last = int(ends[ends <= start].max(initial=-(1 << 40)))
        return window[0] - (start - last), last

    def reference(self, initial: Window, start: int, run: Window, window: Window) -> Reference | None:
        """None where the truth lacks the window, or where its value there overlaps the run's initial state."""
        if (observed := self._read(*window, True)) is None:
            return None
        begins, ends = self.source_field.series.bounds[self.source_field.records(*window)[0]]
        if self.source_field.series.dated and (begins < start or (ends == start and window[0] == window[1])):
            return None
        persistence, shunned = self._read(*initial, not self.source_field.series.dated), window if self._stated else run
        year = self._calendar.date(sum(window) // 2).year
        others = {n: self._shifted(window, n) for n in range(self.years[0] - year, self.years[1] - year + 1) if n}
        past = {
            n: values
            for n, (t0, t1) in others.items()
            if self._within(t0, t1)
            and (t1 <= shunned[0] or t0 >= shunned[1])
            and (values := self._read(t0, t1, True)) is not None
        }
        if not past:
            return Reference(observed, persistence, None, None, None)
        climatology, normal = _with_mean(list(past.values()))
        damped = None if persistence is None else self._damped(initial, persistence, list(past), climatology, normal)
        return Reference(observed, persistence, climatology, normal, damped)

    def _within(self, t0: int, t1: int) -> bool:
        return self._span[0] <= t0 and t1 <= self._span[1]

    def _shift(self, window: Window, years: int) -> Window:
        """The same months, or as many days to the same date."""
        t0, t1 = window
        end = self._calendar.add(t1, Duration(12), years)
        months = t0 < t1 and all(time == self._calendar.month_start(self._calendar.month(time)) for time in window)
        return (self._calendar.add(t0, Duration(12), years) if months else end - (t1 - t0)), end

    def _initial_anomalies(
        self, initial: Window, shifts: tuple[int, ...]
    ) -> tuple[list[int], Tensor, Tensor, Tensor] | None:
        """The shifts that have an initial window; those windows' anomalies, their sum of squares, and their mean."""
        windows = [self._shifted(initial, n) for n in shifts]
        found = {k: x for k, w in enumerate(windows) if self._within(*w) and (x := self._read(*w, False)) is not None}
        if len(found) < 2:
            return None
        values, normal = _with_mean(list(found.values()))
        return list(found), values.sub_(normal), torch.linalg.vecdot(values, values, dim=0), normal

    def _damped(
        self, initial: Window, now: Tensor, shifts: list[int], past: Tensor, normal: Tensor
    ) -> DampedPersistence | None:
        """The normal, plus the share of the initial anomaly that lasted between these dates in the other years.

        A few decades make a cell's own share noisy, so it is drawn towards the globe's. The spread is that of what
        this leaves unexplained in the same years.
        """
        if (fitted := self._anomalies(initial, tuple(shifts))) is None:
            return None
        kept, anomalies, squares, before = fitted
        products = torch.zeros_like(normal)
        final_squares = torch.zeros_like(normal)
        for k, anomaly in zip(kept, anomalies):
            final = past[k] - normal
            products.addcmul_(final, anomaly)
            final_squares.addcmul_(final, final)
        overall = (products * self._area).nansum(-1, True) / ((squares + 0 * products) * self._area).nansum(-1, True)
        overall = overall.nan_to_num(0).clamp(0, 1)
        own = torch.where(squares > 0, (products / squares).clamp(0, 1), overall)
        share = (len(kept) * own + PRIOR * overall) / (len(kept) + PRIOR)
        unexplained = (final_squares + share * (share * squares - 2 * products)).clamp(min=0)
        scale, offset = self._units
        low, high = (bound * scale + offset for bound in self.source_field.field.bounds)
        mean = (normal + share * (now - before)).clamp(low, high)

        def residuals(level: int, cells: Tensor) -> Tensor:
            final = past[:, level, cells][kept] - normal[level, cells]
            return final - share[level, cells] * anomalies[:, level, cells]

        return DampedPersistence(mean, _forecast_std(unexplained, len(kept)), (low, high), residuals)


def _forecast_std(residual_squares: Tensor, years: int) -> Tensor:
    """The spread of damped persistence's error in a new year, from its sum of squares in the years of the fit.

    The normal takes one degree of freedom, and a cell's own share a part of one. The normal's own error adds 1 / years.
    """
    freedom = years - 1 - years / (years + PRIOR)
    return (residual_squares * ((1 + 1 / years) / freedom)).sqrt()


def _with_mean(years: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(years, out=empty(len(years), *years[0].shape))
    return stacked, statistics(stacked, ["mean"])["mean"]
