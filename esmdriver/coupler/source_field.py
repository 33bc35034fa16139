"""One field of a source as a function of time, on the source's own grid."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from esmdriver import timerule
from esmdriver.clock import Calendar
from esmdriver.component import Series
from esmdriver.coupler import monthly
from esmdriver.coupler.edits import Change
from esmdriver.errors import InputError
from esmdriver.fields import Field

if TYPE_CHECKING:
    from esmdriver.coupler.editor import Editor
    from esmdriver.coupler.resampled import Resampled

Strengths = tuple[float, ...]  # One for each of a feed's `changes`.


class SourceField:
    """Derives each record of a field from its ingredients, edits it, and then applies the time rule.

    The ingredients have the same grid and records. A feed of a stored field has that field as its only ingredient.
    """

    def __init__(
        self, field: Field, ingredients: Mapping[str, Series], derive: Callable[..., Tensor] | None, calendar: Calendar
    ) -> None:
        self.field, self.calendar = field, calendar
        self.ingredients = ingredients
        self.series = next(iter(ingredients.values()))
        self.depth = None if derive else self.series.depth
        self.notes = list(dict.fromkeys(note for series in ingredients.values() for note in series.notes))
        self.editor: Editor | None = None
        self.bilinear = False  # How it asks to be regridded.
        self.partner: Callable[[], SourceField | None] = lambda: None  # The other component of a vector.
        self.sequel: Resampled | None = None  # What follows the last record.
        self.read = lru_cache(4)(self._read)  # Both components of a vector are read for each.
        self._derive = derive
        self._sample = lru_cache(8 if self.series.monthly else 2)(self._make_sample)
        self._month = lru_cache(3)(self._make_month)
        starts, ends = self.series.bounds.T
        allowed = 1.5 * self.series.cadence if starts[0] == ends[0] else 0
        self._gaps = np.flatnonzero(starts[1:] - ends[:-1] > allowed)  # The records that a gap follows.
        self._begins = (starts[np.r_[0, self._gaps + 1]] - self.series.slack).tolist()  # Of each unbroken stretch.
        self._ends = (ends[np.r_[self._gaps, -1]] + self.series.slack).tolist()

    @property
    def origin(self) -> str:
        """Names the data in messages."""
        return self.series.origin

    @property
    def independent(self) -> bool:
        """Whether it may be read while other fields are, on a thread of its own."""
        reads_others = self.sequel or (self.editor and (self.editor.replacements or self.editor.rest_of_wind))
        return all(series.thread_safe for series in self.ingredients.values()) and not reads_others

    @property
    def changes(self) -> Sequence[Change]:
        """The edits that reach it, in order."""
        return self.editor.changes if self.editor else ()

    @property
    def end(self) -> int:
        """The time at which its own last record ends."""
        return int(self.series.bounds[-1, 1])

    def span(self, time: int) -> tuple[int, int] | None:
        """The unbroken stretch of data that holds `time`."""
        k = bisect_right(self._begins, time) - 1
        end = self.sequel.end if self.sequel and k == len(self._ends) - 1 else self._ends[k]
        return (self._begins[k], end) if k >= 0 and time <= end else None

    def lack(self, t0: int, t1: int) -> str | None:
        """Says what is missing of the data from t0 to t1."""
        span, text, bounds = self.span(t0), self.calendar.text, self.series.bounds
        if span and span[1] >= t1:
            return None
        head = f"{self.series.origin} has no {self.field.name}"
        later = bounds[bounds[:, 0] > (span[1] if span else t0), 0]
        if span:
            return (
                f"{head} between {text(span[1])} and {text(later[0])}"
                if len(later)
                else f"{head} after {text(span[1])}"
            )
        extent = f"it resumes at {text(later[0])}" if len(later) else f"it ends at {text(bounds[-1, 1])}"
        return f"{head} at {text(t0)}: {f'it begins at {text(bounds[0, 0])}' if t0 < bounds[0, 0] else extent}"

    def records(self, t0: int, t1: int) -> list[int]:
        return [record for record, _ in timerule.weights(self.series.bounds, t0, t1)]

    def record(self, index: int) -> Tensor:
        """A record with no edits."""
        return self._sample(index, (0.0,) * len(self.changes))

    def effect(self, change: Change, time: int) -> Tensor:
        """What an edit adds, at its strength at `time`, to the nearest record as the edits before it have left that."""
        record, _ = max(timerule.weights(self.series.bounds, time, time), key=lambda term: term[1])
        before = tuple(own.strength(time) * (own.number < change.number) for own in self.changes)
        after = tuple(own.strength(time) * (own.number <= change.number) for own in self.changes)
        return self._sample(record, after) - self._sample(record, before)

    def neighbours(self, record: int) -> list[int]:
        """The five months that shape the smooth path through one. At an end or a gap, the last month is repeated."""
        edges = np.r_[-1, self._gaps, len(self.series.bounds) - 1]
        k = np.searchsorted(edges, record)
        return np.clip(record + np.arange(-2, 3), edges[k - 1] + 1, edges[k]).tolist()

    def is_smoothed(self, t0: int, t1: int) -> bool:
        """Whether an interval needs the smooth path through monthly means. Whole months do not."""
        bounds = self.series.bounds
        return self.series.monthly and not (t0 < t1 and t0 in bounds[:, 0] and t1 in bounds[:, 1])

    def pieces(self, t0: int, t1: int) -> list[tuple[int, int]]:
        """An interval, cut into parts over which every edit's strength is constant."""
        cuts = sorted({t0, t1, *(t for change in self.changes for t in change.breaks(t0, t1) if t0 < t < t1)})
        return list(itertools.pairwise(cuts)) or [(t0, t1)]

    def _read(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        """The mean from t0 to t1, or the instant. `smooth=False` reads no month but those of the interval."""
        if problem := self.lack(t0, t1):
            raise InputError(f"{problem}.")
        if self.sequel and t1 > (end := self.end):
            later = self.sequel.read(max(t0, end), t1)
            later = later.expand(self.series.members, *later.shape[1:])
            if t0 >= end:
                return later
            return timerule.combine(
                [(self._read(t0, end, smooth), (end - t0) / (t1 - t0)), (later, (t1 - end) / (t1 - t0))]
            )
        pieces = self.pieces(t0, t1)
        strengths = [tuple(change.strength((a + b) / 2) for change in self.changes) for a, b in pieces]
        if len(set(strengths)) == 1:
            return self._path(t0, t1, strengths[0], smooth)
        # As the control plus differences, so that whatever an edit leaves alone keeps the control's bits.
        none = (0.0,) * len(self.changes)
        total = self._path(t0, t1, none, smooth).double()
        for (a, b), strength in zip(pieces, strengths):
            if any(strength):
                difference = self._path(a, b, strength, smooth).double() - self._path(a, b, none, smooth)
                total = total + difference * ((b - a) / (t1 - t0))
        return total.float()

    def _path(self, t0: int, t1: int, strengths: Strengths, smooth: bool) -> Tensor:
        bounds = self.series.bounds
        if smooth and self.is_smoothed(t0, t1):
            return timerule.combine(monthly.terms(bounds, t0, t1, lambda k: self._month(k, strengths)))
        return timerule.combine((self._sample(k, strengths), w) for k, w in timerule.weights(bounds, t0, t1))

    def _make_month(self, record: int, strengths: Strengths) -> list[Tensor]:
        means = [self._sample(month, strengths) for month in self.neighbours(record)]
        means = [mean.where(mean.isfinite(), means[2]) for mean in means]  # A later hole must not spoil this month.
        return monthly.coefficients(means, *self.field.bounds)

    def _make_sample(self, record: int, strengths: Strengths) -> Tensor:
        fields = {name: series.load(record) for name, series in self.ingredients.items()}
        if self._derive:
            fields[self.field.name] = self._derive(*fields.values())
        if self.editor and any(strengths):
            t0, t1 = self.series.bounds[record].tolist()
            fields = self.editor.apply(fields, t0, t1, strengths)
        return fields[self.field.name]
