"""The simple forecasts that are made from the truth alone: persistence, climatology and damped persistence."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis.score.truth import Reading, Truth, Window
from esmdriver.clock import Duration
from esmkernels.memory import empty
from esmkernels.statistics import statistics

PRIOR = 20  # The years' worth of weight that the globe's damping gets, beside a cell's own.
MOMENTS = ["mean", "std", "crps", "fair_crps"]
YEAR = Duration(12)


@dataclass(frozen=True)
class Dates:
    """The windows of the truth that one record of one run needs."""

    window: Window  # The record's own.
    initial: Window  # The one before the start.
    run: Window  # From the initial state to the run's end.
    record: Window  # As the stream has it.


class Climatology:
    """The truth on one date in several years, as `(year, level, cell)`, and its statistics as a forecast."""

    def __init__(self, years: dict[int, Tensor], observed: Tensor) -> None:
        self.shifts = tuple(years)  # How many years after the record each is.
        self.members = _stacked(list(years.values()))
        self.moments = statistics(self.members, MOMENTS, observed)
        self.normal = self.moments["mean"]

    @cached_property
    def anomalies(self) -> Tensor:
        """Each year's departure from the mean."""
        return torch.sub(self.members, self.normal, out=empty(*self.members.shape))

    @cached_property
    def sum_of_squares(self) -> Tensor:
        """Of the anomalies, over the years."""
        return _sum_of_products(self.anomalies, self.anomalies)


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
    """The truth and the baselines for one record, as `(level, cell)`. What is not made, or cannot be, is None."""

    observed: Tensor
    persistence: Tensor | None
    climatology: Climatology | None
    damped: DampedPersistence | None


@dataclass(frozen=True)
class _InitialAnomalies:
    """The truth before the start's date in the climatology's years, which damped persistence is regressed on."""

    years: list[int]  # The places in the climatology of the years that have it.
    anomalies: Tensor
    sum_of_squares: Tensor
    normal: Tensor


