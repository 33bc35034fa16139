"""The grid on which a stream shows its maps: the whole globe, a region of it, a zonal mean or a section."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon, Patch, named_grid
from esmdriver.namelist.output import StreamSettings
from esmdriver.namelist.regions import Region
from esmdriver.sources import regions
from esmkernels.transfer import to_device


class View:
    def __init__(self, label: str, settings: StreamSettings, native: Grid) -> None:
        self._native, self._label, region = native, label, settings.region or Region()
        self.grid = self._whole = native if settings.grid == "native" else named_grid(settings.grid)
        self._region = region
        self._cells: np.ndarray | None = None  # Those of the whole grid that are kept.
        self._shown: np.ndarray | bool = True  # Which of those lie in the region.
        self._used: np.ndarray | bool = True  # The native cells that count.
        if settings.average:
            self.grid = self._whole = self._averaged(region, settings.average)
            self._used = (
                regions.at_centres(region.model_copy(update={"lat": (-90, 90), "lon": (0, 360)}), native) >= 0.5
            )
        elif settings.region:
            self._cut(regions.at_centres(region, self.grid) >= 0.5)
        # A mean along a circle is of the eastward and northward parts themselves.
        self.turns_vectors = self._whole != native and not settings.average

    def _averaged(self, region: Region, axis: str) -> LatLon:
        """One column, or one row, of a lat-lon grid that is as fine as the stream's."""
        base = named_grid(f"{90 / self.grid.nside}deg") if isinstance(self.grid, Healpix) else self.grid
        assert isinstance(base, LatLon)
        box, (west, east) = LatLon.box(*region.lat, *region.lon), region.lon
        if axis == "lon":
            centres = base.rows.centres
            return LatLon(self._part(base.rows, centres.clip(*region.lat) == centres), box.columns)
        inside = np.asarray((base.columns.centres - west) % 360 <= ((east - west) % 360 or 360))
        return LatLon(box.rows, self._part(base.columns, inside))

    def _part(self, axis: Axis, kept: np.ndarray) -> Axis:
        self._require(kept)
        return Axis(axis.centres[kept], axis.bounds[kept])

    def _cut(self, inside: np.ndarray) -> None:
        self._require(inside)
        if isinstance(self.grid, LatLon):
            rows, columns = (np.asarray(inside.reshape(self.grid.shape).any(axis)) for axis in (1, 0))
            self._cells = np.flatnonzero(np.outer(rows, columns))
            self.grid = LatLon(self._part(self.grid.rows, rows), self._part(self.grid.columns, columns))
        else:
            assert isinstance(self.grid, Healpix)
            self._cells = np.flatnonzero(inside)
            self.grid = Patch(self.grid, self._cells)
        self._shown = inside[self._cells]

    def _require(self, cells: np.ndarray) -> None:
        if not cells.any():
            raise InputError(f"{self._label}: the region holds no cell of sea on the grid {self._whole}. Widen it.")

    def of(self, wet: np.ndarray, component: int | None) -> tuple[Callable[[Tensor], Tensor], np.ndarray]:
        """The way from a native field with this mask, and the sea's area in each cell that results."""
        regridder = None
        if self._whole != self._native:
            regridder = Regridder(self._native, wet & self._used, self._whole, component=component)
        area = regridder.wet_area if regridder else wet * self._whole.area
        cells = None if self._cells is None else torch.from_numpy(self._cells)

        def place(values: Tensor) -> Tensor:
            values = regridder(values) if regridder else values
            return values if cells is None else values.index_select(-1, to_device(cells, values.device))

        if self._region.point and not area[..., self._cells].any():
            raise InputError(
                f"{self._label}: the region holds no cell of sea on the grid {self._whole}."
                + regions.nearest_sea_hint(self._region, self._whole, area)
            )
        area = area if self._cells is None else area[..., self._cells] * self._shown
        self._require(area)
        return place, area
