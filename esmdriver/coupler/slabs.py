"""Reads and regrids a large field a few levels at a time, and only on the levels that are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.coupler.remapping import interpolation
from esmdriver.coupler.source_field import SourceField
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import digest

MAX_KEPT_BYTES = 1 << 26  # If the needed levels of a record take no more, the latest records stay in memory.

_masks: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()


@dataclass(frozen=True)
class Slab:
    """Some levels of a field, or all of them."""

    parts: Sequence[SourceField]  # A scalar, or a vector's two components.
    wet: np.ndarray  # `([depth,] cell)`: where all parts have values in their first record.
    zeros: int  # How many of the first part's values there are zero, if they were counted.

    @classmethod
    def of(cls, parts: Sequence[SourceField], first_records: Sequence[int], count_zeros: bool) -> "Slab":
        """Reads one record of each part, to find the slab's land."""
        records = [part.record(record).numpy() for part, record in zip(parts, first_records)]
        wet = reduce(np.logical_and, map(has_values, records))
        zeros = _count_zeros(records[0][0], wet) if count_zeros else 0
        return cls(parts, wet, zeros)


class Slabs:
    """The slabs that hold the levels which make some depths. `what` names the field in messages.

    The two components of a vector share one, so that a record is read once for both.
    """

    def __init__(
        self, parts: Sequence[SourceField], first_records: Sequence[int], depth: Depth, count_zeros: bool, what: str
    ) -> None:
        levels = parts[0].depth
        loader = parts[0].slab_loader
        assert loader and levels and depth
        series = parts[0].series
        has_sea = np.ones(len(levels), bool)  # As far as is known.
        while True:  # A level that proves to be all land gives way to its neighbours.
            used, _ = interpolation(levels, has_sea, depth, what)
            keeps = 4 * series.members * len(used) * series.grid.cells <= MAX_KEPT_BYTES
            groups = filter(None, ([level for level in slab if level in used] for slab in loader.slabs))
            fields = ([part.at_levels(group, keeps) for part in parts] for group in groups)
            slabs = [Slab.of(own_parts, first_records, count_zeros) for own_parts in fields]
            has_sea[used] = np.concatenate([slab.wet.any(1) for slab in slabs])
            if has_sea[used].all() or not has_sea[used].any():
                break
        self.levels = tuple(levels[level] for level in used)
        self.wet = _shared(np.concatenate([slab.wet for slab in slabs]))
        self._firsts = [0, *accumulate(len(slab.wet) for slab in slabs[:-1])]
        self.slabs = [replace(slab, wet=wet) for slab, wet in zip(slabs, np.split(self.wet, self._firsts[1:]))]
        self.regridders: dict[int | None, Regridder] = {}  # For each component that someone reads.
        self._regridded = lru_cache(4)(self._regrid)

    def regridded(self, component: int | None, t0: int, t1: int, smooth: bool) -> Tensor:
        """Returns a component's mean from t0 to t1, or its instant, on the other grid and the field's own `levels`."""
        return self._regridded(tuple(self.regridders), t0, t1, smooth)[component]

    def _regrid(self, components: Sequence[int | None], t0: int, t1: int, smooth: bool) -> dict[int | None, Tensor]:
        pieces: dict[int | None, list[Tensor]] = {component: [] for component in components}
        for slab, first in zip(self.slabs, self._firsts):
            values = [part.read(t0, t1, smooth) for part in slab.parts]
            for component in components:
                pieces[component].append(self.regridders[component].of_levels(values, first))
            del values  # Before the next slab is read.
        return {component: torch.cat(parts, -2) for component, parts in pieces.items()}


def has_values(record: np.ndarray) -> np.ndarray:
    """Returns where all members of a record have values, as `([depth,] cell)`."""
    return reduce(np.logical_and, map(np.isfinite, record))


def _count_zeros(values: np.ndarray, wet: np.ndarray) -> int:
    """Counts the wet cells that hold 0, or 0 degrees Celsius."""
    cells = wet.shape[-1]
    count = 0
    for level, level_wet in zip(values.reshape(-1, cells), wet.reshape(-1, cells)):
        count += int(np.count_nonzero(((level == 0) | (abs(level - 273.15) < 5e-5)) & level_wet))
    return count


def _shared(wet: np.ndarray) -> np.ndarray:
    """Returns an equal mask that is already in memory, if any. The fields of an ocean mostly have the same land."""
    return _masks.setdefault((wet.shape, digest(np.packbits(wet))), wet)
