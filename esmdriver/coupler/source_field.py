"""One field of a source as a function of time, on the source's own grid."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from esmdriver import timerule
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Series
from esmdriver.coupler import monthly
from esmdriver.coupler.editor import Strengths, cut
from esmdriver.coupler.edits import Edit
from esmdriver.errors import InputError
from esmdriver.fields import Field, table_field
from esmdriver.sources.slabs import SlabLoader

if TYPE_CHECKING:
    from esmdriver.coupler.resampled import Resampled
    from esmdriver.coupler.slabs import Slabs
    from esmdriver.coupler.source_editor import SourceEditor


class SourceField:
    """A field that a source stores or derives, which can be read for any interval or instant.

    Each record is derived from the field's ingredients and edited, and the time rule then joins the records. The
    ingredients have the same grid and records. A stored field is its own only ingredient. Unless `keeps` is false,
    the latest records and results stay in memory.
    """

    def __init__(
        self,
        field: Field,
        ingredients: Mapping[str, Series],
        derive: Callable[..., Tensor] | None,
        calendar: Calendar,
        keeps: bool = True,
    ) -> None:
        self.field = field
        self.calendar = calendar
        self.ingredients = ingredients
        self.series = next(iter(ingredients.values()))
        self.depth = None if derive else self.series.depth
        self.notes = list(dict.fromkeys(note for series in ingredients.values() for note in series.notes))
        self.editor: SourceEditor | None = None
        self.bilinear = False  # How it asks to be regridded.
        self.partner: Callable[[], SourceField | None] = lambda: None  # The other component of a vector.
        self.sequel: Resampled | None = None  # What follows the last record: the source under `beyond`.
        self.derive = derive
        self.slabs: dict[Hashable, Slabs] = {}  # For each use of a large field. A vector's are on its first component.

        kept_records = 8 if self.series.monthly else 2
        self.read = lru_cache(4 if keeps else 0)(self._read)  # Both components of a vector are read for each of them.
        self._edited_record = lru_cache(kept_records if keeps else 0)(self._load_and_edit)
        self._month = lru_cache(3 if keeps else 0)(self._month_coefficients)

        starts, ends = self.series.bounds.T
        has_instants = starts[0] == ends[0]
        longest_step = 1.5 * self.series.cadence if has_instants else 0
        self._gaps = np.flatnonzero(starts[1:] - ends[:-1] > longest_step)  # The records that a gap follows.
        self._span_begins = (starts[np.r_[0, self._gaps + 1]] - self.series.slack).tolist()
        self._span_ends = (ends[np.r_[self._gaps, -1]] + self.series.slack).tolist()

    @property
    def origin(self) -> str:
        """The name of the data in messages."""
        return self.series.origin

    @property
    def independent(self) -> bool:
        """Whether it may be read while other fields are, on a thread of its own."""
        if self.sequel or (self.editor and (self.editor.data or self.editor.other_parts)):
            return False
        return all(series.thread_safe for series in self.ingredients.values())

    @property
    def is_constant(self) -> bool:
        """Whether it is one map for all times."""
        return not self.series.dated and len(self.series.bounds) == 1

    @property
    def edits(self) -> Sequence[Edit]:
        """The edits that reach it, in order."""
        return self.editor.edits if self.editor else ()

    @property
    def end(self) -> int:
        """The time at which its own last record ends."""
        return int(self.series.bounds[-1, 1])

    @property
    def slab_loader(self) -> SlabLoader | None:
        """What loads a few levels at a time, if the field is large and no edit or sequel needs its records whole."""
        load = self.series.load
        is_plain = not (self.derive or self.editor or self.sequel)
        return load if is_plain and isinstance(load, SlabLoader) else None

    def at_levels(self, levels: Sequence[int], keeps: bool) -> "SourceField":
        """Returns some levels of one slab as a field of their own."""
        loader = self.slab_loader
        assert loader and self.depth
        depth = tuple(self.depth[level] for level in levels)
        series = replace(self.series, depth=depth, load=lambda record: loader.load_levels(record, levels))
        return SourceField(self.field, {self.field.name: series}, None, self.calendar, keeps)

    def span(self, time: int) -> tuple[int, int] | None:
        """Returns the begin and end of the unbroken stretch of data that holds `time`, if there is one."""
        index = bisect_right(self._span_begins, time) - 1
        if index < 0:
            return None
        is_last = index == len(self._span_ends) - 1
        end = self.sequel.end if self.sequel and is_last else self._span_ends[index]
        return (self._span_begins[index], end) if time <= end else None

    def lack(self, t0: int, t1: int) -> str | None:
        """Returns a sentence that says what is missing of the data from t0 to t1, or None if nothing is."""
        span = self.span(t0)
        if span and span[1] >= t1:
            return None
        text = self.calendar.text
        starts = self.series.bounds[:, 0]
        subject = f"{self.origin} has no {self.field.name}"
        later = starts[starts > (span[1] if span else t0)]
        if span and len(later):
            return f"{subject} between {text(span[1])} and {text(later[0])}"
        if span:
            return f"{subject} after {text(span[1])}"
        if t0 < starts[0]:
            return f"{subject} at {text(t0)}: it begins at {text(starts[0])}"
        if len(later):
            return f"{subject} at {text(t0)}: it resumes at {text(later[0])}"
        return f"{subject} at {text(t0)}: it ends at {text(self.end)}"

    def records(self, t0: int, t1: int) -> list[int]:
        """Returns the indices of the records that the time rule weights for an interval or instant."""
        return [record for record, _ in timerule.weights(self.series.bounds, t0, t1)]

    def record(self, index: int) -> Tensor:
        """Returns a record with no edits."""
        if self.slab_loader:  # It is too large to keep.
            return self.slab_loader(index)
        return self._edited_record(index, self._unedited)

    def has_values(self, index: int) -> np.ndarray:
        """Returns the cells in which a record's first member and level is not missing, as it is on land."""
        return self.record(index).isfinite().reshape(-1, self.series.grid.cells)[0].numpy()

    def neighbours(self, record: int) -> list[int]:
        """Returns the five months that shape the smooth path through one. At an end or a gap, the last is repeated."""
        last_of_spans = np.r_[-1, self._gaps, len(self.series.bounds) - 1]
        span = np.searchsorted(last_of_spans, record)
        return np.clip(record + np.arange(-2, 3), last_of_spans[span - 1] + 1, last_of_spans[span]).tolist()

    def is_smoothed(self, t0: int, t1: int) -> bool:
        """Returns whether an interval needs the smooth path through monthly means. Whole months do not."""
        bounds = self.series.bounds
        return self.series.monthly and not (t0 < t1 and t0 in bounds[:, 0] and t1 in bounds[:, 1])

    def pieces(self, t0: int, t1: int) -> list[tuple[int, int]]:
        """Cuts an interval into pieces over which every edit's strength is constant."""
        return self.editor.pieces(t0, t1) if self.editor else [(t0, t1)]

    def can_hold(self, other: "SourceField", t0: int, t1: int) -> bool:
        """Returns whether another field keeps its course from t0 to t1 when it is put into this field's records.

        It does not if its records are shorter or are offset, or if one has instants and the other means.
        """
        own = self.series.bounds[self.records(t0, t1)]
        begin, end = int(own[0, 0]), int(own[-1, 1])
        if begin == end or other.is_constant:
            return True
        if other.sequel and end > other.end:
            if not self.can_hold(other.sequel.regridded.source_field, t0, t1):
                return False
            if begin >= other.end:
                return True
        if other.series.monthly:  # Its path is smooth, so daily records are enough.
            return self.series.monthly or bool(np.diff(np.unique(own)).max() <= DAY)
        theirs = other.series.bounds[other.records(begin, end)]
        if self.series.monthly or (theirs[0, 0] == theirs[0, 1]) != (own[0, 0] == own[0, 1]):
            return False
        return bool(np.isin(theirs[(begin < theirs) & (theirs < end)], own).all())

    @property
    def _unedited(self) -> Strengths:
        return (0.0,) * len(self.edits)

    def _read(self, t0: int, t1: int, smooth: bool = True, omit: frozenset[Edit] = frozenset()) -> Tensor:
        """Returns the mean from t0 to t1, or the instant, without the edits in `omit`.

        `smooth=False` reads no month but those of the interval.
        """
        if problem := self.lack(t0, t1):
            raise InputError(f"{problem}.")
        if not self.sequel or t1 <= self.end:
            return self._read_own(t0, t1, smooth, omit)
        later = self.sequel.read(max(t0, self.end), t1, omit)
        later = later.expand(self.series.members, *later.shape[1:])
        if t0 >= self.end:
            return later
        earlier = self._read_own(t0, self.end, smooth, omit)
        return timerule.combine([(earlier, (self.end - t0) / (t1 - t0)), (later, (t1 - self.end) / (t1 - t0))])

    def _read_own(self, t0: int, t1: int, smooth: bool, omit: frozenset[Edit]) -> Tensor:
        """Reads an interval that ends within the field's own records."""
        if not self.editor:
            return self._from_records(t0, t1, (), smooth)
        return self.editor.read(t0, t1, partial(self._read_piece, smooth=smooth), omit)

    def _read_piece(self, t0: int, t1: int, strengths: Strengths, smooth: bool) -> Tensor:
        """Reads an interval over which the edits have constant strengths.

        An edit whose data the records cannot hold is applied after the time rule, so that they keep their weather.
        The values that it leaves alone still come from the records, and keep the bits that they have without it.
        """
        if not self.editor or not self.editor.data:
            return self._from_records(t0, t1, strengths, smooth)
        active = [edit for edit, strength in zip(self.edits, strengths) if strength]
        finer = [edit for edit in active if self.editor.has_finer_records(edit, t0, t1)]
        if not finer:
            return self._from_records(t0, t1, strengths, smooth)

        others = tuple(0.0 if edit in finer else strength for edit, strength in zip(self.edits, strengths))
        without = self._from_records(t0, t1, others, smooth)
        changed = torch.zeros(1, dtype=torch.bool)

        def edited_piece(begin: int, end: int) -> Tensor:
            nonlocal changed
            assert self.editor
            fields = {self.field.name: self._from_records(begin, end, self._unedited, smooth)}
            if self.editor.needs_parts:
                fields |= {name: part.read(begin, end, smooth) for name, part in self._ingredient_fields.items()}
            edited = self.editor.apply(fields, begin, end, strengths)[self.field.name]
            changed = changed | (edited != self.editor.apply(fields, begin, end, others)[self.field.name])
            return edited

        if t0 == t1 or not self.editor.needs_parts:
            replaced = edited_piece(t0, t1)
        else:  # A speed is not linear in its components, so it is worked out for each record of the replacement.
            parts = cut(t0, t1, self.editor.data_times(finer, t0, t1))
            replaced = timerule.combine((edited_piece(begin, end), (end - begin) / (t1 - t0)) for begin, end in parts)
        return torch.where(changed, replaced, without)

    @cached_property
    def _ingredient_fields(self) -> dict[str, "SourceField"]:
        """What a derived field is made from, with no edits."""
        if not self.derive:
            return {}
        return {
            name: SourceField(table_field(name), {name: series}, None, self.calendar)
            for name, series in self.ingredients.items()
        }

    def _from_records(self, t0: int, t1: int, strengths: Strengths, smooth: bool) -> Tensor:
        """Applies the time rule to the edited records."""
        bounds = self.series.bounds
        if smooth and self.is_smoothed(t0, t1):
            return timerule.combine(monthly.terms(bounds, t0, t1, lambda record: self._month(record, strengths)))
        weights = timerule.weights(bounds, t0, t1)
        return timerule.combine((self._edited_record(record, strengths), weight) for record, weight in weights)

    def _month_coefficients(self, record: int, strengths: Strengths) -> list[Tensor]:
        means = [self._edited_record(month, strengths) for month in self.neighbours(record)]
        means = [mean.where(mean.isfinite(), means[2]) for mean in means]  # A later hole must not spoil this month.
        return monthly.coefficients(means, *self.field.bounds)

    def _load_and_edit(self, record: int, strengths: Strengths) -> Tensor:
        load = self.series.load
        if self.derive and self.field.name == "sst" and isinstance(load, SlabLoader) and not self.editor:
            return self.derive(load.load_levels(record, [0]))
        fields = {name: series.load(record) for name, series in self.ingredients.items()}
        if self.derive:
            fields[self.field.name] = self.derive(*fields.values())
        if self.editor and any(strengths):
            t0, t1 = self.series.bounds[record].tolist()
            fields = self.editor.apply(fields, t0, t1, strengths)
        return fields[self.field.name]
