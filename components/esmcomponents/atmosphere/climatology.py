"""`climatology`: one year of monthly, daily or finer fields, repeated."""

from dataclasses import replace

import numpy as np
from pydantic import Field as Key

from esmdriver.clock import DAY, Calendar
from esmdriver.component import Series, Setup
from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.namelist.sources import FileSettings
from esmdriver.namelist.values import Location, Several
from esmdriver.sources.archive import Archive
from esmdriver.sources.dates import decode, is_dated
from esmdriver.sources.index import Times, dated_times
from esmdriver.sources.layout import Layout
from esmdriver.sources.timeline import align

EMBEDDED = ["builtin:air", "builtin:sst", "builtin:slab-state"]


class Climatology:
    class Settings(FileSettings):
        path: Several[Location] = Key(EMBEDDED, min_length=1, description="by default the embedded climatology")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._setup, self._archive = setup, Archive(settings, fill=not setup.observed_only)
        self.inputs = self._archive.inputs
        self.describe_mismatch = self._archive.describe_mismatch
        self.describe_overlooked = self._archive.describe_overlooked
        if settings.path == EMBEDDED:
            self._archive.origin = "the embedded climatology"

    def series(self, field: Field) -> Series | None:
        if not (records := self._archive.records(field, _times)):
            return None
        line, calendar = records.timeline, self._setup.calendar
        first, last = (line.calendar.month(time) for time in (line.bounds[0].sum() // 2, line.bounds[-1].sum() // 2))
        if last - first != 11:
            raise InputError(
                f"{self._archive.origin} holds {last - first + 1} months of {field.name}, and a climatology holds 12. "
                "`esmdriver prepare` makes one; to use the dates of a file, use 'type: replay'."
            )
        time = records.layouts[0].time
        if time and time.name == "dayofyear" and line.calendar.name == "all_leap":
            # Day 60 is 29 February in a leap year and 1 March in any other, so lay out one year of each kind.
            common = line.bounds[:, 0] < 365 * DAY
            bounds = np.concatenate([line.bounds[common] + 365 * DAY, line.bounds + 730 * DAY])
            line = replace(line, calendar=Calendar(), bounds=bounds, records=np.r_[line.records[common], line.records])

            def source_month(month: int) -> int:
                january = month - month % 12
                leap = calendar.month_start(january + 12) - calendar.month_start(january) == 366 * DAY
                return 12 * (1971 + leap) + month % 12

            return records.series(align(line, self._setup, source_month), dated=False)
        return records.series(align(line, self._setup, lambda month: first + (month - first) % 12), dated=False)


def _months_of_climatological_bounds(layout: Layout) -> np.ndarray | None:
    """Returns each record's month, if there are 12 whose bounds run from a month of one year to that of a later one."""
    time = layout.time
    assert time
    stored = layout.header.variables.get(time.text("climatology")) or layout.header.time_bounds(time)
    if stored is None or stored.values is None or stored.shape != (12, 2):
        return None
    calendar, bounds = decode(stored if is_dated(stored) else time, stored.values, layout.what)
    months = np.array([calendar.month(start) % 12 + 1 for start in bounds[:, 0].tolist()])
    spans_years = (np.diff(bounds) > 366 * DAY).all() or stored.name == time.text("climatology")
    return months if spans_years and len(set(months)) == 12 else None


def _times(layout: Layout) -> Times:
    """A climatology's axis may hold dates, or just number the months or days."""
    time = layout.time
    if time is None or time.values is None:
        return dated_times(layout)
    numbers = _months_of_climatological_bounds(layout) if is_dated(time) else np.rint(time.flat).astype(int)
    if numbers is None:
        return dated_times(layout)
    if len(numbers) == 12 or time.name == "month":
        calendar = Calendar("noleap")
        months = 12 * 1970 + numbers - (numbers.min() if len(numbers) == 12 else 1)
        bounds = np.array([[calendar.month_start(month), calendar.month_start(month + 1)] for month in months.tolist()])
    elif name := {360: "360_day", 365: "noleap", 366: "all_leap"}.get(len(numbers)):
        calendar, bounds = Calendar(name), DAY * ((numbers - numbers.min())[:, None] + [0, 1])
    else:
        raise InputError(f"{layout.what} has {len(numbers)} undated records, which are neither months nor days.")
    if layout.time_dims[-1:] == ("hour",):
        return calendar, (bounds[:, :1] + 3600 * layout.header.variables["hour"].flat.astype(int)).ravel(), None
    return calendar, bounds[:, 0], bounds
