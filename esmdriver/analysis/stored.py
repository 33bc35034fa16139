"""A run's stream, record by record, as tensors on a grid, for scores, comparisons and pictures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
import zarr
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.errors import InputError
from esmdriver.files import is_url, retry
from esmdriver.grids import cf
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.rundir.completeness import record_bounds
from esmdriver.rundir.results import NotWritten, Results, Run
from esmdriver.sources import stores
from esmdriver.timerule import combine

T = TypeVar("T")
R = TypeVar("R")


class StoredStream:
    """A reader of the complete records of one stream. A region of HEALPix is put back on its whole grid."""

    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.name = name
        self.settings = run.settings(name)
        self.location = run.location(name)
        self._group = run.group(name)
        self._direct_reader = cache(partial(stores.Direct, self.location))
        self._arrays: dict[str, Any] = {}
        self._names = set(self._group.metadata.consolidated_metadata.metadata)  # type: ignore[union-attr]
        self.attrs: dict = dict(self._group.attrs)
        self.start = run.calendar.parse(self.attrs["start"])
        bounds = self.start + record_bounds(self._group)
        self.bounds = bounds[bounds[:, 1] <= run.calendar.parse(self.attrs["complete_until"])]  # `(record, 2)`

    @property
    def members(self) -> int:
        """The size of the run's ensemble, whether or not each member is stored."""
        return self.attrs["members"]

    @property
    def end(self) -> int:
        """The time at which the last complete record ends."""
        return int(self.bounds[-1, 1])

    @cached_property
    def grid(self) -> Grid:
        """The grid of the maps."""
        return cf.grid_from(self.attributes("crs") if self.has("crs") else None, self.whole_array)

    @cached_property
    def sea_share(self) -> np.ndarray:
        """The share of each cell that is sea."""
        return self._on_whole_grid(self.whole_array("wet_area"), 0) / EARTH_RADIUS**2 / self.grid.area

    @property
    def quantities(self) -> list[str]:
        """The names of what it has maps of."""
        return self.settings["variables"]

    def has(self, name: str) -> bool:
        """Returns whether the store has an array."""
        return name in self._names

    def attributes(self, name: str) -> dict:
        """Returns an array's attributes."""
        return dict(self._array(name).attrs)

    def members_or_mean(self, variable: str) -> str | None:
        """Returns the name of the array that holds a variable's members, or failing that their mean."""
        return next((name for name in (variable, f"{variable}_mean") if self.has(name)), None)

    def depth_axis(self, name: str) -> str:
        """Returns the name of an array's depth axis, which is empty if it has none."""
        return next((axis for axis in self._axes(name) if axis.startswith("depth")), "")

    def depth(self, name: str) -> Depth:
        """Returns an array's levels, if it has any."""
        axis = self.depth_axis(name)
        return tuple(self.whole_array(axis).tolist()) if axis else None

    def whole_array(self, name: str) -> np.ndarray:
        """Returns all of an array, such as a coordinate."""
        return self._read(name, ...)

    def index(self, name: str) -> np.ndarray:
        """Returns an index as `(record, member, [depth])`."""
        return self._read(name, slice(len(self.bounds)))

    def maps(self, names: Sequence[str], records: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """Yields some arrays at each record, as `(member or 1, level, cell)`. It reads one record ahead."""
        return one_ahead(partial(self.record, names), records)

    def record(self, names: Sequence[str], record: int) -> dict[str, Tensor]:
        """Returns some arrays at one record, as `(member or 1, level, cell)`."""
        return {name: self._map(name, record) for name in names}

    def _array(self, name: str) -> zarr.Array:
        if name not in self._arrays:
            self._arrays[name] = self._group[name]
        return self._arrays[name]

    def _axes(self, name: str) -> Sequence[str]:
        return getattr(self._array(name).metadata, "dimension_names", ())

    def _read(self, name: str, where: Any) -> np.ndarray:
        array = self._array(name)
        is_record = isinstance(where, int)
        try:
            if is_record and not is_url(self.location):
                values = self._direct_reader(name).read(where, array.nbytes // array.shape[0])
                if values is not None:
                    return np.asarray(values)
            return np.asarray(retry(self.location, partial(array.__getitem__, where)))
        except (OSError, ValueError, RuntimeError) as error:
            what = f"{name} in {self.location}"
            if is_record:
                date = self.run.calendar.text(int(self.bounds[where, 1]))
                what = f"the record of {date} in {self.location}/{name}/c/{where // array.chunks[0]}"
            raise InputError(
                f"Cannot read {what}: {error}. If it is damaged, delete it and run the namelist again."
            ) from error

    def _map(self, name: str, record: int) -> Tensor:
        values = self._on_whole_grid(self._read(name, int(record)), np.nan)
        members = len(values) if "member" in self._axes(name) else 1
        return torch.from_numpy(values).view(members, -1, self.grid.cells)

    @cached_property
    def _region_cells(self) -> np.ndarray | None:
        """The cells of a region of HEALPix."""
        if self.has("crs") and self._array("cell").size < self.grid.cells:
            return self.whole_array("cell")
        return None

    def _on_whole_grid(self, values: np.ndarray, fill: float) -> np.ndarray:
        values = values.reshape(*values.shape[: -len(self.grid.shape)], -1)
        if self._region_cells is None:
            return values
        whole = np.full((*values.shape[:-1], self.grid.cells), fill, values.dtype)
        whole[..., self._region_cells] = values
        return whole


class MeanOverStarts(StoredStream):
    """A stream's mean over a campaign's starts, by member and lead. It has the first start's dates."""

    def __init__(self, runs: Sequence[Run], name: str) -> None:
        super().__init__(runs[0], name)
        self._starts = [StoredStream(run, name) for run in runs]
        self.bounds = self.bounds[: min(len(stream.bounds) for stream in self._starts)]

    def index(self, name: str) -> np.ndarray:
        """Returns an index's mean as `(record, member, [depth])`."""
        return np.mean([stream.index(name)[: len(self.bounds)] for stream in self._starts], 0, float)

    def maps(self, names: Sequence[str], records: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """Yields the mean of some arrays at each record."""
        for record in records:
            yield {name: combine((stream._map(name, record), 1.0) for stream in self._starts) for name in names}


def one_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yields `read(item)` for each item, while another thread reads the next."""
    with ThreadPoolExecutor(1, "esmdriver-read") as reader:
        pending = []
        for item in items:
            pending.append(reader.submit(read, item))
            if len(pending) > 1:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


def streams_with_records(results: Results, name: str, kind: type[StoredStream] = StoredStream) -> list[StoredStream]:
    """Returns the stream of each start that has a complete record, opened as a `kind`."""
    results.require_every_start()
    streams = []
    for run in results.runs.values():
        with suppress(NotWritten):
            if name in run.namelist["history"]:
                streams.append(kind(run, name))
    return [stream for stream in streams if len(stream.bounds)]
