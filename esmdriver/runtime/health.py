"""Checks what a model returns, before any restart or finished record can hold it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmdriver.component import Spec, Tensors, wet_of
from esmdriver.errors import RunError
from esmdriver.step import Step
from esmkernels.threads import rowwise
from esmkernels.transfer import to_device, to_host

OVERFLOW = (
    " It runs in float16, where a value above 65504 overflows. "
    "Run it in a new directory with 'compute.precision: tf32', which has the range of float32."
)


@dataclass(frozen=True)
class _Result:
    """One step's tensors, each with its name and the cells where it must be finite (None for all)."""

    model: str
    spec: Spec
    step: Step
    tensors: list[tuple[str, Tensor, np.ndarray | None]]
    sums: Callable[[], Tensor]  # A sum is finite only if its terms are, and is far quicker than a test of each.


class Health:
    """Requires declared shapes, a finite state, and exports that are finite at sea.

    A GPU runs behind the host. Its latest step is left unchecked until the next is queued, so that it never idles.
    """

    def __init__(self, device: torch.device) -> None:
        self._lag = 1 if device.type == "cuda" else 0
        self._unchecked: deque[_Result] = deque()
        self._masks: dict[tuple[str, str], Tensor] = {}

    def check(self, model: str, spec: Spec, state: Tensors, exported: Tensors, step: Step) -> None:
        """Takes a step's results. Raises for them, or on a GPU perhaps for those of the step before."""
        wet = {export.name: wet_of(export, spec) for export in spec.exports if export.name in step.wanted}
        _require_shapes(model, spec, state, exported, wet, step)
        tensors: list[tuple[str, Tensor, np.ndarray | None]] = [
            (key, exported[key], mask) for key, mask in wet.items() if exported[key] is not state.get(key)
        ]
        tensors += [(key, tensor, None) for key, tensor in state.items()]
        if tensors:
            sums = torch.stack([self._sum(model, *entry) for entry in tensors])
            self._unchecked.append(_Result(model, spec, step, tensors, to_host(sums)))
        while len(self._unchecked) > self._lag:
            _require_finite(self._unchecked.popleft())

    def catch_up(self) -> None:
        """Checks every step that is still unchecked."""
        while self._unchecked:
            _require_finite(self._unchecked.popleft())

    def _sum(self, model: str, key: str, tensor: Tensor, wet: np.ndarray | None) -> Tensor:
        if not tensor.is_cuda:
            sums = torch.empty(len(tensor))
            rowwise(lambda out, x: out.copy_(x.reshape(len(x), -1).sum(1)), sums, tensor)
            return sums.sum()
        if wet is not None:  # NaN on land would bring every step to the host, for a closer look.
            if (model, key) not in self._masks:
                self._masks[model, key] = to_device(torch.tensor(wet), tensor.device)
            tensor = tensor.where(self._masks[model, key], 0)
        return tensor.sum(dtype=torch.float32)


def _require_shapes(
    model: str, spec: Spec, state: Tensors, exported: Tensors, wet: dict[str, np.ndarray], step: Step
) -> None:
    members = len(step.members)
    frames = spec.frames if step.end > step.start else 1
    for key, mask in wet.items():
        if key not in exported or exported[key].shape != (members, frames, *mask.shape):
            got = tuple(exported[key].shape) if key in exported else "nothing"
            raise RunError(f"{model} declared {key} with the shape {(members, frames, *mask.shape)}, and gave {got}.")
    for key, tensor in state.items():
        if tensor.shape[:1] != (members,):
            raise RunError(
                f"The state '{key}' of {model} has the shape {tuple(tensor.shape)}: its members must come first."
            )


def _require_finite(result: _Result) -> None:
    if result.sums().isfinite().all():
        return
    spec = result.spec
    step = result.step
    for key, tensor, wet in result.tensors:
        bad = ~tensor.isfinite().cpu()
        if wet is not None:
            bad &= torch.tensor(wet)
        if bad.any():
            where = bad.nonzero()[0].tolist()
            place = f" ({spec.grid.place(where[-1])})" if tensor.shape[1:][-1:] == (spec.grid.cells,) else ""
            member = step.members[where[0]]
            date = step.calendar.text(step.end)
            cure = OVERFLOW if spec.precision == "float16" else ""
            raise RunError(f"{key} of {result.model} is not finite in member {member} at {date}{place}.{cure}")
