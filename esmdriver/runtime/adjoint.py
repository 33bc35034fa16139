"""The derivatives of an index with respect to all that the models receive, by one pass backwards through a run.

The run is stepped forwards with the tuned kernels, and only some of its states are kept. Then, from its end, the
steps after each kept state are repeated, and torch differentiates them one at a time, last first. What is carried
back is the index's derivative with respect to each state, and to each frame that one model has passed to another.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from threading import Lock

import torch
from torch import Tensor

from esmdriver.component import Tensors
from esmdriver.coupler.links import ModelLink
from esmdriver.errors import InputError, one_line
from esmdriver.history.stream import Track
from esmdriver.runtime.gradient_step import GradientStep
from esmdriver.runtime.health import Health
from esmdriver.runtime.stepper import Stepper
from esmdriver.step import Step
from esmdriver.timerule import Frame, weights
from esmkernels.threads import parallel
from esmkernels.transfer import to_device

SPARE_BYTES = 1 << 28  # Within this, more steps are kept than the root of their number, which saves repeating them.

Turn = tuple[str, int]  # A model and the index of its step. Step -1 makes its initial state.
Passed = dict[str, list[Frame]]  # The frames that models have yet to read, under their links' keys.


@dataclass(frozen=True)
class Objective:
    """The mean of one model's index over the members and over a period."""

    model: str
    track: Track
    begin: int
    until: int


@dataclass(frozen=True)
class Derivatives:
    """Those with respect to the inputs of one step, summed over the members: `(when, [depth,] cell)`, in float64."""

    model: str
    index: int  # It is -1 for the model's initial fields.
    by_import: dict[str, Tensor]


@dataclass(frozen=True)
class _Before:
    """All that a turn starts from."""

    states: dict[str, Tensors]
    passed: Passed
    inputs: Tensors = field(default_factory=dict)


