"""A stored stream on another grid, for `export`. Its maps are regridded as they are read."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from esmdriver.fields import VECTORS
from esmdriver.grids import cf
from esmdriver.grids.overlap import overlap
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import EARTH_RADIUS, Grid, cropped

_SPACE_AXES = ("lat", "lon", "cell")


def on_grid(stream: xr.Dataset, target: Grid, is_linear_in_time: bool) -> xr.Dataset:
    """Returns a stream with its maps and its `wet_area` on the part of another grid that its cells overlap.

    Two components are regridded as a vector where they are still one: in members and their mean, if the records are
    `is_linear_in_time`, as means and instants are.
    """
    source = _Source(stream)
    if source.grid == target:
        return stream
    window = _window(source, target)
    space = cf.space_axes(window.grid)
    out = stream.drop_dims(source.axes).drop_vars("crs", errors="ignore")
    for name, array in cf.space_arrays(window.grid).items():
        out[name] = array.dims, array.values, dict(array.attrs)
    sea = _Mean(source.grid, source.sea_share > 0, source.sea_share, target)
    out["wet_area"] = tuple(space), window.cut(sea.area) * EARTH_RADIUS**2, stream.wet_area.attrs

    for key, stored in stream.data_vars.items():
        if "time" not in stored.dims or source.axes[0] not in stored.dims:
            continue
        parts = _vector_of(str(key), stream) if is_linear_in_time else [str(key)]
        component = parts.index(str(key)) if len(parts) > 1 else None
        regridded = _RegriddedArray([stream[part].variable for part in parts], component, source, window)
        dims = (*stored.dims[: -len(source.axes)], *space)
        attrs = stored.attrs | {"comment": f"Each value is the mean of the values on {source.grid} in its cell."}
        out[key] = xr.Variable(dims, indexing.LazilyIndexedArray(regridded), attrs)
    regridding = f"Regridded conservatively over the sea from {source.grid} to {target}."
    out.attrs = stream.attrs | {"history": f"{stream.attrs['history']} {regridding}"}
    return out.set_coords(["lat", "lon", "wet_area"])


def _vector_of(name: str, stream: xr.Dataset) -> list[str]:
    """Returns the eastward and northward arrays of which this is one, or else the array alone."""
    field = name.removesuffix("_mean")
    pair = [name.replace(field, part, 1) for part in VECTORS.get(field, ())]
    is_whole = pair and all(part in stream and stream[part].dims == stream[name].dims for part in pair)
    return pair if is_whole else [name]


class _Source:
    """The grid of a stream. A region of HEALPix is put back on its whole grid."""

    def __init__(self, stream: xr.Dataset) -> None:
        self.grid = cf.grid_from(stream.crs.attrs if "crs" in stream else None, lambda name: stream[name].values)
        self.axes: list[Hashable] = [axis for axis in _SPACE_AXES if axis in stream.dims]
        self.cells = stream.cell.values if "crs" in stream else np.arange(self.grid.cells)
        self.sea_share = np.nan_to_num(self.flat(stream.wet_area.values)) / EARTH_RADIUS**2 / self.grid.area

    def flat(self, values: np.ndarray) -> np.ndarray:
        """Returns maps as `(..., cell)`."""
        values = values.reshape(*values.shape[: -len(self.axes)], -1)
        if len(self.cells) == self.grid.cells:
            return values
        whole = np.full((*values.shape[:-1], self.grid.cells), np.nan, values.dtype)
        whole[..., self.cells] = values
        return whole


@dataclass(frozen=True)
class _Window:
    """The part of the target grid that is written."""

    whole: Grid
    grid: Grid
    cells: np.ndarray | slice  # Those of the whole grid.

    def cut(self, values: np.ndarray) -> np.ndarray:
        """Returns values on the whole grid, `(..., cell)`, as maps of the part."""
        return values[..., self.cells].reshape(*values.shape[:-1], *self.grid.shape)


def _window(source: _Source, target: Grid) -> _Window:
    """Returns the part of the target grid that a stream's cells overlap."""
    if math.isclose(source.grid.area[source.cells].sum(), 4 * math.pi):
        return _Window(target, target, slice(None))
    overlapped = overlap(target, source.grid)[:, source.cells].sum(1) > 0
    return _Window(target, *cropped(target, overlapped))


class _Mean:
    """A conservative mean over the `used` cells, each of which counts with a `share` of its area."""

    def __init__(
        self, source: Grid, used: np.ndarray, share: np.ndarray, target: Grid, component: int | None = None
    ) -> None:
        scalar = Regridder(source, used, target)
        self._regridder = scalar if component is None else Regridder(source, used, target, component=component)
        self._share = torch.tensor(share, dtype=torch.float32)
        self._mean_share = scalar(self._share.expand(used.shape).contiguous())
        self.area = np.where(scalar.wet_area > 0, scalar.wet_area * self._mean_share.numpy(), 0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Returns the means, with NaN in the cells that hold none of the used ones."""
        means = self._regridder(torch.from_numpy(values) * self._share) / self._mean_share
        return np.where(self.area > 0, means.numpy(), np.float32("nan"))


class _RegriddedArray(BackendArray):
    """One array on the target grid, from itself or from both `parts` of its vector. It reads a record at a time."""

    def __init__(self, parts: list[xr.Variable], component: int | None, source: _Source, window: _Window) -> None:
        self._parts = parts
        self._source = source
        self._window = window
        self._leading = 2 if "member" in parts[0].dims else 1  # The axes before depth and space.
        self.shape = (*parts[0].shape[: -len(source.axes)], *window.grid.shape)
        self.dtype = np.dtype(np.float32)

        first = (0,) * self._leading
        defined = np.all([np.isfinite(source.flat(part[first].values)) for part in parts], 0)
        at_sea = defined & (source.sea_share > 0)
        self._over_sea = _Mean(source.grid, at_sea, source.sea_share, window.whole, component)
        self._over_all = None  # An atmospheric field keeps its values in the cells that have no sea, as in a stream.
        if not np.array_equal(at_sea, defined):
            self._over_all = _Mean(source.grid, defined, np.ones(source.grid.cells), window.whole, component)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple) -> np.ndarray:
        time = key[0]
        members = key[1 : self._leading]
        within_map = (..., *key[self._leading :])
        if not isinstance(time, slice):
            return self._record(time, members)[within_map]
        return np.stack([self._record(record, members)[within_map] for record in range(self.shape[0])[time]])

    def _record(self, record: int, members: tuple) -> np.ndarray:
        parts = [self._source.flat(part[(record, *members)].values) for part in self._parts]
        values = parts[0] if len(parts) == 1 else np.stack(parts, -1 - self._over_sea.area.ndim)
        means = self._over_sea(values)
        if self._over_all:
            means = np.where(self._over_sea.area > 0, means, self._over_all(values))
        return self._window.cut(means)
