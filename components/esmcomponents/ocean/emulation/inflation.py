"""Changes the spread of a stochastic step and keeps its mean, with no exchange between members.

A network does not say which part of its result is the mean, and scaling its noise would move that mean. So a member
makes a second draw from the same state, and adds a multiple of the difference, which is zero on average.
"""

import math

import torch
from torch import Tensor

from esmdriver.step import Step


def noise_for_draws(step: Step, inflation: float, label: str, *shape: int) -> dict[str, Tensor]:
    """Returns the noise of each draw: one without inflation, and otherwise two.

    To widen the spread they are independent. Two such draws cannot narrow it much, so for that they are opposites.
    """
    first = step.noise(label, *shape)
    if inflation == 1:
        return {"first": first}
    second = step.noise(f"second {label}", *shape) if inflation > 1 else -first
    return {"first": first, "second": second}


def inflated(draws: list[Tensor], inflation: float, low: Tensor, high: Tensor) -> Tensor:
    """Combines the draws from `noise_for_draws` into one with `inflation` times the spread, within the bounds."""
    if inflation == 1:
        return draws[0]
    first, second = draws
    if inflation < 1:
        return first + (first - second) * ((inflation - 1) / 2)
    weight = (math.sqrt(2 * inflation**2 - 1) - 1) / 2  # The variance grows by (1 + weight)^2 + weight^2.
    # Near a bound both signs are cut alike, so that the mean stays.
    room = torch.minimum(torch.minimum(first, second) - low, high - torch.maximum(first, second)).clamp(min=0)
    return (first + ((first - second) * weight).clamp(-room, room)).clamp(low, high)
