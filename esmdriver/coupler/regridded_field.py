"""A source's field on a model's grid and levels, with a value in every cell."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Depth, Fill
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.remapping import Remapping
from esmdriver.coupler.sea_range import SeaRange
from esmdriver.coupler.slabs import Slab, Slabs, has_values
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import vector_of
from esmdriver.grids.shapes import EARTH_RADIUS, Grid, Mesh
from esmkernels.sparse import Sparse

MAX_FILL = 500e3  # Metres, beyond two cells, over which a field may be carried into a sea cell that it lacks.
MAX_REMOTE = 0.05  # The share of the sea that an ocean field may lack by more than that: inland and ice-bound seas.
MAX_ZEROS = {"sst": 0.05, "ssh": 0.05, "thetao": 0.005, "so": 0.005}  # The share of the sea that can be exactly 0.
MAX_ZEROS_OF_PRODUCTS = 0.15  # On other grids than a model's own, where values are often rounded.


class RegriddedField:
    """A source's field on another grid and other levels, which must cover the `needed` cells.

    The source's land is where its record for the interval from `first` to `last` is NaN. A NaN anywhere else is an
    error. A cell that gets nothing from the source takes the nearest value. If no cell is needed and `fill` is false,
    that search is spared: such cells are 0, and the caller is to mask them.
    """

    def __init__(
        self,
        source_field: SourceField,
        grid: Grid,
        needed: np.ndarray,
        depth: Depth,
        first: int,
        last: int | None = None,
        fill: bool = False,
    ) -> None:
        self.source_field = source_field
        self.grid = grid
        self._fill: Sparse | None = None
        self.sea_range: SeaRange | None = None  # What edited values are held to, where an ocean model reads them.
        series = source_field.series
        name = source_field.field.name
        self._first_record = source_field.records(first, first + 1 if last is None else last)[0]

        self.source_fields = [source_field]  # For a vector that changes its grid, both components in order.
        component = None
        partner = source_field.partner() if series.grid != grid else None
        if partner and (pair := vector_of(source_field.field)):
            component = pair.index(name)
            self.source_fields.insert(1 - component, partner)

        self._component = component
        fills = fill or bool(needed.any() or source_field.editor)
        what = f"{name} in {series.origin}"
        first_records = tuple(part.records(first, last or first + 1)[0] for part in self.source_fields)
        self._large: Slabs | None = None
        if depth and all(part.slab_loader for part in self.source_fields):
            known = self.source_fields[0].slabs
            key = tuple(self.source_fields), first_records, grid, depth, fills
            if key not in known:
                known[key] = Slabs(self.source_fields, first_records, depth, name in MAX_ZEROS, what)
            self._large = known[key]
        self._slabs = (
            self._large.slabs if self._large else [Slab.of(self.source_fields, first_records, name in MAX_ZEROS)]
        )
        self.wet = self._large.wet if self._large else self._slabs[0].wet
        if not self.wet.any():
            date = source_field.calendar.text(first)
            raise InputError(f"{series.origin} has only missing values for {name} at {date}.")
        if name in MAX_ZEROS:
            limit = MAX_ZEROS[name] if isinstance(series.grid, Mesh) else MAX_ZEROS_OF_PRODUCTS
            zeros = sum(slab.zeros for slab in self._slabs)
            _refuse_zeros_for_land(zeros / np.count_nonzero(self.wet), limit, what)
        self.remapping = Remapping(
            source=series.grid,
            wet=self.wet,
            levels=self._large.levels if self._large else source_field.depth,
            target=grid,
            depth=depth,
            what=what,
            bilinear=source_field.bilinear,
            component=component,
            fill=fills,
        )
        if self._large:
            self._large.regridders[component] = self.remapping.regridder
        if needed.any():
            self._require_coverage(needed)

        # A replacement on a finer grid is put in after regridding, so that it keeps its detail.
        editor = source_field.editor
        self._finer = frozenset(own for own in source_field.edits if editor and editor.has_finer_grid(own, grid))
        if editor and self._finer:
            self._edited_on_grid = editor.moved_to(self._unedited_copy(needed, depth), needed)
            editor.reinterpreted += self._finer

    def fill_land(self, fill: Fill) -> bool:
        """Has a scalar map's land filled in before it is regridded. Returns whether there is any that can be."""
        source = self.source_field
        self._fill = None if self.wet.all() else fill(source.series.grid, self.wet)
        if self._fill:
            everywhere = np.ones_like(self.wet)
            self.remapping = Remapping(
                source.series.grid, everywhere, None, self.grid, None, source.origin, source.bilinear
            )
        return self._fill is not None

    def sample(self, t0: int, t1: int, smooth: bool = True, omit: frozenset[Edit] = frozenset()) -> Tensor:
        """Returns what `read` does, except that a hole in the source is NaN in the cells that it touches."""
        values = self._remapped(t0, t1, smooth, omit | self._finer)
        if any(edit.acts_during(t0, t1) for edit in self._finer - omit):
            # The cells that those edits leave alone keep the bits that they have without them.
            replaced = self._edited_on_grid.read(t0, t1, smooth, omit)
            without = self._edited_on_grid.read(t0, t1, smooth, omit | self._finer)
            values = torch.where((replaced != without) & without.isfinite(), replaced, values)
        if self.sea_range and not omit:
            self.sea_range.require(values, t0, t1, lambda edits: self.sample(t0, t1, smooth, edits))
        return values

    def read(self, t0: int, t1: int, smooth: bool = True, omit: frozenset[Edit] = frozenset()) -> Tensor:
        """Returns the mean from t0 to t1, or the instant, without the edits in `omit`."""
        values = self.sample(t0, t1, smooth, omit)
        if values.sum().isfinite():
            return values
        for slab in self._slabs:
            for part in slab.parts:
                for record in part.records(t0, t1):
                    _require_values(part, record, slab.wet)
        source = self.source_field
        raise InputError(f"{source.field.name} from {source.origin} is not finite at {source.calendar.text(t0)}.")

    def probe(self, t0: int, t1: int) -> None:
        """Checks the last record of an interval, and by it that the first record's holes are indeed land."""
        for slab in self._slabs:
            source = slab.parts[self._component or 0]
            valid = _require_values(source, source.records(t0, t1)[-1], slab.wet)
            if not source.field.marine:
                _require_values(source, self._first_record, valid)

    def _remapped(self, t0: int, t1: int, smooth: bool, omit: frozenset[Edit]) -> Tensor:
        if self._large:
            return self.remapping.in_depth(self._large.regridded(self._component, t0, t1, smooth))
        parts = [part.read(t0, t1, smooth, omit) for part in self.source_fields]
        if self._fill:
            parts = [self._fill.apply(part) for part in parts]
        return self.remapping(parts[0] if len(parts) == 1 else torch.stack(parts, 1))

    def _unedited_copy(self, needed: np.ndarray, depth: Depth) -> SourceField:
        """Returns the field as if its source stored it on this grid and these levels."""
        source = self.source_field
        every_edit = frozenset(edit for part in self.source_fields for edit in part.edits)
        has_sea = self.remapping.wet_share.reshape(-1, self.grid.cells)[0] > 0
        land = torch.tensor(~(needed | has_sea) if source.field.marine else False)

        def load(record: int) -> Tensor:
            t0, t1 = source.series.bounds[record].tolist()
            return self._remapped(t0, t1, True, every_edit).masked_fill(land, torch.nan)

        series = replace(source.series, grid=self.grid, depth=depth, load=load)
        return SourceField(source.field, {source.field.name: series}, None, source.calendar)

    def _require_coverage(self, needed: np.ndarray) -> None:
        """Refuses a source that does not reach the needed cells, or whose nearest values are far from them."""
        field = self.source_field.field
        source_grid = self.source_field.series.grid
        regridder = self.remapping.regridder
        reach = MAX_FILL / EARTH_RADIUS + 2 * np.sqrt(np.median(source_grid.area))
        remote = needed & (regridder.distance.reshape(-1, self.grid.cells)[0] > reach)
        lacking = np.zeros(self.grid.cells, bool)
        if not source_grid.may_omit_land:
            lacking |= needed & ~regridder.reached
        if not field.marine or remote.sum() > MAX_REMOTE * needed.sum():
            lacking |= remote
        if lacking.any():
            raise InputError(
                f"{self.source_field.origin} does not cover {lacking.sum()} of the {needed.sum()} cells where "
                f"{field.name} is needed, for example at {self.grid.place(int(lacking.argmax()))}. "
                "Supply data for the whole ocean."
            )


def _refuse_zeros_for_land(share: float, limit: float, what: str) -> None:
    """Refuses land that is 0 and not missing, as NEMO and ICON can write it. It would leak into every coast."""
    if limit < share < 1:
        raise InputError(
            f"{what} is exactly 0 in {share:.0%} of its cells, which must be land. Give the source "
            "'variables: {FIELD: {missing: 0}}'. For a field at the surface, you can name a land-sea mask under 'mask'."
        )


def _require_values(source: SourceField, record: int, wet: np.ndarray) -> np.ndarray:
    """Refuses a record with a hole in `wet`, and returns where it has values."""
    valid = has_values(source.record(record).numpy())
    grid = source.series.grid
    holes = (wet & ~valid).reshape(-1, grid.cells).any(0)
    if holes.any():
        date = source.calendar.text(source.series.bounds[record, 0])
        raise InputError(
            f"{source.origin} has missing values in {source.field.name} at {date}, for example at "
            f"{grid.place(int(holes.argmax()))}. Repair that record, or download it again."
        )
    return valid
