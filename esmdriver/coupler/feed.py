"""One field of a source as a function of time, on the source's own grid."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Series
from esmdriver.coupler import monthly, timerule
from esmdriver.coupler.edits import Change
from esmdriver.errors import InputError
from esmdriver.fields import ANY, Field

Strengths = tuple[float, ...]


@dataclass(frozen=True)
class Hook:
    """An edit of one of a feed's ingredients, or of the feed itself where `ingredient` is None."""

    change: Change
    ingredient: int | None
    other: Callable[[int, int], Tensor] | None  # What `replace` puts in, over an interval.


class Feed:
    """Edits each record, derives the field from its ingredients, edits that, and then applies the time rule.

    The ingredients have the same grid and records. A feed of a stored field has that field as its only ingredient.
    """

    def __init__(
        self, field: Field, ingredients: Sequence[Series], derive: Callable[..., Tensor] | None, calendar: Calendar
    ) -> None:
        self.field, self.calendar = field, calendar
        self.series = ingredients[0]
        self.depth = None if derive else self.series.depth
        self.notes = list(dict.fromkeys(note for series in ingredients for note in series.notes))
        self.hooks: list[Hook] = []
        self.bilinear = False  # How it asks to be regridded.
        self.partner: Callable[[], Feed | None] = lambda: None  # The other component of a vector.
        self.sequel: tuple[Callable[[int, int], Tensor], int] | None = None  # What follows the last record, until when.
        self.read = lru_cache(4)(self._read)  # Both components of a vector are read for each.
        self._ingredients, self._derive = ingredients, derive
        self._sample = lru_cache(8 if self.series.monthly else 2)(self._make_sample)
        self._month = lru_cache(3)(self._make_month)
        starts, ends = self.series.bounds.T
        allowed = 1.5 * self.series.cadence if starts[0] == ends[0] else 0
        self._gaps = np.flatnonzero(starts[1:] - ends[:-1] > allowed)  # The records that a gap follows.
        self._begins = (starts[np.r_[0, self._gaps + 1]] - self.series.slack).tolist()  # Of each unbroken stretch.
        self._ends = (ends[np.r_[self._gaps, -1]] + self.series.slack).tolist()

    @property
    def independent(self) -> bool:
        """Whether it may be read while other fields are, on a thread of its own."""
        replaced = any(hook.other for hook in self.hooks)
        return all(series.thread_safe for series in self._ingredients) and not replaced and not self.sequel

    def span(self, time: int) -> tuple[int, int] | None:
        """The unbroken stretch of data that holds `time`."""
        k = bisect_right(self._begins, time) - 1
        end = self.sequel[1] if self.sequel and k == len(self._ends) - 1 else self._ends[k]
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
        return self._sample(index, (0.0,) * len(self.hooks))

    def _read(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        """The mean from t0 to t1, or the instant. `smooth=False` reads no month but those of the interval."""
        if problem := self.lack(t0, t1):
            raise InputError(f"{problem}.")
        if self.sequel and t1 > (end := int(self.series.bounds[-1, 1])):
            later = self.sequel[0](max(t0, end), t1)
            later = later.expand(self.series.members, *later.shape[1:])
            if t0 >= end:
                return later
            return timerule.combine(
                [(self._read(t0, end, smooth), (end - t0) / (t1 - t0)), (later, (t1 - end) / (t1 - t0))]
            )
        cuts = sorted({t0, t1, *(t for hook in self.hooks for t in hook.change.breaks(t0, t1) if t0 < t < t1)})
        pieces = list(itertools.pairwise(cuts)) or [(t0, t1)]
        strengths = [tuple(hook.change.strength((a + b) / 2) for hook in self.hooks) for a, b in pieces]
        if len(set(strengths)) == 1:
            return self._path(t0, t1, strengths[0], smooth)
        # As the control plus differences, so that whatever an edit leaves alone keeps the control's bits.
        none = (0.0,) * len(self.hooks)
        total = self._path(t0, t1, none, smooth).double()
        for (a, b), strength in zip(pieces, strengths):
            if any(strength):
                difference = self._path(a, b, strength, smooth).double() - self._path(a, b, none, smooth)
                total = total + difference * ((b - a) / (t1 - t0))
        return total.float()

    def _path(self, t0: int, t1: int, strengths: Strengths, smooth: bool) -> Tensor:
        bounds = self.series.bounds
        if self.series.monthly and smooth and not (t0 < t1 and t0 in bounds[:, 0] and t1 in bounds[:, 1]):
            return timerule.combine(monthly.terms(bounds, t0, t1, lambda k: self._month(k, strengths)))
        return timerule.combine((self._sample(k, strengths), w) for k, w in timerule.weights(bounds, t0, t1))

    def _make_month(self, record: int, strengths: Strengths) -> list[Tensor]:
        edges = np.r_[-1, self._gaps, len(self.series.bounds) - 1]
        k = np.searchsorted(edges, record)
        around = np.clip(record + np.arange(-2, 3), edges[k - 1] + 1, edges[k])
        means = [self._sample(int(month), strengths) for month in around]
        means = [mean.where(mean.isfinite(), means[2]) for mean in means]  # A later hole must not spoil this month.
        return monthly.coefficients(means, *self.field.bounds)

    def _make_sample(self, record: int, strengths: Strengths) -> Tensor:
        def edited(values: Tensor, ingredient: int | None) -> Tensor:
            for hook, strength in zip(self.hooks, strengths):
                if strength and hook.ingredient == ingredient:
                    other = hook.other(*self.series.bounds[record].tolist()) if hook.other else None
                    changed = hook.change.apply(values, self.series.grid, strength, other)
                    bounded = ingredient is None and self.field.bounds != ANY
                    values = changed.clamp(*self.field.bounds).where(changed != values, values) if bounded else changed
            return values

        values = [edited(series.load(record), k) for k, series in enumerate(self._ingredients)]
        return edited(self._derive(*values) if self._derive else values[0], None)
