"""The reference of a score on a stream's grid, and the simple forecasts that are made from it alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Duration
from esmdriver.component import Depth
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import conversion, convert
from esmdriver.grids.shapes import Grid
from esmkernels.memory import empty
from esmkernels.statistics import statistics

Window = tuple[int, int]  # A start and an end, which are equal for an instant.

PRIOR = 20  # The years' worth of weight that the globe's damping gets, beside a cell's own.
WEEK = 7 * DAY
LONG_AGO = -(1 << 40)


@dataclass(frozen=True)
class DampedPersistence:
    """A Gaussian forecast, cut off at the field's bounds. Its maps are `(level, cell)`."""

    mean: Tensor
    std: Tensor
    bounds: tuple[float, float]
    residuals: Callable[[int, Tensor], Tensor]  # The fit's errors `(year, cell)`, at one level and some cells.

    def std_of_index(self, level: int, cells: Tensor, weights: Tensor) -> Tensor:
        """Returns the spread of a weighted mean of cells, whose errors are not independent."""
        errors = self.residuals(level, cells) @ weights
        return _forecast_std(errors.square().sum(), len(errors))


@dataclass(frozen=True)
class Reference:
    """The truth and the baselines for one record, as `([year,] level, cell)`. What the truth cannot supply is None."""

    observed: Tensor
    persistence: Tensor | None
    climatology: Tensor | None = None
    normal: Tensor | None = None  # The climatology's mean.
    damped: DampedPersistence | None = None


@dataclass(frozen=True)
class _InitialAnomalies:
    """The truth before the start's date in the climatology's years, which damped persistence is regressed on."""

    years: list[int]  # The places in the climatology of the years that have it.
    anomalies: Tensor
    sum_of_squares: Tensor
    normal: Tensor


