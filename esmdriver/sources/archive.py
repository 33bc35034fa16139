"""A set of files as one dataset. Their time axes are indexed once, and slabs are read as a run needs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from esmdriver.clock import DAY, Calendar
from esmdriver.component import Series
from esmdriver.errors import InputError, require_format, suggest
from esmdriver.fields import FIELDS, Field, convert
from esmdriver.history import FORMAT
from esmdriver.sources import files, names, timeline, units
from esmdriver.sources.header import Header, read_header
from esmdriver.sources.layout import Layout, Slab
from esmdriver.sources.settings import FileSettings, VariableSettings
from esmdriver.sources.space import space_of
from esmdriver.sources.timeline import Timeline

Times = tuple[Calendar, np.ndarray, np.ndarray | None]  # Stamps, and perhaps their bounds.


class Archive:
    def __init__(self, settings: FileSettings) -> None:
        self.settings = settings
        self.origin = settings.path[0] + (f" and {len(settings.path) - 1} more" if len(settings.path) > 1 else "")
        self.headers = [read_header(file) for file in files.find(settings.path)]
        self.inputs = {header.file.location: header.file.mark for header in self.headers}
        self.dataset: Callable[[files.File], xr.Dataset] = lru_cache(16)(files.File.open)
        for header in self.headers:
            require_format(header.attrs.get("esmdriver_format", 0), FORMAT, header.file.location)
        held = {name for header in self.headers for name in header.variables}
        for field, given in settings.variables.items():
            if (given.name or field) not in held and (given.name or field not in FIELDS):
                raise InputError(
                    f"{self.origin} has no variable '{given.name or field}'. {suggest(given.name or field, held)}"
                )

    def layouts(self, field: Field) -> list[Layout]:
        """The field in each file that has it."""
        name = self.settings.variables.get(field.name, VariableSettings()).name
        found = ((h, h.variables.get(name) if name else names.identify(h, field)) for h in self.headers)
        return [Layout(header, variable, field, self.settings) for header, variable in found if variable]

    def sea(self, layout: Layout) -> np.ndarray | None:
        """The cells that a separate mask calls sea: where a sea fraction is above half, or a land fraction is not."""
        if not (mask := self.settings.mask):
            return None
        name = mask.sea or mask.land or ""
        headers = [read_header(file) for file in files.find([mask.path])] if mask.path else self.headers
        header = next((header for header in headers if name in header.variables), None)
        if header is None:
            raise InputError(f"{mask.path or self.origin} has no variable '{name}' for the mask.")
        variable = header.variables[name]
        space = space_of(header, variable, self.settings)
        if space.grid != layout.space.grid:
            raise InputError(f"The mask {name} is not on the grid of {layout.what}.")
        first = {dim: 0 for dim in variable.dims if dim not in space.dims}
        values = space.arrange(self.dataset(header.file).variables[name].isel(first).transpose(*space.dims).values)
        marked = values > (50 if variable.text("units") in ("%", "percent") else 0.5)
        return marked if mask.sea else ~marked


def dated_times(layout: Layout) -> Times:
    time = layout.time
    if time is None or time.values is None:
        raise InputError(f"{layout.what} has no time coordinate.")
    calendar, stamps = timeline.decode(time, time.values.ravel(), layout.what)
    bounds = layout.header.bounds(time)
    return calendar, stamps, None if bounds is None else timeline.decode(time, bounds.reshape(-1, 2), layout.what)[1]


class Records:
    """One field of an archive, in time order and in the field's units. Where files overlap, they must agree."""

    def __init__(self, archive: Archive, field: Field, layouts: list[Layout], times: list[Times]) -> None:
        self.archive, self.field, self.layouts = archive, field, layouts
        lead, self.calendar = layouts[0], times[0][0]
        for layout, (calendar, *_) in zip(layouts, times):
            same = calendar == self.calendar or {calendar.name, self.calendar.name} == {
                "standard",
                "proleptic_gregorian",
            }
            if not same or (layout.space.grid, layout.depth, layout.members) != (
                lead.space.grid,
                lead.depth,
                lead.members,
            ):
                raise InputError(f"{lead.what} and {layout.what} differ in grid, levels, members or calendar.")
        stamps = np.concatenate([stamps for _, stamps, _ in times])
        self._files = np.repeat(np.arange(len(layouts)), [len(stamps) for _, stamps, _ in times])
        self._places = np.concatenate([np.arange(len(stamps)) for _, stamps, _ in times])
        written = np.concatenate([_written(layout.header, *time) for layout, time in zip(layouts, times)])
        self._order = np.flatnonzero(written)[np.argsort(stamps[written], kind="stable")]
        self.stamps, firsts = np.unique(stamps[self._order], return_index=True)
        self._firsts = np.r_[firsts, len(self._order)]
        if not len(self.stamps):
            raise InputError(f"{lead.what} has no records.")
        known = [bounds for *_, bounds in times if bounds is not None]
        self.bounds = np.concatenate(known)[self._order[firsts]] if len(known) == len(times) else None
        self._readers = [layout.reader(lambda file=layout.header.file: archive.dataset(file)) for layout in layouts]  # type: ignore[misc]
        self._slabs: list[tuple[int, Slab]] = []
        given = archive.settings.variables.get(field.name, VariableSettings()).units
        self._units = [units.of(layout, field, given) for layout in layouts]
        self._sea = archive.sea(lead)
        self._checked: set[int] = set()

    @cached_property
    def timeline(self) -> Timeline:
        lead, stamp, bounds = self.layouts[0], self.archive.settings.stamp, self.bounds
        methods = lead.variable.text("cell_methods")
        line = timeline.interpret(self.calendar, self.stamps, bounds, stamp, methods, lead.what)
        if self._units[0].accumulated and bounds is None and not line.monthly:
            # ERA5 accumulates over the hour before each stamp, however the stamps were thinned.
            hours = np.stack([self.stamps - 3600, self.stamps], 1)
            return timeline.interpret(self.calendar, self.stamps, hours, None, "", lead.what)
        return line

    def series(self, line: Timeline, dated: bool = True) -> Series:
        """The records on a timeline that has been aligned with a run."""
        lead = self.layouts[0]
        if not len(line.bounds):
            span = " to ".join(self.calendar.text(time) for time in self.stamps[[0, -1]])
            raise InputError(f"{self.archive.origin} has {self.field.name} from {span}, and none near the run's dates.")
        notes = (*[lead.variable.name] * (lead.variable.name != self.field.name), line.note, *self._units[0].notes)
        load = lambda record: self.load(int(line.records[record]))  # noqa: E731
        series = Series(self.archive.origin, lead.space.grid, line.bounds, load, lead.depth, lead.members, notes=notes)
        return replace(series, cadence=line.cadence, slack=line.slack, monthly=line.monthly, dated=dated)

    def load(self, record: int) -> Tensor:
        first, *others = self._order[self._firsts[record] : self._firsts[record + 1]]
        values = self._read(first, record)
        for other in others:
            twin = self._read(other, record)
            # Packing into 16 bits differs from file to file.
            if (values - twin).abs().nan_to_num(0).max() > 1e-3 * (values - values.nanmean()).abs().nan_to_num(
                0
            ).max() + 1e-6:
                raise InputError(
                    f"{self.layouts[self._files[first]].what} and {self.layouts[self._files[other]].what} disagree at "
                    f"{self.calendar.text(self.stamps[record])}. Keep one of them."
                )
            values = values.where(values.isfinite(), twin)
        return values

    def _read(self, entry: int, record: int) -> Tensor:
        file, place = int(self._files[entry]), int(self._places[entry])
        layout, meaning = self.layouts[file], self._units[file]
        held = (slab for k, slab in self._slabs if k == file and 0 <= place - slab.first < len(slab.values))
        if (slab := next(held, None)) is None:
            self._slabs = [(k, old) for k, old in self._slabs[-1:] if old.values.nbytes < 1 << 26]
            self._slabs.append((file, slab := self._readers[file](place)))
        stored = layout.space.arrange(slab.values[place - slab.first])
        scale = meaning.scale / self._accumulation(record) if meaning.accumulated else meaning.scale
        values = convert(
            torch.from_numpy(stored.astype(stored.dtype.newbyteorder("="), copy=False)), scale, meaning.offset
        )
        values = values if layout.depth else values[:, 0]
        if self._sea is not None:
            values = values.where(torch.from_numpy(self._sea), torch.nan)
        if file not in self._checked:
            units.require_plausible(values, self.field, meaning, layout.what)
            self._checked.add(file)
        return values

    def _accumulation(self, record: int) -> int:
        """The seconds over which a record was accumulated."""
        if self.bounds is not None:
            return int(self.bounds[record, 1] - self.bounds[record, 0])
        return DAY if self.timeline.monthly else 3600


def _written(header: Header, calendar: Calendar, stamps: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    """The records that hold data, in a store whose time axis runs further than they do."""
    if "complete_until" in header.attrs:
        return (stamps if bounds is None else bounds[:, 1]) <= calendar.parse(header.attrs["complete_until"])
    return np.ones(len(stamps), bool)
