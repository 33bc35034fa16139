"""The levels of noise of Karras et al. (2022), and the second-order solver DPM-Solver++(2M) of Lu et al. (2022)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from esmcomponents.ocean.phyoceancast.recipe import Sampler

RHO = 7  # The larger it is, the more of the levels lie at low noise.


def level(share: Any, highest: float, lowest: float) -> Any:
    """Returns the level of noise for a number or a tensor `share`: from `highest` at 0 to `lowest` at 1."""
    return (highest ** (1 / RHO) + share * (lowest ** (1 / RHO) - highest ** (1 / RHO))) ** RHO


def levels(sampler: Sampler) -> list[float]:
    """Returns the sampler's levels of noise, from the highest."""
    return [level(k / (sampler.steps - 1), sampler.highest, sampler.lowest) for k in range(sampler.steps)]


def solve(denoise: Callable[[Tensor, int], Tensor], normal: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Turns standard normal noise into a sample. The paper names no solver, so this one is our choice.

    `denoise(x, k)` estimates the clean field under the noise `sigmas[k]`. It is called once for each level.
    """
    x = normal * math.hypot(1, sigmas[0])
    clean = denoise(x, 0)
    previous_clean = clean
    for k in range(1, len(sigmas)):
        extrapolation = 0.0  # The first step is of first order.
        if k > 1:
            extrapolation = math.log(sigmas[k - 1] / sigmas[k]) / (2 * math.log(sigmas[k - 2] / sigmas[k - 1]))
        x = torch.lerp(clean, previous_clean, -extrapolation).lerp_(x, sigmas[k] / sigmas[k - 1])
        previous_clean = clean
        clean = denoise(x, k)
    return clean