class Baselines:
    """Makes the baselines in `wanted` for one field of the truth.

    `years` are the first and last of the climatology, if they are stated. A `prepared` climatology takes their place.
    `with_anomalies` says whether the climatology is needed, even where it is no baseline.

    Consecutive records of the same date share one climatology. Each start's initial state is kept until `forget`.
    """

    def __init__(
        self,
        truth: Truth,
        wanted: Collection[str],
        *,
        years: tuple[int, int] | None,
        prepared: Truth | None,
        with_anomalies: bool,
    ) -> None:
        self.truth = truth
        self.prepared = prepared
        self._persists = "persistence" in wanted or "damped_persistence" in wanted
        self._damps = "damped_persistence" in wanted
        self.has_climatology = with_anomalies or self._damps or "climatology" in wanted

        calendar = truth.calendar
        bounds = truth.series.bounds
        self._years_are_stated = years is not None
        self.years = years or (calendar.date(bounds[0, 0]).year, calendar.date(bounds[-1].sum() // 2).year)
        self._years_begin = calendar.month_start(12 * self.years[0])
        self._years_end = calendar.month_start(12 * (self.years[1] + 1))

        self._same_dates = lru_cache(1 << 10)(self._find_same_dates)
        self._climatology = lru_cache(1)(self._reduce_climatology)
        self._persistence: dict[Window, Tensor | None] = {}
        self._initial_anomalies: dict[Window, tuple[tuple[int, ...], _InitialAnomalies | None]] = {}

    @property
    def maps_of_a_date(self) -> int:
        """How many maps of the truth are read for each date that is scored, at most."""
        reads_years = self.has_climatology and not self.prepared
        return 1 + reads_years * (self.years[1] - self.years[0] + 1)

    @property
    def maps_of_a_start(self) -> int:
        """How many maps are kept for each start, at most."""
        return self.maps_of_a_date + 2 if self._damps else 1

    def read_ahead(self, records: Iterable[Dates]) -> None:
        """Reads what `reference` will need for some records, each map once."""
        self.truth.keep(reading for dates in records for reading in self._readings(dates))

    def forget(self, initial: Window) -> None:
        """Frees what is kept for a start."""
        self._persistence.pop(initial, None)
        self._initial_anomalies.pop(initial, None)

    def reference(self, dates: Dates) -> Reference | None:
        """Returns the truth and the baselines for a record, or None if the truth has no value for it."""
        observed = self.truth.read(*dates.window)
        if observed is None:
            return None
        if dates.initial not in self._persistence:
            smooth = not self.truth.series.dated
            self._persistence[dates.initial] = self.truth.read(*dates.initial, smooth) if self._persists else None
        persistence = self._persistence[dates.initial]
        climatology = None
        if self.has_climatology:
            climatology = self._climatology(dates.window, dates.record, tuple(self._other_years(dates)))
        damped = None
        if self._damps and climatology and persistence is not None:
            damped = self._damped_persistence(dates.initial, persistence, climatology)
        return Reference(observed, persistence, climatology, damped)

    def _readings(self, dates: Dates) -> Iterator[Reading]:
        other_years = self._other_years(dates)
        yield from ((*window, True) for window in (dates.window, *other_years.values()))
        if self._persists and dates.initial not in self._persistence:
            yield *dates.initial, not self.truth.series.dated
        if self._damps and dates.initial not in self._initial_anomalies:
            yield from ((*window, False) for window in self._same_dates(dates.initial).values())

    def _other_years(self, dates: Dates) -> dict[int, Window]:
        """Returns a record's dates in the climatology's other years. Unless they are stated, none is the run's."""
        if self.prepared or not self.has_climatology:
            return {}
        begin, end = dates.window if self._years_are_stated else dates.run
        same_dates = self._same_dates(dates.window).items()
        return {shift: (t0, t1) for shift, (t0, t1) in same_dates if shift and (t1 <= begin or end <= t0)}

    def _find_same_dates(self, window: Window) -> dict[int, Window]:
        """Returns a window in each of the climatology's years, by how many years later that is.

        It has the same months, or as many days up to the same date.
        """
        calendar = self.truth.calendar
        t0, t1 = window
        year = calendar.month(sum(window) // 2) // 12
        is_of_months = t0 < t1 and all(time == calendar.month_start(calendar.month(time)) for time in window)
        last_second = max(t0, t1 - 1)  # So that 28 February has the same date, whichever day follows it.
        found = {}
        for shift in range(self.years[0] - year, self.years[1] - year + 1):
            if is_of_months:
                begin, end = (calendar.add(time, YEAR, shift) for time in window)
            else:
                offset = calendar.add(last_second, YEAR, shift) - last_second
                begin, end = t0 + offset, t1 + offset
            if self._years_begin <= begin and end <= self._years_end:
                found[shift] = (begin, end)
        return found

    def _read_years(self, window: Window, shifts: Iterable[int], smooth: bool) -> dict[int, Tensor]:
        """Returns the truth on a window's dates in those of some years that have it."""
        same_dates = self._same_dates(window)
        maps = {shift: self.truth.read(*same_dates[shift], smooth) for shift in shifts if shift in same_dates}
        return {shift: values for shift, values in maps.items() if values is not None}

    def _reduce_climatology(self, window: Window, record: Window, shifts: tuple[int, ...]) -> Climatology | None:
        if self.prepared:
            normal = self.prepared.read(*self.prepared.window_of(record))
            years = {} if normal is None else {0: normal}
        else:
            years = self._read_years(window, shifts, smooth=True)
        observed = self.truth.read(*window)
        return Climatology(years, observed) if years and observed is not None else None

    def _anomalies_before(self, initial: Window, shifts: tuple[int, ...]) -> _InitialAnomalies | None:
        known_shifts, anomalies = self._initial_anomalies.get(initial, (None, None))
        if known_shifts == shifts:
            return anomalies
        anomalies = None
        years = self._read_years(initial, shifts, smooth=False)
        if len(years) >= 2:
            stacked = _stacked(list(years.values()))
            normal = statistics(stacked, ["mean"])["mean"]
            stacked -= normal
            places = [shifts.index(shift) for shift in years]
            anomalies = _InitialAnomalies(places, stacked, _sum_of_products(stacked, stacked), normal)
        self._initial_anomalies[initial] = shifts, anomalies
        return anomalies

    def _damped_persistence(
        self, initial: Window, persistence: Tensor, climatology: Climatology
    ) -> DampedPersistence | None:
        """Returns the normal, plus the share of the initial anomaly that lasted between these dates in other years.

        The spread is that of what this leaves unexplained in the same years.
        """
        before = self._anomalies_before(initial, climatology.shifts)
        if before is None:
            return None
        years = len(before.years)
        after = climatology.anomalies
        final_squares = climatology.sum_of_squares
        if years < len(after):
            after = after[before.years]
            final_squares = _sum_of_products(after, after)
        products = _sum_of_products(after, before.anomalies)
        share = self._lasting_share(products, before.sum_of_squares, years)
        unexplained = (final_squares + share * (share * before.sum_of_squares - 2 * products)).clamp(min=0)
        mean = (climatology.normal + share * (persistence - before.normal)).clamp(*self.truth.bounds)

        def residuals(level: int, cells: Tensor) -> Tensor:
            return after[:, level, cells] - share[level, cells] * before.anomalies[:, level, cells]

        return DampedPersistence(mean, _forecast_std(unexplained, years), self.truth.bounds, residuals)

    def _lasting_share(self, products: Tensor, squares: Tensor, years: int) -> Tensor:
        """Returns each cell's regression coefficient. A few decades leave it noisy, so it is shrunk to the globe's."""
        area = self.truth.area
        global_products = (products * area).nansum(-1, True)
        global_squares = ((squares + 0 * products) * area).nansum(-1, True)  # Over the same cells.
        overall = (global_products / global_squares).nan_to_num(0).clamp(0, 1)
        local = torch.where(squares > 0, (products / squares).clamp(0, 1), overall)
        return (years * local + PRIOR * overall) / (years + PRIOR)


def _forecast_std(residual_squares: Tensor, years: int) -> Tensor:
    """Returns the spread of damped persistence's error in a new year, from its sum of squares in the years of the fit.

    The normal takes one degree of freedom, and a cell's own share a part of one. The normal's own error adds 1 / years.
    """
    freedom = years - 1 - years / (years + PRIOR)
    return (residual_squares * ((1 + 1 / years) / freedom)).sqrt()


def _stacked(years: list[Tensor]) -> Tensor:
    return torch.stack(years, out=empty(len(years), *years[0].shape))


def _sum_of_products(first: Tensor, second: Tensor) -> Tensor:
    """Returns the sum over years, with no array of the products in between."""
    return torch.from_numpy(np.einsum("ylc,ylc->lc", first.numpy(), second.numpy()))
