"""The page of a comparison."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from esmdriver.analysis import tables
from esmdriver.analysis.report import charts
from esmdriver.analysis.report.maps import Panel, maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.clock import Calendar
from esmdriver.grids import cf
from esmdriver.grids.shapes import LatLon


def page(tree: xr.DataTree) -> Page:
    about = tree.attrs
    sections = {"The event": [_event(tree)]} if "probability" in tree else {}
    for name, node in tree.children.items():
        sections[f"Stream: {name}"] = list(_pictures(node.to_dataset(), about))
    return Page(
        about["title"],
        f"Paired differences, from {about['pairs']} {'pairs' if about['pairs'] > 1 else 'pair'} of runs",
        [*about["comment"].splitlines(), *about["notes"].splitlines()],
        tables.of_event(tree),
        tables.of_comparison(tree),
        sections,
        {"What differs between the namelists": about["changes"] or "Nothing that reaches the state."},
    )


def _event(tree: xr.DataTree) -> Picture:
    values, scale = tree.dataset.event_values, Scale(tree.dataset.event_values.attrs)
    figure, (axes,) = charts.row(1)
    shown, threshold = scale.shown(values.values), float(scale.shown(np.array(values.attrs["threshold"])))
    bins = np.histogram_bin_edges(shown, 24).tolist()
    for side, own, colour in zip(("first", "second"), shown, (INK, ACCENT)):
        axes.hist(own, bins, color=colour, alpha=0.6, label=tree.attrs[side])
    axes.axvline(threshold, color="black", ls="--", lw=1, label="threshold")
    axes.set(xlabel=scale.label, ylabel="members")
    charts.legend(figure, [axes])
    return Picture.of(values.attrs["long_name"], f"Each member's mean from {values.attrs['period']}.", figure)


def _pictures(group: xr.Dataset, about: dict) -> Iterator[Picture]:
    calendar, level = Calendar(group.time.calendar), f"{100 * about['level']:g}%"
    times = group.time.values + calendar.parse(group.time.units.partition(" since ")[2])
    for key, array in group.items():
        top = {dim: 0 for dim in array.dims if str(dim).startswith("depth")}
        title = array.long_name + "".join(f", at {float(array[dim][0]):g} m" for dim in top)
        if str(key).endswith("_map"):
            yield _map(group, array, top, title, about, calendar)
        elif str(key).endswith("_series"):
            for part in array.isel(top).transpose("region", ...) if "region" in array.dims else [array.isel(top)]:
                if part.isnull().all():
                    continue
                stats, scale, change = (
                    dict(zip(part.statistic.values, part.values)),
                    Scale(array.attrs),
                    Scale(array.attrs, "change"),
                )
                figure, (left, right) = charts.row(2)
                marker = "o" if len(times) < 3 else None
                for side, colour in (("first", INK), ("second", ACCENT)):
                    left.plot(times, scale.shown(stats[side]), color=colour, label=about[side], marker=marker)
                low, difference, high = (change.shown(stats[name]) for name in ("low", "difference", "high"))
                right.axhline(0, color="grey", lw=0.8)
                right.fill_between(times, low, high, color="black", alpha=0.2, lw=0, label=f"{level} interval")
                right.plot(times, difference, color="black", lw=1.2)
                right.plot(
                    times, np.where(stats["significant"] == 1, difference, np.nan), "ko", ms=3.5, label="significant"
                )
                for axes, heading in ((left, "ensemble means"), (right, "difference")):
                    axes.set(title=heading, ylabel=scale.label)
                    axes.grid(True)
                    charts.dated(axes.xaxis, calendar, times)
                charts.legend(figure, [left, right])
                region = (
                    f"The mean over the sea, in the region '{part.region.item()}'. " if "region" in array.dims else ""
                )
                count = array.attrs.get("samples", group.samples)
                yield Picture.of(title, f"{region}From {count} paired {'samples' if count > 1 else 'sample'}.", figure)


def _map(group: xr.Dataset, array: xr.DataArray, top: dict, title: str, about: dict, calendar: Calendar) -> Picture:
    caption, change = f"The mean from {group.period}.", Scale(array.attrs, "change")
    grid = cf.grid_from(group.crs.attrs if "crs" in group else None, lambda name: group[name].values)
    stats = {name: values.ravel() for name, values in zip(array.statistic.values, array.isel(top).values)}
    if isinstance(grid, LatLon) and 1 in grid.shape:
        along = ("lat", grid.lat) if grid.shape[1] == 1 else ("lon", grid.lon)
        figure, (axes,) = charts.row(1)
        if top:
            depth, values = array[next(iter(top))].values, array.sel(statistic="difference").values
            charts.section(
                axes, along, ("depth", depth), values.reshape(len(depth), -1), change, calendar, "difference"
            )
            return Picture.of(array.long_name, caption, figure)
        axes.fill_between(
            along[1], change.shown(stats["low"]), change.shown(stats["high"]), color="black", alpha=0.2, lw=0
        )
        axes.plot(along[1], change.shown(stats["difference"]), color="black")
        axes.set(
            xlabel={"lat": "degrees north", "lon": "degrees east"}[along[0]], ylabel=change.label, title="difference"
        )
        return Picture.of(title, caption, figure)
    tested = np.isfinite(stats["high"]).any()
    doubtful = tested & (stats["significant"] != 1) & (abs(stats["difference"]) > 0)
    panels = [Panel(about["title"], stats["difference"], change, doubtful)]
    if tested:
        half = (stats["high"] - stats["low"]) / 2
        panels.append(
            Panel(f"half the width of its {100 * about['level']:g}% interval", half, Scale(array.attrs, "spread"))
        )
        caption += f" Dots mark what is not significant at a false-discovery rate of {100 - 100 * about['level']:g}%."
    return Picture.of(title, caption, maps(grid, panels))
