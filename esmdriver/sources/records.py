"""One field across many files, in time order and in the field's units."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY, Duration
from esmdriver.component import Series
from esmdriver.errors import InputError
from esmdriver.fields import FURTHER_FIELDS, Field, convert
from esmdriver.namelist.sources import FileSettings, VariableSettings
from esmdriver.sources import budget, era5, timeline, units, validity
from esmdriver.sources.accumulation import Accumulation, Evidence
from esmdriver.sources.averaging import require_plain_values, stated_averaging
from esmdriver.sources.blocks import Block, BlockReader, OpenDataset
from esmdriver.sources.index import RecordIndex, Times
from esmdriver.sources.layout import Layout
from esmdriver.sources.slabs import SlabLoader
from esmdriver.sources.stamps import timeline_of
from esmdriver.sources.timeline import Timeline
from esmkernels.codes import look_up

MAX_KEPT_BYTES = 1 << 26  # A smaller block stays in memory beside the next.

Correction = Callable[[Tensor, int], Tensor]  # Gets a record and its stamp, and returns the record.


class Records:
    """The records of one field in a set of files. Where files overlap, they must agree.

    `layouts` and `times` have an item for each file. `sea`, if known, says which cells are not land. `witness`
    finds the totals of another flux that have the same times as one of the files.
    """

    def __init__(
        self,
        origin: str,
        settings: FileSettings,
        field: Field,
        layouts: list[Layout],
        times: list[Times],
        open_dataset: OpenDataset,
        sea: np.ndarray | None,
        witness: Callable[[Layout, Times], "Records | None"],
    ) -> None:
        self.origin = origin
        self.field = field
        self.layouts = layouts
        self.corrections: list[Correction] = []  # Applied in order to each record that is loaded.
        self._sea = None if sea is None else torch.from_numpy(sea)

        self._times = times
        self._find_witness = witness
        self._index = RecordIndex(layouts, times, settings.every)
        self.calendar = self._index.calendar
        self.stamps = self._index.stamps

        self._readers = [BlockReader(layout, open_dataset) for layout in layouts]
        self._blocks: list[tuple[int, Block]] = []  # The latest one or two, each with its file.
        self._last_positions: dict[int, int] = {}  # In each file, the record that was read before.
        self._plausible_files: set[int] = set()  # Those whose values have been found to fit their units.

        self._given = settings.variables.get(field.name, VariableSettings())
        self._given_period = settings.accumulation
        self._is_further = bool(field.standard_name) and field.name in FURTHER_FIELDS
        self._conversions = [units.conversion_of(layout, field, settings) for layout in layouts]
        self.accumulated = self._conversions[0].accumulated
        if any(conversion.accumulated != self.accumulated for conversion in self._conversions):
            raise InputError(f"{origin} has {field.name} as a rate in some files and as an accumulation in others.")

    @cached_property
    def timeline(self) -> Timeline:
        """The instant or the interval that each record stands for."""
        layout = self.layouts[0]
        stated = stated_averaging(layout)
        if not self._given.name and self.field.standard_name:
            require_plain_values(layout, stated, self.field)
        totals = self._accumulation if self.accumulated else None
        return timeline_of(self.field, self._index, layout, stated, totals, self.origin)

    def series(self, line: Timeline, dated: bool = True) -> Series:
        """Returns the records as a series, on a timeline that has been aligned with a run."""
        if not len(line.bounds):
            span = " to ".join(self.calendar.text(time) for time in self.stamps[[0, -1]])
            raise InputError(f"{self.origin} has {self.field.name} from {span}, and none near the run's dates.")
        layout = self.layouts[0]
        notes = (line.note, *self._conversions[0].notes)
        if self.accumulated and self._is_further:
            notes += (f"totals over {Duration(seconds=self._accumulation.seconds(0))}",)
        if layout.variable.name != self.field.name:
            notes = (layout.variable.name, *notes)

        def load(k: int, levels: Sequence[int] | None = None) -> Tensor:
            return self.load(int(line.records[k]), levels=levels)

        slabs = self._readers[0].slabs
        return Series(
            self.origin,
            layout.space.grid,
            line.bounds,
            SlabLoader(slabs, load) if slabs else load,
            depth=layout.depth,
            members=layout.members,
            thread_safe=True,
            question=line.question if dated else "",
            cadence=line.cadence,
            slack=line.slack,
            monthly=line.monthly,
            dated=dated,
            cache=layout.header.attrs.get("esmdriver_kind") == "cache",
            notes=notes,
        )

    def load(self, record: int, alone: bool = False, levels: Sequence[int] | None = None) -> Tensor:
        """Returns a record as `(member, [depth,] cell)`, or only some neighbouring `levels` of it.

        With `alone`, those that follow are not read ahead.
        """
        first, *others = self._index.entries(record)
        values = self._converted(first, record, alone, levels)
        for other in others:
            duplicate = self._converted(other, record, alone, levels)
            if _differ(values, duplicate):
                one, another = (self.layouts[self._index.files[entry]].what for entry in (first, other))
                date = self.calendar.text(self.stamps[record])
                raise InputError(f"{one} and {another} disagree at {date}. Keep one of them.")
            values = values.where(values.isfinite(), duplicate)
        for correct in self.corrections:
            values = correct(values, int(self.stamps[record]))
        return values

    def _converted(self, entry: int, record: int, alone: bool, levels: Sequence[int] | None) -> Tensor:
        """Returns an entry in the field's units, with no value on land. Refuses values that are not possible."""
        file = int(self._index.files[entry])
        layout = self.layouts[file]
        conversion = self._conversions[file]
        table = None
        if levels is None:
            stored = self._stored(entry, alone)
        else:
            block = self._readers[file].read_levels(int(self._index.positions[entry]), levels)
            stored = _on_grid(block.values[0], layout)
            table = block.table
        scale = conversion.scale
        if conversion.accumulated:
            scale /= self._accumulation.seconds(record)
        if table is None:
            values = convert(stored, scale, conversion.offset)
        else:
            values = look_up(convert(torch.from_numpy(table), scale, conversion.offset), stored.numpy())
        if self._sea is not None:
            values = values.where(self._sea, torch.nan)

        date = partial(self.calendar.text, self.stamps[record])
        if file not in self._plausible_files and units.check_plausible(
            values, self.field, conversion, layout.what, date
        ):
            if self.accumulated and self._given_period and self.field.name in era5.FLUXES and not self._given.units:
                self._accumulation.require_possible(record, layout.what)
            if self._is_further:
                self._require_earthlike(values, layout)
            self._plausible_files.add(file)

        def describe_value(index: int) -> str:
            number = stored.numpy().flat[index]
            value = float(number if table is None else table[number])
            place = layout.space.grid.place(index % stored.shape[-1])
            return f"{layout.what} is {value:.6g} at {date()}, at {place}"

        validity.require_physical(values, self.field, describe_value, layout.variable.name)
        return values

    def _require_earthlike(self, values: Tensor, layout: Layout) -> None:
        """Checks a flux's sign and size by its global mean, unless the namelist has stated them."""
        if not self._given.positive:
            budget.require_upward(values, self.field, layout.space.grid, layout.what)
        is_stated = self._given.units or (self.accumulated and self._given_period)
        if era5.form_of(layout.variable, self.field.name) and not is_stated:
            budget.require_usual(values, self.field, layout.space.grid, layout.what)
        if self.field.name in budget.SUNLIGHT and timeline.cadence_of(self.stamps) >= DAY:
            budget.require_whole_day(values, layout.space.grid, layout.what)

    def _stored(self, entry: int, alone: bool) -> Tensor:
        """Returns an entry on the grid, in the file's units."""
        file = int(self._index.files[entry])
        position = int(self._index.positions[entry])
        block = self._block_with(file, position, alone)
        self._last_positions[file] = position
        return _on_grid(block.values[position - block.first], self.layouts[file])

    def _block_with(self, file: int, position: int, alone: bool) -> Block:
        if block := self._kept_block(file, position):
            return block
        if alone:
            stride = 0
        elif file in self._last_positions:
            stride = position - self._last_positions[file]
        else:  # The start of a new file follows on from the file before.
            stride = 1 if position == 0 and self._last_positions else 0
        self._blocks = [(its_file, old) for its_file, old in self._blocks[-1:] if old.values.nbytes < MAX_KEPT_BYTES]
        block = self._readers[file].read(position, stride)
        self._blocks.append((file, block))
        return block

    def _kept_block(self, file: int, position: int) -> Block | None:
        for its_file, block in self._blocks:
            if its_file == file and 0 <= position - block.first < len(block.values):
                return block
        return None

    @cached_property
    def _accumulation(self) -> Accumulation:
        return Accumulation(self.field, self._index, self.layouts[0], self._given_period, self._total, self._witness)

    def _witness(self, record: int) -> list[Evidence]:
        """Returns what another flux's totals show at the time of a record, if the source has any."""
        file = self._index.files[self._index.entries(record)[0]]
        other = self._find_witness(self.layouts[file], self._times[file])
        if other is None:
            return []
        its_record = int(np.searchsorted(other.stamps, self.stamps[record]))
        return [replace(other._accumulation.evidence(its_record), record=record)]

    def _total(self, record: int) -> Tensor:
        """Returns an accumulated record, in the field's units times seconds."""
        entry = self._index.entries(record)[0]
        return self._stored(entry, alone=True).double() * self._conversions[self._index.files[entry]].scale


def _on_grid(record: np.ndarray, layout: Layout) -> Tensor:
    """Returns one record of a block as `(member, [depth,] cell)`."""
    stored = layout.space.arrange(record)
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    return torch.from_numpy(stored if layout.depth else stored[:, 0])


def _differ(values: Tensor, duplicate: Tensor) -> bool:
    """Returns whether two copies of a record differ by more than packing into 16 bits, which varies between files."""
    spread = (values - values.nanmean()).nan_to_num(0).abs().max()
    magnitude = values.nan_to_num(0).abs().max()
    difference = (values - duplicate).nan_to_num(0).abs().max()
    return bool(difference > 1e-3 * spread + 1e-5 * magnitude)
