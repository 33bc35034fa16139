"""Checks what a model returns before anything else sees it."""

import torch
from torch import Tensor

from esmdriver.component import Spec, Tensors
from esmdriver.coupler.outlet import wet_of
from esmdriver.errors import RunError
from esmdriver.step import Step
from esmkernels.threads import rowwise


def require_sound(name: str, spec: Spec, state: Tensors, exported: Tensors, step: Step) -> None:
    """Raises if a shape is not the declared one, or if the state or an export at sea is not finite."""
    members, frames = len(step.members), spec.frames if step.end > step.start else 1
    wet = {export.name: wet_of(export, spec) for export in spec.exports if export.name in step.wanted}
    for key, mask in wet.items():
        if key not in exported or exported[key].shape != (members, frames, *mask.shape):
            got = tuple(exported[key].shape) if key in exported else "nothing"
            raise RunError(f"{name} declared {key} with the shape {(members, frames, *mask.shape)}, and gave {got}.")
    for key, tensor in state.items():
        if tensor.shape[:1] != (members,):
            raise RunError(
                f"The state '{key}' of {name} has the shape {tuple(tensor.shape)}: its members must come first."
            )
    own = [(key, exported[key]) for key in wet if exported[key] is not state.get(key)]
    tensors = [*own, *state.items()]
    if not tensors or bool(torch.stack([_sums(tensor) for _, tensor in tensors]).isfinite().all()):
        return
    for k, (key, tensor) in enumerate(tensors):
        bad = ~tensor.isfinite().cpu()
        if k < len(own):
            bad &= torch.tensor(wet[key])
        if bad.any():
            where = bad.nonzero()[0].tolist()
            place = f" ({spec.grid.place(where[-1])})" if tensor.shape[1:][-1:] == (spec.grid.cells,) else ""
            member, date = step.members[where[0]], step.calendar.text(step.end)
            raise RunError(f"{key} of {name} is not finite in member {member} at {date}{place}.")


def _sums(tensor: Tensor) -> Tensor:
    """A sum is finite only if its terms are, and is far quicker than a test of each."""
    sums = torch.empty(len(tensor), device=tensor.device)
    rowwise(lambda out, x: out.copy_(x.reshape(len(x), -1).sum(1)), sums, tensor)
    return sums
