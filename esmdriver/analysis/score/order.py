"""The order in which records are scored, so that each date of the climatology is read and reduced once.

Starts are taken in batches that lie close together in the year, whatever their years. A batch's records are taken by
the date in the year that they are valid for.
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


def batches(starts: Sequence[Start], start_bytes: int, workers: int, by_month: bool) -> list[list[Start]]:
    """Returns the starts in batches that fit in memory, with at least one for each worker.

    With `by_month`, a batch holds all starts in one calendar month, which share their drift.
    """
    calendar = starts[0].streams[0].run.calendar
    ordered = sorted(starts, key=lambda start: (_date_in_year(calendar, start.time), start.time))
    if by_month:
        return [list(batch) for _, batch in itertools.groupby(ordered, lambda start: start.month % 12)]
    count = max(workers, math.ceil(len(ordered) / max(1, BATCH_BYTES // start_bytes)))
    size = math.ceil(len(ordered) / count)
    return [ordered[first : first + size] for first in range(0, len(ordered), size)]


def by_date(records: Sequence[Record]) -> list[Record]:
    """Returns records in the order of the year. Those that are valid at the same time follow each other."""
    calendar = records[0].start.streams[0].run.calendar
    return sorted(records, key=lambda record: (_date_in_year(calendar, record.bounds[1]), record.bounds))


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
