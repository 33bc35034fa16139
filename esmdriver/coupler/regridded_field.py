"""A feed on a model's grid and levels, with a value in every cell."""

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.coupler.remapping import Remapping
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import VECTORS
from esmdriver.grids.shapes import EARTH_RADIUS, Grid, Mesh

MAX_FILL = 500e3  # Metres, beyond two cells, over which a field may be carried into a sea cell that it lacks.
MAX_REMOTE = 0.05  # The share of the sea that an ocean field may lack by more than that: inland and ice-bound seas.
MAX_ZEROS = {"sst": 0.05, "ssh": 0.05, "thetao": 0.005, "so": 0.005}  # The share of the sea that can be exactly 0.
MAX_ZEROS_OF_PRODUCTS = 0.15  # On other grids than a model's own, where values are often rounded.


class RegriddedField:
    """The source's land is where its record for the first interval is NaN. A NaN anywhere else is an error."""

    def __init__(
        self,
        source_field: SourceField,
        grid: Grid,
        needed: np.ndarray,
        depth: Depth,
        first: int,
        last: int | None = None,
    ) -> None:
        self.source_field, self.grid = source_field, grid
        series, name = source_field.series, source_field.field.name
        self._first = source_field.records(first, first + 1 if last is None else last)[0]
        self.source_fields, component = [source_field], None
        if series.grid != grid and (partner := source_field.partner()):
            component = VECTORS[name].index(name)
            self.source_fields.insert(1 - component, partner)
        self.wet = np.all(
            [
                part.record(part.records(first, last or first + 1)[0]).isfinite().all(0).numpy()
                for part in self.source_fields
            ],
            0,
        )
        if not self.wet.any():
            raise InputError(
                f"{series.origin} has only missing values for {name} at {source_field.calendar.text(first)}."
            )
        what = f"{name} in {series.origin}"
        if name in MAX_ZEROS:
            limit = MAX_ZEROS[name] if isinstance(series.grid, Mesh) else MAX_ZEROS_OF_PRODUCTS
            _refuse_zeros_for_land(source_field.record(self._first)[0].numpy()[self.wet], limit, what)
        self.remapping = Remapping(
            series.grid, self.wet, source_field.depth, grid, depth, what, source_field.bilinear, component
        )
        regridder = self.remapping.regridder
        reach = MAX_FILL / EARTH_RADIUS + 2 * np.sqrt(np.median(series.grid.area))
        remote = needed & (regridder.distance.reshape(-1, grid.cells)[0] > reach)
        tolerated = source_field.field.marine and remote.sum() <= MAX_REMOTE * needed.sum()
        outside = needed & ~regridder.reached & (not series.grid.may_omit_land)
        lacking = outside | (remote & (not tolerated))
        if lacking.any():
            raise InputError(
                f"{series.origin} does not cover {lacking.sum()} of the {needed.sum()} cells where {name} is needed, "
                f"for example at {grid.place(int(lacking.argmax()))}. Supply data for the whole ocean."
            )

    def sample(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        """As `read`, but a hole in the source is NaN in the cells that it touches."""
        parts = [source_field.read(t0, t1, smooth) for source_field in self.source_fields]
        return self.remapping(parts[0] if len(parts) == 1 else torch.stack(parts, 1))

    def read(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        values = self.sample(t0, t1, smooth)
        if not values.sum().isfinite():
            for source_field in self.source_fields:
                for record in source_field.records(t0, t1):
                    _require(source_field, record, self.wet)
            date = self.source_field.calendar.text(t0)
            raise InputError(f"{self.source_field.field.name} from {self.source_field.origin} is not finite at {date}.")
        return values

    def probe(self, t0: int, t1: int) -> None:
        """Checks the last record of an interval, and by it that the first record's holes are indeed land."""
        source_field, record = self.source_field, self.source_field.records(t0, t1)[-1]
        valid = _require(source_field, record, self.wet)
        if not source_field.field.marine:
            _require(source_field, self._first, valid)


def _refuse_zeros_for_land(values: np.ndarray, limit: float, what: str) -> None:
    """NEMO and ICON can write 0 on land without calling it missing. It would leak into the sea along every coast."""
    zero = (values == 0) | (abs(values - 273.15) < 5e-5)
    if zero.mean() > limit and not zero.all():
        raise InputError(
            f"{what} is exactly 0 in {zero.mean():.0%} of its cells, which must be land. Give the source "
            "'variables: {FIELD: {missing: 0}}'. For a field at the surface, you can name a land-sea mask under 'mask'."
        )


def _require(source_field: SourceField, record: int, wet: np.ndarray) -> np.ndarray:
    """Where a record has values, which must be at least in `wet`."""
    valid = source_field.record(record).isfinite().all(0).numpy()
    holes = (wet & ~valid).reshape(-1, source_field.series.grid.cells).any(0)
    if holes.any():
        raise InputError(
            f"{source_field.origin} has missing values in {source_field.field.name} at "
            f"{source_field.calendar.text(source_field.series.bounds[record, 0])}, for example at "
            f"{source_field.series.grid.place(int(holes.argmax()))}. Repair that record, or download it again."
        )
    return valid
