"""An index is scored as a field with one cell. Its truth is computed from maps by the rule that the run used."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmdriver.analysis import arguments
from esmdriver.analysis.report.land import land_share
from esmdriver.analysis.stored import StoredStream
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import field_of, own_field
from esmdriver.grids.shapes import Grid, LatLon, named_grid
from esmdriver.history.indices import INDICES
from esmdriver.history.quantity import Quantity
from esmdriver.namelist.output import Diagnostic
from esmdriver.namelist.regions import Region
from esmdriver.sources import ice, regions
from esmdriver.timerule import Frame

ONE_CELL = LatLon.box(-90, 90, 0, 360)
LEAST_COVER = 0.8  # The share of the sea in an index's region that the truth must have.
POLAR = 60  # Degrees of latitude, from which a truth of sea ice must cover the sea.

# The units in which large totals are scored, and their size. The square of a total in J is beyond float32.
_LARGE_UNITS = {"m2": ("1e6 km2", 1e12), "J": ("1e21 J", 1e21)}


class IndexStream(StoredStream):
    """A stream's indices, each as a map of one cell."""

    grid = ONE_CELL
    sea_share = np.ones(1)

    @property
    def quantities(self) -> list[str]:
        """The names of its indices."""
        return self.settings["indices"]

    def diagnostic(self, name: str) -> Diagnostic:
        """Returns how an index was made. Those of heatwaves are named after their diagnostic, with an ending."""
        known = INDICES | self.run.namelist.get("diagnostics", {})
        return arguments.validated(Diagnostic, known.get(name) or known[name.rpartition("_")[0]])

    def attributes(self, name: str) -> dict:
        """Returns an index's attributes, with the units in which it is scored."""
        attrs = super().attributes(name)
        units, _ = _LARGE_UNITS.get(attrs["units"], (attrs["units"], 1))
        return attrs | {"units": units}

    def index(self, name: str) -> np.ndarray:
        """Returns an index as `(record, member, [depth])`, in the units in which it is scored."""
        if name not in self._indices:
            _, size = _LARGE_UNITS.get(super().attributes(name)["units"], ("", 1))
            self._indices[name] = super().index(name) / np.float32(size)
        return self._indices[name]

    @cached_property
    def _indices(self) -> dict[str, np.ndarray]:
        return {}

    def _map(self, name: str, record: int) -> Tensor:
        return torch.from_numpy(self.index(name)[record]).view(self.members, -1, 1)


def index_from_maps(reader: Reader, stream: IndexStream, name: str) -> SourceField | None:
    """Returns an index of the truth, computed from each of its records on its own grid and over its own sea.

    It is None if the truth lacks the field, or if the index counts heatwaves, which need the model's own frames.
    """
    diagnostic = stream.diagnostic(name)
    counts_heatwaves = diagnostic.heatwave or diagnostic.open_water or (diagnostic.anomaly and diagnostic.has_threshold)
    maps = None if counts_heatwaves else reader.source_field(field_of(diagnostic.field))
    if maps is None:
        return None
    series = maps.series
    first = maps.records(stream.start, stream.start + 1)[0]
    sea = maps.record(first).isfinite().all(0).numpy()
    _require_cover(maps, sea, diagnostic.region or Region(), name)

    at_sea = True if maps.field.marine else _is_sea(series.grid)  # The air has values over land too.
    quantity = Quantity(f"The truth's {name}", maps.field, series.grid, maps.depth, sea, at_sea)
    setup = Setup(maps.calendar, int(series.bounds[0, 0]), maps.end)
    quantity.diagnose(name, diagnostic, setup, mean_of_instants=False, with_ice=False, strict=False)
    if depth := stream.depth(name):
        quantity.to_levels(list(depth))
    quantity.to_index(diagnostic.region, diagnostic.total)

    def load(record: int) -> Tensor:
        values = maps.record(record)
        begin, end = series.bounds[record].tolist()
        index = quantity.of_frame(Frame(begin, end, values)).unsqueeze(-1)
        hides_holes = diagnostic.has_threshold and values[:, torch.from_numpy(sea)].isnan().any()
        return index * torch.nan if hides_holes else index

    of_index = replace(series, grid=ONE_CELL, depth=depth, load=load, notes=())
    return SourceField(own_field(name, quantity.field.units), {name: of_index}, None, maps.calendar)


def _require_cover(maps: SourceField, sea: np.ndarray, region: Region, name: str) -> None:
    """Refuses a truth that lacks much of an index's region, of which it would give another index."""
    if region.point:
        return
    grid = maps.series.grid
    globe = named_grid("1deg")
    equatorward = POLAR if maps.field.name in ice.ICE_FIELDS else 0
    held = regions.area_within(region, grid) @ (sea.reshape(-1, grid.cells)[0] & (abs(grid.lat) >= equatorward))
    whole = regions.area_within(region, globe) @ (_is_sea(globe) & (abs(globe.lat) >= equatorward))
    if held < LEAST_COVER * whole:
        raise InputError(
            f"{maps.origin} has {maps.field.name} for only {held / whole:.0%} of the sea that {name} is taken over. "
            "Choose other indices with --variable."
        )


def _is_sea(grid: Grid) -> np.ndarray:
    return land_share(grid.lat, grid.lon) < 0.5
