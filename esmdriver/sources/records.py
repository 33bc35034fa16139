"""One field across many files, in time order and in the field's units."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from esmdriver.clock import DAY, Calendar
from esmdriver.component import Series
from esmdriver.errors import InputError
from esmdriver.fields import Field, convert
from esmdriver.sources import names, timeline, units
from esmdriver.sources.files import File
from esmdriver.sources.header import Header
from esmdriver.sources.layout import Layout, Slab
from esmdriver.sources.settings import FileSettings, VariableSettings
from esmdriver.sources.timeline import Timeline

Times = tuple[Calendar, np.ndarray, np.ndarray | None]  # Stamps, and perhaps their bounds.

HOUR = 3600


def dated_times(layout: Layout) -> Times:
    time = layout.time
    if time is None or time.values is None:
        raise InputError(f"{layout.what} has no time coordinate.")
    calendar, stamps = timeline.decode(time, time.values.ravel(), layout.what)
    if len(time.dims) == 2 and len(np.unique(stamps)) < len(stamps):
        raise InputError(f"{layout.what} holds forecasts that overlap in time. Use 'type: forecast'.")
    bounds = layout.header.bounds(time)
    return calendar, stamps, None if bounds is None else timeline.decode(time, bounds.reshape(-1, 2), layout.what)[1]


class Records:
    """Where files overlap, they must agree. `sea`, if known, says which cells are not land."""

    def __init__(
        self,
        origin: str,
        settings: FileSettings,
        field: Field,
        layouts: list[Layout],
        times: list[Times],
        dataset: Callable[[File], xr.Dataset],
        sea: np.ndarray | None,
    ) -> None:
        self.origin, self.field, self.layouts, self.calendar = origin, field, layouts, times[0][0]
        self._stamp, self._sea = settings.stamp, None if sea is None else torch.from_numpy(sea)
        kinds = [
            (x.space.grid, x.depth, x.members, t[0].name.replace("proleptic_gregorian", "standard"))
            for x, t in zip(layouts, times)
        ]
        if odd := next((layout for layout, kind in zip(layouts, kinds) if kind != kinds[0]), None):
            raise InputError(f"{layouts[0].what} and {odd.what} differ in grid, levels, members or calendar.")
        stamps = np.concatenate([stamps for _, stamps, _ in times])
        self._files = np.repeat(np.arange(len(layouts)), [len(stamps) for _, stamps, _ in times])
        self._places = np.concatenate([np.arange(len(stamps)) for _, stamps, _ in times])
        written = np.concatenate([_written(layout.header, *time) for layout, time in zip(layouts, times)])
        self._order = np.flatnonzero(written)[np.argsort(stamps[written], kind="stable")]
        self.stamps, firsts = np.unique(stamps[self._order], return_index=True)
        self._firsts = np.r_[firsts, len(self._order)]
        if not len(self.stamps):
            raise InputError(f"{layouts[0].what} has no complete records. If it is being written, let that finish.")
        known = [bounds for *_, bounds in times if bounds is not None]
        self.bounds = np.concatenate(known)[self._order[firsts]] if len(known) == len(times) else None
        self._readers = [layout.reader(partial(dataset, layout.header.file)) for layout in layouts]
        self._slabs: list[tuple[int, Slab]] = []
        self._last = len(self.stamps)  # The record that was read before.
        given = settings.variables.get(field.name, VariableSettings()).units
        self._units = [units.of(layout, field, given) for layout in layouts]
        self.accumulated = self._units[0].accumulated
        if any(meaning.accumulated != self.accumulated for meaning in self._units):
            raise InputError(f"{origin} has {field.name} as a rate in some files and as an accumulation in others.")
        self._checked: set[int] = set()

    @cached_property
    def timeline(self) -> Timeline:
        lead, calendar, stamps = self.layouts[0], self.calendar, self.stamps
        bounds = self.bounds if self.bounds is not None or self._stamp else _implied_bounds(lead, calendar, stamps)
        line = timeline.interpret(calendar, stamps, bounds, self._stamp, lead.variable.text("cell_methods"), lead.what)
        processed = self.accumulated or names.known_as(lead.variable, "net_longwave")
        if processed and bounds is None and not line.monthly and (self.accumulated or not self._stamp):
            periods = np.stack([stamps - self._period, stamps], 1)
            return timeline.interpret(calendar, stamps, periods, None, "", lead.what)
        return line

    @property
    def _period(self) -> int:
        """ERA5's totals and mean rates are over the hour before each stamp, however the stamps were thinned.

        Those of its ensemble are over three.
        """
        lead = self.layouts[0]
        return 3 * HOUR if lead.sizes.get("number") == 10 or lead.variable.text("GRIB_stream") == "enda" else HOUR

    def series(self, line: Timeline, dated: bool = True) -> Series:
        """The records on a timeline that has been aligned with a run."""
        lead = self.layouts[0]
        if not len(line.bounds):
            span = " to ".join(self.calendar.text(time) for time in self.stamps[[0, -1]])
            raise InputError(f"{self.origin} has {self.field.name} from {span}, and none near the run's dates.")
        notes = (*[lead.variable.name] * (lead.variable.name != self.field.name), line.note, *self._units[0].notes)
        series = Series(
            self.origin,
            lead.space.grid,
            line.bounds,
            lambda k: self.load(int(line.records[k])),
            lead.depth,
            lead.members,
            thread_safe=True,
        )
        cache = lead.header.attrs.get("esmdriver_kind") == "cache"
        return replace(
            series, cadence=line.cadence, slack=line.slack, monthly=line.monthly, dated=dated, cache=cache, notes=notes
        )

    def load(self, record: int, alone: bool = False) -> Tensor:
        """With `alone`, the records that follow are not expected to be wanted."""
        self._last = record if alone else self._last
        first, *others = self._order[self._firsts[record] : self._firsts[record + 1]]
        values = self._read(first, record)
        for other in others:
            twin = self._read(other, record)
            spread = (values - values.nanmean()).nan_to_num(0).abs().max()
            # Packing into 16 bits differs from file to file.
            if (values - twin).nan_to_num(0).abs().max() > 1e-3 * spread + 1e-5 * values.nan_to_num(0).abs().max():
                raise InputError(
                    f"{self.layouts[self._files[first]].what} and {self.layouts[self._files[other]].what} disagree at "
                    f"{self.calendar.text(self.stamps[record])}. Keep one of them."
                )
            values = values.where(values.isfinite(), twin)
        self._last = record
        if self._sea is None:
            return values
        if self.field.name in ("sic", "sit") and values.isfinite().any():
            values = values.nan_to_num(0)  # Open water.
        return values.where(self._sea, torch.nan)

    def _read(self, entry: int, record: int) -> Tensor:
        file, place = int(self._files[entry]), int(self._places[entry])
        layout, meaning = self.layouts[file], self._units[file]
        held = (slab for k, slab in self._slabs if k == file and 0 <= place - slab.first < len(slab.values))
        if (slab := next(held, None)) is None:
            self._slabs = [(k, old) for k, old in self._slabs[-1:] if old.values.nbytes < 1 << 26]
            self._slabs.append((file, slab := self._readers[file](place, record - self._last)))
        stored = layout.space.arrange(slab.values[place - slab.first])
        stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        scale = meaning.scale / self._accumulation(record) if meaning.accumulated else meaning.scale
        values = convert(torch.from_numpy(stored if layout.depth else stored[:, 0]), scale, meaning.offset)
        if file not in self._checked:
            at_sea = values if self._sea is None else values[..., self._sea]
            if units.plausible(at_sea, self.field, meaning, layout.what):
                self._checked.add(file)
        return values

    def _accumulation(self, record: int) -> int:
        """The seconds over which a record was accumulated. ERA5's monthly means are of daily totals."""
        if self.bounds is not None:
            return int(self.bounds[record, 1] - self.bounds[record, 0])
        return DAY if self.timeline.monthly else self._period


