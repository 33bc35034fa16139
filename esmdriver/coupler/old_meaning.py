"""Keeps a run from mixing two meanings of one edit.

Up to version 0.2 an edit acted on each stored or derived field that it named, and on no other. Edits of ingredients
came before those of derived fields, and `replace: {year: N}` took the year from the files' own dates. A replacement was
always averaged to the source's records and grid.
"""

from pathlib import Path

from esmdriver.clock import Duration
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.namelist.edits import OtherYear
from esmdriver.namelist.values import SourceSettings


def reinterpreted(source: SourceField, settings: SourceSettings, is_sequel: bool) -> list[Edit]:
    """Returns the edits of a field whose results differ from those of version 0.2 by more than rounding.

    A finer replacement is not among them yet, since that depends on the model's grid and on the date.
    """
    return [edit for edit in source.edits if not _means_the_same(edit, source, settings, is_sequel)]


def _means_the_same(edit: Edit, source: SourceField, settings: SourceSettings, is_sequel: bool) -> bool:
    given = edit.settings
    moves_dates = getattr(settings, "shift", Duration()).nominal or getattr(settings, "cycle", None)
    if isinstance(given.replace, OtherYear) and (moves_dates or is_sequel):
        return False
    name = source.field.name
    names_ingredient = any(ingredient in given.fields for ingredient in source.ingredients if ingredient != name)
    if name in given.fields:
        return not names_ingredient
    reordered = any(name in other.settings.fields for other in source.edits if other.number < edit.number)
    scales_gusts = name == "ws10" and given.scale is not None and getattr(settings, "gustiness", None)
    return names_ingredient and given.replace is None and not reordered and not scales_gusts


def require_unapplied(edit: Edit, source: SourceField, start: int, until: int, directory: Path) -> None:
    """Refuses an edit with a new meaning, if version 0.2 applied it to a field between `start` and `until`."""
    if source.sequel and until > source.end:
        require_unapplied(edit, source.sequel.regridded.source_field, source.end, until, directory)
    if source.editor is None:
        return
    if edit.settings.target == "initial":
        first = last = start
    else:
        first = max(edit.begin, start)
        last = min(edit.until, until, source.end)
        if first >= last:
            return
    if edit in source.editor.reinterpreted or source.editor.has_finer_records(edit, first, last):
        raise InputError(
            f"The run in {directory} was begun by esmdriver 0.2 or earlier, in which {edit.label} had another "
            f"effect on {source.field.name}. Going on from it would mix the two. Its results can still be read. "
            "Run the namelist in a new directory, or finish this run with the version that began it."
        )
