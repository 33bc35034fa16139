"""The one reader of sources, for forcing, initial states, training sets and the truth of a score."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from esmdriver import registry
from esmdriver.clock import DAY
from esmdriver.component import Depth, Series, Setup, Source
from esmdriver.coupler.edits import Change, footprint
from esmdriver.coupler.feed import Feed, Hook
from esmdriver.coupler.placement import Placement
from esmdriver.errors import InputError
from esmdriver.fields import DERIVED, Field, field_of
from esmdriver.grids.shapes import EARTH_RADIUS, Grid
from esmdriver.namelist.values import SourceSettings

MAX_FILL = 1500e3  # Metres over which an atmospheric field may be carried into a sea cell that it lacks.


class Reader:
    """A source, and behind it the chain of its fallbacks."""

    def __init__(self, settings: SourceSettings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.source: Source = registry.component_class(settings.type)(settings, setup)
        self.fallback = Reader(settings.fallback, setup) if settings.fallback else None

    @property
    def inputs(self) -> dict[str, str]:
        return {**self.source.inputs, **(self.fallback.inputs if self.fallback else {})}

    def feed(self, field: Field, changes: Sequence[Change] = ()) -> Feed | None:
        """The field, stored or derived, with the edits that reach it."""
        feed, names = None, [field.name]
        if self.settings.fields is None or field.name in self.settings.fields:
            if series := self.source.series(field):
                feed, names = Feed(field, [series], None, self.setup.calendar), []
            elif derivation := DERIVED.get(field.name):
                feed, names = self._derived(field), list(derivation.inputs)
        if feed is None:
            feed = self.fallback.feed(field, changes) if self.fallback else None
            if feed:
                feed.notes.insert(0, "fallback")
            return feed
        for change in changes:
            for name in set(change.edit.fields) & {field.name, *names}:
                feed.hooks.append(self._hook(change, feed, name, names.index(name) if name in names else None))
        return feed

    def _derived(self, field: Field) -> Feed | None:
        derivation = DERIVED[field.name]
        found = [self.source.series(field_of(name)) for name in derivation.inputs]
        ingredients = [series for series in found if series]
        if len(ingredients) < len(found):
            return None
        ingredients = _on_common_records(ingredients, field)
        compute, text = derivation.compute, derivation.text
        if field.name == "ws10":
            gustiness = getattr(self.settings, "gustiness", None)
            if gustiness is None and np.diff(ingredients[0].bounds).max() > DAY:
                raise InputError(
                    f"{ingredients[0].origin} holds winds that are means over more than a day, and the speed of such a "
                    "mean is up to half too low. Supply the mean speed as ws10 (si10 in ERA5), or set 'gustiness' to "
                    "the winds' standard deviation within a record, in m s-1."
                )
            if gustiness:
                text += f", with {gustiness:g} m s-1 of gustiness"
                compute = lambda u, v: derivation.compute(derivation.compute(u, v), torch.tensor(gustiness))  # noqa: E731
        feed = Feed(field, ingredients, compute, self.setup.calendar)
        feed.notes.append(text)
        return feed

    def _hook(self, change: Change, feed: Feed, name: str, ingredient: int | None) -> Hook:
        grid, edit = feed.series.grid, change.edit
        inside = footprint(edit.region, grid).numpy() > 0 if edit.region else np.ones(grid.cells, bool)
        if not inside.any():
            raise InputError(f"{change.label}: the region holds no cell of {feed.series.origin}. Widen it.")
        change.reached.add(name)
        feed.notes.append(change.label)
        if edit.replace is None:
            return Hook(change, ingredient, None)
        other = Reader(edit.replace, self.setup).feed(field_of(name, feed.field.units))
        if other is None:
            raise InputError(f"{change.label}: the source under 'replace' has no {name}.")
        first, last = max(change.begin, self.setup.start), min(change.until, self.setup.stop)
        if problem := other.lack(first, max(first, last)):
            raise InputError(f"{change.label}: {problem}.")
        depth = feed.depth if ingredient is None else feed.series.depth
        delivery = Delivery(other, grid, inside, depth, first)
        low, high = other.span(first) or (first, last)
        # A record that straddles the window's edge, or a neighbouring month, may lie beyond the replacement's data.
        return Hook(change, ingredient, lambda t0, t1: delivery.read(min(max(t0, low), high), min(max(t1, low), high)))


def _on_common_records(ingredients: list[Series], field: Field) -> list[Series]:
    """Keeps the records that all have, so that a time missing from one is missing from the derived field."""
    lead = ingredients[0]
    common = lead.bounds[:, 1]
    for series in ingredients[1:]:
        common = np.intersect1d(common, series.bounds[:, 1])
    picks = [np.searchsorted(series.bounds[:, 1], common) for series in ingredients]
    for series, pick in zip(ingredients, picks):
        if not len(common) or series.grid != lead.grid or (series.bounds[pick] != lead.bounds[picks[0]]).any():
            raise InputError(f"{field.name} needs {lead.origin} and {series.origin} on one grid and at the same times.")

    def subset(series: Series, pick: np.ndarray) -> Series:
        return replace(series, bounds=series.bounds[pick], load=lambda record: series.load(int(pick[record])))

    return [subset(series, pick) for series, pick in zip(ingredients, picks)]


class Delivery:
    """A feed on another grid and other levels, with a value in every cell.

    The source's land is where its record at `first` is NaN. A NaN anywhere else is an error.
    """

    def __init__(
        self, feed: Feed, grid: Grid, needed: np.ndarray, depth: Depth, first: int, last: int | None = None
    ) -> None:
        self.feed, self.grid = feed, grid
        series, name = feed.series, feed.field.name
        self._record = feed.records(first, first + 1 if last is None else last)[0]
        if not self.wet.any():
            raise InputError(f"{series.origin} has only missing values for {name} at {feed.calendar.text(first)}.")
        self.placement = Placement(series.grid, self.wet, feed.depth, grid, depth, f"{name} in {series.origin}")
        regridder = self.placement.regridder
        far = regridder.distance.reshape(-1, grid.cells)[0] * EARTH_RADIUS > MAX_FILL
        lacking = needed & (~regridder.reached | (far & (not feed.field.marine)))
        if lacking.any():
            raise InputError(
                f"{series.origin} does not cover {lacking.sum()} of the {needed.sum()} cells where {name} is needed, "
                f"for example at {grid.place(int(lacking.argmax()))}. Supply data for the whole ocean."
            )

    @cached_property
    def wet(self) -> np.ndarray:
        return self.feed.record(self._record).isfinite().all(0).numpy()

    def read(self, t0: int, t1: int, smooth: bool = True) -> Tensor:
        values = self.placement(self.feed.read(t0, t1, smooth))
        if not values.sum().isfinite():
            for record in self.feed.records(t0, t1):
                self.require_whole(record)
            date = self.feed.calendar.text(t0)
            raise InputError(f"{self.feed.field.name} from {self.feed.series.origin} is not finite at {date}.")
        return values

    def require_whole(self, record: int) -> None:
        feed = self.feed
        holes = (~feed.record(record).isfinite().all(0).numpy() & self.wet).reshape(-1, feed.series.grid.cells).any(0)
        if holes.any():
            raise InputError(
                f"{feed.series.origin} has missing values in {feed.field.name} at "
                f"{feed.calendar.text(feed.series.bounds[record, 0])}, for example at "
                f"{feed.series.grid.place(int(holes.argmax()))}. Repair that record, or download it again."
            )
