"""Time: whole seconds since 1970-01-01 on a CF calendar."""

import math
import re
import warnings
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import cftime

DAY = 86400
YEAR = 365 * DAY + DAY // 4

CALENDARS = {
    **{name: name for name in ("standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day")},
    "gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}

_UNITS = {"y": (12, 0), "mo": (1, 0), "d": (0, DAY), "h": (0, 3600), "min": (0, 60), "s": (0, 1)}
_TERM = r"([0-9]{1,10}) *(y|mo|d|h|min|s) *"
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?)?(?:Z|\+00:00)?")


@dataclass(frozen=True)
class Duration:
    """Calendar months and then seconds."""

    months: int = 0
    seconds: int = 0

    @classmethod
    def parse(cls, text: str) -> "Duration":
        if not re.fullmatch(f"-?(?:{_TERM})+", text.strip()):
            raise ValueError(f"'{text}' is not a duration such as 6h, 4d, 1mo, 5y or 11h30min")
        sign = -1 if text.strip().startswith("-") else 1
        terms = [(sign * int(count), _UNITS[unit]) for count, unit in re.findall(_TERM, text)]
        return cls(sum(n * months for n, (months, _) in terms), sum(n * seconds for n, (_, seconds) in terms))

    def __str__(self) -> str:
        text, left = "-" if self.nominal < 0 else "", [abs(self.months), abs(self.seconds)]
        for unit, (months, seconds) in _UNITS.items():
            count, left[not months] = divmod(left[not months], months or seconds)
            text += f"{count}{unit}" if count else ""
        return text or "0s"

    @property
    def nominal(self) -> int:
        """The length in seconds, with average months."""
        return self.months * YEAR // 12 + self.seconds


@dataclass(frozen=True)
class Calendar:
    """Months are numbered from January of the year 0, so that month 12 * y is January of the year y."""

    name: str = "standard"

    def date(self, time: int) -> cftime.datetime:
        return _datetime(self.name, 1970, 1, 1) + timedelta(seconds=int(time))

    def time(self, *parts: int) -> int:
        """The time of a year, month, day and perhaps hour, minute and second."""
        return int((_datetime(self.name, *parts) - _datetime(self.name, 1970, 1, 1)).total_seconds())

    def time_of(self, date: cftime.datetime) -> int:
        return self.time(date.year, date.month, date.day, date.hour, date.minute, date.second)

    def parse(self, text: str) -> int:
        match = _DATE.fullmatch(text.strip())
        if not match:
            raise ValueError(f"'{text}' is not a date such as 2019-01-31 or 2019-01-31T06:00")
        try:
            return self.time(*(int(part or 0) for part in match.groups()))
        except ValueError:
            raise ValueError(f"{text} does not exist in the {self.name} calendar") from None

    def text(self, time: int) -> str:
        return self.date(time).isoformat().removesuffix("T00:00:00")

    def month(self, time: int) -> int:
        """The number of the month that holds `time`."""
        month = 12 * 1970 + int(time) * 12 // self.month_start(12 * 1971)
        while self.month_start(month) > time:
            month -= 1
        while self.month_start(month + 1) <= time:
            month += 1
        return month

    def month_start(self, month: int) -> int:
        return _month_start(self, month)

    def add(self, time: int, duration: Duration, times: int = 1) -> int:
        """A month after 31 January is the last day of February."""
        if duration.months:
            month = self.month(time)
            day, second = divmod(time - self.month_start(month), DAY)
            month += duration.months * times
            time = min(self.month_start(month) + day * DAY, self.month_start(month + 1) - DAY) + second
        return time + duration.seconds * times

    def phase(self, time: int) -> float:
        """How much of its year has passed at `time`, from 0 to 1."""
        january = self.month(time) // 12 * 12
        return (time - self.month_start(january)) / (self.month_start(january + 12) - self.month_start(january))


@cache
def _month_start(calendar: Calendar, month: int) -> int:
    return calendar.time(month // 12, month % 12 + 1, 1)


@cache
def _datetime(calendar: str, *parts: int) -> cftime.datetime:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cftime.CFWarning)  # A run that starts in the year 1 looks back into the year 0.
        return cftime.datetime(*parts, calendar=calendar, has_year_zero=True)


@dataclass(frozen=True)
class Schedule:
    """Ticks at `origin` and at every multiple of `every` from it."""

    calendar: Calendar
    origin: int
    every: Duration

    def tick(self, index: int) -> int:
        return self.calendar.add(self.origin, self.every, index)

    def between(self, index: int, share: float) -> int:
        """The time `share` of an interval after a tick. Where that makes whole months, they are the calendar's."""
        if self.every.months and not self.every.seconds and (months := round(share * self.every.months, 9)) % 1 == 0:
            return self.calendar.add(self.origin, Duration(1), index * self.every.months + int(months))
        whole = math.floor(share)
        start = self.tick(index + whole)
        return start + round((share - whole) * (self.tick(index + whole + 1) - start)) if share != whole else start

    def index(self, time: int) -> int:
        """The last tick at or before `time`."""
        index = (time - self.origin) // self.every.nominal
        while self.tick(index) > time:
            index -= 1
        while self.tick(index + 1) <= time:
            index += 1
        return index

    def count(self, time: int) -> int:
        """How many intervals it takes to reach `time`."""
        return self.index(time - 1) + 1

    def on_calendar(self) -> "Schedule":
        """Moves the origin back so that intervals of months are calendar months, and those of years calendar years."""
        if not self.every.months:
            return self
        unit = 12 if self.every.months % 12 == 0 else 1
        origin = self.calendar.month_start(self.calendar.month(self.origin) // unit * unit)
        return Schedule(self.calendar, origin, self.every)
