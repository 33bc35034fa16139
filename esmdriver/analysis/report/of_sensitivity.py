"""The pictures of `sensitivity.nc`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from esmdriver.analysis.report import charts
from esmdriver.analysis.report.maps import Panel, maps, small_maps
from esmdriver.analysis.report.page import Page, Picture
from esmdriver.analysis.report.scales import ACCENT, Scale
from esmdriver.clock import DAY, Calendar
from esmdriver.grids import cf
from esmdriver.grids.shapes import EARTH_RADIUS, Grid

PARTS = 3  # Of the time up to the period's end, each with a map.
MILLION_KM2 = 1e12 / EARTH_RADIUS**2  # On the unit sphere.

Attributes = Mapping[Any, Any]  # Those of the file's root.


def page(path: Path) -> Page:
    """Returns pictures of the derivatives with respect to each model's imports and initial fields."""
    with ExitStack() as stack:
        groups = xr.open_groups(path, decode_times=False, decode_timedelta=False)
        models = [stack.enter_context(group) for group in groups.values()]
        attrs = groups["/"].attrs
        subject = f"Sensitivity of {attrs['index']}, from {attrs['period']}"
        sections = {f"{subject}, to what {model.component} receives": list(_pictures(model, attrs)) for model in models}
        value = f"{attrs['index_value']:.6g} {attrs['index_units']}"
        return Page(
            name=f"Sensitivity of {attrs['index']} in {attrs['title']}",
            subtitle=f"The ensemble mean from {attrs['period']} is {value}",
            notes=[f"{model.component}: {model.comment}" for model in models],
            sections={heading: pictures for heading, pictures in sections.items() if pictures},
            appendix={"Namelist": attrs["namelist"]},
        )


def _pictures(model: xr.Dataset, attrs: Attributes) -> Iterator[Picture]:
    grid = cf.grid_from(model.crs.attrs if "crs" in model else None, lambda name: model[name].values)
    for array in model.data_vars.values():
        if "field_units" not in array.attrs:
            continue
        if str(array.dims[0]).startswith("time"):
            yield from _of_import(model, array, grid, attrs)
        else:
            by_cell = _over_levels(array.values, grid)
            caption = _caption(array, attrs, np.nansum(by_cell), "at the start")
            yield Picture.of(array.long_name, caption, maps(grid, [_panel("", by_cell, array, grid, attrs)]))


def _of_import(model: xr.Dataset, array: xr.DataArray, grid: Grid, attrs: Attributes) -> Iterator[Picture]:
    """Yields the derivatives' sums over the cells, and their maps over some parts of the time."""
    time = model[array.dims[0]]
    calendar = Calendar(time.calendar)
    origin = calendar.parse(time.units.partition(" since ")[2])
    times = origin + time.values
    edges = origin + (model[time.bounds].values if "bounds" in time.attrs else np.c_[time.values, time.values])

    parts = []
    totals = []
    for records in np.array_split(np.arange(len(times)), min(PARTS, len(times))):
        by_cell = np.zeros(grid.cells)
        for record in records:
            values = _over_levels(array[record].values, grid)
            totals.append(np.nansum(values))
            by_cell += values
        dates = f"{calendar.text(int(edges[records[0], 0]))} to {calendar.text(int(edges[records[-1], 1]))}"
        parts.append((dates, by_cell))

    whole = np.sum([by_cell for _, by_cell in parts], 0)
    caption = _caption(array, attrs, float(np.sum(totals)), "at all times")
    yield Picture.of(array.long_name, caption, maps(grid, [_panel("", whole, array, grid, attrs)]))
    if len(parts) > 1:
        panels = [(grid, _panel(dates, by_cell, array, grid, attrs)) for dates, by_cell in parts]
        yield Picture.of(
            f"{array.long_name}, in parts of the time",
            "The same, for a change that lasts only so long.",
            small_maps(panels),
        )

        figure, (axes,) = charts.row(1)
        axes.plot(times, np.array(totals) / np.gradient(times) * DAY, color=ACCENT)
        axes.axhline(0, color="grey", lw=0.8)
        axes.set(ylabel=_per_unit(array, attrs))
        axes.grid(True)
        charts.label_dates(axes.xaxis, calendar, times)
        yield Picture.of(
            f"{array.long_name}, by date", "The response to a change in every cell that lasts one day.", figure
        )


def _over_levels(values: np.ndarray, grid: Grid) -> np.ndarray:
    """Returns one record's sum over its levels. It is NaN only where they all are."""
    levels = values.reshape(-1, grid.cells).astype(float)
    return np.where(np.isnan(levels).all(0), np.nan, np.nansum(levels, 0))


def _per_unit(array: xr.DataArray, attrs: Attributes) -> str:
    index_units, field_units = (Scale({"units": units}).symbol for units in (attrs["index_units"], array.field_units))
    return f"{index_units or '1'} per {field_units}" if field_units else index_units


def _panel(title: str, by_cell: np.ndarray, array: xr.DataArray, grid: Grid, attrs: Attributes) -> Panel:
    """Cells differ in size, so a map shows the derivative for a fixed area."""
    label = f"{_per_unit(array, attrs)}, over a million km²"
    return Panel(title, by_cell / grid.area * MILLION_KM2, Scale({"units": label}, "response"))


def _caption(array: xr.DataArray, attrs: Attributes, total: float, when: str) -> str:
    unit = "1" if array.field_units == "1" else f"1 {array.field_units}"
    levels = " and level" if any(str(dim).startswith("depth") for dim in array.dims) else ""
    change = f"{total:+.3g} {attrs['index_units']}"
    return f"Adding {unit} in every cell{levels} {when} changes {attrs['index']} by {change}, to first order."
