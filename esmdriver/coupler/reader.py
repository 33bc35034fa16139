"""The one reader of sources, for forcing, initial states, training sets and the truth of a score."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from esmdriver import registry
from esmdriver.clock import DAY
from esmdriver.component import Series, Setup, Source
from esmdriver.coupler import old_meaning
from esmdriver.coupler.amounts import open_amount
from esmdriver.coupler.editor import SURFACE
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.resampled import Resampled
from esmdriver.coupler.source_editor import SourceEditor, plan_for_source
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError, suggest
from esmdriver.fields import (
    Derivation,
    Field,
    conversion,
    convert,
    derivations,
    field_of,
    further_field,
    own_field,
    table_field,
    vector_of,
)
from esmdriver.namelist.edits import OtherYear
from esmdriver.namelist.values import SourceSettings
from esmkernels.elementwise import speed


class Reader:
    """A source, with its `fallback` for the fields that it lacks and its `beyond` for the dates after its end.

    `continues` is the reader that has this one under `beyond`.
    """

    def __init__(self, settings: SourceSettings, setup: Setup, continues: "Reader | None" = None) -> None:
        self.settings = settings
        self.setup = setup
        self.source: Source = registry.build(settings, setup)
        self.fallback = Reader(settings.fallback, setup) if settings.fallback else None
        self.beyond = Reader(settings.beyond, setup, continues=self) if settings.beyond else None
        self._continues = continues
        self._replacements: dict[Edit, Reader] = {}
        self._fields: dict[tuple[Field, tuple[Edit, ...]], SourceField | None] = {}
        self._amount_inputs: dict[str, str] = {}
        self._is_used = False
        self._from_fallback: list[Field] = []

    @property
    def inputs(self) -> dict[str, str]:
        """The files of this source and of those that it draws on, each with its fingerprint."""
        inputs = {**self.source.inputs, **self._amount_inputs}
        for other in self._others:
            inputs.update(other.inputs)
        return inputs

    def require_known(self, fields: Collection[str]) -> None:
        """Refuses a mistyped field under `variables` or `fields`, whose place a fallback would quietly take."""
        for name in [*getattr(self.settings, "variables", ()), *(self.settings.fields or ())]:
            if name not in fields and not further_field(name):
                raise InputError(f"A source names the field '{name}', which is not known. {suggest(name, fields)}")
        for other in self._others:
            other.require_known(fields)

    def require_used(self, label: str) -> None:
        """Refuses files of which no field is taken, a mistake that a fallback or another source would hide."""
        own_files = [path for path in self.source.inputs if not path.startswith(registry.BUILTIN)]
        if own_files and not self._is_used:
            cure = self.source.describe_mismatch() if hasattr(self.source, "describe_mismatch") else ""
            raise InputError(f"{label} takes nothing from {own_files[0]}. {cure} Otherwise remove the source.")
        if own_files and hasattr(self.source, "describe_overlooked"):
            for field in self._from_fallback:
                if cure := self.source.describe_overlooked(field):
                    raise InputError(
                        f"{label} takes {field.name} from its fallback, though {own_files[0]} seems to hold it. {cure} "
                        "To leave it out, list what you want from the source under 'fields'."
                    )
        for edit, replacement in self._replacements.items():
            replacement.require_used(edit.label)

    def source_field(self, field: Field, edits: Sequence[Edit] = ()) -> SourceField | None:
        """Returns a field, stored or derived, with the edits that reach it. It is None if there is no such field."""
        key = field, tuple(edits)
        if key not in self._fields:
            if self.fallback:
                self.require_chosen_over(self.fallback, field)
            self._fields[key] = self._own(field, edits) or self._of_fallback(field, edits)
        return self._fields[key]

    def require_chosen_over(self, later: "Reader", field: Field) -> None:
        """Refuses a field that this source would convert or derive, and a later one holds as it is.

        The model may mean the later one's, which is what version 0.2 gave it. Naming the field here settles that.
        """
        is_chosen = self.settings.fields is not None or field.name in getattr(self.settings, "variables", ())
        if is_chosen or not later.holds_as_is(field) or self._itself_holds_as_is(field):
            return
        if made := self._unedited(field):
            raise InputError(
                f"{field.name} can be made from {made.origin}, and a source after it holds a variable of that very "
                f"name, which may be another quantity. Give the first source 'fields', the list of all that it is "
                f"to supply, with or without {field.name}."
            )

    def holds_as_is(self, field: Field) -> bool:
        """Returns whether the source or its fallback has a `tentative` field as a model's own, under its name."""
        return self._itself_holds_as_is(field) or bool(self.fallback and self.fallback.holds_as_is(field))

    def _itself_holds_as_is(self, field: Field) -> bool:
        if not field.tentative or not self._offers(field):
            return False
        meant = self._meaning(field)
        return meant == own_field(field.name, field.units) and self.source.series(meant) is not None

    def _meaning(self, field: Field) -> Field:
        """Returns what a field is in this source. One that does not say holds a `tentative` field as it is."""
        if hasattr(self.source, "meaning"):
            return self.source.meaning(field)
        return own_field(field.name, field.units) if field.tentative else field

    @property
    def _others(self) -> list["Reader"]:
        """The readers that this one draws on."""
        return [reader for reader in (self.fallback, self.beyond, *self._replacements.values()) if reader]

    def _offers(self, field: Field) -> bool:
        """Returns whether the key `fields` lets the source provide a field."""
        return self.settings.fields is None or field.name in self.settings.fields

    def _own(self, field: Field, edits: Sequence[Edit]) -> SourceField | None:
        found = self._unedited(field) if self._offers(field) else None
        if found is None:
            return None
        self._is_used = True
        found.bilinear = self.settings.regrid == "bilinear"
        if pair := vector_of(found.field):
            found.partner = partial(self._partner, found, pair, edits)
        if stages := plan_for_source(found, edits):
            is_sequel = self._continues is not None
            found.editor = SourceEditor(found, stages, self.setup, self._part, self._data, is_sequel)
            found.editor.reinterpreted = old_meaning.reinterpreted(found, self.settings, is_sequel)
            found.notes += [edit.label for edit in found.edits]
        if self.beyond:
            self._attach_sequel(found, self.beyond, edits)
        return found

    def _of_fallback(self, field: Field, edits: Sequence[Edit]) -> SourceField | None:
        found = self.fallback.source_field(field, edits) if self.fallback else None
        if found:
            found.notes.insert(0, "fallback")
            if self._offers(field):
                self._from_fallback.append(field)
        return found

    def _partner(self, component: SourceField, pair: tuple[str, str], edits: Sequence[Edit]) -> SourceField | None:
        """Returns a vector's other component, if it is at hand with the same grid, levels and members."""
        (other_name,) = set(pair) - {component.field.name}
        other = self.source_field(field_of(other_name, component.field.units), edits)
        if other is None or other.series.grid != component.series.grid:
            return None
        fits = other.depth == component.depth and other.series.members == component.series.members
        return other if fits else None

    def _attach_sequel(self, own: SourceField, beyond: "Reader", edits: Sequence[Edit]) -> None:
        """Continues a field with that of the source under `beyond`, if that has data where the field ends."""
        sequel = beyond.source_field(field_of(own.field.name, own.field.units), edits)
        if sequel is None:
            raise InputError(f"The source under 'beyond' has no {own.field.name}, to follow {own.origin}.")
        if sequel.span(own.end):
            needed = own.has_values(len(own.series.bounds) - 1)
            own.sequel = Resampled(sequel, own.series.grid, needed, own.depth, own.end)
            own.notes.append(f"after {self.setup.calendar.text(own.end)}, {sequel.origin}")

    def _unedited(self, field: Field) -> SourceField | None:
        """Returns a field as this source itself stores it, or as it derives from what the source stores."""
        meant = self._meaning(field)
        if series := self.source.series(meant):
            return SourceField(meant, {field.name: series}, None, self.setup.calendar)
        meant = further_field(field.name, field.units) or field
        return next(filter(None, (self._derived(meant, derivation) for derivation in derivations(field))), None)

    def _part(self, field: Field) -> SourceField | None:
        """Returns a field on which an edit's effect depends, with no edits, from this source or else its fallback."""
        part = self._unedited(field)
        if part is None and self.fallback:
            return self.fallback._part(field)
        return part

    def _derived(self, field: Field, derivation: Derivation) -> SourceField | None:
        ingredients = []
        for name in derivation.inputs:
            series = self.source.series(table_field(name))
            if not series:
                return None
            ingredients.append(series)
        depth = ingredients[0].depth
        if field.name == "sst" and depth and depth[0] > SURFACE:
            return None
        ingredients = _on_common_records(ingredients, field, derivation)

        compute = derivation.compute
        units = conversion(field_of(field.name).units, field.units, field.name)
        if units != (1, 0):
            compute = partial(_in_units, compute, units)
        note = derivation.text
        if field.name == "ws10":
            gustiness = getattr(self.settings, "gustiness", None)
            if gustiness is None:
                _require_short_records(ingredients[0])
            elif gustiness:
                compute = partial(_speed_with_gusts, gustiness)
                note += f", with {gustiness:g} m s-1 of gustiness"
        derived = SourceField(field, dict(zip(derivation.inputs, ingredients)), compute, self.setup.calendar)
        derived.notes.append(note)
        return derived

    def _data(self, edit: Edit, field: Field) -> SourceField | None:
        """Returns an edit's amount for a field, or that field of what its `replace` names."""
        if not edit.settings.replace:
            amount, inputs = open_amount(edit.settings, field, self._setup_for(edit))
            self._amount_inputs |= inputs
            return amount
        if edit not in self._replacements:
            self._replacements[edit] = self._open_replacement(edit)
        reader = self._replacements[edit]
        found = reader.source_field(field)
        needs_delay = isinstance(edit.settings.replace, OtherYear) and found and found.series.dated
        if needs_delay and not hasattr(reader.source, "delay"):
            raise InputError(f"a source of type {reader.settings.type} has no other years to take.")
        return found

    def _setup_for(self, edit: Edit) -> Setup:
        """A run that is to be extended may stop before an edit begins."""
        return replace(self.setup, stop=max(edit.begin, self.setup.stop))

    def _open_replacement(self, edit: Edit) -> "Reader":
        source = edit.settings.replace
        assert source is not None
        setup = self._setup_for(edit)
        if not isinstance(source, OtherYear):
            return Reader(source, setup)
        begin = edit.begin if edit.settings.begin else self.setup.start
        return self._years_later(setup.calendar.date(begin).year - source.year, setup)

    def _years_later(self, years: int, setup: Setup) -> "Reader":
        """Returns this source alone, with all that it gives the run appearing so many years later."""
        if self._continues:
            return self._continues._years_later(years, setup)
        reader = Reader(self.settings.model_copy(update={"fields": None, "fallback": None, "beyond": None}), setup)
        if hasattr(reader.source, "delay"):  # A climatology is the same in every year.
            reader.source.delay(years)
        return reader


