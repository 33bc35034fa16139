"""What a stream makes of each frame of a field, on the model's own grid: levels, anomalies, heat, thresholds, means."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from esmdriver.component import Depth, Setup
from esmdriver.coupler.reader import Reader
from esmdriver.errors import InputError
from esmdriver.fields import Field
from esmdriver.grids.levels import floor_of, linear_weights
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.history.baseline import Baseline
from esmdriver.namelist.output import DepthRange, Diagnostic
from esmdriver.namelist.regions import Region, named_region
from esmdriver.namelist.values import SourceSettings
from esmdriver.sources import regions
from esmdriver.timerule import Frame
from esmkernels.sparse import Sparse
from esmkernels.transfer import to_device

ICE_EDGE = 0.15
HEAT_CAPACITY = 4.09e6  # Of sea water, J m-3 K-1.
CELSIUS = 273.15
TIE = 3e-7  # Values that differ by this share or less differ only by the rounding of float32.


def _ice(kind: str, region: str, place: str) -> dict[str, object]:
    edge = {"at_least": ICE_EDGE} if kind == "extent" else {}
    return {"field": "sic", "region": region, "total": True, "long_name": f"{place} sea ice {kind}", **edge}


INDICES: dict[str, dict[str, object]] = {
    "global_sst": {"field": "sst", "long_name": "global mean SST"},
    **{
        name: {"field": "sst", "region": name, "long_name": f"Nino {number} SST"}
        for name, number in {"nino12": "1+2", "nino3": "3", "nino34": "3.4", "nino4": "4"}.items()
    },
    **{
        f"ice_{kind}_{region}": _ice(kind, region, place)
        for kind in ("extent", "area")
        for region, place in {"north": "Arctic", "south": "Antarctic"}.items()
    },
}


class Quantity:
    """A field that each method takes one step further. `wet` is `([depth,] cell)`."""

    def __init__(self, label: str, field: Field, grid: Grid, depth: Depth, wet: np.ndarray) -> None:
        self.label, self.field, self.grid, self.depth, self.wet = label, field, grid, depth, wet
        self.anomalous = False
        self.readers: list[Reader] = []
        self.subtracts_from_records = False  # Whether `of_record` takes the anomaly, in place of `of_frame`.
        self.baseline: Baseline | None = None
        self._rounds_ties = False
        self._steps: list[Callable[[Tensor, Tensor | None], Tensor]] = []  # Each also gets the ice cover.

    def of_frame(self, frame: Frame, ice: Tensor | None = None) -> Tensor:
        """The quantity in one frame. With that frame's `ice` cover, a threshold holds only in open water."""
        values = frame.values
        if self.baseline and not self.subtracts_from_records:
            normal = to_device(self.baseline.read(frame.start, frame.end), values.device)
            values = values - normal
            if self._rounds_ties:
                values = values.masked_fill(values.abs() <= TIE * normal.abs(), 0)
        return self._apply(values, ice)

    def of_record(self, values: Tensor, start: int, end: int) -> Tensor:
        """Finishes a record that was reduced from the frames between two times."""
        if not (self.baseline and self.subtracts_from_records):
            return values
        return values - self._apply(to_device(self.baseline.read(start, end), values.device), None)

    def _apply(self, values: Tensor, ice: Tensor | None) -> Tensor:
        for step in self._steps:
            values = step(values, ice)
        return values

    def then(self, step: Callable[[Tensor], Tensor]) -> None:
        self._steps.append(lambda values, _: step(values))

    def diagnose(self, name: str, diagnostic: Diagnostic, setup: Setup, mean_of_instants: bool, ice: bool) -> None:
        """Applies a diagnostic's keys. `ice` says whether each frame will come with its ice cover.

        Daily or monthly means do not say what the instants were. So where the record is a `mean_of_instants`, the
        source's mean is subtracted from that record, which is exact. All steps but a threshold are linear.
        """
        if diagnostic.anomaly:
            self._take_anomaly(diagnostic.anomaly, setup)
        if self.baseline and mean_of_instants and not diagnostic.has_threshold:
            self.subtracts_from_records = self.baseline.holds_long_means
        if diagnostic.depth is not None:
            self.to_levels([diagnostic.depth])
            self.then(lambda x: x[..., 0, :])
            self.depth, self.wet = None, self.wet[0]
            self._rename(f"{self.field.long_name} at {diagnostic.depth:g} m")
        if diagnostic.heat_content:
            self._integrate(diagnostic.heat_content)
        if diagnostic.has_threshold:
            self._threshold(diagnostic, ice)
        self.field = replace(self.field, name=name, long_name=diagnostic.long_name or self.field.long_name)

    def _rename(self, long_name: str, units: str | None = None) -> None:
        self.field = replace(self.field, long_name=long_name, units=units or self.field.units, standard_name="")

    def _take_anomaly(self, source: SourceSettings, setup: Setup) -> None:
        sea = self.wet.reshape(-1, self.grid.cells)[0]
        self.baseline = Baseline(self.label, source, self.field, self.grid, sea, self.depth, setup)
        self.readers.append(self.baseline.reader)
        self.anomalous = True
        self._rename(f"{self.field.long_name} anomaly")

    def _levels(self) -> np.ndarray:
        if not self.depth:
            raise InputError(f"{self.label}: {self.field.name} has no depth axis.")
        return np.array(self.depth)

    def to_levels(self, wanted: list[float] | DepthRange) -> None:
        """Linear in depth. A depth that is a level's, as people round it, is that level."""
        levels = self._levels()
        if isinstance(wanted, DepthRange):
            depth = levels[(levels >= wanted.top - 0.01) & (levels <= wanted.to + 0.01)]
        else:
            nearest = levels[abs(np.subtract.outer(wanted, levels)).argmin(1)]
            depth = np.unique(np.where(abs(nearest - wanted) <= 0.01, nearest, wanted))
        if not len(depth) or depth[-1] > levels[-1] or depth[0] < levels[0] - 25:
            listed = ", ".join(f"{level:g}" for level in levels)
            raise InputError(f"{self.label}: {self.field.name} has no such depth. Its levels are at {listed} m.")
        weights = linear_weights(depth, levels)
        matrix, shape = Sparse(kron(weights, eye_array(self.grid.cells), "csr")), (len(depth), self.grid.cells)
        self.then(lambda x: matrix.apply(x.flatten(-2)).unflatten(-1, shape))
        self.depth, self.wet = tuple(depth.tolist()), np.stack([self.wet[row > 0].all(0) for row in weights])

    def _integrate(self, bottom: float) -> None:
        """Each level stands for the layer that reaches halfway to its neighbours. The sea floor ends the sum."""
        levels = self._levels()
        edges = np.r_[0, (levels[1:] + levels[:-1]) / 2, floor_of(levels)]
        if bottom > edges[-1]:
            raise InputError(f"{self.label}: the model's layers reach {edges[-1]:g} m, and not {bottom:g} m.")
        weights = (HEAT_CAPACITY * np.diff(edges.clip(0, bottom))[:, None] * self.wet).ravel()
        columns = np.arange(len(weights))
        matrix, zero = (
            Sparse(csr_array((weights, (columns % self.grid.cells, columns)))),
            CELSIUS * (not self.anomalous),
        )
        self.then(lambda x: matrix.apply((x - zero).flatten(-2)))
        self.depth, self.wet = None, self.wet[0]
        self._rename(f"heat content{' anomaly' * self.anomalous} of the top {bottom:g} m", "J m-2")

    def _threshold(self, diagnostic: Diagnostic, open_water: bool) -> None:
        tests = [
            ("at least", torch.ge, diagnostic.at_least),
            ("above", torch.gt, diagnostic.above),
            ("below", torch.lt, diagnostic.below),
        ]
        given = [(words, test, limit) for words, test, limit in tests if limit is not None]
        absolute = self.field.units == "K" and not self.anomalous
        if absolute and any(limit < self.field.typical[0] / 2 for _, _, limit in given):
            raise InputError(f"{self.label}: {self.field.name} is in K. Give the threshold in K, or add an 'anomaly'.")
        layered = bool(self.depth)

        def passes(values: Tensor, ice: Tensor | None) -> Tensor:
            passed = functools.reduce(torch.logical_and, (test(values, limit) for _, test, limit in given))
            if ice is not None:
                passed = passed & ((ice[:, None] if layered else ice) < ICE_EDGE)
            return passed.float()

        self._steps.append(passes)
        self._rounds_ties = diagnostic.above is not None
        limits = " and ".join(f"{words} {limit:g}" for words, _, limit in given)
        self._rename(f"share of the time with {self.field.long_name} {limits}{' in open water' * open_water}", "1")
        self.anomalous = False

    def confine(self, region: Region) -> None:
        wet = self.wet & (regions.at_centres(region, self.grid) >= 0.5)
        self._require_sea(wet, region)
        self.wet = wet

    def reduce(self, region: Region | None, total: bool) -> None:
        """To `(member, [depth])`. A cell counts with the part of it that lies in the region."""
        area = regions.area_within(region or named_region("global"), self.grid) * self.wet.reshape(-1, self.grid.cells)
        self._require_sea(area, region)
        sums = area.sum(1, keepdims=True)
        weights = area * EARTH_RADIUS**2 if total else area / np.where(sums > 0, sums, 1)
        rows = np.repeat(np.arange(len(area)), self.grid.cells)
        matrix = Sparse(csr_array((weights.ravel(), (rows, np.arange(area.size)))))
        dry, layered = torch.tensor(sums[:, 0] == 0), bool(self.depth)

        def reduced(x: Tensor) -> Tensor:
            values = matrix.apply(x.flatten(1))
            return values.masked_fill(to_device(dry, x.device), torch.nan) if layered else values[:, 0]

        self.then(reduced)
        units = {"1": "m2", "J m-2": "J", "W m-2": "W", "m": "m3"}.get(self.field.units, f"{self.field.units} m2")
        self._rename(self.field.long_name, units if total else None)

    def _require_sea(self, area: np.ndarray, region: Region | None) -> None:
        if not area.any():
            raise InputError(
                f"{self.label}: the region of {self.field.name} covers no sea on the grid {self.grid}."
                + regions.nearest_sea_hint(region, self.grid, self.wet)
            )
