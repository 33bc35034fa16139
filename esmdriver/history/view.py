"""The grid on which a stream stores its maps: the whole globe, a region of it, a zonal mean or a section."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import Axis, Grid, Healpix, LatLon, cropped, named_grid
from esmdriver.namelist.output import StreamSettings
from esmdriver.namelist.regions import Region
from esmdriver.sources import regions
from esmkernels.transfer import to_device


@dataclass(frozen=True)
class Projection:
    """The way from one field on the model's grid to the stream's grid. The arrays are `([depth,] cell)`."""

    apply: Callable[[Tensor], Tensor]
    wet_area: np.ndarray  # The sea's area in each cell, on the unit sphere.
    has_value: np.ndarray


class View:
    """A stream's `grid`, `region` and `average`, for a model on the grid `native`."""

    def __init__(self, label: str, settings: StreamSettings, native: Grid) -> None:
        self._label = label
        self._native = native
        self._is_average = settings.average is not None
        self._whole = native if settings.grid == "native" else named_grid(settings.grid)  # Before a region is cut out.
        self.grid = self._whole
        self._kept_cells: np.ndarray | None = None  # Those of the whole grid, if a region is cut out.
        self._in_region: np.ndarray | bool = True  # For each of the kept cells.
        self._in_mask: np.ndarray | bool = True  # The native cells that count in an average.

        region = settings.region or Region()
        self._region = region
        if settings.average:
            self._whole = self._averaged_grid(region, settings.average)
            self.grid = self._whole
            mask_alone = region.model_copy(update={"lat": (-90, 90), "lon": (0, 360)})
            self._in_mask = regions.at_centres(mask_alone, native) >= 0.5
        elif settings.region:
            self._cut_to(regions.at_centres(region, self.grid) >= 0.5)

        self.regrids = self._whole != native
        # A mean along a circle is of the eastward and northward parts themselves.
        self.turns_vectors = self.regrids and not self._is_average

    def projection(self, defined: np.ndarray, sea: np.ndarray, component: int | None) -> Projection:
        """Returns the projection of a field that has values in the cells `defined`, of which `sea` are at sea.

        Means are over the sea. A field such as the air's temperature also has values on land, and a map keeps them in
        the cells that have no sea at all, since a training set needs them. `component` is as for `Regridder`.
        """
        regrid: Callable[[Tensor], Tensor] | None = None
        if self.regrids:
            over_sea = Regridder(self._native, sea & self._in_mask, self._whole, component=component)
            regrid = over_sea
            wet_area = over_sea.wet_area
            has_value = wet_area > 0
            if not self._is_average and not np.array_equal(defined, sea):
                over_all = Regridder(self._native, defined, self._whole, component=component)
                regrid = _with_land(over_sea, over_all)
                has_value = over_all.wet_area > 0
        else:
            wet_area = sea * self._whole.area
            has_value = defined

        cells = None
        if self._kept_cells is not None:
            if self._region.point and not has_value[..., self._kept_cells].any():
                hint = regions.nearest_sea_hint(self._region, self._whole, wet_area)
                raise InputError(f"{self._label}: the region covers no sea on the grid {self._whole}.{hint}")
            cells = torch.from_numpy(self._kept_cells)
            wet_area = wet_area[..., self._kept_cells] * self._in_region
            has_value = has_value[..., self._kept_cells] & self._in_region
        self._require_any(has_value)

        def apply(values: Tensor) -> Tensor:
            if regrid:
                values = regrid(values)
            if cells is not None:
                values = values.index_select(-1, to_device(cells, values.device))
            return values

        return Projection(apply, wet_area, has_value)

    def _averaged_grid(self, region: Region, axis: str) -> LatLon:
        """Returns one column, or one row, of a lat-lon grid that is as fine as the stream's."""
        base = named_grid(f"{90 / self.grid.nside}deg") if isinstance(self.grid, Healpix) else self.grid
        assert isinstance(base, LatLon)
        box = LatLon.box(*region.lat, *region.lon)
        if axis == "lon":
            lat = base.rows.centres
            return LatLon(self._part_of(base.rows, lat.clip(*region.lat) == lat), box.columns)
        west, east = region.lon
        width = (east - west) % 360 or 360
        inside = np.asarray((base.columns.centres - west) % 360 <= width)
        return LatLon(box.rows, self._part_of(base.columns, inside))

    def _part_of(self, axis: Axis, kept: np.ndarray) -> Axis:
        self._require_any(kept)
        return axis.part(kept)

    def _cut_to(self, inside: np.ndarray) -> None:
        self._require_any(inside)
        self.grid, self._kept_cells = cropped(self.grid, inside)
        self._in_region = inside[self._kept_cells]

    def _require_any(self, cells: np.ndarray) -> None:
        if not cells.any():
            raise InputError(f"{self._label}: the region covers no sea on the grid {self._whole}. Widen it.")


def _with_land(over_sea: Regridder, over_all: Regridder) -> Callable[[Tensor], Tensor]:
    """Returns a regridding that takes the sea's mean in each cell that has sea, and the land's in the others."""
    has_sea = torch.from_numpy(over_sea.wet_area > 0)

    def regrid(values: Tensor) -> Tensor:
        return torch.where(to_device(has_sea, values.device), over_sea(values), over_all(values))

    return regrid
