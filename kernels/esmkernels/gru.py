"""A gated recurrent unit (Cho et al., 2014) in each cell, as in a ConvGRU with 1x1 convolutions."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from esmkernels.layers import Layer, checked_parts


class GRU(Layer):
    """A gated recurrent unit with a skip round it. The caller keeps the state.

    `reset`, `update` and `candidate` each read the input's channels and then the state's.
    """

    OPERATION = "gru"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.reset = nn.Linear(2 * channels, channels)
        self.update = nn.Linear(2 * channels, channels)
        self.candidate = nn.Linear(2 * channels, channels)

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        """Returns `x` plus the next state, and the next state, as `[2, batch, cell, channel]`.

        No state counts as zero, and takes a third of the arithmetic.
        """
        parts = [x] if state is None else [x, state]
        if self.needs_gradient(*parts):
            return self.reference(*parts)
        if state is not None and state.shape != x.shape:
            raise ValueError(f"a state of shape {tuple(state.shape)} does not fit an input of {tuple(x.shape)}")
        return self.run_kernel(checked_parts(parts, len(parts) * self.channels))

    def tuned(self, module: ModuleType, parts: Sequence[Tensor], skip: Tensor | None) -> Tensor:
        """Returns the result from a kernel's module."""
        return module.gru(self, parts)

    def reference(self, *x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Returns the result with plain torch."""
        given = x[0].float()
        state = x[1].float() if len(x) == 2 else torch.zeros_like(given)
        joined = torch.cat([given, state], -1)
        reset = self._linear(joined, self.reset.weight, self.reset.bias).sigmoid()
        update = self._linear(joined, self.update.weight, self.update.bias).sigmoid()
        joined = torch.cat([given, reset * state], -1)
        candidate = self._linear(joined, self.candidate.weight, self.candidate.bias).tanh()
        state = state + update * (candidate - state)
        return torch.stack([given + state, state])
