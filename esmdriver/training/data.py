"""Training sets: history stores of states and of the forcing as it was received. Each member is a trajectory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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


@dataclass(frozen=True)
class Stored:
    units: str
    mean: bool
    depth: Depth


@dataclass(frozen=True)
class Batch:
    values: dict[str, Tensor]  # Each variable as (sample, record, [depth,] cell).
    times: list[int]  # The end of each sample's first record.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch({name: function(values) for name, values in self.values.items()}, self.times)


class TrainingSet:
    def __init__(self, locations: Sequence[str], years: tuple[int, int], cache: int = CACHE_BYTES) -> None:
        self._cache = cache
        self.archives = [Archive(FileSettings(type="replay", path=[file.location])) for file in find(locations)]
        self.years, self.calendar = years, Calendar()
        self._ends: list[np.ndarray] = []  # For each store, the times of its whole records.
        self._members: list[int] = []
        self._frame = Duration()
        self._readers = ThreadPoolExecutor(READERS, "esmdriver-records")
        self._load: Callable[[int, int], dict[str, Tensor]]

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
        stores = [
            {name: _Column(archive, name, grid, frame, depth, name in middles) for name in names}
            for archive in self.archives
        ]
        lead = stores[0]
        self.calendar = lead[names[0]].records.calendar
        for archive, store in zip(self.archives, stores):
            if any((c.stored, c.records.calendar) != (lead[name].stored, self.calendar) for name, c in store.items()):
                raise InputError(
                    f"{archive.origin} and {self.archives[0].origin} differ in levels, calendar or `time`."
                )
            self._ends.append(np.array(sorted(set.intersection(*(set(column.places) for column in store.values())))))
            self._members.append(max(column.members for column in store.values()))

        def load(store: int, time: int) -> dict[str, Tensor]:
            values = dict(zip(names, each(lambda column: column.load(time, large), stores[store].values())))
            return {name: x.expand(self._members[store], *x.shape[1:]) for name, x in values.items()}

        levels = sum(len(column.stored.depth or [0]) for column in lead.values())
        size = 4 * max(self._members) * levels * named_grid(grid).cells
        large = size > 1 << 22
        each: Any = self._readers.map if large else map
        self._load = lru_cache(self._cache // size)(load)
        return {name: column.stored for name, column in lead.items()}

    def _within(self, store: int, years: tuple[int, int]) -> np.ndarray:
        ends = self._ends[store]
        return ends[(ends > self.calendar.time(years[0], 1, 1)) & (ends <= self.calendar.time(years[1] + 1, 1, 1))]

    def records(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each record of the training years, with its end, as `(member, 1, [depth,] cell)`."""
        for store in range(len(self.archives)):
            for time in self._within(store, self.years).tolist():
                yield time, {name: values[:, None] for name, values in self._load(store, time).items()}

    def windows(self, length: int, years: tuple[int, int]) -> np.ndarray:
        """[window, 3]: the store, member and first time of each unbroken stretch of `length` records in the years."""
        found = []
        for store, members in enumerate(self._members):
            ends = self._within(store, years)
            firsts = ends[: max(0, len(ends) - length + 1)]
            lasts = [self.calendar.add(time, self._frame, length - 1) for time in firsts.tolist()]
            firsts = firsts[ends[length - 1 :] == lasts]
            found += [(store, member, time) for time in firsts for member in range(members)]
        if not found:
            raise InputError(f"The training data hold no {length} records in a row within {years[0]} to {years[1]}.")
        return np.array(found)

    def batch(self, windows: np.ndarray, length: int) -> Batch:
        samples = [
            (member, [self._load(store, self.calendar.add(time, self._frame, k)) for k in range(length)])
            for store, member, time in windows.tolist()
        ]
        names = samples[0][1][0]
        values = {name: torch.stack([r[name][m] for m, records in samples for r in records]) for name in names}
        return Batch(values, windows[:, 2].tolist()).map(lambda x: x.unflatten(0, (-1, length)))


class _Column:
    """One variable of one store."""

    def __init__(
        self, archive: Archive, name: str, grid: str, frame: Duration, depth: Sequence[float] | None, middle: bool
    ) -> None:
        own = archive.headers[0].variables.get(name)
        field = field_of(name, own.text("units") if own else "1")
        if own is None or not (records := archive.records(field)):
            raise InputError(f"{archive.origin} has no {name}. Its stream needs that variable, and 'members: true'.")
        self.records = records
        layout, (starts, ends) = records.layouts[0], self.records.timeline.bounds.T
        if layout.space.grid != named_grid(grid):
            raise InputError(f"{archive.origin} is on the grid {layout.space.grid}, and the model is on {grid}.")
        befores = np.array([records.calendar.add(end, frame, -1) for end in ends.tolist()])
        if len(ends) < 2 or befores[1] != ends[0]:
            raise InputError(f"The model needs a record every {frame}, which {archive.origin} does not have.")
        if middle and starts[0] < ends[0]:
            raise InputError(
                f"{archive.origin} has {name} as means, and the model takes it in the middle of each frame. "
                "Give 'model.forcing_time: mean'."
            )
        self.members, self._levels = layout.members, None
        if layout.depth and depth:
            if missing := [level for level in depth if level not in layout.depth]:
                raise InputError(f"{layout.what} has the levels {list(layout.depth)}, and none at {missing[0]:g} m.")
            self._levels = [layout.depth.index(level) for level in depth]
        self.stored = Stored(
            field.units, bool(starts[0] < ends[0]), tuple(depth) if self._levels and depth else layout.depth
        )
        whole = np.flatnonzero((starts == ends) | (starts == befores))
        self.places = {int(ends[k]) + middle * frame.seconds // 2: int(k) for k in whole}

    def load(self, time: int, alone: bool) -> Tensor:
        values = self.records.load(self.places[time], alone)
        return values[:, self._levels] if self._levels else values
