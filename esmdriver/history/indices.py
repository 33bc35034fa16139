"""Single numbers for a whole frame, each a sparse row over the model's own cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.grids.overlap import overlap
from esmdriver.grids.shapes import EARTH_RADIUS, Grid, LatLon
from esmkernels.sparse import Sparse

ICE_EDGE = 0.15


@dataclass(frozen=True)
class Index:
    field: Field
    source: str
    box: tuple[float, float, float, float]  # South, north, west, east.
    threshold: float | None = None  # With one, the area that reaches it; without, the mean over the sea.

    def operator(self, grid: Grid, wet: np.ndarray) -> Callable[[Tensor], Tensor]:
        """From `(member, cell)` to `(member,)`. A cell counts with the part of it that lies in the box."""
        area = overlap(LatLon.box(*self.box), grid).toarray() * wet
        if not area.any():
            raise InputError(f"The index {self.field.name} covers no sea on the grid {grid}.")
        threshold = self.threshold
        row = Sparse(csr_array(area / area.sum() if threshold is None else area * EARTH_RADIUS**2))
        return lambda x: row.apply(x if threshold is None else x >= threshold)[:, 0]


def _extent(name: str, place: str, south: float, north: float) -> Index:
    return Index(
        Field(name, "m2", "sea_ice_extent", f"{place} sea ice extent"), "sic", (south, north, 0, 360), ICE_EDGE
    )


INDICES = {
    index.field.name: index
    for index in [
        Index(Field("global_sst", "K", long_name="global mean SST"), "sst", (-90, 90, 0, 360)),
        Index(Field("nino34", "K", long_name="Nino 3.4 SST"), "sst", (-5, 5, -170, -120)),
        _extent("ice_extent_north", "Arctic", 0, 90),
        _extent("ice_extent_south", "Antarctic", -90, 0),
    ]
}
