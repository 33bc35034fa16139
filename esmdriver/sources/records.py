"""One field across many files, in time order and in the field's units."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from esmdriver.clock import DAY, Calendar, Duration
from esmdriver.component import Series
from esmdriver.errors import InputError
from esmdriver.fields import Field, convert
from esmdriver.namelist.sources import FileSettings, VariableSettings
from esmdriver.sources import accumulation, dates, names, timeline, units, validity
from esmdriver.sources.files import File
from esmdriver.sources.header import Header
from esmdriver.sources.layout import Layout, Slab
from esmdriver.sources.stamps import (
    ASK,
    evidence_of,
    implied_bounds,
    is_open,
    require_clear_months,
    require_plain_values,
)
from esmdriver.sources.timeline import Timeline

Times = tuple[Calendar, np.ndarray, np.ndarray | None]  # Stamps, and perhaps their bounds.


def dated_times(layout: Layout) -> Times:
    time = layout.time
    if time is None or time.values is None:
        raise InputError(f"{layout.what} has no time coordinate.")
    calendar, stamps = dates.decode(time, time.values.ravel(), layout.what)
    if len(time.dims) == 2 and len(np.unique(stamps)) < len(stamps):
        raise InputError(f"{layout.what} holds forecasts that overlap in time. Use 'type: forecast'.")
    bounds, named = dates.decode_bounds(layout.header, time, stamps, layout.what)
    if named and bounds is None and not layout.stamp:
        raise InputError(f"The time bounds of {layout.what} do not hold its stamps. Correct them, or {ASK}")
    return calendar, stamps, bounds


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
        if written.any() and not (written := written & _on_beat(settings.every, stamps)).any():
            raise InputError(f"{layouts[0].what} has no record at a multiple of {settings.every}. Leave 'every' out.")
        self._order = np.flatnonzero(written)[np.argsort(stamps[written], kind="stable")]
        self.stamps, firsts = np.unique(stamps[self._order], return_index=True)
        self._firsts = np.r_[firsts, len(self._order)]
        if not len(self.stamps):
            raise InputError(f"{layouts[0].what} has no complete records. If it is being written, let that finish.")
        known = [bounds for *_, bounds in times if bounds is not None]
        self.bounds = np.concatenate(known)[self._order[firsts]] if len(known) == len(times) else None
        self._spacing = 0  # Of the samples that each record was made from, where the bounds show it.
        if self.bounds is not None:
            self.bounds, self._spacing = timeline.whole_intervals(self.bounds)
        self._partly_bounded = 0 < len(known) < len(times)
        self._readers = [layout.reader(partial(dataset, layout.header.file)) for layout in layouts]
        self._slabs: list[tuple[int, Slab]] = []
        self._last: dict[int, int] = {}  # In each file, the record that was read before.
        given = settings.variables.get(field.name, VariableSettings())
        self._named, self._units = bool(given.name), [units.of(layout, field, given.units) for layout in layouts]
        self.finish: Callable[[Tensor, int], Tensor] = lambda values, _: values  # Gets each record, with its stamp.
        self.accumulated = self._units[0].accumulated
        if any(meaning.accumulated != self.accumulated for meaning in self._units):
            raise InputError(f"{origin} has {field.name} as a rate in some files and as an accumulation in others.")
        self._checked: set[int] = set()

    @cached_property
    def timeline(self) -> Timeline:
        """What the stamps mean, by the bounds, the namelist and the file's attributes, in that order."""
        lead, calendar, stamps, bounds = self.layouts[0], self.calendar, self.stamps, self.bounds
        evidence = evidence_of(lead)
        if not self._named and self.field.standard_name:
            require_plain_values(lead, evidence, self.field)
        is_unsaid = bounds is None and not self._stamp
        if is_unsaid:
            require_clear_months(lead, evidence, calendar, stamps)
            bounds = implied_bounds(evidence, calendar, stamps)
            if bounds is None and self._partly_bounded:
                raise InputError(f"Only some files of {self.origin} have time bounds. Add them to the rest, or {ASK}")
        method = "mean" if self._spacing else evidence.method  # cdo keeps the method of the samples that it averaged.
        line = timeline.interpret(calendar, stamps, bounds, self._stamp, method, lead.what)

        is_era5_flux = self.accumulated or names.known_as(lead.variable, "net_longwave")
        if is_era5_flux and bounds is None and not line.monthly and (self.accumulated or not self._stamp):
            period = self._period_of_totals if self.accumulated else accumulation.single_period(lead)
            is_daily_sum = period > 3 * accumulation.HOUR
            starts = stamps // DAY * DAY if is_daily_sum else stamps - period
            periods = np.stack([starts, starts + (DAY if is_daily_sum else period)], 1)
            return timeline.interpret(calendar, stamps, periods, None, None, lead.what)
        if is_unsaid and is_open(evidence, calendar, stamps):
            question = f"{lead.what} has a record for each month, and nothing says if those are means or instants."
            return replace(line, question=f"{question} For a state, {ASK}")
        return line

    @cached_property
    def _period_of_totals(self) -> int:
        """The seconds over which each of ERA5's totals was gathered, or 0 where each is the sum of several."""
        lead, entry = self.layouts[0], self._order[0]
        total = float(self._stored(entry, alone=True).nanmedian()) * self._units[self._files[entry]].scale
        single = accumulation.single_period(lead)
        evidence = evidence_of(lead)
        if self._spacing and evidence.method != "mean":
            summed = self._samples_in(0) * single
            return 0 if accumulation.possible_period(total, [summed, single]) == summed else single
        is_monthly = evidence.period == "month" or timeline.is_monthly(self.calendar, self.stamps)
        periods = accumulation.candidate_periods(single, timeline.cadence_of(self.stamps), is_monthly)
        return accumulation.possible_period(total, periods)

    def _samples_in(self, record: int) -> int:
        assert self.bounds is not None
        return int(self.bounds[record, 1] - self.bounds[record, 0]) // self._spacing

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
            question=line.question if dated else "",
        )
        cache = lead.header.attrs.get("esmdriver_kind") == "cache"
        return replace(
            series, cadence=line.cadence, slack=line.slack, monthly=line.monthly, dated=dated, cache=cache, notes=notes
        )

    def load(self, record: int, alone: bool = False) -> Tensor:
        """With `alone`, the records that follow are not expected to be wanted."""
        first, *others = self._order[self._firsts[record] : self._firsts[record + 1]]
        values = self._read(first, record, alone)
        for other in others:
            twin = self._read(other, record, alone)
            spread = (values - values.nanmean()).nan_to_num(0).abs().max()
            # Packing into 16 bits differs from file to file.
            if (values - twin).nan_to_num(0).abs().max() > 1e-3 * spread + 1e-5 * values.nan_to_num(0).abs().max():
                raise InputError(
                    f"{self.layouts[self._files[first]].what} and {self.layouts[self._files[other]].what} disagree at "
                    f"{self.calendar.text(self.stamps[record])}. Keep one of them."
                )
            values = values.where(values.isfinite(), twin)
        return self.finish(values, int(self.stamps[record]))

    def _stored(self, entry: int, alone: bool) -> Tensor:
        """One record of one file, on the grid and in the file's units."""
        file, place = int(self._files[entry]), int(self._places[entry])
        held = (slab for k, slab in self._slabs if k == file and 0 <= place - slab.first < len(slab.values))
        if (slab := next(held, None)) is None:
            stride = 0 if alone else place - self._last.get(file, place - (place == 0 and bool(self._last)))
            self._slabs = [(k, old) for k, old in self._slabs[-1:] if old.values.nbytes < 1 << 26]
            self._slabs.append((file, slab := self._readers[file](place, stride)))
        self._last[file] = place
        stored = self.layouts[file].space.arrange(slab.values[place - slab.first])
        stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        return torch.from_numpy(stored if self.layouts[file].depth else stored[:, 0])

    def _read(self, entry: int, record: int, alone: bool) -> Tensor:
        """The same in the field's units, with no value on land, once it is known to be possible."""
        file, stored = int(self._files[entry]), self._stored(entry, alone)
        layout, meaning = self.layouts[file], self._units[file]
        date = partial(self.calendar.text, self.stamps[record])
        scale = meaning.scale / self._accumulation(record) if meaning.accumulated else meaning.scale
        values = convert(stored, scale, meaning.offset)
        values = values if self._sea is None else values.where(self._sea, torch.nan)
        if file not in self._checked and units.plausible(values, self.field, meaning, layout.what, date):
            self._checked.add(file)

        def where(index: int) -> str:
            value = f"{float(stored.reshape(-1)[index]):.6g}"
            place = layout.space.grid.place(index % stored.shape[-1])
            return f"{layout.what} is {value} at {date()}, at {place}"

        validity.require_physical(values, self.field, where, layout.variable.name)
        return values

    def _accumulation(self, record: int) -> int:
        """The seconds over which a record was accumulated."""
        is_era5 = names.known_as(self.layouts[0].variable, "net_longwave")
        is_processed = self._spacing or evidence_of(self.layouts[0]).method == "mean"
        if self.bounds is not None and not (is_era5 and is_processed):
            return int(self.bounds[record, 1] - self.bounds[record, 0])
        return self._period_of_totals or self._samples_in(record) * accumulation.single_period(self.layouts[0])


def _on_beat(every: Duration | None, stamps: np.ndarray) -> np.ndarray:
    """The records that the key `every` keeps."""
    return stamps % every.seconds == 0 if every else np.ones(len(stamps), bool)


def _written(header: Header, calendar: Calendar, stamps: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    """The records that hold data, in a store whose time axis runs further than they do: ours, and ARCO-ERA5."""
    attrs = header.attrs
    if "complete_until" in attrs:
        return (stamps if bounds is None else bounds[:, 1]) <= calendar.parse(attrs["complete_until"])
    if "valid_time_start" in attrs and "valid_time_stop" in attrs:
        first, last = attrs["valid_time_start"], attrs.get("valid_time_stop_era5t", attrs["valid_time_stop"])
        return (stamps >= calendar.parse(first[:10])) & (stamps < calendar.parse(last[:10]) + DAY)
    return np.ones(len(stamps), bool)
