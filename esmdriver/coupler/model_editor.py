"""Edits on a model's own grid and device: of what another model passes to it, or of its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from esmdriver import registry
from esmdriver.component import Depth, Setup
from esmdriver.coupler import quantities
from esmdriver.coupler.amounts import open_amount
from esmdriver.coupler.editor import Editor, Stage, labelling_errors
from esmdriver.coupler.edits import FOREVER, Edit, describe_area
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.records_read import RecordsRead
from esmdriver.coupler.resampled import Resampled, resampled_data
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import Field, field_of
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.values import SourceSettings
from esmdriver.parallel.ensemble import Ensemble
from esmkernels.transfer import to_device


@dataclass(frozen=True)
class EditedField:
    """One field as a model has it."""

    field: Field
    depth: Depth
    wet: np.ndarray  # `([depth,] cell)`: where edits may change it.
    needed: np.ndarray  # `(cell,)`: where a replacement must have values.


class ModelEditor(Editor):
    """The edits of some of a model's fields, with the data that they read."""

    def __init__(
        self, stages: Sequence[Stage], fields: Mapping[str, EditedField], grid: Grid, setup: Setup, ensemble: Ensemble
    ) -> None:
        super().__init__(stages, grid, setup.calendar)
        self.names = fields.keys()
        self._fields = fields
        self._setup = setup
        self._ensemble = ensemble
        self._wet = {name: torch.tensor(own.wet, device=setup.device) for name, own in fields.items()}
        self._readers: dict[Edit, Reader] = {}
        self._resampled: dict[tuple[Edit, str], Resampled] = {}
        self._records_read: dict[tuple[Edit, str], RecordsRead] = {}
        self.inputs: dict[str, str] = {}  # The files that it reads, each with its fingerprint.
        self.fixed_inputs: dict[str, str] = {}  # Those of maps and climatologies, of which no part may change.
        for stage in stages:
            with labelling_errors(stage.edit):
                self._prepare(stage)

    @property
    def records_read(self) -> dict[str, RecordsRead]:
        """What it has read of each source. They are numbered as they begin, so a branch keeps its control's numbers."""
        ordered = sorted(self._records_read.items(), key=lambda item: item[0][0].begin)
        return {f"{number}/{name}": records for number, ((_, name), records) in enumerate(ordered)}

    def require_data(self, until: int) -> None:
        """Refuses data that end before a time to which the model steps."""
        for (edit, _), resampled in self._resampled.items():
            first = max(edit.begin, self._setup.start)
            last = max(first, min(edit.until - 1, until))
            if first <= until and (problem := resampled.regridded.source_field.lack(first, last)):
                raise InputError(f"{edit.label}: {problem}. Give the edit an 'until', or stop the run sooner.")

    def try_out(self, edit: Edit, fields: Mapping[str, Tensor], time: int, strength: float) -> dict[str, Tensor]:
        """Returns some values after one edit alone, and refuses an amount that is out of range. Nothing is kept."""
        checked = {key: records.checked for key, records in self._records_read.items()}
        edited = self.apply(fields, time, time, [strength if own is edit else 0.0 for own in self.edits])
        for key, records in self._records_read.items():
            records.checked = checked[key]
        return edited

    def describe_area(self, edit: Edit) -> str:
        """Returns words for the part of the model's grid on which an edit acts."""
        needed = np.any([own.needed for own in self._fields.values()], 0)
        inside = needed & (edit.footprint(self._grid).numpy() > 0)
        area = self._grid.area[inside].sum()
        return describe_area(area, area / self._grid.area[needed].sum())

    def describe_dates(self, edit: Edit, stop: int) -> str:
        """Returns words for the part of a run in which an edit acts."""
        text = self._calendar.text
        months = f", in the months {', '.join(map(str, edit.settings.months))}" if edit.settings.months else ""
        first = max(edit.begin, self._setup.start)
        return f"from {text(first)} to {text(max(first, min(edit.until, stop)))}{months}"

    def _field(self, name: str) -> Field:
        return self._fields[name].field

    def _depth(self, name: str) -> Depth:
        return self._fields[name].depth

    def _data(self, edit: Edit, name: str, t0: int, t1: int) -> Tensor:
        resampled = self._resampled[edit, name]
        # A frame at the edge of the window may reach beyond it, to where the data need not.
        t0, t1 = np.clip([t0, t1], *self._readable(edit)).tolist()
        values = self._ensemble.own_share(resampled.read(t0, t1))
        self._records_read[edit, name].note(*resampled.within(t0, t1), smooth=True)
        return to_device(values, self._setup.device)

    def _readable(self, edit: Edit) -> tuple[int, int]:
        """Returns the times between which an edit reads its data. One with `at` reads them for each frame's time."""
        return (-FOREVER, FOREVER) if edit.settings.at else (max(edit.begin, self._setup.start), edit.until)

    def _checked(self, edit: Edit, name: str, before: Tensor, after: Tensor, time: int) -> Tensor:
        return super()._checked(edit, name, before, after.where(self._wet[name], before), time)

    def _prepare(self, stage: Stage) -> None:
        """Tells an edit what it has reached, and opens the data that it reads."""
        edit = stage.edit
        edit.grids.add(self._grid)
        inside = edit.footprint(self._grid).expand(self._grid.cells).numpy() > 0
        if not inside.any():
            raise InputError(f"the region holds no cell of the model's grid, {self._grid}. Widen it.")
        first = max(edit.begin, self._setup.start)
        for name in stage.direct:
            edit.reached |= quantities.quantity_of(name)
            if not edit.settings.reads_data:
                continue
            own = self._fields[name]
            of_top_level = edit.acts_on_top_level(name)
            data = self._open(edit, field_of("sst") if of_top_level else own.field)
            if problem := data.lack(first, first):
                raise InputError(f"{problem}.")
            depth = None if of_top_level else own.depth
            self._resampled[edit, name] = resampled_data(edit, data, self._grid, inside & own.needed, depth, first)
            self._records_read[edit, name] = RecordsRead(data, first)

    def _open(self, edit: Edit, field: Field) -> SourceField:
        """Returns an edit's amount or replacement for a field, on its own grid."""
        source = edit.settings.replace
        setup = replace(self._setup, stop=max(edit.begin, self._setup.stop))
        if source is None:
            found, inputs = open_amount(edit.settings, field, setup)
        else:
            if not isinstance(source, SourceSettings):
                raise InputError(f"{field.name} comes from a model, which has no other years. Give 'replace' a source.")
            if edit not in self._readers:
                self._readers[edit] = Reader(source, setup)
            reader = self._readers[edit]
            replacement = reader.source_field(field_of(field.name, field.units))
            if replacement is None:
                raise InputError(f"the source under 'replace' has no {field.name}.")
            found = replacement
            inputs = reader.inputs
        inputs = {path: mark for path, mark in inputs.items() if not path.startswith(registry.BUILTIN)}
        self.inputs |= inputs
        if not found.series.dated:
            self.fixed_inputs |= inputs
        return found

    def require_used(self) -> None:
        """Refuses files of which nothing is taken."""
        for edit, reader in self._readers.items():
            reader.require_used(edit.label)
