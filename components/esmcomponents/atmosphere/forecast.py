"""`forecast`: one forecast out of many, from OneForecast, PnP-Corrector or a store with start and lead axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import BeforeValidator, model_validator
from pydantic import Field as Key

from esmdriver.clock import DAY, Calendar, Duration
from esmdriver.component import Series, Setup
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, Field, conversion
from esmdriver.grids.shapes import LatLon, named_grid
from esmdriver.namelist import values
from esmdriver.namelist.regions import Latitude, Longitude
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources import dates, files, names, timeline
from esmdriver.sources.archive import Archive
from esmdriver.sources.header import Header, read_header

CHANNELS = {"z1000": 12, "u10": 65, "v10": 66, "t2m": 67, "msl": 68}
CADENCES = {69: DAY // 4, 162: DAY, 166: DAY}  # By the number of channels: OneForecast, and PnP-Corrector.


class Starts(values.Settings):
    """Dates, or the first of a regular series."""

    model_config = values.SHORTHAND

    dates: list[values.Date] | None = Key(None, description="a list alone stands for this")
    first: values.Date | None = Key(None, alias="from", description="the first start")
    to: values.Date | None = Key(None, description="no start is later")
    every: values.Span | None = Key(None, description="from one start to the next")


class Corners(values.Settings):
    """The centres of the first and last row and column, as the file has them."""

    model_config = values.SHORTHAND

    lat: tuple[Latitude, Latitude] = Key(description="a grid such as `1.5deg` stands for rows that are cell centres")
    lon: tuple[Longitude, Longitude] | None = Key(None, description="by default they begin at 0")


def _starts(given: Any) -> Any:
    return {"dates": given if isinstance(given, list) else [given]} if isinstance(given, str | list) else given


def _corners(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if not isinstance(grid := named_grid(given), LatLon):
        raise ValueError("these files are on lat-lon grids")
    return {"lat": grid.rows.centres[[-1, 0]].tolist()}


@dataclass(frozen=True)
class Issue:
    """One forecast in one file."""

    header: Header
    index: int
    calendar: Calendar
    start: int
    leads: np.ndarray

    def serves(self, start: str, first_need: str) -> bool:
        """Whether it was issued by a run's start, and covers the date at which the run first needs forcing."""
        try:
            issued_in_time = self.start <= self.calendar.parse(start)
            lead = self.calendar.parse(first_need) - self.start
        except ValueError:  # Its calendar has no such date.
            return False
        return issued_in_time and self.leads[0] <= lead <= self.leads[-1]


