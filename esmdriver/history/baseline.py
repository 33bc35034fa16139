"""The source that an anomaly is taken from, on a model's grid."""

import zlib

import numpy as np
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Depth, Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.errors import InputError
from esmdriver.fields import Field, conversion, convert, field_of
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.values import SourceSettings


class Baseline:
    """A field's values in the source under a diagnostic's `anomaly`. `sea` marks the cells that need one."""

    def __init__(
        self, label: str, source: SourceSettings, field: Field, grid: Grid, sea: np.ndarray, depth: Depth, setup: Setup
    ) -> None:
        self.reader = Reader(source, setup)
        known = field_of(field.name, field.units)
        source_field = self.reader.source_field(known)
        if source_field is None:
            raise InputError(f"{label}: the source under 'anomaly' has no {known.name}.")
        if problem := source_field.lack(setup.start, setup.stop):
            raise InputError(f"{label}: {problem}. For one year that repeats, give it 'type: climatology'.")
        if source_field.series.members > 1:
            raise InputError(f"{label}: {source_field.origin} has several members. Pick one with 'member'.")
        span = source_field.span(setup.start)
        assert span
        self._span = span
        self._regridded = RegriddedField(source_field, grid, sea, depth, setup.start)
        self._units = conversion(known.units, field.units, known.name)
        record_length = int(np.median(np.diff(source_field.series.bounds)))
        self.holds_long_means = record_length >= DAY  # So it knows no time of day.
        # Months are read as a smooth path already.
        self._reach = 0 if source_field.series.monthly else record_length // 2
        self._source_field = source_field
        self._start = setup.start
        self.checked = (setup.start - 1, 0)  # The end of the last record that was used, and the checksum up to it.

    def read(self, start: int, end: int) -> Tensor:
        """The mean over an interval, or an instant, which is linear between the middles of the means around it."""
        if start == end:
            start, end = start - self._reach, end + self._reach
        # The initial frame, and one that overshoots the stop, may reach beyond the data.
        first, last = self._span
        start, end = (min(max(time, first), last) for time in (start, end))
        values = convert(self._regridded.read(start, end), *self._units)
        if self._source_field.series.dated:  # A climatology may not change at all, so its fingerprint is enough.
            last_record = self._source_field.records(start, end)[-1]
            self.checked = self._extended(self.checked, int(self._source_field.series.bounds[last_record, 1]))
        return values

    def still_has(self, until: int, checksum: int) -> bool:
        """Returns whether the records up to a time are those that a run has `checked`."""
        return self._extended((self._start - 1, 0), until) == (until, checksum)

    def _extended(self, checked: tuple[int, int], until: int) -> tuple[int, int]:
        last, checksum = checked
        ends = self._source_field.series.bounds[:, 1]
        for record in range(*np.searchsorted(ends, [last, until], "right")):
            values = self._source_field.record(record).nan_to_num(0)
            checksum = zlib.crc32(values.contiguous().numpy().data, checksum)
            last = int(ends[record])
        return last, checksum
