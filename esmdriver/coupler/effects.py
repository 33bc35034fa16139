"""What each edit really does to what the models receive, measured on a sample of their inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from esmdriver.clock import DAY
from esmdriver.coupler.edits import Edit, describe_area
from esmdriver.coupler.initial import InitialState
from esmdriver.coupler.links import SourceLink
from esmdriver.coupler.wiring import Wiring
from esmdriver.errors import InputError

MAX_SAMPLES = 12  # Inputs that are measured in an edit's window, however long that is.
MIN_SAMPLES = 3
RECORD_BUDGET = 100  # Fewer inputs are measured where they would take more of the source's records than this.
MAX_RECORDS = 33  # An input that is a mean of more records is measured on the first so many.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Effect:
    """What one edit does to one field of one model, on the model's grid and in the field's units."""

    edit: Edit
    model: str
    link: SourceLink
    begin: int
    until: int
    largest: float  # With its sign.
    mean: float  # Over the area that changes, and over the inputs.
    area: float  # On the unit sphere.

    def __str__(self) -> str:
        field = self.link.field
        text = self.link.source_field.calendar.text
        if self.edit.settings.target == "initial":
            subject = f"the initial {self.model}.{field.name}"
            dates = f"at {text(self.until)}"
        else:
            subject = f"{self.model}.{field.name}"
            dates = f"from {text(self.begin)} to {text(self.until)}"
        if not self.area:
            return f"{self.edit.label} does not change {subject} {dates}."
        units = "" if field.units == "1" else f" {field.units}"
        share = self.area / self.link.regridded.grid.area[self.link.wet].sum()
        return (
            f"{self.edit.label} changes {subject} by up to {self.largest:+.3g}{units}, "
            f"and by {self.mean:+.3g}{units} on average, "
            f"{describe_area(self.area, share)}, {dates}."
        )


def describe_effects(effects: Sequence[Effect]) -> list[str]:
    """Returns a line for each effect, and one that says how they were sampled."""
    lines = [str(effect) for effect in effects]
    if any(effect.edit.settings.target == "forcing" for effect in effects):
        lines.append(
            f"Effects on forcing are sampled: the mean is over up to {MAX_SAMPLES} of the model's inputs, spread "
            "through the edit's window, and the largest also counts its first and last at full strength."
        )
    return lines


def measure_effects(wiring: Wiring, initial: Mapping[str, InitialState]) -> list[Effect]:
    """Returns the effects of all edits, in their order. Making the edited values also checks their range."""
    effects = []
    for model, count in wiring.counts.items():
        effects += _effects_on_model(model, wiring.source_links(model), count)
    for model, state in initial.items():
        effects += _effects_on_model(model, state.links, 1)
    return sorted(effects, key=lambda effect: effect.edit.number)


def _effects_on_model(model: str, links: Sequence[SourceLink], steps: int) -> list[Effect]:
    effects = []
    takes_sst = any(link.field.name == "sst" for link in links)
    for link in links:
        for edit in link.source_field.edits:
            of_top_level = edit.acts_on_top_level(link.field.name)
            if of_top_level and not takes_sst:
                _require_same_top_level(edit, model, link)
            effect = _measure(edit, model, link, steps)
            if effect and (effect.area or not of_top_level):
                effects.append(effect)
    return effects


def _measure(edit: Edit, model: str, link: SourceLink, steps: int) -> Effect | None:
    """Returns an edit's effect on one import, or None if the import is never read within the edit's window."""
    inputs = link.inputs_under(edit, steps)
    if not inputs:
        return None
    acting: Sequence[int] = inputs
    if edit.settings.months:
        acting = [number for number in inputs if edit.acts_during(*link.input_interval(number))]
    spread = _spread(acting, link)
    area = torch.tensor(link.regridded.grid.area[link.wet])
    peaks: dict[int, float] = {}  # The largest effect on each input that was measured.
    total = torch.zeros(1, dtype=torch.float64)
    changed = torch.zeros(1, dtype=torch.bool)
    for number in sorted({*spread, *_at_full_strength(inputs, edit, link)}):
        values = _effect_on_input(edit, link, number)
        peaks[number] = _peak(values)
        changed = changed | (values != 0).any(0)
        if number in spread:
            total = total + values.mean(0) / len(spread)
    if link.source_field.series.monthly and any(peaks.values()):
        # The smooth path through monthly means changes within a month, and is cheap to read.
        strongest = max(peaks, key=lambda number: abs(peaks[number]))
        for number in _near(strongest, inputs, link):
            peaks[number] = _peak(_effect_on_input(edit, link, number))

    changed_area = changed * area  # On each level.
    return Effect(
        edit=edit,
        model=model,
        link=link,
        begin=max(edit.begin, link.extent(0)[0]),
        until=min(edit.until, link.extent(steps - 1)[1]),
        largest=max(peaks.values(), key=abs),
        mean=float((total * area).sum() / changed_area.sum()) if changed.any() else 0.0,
        area=float(changed_area.reshape(-1, len(area)).amax(0).sum()),
    )


def _peak(values: Tensor) -> float:
    return max(float(values.min()), float(values.max()), key=abs)


def _spread(inputs: Sequence[int], link: SourceLink) -> Sequence[int]:
    """Returns the inputs that stand for all of them."""
    records = len(link.source_field.records(*link.input_interval(inputs[0])))
    count = min(max(RECORD_BUDGET // records, MIN_SAMPLES), MAX_SAMPLES)
    if len(inputs) <= count:
        return inputs
    # One in each of equal parts, at a place that varies, so that they do not all fall in one season or at one hour.
    places = [(part + (0.5 + part * GOLDEN_RATIO) % 1) / count for part in range(count)]
    return sorted({inputs[int(place * len(inputs))] for place in places})


def _at_full_strength(inputs: range, edit: Edit, link: SourceLink) -> list[int]:
    """Returns the first and the last input that lie wholly between the ramps, or else those nearest to that."""
    first = link.first_input(inputs, lambda begin, _: begin >= edit.full_from)
    after = link.first_input(inputs, lambda begin, end: end > edit.full_until or begin >= edit.until)
    return [min(first, inputs[-1]), max(after - 1, inputs[0])]


def _near(number: int, inputs: range, link: SourceLink) -> range:
    """Returns up to about 30 of the inputs that lie within half a month of one."""
    time, _ = link.input_interval(number)
    first = link.first_input(inputs, lambda begin, _: begin >= time - 15 * DAY)
    after = link.first_input(inputs, lambda begin, _: begin > time + 15 * DAY)
    return range(first, after, (after - first) // 32 + 1)


def _effect_on_input(edit: Edit, link: SourceLink, number: int) -> Tensor:
    """Returns what an edit adds to one input, as the edits before it have left that, in the cells that need it."""
    source = link.source_field
    begin, end = link.input_interval(number)
    if len(source.records(begin, end)) > MAX_RECORDS:
        begin = max(begin, min(edit.begin, end - 1))
        records = source.records(begin, end)
        if len(records) > MAX_RECORDS:
            end = int(source.series.bounds[records[MAX_RECORDS - 1], 1])

    later = frozenset(other for other in source.edits if other.number > edit.number)
    before = link.regridded.sample(begin, end, link.smooth, later | {edit})
    after = link.regridded.sample(begin, end, link.smooth, later)
    if later and link.regridded.sea_range:  # That range holds for the result of all the edits.
        link.regridded.sample(begin, end, link.smooth)
    return (after - before)[..., link.wet].nan_to_num(0)


def _require_same_top_level(edit: Edit, model: str, link: SourceLink) -> None:
    """Refuses an edit of `sst` if the source's top level, which it changes, is not what makes the model's."""
    source = link.source_field
    assert source.depth and link.need.depth
    top = torch.zeros(1, len(source.depth), source.series.grid.cells)
    top[:, 0] = 1
    share = float(link.regridded.remapping(top)[:, 0].max())
    if share < 0.9:
        raise InputError(
            f"{edit.label} cannot reach its amount: sst is the top level of {source.origin}, at "
            f"{source.depth[0]:g} m, and that of {model}, at {link.need.depth[0]:g} m, takes {share:.0%} of it. "
            "Edit thetao, or supply it on the model's levels."
        )
