"""What a file's time stamps mean, and how its dates map onto a run's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from esmdriver.clock import DAY, Calendar, Duration
from esmdriver.component import Setup
from esmdriver.errors import InputError
from esmdriver.grids.intervals import expand_ranges

MARGIN = 36  # Months around a run for which dates are mapped: enough for any model's last step.


@dataclass(frozen=True)
class Timeline:
    calendar: Calendar
    bounds: np.ndarray  # As in `Series`.
    records: np.ndarray  # The stored record behind each.
    note: str
    monthly: bool = False
    cadence: int = 0
    slack: int = 0
    question: str = ""  # As in `Series`.


def cadence_of(stamps: np.ndarray) -> int:
    """The usual time from one sorted stamp to the next."""
    return int(np.sort(np.diff(stamps))[(len(stamps) - 2) // 2]) if len(stamps) > 1 else 0


def is_monthly(calendar: Calendar, stamps: np.ndarray) -> bool:
    return 28 * DAY <= cadence_of(stamps) <= 31 * DAY and calendar.month(stamps[0]) != calendar.month(stamps[1])


def whole_intervals(bounds: np.ndarray) -> tuple[np.ndarray, int]:
    """Widens bounds that run from a mean's first sample to its last, as cdo's do: a day from 00:00 to 23:00.

    Returns the bounds, and the spacing of those samples, or 0 if the bounds are not of that kind.
    """
    lengths = bounds[:, 1] - bounds[:, 0]
    spacing = int((bounds[1:, 0] - bounds[:-1, 1]).min()) if len(bounds) > 1 else int(-lengths[0] % DAY)
    is_half_a_day = 2 * spacing == DAY and bounds[0, 0] % DAY == 0
    if not 60 < spacing <= DAY or (lengths % spacing).any() or np.median(lengths) < spacing + (not is_half_a_day):
        return bounds, 0
    are_centred = bounds[0, 0] % spacing == spacing // 2
    return bounds + np.array([0, spacing]) - (spacing // 2 if are_centred else 0), spacing


def interpret(
    calendar: Calendar, stamps: np.ndarray, bounds: np.ndarray | None, stamp: str | None, method: str | None, what: str
) -> Timeline:
    """Sorted stamps as instants or means. `stamp` is the namelist's word for them, and `method` the file's."""
    records, cadence, monthly = np.arange(len(stamps)), cadence_of(stamps), is_monthly(calendar, stamps)
    instants = method == "point" or (stamp == "instant" and method is None)
    if bounds is not None and not instants and (bounds[:, 1] > bounds[:, 0]).all():
        return _bounded(calendar, bounds, cadence, what)

    if stamp == "instant" or (stamp is None and (method == "point" or not (method or monthly))):
        return Timeline(calendar, np.stack([stamps, stamps], 1), records, f"instants{_every(cadence)}", cadence=cadence)
    if monthly:
        months = [calendar.month(time - (stamp == "end")) for time in stamps.tolist()]
        if len(set(months)) == len(months):
            return months_of(calendar, months)
    if stamp is None or not cadence:
        raise InputError(
            f"{what} holds means, and has no time bounds to say over what. "
            + ("Say what its stamps mark with 'stamp: start', 'middle' or 'end'." if cadence else "Add bounds to it.")
        )
    starts = stamps - {"start": 0, "middle": cadence // 2, "end": cadence}[stamp]
    note = f"means{_every(cadence)}, stamped at the {stamp}"
    return replace(_bounded(calendar, np.stack([starts, starts + cadence], 1), cadence, what), note=note)


def months_of(calendar: Calendar, months: list[int]) -> Timeline:
    bounds = np.array([[calendar.month_start(month), calendar.month_start(month + 1)] for month in months])
    return Timeline(calendar, bounds, np.arange(len(months)), "monthly means", monthly=True)


def _bounded(calendar: Calendar, bounds: np.ndarray, cadence: int, what: str) -> Timeline:
    lengths, gaps = bounds[:, 1] - bounds[:, 0], bounds[1:, 0] - bounds[:-1, 1]
    if (gaps < 0).any():
        raise InputError(f"{what} holds means that overlap, at {calendar.text(bounds[1:, 0][gaps < 0][0])}.")
    if lengths.min() >= 27 * DAY and lengths.max() <= 31 * DAY:
        months = months_of(calendar, [calendar.month(time) for time in (bounds.sum(1) // 2).tolist()])
        # Some providers end a month on its last day, or at 23:59:59.
        if (months.bounds[:, 0] == bounds[:, 0]).all() and (abs(months.bounds - bounds) <= DAY).all():
            return months
    if len(gaps) and (gaps > 1).all() and lengths.max() < DAY and cadence <= DAY:
        middles, note = bounds.sum(1) // 2, f"samples of a rate{_every(cadence)}"
        instants = np.stack([middles, middles], 1)
        return Timeline(calendar, instants, np.arange(len(bounds)), note, cadence=cadence, slack=int(lengths[0]) // 2)
    bounds = bounds.copy()
    bounds[:-1, 1] += gaps == 1
    return Timeline(calendar, bounds, np.arange(len(bounds)), f"means{_every(cadence)}")


def _every(cadence: int) -> str:
    return f" every {Duration(seconds=cadence)}" if cadence else ""


def align(line: Timeline, setup: Setup, source_month: Callable[[int], int] | None = None) -> Timeline:
    """Moves a timeline onto the run's calendar, where each of the run's months takes its `source_month`.

    Days keep their number within the month: a 29 February that the source lacks repeats the 28th, and one that the
    run lacks is dropped. To or from the 360-day calendar, the days of a month are spread evenly over the other's.
    """
    run, source = setup.calendar, line.calendar
    gregorian = {run.name, source.name} == {"standard", "proleptic_gregorian"} and setup.start > run.time(1600, 1, 1)
    if source_month is None and (run == source or gregorian):
        return replace(line, calendar=run)
    months = np.arange(run.month(setup.start) - MARGIN, run.month(setup.stop) + MARGIN)
    taken = np.vectorize(source_month)(months) if source_month else months
    start, end = (np.vectorize(run.month_start)(months + k) for k in (0, 1))
    origin, finish = (np.vectorize(source.month_start)(taken + k) for k in (0, 1))
    if line.monthly:
        kept, found = expand_ranges(*(np.searchsorted(line.bounds[:, 0], time) for time in (origin, finish)))
        bounds = np.stack([start[kept], end[kept]], 1)
    else:
        days, theirs = (end - start) // DAY, (finish - origin) // DAY
        month, day = expand_ranges(0 * days, days)
        spread = (2 * day + 1) * theirs[month] // (2 * days[month])
        dawn = origin[month] + DAY * (
            spread if "360_day" in (run.name, source.name) else day.clip(0, theirs[month] - 1)
        )
        instants = line.bounds[0, 0] == line.bounds[0, 1]
        first = np.searchsorted(line.bounds[:, 1], dawn, "left" if instants else "right")
        kept, found = expand_ranges(first, np.searchsorted(line.bounds[:, 0], dawn + DAY))
        bounds = (line.bounds[found] - dawn[kept, None]).clip(0, DAY) + (start[month] + DAY * day)[kept, None]
    note = line.note + (f", from the {source.name} calendar" if source != run and source_month is None else "")
    return replace(line, calendar=run, bounds=bounds, records=line.records[found], note=note)