class Adjoint:
    """One run's way forwards to an objective, and back. `value` is the objective, once the way forwards is done."""

    def __init__(self, stepper: Stepper, initial: Mapping[str, Tensors], objective: Objective) -> None:
        self._stepper = stepper
        self._wiring = wiring = stepper.wiring
        self._initial = initial
        self._objective = objective
        self._links = wiring.keepers_of_frames
        self._health = Health(stepper.setup.device)
        self._turn = Lock()

        steps = wiring.turns(dict.fromkeys(wiring.specs, 0), objective.until)
        self.turns: list[Turn] = [*((model, -1) for model in wiring.specs), *steps]
        self._shares = self._shares_of_frames()
        self.value = 0.0

        self._of_states: dict[str, Tensors] = {model: {} for model in wiring.specs}
        self._of_frames: dict[tuple[str, int], Tensor] = {}  # By the link's key and the frame's end.

    def derivatives(self, report: Callable[[int], None]) -> Iterator[Derivatives]:
        """Yields those of each turn, from the last to the first. `report` gets the work done, of 4 for each turn."""
        work = itertools.count(1)
        stretches, kept = self._forwards(lambda: report(next(work)))
        done = len(self.turns)
        for first, checkpoint in reversed(stretches):
            if not kept:
                kept = list(self._repeated(checkpoint, first, done))
            for number in reversed(range(first, done)):
                yield self._backwards(self.turns[number], kept.pop())
                report(4 * len(self.turns) - 3 * number)
            done = first

    def _shares_of_frames(self) -> dict[int, float]:
        """Returns the weight in the objective of each frame that has any, by the time at which it ends."""
        objective = self._objective
        bounds: list[tuple[int, int]] = []
        for model, index in self.turns:
            if model == objective.model:
                bounds += itertools.pairwise(self._stepper.given_edges(model, index))
        is_mean = objective.track.source.exports[0].mean  # type: ignore[union-attr]
        table = torch.tensor([(start if is_mean else end, end) for start, end in bounds]).numpy()
        return {bounds[frame][1]: share for frame, share in weights(table, objective.begin, objective.until)}

    def _forwards(self, report: Callable[[], None]) -> tuple[list[tuple[int, _Before]], list[_Before]]:
        """Steps to the end. Returns the first turn and the start of each stretch, and every turn of the last."""
        before = _Before({}, {key: [] for key in self._links})
        stretches = [(0, before)]
        kept: list[_Before] = []
        length = len(self.turns)
        for number, turn in enumerate(self.turns):
            if number == len(self._wiring.specs):
                length = self._stretch_length(before)
            if number and (len(self.turns) - number) % length == 0:
                stretches.append((number, before))
                kept = []
            with_inputs, before, value = self._take(turn, before, is_checked=True)
            kept.append(with_inputs)
            self.value += value
            report()
        self._health.catch_up()
        objective = self._objective
        mean = torch.tensor([self.value], dtype=torch.float64, device=self._stepper.setup.device)
        self.value = float(objective.track.transform.of_record(mean, objective.begin, objective.until))
        return stretches, kept

    def _stretch_length(self, start: _Before) -> int:
        size = sum(tensor.nbytes for state in start.states.values() for tensor in state.values())
        return max(math.isqrt(len(self.turns)) + 1, SPARE_BYTES // max(size, 1))

    def _repeated(self, before: _Before, first: int, stop: int) -> Iterator[_Before]:
        """Yields what each turn of a stretch starts from. The last need not be taken for that."""
        for turn in self.turns[first : stop - 1]:
            with_inputs, before, _ = self._take(turn, before, is_checked=False)
            yield with_inputs
        yield self._with_inputs(self.turns[stop - 1], before)

    def _with_inputs(self, turn: Turn, before: _Before) -> _Before:
        model, index = turn
        if index < 0:
            return replace(before, inputs=self._initial[model])
        for key, link in self._links.items():
            link.frames = list(before.passed[key])
        device = self._stepper.setup.device
        return replace(
            before, inputs={link.need.name: to_device(link.gather(index), device) for link in self._wiring.links[model]}
        )

    def _take(self, turn: Turn, before: _Before, is_checked: bool) -> tuple[_Before, _Before, float]:
        """Takes a turn as a run does. Returns its start with its inputs, its end, and its part of the objective."""
        model, index = turn
        before = self._with_inputs(turn, before)
        step = self._stepper.step(model, index, self._wanted(turn, with_objective=is_checked))
        state, frames = self._step(turn, before.states.get(model, {}), before.inputs, step)
        value = 0.0
        if is_checked:
            self._health.check(model, self._wiring.specs[model], state, frames, step)
            value = float(sum(index.double().sum() * share for index, share in self._indices(turn, frames)))

        passed = dict(before.passed)
        if index >= 0:
            for link in self._wiring.model_links(model):
                link.release(index)
            passed = {key: link.frames for key, link in self._links.items()}
        for key, new in self._published(turn, frames).items():
            passed[key] = passed[key] + new
        return before, _Before(before.states | {model: state}, passed), value

    def _step(self, turn: Turn, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        model, index = turn
        if index < 0:
            return self._stepper.initialize(model, inputs, step)
        return self._stepper.advance(model, state, inputs, step)

    def _counts(self, turn: Turn) -> bool:
        """Returns whether any of a turn's frames is part of the objective."""
        model, index = turn
        ends = self._stepper.given_edges(model, index)[1:]
        return model == self._objective.model and any(end in self._shares for end in ends)

    def _wanted(self, turn: Turn, with_objective: bool = True) -> set[str]:
        model, _ = turn
        read = [link.exported_field for link in self._links.values() if link.provider == model]
        if with_objective and self._counts(turn):
            read.append(self._objective.track.source)  # type: ignore[arg-type]
        return {export.name for exported in read for export in exported.exports}

    def _published(self, turn: Turn, frames: Tensors) -> Passed:
        model, index = turn
        edges = self._stepper.given_edges(model, index)
        return {
            key: link.exported_field.frames(frames, edges)
            for key, link in self._links.items()
            if link.provider == model
        }

    def _indices(self, turn: Turn, frames: Tensors) -> list[tuple[Tensor, float]]:
        """Returns the members' index in each of a turn's frames that count, with the weight of one member there."""
        if not self._counts(turn):
            return []
        track = self._objective.track
        own = track.source.frames(frames, self._stepper.given_edges(*turn))  # type: ignore[union-attr]
        size = self._stepper.ensemble.size
        return [
            (track.transform.of_frame(frame), self._shares[frame.end] / size)
            for frame in own
            if frame.end in self._shares
        ]

    def _backwards(self, turn: Turn, before: _Before) -> Derivatives:
        """Carries the derivatives from after a turn to before it. Groups of members go side by side on the cores."""
        model, index = turn
        ensemble = self._stepper.ensemble
        size = ensemble.size if ensemble.coupled else self._stepper.models.numerics[model].batch
        groups = [range(first, min(first + size, ensemble.size)) for first in range(0, ensemble.size, size)]
        results: list[tuple[Tensors, Tensors]] = [({}, {})] * len(groups)

        def work(number: int) -> None:
            results[number] = self._through_step(turn, before, groups[number])

        if self._stepper.setup.device.type == "cpu":
            parallel(work, len(groups))
        else:
            for number in range(len(groups)):
                work(number)

        of_states, of_inputs = zip(*results)
        self._of_states[model] = {key: torch.cat([own[key] for own in of_states]) for key in of_states[0]}
        for key in self._links:
            if self._links[key].provider == model:
                for end in self._stepper.given_edges(model, index)[1:]:
                    self._of_frames.pop((key, end), None)
        for link in self._wiring.model_links(model) if index >= 0 else ():
            self._through_link(link, index, before, torch.cat([own[link.need.name] for own in of_inputs]))
        summed = {name: _sum_over_members([own[name] for own in of_inputs]) for name in of_inputs[0]}
        return Derivatives(model, index, summed)

    def _through_step(self, turn: Turn, before: _Before, members: range) -> tuple[Tensors, Tensors]:
        """Returns the derivatives with respect to some members' state and inputs."""
        model, index = turn
        rows = slice(members.start, members.stop)
        from_models = {link.need.name for link in self._wiring.model_links(model)} if index >= 0 else set()
        state = {key: _variable(x[rows]) for key, x in before.states.get(model, {}).items()}
        inputs = {
            name: _variable(x[rows] if len(x) > 1 or name in from_models else x) for name, x in before.inputs.items()
        }
        plain = self._stepper.step(model, index, self._wanted(turn))
        plain = replace(plain, ensemble=plain.ensemble.part(members))
        step = GradientStep(**{own.name: getattr(plain, own.name) for own in fields(plain)}, turn=self._turn)

        with torch.enable_grad():
            try:
                with self._turn:
                    new_state, frames = self._step(turn, state, inputs, step)
                    indices = self._indices(turn, frames)
                pairs = [(values, torch.full_like(values, share)) for values, share in indices]
                pairs += [(new_state[key], carried[rows]) for key, carried in self._of_states[model].items()]
                for key, published in self._published(turn, frames).items():
                    read = [frame for frame in published if (key, frame.end) in self._of_frames]
                    pairs += [(frame.values, self._of_frames[key, frame.end][rows]) for frame in read]
                if index >= 0 and indices and not any(values.requires_grad for values, _ in indices):
                    raise RuntimeError("its exports do not follow from its state or its imports by torch's operations")
                of_state, of_inputs = _pulled_back(pairs, state, inputs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise InputError(
                    f"torch cannot differentiate a step of {model}: {one_line(error, 300).rstrip('.')}."
                ) from error
        return of_state, of_inputs

    def _through_link(self, link: ModelLink, index: int, before: _Before, of_import: Tensor) -> None:
        """Carries an import's derivative back through edits, regridding and the time rule, to the provider's frames."""
        variables: dict[tuple[str, int], Tensor] = {}
        for key, keeper in self._links.items():
            if keeper is link or keeper in link.parts:
                keeper.frames = [replace(frame, values=_variable(frame.values)) for frame in before.passed[key]]
                variables |= {(key, frame.end): frame.values for frame in keeper.frames}
        with torch.enable_grad():
            found = torch.autograd.grad(link.gather(index), list(variables.values()), of_import, allow_unused=True)
        for place, derivative in zip(variables, found):
            if derivative is not None:
                self._of_frames[place] = self._of_frames.get(place, 0) + derivative


def _variable(values: Tensor) -> Tensor:
    """Returns the same values as something to differentiate by. Whole numbers, such as counters, are not."""
    return values.detach().requires_grad_(values.is_floating_point())


def _pulled_back(pairs: Sequence[tuple[Tensor, Tensor]], *mappings: Tensors) -> list[dict[str, Tensor]]:
    """Returns the derivatives with respect to some variables, from those with respect to results made of them."""
    variables = [x for mapping in mappings for x in mapping.values() if x.requires_grad]
    followed = [(result, derivative) for result, derivative in pairs if result.requires_grad]
    found: Iterator[Tensor] = map(torch.zeros_like, variables)
    if followed and variables:
        results, derivatives = zip(*followed)
        found = iter(torch.autograd.grad(results, variables, derivatives, materialize_grads=True))
    return [{key: next(found) for key, x in mapping.items() if x.requires_grad} for mapping in mappings]


def _sum_over_members(groups: Sequence[Tensor]) -> Tensor:
    """Adds up each group's `(member or 1, ...)`, in the order of the members."""
    total = torch.zeros_like(groups[0][0], dtype=torch.float64)
    for group in groups:
        for member in group:
            total += member
    return total
