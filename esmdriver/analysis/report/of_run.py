"""The page of a run or a campaign."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import yaml

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.maps import Panel, maps
from esmdriver.analysis.report.observed import Observed
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import INK, Scale
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.clock import Duration
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import LatLon, named_grid
from esmdriver.rundir.results import Results

FEWEST_RECORDS = 6  # In a Hovmoller diagram that is drawn from whole maps.
MOST_RECORDS = 480
MOST_LINES = 50  # Of single members, in a plume.

_MEAN_YEAR = "the run's mean year"


def page(results: Results, observed: Mapping[tuple[str, str], Observed] = {}) -> Page:
    """Returns pictures of every variable and index of each stream, and the namelist."""
    namelist = results.namelist
    period = namelist["run"]
    sections = {}
    for name in results:
        streams = streams_with_records(results, name)
        sections[f"Stream: {name}"] = list(_pictures(streams, observed)) if streams else []

    notes = [] if results.finished else ["This run has not finished. Only its complete records are drawn."]
    notes += [f"{component}: {words}" for component, words in results.provenance["about"].items()]
    if branch := period.get("branch"):
        notes.append(f"It is a branch of {branch['from']}, at {branch['at']}.")
    if description := period.get("description"):
        notes.append(description)

    has_one_start = isinstance(period["start"], str)
    when = f"{period['start']} to {period['stop']}" if has_one_start else f"{len(results.runs)} starts"
    platform = results.provenance["legs"][-1]["platform"]
    machine = f"{platform['device']}, with esmdriver {platform['esmdriver']}"
    return Page(
        name=results.directory.name,
        subtitle=f"{namelist['ensemble']['members']} members, {when}, on {machine}",
        notes=notes,
        sections=sections,
        appendix={"Namelist": yaml.safe_dump(namelist, sort_keys=False, allow_unicode=True)},
    )


def _pictures(streams: Sequence[StoredStream], observed: Mapping[tuple[str, str], Observed]) -> Iterator[Picture]:
    """Yields the maps of a campaign's last start, and the plumes of them all."""
    last = streams[-1]
    settings = last.settings
    when = _last_record_in_words(last)
    if len(streams) > 1:
        when += f", of the start {last.attrs['start']}"
    wants_hovmoller = len(last.bounds) >= FEWEST_RECORDS and not settings.get("region")
    for name in settings["variables"]:
        array = last.members_or_mean(name) or f"{name}_q50"
        if not last.has(array):
            continue
        attrs = last.attributes(array)
        title, _, _ = attrs["long_name"].partition(", ensemble")
        if settings.get("average"):
            yield _averaged(last, array, title, when)
            continue
        yield _last_maps(last, name, array, title, when)
        if wants_hovmoller and not Scale(attrs).is_ice:
            wants_hovmoller = False
            yield _hovmoller(last, array, title)
    for name in settings["indices"]:
        yield (
            _layered_index(last, name) if last.depth(name) else _plumes(streams, name, observed.get((last.name, name)))
        )


def _last_record_in_words(stream: StoredStream) -> str:
    begin, end = map(stream.run.calendar.text, stream.bounds[-1].tolist())
    return f"At {end}" if begin == end else f"{stream.settings['time'].capitalize()} from {begin} to {end}"


def _last_maps(stream: StoredStream, variable: str, array: str, title: str, when: str) -> Picture:
    """Returns the ensemble's mean or median and its spread, at the top level of the last record."""
    std = f"{variable}_std"
    names = [array, std] if array != variable and stream.has(std) else [array]
    top = {name: values[:, 0] for name, values in next(stream.maps(names, [len(stream.bounds) - 1])).items()}
    attrs = stream.attributes(array)
    heading = "ensemble median" if array.endswith("_q50") else "ensemble mean"
    panels = [Panel(heading, top[array].mean(0).numpy(), Scale(attrs))]
    if len(top[array]) > 1 or std in top:
        spread = top[std][0] if std in top else top[array].std(0)
        panels.append(Panel("ensemble spread (standard deviation)", spread.numpy(), Scale(attrs, "spread")))
    depth = stream.depth(array)
    caption = f"{when}, at {depth[0]:g} m." if depth else f"{when}."
    return Picture.of(title, caption, maps(stream.grid, panels))


