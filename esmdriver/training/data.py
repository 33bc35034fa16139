"""Training sets: history stores of states and of the forcing as it was received. Each member is a trajectory."""

from collections.abc import Callable, Iterator, Sequence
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
from esmdriver.sources.archive import Archive
from esmdriver.sources.files import find
from esmdriver.sources.settings import FileSettings

CACHE_BYTES = 4 << 30  # Of records that stay in memory.


@dataclass(frozen=True)
class Stored:
    units: str
    mean: bool
    depth: Depth


@dataclass(frozen=True)
class Batch:
    values: dict[str, Tensor]  # Each variable as (sample, record, [depth,] cell).
    times: list[int]  # The end of each sample's first record.


class TrainingSet:
    def __init__(self, locations: Sequence[str], years: tuple[int, int], cache: int = CACHE_BYTES) -> None:
        self._cache = cache
        self.archives = [Archive(FileSettings(type="replay", path=[file.location])) for file in find(locations)]
        self.years, self.calendar = years, Calendar()
        self._ends: list[np.ndarray] = []  # For each store, the times of its whole records.
        self._members: list[int] = []
        self._frame = 0
        self._load: Callable[[int, int], dict[str, Tensor]]

    def select(
        self, names: Sequence[str], grid: str, frame: Duration, depth: Sequence[float] | None
    ) -> dict[str, Stored]:
        """Fixes the variables that samples hold, and describes them. Without `depth` they have all their levels."""
        self._frame = frame.seconds
        stores = [{name: _Column(archive, name, grid, frame, depth) for name in names} for archive in self.archives]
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
            values = {name: column.load(time) for name, column in stores[store].items()}
            return {name: x.expand(self._members[store], *x.shape[1:]) for name, x in values.items()}

        levels = sum(len(column.stored.depth or [0]) for column in lead.values())
        self._load = lru_cache(self._cache // (4 * max(self._members) * levels * named_grid(grid).cells))(load)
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
            firsts = firsts[ends[length - 1 :] - firsts == (length - 1) * self._frame]
            found += [(store, member, time) for time in firsts for member in range(members)]
        if not found:
            raise InputError(f"The training data hold no {length} records in a row within {years[0]} to {years[1]}.")
        return np.array(found)

    def batch(self, windows: np.ndarray, length: int) -> Batch:
        samples = [
            (member, [self._load(store, time + k * self._frame) for k in range(length)])
            for store, member, time in windows.tolist()
        ]
        names = samples[0][1][0]
        values = {
            name: torch.stack([torch.stack([r[name][m] for r in records]) for m, records in samples]) for name in names
        }
        return Batch(values, windows[:, 2].tolist())


class _Column:
    """One variable of one store."""

    def __init__(self, archive: Archive, name: str, grid: str, frame: Duration, depth: Sequence[float] | None) -> None:
        own = archive.headers[0].variables.get(name)
        field = field_of(name, own.text("units") if own else "1")
        if own is None or not (records := archive.records(field)):
            raise InputError(f"{archive.origin} has no {name}. Its stream needs that variable, and 'members: true'.")
        self.records = records
        layout, (starts, ends) = records.layouts[0], self.records.timeline.bounds.T
        if layout.space.grid != named_grid(grid):
            raise InputError(f"{archive.origin} is on the grid {layout.space.grid}, and the model is on {grid}.")
        if len(ends) < 2 or ends[1] - ends[0] != frame.seconds:
            raise InputError(f"The model needs a record every {frame}, which {archive.origin} does not have.")
        self.members, self._levels = layout.members, None
        if layout.depth and depth:
            if missing := [level for level in depth if level not in layout.depth]:
                raise InputError(f"{layout.what} has the levels {list(layout.depth)}, and none at {missing[0]:g} m.")
            self._levels = [layout.depth.index(level) for level in depth]
        self.stored = Stored(
            field.units, bool(starts[0] < ends[0]), tuple(depth) if self._levels and depth else layout.depth
        )
        self.places = {int(ends[k]): int(k) for k in np.flatnonzero(np.isin(ends - starts, (0, frame.seconds)))}

    def load(self, time: int) -> Tensor:
        values = self.records.load(self.places[time])
        return values[:, self._levels] if self._levels else values
