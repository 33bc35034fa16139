"""Applies edits in order to the fields on one grid. Edits of sources, of imports and of states all go through this."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.clock import Calendar
from esmdriver.component import Depth
from esmdriver.coupler import quantities
from esmdriver.coupler.edits import Edit
from esmdriver.errors import InputError
from esmdriver.fields import ANY, Field
from esmdriver.grids.shapes import Grid

HUGE = 1e30  # The limit for a field with no physical range. Sums of larger values overflow float32.
SURFACE = 50.0  # Metres. A field whose first level is deeper holds no part of the sea's surface.

Strengths = tuple[float, ...]  # One for each of an editor's edits.


@dataclass(frozen=True)
class Stage:
    """One edit, with those of its `direct` and `following` fields on which the wanted fields depend."""

    edit: Edit
    direct: list[str]
    following: list[str]
    parts: Sequence[str] = ()  # All the fields that the `following` ones are worked out from.
    derive: Callable[..., Tensor] | None = None  # Makes a further field from its `parts`.


def plan(name: str, depth: Depth, edits: Sequence[Edit]) -> list[Stage]:
    """Returns the edits that reach a field with these levels, in order."""
    needed = {name}
    stages: list[Stage] = []
    for edit in reversed(edits):  # A later edit may need what an earlier one changes.
        if not reaches_levels(edit, name, depth):
            continue
        following = needed & edit.following
        if following:
            needed |= quantities.WIND
        if direct := needed & edit.direct:
            parts = sorted(quantities.WIND) if following else ()
            stages.insert(0, Stage(edit, sorted(direct), sorted(following), parts))
    return stages


def reaches_levels(edit: Edit, name: str, depth: Depth) -> bool:
    """Returns whether any level of a field is among those that an edit acts on."""
    if edit.acts_on_top_level(name):
        return bool(depth and depth[0] <= SURFACE) and bool(edit.levels(None).any())
    return bool(edit.levels(depth).any())


class Editor:
    """Some edits in order. A subclass says what the fields are, and where the edits' data come from."""

    def __init__(self, stages: Sequence[Stage], grid: Grid, calendar: Calendar) -> None:
        self.edits = [stage.edit for stage in stages]
        self._stages = stages
        self._grid = grid
        self._calendar = calendar

    def apply(self, given: Mapping[str, Tensor], t0: int, t1: int, strengths: Sequence[float]) -> dict[str, Tensor]:
        """Returns the edited values from t0 to t1. Each is `(member or 1, [depth,] cell)`."""
        fields = dict(given)
        for stage, strength in zip(self._stages, strengths):
            if not strength:
                continue
            edit = stage.edit
            before = dict(fields)
            for name in _among(stage.direct, given):
                data = self._data(edit, name, t0, t1) if edit.settings.reads_data else None
                edited = edit.apply(name, before[name], self._grid, self._depth(name), strength, data)
                fields[name] = self._checked(edit, name, before[name], edited, t0)
            for name in _among(stage.following, given):
                if stage.derive:
                    followed = quantities.follow_ingredients(name, stage.parts, stage.derive, before, fields)
                else:
                    followed = quantities.follow(name, before, fields)
                fields[name] = self._checked(edit, name, before[name], followed, t0)
        return fields

    def pieces(self, t0: int, t1: int) -> list[tuple[int, int]]:
        """Cuts an interval into pieces over which every edit's strength may be taken as constant."""
        return cut(t0, t1, [time for edit in self.edits for time in edit.breaks(t0, t1)])

    def read(
        self, t0: int, t1: int, read_piece: Callable[[int, int, Strengths], Tensor], omit: Collection[Edit] = ()
    ) -> Tensor:
        """Returns the edited mean over an interval, from a function that gives it for constant strengths."""
        pieces = self.pieces(t0, t1)
        strengths = [self._strengths((begin + end) / 2, omit) for begin, end in pieces]
        if len(set(strengths)) == 1:
            return read_piece(t0, t1, strengths[0])
        # As the control plus differences, so that whatever an edit leaves alone keeps the control's bits.
        unedited = (0.0,) * len(self.edits)
        total = read_piece(t0, t1, unedited).double()
        for (begin, end), strength in zip(pieces, strengths):
            if any(strength):
                difference = read_piece(begin, end, strength).double() - read_piece(begin, end, unedited)
                total = total + difference * ((end - begin) / (t1 - t0))
        return total.float()

    def _strengths(self, time: float, omit: Collection[Edit]) -> Strengths:
        return tuple(0.0 if edit in omit else edit.strength(time) for edit in self.edits)

    def _field(self, name: str) -> Field:
        """Returns the units and the limits of one of the fields."""
        raise NotImplementedError

    def _depth(self, name: str) -> Depth:
        """Returns the levels of one of the fields."""
        raise NotImplementedError

    def _data(self, edit: Edit, name: str, t0: int, t1: int) -> Tensor:
        """Returns an edit's amount or replacement for one of the fields."""
        raise NotImplementedError

    def _checked(self, edit: Edit, name: str, before: Tensor, after: Tensor, time: int) -> Tensor:
        """Holds edited values to their field's bounds, and refuses any that then lie outside its physical range."""
        field = self._field(name)
        least, greatest = (float(value) for value in torch.aminmax(after.detach()))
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
        old, new = (float(values.expand_as(after).flatten()[worst]) for values in (before, after))
        raise InputError(
            f"{edit.label} takes {name} from {old:.6g} to {new:.6g} {field.units} at {self._calendar.text(time)}, at "
            f"{self._grid.place(worst % self._grid.cells)}, which is outside its physical range of {low:g} to "
            f"{high:g}. Make the edit smaller: 'add' is a difference in {field.units}, and 'scale' multiplies the "
            "whole value."
        )


def _among(names: Sequence[str], fields: Collection[str]) -> list[str]:
    """A state may hold only some of the fields of a quantity."""
    return [name for name in names if name in fields]


def cut(t0: int, t1: int, times: Sequence[int]) -> list[tuple[int, int]]:
    """Cuts an interval at those of some times that lie inside it. An instant is its own only piece."""
    inside = sorted({time for time in times if t0 < time < t1})
    return list(itertools.pairwise([t0, *inside, t1]))


@contextmanager
def labelling_errors(edit: Edit) -> Iterator[None]:
    """Puts an edit's label before any error in the data that it needs."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{edit.label}: {error}") from None
