"""The ways in which an import is filled: from a source, from another model, or from the mask of either."""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Import, Spec
from esmdriver.coupler.editor import Strengths
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.model_editor import ModelEditor
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.remapping import Remapping
from esmdriver.coupler.sea_range import SeaRange
from esmdriver.coupler.source_field import SourceField
from esmdriver.coupler.used_records import Entry, RecordChecksums
from esmdriver.errors import InputError
from esmdriver.fields import Field, conversion, convert, field_of
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.timerule import Frame, resample


def intervals(need: Import, steps: Schedule, index: int) -> list[tuple[int, int]]:
    """Returns the intervals for which an import is needed in one step. An instant is its time twice."""
    return [(steps.between(index, begin), steps.between(index, end)) for begin, end in need.when]


class Link:
    """The connection of one import of a model to the component that provides it."""

    def __init__(self, need: Import, field: Field, steps: Schedule, provider: str, notes: Sequence[str]) -> None:
        self.need = need
        self.field = field
        self.steps = steps  # Of the model that imports it.
        self.provider = provider
        self.notes = list(notes)  # What is done to the field on its way, for `check`.
        self._units = conversion(field.units, need.units, f"The import {need.name}")
        if self._units != (1, 0):
            self.notes.append(f"{field.units} to {need.units}")

    def extent(self, index: int) -> tuple[int, int]:
        """Returns the first and last time that a step reads."""
        times = [time for interval in intervals(self.need, self.steps, index) for time in interval]
        return min(times), max(times)

    def read(self, t0: int, t1: int) -> Tensor:
        """Returns the mean from t0 to t1, or the instant, on the model's grid and in the field table's units."""
        raise NotImplementedError

    def gather(self, index: int, steps: Schedule | None = None) -> Tensor:
        """Returns the import for one step as the model takes it. `steps` stands in for the model's schedule."""
        times = intervals(self.need, steps or self.steps, index)
        return convert(torch.stack([self.read(*interval) for interval in times], 1), *self._units)


class SourceLink(Link):
    """An import that is read from a source."""

    def __init__(
        self, need: Import, spec: Spec, steps: Schedule, provider: str, source_field: SourceField, ensemble: Ensemble
    ) -> None:
        super().__init__(need, source_field.field, steps, provider, source_field.notes)
        first = min(intervals(need, steps, 0))
        if problem := source_field.lack(*first):
            raise InputError(f"{problem}. Start the run within the data, or add the missing dates.")
        _require_suited(source_field, spec)

        self.source_field = source_field
        self.smooth = True  # Whether monthly means are joined by a smooth path.
        self.shared = source_field.series.members == 1  # Whether all members get the same values.
        self.wet = spec.wet if need.wet is None else need.wet  # The model's cells that need the field.
        self.regridded = RegriddedField(source_field, spec.grid, self.wet, need.depth, *first)
        if need.fill and self.regridded.fill_land(need.fill):
            self.notes.append("land filled in")
        if SeaRange.applies_to(source_field):
            self.regridded.sea_range = SeaRange(source_field, spec)
        self._ensemble = ensemble
        self._checksums = RecordChecksums()
        self.notes += self.regridded.remapping.notes
        members = source_field.series.members
        if not self.shared:
            self.notes.append("member by member" if members >= ensemble.size else f"member k from k mod {members}")

    def read(self, t0: int, t1: int) -> Tensor:
        """Returns the source's values for the members of this process."""
        return self._ensemble.own_share(self.regridded.read(t0, t1, self.smooth))

    def input_interval(self, number: int) -> tuple[int, int]:
        """Returns the interval of one input. A step has one for each of `need.when`, and they count on across steps."""
        index, place = divmod(number, len(self.need.when))
        return intervals(self.need, self.steps, index)[place]

    def first_input(self, inputs: range, is_late: Callable[[int, int], bool]) -> int:
        """Returns the first of some inputs whose interval passes a test that later ones pass too, or their stop."""
        return inputs.start + bisect_left(inputs, True, key=lambda number: is_late(*self.input_interval(number)))

    def inputs_under(self, edit: Edit, steps: int) -> range:
        """Returns the inputs from the first to the last that an edit acts on, in a run of so many steps."""
        first_step = bisect_left(range(steps), True, key=lambda index: self.extent(index)[1] >= edit.begin)
        after_step = bisect_left(range(steps), True, key=lambda index: self.extent(index)[0] >= edit.until)
        inputs = range(first_step * len(self.need.when), after_step * len(self.need.when))
        while inputs and not edit.acts_during(*self.input_interval(inputs[0])):
            inputs = inputs[1:]
        while inputs and not edit.acts_during(*self.input_interval(inputs[-1])):
            inputs = inputs[:-1]
        return inputs

    def require_cached(self, steps: int) -> None:
        """Refuses a cache that lacks an interval of a run. It gives the source's bits only for its own intervals."""
        series = self.source_field.series
        if not series.cache:
            return
        text = self.source_field.calendar.text
        stored = {(t0, t1) for t0, t1 in series.bounds.tolist()}
        for index in range(steps):
            for t0, t1 in intervals(self.need, self.steps, index):
                if (t0, t1) not in stored:
                    raise InputError(
                        f"The cache {series.origin} has no record of {self.need.name} from {text(t0)} to {text(t1)}: "
                        "it was made for another step, or for a start that is not a whole number of steps away. "
                        "Prepare another."
                    )

    def checksum(self, index: int, gathered: Tensor) -> bytes:
        """Returns the checksum of what this process's first member gets in a step.

        For monthly data it is of the records, since the smooth path through them moves when later months are added.
        `records_used` then covers all else that the step depends on.
        """
        if self._is_monthly:
            source = self.source_field
            parts = [source.record(record)[0].nan_to_num(0) for record in source.records(*self.extent(index))]
        else:
            parts = [gathered[0]]
        return b"".join(zlib.crc32(part.contiguous().numpy().data).to_bytes(4) for part in parts)

    def records_used(self, index: int) -> list[Entry]:
        """Returns, for monthly data, every stored record of any source that has shaped what a step gets."""
        if not self._is_monthly:
            return []
        entries: set[Entry] = set()
        for t0, t1 in intervals(self.need, self.steps, index):
            entries.update(self._checksums.used(self.regridded, t0, t1, self.smooth))
        return sorted(entries)

    @property
    def _is_monthly(self) -> bool:
        return self.source_field.series.monthly and self.source_field.series.dated


