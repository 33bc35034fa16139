"""The source that an anomaly is taken from, on a model's grid."""

import numpy as np
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Depth, Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.records_read import RecordsRead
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
            raise InputError(f"{label}: the source under 'anomaly' or 'heatwave' has no {known.name}.")
        if problem := source_field.lack(setup.start, setup.stop):
            raise InputError(f"{label}: {problem}. For one year that repeats, give it 'type: climatology'.")
        if source_field.series.members > 1:
            raise InputError(f"{label}: {source_field.origin} has several members. Pick one with 'member'.")
        span = source_field.span(setup.start)
        assert span
        self._span = span
        self._regridded = RegriddedField(source_field, grid, needed, depth, setup.start)
        self._conversion = conversion(known.units, field.units, known.name)

        record_length = int(np.median(np.diff(source_field.series.bounds)))
        self.holds_long_means = record_length >= DAY  # So it knows no time of day.
        self.is_monthly = source_field.series.monthly
        self._reach = 0 if self.is_monthly else record_length // 2  # Months are a smooth path already.
        self.records_read = RecordsRead(source_field, setup.start)

    def read(self, start: int, end: int) -> Tensor:
        """Returns the mean over an interval, or an instant, which is linear between the middles of the means."""
        if start == end:
            start -= self._reach
            end += self._reach
        # The initial frame, and one that overshoots the stop, may reach beyond the data.
        first, last = self._span
        start = min(max(start, first), last)
        end = min(max(end, first), last)
        self.records_read.note(start, end)
        return convert(self._regridded.read(start, end), *self._conversion)
