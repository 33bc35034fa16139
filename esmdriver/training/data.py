"""Training sets: history stores of states and of the forcing as it was received. Each member is a trajectory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Calendar, Duration
from esmdriver.component import Depth
from esmdriver.errors import InputError
from esmdriver.fields import field_of
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.sources import FileSettings
from esmdriver.sources.archive import Archive
from esmdriver.sources.files import find

CACHE_BYTES = 4 << 30  # Of records that stay in memory.
READERS = 8  # Threads, each of which reads one variable of a large record.
LARGE_BYTES = 4 << 20  # A record of more than this is large.


@dataclass(frozen=True)
class Stored:
    """How a training set holds a variable."""

    units: str
    mean: bool  # Its records are means, not instants.
    depth: Depth


@dataclass(frozen=True)
class Batch:
    """Some samples, each a window of consecutive records."""

    values: dict[str, Tensor]  # Each variable as (sample, record, [depth,] cell).
    times: list[int]  # The end of each sample's first record.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with the function applied to each variable."""
        return Batch({name: function(values) for name, values in self.values.items()}, self.times)


class TrainingSet:
    """One or more stores to train on. `years` are the training years, and `select` must come before any reading."""

    def __init__(self, locations: Sequence[str], years: tuple[int, int], cache_bytes: int = CACHE_BYTES) -> None:
        self.archives = [Archive(FileSettings(type="replay", path=[file.location])) for file in find(locations)]
        self.years = years
        self.calendar = Calendar()
        self._cache_bytes = cache_bytes
        self._stores: list[_Store] = []
        self._frame = Duration()
        self._readers = ThreadPoolExecutor(READERS, "esmdriver-records")
        self._load: Callable[[int, int], dict[str, Tensor]]  # From a store's number and a time to that record.

    def select(
        self,
        names: Sequence[str],
        grid: str,
        frame: Duration,
        depth: Sequence[float] | None,
        middles: Sequence[str] = (),
    ) -> dict[str, Stored]:
        """Fixes the variables that samples hold, and describes them. Without `depth` they have all their levels.

        Those in `middles` are instants in the middle of each frame.
        """
        self._frame = frame
        self._stores = stores = [
            _Store({name: _Variable(archive, name, grid, frame, depth, middle=name in middles) for name in names})
            for archive in self.archives
        ]
        first = stores[0].variables
        self.calendar = first[names[0]].records.calendar
        for archive, store in zip(self.archives, stores):
            if not len(store.ends):
                raise InputError(
                    f"The forcing in {archive.origin} is not at the times that this model needs. If it was prepared "
                    "for the middle of each frame, as for oceanflow, give 'model.forcing_time: middle'."
                )
            for name, variable in store.variables.items():
                if variable.stored != first[name].stored or variable.records.calendar != self.calendar:
                    raise InputError(
                        f"{archive.origin} and {self.archives[0].origin} differ in levels, calendar or `time`."
                    )

        channels = sum(len(variable.stored.depth or [0]) for variable in first.values())
        record_bytes = 4 * max(store.members for store in stores) * channels * named_grid(grid).cells
        readers = self._readers if record_bytes > LARGE_BYTES else None

        @lru_cache(self._cache_bytes // record_bytes)
        def load(store: int, time: int) -> dict[str, Tensor]:
            return stores[store].load(time, readers)

        self._load = load
        return {name: variable.stored for name, variable in first.items()}

    def records(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yields each record of the training years, with its end, as `(member, 1, [depth,] cell)`.

        Where records are closer than a frame, those of one phase come together, each a frame after the last.
        """
        for number, store in enumerate(self._stores):
            for time in sorted(self._within(store.ends, self.years).tolist(), key=self._phase):
                yield time, {name: values[:, None] for name, values in self._load(number, time).items()}

    def windows(self, length: int, years: tuple[int, int]) -> np.ndarray:
        """Returns the store, member and first time of each unbroken stretch of `length` frames in the years."""
        windows = []
        for number, store in enumerate(self._stores):
            ends = self._within(store.ends, years)
            in_a_row: dict[int, int] = {}  # How many frames follow each other from each one on.
            for time in ends[::-1].tolist():
                in_a_row[time] = 1 + in_a_row.get(self.calendar.add(time, self._frame), 0)
            firsts = [time for time in ends.tolist() if in_a_row[time] >= length]
            windows += [(number, member, time) for time in firsts for member in range(store.members)]
        if not windows:
            raise InputError(f"The training data hold no {length} records in a row within {years[0]} to {years[1]}.")
        return np.array(windows)

    def batch(self, windows: np.ndarray, length: int) -> Batch:
        """Reads some of the `windows`, each of `length` records."""
        records = []
        for store, member, first in windows.tolist():
            for k in range(length):
                record = self._load(store, self.calendar.add(first, self._frame, k))
                records.append({name: values[member] for name, values in record.items()})
        values = {
            name: torch.stack([record[name] for record in records]).unflatten(0, (-1, length)) for name in records[0]
        }
        return Batch(values, times=windows[:, 2].tolist())

    def _phase(self, time: int) -> int:
        return 0 if self._frame.months else time % self._frame.seconds

    def _within(self, ends: np.ndarray, years: tuple[int, int]) -> np.ndarray:
        start = self.calendar.time(years[0], 1, 1)
        stop = self.calendar.time(years[1] + 1, 1, 1)
        return ends[(ends > start) & (ends <= stop)]


class _Store:
    """The selected variables of one store."""

    def __init__(self, variables: dict[str, "_Variable"]) -> None:
        self.variables = variables
        self.members = max(variable.members for variable in variables.values())
        common = set.intersection(*(set(variable.index_at) for variable in variables.values()))
        self.ends = np.array(sorted(common))  # Of the frames that have every variable.

    def load(self, time: int, readers: ThreadPoolExecutor | None) -> dict[str, Tensor]:
        """One record of each variable, as `(member, [depth,] cell)`. With `readers`, they are read side by side."""
        variables = self.variables.values()
        if readers:
            values = list(readers.map(lambda variable: variable.load(time, alone=True), variables))
        else:
            values = [variable.load(time, alone=False) for variable in variables]
        return {name: x.expand(self.members, *x.shape[1:]) for name, x in zip(self.variables, values)}


class _Variable:
    """One variable of one store, which has been checked against what the model needs."""

    def __init__(
        self, archive: Archive, name: str, grid: str, frame: Duration, depth: Sequence[float] | None, middle: bool
    ) -> None:
        header = archive.headers[0].variables.get(name)
        field = field_of(name, header.text("units") if header else "1")
        records = None if header is None else archive.records(field)
        if not records:
            raise InputError(f"{archive.origin} has no {name}. Its stream needs that variable, and 'members: true'.")
        self.records = records
        layout = records.layouts[0]
        self.members = layout.members
        if layout.space.grid != named_grid(grid):
            raise InputError(f"{archive.origin} is on the grid {layout.space.grid}, and the model is on {grid}.")

        starts, ends = records.timeline.bounds.T
        spacing = _spacing(records.calendar, ends, frame, may_be_finer=not middle)
        if spacing is None:
            raise InputError(f"The model needs a record every {frame}, which {archive.origin} does not have.")
        holds_means = bool(starts[0] < ends[0])
        if middle and holds_means:
            raise InputError(
                f"{archive.origin} has {name} as means, and the model takes it in the middle of each frame. "
                "Give 'model.forcing_time: mean'."
            )
        # A frame's mean may take several records. One that is cut short, at either end of a run, is left out.
        self._count = frame.nominal // spacing.nominal if holds_means else 1
        frame_starts = np.array([records.calendar.add(end, frame, -1) for end in ends.tolist()])
        lasts = [
            k
            for k in range(self._count - 1, len(ends))
            if starts[k - self._count + 1] == frame_starts[k] or not holds_means
        ]
        to_frame_end = frame.seconds // 2 if middle else 0
        self.index_at = {int(ends[k]) + to_frame_end: k for k in lasts}  # Each frame's last record, by its end.

        self._levels = None
        selected_depth = layout.depth
        if layout.depth and depth:
            if missing := [level for level in depth if level not in layout.depth]:
                raise InputError(f"{layout.what} has the levels {list(layout.depth)}, and none at {missing[0]:g} m.")
            self._levels = [layout.depth.index(level) for level in depth]
            selected_depth = tuple(depth)
        self.stored = Stored(field.units, holds_means, selected_depth)

    def load(self, time: int, alone: bool) -> Tensor:
        last = self.index_at[time]
        parts = [self.records.load(record, alone) for record in range(last - self._count + 1, last + 1)]
        values = parts[0] if len(parts) == 1 else torch.stack(parts).mean(0, dtype=torch.float64).float()
        return values[:, self._levels] if self._levels else values


def _spacing(calendar: Calendar, ends: np.ndarray, frame: Duration, may_be_finer: bool) -> Duration | None:
    """Returns the time between some records, if it is the frame or divides it."""
    if len(ends) < 2:
        return None
    if calendar.add(int(ends[1]), frame, -1) == ends[0]:
        return frame
    seconds = int(ends[1] - ends[0])
    return Duration(seconds=seconds) if may_be_finer and not frame.months and frame.seconds % seconds == 0 else None
