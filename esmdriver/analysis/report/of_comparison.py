"""The page of a comparison."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts, of_sweep
from esmdriver.analysis.report.charts import Coordinate
from esmdriver.analysis.report.maps import Panel, maps, small_maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.clock import Calendar
from esmdriver.grids import cf
from esmdriver.grids.shapes import Grid, LatLon
from esmdriver.rundir.joining import AXES, each_point, in_words

Attributes = Mapping[Any, Any]  # Those of the comparison's root.

_SIDES = {"first": INK, "second": ACCENT}


def page(tree: xr.DataTree) -> Page:
    """Returns the table of a comparison, its event, and a picture of each map and series."""
    attrs = tree.attrs
    sections = {}
    is_sweep = AXES in attrs
    if "probability" in tree and not is_sweep:
        sections["The event"] = [_event(tree)]
    for name, node in tree.children.items():
        sections[f"Stream: {name}"] = list((_pictures_of_sweep if is_sweep else _pictures)(node.to_dataset(), attrs))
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


def _pictures_of_sweep(group: xr.Dataset, attrs: Attributes) -> Iterator[Picture]:
    """Yields each mean's response along the sweep's axes, and then the points' series and maps side by side."""
    period = f"from {group.period}" if "period" in group.attrs else "over each point's records"
    interval = f"{100 * attrs['level']:g}% interval"
    for name, mean in tables.means_in(group):
        caption = f"The difference in the mean {period}, with its {interval}."
        yield of_sweep.response(mean, attrs[AXES].split(), f"{mean.long_name} ({name}): the response", caption)
    for key, array in group.items():
        if str(key).endswith("_series"):
            yield _series_of_sweep(group, str(key), interval)
        elif str(key).endswith("_map") and 1 not in _grid_of(group).shape:
            chosen, left_out = of_sweep.some_of(list(each_point(group)))
            panels = [
                _difference_panel(in_words(point), _top_level(part[key])[0], "response") for point, part in chosen
            ]
            caption = f"The difference in the mean {period}. Dots mark what is not significant.{left_out}"
            yield Picture.of(_top_level(array)[1], caption, small_maps([(_grid_of(group), panel) for panel in panels]))


def _series_of_sweep(group: xr.Dataset, key: str, interval: str) -> Picture:
    points = list(each_point(group))
    array = group[key]
    scale = Scale(array.attrs, "change")
    figure, (axes,) = charts.row(1, 3.8)
    for (_, part), style in zip(points, of_sweep.line_styles([point for point, _ in points])):
        statistics = _by_statistic(_top_level(part[key])[0].isel(region=0, missing_dims="ignore"))
        low, difference, high = (scale.shown(statistics[name]) for name in ("low", "difference", "high"))
        axes.fill_between(_times(group), low, high, color=style["color"], alpha=0.2, lw=0)
        axes.plot(_times(group), difference, marker="o" if len(difference) < 3 else None, **style)
    axes.axhline(0, color="grey", lw=0.8)
    axes.set(ylabel=scale.label)
    axes.grid(True)
    axes.legend(fontsize=8.5, loc="center left", bbox_to_anchor=(1, 0.5))
    _label_times(axes, group)
    region = f", in the region '{array.region.values[0]}'" if "region" in array.dims else ""
    return Picture.of(_top_level(array)[1], f"Each point's difference, with its {interval}{region}.", figure)


def _times(group: xr.Dataset) -> np.ndarray:
    """Returns the records' times in seconds or, for campaigns, their leads in days."""
    if "lead_time" in group.dims:
        return group.lead_time.values
    return group.time.values + Calendar(group.time.calendar).parse(group.time.units.partition(" since ")[2])


def _label_times(axes: Axes, group: xr.Dataset) -> None:
    if "lead_time" in group.dims:
        axes.set_xlabel("lead (days)")
    else:
        charts.label_dates(axes.xaxis, Calendar(group.time.calendar), _times(group))


def _grid_of(group: xr.Dataset) -> Grid:
    return cf.grid_from(group.crs.attrs if "crs" in group else None, lambda name: group[name].values)


def _difference_panel(title: str, array: xr.DataArray, kind: Literal["change", "response"]) -> Panel:
    statistics = _by_statistic(array)
    difference = statistics["difference"]
    has_intervals = np.isfinite(statistics["high"]).any()
    not_significant = has_intervals & (statistics["significant"] != 1) & (abs(difference) > 0)
    return Panel(title, difference, Scale(array.attrs, kind), stippled=not_significant)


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
    times = _times(group)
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
        _label_times(axes, group)
    charts.legend(figure, [left, right])
    count = series.attrs.get("samples", group.samples)
    caption = f"From {count} paired {'samples' if count > 1 else 'sample'}."
    if "region" in series.coords:
        caption = f"The mean over the sea, in the region '{series.region.item()}'. {caption}"
    return Picture.of(title, caption, figure)


def _of_map(group: xr.Dataset, array: xr.DataArray, attrs: Attributes) -> Picture:
    caption = f"The mean from {group.period}."
    grid = _grid_of(group)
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
    panels = [_difference_panel(attrs["title"], top, "change")]
    if np.isfinite(statistics["high"]).any():
        percent = 100 * attrs["level"]
        half_width = (statistics["high"] - statistics["low"]) / 2
        panels.append(Panel(f"half the width of its {percent:g}% interval", half_width, Scale(array.attrs, "spread")))
        caption += f" Dots mark what is not significant at a false-discovery rate of {100 - percent:g}%."
    return Picture.of(title, caption, maps(grid, panels))
