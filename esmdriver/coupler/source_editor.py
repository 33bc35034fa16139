"""Applies a namelist's edits, in order, to one field of one source."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Depth, Series, Setup
from esmdriver.coupler import quantities
from esmdriver.coupler.editor import Editor, Stage, labelling_errors, plan
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.resampled import Resampled, resampled_data
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, Field, field_of, table_field
from esmdriver.grids.shapes import Grid
from esmdriver.namelist.edits import OtherYear

COARSER = 1.2  # A grid counts as coarser than another if its cells have this many times the area.


def plan_for_source(source_field: SourceField, edits: Sequence[Edit]) -> list[Stage]:
    """Returns the edits that reach a source's field, in order."""
    name = source_field.field.name
    if source_field.derive and name not in FIELDS:
        return _plan_for_ingredients(source_field, edits)
    return plan(name, source_field.depth, edits)


def _plan_for_ingredients(source_field: SourceField, edits: Sequence[Edit]) -> list[Stage]:
    """Returns the edits of a further field and of what it is derived from. It follows those that do not name it."""
    name = source_field.field.name
    parts = list(source_field.ingredients)
    stages = []
    for edit in edits:
        if direct := sorted(edit.direct & {name, *parts}):
            following = [] if name in direct else [name]
            stages.append(Stage(edit, direct, following, parts, source_field.derive))
    return stages


