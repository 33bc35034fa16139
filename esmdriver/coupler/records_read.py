"""A running checksum of the records that a run has read of a source that is not its forcing."""

import zlib

import numpy as np

from esmdriver.coupler.source_field import SourceField


class RecordsRead:
    """The records of a field from the time `first` on. Those that were read must not change, and later ones may."""

    def __init__(self, source_field: SourceField, first: int) -> None:
        self._source_field = source_field
        self._nothing = (first - 1, 0)
        self.checked = self._nothing  # The end of the last record that was used, and the checksum up to it.

    @property
    def any(self) -> bool:
        """Whether any record has been read."""
        return self.checked != self._nothing

    def note(self, t0: int, t1: int, smooth: bool = False) -> None:
        """Adds the records of an interval. With `smooth`, so are the later months that shape its path."""
        source = self._source_field
        if not source.series.dated:  # A climatology may not change at all, so its fingerprint is enough.
            return
        last = source.records(t0, t1)[-1]
        if smooth and source.series.monthly:
            last = source.neighbours(last)[-1]
        self.checked = self._checksum_until(int(source.series.bounds[last, 1]), self.checked)

    def still_has(self, until: int, checksum: int) -> bool:
        """Returns whether the records up to a time are those that a run has `checked`."""
        return self._checksum_until(until, self._nothing) == (until, checksum)

    def _checksum_until(self, until: int, checked: tuple[int, int]) -> tuple[int, int]:
        """Returns `checked`, carried on over the records that end by `until`."""
        last, checksum = checked
        ends = self._source_field.series.bounds[:, 1]
        for record in range(*np.searchsorted(ends, [last, until], "right")):
            values = self._source_field.record(record).nan_to_num(0)
            checksum = zlib.crc32(values.contiguous().numpy().data, checksum)
            last = int(ends[record])
        return last, checksum