def _require_suited(source: SourceField, spec: Spec) -> None:
    """Refuses a cache that was made for another grid."""
    series = source.series
    if series.cache and series.grid != spec.grid:
        raise InputError(f"The cache {source.origin} is for the grid {series.grid}, not {spec.grid}. Prepare another.")


class ModelLink(Link):
    """An import that another model exports. It keeps the provider's frames for as long as they are needed.

    Where two models need each other, one runs ahead. Its link's `held` is then the provider's schedule, and it gets the
    values from the start of the provider's current step.
    """

    def __init__(
        self, need: Import, spec: Spec, steps: Schedule, provider: str, provider_spec: Spec, exported: ExportedField
    ) -> None:
        if provider_spec.grid != spec.grid:
            exported = exported.for_regridding(provider_spec)
        self.exported_field = exported
        self.remapping = Remapping(
            source=provider_spec.grid,
            wet=exported.wet,
            levels=exported.depth,
            target=spec.grid,
            depth=need.depth,
            what=f"{need.name} of {provider}",
            component=exported.component,
        )
        notes = ["derived"] if exported.derived else []
        super().__init__(need, exported.field, steps, provider, notes + self.remapping.notes)
        self.held: Schedule | None = None
        self.frames: list[Frame] = []
        self.editor: ModelEditor | None = None
        self.parts: list[ModelLink] = []  # The rest of the wind, where an edit's effect on this part depends on it.

    def extent(self, index: int) -> tuple[int, int]:
        """Returns the first and last time that a step reads, which for a held link are one instant."""
        if self.held is None:
            return super().extent(index)
        provider_step = self.held.index(self.steps.tick(index))
        time = self.held.tick(provider_step)
        return time, time

    def gather(self, index: int, steps: Schedule | None = None) -> Tensor:
        """Returns the import for one step. Edits go by the times of the model that imports it."""
        held = self.extent(index) if self.held else None
        read = cache(self._read)

        def edited(t0: int, t1: int, strengths: Strengths) -> Tensor:
            fields = read(*held or (t0, t1))
            return (self.editor.apply(fields, t0, t1, strengths) if self.editor else fields)[self.need.name]

        times = intervals(self.need, steps or self.steps, index)
        values = [self.editor.read(t0, t1, edited) if self.editor else edited(t0, t1, ()) for t0, t1 in times]
        return convert(torch.stack(values, 1), *self._units)

    def release(self, index: int) -> None:
        """Drops the frames that no step after this one needs."""
        needed_from, _ = self.extent(index + 1)
        for link in (self, *self.parts):
            while len(link.frames) > 1 and link.frames[1].end <= needed_from:
                del link.frames[0]

    def _read(self, t0: int, t1: int) -> dict[str, Tensor]:
        """Returns the provider's values, by the time rule from the frames that it has published."""
        return {link.need.name: link.remapping(resample(link.frames, t0, t1)) for link in (self, *self.parts)}


class CoverLink(Link):
    """The share of each cell for which another link's provider has values.

    It turns a flux per area of sea into one per area of the cell.
    """

    def __init__(self, need: Import, other: Link, device: torch.device) -> None:
        assert isinstance(other, SourceLink | ModelLink)
        super().__init__(need, field_of(need.name), other.steps, other.provider, [f"where it has {other.need.name}"])
        remapping = other.remapping if isinstance(other, ModelLink) else other.regridded.remapping
        cells = remapping.wet_share.shape[-1]
        top_level = remapping.wet_share.reshape(-1, cells)[:1]
        self._share = torch.tensor(top_level, dtype=torch.float32, device=device)

    def read(self, t0: int, t1: int) -> Tensor:
        """Returns the share, which is the same at all times."""
        return self._share