class SourceEditor(Editor):
    """The edits of one field of a source, with the other data that they read.

    `open_part` gives another of the source's fields, with no edits, and `open_data` gives an edit's amount or
    replacement for a field. `is_sequel` says that the source is under another's `beyond`.
    """

    def __init__(
        self,
        source_field: SourceField,
        stages: Sequence[Stage],
        setup: Setup,
        open_part: Callable[[Field], SourceField | None],
        open_data: Callable[[Edit, Field], SourceField | None],
        is_sequel: bool = False,
    ) -> None:
        super().__init__(stages, source_field.series.grid, setup.calendar)
        self._source = source_field
        self._setup = setup
        self._open_part = open_part
        self._open_data = open_data
        self._is_sequel = is_sequel
        self.needs_parts = any(stage.parts for stage in stages)  # Whether it reads other fields than its own.
        self.reinterpreted: list[Edit] = []  # The edits that version 0.2 took to mean something else.
        self.other_parts: dict[str, Resampled] = {}
        self.data: dict[tuple[Edit, str], Resampled] = {}  # Each amount or replacement, by edit and field.
        for stage in stages:
            self._prepare(stage)

    def apply(self, given: Mapping[str, Tensor], t0: int, t1: int, strengths: Sequence[float]) -> dict[str, Tensor]:
        """Returns the edited values from t0 to t1, given those of the field and its ingredients."""
        parts = {name: part.read(t0, t1) for name, part in self.other_parts.items()}
        return super().apply({**given, **parts}, t0, t1, strengths)

    def has_finer_records(self, edit: Edit, t0: int, t1: int) -> bool:
        """Returns whether an edit's data would lose weather, from t0 to t1, in the source's records."""
        return any(not self._source.can_hold(other, t0, t1) for other in self._data_of(edit))

    def has_finer_grid(self, edit: Edit, target: Grid) -> bool:
        """Returns whether an edit's data would lose detail on their way through the source's grid to `target`."""
        for other in self._data_of(edit):
            grid = other.series.grid
            if _cell_area(self._grid) > COARSER * max(_cell_area(grid), _cell_area(target)):
                return True
            if self._is_sequel and grid == target != self._grid:  # As another year of the source that it continues is.
                return True
        return False

    def data_times(self, edits: Sequence[Edit], t0: int, t1: int) -> list[int]:
        """Returns the times at which the records of some edits' data begin and end, from about t0 to t1."""
        times = []
        for edit in edits:
            for other in self._data_of(edit):
                times += other.series.bounds[other.records(t0, t1)].ravel().tolist()
        return times

    def moved_to(self, copy: SourceField, needed: np.ndarray) -> SourceField:
        """Gives a copy of the field on another grid the same edits and the same sequel, and returns it."""
        copy.editor = SourceEditor(copy, self._stages, self._setup, self._open_part, self._open_data)
        if sequel := self._source.sequel:
            copy.sequel = Resampled(sequel.regridded.source_field, copy.series.grid, needed, copy.depth, copy.end)
        return copy

    def _data_of(self, edit: Edit) -> list[SourceField]:
        """Returns an edit's amounts or replacements, on their own grids."""
        return [other.regridded.source_field for (owner, _), other in self.data.items() if owner is edit]

    def _field(self, name: str) -> Field:
        return self._source.field if name == self._source.field.name else table_field(name)

    def _depth(self, name: str) -> Depth:
        source = self._source
        if name in source.ingredients and name != source.field.name:
            return source.ingredients[name].depth
        return source.depth if name == source.field.name else None

    def _data(self, edit: Edit, name: str, t0: int, t1: int) -> Tensor:
        return self.data[edit, name].read(t0, t1)

    def _prepare(self, stage: Stage) -> None:
        """Checks that an edit can be applied, tells it what it has reached, and opens the data that it reads."""
        edit = stage.edit
        self._require_editable(edit)
        edit.reached |= quantities.quantity_of(self._source.field.name)
        if stage.derive and stage.following:
            edit.reached |= set(stage.direct)
        edit.grids.add(self._grid)
        with labelling_errors(edit):
            self._complete(stage.parts)
            if edit.settings.reads_data:
                for name in stage.direct:
                    self.data[edit, name] = self._resampled_data(stage, name)

    def _require_editable(self, edit: Edit) -> None:
        source = self._source
        if source.series.cache:
            raise InputError(
                f"{edit.label} cannot be applied to the cache {source.origin}, whose {source.field.name} "
                "is already averaged and regridded. Put the edit in the namelist that `prepare` gets, or run "
                "from the source."
            )
        if not self._inside(edit).any():
            raise InputError(f"{edit.label}: the region holds no cell of {source.origin}. Widen it.")

    def _inside(self, edit: Edit) -> np.ndarray:
        """Returns the source's cells that lie in an edit's region."""
        return edit.footprint(self._grid).expand(self._grid.cells).numpy() > 0

    def _has_values(self, time: int) -> np.ndarray:
        """Returns the source's cells that are not land."""
        return self._source.has_values(self._source.records(time, time)[0])

    def _complete(self, parts: Sequence[str]) -> None:
        """Opens those of some fields that the edited field does not read by itself."""
        source = self._source
        name = source.field.name
        data_begin = int(source.series.bounds[0, 0])
        first, last = np.clip([self._setup.start, self._setup.stop], data_begin, source.end).tolist()
        for missing in sorted(set(parts) - {name, *source.ingredients, *self.other_parts}):
            part = self._open_part(table_field(missing))
            if part is None:
                raise InputError(
                    f"its effect on {name} depends on {missing}, which {source.origin} does not have. "
                    "Give the source a 'fallback' that has it, or use 'scale' or 'replace' on the whole wind."
                )
            if problem := part.lack(first, last):
                raise InputError(f"its effect on {name} depends on {missing}, and {problem}.")
            self._require_same_members(part)
            self.other_parts[missing] = Resampled(part, self._grid, self._has_values(first), None, first)

    def _resampled_data(self, stage: Stage, name: str) -> Resampled:
        """Opens and checks an edit's amount or replacement for one of its fields."""
        edit = stage.edit
        given = edit.settings
        field = field_of("sst") if edit.acts_on_top_level(name) else self._field(name)
        other = self._open_data(edit, field_of(field.name, field.units))
        if other is None:
            cause = "" if field.name in given.fields else ", which is part of the same quantity and is needed too"
            raise InputError(f"the source under 'replace' has no {field.name}{cause}.")
        is_part_of_wind = given.replace and stage.following and not stage.derive
        if is_part_of_wind and _resolves_weather(self._source.series) and not _resolves_weather(other.series):
            raise InputError(
                f"{other.origin} holds mean winds, so replacing {name} alone would lose its gusts and leave "
                "the speed too low. Replace both u10 and v10."
            )
        if given.target == "initial" and other.series.question:
            raise InputError(other.series.question)
        edit.found_dated_replacement |= other.series.dated

        first = max(edit.begin, self._setup.start)
        last = first if given.target == "initial" else min(edit.until, self._setup.stop)
        if problem := other.lack(first, max(first, last)):
            moved = f" with the year {given.replace.year} moved there" if isinstance(given.replace, OtherYear) else ""
            raise InputError(f"{problem}{moved}.")
        needed = self._inside(edit)
        if field.marine:
            needed = needed & self._has_values(first)
        self._require_same_members(other)
        depth = None if edit.acts_on_top_level(name) else self._depth(name)
        return resampled_data(edit, other, self._grid, needed, depth, first)

    def _require_same_members(self, other: SourceField) -> None:
        if other.series.members not in (1, self._source.series.members):
            raise InputError(f"{other.origin} has several members. Pick one with 'member'.")


def _cell_area(grid: Grid) -> float:
    return float(np.median(grid.area))


def _resolves_weather(series: Series) -> bool:
    """Returns whether the records are instants or short means of actual dates."""
    return series.dated and np.diff(series.bounds).max() <= DAY