class Truth:
    """One field of the truth, read for the records of a stream.

    Its land is where it has no value in its first record after `start`. `every` is the stream's spacing in seconds, and
    `years` are the first and last of the climatology, if they are stated. It caches up to `cache_bytes` of maps.
    """

    def __init__(
        self,
        source_field: SourceField,
        *,
        grid: Grid,
        depth: Depth,
        units: str,
        start: int,
        every: int,
        years: tuple[int, int] | None,
        cache_bytes: int,
    ) -> None:
        if source_field.series.members > 1:
            raise InputError(
                f"{source_field.origin} has several members. Pick one: --truth '{{path: ..., member: 0}}'."
            )
        self.source_field = source_field
        self._series = source_field.series
        self._calendar = source_field.calendar
        self._every = every

        bounds = self._series.bounds
        first = min(int(np.searchsorted(bounds[:, 1], start, "right")), len(bounds) - 1)
        self._regridded = RegriddedField(source_field, grid, np.zeros(grid.cells, bool), depth, *bounds[first].tolist())
        self._conversion = conversion(source_field.field.units, units, source_field.field.name)
        self._area = torch.tensor(grid.area).float()
        wet_share = self._regridded.remapping.wet_share.reshape(-1, grid.cells)
        self._land = torch.tensor(np.where(wet_share > 0, 0, np.nan), dtype=torch.float32)

        self._years_are_stated = years is not None
        self.years = years or (self._calendar.date(bounds[0, 0]).year, self._calendar.date(bounds[-1].sum() // 2).year)
        self._years_begin = self._calendar.month_start(12 * self.years[0])
        self._years_end = self._calendar.month_start(12 * (self.years[1] + 1))

        cached_maps = cache_bytes // self._land.nbytes + 1
        self._read: Callable[[int, int, bool], Tensor | None] = lru_cache(cached_maps)(self._load)
        self._shifted = lru_cache(1 << 14)(self._shift)
        self._initial_anomalies = lru_cache(1)(self._load_initial_anomalies)

    def initial_window(self, start: int, window: Window) -> Window:
        """Returns the window before the start, moved back if the truth's value there would draw on later data."""
        if not self._series.dated or self.source_field.lack(*window):
            return window
        ends = self._series.bounds[:, 1]
        if ends[self.source_field.records(*window)[-1]] <= start:
            return window
        last = int(ends[ends <= start].max(initial=LONG_AGO))
        return window[0] - (start - last), last

    def spacing(self, window: Window) -> int:
        """Returns the length of the truth's means around a window, or the time between its instants, in seconds."""
        starts, ends = self._series.bounds[self.source_field.records(*window)].T
        lengths = ends - starts if self._holds_means else np.diff(starts)
        return int(lengths.max(initial=0))

    def resolves(self, window: Window) -> bool:
        """Returns whether the truth says what a record's value was, so that a perfect forecast would match it.

        That is so if the record is made of whole records of the truth, or if those are close enough together to be
        interpolated. A climatology has no weather to miss, so it resolves every record.
        """
        t0, t1 = window
        if not self._series.dated or t0 > self.source_field.end:
            return True
        records = self._series.bounds[self.source_field.records(t0, t1)]
        is_of_same_kind = self._holds_means == (t0 < t1)
        if is_of_same_kind and (records[0, 0], records[-1, 1]) == window:
            return True
        return self.spacing(window) <= max(DAY, min(self._every, WEEK), (t1 - t0) / 4)

    def reference(self, initial: Window, start: int, run: Window, record: Window) -> Reference | None:
        """Returns the truth and the baselines for a record of a run that spans `run` and begins at `start`.

        It is None where the truth lacks the record or does not resolve it, or where its value overlaps the run's
        initial state.
        """
        if not self.resolves(record):
            return None
        window = self._window_to_read(record)
        observed = self._read(*window, True)
        if observed is None or self._overlaps_initial_state(window, start):
            return None
        persistence = self._read(*initial, not self._series.dated)
        other_years = self._other_years(window, avoided=window if self._years_are_stated else run)
        if not other_years:
            return Reference(observed, persistence)
        climatology, normal = _stacked_with_mean(list(other_years.values()))
        damped = None
        if persistence is not None:
            damped = self._damped_persistence(initial, persistence, tuple(other_years), climatology, normal)
        return Reference(observed, persistence, climatology, normal, damped)

    @property
    def _holds_means(self) -> bool:
        return bool(self._series.bounds[0, 0] < self._series.bounds[0, 1])

    def _window_to_read(self, record: Window) -> Window:
        """Returns an instant widened by half a mean on each side, which makes it linear between the means' middles.

        Months are read as a smooth path already.
        """
        t0, t1 = record
        if t0 < t1 or self._series.monthly:
            return record
        reach = self.spacing(record) // 2 if self._holds_means else 0
        return t0 - reach, t1 + reach

    def _overlaps_initial_state(self, window: Window, start: int) -> bool:
        begins, ends = self._series.bounds[self.source_field.records(*window)[0]]
        is_instant = window[0] == window[1]
        return bool(self._series.dated and (begins < start or (ends == start and is_instant)))

    def _load(self, t0: int, t1: int, smooth: bool) -> Tensor | None:
        span = self.source_field.span(t0)
        if not span or span[1] < t1:
            return None
        values = convert(self._regridded.sample(t0, t1, smooth), *self._conversion)
        values = values.view(self._land.shape) + self._land
        return None if np.isnan(values.numpy()).all() else values

    def _load_of_climatology(self, window: Window, smooth: bool) -> Tensor | None:
        t0, t1 = window
        return self._read(t0, t1, smooth) if self._years_begin <= t0 and t1 <= self._years_end else None

    def _other_years(self, window: Window, avoided: Window) -> dict[int, Tensor]:
        """Returns the truth on the same dates in the climatology's other years, by how many years later they are."""
        year = self._calendar.date(sum(window) // 2).year
        found = {}
        for shift in range(self.years[0] - year, self.years[1] - year + 1):
            t0, t1 = self._shifted(window, shift)
            if shift == 0 or (t1 > avoided[0] and t0 < avoided[1]):
                continue
            values = self._load_of_climatology((t0, t1), smooth=True)
            if values is not None:
                found[shift] = values
        return found

    def _shift(self, window: Window, years: int) -> Window:
        """Returns the same months so many years later, or as many days up to the same date."""
        t0, t1 = window
        calendar = self._calendar
        end = calendar.add(t1, Duration(12), years)
        if t0 < t1 and all(time == calendar.month_start(calendar.month(time)) for time in window):
            return calendar.add(t0, Duration(12), years), end
        return end - (t1 - t0), end

    def _load_initial_anomalies(self, initial: Window, shifts: tuple[int, ...]) -> _InitialAnomalies | None:
        found = {}
        for place, shift in enumerate(shifts):
            values = self._load_of_climatology(self._shifted(initial, shift), smooth=False)
            if values is not None:
                found[place] = values
        if len(found) < 2:
            return None
        stacked, normal = _stacked_with_mean(list(found.values()))
        anomalies = stacked.sub_(normal)
        return _InitialAnomalies(list(found), anomalies, torch.linalg.vecdot(anomalies, anomalies, dim=0), normal)

    def _damped_persistence(
        self, initial: Window, persistence: Tensor, shifts: tuple[int, ...], climatology: Tensor, normal: Tensor
    ) -> DampedPersistence | None:
        """Returns the normal, plus the share of the initial anomaly that lasted between these dates in other years.

        The spread is that of what this leaves unexplained in the same years.
        """
        before = self._initial_anomalies(initial, shifts)
        if before is None:
            return None
        products = torch.zeros_like(normal)
        final_squares = torch.zeros_like(normal)
        for year, anomaly in zip(before.years, before.anomalies):
            final = climatology[year] - normal
            products.addcmul_(final, anomaly)
            final_squares.addcmul_(final, final)
        share = self._lasting_share(products, before.sum_of_squares, len(before.years))
        unexplained = (final_squares + share * (share * before.sum_of_squares - 2 * products)).clamp(min=0)
        scale, offset = self._conversion
        low, high = (bound * scale + offset for bound in self.source_field.field.bounds)
        mean = (normal + share * (persistence - before.normal)).clamp(low, high)

        def residuals(level: int, cells: Tensor) -> Tensor:
            final = climatology[:, level, cells][before.years] - normal[level, cells]
            return final - share[level, cells] * before.anomalies[:, level, cells]

        return DampedPersistence(mean, _forecast_std(unexplained, len(before.years)), (low, high), residuals)

    def _lasting_share(self, products: Tensor, squares: Tensor, years: int) -> Tensor:
        """Returns each cell's regression coefficient. A few decades leave it noisy, so it is shrunk to the globe's."""
        global_products = (products * self._area).nansum(-1, True)
        global_squares = ((squares + 0 * products) * self._area).nansum(-1, True)  # Over the same cells.
        overall = (global_products / global_squares).nan_to_num(0).clamp(0, 1)
        local = torch.where(squares > 0, (products / squares).clamp(0, 1), overall)
        return (years * local + PRIOR * overall) / (years + PRIOR)


def _forecast_std(residual_squares: Tensor, years: int) -> Tensor:
    """Returns the spread of damped persistence's error in a new year, from its sum of squares in the years of the fit.

    The normal takes one degree of freedom, and a cell's own share a part of one. The normal's own error adds 1 / years.
    """
    freedom = years - 1 - years / (years + PRIOR)
    return (residual_squares * ((1 + 1 / years) / freedom)).sqrt()


def _stacked_with_mean(years: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(years, out=empty(len(years), *years[0].shape))
    return stacked, statistics(stacked, ["mean"])["mean"]
