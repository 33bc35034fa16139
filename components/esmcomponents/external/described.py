"""A network as a component, as its card describes it. ONNX models and torch modules share all of this."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from esmcomponents import geography
from esmcomponents.external import card_files
from esmcomponents.external.card import Card, Channel
from esmcomponents.external.signature import MAP_ROLES, Network, Signature
from esmdriver.component import Export, Import, Setup, Spec, Tensors
from esmdriver.errors import InputError
from esmdriver.fields import FIELDS, conversion, field_of
from esmdriver.namelist.values import AnySource, ComponentSettings, ModelPath, Several
from esmdriver.step import Step
from esmkernels.transfer import to_device

MAX_BATCH = 8
CELLS_IN_A_BATCH = 2**11


class DescribedSettings(ComponentSettings):
    """The keys of any model that has a card."""

    card: ModelPath = Field(description="the YAML file that describes the model")
    initial: Several[AnySource] = Field([], description="for each field, the first source that has it")


class Described:
    """A model made of a card and a network. Its state is the latest frames of the card's `fields`.

    `card_checksum` is of what the card says. A micro-batch has about `cells_in_a_batch` cells, unless the network has a
    fixed batch.
    """

    def __init__(
        self,
        settings: DescribedSettings,
        setup: Setup,
        card: Card,
        card_checksum: str,
        network: Network,
        cells_in_a_batch: int = CELLS_IN_A_BATCH,
    ) -> None:
        self._path = settings.card
        self._network = network
        contents = card_files.read(card, settings.card)
        self._card = card = contents.card
        self._cells = contents.cells
        grid = self._cells.grid
        for name, channel in (card.outputs | card.forcing).items():
            self._require_plausible(name, channel)

        sea = contents.sea
        wet = {name: self._on_levels(name, channel, sea) for name, channel in card.outputs.items()}
        self._sea = torch.tensor(sea[:1], dtype=torch.float32, device=setup.device)
        self._land = None if sea.all() else torch.tensor(~np.concatenate(list(wet.values())), device=setup.device)
        self._state = _Stack(card.fields, setup.device)
        self._outputs = _Stack(card.outputs, setup.device)
        self._forcing = _Stack(card.forcing, setup.device)
        self._signature = Signature(card, self._path, network, self._cells.shape)

        def as_import(name: str, channel: Channel, times: list[tuple[float, float]]) -> Import:
            marine_in_atmosphere = field_of(name).marine and sea.all()  # Such as its SST.
            needed = geography.sea(grid) if marine_in_atmosphere else None
            return Import(name, channel.units, times, channel.depth, wet=needed)

        def as_export(name: str, channel: Channel) -> Export:
            mask = wet[name] if channel.depth else wet[name][0]
            return Export(name, channel.units, mean=card.time == "mean", depth=channel.depth, wet=mask)

        self.spec = Spec(
            grid=grid,
            wet=sea[0],
            step=card.step,
            imports=[as_import(name, channel, card.forcing_times()) for name, channel in card.forcing.items()],
            exports=[as_export(name, channel) for name, channel in card.outputs.items()],
            frames=card.frames.out,
            initial=[as_import(name, channel, card.initial_times()) for name, channel in card.fields.items()],
            initial_sources=settings.initial,
            batch=self._signature.fixed_batch or max(1, min(MAX_BATCH, cells_in_a_batch // grid.cells)),
            about=card.about,
            inputs={settings.card: card_checksum, **network.checksums, **contents.checksums},
        )
        self._signature.try_calls(self.spec.batch)

    def _require_plausible(self, name: str, channel: Channel) -> None:
        if name not in FIELDS:
            return
        field = FIELDS[name]
        scale, offset = conversion(channel.units, field.units, f"{name} in {self._path}")
        if field.layered != bool(channel.depth):
            verb = "needs" if field.layered else "takes no"
            raise InputError(f"{self._path}: {name} {verb} 'depth'.")
        low, high = field.typical
        if channel.mean != [0] and not low <= channel.mean[0] * scale + offset <= high:
            raise InputError(f"{self._path}: the mean of {name}, {channel.mean[0]:g}, cannot be in {channel.units}.")

    def _on_levels(self, name: str, channel: Channel, sea: np.ndarray) -> np.ndarray:
        if channel.depth and len(sea) not in (1, channel.levels):
            raise InputError(
                f"{self._path}: the mask under 'sea' has {len(sea)} levels, and {name} has {channel.levels}."
            )
        return np.broadcast_to(sea[: channel.levels], (channel.levels, sea.shape[1]))

    def initialize(self, initial: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Returns the initial frames as the state, and the latest of them. Diagnosed fields start at their means."""
        means = self._outputs.mean.expand(len(step.members), 1, -1, self.spec.grid.cells)
        latest = {name: values[:, -1:] for name, values in initial.items()}
        return initial, self._outputs.split(means) | latest

    def advance(self, state: Tensors, inputs: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """Calls the model once, and returns the frames that the next call needs, and the new ones."""
        extras = {}
        for name, roles in self._signature.roles.items():
            if roles == ["noise"]:
                extras[name] = step.noise(name, *self._signature.shapes[name])
            elif roles == ["phase"]:
                extras[name] = to_device(torch.tensor([step.calendar.phase(step.start)]), step.device)
        # Fields are stacked for all members at once. For each micro-batch, that would outweigh a small network.
        stacks = {"state": self._state.join(state)}
        if self._card.forcing:
            members = max(map(len, inputs.values()))
            stacks["forcing"] = self._forcing.join(
                {name: x.expand(members, *x.shape[1:]) for name, x in inputs.items()}
            )
        frames = self._outputs.split(step.map(self._advance_batch, stacks, extras)["outputs"])
        return {name: self._latest(old, frames[name]) for name, old in state.items()}, frames

    def _latest(self, old: Tensor, new: Tensor) -> Tensor:
        """As many of the last frames as the model takes."""
        count = self._card.frames.given
        if count == self.spec.frames:
            return new
        if count < self.spec.frames:
            return new[:, -count:]
        return torch.cat([old, new], 1)[:, -count:]

    def _advance_batch(self, stacks: Tensors, extras: Tensors) -> Tensors:
        before = stacks["state"]
        result = self._network(self._model_inputs(stacks, extras), self._signature.output)
        return {"outputs": self._denormalise(result.to(before.device), before)}

    def _model_inputs(self, stacks: Tensors, extras: Tensors) -> dict[str, Tensor]:
        """Each of the network's inputs, normalised and in its own shape."""
        batch = self.spec.batch
        maps = {"state": self._state.normalise(stacks["state"]), "sea": self._sea.expand(batch, 1, 1, -1)}
        if self._land is not None:
            maps["state"].masked_fill_(self._land[: self._state.count], self._card.land)
        if self._card.forcing:
            maps["forcing"] = self._forcing.normalise(stacks["forcing"])
            if self._land is not None and self._card.forcing_on_land is not None:
                maps["forcing"].masked_fill_(self._sea == 0, self._card.forcing_on_land)

        given = {}
        for name, roles in self._signature.roles.items():
            if roles[0] in MAP_ROLES:
                parts = [maps[role].flatten(1, 2) for role in roles]
                values = self._cells.to_model(torch.cat(parts, 1) if len(parts) > 1 else parts[0])
            else:
                values = extras[name]
            given[name] = values.reshape(batch, *self._signature.shapes[name])
        return given

    def _denormalise(self, result: Tensor, before: Tensor) -> Tensor:
        """The network's output in the card's units, within its bounds, and with its means on land."""
        outputs = self._outputs
        prognostic = self._state.count
        shape = (self.spec.batch, self.spec.frames, outputs.count, -1)
        values = self._cells.from_model(result).reshape(shape) * outputs.std
        if self._card.residual:
            values[:, :, :prognostic] += before[:, -1:]
            values[:, :, prognostic:] += outputs.mean[prognostic:]
        else:
            values += outputs.mean
        if outputs.is_bounded:
            values.clamp_(outputs.low, outputs.high)
        return values if self._land is None else torch.where(self._land, outputs.mean, values)


class _Stack:
    """Some fields as `(member, frame, channel, cell)`, with each channel's mean, standard deviation and bounds."""

    def __init__(self, channels: Mapping[str, Channel], device: torch.device) -> None:
        self._channels = channels
        rows = []
        for name, channel in channels.items():
            field = field_of(name, channel.units)
            scale, offset = conversion(field.units, channel.units, name)
            low, high = (bound * scale + offset for bound in field.bounds)
            means = np.broadcast_to(channel.mean, channel.levels).tolist()
            stds = np.broadcast_to(channel.std, channel.levels).tolist()
            rows += [[float(x) for x in (mean, std, low, high)] for mean, std in zip(means, stds)]
        self.count = len(rows)
        self.mean, self.std, self.low, self.high = torch.tensor(rows, device=device).view(-1, 4, 1).unbind(1)
        self.is_bounded = any(math.isfinite(bound) for row in rows for bound in row[2:])

    def join(self, fields: Tensors) -> Tensor:
        parts = [
            fields[name] if channel.depth else fields[name][:, :, None] for name, channel in self._channels.items()
        ]
        return torch.cat(parts, 2)

    def normalise(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.std)

    def split(self, values: Tensor) -> dict[str, Tensor]:
        parts = values.split([channel.levels for channel in self._channels.values()], 2)
        return {
            name: part if channel.depth else part[:, :, 0]
            for (name, channel), part in zip(self._channels.items(), parts)
        }
