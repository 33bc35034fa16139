"""The levels of noise of Karras et al. (2022), and the second-order solver DPM-Solver++(2M) of Lu et al. (2022)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from esmcomponents.ocean.phyoceancast.recipe import Sampler

RHO = 7


def level(share: Any, highest: float, lowest: float) -> Any:
    """From `highest` at 0 to `lowest` at 1."""
    return (highest ** (1 / RHO) + share * (lowest ** (1 / RHO) - highest ** (1 / RHO))) ** RHO


def levels(sampler: Sampler) -> list[float]:
    return [level(k / (sampler.steps - 1), sampler.highest, sampler.lowest) for k in range(sampler.steps)]


def solve(denoise: Callable[[Tensor, int], Tensor], normal: Tensor, sigmas: Sequence[float]) -> Tensor:
    """`denoise(x, k)` estimates the clean field under the noise `sigmas[k]`. It is called once for each."""
    x = normal * math.hypot(1, sigmas[0])
    earlier = clean = denoise(x, 0)
    for k in range(1, len(sigmas)):
        ahead = math.log(sigmas[k - 1] / sigmas[k]) / (2 * math.log(sigmas[k - 2] / sigmas[k - 1])) if k > 1 else 0
        x = torch.lerp(clean, earlier, -ahead).lerp_(x, sigmas[k] / sigmas[k - 1])
        earlier, clean = clean, denoise(x, k)
    return clean
