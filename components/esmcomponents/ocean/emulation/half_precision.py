"""Decides whether an emulator's weights are safe in float16.

float16 has the mantissa of TF32, so only its range is at risk: it overflows above 65504, and loses digits below 6e-5.
The test takes one step from a made-up state, so its answer depends on the weights and not on the run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from esmcomponents.ocean.emulation.channels import Channels
from esmdriver.component import Tensors
from esmkernels.backends import references_only
from esmkernels.layers import set_precision
from esmkernels.precision import round_to_tf32, torch_precision

HEADROOM = 16  # How many times the largest value of the test must fit below the largest float16.
# Each channel's RMS error may be this many times that of TF32, plus this share of its usual change in a step.
TF32_FACTOR = 2
TENDENCY_SHARE = 0.005


@dataclass(frozen=True)
class Trial:
    """The result of trying a step in float16."""

    accurate: bool  # Its step was as accurate as in TF32.
    has_headroom: bool  # Values many times larger would still fit.


def try_float16(emulator: Channels, sample_step: Callable[[], Tensors]) -> Trial:
    """Compares a step in float16 with the same step in TF32 and in float32.

    `sample_step` returns the frames of one step, the same at each call.
    """
    device = emulator.wet.device
    set_precision(emulator, "float32", device)

    def rms_error(rounding: _RoundedOperands) -> Tensor:
        with rounding:
            rounded = emulator.pack(sample_step(), emulator.fields)
        relative = ((rounded - exact) / emulator.tendency_std).where(emulator.wet, 0)
        wet_cells = emulator.wet.sum(1).clamp(min=1)
        return (relative.square().mean((0, 1)).sum(1) / wet_cells).sqrt()

    half = _RoundedOperands(lambda x: x.half().float())
    tf32 = _RoundedOperands(round_to_tf32)
    with references_only(), torch_precision("float32", device):
        exact = emulator.pack(sample_step(), emulator.fields)
        accurate = (rms_error(half) <= TF32_FACTOR * rms_error(tf32) + TENDENCY_SHARE).all()
    fits = HEADROOM * torch.stack(half.largest).max() < torch.finfo(torch.float16).max
    return Trial(accurate=bool(accurate), has_headroom=bool(fits))


class _RoundedOperands(TorchFunctionMode):
    """Rounds the operands of the layers' matrix products, and notes the largest values that go in and come out."""

    def __init__(self, rounded: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rounded = rounded
        self.largest: list[Tensor] = []

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not functional.conv2d or "groups" in kwargs:  # Depthwise convolutions stay in float32.
            return function(*args, **kwargs)
        x, weight, *others = args
        result = function(self._rounded(x), self._rounded(weight), *others, **kwargs)
        self.largest += [tensor.abs().max() for tensor in (x, weight, result)]
        return result
