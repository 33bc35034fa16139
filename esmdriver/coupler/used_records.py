"""Checksums of the stored records behind monthly forcing.

The smooth path through monthly means moves when later months are appended to the files, which is allowed. So a run
keeps track of which records it has used from each source, and only those must stay as they were.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField

REMEMBERED = 4096  # Records: five months of an hourly replacement.


class Entry(NamedTuple):
    """A stored record that has been used."""

    source: str  # Its part in the forcing, which stays the same when files are moved.
    time: int
    checksum: int
    origin: str  # Names its files in messages.


class Stretch(NamedTuple):
    """The times of the first and last record used from one source, and the checksum of all of them."""

    first: int
    last: int
    checksum: int


class UsedRecords:
    """For each import, the stretch of records that it has used from each source."""

    def __init__(self, stored: Mapping[str, Mapping[str, list[int]]] | None = None) -> None:
        self._stretches: dict[str, dict[str, Stretch]] = {}
        for key, by_source in (stored or {}).items():
            self._stretches[key] = {source: Stretch(*values) for source, values in by_source.items()}

    def stored(self) -> dict[str, dict[str, list[int]]]:
        """Returns the stretches as a restart holds them."""
        stored = {}
        for key, by_source in self._stretches.items():
            stored[key] = {source: list(stretch) for source, stretch in by_source.items()}
        return stored

    def enter(self, key: str, entries: Iterable[Entry]) -> None:
        """Adds the records that an import has used, which must come in time order. Each counts once."""
        for entry in entries:
            own = self._stretches.setdefault(key, {})
            stretch = own.get(entry.source, Stretch(entry.time, entry.time - 1, 0))
            if entry.time > stretch.last:
                checksum = zlib.crc32(entry.checksum.to_bytes(4), stretch.checksum)
                own[entry.source] = Stretch(stretch.first, entry.time, checksum)

    def changed_source(self, key: str, entries: Iterable[Entry]) -> str | None:
        """Returns the name of a source whose stretch differs in today's `entries` for the same steps, if any."""
        expected = self._stretches.get(key, {})
        today = UsedRecords()
        origins = {}
        for entry in entries:
            origins[entry.source] = entry.origin
            stretch = expected.get(entry.source)
            if stretch and stretch.first <= entry.time <= stretch.last:
                today.enter(key, [entry])
        found = today._stretches.get(key, {})
        for source, stretch in expected.items():
            if found.get(source) != stretch:
                return origins.get(source, source)
        return None


class RecordChecksums:
    """Finds the records that an interval of forcing depends on, and reads each only once for its checksum."""

    def __init__(self) -> None:
        self._summary = lru_cache(REMEMBERED)(_summarize)

    def used(self, regridded: RegriddedField, t0: int, t1: int, smooth: bool = True, role: str = "") -> Iterator[Entry]:
        """Yields the records behind a field from t0 to t1. `role` says how a link comes to read that field."""
        for field in regridded.source_fields:
            source = role + field.field.name
            if field.sequel and t1 > field.end:
                yield from self.used(field.sequel.regridded, max(t0, field.end), t1, role=f"{source}/beyond/")
                if t0 < field.end:
                    yield from self._own_records(field, t0, field.end, smooth, source)
            else:
                yield from self._own_records(field, t0, t1, smooth, source)

    def _own_records(self, field: SourceField, t0: int, t1: int, smooth: bool, source: str) -> Iterator[Entry]:
        """Yields a field's own records, and those that its edits read for them."""
        records = field.records(t0, t1)
        pieces = field.pieces(t0, t1)
        if smooth and any(field.is_smoothed(*piece) for piece in pieces):
            records = self._with_neighbours(field, records)
        bounds = field.series.bounds[records].tolist()
        for record, (time, _) in zip(records, bounds):
            yield Entry(source, time, self._summary(field, record).checksum, field.origin)

        middles = [(begin + end) / 2 for begin, end in pieces]
        active = [change for change in field.edits if any(change.strength(time) for time in middles)]
        if not field.editor or not active:
            return
        # Numbered in the order in which they begin, so that those of a control keep their numbers in its branch.
        replacements = sorted(field.editor.data.items(), key=lambda item: item[0][0].begin)
        for number, ((change, _), other) in enumerate(replacements):
            if change not in active:
                continue
            intervals = bounds
            if field.editor.has_finer_records(change, t0, t1):  # It is read only within the window.
                intervals = [(max(t0, change.begin), min(t1, change.until))]
            for interval in intervals:
                yield from self.used(other.regridded, *other.within(*interval), role=f"{source}/replace {number}/")
        for other in field.editor.other_parts.values():
            for interval in bounds:
                yield from self.used(other.regridded, *other.within(*interval), role=f"{source}/")

    def _with_neighbours(self, field: SourceField, months: list[int]) -> list[int]:
        """Returns some months with those around them that shape their smooth path.

        A later month with missing values will stop the run. It is left out, so that it can then be repaired.
        """
        last = months[-1]
        used = list(range(field.neighbours(months[0])[0], last + 1))
        valid = self._summary(field, last).valid
        for month in range(last + 1, field.neighbours(last)[-1] + 1):
            if self._summary(field, month).valid < valid:
                break
            used.append(month)
        return used


class Summary(NamedTuple):
    """A record's checksum, and the number of its values that are not missing."""

    checksum: int
    valid: int


def _summarize(source_field: SourceField, record: int) -> Summary:
    checksum = 0
    valid = 0
    for series in source_field.ingredients.values():
        values = series.load(record)
        checksum = zlib.crc32(values.nan_to_num(0).contiguous().numpy().data, checksum)
        valid += int(values.isfinite().sum())
    return Summary(checksum, valid)
