"""The parts of a report's line charts and sections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from esmdriver.analysis.report.maps import latitude_label, longitude_label
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.clock import DAY, Calendar, Duration, Schedule

_TICK_SPACINGS = [
    *(Duration(seconds=days * DAY) for days in (1, 2, 5, 10, 20)),
    *(Duration(months) for months in (1, 2, 3, 6, 12, 24, 60, 120, 600, 2400)),
]
_MILLENNIUM = Duration(12_000)


class Coordinate(NamedTuple):
    """One axis of a section."""

    name: str  # `time`, `lat`, `lon`, `depth`, or any label.
    values: np.ndarray


def row(count: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """Returns a figure with panels side by side."""
    figure = Figure((min(11.2, 6.5 * count), height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def label_dates(axis: Axis, calendar: Calendar, times: np.ndarray) -> None:
    """Labels an axis of seconds with a few round dates, on any calendar."""
    first = int(times.min())
    last = int(times.max())
    every = next((step for step in _TICK_SPACINGS if last - first < _most_ticks(step) * step.nominal), _MILLENNIUM)
    if every.months:
        origin = calendar.month_start(calendar.month(first) // every.months * every.months)
        form = "YYYY" if every.months >= 12 else "YYYY-MM"
    else:
        origin = first // DAY * DAY
        form = "YYYY-MM-DD"
    schedule = Schedule(calendar, origin, every)
    ticks = [tick for tick in map(schedule.tick, range(schedule.index(last) + 1)) if tick >= first] or [first]
    axis.set_ticks(ticks, [calendar.text(tick)[: len(form)] for tick in ticks], fontsize=9.5)


def _most_ticks(spacing: Duration) -> float:
    """Returns how many labels fit on an axis. Those of years are the shortest."""
    if spacing.months >= 12:
        return 6
    return 5 if spacing.months else 3.5


def plume(axes: Axes, times: np.ndarray, members: np.ndarray, labelled: bool = True) -> None:
    """Draws the mean and the range from 10 to 90% of `(time, member)`."""
    low, high = np.percentile(members, (10, 90), axis=1)
    axes.fill_between(times, low, high, color=INK, alpha=0.25, lw=0, label="10 to 90% of members" if labelled else None)
    marker = "o" if len(times) < 3 else None
    label = "ensemble mean" if labelled else None
    axes.plot(times, members.mean(1), color=ACCENT, lw=1.5, label=label, marker=marker, zorder=3)
    axes.grid(True)


def section(
    axes: Axes,
    x: Coordinate,
    y: Coordinate,
    values: np.ndarray,
    scale: Scale,
    *,
    title: str,
    calendar: Calendar | None = None,
) -> None:
    """Draws `(y, x)` in colours. An axis of time needs the calendar."""
    shown = scale.shown(values)
    places = x.values
    if x.name == "lon":  # A section may cross longitude 0.
        gaps = np.diff(np.r_[places, places[0] + 360])
        shift = -(int(gaps.argmax()) + 1) if gaps.max() > 1.5 * gaps.min() else 0
        places = np.unwrap(np.roll(places, shift), period=360)
        shown = np.roll(shown, shift, 1)
    colours, low, high = scale.colours(shown)
    mesh = axes.pcolormesh(places, y.values, shown, cmap=colours, vmin=low, vmax=high, shading="nearest")
    axes.set(facecolor="#cdc8bc", title=title)
    axes.figure.colorbar(mesh, ax=axes, label=scale.label, aspect=25)
    for axis, coordinate in ((axes.xaxis, x), (axes.yaxis, y)):
        if calendar and coordinate.name == "time":
            label_dates(axis, calendar, coordinate.values)
        elif coordinate.name == "depth":
            axes.set(ylabel="depth (m)", ylim=(axes.get_ylim()[1], 0))
        elif coordinate.name in ("lat", "lon"):
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 3, 6, 10]))
            axis.set_major_formatter(latitude_label if coordinate.name == "lat" else longitude_label)
        else:
            axis.set_label_text(coordinate.name)


def legend(figure: Figure, panels: Sequence[Axes]) -> None:
    """Adds one legend above the panels, with each label once."""
    entries = {label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(
        entries.values(), entries, loc="outside upper right", ncols=min(max(len(entries), 1), 5), fontsize=9.5
    )
