"""The page of a run or a campaign."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import yaml

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.maps import Panel, maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import INK, Scale
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.clock import Duration
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import LatLon, named_grid
from esmdriver.rundir.results import Results

MOST_RECORDS = 480  # In a Hovmoller diagram that is drawn from whole maps.


def page(results: Results) -> Page:
    namelist, platform = results.namelist, results.provenance["legs"][-1]["platform"]
    runs, sections = results.runs, {}
    for name in results:
        streams = streams_with_records(results, name)
        sections[f"Stream: {name}"] = list(_pictures(streams)) if streams else []
    period, machine = namelist["run"], f"{platform['device']}, with esmdriver {platform['esmdriver']}"
    when = f"{period['start']} to {period['stop']}" if isinstance(period["start"], str) else f"{len(runs)} starts"
    notes = [] if results.finished else ["This run has not finished. Only its complete records are drawn."]
    notes += [f"{component}: {words}" for component, words in results.provenance["about"].items()]
    notes += (
        [f"It is a branch of {period['branch']['from']}, at {period['branch']['at']}."] if "branch" in period else []
    )
    return Page(
        results.directory.name,
        f"{namelist['ensemble']['members']} members, {when}, on {machine}",
        [*notes, *filter(None, [period.get("description")])],
        sections=sections,
        appendix={"Namelist": yaml.safe_dump(namelist, sort_keys=False, allow_unicode=True)},
    )


def _pictures(streams: Sequence[StoredStream]) -> Iterator[Picture]:
    """Maps are of a campaign's last start, and plumes of them all."""
    last, settings = streams[-1], streams[-1].settings
    begin, end = map(last.run.calendar.text, last.bounds[-1].tolist())
    when = f"{settings['time'].capitalize()} from {begin} to {end}" if begin != end else f"At {end}"
    when += f", of the start {last.attrs['start']}" * (len(streams) > 1)
    drawn = False
    for name in settings["variables"]:
        if not (array := last.members_or_mean(name) or (last.has(f"{name}_q50") and f"{name}_q50")):
            continue
        about, depth = last.attributes(array), last.depth(array)
        title = about["long_name"].split(", ensemble")[0]
        if settings.get("average"):
            yield _averaged(last, array, title, when)
            continue
        names = [array, *[f"{name}_std"] * (array != name and last.has(f"{name}_std"))]
        top = [values[:, 0] for values in next(last.maps(names, [len(last.bounds) - 1])).values()]
        spread = top[0].std(0) if len(top[0]) > 1 else top[1][0] if top[1:] else None
        panels = [
            Panel(
                "ensemble median" if array.endswith("_q50") else "ensemble mean", top[0].mean(0).numpy(), Scale(about)
            )
        ]
        panels += (
            []
            if spread is None
            else [Panel("ensemble spread (standard deviation)", spread.numpy(), Scale(about, "spread"))]
        )
        yield Picture.of(title, f"{when}{f', at {depth[0]:g} m' if depth else ''}.", maps(last.grid, panels))
        if not drawn and len(last.bounds) >= 6 and not Scale(about).icy and not settings.get("region"):
            drawn = True
            yield _hovmoller(last, array, title)
    for name in settings["indices"]:
        yield _index(streams, name)


