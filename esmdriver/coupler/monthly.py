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

# A Gauss-Legendre rule that is exact up to that degree.
_NODES, _NODE_WEIGHTS = (part.tolist() for part in np.polynomial.legendre.leggauss(STEEP // 2 + 1))


def coefficients(means: Sequence[Tensor], low: float, high: float) -> list[Tensor]:
    """Returns the polynomial for the middle one of five months, given their means and the field's bounds.

    It is a parabola that meets its neighbours, bent only where a bound requires.
    """
    degree = STEEP if math.isfinite(high - low) else 2
    mean = means[2].clamp(low, high)
    room = (degree + 1) / 2  # An end can be this many times as far from a bound as a month's mean is.

    def end_value(far: Tensor, near: Tensor, opposite: Tensor) -> Tensor:
        """Interpolates where the month meets `near`, as far from a bound as both months can make up for."""
        value = mean + (7 * (near - mean) - (far - mean) - (opposite - mean)) / 12
        for month in (near.clamp(low, high), mean):
            if math.isfinite(low):
                value = value.clamp(min=low).minimum(low + room * (month - low))
            if math.isfinite(high):
                value = value.clamp(max=high).maximum(high - room * (high - month))
        return value

    left = end_value(far=means[0], near=means[1], opposite=means[3])
    right = end_value(far=means[4], near=means[3], opposite=means[1])
    centre = mean + (mean - left) + (mean - right)
    if degree == 2:
        return [left, centre.clamp(low, high), right]

    inner = [value.clamp(low, high) for value in _inner_at_degree(left, centre, right, degree)]
    inner_mean = sum(inner[1:], inner[0]) / len(inner)
    needed_mean = ((degree + 1) * mean - left - right) / len(inner)
    bound = torch.where(inner_mean > needed_mean, low, high)  # Shrinking towards this bound restores the mean.
    factor = ((needed_mean - bound) / (inner_mean - bound)).nan_to_num(1).clamp(0, 1)
    return [left, *(bound + factor * (value - bound) for value in inner), right]


def terms(bounds: np.ndarray, t0: int, t1: int, month: Callable[[int], list[Tensor]]) -> list[tuple[Tensor, float]]:
    """Returns the coefficients and weights that make the mean from t0 to t1. `month` gives a record's coefficients."""
    found = []
    for record, share in weights(bounds, t0, t1):
        start, end = bounds[record].tolist()
        first, last = (min(max((time - start) / (end - start), 0), 1) for time in (t0, t1))
        polynomial = month(record)
        degree = len(polynomial) - 1
        for k, coefficient in enumerate(polynomial):
            basis = _mean_of_basis(k, degree, first, last)
            if basis > 0:
                found.append((coefficient, share * basis))
    return found


def _inner_at_degree(left: Tensor, centre: Tensor, right: Tensor, degree: int) -> list[Tensor]:
    """Returns all but the first and last coefficient of a parabola that is written at a higher degree."""
    inner = []
    for k in range(1, degree):
        total = (degree - k) * (degree - k - 1) * left + 2 * k * (degree - k) * centre + k * (k - 1) * right
        inner.append(total / (degree * (degree - 1)))
    return inner


def _mean_of_basis(k: int, degree: int, first: float, last: float) -> float:
    """Returns the mean of the k-th Bernstein polynomial between two places, each from 0 to 1."""
    places = [(first + last + (last - first) * node) / 2 for node in _NODES]
    mean = sum(weight / 2 * x**k * (1 - x) ** (degree - k) for x, weight in zip(places, _NODE_WEIGHTS))
    return math.comb(degree, k) * mean