def _departure(stream: StoredStream, name: str, values: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the departure of an array's last records from their mean, and what that mean is in words.

    Where there are two years of months or seasons, it is the mean of the same month. An anomaly stays as it is.
    """
    if Scale(stream.attributes(name)).is_anomaly:
        return values, "its climatology"
    every = Duration.parse(stream.settings["every"])
    if not 0 < every.months < 12 or stream.end - stream.bounds[0, 0] < Duration(23).nominal:
        return values - values.mean(0), "the run's mean"
    middles = stream.bounds[-len(values) :].sum(1) // 2
    months = np.array([stream.run.calendar.month(time) % 12 for time in middles.tolist()])
    return values - mean_year(values, months), _MEAN_YEAR


def mean_year(values: np.ndarray, months: np.ndarray) -> np.ndarray:
    """Returns the mean of each record's month. All months have the same years, since an odd one would make a jump."""
    _, counts = np.unique(months, return_counts=True)
    return np.stack([values[months == month][: counts.min()].mean(0) for month in months])


def _hovmoller(stream: StoredStream, array: str, title: str) -> Picture:
    """Returns the zonal mean and the equator through time."""
    records = range(len(stream.bounds))[-MOST_RECORDS:]
    means = torch.stack([record[array][:, 0].mean(0) for record in stream.maps([array], records)])
    fitting_rows = int(np.clip(np.sqrt(stream.grid.cells / 3), 3, 90))
    rows = max(count for count in (3, 6, 9, 12, 18, 30, 45, 60, 90) if count <= fitting_rows)
    base = named_grid(f"{180 / rows:g}deg")
    assert isinstance(base, LatLon)

    def departure_on(target: LatLon) -> tuple[np.ndarray, str]:
        regridder = Regridder(stream.grid, means[0].isfinite().numpy(), target)
        return _departure(stream, array, np.where(regridder.wet_area > 0, regridder(means).numpy(), np.nan))

    zonal, origin = departure_on(LatLon(base.rows, LatLon.box(-90, 90, 0, 360).columns))
    equatorial, _ = departure_on(LatLon(LatLon.box(-5, 5, 0, 360).rows, base.columns))
    time = Coordinate("time", stream.bounds[-len(records) :].mean(1))
    lat = Coordinate("lat", base.rows.centres)
    lon = Coordinate("lon", base.columns.centres)
    scale = Scale(stream.attributes(array), "change")
    figure, (left, right) = charts.row(2, 4.2)
    charts.section(left, time, lat, zonal.T, scale, title="zonal mean", calendar=stream.run.calendar)
    charts.section(right, lon, time, equatorial, scale, title="5°S to 5°N", calendar=stream.run.calendar)
    return Picture.of(f"{title}: Hovmöller diagrams", f"The ensemble mean's departure from {origin}.", figure)


def _averaged(stream: StoredStream, array: str, title: str, when: str) -> Picture:
    """Returns a zonal mean or a section through time and, where it has levels, through depth."""
    grid = stream.grid
    assert isinstance(grid, LatLon)
    depth = stream.depth(array)
    calendar = stream.run.calendar
    scale = Scale(stream.attributes(array))
    means = np.stack([record[array].mean(0).numpy() for record in stream.maps([array], range(len(stream.bounds)))])
    time = Coordinate("time", stream.bounds.mean(1))

    figure, panels = charts.row(2 if depth else 1, 4.2)
    heading = f"at {depth[0]:g} m" if depth else ""
    if stream.settings["average"] == "lon":
        kind = "zonal mean"
        along = Coordinate("lat", grid.rows.centres)
        charts.section(panels[0], time, along, means[:, 0].T, scale, title=heading, calendar=calendar)
    else:
        kind = "section"
        along = Coordinate("lon", grid.columns.centres)
        charts.section(panels[0], along, time, means[:, 0], scale, title=heading, calendar=calendar)
    if depth:
        levels = Coordinate("depth", np.array(depth))
        charts.section(panels[1], along, levels, means[-1], scale, title=when[0].lower() + when[1:])
    return Picture.of(f"{title}: {kind}", "The ensemble mean.", figure)


def _records_in_words(stream: StoredStream) -> str:
    return f"{stream.settings['time'].capitalize()} every {stream.settings['every']}."


def _layered_index(stream: StoredStream, name: str) -> Picture:
    """Returns the ensemble mean of an index through time and depth."""
    attrs = stream.attributes(name)
    calendar = stream.run.calendar
    time = Coordinate("time", stream.bounds.mean(1))
    levels = Coordinate("depth", np.array(stream.depth(name)))
    mean = stream.index(name).mean(1)
    departure, origin = _departure(stream, name, mean)
    figure, (left, right) = charts.row(2)
    charts.section(left, time, levels, mean.T, Scale(attrs), title="ensemble mean", calendar=calendar)
    change = Scale(attrs, "change")
    charts.section(right, time, levels, departure.T, change, title=f"departure from {origin}", calendar=calendar)
    return Picture.of(attrs["long_name"], _records_in_words(stream), figure)


def _plumes(streams: Sequence[StoredStream], name: str, observed: Observed | None) -> Picture:
    """Returns the members of an index in every start, as values and as departures. Observations lie over the values."""
    last = streams[-1]
    attrs = last.attributes(name)
    scale = Scale(attrs)
    figure, panels = charts.row(2)
    for stream in streams:
        values = stream.index(name).astype(float)
        times = stream.bounds.mean(1)
        departures = values - values.mean(1, keepdims=True)
        of_mean, origin = _departure(stream, name, values.mean(1))
        if origin == _MEAN_YEAR:
            departures += of_mean[:, None]
        else:
            origin = "the ensemble mean"
        shown = {"value": scale.shown(values), f"departure from {origin}": Scale(attrs, "change").shown(departures)}
        for axes, (heading, members) in zip(panels, shown.items()):
            charts.plume(axes, times, members, labelled=stream is last)
            for member in members.T[: MOST_LINES // len(streams)]:
                axes.plot(times, member, color=INK, lw=0.4, alpha=0.25)
            axes.set(ylabel=scale.label, title=heading)
    for axes in panels:
        charts.label_dates(axes.xaxis, last.run.calendar, np.r_[streams[0].bounds.mean(1), last.bounds.mean(1)])
    caption = f"{_records_in_words(last)} Each thin line is a member."
    if observed:
        marker = "." if len(observed.times) < 100 else None
        line = observed.times, scale.shown(observed.values)
        panels[0].plot(*line, color="black", lw=1.2, marker=marker, ms=3, label="observed", zorder=4)
        caption += f" Observed: {observed.note}."
    charts.legend(figure, panels)
    return Picture.of(attrs["long_name"], caption, figure)
