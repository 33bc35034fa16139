"""AdamW with adaptive gradient clipping and a moving average of the weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from esmdriver.namelist.training import TrainSettings

CLIP_FLOOR = 1e-3


def clipped(gradient: Tensor, weight: Tensor, factor: float) -> Tensor:
    """Bounds each output unit's gradient by `factor` times its weights' norm. Biases are left alone."""
    if weight.ndim < 2 or not factor:
        return gradient
    size, limit = gradient.flatten(1).norm(dim=1), factor * weight.flatten(1).norm(dim=1).clamp(min=CLIP_FLOOR)
    return gradient * (limit / size.clamp(min=1e-12)).clamp(max=1).view(-1, *[1] * (weight.ndim - 1))


class Optimiser:
    def __init__(self, module: nn.Module, settings: TrainSettings) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.numel()]
        self._settings = settings
        self._adam = torch.optim.AdamW(
            self.parameters, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True
        )
        self._average = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], rate: float, averaging: bool) -> None:
        """Until `averaging`, the average is just the weights. A parameter with no gradient stays as it is."""
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = gradient if gradient is None else clipped(gradient, parameter, self._settings.clip)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        torch.autograd.graph.increment_version(
            [p for p in self.parameters if p.grad is not None]
        )  # Fused steps do not.
        torch._foreach_lerp_(self._average, list(self.parameters), 1 - self._settings.ema if averaging else 1)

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
        moments = self._adam.state_dict()["state"]
        tensors = {f"{k}/{key}": value for k, entry in moments.items() for key, value in entry.items()}
        return tensors | {f"{k}/average": average for k, average in enumerate(self._average)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split("/")
            if name == "average":
                self._average[int(index)].copy_(value)
            else:
                moments.setdefault(int(index), {})[name] = value
        self._adam.load_state_dict({"state": moments, "param_groups": self._adam.state_dict()["param_groups"]})