def _departure(stream: StoredStream, values: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, str]:
    """From the mean of the same month, where there are two years of months or seasons."""
    every, calendar = Duration.parse(stream.settings["every"]), stream.run.calendar
    span = stream.bounds[-1, 1] - stream.bounds[0, 0]
    if not 0 < every.months < 12 or span < Duration(23).nominal:
        return values - values.mean(0), "the run's mean"
    months = np.array([calendar.month(time) % 12 for time in (stream.bounds[records].sum(1) // 2).tolist()])
    return values - np.stack([values[months == month].mean(0) for month in months]), "the run's mean year"


def _hovmoller(stream: StoredStream, array: str, title: str) -> Picture:
    records = np.arange(len(stream.bounds))[-MOST_RECORDS:]
    means = torch.stack([own[array][:, 0].mean(0) for own in stream.maps([array], records.tolist())])
    rows = int(np.clip(np.sqrt(stream.grid.cells / 3), 3, 90))
    base = named_grid(f"{180 / max(count for count in (3, 6, 9, 12, 18, 30, 45, 60, 90) if count <= rows):g}deg")
    assert isinstance(base, LatLon)
    figure, panels = charts.row(2, 4.2)
    time, scale = ("time", stream.bounds[records].mean(1)), Scale(stream.attributes(array), "change")
    targets = (
        LatLon(base.rows, LatLon.box(-90, 90, 0, 360).columns),
        LatLon(LatLon.box(-5, 5, 0, 360).rows, base.columns),
    )
    cuts = []
    for target in targets:
        regridder = Regridder(stream.grid, means[0].isfinite().numpy(), target)
        cuts.append(_departure(stream, np.where(regridder.wet_area > 0, regridder(means).numpy(), np.nan), records))
    charts.section(panels[0], time, ("lat", base.rows.centres), cuts[0][0].T, scale, stream.run.calendar, "zonal mean")
    charts.section(panels[1], ("lon", base.columns.centres), time, cuts[1][0], scale, stream.run.calendar, "5°S to 5°N")
    return Picture.of(f"{title}: Hovmöller diagrams", f"The ensemble mean's departure from {cuts[0][1]}.", figure)


def _averaged(stream: StoredStream, array: str, title: str, when: str) -> Picture:
    """A zonal mean or a section, through time and, where it has levels, through depth."""
    grid, depth, calendar, scale = (
        stream.grid,
        stream.depth(array),
        stream.run.calendar,
        Scale(stream.attributes(array)),
    )
    assert isinstance(grid, LatLon)
    means = np.stack([own[array].mean(0).numpy() for own in stream.maps([array], range(len(stream.bounds)))])
    time, zonal = ("time", stream.bounds.mean(1)), stream.settings["average"] == "lon"
    along = ("lat", grid.rows.centres) if zonal else ("lon", grid.columns.centres)
    figure, panels = charts.row(1 + bool(depth), 4.2)
    heading = f"at {depth[0]:g} m" if depth else ""
    if zonal:
        charts.section(panels[0], time, along, means[:, 0].T, scale, calendar, heading)
    else:
        charts.section(panels[0], along, time, means[:, 0], scale, calendar, heading)
    if depth:
        charts.section(
            panels[1], along, ("depth", np.array(depth)), means[-1], scale, calendar, when[0].lower() + when[1:]
        )
    return Picture.of(f"{title}: {'zonal mean' if zonal else 'section'}", "The ensemble mean.", figure)


def _index(streams: Sequence[StoredStream], name: str) -> Picture:
    last, calendar = streams[-1], streams[-1].run.calendar
    about, depth, times = last.attributes(name), last.depth(name), last.bounds.mean(1)
    caption, scale, change = (
        f"{last.settings['time'].capitalize()} every {last.settings['every']}.",
        Scale(about),
        Scale(about, "change"),
    )
    figure, panels = charts.row(2)
    records = np.arange(len(times))
    if depth:
        mean, levels = last.index(name).mean(1), ("depth", np.array(depth))
        departure, origin = _departure(last, mean, records)
        charts.section(panels[0], ("time", times), levels, mean.T, scale, calendar, "ensemble mean")
        charts.section(panels[1], ("time", times), levels, departure.T, change, calendar, f"departure from {origin}")
        return Picture.of(about["long_name"], caption, figure)
    for stream in streams:
        values, own = stream.index(name).astype(float), stream.bounds.mean(1)
        departure, origin = _departure(stream, values.mean(1), np.arange(len(own)))
        seasonal = origin.endswith("year")
        rest = values - values.mean(1, keepdims=True) + seasonal * departure[:, None]
        headings = "value", f"departure from {origin if seasonal else 'the ensemble mean'}"
        for axes, series, heading in zip(panels, (scale.shown(values), change.shown(rest)), headings):
            charts.plume(axes, own, series, stream is last)
            for member in series.T[: 50 // len(streams)]:
                axes.plot(own, member, color=INK, lw=0.4, alpha=0.25)
            axes.set(ylabel=scale.label, title=heading)
    for axes in panels:
        charts.dated(axes.xaxis, calendar, np.r_[streams[0].bounds.mean(1), times])
    charts.legend(figure, panels)
    return Picture.of(about["long_name"], f"{caption} Each thin line is a member.", figure)
