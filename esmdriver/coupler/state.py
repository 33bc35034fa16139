"""A model's state as physical fields, which edits and Python can read and change."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from esmdriver.component import Model, Tensors, add_to_fields, fields_in, wet_of
from esmdriver.coupler.editor import SURFACE
from esmdriver.coupler.exported_field import exported_fields
from esmdriver.errors import InputError
from esmdriver.step import Step
from esmkernels.transfer import to_device


class StateFields:
    """The exports that a model's state holds, each as `(member, frame, [depth,] cell)` in the field table's units."""

    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self.spec = model.spec
        self.exported = exported_fields(model.spec)
        self._model = model
        # A model may show its state as a field that it exports as a mean. Unless it starts from such means, the last
        # one is over and done with.
        means = {export.name for export in model.spec.exports if export.mean and hasattr(model, "fields_in")}
        self._past_means = means - {need.name for need in model.spec.initial}
        thetao = self.exported.get("thetao")
        self._has_surface = bool(thetao and thetao.depth and thetao.depth[0] <= SURFACE and "sst" in self.exported)

    def read(self, state: Tensors, step: Step) -> dict[str, Tensor]:
        """Returns the fields in the state at the end of a step, in float64."""
        model = self._model
        own = model.fields_in(state, step) if hasattr(model, "fields_in") else fields_in(self.spec, state)
        fields = {}
        for name, values in own.items():
            scale, offset = self.exported[name].conversions[0]
            fields[name] = values.double() * scale + offset
        return fields

    def with_surface(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns some fields or their increments, with `sst` if they hold it only as the top level of `thetao`."""
        if self._has_surface and "thetao" in fields:
            return {"sst": fields["thetao"][:, :, 0], **fields}
        return dict(fields)

    def decided_by(self, state: Tensors, step: Step) -> Tensors:
        """Returns the frames of the further exports that a model can make from its state alone."""
        return self._model.add_to_state(state, {}, step)[1] if hasattr(self._model, "add_to_state") else {}

    def increments_for(self, name: str, increment: Tensor, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the increments that change one field of a state, in every frame. `sst` and `thetao` go together.

        `increment` is `(member, [depth,] cell)`.
        """
        increments = {name: increment}
        if self._has_surface and name == "thetao":
            increments["sst"] = increment[:, 0]
        elif self._has_surface and name == "sst" and "thetao" in fields:
            increments["thetao"] = torch.zeros_like(fields["thetao"][:, -1])
            increments["thetao"][:, 0] = increment
        return {key: values[:, None].expand_as(fields[key]) for key, values in increments.items() if key in fields}

    def require_held(self, names: Collection[str], fields: Mapping[str, Tensor], label: str) -> None:
        """Refuses any of some names that is not among the state's fields."""
        held = self.with_surface(fields)
        if missing := [name for name in names if name not in held]:
            others = f"It holds {', '.join(sorted(held))}." if held else "It holds none of the model's exports."
            raise InputError(f"{label}: the state of {self.name} does not hold {missing[0]}. {others}")

    def add(
        self, state: Tensors, frames: Tensors, increments: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensors, Tensors]:
        """Returns a state with increments added over the sea, and the frames of the step that led to it, to match."""
        own = {}
        for name, increment in increments.items():
            (export,) = self.exported[name].exports
            scale, _ = self.exported[name].conversions[0]
            wet = to_device(torch.tensor(wet_of(export, self.spec)), increment.device)
            own[name] = increment.where(wet, 0) / scale
        if hasattr(self._model, "add_to_state"):
            state, remade = self._model.add_to_state(state, own, step)
        else:
            state, remade = add_to_fields(state, own), {}

        changed = dict(frames)
        for name, increment in self.with_surface(own).items():
            if name in frames and name not in self._past_means:
                changed[name] = _with_latest(frames[name], increment)
        changed |= {name: values for name, values in remade.items() if name in frames}
        return state, changed


def _with_latest(frames: Tensor, increment: Tensor) -> Tensor:
    """Adds an increment to a step's last frames. The state may keep more frames than a step makes, or fewer."""
    count = min(frames.shape[1], increment.shape[1])
    latest = (frames[:, -count:] + increment[:, -count:]).to(frames.dtype)
    return torch.cat([frames[:, :-count], latest], 1)
