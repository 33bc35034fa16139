"""AdamW with adaptive gradient clipping and a moving average of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from esmdriver.namelist.training import TrainSettings

CLIP_FLOOR = 1e-3  # The least norm that a unit's weights count as having, so that zeros can start to learn.


def clipped(gradient: Tensor, weight: Tensor, factor: float) -> Tensor:
    """Bounds each output unit's gradient by `factor` times its weights' norm. Biases are left alone."""
    if weight.ndim < 2 or not factor:
        return gradient
    norm = gradient.flatten(1).norm(dim=1)
    limit = factor * weight.flatten(1).norm(dim=1).clamp(min=CLIP_FLOOR)
    shrinkage = (limit / norm.clamp(min=1e-12)).clamp(max=1)
    other_axes = [1] * (weight.ndim - 1)
    return gradient * shrinkage.view(-1, *other_axes)


class Optimiser:
    """AdamW for a module's parameters, which also keeps their exponential moving average."""

    def __init__(self, module: nn.Module, settings: TrainSettings) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.numel()]
        self._settings = settings
        self._adam = torch.optim.AdamW(
            self.parameters, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True
        )
        self._average = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], rate: float, averaging: bool) -> None:
        """Updates the parameters that have a gradient, and the average. Until `averaging`, that is just the weights."""
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = None if gradient is None else clipped(gradient, parameter, self._settings.clip)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        # A fused step does not mark its parameters as changed, and the kernels would keep their packed copies.
        updated = [parameter for parameter in self.parameters if parameter.grad is not None]
        torch.autograd.graph.increment_version(updated)
        weight = 1 - self._settings.ema if averaging else 1
        torch._foreach_lerp_(self._average, list(self.parameters), weight)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the averaged weights in the module for a while."""
        live = [parameter.detach().clone() for parameter in self.parameters]
        self._assign(self._average)
        try:
            yield
        finally:
            self._assign(live)

    @torch.no_grad()
    def _assign(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values):
            parameter.copy_(value)

    def state(self) -> dict[str, Tensor]:
        """Returns Adam's moments and the average, for a checkpoint. Each key starts with its parameter's number."""
        moments = self._adam.state_dict()["state"]
        tensors = {f"{k}/{key}": value for k, entry in moments.items() for key, value in entry.items()}
        return tensors | {f"{k}/average": average for k, average in enumerate(self._average)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes up what `state` returned."""
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split("/")
            if name == "average":
                self._average[int(index)].copy_(value)
            else:
                moments.setdefault(int(index), {})[name] = value
        self._adam.load_state_dict({"state": moments, "param_groups": self._adam.state_dict()["param_groups"]})
