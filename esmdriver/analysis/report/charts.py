"""Series and sections."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from esmdriver.analysis.report.maps import latitude, longitude
from esmdriver.analysis.report.scales import ACCENT, INK, Scale
from esmdriver.clock import DAY, Calendar, Duration, Schedule

Coordinate = tuple[str, np.ndarray]  # `time`, `lat`, `lon` or `depth`, and its values.


def row(count: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    figure = Figure((min(11.2, 6.5 * count), height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def dated(axis: Axis, calendar: Calendar, times: np.ndarray) -> None:
    """Labels an axis of seconds with a few round dates, on any calendar."""
    first, last = int(times.min()), int(times.max())
    steps = [Duration(seconds=n * DAY) for n in (1, 2, 5, 10, 20)] + [
        Duration(n) for n in (1, 2, 3, 6, 12, 24, 60, 120, 600, 2400)
    ]
    every = next(
        (
            step
            for step in steps
            if last - first < (6 if step.months >= 12 else 5 if step.months else 3.5) * step.nominal
        ),
        Duration(12_000),
    )
    origin = (
        calendar.month_start(calendar.month(first) // every.months * every.months)
        if every.months
        else first // DAY * DAY
    )
    schedule = Schedule(calendar, origin, every)
    ticks = [tick for k in range(schedule.index(last) + 1) if (tick := schedule.tick(k)) >= first] or [first]
    axis.set_ticks(
        ticks,
        [calendar.text(tick)[: 4 if every.months >= 12 else 7 if every.months else 10] for tick in ticks],
        fontsize=9.5,
    )


def plume(axes: Axes, times: np.ndarray, members: np.ndarray, labelled: bool = True) -> None:
    """`members` is `(time, member)`."""
    marker = "o" if len(times) < 3 else None
    names = ("10 to 90% of members", "ensemble mean") if labelled else (None, None)
    axes.fill_between(times, *np.percentile(members, (10, 90), axis=1), color=INK, alpha=0.25, lw=0, label=names[0])
    axes.plot(times, members.mean(1), color=ACCENT, lw=1.5, label=names[1], marker=marker, zorder=3)
    axes.grid(True)


def section(
    axes: Axes, x: Coordinate, y: Coordinate, values: np.ndarray, scale: Scale, calendar: Calendar | None, title: str
) -> None:
    """`values` is `(y, x)`. An axis of time needs the calendar."""
    shown, places = scale.shown(values), x[1]
    if x[0] == "lon":  # A section may cross longitude 0.
        gaps = np.diff(np.r_[places, places[0] + 360])
        turn = -(int(gaps.argmax()) + 1) if gaps.max() > 1.5 * gaps.min() else 0
        places, shown = np.unwrap(np.roll(places, turn), period=360), np.roll(shown, turn, 1)
    colours, low, high = scale.colours(shown)
    mesh = axes.pcolormesh(places, y[1], shown, cmap=colours, vmin=low, vmax=high, shading="nearest")
    axes.set(facecolor="#cdc8bc", title=title)
    axes.figure.colorbar(mesh, ax=axes, label=scale.label, aspect=25)
    for axis, (name, at) in ((axes.xaxis, x), (axes.yaxis, y)):
        if calendar and name == "time":
            dated(axis, calendar, at)
        elif name == "depth":
            axes.set(ylabel="depth (m)", ylim=(axes.get_ylim()[1], 0))
        elif name not in ("lat", "lon"):
            axis.set_label_text(name)
        else:
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 3, 6, 10]))
            axis.set_major_formatter(latitude if name == "lat" else longitude)


def legend(figure: Figure, panels: Sequence[Axes]) -> None:
    entries = {label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels())}
    figure.legend(entries.values(), entries, loc="outside upper right", ncols=max(len(entries), 1), fontsize=9.5)
