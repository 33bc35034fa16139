"""The ways in which an import is filled: from a source, from another model, or from the mask of either."""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from esmdriver.clock import Schedule
from esmdriver.component import Import, Spec
from esmdriver.coupler.edits import Change
from esmdriver.coupler.exported_field import ExportedField
from esmdriver.coupler.ledger import Entry, RecordChecksums
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.remapping import Remapping
from esmdriver.coupler.sea_range import SeaRange
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import Field, conversion, convert, field_of
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.timerule import Frame, resample


def intervals(need: Import, steps: Schedule, index: int) -> list[tuple[int, int]]:
    """The times that an import is needed for in one step."""
    return [(steps.between(index, a), steps.between(index, b)) for a, b in need.when]


class Link:
    def __init__(self, need: Import, field: Field, steps: Schedule, provider: str, notes: Sequence[str]) -> None:
        self.need, self.field, self.steps, self.provider = need, field, steps, provider
        self._units = conversion(field.units, need.units, f"The import {need.name}")
        self.notes = [*notes, *([] if self._units == (1, 0) else [f"{field.units} to {need.units}"])]

    def extent(self, index: int) -> tuple[int, int]:
        """The first and last time that a step reads."""
        times = [time for interval in intervals(self.need, self.steps, index) for time in interval]
        return min(times), max(times)

    def read(self, t0: int, t1: int) -> Tensor:
        raise NotImplementedError

    def gather(self, index: int, steps: Schedule | None = None) -> Tensor:
        times = intervals(self.need, steps or self.steps, index)
        return convert(torch.stack([self.read(*interval) for interval in times], 1), *self._units)


class SourceLink(Link):
    def __init__(
        self, need: Import, spec: Spec, steps: Schedule, provider: str, source_field: SourceField, ensemble: Ensemble
    ) -> None:
        super().__init__(need, source_field.field, steps, provider, source_field.notes)
        self.source_field, self.smooth, self.shared = source_field, True, source_field.series.members == 1
        first = min(intervals(need, steps, 0))
        if problem := source_field.lack(*first):
            raise InputError(f"{problem}. Start the run within the data, or add the missing dates.")
        if 1 < source_field.series.members < ensemble.size:
            raise InputError(
                f"{source_field.origin} has {source_field.series.members} members, and the run has {ensemble.size}. "
                "Pick one for all with the source's key 'member', or run no more members than it has."
            )
        if source_field.series.cache and source_field.series.grid != spec.grid:
            raise InputError(
                f"The cache {source_field.origin} is for the grid {source_field.series.grid}, not {spec.grid}. "
                "Prepare another."
            )
        members = ensemble.members
        self._members = slice(members.start, members.stop) if source_field.series.members > 1 else slice(1)
        self.wet = spec.wet if need.wet is None else need.wet  # The model's cells that need the field.
        self.regridded = RegriddedField(source_field, spec.grid, self.wet, need.depth, *first)
        if SeaRange.applies_to(source_field):
            self.regridded.sea_range = SeaRange(source_field, spec)
        self._checksums = RecordChecksums()
        self.notes += self.regridded.remapping.notes + ["member by member"] * (source_field.series.members > 1)

    def input_interval(self, number: int) -> tuple[int, int]:
        """Returns the interval of one input. A step has one for each of `need.when`, and they count on across steps."""
        index, place = divmod(number, len(self.need.when))
        return intervals(self.need, self.steps, index)[place]

    def first_input(self, inputs: range, is_late: Callable[[int, int], bool]) -> int:
        """Returns the first of some inputs whose interval passes a test that later ones pass too, or their stop."""
        return inputs.start + bisect_left(inputs, True, key=lambda number: is_late(*self.input_interval(number)))

    def inputs_under(self, change: Change, steps: int) -> range:
        """Returns the inputs from the first to the last that an edit acts on, in a run of so many steps."""
        first_step = bisect_left(range(steps), True, key=lambda index: self.extent(index)[1] >= change.begin)
        after_step = bisect_left(range(steps), True, key=lambda index: self.extent(index)[0] >= change.until)
        inputs = range(first_step * len(self.need.when), after_step * len(self.need.when))
        while inputs and not change.acts_during(*self.input_interval(inputs[0])):
            inputs = inputs[1:]
        while inputs and not change.acts_during(*self.input_interval(inputs[-1])):
            inputs = inputs[:-1]
        return inputs

    def require_cached(self, count: int) -> None:
        """A cache gives the source's bits only for the very intervals that it was made for."""
        series, text = self.source_field.series, self.source_field.calendar.text
        if series.cache:
            stored = set(map(tuple, series.bounds.tolist()))
            for t0, t1 in (interval for index in range(count) for interval in intervals(self.need, self.steps, index)):
                if (t0, t1) not in stored:
                    raise InputError(
                        f"The cache {series.origin} has no record of {self.need.name} from {text(t0)} to {text(t1)}: "
                        "it was made for another step, or for a start that is not a whole number of steps away. "
                        "Prepare another."
                    )

    def read(self, t0: int, t1: int) -> Tensor:
        return self.regridded.read(t0, t1, self.smooth)[self._members]

    def checksum(self, index: int, gathered: Tensor) -> bytes:
        """Of what this process's first member gets in a step.

        For monthly data it is of the records, since the smooth path through them moves when later months are added.
        `records_used` then covers all else that the step depends on.
        """
        parts = [gathered[0]]
        if self._is_monthly:
            parts = [
                self.source_field.record(record)[0].nan_to_num(0)
                for record in self.source_field.records(*self.extent(index))
            ]
        return b"".join(zlib.crc32(part.contiguous().numpy().data).to_bytes(4) for part in parts)

    def records_used(self, index: int) -> list[Entry]:
        """For monthly data, every stored record of any source that has shaped what a step gets."""
        if not self._is_monthly:
            return []
        times = intervals(self.need, self.steps, index)
        return sorted(
            {entry for t0, t1 in times for entry in self._checksums.used(self.regridded, t0, t1, self.smooth)}
        )

    @property
    def _is_monthly(self) -> bool:
        return self.source_field.series.monthly and self.source_field.series.dated