def _implied_bounds(layout: Layout, calendar: Calendar, stamps: np.ndarray) -> np.ndarray | None:
    """Some providers give no bounds, and say elsewhere that each record is the mean of its day or month."""
    title, time = str(layout.header.attrs.get("title", "")).lower(), layout.time
    if re.match("monthly mean", title) or layout.variable.text("GRIB_stepType") in ("avgua", "avgad", "avgid"):
        months = [calendar.month(stamp) for stamp in stamps.tolist()]
        return timeline.months_of(calendar, months).bounds if len(set(months)) == len(months) else None
    # GLORYS, OISST, and the daily statistics of the CDS.
    daily = re.match("daily mean|daily-oi", title) or (time and "time_shift" in time.attrs)
    days = stamps // DAY * DAY
    return np.stack([days, days + DAY], 1) if daily and len(np.unique(days)) == len(days) else None


def _written(header: Header, calendar: Calendar, stamps: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    """The records that hold data, in a store whose time axis runs further than they do: ours, and ARCO-ERA5."""
    attrs = header.attrs
    if "complete_until" in attrs:
        return (stamps if bounds is None else bounds[:, 1]) <= calendar.parse(attrs["complete_until"])
    if "valid_time_start" in attrs and "valid_time_stop" in attrs:
        first, last = attrs["valid_time_start"], attrs.get("valid_time_stop_era5t", attrs["valid_time_stop"])
        return (stamps >= calendar.parse(first[:10])) & (stamps < calendar.parse(last[:10]) + DAY)
    return np.ones(len(stamps), bool)
