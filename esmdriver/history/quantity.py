"""What a stream makes of each frame of a field, on the model's own grid: levels, anomalies, heat, thresholds, means."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from esmdriver.component import Depth, Setup
from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.grids.levels import floor_of, linear_weights
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.history import thresholds
from esmdriver.history.baseline import Baseline
from esmdriver.history.indices import ICE_EDGE
from esmdriver.namelist.output import DepthRange, Diagnostic
from esmdriver.namelist.regions import Region, named_region
from esmdriver.namelist.values import SourceSettings
from esmdriver.sources import regions
from esmdriver.timerule import Frame
from esmkernels.sparse import Sparse
from esmkernels.transfer import to_device

HEAT_CAPACITY = 4.09e6  # Of sea water, J m-3 K-1.
CELSIUS = 273.15
TIE = 3e-7  # Values that differ by this share or less differ only by the rounding of float32.
SAME_DEPTH = 0.01  # Metres, within which a depth means a level.
TOP_LAYER = 25  # Metres above the first level, for which that level stands.

_UNITS_OF_TOTALS = {"1": "m2", "J m-2": "J", "W m-2": "W", "m": "m3"}


class Quantity:
    """A field, and a chain of operations on its frames. Each method adds one, and updates the description.

    `defined` is `([depth,] cell)`, and marks the cells that have a value. For an atmospheric import those include
    land, so `surface_sea`, which is `(cell,)`, says which cells count in a mean.
    """

    def __init__(
        self,
        label: str,
        field: Field,
        grid: Grid,
        depth: Depth,
        defined: np.ndarray,
        surface_sea: np.ndarray | bool = True,
    ) -> None:
        self.label = label
        self.field = field
        self.grid = grid
        self.depth = depth
        self.defined = defined
        self.is_anomaly = False
        self.cell: int | None = None  # The one that an index at a point is taken from.
        self.baseline: Baseline | None = None
        self.subtracts_from_records = False  # Whether `of_record` takes the anomaly, in place of `of_frame`.
        self.time_method: str | None = None  # How its records are made, if not as the stream's `time` says.
        self._surface_sea = surface_sea
        self._range = thresholds.possible_range(field)
        self._rounds_ties = False
        self._operations: list[Callable[[Tensor, Tensor | None], Tensor]] = []  # Each also gets the ice cover.

    @property
    def sea(self) -> np.ndarray:
        """The cells that count in a mean, as `([depth,] cell)`."""
        return self.defined & self._surface_sea

    @property
    def baselines(self) -> dict[str, Baseline]:
        """The sources that it reads, each under what its key in a restart ends with."""
        return {"": self.baseline} if self.baseline else {}

    def of_frame(self, frame: Frame, ice: Tensor | None = None) -> Tensor:
        """Returns the quantity in one frame. With that frame's `ice` cover, a threshold holds only in open water."""
        values = frame.values
        if self.baseline and not self.subtracts_from_records:
            normal = to_device(self.baseline.read(frame.start, frame.end), values.device)
            values = values - normal
            if self._rounds_ties:
                values = values.masked_fill(values.abs() <= TIE * normal.abs(), 0)
        return self._apply(values, ice)

    def of_record(self, values: Tensor, start: int, end: int) -> Tensor:
        """Returns the finished record, from one that was reduced from the frames between two times."""
        if not (self.baseline and self.subtracts_from_records):
            return values
        normal = to_device(self.baseline.read(start, end), values.device)
        return values - self._apply(normal, None)

    def _apply(self, values: Tensor, ice: Tensor | None) -> Tensor:
        for operation in self._operations:
            values = operation(values, ice)
        return values

    def then(self, operation: Callable[[Tensor], Tensor]) -> None:
        """Adds an operation to the end of the chain."""
        self._operations.append(lambda values, _: operation(values))

    def diagnose(
        self, name: str, diagnostic: Diagnostic, setup: Setup, *, mean_of_instants: bool, with_ice: bool, strict: bool
    ) -> None:
        """Adds the operations of a diagnostic's keys.

        Daily or monthly means do not say what the instants were. So where the record is a `mean_of_instants`, the
        source's mean is subtracted from that record, which is exact. All operations but a threshold are linear.
        `with_ice` says whether each frame will come with its ice cover. `strict` refuses a threshold out of range.
        """
        if diagnostic.anomaly:
            self._take_anomaly(diagnostic.anomaly, setup)
        if self.baseline and mean_of_instants and not diagnostic.has_threshold:
            self.subtracts_from_records = self.baseline.holds_long_means
        if diagnostic.depth is not None:
            self._take_depth(diagnostic.depth)
        if diagnostic.heat_content:
            self._take_heat_content(diagnostic.heat_content)
        if diagnostic.has_threshold:
            self._require_kelvin(diagnostic)
            if strict:
                thresholds.require_within(self.label, diagnostic, self.field, *self._range)
            self._take_threshold(diagnostic, with_ice)
        self._rename(name, diagnostic.long_name)

    def to_levels(self, wanted: list[float] | DepthRange) -> None:
        """Adds a linear interpolation in depth. A depth that is a level's, as people round it, is that level."""
        levels = self._levels()
        if isinstance(wanted, DepthRange):
            depth = levels[(levels >= wanted.top - SAME_DEPTH) & (levels <= wanted.to + SAME_DEPTH)]
        else:
            nearest = levels[abs(np.subtract.outer(wanted, levels)).argmin(1)]
            depth = np.unique(np.where(abs(nearest - wanted) <= SAME_DEPTH, nearest, wanted))
        if not len(depth) or depth[-1] > levels[-1] or depth[0] < levels[0] - TOP_LAYER:
            listed = ", ".join(f"{level:g}" for level in levels)
            raise InputError(f"{self.label}: {self.field.name} has no such depth. Its levels are at {listed} m.")
        weights = linear_weights(depth, levels)
        matrix = Sparse(kron(weights, eye_array(self.grid.cells), "csr"))
        shape = (len(depth), self.grid.cells)
        self.then(lambda values: matrix.apply(values.flatten(-2)).unflatten(-1, shape))
        self.depth = tuple(depth.tolist())
        self.defined = np.stack([self.defined[row > 0].all(0) for row in weights])

    def confine(self, region: Region) -> None:
        """Leaves out the cells whose centres are outside a region."""
        inside = self.defined & (regions.at_centres(region, self.grid) >= 0.5)
        self._require_sea(inside, region)
        self.defined = inside

    def to_index(self, region: Region | None, total: bool) -> None:
        """Adds the mean, or the integral, over the sea in a region. The result is `(member, [depth])`.

        A cell counts with the part of it that lies in the region.
        """
        in_region = regions.area_within(region or named_region("global"), self.grid)
        area = in_region * self.sea.reshape(-1, self.grid.cells)
        self._require_sea(area, region)
        if region and region.point:
            self.cell = int(in_region.argmax())
        level_area = area.sum(1, keepdims=True)
        weights = area * EARTH_RADIUS**2 if total else area / np.where(level_area > 0, level_area, 1)
        rows = np.repeat(np.arange(len(area)), self.grid.cells)
        matrix = Sparse(csr_array((weights.ravel(), (rows, np.arange(area.size)))))
        is_dry = torch.tensor(level_area[:, 0] == 0)
        layered = bool(self.depth)

        def reduce(values: Tensor) -> Tensor:
            index = matrix.apply(values.flatten(1))
            return index.masked_fill(to_device(is_dry, values.device), torch.nan) if layered else index[:, 0]

        self.then(reduce)
        units = self.field.units
        if total:
            units = _UNITS_OF_TOTALS.get(units, f"{units} m2")
        self._describe(self.field.long_name, units)

    def _rename(self, name: str, long_name: str | None = None) -> None:
        self.field = replace(self.field, name=name, long_name=long_name or self.field.long_name)

    def _describe(self, long_name: str, units: str | None = None) -> None:
        self.field = replace(self.field, long_name=long_name, units=units or self.field.units, standard_name="")

    def _levels(self) -> np.ndarray:
        if not self.depth:
            raise InputError(f"{self.label}: {self.field.name} has no depth axis.")
        return np.array(self.depth)

    def _drop_depth_axis(self) -> None:
        self.depth = None
        self.defined = self.defined[0]

    def _take_anomaly(self, source: SourceSettings, setup: Setup) -> None:
        needed = self.defined.reshape(-1, self.grid.cells)[0]
        self.baseline = Baseline(self.label, source, self.field, self.grid, needed, self.depth, setup)
        self.is_anomaly = True
        low, high = self._range
        self._range = (low - high, high - low)
        self._describe(f"{self.field.long_name} anomaly")

    def _take_depth(self, depth: float) -> None:
        self.to_levels([depth])
        self.then(lambda values: values[..., 0, :])
        self._drop_depth_axis()
        self._describe(f"{self.field.long_name} at {depth:g} m")

    def _take_heat_content(self, bottom: float) -> None:
        """Each level stands for the layer that reaches halfway to its neighbours. The sea floor ends the sum."""
        levels = self._levels()
        edges = np.r_[0, (levels[1:] + levels[:-1]) / 2, floor_of(levels)]
        if bottom > edges[-1]:
            raise InputError(f"{self.label}: the model's layers reach {edges[-1]:g} m, and not {bottom:g} m.")
        thickness = np.diff(edges.clip(0, bottom))
        weights = (HEAT_CAPACITY * thickness[:, None] * self.defined).ravel()
        columns = np.arange(len(weights))
        matrix = Sparse(csr_array((weights, (columns % self.grid.cells, columns))))
        zero = 0.0 if self.is_anomaly else CELSIUS
        self.then(lambda values: matrix.apply((values - zero).flatten(-2)))
        self._drop_depth_axis()
        low, high = self._range
        self._range = (HEAT_CAPACITY * bottom * (low - zero), HEAT_CAPACITY * bottom * (high - zero))
        kind = "heat content anomaly" if self.is_anomaly else "heat content"
        self._describe(f"{kind} of the top {bottom:g} m", "J m-2")

    def _require_kelvin(self, diagnostic: Diagnostic) -> None:
        if self.field.units != "K" or self.is_anomaly:
            return
        limits = (diagnostic.at_least, diagnostic.above, diagnostic.below)
        if any(limit is not None and limit < self.field.typical[0] / 2 for limit in limits):
            raise InputError(f"{self.label}: {self.field.name} is in K. Give the threshold in K, or add an 'anomaly'.")

    def _take_threshold(self, diagnostic: Diagnostic, open_water: bool) -> None:
        tests = [
            ("at least", torch.ge, diagnostic.at_least),
            ("above", torch.gt, diagnostic.above),
            ("below", torch.lt, diagnostic.below),
        ]
        given = [(words, test, limit) for words, test, limit in tests if limit is not None]
        layered = bool(self.depth)

        def passes(values: Tensor, ice: Tensor | None) -> Tensor:
            passed = functools.reduce(torch.logical_and, (test(values, limit) for _, test, limit in given))
            if ice is not None:
                cover = ice[:, None] if layered else ice
                passed = passed & (cover < ICE_EDGE)
            return passed.float()

        self._operations.append(passes)
        self._rounds_ties = diagnostic.above is not None
        condition = " and ".join(f"{words} {limit:g}" for words, _, limit in given)
        if open_water:
            condition += " in open water"
        self._describe(f"share of the time with {self.field.long_name} {condition}", "1")
        self.is_anomaly = False

    def _require_sea(self, area: np.ndarray, region: Region | None) -> None:
        if not area.any():
            hint = regions.nearest_sea_hint(region, self.grid, self.sea)
            raise InputError(f"{self.label}: the region covers no sea on the grid {self.grid}.{hint}")