class ModelLink(Link):
    """Keeps the provider's frames for as long as they are needed.

    With `held`, the provider's steps, the reader runs ahead of the provider, and gets the values from the start of the
    provider's current step.
    """

    def __init__(
        self, need: Import, spec: Spec, steps: Schedule, provider: str, source: Spec, exported_field: ExportedField
    ) -> None:
        exported_field = exported_field if source.grid == spec.grid else exported_field.for_regridding(source)
        what = f"{need.name} of {provider}"
        self.remapping = Remapping(
            source.grid,
            exported_field.wet,
            exported_field.depth,
            spec.grid,
            need.depth,
            what,
            component=exported_field.component,
        )
        super().__init__(
            need, exported_field.field, steps, provider, ["derived"] * exported_field.derived + self.remapping.notes
        )
        self.exported_field = exported_field
        self.held: Schedule | None = None
        self.frames: list[Frame] = []

    def extent(self, index: int) -> tuple[int, int]:
        if self.held is None:
            return super().extent(index)
        time = self.held.tick(self.held.index(self.steps.tick(index)))
        return time, time

    def read(self, t0: int, t1: int) -> Tensor:
        return self.remapping(resample(self.frames, t0, t1))

    def gather(self, index: int, steps: Schedule | None = None) -> Tensor:
        if self.held is None:
            values = super().gather(index, steps)
        else:
            values = convert(torch.stack([self.read(*self.extent(index))] * len(self.need.when), 1), *self._units)
        needed = self.extent(index + 1)[0]
        while len(self.frames) > 1 and self.frames[1].end <= needed:
            del self.frames[0]
        return values


class CoverLink(Link):
    """The share of each cell that another link's provider has values for, which turns a flux per area of sea into one
    per area of the cell."""

    def __init__(self, need: Import, other: Link, device: torch.device) -> None:
        assert isinstance(other, SourceLink | ModelLink)
        super().__init__(need, field_of(need.name), other.steps, other.provider, [f"where it has {other.need.name}"])
        remapping = other.remapping if isinstance(other, ModelLink) else other.regridded.remapping
        share = remapping.wet_share
        self._share = torch.tensor(share.reshape(-1, share.shape[-1])[:1], dtype=torch.float32, device=device)

    def read(self, t0: int, t1: int) -> Tensor:
        return self._share
