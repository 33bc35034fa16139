"""The instants or intervals that records stand for, and how a source's dates map onto a run's."""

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
    """A sequence of instants or intervals, each with the stored record that holds its values.

    `bounds`, `monthly`, `cadence`, `slack` and `question` are as in `Series`.
    """

    calendar: Calendar
    bounds: np.ndarray
    records: np.ndarray  # The stored record behind each row of `bounds`.
    note: str  # How the stamps were understood, in words.
    monthly: bool = False
    cadence: int = 0
    slack: int = 0
    question: str = ""


def cadence_of(stamps: np.ndarray) -> int:
    """Returns the median time from one sorted stamp to the next, or 0 for a single stamp."""
    if len(stamps) < 2:
        return 0
    steps = np.sort(np.diff(stamps))
    return int(steps[(len(steps) - 1) // 2])


def is_monthly(calendar: Calendar, stamps: np.ndarray) -> bool:
    """Returns whether sorted stamps are a month apart."""
    return 28 * DAY <= cadence_of(stamps) <= 31 * DAY and calendar.month(stamps[0]) != calendar.month(stamps[1])


def whole_intervals(bounds: np.ndarray) -> tuple[np.ndarray, int]:
    """Widens bounds that run from a mean's first sample to its last, as cdo's do: a day from 00:00 to 23:00.

    Returns the bounds, and the spacing of those samples, or 0 if the bounds are not of that kind.
    """
    starts, ends = bounds.T
    lengths = ends - starts
    # A single record is taken to be short of whole days.
    spacing = int((starts[1:] - ends[:-1]).min()) if len(bounds) > 1 else int(-lengths[0] % DAY)
    if not 60 < spacing <= DAY or (lengths % spacing).any():
        return bounds, 0
    is_half_a_day = 2 * spacing == DAY and starts[0] % DAY == 0
    shortest = spacing if is_half_a_day else spacing + 1
    if np.median(lengths) < shortest:
        return bounds, 0
    widened = bounds + np.array([0, spacing])
    are_samples_centred = starts[0] % spacing == spacing // 2
    if are_samples_centred:
        widened -= spacing // 2
    return widened, spacing


def interpret(
    calendar: Calendar, stamps: np.ndarray, bounds: np.ndarray | None, stamp: str | None, method: str | None, what: str
) -> Timeline:
    """Returns sorted stamps as instants or means. `stamp` is the namelist's word for them, and `method` the file's."""
    cadence = cadence_of(stamps)
    monthly = is_monthly(calendar, stamps)
    ignores_bounds = method == "point" or (stamp == "instant" and method is None)
    if bounds is not None and not ignores_bounds and (bounds[:, 1] > bounds[:, 0]).all():
        return _from_bounds(calendar, bounds, cadence, what)

    seem_instants = method == "point" or not (method or monthly)
    if stamp == "instant" or (stamp is None and seem_instants):
        return _instants(calendar, stamps, f"instants{_every(cadence)}", cadence)
    if monthly:
        within_months = stamps - 1 if stamp == "end" else stamps
        months = [calendar.month(time) for time in within_months.tolist()]
        if len(set(months)) == len(months):
            return months_of(calendar, months)
    if stamp is None or not cadence:
        cure = "Say what its stamps mark with 'stamp: start', 'middle' or 'end'." if cadence else "Add bounds to it."
        raise InputError(f"{what} holds means, and has no time bounds to say over what. {cure}")
    starts = stamps - {"start": 0, "middle": cadence // 2, "end": cadence}[stamp]
    means = _from_bounds(calendar, np.stack([starts, starts + cadence], 1), cadence, what)
    return replace(means, note=f"means{_every(cadence)}, stamped at the {stamp}")


def months_of(calendar: Calendar, months: list[int]) -> Timeline:
    """Returns the timeline of the means of some months, which are numbered as `Calendar` does."""
    bounds = np.array([[calendar.month_start(month), calendar.month_start(month + 1)] for month in months])
    return Timeline(calendar, bounds, np.arange(len(months)), "monthly means", monthly=True)


def _instants(calendar: Calendar, times: np.ndarray, note: str, cadence: int, slack: int = 0) -> Timeline:
    return Timeline(calendar, np.stack([times, times], 1), np.arange(len(times)), note, cadence=cadence, slack=slack)


def _from_bounds(calendar: Calendar, bounds: np.ndarray, cadence: int, what: str) -> Timeline:
    """Returns the timeline of means with these bounds. Short means with gaps between them are samples of a rate."""
    starts, ends = bounds.T
    lengths = ends - starts
    middles = (starts + ends) // 2
    gaps = starts[1:] - ends[:-1]
    if (gaps < 0).any():
        raise InputError(f"{what} holds means that overlap, at {calendar.text(starts[1:][gaps < 0][0])}.")
    if lengths.min() >= 27 * DAY and lengths.max() <= 31 * DAY:
        months = months_of(calendar, [calendar.month(time) for time in middles.tolist()])
        # Some providers end a month on its last day, or at 23:59:59.
        if (months.bounds[:, 0] == starts).all() and (abs(months.bounds - bounds) <= DAY).all():
            return months
    if len(gaps) and (gaps > 1).all() and lengths.max() < DAY and cadence <= DAY:
        return _instants(calendar, middles, f"samples of a rate{_every(cadence)}", cadence, slack=int(lengths[0]) // 2)
    closed = bounds.copy()
    closed[:-1, 1] += gaps == 1  # Those that end a second early.
    return Timeline(calendar, closed, np.arange(len(bounds)), f"means{_every(cadence)}")


def _every(cadence: int) -> str:
    return f" every {Duration(seconds=cadence)}" if cadence else ""


def align(line: Timeline, setup: Setup, source_month: Callable[[int], int] | None = None) -> Timeline:
    """Moves a timeline onto the run's calendar, where each of the run's months takes its `source_month`.

    Days keep their number within the month: a 29 February that the source lacks repeats the 28th, and one that the
    run lacks is dropped. To or from the 360-day calendar, the days of a month are spread evenly over the other's.
    """
    run = setup.calendar
    source = line.calendar
    are_gregorian = {run.name, source.name} == {"standard", "proleptic_gregorian"}
    have_same_dates = run == source or (are_gregorian and setup.start > run.time(1600, 1, 1))
    if source_month is None and have_same_dates:
        return replace(line, calendar=run)

    months = np.arange(run.month(setup.start) - MARGIN, run.month(setup.stop) + MARGIN)
    run_months = _month_bounds(run, months)
    source_months = _month_bounds(source, np.vectorize(source_month)(months) if source_month else months)
    if line.monthly:
        first, last = np.searchsorted(line.bounds[:, 0], source_months).T
        month, rows = expand_ranges(first, last)
        bounds = run_months[month]
    else:
        bounds, rows = _day_by_day(line, run_months, source_months, spread="360_day" in (run.name, source.name))

    note = line.note
    if source_month is None:
        note += f", from the {source.name} calendar"
    return replace(line, calendar=run, bounds=bounds, records=line.records[rows], note=note)


def _month_bounds(calendar: Calendar, months: np.ndarray) -> np.ndarray:
    month_start = np.vectorize(calendar.month_start)
    return np.stack([month_start(months), month_start(months + 1)], 1)


def _day_by_day(
    line: Timeline, run_months: np.ndarray, source_months: np.ndarray, spread: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each of the run's days the records of one of the source's. Returns their bounds, and rows in `line`."""
    run_days = (run_months[:, 1] - run_months[:, 0]) // DAY
    source_days = (source_months[:, 1] - source_months[:, 0]) // DAY
    month, day = expand_ranges(np.zeros_like(run_days), run_days)
    if spread:
        source_day = (2 * day + 1) * source_days[month] // (2 * run_days[month])
    else:
        source_day = day.clip(0, source_days[month] - 1)
    run_midnight = run_months[month, 0] + DAY * day
    source_midnight = source_months[month, 0] + DAY * source_day

    are_instants = line.bounds[0, 0] == line.bounds[0, 1]
    first = np.searchsorted(line.bounds[:, 1], source_midnight, "left" if are_instants else "right")
    last = np.searchsorted(line.bounds[:, 0], source_midnight + DAY)
    days, rows = expand_ranges(first, last)
    within_day = (line.bounds[rows] - source_midnight[days, None]).clip(0, DAY)
    return within_day + run_midnight[days, None], rows
