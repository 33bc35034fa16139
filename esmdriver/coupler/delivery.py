"""A feed on a model's grid and levels, with a value in every cell."""

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth
from esmdriver.coupler.feed import Feed
from esmdriver.coupler.placement import Placement
from esmdriver.errors import InputError
from esmdriver.fields import VECTORS
from esmdriver.grids.shapes import EARTH_RADIUS, Grid, Mesh

MAX_FILL = 500e3  # Metres, beyond two cells, over which a field may be carried into a sea cell that it lacks.
MAX_REMOTE = 0.05  # The share of the sea that an ocean field may lack by more than that: inland and ice-bound seas.
MAX_ZEROS = {"sst": 0.05, "ssh": 0.05, "thetao": 0.005, "so": 0.005}  # The share of the sea that can be exactly 0.


class Delivery:
    """The source's land is where its record for the first interval is NaN. A NaN anywhere else is an error."""

    def __init__(
        self, feed: Feed, grid: Grid, needed: np.ndarray, depth: Depth, first: int, last: int | None = None
    ) -> None:
        self.feed, self.grid = feed, grid
        series, name = feed.series, feed.field.name
        self._first = feed.records(first, first + 1 if last is None else last)[0]
        self.feeds, component = [feed], None
        if series.grid != grid and (partner := feed.partner()):
            component = VECTORS[name].index(name)
            self.feeds.insert(1 - component, partner)
        self.wet = np.all(
            [part.record(part.records(first, last or first + 1)[0]).isfinite().all(0).numpy() for part in self.feeds], 0
        )
        if not self.wet.any():
            raise InputError(f"{series.origin} has only missing values for {name} at {feed.calendar.text(first)}.")
        what = f"{name} in {series.origin}"
        if isinstance(series.grid, Mesh) and name in MAX_ZEROS:
            _refuse_zeros_for_land(feed.record(self._first)[0].numpy()[self.wet], MAX_ZEROS[name], what)
        self.placement = Placement(series.grid, self.wet, feed.depth, grid, depth, what, feed.bilinear, component)
        regridder = self.placement.regridder
        reach = MAX_FILL / EARTH_RADIUS + 2 * np.sqrt(np.median(series.grid.area))
        remote = needed & (regridder.distance.reshape(-1, grid.cells)[0] > reach)
        tolerated = feed.field.marine and remote.sum() <= MAX_REMOTE * needed.sum()
        outside = needed & ~regridder.reached & (not series.grid.may_omit_land)
        lacking = outside | (remote & (not tolerated))
        if lacking.any():
            raise InputError(
                f"{series.origin} does not cover {lacking.sum()} of the {needed.sum()} cells where {name} is needed, "
                f"for example at {grid.place(int(lacking.argmax()))}. Supply data for the whole ocean."
            )

    def sample(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        """As `read`, but a hole in the source is NaN in the cells that it touches."""
        parts = [feed.read(t0, t1, smooth) for feed in self.feeds]
        return self.placement(parts[0] if len(parts) == 1 else torch.stack(parts, 1))

    def read(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        values = self.sample(t0, t1, smooth)
        if not values.sum().isfinite():
            for feed in self.feeds:
                for record in feed.records(t0, t1):
                    _require(feed, record, self.wet)
            date = self.feed.calendar.text(t0)
            raise InputError(f"{self.feed.field.name} from {self.feed.series.origin} is not finite at {date}.")
        return values

    def probe(self, t0: int, t1: int) -> None:
        """Checks the last record of an interval, and by it that the first record's holes are indeed land."""
        feed, record = self.feed, self.feed.records(t0, t1)[-1]
        valid = _require(feed, record, self.wet)
        if not feed.field.marine:
            _require(feed, self._first, valid)


def _refuse_zeros_for_land(values: np.ndarray, limit: float, what: str) -> None:
    """NEMO and ICON can write 0 on land without calling it missing. It would leak into the sea along every coast."""
    zero = (values == 0) | (abs(values - 273.15) < 5e-5)
    if zero.mean() > limit and not zero.all():
        raise InputError(
            f"{what} is exactly 0 in {zero.mean():.0%} of its cells, which must be land. Give the variable a "
            "_FillValue of 0. For a field at the surface, you can name the model's land-sea mask under 'mask'."
        )


def _require(feed: Feed, record: int, wet: np.ndarray) -> np.ndarray:
    """Where a record has values, which must be at least in `wet`."""
    valid = feed.record(record).isfinite().all(0).numpy()
    holes = (wet & ~valid).reshape(-1, feed.series.grid.cells).any(0)
    if holes.any():
        raise InputError(
            f"{feed.series.origin} has missing values in {feed.field.name} at "
            f"{feed.calendar.text(feed.series.bounds[record, 0])}, for example at "
            f"{feed.series.grid.place(int(holes.argmax()))}. Repair that record, or download it again."
        )
    return valid
