"""The pictures of a sweep: of its runs, of their differences from a control, and of their scores."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
import yaml
from matplotlib import colormaps
from matplotlib.axes import Axes

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.maps import Panel, small_maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import Scale
from esmdriver.analysis.stored import StoredStream, streams_with_records
from esmdriver.namelist.points import coordinate_of, points_of
from esmdriver.rundir.joining import each_point, in_words, label_text
from esmdriver.rundir.results import Sweep

MOST_MAPS = 12
MOST_LABELS = 12  # In a legend.


def colours(count: int, are_ordered: bool) -> list[tuple[float, ...]]:
    """Returns a colour for each of some lines: along a scale if their labels are numbers, and else distinct ones."""
    if are_ordered or count > 10:
        return [colormaps["viridis"](share) for share in np.linspace(0.05, 0.85, count)]
    return [colormaps["tab10"](number) for number in range(count)]


def line_styles(points: Sequence[Mapping[str, str]]) -> list[dict]:
    """Returns the colour and the label of each point's line. A long legend names only some of them."""
    labels = [label for point in points for label in point.values()]
    are_ordered = len(labels) == len(points) and not isinstance(coordinate_of(labels)[0], str)
    every = -(-len(points) // MOST_LABELS)
    return [
        {"color": colour, "label": in_words(point) if number % every == 0 and point else None}
        for number, (point, colour) in enumerate(zip(points, colours(len(points), are_ordered)))
    ]


def some_of(items: Sequence) -> tuple[list, str]:
    """Returns as many items as fit in a picture of maps, and a sentence to add if some are left out."""
    if len(items) <= MOST_MAPS:
        return list(items), ""
    chosen = np.linspace(0, len(items) - 1, MOST_MAPS).round().astype(int)
    return [items[k] for k in chosen], f" These are {MOST_MAPS} of the {len(items)} points."


def page(sweep: Sweep) -> Page:
    """Returns each index and the last maps of every point, side by side."""
    sweep.require_every_start()
    labels = points_of(sweep.labels)
    sections = {}
    for name in sweep:
        found = {point: streams_with_records(results, name) for point, results in sweep.points.items()}
        points = [(labels[point], streams) for point, streams in found.items() if streams]
        sections[f"Stream: {name}"] = list(_pictures(points)) if points else []

    notes = [] if sweep.finished else ["This sweep has not finished. Only its complete records are drawn."]
    about = (item for results in sweep.points.values() for item in results.provenance["about"].items())
    notes += [f"{component}: {words}" for component, words in dict.fromkeys(about)]
    keys = ", ".join(f"{axis} ({own['key']})" for axis, own in sweep.namelist["sweep"].items())
    return Page(
        name=sweep.directory.name,
        subtitle=f"A sweep of {len(labels)} points, over {keys}",
        notes=notes,
        sections=sections,
        appendix={"Namelist": yaml.safe_dump(sweep.namelist, sort_keys=False, allow_unicode=True)},
    )


def _pictures(points: Sequence[tuple[Mapping[str, str], Sequence[StoredStream]]]) -> Iterator[Picture]:
    _, (first, *_) = points[0]
    for name in first.settings["variables"]:
        array = first.members_or_mean(name)
        if array and not first.settings.get("average"):
            yield _last_maps([(point, streams[-1]) for point, streams in points if streams[-1].has(array)], array)
    for name in first.settings["indices"]:
        yield _index([(point, streams) for point, streams in points if streams[0].has(name)], name)


def _last_maps(points: Sequence[tuple[Mapping[str, str], StoredStream]], array: str) -> Picture:
    chosen, left_out = some_of(points)
    _, first = chosen[0]
    attrs = first.attributes(array)
    panels = []
    for point, stream in chosen:
        values = next(stream.maps([array], [len(stream.bounds) - 1]))[array][:, 0].mean(0)
        panels.append((stream.grid, Panel(in_words(point), values.numpy(), Scale(attrs))))
    title, _, _ = attrs["long_name"].partition(", ensemble")
    level = " at the top level" if first.depth(array) else ""
    caption = f"The ensemble mean{level}, in the record that ends at {first.run.calendar.text(first.end)}.{left_out}"
    return Picture.of(title, caption, small_maps(panels))


def _index(points: Sequence[tuple[Mapping[str, str], Sequence[StoredStream]]], name: str) -> Picture:
    """Returns each point's ensemble mean, and its departure from the mean of all points."""
    _, (first, *_) = points[0]
    attrs = first.attributes(name)
    figure, (left, right) = charts.row(2, 3.6)
    series = {}
    for number, (_, streams) in enumerate(points):
        for stream in streams:
            values = stream.index(name).astype(float)
            series[number, stream.start] = stream.bounds.mean(1), values.reshape(*values.shape[:2], -1)[..., 0]

    styles = line_styles([point for point, _ in points])
    for (number, start), (times, members) in series.items():
        means = [own.mean(1) for (_, other), (_, own) in series.items() if other == start]
        shared = min(map(len, means))
        departures = members[:shared] - np.mean([mean[:shared] for mean in means], 0)[:, None]
        _band(left, times, Scale(attrs).shown(members), styles[number])
        _band(right, times[:shared], Scale(attrs, "change").shown(departures), styles[number])
    for axes, heading in ((left, "value"), (right, "departure from the mean of all points")):
        axes.set(title=heading, ylabel=Scale(attrs).label)
        axes.grid(True)
        charts.label_dates(axes.xaxis, first.run.calendar, np.concatenate([times for times, _ in series.values()]))
    charts.legend(figure, [left])
    return Picture.of(attrs["long_name"], "Each point's ensemble mean, with 10 to 90% of its members shaded.", figure)


def _band(axes: Axes, times: np.ndarray, members: np.ndarray, style: dict) -> None:
    low, high = np.percentile(members, (10, 90), axis=1)
    axes.fill_between(times, low, high, color=style["color"], alpha=0.15, lw=0)
    axes.plot(times, members.mean(1), marker="o" if len(times) < 3 else None, lw=1.4, **style)


def response(mean: xr.DataArray, axis_names: Sequence[str], title: str, caption: str) -> Picture:
    """Returns a difference and its interval along each of a sweep's axes. The other axes make the lines."""
    scale = Scale(mean.attrs, "change")
    figure, panels = charts.row(len(axis_names), 3.8)
    for axes, axis in zip(panels, axis_names):
        others = [other for other in axis_names if other != axis]
        is_numeric = mean[axis].dtype.kind in "if"
        ordered = mean.sortby(axis) if is_numeric else mean
        lines = list(each_point(ordered.to_dataset(name="mean").assign_attrs(sweep_axes=" ".join(others))))
        places = ordered[axis].values if is_numeric else np.arange(mean.sizes[axis])
        for (_, line), style in zip(lines, line_styles([point for point, _ in lines])):
            low, value, high = (
                scale.shown(line["mean"].sel(statistic=name).values) for name in ("low", "difference", "high")
            )
            errors = np.nan_to_num([value - low, high - value]).clip(0)
            axes.errorbar(places, value, errors, fmt="o-" if is_numeric else "o", ms=4, capsize=3, **style)
        if not is_numeric:
            axes.set_xticks(places, [label_text(label) for label in ordered[axis].values.tolist()])
            axes.set_xlim(-0.5, len(places) - 0.5)
        axes.axhline(0, color="grey", lw=0.8)
        axes.set(xlabel=axis, ylabel=f"difference ({scale.label})" if scale.label else "difference")
        axes.grid(True)
        if others:
            axes.legend(fontsize=8.5, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return Picture.of(title, caption, figure)
