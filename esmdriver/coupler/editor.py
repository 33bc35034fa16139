"""Applies a namelist's edits, in order, to the records of one field of one source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.component import Series, Setup
from esmdriver.coupler import quantities
from esmdriver.coupler.edits import Change
from esmdriver.coupler.resampled import Resampled
from esmdriver.coupler.source_field import SourceField
from esmdriver.errors import InputError
from esmdriver.fields import ANY, Field, field_of
from esmdriver.namelist.schema import OtherYear
from esmdriver.sources.regions import nearest_sea_hint

HUGE = 1e30  # The limit for a field with no physical range. Sums of larger values overflow float32.
SURFACE = 50.0  # Metres. A source whose first level is deeper holds no part of the sea's surface.


@dataclass(frozen=True)
class Stage:
    """One edit, with those of its `direct` and `following` fields on which a feed depends."""

    change: Change
    direct: list[str]
    following: list[str]


def plan(source_field: SourceField, changes: Sequence[Change]) -> list[Stage]:
    """The edits that reach a feed. It works backwards, since a later edit may need what an earlier one changes."""
    needed = {source_field.field.name}
    stages: list[Stage] = []
    for change in reversed(changes):
        if change.acts_on_top_level(source_field.field.name) and (
            not source_field.depth or source_field.depth[0] > SURFACE
        ):
            continue
        following = needed & change.following
        if following:
            needed |= quantities.WIND
        if direct := needed & change.direct:
            stages.insert(0, Stage(change, sorted(direct), sorted(following)))
    return stages


class Editor:
    """The edits of one feed, with the other data that they read."""

    def __init__(
        self,
        source_field: SourceField,
        stages: Sequence[Stage],
        setup: Setup,
        unedited: Callable[[Field], SourceField | None],
        replacement: Callable[[Change, Field], SourceField | None],
    ) -> None:
        """`unedited` gives another field of the feed's source, and `replacement` one of an edit's `replace`."""
        self.changes = [stage.change for stage in stages]
        self.reinterpreted: list[Change] = []  # Those that version 0.2 took to mean something else.
        self._source_field = source_field
        self._stages = stages
        self._setup = setup
        self.rest_of_wind: dict[str, Resampled] = {}
        self.replacements: dict[tuple[Change, str], Resampled] = {}  # By edit and field.
        for stage in stages:
            change = stage.change
            self._require_editable(change)
            change.reached |= quantities.quantity_of(source_field.field.name)
            change.grids.add(source_field.series.grid)
            with _blaming(change):
                if stage.following:
                    self._complete_wind(unedited)
                for name in stage.direct if change.edit.replace else ():
                    self.replacements[change, name] = self._open_replacement(stage, name, replacement)

    def apply(self, stored: Mapping[str, Tensor], t0: int, t1: int, strengths: Sequence[float]) -> dict[str, Tensor]:
        """Edits the record from t0 to t1, given as the feed's field and its ingredients."""
        fields = {**stored, **{name: part.read(t0, t1) for name, part in self.rest_of_wind.items()}}
        for stage, strength in zip(self._stages, strengths):
            if not strength:
                continue
            change = stage.change
            before = dict(fields)
            for name in stage.direct:
                other = self.replacements[change, name].read(t0, t1) if change.edit.replace else None
                edited = change.apply(name, before[name], self._source_field.series.grid, strength, other)
                fields[name] = self._checked(change, name, before[name], edited, t0)
            for name in stage.following:
                fields[name] = self._checked(change, name, before[name], quantities.follow(name, before, fields), t0)
        return fields

    def _field(self, name: str) -> Field:
        return self._source_field.field if name == self._source_field.field.name else field_of(name)

    def _checked(self, change: Change, name: str, before: Tensor, after: Tensor, time: int) -> Tensor:
        """Holds edited values to their field's bounds, and refuses any that then lie outside its physical range."""
        field = self._field(name)
        least, greatest = (float(value) for value in torch.aminmax(after))
        low, high = np.clip(field.physical_range, -HUGE, HUGE).tolist()
        if max(low, field.bounds[0]) <= least and greatest <= min(high, field.bounds[1]):
            return after
        edited = (after != before) & before.isfinite()
        if field.bounds != ANY:
            after = torch.where(edited & (after.abs() < HUGE), after.clamp(*field.bounds), after)
        wrong = edited & ~((after >= low) & (after <= high))
        if not wrong.any():
            return after
        excess = (after - after.clamp(low, high)).abs().nan_to_num(HUGE)
        worst = int(excess.where(wrong, 0).argmax())
        grid = self._source_field.series.grid
        raise InputError(
            f"{change.label} takes {name} from {before.flatten()[worst]:.6g} to {after.flatten()[worst]:.6g} "
            f"{field.units} at {self._setup.calendar.text(time)}, at {grid.place(worst % grid.cells)}, which is "
            f"outside its physical range of {low:g} to {high:g}. Make the edit smaller: 'add' is a difference in "
            f"{field.units}, and 'scale' multiplies the whole value."
        )

    def _require_editable(self, change: Change) -> None:
        series = self._source_field.series
        if series.cache:
            raise InputError(
                f"{change.label} cannot be applied to the cache {series.origin}, whose {self._source_field.field.name} "
                "is already averaged and regridded. Put the edit in the namelist that `prepare` gets, or run "
                "from the source."
            )
        if not self._inside(change).any():
            raise InputError(f"{change.label}: the region holds no cell of {series.origin}. Widen it.")
        region = change.edit.region
        if region and region.point and self._source_field.field.marine:
            sea = self._has_values(int(np.clip(self._setup.start, series.bounds[0, 0], self._source_field.end)))
            if not sea[self._inside(change)].any():
                hint = nearest_sea_hint(region, series.grid, sea)
                raise InputError(f"{change.label} would change nothing: its point is land in {series.origin}.{hint}")

    def _inside(self, change: Change) -> np.ndarray:
        """The source's cells that lie in an edit's region."""
        grid = self._source_field.series.grid
        return change.footprint(grid).expand(grid.cells).numpy() > 0

    def _complete_wind(self, unedited: Callable[[Field], SourceField | None]) -> None:
        """Opens the parts of the wind that the feed does not read by itself."""
        source_field = self._source_field
        extent = int(source_field.series.bounds[0, 0]), source_field.end
        first, last = np.clip([self._setup.start, self._setup.stop], *extent).tolist()
        for name in sorted(quantities.WIND - {source_field.field.name, *source_field.ingredients, *self.rest_of_wind}):
            if (part := unedited(field_of(name))) is None:
                raise InputError(
                    f"its effect on {source_field.field.name} depends on {name}, which {source_field.origin} does "
                    "not have. Supply it, or use 'scale' or 'replace' on the whole wind."
                )
            if problem := part.lack(first, last):
                raise InputError(f"its effect on {source_field.field.name} depends on {name}, and {problem}.")
            self.rest_of_wind[name] = self._resample(part, self._has_values(first), first)

    def _open_replacement(
        self, stage: Stage, name: str, replacement: Callable[[Change, Field], SourceField | None]
    ) -> Resampled:
        change = stage.change
        field = field_of("sst") if change.acts_on_top_level(name) else self._field(name)
        if (other := replacement(change, field)) is None:
            implied = field.name not in change.edit.fields
            cause = ", which is part of the same quantity and is needed too" * implied
            raise InputError(f"the source under 'replace' has no {field.name}{cause}.")
        if stage.following and _resolves_weather(self._source_field.series) and not _resolves_weather(other.series):
            raise InputError(
                f"{other.series.origin} holds mean winds, so replacing {name} alone would lose its gusts and leave "
                "the speed too low. Replace both u10 and v10."
            )
        if change.edit.target == "initial" and other.series.question:
            raise InputError(other.series.question)
        first = max(change.begin, self._setup.start)
        last = first if change.edit.target == "initial" else min(change.until, self._setup.stop)
        if problem := other.lack(first, max(first, last)):
            source = change.edit.replace
            moved = f" with the year {source.year} moved there" if isinstance(source, OtherYear) else ""
            raise InputError(f"{problem}{moved}.")
        needed = self._inside(change) & self._has_values(first) if field.marine else self._inside(change)
        return self._resample(other, needed, first)

    def _has_values(self, time: int) -> np.ndarray:
        """The source's cells that are not land."""
        source_field = self._source_field
        record = source_field.record(source_field.records(time, time)[0])
        return record.isfinite().reshape(-1, source_field.series.grid.cells)[0].numpy()

    def _resample(self, other: SourceField, needed: np.ndarray, first: int) -> Resampled:
        source_field = self._source_field
        if 1 < other.series.members != source_field.series.members:
            raise InputError(f"{other.series.origin} has several members. Pick one with 'member'.")
        depth = source_field.depth if other.field == source_field.field else None
        return Resampled(other, source_field.series.grid, needed, depth, first)


def _resolves_weather(series: Series) -> bool:
    """Whether the records are instants or short means of actual dates."""
    return series.dated and np.diff(series.bounds).max() <= DAY


@contextmanager
def _blaming(change: Change) -> Iterator[None]:
    """Puts an edit's label before any error in the data that it needs."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{change.label}: {error}") from None
