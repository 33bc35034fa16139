"""A run's stream, record by record, as tensors on a grid, for scores, comparisons and pictures."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import zarr
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.errors import InputError
from esmdriver.files import retry
from esmdriver.grids import cf
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.rundir.completeness import record_bounds
from esmdriver.rundir.results import NotWritten, Results, Run
from esmdriver.sources import stores


class Stored:
    """Only complete records count. A region of HEALPix is put back on its whole grid."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.settings, self.location = run, name, run.settings(name), run.location(name)
        self._group = run.group(name)
        self._direct = cache(partial(stores.Direct, self.location))
        self._arrays: dict[str, Any] = {}
        self._names = set(self._group.metadata.consolidated_metadata.metadata)  # type: ignore[union-attr]
        self.attrs: dict = dict(self._group.attrs)
        self.start = run.calendar.parse(self.attrs["start"])
        times = self.start + record_bounds(self._group)
        self.bounds = times[times[:, 1] <= run.calendar.parse(self.attrs["complete_until"])]

    def has(self, name: str) -> bool:
        return name in self._names

    def _array(self, name: str) -> zarr.Array:
        if name not in self._arrays:
            self._arrays[name] = self._group[name]
        return self._arrays[name]

    def about(self, name: str) -> dict:
        """An array's attributes."""
        return dict(self._array(name).attrs)

    def _get(self, name: str, where: Any) -> np.ndarray:
        array, record = self._array(name), isinstance(where, int) and "://" not in self.location
        try:
            values = self._direct(name).read(where, array.nbytes // array.shape[0]) if record else None
            return np.asarray(retry(self.location, partial(array.__getitem__, where)) if values is None else values)
        except (OSError, ValueError, RuntimeError) as error:
            what = f"{name} in {self.location}"
            if isinstance(where, int):
                date = self.run.calendar.text(int(self.bounds[where, 1]))
                what = f"the record of {date} in {self.location}/{name}/c/{where // array.chunks[0]}"
            raise InputError(
                f"Cannot read {what}: {error}. If it is damaged, delete it and run the namelist again."
            ) from error

    def whole(self, name: str) -> np.ndarray:
        return self._get(name, ...)

    def index(self, name: str) -> np.ndarray:
        """`(record, member, [depth])`."""
        return self._get(name, slice(len(self.bounds)))

    @cached_property
    def grid(self) -> Grid:
        return cf.grid_from(self.about("crs") if self.has("crs") else None, self.whole)

    @cached_property
    def _cells(self) -> np.ndarray | None:
        return self.whole("cell") if self.has("crs") and self._array("cell").size < self.grid.cells else None

    def _on_grid(self, values: np.ndarray, fill: float) -> np.ndarray:
        values = values.reshape(*values.shape[: -len(self.grid.shape)], -1)
        if self._cells is None:
            return values
        whole = np.full((*values.shape[:-1], self.grid.cells), fill, values.dtype)
        whole[..., self._cells] = values
        return whole

    @cached_property
    def sea(self) -> np.ndarray:
        """The share of each cell."""
        return self._on_grid(self.whole("wet_area"), 0) / EARTH_RADIUS**2 / self.grid.area

    def _axes(self, name: str) -> Sequence[str]:
        return getattr(self._array(name).metadata, "dimension_names", ())

    def depth_axis(self, name: str) -> str:
        return next((axis for axis in self._axes(name) if axis.startswith("depth")), "")

    def depth(self, name: str) -> Depth:
        return tuple(self.whole(axis).tolist()) if (axis := self.depth_axis(name)) else None

    def centre(self, variable: str) -> str | None:
        """The array that holds a variable's members, or failing that their mean."""
        return next((name for name in (variable, f"{variable}_mean") if self.has(name)), None)

    def maps(self, names: Sequence[str], records: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """Each array as `(member or 1, level, cell)`, read one record ahead."""

        def read(record: int) -> dict[str, Tensor]:
            return {name: self._map(name, record) for name in names}

        with ThreadPoolExecutor(1, "esmdriver-read") as reader:
            coming = [reader.submit(read, record) for record in records[:1]]
            for k in range(len(records)):
                coming += [reader.submit(read, record) for record in records[k + 1 : k + 2]]
                yield coming.pop(0).result()

    def _map(self, name: str, record: int) -> Tensor:
        values = self._on_grid(self._get(name, int(record)), np.nan)
        return torch.from_numpy(values).view(len(values) if "member" in self._axes(name) else 1, -1, self.grid.cells)


def written(results: Results, name: str) -> list[Stored]:
    """The stream of each start that has a complete record."""
    results.require_every_start()
    streams = []
    for run in results.runs.values():
        with suppress(NotWritten):
            streams.append(Stored(run, name))
    return [stream for stream in streams if len(stream.bounds)]
