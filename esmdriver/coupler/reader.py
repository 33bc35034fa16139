"""The one reader of sources, for forcing, initial states, training sets and the truth of a score."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from esmdriver import registry
from esmdriver.clock import DAY, Duration
from esmdriver.component import Series, Setup, Source
from esmdriver.coupler.delivery import Delivery
from esmdriver.coupler.edits import Change
from esmdriver.coupler.feed import Feed, Hook
from esmdriver.errors import InputError, suggest
from esmdriver.fields import DERIVED, VECTORS, Field, field_of
from esmdriver.namelist.schema import OtherYear
from esmdriver.namelist.values import SourceSettings


class Reader:
    """A source, with the one that fills in the fields it lacks and the one that takes over where it ends."""

    def __init__(self, settings: SourceSettings, setup: Setup) -> None:
        self.settings, self.setup = settings, setup
        self.source: Source = registry.build(settings, setup)
        self._used = False
        self.fallback = Reader(settings.fallback, setup) if settings.fallback else None
        self.beyond = Reader(settings.beyond, setup) if settings.beyond else None
        self._others: list[Reader] = [reader for reader in (self.fallback, self.beyond) if reader]
        self._feeds: dict[tuple[Field, tuple[Change, ...]], Feed | None] = {}

    @property
    def inputs(self) -> dict[str, str]:
        return {**self.source.inputs, **{path: mark for other in self._others for path, mark in other.inputs.items()}}

    def require_known(self, fields: Collection[str]) -> None:
        """A mistyped field under `variables` or `fields` would let a fallback quietly take its place."""
        for name in [*getattr(self.settings, "variables", ()), *(self.settings.fields or ())]:
            if name not in fields:
                raise InputError(f"A source names the field '{name}', which is not known. {suggest(name, fields)}")
        for other in self._others:
            other.require_known(fields)

    def require_used(self, label: str) -> None:
        """Files of which no field is taken are a mistake, which a fallback or another source would hide."""
        own_files = [path for path in self.source.inputs if not path.startswith(registry.BUILTIN)]
        if own_files and not self._used:
            cure = getattr(self.source, "describe_mismatch", str)()
            raise InputError(f"{label} takes nothing from {own_files[0]}. {cure} Otherwise remove the source.")

    def feed(self, field: Field, changes: Sequence[Change] = ()) -> Feed | None:
        """The field, stored or derived, with the edits that reach it."""
        key = field, tuple(changes)
        if key not in self._feeds:
            feed = self._own(field, changes)
            self._used = self._used or feed is not None
            if feed is None and self.fallback and (feed := self.fallback.feed(field, changes)):
                feed.notes.insert(0, "fallback")
            self._feeds[key] = feed
        return self._feeds[key]

    def _own(self, field: Field, changes: Sequence[Change]) -> Feed | None:
        feed, names = None, []
        if self.settings.fields is None or field.name in self.settings.fields:
            if series := self.source.series(field):
                feed = Feed(field, [series], None, self.setup.calendar)
            elif derivation := DERIVED.get(field.name):
                feed, names = self._derived(field), list(derivation.inputs)
        if feed is None:
            return None
        feed.bilinear = self.settings.regrid == "bilinear"
        if field.name in VECTORS:
            feed.partner = partial(self._partner, feed, changes)
        for change in changes:
            for name in change.edit.fields:
                if feed.series.cache and (
                    name == field.name or (field.name in DERIVED and name in DERIVED[field.name].inputs)
                ):
                    raise InputError(
                        f"{change.label} cannot be applied to the cache {feed.series.origin}, whose {field.name} is "
                        "already averaged and regridded. Put the edit in the namelist that `prepare` gets, or run "
                        "from the source."
                    )
                if name in (field.name, *names):
                    feed.hooks.append(self._hook(change, feed, name, names.index(name) if name in names else None))
        if self.beyond:
            self._continue(feed, self.beyond, changes)
        return feed

    def _partner(self, feed: Feed, changes: Sequence[Change]) -> Feed | None:
        """The vector's other component, if it is at hand on the same grid and levels."""
        partner = self.feed(
            field_of(next(name for name in VECTORS[feed.field.name] if name != feed.field.name)), changes
        )
        fits = partner and (partner.series.grid, partner.depth, partner.series.members) == (
            feed.series.grid,
            feed.depth,
            feed.series.members,
        )
        return partner if fits else None

    def _continue(self, feed: Feed, beyond: "Reader", changes: Sequence[Change]) -> None:
        grid, end, name = feed.series.grid, int(feed.series.bounds[-1, 1]), feed.field.name
        if (sequel := beyond.feed(feed.field, changes)) is None:
            raise InputError(f"The source under 'beyond' has no {name}, to follow {feed.series.origin}.")
        if span := sequel.span(end):
            feed.sequel = (
                Delivery(
                    sequel,
                    grid,
                    feed.record(len(feed.series.bounds) - 1).isfinite().reshape(-1, grid.cells)[0].numpy(),
                    feed.depth,
                    end,
                ).read,
                span[1],
            )
            feed.notes.append(f"after {self.setup.calendar.text(end)}, {sequel.series.origin}")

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
        inside = change.footprint(grid).expand(grid.cells).numpy() > 0
        if not inside.any():
            raise InputError(f"{change.label}: the region holds no cell of {feed.series.origin}. Widen it.")
        change.reached.add(name)
        feed.notes.append(change.label)
        if edit.replace is None:
            return Hook(change, ingredient, None)
        first, last = max(change.begin, self.setup.start), min(change.until, self.setup.stop)
        source = self._moved(change, edit.replace.year) if isinstance(edit.replace, OtherYear) else edit.replace
        self._others.append(Reader(source, replace(self.setup, stop=max(first, self.setup.stop))))
        try:
            other = self._others[-1].feed(field_of(name, feed.field.units))
        except InputError as error:
            raise InputError(f"{change.label}: {error}") from None
        if other is None:
            raise InputError(f"{change.label}: the source under 'replace' has no {name}.")
        if problem := other.lack(first, max(first, last)):
            moved = f" with the year {edit.replace.year} moved there" if isinstance(edit.replace, OtherYear) else ""
            raise InputError(f"{change.label}: {problem}{moved}.")
        if 1 < other.series.members != feed.series.members:
            raise InputError(f"{change.label}: {other.series.origin} has several members. Pick one with 'member'.")
        depth = feed.depth if ingredient is None else feed.series.depth
        delivery = Delivery(other, grid, inside, depth, first)
        low, high = other.span(first) or (first, last)
        # A record that straddles the window's edge, or a neighbouring month, may lie beyond the replacement's data.
        return Hook(change, ingredient, lambda t0, t1: delivery.read(min(max(t0, low), high), min(max(t1, low), high)))

    def _moved(self, change: Change, year: int) -> SourceSettings:
        """This source, with `year` in place of the one in which the edit begins."""
        if "shift" not in type(self.settings).model_fields:
            raise InputError(f"{change.label}: a source of type {self.settings.type} has no other years to take.")
        own = self.setup.calendar.date(change.begin if change.edit.begin else self.setup.start).year
        moved = {"shift": Duration(12 * (own - year)), "cycle": None, "fallback": None, "beyond": None}
        return self.settings.model_copy(update=moved)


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