def preferred(readers: Collection[Reader], field: Field) -> list[Reader]:
    """Returns the readers to look in for a field, in their order. Refuses a field that the order does not settle."""
    for earlier, later in combinations(readers, 2):
        if earlier.holds_as_is(field):
            break
        earlier.require_chosen_over(later, field)
    return list(readers)


def _in_units(compute: Callable[..., Tensor], units: tuple[float, float], *parts: Tensor) -> Tensor:
    return convert(compute(*parts), *units)


def _speed_with_gusts(gustiness: float, u: Tensor, v: Tensor) -> Tensor:
    return speed(speed(u, v), torch.tensor(gustiness))


def _require_short_records(wind: Series) -> None:
    """Refuses to take a speed from components that are long means."""
    if np.diff(wind.bounds).max() > DAY:
        raise InputError(
            f"{wind.origin} holds winds that are means over more than a day, and the speed of such a "
            "mean is up to half too low. Supply the mean speed as ws10 (si10 in ERA5), or set 'gustiness' to "
            "the winds' standard deviation within a record, in m s-1."
        )


def _on_common_records(ingredients: list[Series], field: Field, derivation: Derivation) -> list[Series]:
    """Keeps the records that all ingredients have, so that a time missing from one is missing from the field."""
    first = ingredients[0]
    common_ends = first.bounds[:, 1]
    for series in ingredients[1:]:
        common_ends = np.intersect1d(common_ends, series.bounds[:, 1])
    subsets = [_subset(series, np.searchsorted(series.bounds[:, 1], common_ends)) for series in ingredients]
    for series in subsets:
        if not len(common_ends) or series.grid != first.grid or (series.bounds != subsets[0].bounds).any():
            raise InputError(
                f"{field.name} is made from {' and '.join(derivation.inputs)}, which must be on one grid and "
                f"at the same times. In {first.origin} they are not. Interpolate one to the other first."
            )
    return subsets


def _subset(series: Series, records: np.ndarray) -> Series:
    if len(records) == len(series.bounds):
        return series
    return replace(series, bounds=series.bounds[records], load=lambda record: series.load(int(records[record])))
