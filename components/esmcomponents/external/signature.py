"""Matches the inputs and the output of an ONNX model with what its card says of them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from esmcomponents.external.card import Card, Channel, Role
from esmcomponents.external.session import Session
from esmdriver.errors import InputError, suggest

MAP_ROLES = ("state", "forcing", "sea")  # Those that are channels on the grid, and so may share an input.


class Signature:
    """What each of an ONNX model's inputs holds, and in what shape. It raises an `InputError` if the card does not fit.

    `path` is the card's, and `space` is the shape in which the model holds the grid.
    """

    def __init__(self, card: Card, path: str, session: Session, space: Sequence[int]) -> None:
        self._card = card
        self._path = path
        self._session = session
        self._space = space
        self.roles = self._roles()
        self.shapes = {name: self._input_shape(name, roles) for name, roles in self.roles.items()}  # After the batch.
        self.output = self._output()
        self.fixed_batch: int | None = next((shape[0] for shape in session.inputs.values() if shape and shape[0]), None)

    def try_calls(self, batch: int) -> None:
        """Makes two calls on made-up input. They also show randomness inside the model, and members that leak."""
        generator = torch.Generator().manual_seed(0)
        given = {name: 0.1 * torch.randn(batch, *shape, generator=generator) for name, shape in self.shapes.items()}
        others_changed = {name: torch.cat([values[:1], -values[1:]]) for name, values in given.items()}
        try:
            first = self._session(given, self.output)
            second = self._session(others_changed, self.output)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise self._misfit(f"a trial call failed: {cause}") from None
        card = self._card
        self._map_shape("output", first.shape[1:], card.frames.out, _count(card.outputs))
        if len(first) != batch or not torch.equal(first[0].nan_to_num(0), second[0].nan_to_num(0)):
            raise InputError(
                f"{card.onnx} does not give the same answer twice: it draws random numbers of its own, or mixes the "
                "members of a batch. Export it in evaluation mode, with its noise as an input."
            )

    def _misfit(self, problem: str) -> InputError:
        return InputError(f"{self._path} does not fit {Path(self._card.onnx).name}: {problem}")

    def _roles(self) -> dict[str, list[Role]]:
        names = self._session.inputs
        by_name = {name: [name] for name in names if name in (*MAP_ROLES, "noise", "phase")}
        roles: dict = self._card.inputs or by_name
        if unmatched := set(roles) ^ set(names):
            name = min(unmatched)
            if name in roles:
                raise self._misfit(f"it has no input '{name}'. {suggest(name, names)}")
            raise self._misfit(f"say under 'inputs' what its input '{name}' holds, as in '{name}: [state, forcing]'.")
        used = {role for held in roles.values() for role in held}
        if "state" not in used or ("forcing" in used) != bool(self._card.forcing):
            raise self._misfit("its inputs must take the state, and forcing if and only if the card lists some.")
        return roles

    def _input_shape(self, name: str, roles: list[Role]) -> list[int]:
        card = self._card
        sizes = self._session.inputs[name][1:]
        if set(roles) <= set(MAP_ROLES):
            frames = {"state": card.frames.given, "forcing": len(card.forcing_times()), "sea": 1}
            channels = {"state": _count(card.fields), "forcing": _count(card.forcing), "sea": 1}
            if len(roles) == 1:
                return self._map_shape(f"input '{name}'", sizes, frames[roles[0]], channels[roles[0]])
            total = sum(frames[role] * channels[role] for role in roles)
            return self._map_shape(f"input '{name}'", sizes, frames=1, channels=total)
        fixed_sizes = [size for size in sizes if size]
        if len(roles) > 1 or None in sizes or (roles == ["phase"] and math.prod(fixed_sizes) != 1):
            raise self._misfit(f"'{name}' must hold only noise of a fixed shape, or only one number for the phase.")
        return fixed_sizes

    def _map_shape(self, what: str, sizes: Sequence[int | None], frames: int, channels: int) -> list[int]:
        """The shape that fits the model's `sizes`. Frames and channels may have an axis each, or share one."""
        one_axis = [frames * channels, *self._space]
        two_axes = [frames, channels, *self._space]
        for shape in (one_axis, two_axes):
            if len(shape) == len(sizes) and all(size in (own, None) for own, size in zip(shape, sizes)):
                return shape
        shown = ", ".join("any" if size is None else str(size) for size in sizes)
        expected = ", ".join(map(str, one_axis))
        raise self._misfit(f"its {what} has the shape (batch, {shown}), and the card makes it (batch, {expected}).")

    def _output(self) -> str:
        outputs = self._session.outputs
        named = self._card.output
        if not named and len(outputs) == 1:
            return outputs[0]
        if not named or named not in outputs:
            raise self._misfit(f"name its 'output'. {suggest(named or '', outputs)}")
        return named


def _count(channels: Mapping[str, Channel]) -> int:
    return sum(channel.levels for channel in channels.values())
