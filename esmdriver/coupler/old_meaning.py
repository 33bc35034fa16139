"""Keeps a run from mixing two meanings of one edit.

Up to version 0.2 an edit acted on each stored or derived field that it named, and on no other. Edits of ingredients
came before those of derived fields, and `replace: {year: N}` took the year from the files' own dates. A replacement was
always averaged to the source's records and grid.
"""

from pathlib import Path

from esmdriver.clock import Duration
from esmdriver.coupler.edits import Change
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.namelist.schema import OtherYear
from esmdriver.namelist.values import SourceSettings


def reinterpreted(source: SourceField, settings: SourceSettings, is_sequel: bool) -> list[Change]:
    """Returns the edits of a field whose results differ from those of version 0.2 by more than rounding.

    A finer replacement is not among them yet, since that depends on the model's grid and on the date.
    """
    return [change for change in source.changes if not _means_the_same(change, source, settings, is_sequel)]


def _means_the_same(change: Change, source: SourceField, settings: SourceSettings, is_sequel: bool) -> bool:
    edit = change.edit
    moves_dates = getattr(settings, "shift", Duration()).nominal or getattr(settings, "cycle", None)
    if isinstance(edit.replace, OtherYear) and (moves_dates or is_sequel):
        return False
    name = source.field.name
    names_ingredient = any(ingredient in edit.fields for ingredient in source.ingredients if ingredient != name)
    if name in edit.fields:
        return not names_ingredient
    reordered = any(name in other.edit.fields for other in source.changes if other.number < change.number)
    scales_gusts = name == "ws10" and edit.scale is not None and getattr(settings, "gustiness", None)
    return names_ingredient and edit.replace is None and not reordered and not scales_gusts


def require_unapplied(change: Change, source: SourceField, start: int, until: int, directory: Path) -> None:
    """Refuses an edit with a new meaning, if version 0.2 applied it to a field between `start` and `until`."""
    if source.sequel and until > source.end:
        require_unapplied(change, source.sequel.regridded.source_field, source.end, until, directory)
    if source.editor is None:
        return
    if change.edit.target == "initial":
        first = last = start
    else:
        first = max(change.begin, start)
        last = min(change.until, until, source.end)
        if first >= last:
            return
    if change in source.editor.reinterpreted or source.editor.has_finer_records(change, first, last):
        raise InputError(
            f"The run in {directory} was begun by esmdriver 0.2 or earlier, in which {change.label} had another "
            f"effect on {source.field.name}. Going on from it would mix the two. Its results can still be read. "
            "Run the namelist in a new directory, or finish this run with the version that began it."
        )
