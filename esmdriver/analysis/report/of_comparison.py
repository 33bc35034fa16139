"""The page of a comparison."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.maps import Panel, maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.clock import Calendar
from esmdriver.grids import cf
from esmdriver.grids.shapes import Grid, LatLon

Attributes = Mapping[Any, Any]  # Those of the comparison's root.

_SIDES = {"first": INK, "second": ACCENT}


def page(tree: xr.DataTree) -> Page:
    """Returns the table of a comparison, its event, and a picture of each map and series."""
    attrs = tree.attrs
    sections = {}
    if "probability" in tree:
        sections["The event"] = [_event(tree)]
    for name, node in tree.children.items():
        sections[f"Stream: {name}"] = list(_pictures(node.to_dataset(), attrs))
    return Page(
        name=attrs["title"],
        subtitle=f"Paired differences, from {attrs['pairs']} {'pairs' if attrs['pairs'] > 1 else 'pair'} of runs",
        notes=[*attrs["comment"].splitlines(), *attrs["notes"].splitlines()],
        finding=tables.of_event(tree),
        table=tables.of_comparison(tree),
        sections=sections,
        appendix={"What differs between the namelists": attrs["changes"] or "Nothing that reaches the state."},
    )


def _event(tree: xr.DataTree) -> Picture:
    values = tree.dataset.event_values
    scale = Scale(values.attrs)
    shown = scale.shown(values.values)
    threshold = float(scale.shown(np.array(values.attrs["threshold"])))
    bins = np.histogram_bin_edges(shown, 24).tolist()
    figure, (axes,) = charts.row(1)
    for (side, colour), members in zip(_SIDES.items(), shown):
        axes.hist(members, bins, color=colour, alpha=0.6, label=tree.attrs[side])
    axes.axvline(threshold, color="black", ls="--", lw=1, label="threshold")
    axes.set(xlabel=scale.label, ylabel="members")
    charts.legend(figure, [axes])
    return Picture.of(values.attrs["long_name"], f"Each member's mean from {values.attrs['period']}.", figure)


def _pictures(group: xr.Dataset, attrs: Attributes) -> Iterator[Picture]:
    for key, array in group.items():
        if str(key).endswith("_map"):
            yield _of_map(group, array, attrs)
        elif str(key).endswith("_series"):
            top, title = _top_level(array)
            regions = top.transpose("region", ...) if "region" in top.dims else [top]
            yield from (_series(group, series, title, attrs) for series in regions if series.notnull().any())


def _depth_axis(array: xr.DataArray) -> str | None:
    return next((str(dim) for dim in array.dims if str(dim).startswith("depth")), None)


def _top_level(array: xr.DataArray) -> tuple[xr.DataArray, str]:
    """Returns an array at its first level, if it has any, and its title."""
    axis = _depth_axis(array)
    if axis is None:
        return array, array.long_name
    return array.isel({axis: 0}), f"{array.long_name}, at {float(array[axis][0]):g} m"


def _by_statistic(array: xr.DataArray) -> dict[str, np.ndarray]:
    return {name: values.ravel() for name, values in zip(array.statistic.values, array.values)}


def _series(group: xr.Dataset, series: xr.DataArray, title: str, attrs: Attributes) -> Picture:
    calendar = Calendar(group.time.calendar)
    times = group.time.values + calendar.parse(group.time.units.partition(" since ")[2])
    statistics = _by_statistic(series)
    scale = Scale(series.attrs)
    figure, (left, right) = charts.row(2)

    marker = "o" if len(times) < 3 else None
    for side, colour in _SIDES.items():
        left.plot(times, scale.shown(statistics[side]), color=colour, label=attrs[side], marker=marker)

    change = Scale(series.attrs, "change")
    low, difference, high = (change.shown(statistics[name]) for name in ("low", "difference", "high"))
    right.axhline(0, color="grey", lw=0.8)
    right.fill_between(times, low, high, color="black", alpha=0.2, lw=0, label=f"{100 * attrs['level']:g}% interval")
    right.plot(times, difference, color="black", lw=1.2)
    right.plot(times, np.where(statistics["significant"] == 1, difference, np.nan), "ko", ms=3.5, label="significant")

    for axes, heading in ((left, "ensemble means"), (right, "difference")):
        axes.set(title=heading, ylabel=scale.label)
        axes.grid(True)
        charts.label_dates(axes.xaxis, calendar, times)
    charts.legend(figure, [left, right])
    count = series.attrs.get("samples", group.samples)
    caption = f"From {count} paired {'samples' if count > 1 else 'sample'}."
    if "region" in series.coords:
        caption = f"The mean over the sea, in the region '{series.region.item()}'. {caption}"
    return Picture.of(title, caption, figure)


def _of_map(group: xr.Dataset, array: xr.DataArray, attrs: Attributes) -> Picture:
    caption = f"The mean from {group.period}."
    grid = cf.grid_from(group.crs.attrs if "crs" in group else None, lambda name: group[name].values)
    if not isinstance(grid, LatLon) or 1 not in grid.shape:
        return _map(grid, array, caption, attrs)
    along = Coordinate("lat", grid.lat) if grid.shape[1] == 1 else Coordinate("lon", grid.lon)
    if axis := _depth_axis(array):
        return _section(along, Coordinate("depth", array[axis].values), array, caption)
    return _profile(along, array, caption)


def _section(along: Coordinate, depth: Coordinate, array: xr.DataArray, caption: str) -> Picture:
    """Returns the difference of a zonal mean or a section that has levels."""
    figure, (axes,) = charts.row(1)
    values = array.sel(statistic="difference").values.reshape(len(depth.values), -1)
    charts.section(axes, along, depth, values, Scale(array.attrs, "change"), title="difference")
    return Picture.of(array.long_name, caption, figure)


def _profile(along: Coordinate, array: xr.DataArray, caption: str) -> Picture:
    """Returns the difference of a zonal mean or a section that has no levels."""
    change = Scale(array.attrs, "change")
    shown = {name: change.shown(values) for name, values in _by_statistic(array).items()}
    figure, (axes,) = charts.row(1)
    axes.fill_between(along.values, shown["low"], shown["high"], color="black", alpha=0.2, lw=0)
    axes.plot(along.values, shown["difference"], color="black")
    axes.set(xlabel="degrees north" if along.name == "lat" else "degrees east", ylabel=change.label, title="difference")
    return Picture.of(array.long_name, caption, figure)


def _map(grid: Grid, array: xr.DataArray, caption: str, attrs: Attributes) -> Picture:
    top, title = _top_level(array)
    statistics = _by_statistic(top)
    difference = statistics["difference"]
    has_intervals = np.isfinite(statistics["high"]).any()
    not_significant = has_intervals & (statistics["significant"] != 1) & (abs(difference) > 0)
    panels = [Panel(attrs["title"], difference, Scale(array.attrs, "change"), stippled=not_significant)]
    if has_intervals:
        percent = 100 * attrs["level"]
        half_width = (statistics["high"] - statistics["low"]) / 2
        panels.append(Panel(f"half the width of its {percent:g}% interval", half_width, Scale(array.attrs, "spread")))
        caption += f" Dots mark what is not significant at a false-discovery rate of {100 - percent:g}%."
    return Picture.of(title, caption, maps(grid, panels))
