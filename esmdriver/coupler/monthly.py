"""Smooth forcing from monthly means: a polynomial for each month that keeps its mean and the field's bounds.

A polynomial is held as Bernstein coefficients. Its ends are the first and last of them, its mean is their mean, and it
lies between the least and the greatest.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from esmdriver.timerule import weights

STEEP = 8  # The degree for a field with two bounds, such as ice cover, which can cross its whole range in a month.
_NODES, _NODE_WEIGHTS = (part.tolist() for part in np.polynomial.legendre.leggauss(STEEP // 2 + 1))


def coefficients(means: Sequence[Tensor], low: float, high: float) -> list[Tensor]:
    """For the middle one of five months. A parabola that meets its neighbours, bent only where a bound requires."""
    degree = STEEP if math.isfinite(high - low) else 2
    middle, room = means[2].clamp(low, high), (degree + 1) / 2

    def edge(far: Tensor, near: Tensor, beyond: Tensor) -> Tensor:
        value = middle + (7 * (near - middle) - (far - middle) - (beyond - middle)) / 12
        for mean in (near.clamp(low, high), middle):  # No further from a bound than either month can make up for.
            if math.isfinite(low):
                value = value.clamp(min=low).minimum(low + room * (mean - low))
            if math.isfinite(high):
                value = value.clamp(max=high).maximum(high - room * (high - mean))
        return value

    left, right = edge(means[0], means[1], means[3]), edge(means[4], means[3], means[1])
    centre = middle + (middle - left) + (middle - right)
    if degree == 2:
        return [left, centre.clamp(low, high), right]
    raised = [
        ((degree - k) * (degree - k - 1) * left + 2 * k * (degree - k) * centre + k * (k - 1) * right)
        / (degree * (degree - 1))
        for k in range(1, degree)
    ]
    inner = [value.clamp(low, high) for value in raised]
    have, need = sum(inner[1:], inner[0]) / len(inner), ((degree + 1) * middle - left - right) / len(inner)
    bound = torch.where(have > need, low, high)  # Shrinking towards this bound restores the mean.
    factor = ((need - bound) / (have - bound)).nan_to_num(1).clamp(0, 1)
    return [left, *(bound + factor * (value - bound) for value in inner), right]


def terms(bounds: np.ndarray, t0: int, t1: int, month: Callable[[int], list[Tensor]]) -> list[tuple[Tensor, float]]:
    """What to `combine` for the mean from t0 to t1. `month` gives a record's coefficients."""
    found = []
    for record, share in weights(bounds, t0, t1):
        start, end = bounds[record].tolist()
        a, b = (min(max((t - start) / (end - start), 0), 1) for t in (t0, t1))
        places = [(a + b + (b - a) * node) / 2 for node in _NODES]
        degree = len(values := month(record)) - 1
        for k, value in enumerate(values):
            basis = math.comb(degree, k) * sum(
                w / 2 * s**k * (1 - s) ** (degree - k) for s, w in zip(places, _NODE_WEIGHTS)
            )
            found += [(value, share * basis)] * (basis > 0)
    return found
