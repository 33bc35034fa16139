"""`exported`: any ocean or atmosphere that was saved as ONNX, as its card describes it."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from esmcomponents import geography
from esmcomponents.external.card import Card, Channel, Role
from esmcomponents.external.session import Session
from esmdriver import files
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError, suggest
from esmdriver.fields import FIELDS, conversion, field_of
from esmdriver.namelist import text
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import AnySource, ComponentSettings, LocalPath, Several, validate
from esmdriver.sources import regions
from esmdriver.step import Step

_MAPS = ("state", "forcing", "sea")


class Exported:
    class Settings(ComponentSettings):
        card: LocalPath = Field(description="the YAML file that describes the model")
        initial: Several[AnySource] = Field([], description="for each field, the first source that has it")

    def __init__(self, settings: Settings, setup: Setup) -> None:
        self._card = card = validate(Card, text.read(settings.card))
        self._path, self._session = settings.card, Session(card.onnx, setup.device, setup.plain_precision)
        try:
            self._cells = card.arrangement()
        except ValueError as error:
            raise InputError(f"{self._path}: {error}.") from None
        grid, made = self._cells.grid, card.fields | card.diagnosed
        for name, channel in (made | card.forcing).items():
            self._require_plausible(name, channel)
        sea, count, mean = self._read_sea(), card.frames.out, card.time == "mean"
        wet = {name: self._on_levels(name, own, sea) for name, own in made.items()}
        self._dry = None if sea.all() else torch.tensor(~np.concatenate(list(wet.values())), device=setup.device)
        self._state, self._made, self._forcing = (
            _Stack(own, setup.device) for own in (card.fields, made, card.forcing)
        )
        self._sea = torch.tensor(sea[:1], dtype=torch.float32, device=setup.device)
        ends: dict[str, list] = {"start": [(0, 0)], "end": [(1, 1)], "both": [(0, 0), (1, 1)]}
        when = ends.get(card.forcing_at) or [(k / count, (k + 1) / count) for k in range(count)]
        past = [((k - mean) / count, k / count) for k in range(1 - card.frames.given, 1)]
        self._times = len(when)

        def need(name: str, channel: Channel, times: list) -> Import:
            coast = geography.sea(grid) if field_of(name).marine and sea.all() else None  # An atmosphere's SST.
            return Import(name, channel.units, times, channel.depth, wet=coast)

        self._roles, fixed = self._match_inputs()
        self.spec = Spec(
            grid,
            sea[0],
            card.step,
            imports=[need(name, channel, when) for name, channel in card.forcing.items()],
            exports=[
                Export(
                    name,
                    own.units,
                    mean,
                    own.depth,
                    wet[name] if own.depth else wet[name][0],
                )
                for name, own in made.items()
            ],
            frames=count,
            initial=[need(name, channel, past) for name, channel in card.fields.items()],
            initial_sources=settings.initial,
            batch=fixed or max(1, min(8, 2**11 // grid.cells)),
            about=card.about,
            inputs={settings.card: files.checksum_of(card.resolved() | {"about": None}), **self._session.checksums},
        )
        self._rehearse()

    def _misfit(self, problem: str) -> InputError:
        return InputError(f"{self._path} does not fit {Path(self._card.onnx).name}: {problem}")

    def _require_plausible(self, name: str, channel: Channel) -> None:
        if not (field := FIELDS.get(name)):
            return
        scale, offset = conversion(channel.units, field.units, f"{name} in {self._path}")
        if field.layered != bool(channel.depth):
            raise InputError(f"{self._path}: {name} {'needs' if field.layered else 'takes no'} 'depth'.")
        if channel.mean != [0] and not field.typical[0] <= channel.mean[0] * scale + offset <= field.typical[1]:
            raise InputError(f"{self._path}: the mean of {name}, {channel.mean[0]:g}, cannot be in {channel.units}.")

    def _read_sea(self) -> np.ndarray:
        """`(level, cell)`."""
        sea, grid = self._card.sea, self._cells.grid
        if sea is None and any(field_of(name).marine for name in self._card.fields):
            raise InputError(f"{self._path}: an ocean needs 'sea': its own mask as {{mask: PATH}}, or 'embedded'.")
        if isinstance(sea, Region):
            return regions.mask_levels(sea, grid) >= 0.5
        return (geography.sea(grid) if sea == "embedded" else np.ones(grid.cells, bool))[None]

    def _on_levels(self, name: str, channel: Channel, sea: np.ndarray) -> np.ndarray:
        if channel.depth and len(sea) not in (1, channel.levels):
            raise InputError(
                f"{self._path}: the mask under 'sea' has {len(sea)} levels, and {name} has {channel.levels}."
            )
        return np.broadcast_to(sea[: channel.levels], (channel.levels, sea.shape[1]))

    def _match_inputs(self) -> tuple[dict[str, list[Role]], int | None]:
        """What each input holds, and the batch size if the model has a fixed one."""
        card, shapes = self._card, self._session.inputs
        roles: dict = card.inputs or {name: [name] for name in shapes if name in (*_MAPS, "noise", "phase")}
        if odd := sorted(set(roles) ^ set(shapes)):
            if odd[0] in roles:
                raise self._misfit(f"it has no input '{odd[0]}'. {suggest(odd[0], shapes)}")
            raise self._misfit(
                f"say under 'inputs' what its input '{odd[0]}' holds, as in '{odd[0]}: [state, forcing]'."
            )
        used = {role for own in roles.values() for role in own}
        if "state" not in used or ("forcing" in used) != bool(card.forcing):
            raise self._misfit("its inputs must take the state, and forcing if and only if the card lists some.")
        counts = {"state": card.frames.given * _channels(card.fields), "forcing": self._times * _channels(card.forcing)}
        self._shapes: dict[str, list[int]] = {}
        for name, own in roles.items():
            sizes = shapes[name][1:]
            if set(own) <= set(_MAPS):
                channels = sum(counts.get(role, 1) for role in own)
                frames = {"state": card.frames.given, "forcing": self._times}.get(own[0], 1) if len(own) == 1 else 1
                self._shapes[name] = self._fitting(f"input '{name}'", sizes, frames, channels // frames)
            elif len(own) > 1 or None in sizes or (own == ["phase"] and math.prod(filter(None, sizes)) != 1):
                raise self._misfit(f"'{name}' must hold only noise of a fixed shape, or only one number for the phase.")
            else:
                self._shapes[name] = list(filter(None, sizes))
        self._output = card.output or self._session.outputs[0]
        if self._output not in self._session.outputs or (len(self._session.outputs) > 1 and not card.output):
            raise self._misfit(f"name its 'output'. {suggest(card.output or '', self._session.outputs)}")
        return roles, next((shape[0] for shape in shapes.values() if shape and shape[0]), None)

    def _fitting(self, what: str, sizes: list, frames: int, channels: int) -> list[int]:
        """After the batch, frames and channels may have an axis each, or share one."""
        space = list(self._cells.shape)
        for shape in ([frames * channels, *space], [frames, channels, *space]):
            if len(shape) == len(sizes) and all(size in (own, None) for own, size in zip(shape, sizes)):
                return shape
        shown = ", ".join("any" if size is None else str(size) for size in sizes)
        expected = ", ".join(map(str, [frames * channels, *space]))
        raise self._misfit(f"its {what} has the shape (batch, {shown}), and the card makes it (batch, {expected}).")

    def _rehearse(self) -> None:
        """Two calls on made-up input. They also show randomness inside the model, and members that leak."""
        random, size = torch.Generator().manual_seed(0), self.spec.batch
        given = {name: 0.1 * torch.randn(size, *shape, generator=random) for name, shape in self._shapes.items()}
        others = {name: torch.cat([values[:1], -values[1:]]) for name, values in given.items()}
        try:
            first, second = self._session(given, self._output), self._session(others, self._output)
        except Exception as error:
            raise self._misfit(f"a trial call failed: {' '.join(str(error).split())[:300]}") from None
        card = self._card
        self._fitting("output", list(first.shape[1:]), card.frames.out, _channels(card.fields | card.diagnosed))
        if len(first) != size or not torch.equal(first[0].nan_to_num(0), second[0].nan_to_num(0)):
            raise InputError(
                f"{card.onnx} does not give the same answer twice: it draws random numbers of its own, or mixes the "
                "members of a batch. Export it in evaluation mode, with its noise as an input."
            )

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """What is only diagnosed starts at its mean."""
        means = self._made.split(self._made.mean.expand(len(step.members), 1, -1, self.spec.grid.cells))
        return initial, means | {name: values[:, -1:] for name, values in initial.items()}

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        extra = {"phase": torch.tensor([step.calendar.phase(step.start)])}
        extra |= {name: step.noise(name, *self._shapes[name]) for name, own in self._roles.items() if own == ["noise"]}
        frames, kept = step.map(self._call, state, inputs, extra), self._card.frames.given
        if kept <= self.spec.frames:
            return {
                name: frames[name] if kept == self.spec.frames else frames[name][:, -kept:] for name in state
            }, frames
        return {name: torch.cat([old, frames[name]], 1)[:, -kept:] for name, old in state.items()}, frames

    def _call(self, state: Tensors, inputs: Tensors, extra: Tensors) -> Tensors:
        card, size, made = self._card, self.spec.batch, self._made
        before, count = self._state.join(state), len(self._state.mean)
        maps = {"state": self._state.normalised(before), "sea": self._sea.expand(size, 1, 1, -1)}
        if self._dry is not None:
            maps["state"].masked_fill_(self._dry[:count], card.land)
        if card.forcing:
            maps["forcing"] = self._forcing.normalised(self._forcing.join(inputs))
        given = {}
        for name, own in self._roles.items():
            if own[0] in _MAPS:
                parts = [maps[role].flatten(1, 2) for role in own]
                given[name] = self._cells.theirs(torch.cat(parts, 1) if parts[1:] else parts[0])
            else:
                given[name] = extra["phase" if own == ["phase"] else name]
        result = self._session({name: x.reshape(size, *self._shapes[name]) for name, x in given.items()}, self._output)
        values = (
            self._cells.ours(result.to(before.device)).reshape(size, card.frames.out, len(made.mean), -1) * made.std
        )
        values[:, :, :count] += before[:, -1:] if card.residual else made.mean[:count]
        values[:, :, count:] += made.mean[count:]
        values = values.clamp_(made.low, made.high)
        return made.split(values if self._dry is None else torch.where(self._dry, made.mean, values))


class _Stack:
    """Some fields as `(member, frame, channel, cell)`, with a row of each constant for each channel."""

    def __init__(self, channels: Mapping[str, Channel], device: torch.device) -> None:
        self._channels, rows = channels, []
        for name, channel in channels.items():
            field = field_of(name, channel.units)
            scale, offset = conversion(field.units, channel.units, name)
            bounds = (bound * scale + offset for bound in field.bounds)
            rows += np.column_stack(
                np.broadcast_arrays(np.ones(channel.levels) * channel.mean, channel.std, *bounds)
            ).tolist()
        self.mean, self.std, self.low, self.high = torch.tensor(rows, device=device).view(-1, 4, 1).unbind(1)

    def join(self, fields: Tensors) -> Tensor:
        return torch.cat(
            [fields[name] if own.depth else fields[name][:, :, None] for name, own in self._channels.items()], 2
        )

    def normalised(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.std)

    def split(self, values: Tensor) -> dict[str, Tensor]:
        parts = values.split([own.levels for own in self._channels.values()], 2)
        return {name: part if own.depth else part[:, :, 0] for (name, own), part in zip(self._channels.items(), parts)}


def _channels(channels: Mapping[str, Channel]) -> int:
    return sum(channel.levels for channel in channels.values())
