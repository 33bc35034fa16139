"""The one reader of sources, for forcing, initial states, training sets and the truth of a score."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from esmdriver import registry
from esmdriver.clock import DAY
from esmdriver.component import Series, Setup, Source
from esmdriver.coupler import old_meaning
from esmdriver.coupler.editor import SURFACE, Editor, plan
from esmdriver.coupler.edits import Change
from esmdriver.coupler.resampled import Resampled
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError, suggest
from esmdriver.fields import DERIVED, VECTORS, Field, field_of
from esmdriver.namelist.schema import OtherYear
from esmdriver.namelist.values import SourceSettings


class Reader:
    """A source, with the one that fills in the fields it lacks and the one that takes over where it ends."""

    def __init__(self, settings: SourceSettings, setup: Setup, continues: "Reader | None" = None) -> None:
        """`continues` is the source that has this one under `beyond`."""
        self._continues = continues
        self.settings, self.setup = settings, setup
        self.source: Source = registry.build(settings, setup)
        self._used = False
        self._from_fallback: list[Field] = []
        self.fallback = Reader(settings.fallback, setup) if settings.fallback else None
        self.beyond = Reader(settings.beyond, setup, continues=self) if settings.beyond else None
        self._others: list[Reader] = [reader for reader in (self.fallback, self.beyond) if reader]
        self._replacements: dict[Change, Reader] = {}
        self._source_fields: dict[tuple[Field, tuple[Change, ...]], SourceField | None] = {}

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
        for field in self._from_fallback:
            if own_files and (cure := getattr(self.source, "describe_overlooked", lambda _: "")(field)):
                raise InputError(
                    f"{label} takes {field.name} from its fallback, though {own_files[0]} seems to hold it. {cure} "
                    "To leave it out, list what you want from the source under 'fields'."
                )
        for change, replacement in self._replacements.items():
            replacement.require_used(change.label)

    def source_field(self, field: Field, changes: Sequence[Change] = ()) -> SourceField | None:
        """The field, stored or derived, with the edits that reach it."""
        key = field, tuple(changes)
        if key not in self._source_fields:
            source_field = self._own(field, changes)
            self._used = self._used or source_field is not None
            if source_field is None and self.fallback and (source_field := self.fallback.source_field(field, changes)):
                source_field.notes.insert(0, "fallback")
                if self.settings.fields is None or field.name in self.settings.fields:
                    self._from_fallback.append(field)
            self._source_fields[key] = source_field
        return self._source_fields[key]

    def _own(self, field: Field, changes: Sequence[Change]) -> SourceField | None:
        offered = self.settings.fields is None or field.name in self.settings.fields
        source_field = self._unedited(field) if offered else None
        if source_field is None:
            return None
        source_field.bilinear = self.settings.regrid == "bilinear"
        if field.name in VECTORS:
            source_field.partner = partial(self._partner, source_field, changes)
        if stages := plan(source_field, changes):
            source_field.editor = Editor(source_field, stages, self.setup, self._part_of_wind, self._replacement)
            source_field.editor.reinterpreted = old_meaning.reinterpreted(
                source_field, self.settings, bool(self._continues)
            )
            source_field.notes += [change.label for change in source_field.changes]
        if self.beyond:
            self._continue(source_field, self.beyond, changes)
        return source_field

    def _partner(self, source_field: SourceField, changes: Sequence[Change]) -> SourceField | None:
        """The vector's other component, if it is at hand on the same grid and levels."""
        partner = self.source_field(
            field_of(next(name for name in VECTORS[source_field.field.name] if name != source_field.field.name)),
            changes,
        )
        fits = partner and (partner.series.grid, partner.depth, partner.series.members) == (
            source_field.series.grid,
            source_field.depth,
            source_field.series.members,
        )
        return partner if fits else None

    def _continue(self, source_field: SourceField, beyond: "Reader", changes: Sequence[Change]) -> None:
        if (sequel := beyond.source_field(source_field.field, changes)) is None:
            raise InputError(
                f"The source under 'beyond' has no {source_field.field.name}, to follow {source_field.origin}."
            )
        if sequel.span(source_field.end):
            grid = source_field.series.grid
            wet = source_field.record(len(source_field.series.bounds) - 1).isfinite().reshape(-1, grid.cells)[0].numpy()
            source_field.sequel = Resampled(sequel, grid, wet, source_field.depth, source_field.end)
            source_field.notes.append(f"after {self.setup.calendar.text(source_field.end)}, {sequel.series.origin}")

    def _unedited(self, field: Field) -> SourceField | None:
        """The field as this source itself stores it, or as it derives from what the source stores."""
        if series := self.source.series(field):
            return SourceField(field, {field.name: series}, None, self.setup.calendar)
        return self._derived(field) if field.name in DERIVED else None

    def _part_of_wind(self, field: Field) -> SourceField | None:
        """Returns a part of the wind that an edit needs, with no edits, from this source or else from its fallback."""
        part = self._unedited(field)
        if part is None and self.fallback:
            return self.fallback._part_of_wind(field)
        return part

    def _derived(self, field: Field) -> SourceField | None:
        derivation = DERIVED[field.name]
        found = [self.source.series(field_of(name)) for name in derivation.inputs]
        ingredients = [series for series in found if series]
        if len(ingredients) < len(found):
            return None
        depth = ingredients[0].depth
        if field.name == "sst" and depth and depth[0] > SURFACE:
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
        source_field = SourceField(field, dict(zip(derivation.inputs, ingredients)), compute, self.setup.calendar)
        source_field.notes.append(text)
        return source_field

    def _replacement(self, change: Change, field: Field) -> SourceField | None:
        """A field of what an edit's `replace` names."""
        if change not in self._replacements:
            source = change.edit.replace
            assert source is not None
            setup = replace(self.setup, stop=max(change.begin, self.setup.stop))
            if isinstance(source, OtherYear):
                begin = change.begin if change.edit.begin else self.setup.start
                reader = self._years_later(setup.calendar.date(begin).year - source.year, setup)
            else:
                reader = Reader(source, setup)
            self._replacements[change] = reader
            self._others.append(reader)
        reader = self._replacements[change]
        found = reader.source_field(field)
        needs_delay = isinstance(change.edit.replace, OtherYear) and found and found.series.dated
        if needs_delay and not hasattr(reader.source, "delay"):
            raise InputError(f"a source of type {reader.settings.type} has no other years to take.")
        return found

    def _years_later(self, years: int, setup: Setup) -> "Reader":
        """This source alone, with all that it gives the run appearing so many years later."""
        if self._continues:
            return self._continues._years_later(years, setup)
        reader = Reader(self.settings.model_copy(update={"fields": None, "fallback": None, "beyond": None}), setup)
        if hasattr(reader.source, "delay"):  # A climatology is the same in every year.
            reader.source.delay(years)
        return reader


def _on_common_records(ingredients: list[Series], field: Field) -> list[Series]:
    """Keeps the records that all have, so that a time missing from one is missing from the derived field."""
    lead = ingredients[0]
    common = lead.bounds[:, 1]
    for series in ingredients[1:]:
        common = np.intersect1d(common, series.bounds[:, 1])
    picks = [np.searchsorted(series.bounds[:, 1], common) for series in ingredients]
    for series, pick in zip(ingredients, picks):
        if not len(common) or series.grid != lead.grid or (series.bounds[pick] != lead.bounds[picks[0]]).any():
            raise InputError(
                f"{field.name} is made from {' and '.join(DERIVED[field.name].inputs)}, which must be on one grid and "
                f"at the same times. In {lead.origin} they are not. Interpolate one to the other first."
            )

    def subset(series: Series, pick: np.ndarray) -> Series:
        return replace(series, bounds=series.bounds[pick], load=lambda record: series.load(int(pick[record])))

    return [subset(series, pick) for series, pick in zip(ingredients, picks)]
