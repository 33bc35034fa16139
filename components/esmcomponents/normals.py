"""The embedded climatology, for the models that compute departures from it."""

from collections.abc import Iterable

import numpy as np

from esmcomponents.atmosphere.climatology import Climatology
from esmdriver.component import Setup, Tensors
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.fields import FIELDS
from esmdriver.grids.shapes import Grid


class Normals:
    """Fields of the embedded air and of the slab's own climate, on a grid, just as a run would give them to a model."""

    def __init__(
        self, names: Iterable[str], grid: Grid, wet: np.ndarray, setup: Setup, regrid: str = "conservative"
    ) -> None:
        paths = ["builtin:air", "builtin:slab-state"]
        reader = Reader(Climatology.Settings(type="climatology", path=paths, regrid=regrid), setup)
        source_fields = {name: reader.source_field(FIELDS[name]) for name in names}
        self._fields = {
            name: RegriddedField(source_field, grid, wet, None, setup.start)
            for name, source_field in source_fields.items()
            if source_field
        }

    def read(self, start: int, end: int) -> Tensors:
        """Returns each field's mean over an interval, or its value at an instant, as `(1, cell)` on the CPU."""
        return {name: field.read(start, end) for name, field in self._fields.items()}
