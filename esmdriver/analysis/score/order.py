"""The order in which records are scored, so that each date of the climatology is read and reduced once.

Starts are taken in batches that lie close together in the year, whatever their years. A batch's records are taken by
the date in the year that they are valid for, and workers share the dates out.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from esmdriver.analysis.score.lineup import Start
from esmdriver.clock import Calendar

BATCH_BYTES = 1 << 31  # Of what is kept for the starts of a batch.
AHEAD_BYTES = 1 << 28  # Of the truth, which is read ahead.


class Record(NamedTuple):
    """One record of one start."""

    start: Start
    lead: int  # Counted from 0.

    @property
    def bounds(self) -> tuple[int, int]:
        """The interval that it covers."""
        begin, end = self.start.bounds[self.lead].tolist()
        return begin, end


def batches(starts: Sequence[Start], start_bytes: int, with_drift: bool) -> list[list[Start]]:
    """Returns the starts in batches that fit in memory. Those that share their drift, by their month, stay together."""
    calendar = starts[0].streams[0].run.calendar
    ordered = sorted(starts, key=lambda start: (_date_in_year(calendar, start.time), start.time))
    if with_drift:
        return [list(batch) for _, batch in itertools.groupby(ordered, lambda start: start.month % 12)]
    count = math.ceil(len(ordered) / max(1, BATCH_BYTES // start_bytes))
    size = math.ceil(len(ordered) / count)
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def in_turn(batch: Sequence[Start], parts: int, with_drift: bool) -> list[list[Record]]:
    """Returns a batch's records in the order of the year, cut into at most so many parts of about equal size.

    The records of one date stay together. With drift, the order is by lead first, and those of one lead stay together.
    """
    calendar = batch[0].streams[0].run.calendar
    keys = {}
    for start in batch:
        for lead in range(len(start.bounds)):
            record = Record(start, lead)
            date = _date_in_year(calendar, record.bounds[1])
            keys[record] = (lead if with_drift else date, date, record.bounds)

    found: list[list[Record]] = [[]]
    for _, group in itertools.groupby(sorted(keys, key=keys.__getitem__), lambda record: keys[record][0]):
        if len(found[-1]) >= len(keys) / parts:
            found.append([])
        found[-1] += group
    return found


def stretches(records: Sequence[Record], date_bytes: int) -> Iterator[list[Record]]:
    """Cuts records into stretches whose truth fits in memory. Each date and each start needs `date_bytes` of it."""
    stretch: list[Record] = []
    dates: set[object] = set()
    for record in records:
        dates |= {record.bounds, record.start.time}
        if stretch and len(dates) * date_bytes > AHEAD_BYTES:
            yield stretch
            stretch = []
            dates = {record.bounds, record.start.time}
        stretch.append(record)
    yield stretch


def _date_in_year(calendar: Calendar, time: int) -> tuple[int, int]:
    month = calendar.month(time)
    return month % 12, time - calendar.month_start(month)
