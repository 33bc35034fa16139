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
    """A field's values in the source under a diagnostic's `anomaly`. It must cover the cells that are `needed`."""

    def __init__(
        self,
        label: str,
        source: SourceSettings,
        field: Field,
        grid: Grid,
        needed: np.ndarray,
        depth: Depth,
        setup: Setup,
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
        self._source_field = source_field
        self._regridded = RegriddedField(source_field, grid, needed, depth, setup.start)
        self._conversion = conversion(known.units, field.units, known.name)

        record_length = int(np.median(np.diff(source_field.series.bounds)))
        self.holds_long_means = record_length >= DAY  # So it knows no time of day.
        self._reach = 0 if source_field.series.monthly else record_length // 2  # Months are a smooth path already.
        self._nothing_checked = (setup.start - 1, 0)
        self.checked = self._nothing_checked  # The end of the last record that was used, and the checksum up to it.

    def read(self, start: int, end: int) -> Tensor:
        """Returns the mean over an interval, or an instant, which is linear between the middles of the means."""
        if start == end:
            start -= self._reach
            end += self._reach
        # The initial frame, and one that overshoots the stop, may reach beyond the data.
        first, last = self._span
        start = min(max(start, first), last)
        end = min(max(end, first), last)
        values = convert(self._regridded.read(start, end), *self._conversion)
        series = self._source_field.series
        if series.dated:  # A climatology may not change at all, so its fingerprint is enough.
            last_record = self._source_field.records(start, end)[-1]
            self.checked = self._checksum_until(int(series.bounds[last_record, 1]), self.checked)
        return values

    def still_has(self, until: int, checksum: int) -> bool:
        """Returns whether the records up to a time are those that a run has `checked`."""
        return self._checksum_until(until, self._nothing_checked) == (until, checksum)

    def _checksum_until(self, until: int, checked: tuple[int, int]) -> tuple[int, int]:
        """Returns `checked`, carried on over the records that end by `until`."""
        last, checksum = checked
        ends = self._source_field.series.bounds[:, 1]
        for record in range(*np.searchsorted(ends, [last, until], "right")):
            values = self._source_field.record(record).nan_to_num(0)
            checksum = zlib.crc32(values.contiguous().numpy().data, checksum)
            last = int(ends[record])
        return last, checksum
