"""What each edit really does to what the models receive, measured on a sample of dates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from esmdriver.coupler.edits import Change
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import SourceLink
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError
from esmdriver.grids.shapes import EARTH_RADIUS

SAMPLES = 12  # Dates in an edit's window, however long that is.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Effect:
    """What one edit does to one field of one model, on the model's grid and in the field's units."""

    change: Change
    model: str
    link: SourceLink
    begin: int
    until: int
    largest: float  # With its sign.
    mean: float  # Over the area that changes, and over the dates.
    area: float  # On the unit sphere.

    def __str__(self) -> str:
        field = self.link.field
        text = self.link.source_field.calendar.text
        initial = self.change.edit.target == "initial"
        subject = f"{'the initial ' * initial}{self.model}.{field.name}"
        dates = f"at {text(self.until)}" if initial else f"from {text(self.begin)} to {text(self.until)}"
        if not self.area:
            return f"{self.change.label} does not change {subject} {dates}."
        units = "" if field.units == "1" else f" {field.units}"
        share = self.area / self.link.regridded.grid.area[self.link.wet].sum()
        return (
            f"{self.change.label} changes {subject} by up to {self.largest:+.3g}{units}, "
            f"and by {self.mean:+.3g}{units} on average, "
            f"over {self.area * EARTH_RADIUS**2 / 1e12:.3g} million km2 ({100 * share:.3g}% of the model's area), "
            f"{dates}."
        )


def describe_effects(effects: Sequence[Effect]) -> list[str]:
    """A line for each effect, and one that says how they were sampled."""
    lines = [str(effect) for effect in effects]
    if any(effect.change.edit.target == "forcing" for effect in effects):
        lines.append(
            f"Effects on forcing are sampled: the mean is over the records at {SAMPLES} dates spread through the "
            "edit's window, and the largest also counts its first and last date at full strength."
        )
    return lines


def measure_effects(wiring: Wiring, initial: Mapping[str, InitialState]) -> list[Effect]:
    """The effects of all edits, in their order. Making the edited records also checks them against their range."""
    effects = []
    for model, count in wiring.counts.items():
        effects += _of_model(model, wiring.source_links(model), count)
    for model, state in initial.items():
        effects += _of_model(model, state.links, 1)
    return sorted(effects, key=lambda effect: effect.change.number)


def _of_model(model: str, links: Sequence[SourceLink], steps: int) -> list[Effect]:
    effects = []
    takes_sst = any(link.field.name == "sst" for link in links)
    for link in links:
        for change in link.source_field.changes:
            if change.acts_on_top_level(link.field.name) and not takes_sst:
                _require_same_top_level(change, model, link)
            begin = max(change.begin, link.extent(0)[0])
            until = min(change.until, link.extent(steps - 1)[1])
            if begin > until or (begin == until and not change.strength(begin)):
                continue
            effect = _measure(change, model, link, begin, until)
            if effect.area or not change.acts_on_top_level(link.field.name):
                effects.append(effect)
    return effects


def _measure(change: Change, model: str, link: SourceLink, begin: int, until: int) -> Effect:
    spread, extremes = _dates(change, begin, until)
    area = torch.tensor(link.regridded.grid.area[link.wet])
    largest = 0.0
    total = torch.zeros(1, dtype=torch.float64)
    changed = torch.zeros(1, dtype=torch.bool)
    for time in sorted({*spread, *extremes}):
        values = _effect_at(link.regridded, change, time)[..., link.wet].nan_to_num(0)
        largest = max(largest, float(values.min()), float(values.max()), key=abs)
        changed = changed | (values != 0).any(0)
        total = total + values.mean(0) * (spread.count(time) / len(spread))
    changed_area = changed * area  # On each level.
    mean = float((total * area).sum() / changed_area.sum()) if largest else 0.0
    covered = float(changed_area.reshape(-1, len(area)).amax(0).sum())
    return Effect(change, model, link, begin, until, largest, mean, covered)


def _dates(change: Change, begin: int, until: int) -> tuple[list[int], list[int]]:
    """Dates that stand for the time from `begin` to `until`, and the first and last at which the edit is strongest."""
    if change.edit.target == "initial" or until - begin < 2:
        return [until], []
    # One in each of equal parts, at a place that varies, so that they do not all fall in one season or at one hour.
    places = [(k + (0.5 + k * GOLDEN_RATIO) % 1) / SAMPLES for k in range(SAMPLES)]
    spread = [begin + int(place * (until - begin)) for place in places]
    return spread, [min(max(time, begin + 1), until - 1) for time in change.full]


def _effect_at(regridded: RegriddedField, change: Change, time: int) -> Tensor:
    """An edit's effect on the grid that is delivered. Regridding is linear, so it is enough to regrid the effect."""
    parts = [
        _effect_at(source_field.sequel.regridded, change, time)
        if source_field.sequel and time > source_field.end
        else source_field.effect(change, time)
        for source_field in regridded.source_fields
    ]
    return regridded.remapping(parts[0] if len(parts) == 1 else torch.stack(parts, 1))


def _require_same_top_level(change: Change, model: str, link: SourceLink) -> None:
    """An edit of `sst` changes the source's top level, so that must be what the model's top level is made from."""
    levels = link.source_field.depth
    assert levels and link.need.depth
    top = torch.zeros(1, len(levels), link.source_field.series.grid.cells)
    top[:, 0] = 1
    if (share := float(link.regridded.remapping(top)[:, 0].max())) < 0.9:
        raise InputError(
            f"{change.label} cannot reach its amount: sst is the top level of {link.source_field.origin}, at "
            f"{levels[0]:g} m, and that of {model}, at {link.need.depth[0]:g} m, takes {share:.0%} of it. "
            "Edit thetao, or supply it on the model's levels."
        )
