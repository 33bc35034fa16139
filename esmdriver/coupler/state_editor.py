"""Edits of a model's state, which follow each of its steps: pacemakers, steady tendencies and single changes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from esmdriver.clock import DAY, Schedule
from esmdriver.component import Export, Setup, Spec, Tensors
from esmdriver.coupler import quantities
from esmdriver.coupler.editor import Stage, reaches_levels
from esmdriver.coupler.edits import Edit
from esmdriver.coupler.exported_field import exported_fields
from esmdriver.coupler.model_editor import EditedField, ModelEditor
from esmdriver.coupler.state import StateFields
from esmdriver.errors import InputError, suggest
from esmdriver.namelist.edits import EditSettings
from esmdriver.parallel.ensemble import Ensemble
from esmdriver.step import Step

INCREMENT = "_increment"  # After a field's name, what the edits add to it in a day.
LARGEST_GAP = 15  # Kelvins, between a state and its replacement, on average. Seasons and biases make less.


def owner_of(edit: Edit, specs: Mapping[str, Spec]) -> str:
    """Returns the model whose state an edit changes."""
    given = edit.settings
    if given.component and given.component not in specs:
        raise InputError(
            f"{edit.label}.component: '{given.component}' is not a model. {suggest(given.component, specs)}"
        )
    candidates = {name: exported_fields(spec) for name, spec in specs.items() if given.component in (None, name)}
    owners = [name for name, exported in candidates.items() if set(given.fields) <= set(exported)]
    if len(owners) > 1:
        raise InputError(
            f"{edit.label}: both {owners[0]} and {owners[1]} have {given.fields[0]}. Give it a 'component'."
        )
    if not owners:
        known = {field for exported in candidates.values() for field in exported}
        missing = next((field for field in given.fields if field not in known), None)
        cause = (
            f"no model's state has {missing}. {suggest(missing, known)}" if missing else "its fields are of two models."
        )
        raise InputError(f"{edit.label}: {cause}")
    return owners[0]


class StateEditor:
    """The edits of one model's state. `spec` is the model's, with an export for each edited field's increment."""

    def __init__(self, fields: StateFields, edits: Sequence[Edit], setup: Setup, ensemble: Ensemble) -> None:
        self.fields = fields
        self.edits = edits
        spec = fields.spec
        self.steps = Schedule(setup.calendar, setup.start, spec.step)
        self._stop = setup.stop
        self._gaps: dict[Edit, str] = {}  # A sentence on each replacement.
        self._exports = {export.name: export for export in spec.exports}

        stages = [self._stage(edit) for edit in edits]
        edited = {}
        for name in sorted({name for stage in stages for name in (*stage.direct, *stage.parts)}):
            own = fields.exported[name]
            edited[name] = EditedField(own.field, own.depth, own.wet, own.wet.reshape(-1, spec.grid.cells)[0])
        self.editor = ModelEditor(stages, edited, spec.grid, setup, ensemble)

        recorded = {name for edit in edits for name in edit.direct | edit.following} & fields.exported.keys()
        increments = [self._increment_export(name) for name in sorted(recorded)]
        self.increments = frozenset(export.name for export in increments)
        self.spec = replace(spec, exports=[*spec.exports, *increments])

    def probe(self, state: Tensors, step: Step) -> None:
        """Tries the edits on the initial state. Refuses a field that the model exports and does not keep."""
        held = self.fields.read(state, step)
        for edit in self.edits:
            self.fields.require_held(edit.settings.fields, held, edit.label)
        first_member = {name: values[:1, -1] for name, values in held.items() if name in self.editor.names}
        for edit in self.edits:
            time = max(edit.begin, step.end)
            if edit.settings.at and not edit.settings.replace:
                self.editor.try_out(edit, first_member, time, edit.settings.weight)
            elif edit.settings.replace and edit.begin <= self._stop:
                self._measure_gap(edit, first_member, time)

    def _measure_gap(self, edit: Edit, first: Mapping[str, Tensor], time: int) -> None:
        """Notes how far the data under `replace` are from the first state, and refuses anomalies of a temperature."""
        replaced = self.editor.try_out(edit, first, time, strength=1)
        name = next((name for name in (*edit.settings.fields, *sorted(edit.direct)) if name in first), None)
        if name is None:
            return
        change = (replaced[name] - first[name])[0].cpu()
        weight = edit.footprint(self.spec.grid) * (change != 0) * change.isfinite()
        gap = float(change.nan_to_num().sum() / weight.sum().clamp(min=1e-30))
        units = self.fields.exported[name].field.units
        name = "sst" if edit.acts_on_top_level(name) else name
        if units == "K" and abs(gap) > LARGEST_GAP:
            raise InputError(
                f"{edit.label}: the data under 'replace' are {gap:+.3g} K from the model's {name}, on average. "
                "If they are anomalies, add a climatology to them first."
            )
        self._gaps[edit] = f" Its data are {gap:+.3g} {units} from the first state's {name}, on average."

    def apply(self, state: Tensors, frames: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the state and the frames at the end of a step, or at the start, once they are edited."""
        strengths = [_strength(edit, step) for edit in self.edits]
        increments: dict[str, Tensor] = {}
        if any(strengths):
            increments = self._increments(self.fields.read(state, step), strengths, step)
            state, frames = self.fields.add(state, frames, increments, step)
        increments = self.fields.with_surface(increments)
        rates = {name: self._rate(name, increments, step) for name in self.increments & step.wanted}
        return state, {**frames, **rates}

    def describe(self, edit: Edit, stop: int) -> str:
        """Returns a sentence on what an edit does, for `check`."""
        return self._action(edit, stop) + self._gaps.get(edit, "")

    def _action(self, edit: Edit, stop: int) -> str:
        given = edit.settings
        text = self.steps.calendar.text
        subject = f"{', '.join(given.fields)} in the state of {self.fields.name}"
        area = self.editor.describe_area(edit)
        if given.at:
            applied = self.steps.tick(self.steps.count(edit.begin))
            return f"{edit.label} changes {subject} once, {area}, at {text(applied)}."
        dates = self.editor.describe_dates(edit, stop)
        if given.per:
            return f"{edit.label} adds its amount to {subject} in every {given.per}, {area}, {dates}."
        share = given.weight * _nudged_share(given, self.spec.step.nominal)
        return f"{edit.label} takes {subject} up to {share:.1%} of the way to its data in each step, {area}, {dates}."

    def _stage(self, edit: Edit) -> Stage:
        exports = self._exports
        direct = [
            name for name in sorted(edit.direct & exports.keys()) if reaches_levels(edit, name, exports[name].depth)
        ]
        if not direct:
            raise InputError(f"{edit.label} would change nothing: {self.fields.name} has no such field or level.")
        has_whole_wind = exports.keys() >= quantities.WIND
        following = sorted(edit.following) if has_whole_wind else []
        return Stage(edit, direct, following, sorted(quantities.WIND) if following else ())

    def _increment_export(self, name: str) -> Export:
        own = self.fields.exported[name]
        return Export(name + INCREMENT, f"{own.field.units} d-1", mean=True, depth=own.depth, wet=own.wet)

    def _increments(self, held: Mapping[str, Tensor], strengths: Sequence[float], step: Step) -> dict[str, Tensor]:
        """Returns what the edits add to each frame that the state keeps."""
        names = sorted(self.editor.names & held.keys())
        by_frame: dict[str, list[Tensor]] = {name: [] for name in names}
        for age in reversed(range(max((held[name].shape[1] for name in names), default=0))):
            for is_mean in (False, True):
                alike = [name for name in names if self._exports[name].mean == is_mean and age < held[name].shape[1]]
                before = {name: held[name][:, -1 - age] for name in alike}
                after = self.editor.apply(before, *self._frame_times(step, age, is_mean), strengths)
                for name in alike:
                    by_frame[name].append(after[name] - before[name])
        return {name: torch.stack(frames, 1) for name, frames in by_frame.items()}

    def _frame_times(self, step: Step, age: int, is_mean: bool) -> tuple[int, int]:
        """Returns the interval or the instant of a frame that lies `age` frames before the step's last."""
        index = self.steps.index(step.end)
        end = self.steps.between(index, -age / self.spec.frames)
        return self.steps.between(index, -(age + 1) / self.spec.frames) if is_mean else end, end

    def _rate(self, export: str, increments: Mapping[str, Tensor], step: Step) -> Tensor:
        """Returns the latest frame's increment, spread evenly over the step, as an export's frames."""
        name = export.removesuffix(INCREMENT)
        is_initial = step.start == step.end
        shape = (len(step.members), 1 if is_initial else self.spec.frames, *self.fields.exported[name].wet.shape)
        if is_initial or name not in increments:
            return torch.zeros(shape, device=step.device)
        return (increments[name][:, -1:] * (DAY / (step.end - step.start))).float().expand(shape).contiguous()


def _strength(edit: Edit, step: Step) -> float:
    """Returns the share of its amount, or of the gap to its replacement, that an edit applies after a step."""
    given = edit.settings
    if given.at:
        is_due = step.start < edit.begin <= step.end or edit.begin == step.start == step.end
        return given.weight if is_due else 0.0
    seconds = step.end - step.start
    if not seconds:
        return 0.0
    strength = edit.mean_strength(step.start, step.end)
    return strength * (seconds / edit.period if given.per else _nudged_share(given, seconds))


def _nudged_share(given: EditSettings, seconds: int) -> float:
    """Returns the share of the gap to a replacement that is closed in a step. With no `timescale` it is all."""
    return -math.expm1(-seconds / given.timescale.nominal) if given.timescale else 1.0
