"""Keeps a run from mixing two meanings of one edit.

Up to version 0.2 an edit acted on each stored or derived field that it named, and on no other. Edits of ingredients
came before those of derived fields, and `replace: {year: N}` took the year from the files' own dates. A
replacement was always averaged to the source's records and grid.
"""

from pathlib import Path

from esmdriver.clock import Duration
from esmdriver.coupler.edits import Change
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.namelist.schema import OtherYear
from esmdriver.namelist.values import SourceSettings


def reinterpreted(source_field: SourceField, source: SourceSettings, is_beyond: bool) -> list[Change]:
    """The edits of a feed whose results differ from those of version 0.2 by more than rounding."""
    return [change for change in source_field.changes if not _means_the_same(change, source_field, source, is_beyond)]


def _means_the_same(change: Change, source_field: SourceField, source: SourceSettings, is_beyond: bool) -> bool:
    edit = change.edit
    shift = getattr(source, "shift", Duration())
    if isinstance(edit.replace, OtherYear) and (shift.nominal or getattr(source, "cycle", None) or is_beyond):
        return False
    name = source_field.field.name
    names_ingredient = any(ingredient in edit.fields for ingredient in source_field.ingredients if ingredient != name)
    if name in edit.fields:
        return not names_ingredient
    reordered = any(name in other.edit.fields for other in source_field.changes if other.number < change.number)
    scales_gusts = name == "ws10" and edit.scale is not None and getattr(source, "gustiness", None)
    return names_ingredient and edit.replace is None and not reordered and not scales_gusts


def require_unapplied(change: Change, source_field: SourceField, start: int, until: int, directory: Path) -> None:
    """Refuses an edit with a new meaning, if version 0.2 applied it to a feed between `start` and `until`."""
    if source_field.sequel and until > source_field.end:
        require_unapplied(change, source_field.sequel.regridded.source_field, source_field.end, until, directory)
    if source_field.editor is None:
        return
    if change.edit.target == "initial":
        first = last = start
    else:
        first = max(change.begin, start)
        last = min(change.until, until, source_field.end)
        if first >= last:
            return
    if change in source_field.editor.reinterpreted or source_field.editor.has_finer_records(change, first, last):
        raise InputError(
            f"The run in {directory} was begun by esmdriver 0.2 or earlier, in which {change.label} had another "
            f"effect on {source_field.field.name}. Going on from it would mix the two. Its results can still be read. "
            "Run the namelist in a new directory, or finish this run with the version that began it."
        )