class Forecast:
    class Settings(FileSettings):
        starts: Annotated[Starts, BeforeValidator(_starts)] | None = Key(
            None, description="for files that have no times"
        )
        first_lead: values.Offset | None = Key(
            None, description="likewise; `0h` by default, as the first is the analysis"
        )
        grid: Annotated[Corners, BeforeValidator(_corners)] | None = Key(
            None, description="for files with no coordinates"
        )

        @model_validator(mode="before")
        @classmethod
        def _analysis_first(cls, given: Any) -> Any:
            """Only files without times get the default, since the others give their own leads."""
            if isinstance(given, Mapping) and given.get("starts") and given.get("first_lead") is None:
                return {**given, "first_lead": "0h"}
            return given

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._settings, self._setup = settings, setup
        headers = [read_header(file) for file in files.find(settings.path, settings.storage)]
        self.inputs = {header.file.location: header.fingerprint for header in headers}
        bare = [header for header in headers if "predicted" in header.variables]
        issues = [
            *self._bare_issues(bare),
            *(issue for h in headers if "predicted" not in h.variables for issue in _labelled_issues(h)),
        ]
        date = setup.calendar.text(setup.start if setup.first_need is None else setup.first_need)
        start = setup.calendar.text(setup.start)
        covering = [issue for issue in issues if issue.serves(start, date)]
        if not covering:
            first, last = min(issues, key=lambda x: x.start), max(issues, key=lambda x: x.start)
            raise InputError(
                f"No forecast in {settings.path[0]} covers {date}, when forcing is first needed, and was issued by "
                f"the run's start, {start}. They start from "
                f"{first.calendar.text(first.start)} to {last.calendar.text(last.start)}, with leads from "
                f"{Duration(0, int(last.leads[0]))} to {Duration(0, int(last.leads[-1]))}."
            )
        latest = max(covering, key=lambda issue: issue.start)
        self._note = f"the forecast of {latest.calendar.text(latest.start)}"
        self._note += f", whose first lead is {Duration(0, int(latest.leads[0]))}"
        if bare and settings.grid:
            self._note += f", with rows from {settings.grid.lat[0]:g} to {settings.grid.lat[1]:g}"
        chosen = [issue for issue in covering if issue.start == latest.start]
        views = [
            files.File(issue.header.file.location, "", partial(self._view, issue), issue.header.file.fingerprint)
            for issue in chosen
        ]
        self._archive = Archive(settings, views)
        self.describe_mismatch = self._archive.describe_mismatch
        self.inputs = self._archive.inputs | self.inputs  # The archive adds any mask and regridding weights.

    def _bare_issues(self, headers: list[Header]) -> Iterator[Issue]:
        """`starts` runs through the files in the order of `path`, and of their names within a glob."""
        settings, calendar = self._settings, self._setup.calendar
        if not headers:
            return
        if settings.starts is None or settings.first_lead is None or settings.grid is None:
            raise InputError(
                f"{headers[0].file.location} holds no times or coordinates. "
                "Give the source 'starts' (the forecasts' dates) and 'grid' (such as {lat: [90, -88.5]}, or 1.5deg "
                "for rows that are cell centres)."
            )
        for header in headers:
            shape = header.variables["predicted"].shape
            if len(shape) != 5 or shape[2] not in CADENCES:
                raise InputError(
                    f"'predicted' in {header.file.location} has the shape {shape}, "
                    "not (start, lead, channel, row, column) "
                    "with OneForecast's 69 channels or PnP-Corrector's 162 or 166."
                )
        places = [(header, k) for header in headers for k in range(header.variables["predicted"].shape[0])]
        starts = settings.starts
        times = [calendar.parse(date) for date in starts.dates or []]
        if starts.first and starts.every and not starts.dates:
            times = [calendar.add(calendar.parse(starts.first), starts.every, k) for k in range(len(places))]
        if len(times) != len(places) or (starts.to and calendar.parse(starts.to) != times[-1]):
            raise InputError(
                f"'starts' must give {len(places)} dates, one for each forecast: a list, or 'from' and 'every'."
            )
        for (header, index), time in zip(places, times):
            _, leads, channels, *_ = header.variables["predicted"].shape
            yield Issue(
                header, index, calendar, time, settings.first_lead.seconds + CADENCES[channels] * np.arange(leads)
            )

    def _view(self, issue: Issue) -> xr.Dataset:
        """One forecast as a plain CF dataset, still unread."""
        dataset, corners = issue.header.file.open(), self._settings.grid
        close = dataset.close
        timing = {"units": "seconds since 1970-01-01", "calendar": issue.calendar.name}
        if "predicted" in dataset and corners:
            fields = {}
            for name, channel in CHANNELS.items():
                field = fields[name] = dataset.variables["predicted"][issue.index, :, channel]
                field.dims, field.attrs, field.encoding = ("step", "lat", "lon"), {"units": FIELDS[name].units}, {}
            _, rows, columns = field.shape
            west, east = corners.lon or (0, 360 - 360 / columns)
            lon = np.linspace(west, east, columns)
            dataset, lead = xr.Dataset(fields, {"lat": np.linspace(*corners.lat, rows), "lon": lon}), "step"
        else:
            start, lead = _axes(issue.header)
            dims, dataset = dataset[start].dims, dataset.drop_vars([start, "valid_time", "time"], errors="ignore")
            dataset = dataset.isel(dict.fromkeys(dims, issue.index))
        view = dataset.assign_coords(valid_time=(lead, issue.start + issue.leads, timing))
        view.set_close(close)
        return view

    def series(self, field: Field) -> Series | None:
        if not (records := self._archive.records(field)):
            return None
        if records.accumulated:
            raise InputError(
                f"{records.layouts[0].what} is accumulated over a period that is not stated. Use a mean rate."
            )
        line = timeline.align(records.timeline, self._setup)
        longest = int(np.diff(records.stamps).max(initial=0))  # Leads often thin out.
        return records.series(replace(line, cadence=max(line.cadence, longest), note=f"{line.note}; {self._note}"))


def _axes(header: Header) -> tuple[str, str]:
    """The coordinates of the start and of the lead."""
    coordinates = [c for c in header.variables.values() if c.values is not None and len(c.dims) <= 1]
    leads = [
        c for c in coordinates if c.dims and (c.name in names.LEADS or c.text("standard_name") == "forecast_period")
    ]
    starts = [c for c in coordinates if " since " in c.text("units") and leads and c.dims != leads[0].dims]
    if not starts:
        raise InputError(
            f"{header.file.location} has neither a dataset 'predicted' nor a start time and a lead axis "
            f"({', '.join(names.LEADS)}). For data with one time axis, use 'type: replay'."
        )
    return starts[0].name, leads[0].name


def _labelled_issues(header: Header) -> Iterator[Issue]:
    start, lead = (header.variables[name] for name in _axes(header))
    calendar, times = dates.decode(start, start.flat, header.file.location)
    if not lead.text("units"):
        raise InputError(f"The lead axis {lead.name} in {header.file.location} has no units.")
    leads = np.rint(lead.flat * conversion(lead.text("units"), "s", lead.name)[0]).astype(np.int64)
    return (Issue(header, index, calendar, time, leads) for index, time in enumerate(times.tolist()))
