"""The truth of a score, on a stream's grid and for the stream's records."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Depth
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import conversion, convert
from esmdriver.grids.shapes import Grid
from esmdriver.sources.blocks import BLOCK_BYTES

Window = tuple[int, int]  # A start and an end, which are equal for an instant.
Reading = tuple[int, int, bool]  # A window, and whether monthly means are read as a smooth path.

WEEK = 7 * DAY
LONG_AGO = -(1 << 40)

# Besides its own size, reading a record takes as long as reading this many bytes.
COST_ALONE = 300_000
COST_IN_BLOCK = 30_000


class Truth:
    """One field of the truth, whose maps are `(level, cell)`.

    Its land is where it has no value in its first record after `start`. `every` is the stream's spacing in seconds.
    """

    def __init__(
        self, source_field: SourceField, *, grid: Grid, depth: Depth, units: str, start: int, every: int
    ) -> None:
        if source_field.series.members > 1:
            raise InputError(
                f"{source_field.origin} has several members. Pick one: --truth '{{path: ..., member: 0}}'."
            )
        self.source_field = source_field
        self.calendar = source_field.calendar
        self.series = source_field.series
        self.area = torch.tensor(grid.area).float()
        self._every = every
        self._holds_means = bool(self.series.bounds[0, 0] < self.series.bounds[0, 1])

        bounds = self.series.bounds
        first = min(int(np.searchsorted(bounds[:, 1], start, "right")), len(bounds) - 1)
        regridded = RegriddedField(source_field, grid, np.zeros(grid.cells, bool), depth, *bounds[first].tolist())
        is_on_stream = self.series.grid == grid and not depth
        self._sample: Callable[..., Tensor] = source_field.read if is_on_stream else regridded.sample
        self._conversion = conversion(source_field.field.units, units, source_field.field.name)
        scale, offset = self._conversion
        low, high = source_field.field.bounds
        self.bounds = (low * scale + offset, high * scale + offset)  # What the field cannot pass.

        wet_share = regridded.remapping.wet_share.reshape(-1, grid.cells)
        self._land = np.where(wet_share > 0, 0, np.nan).astype(np.float32)
        self._sea_cell = int(wet_share.argmax())
        self._kept: dict[Reading, Tensor | None] = {}

    def initial_window(self, start: int, window: Window) -> Window:
        """Returns the window before the start, moved back if the truth's value there would draw on later data."""
        if not self.series.dated or self.source_field.lack(*window):
            return window
        ends = self.series.bounds[:, 1]
        if ends[self.source_field.records(*window)[-1]] <= start:
            return window
        last = int(ends[ends <= start].max(initial=LONG_AGO))
        return window[0] - (start - last), last

    def spacing(self, window: Window) -> int:
        """Returns the length of the truth's means around a window, or the time between its instants, in seconds."""
        starts, ends = self.series.bounds[self.source_field.records(*window)].T
        lengths = ends - starts if self._holds_means else np.diff(starts)
        return int(lengths.max(initial=0))

    def resolves(self, window: Window) -> bool:
        """Returns whether the truth says what a record's value was, so that a perfect forecast would match it.

        That is so if the record is made of whole records of the truth, or if those are close enough together to be
        interpolated. A climatology has no weather to miss, so it resolves every record.
        """
        t0, t1 = window
        if not self.series.dated or t0 > self.source_field.end:
            return True
        records = self.series.bounds[self.source_field.records(t0, t1)]
        is_of_same_kind = self._holds_means == (t0 < t1)
        if is_of_same_kind and (records[0, 0], records[-1, 1]) == window:
            return True
        return self.spacing(window) <= max(DAY, min(self._every, WEEK), (t1 - t0) / 4)

    def window_of(self, record: Window) -> Window:
        """Returns what to read for a record. An instant is widened, which makes it linear between the means' middles.

        Months are read as a smooth path already.
        """
        t0, t1 = record
        if t0 < t1 or self.series.monthly or not self._holds_means:
            return record
        reach = self.spacing(record) // 2
        return t0 - reach, t1 + reach

    def window_to_score(self, record: Window, start: int) -> Window | None:
        """Returns what to read for a record of a run that begins at `start`.

        It is None where the truth lacks the record or does not resolve it, or where its value overlaps the run's
        initial state.
        """
        window = self.window_of(record)
        if not self._covers(*window) or not self.resolves(record):
            return None
        begins, ends = self.series.bounds[self.source_field.records(*window)[0]]
        is_instant = window[0] == window[1]
        overlaps_initial_state = self.series.dated and (begins < start or (ends == start and is_instant))
        return None if overlaps_initial_state else window

    def read(self, t0: int, t1: int, smooth: bool = True) -> Tensor | None:
        """Returns the map of a window, or None if the truth has no value for it."""
        reading = (t0, t1, smooth or not self.series.monthly)
        return self._kept[reading] if reading in self._kept else self._load(*reading)

    def keep(self, readings: Iterable[Reading]) -> None:
        """Reads some maps ahead and forgets all others."""
        wanted = {(t0, t1, smooth or not self.series.monthly) for t0, t1, smooth in readings}
        self._kept = {reading: values for reading, values in self._kept.items() if reading in wanted}
        missing = sorted(wanted - self._kept.keys())
        for reading in missing if self._is_worth_blocks(missing) else reversed(missing):
            self._kept[reading] = self._load(*reading)

    def _is_worth_blocks(self, readings: Sequence[Reading]) -> bool:
        """Returns whether to read forwards in time, which a source serves in long blocks, or else record by record."""
        windows = np.array(readings, int).reshape(-1, 3)[:, :2]
        firsts, lasts = np.searchsorted(self.series.bounds[:, 1], windows).T
        record_bytes = 4 * self.series.grid.cells * len(self.series.depth or [0])
        in_block = max(1, BLOCK_BYTES // record_bytes)
        in_blocks = min(in_block * len(np.unique(lasts // in_block)), len(self.series.bounds))
        one_by_one = np.maximum(lasts - firsts, 1).sum()
        return bool(in_blocks * (record_bytes + COST_IN_BLOCK) < one_by_one * (record_bytes + COST_ALONE))

    def _covers(self, t0: int, t1: int) -> bool:
        span = self.source_field.span(t0)
        return span is not None and t1 <= span[1]

    def _load(self, t0: int, t1: int, smooth: bool) -> Tensor | None:
        if not self._covers(t0, t1):
            return None
        values = convert(self._sample(t0, t1, smooth), *self._conversion).numpy()
        values = values.reshape(self._land.shape) + self._land
        is_empty = np.isnan(values.flat[self._sea_cell]) and np.isnan(values).all()
        return None if is_empty else torch.from_numpy(values)
